// A queue pair is a connection to one queue pair on the other host. A program posts requests to
// send and to receive messages, and the nth send lands in the buffer of the other end's nth
// receive.
//
// The buffers are the slots of two rings in the device's slab, one for each direction. Requests
// complete in the order in which they were posted, so a few counts say which slots are in use. Each
// ring is followed by spill room, in which a run of slots can carry on past the ring's end.
#ifndef JACCL_LINKS_RDMA_QUEUE_PAIR_H
#define JACCL_LINKS_RDMA_QUEUE_PAIR_H

#include "links/rdma/rdma.h"

// A work request's id has this bit for a receive, and the queue pair's tag above it.
enum {
    JACCL_RDMA_RECEIVE_BIT = 1,
    JACCL_RDMA_TAG_SHIFT = 1,
};

// A post gives this code if it faulted, as it does on a Mac whose cable is out (see base/trap.h).
#define JACCL_RDMA_FAULTED INT32_MIN

struct jaccl_rdma_shape {
    uint32_t slot_bytes;
    uint32_t slots; // a power of two
    uint32_t spill_slots;
};

// All the running counts wrap.
struct jaccl_rdma_queue_pair {
    struct jaccl_ibv_qp *handle;
    struct jaccl_rdma_shape shape;
    uint32_t tag; // Its index in the link.
    uint32_t key;
    bool reliable;

    uint8_t *send_ring;
    uint32_t messages_sent; // A run counts here, and so takes slots, even if it lies in the pool.
    uint32_t messages_credited;
    uint32_t sends_pending;
    uint32_t frames_sent;
    uint32_t credits; // Any frame may use these. The link counts the spare ones apart.

    // A receive is posted, completes, is accepted as part of a frame, is released and is posted
    // again.
    uint8_t *receive_ring;
    uint32_t receives_posted;
    uint32_t receives_completed;
    uint32_t messages_accepted;
    uint32_t frames_accepted;
    uint32_t slots_released; // These are waiting to be posted again.
    uint32_t credits_owed;   // These have been posted again, which the peer has yet to hear.
    uint8_t receive_blocks[JACCL_RDMA_BASE_SLOTS]; // The size at which each slot is posted.
};

static inline size_t jaccl_rdma_ring_bytes(const struct jaccl_rdma_shape *shape) {
    return (size_t)(shape->slots + shape->spill_slots) * shape->slot_bytes;
}

static inline uint8_t *jaccl_rdma_send_slot(const struct jaccl_rdma_queue_pair *pair) {
    return pair->send_ring +
           (size_t)(pair->messages_sent & (pair->shape.slots - 1)) * pair->shape.slot_bytes;
}

// Where the nth message of the queue pair's life arrives.
static inline uint8_t *jaccl_rdma_receive_slot(const struct jaccl_rdma_queue_pair *pair,
                                               uint32_t nth) {
    return pair->receive_ring + (size_t)(nth & (pair->shape.slots - 1)) * pair->shape.slot_bytes;
}

static inline uint32_t jaccl_rdma_receive_bytes(const struct jaccl_rdma_queue_pair *pair,
                                                uint32_t nth) {
    return (uint32_t)pair->receive_blocks[nth & (pair->shape.slots - 1)] * JACCL_RDMA_BLOCK_BYTES;
}

// Makes the queue pair whose shape, tag, rings and reliability are filled in.
bool jaccl_rdma_queue_pair_create(struct jaccl_rdma_queue_pair *pair,
                                  const struct jaccl_rdma_device *device,
                                  struct jaccl_rdma_fault *fault);

// Readies it to send, with `nonce` as this end's. Its receives can be posted only afterwards.
bool jaccl_rdma_queue_pair_connect(struct jaccl_rdma_queue_pair *pair,
                                   const struct jaccl_rdma_device *device, uint64_t nonce,
                                   const struct jaccl_rdma_address *peer,
                                   struct jaccl_rdma_fault *fault);

// These post a chain of requests, and give the library's code. The messages to send lie side by
// side from `start` on, in the memory that is registered with `key`.
int jaccl_rdma_queue_pair_send(struct jaccl_rdma_queue_pair *pair, const uint8_t *start,
                               uint32_t key, uint32_t messages, uint32_t message_blocks);
int jaccl_rdma_queue_pair_receive(struct jaccl_rdma_queue_pair *pair, uint32_t messages);

// Asks the driver, which can block.
bool jaccl_rdma_queue_pair_is_in_error(const struct jaccl_rdma_queue_pair *pair,
                                       const struct jaccl_rdma_device *device);

// Does nothing if there is no queue pair. Gives the library's code.
int jaccl_rdma_queue_pair_destroy(struct jaccl_rdma_queue_pair *pair,
                                  const struct jaccl_rdma_device *device);

#endif
