// The two rails, 0 to 1 and 2 to 3, and the faults that test-link puts on them.
#include "nic.h"

enum { HEADER_BYTES = 64 };

static struct port {
    bool is_down;
    // These harm what leaves the port. Zero is no harm.
    struct {
        unsigned delay_ms, loss_percent, rate_mbit, mtu_bytes;
    } harm;
    uint64_t busy_until_ns;
    // What has left it and not yet arrived, oldest first.
    struct packet *first, *last;
} ports[DEVICES];

unsigned long rnr_naks[DEVICES];

bool is_port_up(unsigned device) { return !ports[device].is_down; }

bool is_port_free(unsigned device) { return ports[device].busy_until_ns <= now_ns; }

static uint32_t payload_bytes(const struct packet *packet) {
    return packet->answer == (packet->request.operation == READ ? ACK : NOT_YET) ? packet->length
                                                                                 : 0;
}

static bool is_lost(const struct port *port, const struct packet *packet) {
    return port->is_down || packet->to.device / 2 != packet->from.device / 2 ||
           ports[packet->to.device].is_down || random() % 100 < port->harm.loss_percent ||
           (port->harm.mtu_bytes && payload_bytes(packet) > port->harm.mtu_bytes);
}

void transmit(struct packet *packet) {
    struct port *port = &ports[packet->from.device];
    if (is_lost(port, packet)) {
        free(packet);
        return;
    }
    uint64_t bits = 8ull * (HEADER_BYTES + payload_bytes(packet));
    port->busy_until_ns = MAX(port->busy_until_ns, now_ns);
    if (port->harm.rate_mbit) port->busy_until_ns += bits * 1000 / port->harm.rate_mbit;
    packet->due_ns = port->busy_until_ns + port->harm.delay_ms * 1000000ull;
    packet->next = NULL;
    *(port->first ? &port->last->next : &port->first) = packet;
    port->last = packet;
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
    raise_port_event(device, is_down ? IBV_EVENT_PORT_ERR : IBV_EVENT_PORT_ACTIVE);
}

// What was held up arrives at once, so that it cannot hold up the next test.
static void heal(struct port *port) {
    memset(&port->harm, 0, sizeof port->harm);
    port->busy_until_ns = 0;
    for (struct packet *packet = port->first; packet; packet = packet->next) packet->due_ns = 0;
}

static unsigned count_objects(enum kind kind, unsigned device) {
    unsigned count = 0;
    EACH(object, object, kind) count += object->context->device == device;
    return count;
}

int run_order(const struct hello *hello, char reply[REPLY_BYTES]) {
    unsigned device = hello->device;
    struct port *port = &ports[device];
#define IS(name) !strncmp(hello->order, name, sizeof hello->order)
    if (IS("down") || IS("up"))
        set_port(device, IS("down"));
    else if (IS("delay"))
        port->harm.delay_ms = hello->value;
    else if (IS("loss"))
        port->harm.loss_percent = hello->value;
    else if (IS("rate"))
        port->harm.rate_mbit = hello->value;
    else if (IS("mtu"))
        port->harm.mtu_bytes = hello->value;
    else if (IS("heal"))
        heal(port);
    else if (IS("fatal"))
        raise_port_event(device, IBV_EVENT_DEVICE_FATAL);
    else if (IS("rnr"))
        snprintf(reply, REPLY_BYTES, "%lu\n", rnr_naks[device]);
    else if (IS("qp"))
        snprintf(reply, REPLY_BYTES, "%u\n", count_objects(QP, device));
    else if (IS("mr"))
        snprintf(reply, REPLY_BYTES, "%u\n", count_objects(MR, device));
    else if (IS("cq"))
        snprintf(reply, REPLY_BYTES, "%u\n", count_objects(CQ, device));
    else if (IS("name"))
        snprintf(reply, REPLY_BYTES, "mlx5_%u\n", device);
    else
        return EINVAL;
    return 0;
}
