// The formats of a ConnectX: doorbells, WQEs and CQEs. Rings and doorbell records are in their
// owner's memory, and only the doorbell registers are in the BAR.
#include "mlx5.h"
#include <rdma/mlx5-abi.h>

enum {
    // A page of the BAR has two doorbell registers, and each QP of a context has its own.
    DOORBELLS = 512,
    // The first ones are for thread domains, whose QPs share one. libmlx5 takes a page too many.
    DYNAMIC_DOORBELLS = 16,
    FIRST_REGISTER = 0x800,
    REGISTER_BYTES = 512,
    BLOCK = MLX5_SEND_WQE_BB,
    MAX_RECEIVE_BYTES = 512,
    // Later releases have renamed MLX5_INVALID_LKEY.
    END_OF_LIST_KEY = 0x100,
};

static void open_context(void *reply) {
    struct mlx5_ib_alloc_ucontext_resp out = {.qp_tab_size = 1 << 17,
                                              .bf_reg_size = REGISTER_BYTES,
                                              .tot_bfregs = DOORBELLS,
                                              .num_dyn_bfregs = DYNAMIC_DOORBELLS - 2,
                                              .cache_line_size = 64,
                                              .max_sq_desc_sz = MAX_WQE_BYTES,
                                              .max_rq_desc_sz = MAX_RECEIVE_BYTES,
                                              .max_send_wqebb = 1 << 15,
                                              .max_recv_wr = 1 << 15,
                                              .num_ports = 1,
                                              .cqe_version = 1,
                                              .log_uar_size = 12,
                                              .num_uars_per_page = 1};
    memcpy(reply, &out, sizeof out);
}

// The limits are those of a ConnectX-7, where our tables allow it.
static void describe(struct ib_uverbs_query_device_resp *out, void *reply) {
    (void)reply;
    out->vendor_id = 0x2c9;
    out->vendor_part_id = 4129;
    out->max_qp = DOORBELLS;
    out->max_mr = MAX_MRS;
    out->max_qp_wr = 1 << 15;
    out->max_cqe = (1 << 22) - 1;
    out->max_sge = out->max_sge_rd = 30;
    out->max_qp_rd_atom = out->max_qp_init_rd_atom = 16;
}

static void describe_port(unsigned device, struct ib_uverbs_query_port_resp *out) {
    enum { SPEED_NDR = 128 };
    bool is_roce = getenv("EMULATED_NIC_ROCE");
    out->link_layer = is_roce ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND;
    out->lid = is_roce ? 0 : device + 1;
    out->flags = is_roce ? IBV_QPF_GRH_REQUIRED : 0;
    out->max_msg_sz = MAX_MESSAGE;
    out->active_speed = SPEED_NDR;
}

static bool accepts(const struct mr *mr) { return !(mr->access & IBV_ACCESS_ON_DEMAND); }

static int create_cq(struct cq *cq, const void *request, void *reply) {
    const struct mlx5_ib_create_cq *in = request;
    cq->entries++;
    cq->ring = in->buf_addr;
    cq->record = in->db_addr;
    cq->entry_bytes = in->cqe_size;
    ((struct mlx5_ib_create_cq_resp *)reply)->cqn = cq->object.handle;
    // The first arming writes zero to this word, so it must start as something else.
    return poke(cq->object.context, cq->record + 4, &(uint32_t){~0u}, 4) ? 0 : EFAULT;
}

static int create_qp(struct qp *qp, const void *request, void *reply) {
    const struct mlx5_ib_create_qp *in = request;
    // A register is plain memory, where the store of a second QP would hide that of the first.
    bool is_taken[DOORBELLS] = {0};
    EACH(qp, other, QP) {
        if (other != qp && other->object.context == qp->object.context)
            is_taken[other->doorbell] = true;
    }
    bool *vacant = memrchr(is_taken, false, sizeof is_taken);
    qp->shares_doorbell = in->flags & MLX5_QP_FLAG_BFREG_INDEX;
    if (!vacant) return ENOMEM;
    qp->doorbell = qp->shares_doorbell ? in->bfreg_index : vacant - is_taken;
    // The index counts four registers to a page, of which libmlx5 uses two.
    ((struct mlx5_ib_create_qp_resp *)reply)->bfreg_index = qp->doorbell / 2 * 4 + qp->doorbell % 2;
    qp->user_index = in->uidx;
    qp->record = in->db_addr;
    qp->scatters_receives = in->flags & MLX5_QP_FLAG_SCATTER_CQE;
    qp->scatters_reads = qp->scatters_receives &&
                         (qp->attr.sq_sig_all || in->flags & MLX5_QP_FLAG_ALLOW_SCATTER_CQE);
    qp->rq = in->buf_addr;
    qp->rq_entries = in->rq_wqe_count;
    qp->rq_stride = 1 << in->rq_wqe_shift;
    qp->sq = qp->rq + (uint64_t)qp->rq_entries * qp->rq_stride;
    qp->sq_blocks = in->sq_wqe_count;
    return qp->rq_stride <= MAX_RECEIVE_BYTES ? 0 : EINVAL;
}

bool take_doorbell(struct qp *qp) {
    uint8_t *page = qp->object.context->bar + qp->doorbell / 2 * PAGE;
    uint8_t *first = page + FIRST_REGISTER + qp->doorbell % 2 * REGISTER_BYTES;
    for (uint8_t *half = first; half < first + REGISTER_BYTES; half += REGISTER_BYTES / 2) {
        // Relaxed: only a hint, which spares the poster's cache line.
        if (!__atomic_load_n((uint64_t *)half, __ATOMIC_RELAXED)) continue;
        // Acquire: libmlx5 has written the WQEs and the record before it rings.
        uint64_t control = __atomic_exchange_n((uint64_t *)half, 0, __ATOMIC_ACQUIRE);
        qp->has_rung |= (uint32_t)be64toh(control) >> 8 == qp->number;
        // The store may have hidden that of any QP of the thread domain.
        if (qp->shares_doorbell) EACH(qp, other, QP) {
            other->has_rung |=
                other->object.context == qp->object.context && other->doorbell == qp->doorbell;
        }
    }
    bool has_rung = qp->has_rung;
    qp->has_rung = false;
    return has_rung;
}

static void forget(struct qp *qp) { take_doorbell(qp); }

uint16_t posted(const struct qp *qp, int queue, uint16_t otherwise) {
    uint32_t count;
    return peek(qp->object.context, qp->record + 4 * queue, &count, 4) ? be32toh(count) : otherwise;
}

static struct sge to_sge(const struct mlx5_wqe_data_seg *data) {
    return (struct sge){be64toh(data->addr), be32toh(data->byte_count), be32toh(data->lkey)};
}

// Reads what follows the control segment. Returns a syndrome.
static uint8_t decode(const uint8_t *at, const uint8_t *end, struct wqe *wqe) {
    struct request *request = &wqe->request;
    switch (wqe->opcode) {
    case MLX5_OPCODE_SEND:
    case MLX5_OPCODE_SEND_IMM: request->operation = SEND; break;
    case MLX5_OPCODE_RDMA_WRITE:
    case MLX5_OPCODE_RDMA_WRITE_IMM: request->operation = WRITE; break;
    case MLX5_OPCODE_RDMA_READ: request->operation = READ; break;
    default: return SYNDROME(LOCAL_QP_OP);
    }
    request->has_immediate =
        wqe->opcode == MLX5_OPCODE_SEND_IMM || wqe->opcode == MLX5_OPCODE_RDMA_WRITE_IMM;
    if (request->operation != SEND) {
        const struct mlx5_wqe_raddr_seg *remote = (const void *)at;
        request->remote_iova = be64toh(remote->raddr);
        request->rkey = be32toh(remote->rkey);
        at += sizeof *remote;
    }
    if (at > end) return SYNDROME(LOCAL_QP_OP);
    for (; at < end; at += sizeof(struct mlx5_wqe_data_seg)) {
        struct sge sge = to_sge((const void *)at);
        if (sge.length & MLX5_INLINE_SEG) {
            const uint8_t *bytes = at + sizeof(struct mlx5_wqe_inl_data_seg);
            request->length = sge.length & ~MLX5_INLINE_SEG;
            if (request->operation == READ || wqe->sge_count || request->length > end - bytes)
                return SYNDROME(LOCAL_QP_OP);
            memcpy(wqe->bytes, bytes, request->length);
            wqe->is_inline = true;
            break;
        }
        // Zero stands for 2 GiB.
        if (!sge.length || sge.length > MAX_MESSAGE - request->length)
            return SYNDROME(LOCAL_LENGTH);
        request->length += sge.length;
        wqe->sges[wqe->sge_count++] = sge;
    }
    return 0;
}

bool fetch_send(const struct qp *qp, uint16_t index, struct wqe *wqe) {
    _Alignas(16) uint8_t entry[MAX_WQE_BYTES];
    const struct mlx5_wqe_ctrl_seg *control = (void *)entry;
    unsigned blocks = 0, length;
    do {
        uint64_t address = qp->sq + (index + blocks) % qp->sq_blocks * BLOCK;
        if (!peek(qp->object.context, address, entry + blocks++ * BLOCK, BLOCK)) return false;
        length = (be32toh(control->qpn_ds) & 0x3f) * 16;
    } while (blocks * BLOCK < length);

    uint32_t head = be32toh(control->opmod_idx_opcode);
    *wqe = (struct wqe){.request.immediate = control->imm,
                        .opcode = head,
                        .blocks = blocks,
                        .is_signalled = control->fm_ce_se & MLX5_WQE_CTRL_CQ_UPDATE,
                        .is_fenced = control->fm_ce_se & MLX5_WQE_CTRL_FENCE};
    bool is_in_place =
        (uint16_t)(head >> 8) == index && be32toh(control->qpn_ds) >> 8 == qp->number;
    wqe->syndrome =
        is_in_place ? decode(entry + sizeof *control, entry + length, wqe) : SYNDROME(LOCAL_QP_OP);
    return true;
}

unsigned fetch_receive(const struct qp *qp, struct sge list[MAX_SGES]) {
    struct mlx5_wqe_data_seg entry[MAX_SGES];
    uint64_t address = qp->rq + qp->responder.wqe % qp->rq_entries * qp->rq_stride;
    unsigned count = 0;
    if (!peek(qp->object.context, address, entry, qp->rq_stride)) return 0;
    for (; count < qp->rq_stride / sizeof *entry; count++) {
        list[count] = to_sge(&entry[count]);
        if (list[count].key == END_OF_LIST_KEY) break;
    }
    return count;
}

// Arming is read from the record, because all CQs of a context share one register.
static bool read_record(struct cq *cq) {
    enum { INDEX_MASK = 0xffffff };
    uint32_t record[2];
    if (!peek(cq->object.context, cq->record, record, sizeof record)) return false;
    uint32_t polled = be32toh(record[0]), arm = be32toh(record[1]);
    cq->consumed = cq->produced - ((cq->produced - polled) & INDEX_MASK);
    return arm >> 28 == cq->events % 4 && (cq->produced - arm) & INDEX_MASK;
}

union cqe {
    struct mlx5_cqe64 good;
    struct mlx5_err_cqe bad;
};

// An entry holds half its size: 32 bytes in the CQE itself, or 64 in the half before it.
bool fits_in_cqe(const struct qp *qp, const struct request *request) {
    bool is_read = request->operation == READ;
    const struct cq *cq = is_read ? qp->send_cq : qp->recv_cq;
    return (is_read ? qp->scatters_reads : qp->scatters_receives) && request->length &&
           request->length <= cq->entry_bytes / 2;
}

static void produce(struct qp *qp, struct cq *cq, union cqe cqe, const uint8_t *in_cqe,
                    uint8_t syndrome) {
    if (syndrome) qp->attr.qp_state = IBV_QPS_ERR;
    if (!has_room(cq)) return;
    cqe.good.srqn_uidx = htobe32(qp->user_index);
    cqe.good.sop_drop_qpn |= htobe32(qp->number);
    cqe.good.op_own |= cq->produced / cq->entries & MLX5_CQE_OWNER_MASK;
    cqe.bad.syndrome = syndrome;
    // In an entry of 128 bytes, the CQE is the second half.
    union cqe entry[2] = {[1] = cqe};
    if (in_cqe) {
        uint32_t length = be32toh(cqe.good.byte_cnt);
        bool is_short = length <= sizeof cqe / 2;
        memcpy(&entry[is_short], in_cqe, length);
        entry[1].good.op_own |= is_short ? MLX5_INLINE_SCATTER_32 : MLX5_INLINE_SCATTER_64;
        counts[cq->object.context->device].in_cqe++;
    }
    uint64_t start = cq->ring + (uint64_t)(cq->produced++ % cq->entries) * cq->entry_bytes;
    poke(cq->object.context, start, (uint8_t *)(entry + 2) - cq->entry_bytes, cq->entry_bytes);
}

void complete_send(struct qp *qp, const struct wqe *wqe, const uint8_t *in_cqe, uint8_t syndrome) {
    union cqe cqe = {.good = {.byte_cnt = htobe32(wqe->request.length),
                              .sop_drop_qpn = htobe32((uint32_t)wqe->opcode << 24),
                              .wqe_counter = htobe16(qp->requester.acked.wqe),
                              .op_own = (syndrome ? MLX5_CQE_REQ_ERR : MLX5_CQE_REQ) << 4}};
    if (syndrome || wqe->is_signalled) produce(qp, qp->send_cq, cqe, in_cqe, syndrome);
    qp->requester.acked.wqe += wqe->blocks;
    qp->requester.acked.offset = 0;
}

void complete_receive(struct qp *qp, const struct request *request, const uint8_t *in_cqe,
                      uint8_t syndrome) {
    int kind = syndrome                      ? MLX5_CQE_RESP_ERR
               : request->operation == WRITE ? MLX5_CQE_RESP_WR_IMM
               : request->has_immediate      ? MLX5_CQE_RESP_SEND_IMM
                                             : MLX5_CQE_RESP_SEND;
    union cqe cqe = {.good = {.imm_inval_pkey = request->immediate,
                              .byte_cnt = htobe32(request->length),
                              .wqe_counter = htobe16(qp->responder.wqe++),
                              .op_own = kind << 4}};
    produce(qp, qp->recv_cq, cqe, in_cqe, syndrome);
}

const struct model mlx5 = {
    .name = "mlx5",
    .bar_bytes = DOORBELLS / 2 * PAGE,
    .qp_type = IBV_QPT_RC,
    .max_qps = MAX_QPS,
    .max_cqs = MAX_CQS,
    .required_attributes = {[IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
                            [IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                                            IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
                                            IBV_QP_MIN_RNR_TIMER,
                            [IBV_QPS_RTS] = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                                            IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC},
    .attributes = ~IBV_QP_QKEY,
    .shows_port_state = true,
    .open = open_context,
    .describe = describe,
    .describe_port = describe_port,
    .accepts = accepts,
    .create_cq = create_cq,
    .create_qp = create_qp,
    .forget = forget,
    .read_record = read_record,
    .step = step_rc,
};
