// The layout of a frame on the cable, and the state that the files of the RDMA link share.
//
// Thunderbolt has no sequence numbers and no acknowledgements, so the link brings its own. A
// frame's seal is its sequence number mixed with the sender's nonce. The seal opens the frame, and
// a frame that is longer than a block also ends with it. A lost message shifts all that follows, so
// one of the two seals is then missing, and neither data nor a slot's old contents can pass for it.
//
// A frame is a head, a payload and that second seal, which is called its tail. A frame that several
// links send from one buffer has a head for each of them, and its tail repeats the first head's
// seal.
//
// Nothing is sent unless its receive is known to be posted. A credit is that knowledge for one
// slot. Credits go back in the heads of other frames or, if there are none, in empty frames. A
// credit also shows that the peer has released the frame in that slot, which is kept until then.
//
// Seals show a loss only if a later frame arrives. So each end regularly sends a report, which is
// an empty frame that says how many frames it has accepted. A report reveals the loss of the frame
// before it, and shows the other end whether its own frames still arrive.
#ifndef JACCL_LINKS_RDMA_STATE_H
#define JACCL_LINKS_RDMA_STATE_H

#include <sys/types.h>

#include "base/assert.h"
#include "links/rdma/monitor.h"
#include "links/rdma/pool.h"
#include "links/rdma/queue_pair.h"
#include "links/rdma/rdma.h"
#include "links/rdma/sizing.h"

enum {
    JACCL_RDMA_SEAL_BYTES = sizeof(uint64_t),
    // Base slots that data leaves free: for the urgent frames, and for one credit frame.
    JACCL_RDMA_SPARE_SLOTS = JACCL_URGENT_FRAMES + 1,
    // A power of two, and no fewer than the frames that the slots can hold.
    JACCL_RDMA_FRAMES = 2 * JACCL_RDMA_BASE_SLOTS,
};

// The last two are empty frames, which the link sends for its own purposes.
enum jaccl_rdma_kind {
    JACCL_RDMA_DELIVERED,
    JACCL_RDMA_EMPTY,
    JACCL_RDMA_REPORT,
};

struct jaccl_rdma_head {
    uint64_t seal;
    uint32_t other_pair_frames; // sent before this one, which tells overtaking from loss
    uint16_t credits[JACCL_RDMA_PAIRS];
    uint8_t kind;
    uint8_t head_count;  // How many heads come before the payload.
    uint8_t receiver;    // The rank that this head is for.
    uint8_t next_blocks; // In a bulk frame, the size at which its slot is to be posted again.
    uint32_t report;     // In a report, how many frames its sender has accepted. It wraps.
    struct jaccl_header header;
};

static_assert(sizeof(struct jaccl_rdma_head) == 64, "the head is part of the wire protocol");
static_assert(sizeof(struct jaccl_rdma_head) + JACCL_MAX_PAYLOAD_BYTES + JACCL_RDMA_SEAL_BYTES <=
                  JACCL_RDMA_FRAME_BYTES,
              "the longest run holds any frame");
static_assert(sizeof(struct jaccl_rdma_head) + JACCL_MAX_URGENT_BYTES <= JACCL_RDMA_BLOCK_BYTES,
              "an urgent frame takes one slot");

// Where the next frame is to go.
struct jaccl_rdma_reservation {
    struct jaccl_rdma_queue_pair *pair;
    uint32_t messages;
    uint32_t message_blocks;
    bool is_open;
    struct jaccl_rdma_buffer *shared; // The frame lies here, or in the send ring if this is NULL.
};

// A frame that lies in its slots: one that has arrived and has not been released, or one that has
// been sent and has not been credited.
struct jaccl_rdma_frame {
    const struct jaccl_rdma_head *head;
    const void *payload;
    uint16_t pair;
    uint16_t messages;
};

// What a link remembers in order to find losses that no seal shows.
struct jaccl_rdma_checks {
    uint64_t next_ns; // The next check is due then.
    unsigned count;
    bool has_heard; // A frame that is not empty has come since the latest thorough pump.

    // While a frame waits for one that it has overtaken, this counts the checks, starting from 1.
    unsigned gap_age;

    uint64_t last_report;
    // The frames sent by the time of the latest poll that found nothing; 0 if a report came since.
    uint64_t sent_when_quiet;
    uint64_t sent_before_report; // What that was when the last report came.
};

// A link holds a buffer of the pool until this queue pair has finished with this many messages.
struct jaccl_rdma_hold {
    const struct jaccl_rdma_queue_pair *pair;
    uint32_t messages;
};

struct jaccl_rdma_link {
    struct jaccl_link link;
    struct jaccl_rdma_queue_pair pairs[JACCL_RDMA_PAIRS];
    unsigned pair_count;
    bool usable; // connected, and the device can still be posted on and polled

    uint64_t nonce;
    uint64_t frames_sent;
    uint32_t frames_to_recall; // A recall has yet to give back this many of the last ones.
    struct jaccl_rdma_reservation reserved;
    uint32_t urgent_credits;
    bool has_credit_frame_credit;
    struct jaccl_rdma_sizing sizing;
    uint8_t peer_bulk_blocks[JACCL_RDMA_BULK_SLOTS]; // The size of each of the peer's bulk slots.
    uint8_t bulk_data_in_a_row; // How many of those slots took data since the last empty frame.
    bool fixed_bulk;
    struct jaccl_rdma_pool *pool; // This may be NULL.
    uint32_t held_buffers;        // A mask of the pool's buffers that this link holds.

    uint64_t peer_nonce;
    uint64_t frames_accepted;
    uint64_t frames_released;
    struct jaccl_rdma_frame arrivals[JACCL_RDMA_FRAMES]; // Both go by sequence number.
    struct jaccl_rdma_frame departures[JACCL_RDMA_FRAMES];

    struct jaccl_rdma_checks checks;

    uint32_t attempt_version; // The latest renewal had this.
    bool wants_bulk;
    bool unreliable;
    struct jaccl_rdma_address peer_address;
    struct jaccl_rdma_hold holds[JACCL_RDMA_POOL_BUFFERS];

    unsigned rank;
    uint64_t ends; // the ranks at both ends, as a mask
    pid_t process;
    struct jaccl_rdma_device device;
    struct jaccl_rdma_monitor monitor;
};

static inline struct jaccl_rdma_link *jaccl_rdma_of(struct jaccl_link *link) {
    return (struct jaccl_rdma_link *)link;
}

static inline struct jaccl_rdma_queue_pair *
jaccl_rdma_other_pair(struct jaccl_rdma_link *rdma, const struct jaccl_rdma_queue_pair *pair) {
    return &rdma->pairs[pair->tag == JACCL_RDMA_BASE ? JACCL_RDMA_BULK : JACCL_RDMA_BASE];
}

// Where a frame's tail lies, or 0 if the frame is a single block and so has none.
static inline uint32_t jaccl_rdma_tail_offset(uint32_t head_count, uint32_t length) {
    uint32_t end = (head_count * (uint32_t)sizeof(struct jaccl_rdma_head)) + length;
    uint32_t aligned =
        (end + JACCL_RDMA_SEAL_BYTES - 1) / JACCL_RDMA_SEAL_BYTES * JACCL_RDMA_SEAL_BYTES;
    return end > JACCL_RDMA_BLOCK_BYTES ? aligned : 0;
}

static inline uint32_t jaccl_rdma_blocks(uint32_t head_count, uint32_t length) {
    return (jaccl_rdma_tail_offset(head_count, length) / JACCL_RDMA_BLOCK_BYTES) + 1;
}

// The link's files are listed from the bottom up. Each calls only those that come before it.

// failing.c
// Records a failure, with the cable's name before `format`.
void jaccl_rdma_fail(struct jaccl_rdma_link *rdma, enum jaccl_cable_fault_kind kind,
                     const char *format, ...) JACCL_PRINTF(3, 4);
void jaccl_rdma_fail_completion(struct jaccl_rdma_link *rdma, bool received, uint32_t status);
// Fails the link for good if a post or poll gave a code other than 0.
void jaccl_rdma_check(struct jaccl_rdma_link *rdma, const char *call, int code);
// Stops posting and polling.
void jaccl_rdma_give_up(struct jaccl_rdma_link *rdma);
// Tells whether the device may be posted on and polled. Fails the link if its port was found down.
bool jaccl_rdma_is_usable(struct jaccl_rdma_link *rdma);

// sending.c
// As `reserve`, but without looking for credits and completions that have arrived.
void *jaccl_rdma_find_room(struct jaccl_rdma_link *rdma, uint32_t length, bool urgent);
void jaccl_rdma_commit(struct jaccl_link *link, const struct jaccl_header *header,
                       const void *payload);
// Gives false if the peer has returned credits that it was never given.
bool jaccl_rdma_take_credits(struct jaccl_rdma_link *rdma, const struct jaccl_rdma_head *head);
// Lets go of the pool's buffers whose sends have both completed and been credited.
void jaccl_rdma_let_go_of_finished(struct jaccl_rdma_link *rdma);
// Sends the empty frames that are due: to return credits, and to use up slots of an old size.
void jaccl_rdma_send_empty_frames(struct jaccl_rdma_link *rdma);
// Sends an empty frame on the bulk queue pair, and tells whether it had room.
bool jaccl_rdma_send_empty_bulk(struct jaccl_rdma_link *rdma);
// Sends a report, if there is room.
void jaccl_rdma_send_report(struct jaccl_rdma_link *rdma);

// receiving.c
// Checks the frames that are now whole, and queues them in the order in which they were sent.
void jaccl_rdma_accept_frames(struct jaccl_rdma_link *rdma);
// The oldest frame that has been accepted and not released, or NULL.
const struct jaccl_rdma_frame *jaccl_rdma_oldest(const struct jaccl_rdma_link *rdma);
// Posts the released slots again, on each queue pair that has at least `least` of them.
void jaccl_rdma_post_released(struct jaccl_rdma_link *rdma, uint32_t least);
void jaccl_rdma_release(struct jaccl_link *link);

// operations.c
void *jaccl_rdma_reserve(struct jaccl_link *link, uint32_t length, bool urgent);
const void *jaccl_rdma_peek(struct jaccl_link *link, struct jaccl_header *header);
void *jaccl_rdma_share(struct jaccl_link *const links[], unsigned count, uint32_t length);
bool jaccl_rdma_pump(struct jaccl_link *link, bool thorough);

// setup.c, whose table of operations also names those of renewal.c.
// Makes the link's objects on a device that has just been opened.
bool jaccl_rdma_equip(struct jaccl_rdma_link *rdma, struct jaccl_rdma_fault *fault);
bool jaccl_rdma_connect_pairs(struct jaccl_rdma_link *rdma, const struct jaccl_rdma_address *peer,
                              struct jaccl_rdma_fault *fault);

// renewal.c
const void *jaccl_rdma_recall(struct jaccl_link *link, struct jaccl_header *header);
void jaccl_rdma_renew(struct jaccl_link *link, struct jaccl_attempt *own,
                      const struct jaccl_attempt *heard);
bool jaccl_rdma_is_plugged(struct jaccl_link *link);

#endif
