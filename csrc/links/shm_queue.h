// One direction of a shared-memory link, as it lies in memory. Part of the wire protocol.
//
// Each frame takes the next cell of a ring. The receiver polls that cell alone, so a frame of a few
// bytes costs one cache line's journey. A longer payload lies in a slot that the cell names.
#ifndef JACCL_LINKS_SHM_QUEUE_H
#define JACCL_LINKS_SHM_QUEUE_H

#include <stdalign.h>
#include <stdatomic.h>
#include <stddef.h>

#include "base/memory.h"
#include "links/link.h"

enum {
    JACCL_SHM_CELLS = 128,
    JACCL_SHM_INLINE_BYTES = 16,

    // Slots are numbered in this order: small ones, those kept for urgent frames, large ones.
    JACCL_SHM_SMALL_SLOTS = 64,
    JACCL_SHM_FIRST_LARGE_SLOT = JACCL_SHM_SMALL_SLOTS + JACCL_URGENT_FRAMES,
    JACCL_SHM_LARGE_SLOTS = 16,
    JACCL_SHM_SLOTS = JACCL_SHM_FIRST_LARGE_SLOT + JACCL_SHM_LARGE_SLOTS,
    JACCL_SHM_SMALL_BYTES = 4096,
    JACCL_SHM_LARGE_BYTES = 128 * 1024,

    // What a cell may name in place of a slot.
    JACCL_SHM_INLINE = JACCL_SHM_SLOTS,
    JACCL_SHM_CLOSED,
};

// 64 bytes, spaced out so that polling one never takes the line of the next from the sender.
struct jaccl_shm_cell {
    alignas(JACCL_CACHE_LINE_BYTES) struct jaccl_header header;
    uint64_t released;         // frames of the other direction that the sender has released
    _Atomic uint32_t sequence; // the frame's number, from 1; written last
    uint32_t slot;
    unsigned char payload[JACCL_SHM_INLINE_BYTES];
};

struct jaccl_shm_queue {
    alignas(JACCL_CACHE_LINE_BYTES) _Atomic uint64_t released; // the only field the receiver writes
    struct jaccl_shm_cell cells[JACCL_SHM_CELLS];
    alignas(4096) unsigned char small[JACCL_SHM_FIRST_LARGE_SLOT][JACCL_SHM_SMALL_BYTES];
    unsigned char large[JACCL_SHM_LARGE_SLOTS][JACCL_SHM_LARGE_BYTES];
};

static_assert(offsetof(struct jaccl_shm_cell, payload) + JACCL_SHM_INLINE_BYTES == 64,
              "a cell is one cache line");
static_assert((int)JACCL_MAX_PAYLOAD_BYTES <= JACCL_SHM_LARGE_BYTES, "a slot holds any frame");
static_assert((int)JACCL_MAX_URGENT_BYTES <= JACCL_SHM_SMALL_BYTES, "urgent frames are small");
static_assert(ATOMIC_LLONG_LOCK_FREE == 2, "a lock would not be shared between processes");

#endif
