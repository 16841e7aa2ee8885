// The parts of a ConnectX.
#pragma once
#include "nic.h"
#include <infiniband/mlx5dv.h>

enum {
    MAX_WQE_BYTES = 1024,
    MAX_SGES = MAX_WQE_BYTES / sizeof(struct mlx5_wqe_data_seg),
};

#define SYNDROME(name) MLX5_CQE_SYNDROME_##name##_ERR

// mlx5.c: the formats.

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

bool take_doorbell(struct qp *);
// The producer's index in the doorbell record: MLX5_SND_DBR or MLX5_RCV_DBR.
uint16_t posted(const struct qp *, int queue, uint16_t otherwise);
bool fetch_send(const struct qp *, uint16_t index, struct wqe *);
unsigned fetch_receive(const struct qp *, struct sge list[MAX_SGES]);
bool fits_in_cqe(const struct qp *, const struct request *);
// These end the oldest WQE of their queue. A syndrome also puts the QP into the error state.
void complete_send(struct qp *, const struct wqe *, const uint8_t *in_cqe, uint8_t syndrome);
void complete_receive(struct qp *, const struct request *, const uint8_t *in_cqe, uint8_t syndrome);

// rc.c: the reliable connected transport.

bool step_rc(void);
