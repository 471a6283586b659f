#include "base/socket.h"

#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stddef.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#if defined(__APPLE__)

static bool holds_unsafe_bytes(int descriptor) {
    int bytes = 0;
    socklen_t size = sizeof bytes;
    return getsockopt(descriptor, SOL_SOCKET, SO_NWRITE, &bytes, &size) == 0 && bytes > 0;
}

#else

#include <linux/sockios.h>
#include <sys/ioctl.h>

static bool stays_on_this_host(int descriptor) {
    struct sockaddr_storage ends[2] = {0};
    socklen_t sizes[2] = {sizeof ends[0], sizeof ends[1]};
    if (getsockname(descriptor, (struct sockaddr *)&ends[0], &sizes[0]) != 0 ||
        getpeername(descriptor, (struct sockaddr *)&ends[1], &sizes[1]) != 0) {
        return false;
    }
    // What follows the family and the port is the address, in IPv4 and IPv6 alike.
    size_t skip = offsetof(struct sockaddr_in, sin_addr);
    return memcmp((char *)&ends[0] + skip, (char *)&ends[1] + skip, sizeof ends[0] - skip) == 0;
}

static bool holds_unsafe_bytes(int descriptor) {
    int bytes = 0;
    if (ioctl(descriptor, SIOCOUTQ, &bytes) != 0 || bytes == 0) {
        return false;
    }
    // Loopback loses nothing, so there is no need to await an acknowledgement, which takes 40 ms.
    return !stays_on_this_host(descriptor) ||
           (ioctl(descriptor, SIOCOUTQNSD, &bytes) == 0 && bytes > 0);
}

#endif

bool jaccl_socket_configure(int descriptor) {
    int flags = fcntl(descriptor, F_GETFL);
    if (flags < 0 || fcntl(descriptor, F_SETFL, flags | O_NONBLOCK) != 0) {
        return false;
    }
    // macOS gives EINVAL once the connection has been reset. The first read reports that loss.
    int on = 1;
    return setsockopt(descriptor, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0 || errno == EINVAL;
}

// The kernel is quicker with a plain buffer than with a list of one piece.
ssize_t jaccl_socket_send(int descriptor, const struct iovec *pieces, int count) {
    if (count == 1) {
        return send(descriptor, pieces->iov_base, pieces->iov_len, MSG_NOSIGNAL);
    }
    struct msghdr message = {.msg_iov = (struct iovec *)pieces, .msg_iovlen = count};
    return sendmsg(descriptor, &message, MSG_NOSIGNAL);
}

ssize_t jaccl_socket_receive(int descriptor, const struct iovec *pieces, int count) {
    return count == 1 ? recv(descriptor, pieces->iov_base, pieces->iov_len, 0)
                      : readv(descriptor, pieces, count);
}

bool jaccl_socket_owes_bytes(int descriptor) {
    // Nothing more can leave a socket that has been reset, whatever its counters say.
    struct sockaddr_storage address;
    socklen_t size = sizeof address;
    return holds_unsafe_bytes(descriptor) &&
           getpeername(descriptor, (struct sockaddr *)&address, &size) == 0;
}

bool jaccl_socket_shut_down(int descriptor) {
    return shutdown(descriptor, SHUT_WR) == 0;
}

void jaccl_socket_close(int descriptor) {
    (void)close(descriptor); // The descriptor is gone, whatever this says.
}
