// Outgoing frames, and the credits that they spend and carry back.
#include <stddef.h>
#include <string.h>

#include "base/types.h"
#include "links/rdma/state.h"

enum {
    // A frame this long waits for the bulk queue pair, as its blocks would crowd the base one. It
    // does not wait behind empty frames, which keep their slots until all earlier data is read.
    LONG_FRAME_BLOCKS = JACCL_RDMA_LONGEST_RUN / 4 * 3,
    // What makes a credit frame worth sending. More than one, or they would answer each other.
    BASE_BATCH = 48,
    BULK_BATCH = 6,
    // Data leaves these base credits, so that an end which hears nothing more can still report.
    REPORT_CREDITS = 4,
};

static_assert(JACCL_MAX_FRAMES_AHEAD * JACCL_RDMA_LONGEST_RUN + BASE_BATCH <
                  JACCL_RDMA_BASE_SLOTS - JACCL_RDMA_SPARE_SLOTS - REPORT_CREDITS,
              "credits that are held back must not stop a schedule");

static bool has_credits(const struct jaccl_rdma_queue_pair *pair, uint32_t messages) {
    return pair->credits >= messages;
}

// Whether the send ring has room for `messages`, and `spare` slots after them.
static bool has_slots(const struct jaccl_rdma_queue_pair *pair, uint32_t messages, uint32_t spare) {
    return pair->sends_pending + messages + spare <= pair->shape.slots;
}

static bool has_room(const struct jaccl_rdma_link *rdma, const struct jaccl_rdma_queue_pair *pair,
                     uint32_t messages, bool urgent) {
    if (urgent) {
        return (has_credits(pair, 1) || rdma->urgent_credits > 0) && has_slots(pair, 1, 0);
    }
    if (pair->tag == JACCL_RDMA_BULK) {
        return has_credits(pair, messages) && has_slots(pair, messages, 0);
    }
    return has_credits(pair, messages + REPORT_CREDITS) &&
           has_slots(pair, messages, JACCL_RDMA_SPARE_SLOTS);
}

// The size of the peer's slot in which the next bulk message will land.
static uint8_t *next_bulk_slot(struct jaccl_rdma_link *rdma) {
    return &rdma->peer_bulk_blocks[rdma->pairs[JACCL_RDMA_BULK].frames_sent %
                                   JACCL_RDMA_BULK_SLOTS];
}

static struct jaccl_rdma_reservation as_bulk(struct jaccl_rdma_link *rdma) {
    return (struct jaccl_rdma_reservation){.pair = &rdma->pairs[JACCL_RDMA_BULK],
                                           .messages = 1,
                                           .message_blocks = *next_bulk_slot(rdma)};
}

static struct jaccl_rdma_reservation as_run(struct jaccl_rdma_link *rdma, uint32_t blocks) {
    return (struct jaccl_rdma_reservation){
        .pair = &rdma->pairs[JACCL_RDMA_BASE], .messages = blocks, .message_blocks = 1};
}

void *jaccl_rdma_find_room(struct jaccl_rdma_link *rdma, uint32_t length, bool urgent) {
    struct jaccl_rdma_reservation *reserved = &rdma->reserved;
    JACCL_CHECK(length <= JACCL_MAX_PAYLOAD_BYTES);
    if (!jaccl_rdma_is_usable(rdma)) {
        return NULL;
    }
    uint32_t blocks = jaccl_rdma_blocks(1, length);
    bool waits = blocks > LONG_FRAME_BLOCKS && rdma->bulk_data_in_a_row == JACCL_RDMA_BULK_SLOTS;
    bool bulk = jaccl_rdma_saving(*next_bulk_slot(rdma), (int)blocks) > 0 &&
                (waits || has_room(rdma, &rdma->pairs[JACCL_RDMA_BULK], 1, false));
    *reserved = bulk ? as_bulk(rdma) : as_run(rdma, blocks);
    struct jaccl_rdma_queue_pair *pair = reserved->pair;
    urgent = urgent && length <= JACCL_MAX_URGENT_BYTES;
    if (!has_room(rdma, pair, reserved->messages, urgent)) {
        return NULL;
    }
    reserved->is_open = true;
    return jaccl_rdma_send_slot(pair) + sizeof(struct jaccl_rdma_head);
}

// Gives the reserved frame its slots, its place in the sequence, and the credits that are owed to
// the peer. Its payload follows the last of `heads`, of which this link's is `head`.
static void write_head(struct jaccl_rdma_link *rdma, struct jaccl_rdma_head *head,
                       const struct jaccl_header *header, const struct jaccl_rdma_head *heads,
                       unsigned head_count) {
    struct jaccl_rdma_queue_pair *pair = rdma->reserved.pair;
    uint32_t messages = rdma->reserved.messages;
    *head = (struct jaccl_rdma_head){
        .seal = rdma->nonce ^ rdma->frames_sent,
        .other_pair_frames = jaccl_rdma_other_pair(rdma, pair)->frames_sent,
        .head_count = (uint8_t)head_count,
        .receiver = (uint8_t)rdma->link.peer,
        .header = *header,
    };
    for (unsigned index = 0; index < JACCL_RDMA_PAIRS; index++) {
        head->credits[index] = (uint16_t)rdma->pairs[index].credits_owed;
        rdma->pairs[index].credits_owed = 0;
    }
    if (pair->tag == JACCL_RDMA_BULK) {
        head->next_blocks = *next_bulk_slot(rdma) = (uint8_t)rdma->sizing.blocks;
        rdma->bulk_data_in_a_row += rdma->bulk_data_in_a_row < JACCL_RDMA_BULK_SLOTS;
    }
    rdma->departures[rdma->frames_sent++ % JACCL_RDMA_FRAMES] = (struct jaccl_rdma_frame){
        head, heads + head_count, (uint16_t)pair->tag, (uint16_t)messages};
    rdma->link.needs_pump = false;
    pair->frames_sent++;
    pair->messages_sent += messages;
    pair->sends_pending += messages;
    JACCL_CHECK(pair->sends_pending <= pair->shape.slots);
    JACCL_CHECK(pair->messages_sent - pair->messages_credited <= pair->shape.slots);
}

static void write_tail(struct jaccl_rdma_head *first) {
    uint32_t offset = jaccl_rdma_tail_offset(first->head_count, first->header.length);
    if (offset != 0) {
        memcpy((uint8_t *)first + offset, &first->seal, sizeof first->seal);
    }
}

static void post_frame(struct jaccl_rdma_link *rdma, const void *frame) {
    const struct jaccl_rdma_reservation *reserved = &rdma->reserved;
    if (jaccl_rdma_is_usable(rdma)) {
        uint32_t key =
            reserved->shared != NULL ? rdma->device.shared_region->lkey : reserved->pair->key;
        int code = jaccl_rdma_queue_pair_send(reserved->pair, frame, key, reserved->messages,
                                              reserved->message_blocks);
        jaccl_rdma_check(rdma, "ibv_post_send", code);
    }
}

// A buffer must not change once it is posted, so no link posts until all have written their heads.
static void commit_shared(struct jaccl_rdma_link *rdma, struct jaccl_rdma_head *heads,
                          const struct jaccl_header *header) {
    struct jaccl_rdma_buffer *buffer = rdma->reserved.shared;
    ptrdiff_t number = buffer - rdma->pool->buffers;
    JACCL_CHECK(buffer->committed < buffer->head_count && (rdma->held_buffers >> number & 1) == 0);
    write_head(rdma, &heads[buffer->committed], header, heads, buffer->head_count);
    rdma->held_buffers |= UINT32_C(1) << number;
    rdma->holds[number] =
        (struct jaccl_rdma_hold){rdma->reserved.pair, rdma->reserved.pair->messages_sent};
    buffer->links[buffer->committed++] = rdma;
    if (buffer->committed == buffer->head_count) {
        write_tail(heads);
        for (unsigned index = 0; index < buffer->head_count; index++) {
            post_frame(buffer->links[index], heads);
        }
    }
}

void jaccl_rdma_let_go_of_finished(struct jaccl_rdma_link *rdma) {
    uint32_t finished = 0;
    for (uint32_t rest = rdma->held_buffers; rest != 0; rest &= rest - 1) {
        const struct jaccl_rdma_hold *hold = &rdma->holds[__builtin_ctz(rest)];
        uint32_t later = hold->pair->messages_sent - hold->messages;
        if (hold->pair->sends_pending <= later &&
            hold->pair->messages_sent - hold->pair->messages_credited <= later) {
            finished |= rest & -rest;
        }
    }
    rdma->held_buffers &= ~finished;
    jaccl_rdma_pool_let_go(rdma->pool, finished);
}

void jaccl_rdma_commit(struct jaccl_link *link, const struct jaccl_header *header,
                       const void *payload) {
    struct jaccl_rdma_link *rdma = jaccl_rdma_of(link);
    struct jaccl_rdma_reservation *reserved = &rdma->reserved;
    struct jaccl_rdma_queue_pair *pair = reserved->pair;
    JACCL_CHECK(reserved->is_open);
    reserved->is_open = false;
    const struct jaccl_rdma_buffer *shared = reserved->shared;
    struct jaccl_rdma_head *heads =
        (void *)(shared != NULL ? shared->frame : jaccl_rdma_send_slot(pair));
    unsigned head_count = shared != NULL ? shared->head_count : 1;
    uint32_t blocks = jaccl_rdma_blocks(head_count, header->length);
    JACCL_CHECK(blocks <= reserved->messages * reserved->message_blocks);
    bool is_filled = payload == heads + head_count || (shared != NULL && shared->committed > 0);
    if (!is_filled && header->length > 0) {
        memcpy(heads + head_count, payload, header->length);
    }
    if (has_credits(pair, reserved->messages)) {
        pair->credits -= reserved->messages;
    } else {
        JACCL_ASSERT(rdma->urgent_credits > 0 && reserved->messages == 1);
        rdma->urgent_credits--;
    }
    if (shared != NULL) {
        commit_shared(rdma, heads, header);
    } else {
        write_head(rdma, heads, header, heads, 1);
        write_tail(heads);
        post_frame(rdma, heads);
    }
    if (!rdma->fixed_bulk) {
        jaccl_rdma_sizing_note(&rdma->sizing, (int)blocks);
    }
}

// The caller has spent the credit for it.
static void send_empty_frame(struct jaccl_rdma_link *rdma, struct jaccl_rdma_reservation place,
                             enum jaccl_rdma_kind kind) {
    JACCL_ASSERT(!rdma->reserved.is_open);
    struct jaccl_rdma_head *head = (void *)jaccl_rdma_send_slot(place.pair);
    rdma->reserved = place;
    write_head(rdma, head, &(struct jaccl_header){0}, head, 1);
    head->kind = (uint8_t)kind;
    head->report = (uint32_t)rdma->frames_accepted;
    post_frame(rdma, head);
}

bool jaccl_rdma_take_credits(struct jaccl_rdma_link *rdma, const struct jaccl_rdma_head *head) {
    for (unsigned index = 0; index < JACCL_RDMA_PAIRS; index++) {
        const struct jaccl_rdma_queue_pair *pair = &rdma->pairs[index];
        if (head->credits[index] > pair->messages_sent - pair->messages_credited) {
            return false;
        }
    }
    // The spare credits are made up first, so that they are short only if all others are spent.
    uint32_t returned = head->credits[JACCL_RDMA_BASE];
    if (returned > 0 && !rdma->has_credit_frame_credit) {
        rdma->has_credit_frame_credit = true;
        returned--;
    }
    for (; returned > 0 && rdma->urgent_credits < JACCL_URGENT_FRAMES; returned--) {
        rdma->urgent_credits++;
    }
    struct jaccl_rdma_queue_pair *base = &rdma->pairs[JACCL_RDMA_BASE];
    struct jaccl_rdma_queue_pair *bulk = &rdma->pairs[JACCL_RDMA_BULK];
    base->credits += returned;
    base->messages_credited += head->credits[JACCL_RDMA_BASE];
    bulk->credits += head->credits[JACCL_RDMA_BULK];
    bulk->messages_credited += head->credits[JACCL_RDMA_BULK];
    // Every credit is either here or stands for a message that has been sent.
    JACCL_CHECK(base->credits + rdma->urgent_credits + rdma->has_credit_frame_credit +
                    (base->messages_sent - base->messages_credited) ==
                JACCL_RDMA_BASE_SLOTS);
    return true;
}

// The credit that is kept for credit frames is spent only to return base credits, which make up
// the peer's own. So the two ends can never both be without it while nothing is on the way.
static void return_credits(struct jaccl_rdma_link *rdma) {
    struct jaccl_rdma_queue_pair *base = &rdma->pairs[JACCL_RDMA_BASE];
    bool base_due = base->credits_owed >= BASE_BATCH;
    bool bulk_due = rdma->pairs[JACCL_RDMA_BULK].credits_owed >= BULK_BATCH;
    bool has_credit = has_credits(base, 1) || (base_due && rdma->has_credit_frame_credit);
    rdma->link.needs_pump = (base_due || bulk_due) && has_credit && rdma->usable;
    // An open reservation owns the next slot; its frame will carry the credits, or a pump will.
    if (!rdma->link.needs_pump || rdma->reserved.is_open ||
        !has_slots(base, 1, JACCL_URGENT_FRAMES)) {
        return;
    }
    if (has_credits(base, 1)) {
        base->credits--;
    } else {
        rdma->has_credit_frame_credit = false;
    }
    send_empty_frame(rdma, as_run(rdma, 1), JACCL_RDMA_EMPTY);
}

void jaccl_rdma_send_report(struct jaccl_rdma_link *rdma) {
    struct jaccl_rdma_queue_pair *base = &rdma->pairs[JACCL_RDMA_BASE];
    if (has_credits(base, 1) && has_slots(base, 1, JACCL_RDMA_SPARE_SLOTS)) {
        base->credits--;
        send_empty_frame(rdma, as_run(rdma, 1), JACCL_RDMA_REPORT);
    }
}

bool jaccl_rdma_send_empty_bulk(struct jaccl_rdma_link *rdma) {
    struct jaccl_rdma_queue_pair *bulk = &rdma->pairs[JACCL_RDMA_BULK];
    if (rdma->reserved.is_open || !has_room(rdma, bulk, 1, false)) {
        return false;
    }
    bulk->credits--;
    send_empty_frame(rdma, as_bulk(rdma), JACCL_RDMA_EMPTY);
    rdma->bulk_data_in_a_row = 0;
    return true;
}

void jaccl_rdma_send_empty_frames(struct jaccl_rdma_link *rdma) {
    while (*next_bulk_slot(rdma) != rdma->sizing.blocks && jaccl_rdma_send_empty_bulk(rdma)) {
    }
    return_credits(rdma);
}
