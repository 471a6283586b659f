// A stream into which anything is written, and from which bytes vanish.
#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "fuzz/link_pair.h"
#include "links/tcp/tcp.h"
#include "support/check.h"

const uint32_t longest_payload = JACCL_MAX_TCP_PAYLOAD_BYTES;

// The link insists on a TCP socket, but a connection for each input would use up the ports.
void open_pair(struct jaccl_link *ends[2]) {
    int sockets[2];
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) == 0, "no sockets");
    for (unsigned side = 0; side < 2; side++) {
        ends[side] = jaccl_tcp_open(socket(AF_INET, SOCK_STREAM, 0), 1 - side, "the connection");
        CHECK(ends[side] != NULL && fcntl(sockets[side], F_SETFL, O_NONBLOCK) == 0 &&
                  dup2(sockets[side], ends[side]->descriptor) >= 0 && close(sockets[side]) == 0,
              "side %u", side);
    }
}

// The stream may be full, empty or ended, so each of these may do nothing.
enum harm interfere(struct input *input, struct jaccl_link *ends[2], unsigned side) {
    uint8_t bytes[256];
    size_t length = 1 + choose(input, sizeof bytes);
    int sender = ends[1 - side]->descriptor;
    switch (choose(input, 3)) {
    case 0:
        return shutdown(sender, SHUT_WR) == 0 ? HARM_LOSS : HARM_NONE;
    case 1:
        return recv(ends[side]->descriptor, bytes, length, 0) > 0 ? HARM_FORGERY : HARM_NONE;
    default:
        take_bytes(input, bytes, length);
        return send(sender, bytes, length, MSG_NOSIGNAL) > 0 ? HARM_FORGERY : HARM_NONE;
    }
}
