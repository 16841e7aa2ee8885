// The rails, 0 to 1 and 2 to 3, the fabric of the other devices, and the faults that test-link puts
// on them.
#include "nic.h"

enum { HEADER_BYTES = 64 };

static struct port {
    bool is_down;
    // Ports reach each other if this is the same. Zero stands for its rail.
    unsigned fabric;
    uint64_t busy_until_ns;
    // What has left it and not yet arrived, oldest first.
    struct packet *first, *last;
} ports[DEVICES];

struct harm harms[DEVICES];
struct counts counts[DEVICES];

bool is_port_up(unsigned device) { return !ports[device].is_down; }

bool is_port_free(unsigned device) { return ports[device].busy_until_ns <= now_ns; }

bool is_in(const struct qp *qp, enum ibv_qp_state state) {
    const struct context *context = qp->object.context;
    return qp->attr.qp_state == state && !context->is_dead &&
           context->pid != (pid_t)harms[context->device].muted_pid;
}

struct packet *new_packet(struct packet header) {
    return memcpy(malloc(sizeof header + header.length), &header, sizeof header);
}

static uint32_t payload_bytes(const struct packet *packet) {
    return packet->answer == (packet->request.operation == READ ? ACK : NOT_YET) ? packet->length
                                                                                 : 0;
}

static unsigned rail(unsigned device) { return MIN(device, RAIL_DEVICES) / 2; }

static bool are_joined(unsigned a, unsigned b) {
    return b < DEVICES && ports[a].fabric == ports[b].fabric &&
           (ports[a].fabric || rail(a) == rail(b));
}

static bool is_lost(const struct packet *packet) {
    unsigned from = packet->from.device, to = packet->to.device;
    return !are_joined(from, to) || ports[from].is_down || ports[to].is_down ||
           random() % 100 < harms[from].loss_percent ||
           (harms[from].mtu_bytes && payload_bytes(packet) > harms[from].mtu_bytes);
}

bool transmit(struct packet *packet) {
    struct port *port = &ports[packet->from.device];
    const struct harm *harm = &harms[packet->from.device];
    if (is_lost(packet)) {
        free(packet);
        return false;
    }
    uint64_t bits = 8ull * (HEADER_BYTES + payload_bytes(packet));
    port->busy_until_ns = MAX(port->busy_until_ns, now_ns);
    if (harm->rate_mbit) port->busy_until_ns += bits * 1000 / harm->rate_mbit;
    packet->due_ns = port->busy_until_ns + harm->delay_ms * 1000000ull;
    packet->next = NULL;
    *(port->first ? &port->last->next : &port->first) = packet;
    port->last = packet;
    return true;
}

struct packet *next_arrival(void) {
    for (struct port *port = ports; port < ports + DEVICES; port++) {
        struct packet *packet = port->first;
        if (!packet || packet->due_ns > now_ns) continue;
        port->first = packet->next;
        return packet;
    }
    return NULL;
}

static void set_port(unsigned device, bool is_down) {
    if (ports[device].is_down == is_down) return;
    ports[device].is_down = is_down;
    if (model->shows_port_state)
        raise_port_event(device, is_down ? IBV_EVENT_PORT_ERR : IBV_EVENT_PORT_ACTIVE);
}

// What was held up arrives at once, so that it cannot hold up the next test.
static void heal(unsigned device) {
    struct port *port = &ports[device];
    harms[device] = (struct harm){0};
    port->busy_until_ns = 0;
    for (struct packet *packet = port->first; packet; packet = packet->next) packet->due_ns = 0;
}

int run_order(const struct hello *hello, char reply[REPLY_BYTES]) {
    unsigned device = hello->device;
    struct harm *harm = &harms[device];
#define IS(name) !strncmp(hello->order, name, sizeof hello->order)
    if (IS("down") || IS("up"))
        set_port(device, IS("down"));
    else if (IS("delay"))
        harm->delay_ms = hello->value;
    else if (IS("loss"))
        harm->loss_percent = hello->value;
    else if (IS("rate"))
        harm->rate_mbit = hello->value;
    else if (IS("mtu"))
        harm->mtu_bytes = hello->value;
    else if (IS("repeat"))
        harm->repeat_percent = hello->value;
    else if (IS("timeout"))
        harm->timeout_ms = hello->value;
    else if (IS("mute"))
        harm->muted_pid = hello->value;
    else if (IS("max-qp"))
        harm->max_qps = hello->value;
    else if (IS("max-mr"))
        harm->max_mr_kib = hello->value;
    else if (IS("fabric"))
        ports[device].fabric = hello->value;
    else if (IS("lag"))
        harm->lag_ms = hello->value;
    else if (IS("no-devx"))
        harm->refuses_devx = true;
    else if (IS("skew"))
        harm->skew_bytes = hello->value;
    else if (IS("heal"))
        heal(device);
    else if (IS("fatal"))
        raise_port_event(device, IBV_EVENT_DEVICE_FATAL);
    else if (IS("rnr"))
        snprintf(reply, REPLY_BYTES, "%lu\n", counts[device].rnr_naks);
    else if (IS("qp"))
        snprintf(reply, REPLY_BYTES, "%u\n", count_objects(QP, device));
    else if (IS("mr"))
        snprintf(reply, REPLY_BYTES, "%u\n", count_objects(MR, device));
    else if (IS("cq"))
        snprintf(reply, REPLY_BYTES, "%u\n", count_objects(CQ, device));
    else if (IS("ah"))
        snprintf(reply, REPLY_BYTES, "%u\n", count_objects(AH, device));
    else if (IS("in-cqe"))
        snprintf(reply, REPLY_BYTES, "%lu\n", counts[device].in_cqe);
    else if (IS("late"))
        snprintf(reply, REPLY_BYTES, "%lu\n", counts[device].late_writes);
    else if (IS("indirect"))
        snprintf(reply, REPLY_BYTES, "%lu\n", counts[device].indirect_packets);
    else if (IS("name"))
        snprintf(reply, REPLY_BYTES, "%s_%u\n", model->name,
                 device < RAIL_DEVICES ? device : device - RAIL_DEVICES);
    else
        return EINVAL;
    return 0;
}
