#include "api/connect.h"

#include <string.h>

#include "api/error.h"
#include "engine/control/watchdog.h"
#include "engine/core/group.h"
#include "engine/progress/route.h"
#include "engine/progress/threads.h"

// Gives the number of wires, or 0 if the settings describe no cabling.
static unsigned count_wires(const struct jaccl_settings *settings) {
    unsigned size = settings->size;
    unsigned wires = 1;
    for (unsigned cell = 0; cell < size * size; cell++) {
        unsigned mirror = cell % size * size + cell / size;
        unsigned links = settings->links[cell];
        const uint8_t *network = settings->network;
        if (links > (cell == mirror ? 0 : JACCL_MAX_WIRES) || links != settings->links[mirror] ||
            (network != NULL &&
             (network[cell] > (cell != mirror) || network[cell] != network[mirror]))) {
            return 0;
        }
        wires = links > wires ? links : wires;
    }
    return wires;
}

static void draw_map(struct jaccl_map *map, const struct jaccl_settings *settings) {
    for (unsigned cell = 0; cell < map->size * map->size; cell++) {
        uint64_t column = jaccl_rank_bit(cell % map->size);
        for (unsigned wire = 0; wire < settings->links[cell]; wire++) {
            map->cabled[wire][cell / map->size] |= column;
        }
        if (settings->network != NULL && settings->network[cell] != 0) {
            map->cabled[map->wire_count][cell / map->size] |= column;
        }
    }
    jaccl_map_init(map);
}

// Neighbours have a link for each of their cables. Other ranks have one on each wire whose cables
// join them, and always one on the first.
static void plan_links(struct jaccl_world *world) {
    const struct jaccl_map *map = &world->map;
    uint64_t others = jaccl_ranks_below(world->size) & ~jaccl_rank_bit(world->rank);
    world->uncabled = others & ~jaccl_ranks_reached(map->cabled[0], world->rank);
    for (unsigned index = 0; index <= world->wire_count; index++) {
        struct jaccl_wire *wire = &world->wires[index];
        uint64_t direct = map->cabled[index][world->rank];
        uint64_t joined =
            index == 0 ? others : jaccl_ranks_reached(map->cabled[index], world->rank);
        wire->is_served = jaccl_wire_carries_data(wire) || direct != 0;
        if (jaccl_wire_carries_data(wire)) {
            wire->routed = joined & others & ~map->cabled[0][world->rank];
        }
        for (unsigned peer = 0; peer < world->size; peer++) {
            jaccl_route_init(wire, peer);
            if (wire->routed & jaccl_rank_bit(peer)) {
                wire->endpoints[peer].link = &wire->endpoints[peer].route;
            }
            world->wires_to[peer] +=
                jaccl_wire_carries_data(wire) && ((wire->routed | direct) >> peer & 1U);
        }
    }
}

struct jaccl_world *jaccl_world_create(const struct jaccl_settings *settings,
                                       struct jaccl_error *error) {
    unsigned size = settings->size;
    bool valid = settings->rank < size && size <= JACCL_MAX_RANKS &&
                 settings->transport < JACCL_TRANSPORT_COUNT;
    unsigned wires = valid ? count_wires(settings) : 0;
    if (wires == 0) {
        jaccl_error_set(error, JACCL_BAD_VALUE, 0, "no world has rank %u of %u on these links",
                        settings->rank, size);
        return NULL;
    }
    struct jaccl_world *world = jaccl_world_allocate(settings->rank, size, wires);
    if (world == NULL) {
        jaccl_error_set(error, JACCL_NO_MEMORY, 0, "there is no memory for a world");
        return NULL;
    }
    world->direct_path = settings->transport == JACCL_RDMA  ? JACCL_PATH_CABLE
                         : settings->transport == JACCL_SHM ? JACCL_PATH_MEMORY
                                                            : JACCL_PATH_NETWORK;
    world->tuning = jaccl_default_tunings[settings->transport];
    world->tuning.budget_bytes = (size_t)64 * 1024 * 1024; // Every transport has the same.
    world->max_payload_bytes = (uint32_t)world->tuning.chunk_bytes;
    world->silence_ns = settings->timeout_ns;
    world->spin_ns = settings->spin_ns;
    world->oversubscribed = settings->oversubscribed;
    // Either number takes some microseconds, since each look at a socket is a system call.
    world->spins = settings->oversubscribed ? 0 : settings->transport == JACCL_TCP ? 32 : 200;
    draw_map(&world->map, settings);
    uint64_t unreachable = jaccl_ranks_below(size) & ~world->map.view.reachable;
    if (unreachable != 0) {
        jaccl_error_set(error, JACCL_BAD_VALUE, 0, "no links lead from rank %u to rank %u",
                        world->rank, jaccl_ranks_pop(&unreachable));
        jaccl_world_free(world);
        return NULL;
    }
    plan_links(world);
    return world;
}

bool jaccl_world_add_link(struct jaccl_world *world, unsigned index, struct jaccl_link *link,
                          struct jaccl_error *error) {
    uint64_t peers = index == JACCL_CONTROL_WIRE ? ~jaccl_rank_bit(world->rank) : 0;
    if (index < world->wire_count) {
        peers = world->map.cabled[index][world->rank];
    }
    struct jaccl_wire *wire = &world->wires[index < world->wire_count ? index : world->wire_count];
    if (world->started || atomic_load(&world->leaving) || link->peer >= world->size ||
        (peers & ~wire->neighbours & jaccl_rank_bit(link->peer)) == 0) {
        return JACCL_REFUSE(error, JACCL_BAD_VALUE, "the world has no place for %s", link->name);
    }
    link->failure.cable.wire = (uint16_t)wire->index;
    wire->endpoints[link->peer].link = wire->endpoints[link->peer].direct = link;
    wire->working = wire->neighbours |= jaccl_rank_bit(link->peer);
    return true;
}

bool jaccl_world_start(struct jaccl_world *world, struct jaccl_error *error) {
    bool ready = !world->wires[0].has_thread && !atomic_load(&world->leaving);
    for (unsigned index = 0; index <= world->wire_count; index++) {
        ready =
            ready && (world->map.cabled[index][world->rank] & ~world->wires[index].neighbours) == 0;
    }
    if (!ready) {
        return JACCL_REFUSE(error, JACCL_BAD_VALUE, "a world starts once, with all of its links");
    }
    world->controlled = world->wires[world->wire_count].neighbours;
    for (unsigned index = 0; ready && index <= world->wire_count && world->wires[index].is_served;
         index++) {
        struct jaccl_wire *wire = &world->wires[index];
        ready = wire->has_thread = jaccl_thread_start(&wire->thread, jaccl_wire_run, wire);
    }
    world->started_at_ns = jaccl_clock_ns();
    world->started = ready && jaccl_thread_start(&world->watchdog, jaccl_watchdog_run, world);
    atomic_store(&world->has_watchdog, world->started);
    if (!world->started) {
        jaccl_error_set(error, JACCL_UNAVAILABLE, jaccl_rank_bit(world->rank),
                        "a thread could not be started: raise `ulimit -u`");
    }
    return world->started;
}

struct jaccl_group *jaccl_group_create(struct jaccl_world *world, struct jaccl_error *error) {
    if (jaccl_world_is_inherited(world, error)) {
        return NULL;
    }
    struct jaccl_group *group = jaccl_group_allocate(world);
    if (group == NULL) {
        jaccl_error_set(error, JACCL_NO_MEMORY, 0, "there is no memory for another group");
        return NULL;
    }
    jaccl_world_retain(world);
    return group;
}

uint32_t jaccl_group_number(const struct jaccl_group *group) {
    return group->number;
}

// Gives this rank's place among the members, or their number if they cannot form a group.
static unsigned find_own_rank(const struct jaccl_world *world,
                              const struct jaccl_membership *membership) {
    unsigned size = membership->size;
    unsigned own = size;
    uint64_t members = 0;
    uint64_t placed = 0;
    for (unsigned rank = 0; rank < size; rank++) {
        unsigned member = membership->members[rank];
        if (member >= world->size || (members & jaccl_rank_bit(member)) != 0 ||
            membership->order[rank] >= size || membership->parents[rank] >= size) {
            return size;
        }
        members |= jaccl_rank_bit(member);
        placed |= jaccl_rank_bit(membership->order[rank]);
        own = member == world->rank ? rank : own;
    }
    return placed == jaccl_ranks_below(size) ? own : size;
}

// Tells whether the group's collectives send frames between this rank and `rank`.
static bool is_adjacent(const struct jaccl_layout *layout, unsigned rank) {
    unsigned steps = (layout->position[rank] + layout->size - layout->position[layout->rank]);
    switch (layout->topology) {
    case JACCL_RING:
        return steps % layout->size == 1 || steps % layout->size == layout->size - 1;
    case JACCL_TREE:
        return rank != layout->rank && layout->toward[rank] == rank;
    default:
        return rank != layout->rank;
    }
}

bool jaccl_group_form(struct jaccl_group *group, const struct jaccl_membership *membership,
                      struct jaccl_error *error) {
    struct jaccl_world *world = group->world;
    unsigned size = membership->size;
    unsigned own = size <= world->size ? find_own_rank(world, membership) : size;
    if (own == size || group->layout.size != 0 || membership->topology >= JACCL_TOPOLOGY_COUNT ||
        membership->wires == 0 || membership->wires > world->wire_count) {
        return JACCL_REFUSE(error, JACCL_BAD_VALUE, "those members cannot form this group");
    }
    struct jaccl_layout layout;
    jaccl_layout_init(&layout, membership->topology, size, own, membership->wires,
                      membership->order, membership->parents);
    for (unsigned rank = 0; rank < size; rank++) {
        unsigned peer = membership->members[rank];
        if (is_adjacent(&layout, rank) && world->wires_to[peer] < layout.wires) {
            return JACCL_REFUSE(error, JACCL_BAD_VALUE, "fewer than %u wires lead to rank %u",
                                layout.wires, peer);
        }
    }
    jaccl_world_lock(world);
    group->name = membership->name;
    group->layout = layout;
    memcpy(group->members, membership->members, size * sizeof *membership->members);
    memcpy(group->numbers_at, membership->numbers, size * sizeof *membership->numbers);
    jaccl_world_unlock(world);
    return true;
}
