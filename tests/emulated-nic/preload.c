// Preloaded into the program under test, where it stands for the kernel's uverbs device: commands
// go to the NIC process, and mappings of the device land in memory that is shared with it.
#include "socket.h"
#include <dlfcn.h>
#include <errno.h>
#include <linux/netlink.h>
#include <pthread.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/mlx5_user_ioctl_cmds.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

// The function that ours hides.
#define NEXT(name)                                                                                 \
    ({                                                                                             \
        static typeof(name) *next;                                                                 \
        next ?: (next = dlsym(RTLD_NEXT, #name));                                                  \
    })
#define ALIAS(name, target)                                                                        \
    extern typeof(target) name##_ __asm__(#name) __attribute__((alias(#target), copy(target)))

// Open devices, by the descriptor that libibverbs has.
static struct device {
    bool is_open;
    int socket, bar, events;
    pthread_mutex_t lock;
} devices[1 << 16];

// Whose descriptors those are. A child of vfork shares the table, and has descriptors of its own.
static pid_t owner;

static void take_table(void) { owner = getpid(); }

__attribute__((constructor)) static void start(void) {
    take_table();
    pthread_atfork(NULL, NULL, take_table);
}

static struct device *device_of(int fd) {
    return (unsigned)fd < COUNT(devices) && devices[fd].is_open && getpid() == owner ? &devices[fd]
                                                                                     : NULL;
}

static int device_number(const char *path) {
    static const char prefix[] = "/dev/infiniband/uverbs";
    return strncmp(path, prefix, sizeof prefix - 1) ? -1 : atoi(path + sizeof prefix - 1);
}

// One descriptor for both ends of a pipe, so that it never reads as closed. The NIC reopens it.
static int event_pipe(void) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC)) return -1;
    int both = reopen(getpid(), ends[0], 0);
    close(ends[0]);
    close(ends[1]);
    return both;
}

// Returns the NIC's error number.
static int ask(struct device *device, const void *request, size_t length, void *reply,
               size_t room) {
    int32_t error = EIO;
    struct iovec parts[] = {{&error, sizeof error}, {reply, room}};
    pthread_mutex_lock(&device->lock);
    if (TEMP_FAILURE_RETRY(send(device->socket, request, length, MSG_NOSIGNAL)) > 0)
        TEMP_FAILURE_RETRY(readv(device->socket, parts, 2));
    pthread_mutex_unlock(&device->lock);
    return error;
}

// The caller gets /dev/null: a character device whose ioctls fail with ENOTTY, which makes
// libibverbs fall back to its write() commands.
static int open_device(unsigned number) {
    struct sockaddr_un address = nic_address();
    int fd = NEXT(open)("/dev/null", O_RDWR | O_CLOEXEC), error = EMFILE;
    struct device device = {true, socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0),
                            memfd_create("bar", MFD_CLOEXEC), event_pipe(),
                            PTHREAD_MUTEX_INITIALIZER};
    if ((unsigned)fd < COUNT(devices) && device.socket >= 0 && device.bar >= 0 &&
        device.events >= 0)
        error = connect(device.socket, (void *)&address, sizeof address) ? errno : 0;
    if (!error) {
        // Yama lets only ancestors reach our memory, unless we name the process.
        prctl(PR_SET_PTRACER, peer_pid(device.socket));
        struct hello hello = {.device = number, .bar = device.bar, .events = device.events};
        error = ask(&device, &hello, sizeof hello, NULL, 0);
    }
    if (!error) {
        devices[fd] = device;
        return fd;
    }
    close(fd);
    close(device.socket);
    close(device.bar);
    close(device.events);
    errno = error;
    return -1;
}

int open(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    mode_t mode = __OPEN_NEEDS_MODE(flags) ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    int number = device_number(path);
    return number < 0 ? NEXT(open)(path, flags, mode) : open_device(number);
}
ALIAS(open64, open);

int stat(const char *path, struct stat *out) {
    return fstatat(AT_FDCWD, device_number(path) < 0 ? path : "/dev/null", out, 0);
}
ALIAS(stat64, stat);

// What `stat` is to a library that was built for glibc before 2.33.
int __xstat(int version, const char *path, struct stat *out) {
    (void)version;
    return stat(path, out);
}

// Without RDMA netlink libibverbs lists $SYSFS_PATH, so real devices stay out of sight.
int socket(int domain, int type, int protocol) {
    if (domain != AF_NETLINK || protocol != NETLINK_RDMA)
        return NEXT(socket)(domain, type, protocol);
    errno = EPROTONOSUPPORT;
    return -1;
}

// Without netlink it also takes the kernel for one before 5.12, and would keep registered pages
// out of a forked child.
int madvise(void *at, size_t length, int advice) {
    Dl_info caller;
    if ((advice == MADV_DONTFORK || advice == MADV_DOFORK) &&
        dladdr(__builtin_return_address(0), &caller) && strstr(caller.dli_fname, "libibverbs.so"))
        return 0;
    return syscall(SYS_madvise, at, length, advice);
}

void *mmap(void *at, size_t length, int protection, int flags, int fd, off_t offset) {
    struct device *device = flags & MAP_ANONYMOUS ? NULL : device_of(fd);
    if (device) {
        fd = device->bar;
        // The high bits have the caching mode.
        offset %= lseek(fd, 0, SEEK_END);
    }
    return (void *)syscall(SYS_mmap, at, length, protection, flags, fd, offset);
}
ALIAS(mmap64, mmap);

ssize_t write(int fd, const void *bytes, size_t length) {
    struct device *device = device_of(fd);
    if (!device) return NEXT(write)(fd, bytes, length);
    const struct ib_uverbs_cmd_hdr *header = bytes;
    // An old command also starts with the address of its reply, if it has one.
    const struct ib_uverbs_ex_cmd_hdr *more = (const void *)(header + 1);
    size_t room = header->command & IB_USER_VERBS_CMD_FLAG_EXTENDED
                      ? (header->out_words + more->provider_out_words) * 8
                      : header->out_words * 4;
    void *reply = room ? (void *)more->response : NULL;
    if (header->command == IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL)
        return (*(int *)reply = event_pipe()) < 0 ? -1 : (ssize_t)length;

    int error = ask(device, bytes, length, reply, room);
    if (error) {
        errno = error;
        return -1;
    }
    if (header->command == IB_USER_VERBS_CMD_GET_CONTEXT)
        ((struct ib_uverbs_get_context_resp *)reply)->async_fd = device->events;
    return length;
}

static struct ib_uverbs_attr *attribute(struct ib_uverbs_ioctl_hdr *header, uint16_t id) {
    struct ib_uverbs_attr *found = header->attrs;
    while (found->attr_id != id) found++;
    return found;
}

int ioctl(int fd, unsigned long request, ...) {
    va_list rest;
    va_start(rest, request);
    struct ib_uverbs_ioctl_hdr *header = va_arg(rest, void *);
    va_end(rest);
    struct device *device = request == RDMA_VERBS_IOCTL ? device_of(fd) : NULL;
    if (!device || header->object_id != MLX5_IB_OBJECT_DEVX_OBJ ||
        header->method_id > MLX5_IB_METHOD_DEVX_OBJ_DESTROY)
        return NEXT(ioctl)(fd, request, header);

    // Both methods give their handle this id.
    struct ib_uverbs_attr *handle = attribute(header, MLX5_IB_ATTR_DEVX_OBJ_CREATE_HANDLE);
    struct {
        struct ib_uverbs_cmd_hdr header;
        struct devx_command body;
    } command = {{.command = DEVX_DESTROY}, {.handle = handle->data}};
    if (header->method_id == MLX5_IB_METHOD_DEVX_OBJ_CREATE) {
        struct ib_uverbs_attr *in = attribute(header, MLX5_IB_ATTR_DEVX_OBJ_CREATE_CMD_IN);
        struct ib_uverbs_attr *out = attribute(header, MLX5_IB_ATTR_DEVX_OBJ_CREATE_CMD_OUT);
        command.header.command = DEVX_CREATE;
        command.body = (struct devx_command){in->data, out->data, in->len, out->len, 0};
    }
    int error = ask(device, &command, sizeof command, &handle->data, sizeof handle->data);
    if (error) errno = error;
    return error ? -1 : 0;
}

int close(int fd) {
    struct device *device = device_of(fd);
    if (device) {
        // libibverbs closes `events` itself.
        device->is_open = false;
        close(device->socket);
        close(device->bar);
    }
    return NEXT(close)(fd);
}
