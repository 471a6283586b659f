// The link's operations that poll the device, and the checks that need a clock.
#include <inttypes.h>

#include "base/platform.h"
#include "base/trap.h"
#include "links/rdma/state.h"

enum {
    COMPLETIONS_AT_ONCE = 64,
    // Copying less than this takes no longer than arranging to share it.
    LEAST_SHARED_BYTES = 2048,
    // An overtaken frame is lost if it has not come by the third check that looks for it.
    OLDEST_GAP = 3,
    // An idle queue pair has been seen to stop working, and reports use only the base one.
    CHECKS_PER_KEEP_ALIVE = 20,
};

// A frame that has been posted must arrive within the time between two checks.
#define THUNDERBOLT_CHECK_NS (40 * JACCL_MILLISECOND)
// A network may have switches, and its devices may send a packet again.
#define NETWORK_CHECK_NS (500 * JACCL_MILLISECOND)

static void complete_receive(struct jaccl_rdma_link *rdma, struct jaccl_rdma_queue_pair *pair,
                             uint32_t bytes) {
    uint32_t expected = jaccl_rdma_receive_bytes(pair, pair->receives_completed++);
    if (bytes != expected) {
        jaccl_rdma_fail(rdma, JACCL_LOST_MESSAGE,
                        "damaged a message: %" PRIu32 " of %" PRIu32 " bytes arrived", bytes,
                        expected);
    }
}

static void complete(struct jaccl_rdma_link *rdma, const struct jaccl_ibv_wc *completion) {
    struct jaccl_rdma_queue_pair *pair =
        &rdma->pairs[completion->wr_id >> JACCL_RDMA_TAG_SHIFT & 1];
    bool received = completion->wr_id & JACCL_RDMA_RECEIVE_BIT;
    if (completion->status != JACCL_IBV_WC_SUCCESS) {
        jaccl_rdma_fail_completion(rdma, received, completion->status);
    }
    if (received && pair->receives_completed != pair->receives_posted) {
        complete_receive(rdma, pair, completion->byte_len);
    } else if (!received && pair->sends_pending > 0) {
        pair->sends_pending--;
    } else {
        jaccl_rdma_fail(rdma, JACCL_FAILED_COMPLETION,
                        "failed: the driver completed a request that was never made");
    }
}

// Takes every completion, and acts on what has arrived.
static void poll_device(struct jaccl_rdma_link *rdma) {
    if (!rdma->usable) {
        return;
    }
    struct jaccl_ibv_wc completions[COMPLETIONS_AT_ONCE];
    int count = COMPLETIONS_AT_ONCE;
    bool has_news = false;
    while (count == COMPLETIONS_AT_ONCE && jaccl_rdma_is_usable(rdma)) {
        struct jaccl_ibv_cq *queue = rdma->device.completions;
        count = queue->context->ops.poll_cq(queue, COMPLETIONS_AT_ONCE, completions);
        if (count < 0) {
            jaccl_rdma_check(rdma, "ibv_poll_cq", count);
        }
        for (int index = 0; index < count; index++) {
            complete(rdma, &completions[index]);
            has_news = true;
        }
    }
    jaccl_rdma_accept_frames(rdma);
    if (rdma->held_buffers != 0 && has_news) {
        jaccl_rdma_let_go_of_finished(rdma);
    }
    if (count == 0) {
        rdma->checks.sent_when_quiet = rdma->frames_sent;
        jaccl_rdma_post_released(rdma, 1);
        // The monitor sets `down` first, so a pull is never taken for a broken queue pair.
        if (atomic_load(&rdma->monitor.found_error) && jaccl_rdma_is_usable(rdma)) {
            jaccl_rdma_fail(
                rdma, JACCL_BROKEN_QUEUE_PAIR,
                "failed: the driver has put a queue pair in its error state. Unless the "
                "cable was just replugged, restart the host if this recurs");
        }
    }
    jaccl_rdma_send_empty_frames(rdma);
}

static uint64_t check_interval_ns(const struct jaccl_rdma_port *port) {
    // The field has five bits. It matters on an emulated cable that has been made slow.
    uint64_t transit_ns = UINT64_C(4096) << (port->subnet_timeout & 31);
    return port->link_layer == JACCL_VERBS_THUNDERBOLT ? THUNDERBOLT_CHECK_NS + (2 * transit_ns)
                                                       : NETWORK_CHECK_NS;
}

// Waits are counted in checks and not in time, so a process that stood still blames no cable. The
// caller polled after the check fell due.
static void check(struct jaccl_rdma_link *rdma) {
    struct jaccl_rdma_checks *checks = &rdma->checks;
    checks->gap_age += checks->gap_age > 0;
    if (checks->gap_age > OLDEST_GAP) {
        jaccl_rdma_fail(rdma, JACCL_LOST_MESSAGE,
                        "lost frame %" PRIu64 " from rank %u: a later one arrived without it. "
                        "Reseat or replace the cable, or try JACCL_BULK=0",
                        rdma->frames_accepted, rdma->link.peer);
        return;
    }
    jaccl_rdma_send_report(rdma);
    if (++checks->count % CHECKS_PER_KEEP_ALIVE == 0) {
        (void)jaccl_rdma_send_empty_bulk(rdma);
    }
    checks->next_ns = jaccl_clock_ns() + check_interval_ns(&rdma->device.port);
}

void *jaccl_rdma_reserve(struct jaccl_link *link, uint32_t length, bool urgent) {
    struct jaccl_rdma_link *rdma = jaccl_rdma_of(link);
    void *room = jaccl_rdma_find_room(rdma, length, urgent);
    if (room == NULL) {
        poll_device(rdma);
        room = jaccl_rdma_find_room(rdma, length, urgent);
    }
    return room;
}

static bool can_share(struct jaccl_link *const links[], unsigned count, uint32_t length) {
    const struct jaccl_rdma_pool *pool = jaccl_rdma_of(links[0])->pool;
    if (pool == NULL || count > JACCL_MAX_SHARING_LINKS || length < LEAST_SHARED_BYTES) {
        return false;
    }
    uint32_t blocks = jaccl_rdma_blocks(count, length);
    for (unsigned index = 0; index < count; index++) {
        if (links[index]->operations != links[0]->operations) {
            return false;
        }
        const struct jaccl_rdma_link *rdma = jaccl_rdma_of(links[index]);
        JACCL_CHECK(rdma->reserved.is_open);
        if (rdma->pool != pool ||
            blocks > rdma->reserved.messages * rdma->reserved.message_blocks) {
            return false;
        }
    }
    return true;
}

void *jaccl_rdma_share(struct jaccl_link *const links[], unsigned count, uint32_t length) {
    if (!can_share(links, count, length)) {
        return NULL;
    }
    struct jaccl_rdma_pool *pool = jaccl_rdma_of(links[0])->pool;
    struct jaccl_rdma_buffer *buffer = jaccl_rdma_pool_take(pool, count);
    if (buffer == NULL) {
        // A rank that only sends has had no other reason to look for completions.
        for (unsigned index = 0; index < count; index++) {
            poll_device(jaccl_rdma_of(links[index]));
        }
        buffer = jaccl_rdma_pool_take(pool, count);
    }
    for (unsigned index = 0; index < count; index++) {
        jaccl_rdma_of(links[index])->reserved.shared = buffer;
    }
    return buffer != NULL ? buffer->frame + (count * sizeof(struct jaccl_rdma_head)) : NULL;
}

const void *jaccl_rdma_peek(struct jaccl_link *link, struct jaccl_header *header) {
    struct jaccl_rdma_link *rdma = jaccl_rdma_of(link);
    if (jaccl_rdma_oldest(rdma) == NULL) {
        poll_device(rdma);
    }
    const struct jaccl_rdma_frame *arrival = jaccl_rdma_oldest(rdma);
    if (arrival == NULL || link->failure.status != JACCL_OK) {
        return NULL;
    }
    *header = arrival->head->header;
    return arrival->payload;
}

bool jaccl_rdma_pump(struct jaccl_link *link, bool thorough) {
    struct jaccl_rdma_link *rdma = jaccl_rdma_of(link);
    rdma->reserved.is_open = false;
    bool is_check_due = thorough && jaccl_clock_ns() >= rdma->checks.next_ns;
    poll_device(rdma);
    if (!rdma->usable) {
        return true; // What has not left never will.
    }
    bool flushed = rdma->pairs[JACCL_RDMA_BASE].sends_pending == 0 &&
                   rdma->pairs[JACCL_RDMA_BULK].sends_pending == 0;
    if (!thorough) {
        return flushed;
    }
    jaccl_trap_install();
    // A pulled cable and a queue pair in error may show only as silence, or as sends that stay.
    if (!rdma->checks.has_heard || !flushed) {
        jaccl_rdma_monitor_ask(rdma);
    }
    rdma->checks.has_heard = false;
    if (is_check_due && link->failure.status == JACCL_OK) {
        check(rdma);
    }
    return flushed;
}
