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

bool allows(const struct qp *qp, struct sge sge, uint32_t access) {
    const struct mr *mr = find(MR, sge.key >> 8);
    if (!sge.length) return true;
    return mr && mr->key == sge.key && mr->object.pd == qp->object.pd &&
           (mr->access & access) == access && sge.iova >= mr->iova && sge.length <= mr->length &&
           sge.iova - mr->iova <= mr->length - sge.length;
}

bool dma(const struct qp *qp, const struct sge *list, unsigned count, uint32_t access,
         uint32_t offset, uint8_t *bytes, uint32_t length) {
    bool writes = access & (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
    for (const struct sge *sge = list; length && sge < list + count; sge++) {
        if (offset >= sge->length) {
            offset -= sge->length;
            continue;
        }
        if (!allows(qp, *sge, access)) return false;
        const struct mr *mr = find(MR, sge->key >> 8);
        uint64_t address = mr->start + (sge->iova - mr->iova) + offset;
        uint32_t part = MIN(length, sge->length - offset);
        const struct context *owner = qp->object.context;
        if (!(writes ? poke(owner, address, bytes, part) : peek(owner, address, bytes, part)))
            return false;
        bytes += part;
        length -= part;
        offset = 0;
    }
    return !length;
}
