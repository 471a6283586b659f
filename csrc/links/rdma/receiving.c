// Incoming frames: checking them, merging the two queue pairs, and posting their slots again.
#include <inttypes.h>
#include <string.h>

#include "links/rdma/state.h"

enum {
    // Released slots are posted again when a poll finds nothing else to do, which keeps that work
    // out of a small call's way. A link that is never idle posts them once it has this many.
    REPOST_SLOTS = 4,
};

// The sequence check: how many frames were sent between the last one accepted and this seal's.
// What is no seal at all gives an enormous number.
static uint64_t frames_skipped(const struct jaccl_rdma_link *rdma, uint64_t seal) {
    return (seal ^ rdma->peer_nonce) - rdma->frames_accepted;
}

static bool fail_frame(struct jaccl_rdma_link *rdma, const char *verb) {
    jaccl_rdma_fail(rdma, JACCL_LOST_MESSAGE,
                    "%s frame %" PRIu64 " from rank %u. Reseat or replace the cable", verb,
                    rdma->frames_accepted, rdma->link.peer);
    return false;
}

// A frame may be early only by frames that went on the other queue pair.
static bool is_next(struct jaccl_rdma_link *rdma, const struct jaccl_rdma_queue_pair *pair,
                    const struct jaccl_rdma_head *head) {
    uint64_t skipped = frames_skipped(rdma, head->seal);
    if (skipped == 0) {
        return true;
    }
    const struct jaccl_rdma_queue_pair *other = jaccl_rdma_other_pair(rdma, pair);
    if (skipped != (uint32_t)(head->other_pair_frames - other->frames_accepted)) {
        return fail_frame(rdma, "lost");
    }
    if (rdma->checks.gap_age == 0) {
        rdma->checks.gap_age = 1;
    }
    return false;
}

// Copies the part of a run that went round the ring into the spill room after it.
static void unwrap(const struct jaccl_rdma_queue_pair *pair, uint32_t messages) {
    const struct jaccl_rdma_shape *shape = &pair->shape;
    uint32_t end = (pair->messages_accepted & (shape->slots - 1)) + messages;
    if (end > shape->slots) {
        JACCL_ASSERT(end <= shape->slots + shape->spill_slots);
        uint8_t *ring = pair->receive_ring;
        size_t ring_bytes = (size_t)shape->slots * shape->slot_bytes;
        memcpy(ring + ring_bytes, ring, (size_t)(end - shape->slots) * shape->slot_bytes);
    }
}

// In a frame of one block the offset is 0, so this compares the first seal with itself.
static bool tail_is_sealed(const struct jaccl_rdma_link *rdma, const struct jaccl_rdma_head *first,
                           const struct jaccl_rdma_head *own) {
    uint32_t offset = jaccl_rdma_tail_offset(own->head_count, own->header.length);
    uint64_t seal = 0;
    memcpy(&seal, (const uint8_t *)first + offset, sizeof seal);
    return first == own ? frames_skipped(rdma, seal) == 0 : seal == first->seal;
}

// If there is no head for this rank, the first will fail the check of its seal.
static const struct jaccl_rdma_head *own_head(const struct jaccl_rdma_link *rdma,
                                              const struct jaccl_rdma_head *first) {
    unsigned count = first->head_count <= JACCL_MAX_SHARING_LINKS ? first->head_count : 1;
    for (unsigned index = 1; index < count; index++) {
        if (first[index].receiver == rdma->rank) {
            return &first[index];
        }
    }
    return first;
}

// Whether the head describes a frame that fits where it has arrived.
static bool is_sound(const struct jaccl_rdma_queue_pair *pair, const struct jaccl_rdma_head *head) {
    if (head->head_count == 0 || head->head_count > JACCL_MAX_SHARING_LINKS ||
        head->header.length > JACCL_MAX_PAYLOAD_BYTES) {
        return false;
    }
    uint32_t blocks = jaccl_rdma_blocks(head->head_count, head->header.length);
    if (pair->tag == JACCL_RDMA_BASE) {
        return blocks <= JACCL_RDMA_LONGEST_RUN;
    }
    return blocks * JACCL_RDMA_BLOCK_BYTES <=
               jaccl_rdma_receive_bytes(pair, pair->messages_accepted) &&
           head->next_blocks > 0 && head->next_blocks <= JACCL_RDMA_LONGEST_RUN;
}

// The peer polls before each report, and lets a check's interval pass between two. So a frame that
// was posted before one report came has had that long to arrive by the time of the next. A peer
// that does not run sends no reports, and so is never blamed.
static void take_report(struct jaccl_rdma_link *rdma, uint64_t accepted) {
    struct jaccl_rdma_checks *checks = &rdma->checks;
    // Sends may need their poster to poll, so this end too must have run between the two.
    bool has_run = checks->sent_when_quiet != 0;
    if (has_run && accepted == checks->last_report && accepted < checks->sent_before_report) {
        jaccl_rdma_fail(rdma, JACCL_LOST_MESSAGE,
                        "lost frame %" PRIu64 " from rank %u: rank %u is running, but it has not "
                        "arrived. Reseat or replace the cable",
                        accepted, rdma->rank, rdma->link.peer);
    }
    checks->last_report = accepted;
    checks->sent_before_report = checks->sent_when_quiet;
    checks->sent_when_quiet = 0;
}

// Accepts the queue pair's oldest frame, if it is whole and its turn has come.
static bool accept_frame(struct jaccl_rdma_link *rdma, struct jaccl_rdma_queue_pair *pair) {
    uint32_t arrived = pair->receives_completed - pair->messages_accepted;
    if (arrived == 0 || rdma->link.failure.status != JACCL_OK) {
        return false;
    }
    const struct jaccl_rdma_head *first =
        (const void *)jaccl_rdma_receive_slot(pair, pair->messages_accepted);
    const struct jaccl_rdma_head *head = own_head(rdma, first);
    if (!is_next(rdma, pair, head)) {
        return false;
    }
    if (!is_sound(pair, head)) {
        return fail_frame(rdma, "damaged");
    }
    bool is_bulk = pair->tag == JACCL_RDMA_BULK;
    uint32_t messages = is_bulk ? 1 : jaccl_rdma_blocks(head->head_count, head->header.length);
    if (arrived < messages) {
        return false;
    }
    unwrap(pair, messages);
    if (!tail_is_sealed(rdma, first, head)) {
        return fail_frame(rdma, "lost part of");
    }
    if (!jaccl_rdma_take_credits(rdma, head)) {
        return fail_frame(rdma, "damaged");
    }
    JACCL_CHECK(rdma->frames_accepted - rdma->frames_released < JACCL_RDMA_FRAMES);
    rdma->arrivals[rdma->frames_accepted++ % JACCL_RDMA_FRAMES] = (struct jaccl_rdma_frame){
        .head = head,
        .payload = first + head->head_count,
        .pair = (uint16_t)pair->tag,
        .messages = (uint16_t)messages,
    };
    if (is_bulk) {
        pair->receive_blocks[pair->messages_accepted % JACCL_RDMA_BULK_SLOTS] = head->next_blocks;
    }
    pair->frames_accepted++;
    pair->messages_accepted += messages;
    rdma->checks.gap_age = 0;
    rdma->checks.has_heard |= head->kind == JACCL_RDMA_DELIVERED;
    if (head->kind == JACCL_RDMA_REPORT) {
        take_report(rdma, rdma->frames_sent - (uint32_t)(rdma->frames_sent - head->report));
    }
    return true;
}

const struct jaccl_rdma_frame *jaccl_rdma_oldest(const struct jaccl_rdma_link *rdma) {
    if (rdma->frames_released == rdma->frames_accepted) {
        return NULL;
    }
    return &rdma->arrivals[rdma->frames_released % JACCL_RDMA_FRAMES];
}

static void release_oldest(struct jaccl_rdma_link *rdma) {
    const struct jaccl_rdma_frame *arrival = jaccl_rdma_oldest(rdma);
    JACCL_CHECK(arrival != NULL);
    rdma->pairs[arrival->pair].slots_released += arrival->messages;
    rdma->frames_released++;
}

void jaccl_rdma_post_released(struct jaccl_rdma_link *rdma, uint32_t least) {
    for (unsigned index = 0; index < JACCL_RDMA_PAIRS; index++) {
        struct jaccl_rdma_queue_pair *pair = &rdma->pairs[index];
        if (pair->slots_released >= least && jaccl_rdma_is_usable(rdma)) {
            int code = jaccl_rdma_queue_pair_receive(pair, pair->slots_released);
            jaccl_rdma_check(rdma, "ibv_post_recv", code);
            pair->credits_owed += pair->slots_released;
            pair->slots_released = 0;
        }
    }
}

// Their credits were taken on arrival, but slots can only be posted again in order.
static void release_empty_frames(struct jaccl_rdma_link *rdma) {
    while (jaccl_rdma_oldest(rdma) != NULL &&
           jaccl_rdma_oldest(rdma)->head->kind != JACCL_RDMA_DELIVERED) {
        release_oldest(rdma);
    }
}

void jaccl_rdma_accept_frames(struct jaccl_rdma_link *rdma) {
    while (accept_frame(rdma, &rdma->pairs[JACCL_RDMA_BASE]) ||
           accept_frame(rdma, &rdma->pairs[JACCL_RDMA_BULK])) {
    }
    release_empty_frames(rdma);
    jaccl_rdma_post_released(rdma, REPOST_SLOTS);
}

void jaccl_rdma_release(struct jaccl_link *link) {
    struct jaccl_rdma_link *rdma = jaccl_rdma_of(link);
    rdma->reserved.is_open = false;
    release_oldest(rdma);
    release_empty_frames(rdma);
    jaccl_rdma_post_released(rdma, REPOST_SLOTS);
    jaccl_rdma_send_empty_frames(rdma);
}
