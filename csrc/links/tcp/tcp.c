#include "links/tcp/tcp.h"

#include <errno.h>
#include <inttypes.h>
#include <stdalign.h>
#include <stddef.h>
#include <string.h>
#include <unistd.h>

#include "base/assert.h"
#include "base/memory.h"
#include "base/ranks.h"
#include "base/socket.h"

enum {
    // Frames are padded to this, so that every payload is aligned just where it is received.
    BLOCK_BYTES = 64,
    MAX_FRAME_BYTES = BLOCK_BYTES + JACCL_MAX_TCP_PAYLOAD_BYTES,
    OUT_BYTES = MAX_FRAME_BYTES + JACCL_URGENT_FRAMES * (BLOCK_BYTES + JACCL_MAX_URGENT_BYTES),

    // The link reads this far into its buffer, and further only to finish a frame that starts
    // before this point and to see the next envelope. Once that frame is released, the buffer fills
    // from its start again. So short frames take one read, and most of a long one is still in the
    // socket when its header shows whether it is the expected one.
    READ_AHEAD_BYTES = 68 * 1024,
    IN_BYTES = READ_AHEAD_BYTES + MAX_FRAME_BYTES + BLOCK_BYTES,

    // Copying this much costs less than giving the kernel a list of pieces.
    COPY_BYTES = 2048,
    CLOSING_READS = 64,
};

struct envelope {
    struct jaccl_header header;
    uint64_t sequence; // This counts from 1.
    uint64_t zeros[2];
};

static_assert(sizeof(struct envelope) == BLOCK_BYTES, "the envelope is part of the wire protocol");
static_assert(JACCL_MAX_TCP_PAYLOAD_BYTES % BLOCK_BYTES == 0, "the longest frame needs no padding");

// Bytes from `start` to `end` are waiting.
struct span {
    size_t start;
    size_t end;
};

struct tcp_link {
    struct jaccl_link base;
    uint64_t sent;
    uint64_t released;
    struct span unsent;
    struct span unread;
    const void *placed; // If this is set, the oldest frame's payload is there and not in `in`.
    int error;          // This is the first errno that the socket gave.
    bool output_ended;
    pid_t owner;

    // These are never cleared, so that a quiet link touches only their first pages.
    alignas(BLOCK_BYTES) unsigned char out[OUT_BYTES];
    alignas(BLOCK_BYTES) unsigned char in[IN_BYTES];
};

static size_t frame_bytes(uint32_t length) {
    return BLOCK_BYTES + ((size_t)length + BLOCK_BYTES - 1) / BLOCK_BYTES * BLOCK_BYTES;
}

// Tells whether the system call that has just failed found the socket finished, and not only busy.
static bool note_error(struct tcp_link *link) {
    if (errno == EAGAIN || errno == EINTR || errno == ENOBUFS) {
        return false;
    }
    if (link->error == 0) {
        link->error = errno;
    }
    return true;
}

// Sending

static void write_pieces(struct tcp_link *link, const struct iovec *pieces, int count) {
    ssize_t written = jaccl_socket_send(link->base.descriptor, pieces, count);
    if (written >= 0) {
        link->unsent.start += (size_t)written;
        JACCL_ASSERT(link->unsent.start <= link->unsent.end);
    } else if (note_error(link)) {
        link->output_ended = true; // This is reported once the input has ended too.
    }
    if (link->unsent.start == link->unsent.end || link->output_ended) {
        link->unsent = (struct span){0};
    }
    link->base.needs_pump = link->unsent.end > 0;
}

static void flush(struct tcp_link *link) {
    struct span unsent = link->unsent;
    if (unsent.end > 0) {
        write_pieces(link, &(struct iovec){link->out + unsent.start, unsent.end - unsent.start}, 1);
    }
}

// An ordinary frame gets room only once the frame before it has left. It can then be sent straight
// from the caller's memory, and only the part that the socket refuses has to be copied.
static void *tcp_reserve(struct jaccl_link *base, uint32_t length, bool urgent) {
    struct tcp_link *link = (struct tcp_link *)base;
    JACCL_ASSERT(length <= (urgent ? JACCL_MAX_URGENT_BYTES : JACCL_MAX_TCP_PAYLOAD_BYTES));
    flush(link);
    size_t end = link->unsent.end;
    bool fits = urgent ? end + frame_bytes(length) <= OUT_BYTES : end == 0;
    return fits && !link->output_ended ? link->out + end + BLOCK_BYTES : NULL;
}

// Sends the only waiting frame, whose payload is not yet in its place in the buffer.
static void send_from(struct tcp_link *link, const unsigned char *payload, size_t length) {
    JACCL_CHECK(link->unsent.start == 0);
    unsigned char *room = link->out + BLOCK_BYTES;
    size_t padding = link->unsent.end - BLOCK_BYTES - length;
    struct iovec pieces[] = {
        {.iov_base = link->out, .iov_len = BLOCK_BYTES},
        {.iov_base = (void *)payload, .iov_len = length},
        {.iov_base = room + length, .iov_len = padding},
    };
    write_pieces(link, pieces, padding > 0 ? 3 : 2);
    size_t taken = link->unsent.start > BLOCK_BYTES ? link->unsent.start - BLOCK_BYTES : 0;
    if (link->unsent.end > 0 && taken < length) {
        memcpy(room + taken, payload + taken, length - taken);
    }
}

static void tcp_commit(struct jaccl_link *base, const struct jaccl_header *header,
                       const void *payload) {
    struct tcp_link *link = (struct tcp_link *)base;
    size_t length = header->length;
    size_t bytes = frame_bytes(header->length);
    JACCL_ASSERT(link->unsent.end + bytes <= OUT_BYTES); // The reservation must still hold.
    unsigned char *frame = link->out + link->unsent.end;
    unsigned char *room = frame + BLOCK_BYTES;
    struct envelope envelope = {.header = *header, .sequence = ++link->sent};
    memcpy(frame, &envelope, sizeof envelope);
    memset(room + length, 0, bytes - BLOCK_BYTES - length);
    link->unsent.end += bytes;

    if (payload != room && length > COPY_BYTES && frame == link->out) {
        send_from(link, payload, length);
        return;
    }
    if (payload != room && length > 0) {
        memcpy(room, payload, length);
    }
    flush(link);
}

// Receiving

static struct envelope oldest_envelope(const struct tcp_link *link) {
    struct envelope envelope;
    memcpy(&envelope, link->in + link->unread.start, sizeof envelope);
    return envelope;
}

static bool has_envelope(const struct tcp_link *link) {
    return link->unread.end - link->unread.start >= BLOCK_BYTES;
}

// Gives where the oldest frame ends, or where its envelope does if that has not all arrived. Gives
// 0 if the frame is damaged.
static size_t oldest_end(struct tcp_link *link) {
    if (!has_envelope(link)) {
        return link->unread.start + BLOCK_BYTES;
    }
    struct envelope envelope = oldest_envelope(link);
    if (envelope.sequence != link->released + 1 ||
        envelope.header.length > JACCL_MAX_TCP_PAYLOAD_BYTES) {
        jaccl_failure_set(&link->base.failure, JACCL_LINK_FAILED, jaccl_rank_bit(link->base.peer),
                          "%s is damaged: expected frame %" PRIu64 ", but got frame %" PRIu64
                          " of %" PRIu32 " bytes",
                          link->base.name, link->released + 1, envelope.sequence,
                          envelope.header.length);
        return 0;
    }
    return link->unread.start + frame_bytes(envelope.header.length);
}

static void fail_ended(struct tcp_link *link) {
    struct jaccl_link *base = &link->base;
    uint64_t peer = jaccl_rank_bit(base->peer);
    if (link->error == 0 || link->error == ECONNRESET || link->error == EPIPE) {
        jaccl_failure_set(&base->failure, JACCL_PEER_LOST, peer, "rank %u died or left: %s ended",
                          base->peer, base->name);
    } else {
        jaccl_failure_set(&base->failure, JACCL_LINK_FAILED, peer, "%s failed: %s", base->name,
                          strerror(link->error));
    }
}

// Tells whether anything came.
static bool read_pieces(struct tcp_link *link, const struct iovec *pieces, int piece_count) {
    ssize_t count = jaccl_socket_receive(link->base.descriptor, pieces, piece_count);
    if (count > 0) {
        link->unread.end += (size_t)count;
    } else if (count == 0 || note_error(link)) {
        fail_ended(link);
    }
    return count > 0;
}

// Tells whether the oldest frame is the expected one, and has only just begun to be read.
static bool can_place(const struct tcp_link *link) {
    if (link->base.expected == NULL || !has_envelope(link) || link->unread.end > READ_AHEAD_BYTES) {
        return false;
    }
    struct jaccl_header header = oldest_envelope(link).header;
    header.credits = link->base.expected->header.credits;
    return header.length > READ_AHEAD_BYTES &&
           memcmp(&header, &link->base.expected->header, sizeof header) == 0;
}

// Reads the rest of the payload into its place, and leaves a gap for it in the buffer. If the frame
// has not all arrived, what did come is moved to the gap, since the place may soon be gone.
static bool receive_in_place(struct tcp_link *link, size_t frame_end) {
    unsigned char *place = link->base.expected->place;
    size_t start = link->unread.start + BLOCK_BYTES;
    size_t end = start + link->base.expected->header.length;
    size_t gap = link->unread.end;
    JACCL_ASSERT(link->placed == NULL && start <= gap && gap < end);
    struct iovec pieces[] = {
        {.iov_base = place + (gap - start), .iov_len = end - gap},
        {.iov_base = link->in + end, .iov_len = frame_end + BLOCK_BYTES - end},
    };
    bool came = read_pieces(link, pieces, 2);
    if (link->unread.end >= frame_end) {
        link->placed = memcpy(place, link->in + start, gap - start);
    } else {
        size_t filled = link->unread.end < end ? link->unread.end : end;
        memcpy(link->in + gap, pieces[0].iov_base, filled - gap);
    }
    return came;
}

// Reads once, and tells whether anything came.
static bool receive(struct tcp_link *link, size_t frame_end) {
    if (can_place(link)) {
        return receive_in_place(link, frame_end);
    }
    size_t limit = frame_end > READ_AHEAD_BYTES ? frame_end + BLOCK_BYTES : READ_AHEAD_BYTES;
    size_t end = link->unread.end;
    JACCL_ASSERT(end < limit && limit <= IN_BYTES);
    return read_pieces(link, &(struct iovec){link->in + end, limit - end}, 1);
}

static const void *tcp_peek(struct jaccl_link *base, struct jaccl_header *header) {
    struct tcp_link *link = (struct tcp_link *)base;
    if (base->failure.status != JACCL_OK) {
        return NULL;
    }
    size_t frame_end = oldest_end(link);
    // A long frame takes one read for its envelope, and another for the rest.
    for (unsigned reads = 0; reads < 2 && frame_end > link->unread.end && receive(link, frame_end);
         reads++) {
        frame_end = oldest_end(link);
    }
    if (frame_end == 0 || frame_end > link->unread.end) {
        return NULL;
    }
    *header = oldest_envelope(link).header;
    return link->placed != NULL ? link->placed : link->in + link->unread.start + BLOCK_BYTES;
}

static void tcp_release(struct jaccl_link *base) {
    struct tcp_link *link = (struct tcp_link *)base;
    link->unread.start += frame_bytes(oldest_envelope(link).header.length);
    JACCL_ASSERT(link->unread.start <= link->unread.end); // The whole frame had been peeked at.
    link->released++;
    link->placed = NULL;
    size_t left = link->unread.end - link->unread.start;
    if (left <= BLOCK_BYTES) {
        memcpy(link->in, link->in + link->unread.start, left);
        link->unread = (struct span){.end = left};
    }
}

static bool tcp_pump(struct jaccl_link *base, bool thorough) {
    struct tcp_link *link = (struct tcp_link *)base;
    flush(link);
    if (!thorough) {
        return !base->needs_pump;
    }
    struct jaccl_header header;
    (void)tcp_peek(base, &header); // This notices a peer that has hung up.
    // Bytes that the kernel still holds have not safely left. If this socket were closed and more
    // data came for it, the kernel would reset the connection and drop them.
    return !base->needs_pump && !jaccl_socket_owes_bytes(base->descriptor);
}

static void hang_up(struct tcp_link *link) {
    int descriptor = link->base.descriptor;
    flush(link);
    if (!jaccl_socket_shut_down(descriptor)) {
        return;
    }
    // Closing with anything unread would reset the connection.
    struct iovec room = {link->in, sizeof link->in};
    for (unsigned reads = 0; reads < CLOSING_READS; reads++) {
        if (jaccl_socket_receive(descriptor, &room, 1) <= 0) {
            break;
        }
    }
}

static void tcp_close(struct jaccl_link *base) {
    struct tcp_link *link = (struct tcp_link *)base;
    if (base->descriptor >= 0) {
        // A forked child must not end its parent's connection.
        if (link->owner == getpid()) {
            hang_up(link);
        }
        jaccl_socket_close(base->descriptor);
    }
    jaccl_free(link);
}

static const struct jaccl_link_operations operations = {
    .reserve = tcp_reserve,
    .commit = tcp_commit,
    .peek = tcp_peek,
    .release = tcp_release,
    .pump = tcp_pump,
    .close = tcp_close,
};

struct jaccl_link *jaccl_tcp_open(int descriptor, unsigned peer, const char *name) {
    bool configured = jaccl_socket_configure(descriptor);
    struct tcp_link *link = configured ? jaccl_allocate(sizeof *link) : NULL;
    if (link == NULL) {
        int cause = configured ? ENOMEM : errno;
        jaccl_socket_close(descriptor);
        errno = cause;
        return NULL;
    }
    memset(link, 0, offsetof(struct tcp_link, out));
    link->base.operations = &operations;
    link->base.peer = peer;
    link->base.descriptor = descriptor;
    link->base.sends_from_anywhere = true;
    link->owner = getpid();
    jaccl_text_append(link->base.name, sizeof link->base.name, "%s", name);
    return &link->base;
}
