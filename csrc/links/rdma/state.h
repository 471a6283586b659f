// What the parts of the RDMA link share: the frame's layout, and the link's state.
//
// The wire has no sequence numbers and no acknowledgements, so the link brings its own. A frame's
// seal is its sequence number mixed with the sender's nonce. It opens the frame, and ends the last
// message of a frame longer than a block. A lost message shifts what follows, so one of the two
// seals is then missing; neither data nor what a slot held before can pass for it.
//
// Nothing is sent unless its receive is known to be posted. A credit is that knowledge for one
// slot. Credits go back in the heads of other frames or, if there are none, in credit frames.
#ifndef JACCL_LINKS_RDMA_STATE_H
#define JACCL_LINKS_RDMA_STATE_H

#include <sys/types.h>

#include "links/rdma/queue_pair.h"
#include "links/rdma/rdma.h"

enum {
    JACCL_RDMA_FRAME_BYTES = JACCL_RDMA_LONGEST_RUN * JACCL_RDMA_BLOCK_BYTES,
    JACCL_RDMA_SEAL_BYTES = sizeof(uint64_t),
    // Base slots that data leaves free: for the urgent frames, and for one credit frame.
    JACCL_RDMA_SPARE_SLOTS = JACCL_URGENT_FRAMES + 1,
    // A power of two, and no fewer than the frames that the slots can hold.
    JACCL_RDMA_ARRIVALS = 2 * JACCL_RDMA_BASE_SLOTS,
};

struct jaccl_rdma_head {
    uint64_t seal;
    uint32_t other_lane_frames; // sent before this one, which tells overtaking from loss
    uint16_t credits[JACCL_RDMA_LANES];
    uint8_t only_credits; // the link's own frame, which it does not deliver
    uint8_t zeros[15];
    struct jaccl_header header;
};

static_assert(sizeof(struct jaccl_rdma_head) == 64, "the head is part of the wire protocol");
static_assert(sizeof(struct jaccl_rdma_head) + JACCL_MAX_PAYLOAD_BYTES + JACCL_RDMA_SEAL_BYTES <=
                  JACCL_RDMA_FRAME_BYTES,
              "the longest run holds any frame");
static_assert(sizeof(struct jaccl_rdma_head) + JACCL_MAX_URGENT_BYTES <= JACCL_RDMA_BLOCK_BYTES,
              "an urgent frame takes one slot");

// Running counts wrap.
struct jaccl_rdma_lane {
    struct jaccl_rdma_queue_pair pair;
    uint32_t frames_sent;
    uint32_t credits; // that any frame may use; the spare ones are counted apart
    uint32_t frames_accepted;
    uint32_t messages_accepted;
    uint32_t slots_released; // and not yet posted again
    uint32_t credits_owed;   // posted again, which the peer has yet to hear
};

// A frame that has passed its checks and has not been released.
struct jaccl_rdma_arrival {
    const struct jaccl_rdma_head *head;
    uint16_t lane;
    uint16_t messages;
};

// The wait for a frame that another, on the other lane, has overtaken.
struct jaccl_rdma_gap {
    const struct jaccl_rdma_lane *awaited; // NULL if there is no gap
    uint64_t checked_ns;                   // 0 until a thorough pump has seen this gap
    uint64_t waited_ns;
};

struct jaccl_rdma_link {
    struct jaccl_link link;
    struct jaccl_rdma_lane lanes[JACCL_RDMA_LANES];
    unsigned lane_count;
    bool usable; // connected, and the device can still be posted on and polled

    uint64_t nonce;
    uint64_t frames_sent;
    struct jaccl_rdma_lane *reserved; // the lane of the reservation that may be open, or NULL
    uint32_t urgent_credits;
    bool has_credit_frame_credit;

    uint64_t peer_nonce;
    uint64_t frames_accepted;
    uint64_t frames_released;
    struct jaccl_rdma_gap gap;
    struct jaccl_rdma_arrival arrivals[JACCL_RDMA_ARRIVALS];

    uint64_t ends; // the ranks at both ends, as a mask
    pid_t process;
    struct jaccl_rdma_device device;
};

static inline struct jaccl_rdma_link *jaccl_rdma_of(struct jaccl_link *link) {
    return (struct jaccl_rdma_link *)link;
}

static inline struct jaccl_rdma_lane *jaccl_rdma_other_lane(struct jaccl_rdma_link *rdma,
                                                            const struct jaccl_rdma_lane *lane) {
    return &rdma->lanes[lane->pair.tag == JACCL_RDMA_BASE ? JACCL_RDMA_BULK : JACCL_RDMA_BASE];
}

static inline bool jaccl_rdma_has_tail(uint32_t length) {
    return sizeof(struct jaccl_rdma_head) + length > JACCL_RDMA_BLOCK_BYTES;
}

// How many of this lane's messages carry a payload of this length.
static inline uint32_t jaccl_rdma_messages(const struct jaccl_rdma_lane *lane, uint32_t length) {
    if (lane->pair.tag == JACCL_RDMA_BULK || !jaccl_rdma_has_tail(length)) {
        return 1;
    }
    uint32_t bytes = (uint32_t)sizeof(struct jaccl_rdma_head) + length + JACCL_RDMA_SEAL_BYTES;
    return (bytes + JACCL_RDMA_BLOCK_BYTES - 1) / JACCL_RDMA_BLOCK_BYTES;
}

static inline size_t jaccl_rdma_tail_offset(const struct jaccl_rdma_lane *lane, uint32_t messages) {
    return (size_t)messages * lane->pair.shape.message_bytes - JACCL_RDMA_SEAL_BYTES;
}

// sending.c
void *jaccl_rdma_reserve(struct jaccl_link *link, uint32_t length, bool urgent);
void jaccl_rdma_commit(struct jaccl_link *link, const struct jaccl_header *header,
                       const void *payload);
// False if the peer has returned credits that it was never given.
bool jaccl_rdma_take_credits(struct jaccl_rdma_link *rdma, const struct jaccl_rdma_head *head);
// Sends a credit frame if one is due.
void jaccl_rdma_return_credits(struct jaccl_rdma_link *rdma);

// receiving.c
const void *jaccl_rdma_peek(struct jaccl_link *link, struct jaccl_header *header);
void jaccl_rdma_release(struct jaccl_link *link);
// Checks the frames that are now whole, and queues them in the order they were sent.
void jaccl_rdma_accept_frames(struct jaccl_rdma_link *rdma);

// progress.c
bool jaccl_rdma_pump(struct jaccl_link *link, bool thorough);
// Takes every completion, and acts on what has arrived.
void jaccl_rdma_poll(struct jaccl_rdma_link *rdma);
// Records a failure, with the cable's name before `format`.
void jaccl_rdma_fail(struct jaccl_rdma_link *rdma, const char *format, ...) JACCL_PRINTF(2, 3);
// Fails the link for good if a post or poll gave a code other than 0.
void jaccl_rdma_check(struct jaccl_rdma_link *rdma, const char *call, int code);

#endif
