// Giving a link new queue pairs in place, after it or its other end has failed.
//
// The link's user first recalls the frames that may not have arrived. The monitor then does
// whatever enters the driver, and the device and the queue pairs are its own until it has finished.
#include <stddef.h>
#include <string.h>

#include "links/rdma/state.h"

// Adding this changes a nonce's high bits, so no frame of an earlier connection passes its seal.
#define NONCE_STEP UINT64_C(0x9e3779b97f4a7c15)

enum {
    ADDRESS_BYTES = offsetof(struct jaccl_rdma_address, pair_count) + sizeof(unsigned),
};

static_assert(ADDRESS_BYTES <= sizeof((struct jaccl_attempt *)0)->address, "an address fits");

// Counts the frames that follow the last one to have been credited, and takes them as credited too.
// The peer releases frames in order, so a credit on one queue pair stands for the other's as well.
static uint32_t take_kept_frames(struct jaccl_rdma_link *rdma) {
    uint32_t uncredited[JACCL_RDMA_PAIRS];
    for (unsigned index = 0; index < JACCL_RDMA_PAIRS; index++) {
        struct jaccl_rdma_queue_pair *pair = &rdma->pairs[index];
        uncredited[index] = pair->messages_sent - pair->messages_credited;
        pair->messages_credited = pair->messages_sent;
    }
    uint32_t count = 0;
    for (; count < rdma->frames_sent; count++) {
        const struct jaccl_rdma_frame *frame =
            &rdma->departures[(rdma->frames_sent - 1 - count) % JACCL_RDMA_FRAMES];
        if (frame->messages > uncredited[frame->pair]) {
            break;
        }
        uncredited[frame->pair] -= frame->messages;
    }
    JACCL_ASSERT(count < JACCL_RDMA_FRAMES);
    return count;
}

// A pull ends Thunderbolt's queue pairs, so sends that never completed hold no buffer any longer.
static void let_go_of_buffers(struct jaccl_rdma_link *rdma) {
    bool pulled = rdma->device.down || rdma->link.failure.cable.kind == JACCL_PORT_DOWN;
    if (pulled && rdma->device.port.link_layer == JACCL_VERBS_THUNDERBOLT) {
        jaccl_rdma_pool_let_go(rdma->pool, rdma->held_buffers);
        rdma->held_buffers = 0;
    }
    jaccl_rdma_let_go_of_finished(rdma);
}

const void *jaccl_rdma_recall(struct jaccl_link *link, struct jaccl_header *header) {
    struct jaccl_rdma_link *rdma = jaccl_rdma_of(link);
    JACCL_ASSERT(!jaccl_rdma_monitor_is_busy(&rdma->monitor));
    jaccl_rdma_give_up(rdma);
    rdma->frames_to_recall += take_kept_frames(rdma);
    while (rdma->frames_to_recall > 0) {
        const struct jaccl_rdma_frame *frame =
            &rdma->departures[(rdma->frames_sent - rdma->frames_to_recall--) % JACCL_RDMA_FRAMES];
        if (frame->head->kind == JACCL_RDMA_DELIVERED) {
            *header = frame->head->header;
            return frame->payload;
        }
    }
    let_go_of_buffers(rdma);
    return NULL;
}

// The new context is opened first, since only the old one leads to the device.
static bool reopen_device(struct jaccl_rdma_link *rdma) {
    struct jaccl_rdma_fault fault = {0};
    struct jaccl_rdma_device fresh = {.library = rdma->device.library};
    if (!jaccl_rdma_device_open_listed(&fresh, rdma->device.context->device, &fault)) {
        jaccl_rdma_device_close(&fresh);
        return false;
    }
    jaccl_rdma_monitor_release(rdma);
    rdma->device = fresh;
    memset(rdma->pairs, 0, sizeof rdma->pairs);
    rdma->pair_count = 0;
    return jaccl_rdma_equip(rdma, &fault);
}

static bool connect_again(struct jaccl_rdma_link *rdma) {
    const struct jaccl_rdma_address *peer = &rdma->peer_address;
    return peer->pair_count >= 1 && peer->pair_count <= JACCL_RDMA_PAIRS &&
           peer->port.mtu >= JACCL_IBV_MTU_256 && peer->port.mtu <= JACCL_IBV_MTU_4096 &&
           jaccl_rdma_connect_pairs(rdma, peer, &(struct jaccl_rdma_fault){0});
}

void jaccl_rdma_renew(struct jaccl_link *link, struct jaccl_attempt *own,
                      const struct jaccl_attempt *heard) {
    struct jaccl_rdma_link *rdma = jaccl_rdma_of(link);
    if (jaccl_rdma_monitor_is_busy(&rdma->monitor)) {
        return;
    }
    if (rdma->attempt_version != own->version) {
        jaccl_rdma_give_up(rdma);
        rdma->attempt_version = own->version;
        rdma->nonce += NONCE_STEP;
        rdma->frames_sent = rdma->frames_accepted = rdma->frames_released = 0;
        rdma->frames_to_recall = 0;
        rdma->checks = (struct jaccl_rdma_checks){0};
        jaccl_rdma_monitor_begin(rdma, JACCL_OPENING, reopen_device);
        return;
    }
    bool was_connecting = own->stage == JACCL_CONNECTING;
    own->stage = atomic_load(&rdma->monitor.stage);
    if (own->stage == JACCL_OPEN) {
        struct jaccl_rdma_address address = jaccl_rdma_address(link);
        memcpy(own->address, &address, ADDRESS_BYTES);
    }
    if (own->stage == JACCL_OPEN && heard->version == own->version) {
        memcpy(&rdma->peer_address, heard->address, ADDRESS_BYTES);
        own->stage = JACCL_CONNECTING;
        jaccl_rdma_monitor_begin(rdma, JACCL_CONNECTING, connect_again);
    } else if (own->stage == JACCL_CONNECTED && was_connecting) {
        link->failure = (struct jaccl_failure){.cable.wire = link->failure.cable.wire};
        rdma->usable = true;
    }
}

bool jaccl_rdma_is_plugged(struct jaccl_link *link) {
    struct jaccl_rdma_link *rdma = jaccl_rdma_of(link);
    if (!jaccl_rdma_monitor_is_busy(&rdma->monitor)) {
        let_go_of_buffers(rdma);
    }
    bool plugged = !atomic_load(&rdma->monitor.found_unplugged);
    jaccl_rdma_monitor_ask(rdma);
    return plugged;
}
