// The map is what a rank knows of the whole cluster: which cables work, which ranks have left, and
// from that, the path between any two ranks. It changes only by news, which every rank passes on to
// all of its neighbours (mail.h). Each piece of news is about one subject and has a version, and
// the highest version wins. So all ranks come to the same map, in whatever order they hear.
//
// A path is the shortest way over working cables. Only where there is none does it use the network.
// This module does no I/O and takes no lock.
#ifndef JACCL_ENGINE_CORE_MAP_H
#define JACCL_ENGINE_CORE_MAP_H

#include "base/ranks.h"
#include "base/types.h"

// These numbers, and those of the two states below, travel between ranks.
enum jaccl_subject {
    JACCL_CABLE_NEWS,     // Its value is the kind of fault, if there was one.
    JACCL_DEPARTURE_NEWS, // Its version is a jaccl_departure.
    JACCL_WAIT_NEWS,      // Its value is a mask of those for whom the rank has waited for long.
};

// A cable's state is its version modulo 3, so a version also numbers an attempt at repair.
enum jaccl_cable_state {
    JACCL_CABLE_WORKS,
    JACCL_CABLE_BROKEN, // Its two ends are repairing it.
    JACCL_CABLE_OUT,
    JACCL_CABLE_STATES,
};

enum jaccl_departure {
    JACCL_PRESENT,
    JACCL_LEFT, // All that it sent has arrived, and it needs nothing more. It may still relay.
    JACCL_GONE,
};

struct jaccl_news {
    uint8_t subject;
    uint8_t wire; // The wire after the last one stands for the network.
    uint8_t rank;
    uint8_t peer; // A cable has its lower end in `rank`, and its higher one here.
    uint32_t version;
    uint64_t value;
};

enum {
    JACCL_NO_HOP = UINT8_MAX,
};

// What follows from the map for one rank. Each set is a mask of world ranks.
struct jaccl_view {
    uint32_t generation; // It goes up whenever a packet may have been lost or a path changed.
    uint64_t left;       // These include the next two.
    uint64_t gone;
    // Only ranks that are gone led to these. A relay goes only once such ranks have left, so the
    // news of that was lost with its last words, unless it was killed.
    uint64_t stranded;
    unsigned stranded_by;
    uint64_t reachable;
    uint64_t hopeful; // These will be reachable if every repair succeeds.
    bool relays;      // A path between two ranks that have not left passes through this one.
    bool has_detours; // A cable has failed, and this rank is one of its ends or a relay.
    unsigned faults;  // This many cables do not work.
};

struct jaccl_map {
    unsigned rank;
    unsigned size;
    unsigned wire_count;
    // These give each rank's neighbours on each wire and on the network: as they were when the
    // world connected, and those whose cable works now.
    uint64_t cabled[JACCL_MAX_WIRES + 1][JACCL_MAX_RANKS];
    uint64_t working[JACCL_MAX_WIRES + 1][JACCL_MAX_RANKS];
    uint8_t next[JACCL_MAX_RANKS][JACCL_MAX_RANKS]; // This is the hop from a rank toward another.
    struct jaccl_view view;
    // These say how this rank reaches each peer, or last did while both had a path and needed it.
    uint64_t by_relay;
    uint64_t by_network;
    struct jaccl_news latest_fault;
    size_t news_count;
    struct jaccl_news *news; // This has the latest on every subject, or zeros.
};

// A rank is the subject of two pieces of news, and a pair of ranks of one for each wire.
static inline size_t jaccl_map_news_count(unsigned size, unsigned wire_count) {
    return (2 + (size_t)(wire_count + 1) * size) * size;
}

// Finds the first paths, once `cabled` is filled in.
void jaccl_map_init(struct jaccl_map *map);

// Gives the latest news on the subject of `about`, or NULL if there is no such subject.
struct jaccl_news *jaccl_map_find(const struct jaccl_map *map, const struct jaccl_news *about);

// Gives the latest news on the cable from this rank to `peer`, ready to be changed and told.
struct jaccl_news jaccl_map_cable(const struct jaccl_map *map, unsigned wire, unsigned peer);

static inline enum jaccl_cable_state jaccl_cable_state_of(uint32_t version) {
    return (enum jaccl_cable_state)(version % JACCL_CABLE_STATES);
}

// Gives the first version after this one that has the state.
static inline uint32_t jaccl_cable_next(uint32_t version, enum jaccl_cable_state state) {
    return version + 1 +
           (state + JACCL_CABLE_STATES - 1 - version % JACCL_CABLE_STATES) % JACCL_CABLE_STATES;
}

// Takes in news on a subject that exists, and tells whether it was new.
bool jaccl_map_learn(struct jaccl_map *map, const struct jaccl_news *news);

// Gives the wire on which `rank` reaches its next hop. It is `wanted` if that cable works.
unsigned jaccl_map_wire_to(const struct jaccl_map *map, unsigned rank, unsigned hop,
                           unsigned wanted);

// Gives the relays between two ranks, and tells whether the path uses the network.
uint64_t jaccl_map_relays(const struct jaccl_map *map, unsigned source, unsigned destination,
                          bool *uses_network);

// Gives the two ends of a failed cable that leads to a rank which cannot be reached, or 0.
uint64_t jaccl_map_find_cut(const struct jaccl_map *map);

// Gives the ranks that `edges` lead to from `start` in one or more steps.
uint64_t jaccl_ranks_reached(const uint64_t edges[JACCL_MAX_RANKS], unsigned start);

#endif
