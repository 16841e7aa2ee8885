// The reliable connected transport. A message crosses in packets of the path's MTU, each of which
// is checked against its key and answered. After a gap or a time-out the requester goes back to
// its oldest unanswered packet. So a QP that stops leaves a message half delivered, and packets
// that have left still land after their WQE was flushed.
#include "mlx5.h"

enum { PACKETS_A_PASS = 16, PACKETS_IN_FLIGHT = 256, RETRY_FOR_EVER = 7 };

// How far one PSN is ahead of another. They have 24 bits.
static int32_t ahead(uint32_t psn, uint32_t other) { return (int32_t)((psn - other) << 8) >> 8; }

static struct address peer_of(const struct qp *qp) {
    const struct ib_uverbs_qp_dest *to = &qp->attr.dest;
    return (struct address){(to->is_global ? to->dgid[15] : to->dlid) - 1, qp->attr.dest_qp_num};
}

// The responder. Its functions return a syndrome for the requester.

static uint8_t serve_rdma(struct qp *qp, struct packet *packet) {
    const struct request *request = &packet->request;
    struct sge range = {request->remote_iova, request->length, request->rkey};
    uint32_t access = request->operation == READ ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE;
    if (!(qp->attr.qp_access_flags & access) || !allows(qp, range, access)) {
        qp->attr.qp_state = IBV_QPS_ERR;
        raise_event(&qp->object, IBV_EVENT_QP_ACCESS_ERR);
        return SYNDROME(REMOTE_ACCESS);
    }
    // A real responder refuses only once they are in flight, which a test would seldom reach.
    if (request->operation == READ &&
        (!packet->max_reads || packet->max_reads > qp->attr.max_dest_rd_atomic))
        return SYNDROME(REMOTE_INVAL_REQ);
    if (!dma(qp, &range, 1, access, packet->offset, packet->bytes, packet->length))
        return SYNDROME(REMOTE_OP);
    if (request->has_immediate && packet->offset + packet->length == request->length)
        complete_receive(qp, request, NULL, 0);
    return 0;
}

static uint8_t serve_send(struct qp *qp, struct packet *packet) {
    const struct request *request = &packet->request;
    struct sge list[MAX_SGES];
    unsigned count = fetch_receive(qp, list);
    uint64_t room = 0, end = packet->offset + packet->length;
    for (unsigned i = 0; i < count; i++) room += list[i].length;
    if (room < end) {
        complete_receive(qp, request, NULL, SYNDROME(LOCAL_LENGTH));
        return SYNDROME(REMOTE_INVAL_REQ);
    }
    bool is_in_cqe = fits_in_cqe(qp, request);
    if (!is_in_cqe && !dma(qp, list, count, IBV_ACCESS_LOCAL_WRITE, packet->offset, packet->bytes,
                           packet->length)) {
        complete_receive(qp, request, NULL, SYNDROME(LOCAL_PROT));
        return SYNDROME(REMOTE_OP);
    }
    if (end == request->length) complete_receive(qp, request, is_in_cqe ? packet->bytes : NULL, 0);
    return 0;
}

static enum answer serve(struct qp *qp, struct packet *packet) {
    const struct request *request = &packet->request;
    int32_t lead = ahead(packet->psn, qp->responder.psn);
    if (lead > 0) return OUT_OF_SEQUENCE;
    // Of a packet that comes again, only a READ is done again.
    if (lead < 0 && request->operation != READ) return ACK;
    if ((request->operation == SEND || request->has_immediate) &&
        posted(qp, MLX5_RCV_DBR, qp->responder.wqe) == qp->responder.wqe) {
        counts[packet->to.device].rnr_naks++;
        packet->detail = qp->attr.min_rnr_timer;
        return NOT_READY;
    }
    packet->detail = request->operation == SEND ? serve_send(qp, packet) : serve_rdma(qp, packet);
    if (packet->detail) return REFUSED;
    qp->responder.psn += lead == 0;
    return ACK;
}

// The requester.

static void fail_oldest(struct qp *qp, uint8_t syndrome) {
    struct wqe wqe;
    if (fetch_send(qp, qp->requester.acked.wqe, &wqe)) complete_send(qp, &wqe, NULL, syndrome);
}

static void go_back(struct qp *qp) {
    qp->requester.sent = qp->requester.acked;
    qp->requester.has_gone_back = true;
}

static bool is_waiting(const struct qp *qp) {
    return qp->requester.sent.psn != qp->requester.acked.psn;
}

static void take_ack(struct qp *qp, struct packet *packet) {
    __auto_type own = &qp->requester;
    bool is_read = packet->request.operation == READ;
    bool is_last = packet->offset + packet->length == packet->request.length;
    struct wqe wqe;
    if ((is_read || is_last) && !fetch_send(qp, own->acked.wqe, &wqe)) return;
    bool is_in_cqe = is_read && wqe.is_signalled && fits_in_cqe(qp, &wqe.request);
    if (is_read && !is_in_cqe &&
        !dma(qp, wqe.sges, wqe.sge_count, IBV_ACCESS_LOCAL_WRITE, packet->offset, packet->bytes,
             packet->length)) {
        complete_send(qp, &wqe, NULL, SYNDROME(LOCAL_PROT));
        return;
    }
    own->acked.psn++;
    own->acked.offset += packet->length;
    if (is_last) complete_send(qp, &wqe, is_in_cqe ? packet->bytes : NULL, 0);
    if (ahead(own->acked.psn, own->sent.psn) > 0) own->sent = own->acked;
    own->retries = own->rnr_retries = 0;
    own->has_gone_back = false;
    own->waiting_since_ns = now_ns;
}

// The timer's code counts from 1 for 0.01 ms and about doubles every two steps. 0 is the longest.
static uint64_t rnr_wait_ns(unsigned code) {
    code = code ?: 32;
    return (code % 2 ? 15000ull : 10000ull) << code / 2;
}

static void take_answer(struct qp *qp, struct packet *packet) {
    __auto_type own = &qp->requester;
    int32_t lead = ahead(packet->psn, own->acked.psn);
    if (lead < 0) return;
    if (lead > 0 || packet->answer == OUT_OF_SEQUENCE) {
        if (!own->has_gone_back) go_back(qp);
    } else if (packet->answer == ACK) {
        take_ack(qp, packet);
    } else if (packet->answer == REFUSED) {
        fail_oldest(qp, packet->detail);
    } else if (qp->attr.rnr_retry != RETRY_FOR_EVER && own->rnr_retries++ == qp->attr.rnr_retry) {
        fail_oldest(qp, SYNDROME(RNR_RETRY_EXC));
    } else {
        own->paused_until_ns = now_ns + rnr_wait_ns(packet->detail);
        go_back(qp);
    }
}

static void check_timer(struct qp *qp) {
    __auto_type own = &qp->requester;
    if (!is_waiting(qp) || !qp->attr.timeout) return;
    if (now_ns - own->waiting_since_ns < 4096ull << qp->attr.timeout) return;
    if (own->retries++ == qp->attr.retry_cnt)
        fail_oldest(qp, SYNDROME(TRANSPORT_RETRY_EXC));
    else
        go_back(qp);
}

// Sends the next packet of a WQE, unless that must wait.
static bool send_packet(struct qp *qp, const struct wqe *wqe) {
    __auto_type own = &qp->requester;
    const struct request *request = &wqe->request;
    if (wqe->is_fenced && own->sent.wqe != own->acked.wqe) return false;
    struct packet *packet = new_packet((struct packet){
        .from = {qp->object.context->device, qp->number},
        .to = peer_of(qp),
        .request = *request,
        .max_reads = qp->attr.max_rd_atomic,
        .psn = own->sent.psn,
        .offset = own->sent.offset,
        .length = MIN(request->length - own->sent.offset, 128u << qp->attr.path_mtu)});
    uint8_t syndrome = wqe->syndrome;
    if (!syndrome && wqe->is_inline)
        memcpy(packet->bytes, wqe->bytes + packet->offset, packet->length);
    else if (!syndrome && request->operation != READ &&
             !dma(qp, wqe->sges, wqe->sge_count, 0, packet->offset, packet->bytes, packet->length))
        syndrome = SYNDROME(LOCAL_PROT);
    if (syndrome) {
        // WQEs complete in order, so it fails once those before it are answered.
        if (!is_waiting(qp)) complete_send(qp, wqe, NULL, syndrome);
        free(packet);
        return false;
    }
    if (!is_waiting(qp)) own->waiting_since_ns = now_ns;
    own->sent.psn++;
    own->sent.offset += packet->length;
    if (own->sent.offset == request->length) {
        own->sent.wqe += wqe->blocks;
        own->sent.offset = 0;
    }
    transmit(packet);
    return true;
}

static bool send_packets(struct qp *qp) {
    __auto_type own = &qp->requester;
    if (take_doorbell(qp)) own->rung = posted(qp, MLX5_SND_DBR, own->rung);
    if (now_ns < own->paused_until_ns) return false;
    struct wqe wqe;
    int count = 0;
    for (; count < PACKETS_A_PASS && own->sent.wqe != own->rung; count++) {
        if (ahead(own->sent.psn, own->acked.psn) >= PACKETS_IN_FLIGHT) break;
        if ((!count || !own->sent.offset) && !fetch_send(qp, own->sent.wqe, &wqe)) break;
        if (!send_packet(qp, &wqe)) break;
    }
    return count;
}

static void flush(struct qp *qp) {
    struct wqe wqe;
    uint16_t *oldest = &qp->requester.acked.wqe, end = posted(qp, MLX5_SND_DBR, *oldest);
    while ((int16_t)(end - *oldest) > 0 && fetch_send(qp, *oldest, &wqe))
        complete_send(qp, &wqe, NULL, SYNDROME(WR_FLUSH));
    end = posted(qp, MLX5_RCV_DBR, qp->responder.wqe);
    while ((int16_t)(end - qp->responder.wqe) > 0)
        complete_receive(qp, &(struct request){0}, NULL, SYNDROME(WR_FLUSH));
}

// A packet that no connected QP expects is dropped without a word.
static void receive(struct packet *packet) {
    struct qp *qp = find_qp(packet->to.device, packet->to.qp);
    bool is_expected = qp && (is_in(qp, IBV_QPS_RTR) || is_in(qp, IBV_QPS_RTS)) &&
                       !memcmp(&packet->from, (struct address[]){peer_of(qp)}, sizeof packet->from);
    if (is_expected && packet->answer == NOT_YET) {
        packet->answer = serve(qp, packet);
        if (packet->answer == ACK || !is_dying(qp)) {
            packet->to = packet->from;
            packet->from = (struct address){qp->object.context->device, qp->number};
            transmit(packet);
            return;
        }
    } else if (is_expected && is_in(qp, IBV_QPS_RTS)) {
        take_answer(qp, packet);
    }
    free(packet);
}

// Timers come after arrivals, so that a pause of this process costs no retry.
bool step_rc(void) {
    bool has_moved = false, is_free[DEVICES];
    for (unsigned device = 0; device < DEVICES; device++) is_free[device] = is_port_free(device);
    EACH(qp, qp, QP) {
        if (is_in(qp, IBV_QPS_RTS) && is_free[qp->object.context->device])
            has_moved |= send_packets(qp);
    }
    for (struct packet *packet; (packet = next_arrival()); has_moved = true) receive(packet);
    EACH(qp, qp, QP) {
        if (is_in(qp, IBV_QPS_RTS)) check_timer(qp);
        if (is_in(qp, IBV_QPS_ERR)) flush(qp);
    }
    return has_moved;
}
