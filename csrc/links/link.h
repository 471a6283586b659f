// A link is a queue of frames in each direction, over one cable, socket or shared mapping. It
// delivers frames whole and in order, or records a failure; it never delivers anything else.
//
// Only `close` blocks, and for a bounded time. One thread at a time uses a link,
// though not always the same one.
#ifndef JACCL_LINKS_LINK_H
#define JACCL_LINKS_LINK_H

#include <assert.h>
#include <stdbool.h>
#include <stdint.h>

#include "base/failure.h"

enum {
    // Leaves a link 128 bytes of a 128 KiB frame for the header and its own envelope.
    JACCL_MAX_PAYLOAD_BYTES = 128 * 1024 - 128,
    // Each frame costs TCP two system calls, so it carries longer ones than other links must. With
    // its envelope, this just fits four of the 64 KiB packets into which Linux cuts a stream.
    JACCL_MAX_TCP_PAYLOAD_BYTES = 256 * 1024 - 512,
    // What an urgent frame may carry, and how many of them a link keeps room for.
    JACCL_MAX_URGENT_BYTES = 2048,
    JACCL_URGENT_FRAMES = 2,
    JACCL_LINK_NAME_BYTES = 256,
    // This many links can share one room. Each adds a head of 64 bytes to the frame, and an RDMA
    // link shares only if those fit into the blocks that the frame would take anyway.
    JACCL_MAX_SHARING_LINKS = 7,
};

// What the ranks of a call must agree on.
struct jaccl_signature {
    uint64_t bytes; // An uneven call has a hash of its counts here.
    uint32_t dtype;
    union {
        struct {
            uint8_t operation;
            uint8_t reduction;
            uint8_t root;
            uint8_t uneven;
        };
        uint32_t tag; // A message has this instead.
    };
};

// A link reads only `length`, and carries the rest untouched. It adds an envelope of its own,
// with at least a sequence number.
struct jaccl_header {
    struct jaccl_signature signature;
    uint32_t stream;
    uint32_t call;
    uint32_t length;   // of the payload
    uint32_t sequence; // This counts the engine's frames from one end to the other, by any path.
    uint8_t credits;
    uint8_t kind;
    // A packet has the world ranks of its two ends here, and their wire. Other frames have zeros.
    uint8_t source;
    uint8_t destination;
    uint8_t wire;
    uint8_t has_sequence;
    uint8_t zeros[2];
};

static_assert(sizeof(struct jaccl_header) == 40, "the header is part of the wire protocol");

// The frame that a link's user wants next, and the place where its payload belongs. A link that has
// to copy what it receives may copy it straight there. A `peek` writes to the place only once that
// frame has begun to arrive. If it then gives nothing, it is finished with the place. If it gives
// the place, so do later peeks until `release`, but the link itself touches it no more.
struct jaccl_expected_frame {
    struct jaccl_header header; // The frame's may differ from it in `credits` alone.
    void *place;
};

// An attempt to renew a link goes through these in order, or to JACCL_RESTING if a step fails.
enum jaccl_repair_stage {
    JACCL_RESTING,
    JACCL_OPENING,
    JACCL_OPEN,
    JACCL_CONNECTING,
    JACCL_CONNECTED,
};

// How far one end has come with renewing a link. Once it is open, it sends this to the other end.
struct jaccl_attempt {
    uint32_t version;     // Each attempt has a higher one, which is the same at both ends.
    uint32_t stage;       // The user starts it at JACCL_OPENING, and the link takes it from there.
    uint8_t address[128]; // Only links read this.
};

struct jaccl_link;

// Payloads that lie in a link are aligned to at least 16 bytes.
struct jaccl_link_operations {
    // Room for the next frame's payload, or NULL if there is none now. Takes nothing until
    // `commit`, so a reservation may be abandoned; it lasts through `peek` and no other
    // operation. An urgent frame may use room that others leave free.
    void *(*reserve)(struct jaccl_link *link, uint32_t length, bool urgent);

    // Sends the reserved frame. If `payload` is not the reserved room, the link copies from it,
    // and has let go of it on return.
    void (*commit)(struct jaccl_link *link, const struct jaccl_header *header, const void *payload);

    // The payload of the oldest frame, with its header copied out and its length checked; or NULL
    // if none has arrived. The payload stays in place, through any operation, until `release`.
    const void *(*peek)(struct jaccl_link *link, struct jaccl_header *header);
    void (*release)(struct jaccl_link *link);

    // Pushes out what is waiting, and tells whether every committed frame has left. A thorough
    // pump, some twenty times a second, also makes the checks that cost a system call.
    bool (*pump)(struct jaccl_link *link, bool thorough);

    // Frees the link and all that it holds.
    void (*close)(struct jaccl_link *link);

    // Optional. Saves copying a payload that goes to several peers. Each of `links`, of which the
    // first has this operation, has just reserved `length`. This gives one room that replaces all
    // of theirs, or NULL if they must keep their own. A shared room cannot be abandoned: the next
    // operation on each link must be its commit of that one payload. The frames leave at the last
    // of those.
    void *(*share)(struct jaccl_link *const links[], unsigned count, uint32_t length);

    // The rest are optional, and are for a link that can outlive a failure.

    // Takes back the oldest committed frame that the peer is not known to have released, or gives
    // NULL if there are no more. Every later frame follows it. The payload lasts until the next
    // operation. The first call stops the link, even a healthy one, until it has been renewed.
    const void *(*recall)(struct jaccl_link *link, struct jaccl_header *header);

    // Takes the attempt `own` as far as it can go now, given the latest that has been `heard` from
    // the other end. A new version starts afresh, and drops whatever was not recalled or released.
    // Connecting clears the failure, but the link must not be used until both ends are connected.
    void (*renew)(struct jaccl_link *link, struct jaccl_attempt *own,
                  const struct jaccl_attempt *heard);

    // Gives false if the cable was last found out, and looks again. Recall everything before this.
    bool (*is_plugged)(struct jaccl_link *link);
};

// The first member of each transport's own structure.
struct jaccl_link {
    const struct jaccl_link_operations *operations;
    unsigned peer;            // its world rank
    int descriptor;           // for a forked child to close, or -1
    bool needs_pump;          // output is held back until somebody pumps
    bool sends_from_anywhere; // a payload costs no less for lying in the reserved room

    // The user may set this before a `peek`, and then clears it afterwards.
    const struct jaccl_expected_frame *expected;

    // Set by whichever operation finds the failure; `peek` then gives nothing more. A peer that
    // hangs up is JACCL_PEER_LOST, set only once all that it sent has been released. A failed link
    // still sends if it safely can, so that the peer hears why.
    struct jaccl_failure failure;

    char name[JACCL_LINK_NAME_BYTES]; // for messages: "the cable between ... and ..."
};

#endif
