// A server's loop, which blocks only in poll.

#include "check.h"

#include <poll.h>
#include <time.h>

static side a, b;

static void hear(spinlane_engine *engine) {
    struct pollfd watched = {.events = POLLIN};
    OK(spinlane_engine_notifier(engine, &watched.fd));
    ASSERT(poll(&watched, 1, PATIENCE_NS / 1000000) == 1);
    OK(spinlane_engine_clear_notifier(engine));
}

// Sleeps until the call has more to say than SPINLANE_PENDING, which is then in `status`.
#define UNTIL(engine, call) while ((status = (call)) == SPINLANE_PENDING) hear(engine)

static time_t started;
static int logged;

static void check_time(void *context, uint32_t level, const char *text) {
    (void)context, (void)level;
    ASSERT(strstr(text, " time=") && atof(strstr(text, " time=") + 6) >= started);
    __atomic_add_fetch(&logged, 1, __ATOMIC_SEQ_CST);
}

int main(void) {
    spinlane_status status;
    spinlane_connecting *connecting;
    spinlane_peer *peer;
    spinlane_trigger *trigger;
    spinlane_token token, later;
    char address[64];
    started = time(NULL);
    OK(spinlane_set_logger(SPINLANE_LOG_INFO, check_time, NULL));
    connect_sides(&a, &b, "shm");
    ASSERT(__atomic_load_n(&logged, __ATOMIC_SEQ_CST) > 0);

    OK(spinlane_engine_address(b.engine, address, sizeof address, NULL));
    OK(spinlane_engine_start_connect(a.engine, address, PATIENCE_NS, &connecting));
    UNTIL(a.engine, spinlane_connecting_wait(connecting, 0, &peer));
    OK(status);
    OK(spinlane_close(connecting));
    OK(spinlane_engine_start_connect(a.engine, "no port", PATIENCE_NS, &connecting));
    spinlane_peer *none;
    FAILS(spinlane_connecting_wait(connecting, PATIENCE_NS, &none), SPINLANE_ERR_INVALID_INPUT, "host:port");
    OK(spinlane_close(connecting));

    spinlane_op receive = *OP(.kind = SPINLANE_OP_RECEIVE, .region = b.region, .len = 8, .flags = SPINLANE_NO_WAIT);
    PENDING(spinlane_peer_has_message(b.peer));
    FAILS(run(&b, &receive), SPINLANE_FAULT_TIMED_OUT, "deadline");
    OK(run(&a, OP(.kind = SPINLANE_OP_SEND, .peer = peer, .bytes = "news", .bytes_len = 4)));
    UNTIL(b.engine, spinlane_peer_has_message(b.peer));
    OK(spinlane_submit(b.port, &receive, &token));
    UNTIL(b.engine, spinlane_poll(b.port, token, &done));
    ASSERT(status == SPINLANE_OK && done.value == 4 && done.duration_ns > 0);
    uint64_t sender = done.peer;
    receive.timeout_ns = 1;
    FAILS(run(&b, &receive), SPINLANE_ERR_INVALID_INPUT, "timeout_ns");

    OK(spinlane_trigger_new(&trigger));
    OK(spinlane_submit(b.port, OP(.kind = SPINLANE_OP_RECEIVE, .region = b.region, .len = 1, .flags = SPINLANE_KEEP_PLACE,
                                  .after_trigger = trigger, .trigger_value = 1), &token));
    OK(spinlane_submit(b.port, OP(.kind = SPINLANE_OP_RECEIVE, .region = b.region, .offset = 1, .len = 1), &later));
    for (int at = 0; at < 2; at++)
        OK(run(&a, OP(.kind = SPINLANE_OP_SEND, .peer = peer, .bytes = &"12"[at], .bytes_len = 1)));
    PENDING(spinlane_wait(b.port, later, 20000000, NULL));
    OK(spinlane_trigger_bump(trigger));
    OK(spinlane_wait(b.port, token, PATIENCE_NS, NULL));
    OK(spinlane_wait(b.port, later, PATIENCE_NS, NULL));
    ASSERT(!memcmp(b.bytes, "12", 2));
    OK(spinlane_close(trigger));

    OK(spinlane_close(peer));
    close_side(&a);
    spinlane_peer_event event = {.size = sizeof event};
    while (event.kind != SPINLANE_PEER_DOWN) UNTIL(b.engine, spinlane_engine_next_event(b.engine, 0, &event));
    spinlane_peer_info info = {.size = sizeof info};
    OK(spinlane_engine_known_peer(b.engine, sender, &peer));
    OK(spinlane_peer_describe(peer, &info));
    ASSERT(info.id == sender && info.fault == SPINLANE_FAULT_PEER_CLOSED);
    OK(spinlane_close(peer));
    FAILS(spinlane_engine_known_peer(b.engine, 7, &peer), SPINLANE_ERR_PEER_LOST, "no peer");
    close_side(&b);
    return 0;
}
