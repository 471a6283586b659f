#include "links/shm.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "base/platform.h"
#include "base/ranks.h"
#include "links/shm_queue.h"

enum {
    // The last cell is kept for closing, and those before it for urgent frames.
    URGENT_CELLS = JACCL_SHM_CELLS - 1,
    ORDINARY_CELLS = URGENT_CELLS - JACCL_URGENT_FRAMES,

    // Before it goes past this many slots, the sender asks whether an earlier one is free again.
    // That keeps a steady exchange within the cache, and most pages untouched.
    WARM_SMALL_SLOTS = 8,
    WARM_LARGE_SLOTS = 2,

    NO_SLOT = UINT8_MAX,
};

// Slots of one kind. The lowest free one is always taken.
struct pool {
    uint64_t free;
    unsigned first;
    unsigned warm;
};

struct shm_link {
    struct jaccl_link base;
    struct jaccl_shm_queue *out;
    struct jaccl_shm_queue *in;

    uint64_t sent;
    uint64_t reclaimed; // sent frames whose cells and slots are known to be free
    uint64_t released;  // received frames
    struct pool small;
    struct pool urgent;
    struct pool large;
    unsigned reserved_slot;
    uint8_t slot_of_cell[JACCL_SHM_CELLS];

    // The receiver is polling the cell, so it is written in one burst, from here.
    alignas(16) unsigned char inline_room[JACCL_SHM_INLINE_BYTES];

    void *mapping;
    pid_t owner;
};

static unsigned char *slot_memory(struct jaccl_shm_queue *queue, unsigned slot) {
    return slot < JACCL_SHM_FIRST_LARGE_SLOT ? queue->small[slot]
                                             : queue->large[slot - JACCL_SHM_FIRST_LARGE_SLOT];
}

static void fail_damaged(struct shm_link *link, const char *what) {
    jaccl_failure_set(&link->base.failure, JACCL_LINK_FAILED, jaccl_rank_bit(link->base.peer),
                      "%s is damaged: %s", link->base.name, what);
}

// Sending

static void toggle_slot(struct shm_link *link, unsigned slot) {
    if (slot >= JACCL_SHM_SLOTS) {
        return;
    }
    struct pool *pool = &link->small;
    if (slot >= link->urgent.first) {
        pool = slot >= link->large.first ? &link->large : &link->urgent;
    }
    pool->free ^= UINT64_C(1) << (slot - pool->first);
}

// Frees what the first `released` frames held. Old news changes nothing.
static void reclaim(struct shm_link *link, uint64_t released) {
    if (released > link->sent) {
        fail_damaged(link, "the peer released a frame that was never sent");
        return;
    }
    for (; link->reclaimed < released; link->reclaimed++) {
        toggle_slot(link, link->slot_of_cell[link->reclaimed % JACCL_SHM_CELLS]);
    }
}

static void refresh(struct shm_link *link) {
    // Pairs with the store in shm_release: the peer's reads are over before we write again.
    reclaim(link, atomic_load_explicit(&link->out->released, memory_order_acquire));
}

static bool has_cell(struct shm_link *link, unsigned limit) {
    if (link->sent - link->reclaimed >= limit) {
        refresh(link);
    }
    return link->sent - link->reclaimed < limit;
}

static unsigned find_slot(struct shm_link *link, const struct pool *pool) {
    if ((pool->free & jaccl_ranks_below(pool->warm)) == 0) {
        refresh(link);
    }
    return pool->free == 0 ? NO_SLOT : pool->first + (unsigned)__builtin_ctzll(pool->free);
}

static void *shm_reserve(struct jaccl_link *base, uint32_t length, bool urgent) {
    struct shm_link *link = (struct shm_link *)base;
    assert(length <= (urgent ? JACCL_MAX_URGENT_BYTES : JACCL_MAX_PAYLOAD_BYTES));
    if (!has_cell(link, urgent ? URGENT_CELLS : ORDINARY_CELLS)) {
        return NULL;
    }
    if (length <= JACCL_SHM_INLINE_BYTES) {
        link->reserved_slot = JACCL_SHM_INLINE;
        return link->inline_room;
    }
    unsigned slot = find_slot(link, length <= JACCL_SHM_SMALL_BYTES ? &link->small : &link->large);
    if (slot == NO_SLOT && urgent) {
        slot = find_slot(link, &link->urgent);
    }
    link->reserved_slot = slot;
    return slot == NO_SLOT ? NULL : slot_memory(link->out, slot);
}

static void publish(struct shm_link *link, const struct jaccl_header *header, unsigned slot) {
    unsigned index = link->sent++ % JACCL_SHM_CELLS;
    link->slot_of_cell[index] = (uint8_t)slot;
    toggle_slot(link, slot);

    struct jaccl_shm_cell *cell = &link->out->cells[index];
    cell->header = *header;
    cell->released = link->released;
    cell->slot = slot;
    memcpy(cell->payload, link->inline_room, sizeof cell->payload);
    // Pairs with the load in shm_peek. It also ends our reads of the frames in `released`.
    atomic_store_explicit(&cell->sequence, (uint32_t)link->sent, memory_order_release);
}

static void shm_commit(struct jaccl_link *base, const struct jaccl_header *header,
                       const void *payload) {
    struct shm_link *link = (struct shm_link *)base;
    unsigned slot = link->reserved_slot;
    assert(slot != NO_SLOT);
    void *room = slot == JACCL_SHM_INLINE ? link->inline_room : slot_memory(link->out, slot);
    if (payload != room && header->length > 0) {
        memcpy(room, payload, header->length);
    }
    publish(link, header, slot);
}

// Receiving

static const void *find_payload(struct shm_link *link, const struct jaccl_shm_cell *cell,
                                uint32_t length) {
    unsigned slot = cell->slot;
    if (slot == JACCL_SHM_INLINE && length <= JACCL_SHM_INLINE_BYTES) {
        return cell->payload;
    }
    uint32_t limit =
        slot < JACCL_SHM_FIRST_LARGE_SLOT ? JACCL_SHM_SMALL_BYTES : JACCL_MAX_PAYLOAD_BYTES;
    if (slot < JACCL_SHM_SLOTS && length <= limit) {
        return slot_memory(link->in, slot);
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
    reclaim(link, cell->released);
    if (base->failure.status != JACCL_OK) {
        return NULL;
    }
    // Only the copy is checked and used, since the peer could still write to the cell.
    *header = cell->header;
    return find_payload(link, cell, header->length);
}

static void shm_release(struct jaccl_link *base) {
    struct shm_link *link = (struct shm_link *)base;
    // Pairs with the load in refresh.
    atomic_store_explicit(&link->in->released, ++link->released, memory_order_release);
}

static bool shm_pump(struct jaccl_link *base, bool thorough) {
    if (thorough) {
        struct jaccl_header header;
        (void)shm_peek(base, &header); // notices a peer that has closed
    }
    return true;
}

static void shm_close(struct jaccl_link *base) {
    struct shm_link *link = (struct shm_link *)base;
    if (link->owner == getpid()) { // a forked child must not speak for its parent
        publish(link, &(struct jaccl_header){0}, JACCL_SHM_CLOSED);
    }
    jaccl_unmap(link->mapping, jaccl_shm_pair_bytes());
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
    return (2 * sizeof(struct jaccl_shm_queue) + page - 1) / page * page;
}

static struct pool make_pool(unsigned first, unsigned count, unsigned warm) {
    return (struct pool){.free = jaccl_ranks_below(count), .first = first, .warm = warm};
}

struct jaccl_link *jaccl_shm_open(int descriptor, size_t offset, unsigned rank, unsigned peer,
                                  const char *name) {
    struct jaccl_shm_queue *queues = jaccl_map(jaccl_shm_pair_bytes(), descriptor, offset);
    if (queues == NULL) {
        return NULL;
    }
    struct shm_link *link = jaccl_allocate(sizeof *link);
    if (link == NULL) {
        jaccl_unmap(queues, jaccl_shm_pair_bytes());
        errno = ENOMEM;
        return NULL;
    }
    *link = (struct shm_link){
        .base = {.operations = &operations, .peer = peer, .descriptor = -1},
        .out = &queues[rank > peer],
        .in = &queues[rank < peer],
        .small = make_pool(0, JACCL_SHM_SMALL_SLOTS, WARM_SMALL_SLOTS),
        .urgent = make_pool(JACCL_SHM_SMALL_SLOTS, JACCL_URGENT_FRAMES, JACCL_URGENT_FRAMES),
        .large = make_pool(JACCL_SHM_FIRST_LARGE_SLOT, JACCL_SHM_LARGE_SLOTS, WARM_LARGE_SLOTS),
        .reserved_slot = NO_SLOT,
        .mapping = queues,
        .owner = getpid(),
    };
    jaccl_text_append(link->base.name, sizeof link->base.name, "%s", name);
    return &link->base;
}
