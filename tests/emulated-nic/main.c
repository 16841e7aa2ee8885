// The NIC process: its clients, and its loop. It ends with its parent.
#include "nic.h"
#include <err.h>
#include <poll.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <time.h>

uint64_t now_ns;
const struct model *model;

static int open_device(struct context *context, const struct hello *hello) {
    int bar = reopen(context->pid, hello->bar, 0);
    void *mapped = ftruncate(bar, model->bar_bytes)
                       ? MAP_FAILED
                       : mmap(NULL, model->bar_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, bar, 0);
    close(bar);
    if (mapped == MAP_FAILED) return EIO;
    context->bar = mapped;
    context->device = hello->device;
    context->events = reopen(context->pid, hello->events, O_NONBLOCK);
    return 0;
}

static void close_context(struct context *context) {
    // Users come after what they use in `enum kind`, but an indirect key may come before.
    for (int kind = KINDS; kind--;) {
        for (bool is_busy = true; is_busy;) {
            is_busy = false;
            EACH(object, object, kind) {
                if (object->context == context) is_busy |= destroy(kind, object, (uint32_t[2]){0});
            }
        }
    }
    if (context->bar) {
        munmap(context->bar, model->bar_bytes);
        close(context->events);
    }
    close(context->socket);
    *context = (struct context){0};
}

static void serve(struct context *context) {
    union {
        struct hello hello;
        struct ib_uverbs_cmd_hdr command;
        uint64_t words[128];
    } request = {.words = {0}};
    place_late_writes(context->bar ? (int)context->device : -1);
    if (recv(context->socket, &request, sizeof request, 0) <= 0) {
        close_context(context);
        return;
    }
    _Alignas(8) char body[REPLY_BYTES] = {0};
    int32_t error = context->bar                      ? run_command(context, &request.command, body)
                    : request.hello.device >= DEVICES ? ENODEV
                    : request.hello.order[0]          ? run_order(&request.hello, body)
                                                      : open_device(context, &request.hello);
    struct iovec parts[] = {{&error, sizeof error}, {body, sizeof body}};
    sendmsg(context->socket, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2}, MSG_NOSIGNAL);
}

// Waits that long for clients, and returns whether one came.
static bool serve_clients(int listener, long wait_ns) {
    struct pollfd waits[MAX_CONTEXTS + 1];
    struct context *clients[MAX_CONTEXTS], *vacant = NULL;
    int count = 0;
    for (struct context *context = contexts; context < contexts + MAX_CONTEXTS; context++) {
        if (!context->pid) {
            vacant = context;
            continue;
        }
        clients[count] = context;
        waits[count++] = (struct pollfd){.fd = context->socket, .events = POLLIN};
    }
    waits[count] = (struct pollfd){.fd = vacant ? listener : -1, .events = POLLIN};
    if (ppoll(waits, count + 1, &(struct timespec){.tv_nsec = wait_ns}, NULL) <= 0) return false;
    for (int i = 0; i < count; i++)
        if (waits[i].revents) serve(clients[i]);
    if (waits[count].revents && (vacant->socket = accept(listener, NULL, NULL)) >= 0)
        vacant->pid = peer_pid(vacant->socket);
    return true;
}

int main(void) {
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    model = getenv("EMULATED_NIC_EFA") ? &efa : &mlx5;
    struct sockaddr_un address = nic_address();
    int listener = socket(AF_UNIX, SOCK_SEQPACKET, 0);
    if (bind(listener, (void *)&address, sizeof address) || listen(listener, 64))
        err(1, "cannot listen on %s", address.sun_path);
    puts("ready");
    fclose(stdout);

    for (uint64_t idle_passes = 0;; idle_passes++) {
        struct timespec now;
        clock_gettime(CLOCK_MONOTONIC, &now);
        now_ns = now.tv_sec * 1000000000ull + now.tv_nsec;
        if (model->step()) idle_passes = 0;
        place_late_writes(-1);
        EACH(cq, cq, CQ) announce_completions(cq);
        // A doorbell is a plain store and wakes nobody, so the NIC naps between looks.
        long nap_ns = idle_passes < 10 ? 0 : idle_passes < 2000 ? 20000 : 1000000;
        if (serve_clients(listener, nap_ns)) idle_passes = 0;
    }
}
