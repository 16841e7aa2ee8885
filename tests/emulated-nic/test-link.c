// The test-link command of the emulated NIC. docs/testing.md lists its orders.
#include "socket.h"
#include <err.h>
#include <errno.h>
#include <stdint.h>
#include <string.h>

static unsigned number(const char *text) {
    unsigned value;
    if (sscanf(text, "%9u%c", &value, &(char){0}) != 1) errx(2, "%s is not a number", text);
    return value;
}

int main(int argc, char **argv) {
    if (argc < 3 || argc > 4 || !*argv[2]) errx(2, "usage: test-link DEVICE ORDER [VALUE]");
    struct hello hello = {.device = number(argv[1]), .value = argc == 4 ? number(argv[3]) : 0};
    snprintf(hello.order, sizeof hello.order, "%s", argv[2]);
    struct {
        int32_t error;
        char text[REPLY_BYTES];
    } reply;
    struct sockaddr_un address = nic_address();
    int nic = socket(AF_UNIX, SOCK_SEQPACKET, 0);
    if (connect(nic, (void *)&address, sizeof address) || send(nic, &hello, sizeof hello, 0) < 0 ||
        recv(nic, &reply, sizeof reply, 0) <= 0)
        err(1, "cannot reach the emulated NIC");
    if (reply.error) errx(1, "%s %s: %s", argv[1], argv[2], strerror(reply.error));
    fputs(reply.text, stdout);
}
