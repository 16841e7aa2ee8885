// The tables of PDs, MRs, AHs, CQs and QPs, and their events.
#include "nic.h"

// The key 0x100 ends a scatter list on mlx5, so no MR may have the handle 1.
enum { FIRST_HANDLE = 2 };

struct context contexts[MAX_CONTEXTS];
static struct pd pds[FIRST_HANDLE + MAX_PDS];
static struct mr mrs[FIRST_HANDLE + MAX_MRS];
static struct ah ahs[FIRST_HANDLE + MAX_AHS];
static struct cq cqs[FIRST_HANDLE + MAX_CQS];
static struct qp qps[FIRST_HANDLE + MAX_QPS];

#define TABLE(array)                                                                               \
    { (char *)array, sizeof *array, COUNT(array), FIRST_HANDLE, FIRST_HANDLE }
static struct table {
    char *slots;
    size_t slot_bytes;
    // Every slot before `first_free` is taken, and none from `end` on.
    uint32_t capacity, first_free, end;
} tables[KINDS] = {
    [PD] = TABLE(pds), [MR] = TABLE(mrs), [AH] = TABLE(ahs), [CQ] = TABLE(cqs), [QP] = TABLE(qps)};

static struct object *slot(enum kind kind, uint32_t handle) {
    return (void *)(tables[kind].slots + handle * tables[kind].slot_bytes);
}

void *find(enum kind kind, uint32_t handle) {
    return handle < tables[kind].end && slot(kind, handle)->context ? slot(kind, handle) : NULL;
}

void *next_object(enum kind kind, const struct object *after) {
    for (uint32_t handle = after ? after->handle + 1 : 0; handle < tables[kind].end; handle++)
        if (slot(kind, handle)->context) return slot(kind, handle);
    return NULL;
}

unsigned count_objects(enum kind kind, unsigned device) {
    unsigned count = 0;
    EACH(object, object, kind) count += object->context->device == device;
    return count;
}

// An RC QP's number is its handle, plus a multiple of the table's size that differs at each reuse.
struct qp *find_qp(unsigned device, uint32_t number) {
    struct qp *qp = find(QP, number % COUNT(qps));
    return qp && qp->number == number && qp->object.context->device == device ? qp : NULL;
}

void *create(struct context *context, enum kind kind, struct object *pd, uint64_t cookie) {
    static uint8_t key_uses[COUNT(mrs)];
    static uint32_t qps_made;
    struct table *table = &tables[kind];
    while (find(kind, table->first_free)) table->first_free++;
    uint32_t handle = table->first_free;
    if (handle == table->capacity) return NULL;
    table->end = MAX(table->end, handle + 1);

    struct object *object = memset(slot(kind, handle), 0, table->slot_bytes);
    *object = (struct object){.context = context, .pd = pd, .cookie = cookie, .handle = handle};
    if (pd) pd->users++;
    if (kind == MR) mrs[handle].key = handle << 8 | key_uses[handle]++;
    if (kind == QP) qps[handle].number = qps_made++ % (0xffffff / COUNT(qps)) * COUNT(qps) + handle;
    return object;
}

// Takes an object's unread events out of a pipe, and counts them.
static uint32_t withdraw(int pipe, size_t event_bytes, uint64_t cookie) {
    static char events[1 << 16];
    uint32_t count = 0;
    ssize_t length = read(pipe, events, sizeof events);
    for (char *event = events; event < events + length; event += event_bytes) {
        if (!memcmp(event, &cookie, sizeof cookie))
            count++;
        else if (write(pipe, event, event_bytes) < 0)
            break;
    }
    return count;
}

int destroy(enum kind kind, struct object *object, uint32_t reply[2]) {
    if (!object) return EINVAL;
    if (object->users) return EBUSY;
    if (object->async_events)
        object->async_events -= withdraw(object->context->events,
                                         sizeof(struct ib_uverbs_async_event_desc), object->cookie);
    if (kind == QP) {
        struct qp *qp = (void *)object;
        model->forget(qp);
        qp->send_cq->object.users--;
        qp->recv_cq->object.users--;
        reply[0] = object->async_events;
    } else if (kind == CQ) {
        struct cq *cq = (void *)object;
        if (cq->channel >= 0) {
            cq->events -= withdraw(cq->channel, sizeof object->cookie, object->cookie);
            close(cq->channel);
        }
        reply[0] = cq->events;
        reply[1] = object->async_events;
    } else if (kind == AH) {
        ((struct pd *)object->pd)->handles_for[((struct ah *)object)->device]--;
    } else if (kind == MR) {
        release_entries((struct mr *)object);
        object->context->locked_bytes -= ((struct mr *)object)->locked_bytes;
    }
    if (object->pd) object->pd->users--;
    object->context = NULL;
    tables[kind].first_free = MIN(tables[kind].first_free, object->handle);
    return 0;
}

static bool send_event(struct context *context, uint64_t element, enum ibv_event_type type) {
    struct ib_uverbs_async_event_desc event = {.element = element, .event_type = type};
    return !context->is_dead && write(context->events, &event, sizeof event) > 0;
}

void raise_event(struct object *object, enum ibv_event_type type) {
    object->async_events += send_event(object->context, object->cookie, type);
}

void raise_port_event(unsigned device, enum ibv_event_type type) {
    for (struct context *context = contexts; context < contexts + MAX_CONTEXTS; context++) {
        if (!context->bar || context->device != device) continue;
        send_event(context, 1, type);
        context->is_dead |= type == IBV_EVENT_DEVICE_FATAL;
    }
}

bool has_room(struct cq *cq) {
    place_late_writes(cq->object.context->device);
    if (cq->produced - cq->consumed >= cq->entries) model->read_record(cq);
    if (cq->produced - cq->consumed >= cq->entries && !cq->is_overrun) {
        cq->is_overrun = true;
        raise_event(&cq->object, IBV_EVENT_CQ_ERR);
    }
    return !cq->is_overrun;
}

// A CQE is announced once, even if the CQ is armed again before it has been polled.
void announce_completions(struct cq *cq) {
    if (cq->channel < 0 || cq->produced == cq->consumed || cq->produced == cq->announced) return;
    if (!model->read_record(cq)) return;
    cq->announced = cq->produced;
    cq->events += write(cq->channel, &cq->object.cookie, sizeof cq->object.cookie) > 0;
}
