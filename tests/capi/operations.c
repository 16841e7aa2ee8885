// Every operation through the C interface, over shared memory and over TCP.

#include "check.h"

static side a, b;

static void fill(void) {
    for (size_t at = 0; at < REGION_BYTES; at++) a.bytes[at] = (unsigned char)(1 + at % 251);
    memset(b.bytes, 0, REGION_BYTES);
}

static void messages(uint32_t transport) {
    spinlane_peer_info info = {.size = sizeof info};
    spinlane_remote_info remote = {.size = sizeof remote};
    OK(spinlane_peer_describe(b.peer, &info));
    OK(spinlane_remote_describe(b.remote, &remote));
    ASSERT(info.transport == transport && info.fault == SPINLANE_OK && info.name[0]);
    ASSERT(remote.peer == info.id && remote.len == REGION_BYTES && remote.rights == 7);

    fill();
    OK(run(&a, OP(.kind = SPINLANE_OP_SEND, .peer = a.peer, .bytes = "hello", .bytes_len = 5)));
    FAILS(run(&b, OP(.kind = SPINLANE_OP_RECEIVE, .region = b.region, .len = 4)),
          SPINLANE_FAULT_TOO_SHORT, "needs 5 bytes");
    ASSERT(SPINLANE_IS_FAULT(done.status) && done.value == 5);
    OK(run(&b, OP(.kind = SPINLANE_OP_RECEIVE, .region = b.region, .offset = 3, .len = 9, .tag = 42)));
    ASSERT(done.value == 5 && done.tag == 42 && done.peer == info.id && !done.buffer);
    ASSERT(!memcmp(b.bytes, "\0\0\0hello\0", 9));

    float ours[] = {1, 2, 3}, theirs[] = {10, 20, 30};
    OK(spinlane_region_write(a.region, 0, theirs, sizeof theirs));
    OK(spinlane_region_write(b.region, 0, ours, sizeof ours));
    OK(run(&a, OP(.kind = SPINLANE_OP_SEND, .peer = a.peer, .region = a.region, .len = sizeof theirs)));
    OK(run(&b, OP(.kind = SPINLANE_OP_RECEIVE, .peer = b.peer, .region = b.region, .len = SPINLANE_REST,
                  .reduce = SPINLANE_REDUCE_PRODUCT, .element = SPINLANE_ELEMENT_F32)));
    OK(spinlane_region_read(b.region, 0, ours, sizeof ours));
    ASSERT(ours[0] == 10 && ours[1] == 40 && ours[2] == 90);
}

static void segments(void) {
    static char first[4], second[8];
    spinlane_segment list[] = {{second, 3}, {NULL, 0}, {first, 2}};
    spinlane_region *region;
    FAILS(spinlane_region_register_segments(a.engine, list, SIZE_MAX, 0, NULL, NULL, &region),
          SPINLANE_ERR_LIMIT, "at most");
    OK(spinlane_region_register_segments(a.engine, list, 3, 0, NULL, NULL, &region));
    OK(spinlane_region_write(region, 0, "hello", 5));
    ASSERT(!strcmp(second, "hel") && !strcmp(first, "lo"));
    FAILS(run(&a, OP(.kind = SPINLANE_OP_SEND, .peer = a.peer, .region = region, .len = 5)),
          SPINLANE_ERR_SPANS_SEGMENTS, "one segment");
    spinlane_region *longer;
    OK(spinlane_region_grow(a.engine, region, &(spinlane_segment){second + 4, 3}, 1, NULL, NULL, &longer));
    OK(spinlane_region_write(longer, 4, "p!!", 3));
    ASSERT(!strcmp(first, "lp") && !strcmp(second + 4, "!!"));
    OK(spinlane_close(longer));
    OK(spinlane_close(region));
}

static void buffers(void) {
    static unsigned char memory[128];
    spinlane_pool *ours, *theirs;
    spinlane_buffer *out, *in, *none;
    spinlane_memory_info info = {.size = sizeof info};
    OK(spinlane_pool_allocate(a.engine, 1, 64, SPINLANE_HOST, &ours));
    OK(spinlane_pool_register(b.engine, memory, sizeof memory, sizeof memory, NULL, NULL, &theirs));
    OK(spinlane_pool_take(ours, &out));
    OK(spinlane_pool_take(theirs, &in));
    FAILS(spinlane_pool_take(ours, &none), SPINLANE_ERR_POOL_EMPTY, "empty");
    OK(spinlane_buffer_describe(out, &info));
    memcpy(info.data, "pooled", 6);

    // A rejected buffer stays the caller's.
    FAILS(run(&a, OP(.kind = SPINLANE_OP_SEND, .peer = a.peer, .buffer = out, .len = 65)),
          SPINLANE_ERR_LOCAL_RANGE, "past the end");
    FAILS(run(&a, OP(.kind = SPINLANE_OP_SEND, .peer = b.peer, .buffer = out, .len = 6)),
          SPINLANE_ERR_FOREIGN_HANDLE, "another engine");
    OK(run(&a, OP(.kind = SPINLANE_OP_SEND, .peer = a.peer, .buffer = out, .len = 6)));
    FAILS(spinlane_buffer_describe(out, &info), SPINLANE_ERR_CLOSED_HANDLE, "submitted");
    OK(spinlane_close(done.buffer));
    OK(spinlane_pool_take(ours, &out));

    spinlane_token token;
    OK(spinlane_submit(b.port, OP(.kind = SPINLANE_OP_RECEIVE, .buffer = in), &token));
    OK(spinlane_wait(b.port, token, PATIENCE_NS, NULL));
    ASSERT(!memcmp(memory, "pooled", 7));
    OK(spinlane_pool_take(theirs, &in));
    const void *handles[] = {ours, theirs, out, in};
    for (size_t at = 0; at < COUNT(handles); at++) OK(spinlane_close(handles[at]));
}

static void transfers(void) {
    uint64_t value;
    fill();
    OK(run(&a, OP(.kind = SPINLANE_OP_WRITE, .region = a.region, .offset = 7, .len = 100,
                  .remote = a.remote, .remote_offset = 1, .signal = 3, .bytes = "done", .bytes_len = 4,
                  .flags = SPINLANE_THEN_SIGNAL | SPINLANE_THEN_SEND | SPINLANE_VISIBLE)));
    ASSERT(done.value == 100 && done.path != 0);
    ASSERT(!b.bytes[0] && !memcmp(b.bytes + 1, a.bytes + 7, 100) && !b.bytes[101]);
    OK(run(&b, OP(.kind = SPINLANE_OP_RECEIVE, .region = b.region, .len = 4)));
    ASSERT(!memcmp(b.bytes, "done", 4));
    OK(run(&a, OP(.kind = SPINLANE_OP_SIGNAL, .peer = a.peer, .signal = 3)));
    OK(run(&b, OP(.kind = SPINLANE_OP_WAIT_SIGNAL, .signal = 3, .value = 2)));
    OK(spinlane_engine_signal(b.engine, 3, &value));
    ASSERT(value == 2);
    FAILS(run(&a, OP(.kind = SPINLANE_OP_WRITE, .region = a.region, .len = 1, .remote = a.remote,
                     .forbidden_paths = UINT64_MAX)), SPINLANE_FAULT_PATH_FORBIDDEN, "forbidden");

    spinlane_plan *plan, *part, *ranges;
    spinlane_pages layout = {.size = sizeof layout, .layers = 3, .page_bytes = 10,
        .source_stride_bytes = 16, .source_layer_bytes = 1000, .destination_layer_bytes = 100};
    OK(spinlane_plan_pages(&layout, (uint32_t[]){5, 2}, (uint32_t[]){0, 1}, 2, &plan));
    OK(spinlane_plan_layers(plan, 2, 3, &part));
    OK(spinlane_plan_bytes(plan, &value));
    ASSERT(value == 60);
    fill();
    OK(run(&b, OP(.kind = SPINLANE_OP_READ, .region = b.region, .remote = b.remote, .plan = part)));
    ASSERT(!b.bytes[100] && !memcmp(b.bytes + 200, a.bytes + 2080, 10));
    ASSERT(!memcmp(b.bytes + 210, a.bytes + 2032, 10));

    spinlane_token token;
    OK(spinlane_plan_ranges((spinlane_range[]){{0, 500, 3}, {9, 400, 2}}, 2, &ranges));
    spinlane_op writes[] = {
        *OP(.kind = SPINLANE_OP_WRITE, .region = a.region, .remote = a.remote, .plan = ranges),
        *OP(.kind = SPINLANE_OP_WRITE, .region = a.region, .len = 8, .remote = a.remote)};
    OK(spinlane_scatter(a.port, writes, COUNT(writes), 77, &token));
    // An operation keeps what it names.
    const void *handles[] = {plan, part, ranges};
    for (size_t at = 0; at < COUNT(handles); at++) OK(spinlane_close(handles[at]));
    OK(spinlane_next(a.port, SPINLANE_FOREVER, &done));
    ASSERT(done.token == token && done.tag == 77 && done.value == 13);
    ASSERT(!memcmp(b.bytes + 500, a.bytes, 3) && !memcmp(b.bytes + 400, a.bytes + 9, 2));
    ASSERT(!memcmp(b.bytes, a.bytes, 8));

    OK(run(&a, OP(.kind = SPINLANE_OP_FETCH_ADD, .remote = a.remote, .remote_offset = 800, .value = 5)));
    ASSERT(done.value == 0);
    OK(run(&a, OP(.kind = SPINLANE_OP_COMPARE_SWAP, .remote = a.remote, .remote_offset = 800,
                  .expected = 5, .value = 9)));
    OK(spinlane_region_read(b.region, 800, &value, sizeof value));
    ASSERT(done.value == 5 && value == 9);
}

static void gates_and_waits(void) {
    spinlane_trigger *trigger;
    spinlane_latch *latch;
    spinlane_token tokens[2];
    uint64_t value;
    fill();
    OK(spinlane_trigger_new(&trigger));
    OK(spinlane_latch_new(0, &latch));
    OK(spinlane_submit(a.port, OP(.kind = SPINLANE_OP_WAIT_SIGNAL, .value = 1, .latch = latch), &tokens[0]));
    OK(spinlane_submit(a.port, OP(.kind = SPINLANE_OP_WRITE, .region = a.region, .len = 8,
        .remote = a.remote, .after_trigger = trigger, .trigger_value = 1, .latch = latch), &tokens[1]));
    PENDING(spinlane_wait_any(a.port, tokens, 2, 20000000, &done));
    PENDING(spinlane_next(a.port, 0, &done));
    ASSERT(!b.bytes[0]);
    OK(spinlane_trigger_bump(trigger));
    OK(spinlane_trigger_value(trigger, &value));
    OK(spinlane_wait_any(a.port, tokens, 2, SPINLANE_FOREVER, &done));
    ASSERT(value == 1 && done.token == tokens[1] && !memcmp(b.bytes, a.bytes, 8));

    PENDING(spinlane_wait_all(a.port, tokens, 1, 0));
    OK(spinlane_cancel(a.port, tokens[0]));
    OK(spinlane_wait_all(a.port, tokens, 1, PATIENCE_NS));
    FAILS(spinlane_poll(a.port, tokens[0], &done), SPINLANE_FAULT_CANCELLED, "cancelled");
    OK(spinlane_latch_releases(latch, &value));
    ASSERT(value == 2);
    FAILS(spinlane_latch_status(latch), SPINLANE_FAULT_CANCELLED, "cancelled");
    OK(spinlane_latch_clear(latch));
    OK(spinlane_latch_status(latch));
    FAILS(run(&a, OP(.kind = SPINLANE_OP_WAIT_SIGNAL, .value = 1, .timeout_ns = 1000)),
          SPINLANE_FAULT_TIMED_OUT, "deadline");
    OK(spinlane_close(trigger));
    OK(spinlane_close(latch));
}

static void local(void) {
    spinlane_plan *plan;
    spinlane_local_copy job = {.size = sizeof job, .source = a.region, .source_offset = 1,
                          .destination = a.region, .destination_offset = 100, .len = 2};
    fill();
    OK(spinlane_local_copy_run(&job));
    job.reduce = SPINLANE_REDUCE_SUM;
    job.element = SPINLANE_ELEMENT_U8;
    OK(spinlane_local_copy_run(&job));
    ASSERT(a.bytes[100] == 4 && a.bytes[101] == 6 && a.bytes[102] == 103);
    OK(spinlane_plan_ranges(&(spinlane_range){8, 2, 1}, 1, &plan));
    job.plan = plan;
    FAILS(spinlane_local_copy_run(&job), SPINLANE_ERR_INVALID_INPUT, "no plan");
    job.len = job.reduce = job.element = 0;
    FAILS(spinlane_local_copy_run_on(&job, 999, NULL), SPINLANE_ERR_NO_DEVICE, "GPU 999");
    OK(spinlane_local_copy_run(&job));
    ASSERT(a.bytes[102] == 10);
    OK(spinlane_close(plan));
}

// AddressSanitizer calls this for each allocation.
static __thread size_t allocations;
void __sanitizer_malloc_hook(const volatile void *block, size_t bytes) {
    (void)block, (void)bytes, allocations++;
}

static void no_allocation(void) {
    spinlane_pool *pool;
    spinlane_buffer *buffer;
    spinlane_token token;
    size_t before = allocations;
    OK(spinlane_pool_allocate(a.engine, 1, 64, SPINLANE_HOST, &pool));
    ASSERT(allocations > before);
    spinlane_op write = *OP(.kind = SPINLANE_OP_WRITE, .region = a.region, .len = 8, .remote = a.remote);
    before = allocations;
    for (int round = 0; round < 20; round++) {
        OK(run(&a, &write));
        OK(spinlane_scatter(a.port, &write, 1, 0, &token));
        OK(spinlane_wait_any(a.port, &token, 1, PATIENCE_NS, NULL));
        FAILS(spinlane_poll(a.port, token, NULL), SPINLANE_ERR_STALE_TOKEN, "stale");
        OK(spinlane_pool_take(pool, &buffer));
        OK(run(&a, OP(.kind = SPINLANE_OP_READ, .buffer = buffer, .len = 8, .remote = a.remote)));
        OK(spinlane_close(done.buffer));
    }
    ASSERT(allocations == before);
    OK(spinlane_close(pool));
}

static void count_peers(void *count, uint32_t level, const char *text) {
    ASSERT(level <= SPINLANE_LOG_INFO);
    if (strstr(text, "transport=")) __atomic_add_fetch((int *)count, 1, __ATOMIC_SEQ_CST);
}

static void metrics(void) {
    size_t len;
    FAILS(spinlane_engine_metrics(a.engine, NULL, 0, &len), SPINLANE_ERR_TOO_SMALL, "needs");
    char *text = malloc(2 * len);
    OK(spinlane_engine_metrics(a.engine, text, 2 * len, &len));
    ASSERT(strlen(text) == len && strstr(text, "cause=\"path_forbidden\"} 1\n"));
    OK(spinlane_region_nic_refusal(a.region, text, len, &len));
    ASSERT(len == 0 && !text[0]);
    free(text);
}

static void revocation_and_loss(void) {
    OK(run(&b, OP(.kind = SPINLANE_OP_REVOKE, .grant = b.grant)));
    FAILS(run(&a, OP(.kind = SPINLANE_OP_WRITE, .region = a.region, .len = 8, .remote = a.remote)),
          SPINLANE_FAULT_REVOKED, "revoked");

    spinlane_peer_event event = {.size = sizeof event};
    spinlane_peer *again;
    OK(spinlane_engine_next_event(a.engine, PATIENCE_NS, &event));
    ASSERT(event.kind == SPINLANE_PEER_UP && event.cause == SPINLANE_OK);
    OK(spinlane_engine_peer(a.engine, event.peer, &again));
    PENDING(spinlane_engine_next_event(a.engine, 0, &event));
    OK(spinlane_peer_disconnect(b.peer));
    OK(spinlane_engine_next_event(a.engine, SPINLANE_FOREVER, &event));
    ASSERT(event.kind == SPINLANE_PEER_DOWN && event.cause == SPINLANE_FAULT_PEER_CLOSED);
    spinlane_peer_info info = {.size = sizeof info};
    OK(spinlane_peer_describe(again, &info));
    ASSERT(info.id == event.peer && info.fault == SPINLANE_FAULT_PEER_CLOSED);
    OK(spinlane_close(again));
    FAILS(spinlane_engine_peer(a.engine, event.peer, &again), SPINLANE_ERR_PEER_LOST, "no peer");
}

int main(void) {
    static int logged;
    OK(spinlane_set_logger(SPINLANE_LOG_INFO, count_peers, &logged));
    FAILS(spinlane_set_logger(SPINLANE_LOG_INFO, count_peers, NULL), SPINLANE_ERR_INVALID_INPUT, "already");
    for (int tcp = 0; tcp < 2; tcp++) {
        connect_sides(&a, &b, tcp ? "tcp" : "shm");
        messages(tcp ? SPINLANE_TRANSPORT_TCP : SPINLANE_TRANSPORT_SHM);
        segments();
        buffers();
        transfers();
        gates_and_waits();
        local();
        no_allocation();
        metrics();
        revocation_and_loss();
        close_side(&a);
        close_side(&b);
    }
    ASSERT(logged >= 4);
    return 0;
}
