// The uverbs commands, in the form that libibverbs write()s to a kernel without ioctls. A command
// is a generic part followed by the vendor's, and so is its reply.
#include "nic.h"
#include <rdma/efa-abi.h>
#include <rdma/mlx5-abi.h>
#include <sys/resource.h>

static void *owned(struct context *context, enum kind kind, uint32_t handle) {
    struct object *object = find(kind, handle);
    return object && object->context == context ? object : NULL;
}

static uint64_t max_mr_bytes(unsigned device) {
    return harms[device].max_mr_kib * 1024ull ?: ~0ull;
}

static void query_device(unsigned device, struct ib_uverbs_query_device_resp *out,
                         void *vendor_out) {
    *out = (struct ib_uverbs_query_device_resp){.node_guid = htobe64(device + 1),
                                                .max_mr_size = max_mr_bytes(device),
                                                .page_size_cap = PAGE,
                                                .max_qp = harms[device].max_qps ?: model->max_qps,
                                                .max_cq = model->max_cqs,
                                                .max_pd = MAX_PDS,
                                                .max_pkeys = 1,
                                                .phys_port_cnt = 1};
    model->describe(out, vendor_out);
}

static void query_port(unsigned device, struct ib_uverbs_query_port_resp *out) {
    enum { LINK_DISABLED = 3, LINK_UP = 5, WIDTH_4X = 2 };
    bool is_up = is_port_up(device) || !model->shows_port_state;
    *out = (struct ib_uverbs_query_port_resp){.state = is_up ? IBV_PORT_ACTIVE : IBV_PORT_DOWN,
                                              .phys_state = is_up ? LINK_UP : LINK_DISABLED,
                                              .gid_tbl_len = 1,
                                              .pkey_tbl_len = 1,
                                              .max_mtu = IBV_MTU_4096,
                                              .active_mtu = IBV_MTU_4096,
                                              .active_width = WIDTH_4X};
    model->describe_port(device, out);
}

// Most machines allow too little for the tests, so only a limit that the command has set counts.
static bool may_lock(pid_t pid, uint64_t bytes) {
    struct rlimit inherited, limit;
    if (getrlimit(RLIMIT_MEMLOCK, &inherited) || prlimit(pid, RLIMIT_MEMLOCK, NULL, &limit))
        return false;
    for (struct context *context = contexts; context < contexts + MAX_CONTEXTS; context++)
        if (context->pid == pid) bytes += context->locked_bytes;
    return limit.rlim_cur == inherited.rlim_cur || bytes <= limit.rlim_cur;
}

static int register_memory(struct context *context, const struct ib_uverbs_reg_mr *in,
                           struct ib_uverbs_reg_mr_resp *out) {
    struct object *pd = owned(context, PD, in->pd_handle);
    uint32_t access = in->access_flags;
    uint64_t locked_bytes = roundup(in->start % PAGE + in->length, PAGE);
    if (!pd || !in->length || in->length > max_mr_bytes(context->device)) return EINVAL;
    if (access & IBV_ACCESS_REMOTE_WRITE && !(access & IBV_ACCESS_LOCAL_WRITE)) return EINVAL;
    if (!may_lock(context->pid, locked_bytes)) return ENOMEM;
    if (!peek(context, in->start, &(char){0}, 1) ||
        !peek(context, in->start + in->length - 1, &(char){0}, 1))
        return EFAULT;
    struct mr *mr = create(context, MR, pd, 0);
    if (!mr) return ENOMEM;
    mr->start = in->start;
    mr->length = in->length;
    mr->iova = in->hca_va;
    mr->locked_bytes = locked_bytes;
    mr->access = access;
    context->locked_bytes += locked_bytes;
    if (!model->accepts(mr)) {
        destroy(MR, &mr->object, NULL);
        return EOPNOTSUPP;
    }
    out->mr_handle = mr->object.handle;
    out->lkey = out->rkey = mr->key;
    return 0;
}

// All handles of a PD for one device have one number, which here is the device's.
static int create_ah(struct context *context, const struct ib_uverbs_create_ah *in,
                     struct ib_uverbs_create_ah_resp *out) {
    struct pd *pd = owned(context, PD, in->pd_handle);
    unsigned device = in->attr.grh.dgid[15] - 1;
    if (model != &efa) return EOPNOTSUPP;
    if (!pd || !in->attr.is_global || device >= DEVICES) return EINVAL;
    struct ah *ah = create(context, AH, &pd->object, 0);
    if (!ah) return ENOMEM;
    ah->device = device;
    pd->handles_for[device]++;
    out->ah_handle = ah->object.handle;
    ((struct efa_ibv_create_ah_resp *)(out + 1))->efa_address_handle = device;
    return 0;
}

static int create_cq(struct context *context, const struct ib_uverbs_ex_create_cq *in,
                     const void *vendor_in, struct ib_uverbs_create_cq_resp *out,
                     void *vendor_out) {
    if (count_objects(CQ, context->device) >= model->max_cqs) return ENOMEM;
    struct cq *cq = create(context, CQ, NULL, in->user_handle);
    if (!cq) return ENOMEM;
    cq->channel = in->comp_channel < 0 ? -1 : reopen(context->pid, in->comp_channel, O_NONBLOCK);
    cq->entries = in->cqe;
    out->cq_handle = cq->object.handle;
    out->cqe = in->cqe;
    int error = in->comp_channel >= 0 && cq->channel < 0
                    ? errno
                    : model->create_cq(cq, vendor_in, vendor_out);
    if (error) destroy(CQ, &cq->object, (uint32_t[2]){0});
    return error;
}

static int create_qp(struct context *context, const struct ib_uverbs_ex_create_qp *in,
                     const void *vendor_in, struct ib_uverbs_create_qp_resp *out,
                     void *vendor_out) {
    struct object *pd = owned(context, PD, in->pd_handle);
    struct cq *send_cq = owned(context, CQ, in->send_cq_handle);
    struct cq *recv_cq = owned(context, CQ, in->recv_cq_handle);
    if (in->qp_type != model->qp_type || in->is_srq) return EOPNOTSUPP;
    if (!pd || !send_cq || !recv_cq) return EINVAL;
    if (count_objects(QP, context->device) >= (harms[context->device].max_qps ?: model->max_qps))
        return ENOMEM;
    struct qp *qp = create(context, QP, pd, in->user_handle);
    if (!qp) return ENOMEM;
    qp->send_cq = send_cq;
    qp->recv_cq = recv_cq;
    send_cq->object.users++;
    recv_cq->object.users++;
    qp->attr.sq_sig_all = in->sq_sig_all;
#define GRANT(capacity) qp->attr.capacity = out->capacity = in->capacity
    GRANT(max_send_wr);
    GRANT(max_recv_wr);
    GRANT(max_send_sge);
    GRANT(max_recv_sge);
    GRANT(max_inline_data);
    out->qp_handle = qp->object.handle;
    int error = model->create_qp(qp, vendor_in, vendor_out);
    out->qpn = qp->number;
    if (error) destroy(QP, &qp->object, (uint32_t[2]){0});
    return error;
}

static bool may_enter(int from, int to, int mask) {
    const int *required = model->required_attributes;
    if (to == IBV_QPS_RESET || to == IBV_QPS_ERR) return true;
    if (to == from) return to != IBV_QPS_RTR;
    return to == from + 1 && to <= IBV_QPS_RTS && (mask & required[to]) == required[to];
}

static int modify_qp(struct qp *qp, const struct ib_uverbs_modify_qp *in) {
    if (!qp) return EINVAL;
    int mask = in->attr_mask, state = mask & IBV_QP_STATE ? in->qp_state : qp->attr.qp_state;
    if (mask & ~model->attributes) return EOPNOTSUPP;
    if (!may_enter(qp->attr.qp_state, state, mask)) return EINVAL;
    if (mask & IBV_QP_PATH_MTU && (in->path_mtu < IBV_MTU_256 || in->path_mtu > IBV_MTU_4096))
        return EINVAL;
#define TAKE(bit, field)                                                                           \
    if (mask & IBV_QP_##bit) qp->attr.field = in->field
    TAKE(AV, dest);
    TAKE(DEST_QPN, dest_qp_num);
    TAKE(QKEY, qkey);
    TAKE(ACCESS_FLAGS, qp_access_flags);
    TAKE(RQ_PSN, rq_psn);
    TAKE(SQ_PSN, sq_psn);
    TAKE(PATH_MTU, path_mtu);
    TAKE(PORT, port_num);
    TAKE(TIMEOUT, timeout);
    TAKE(RETRY_CNT, retry_cnt);
    TAKE(RNR_RETRY, rnr_retry);
    TAKE(MIN_RNR_TIMER, min_rnr_timer);
    TAKE(MAX_QP_RD_ATOMIC, max_rd_atomic);
    TAKE(MAX_DEST_RD_ATOMIC, max_dest_rd_atomic);
    qp->attr.qp_state = state;
    if (mask & IBV_QP_RQ_PSN) qp->responder.psn = in->rq_psn;
    if (mask & IBV_QP_SQ_PSN) qp->requester.acked.psn = qp->requester.sent.psn = in->sq_psn;
    if (state == IBV_QPS_RESET) {
        model->forget(qp);
        memset(&qp->requester, 0, sizeof qp->requester);
        memset(&qp->responder, 0, sizeof qp->responder);
    }
    return 0;
}

int run_command(struct context *context, const struct ib_uverbs_cmd_hdr *header, void *out) {
    enum { EXTENDED = IB_USER_VERBS_CMD_FLAG_EXTENDED };
    const void *in = header + 1;
    if (header->command & EXTENDED) in = (const struct ib_uverbs_ex_cmd_hdr *)in + 1;
    // An old command is the address of its reply, and then the start of its extended form.
    const void *as_extended = (const uint64_t *)in + 1;
#define IN(name) ((const struct ib_uverbs_##name *)in)
#define OUT(name) ((struct ib_uverbs_##name##_resp *)out)

    // The kernel answers so once it has cut a context off from its device.
    if (context->is_dead) return EIO;
    switch (header->command) {
    case IB_USER_VERBS_CMD_GET_CONTEXT:
        OUT(get_context)->num_comp_vectors = 1;
        model->open(OUT(get_context) + 1);
        return 0;
    case IB_USER_VERBS_EX_CMD_QUERY_DEVICE | EXTENDED:
        OUT(ex_query_device)->response_length =
            offsetof(struct ib_uverbs_ex_query_device_resp, odp_caps);
        query_device(context->device, out, (uint64_t *)out + header->out_words);
        return 0;
    case IB_USER_VERBS_CMD_QUERY_DEVICE:
        query_device(context->device, out, OUT(query_device) + 1);
        return 0;
    case IB_USER_VERBS_CMD_QUERY_PORT:
        query_port(context->device, out);
        return IN(query_port)->port_num == 1 ? 0 : EINVAL;
    case IB_USER_VERBS_CMD_ALLOC_PD: {
        struct object *pd = create(context, PD, NULL, 0);
        if (!pd) return ENOMEM;
        OUT(alloc_pd)->pd_handle = pd->handle;
        if (model == &mlx5) ((struct mlx5_ib_alloc_pd_resp *)(OUT(alloc_pd) + 1))->pdn = pd->handle;
        return 0;
    }
    case IB_USER_VERBS_CMD_REG_MR: return register_memory(context, in, out);
    case IB_USER_VERBS_CMD_CREATE_AH: return create_ah(context, in, out);
    case IB_USER_VERBS_CMD_CREATE_CQ:
        return create_cq(context, as_extended, IN(create_cq) + 1, out, OUT(create_cq) + 1);
    case IB_USER_VERBS_EX_CMD_CREATE_CQ | EXTENDED:
        return create_cq(context, in, IN(ex_create_cq) + 1, out, OUT(ex_create_cq) + 1);
    case IB_USER_VERBS_CMD_CREATE_QP:
        return create_qp(context, as_extended, IN(create_qp) + 1, out, OUT(create_qp) + 1);
    case IB_USER_VERBS_EX_CMD_CREATE_QP | EXTENDED:
        return create_qp(context, in, IN(ex_create_qp) + 1, out, OUT(ex_create_qp) + 1);
    case IB_USER_VERBS_CMD_MODIFY_QP:
    case IB_USER_VERBS_EX_CMD_MODIFY_QP | EXTENDED:
        return modify_qp(owned(context, QP, IN(modify_qp)->qp_handle), in);
    case IB_USER_VERBS_CMD_QUERY_QP: {
        struct qp *qp = owned(context, QP, IN(query_qp)->qp_handle);
        if (!qp) return EINVAL;
        *OUT(query_qp) = qp->attr;
        OUT(query_qp)->cur_qp_state = qp->attr.qp_state;
        return 0;
    }
    case IB_USER_VERBS_CMD_DEALLOC_PD:
        return destroy(PD, owned(context, PD, IN(dealloc_pd)->pd_handle), out);
    case IB_USER_VERBS_CMD_DEREG_MR:
        return destroy(MR, owned(context, MR, IN(dereg_mr)->mr_handle), out);
    case DEVX_CREATE: return create_devx_object(context, in, out);
    case DEVX_DESTROY:
        return destroy(MR, owned(context, MR, ((struct devx_command *)in)->handle), out);
    case IB_USER_VERBS_CMD_DESTROY_AH:
        return destroy(AH, owned(context, AH, IN(destroy_ah)->ah_handle), out);
    case IB_USER_VERBS_CMD_DESTROY_CQ:
        return destroy(CQ, owned(context, CQ, IN(destroy_cq)->cq_handle), out);
    case IB_USER_VERBS_CMD_DESTROY_QP:
        return destroy(QP, owned(context, QP, IN(destroy_qp)->qp_handle), out);
    }
    fprintf(stderr, "emulated-nic: command %#x is not modelled\n", header->command);
    return EOPNOTSUPP;
}
