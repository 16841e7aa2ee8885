// The parts of the NIC process. It has one thread, so a command falls between two packets.
#pragma once
#include "socket.h"
#include <errno.h>
#include <infiniband/mlx5dv.h>
#include <infiniband/verbs.h>
#include <rdma/ib_user_verbs.h>
#include <stdbool.h>
#include <string.h>
#include <sys/param.h>
#include <sys/uio.h>
#include <unistd.h>

enum {
    DEVICES = 4,
    MAX_CONTEXTS = 256,
    MAX_PDS = 1024,
    MAX_MRS = 1 << 17,
    MAX_CQS = 2048,
    MAX_QPS = 2048,
    PAGE = 4096,
    MAX_MTU = 4096,
    MAX_MESSAGE = 1 << 30,
    MAX_WQE_BYTES = 1024,
    MAX_SGES = MAX_WQE_BYTES / sizeof(struct mlx5_wqe_data_seg),
    // A page of the BAR has two doorbell registers, and each QP of a context has its own.
    DOORBELLS = 512,
    BAR_BYTES = DOORBELLS / 2 * PAGE,
};

#define SYNDROME(name) MLX5_CQE_SYNDROME_##name##_ERR

// The time of this pass.
extern uint64_t now_ns;

// objects.c: what the kernel would keep.

// A client. A slot with no process is free, and one with no BAR has not yet opened a device.
struct context {
    pid_t pid;
    int socket, events;
    unsigned device;
    uint8_t *bar;
    // The device has failed under it.
    bool is_dead;
    uint64_t locked_bytes;
};
extern struct context contexts[MAX_CONTEXTS];

enum kind { PD, MR, CQ, QP, KINDS };

// Every object starts with this. A slot with no context is free.
struct object {
    struct context *context;
    struct object *pd;
    // What libibverbs knows it by in events.
    uint64_t cookie;
    uint32_t handle, users, async_events;
};

struct mr {
    struct object object;
    uint64_t start, length, iova, locked_bytes;
    uint32_t key, access;
};

struct cq {
    struct object object;
    // Addresses in the owner, of the CQEs and of the doorbell record.
    uint64_t ring, record;
    uint32_t entries, entry_bytes;
    // Counts of CQEs, and of the events on `channel` that announced them.
    uint32_t produced, consumed, announced, events;
    int channel;
    bool is_overrun;
};

// A place in a send queue: the first block of a WQE, a byte of its message, and that packet's PSN.
struct cursor {
    uint16_t wqe;
    uint32_t offset, psn;
};

struct qp {
    struct object object;
    struct cq *send_cq, *recv_cq;
    struct ib_uverbs_query_qp_resp attr;
    // Addresses in the owner, of the two rings and of the doorbell record.
    uint64_t sq, rq, record;
    uint32_t number, sq_blocks, rq_entries, rq_stride, user_index, doorbell;
    bool scatters_to_cqe;
    // All zero after a reset.
    struct {
        struct cursor acked, sent;
        // The block behind the last that a doorbell has announced.
        uint16_t rung;
        uint64_t waiting_since_ns, paused_until_ns;
        unsigned retries, rnr_retries;
        bool has_gone_back;
    } requester;
    struct {
        uint32_t psn;
        uint16_t wqe;
    } responder;
};

#define EACH(type, name, kind)                                                                     \
    for (struct type *name = NULL; (name = next_object(kind, (struct object *)name));)
void *next_object(enum kind, const struct object *after);
void *find(enum kind, uint32_t handle);
struct qp *find_qp(unsigned device, uint32_t number);
void *create(struct context *, enum kind, struct object *pd, uint64_t cookie);
// Returns an error number. `reply` gets the counts of events that libibverbs must wait for.
int destroy(enum kind, struct object *, uint32_t reply[2]);
void raise_event(struct object *, enum ibv_event_type);
void raise_port_event(unsigned device, enum ibv_event_type);

// commands.c: the kernel's uverbs commands. Returns an error number.

int run_command(struct context *, const struct ib_uverbs_cmd_hdr *, void *reply);

// memory.c: DMA.

struct sge {
    uint64_t iova;
    uint32_t length, key;
};

bool peek(const struct context *, uint64_t address, void *to, size_t length);
bool poke(const struct context *, uint64_t address, const void *from, size_t length);
// A process loses its memory a moment before its device closes. Until then it is only silent.
bool is_dying(const struct qp *);
bool allows(const struct qp *, struct sge, uint32_t access);
// Copies a part of a list's bytes: into the list if `access` writes, and otherwise out of it.
bool dma(const struct qp *, const struct sge *list, unsigned count, uint32_t access,
         uint32_t offset, uint8_t *bytes, uint32_t length);

// mlx5.c: the formats of a ConnectX.

enum operation { WRITE, SEND, READ };

// What a request does, which each of its packets repeats.
struct request {
    enum operation operation;
    bool has_immediate;
    uint32_t immediate, length, rkey;
    uint64_t remote_iova;
};

struct wqe {
    struct request request;
    // Not zero if it is malformed.
    uint8_t syndrome;
    uint8_t opcode, blocks;
    bool is_signalled, is_fenced, is_inline;
    unsigned sge_count;
    union {
        struct sge sges[MAX_SGES];
        uint8_t bytes[MAX_WQE_BYTES];
    };
};

void mlx5_open(void *reply);
int mlx5_create_cq(struct cq *, const void *request, void *reply);
int mlx5_create_qp(struct qp *, const void *request, void *reply);
bool take_doorbell(struct qp *);
// The producer's index in the doorbell record: MLX5_SND_DBR or MLX5_RCV_DBR.
uint16_t posted(const struct qp *, int queue, uint16_t otherwise);
bool fetch_send(const struct qp *, uint16_t index, struct wqe *);
unsigned fetch_receive(const struct qp *, struct sge list[MAX_SGES]);
bool fits_in_cqe(const struct qp *, const struct request *);
// These end the oldest WQE of their queue. A syndrome also puts the QP into the error state.
void complete_send(struct qp *, const struct wqe *, uint8_t syndrome);
void complete_receive(struct qp *, const struct request *, const uint8_t *in_cqe, uint8_t syndrome);
void announce_completions(struct cq *);

// wire.c: links, and their faults.

// A request's packet comes back as its own answer.
enum answer { NOT_YET, ACK, OUT_OF_SEQUENCE, NOT_READY, REFUSED };

struct packet {
    struct packet *next;
    uint64_t due_ns;
    struct address {
        unsigned device;
        uint32_t qp;
    } from, to;
    enum answer answer;
    // The syndrome of REFUSED, or the RNR timer of NOT_READY.
    uint8_t detail;
    struct request request;
    uint32_t psn, offset, length;
    uint8_t bytes[MAX_MTU];
};

bool is_port_up(unsigned device);
bool is_port_free(unsigned device);
// Takes the packet, which is from malloc.
void transmit(struct packet *);
// A packet that has arrived and is now the caller's, or NULL.
struct packet *next_arrival(void);
// Carries out an order of test-link. Returns an error number.
int run_order(const struct hello *, char reply[REPLY_BYTES]);
extern unsigned long rnr_naks[DEVICES];

// rc.c: the reliable connected transport. Returns whether anything moved.

bool step_transport(void);
