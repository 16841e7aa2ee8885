// The parts of an EFA.
#pragma once
#include "nic.h"

enum {
    // Unless an order gives it others, up to the most.
    EFA_QPS = 256,
    MAX_EFA_QPS = 4096,
    // The most that a packet carries, and so a SEND.
    MAX_SEND = 8928,
    MAX_INLINE = 32,
    MAX_RECEIVE_SGES = 3,
};

// A completion's status, which libefa gives as `vendor_err`.
enum status {
    OK,
    FLUSHED,
    INTERNAL_ERROR,
    UNSUPPORTED,
    BAD_AH,
    BAD_LKEY,
    BAD_LENGTH,
    REMOTE_BAD_ADDRESS,
    REMOTE_BAD_QP = 9,
    REMOTE_NOT_READY,
    REMOTE_TOO_SHORT,
    REMOTE_BAD_STATUS,
    UNRESPONSIVE,
    UNKNOWN_PEER,
    UNREACHABLE,
};

// efa.c: the formats.

struct send_entry {
    struct request request;
    struct address to;
    uint32_t qkey;
    uint16_t id;
    // Not OK if it is malformed.
    enum status status;
    bool is_inline;
    unsigned sge_count;
    union {
        struct sge sges[2];
        uint8_t bytes[MAX_INLINE];
    };
};

struct receive_entry {
    uint16_t id;
    unsigned sge_count;
    struct sge sges[MAX_RECEIVE_SGES];
};

struct qp *find_srd_qp(struct address);
bool has_handle_for(const struct qp *, unsigned device);
// These take the next entry that a doorbell has announced, if there is one.
bool take_send(struct qp *, struct send_entry *);
bool take_receive(struct qp *, struct receive_entry *);
void finish_send(struct qp *, const struct send_entry *, enum status);
void finish_receive(struct qp *, const struct receive_entry *, const struct packet *, enum status);

// srd.c: the scalable reliable datagram transport.

bool step_srd(void);
void cancel_requests(const struct qp *);
