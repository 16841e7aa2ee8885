// The uverbs commands, in the form that libibverbs write()s to a kernel without ioctls. A command
// is a generic part followed by mlx5's, and so is its reply.
#include "nic.h"
#include <sys/resource.h>

static void *owned(struct context *context, enum kind kind, uint32_t handle) {
    struct object *object = find(kind, handle);
    return object && object->context == context ? object : NULL;
}

// The limits are those of a ConnectX-7, where our tables allow it.
static void query_device(unsigned device, struct ib_uverbs_query_device_resp *out) {
    *out = (struct ib_uverbs_query_device_resp){.node_guid = htobe64(device + 1),
                                                .vendor_id = 0x2c9,
                                                .vendor_part_id = 4129,
                                                .max_mr_size = ~0ull,
                                                .page_size_cap = PAGE,
                                                .max_qp = DOORBELLS,
                                                .max_cq = MAX_CQS,
                                                .max_mr = MAX_MRS,
                                                .max_pd = MAX_PDS,
                                                .max_qp_wr = 1 << 15,
                                                .max_cqe = (1 << 22) - 1,
                                                .max_sge = 30,
                                                .max_sge_rd = 30,
                                                .max_qp_rd_atom = 16,
                                                .max_qp_init_rd_atom = 16,
                                                .max_pkeys = 1,
                                                .phys_port_cnt = 1};
}

static void query_port(unsigned device, struct ib_uverbs_query_port_resp *out) {
    enum { LINK_DISABLED = 3, LINK_UP = 5, WIDTH_4X = 2, SPEED_NDR = 128 };
    bool is_up = is_port_up(device), is_roce = getenv("EMULATED_NIC_ROCE");
    *out = (struct ib_uverbs_query_port_resp){.state = is_up ? IBV_PORT_ACTIVE : IBV_PORT_DOWN,
                                              .phys_state = is_up ? LINK_UP : LINK_DISABLED,
                                              .link_layer = is_roce ? IBV_LINK_LAYER_ETHERNET
                                                                    : IBV_LINK_LAYER_INFINIBAND,
                                              .lid = is_roce ? 0 : device + 1,
                                              .flags = is_roce ? IBV_QPF_GRH_REQUIRED : 0,
                                              .gid_tbl_len = 1,
                                              .pkey_tbl_len = 1,
                                              .max_msg_sz = MAX_MESSAGE,
                                              .max_mtu = IBV_MTU_4096,
                                              .active_mtu = IBV_MTU_4096,
                                              .active_width = WIDTH_4X,
                                              .active_speed = SPEED_NDR};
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
    if (!pd || !in->length) return EINVAL;
    if (access & IBV_ACCESS_REMOTE_WRITE && !(access & IBV_ACCESS_LOCAL_WRITE)) return EINVAL;
    if (access & IBV_ACCESS_ON_DEMAND) return EOPNOTSUPP;
    if (!may_lock(context->pid, locked_bytes)) return ENOMEM;
    if (!peek(context, in->start, &(char){0}, 1) ||
        !peek(context, in->start + in->length - 1, &(char){0}, 1))
        return EFAULT;
    struct mr *mr = create(context, MR, pd, 0);
    if (!mr) return ENOMEM;
    *mr = (struct mr){mr->object, in->start, in->length, in->hca_va, locked_bytes, mr->key, access};
    context->locked_bytes += locked_bytes;
    out->mr_handle = mr->object.handle;
    out->lkey = out->rkey = mr->key;
    return 0;
}

static int create_cq(struct context *context, const struct ib_uverbs_ex_create_cq *in,
                     const void *vendor_in, struct ib_uverbs_create_cq_resp *out,
                     void *vendor_out) {
    struct cq *cq = create(context, CQ, NULL, in->user_handle);
    if (!cq) return ENOMEM;
    cq->channel = in->comp_channel < 0 ? -1 : reopen(context->pid, in->comp_channel, O_NONBLOCK);
    cq->entries = in->cqe + 1;
    out->cq_handle = cq->object.handle;
    out->cqe = in->cqe;
    int error = in->comp_channel >= 0 && cq->channel < 0
                    ? errno
                    : mlx5_create_cq(cq, vendor_in, vendor_out);
    if (error) destroy(CQ, &cq->object, (uint32_t[2]){0});
    return error;
}

static int create_qp(struct context *context, const struct ib_uverbs_ex_create_qp *in,
                     const void *vendor_in, struct ib_uverbs_create_qp_resp *out,
                     void *vendor_out) {
    struct object *pd = owned(context, PD, in->pd_handle);
    struct cq *send_cq = owned(context, CQ, in->send_cq_handle);
    struct cq *recv_cq = owned(context, CQ, in->recv_cq_handle);
    if (in->qp_type != IBV_QPT_RC || in->is_srq) return EOPNOTSUPP;
    if (!pd || !send_cq || !recv_cq) return EINVAL;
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
    out->qpn = qp->number;
    int error = mlx5_create_qp(qp, vendor_in, vendor_out);
    if (error) destroy(QP, &qp->object, (uint32_t[2]){0});
    return error;
}

static bool may_enter(int from, int to, int mask) {
    static const int required[] = {
        [IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
        [IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                        IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
        [IBV_QPS_RTS] = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                        IBV_QP_MAX_QP_RD_ATOMIC};
    if (to == IBV_QPS_RESET || to == IBV_QPS_ERR) return true;
    if (to == from) return to != IBV_QPS_RTR;
    return to == from + 1 && to <= IBV_QPS_RTS && (mask & required[to]) == required[to];
}

static int modify_qp(struct qp *qp, const struct ib_uverbs_modify_qp *in) {
    if (!qp) return EINVAL;
    int mask = in->attr_mask, state = mask & IBV_QP_STATE ? in->qp_state : qp->attr.qp_state;
    if (!may_enter(qp->attr.qp_state, state, mask)) return EINVAL;
    if (mask & IBV_QP_PATH_MTU && (in->path_mtu < IBV_MTU_256 || in->path_mtu > IBV_MTU_4096))
        return EINVAL;
#define TAKE(bit, field)                                                                           \
    if (mask & IBV_QP_##bit) qp->attr.field = in->field
    TAKE(AV, dest);
    TAKE(DEST_QPN, dest_qp_num);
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
        take_doorbell(qp);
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
        mlx5_open(OUT(get_context) + 1);
        return 0;
    case IB_USER_VERBS_EX_CMD_QUERY_DEVICE | EXTENDED:
        OUT(ex_query_device)->response_length =
            offsetof(struct ib_uverbs_ex_query_device_resp, odp_caps);
        // fall through
    case IB_USER_VERBS_CMD_QUERY_DEVICE: query_device(context->device, out); return 0;
    case IB_USER_VERBS_CMD_QUERY_PORT:
        query_port(context->device, out);
        return IN(query_port)->port_num == 1 ? 0 : EINVAL;
    case IB_USER_VERBS_CMD_ALLOC_PD: {
        struct object *pd = create(context, PD, NULL, 0);
        if (!pd) return ENOMEM;
        OUT(alloc_pd)->pd_handle = pd->handle;
        return 0;
    }
    case IB_USER_VERBS_CMD_REG_MR: return register_memory(context, in, out);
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
    case IB_USER_VERBS_CMD_DESTROY_CQ:
        return destroy(CQ, owned(context, CQ, IN(destroy_cq)->cq_handle), out);
    case IB_USER_VERBS_CMD_DESTROY_QP:
        return destroy(QP, owned(context, QP, IN(destroy_qp)->qp_handle), out);
    }
    fprintf(stderr, "emulated-nic: command %#x is not modelled\n", header->command);
    return EOPNOTSUPP;
}
