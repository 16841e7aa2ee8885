// The one firmware command that DEVX passes on here: CREATE_MKEY, for an indirect key. Such a key
// lays ranges of other keys end to end. Fields have their place in bits, as in mlx5_ifc.h.
#include "mlx5.h"

enum {
    CREATE_MKEY = 0x200,
    ACCESS_MODE_KLM = 2,
    // Where the key's context and its entries start in the command.
    CONTEXT = 0x80,
    ENTRIES = 0x880,
    ENTRY_BITS = 0x80,
    ANY_QP = 0xffffff,
    MAX_INDIRECTION = 4,
};

static uint64_t field(const uint8_t *command, unsigned start, unsigned bits) {
    uint64_t value = 0;
    for (unsigned bit = start; bit < start + bits; bit++)
        value = value << 1 | (command[bit / 8] >> (7 - bit % 8) & 1);
    return value;
}

void release_entries(struct mr *mr) {
    for (unsigned i = 0; i < mr->entry_count; i++)
        ((struct object *)find(MR, mr->entries[i].range.key >> 8))->users--;
    free(mr->entries);
}

// Returns whether they are sound, and cover the key's length.
static bool take_entries(struct mr *mr, const uint8_t *command, unsigned count) {
    uint64_t end = 0;
    mr->entries = calloc(count, sizeof *mr->entries);
    for (unsigned at = ENTRIES; end < mr->length && mr->entry_count < count; at += ENTRY_BITS) {
        struct sge range = {.length = field(command, at, 32),
                            .key = field(command, at + 0x20, 32),
                            .iova = field(command, at + 0x40, 64)};
        struct mr *below = find(MR, range.key >> 8);
        if (!below || below->key != range.key || below->object.pd != mr->object.pd ||
            !range.length || range.length > 1u << 31)
            return false;
        below->object.users++;
        mr->depth = MAX(mr->depth, below->depth + 1);
        mr->entries[mr->entry_count++] = (struct entry){end += range.length, range};
    }
    return end >= mr->length && mr->depth <= MAX_INDIRECTION;
}

int create_devx_object(struct context *context, const struct devx_command *in, uint32_t *handle) {
    static uint8_t command[1 << 16];
#define MKC(start, bits) field(command, CONTEXT + start, bits)
    if (model != &mlx5 || harms[context->device].refuses_devx) return EOPNOTSUPP;
    if (in->in_bytes < ENTRIES / 8 || in->out_bytes < 16) return EINVAL;
    if (!peek(context, in->in, command, in->in_bytes)) return EFAULT;
    if (field(command, 0, 16) != CREATE_MKEY || (MKC(3, 3) << 2 | MKC(0x16, 2)) != ACCESS_MODE_KLM)
        return EOPNOTSUPP;
    struct object *pd = find(PD, MKC(0x68, 24));
    uint64_t room = MKC(0x1a0, 32), given = field(command, 0x300, 32);
    bool is_free = MKC(1, 1), may_read = MKC(0x15, 1);
    if (!pd || pd->context != context || is_free || !may_read || MKC(0x20, 24) != ANY_QP ||
        room % 4 || given > room || (ENTRIES + given * ENTRY_BITS) / 8 > in->in_bytes)
        return EREMOTEIO;

    struct mr *mr = create(context, MR, pd, 0);
    if (!mr) return ENOMEM;
    mr->key = mr->object.handle << 8 | MKC(0x38, 8);
    mr->iova = MKC(0x80, 64);
    mr->length = MKC(0xc0, 64);
    mr->access = MKC(0x12, 1) * IBV_ACCESS_REMOTE_WRITE | MKC(0x13, 1) * IBV_ACCESS_REMOTE_READ |
                 MKC(0x14, 1) * IBV_ACCESS_LOCAL_WRITE;
    uint32_t out[4] = {[2] = htobe32(*handle = mr->object.handle)};
    if (mr->length && take_entries(mr, command, given) && poke(context, in->out, out, sizeof out))
        return 0;
    destroy(MR, &mr->object, NULL);
    return EREMOTEIO;
}
