// Mistakes of a C caller. Each gets an error that names its cause, and harms nothing.

#include "check.h"

#include <pthread.h>
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

static side a, b;
static char text[256];
static spinlane_token token;

#define INVALID(call, words) FAILS(call, SPINLANE_ERR_INVALID_INPUT, words)
#define WRITE(...) OP(.kind = SPINLANE_OP_WRITE, .region = a.region, .remote = a.remote, __VA_ARGS__)

// Every function that takes a handle fails so, when it is given `h`.
static void all_refuse(void *h, spinlane_status status, const char *words) {
    spinlane_peer *peer = h;
    spinlane_region *region;
    spinlane_pool *pool;
    spinlane_buffer *buffer;
    spinlane_grant *grant;
    spinlane_remote *remote;
    spinlane_plan *plan;
    spinlane_port *port;
    spinlane_peer_info peer_info = {.size = sizeof peer_info};
    spinlane_peer_event event = {.size = sizeof event};
    spinlane_remote_info remote_info = {.size = sizeof remote_info};
    spinlane_memory_info memory = {.size = sizeof memory};
    uint64_t value;
    size_t len;
#define NO(call) FAILS(spinlane_##call, status, words)
    NO(builder_set(h, "drive", "inline"));
    NO(builder_secret(h, "x", 1));
    NO(builder_config_file(h, "x"));
    NO(builder_ignore_environment(h));
    NO(engine_address(h, text, sizeof text, &len));
    NO(engine_signal(h, 0, &value));
    NO(engine_metrics(h, text, sizeof text, &len));
    NO(engine_connect(h, "", 0, &peer));
    ASSERT(!peer);
    NO(engine_accept(h, 0, &peer));
    NO(engine_myself(h, &peer));
    NO(engine_peer(h, 1, &peer));
    NO(engine_next_event(h, 0, &event));
    NO(region_allocate(h, 1, SPINLANE_HOST, &region));
    NO(region_register(h, text, 1, 0, NULL, NULL, &region));
    NO(region_register_segments(h, NULL, 0, 0, NULL, NULL, &region));
    NO(region_grow(h, h, NULL, 0, NULL, NULL, &region));
    NO(region_describe(h, &memory));
    NO(region_nic_refusal(h, text, sizeof text, &len));
    NO(region_read(h, 0, text, 1));
    NO(region_write(h, 0, text, 1));
    NO(pool_allocate(h, 1, 1, SPINLANE_HOST, &pool));
    NO(pool_register(h, text, 1, 1, NULL, NULL, &pool));
    NO(pool_take(h, &buffer));
    NO(buffer_describe(h, &memory));
    NO(peer_describe(h, &peer_info));
    NO(peer_disconnect(h));
    NO(peer_grant(h, h, 0, 1, SPINLANE_RIGHT_READ, &grant));
    NO(peer_import(h, text, 1, &remote));
    NO(peer_import_text(h, "x", &remote));
    NO(grant_id(h, &value));
    NO(grant_descriptor(h, text, sizeof text, &len));
    NO(grant_descriptor_text(h, text, sizeof text, &len));
    NO(remote_describe(h, &remote_info));
    NO(plan_layers(h, 0, 1, &plan));
    NO(plan_bytes(h, &value));
    NO(trigger_value(h, &value));
    NO(trigger_bump(h));
    NO(trigger_bump_on(h, 0, NULL));
    NO(trigger_address(h, 0, &value));
    NO(latch_hold(h, 0, NULL));
    NO(latch_releases(h, &value));
    NO(latch_status(h));
    NO(latch_clear(h));
    NO(latch_status_address(h, 0, &value));
    NO(port_open(h, 1, &port));
    NO(port_room(h, &len));
    NO(submit(h, WRITE(.len = 1), &token));
    NO(scatter(h, NULL, 0, 0, &token));
    NO(poll(h, 1, NULL));
    NO(wait(h, 1, 0, NULL));
    NO(next(h, 0, NULL));
    NO(wait_any(h, NULL, 0, 0, NULL));
    NO(wait_all(h, NULL, 0, 0));
    NO(cancel(h, 1));
    NO(local_copy_run(&(spinlane_local_copy){.size = sizeof(spinlane_local_copy), .source = h}));
    NO(close(h));
    NO(submit(a.port, OP(.kind = SPINLANE_OP_SEND, .peer = h), &token));
    NO(submit(a.port, OP(.kind = SPINLANE_OP_RECEIVE, .region = h), &token));
    NO(submit(a.port, OP(.kind = SPINLANE_OP_REVOKE, .grant = h), &token));
    NO(submit(a.port, OP(.kind = SPINLANE_OP_FETCH_ADD, .remote = h), &token));
}

static void handles(void) {
    all_refuse(NULL, SPINLANE_ERR_NULL_HANDLE, "is null");
    all_refuse(text, SPINLANE_ERR_WRONG_HANDLE, "no handle");
    FAILS(spinlane_next((void *)a.region, 0, NULL), SPINLANE_ERR_WRONG_HANDLE, "another kind: region");
    FAILS(run(&a, WRITE(.plan = (void *)a.port)), SPINLANE_ERR_WRONG_HANDLE, "another kind: port");

    // A closed handle stays closed, though the next one takes its place in the table.
    spinlane_region *first, *second;
    OK(spinlane_region_allocate(a.engine, 8, SPINLANE_HOST, &first));
    OK(spinlane_close(first));
    OK(spinlane_region_allocate(a.engine, 8, SPINLANE_HOST, &second));
    FAILS(spinlane_region_read(first, 0, text, 1), SPINLANE_ERR_CLOSED_HANDLE, "region was closed");
    FAILS(run(&a, OP(.kind = SPINLANE_OP_RECEIVE, .region = first)), SPINLANE_ERR_CLOSED_HANDLE, "region");
    FAILS(spinlane_close(first), SPINLANE_ERR_CLOSED_HANDLE, "region was closed");
    OK(spinlane_close(second));
    for (int bit = 0; bit < 56; bit++)
        ASSERT(spinlane_plan_bytes((void *)((uintptr_t)0xc9 << 56 | (uintptr_t)1 << bit), &token) ==
               SPINLANE_ERR_CLOSED_HANDLE);
}

static void count(void *releases) { __atomic_add_fetch((int *)releases, 1, __ATOMIC_SEQ_CST); }

static void arguments(void) {
    spinlane_builder *builder;
    spinlane_engine *engine;
    OK(spinlane_builder_new(&builder));
    INVALID(spinlane_builder_new(NULL), "null");
    INVALID(spinlane_set_logger(SPINLANE_LOG_WARN, NULL, NULL), "null");
    INVALID(spinlane_builder_set(builder, NULL, "x"), "the key is null");
    INVALID(spinlane_builder_set(builder, "listen", "\xff"), "not UTF-8");
    FAILS(spinlane_builder_set(builder, "deadlin", "1s"), SPINLANE_ERR_CONFIG, "`deadline`");
    OK(spinlane_builder_config_file(builder, "tests/capi/absent.toml"));
    FAILS(spinlane_engine_start(builder, &engine), SPINLANE_ERR_CONFIG, "absent.toml");
    OK(spinlane_close(builder));

    static int releases;
    spinlane_region *region;
    INVALID(spinlane_region_register(a.engine, NULL, 8, 0, count, &releases, &region), "0x0");
    INVALID(spinlane_region_register(a.engine, text, 8, 2, count, &releases, &region), "REGISTER");
    INVALID(spinlane_region_register(a.engine, text, 8, 0, count, &releases, NULL), "null");
    ASSERT(releases == 3);
    OK(spinlane_region_register(a.engine, "constant", 8, SPINLANE_REGISTER_READ_ONLY, count, &releases, &region));
    FAILS(run(&a, OP(.kind = SPINLANE_OP_RECEIVE, .region = region)), SPINLANE_ERR_READ_ONLY, "read-only");
    ASSERT(releases == 3);
    OK(spinlane_close(region));
    while (__atomic_load_n(&releases, __ATOMIC_SEQ_CST) != 4) sched_yield();
    INVALID(spinlane_region_allocate(a.engine, 8, -2, &region), "SPINLANE_HOST");
    INVALID(spinlane_region_read(a.region, 0, NULL, 1), "null");
    INVALID(spinlane_region_write(a.region, 0, text, SIZE_MAX), "cannot have length");
    INVALID(spinlane_region_read(a.region, REGION_BYTES, text, 1), "65536 bytes long");

    spinlane_grant *grant;
    spinlane_remote *remote;
    size_t len;
    INVALID(spinlane_peer_grant(a.peer, a.region, 0, 1, 8, &grant), "SPINLANE_RIGHT");
    FAILS(spinlane_peer_grant(a.peer, a.region, 9, UINT64_MAX - 1, 1, &grant), SPINLANE_ERR_LOCAL_RANGE, "");
    FAILS(spinlane_peer_import_text(a.peer, "junk", &remote), SPINLANE_ERR_BAD_DESCRIPTOR, "descriptor");
    OK(spinlane_grant_descriptor_text(a.grant, text, sizeof text, &len));
    FAILS(spinlane_peer_import_text(a.peer, text, &remote), SPINLANE_ERR_BAD_DESCRIPTOR, "another engine");
    FAILS(spinlane_grant_descriptor_text(a.grant, text, len, NULL), SPINLANE_ERR_TOO_SMALL, "needs");

    spinlane_plan *plan;
    spinlane_port *port;
    spinlane_event *event;
    uint32_t page = 0;
    spinlane_pages layout = {.size = sizeof layout, .layers = 2, .page_bytes = 8};
    INVALID(spinlane_plan_pages(&layout, &page, NULL, 1, &plan), "destination pages is null");
    INVALID(spinlane_plan_pages(&layout, &page, &page, 1, &plan), "destination_layer_bytes");
    INVALID(spinlane_plan_ranges(&(spinlane_range){UINT64_MAX, 0, 2}, 1, &plan), "overflows");
    INVALID(spinlane_port_open(a.engine, 0, &port), "depth");
    FAILS(spinlane_event_record(999, NULL, &event), SPINLANE_ERR_NO_DEVICE, "GPU 999");
    FAILS(spinlane_event_wrap(999, NULL, &event), SPINLANE_ERR_NO_DEVICE, "GPU 999");
    ASSERT(!strcmp(spinlane_status_name(-100), "SPINLANE_ERR_FULL"));
    ASSERT(!strcmp(spinlane_status_name(12345), "unknown status"));
}

static void operations(void) {
    INVALID(run(&a, NULL), "spinlane_op is null");
    INVALID(spinlane_submit(a.port, WRITE(.len = 1), NULL), "null");
    INVALID(run(&a, OP(.kind = 0)), "kind 0");
    INVALID(run(&a, WRITE(.signal = 1)), "`signal`");
    INVALID(run(&a, WRITE(.flags = 8)), "`flags`");
    INVALID(run(&a, WRITE(.peer = a.peer)), "`peer`");
    INVALID(run(&a, WRITE(.flags = SPINLANE_THEN_SEND, .bytes_len = 3)), "the message is null");
    INVALID(run(&a, OP(.kind = SPINLANE_OP_RECEIVE, .region = a.region, .reduce = 1)), "ELEMENT");
    FAILS(run(&a, WRITE(.offset = REGION_BYTES, .len = 1)), SPINLANE_ERR_LOCAL_RANGE, "local");
    FAILS(run(&a, WRITE(.remote_offset = UINT64_MAX, .len = 1)), SPINLANE_ERR_REMOTE_RANGE, "remote");
    FAILS(run(&a, OP(.kind = SPINLANE_OP_SEND, .peer = a.peer, .bytes = a.bytes, .bytes_len = 1025)),
          SPINLANE_ERR_TOO_LONG, "1024");
    INVALID(spinlane_scatter(a.port, OP(.kind = SPINLANE_OP_SIGNAL), 1, 0, &token), "must be a");
    INVALID(spinlane_scatter(a.port, WRITE(.len = 1), SIZE_MAX, 0, &token), "deeper port");

    spinlane_token tokens[DEPTH];
    size_t room;
    for (int at = 0; at < DEPTH; at++) OK(spinlane_submit(a.port, WRITE(.len = 1), &tokens[at]));
    FAILS(run(&a, WRITE(.len = 1)), SPINLANE_ERR_FULL, "full");
    FAILS(spinlane_poll(b.port, tokens[0], NULL), SPINLANE_ERR_FOREIGN_TOKEN, "another port");
    FAILS(spinlane_poll(a.port, 0, NULL), SPINLANE_ERR_FOREIGN_TOKEN, "another port");
    // No completion is lost to a struct whose size was not set.
    INVALID(spinlane_wait(a.port, tokens[0], PATIENCE_NS, &(spinlane_completion){0}), "sizeof");
    for (int at = 0; at < DEPTH; at++) OK(spinlane_wait(a.port, tokens[at], PATIENCE_NS, NULL));
    OK(spinlane_submit(a.port, WRITE(.len = 1), &token));
    for (int at = 0; at < DEPTH; at++)
        FAILS(spinlane_cancel(a.port, tokens[at]), SPINLANE_ERR_STALE_TOKEN, "stale");
    OK(spinlane_wait(a.port, token, PATIENCE_NS, NULL));
    OK(spinlane_port_room(a.port, &room));
    ASSERT(room == DEPTH);
}

// As a program would pass them that was built with a later header.
static void grown_structs(void) {
    struct { spinlane_op op; uint64_t newer; } ops[] = {{*WRITE(.len = 1), 0}, {*WRITE(.len = 2), 0}};
    struct { spinlane_completion done; uint64_t newer; } end = {{.size = sizeof end}, 99};
    ops[0].op.size = ops[1].op.size = sizeof *ops;
    OK(spinlane_scatter(a.port, &ops[0].op, 2, 0, &token));
    OK(spinlane_wait(a.port, token, PATIENCE_NS, &end.done));
    ASSERT(end.done.size == sizeof end && end.done.value == 3 && end.newer == 0);
    ops[0].newer = 1;
    FAILS(run(&a, &ops[0].op), SPINLANE_ERR_UNSUPPORTED, "later release");
    ops[0].op.size = 8;
    INVALID(run(&a, &ops[0].op), "has size 8");
}

static void after_fork(void) {
    pid_t child = fork();
    if (child == 0) {
        FAILS(spinlane_submit(a.port, WRITE(.len = 1), &token), SPINLANE_ERR_FORKED, "fork");
        FAILS(spinlane_next(a.port, SPINLANE_FOREVER, NULL), SPINLANE_ERR_FORKED, "fork");
        FAILS(spinlane_region_read(a.region, 0, text, 1), SPINLANE_ERR_FORKED, "fork");
        FAILS(spinlane_engine_metrics(a.engine, NULL, 0, NULL), SPINLANE_ERR_FORKED, "fork");
        const void *all[] = {a.engine, a.peer, a.port, a.region, a.grant, a.remote};
        for (size_t at = 0; at < COUNT(all); at++) FAILS(spinlane_close(all[at]), SPINLANE_ERR_FORKED, "fork");
        _exit(0);
    }
    int status;
    ASSERT(waitpid(child, &status, 0) == child && status == 0);
    OK(run(&b, OP(.kind = SPINLANE_OP_WRITE, .region = b.region, .len = 1, .remote = b.remote)));
}

static void *wait_for_ever(void *status) {
    do *(spinlane_status *)status = spinlane_wait(a.port, token, SPINLANE_FOREVER, NULL);
    while (*(spinlane_status *)status == SPINLANE_ERR_BUSY);
    return NULL;
}

static void closed_under_a_waiter(void) {
    pthread_t waiter;
    spinlane_status status;
    size_t room;
    OK(spinlane_submit(a.port, OP(.kind = SPINLANE_OP_WAIT_SIGNAL, .value = 1), &token));
    ASSERT(pthread_create(&waiter, NULL, wait_for_ever, &status) == 0);
    while (spinlane_port_room(a.port, &room) == SPINLANE_OK) sched_yield();
    FAILS(spinlane_cancel(a.port, token), SPINLANE_ERR_BUSY, "another thread");
    OK(spinlane_close(a.port));
    OK(spinlane_close(a.engine));
    ASSERT(pthread_join(waiter, NULL) == 0 && status == SPINLANE_FAULT_SHUTDOWN);
    const void *rest[] = {a.peer, a.region, a.grant, a.remote};
    for (size_t at = 0; at < COUNT(rest); at++) OK(spinlane_close(rest[at]));
}

int main(void) {
    connect_sides(&a, &b, "shm");
    // First, as the threads that a transfer starts may hold the sanitizer's locks.
    after_fork();
    handles();
    arguments();
    operations();
    grown_structs();
    closed_under_a_waiter();
    close_side(&b);
    return 0;
}
