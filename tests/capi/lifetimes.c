// However a grant ends and in whatever order handles are closed, memory is left alone afterwards.

#define _DEFAULT_SOURCE
#include "check.h"

#include <sys/mman.h>

static side a, b;
static spinlane_plan *plan;

// The owner registers pages that the test can unmap, and the writer writes them without end.
static void start(const char *transport, const char *drive, spinlane_token *write) {
    spinlane_builder *builder;
    char text[256];
    OK(spinlane_builder_new(&builder));
    OK(spinlane_builder_ignore_environment(builder));
    OK(spinlane_builder_set(builder, "transport", transport));
    OK(spinlane_builder_set(builder, "linger", "5ms"));
    OK(spinlane_engine_start(builder, &a.engine));
    OK(spinlane_builder_set(builder, "listen", "127.0.0.1:0"));
    OK(spinlane_builder_set(builder, "drive", drive));
    OK(spinlane_engine_start(builder, &b.engine));
    OK(spinlane_close(builder));
    OK(spinlane_engine_address(b.engine, text, sizeof text, NULL));
    OK(spinlane_engine_connect(a.engine, text, PATIENCE_NS, &a.peer));
    OK(spinlane_engine_accept(b.engine, PATIENCE_NS, &b.peer));
    OK(spinlane_port_open(a.engine, DEPTH, &a.port));
    OK(spinlane_port_open(b.engine, DEPTH, &b.port));

    b.bytes = mmap(NULL, REGION_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    OK(spinlane_region_register(b.engine, b.bytes, REGION_BYTES, 0, NULL, NULL, &b.region));
    OK(spinlane_peer_grant(b.peer, b.region, 0, SPINLANE_REST, SPINLANE_RIGHT_WRITE, &b.grant));
    OK(spinlane_grant_descriptor_text(b.grant, text, sizeof text, NULL));
    OK(spinlane_peer_import_text(a.peer, text, &a.remote));
    OK(spinlane_region_allocate(a.engine, REGION_BYTES, SPINLANE_HOST, &a.region));
    OK(spinlane_region_write(a.region, 0, "x", 1));

    OK(spinlane_submit(a.port, OP(.kind = SPINLANE_OP_WRITE, .region = a.region, .remote = a.remote, .plan = plan), write));
    while (!*(volatile unsigned char *)b.bytes) PENDING(spinlane_next(b.port, 100000, NULL));
}

// A touch of the pages now ends the program.
static void forbid(void) { ASSERT(!mprotect(b.bytes, REGION_BYTES, PROT_NONE)); }

static void finish(spinlane_token write) {
    ASSERT(SPINLANE_IS_FAULT(spinlane_wait(a.port, write, PATIENCE_NS, NULL)));
    const void *handles[] = {a.region, a.remote, a.peer, a.engine, a.port};
    for (size_t at = 0; at < COUNT(handles); at++) OK(spinlane_close(handles[at]));
    ASSERT(!munmap(b.bytes, REGION_BYTES));
}

// The digits of `order` pick among the handles that are still open.
static void close_in_order(const char *transport, const char *drive, unsigned order) {
    spinlane_token write;
    start(transport, drive, &write);
    const void *open[] = {b.engine, b.region, b.port, b.grant, b.peer};
    for (size_t left = COUNT(open); left; order /= left--) {
        const void *handle = open[order % left];
        open[order % left] = open[left - 1];
        OK(spinlane_close(handle));
        if (handle == b.engine || handle == b.region) forbid();
    }
    finish(write);
}

static void revoke_with_a_full_port(const char *transport, const char *drive, int way) {
    spinlane_token write, token, tokens[3 * DEPTH];
    spinlane_grant *later;
    start(transport, drive, &write);
    while (spinlane_submit(b.port, OP(.kind = SPINLANE_OP_WAIT_SIGNAL, .value = 1), &token) == SPINLANE_OK) {}
    if (way == 0) {
        for (size_t at = 0; at < COUNT(tokens); at++)
            OK(spinlane_submit(b.port, OP(.kind = SPINLANE_OP_REVOKE, .grant = b.grant, .tag = at), &tokens[at]));
        for (size_t at = 0; at < COUNT(tokens); at++) {
            OK(spinlane_wait(b.port, tokens[at], PATIENCE_NS, &done));
            ASSERT(done.tag == at && done.token == tokens[at]);
        }
        FAILS(spinlane_submit(b.port, OP(.kind = SPINLANE_OP_WAIT_SIGNAL), &token), SPINLANE_ERR_FULL, "full");
    } else if (way == 1) {
        spinlane_status status;
        while ((status = spinlane_grant_revoke(b.grant, 0)) == SPINLANE_PENDING) {}
        OK(status);
    } else {
        OK(spinlane_region_revoke(b.region, PATIENCE_NS));
        FAILS(spinlane_peer_grant(b.peer, b.region, 0, 8, SPINLANE_RIGHT_READ, &later),
              SPINLANE_ERR_INVALID_INPUT, "the region is closed");
    }
    forbid();
    PENDING(spinlane_next(b.port, 5000000, NULL));
    const void *handles[] = {b.port, b.grant, b.peer, b.region, b.engine};
    for (size_t at = 0; at < COUNT(handles); at++) OK(spinlane_close(handles[at]));
    finish(write);
}

int main(void) {
    enum { PAGES = 1 << 22 };
    uint32_t *pages = calloc(PAGES, sizeof *pages);
    spinlane_pages layout = {.size = sizeof layout, .page_bytes = REGION_BYTES};
    OK(spinlane_plan_pages(&layout, pages, pages, PAGES, &plan));
    free(pages);
    for (unsigned setup = 0; setup < 4; setup++) {
        const char *transport = setup & 1 ? "tcp" : "shm", *drive = setup & 2 ? "inline" : "thread";
        for (int way = 0; way < 3; way++) revoke_with_a_full_port(transport, drive, way);
        // Every choice of the first two, which decide when the memory goes.
        for (unsigned order = 0; order < 20; order++) close_in_order(transport, drive, order + 20 * (order % 6));
    }
    OK(spinlane_close(plan));
    return 0;
}
