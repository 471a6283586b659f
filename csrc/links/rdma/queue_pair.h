// A queue pair that carries messages of one size for life, with a ring of slots in the slab for
// each direction. Messages complete in the order they were posted, so counts say which slots are
// in use. Each ring is followed by spill room, which makes a run of slots contiguous across its
// end.
#ifndef JACCL_LINKS_RDMA_QUEUE_PAIR_H
#define JACCL_LINKS_RDMA_QUEUE_PAIR_H

#include "links/rdma/device.h"

enum {
    // Thunderbolt's unit, in which it also counts a queue's depth.
    JACCL_RDMA_BLOCK_BYTES = 4096,
    JACCL_RDMA_LONGEST_RUN = 32,
    // A work request's id is the queue pair's tag, shifted left, and this bit for a receive.
    JACCL_RDMA_RECEIVE_BIT = 1,
};

struct jaccl_rdma_shape {
    uint32_t message_bytes;
    uint32_t slots; // a power of two
    uint32_t spill_slots;
};

// The counts are of messages, and wrap.
struct jaccl_rdma_queue_pair {
    struct jaccl_ibv_qp *handle;
    struct jaccl_rdma_shape shape;
    uint32_t tag;
    uint32_t key;
    uint8_t *send_ring;
    uint8_t *receive_ring;
    uint32_t send_slot; // where the next run starts
    uint32_t sends_pending;
    uint32_t receives_posted;
    uint32_t receives_completed;
    bool reliable;
};

// The other end of a queue pair.
struct jaccl_rdma_route {
    const struct jaccl_rdma_port *port;
    uint32_t number;
    uint32_t send_psn;
    uint32_t receive_psn;
};

static inline size_t jaccl_rdma_ring_bytes(const struct jaccl_rdma_shape *shape) {
    return (size_t)(shape->slots + shape->spill_slots) * shape->message_bytes;
}

static inline uint8_t *jaccl_rdma_send_slot(const struct jaccl_rdma_queue_pair *pair) {
    return pair->send_ring + (size_t)pair->send_slot * pair->shape.message_bytes;
}

// Where the nth message of the queue pair's life arrives.
static inline uint8_t *jaccl_rdma_receive_slot(const struct jaccl_rdma_queue_pair *pair,
                                               uint32_t nth) {
    return pair->receive_ring + (size_t)(nth & (pair->shape.slots - 1)) * pair->shape.message_bytes;
}

// Makes the queue pair whose shape, tag, rings and reliability are filled in.
bool jaccl_rdma_queue_pair_create(struct jaccl_rdma_queue_pair *pair,
                                  const struct jaccl_rdma_device *device,
                                  struct jaccl_rdma_fault *fault);

// Readies it to send, and posts a receive for every slot.
bool jaccl_rdma_queue_pair_connect(struct jaccl_rdma_queue_pair *pair,
                                   const struct jaccl_rdma_device *device,
                                   const struct jaccl_rdma_route *route,
                                   struct jaccl_rdma_fault *fault);

// These post the next slots as a chain, and give the library's code.
int jaccl_rdma_queue_pair_send(struct jaccl_rdma_queue_pair *pair, uint32_t messages);
int jaccl_rdma_queue_pair_receive(struct jaccl_rdma_queue_pair *pair, uint32_t messages);

// Does nothing if there is no queue pair. Gives the library's code.
int jaccl_rdma_queue_pair_destroy(struct jaccl_rdma_queue_pair *pair,
                                  const struct jaccl_rdma_device *device);

#endif
