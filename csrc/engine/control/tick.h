// The watchdog works in ticks. In each it reads the clock and the map once, and visits every wire.
// What it finds is kept here, so that all of one tick's work goes by the same time.
#ifndef JACCL_ENGINE_CONTROL_TICK_H
#define JACCL_ENGINE_CONTROL_TICK_H

#include "engine/core/map.h"

struct jaccl_tick {
    // This is running time, which stands still while the process is suspended, since that is no
    // fault of its peers. Every deadline of the engine is on this clock.
    uint64_t now_ns;
    uint64_t clock_ns;        // The tick began at this time of jaccl_clock_ns.
    uint64_t elapsed_ns;      // This counts from the last tick.
    uint64_t woke_at_ns;      // The process last came back from being suspended then, or this is 0.
    uint64_t failed_at_ns;    // This is 0 until the world has failed.
    uint64_t had_paths_at_ns; // Every rank could last be reached, or hoped for, at this time.
    struct jaccl_view view;
    bool check_due; // Of ticks less than 50 ms apart, only some make the dearer checks.
    bool is_repairing;
    bool has_calls;
    bool has_timed_calls;   // Some call is using up a timeout that is not for ever.
    bool moved;             // Some call has made progress since the last tick.
    uint64_t lasting_waits; // These ranks have kept some call waiting for the world's timeout.
    uint64_t quiet;         // No link has heard from these neighbours for a second.
};

#endif
