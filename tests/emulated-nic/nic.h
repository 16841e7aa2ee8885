// The parts of the NIC process. It has one thread, so a command falls between two packets.
#pragma once
#include "socket.h"
#include <errno.h>
#include <infiniband/verbs.h>
#include <rdma/ib_user_verbs.h>
#include <stdbool.h>
#include <string.h>
#include <sys/param.h>
#include <sys/uio.h>
#include <unistd.h>

enum {
    // The first four are two rails. The others are for test-machine.
    RAIL_DEVICES = 4,
    DEVICES = RAIL_DEVICES + 32,
    MAX_CONTEXTS = 256,
    MAX_PDS = 1024,
    MAX_MRS = 1 << 17,
    MAX_CQS = 2048,
    MAX_QPS = 2048,
    PAGE = 4096,
    MAX_AHS = 1 << 14,
    MAX_MESSAGE = 1 << 30,
};

// The time of this pass.
extern uint64_t now_ns;

// objects.c: what the kernel would keep.

// A client. A slot with no process is free, and one with no BAR has not yet opened a device.
struct context {
    pid_t pid;
    int socket, events;
    unsigned device;
    uint8_t *bar;
    // How much of it an EFA has handed out.
    uint64_t bar_used;
    // The device has failed under it.
    bool is_dead;
    uint64_t locked_bytes;
};
extern struct context contexts[MAX_CONTEXTS];

enum kind { PD, MR, AH, CQ, QP, KINDS };

// Every object starts with this. A slot with no context is free.
struct object {
    struct context *context;
    struct object *pd;
    // What libibverbs knows it by in events.
    uint64_t cookie;
    uint32_t handle, users, async_events;
};

struct pd {
    struct object object;
    // How many of its address handles name each device.
    uint32_t handles_for[DEVICES];
};

struct ah {
    struct object object;
    unsigned device;
};

struct sge {
    uint64_t iova;
    uint32_t length, key;
};

struct mr {
    struct object object;
    uint64_t start, length, iova, locked_bytes;
    uint32_t key, access;
    // Only an indirect key has these. `end` is the offset in it behind the entry.
    struct entry {
        uint64_t end;
        struct sge range;
    } * entries;
    unsigned entry_count, depth;
};

struct cq {
    struct object object;
    // Of the CQEs and the doorbell record: addresses in the owner, or on EFA offsets in the BAR.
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
    // Where the two rings and the doorbell record are, as for a CQ.
    uint64_t sq, rq, record;
    uint32_t number, sq_blocks, rq_entries, rq_stride, user_index, doorbell;
    bool shares_doorbell, has_rung;
    // Whether short receives, and the answers to short READs, land inside their CQE.
    bool scatters_receives, scatters_reads;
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
unsigned count_objects(enum kind, unsigned device);
// Whether a CQE fits. The first that does not raises an event, and none fits after it.
bool has_room(struct cq *);
void announce_completions(struct cq *);
void raise_event(struct object *, enum ibv_event_type);
void raise_port_event(unsigned device, enum ibv_event_type);

// commands.c: the kernel's uverbs commands. Returns an error number.

int run_command(struct context *, const struct ib_uverbs_cmd_hdr *, void *reply);

// devx.c: indirect keys.

int create_devx_object(struct context *, const struct devx_command *, uint32_t *handle);
void release_entries(struct mr *);

// mlx5.c and efa.c: what differs between the kinds of device. All of one run are of one kind.

extern const struct model {
    const char *name;
    uint64_t bar_bytes;
    enum ibv_qp_type qp_type;
    unsigned max_qps, max_cqs;
    // The attributes that a QP needs to enter each state, and those that it has at all.
    int required_attributes[IBV_QPS_RTS + 1], attributes;
    bool shows_port_state;
    // A `request` and a `reply` are the vendor's parts of a command.
    void (*open)(void *reply);
    void (*describe)(struct ib_uverbs_query_device_resp *, void *reply);
    void (*describe_port)(unsigned device, struct ib_uverbs_query_port_resp *);
    bool (*accepts)(const struct mr *);
    int (*create_cq)(struct cq *, const void *request, void *reply);
    int (*create_qp)(struct qp *, const void *request, void *reply);
    // Drops the work of a QP that is reset or destroyed.
    void (*forget)(struct qp *);
    // Learns how far the owner has polled, and returns whether the CQ is armed behind its newest
    // CQE.
    bool (*read_record)(struct cq *);
    // Runs the transport for one pass, and returns whether anything moved.
    bool (*step)(void);
} mlx5, efa, *model;

// memory.c: DMA.

bool peek(const struct context *, uint64_t address, void *to, size_t length);
bool poke(const struct context *, uint64_t address, const void *from, size_t length);
// A process loses its memory a moment before its device closes. Until then it is only silent.
bool is_dying(const struct qp *);
bool allows(const struct qp *, struct sge, uint32_t access);
// Copies a part of a list's bytes: into the list if `access` writes, and otherwise out of it.
bool dma(const struct qp *, const struct sge *list, unsigned count, uint32_t access,
         uint32_t offset, uint8_t *bytes, uint32_t length);

// Places the bytes that `lag` holds back: those that are due, and all of `device` if it is one.
void place_late_writes(int device);

// wire.c: links, and their faults.

enum operation { SEND, READ, WRITE };

// What a request does, which each of its packets repeats.
struct request {
    enum operation operation;
    bool has_immediate;
    uint32_t immediate, length, rkey;
    uint64_t remote_iova;
};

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
    // The syndrome or status of REFUSED, or the RNR timer of NOT_READY.
    uint8_t detail;
    struct request request;
    uint32_t psn, offset, length;
    // Only RC has this: how many READs the requester may have in flight.
    uint8_t max_reads;
    // Only SRD has these: the queue keys of both ends, and where the answer to a READ goes.
    uint32_t qkey, own_qkey;
    struct sge local;
    uint8_t bytes[];
};

// What test-link has done to a device. Zero is no harm.
extern struct harm {
    // These harm what leaves the port.
    unsigned delay_ms, loss_percent, rate_mbit, mtu_bytes;
    unsigned repeat_percent, timeout_ms, muted_pid, max_qps, max_mr_kib, lag_ms;
    // The second makes indirect keys take their first entry from so far into it.
    unsigned refuses_devx, skew_bytes;
} harms[DEVICES];

bool is_port_up(unsigned device);
bool is_port_free(unsigned device);
// Whether a QP is in that state, and can be heard.
bool is_in(const struct qp *, enum ibv_qp_state);
// A copy of `header` from malloc, with room for its `length`.
struct packet *new_packet(struct packet header);
// Takes the packet, and returns whether it will arrive.
bool transmit(struct packet *);
// A packet that has arrived and is now the caller's, or NULL.
struct packet *next_arrival(void);
// Carries out an order of test-link. Returns an error number.
int run_order(const struct hello *, char reply[REPLY_BYTES]);

// What test-link can print of a device.
extern struct counts {
    unsigned long rnr_naks, in_cqe, late_writes, indirect_packets;
} counts[DEVICES];
