// Shared memory whose peer writes anything to the queues.
#include "links/shm/shm.h"
#include "fuzz/link_pair.h"
#include "links/shm/layout.h"
#include "support/check.h"

const uint32_t longest_payload = JACCL_MAX_PAYLOAD_BYTES;

void open_pair(struct jaccl_link *ends[2]) {
    for (unsigned side = 0; side < 2; side++) {
        ends[side] = jaccl_shm_open(-1, 0, side, 1 - side, "the memory");
        CHECK(ends[side] != NULL, "side %u", side);
    }
}

enum harm interfere(struct input *input, struct jaccl_link *ends[2], unsigned side) {
    (void)ends;
    struct jaccl_shm_pair *pair = jaccl_map(jaccl_shm_pair_bytes(), -1, 0);
    struct jaccl_shm_queue *queue = &pair->queues[1 - side];
    uint8_t *part = (uint8_t *)&queue->cells[choose(input, JACCL_SHM_CELLS)];
    uint32_t part_bytes = offsetof(struct jaccl_shm_cell, payload);
    if (choose(input, 2) == 0) {
        part = (uint8_t *)queue;
        part_bytes = offsetof(struct jaccl_shm_queue, repaid) + sizeof queue->repaid;
    }
    part += choose(input, part_bytes);
    take_bytes(input, part, 1 + choose(input, 8));
    jaccl_unmap(pair, jaccl_shm_pair_bytes());
    return HARM_FORGERY;
}
