// When a deadline passes, the rank that is being waited for is often waiting too. So before the
// world fails, every rank stops its calls and reports them to all the others, and the error names
// the rank at the end of the chain. That is a diagnosis, and it always ends in a failure.
//
// Any thread may begin one, or file a report here. The watchdog does the rest
// (control/diagnosis.h).
#ifndef JACCL_ENGINE_CORE_REPORTS_H
#define JACCL_ENGINE_CORE_REPORTS_H

#include <stdatomic.h>

#include "base/ranks.h"
#include "base/types.h"
#include "engine/core/call_info.h"

enum {
    JACCL_REPORT_CALLS = 32,
};

// This is the payload of JACCL_FRAME_REPORT. It lists the overdue call if there is one, then other
// running calls, and then the recent ones from the latest back.
struct jaccl_report {
    uint32_t rank;
    uint16_t count;
    uint16_t was_suspended; // Its calls may be waiting only for frames that it has yet to look at.
    uint64_t waited_ns;     // The overdue call has waited this long.
    struct jaccl_call_info calls[JACCL_REPORT_CALLS];
};

struct jaccl_diagnosis {
    struct jaccl_report *reports; // They are indexed by world rank.
    _Atomic uint64_t claimed;     // These ranks' reports are being written.
    _Atomic uint64_t reported;    // These ranks' reports can be read.

    // These say why this rank began it. The one thread that does writes them under a wire's lock.
    struct jaccl_call_info overdue;
    uint64_t waited_ns;
    struct jaccl_failure mismatch;

    // Only the watchdog uses these.
    uint64_t passed_on;
    uint64_t elapsed_ns;
};

// Keeps the first report of each rank.
static inline void jaccl_diagnosis_file(struct jaccl_diagnosis *diagnosis,
                                        const struct jaccl_report *report) {
    JACCL_ASSERT(report->rank < JACCL_MAX_RANKS && report->count <= JACCL_REPORT_CALLS);
    uint64_t rank = UINT64_C(1) << report->rank;
    if ((atomic_fetch_or(&diagnosis->claimed, rank) & rank) == 0) {
        diagnosis->reports[report->rank] = *report;
        atomic_fetch_or(&diagnosis->reported, rank);
    }
}

#endif
