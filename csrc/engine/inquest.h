// When a deadline passes, the rank that is being waited for is often waiting too. So before the
// world fails, every rank stops its calls and reports them to all the others, and the error names
// the rank at the end of the chain. An inquest always ends in a failure.
#ifndef JACCL_ENGINE_INQUEST_H
#define JACCL_ENGINE_INQUEST_H

#include "engine/port.h"

enum {
    JACCL_REPORT_RECORDS = 32,
};

// The payload of JACCL_FRAME_REPORT: the overdue call if there is one, other running calls, and
// the recent ones from the latest back.
struct jaccl_report {
    uint32_t rank;
    uint32_t count;
    uint64_t waited_ns; // in the overdue call
    struct jaccl_record records[JACCL_REPORT_RECORDS];
};

struct jaccl_inquest {
    struct jaccl_report *reports;                 // by world rank
    _Atomic uint64_t claimed;                     // ranks whose report is being written
    _Atomic uint64_t reported;                    // ranks whose report can be read
    uint64_t heard_directly[JACCL_MAX_WIRES + 1]; // each guarded by its wire's lock

    // Why this rank opened it. Written under a wire's lock, by the one thread that does.
    struct jaccl_record overdue;
    uint64_t waited_ns;
    struct jaccl_failure mismatch;

    // The watch's own.
    uint64_t passed_on;
    uint64_t elapsed_ns;
};

struct jaccl_world;

// These three need a wire's lock. `mismatch` is the verdict unless the reports give a better one.
void jaccl_inquest_open_on_timeout(struct jaccl_world *world, const struct jaccl_part *part);
void jaccl_inquest_open_on_mismatch(struct jaccl_world *world,
                                    const struct jaccl_failure *mismatch);
bool jaccl_inquest_take_report(struct jaccl_wire *wire, struct jaccl_port *port,
                               const void *payload);

// The watch's share: reports, passes reports on, and gives the verdict when it is time.
void jaccl_inquest_continue(struct jaccl_world *world, uint64_t elapsed_ns);

// Fills in `verdict` if the reports so far settle it; with `final`, they must. Needs every lock.
bool jaccl_verdict_reach(const struct jaccl_world *world, uint64_t reported, bool final,
                         struct jaccl_failure *verdict);

#endif
