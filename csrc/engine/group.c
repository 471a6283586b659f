#include "engine/group.h"

#include <string.h>

static size_t channel_count(const struct jaccl_world *world) {
    return (size_t)world->wire_count * JACCL_STREAM_KINDS * world->size;
}

static struct jaccl_group **bucket_of(struct jaccl_world *world, uint32_t number) {
    return &world->groups[number % JACCL_GROUP_BUCKETS];
}

static void free_group(struct jaccl_group *group) {
    jaccl_free(group->channels);
    jaccl_free(group);
}

struct jaccl_group *jaccl_group_create(struct jaccl_world *world) {
    size_t stream_bytes = (1 + 2 * (size_t)world->size) * sizeof(struct jaccl_stream);
    struct jaccl_group *group = jaccl_allocate_zeroed(sizeof *group + stream_bytes);
    if (group == NULL) {
        return NULL;
    }
    group->world = world;
    group->channels = jaccl_allocate_zeroed(channel_count(world) * sizeof *group->channels);
    jaccl_world_lock(world);
    group->listed = group->channels != NULL && world->groups_made < UINT32_MAX / JACCL_STREAM_KINDS;
    bool listed = group->listed;
    if (listed) {
        group->number = world->groups_made++;
        group->next = *bucket_of(world, group->number);
        *bucket_of(world, group->number) = group;
    }
    jaccl_world_unlock(world);
    if (!listed) {
        free_group(group);
        return NULL;
    }
    return group;
}

void jaccl_group_form(struct jaccl_group *group, uint64_t name, const struct jaccl_layout *layout,
                      const uint8_t *members, const uint32_t *numbers_at) {
    jaccl_world_lock(group->world);
    group->name = name;
    group->linked = group->world->wires[0].peers;
    group->layout = *layout;
    memcpy(group->members, members, layout->size * sizeof *members);
    memcpy(group->numbers_at, numbers_at, layout->size * sizeof *numbers_at);
    jaccl_world_unlock(group->world);
}

struct jaccl_group *jaccl_group_find(const struct jaccl_world *world, uint32_t stream) {
    uint32_t number = stream / JACCL_STREAM_KINDS;
    struct jaccl_group *group = world->groups[number % JACCL_GROUP_BUCKETS];
    while (group != NULL && group->number != number) {
        group = group->next;
    }
    return group;
}

struct jaccl_channel *jaccl_channel_find(const struct jaccl_wire *wire, uint32_t stream,
                                         unsigned peer) {
    const struct jaccl_group *group = jaccl_group_find(wire->world, stream);
    if (group == NULL || wire->index == wire->world->wire_count) {
        return NULL; // the star carries no stream
    }
    return &jaccl_group_channels(group, wire->index, stream)[peer];
}

static bool has_calls(const struct jaccl_group *group) {
    const struct jaccl_world *world = group->world;
    for (unsigned index = 0; index < world->wire_count; index++) {
        for (struct jaccl_part *part = world->wires[index].parts; part != NULL; part = part->next) {
            if (part->call->group == group) {
                return true;
            }
        }
    }
    return false;
}

static void tell_members(const struct jaccl_group *group, struct jaccl_wire *wire) {
    for (unsigned rank = 0; rank < group->layout.size; rank++) {
        struct jaccl_port *port = &wire->ports[group->members[rank]];
        if (port->link != NULL && !jaccl_port_received(port, JACCL_FRAME_GOODBYE)) {
            struct jaccl_header leave = {
                .kind = JACCL_FRAME_LEAVE,
                .stream = jaccl_group_stream_at(group, rank, 0),
            };
            jaccl_port_post(wire, port, &leave, NULL);
        }
    }
}

// Needs every lock.
static void unlist(struct jaccl_group *group) {
    struct jaccl_world *world = group->world;
    struct jaccl_group **place = bucket_of(world, group->number);
    while (*place != group) {
        place = &(*place)->next;
    }
    *place = group->next;
    group->listed = false;
    for (size_t index = 0; index < channel_count(world); index++) {
        jaccl_queue_clear(&group->channels[index].set_aside);
    }
    if (jaccl_world_health(world) == JACCL_HEALTHY && !atomic_load(&world->leaving)) {
        for (unsigned index = 0; index < world->wire_count; index++) {
            tell_members(group, &world->wires[index]);
        }
    }
}

void jaccl_group_close(struct jaccl_group *group) {
    struct jaccl_world *world = group->world;
    jaccl_world_lock(world);
    atomic_store(&group->closed, true);
    if (group->listed && has_calls(group)) {
        atomic_store(&world->groups_closing, true);
    } else if (group->listed) {
        unlist(group);
    }
    jaccl_world_unlock(world);
}

void jaccl_groups_sweep(struct jaccl_world *world, bool all) {
    jaccl_world_lock(world);
    bool closing = false;
    for (unsigned bucket = 0; bucket < JACCL_GROUP_BUCKETS; bucket++) {
        struct jaccl_group *next = NULL;
        for (struct jaccl_group *group = world->groups[bucket]; group != NULL; group = next) {
            next = group->next;
            bool closed = atomic_load(&group->closed);
            if (all || (closed && !has_calls(group))) {
                unlist(group);
            } else {
                closing = closing || closed;
            }
        }
    }
    atomic_store(&world->groups_closing, closing);
    jaccl_world_unlock(world);
}

void jaccl_group_destroy(struct jaccl_group *group) {
    jaccl_group_close(group);
    assert(!group->listed);
    free_group(group);
}
