// Opening, connecting and closing the link.
#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/ranks.h"
#include "base/trap.h"
#include "links/rdma/state.h"

enum {
    // One for every send and receive that can be posted at once, rounded up.
    COMPLETIONS = 1024,
};

static_assert(COMPLETIONS >= 2 * (JACCL_RDMA_BASE_SLOTS + JACCL_RDMA_BULK_SLOTS),
              "the completion queue cannot overflow");

static const struct jaccl_rdma_shape shapes[JACCL_RDMA_PAIRS] = {
    [JACCL_RDMA_BASE] = {JACCL_RDMA_BLOCK_BYTES, JACCL_RDMA_BASE_SLOTS, JACCL_RDMA_LONGEST_RUN},
    [JACCL_RDMA_BULK] = {JACCL_RDMA_FRAME_BYTES, JACCL_RDMA_BULK_SLOTS, 0},
};

static const struct jaccl_link_operations operations = {
    .reserve = jaccl_rdma_reserve,
    .commit = jaccl_rdma_commit,
    .peek = jaccl_rdma_peek,
    .release = jaccl_rdma_release,
    .pump = jaccl_rdma_pump,
    .close = jaccl_rdma_monitor_close,
    .share = jaccl_rdma_share,
    .recall = jaccl_rdma_recall,
    .renew = jaccl_rdma_renew,
    .is_plugged = jaccl_rdma_is_plugged,
};

// The slab holds each queue pair's two rings in turn.
static size_t slab_bytes(unsigned pair_count) {
    size_t bytes = 0;
    for (unsigned index = 0; index < pair_count; index++) {
        bytes += 2 * jaccl_rdma_ring_bytes(&shapes[index]);
    }
    return bytes;
}

static bool add_pair(struct jaccl_rdma_link *rdma, enum jaccl_rdma_pair_index index,
                     struct jaccl_rdma_fault *fault) {
    JACCL_ASSERT(index == rdma->pair_count && slab_bytes(index + 1) <= rdma->device.slab.bytes);
    uint8_t *rings = rdma->device.slab.start + slab_bytes(index);
    rdma->pairs[index] = (struct jaccl_rdma_queue_pair){
        .shape = shapes[index],
        .tag = index,
        .send_ring = rings,
        .receive_ring = rings + jaccl_rdma_ring_bytes(&shapes[index]),
        .reliable = !rdma->unreliable && rdma->device.port.link_layer != JACCL_VERBS_THUNDERBOLT,
    };
    if (!jaccl_rdma_queue_pair_create(&rdma->pairs[index], &rdma->device, fault)) {
        return false;
    }
    rdma->pair_count++;
    return true;
}

bool jaccl_rdma_equip(struct jaccl_rdma_link *rdma, struct jaccl_rdma_fault *fault) {
    size_t bytes = slab_bytes(rdma->wants_bulk ? JACCL_RDMA_PAIRS : 1);
    const struct jaccl_rdma_slab *shared = rdma->pool != NULL ? &rdma->pool->slab : NULL;
    if (!jaccl_rdma_device_equip(&rdma->device, bytes, shared, COMPLETIONS, fault) ||
        !add_pair(rdma, JACCL_RDMA_BASE, fault)) {
        return false;
    }
    if (!rdma->wants_bulk || add_pair(rdma, JACCL_RDMA_BULK, fault)) {
        return true;
    }
    bool none_to_spare = rdma->pairs[JACCL_RDMA_BULK].handle == NULL && fault->code == EBUSY;
    return none_to_spare;
}

struct jaccl_link *jaccl_rdma_open(const struct jaccl_rdma_request *request,
                                   struct jaccl_rdma_fault *fault) {
    struct jaccl_rdma_link *rdma = jaccl_allocate_zeroed(sizeof *rdma);
    if (rdma == NULL || !jaccl_thread_start(&rdma->monitor.thread, jaccl_rdma_monitor_run, rdma)) {
        jaccl_free(rdma);
        jaccl_rdma_fault_set(fault, "allocate", ENOMEM);
        return NULL;
    }
    rdma->link.operations = &operations;
    rdma->link.peer = request->peer;
    rdma->link.descriptor = -1;
    rdma->nonce = request->nonce;
    rdma->ends = jaccl_rank_bit(request->rank) | jaccl_rank_bit(request->peer);
    rdma->rank = request->rank;
    rdma->fixed_bulk = request->fixed_bulk;
    rdma->process = getpid();
    rdma->pool = jaccl_rdma_pool_retain(request->pool);
    rdma->wants_bulk = request->bulk;
    rdma->unreliable = request->unreliable;
    if (!jaccl_rdma_device_open(&rdma->device, request->library, request->device, fault) ||
        !jaccl_rdma_equip(rdma, fault)) {
        jaccl_rdma_monitor_close(&rdma->link);
        return NULL;
    }
    return &rdma->link;
}

bool jaccl_rdma_is_link(const struct jaccl_link *link) {
    return link->operations == &operations;
}

struct jaccl_rdma_address jaccl_rdma_address(const struct jaccl_link *link) {
    const struct jaccl_rdma_link *rdma = (const struct jaccl_rdma_link *)link;
    struct jaccl_rdma_address address = {
        .port = rdma->device.port,
        .nonce = rdma->nonce,
        .pair_count = rdma->pair_count,
    };
    for (unsigned index = 0; index < rdma->pair_count; index++) {
        address.numbers[index] = rdma->pairs[index].handle->qp_num;
    }
    return address;
}

unsigned jaccl_rdma_last_slot_blocks(const struct jaccl_link *link) {
    const struct jaccl_rdma_link *rdma = (const struct jaccl_rdma_link *)link;
    unsigned blocks = rdma->fixed_bulk ? JACCL_RDMA_LONGEST_RUN : JACCL_RDMA_TRIAL_BLOCKS;
    return rdma->pair_count > JACCL_RDMA_BULK ? blocks : 0;
}

// Both ends' slots start at the same sizes. Without a bulk queue pair, no frame fits its slots.
static void size_slots(struct jaccl_rdma_link *rdma) {
    rdma->sizing = (struct jaccl_rdma_sizing){
        .blocks = rdma->pair_count > JACCL_RDMA_BULK ? JACCL_RDMA_LONGEST_RUN : 0};
    uint8_t *sizes = rdma->peer_bulk_blocks;
    memset(sizes, rdma->sizing.blocks, JACCL_RDMA_BULK_SLOTS);
    sizes[JACCL_RDMA_BULK_SLOTS - 1] = (uint8_t)jaccl_rdma_last_slot_blocks(&rdma->link);
    memcpy(rdma->pairs[JACCL_RDMA_BULK].receive_blocks, sizes, JACCL_RDMA_BULK_SLOTS);
    memset(rdma->pairs[JACCL_RDMA_BASE].receive_blocks, 1, JACCL_RDMA_BASE_SLOTS);
}

static bool post_every_slot(struct jaccl_rdma_link *rdma, struct jaccl_rdma_queue_pair *pair,
                            struct jaccl_rdma_fault *fault) {
    pair->credits = pair->shape.slots;
    int code = jaccl_rdma_queue_pair_receive(pair, pair->shape.slots);
    if (code == JACCL_RDMA_FAULTED) {
        atomic_store(&rdma->monitor.found_error, true);
        return jaccl_rdma_fault_set(fault, "port", 0);
    }
    return code == 0 || jaccl_rdma_fault_set(fault, "ibv_post_recv", code);
}

bool jaccl_rdma_connect_pairs(struct jaccl_rdma_link *rdma, const struct jaccl_rdma_address *peer,
                              struct jaccl_rdma_fault *fault) {
    if (jaccl_rdma_device_ask(&rdma->device) == JACCL_RDMA_DOWN || rdma->device.down) {
        return jaccl_rdma_fault_set(fault, "port", 0);
    }
    if (peer->pair_count < rdma->pair_count) {
        int code = jaccl_rdma_queue_pair_destroy(&rdma->pairs[JACCL_RDMA_BULK], &rdma->device);
        if (code != 0) {
            return jaccl_rdma_fault_set(fault, "ibv_destroy_qp", code);
        }
        rdma->pair_count = 1;
    }
    size_slots(rdma);
    jaccl_trap_install();
    for (unsigned index = 0; index < rdma->pair_count; index++) {
        struct jaccl_rdma_queue_pair *pair = &rdma->pairs[index];
        if (!jaccl_rdma_queue_pair_connect(pair, &rdma->device, rdma->nonce, peer, fault) ||
            !post_every_slot(rdma, pair, fault)) {
            return false;
        }
    }
    rdma->pairs[JACCL_RDMA_BASE].credits -= JACCL_RDMA_SPARE_SLOTS;
    rdma->urgent_credits = JACCL_URGENT_FRAMES;
    rdma->has_credit_frame_credit = true;
    rdma->peer_nonce = peer->nonce;
    return true;
}

bool jaccl_rdma_connect(struct jaccl_link *link, const char *name,
                        const struct jaccl_rdma_address *peer, struct jaccl_rdma_fault *fault) {
    struct jaccl_rdma_link *rdma = jaccl_rdma_of(link);
    jaccl_text_append(link->name, sizeof link->name, "%s", name);
    rdma->usable = jaccl_rdma_connect_pairs(rdma, peer, fault);
    return rdma->usable;
}
