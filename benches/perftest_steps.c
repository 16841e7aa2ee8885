// Preloaded into perftest under callgrind, by benches/posting. It gives the NIC time before each poll,
// as the `posting` bench does, and counts only while perftest is in its stride.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <unistd.h>
#include <valgrind/callgrind.h>

// The script asks for one completion in eight requests, of 8,192.
enum { REQUESTS_A_COMPLETION = 8, FROM_COMPLETION = 128, TO_COMPLETION = 896 };

static int (*poll_cq)(struct ibv_cq *, int, struct ibv_wc *);

static int poll_later(struct ibv_cq *cq, int room, struct ibv_wc *to) {
    static int completions, counted_from;
    if (counted_from > 0) CALLGRIND_TOGGLE_COLLECT;
    usleep(10000);
    if (!counted_from && completions >= FROM_COMPLETION) counted_from = completions;
    if (counted_from > 0 && completions >= TO_COMPLETION) {
        printf("{\"count\":%d}\n", (completions - counted_from) * REQUESTS_A_COMPLETION);
        counted_from = -1;
    }
    if (counted_from > 0) CALLGRIND_TOGGLE_COLLECT;
    int count = poll_cq(cq, room, to);
    completions += count;
    return count;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
    if (context->ops.poll_cq != poll_later) poll_cq = context->ops.poll_cq;
    context->ops.poll_cq = poll_later;
    return ((typeof(ibv_alloc_pd) *)dlvsym(RTLD_NEXT, "ibv_alloc_pd", "IBVERBS_1.1"))(context);
}
