// A connected TCP socket that never blocks. The links reach sockets only through this module, which
// hides how macOS and Linux differ, and which the simulator replaces.
#ifndef JACCL_BASE_SOCKET_H
#define JACCL_BASE_SOCKET_H

#include <stdbool.h>
#include <sys/types.h>
#include <sys/uio.h>

// Makes a socket send at once, and never block. Sets errno on failure.
bool jaccl_socket_configure(int descriptor);

// Both give the number of bytes that moved, or -1 with errno set. Receiving gives 0 at the end.
ssize_t jaccl_socket_send(int descriptor, const struct iovec *pieces, int count);
ssize_t jaccl_socket_receive(int descriptor, const struct iovec *pieces, int count);

// Tells whether a socket holds written bytes that can still leave, and that a reset would lose.
bool jaccl_socket_owes_bytes(int descriptor);

// Ends the output, even if a forked child holds the socket too. Fails if the peer has reset it.
bool jaccl_socket_shut_down(int descriptor);
void jaccl_socket_close(int descriptor);

#endif
