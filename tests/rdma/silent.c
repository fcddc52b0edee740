// Preloaded, this makes a sidecar's libfabric silent while its own port still answers. With SILENT set
// to "connections" the tcp provider accepts none, and with "greetings" it loses NIXL's greetings.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

static int is_silent(const char* about, void* caller) {
    Dl_info object;
    return !strcmp(getenv("SILENT"), about) && dladdr(caller, &object) &&
           strstr(object.dli_fname, "libfabric.so");
}

// The test waits for this line.
static void say_so(void) {
    static int has_said;
    if (!has_said++) fputs("libfabric is silent\n", stderr);
}

int accept(int socket, struct sockaddr* address, socklen_t* length) {
    if (!is_silent("connections", __builtin_return_address(0))) {
        return ((typeof(&accept))dlsym(RTLD_NEXT, "accept"))(socket, address, length);
    }
    say_so();
    usleep(10000);
    errno = EAGAIN;
    return -1;
}

static int is_greeting(const void* bytes, size_t length) {
    return memmem(bytes, length, "has_conn", 8) != NULL;
}

ssize_t send(int socket, const void* bytes, size_t length, int flags) {
    if (is_greeting(bytes, length) && is_silent("greetings", __builtin_return_address(0))) {
        say_so();
        return length;
    }
    return ((typeof(&send))dlsym(RTLD_NEXT, "send"))(socket, bytes, length, flags);
}

ssize_t sendmsg(int socket, const struct msghdr* message, int flags) {
    size_t length = 0;
    int has_greeting = 0;
    for (size_t at = 0; at < message->msg_iovlen; at++) {
        length += message->msg_iov[at].iov_len;
        has_greeting |= is_greeting(message->msg_iov[at].iov_base, message->msg_iov[at].iov_len);
    }
    if (has_greeting && is_silent("greetings", __builtin_return_address(0))) {
        say_so();
        return length;
    }
    return ((typeof(&sendmsg))dlsym(RTLD_NEXT, "sendmsg"))(socket, message, flags);
}
