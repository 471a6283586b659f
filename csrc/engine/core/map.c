#include "engine/core/map.h"

#include <string.h>

#include "base/assert.h"

uint64_t jaccl_ranks_reached(const uint64_t edges[JACCL_MAX_RANKS], unsigned start) {
    uint64_t reached = edges[start];
    for (uint64_t visited = 0, fresh = reached; fresh != 0; fresh = reached & ~visited) {
        unsigned rank = jaccl_ranks_pop(&fresh);
        visited |= jaccl_rank_bit(rank);
        reached |= edges[rank];
    }
    return reached;
}

// Gives every rank outside `reached` that has an edge into `inner` its hop, and returns those
// ranks.
static uint64_t grow(struct jaccl_map *map, unsigned destination, const uint64_t *edges,
                     uint64_t inner, uint64_t reached) {
    uint64_t added = 0;
    for (uint64_t ranks = jaccl_ranks_below(map->size) & ~reached; ranks != 0;) {
        unsigned rank = jaccl_ranks_pop(&ranks);
        uint64_t hops = edges[rank] & inner;
        if (hops != 0) {
            map->next[rank][destination] = (uint8_t)jaccl_ranks_pop(&hops);
            added |= jaccl_rank_bit(rank);
        }
    }
    return added;
}

// This is a breadth-first search that takes a step over the network only when no cable leads on.
static void find_paths_to(struct jaccl_map *map, unsigned destination, const uint64_t *cables) {
    const uint64_t *network = map->working[map->wire_count];
    uint64_t reached = map->view.gone | jaccl_rank_bit(destination);
    uint64_t layer = jaccl_rank_bit(destination) & ~map->view.gone;
    while (layer != 0) {
        layer = grow(map, destination, cables, layer, reached);
        if (layer == 0) {
            layer = grow(map, destination, network, jaccl_rank_bit(destination), reached);
        }
        if (layer == 0) {
            layer = grow(map, destination, network, reached & ~map->view.gone, reached);
        }
        reached |= layer;
    }
}

static void note_way_to(struct jaccl_map *map, unsigned peer) {
    uint64_t bit = jaccl_rank_bit(peer);
    if (map->next[map->rank][peer] != JACCL_NO_HOP &&
        (map->view.left & (bit | jaccl_rank_bit(map->rank))) == 0) {
        bool uses_network = false;
        uint64_t relays = jaccl_map_relays(map, map->rank, peer, &uses_network);
        map->by_relay = (map->by_relay & ~bit) | (relays != 0 ? bit : 0);
        map->by_network = (map->by_network & ~bit) | (uses_network ? bit : 0);
    }
}

static void find_paths(struct jaccl_map *map) {
    struct jaccl_view *view = &map->view;
    uint64_t cables[JACCL_MAX_RANKS] = {0};
    uint64_t hopes[JACCL_MAX_RANKS] = {0};
    view->faults = 0;
    view->has_detours = false;
    for (unsigned wire = 0; wire <= map->wire_count; wire++) {
        for (unsigned rank = 0; rank < map->size; rank++) {
            cables[rank] |= wire < map->wire_count ? map->working[wire][rank] : 0;
            hopes[rank] |= map->working[wire][rank] & ~view->gone;
            uint64_t failed = map->cabled[wire][rank] & ~map->working[wire][rank];
            view->faults += (unsigned)__builtin_popcountll(failed & jaccl_ranks_below(rank));
            view->has_detours |= failed != 0 && rank == map->rank && wire < map->wire_count;
        }
    }
    view->reachable = jaccl_ranks_reached(hopes, map->rank) | jaccl_rank_bit(map->rank);
    for (const struct jaccl_news *news = map->news; news < map->news + map->news_count; news++) {
        if (news->subject == JACCL_CABLE_NEWS &&
            jaccl_cable_state_of(news->version) == JACCL_CABLE_BROKEN) {
            hopes[news->rank] |= jaccl_rank_bit(news->peer) & ~view->gone;
            hopes[news->peer] |= jaccl_rank_bit(news->rank) & ~view->gone;
        }
    }
    view->hopeful = jaccl_ranks_reached(hopes, map->rank) | jaccl_rank_bit(map->rank);
    JACCL_ASSERT((view->reachable & ~view->hopeful) == 0);
    memset(map->next, JACCL_NO_HOP, sizeof map->next);
    uint64_t relays = 0;
    for (unsigned destination = 0; destination < map->size; destination++) {
        find_paths_to(map, destination, cables);
        note_way_to(map, destination);
        for (unsigned source = 0; source < map->size; source++) {
            bool needed =
                (view->left & (jaccl_rank_bit(source) | jaccl_rank_bit(destination))) == 0;
            relays |= needed ? jaccl_map_relays(map, source, destination, NULL) : 0;
        }
    }
    view->relays = (relays & jaccl_rank_bit(map->rank)) != 0;
    view->has_detours |= view->faults > 0 && view->relays;
}

void jaccl_map_init(struct jaccl_map *map) {
    JACCL_ASSERT(map->rank < map->size && map->wire_count <= JACCL_MAX_WIRES);
    memcpy(map->working, map->cabled, sizeof map->working);
    find_paths(map);
}

struct jaccl_news *jaccl_map_find(const struct jaccl_map *map, const struct jaccl_news *about) {
    size_t row = 0;
    if (about->subject == JACCL_WAIT_NEWS) {
        row = 1;
    } else if (about->subject == JACCL_CABLE_NEWS && about->wire <= map->wire_count &&
               about->rank < about->peer && about->peer < map->size) {
        row = 2 + (size_t)about->wire * map->size + about->peer;
    } else if (about->subject != JACCL_DEPARTURE_NEWS) {
        return NULL;
    }
    return about->rank < map->size ? &map->news[row * map->size + about->rank] : NULL;
}

struct jaccl_news jaccl_map_cable(const struct jaccl_map *map, unsigned wire, unsigned peer) {
    struct jaccl_news about = {
        .subject = JACCL_CABLE_NEWS,
        .wire = (uint8_t)wire,
        .rank = (uint8_t)(peer < map->rank ? peer : map->rank),
        .peer = (uint8_t)(peer < map->rank ? map->rank : peer),
    };
    const struct jaccl_news *known = jaccl_map_find(map, &about);
    JACCL_ASSERT(known != NULL);
    return known->version != 0 ? *known : about;
}

uint64_t jaccl_map_find_cut(const struct jaccl_map *map) {
    for (uint64_t ranks = map->view.hopeful; ranks != 0;) {
        unsigned rank = jaccl_ranks_pop(&ranks);
        uint64_t peers = map->cabled[0][rank] | map->cabled[map->wire_count][rank];
        peers &= ~map->view.hopeful & ~map->view.gone;
        if (peers != 0) {
            return jaccl_rank_bit(rank) | jaccl_rank_bit(jaccl_ranks_pop(&peers));
        }
    }
    return 0;
}

bool jaccl_map_learn(struct jaccl_map *map, const struct jaccl_news *news) {
    struct jaccl_news *known = jaccl_map_find(map, news);
    JACCL_ASSERT(known != NULL);
    if (news->version <= known->version) {
        return false;
    }
    *known = *news;
    uint64_t rank = jaccl_rank_bit(news->rank);
    if (news->subject == JACCL_WAIT_NEWS) {
        return true;
    }
    if (news->subject == JACCL_DEPARTURE_NEWS) {
        map->view.left |= rank;
        map->view.gone |= news->version >= JACCL_GONE ? rank : 0;
    } else {
        uint64_t *working = map->working[news->wire];
        working[news->rank] &= ~jaccl_rank_bit(news->peer);
        working[news->peer] &= ~rank;
        if (jaccl_cable_state_of(news->version) == JACCL_CABLE_WORKS) {
            working[news->rank] |= map->cabled[news->wire][news->rank] & jaccl_rank_bit(news->peer);
            working[news->peer] |= map->cabled[news->wire][news->peer] & rank;
        } else {
            map->latest_fault = *news;
        }
    }
    map->view.generation++;
    uint64_t was_hopeful = map->view.hopeful;
    find_paths(map);
    uint64_t beyond = was_hopeful & ~map->view.hopeful & ~map->view.left;
    if (beyond != 0 && news->subject == JACCL_DEPARTURE_NEWS && jaccl_map_find_cut(map) == 0) {
        map->view.stranded |= beyond;
        map->view.stranded_by = news->rank;
        map->view.left |= beyond;
    }
    return true;
}

unsigned jaccl_map_wire_to(const struct jaccl_map *map, unsigned rank, unsigned hop,
                           unsigned wanted) {
    unsigned wire = map->working[wanted][rank] & jaccl_rank_bit(hop) ? wanted : 0;
    while ((map->working[wire][rank] & jaccl_rank_bit(hop)) == 0) {
        wire++;
        JACCL_ASSERT(wire <= map->wire_count);
    }
    return wire;
}

uint64_t jaccl_map_relays(const struct jaccl_map *map, unsigned source, unsigned destination,
                          bool *uses_network) {
    uint64_t relays = 0;
    for (unsigned rank = source, hop = 0; (hop = map->next[rank][destination]) != JACCL_NO_HOP;
         rank = hop) {
        JACCL_CHECK((relays & jaccl_rank_bit(hop)) == 0);
        relays |= jaccl_rank_bit(hop);
        if (uses_network != NULL && jaccl_map_wire_to(map, rank, hop, 0) == map->wire_count) {
            *uses_network = true;
        }
    }
    return relays & ~jaccl_rank_bit(destination);
}
