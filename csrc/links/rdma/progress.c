// Completions, the slow checks, and failing.
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "base/platform.h"
#include "links/rdma/state.h"

enum {
    COMPLETIONS_AT_ONCE = 64,
};

// With the pumps that open and close the wait, a loss shows within half a second.
#define GAP_PATIENCE_NS (400 * JACCL_MILLISECOND)
// A longer time between thorough pumps means that this process, and maybe the driver, stood still.
#define LONGEST_STRIDE_NS (100 * JACCL_MILLISECOND)

#define UNREGISTERED                                                                               \
    "The driver does not accept memory that jaccl registered before connecting. Please report "    \
    "this with the output of `jaccl doctor --json`"

void jaccl_rdma_fail(struct jaccl_rdma_link *rdma, const char *format, ...) {
    char cause[JACCL_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    if (vsnprintf(cause, sizeof cause, format, arguments) < 0) {
        cause[0] = '\0';
    }
    va_end(arguments);
    jaccl_failure_set(&rdma->link.failure, JACCL_LINK_FAILED, rdma->ends, "%s %s", rdma->link.name,
                      cause);
}

static void give_up(struct jaccl_rdma_link *rdma) {
    rdma->usable = false;
    rdma->link.needs_pump = false;
}

static void check_port(struct jaccl_rdma_link *rdma) {
    if (!jaccl_rdma_device_is_up(&rdma->device)) {
        jaccl_rdma_fail(rdma, "is down. Check that it is plugged in and that both hosts are awake");
        give_up(rdma);
    }
}

void jaccl_rdma_check(struct jaccl_rdma_link *rdma, const char *call, int code) {
    enum {
        BAD_ADDRESS = 14
    };
    if (code == 0) {
        return;
    }
    check_port(rdma);
    bool unregistered = code == BAD_ADDRESS || code == -BAD_ADDRESS;
    jaccl_rdma_fail(rdma, "failed: %s gave error %d. %s", call, code,
                    unregistered ? UNREGISTERED : "Connect again; if it recurs, restart the host");
    give_up(rdma);
}

static const char *explain_status(uint32_t status) {
    switch (status) {
    case JACCL_IBV_WC_LOC_LEN_ERR:
        return "A message had the wrong length. If it recurs, try JACCL_BULK=0";
    case JACCL_IBV_WC_LOC_PROT_ERR:
        return UNREGISTERED;
    case JACCL_IBV_WC_RETRY_EXC_ERR:
    case JACCL_IBV_WC_RNR_RETRY_EXC_ERR:
        return "The other end does not answer. Check that its process is running";
    default:
        return "Reseat or replace the cable";
    }
}

static void complete(struct jaccl_rdma_link *rdma, const struct jaccl_ibv_wc *completion) {
    uint64_t tag = completion->wr_id >> 1;
    if (tag >= rdma->lane_count) {
        jaccl_rdma_fail(rdma, "failed: the driver completed a request that was never made");
        return;
    }
    struct jaccl_rdma_lane *lane = &rdma->lanes[tag];
    bool received = completion->wr_id & JACCL_RDMA_RECEIVE_BIT;
    if (completion->status != JACCL_IBV_WC_SUCCESS) {
        jaccl_rdma_fail(rdma, "failed: a %s ended with status %" PRIu32 ". %s",
                        received ? "receive" : "send", completion->status,
                        explain_status(completion->status));
    } else if (received && completion->byte_len != lane->pair.shape.message_bytes) {
        jaccl_rdma_fail(rdma, "damaged a message: %" PRIu32 " of %" PRIu32 " bytes arrived",
                        completion->byte_len, lane->pair.shape.message_bytes);
    }
    if (!received) {
        lane->pair.sends_pending--;
        return;
    }
    lane->pair.receives_completed++;
    if (rdma->gap.awaited == lane) {
        rdma->gap = (struct jaccl_rdma_gap){.awaited = lane};
    }
}

void jaccl_rdma_poll(struct jaccl_rdma_link *rdma) {
    struct jaccl_ibv_wc completions[COMPLETIONS_AT_ONCE];
    int count = COMPLETIONS_AT_ONCE;
    while (count == COMPLETIONS_AT_ONCE && rdma->usable) {
        struct jaccl_ibv_cq *queue = rdma->device.completions;
        count = queue->context->ops.poll_cq(queue, COMPLETIONS_AT_ONCE, completions);
        if (count < 0) {
            jaccl_rdma_check(rdma, "ibv_poll_cq", count);
        }
        for (int index = 0; index < count; index++) {
            complete(rdma, &completions[index]);
        }
    }
    jaccl_rdma_accept_frames(rdma);
    jaccl_rdma_return_credits(rdma);
}

// The overtaken frame was posted first, so its lane can only stay silent if it was lost. Any
// message there starts the wait again, however slow the cable.
static void check_gap(struct jaccl_rdma_link *rdma) {
    struct jaccl_rdma_gap *gap = &rdma->gap;
    if (gap->awaited == NULL) {
        return;
    }
    uint64_t now_ns = jaccl_clock_ns();
    if (gap->checked_ns != 0) {
        uint64_t stride_ns = now_ns - gap->checked_ns;
        gap->waited_ns += stride_ns < LONGEST_STRIDE_NS ? stride_ns : LONGEST_STRIDE_NS;
    }
    gap->checked_ns = now_ns;
    if (gap->waited_ns >= GAP_PATIENCE_NS) {
        jaccl_rdma_fail(rdma,
                        "lost frame %" PRIu64 " from rank %u: a later one arrived without it. "
                        "Reseat or replace the cable, or try JACCL_BULK=0",
                        rdma->frames_accepted, rdma->link.peer);
    }
}

bool jaccl_rdma_pump(struct jaccl_link *link, bool thorough) {
    struct jaccl_rdma_link *rdma = jaccl_rdma_of(link);
    rdma->reserved = NULL;
    if (thorough) {
        check_port(rdma);
    }
    jaccl_rdma_poll(rdma);
    if (thorough) {
        check_gap(rdma);
    }
    return rdma->lanes[JACCL_RDMA_BASE].pair.sends_pending == 0 &&
           rdma->lanes[JACCL_RDMA_BULK].pair.sends_pending == 0;
}
