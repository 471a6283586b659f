// This takes the place of base/socket.c. As in TCP, closing a socket that has unread bytes resets
// the connection, and so does writing to one that is closed. A reset loses what is still on its
// way.
#include <errno.h>
#include <string.h>

#include "base/assert.h"
#include "base/socket.h"
#include "simulator/machine/fabric.h"
#include "simulator/machine/steps.h"

enum {
    MAX_SOCKETS = 512,
    // No real descriptor is this high, so a system call on one of these can do no harm.
    FIRST_DESCRIPTOR = 1 << 30,
    PERCENT_CUT_SHORT = 10,
};

// One end of a connection, with the bytes that travel to it. The counts are positions in the
// stream.
struct socket {
    struct socket *peer;
    unsigned host;
    char *ring;
    size_t capacity;
    size_t written;
    size_t arrived;
    size_t read;
    double arrives_at; // All that has been written arrives then, and so does the end of the stream.
    bool input_ends;
    bool is_reset;
    bool is_closed;
};

bool sim_sockets_use_cables;

static struct socket *sockets[MAX_SOCKETS];
static int socket_count;

void sim_socket_pair(unsigned host, unsigned peer, size_t capacity, int descriptors[2]) {
    JACCL_ASSERT(socket_count + 2 <= MAX_SOCKETS);
    struct socket *ends = sim_allocate(2 * sizeof *ends);
    for (unsigned side = 0; side < 2; side++) {
        ends[side] = (struct socket){
            .peer = &ends[1 - side],
            .host = side == 0 ? host : peer,
            .ring = sim_allocate_dirty(capacity),
            .capacity = capacity,
        };
        descriptors[side] = FIRST_DESCRIPTOR + socket_count;
        sockets[socket_count++] = &ends[side];
    }
}

static bool has_all_arrived(const struct socket *socket) {
    return sim_now() >= socket->arrives_at &&
           (!sim_sockets_use_cables || sim_cable_is_in(socket->host, socket->peer->host));
}

static void deliver(struct socket *socket) {
    if (has_all_arrived(socket)) {
        socket->arrived = socket->written;
    }
}

static struct socket *find(int descriptor) {
    sim_step();
    JACCL_ASSERT(descriptor >= FIRST_DESCRIPTOR && descriptor - FIRST_DESCRIPTOR < socket_count);
    struct socket *socket = sockets[descriptor - FIRST_DESCRIPTOR];
    JACCL_ASSERT(!socket->is_closed && socket->host == sim_host());
    deliver(socket);
    deliver(socket->peer);
    return socket;
}

// Sends something on its way to a socket, unless it can join what is on its way already.
static void dispatch(struct socket *target) {
    if (sim_now() >= target->arrives_at) {
        target->arrives_at = sim_now() + 1 + sim_random_below((unsigned)sim_costs.network);
    }
    sim_stir(target->host);
}

// A closed socket does this to its peer.
static void reset(struct socket *socket) {
    deliver(socket);
    socket->is_reset = true;
    socket->written = socket->arrived;
    dispatch(socket);
}

static ssize_t refuse(int error) {
    errno = error;
    return -1;
}

// Copies up to `most` bytes between the pieces and a socket's ring, and gives how many.
static size_t copy(struct socket *socket, bool writes, const struct iovec *pieces, int count,
                   size_t most) {
    size_t wanted = 0;
    for (int index = 0; index < count; index++) {
        wanted += pieces[index].iov_len;
    }
    size_t total = wanted < most ? wanted : most;
    if (total > 1 && sim_chance(PERCENT_CUT_SHORT)) {
        total = 1 + sim_random_below((unsigned)total);
    }
    size_t *position = writes ? &socket->written : &socket->read;
    for (size_t left = total, used = 0; left > 0;) {
        size_t offset = *position % socket->capacity;
        size_t bytes = pieces->iov_len - used < left ? pieces->iov_len - used : left;
        bytes = bytes < socket->capacity - offset ? bytes : socket->capacity - offset;
        char *piece = (char *)pieces->iov_base + used;
        memcpy(writes ? socket->ring + offset : piece, writes ? piece : socket->ring + offset,
               bytes);
        *position += bytes;
        left -= bytes;
        used += bytes;
        if (used == pieces->iov_len) {
            pieces++;
            used = 0;
        }
    }
    return total;
}

bool jaccl_socket_configure(int descriptor) {
    return find(descriptor) != NULL;
}

ssize_t jaccl_socket_send(int descriptor, const struct iovec *pieces, int count) {
    struct socket *socket = find(descriptor);
    struct socket *target = socket->peer;
    if (socket->is_reset || target->input_ends) {
        return refuse(EPIPE);
    }
    size_t room = target->capacity - (target->written - target->read);
    if (room == 0) {
        return refuse(EAGAIN);
    }
    size_t bytes = copy(target, true, pieces, count, room);
    sim_event("sends %ld bytes to rank %ld", (long)bytes, target->host, 0);
    sim_stir(socket->host);
    dispatch(target);
    if (target->is_closed && has_all_arrived(socket)) {
        reset(socket);
    }
    return (ssize_t)bytes;
}

static bool has_ended(const struct socket *socket) {
    return (socket->input_ends || socket->is_reset) && has_all_arrived(socket);
}

ssize_t jaccl_socket_receive(int descriptor, const struct iovec *pieces, int count) {
    struct socket *socket = find(descriptor);
    if (socket->read == socket->arrived) {
        if (!has_ended(socket)) {
            return refuse(EAGAIN);
        }
        return socket->is_reset ? refuse(ECONNRESET) : 0;
    }
    size_t bytes = copy(socket, false, pieces, count, socket->arrived - socket->read);
    sim_event("reads %ld bytes from rank %ld", (long)bytes, socket->peer->host, 0);
    if (socket->read == socket->written) {
        socket->read = socket->arrived = socket->written = 0; // This keeps the ring in the cache.
    }
    sim_stir(socket->host);
    sim_stir(socket->peer->host);
    return (ssize_t)bytes;
}

bool jaccl_socket_owes_bytes(int descriptor) {
    const struct socket *socket = find(descriptor);
    return !socket->is_reset && socket->peer->arrived < socket->peer->written;
}

bool jaccl_socket_shut_down(int descriptor) {
    struct socket *socket = find(descriptor);
    socket->peer->input_ends = true;
    dispatch(socket->peer);
    return !socket->is_reset;
}

static void close_socket(struct socket *socket) {
    sim_event("closes the socket from rank %ld to rank %ld", socket->host, socket->peer->host, 0);
    socket->is_closed = true;
    if (socket->read < socket->written) {
        reset(socket->peer);
    } else {
        deliver(socket->peer);
        socket->peer->input_ends = true;
        dispatch(socket->peer);
    }
}

void jaccl_socket_close(int descriptor) {
    close_socket(find(descriptor));
}

void sim_sockets_close(unsigned host) {
    for (int index = 0; index < socket_count; index++) {
        if (sockets[index]->host == host && !sockets[index]->is_closed) {
            close_socket(sockets[index]);
        }
    }
}

unsigned sim_sockets_open(unsigned host) {
    unsigned count = 0;
    for (int index = 0; index < socket_count; index++) {
        count += sockets[index]->host == host && !sockets[index]->is_closed;
    }
    return count;
}
