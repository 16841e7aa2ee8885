// What the NIC process says to its clients: the preloaded library, and test-link.
//
// A client starts with a `struct hello`. One that has opened a device then sends the kernel's
// uverbs commands. Every reply is an error number of 32 bits, followed by its body.
#pragma once
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/un.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))

enum { REPLY_BYTES = 1024 };

struct hello {
    unsigned device;
    // The client's descriptors of the doorbell pages and of its pipe for events.
    int bar, events;
    // What test-link asks for. It is empty to open the device.
    char order[16];
    unsigned value;
};

// The two DEVX ioctls that are modelled cross as commands with these numbers.
enum { DEVX_CREATE = 0x70, DEVX_DESTROY };

struct devx_command {
    // Addresses in the client, of the firmware's command and of its reply.
    uint64_t in, out;
    uint16_t in_bytes, out_bytes;
    uint32_t handle;
};

static inline struct sockaddr_un nic_address(void) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", getenv("EMULATED_NIC") ?: "");
    return address;
}

static inline pid_t peer_pid(int socket) {
    struct ucred peer = {0};
    getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer});
    return peer.pid;
}

// Opens a descriptor of any process anew, for reading and writing.
static inline int reopen(pid_t pid, int fd, int flags) {
    char path[48];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", pid, fd);
    return open(path, O_RDWR | O_CLOEXEC | flags);
}
