#include "links/shm/shm.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "base/assert.h"
#include "base/platform.h"
#include "base/ranks.h"
#include "kernels/kernels.h"
#include "links/shm/layout.h"

enum {
    // The last cell is kept for closing, and those before it for urgent frames.
    URGENT_CELLS = JACCL_SHM_CELLS - 1,
    ORDINARY_CELLS = URGENT_CELLS - JACCL_URGENT_FRAMES,

    // More slots than this, kept to be written next, would push each other out of the cache.
    MAX_KEPT_SLOTS = 4,
};

// A pool has this end's free slots of one size, ordered from the coldest, which has been unused for
// longest, to the warmest. Frames take the warmest, so a steady exchange stays within the cache and
// leaves most pages untouched.
struct pool {
    uint8_t slots[UINT8_MAX + 1];
    uint8_t coldest;
    unsigned count;
    unsigned warm;     // This many of them have carried a frame lately.
    unsigned appetite; // Keep this many received slots: one for each recent send.
};

struct shm_link {
    struct jaccl_link base;
    struct jaccl_shm_pair *pair;
    struct jaccl_shm_queue *out;
    struct jaccl_shm_queue *in;

    // These count frames since the link was opened.
    uint64_t sent;
    uint64_t heard;     // The peer is known to have released this many of those sent.
    uint64_t reclaimed; // This many of those have had their cells and slots taken back.
    uint64_t released;  // This end has released this many that it received.
    unsigned reserved_slot;
    unsigned peeked_slot;

    // A short payload is prepared here. The receiver is polling the cell, so writing the cell bit
    // by bit would send its cache line back and forth.
    alignas(16) unsigned char inline_room[JACCL_SHM_INLINE_BYTES];

    uint8_t slot_of_cell[JACCL_SHM_CELLS];
    struct pool small;
    struct pool large;
    pid_t owner;
};

static void fail_damaged(struct shm_link *link, const char *what) {
    jaccl_failure_set(&link->base.failure, JACCL_LINK_FAILED, jaccl_rank_bit(link->base.peer),
                      "%s is damaged: %s", link->base.name, what);
}

// Slots

static unsigned char *slot_memory(const struct shm_link *link, unsigned slot) {
    return slot < JACCL_SHM_FIRST_LARGE_SLOT ? link->pair->small[slot]
                                             : link->pair->large[slot - JACCL_SHM_FIRST_LARGE_SLOT];
}

// The longest payload that may be in a slot, or in the cell itself.
static uint32_t slot_bytes(unsigned slot) {
    if (slot >= JACCL_SHM_INLINE) {
        return JACCL_SHM_INLINE_BYTES;
    }
    return slot < JACCL_SHM_FIRST_LARGE_SLOT ? JACCL_SHM_SMALL_BYTES : JACCL_MAX_PAYLOAD_BYTES;
}

// Gives NULL for a number that names no slot.
static struct pool *pool_of(struct shm_link *link, unsigned slot) {
    if (slot >= JACCL_SHM_INLINE) {
        return NULL;
    }
    return slot < JACCL_SHM_FIRST_LARGE_SLOT ? &link->small : &link->large;
}

static uint8_t *warmest(struct pool *pool) {
    return &pool->slots[(uint8_t)(pool->coldest + pool->count - 1)];
}

static void add_warm(struct pool *pool, unsigned slot) {
    pool->count++;
    pool->warm++;
    *warmest(pool) = (uint8_t)slot;
}

static void add_cold(struct pool *pool, unsigned slot) {
    pool->count++;
    pool->slots[--pool->coldest] = (uint8_t)slot;
}

static void take_warmest(struct pool *pool) {
    JACCL_CHECK(pool->count > 0 && pool->warm <= pool->count);
    pool->count--;
    pool->warm -= pool->warm > 0;
    pool->appetite += pool->appetite < MAX_KEPT_SLOTS;
}

// Gives the slot with which to repay one that has just been read. An end that is sending too keeps
// the warm slot for itself, and repays with its coldest.
static uint8_t trade(struct pool *pool, unsigned slot) {
    if (pool->appetite == 0 || pool->count == 0) {
        return (uint8_t)slot;
    }
    uint8_t given = pool->slots[pool->coldest++];
    pool->warm -= pool->warm == pool->count;
    pool->count--;
    pool->appetite--;
    add_warm(pool, slot);
    return given;
}

// Sending

static void hear(struct shm_link *link, uint64_t released) {
    if (released > link->sent) {
        fail_damaged(link, "the peer released a frame that was never sent");
    } else if (released > link->heard) {
        link->heard = released;
    }
}

static void reclaim(struct shm_link *link) {
    JACCL_CHECK(link->reclaimed <= link->heard && link->heard <= link->sent);
    for (; link->reclaimed < link->heard; link->reclaimed++) {
        unsigned index = link->reclaimed % JACCL_SHM_CELLS;
        unsigned lent = link->slot_of_cell[index];
        struct pool *pool = pool_of(link, lent);
        if (pool == NULL) {
            continue;
        }
        unsigned repaid = link->out->repaid[index];
        if (repaid == lent) {
            add_warm(pool, repaid);
        } else if (pool_of(link, repaid) == pool) {
            add_cold(pool, repaid);
        } else {
            fail_damaged(link, "the peer gave back a slot of another size");
        }
    }
}

// Reads the peer's own count of released frames. That costs a cache miss, so it is done only when
// the count that came with the peer's last frame frees too little.
static void ask_and_reclaim(struct shm_link *link) {
    // Pairs with the store in shm_release: the peer's reads are over before we write again.
    hear(link, atomic_load_explicit(&link->out->released, memory_order_acquire));
    reclaim(link);
}

static bool has_cell(struct shm_link *link, unsigned limit) {
    if (link->sent - link->reclaimed >= limit) {
        reclaim(link);
    }
    if (link->sent - link->reclaimed >= limit) {
        ask_and_reclaim(link);
    }
    return link->sent - link->reclaimed < limit;
}

static bool has_slot(struct shm_link *link, const struct pool *pool, unsigned spare) {
    if (pool->warm == 0 || pool->count <= spare) {
        reclaim(link);
    }
    if (pool->warm == 0 || pool->count <= spare) {
        ask_and_reclaim(link);
    }
    return pool->count > spare;
}

static void *shm_reserve(struct jaccl_link *base, uint32_t length, bool urgent) {
    struct shm_link *link = (struct shm_link *)base;
    JACCL_ASSERT(length <= (urgent ? JACCL_MAX_URGENT_BYTES : JACCL_MAX_PAYLOAD_BYTES));
    if (!has_cell(link, urgent ? URGENT_CELLS : ORDINARY_CELLS)) {
        return NULL;
    }
    if (length <= JACCL_SHM_INLINE_BYTES) {
        link->reserved_slot = JACCL_SHM_INLINE;
        return link->inline_room;
    }
    bool small = length <= JACCL_SHM_SMALL_BYTES;
    struct pool *pool = small ? &link->small : &link->large;
    unsigned spare = small ? JACCL_SHM_SPARE_SMALL_SLOTS : JACCL_SHM_SPARE_LARGE_SLOTS;
    if (!has_slot(link, pool, urgent ? 0 : spare)) {
        return NULL;
    }
    link->reserved_slot = *warmest(pool);
    return slot_memory(link, link->reserved_slot);
}

static void publish(struct shm_link *link, const struct jaccl_header *header, unsigned slot) {
    JACCL_CHECK(link->sent - link->reclaimed < JACCL_SHM_CELLS); // The peer is done with the cell.
    unsigned index = link->sent++ % JACCL_SHM_CELLS;
    link->slot_of_cell[index] = (uint8_t)slot;

    struct jaccl_shm_cell *cell = &link->out->cells[index];
    cell->header = *header;
    cell->released = (uint16_t)link->released;
    cell->slot = slot;
    memcpy(cell->payload, link->inline_room, sizeof cell->payload);
    // Pairs with the load in shm_peek. It also ends our reads of the frames in `released`.
    atomic_store_explicit(&cell->sequence, (uint32_t)link->sent, memory_order_release);
}

static void shm_commit(struct jaccl_link *base, const struct jaccl_header *header,
                       const void *payload) {
    struct shm_link *link = (struct shm_link *)base;
    unsigned slot = link->reserved_slot;
    struct pool *pool = pool_of(link, slot);
    void *room = link->inline_room;
    JACCL_CHECK(header->length <= slot_bytes(slot));
    if (pool != NULL) {
        JACCL_CHECK(*warmest(pool) == slot); // The reservation must still hold.
        take_warmest(pool);
        room = slot_memory(link, slot);
    }
    if (payload != room) {
        jaccl_copy(room, payload, header->length, false);
    }
    // A send is usually followed by a look for the peer's frame. Starting that cache miss now lets
    // it overlap with the miss on this end's own cell.
    __builtin_prefetch(&link->in->cells[link->released % JACCL_SHM_CELLS]);
    publish(link, header, slot);
}

// Receiving

static const void *find_payload(struct shm_link *link, const struct jaccl_shm_cell *cell,
                                uint32_t length) {
    unsigned slot = link->peeked_slot = cell->slot;
    if (slot <= JACCL_SHM_INLINE && length <= slot_bytes(slot)) {
        return slot == JACCL_SHM_INLINE ? cell->payload : slot_memory(link, slot);
    }
    if (slot == JACCL_SHM_CLOSED) {
        jaccl_failure_set(&link->base.failure, JACCL_PEER_LOST, jaccl_rank_bit(link->base.peer),
                          "rank %u closed %s", link->base.peer, link->base.name);
    } else {
        fail_damaged(link, "a frame does not fit its slot");
    }
    return NULL;
}

static const void *shm_peek(struct jaccl_link *base, struct jaccl_header *header) {
    struct shm_link *link = (struct shm_link *)base;
    struct jaccl_shm_cell *cell = &link->in->cells[link->released % JACCL_SHM_CELLS];
    uint32_t expected = (uint32_t)link->released + 1;
    // Pairs with the store in publish.
    uint32_t sequence = atomic_load_explicit(&cell->sequence, memory_order_acquire);
    if (sequence != expected) {
        uint32_t last_lap = link->released < JACCL_SHM_CELLS ? 0 : expected - JACCL_SHM_CELLS;
        if (sequence != last_lap) {
            fail_damaged(link, "a frame is out of sequence");
        }
        return NULL;
    }
    // The peer's count lies within one ring of cells before this end's count of frames sent.
    hear(link, link->sent + (uint64_t)(int16_t)(cell->released - (uint16_t)link->sent));
    if (base->failure.status != JACCL_OK) {
        return NULL;
    }
    // Only the copy is checked and used, since the peer could still write to the cell.
    *header = cell->header;
    return find_payload(link, cell, header->length);
}

static void shm_release(struct jaccl_link *base) {
    struct shm_link *link = (struct shm_link *)base;
    JACCL_CHECK(link->peeked_slot <= JACCL_SHM_INLINE); // A frame is released once, after a peek.
    struct pool *pool = pool_of(link, link->peeked_slot);
    if (pool != NULL) {
        link->in->repaid[link->released % JACCL_SHM_CELLS] = trade(pool, link->peeked_slot);
    }
    link->peeked_slot = JACCL_SHM_CLOSED;
    // Pairs with the load in ask_and_reclaim.
    atomic_store_explicit(&link->in->released, ++link->released, memory_order_release);
}

static bool shm_pump(struct jaccl_link *base, bool thorough) {
    if (thorough) {
        struct jaccl_header header;
        (void)shm_peek(base, &header); // This notices a peer that has closed.
    }
    return true;
}

static void shm_close(struct jaccl_link *base) {
    struct shm_link *link = (struct shm_link *)base;
    // A forked child must not close its parent's link.
    if (link->owner == getpid()) {
        publish(link, &(struct jaccl_header){0}, JACCL_SHM_CLOSED);
    }
    jaccl_unmap(link->pair, jaccl_shm_pair_bytes());
    jaccl_free(link);
}

static const struct jaccl_link_operations operations = {
    .reserve = shm_reserve,
    .commit = shm_commit,
    .peek = shm_peek,
    .release = shm_release,
    .pump = shm_pump,
    .close = shm_close,
};

size_t jaccl_shm_pair_bytes(void) {
    size_t page = jaccl_page_bytes();
    return (sizeof(struct jaccl_shm_pair) + page - 1) / page * page;
}

static void fill_pool(struct pool *pool, unsigned first, unsigned count) {
    for (unsigned slot = first; slot < first + count; slot++) {
        add_cold(pool, slot);
    }
}

struct jaccl_link *jaccl_shm_open(int descriptor, size_t offset, unsigned rank, unsigned peer,
                                  const char *name) {
    JACCL_ASSERT(rank != peer);
    struct jaccl_shm_pair *pair = jaccl_map(jaccl_shm_pair_bytes(), descriptor, offset);
    if (pair == NULL) {
        return NULL;
    }
    struct shm_link *link = jaccl_allocate(sizeof *link);
    if (link == NULL) {
        jaccl_unmap(pair, jaccl_shm_pair_bytes());
        errno = ENOMEM;
        return NULL;
    }
    unsigned side = rank > peer;
    *link = (struct shm_link){
        .base = {.operations = &operations, .peer = peer, .descriptor = -1},
        .pair = pair,
        .out = &pair->queues[side],
        .in = &pair->queues[1 - side],
        .owner = getpid(),
    };
    fill_pool(&link->small, side * JACCL_SHM_SMALL_SLOTS, JACCL_SHM_SMALL_SLOTS);
    fill_pool(&link->large, JACCL_SHM_FIRST_LARGE_SLOT + side * JACCL_SHM_LARGE_SLOTS,
              JACCL_SHM_LARGE_SLOTS);
    jaccl_text_append(link->base.name, sizeof link->base.name, "%s", name);
    return &link->base;
}
