// DMA: the memory of other processes, reached by address or through a key.
#include "nic.h"

bool peek(const struct context *context, uint64_t address, void *to, size_t length) {
    struct iovec here = {to, length}, there = {(void *)address, length};
    return process_vm_readv(context->pid, &here, 1, &there, 1, 0) == (ssize_t)length;
}

// The last byte lands last, as it holds the owner bit of a CQE.
bool poke(const struct context *context, uint64_t address, const void *from, size_t length) {
    struct iovec here = {(void *)from, length};
    struct iovec there[] = {{(void *)address, length - 1}, {(void *)(address + length - 1), 1}};
    return process_vm_writev(context->pid, &here, 1, there, 2, 0) == (ssize_t)length;
}

bool is_dying(const struct qp *qp) {
    return !peek(qp->object.context, qp->record, &(char){0}, 1) && errno == ESRCH;
}

static const struct mr *find_key(const struct qp *qp, struct sge sge, uint32_t access) {
    const struct mr *mr = find(MR, sge.key >> 8);
    bool is_allowed = mr && mr->key == sge.key && mr->object.pd == qp->object.pd &&
                      (mr->access & access) == access && sge.iova >= mr->iova &&
                      sge.length <= mr->length && sge.iova - mr->iova <= mr->length - sge.length;
    return is_allowed ? mr : NULL;
}

bool allows(const struct qp *qp, struct sge sge, uint32_t access) {
    return !sge.length || find_key(qp, sge, access);
}

// A peer's bytes that have been acknowledged, and are still on the bus. Oldest first.
static struct late_write {
    struct late_write *next;
    const struct context *owner;
    uint64_t due_ns, address;
    uint32_t length;
    uint8_t bytes[];
} * late_writes, **late_end = &late_writes;

static bool write_late(const struct context *owner, uint64_t address, const uint8_t *bytes,
                       uint32_t length) {
    struct late_write *late = malloc(sizeof *late + length);
    uint64_t due_ns = now_ns + harms[owner->device].lag_ms * 1000000ull;
    *late = (struct late_write){NULL, owner, due_ns, address, length};
    memcpy(late->bytes, bytes, length);
    *late_end = late;
    late_end = &late->next;
    counts[owner->device].late_writes++;
    return true;
}

void place_late_writes(int device) {
    for (late_end = &late_writes; *late_end;) {
        struct late_write *late = *late_end;
        if (late->due_ns > now_ns && (int)late->owner->device != device) {
            late_end = &late->next;
            continue;
        }
        poke(late->owner, late->address, late->bytes, late->length);
        *late_end = late->next;
        free(late);
    }
}

static bool copy(const struct qp *, struct sge, uint32_t access, uint8_t *bytes);

static bool copy_indirect(const struct qp *qp, const struct mr *mr, struct sge range,
                          uint32_t access, uint8_t *bytes) {
    uint64_t offset = range.iova - mr->iova;
    const struct entry *entry = mr->entries;
    unsigned device = qp->object.context->device;
    counts[device].indirect_packets++;
    for (uint32_t left = range.length; left; entry++) {
        if (entry->end <= offset) continue;
        struct sge part = {entry->range.iova + entry->range.length - (entry->end - offset),
                           MIN(left, entry->end - offset), entry->range.key};
        if (entry == mr->entries && mr->depth == 1) part.iova += harms[device].skew_bytes;
        if (!copy(qp, part, access, bytes)) return false;
        bytes += part.length;
        offset += part.length;
        left -= part.length;
    }
    return true;
}

static bool copy(const struct qp *qp, struct sge range, uint32_t access, uint8_t *bytes) {
    const struct context *owner = qp->object.context;
    const struct mr *mr = find_key(qp, range, access);
    if (!mr) return false;
    if (mr->entries) return copy_indirect(qp, mr, range, access, bytes);
    uint64_t address = mr->start + (range.iova - mr->iova);
    if (access == IBV_ACCESS_REMOTE_WRITE && harms[owner->device].lag_ms)
        return write_late(owner, address, bytes, range.length);
    // Nothing else that a NIC does on the bus overtakes its writes.
    place_late_writes(owner->device);
    return access & (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE)
               ? poke(owner, address, bytes, range.length)
               : peek(owner, address, bytes, range.length);
}

bool dma(const struct qp *qp, const struct sge *list, unsigned count, uint32_t access,
         uint32_t offset, uint8_t *bytes, uint32_t length) {
    for (const struct sge *sge = list; length && sge < list + count; sge++) {
        if (offset >= sge->length) {
            offset -= sge->length;
            continue;
        }
        struct sge part = {sge->iova + offset, MIN(length, sge->length - offset), sge->key};
        if (!allows(qp, *sge, access) || !copy(qp, part, access, bytes)) return false;
        bytes += part.length;
        length -= part.length;
        offset = 0;
    }
    return !length;
}
