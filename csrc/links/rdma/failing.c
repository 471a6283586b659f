// The ways in which the link fails, and the words for each.
#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>

#include "links/rdma/state.h"

#define UNREGISTERED                                                                               \
    "The driver does not accept memory that jaccl registered before connecting. Please report "    \
    "this with the output of `jaccl doctor --json`"

void jaccl_rdma_fail(struct jaccl_rdma_link *rdma, enum jaccl_cable_fault_kind kind,
                     const char *format, ...) {
    JACCL_ASSERT(kind != JACCL_NO_CABLE_FAULT);
    struct jaccl_failure *failure = &rdma->link.failure;
    if (failure->status != JACCL_OK) {
        return;
    }
    failure->cable.kind = (uint16_t)kind;
    jaccl_failure_set(failure, JACCL_LINK_FAILED, rdma->ends, "%s ", rdma->link.name);
    va_list arguments;
    va_start(arguments, format);
    jaccl_text_append_list(failure->message, sizeof failure->message, format, arguments);
    va_end(arguments);
}

void jaccl_rdma_give_up(struct jaccl_rdma_link *rdma) {
    rdma->usable = false;
    rdma->link.needs_pump = false;
}

// The port may not say so yet, so the monitor is told to be wary of releasing anything.
static void fail_as_pulled(struct jaccl_rdma_link *rdma) {
    jaccl_rdma_fail(rdma, JACCL_PORT_DOWN,
                    "is down. Check that it is plugged in and that both hosts are awake");
    atomic_store(&rdma->monitor.found_error, true);
    jaccl_rdma_give_up(rdma);
}

bool jaccl_rdma_is_usable(struct jaccl_rdma_link *rdma) {
    // Nothing is published along with the monitor's finding, so it needs no ordering.
    if (rdma->usable && atomic_load_explicit(&rdma->device.down, memory_order_relaxed)) {
        fail_as_pulled(rdma);
    }
    return rdma->usable;
}

void jaccl_rdma_check(struct jaccl_rdma_link *rdma, const char *call, int code) {
    if (code == 0) {
        return;
    }
    if (code == JACCL_RDMA_FAULTED) {
        fail_as_pulled(rdma);
        return;
    }
    bool unregistered = code == EFAULT || code == -EFAULT;
    jaccl_rdma_fail(
        rdma, JACCL_BROKEN_QUEUE_PAIR, "failed: %s gave error %d. %s", call, code,
        unregistered
            ? UNREGISTERED
            : "Check that it is plugged in, and connect again. If this recurs, restart the host");
    jaccl_rdma_give_up(rdma);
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

void jaccl_rdma_fail_completion(struct jaccl_rdma_link *rdma, bool received, uint32_t status) {
    // A pull ends receives with this status. Once a frame has come, it cannot mean bad memory.
    if (received && status == JACCL_IBV_WC_LOC_PROT_ERR && rdma->frames_accepted > 0) {
        fail_as_pulled(rdma);
        return;
    }
    jaccl_rdma_fail(rdma, JACCL_FAILED_COMPLETION, "failed: a %s ended with status %" PRIu32 ". %s",
                    received ? "receive" : "send", status, explain_status(status));
}
