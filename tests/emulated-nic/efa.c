// The formats of an EFA: descriptors and completions. Rings and doorbells are all in the BAR.
#include "efa.h"
#include <rdma/efa-abi.h>

enum {
    MAX_SEND_DEPTH = 4096,
    MAX_DEPTH = 1 << 15,
    RECEIVE_DOORBELL = 64,
    // Releases before 46 lack its name.
    CAPS_RDMA_WRITE = 1 << 5,
    KEY_MASK = 0xffffff,
    NO_HANDLE = 0xffff,
    RETRY_FOR_EVER = 7,
};

struct buffer {
    uint32_t length, key;
    uint64_t address;
};

struct send_descriptor {
    uint16_t id;
    uint8_t operation : 4, has_immediate : 1, is_inline : 1, : 1, is_meta : 1;
    uint8_t : 2, is_first : 1, is_last : 1, is_signalled : 1;
    // The length counts inline bytes, or else local buffers.
    uint16_t qp, length;
    uint32_t immediate;
    uint16_t ah;
    uint32_t qkey, reserved[3];
    // For RDMA the remote one comes first.
    struct buffer buffers[2];
};

struct receive_descriptor {
    uint64_t address;
    uint16_t id, length;
    uint32_t key : 24, : 6, is_first : 1, is_last : 1;
};

struct completion {
    uint16_t id;
    uint8_t status, phase : 1, is_send : 1, is_receive : 1, has_immediate : 1, operation : 3;
    uint16_t qp, length, ah, source_qp;
    uint32_t immediate;
    uint16_t length_high, reserved[7];
};

_Static_assert(sizeof(struct send_descriptor) == 64 && sizeof(struct receive_descriptor) == 16 &&
                   sizeof(struct completion) == 32,
               "the layouts of efa_io_defs.h");

// A number is used again as soon as it is free.
static struct qp *numbered[DEVICES][MAX_EFA_QPS];

static bool can(enum operation operation) {
    static const char *const names[] = {[SEND] = "send", [READ] = "read", [WRITE] = "write"};
    static const char *last;
    last = last ?: getenv("EMULATED_NIC_EFA");
    for (unsigned known = operation; known < COUNT(names); known++)
        if (!strcmp(last, names[known])) return true;
    return false;
}

static void open_context(void *reply) {
    *(struct efa_ibv_alloc_ucontext_resp *)reply = (struct efa_ibv_alloc_ucontext_resp){
        .cmds_supp_udata_mask =
            EFA_USER_CMDS_SUPP_UDATA_QUERY_DEVICE | EFA_USER_CMDS_SUPP_UDATA_CREATE_AH,
        .sub_cqs_per_cq = 1,
        .inline_buf_size = MAX_INLINE,
        .max_llq_size = MAX_SEND_DEPTH * sizeof(struct send_descriptor),
        .min_sq_wr = 32};
}

static void describe(struct ib_uverbs_query_device_resp *out, void *reply) {
    out->vendor_id = 0x1d0f;
    out->vendor_part_id = can(WRITE) ? 0xefa1 : 0xefa0;
    out->max_mr = KEY_MASK >> 8;
    out->max_ah = MAX_AHS;
    out->max_qp_wr = MAX_SEND_DEPTH;
    out->max_cqe = MAX_DEPTH;
    out->max_sge = 2;
    out->max_sge_rd = can(READ);
    *(struct efa_ibv_ex_query_device_resp *)reply = (struct efa_ibv_ex_query_device_resp){
        .max_sq_wr = MAX_SEND_DEPTH,
        .max_rq_wr = MAX_DEPTH,
        .max_sq_sge = 2,
        .max_rq_sge = MAX_RECEIVE_SGES,
        .max_rdma_size = can(READ) ? MAX_MESSAGE : 0,
        .device_caps = EFA_QUERY_DEVICE_CAPS_RNR_RETRY | EFA_QUERY_DEVICE_CAPS_CQ_NOTIFICATIONS |
                       (can(READ) ? EFA_QUERY_DEVICE_CAPS_RDMA_READ : 0) |
                       (can(WRITE) ? CAPS_RDMA_WRITE : 0)};
}

static void describe_port(unsigned device, struct ib_uverbs_query_port_resp *out) {
    enum { SPEED_EDR = 32 };
    (void)device;
    out->max_msg_sz = MAX_SEND;
    out->active_speed = SPEED_EDR;
}

static bool accepts(const struct mr *mr) {
    uint32_t known = IBV_ACCESS_LOCAL_WRITE | (can(READ) ? IBV_ACCESS_REMOTE_READ : 0) |
                     (can(WRITE) ? IBV_ACCESS_REMOTE_WRITE : 0);
    return mr->key <= KEY_MASK && !(mr->access % IBV_ACCESS_OPTIONAL_FIRST & ~known);
}

// No part of the BAR is handed out twice, so each starts as zeros. It is sparse.
static uint64_t reserve(struct context *context, uint64_t bytes) {
    uint64_t start = context->bar_used;
    context->bar_used += roundup(bytes, PAGE);
    return start;
}

static uint32_t doorbell(const struct object *object, uint64_t offset) {
    // Acquire: libefa has written the descriptors before it rings.
    return __atomic_load_n((uint32_t *)(object->context->bar + offset), __ATOMIC_ACQUIRE);
}

static int create_cq(struct cq *cq, const void *request, void *reply) {
    struct context *context = cq->object.context;
    cq->entry_bytes = ((const struct efa_ibv_create_cq *)request)->cq_entry_size;
    if (!cq->entries || cq->entries > MAX_DEPTH || cq->entry_bytes > sizeof(struct completion))
        return EINVAL;
    cq->ring = reserve(context, cq->entries * cq->entry_bytes);
    cq->record = reserve(context, PAGE);
    *(struct efa_ibv_create_cq_resp *)reply =
        (struct efa_ibv_create_cq_resp){.comp_mask = EFA_CREATE_CQ_RESP_DB_OFF,
                                        .q_mmap_key = cq->ring,
                                        .q_mmap_size = cq->record - cq->ring,
                                        .cq_idx = cq->object.handle,
                                        .db_mmap_key = cq->record};
    return context->bar_used > efa.bar_bytes ? ENOMEM : 0;
}

// A later store can hide the one that armed, so any store since the last event counts as arming.
static bool read_record(struct cq *cq) {
    uint32_t word = doorbell(&cq->object, cq->record);
    cq->consumed = cq->produced - (uint16_t)(cq->produced - word);
    return (word >> 29 & 3) == cq->events % 4 && cq->consumed != cq->produced;
}

struct qp *find_srd_qp(struct address address) {
    struct qp *qp = address.qp < MAX_EFA_QPS ? numbered[address.device][address.qp] : NULL;
    const struct context *context = qp ? qp->object.context : NULL;
    return context && context->device == address.device && qp->number == address.qp ? qp : NULL;
}

static int create_qp(struct qp *qp, const void *request, void *reply) {
    const struct efa_ibv_create_qp *in = request;
    struct context *context = qp->object.context;
    struct address address = {context->device, 0};
    qp->number = MAX_EFA_QPS;
    while (find_srd_qp(address)) address.qp++;
    if (address.qp == MAX_EFA_QPS) return ENOMEM;
    numbered[address.device][qp->number = address.qp] = qp;
    qp->attr.rnr_retry = RETRY_FOR_EVER;
    qp->sq_blocks = in->sq_ring_size / sizeof(struct send_descriptor);
    qp->rq_entries = in->rq_ring_size / sizeof(struct receive_descriptor);
    qp->sq = reserve(context, in->sq_ring_size);
    qp->rq = reserve(context, in->rq_ring_size);
    qp->record = reserve(context, PAGE);
    *(struct efa_ibv_create_qp_resp *)reply =
        (struct efa_ibv_create_qp_resp){.llq_desc_mmap_key = qp->sq,
                                        .rq_mmap_key = qp->rq,
                                        .rq_mmap_size = qp->record - qp->rq,
                                        .sq_db_mmap_key = qp->record,
                                        .rq_db_mmap_key = qp->record,
                                        .rq_db_offset = RECEIVE_DOORBELL};
    return context->bar_used > efa.bar_bytes ? ENOMEM : 0;
}

static void forget(struct qp *qp) {
    cancel_requests(qp);
    if (qp->record && qp->record < efa.bar_bytes)
        memset(qp->object.context->bar + qp->record, 0, PAGE);
}

bool has_handle_for(const struct qp *qp, unsigned device) {
    return device < DEVICES && ((struct pd *)qp->object.pd)->handles_for[device];
}

static enum status decode(const struct send_descriptor *in, struct send_entry *entry) {
    struct request *request = &entry->request;
    const struct buffer *buffer = in->buffers;
    bool is_send = in->operation == SEND;
    if (!in->is_meta || !in->is_first || !in->is_last || !in->is_signalled) return INTERNAL_ERROR;
    if (!can(in->operation) || (in->is_inline && !is_send)) return UNSUPPORTED;
    if (in->length > (in->is_inline ? MAX_INLINE : is_send ? 2 : 1)) return BAD_LENGTH;
    if (in->is_inline) {
        memcpy(entry->bytes, buffer, request->length = in->length);
        return OK;
    }
    if (!is_send) {
        request->remote_iova = buffer->address;
        request->rkey = buffer++->key;
    }
    for (; entry->sge_count < in->length; buffer++) {
        if (buffer->length > (is_send ? MAX_SEND : MAX_MESSAGE) - request->length)
            return BAD_LENGTH;
        request->length += buffer->length;
        entry->sges[entry->sge_count++] =
            (struct sge){buffer->address, buffer->length, buffer->key & KEY_MASK};
    }
    return OK;
}

bool take_send(struct qp *qp, struct send_entry *entry) {
    if (qp->requester.sent.wqe == (uint16_t)doorbell(&qp->object, qp->record)) return false;
    const struct send_descriptor *ring = (void *)(qp->object.context->bar + qp->sq);
    struct send_descriptor in = ring[qp->requester.sent.wqe++ % qp->sq_blocks];
    *entry = (struct send_entry){.request = {.operation = in.operation,
                                             .has_immediate = in.has_immediate,
                                             .immediate = in.immediate},
                                 .to = {in.ah, in.qp},
                                 .qkey = in.qkey,
                                 .id = in.id,
                                 .is_inline = in.is_inline};
    entry->status = decode(&in, entry);
    return true;
}

bool take_receive(struct qp *qp, struct receive_entry *entry) {
    const struct receive_descriptor *ring = (void *)(qp->object.context->bar + qp->rq);
    uint16_t end = doorbell(&qp->object, qp->record + RECEIVE_DOORBELL);
    *entry = (struct receive_entry){0};
    while (qp->responder.wqe != end && entry->sge_count < MAX_RECEIVE_SGES) {
        struct receive_descriptor in = ring[qp->responder.wqe++ % qp->rq_entries];
        entry->id = in.id;
        entry->sges[entry->sge_count++] = (struct sge){in.address, in.length, in.key};
        if (in.is_last) break;
    }
    return entry->sge_count;
}

static void produce(struct qp *qp, struct cq *cq, struct completion completion) {
    if (!has_room(cq)) return;
    completion.qp = qp->number;
    completion.phase = ~(cq->produced / cq->entries);
    uint8_t *to = cq->object.context->bar + cq->ring;
    to += cq->produced++ % cq->entries * cq->entry_bytes;
    uint32_t first_word = *(uint32_t *)&completion;
    memcpy(to + 4, (uint8_t *)&completion + 4, cq->entry_bytes - 4);
    // Release: libefa reads the rest once it has seen the phase.
    __atomic_store_n((uint32_t *)to, first_word, __ATOMIC_RELEASE);
}

void finish_send(struct qp *qp, const struct send_entry *entry, enum status status) {
    produce(qp, qp->send_cq,
            (struct completion){.id = entry->id,
                                .status = status,
                                .is_send = true,
                                .operation = entry->request.operation});
}

void finish_receive(struct qp *qp, const struct receive_entry *entry, const struct packet *packet,
                    enum status status) {
    const struct request *request = &packet->request;
    unsigned source = packet->from.device;
    produce(qp, qp->recv_cq,
            (struct completion){.id = entry->id,
                                .status = status,
                                .is_receive = true,
                                .operation = request->operation,
                                .has_immediate = request->has_immediate,
                                .immediate = request->immediate,
                                .length = request->length,
                                .length_high = request->length >> 16,
                                .ah = has_handle_for(qp, source) ? source : NO_HANDLE,
                                .source_qp = packet->from.qp});
}

const struct model efa = {
    .name = "efa",
    .bar_bytes = 1ull << 34,
    .qp_type = IBV_QPT_DRIVER,
    .max_qps = EFA_QPS,
    .max_cqs = 512,
    .required_attributes = {[IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY,
                            [IBV_QPS_RTS] = IBV_QP_SQ_PSN},
    .attributes = IBV_QP_STATE | IBV_QP_CUR_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY |
                  IBV_QP_SQ_PSN | IBV_QP_RNR_RETRY,
    .open = open_context,
    .describe = describe,
    .describe_port = describe_port,
    .accepts = accepts,
    .create_cq = create_cq,
    .create_qp = create_qp,
    .forget = forget,
    .read_record = read_record,
    .step = step_srd,
};
