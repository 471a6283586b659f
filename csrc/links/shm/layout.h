// This is the memory that the two ends of a link share, so it is part of the wire protocol.
//
// Each direction is a ring of cells, and each frame takes the next one. The receiver polls that
// cell alone, so a frame of a few bytes costs only the transfer of one cache line. A longer payload
// lies in a slot, which is a buffer that the cell names.
//
// Each end starts with half of the slots. Sending a frame lends its slot to the peer, which repays
// it on releasing the frame. The peer may repay with a different slot and keep this one, since a
// slot that it has just read is in its cache, and is the cheapest to write its own next frame in.
#ifndef JACCL_LINKS_SHM_LAYOUT_H
#define JACCL_LINKS_SHM_LAYOUT_H

#include <stdalign.h>
#include <stdatomic.h>
#include <stddef.h>

#include "base/memory.h"
#include "links/link.h"

enum {
    JACCL_SHM_CELLS = 128,
    JACCL_SHM_INLINE_BYTES = 16,
    JACCL_SHM_SMALL_BYTES = 4096,
    JACCL_SHM_LARGE_BYTES = 128 * 1024,

    // These count one end's slots. Ordinary frames leave the spare ones free, so that there is
    // always one for an urgent frame, or to repay with.
    JACCL_SHM_SPARE_SMALL_SLOTS = JACCL_URGENT_FRAMES,
    JACCL_SHM_SPARE_LARGE_SLOTS = 1,
    JACCL_SHM_SMALL_SLOTS = 64 + JACCL_SHM_SPARE_SMALL_SLOTS,
    JACCL_SHM_LARGE_SLOTS = 16 + JACCL_SHM_SPARE_LARGE_SLOTS,

    // Slots are numbered from 0, the small ones first. Two more numbers stand for no slot.
    JACCL_SHM_FIRST_LARGE_SLOT = 2 * JACCL_SHM_SMALL_SLOTS,
    JACCL_SHM_INLINE = JACCL_SHM_FIRST_LARGE_SLOT + 2 * JACCL_SHM_LARGE_SLOTS,
    JACCL_SHM_CLOSED,
};

// A cell has 64 bytes, but cells lie further apart. Otherwise polling one could take the next one's
// cache line away from the sender that is writing it.
struct jaccl_shm_cell {
    alignas(JACCL_CACHE_LINE_BYTES) struct jaccl_header header;
    _Atomic uint32_t sequence; // The frame's number counts from 1, and is written last.
    uint16_t
        released; // These are the low bits of the count of frames that the sender has released.
    uint16_t slot;
    unsigned char payload[JACCL_SHM_INLINE_BYTES];
};

// This is one direction. The sender writes the cells, and the receiver writes the rest.
struct jaccl_shm_queue {
    alignas(JACCL_CACHE_LINE_BYTES) _Atomic uint64_t released;
    // For each cell, this has the slot with which the receiver repaid the frame there.
    uint8_t repaid[JACCL_SHM_CELLS];
    struct jaccl_shm_cell cells[JACCL_SHM_CELLS];
};

struct jaccl_shm_pair {
    struct jaccl_shm_queue queues[2]; // The lower rank sends on the first.
    alignas(4096) unsigned char small[2 * JACCL_SHM_SMALL_SLOTS][JACCL_SHM_SMALL_BYTES];
    unsigned char large[2 * JACCL_SHM_LARGE_SLOTS][JACCL_SHM_LARGE_BYTES];
};

static_assert(offsetof(struct jaccl_shm_cell, payload) + JACCL_SHM_INLINE_BYTES == 64,
              "a cell is one cache line");
static_assert(JACCL_SHM_CLOSED <= UINT8_MAX, "a slot's number is a byte");
static_assert((int)JACCL_MAX_PAYLOAD_BYTES <= JACCL_SHM_LARGE_BYTES, "a slot holds any frame");
static_assert((int)JACCL_MAX_URGENT_BYTES <= JACCL_SHM_SMALL_BYTES, "urgent frames are small");
static_assert(ATOMIC_LLONG_LOCK_FREE == 2, "a lock would not be shared between processes");

#endif
