// The two baselines that have no library: memcpy, and a plain socket. In C, so that Python's cost
// for each page does not weaken them.
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/uio.h>

enum { BATCH = 1024 };

void copy_pages(char *const *to, char *const *from, size_t pages, size_t bytes) {
  for (size_t page = 0; page < pages; page++) memcpy(to[page], from[page], bytes);
}

// Sends or receives whole pages in place on a blocking socket. Returns 0 on success.
int stream_pages(int socket, int sending, char *const *at, size_t pages, size_t bytes) {
  for (size_t done = 0; done < pages * bytes;) {
    struct iovec iov[BATCH];
    size_t count = 0, within = done % bytes;
    for (size_t page = done / bytes; page < pages && count < BATCH; page++, within = 0)
      iov[count++] = (struct iovec){at[page] + within, bytes - within};
    struct msghdr message = {.msg_iov = iov, .msg_iovlen = count};
    ssize_t moved = sending ? sendmsg(socket, &message, 0) : recvmsg(socket, &message, MSG_WAITALL);
    if (moved <= 0) return -1;
    done += (size_t)moved;
  }
  return 0;
}
