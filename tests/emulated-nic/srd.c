// The scalable reliable datagram transport. Each request waits a random time, and then crosses in
// rounds of packets in random order, so nothing lands or completes in order. A packet whose answer
// is lost crosses again, so RDMA can move the same bytes twice before it completes. A receive is
// used once. Nothing lands after a request has succeeded, but it can after one has timed out.
#include "efa.h"

enum {
    ROUND_PACKETS = 16,
    PACKET_BYTES = 8192,
    PACKETS_A_PASS = 256,
    JITTER_NS = 200000,
    RESEND_NS = 2000000,
    // The hardware's is not documented, and is far longer.
    TIMEOUT_MS = 500,
    RETRY_FOR_EVER = 7,
    MAX_FLIGHTS = 1 << 16,
};

// A request that has been fetched and has not completed. Its packets carry `id` as their PSN.
static struct flight {
    struct qp *qp;
    struct send_entry entry;
    // The low 16 bits are its place in `flights`.
    uint32_t id;
    // Where this round starts, and a bit for each of its packets that has yet to be answered.
    uint32_t offset, unanswered;
    unsigned on_wire, rnr_retries;
    // It has used its receive, which the responder would know by its sequence number.
    bool is_delivered;
    uint64_t due_ns, progress_ns;
} flights[MAX_FLIGHTS];

// The first `flying` are the places in use, and those behind them up to `used` are free again.
static uint16_t places[MAX_FLIGHTS];
static unsigned flying, used;

// When one device last had an answer from another.
static uint64_t heard_ns[DEVICES][DEVICES];

static uint32_t packet_bytes(const struct request *request) {
    return request->operation == SEND ? MAX_SEND : PACKET_BYTES;
}

static uint32_t packet_bit(const struct packet *packet) {
    return 1u << packet->offset / PACKET_BYTES % ROUND_PACKETS;
}

static struct flight *flight_of(const struct packet *packet) {
    struct flight *flight = &flights[packet->psn % MAX_FLIGHTS];
    return flight->qp && flight->id == packet->psn ? flight : NULL;
}

static void start_round(struct flight *flight) {
    const struct request *request = &flight->entry.request;
    uint32_t packets = howmany(request->length - flight->offset, packet_bytes(request));
    flight->unanswered = (1u << MIN(packets ?: 1, ROUND_PACKETS)) - 1;
    flight->due_ns = now_ns + random() % JITTER_NS;
    flight->progress_ns = now_ns;
}

static void launch(struct qp *qp, const struct send_entry *entry) {
    if (flying == used) places[flying] = used++;
    uint16_t place = places[flying++];
    struct flight *flight = &flights[place];
    *flight = (struct flight){.qp = qp, .entry = *entry, .id = (flight->id | place) + MAX_FLIGHTS};
    start_round(flight);
}

static void swap_places(unsigned a, unsigned b) {
    uint16_t place = places[a];
    places[a] = places[b];
    places[b] = place;
}

static void release(unsigned index) {
    flights[places[index]].qp = NULL;
    swap_places(index, --flying);
}

void cancel_requests(const struct qp *qp) {
    for (unsigned index = flying; index--;)
        if (flights[places[index]].qp == qp) release(index);
}

// The responder. Its functions return a status for the requester.

static enum status deliver(struct qp *qp, struct packet *packet, struct flight *flight) {
    struct receive_entry entry;
    if (flight && flight->is_delivered) return OK;
    if (!take_receive(qp, &entry)) {
        counts[packet->to.device].rnr_naks++;
        return REMOTE_NOT_READY;
    }
    if (flight) flight->is_delivered = true;
    enum status status = OK;
    if (packet->request.operation == SEND) {
        uint32_t room = 0;
        for (unsigned i = 0; i < entry.sge_count; i++) room += entry.sges[i].length;
        if (room < packet->length)
            status = BAD_LENGTH;
        else if (!dma(qp, entry.sges, entry.sge_count, IBV_ACCESS_LOCAL_WRITE, 0, packet->bytes,
                      packet->length))
            status = BAD_LKEY;
    }
    finish_receive(qp, &entry, packet, status);
    return !status ? OK : status == BAD_LENGTH ? REMOTE_TOO_SHORT : REMOTE_BAD_STATUS;
}

static enum status serve(struct qp *qp, struct packet *packet, struct flight *flight) {
    const struct request *request = &packet->request;
    if (!qp || !(is_in(qp, IBV_QPS_RTR) || is_in(qp, IBV_QPS_RTS)) || qp->attr.qkey != packet->qkey)
        return REMOTE_BAD_QP;
    if (request->operation == SEND) return deliver(qp, packet, flight);
    if (!has_handle_for(qp, packet->from.device)) return UNKNOWN_PEER;
    struct sge range = {request->remote_iova, request->length, request->rkey};
    uint32_t access = request->operation == READ ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE;
    if (!dma(qp, &range, 1, access, packet->offset, packet->bytes, packet->length))
        return REMOTE_BAD_ADDRESS;
    return request->has_immediate ? deliver(qp, packet, flight) : OK;
}

static bool is_silent(const struct qp *qp) { return !is_in(qp, qp->attr.qp_state); }

// Takes the packet, and returns whether its answer is on the wire.
static bool answer(struct packet *packet, struct flight *flight) {
    struct qp *qp = find_srd_qp(packet->to);
    if (qp && is_silent(qp)) {
        free(packet);
        return false;
    }
    packet->detail = serve(qp, packet, flight);
    packet->answer = packet->detail ? REFUSED : ACK;
    struct address requester = packet->from;
    packet->from = packet->to;
    packet->to = requester;
    return transmit(packet);
}

// The requester.

// The answer to a READ lands for as long as its QP and its key last.
static void take_answer(struct packet *packet, struct flight *flight) {
    struct qp *qp = find_srd_qp(packet->to);
    if (!qp || !is_in(qp, IBV_QPS_RTS) || (!flight && qp->attr.qkey != packet->own_qkey)) return;
    heard_ns[packet->to.device][packet->from.device] = now_ns;
    enum status status = packet->detail;
    if (!status && packet->request.operation == READ &&
        !dma(qp, &packet->local, 1, IBV_ACCESS_LOCAL_WRITE, packet->offset, packet->bytes,
             packet->length))
        status = BAD_LKEY;
    if (!flight) return;
    flight->progress_ns = now_ns;
    if (status == REMOTE_NOT_READY &&
        (qp->attr.rnr_retry == RETRY_FOR_EVER || flight->rnr_retries++ < qp->attr.rnr_retry))
        flight->due_ns = now_ns + JITTER_NS;
    else if (status)
        flight->entry.status = status;
    else if (random() % 100 >= harms[packet->to.device].repeat_percent)
        flight->unanswered &= ~packet_bit(packet);
}

static void send_packet(struct flight *flight, unsigned number) {
    struct qp *qp = flight->qp;
    struct send_entry *entry = &flight->entry;
    uint32_t offset = flight->offset + number * PACKET_BYTES;
    struct packet *packet = new_packet((struct packet){
        .from = {qp->object.context->device, qp->number},
        .to = entry->to,
        .request = entry->request,
        .psn = flight->id,
        .offset = offset,
        .length = MIN(entry->request.length - offset, packet_bytes(&entry->request)),
        .qkey = entry->qkey,
        .own_qkey = qp->attr.qkey,
        .local = entry->sges[0]});
    // The immediate goes with whichever packet is the last to be sent.
    packet->request.has_immediate &=
        flight->unanswered == 1u << number &&
        entry->request.length - flight->offset <= ROUND_PACKETS * PACKET_BYTES;
    if (entry->is_inline) {
        memcpy(packet->bytes, entry->bytes, packet->length);
    } else if (entry->request.operation == READ ? !allows(qp, packet->local, IBV_ACCESS_LOCAL_WRITE)
                                                : !dma(qp, entry->sges, entry->sge_count, 0, offset,
                                                       packet->bytes, packet->length)) {
        entry->status = BAD_LKEY;
        free(packet);
        return;
    }
    flight->on_wire += transmit(packet);
}

// Returns how many packets it has sent.
static unsigned send_round(struct flight *flight) {
    uint32_t left = flight->unanswered;
    // The first is held back, to carry the immediate once the others have landed.
    if (flight->entry.request.has_immediate && left != 1) left &= ~1u;
    unsigned count = __builtin_popcount(left);
    while (left) {
        unsigned number = random() % ROUND_PACKETS;
        if (left >> number & 1) send_packet(flight, number);
        left &= ~(1u << number);
    }
    flight->due_ns = now_ns + RESEND_NS;
    return count;
}

// A packet that is only queued behind others does not time out while those are answered.
static enum status check_timer(const struct flight *flight) {
    unsigned device = flight->qp->object.context->device;
    uint64_t heard = heard_ns[device][flight->entry.to.device];
    uint64_t since = flight->on_wire ? MAX(heard, flight->progress_ns) : flight->progress_ns;
    if (now_ns - since < (harms[device].timeout_ms ?: TIMEOUT_MS) * 1000000ull) return OK;
    return heard ? UNRESPONSIVE : UNREACHABLE;
}

// Returns whether the request has ended, with the status in its entry.
static bool advance(struct flight *flight, unsigned *sent) {
    struct qp *qp = flight->qp;
    struct send_entry *entry = &flight->entry;
    if (is_in(qp, IBV_QPS_ERR))
        entry->status = FLUSHED;
    else if (!has_handle_for(qp, entry->to.device))
        entry->status = BAD_AH;
    // Only those two, and a time-out, leave packets behind.
    else if (entry->status && flight->on_wire && !check_timer(flight))
        return false;
    if (entry->status) return true;
    if (!flight->unanswered) {
        flight->offset += ROUND_PACKETS * PACKET_BYTES;
        if (flight->offset >= entry->request.length) return true;
        start_round(flight);
    }
    if (!flight->on_wire && flight->due_ns <= now_ns &&
        (*sent >= PACKETS_A_PASS || !is_port_free(qp->object.context->device))) {
        // Its turn has not come, which is no fault of the peer.
        flight->progress_ns += now_ns - flight->due_ns;
        flight->due_ns = now_ns;
        return false;
    }
    if ((entry->status = check_timer(flight))) return true;
    if (!flight->on_wire && flight->due_ns <= now_ns) *sent += send_round(flight);
    return false;
}

static bool fetch(struct qp *qp) {
    unsigned before = flying;
    struct send_entry send;
    struct receive_entry receive;
    while (flying < MAX_FLIGHTS && take_send(qp, &send)) launch(qp, &send);
    while (is_in(qp, IBV_QPS_ERR) && take_receive(qp, &receive))
        finish_receive(qp, &receive, &(struct packet){0}, FLUSHED);
    return flying != before;
}

// Timers come after arrivals, so that a pause of this process times nothing out.
bool step_srd(void) {
    bool has_moved = false;
    EACH(qp, qp, QP) {
        if (is_in(qp, IBV_QPS_RTS) || is_in(qp, IBV_QPS_ERR)) has_moved |= fetch(qp);
    }
    for (struct packet *packet; (packet = next_arrival()); has_moved = true) {
        struct flight *flight = flight_of(packet);
        if (packet->answer == NOT_YET) {
            if (answer(packet, flight)) continue;
        } else {
            take_answer(packet, flight);
            free(packet);
        }
        if (flight) flight->on_wire--;
    }
    unsigned sent = 0;
    for (unsigned index = flying; index--;) {
        swap_places(index, random() % (index + 1));
        struct flight *flight = &flights[places[index]];
        if (is_silent(flight->qp) || !advance(flight, &sent)) continue;
        finish_send(flight->qp, &flight->entry, flight->entry.status);
        release(index);
        has_moved = true;
    }
    return has_moved || sent;
}
