#include "engine/control/group_shutdown.h"

#include "engine/core/call.h"
#include "engine/progress/sending.h"

static bool has_calls(const struct jaccl_group *group) {
    const struct jaccl_world *world = group->world;
    JACCL_ASSERT(jaccl_world_is_locked(world));
    for (unsigned index = 0; index < world->wire_count; index++) {
        const struct jaccl_wire *wire = &world->wires[index];
        for (struct jaccl_part *part = NULL; (part = jaccl_wire_next_part(wire, part));) {
            if (part->call->group == group) {
                return true;
            }
        }
    }
    return false;
}

static void tell_members(const struct jaccl_group *group, struct jaccl_wire *wire) {
    for (unsigned rank = 0; rank < group->layout.size; rank++) {
        struct jaccl_endpoint *endpoint = &wire->endpoints[group->members[rank]];
        if (endpoint->link != NULL && (wire->ended & jaccl_rank_bit(group->members[rank])) == 0) {
            struct jaccl_header header = {
                .kind = JACCL_FRAME_LEFT_GROUP,
                .stream = jaccl_group_stream_at(group, rank, 0),
            };
            jaccl_endpoint_post(wire, endpoint, &header, NULL);
        }
    }
}

// Ends a closed group that has no calls left, and otherwise leaves that to the watchdog.
static void finish(struct jaccl_group *group) {
    struct jaccl_world *world = group->world;
    if (has_calls(group)) {
        atomic_store(&world->groups_closing, true);
        return;
    }
    jaccl_group_unlist(group);
    if (jaccl_world_health(world) == JACCL_HEALTHY && !atomic_load(&world->leaving)) {
        for (unsigned index = 0; index < world->wire_count; index++) {
            tell_members(group, &world->wires[index]);
        }
    }
}

void jaccl_group_shut_down(struct jaccl_group *group) {
    struct jaccl_world *world = group->world;
    jaccl_world_lock(world);
    atomic_store(&group->closed, true);
    if (group->listed) {
        finish(group);
    }
    for (unsigned index = 0; group->listed && index < world->wire_count; index++) {
        jaccl_wire_wake_parts(&world->wires[index]); // Its receives end at their next turn.
    }
    jaccl_world_unlock(world);
}

void jaccl_groups_sweep(struct jaccl_world *world, bool all) {
    jaccl_world_lock(world);
    atomic_store(&world->groups_closing, false);
    for (unsigned bucket = 0; bucket < JACCL_GROUP_BUCKETS; bucket++) {
        struct jaccl_group *next = NULL;
        for (struct jaccl_group *group = world->groups[bucket]; group != NULL; group = next) {
            next = group->next;
            if (all || atomic_load(&group->closed)) {
                finish(group);
            }
        }
    }
    jaccl_world_unlock(world);
}
