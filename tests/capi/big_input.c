// Settings and counts that ask for more memory than there is give an error, and never an abort.

#include "check.h"

#include <sys/resource.h>
#include <unistd.h>

// Leaves the process this much more address space.
static void leave_room(size_t bytes) {
    struct rlimit limit;
    size_t pages;
    FILE *file = fopen("/proc/self/statm", "r");
    ASSERT(file && fscanf(file, "%zu", &pages) == 1 && !fclose(file) && !getrlimit(RLIMIT_AS, &limit));
    limit.rlim_cur = bytes == SIZE_MAX ? limit.rlim_max : pages * sysconf(_SC_PAGESIZE) + bytes;
    ASSERT(!setrlimit(RLIMIT_AS, &limit));
}

static spinlane_status start(const char *key, const char *value, spinlane_engine **engine) {
    spinlane_builder *builder;
    OK(spinlane_builder_new(&builder));
    OK(spinlane_builder_ignore_environment(builder));
    OK(spinlane_builder_set(builder, "transport", "tcp"));
    spinlane_status status = spinlane_builder_set(builder, key, value);
    if (status == SPINLANE_OK) status = spinlane_engine_start(builder, engine);
    OK(spinlane_close(builder));
    return status;
}

int main(void) {
    const char *keys[] = {"max_peers", "max_grants", "max_regions", "signals", "inbox_bytes"};
    const char *highest[] = {"65535", "1048576", "1048576", "1048576", "1GiB"};
    spinlane_engine *engine, *none;
    spinlane_port *port;
    spinlane_pool *pool;
    spinlane_peer *peer;
    spinlane_plan *plan;
    for (size_t at = 0; at < COUNT(keys); at++) {
        FAILS(start(keys[at], "1000000000000", &none), SPINLANE_ERR_CONFIG, "must be from");
        leave_room(6 << 20);
        FAILS(start(keys[at], highest[at], &none), SPINLANE_ERR_OUT_OF_MEMORY, keys[at]);
        leave_room(SIZE_MAX);
    }

    OK(start("inbox_bytes", "256MiB", &engine));
    FAILS(spinlane_port_open(engine, SIZE_MAX, &port), SPINLANE_ERR_INVALID_INPUT, "depth");
    FAILS(spinlane_pool_allocate(engine, SIZE_MAX, SIZE_MAX, SPINLANE_HOST, &pool), SPINLANE_ERR_INVALID_INPUT, "slots");
    FAILS(spinlane_plan_ranges(&(spinlane_range){0}, (size_t)1 << 40, &plan), SPINLANE_ERR_LIMIT, "pieces");
    leave_room(40 << 20);
    FAILS(spinlane_engine_myself(engine, &peer), SPINLANE_ERR_OUT_OF_MEMORY, "inbox_bytes");
    FAILS(spinlane_port_open(engine, 32768, &port), SPINLANE_ERR_OUT_OF_MEMORY, "depth");
    FAILS(spinlane_pool_allocate(engine, 1 << 24, 1, SPINLANE_HOST, &pool), SPINLANE_ERR_OUT_OF_MEMORY, "fewer slots");
    leave_room(SIZE_MAX);
    OK(spinlane_engine_myself(engine, &peer));
    OK(spinlane_port_open(engine, 32768, &port));
    const void *handles[] = {engine, peer, port};
    for (size_t at = 0; at < COUNT(handles); at++) OK(spinlane_close(handles[at]));
    return 0;
}
