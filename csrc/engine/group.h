// A group is an ordered subset of a world's ranks. It owns no link, only streams: calls that keep
// their order. It has one for its collectives, and one each way for its messages with each peer.
//
// A frame names its stream by the number that the receiver gave the group. Numbers are never
// reused, so a frame that outlives its group cannot reach another.
#ifndef JACCL_ENGINE_GROUP_H
#define JACCL_ENGINE_GROUP_H

#include "engine/world.h"

// A stream's id is twice its group's number, plus its kind.
enum {
    JACCL_COLLECTIVES,
    JACCL_MESSAGES,
    JACCL_STREAM_KINDS,
};

struct jaccl_stream {
    uint32_t started; // guarded by the first wire's lock
    atomic_uint finished;
    struct jaccl_part *last_parts[JACCL_MAX_WIRES]; // each guarded by its wire's lock
};

struct jaccl_group {
    struct jaccl_world *world;
    struct jaccl_group *next; // in the world's table
    uint32_t number;
    uint64_t name;
    atomic_bool closed;
    bool listed;
    uint64_t calls;
    uint64_t linked;                      // the world ranks that this rank has links to
    struct jaccl_layout layout;           // of size 0 until the group is formed
    uint8_t members[JACCL_MAX_RANKS];     // world ranks
    uint32_t numbers_at[JACCL_MAX_RANKS]; // each member's number for this group
    struct jaccl_channel *channels;       // by wire, kind and world rank
    struct jaccl_stream streams[];        // collectives; then sends and receives by world rank
};

// A group that can already take frames, so that its number can be given to its future members.
// NULL if there is no memory, or no number left.
struct jaccl_group *jaccl_group_create(struct jaccl_world *world);

void jaccl_group_form(struct jaccl_group *group, uint64_t name, const struct jaccl_layout *layout,
                      const uint8_t *members, const uint32_t *numbers_at);

// Refuses new calls and cancels receives. The members are told once the other calls are done.
void jaccl_group_close(struct jaccl_group *group);

// Finishes the closing of groups whose calls are done. With `all`, drops every group's frames.
void jaccl_groups_sweep(struct jaccl_world *world, bool all);

// No call may be left.
void jaccl_group_destroy(struct jaccl_group *group);

// These need a wire's lock, and give NULL for a group that has been closed.
struct jaccl_group *jaccl_group_find(const struct jaccl_world *world, uint32_t stream);
struct jaccl_channel *jaccl_channel_find(const struct jaccl_wire *wire, uint32_t stream,
                                         unsigned peer);

static inline bool jaccl_group_closed(const struct jaccl_group *group) {
    return atomic_load_explicit(&group->closed, memory_order_relaxed) ||
           atomic_load_explicit(&group->world->leaving, memory_order_relaxed);
}

// The channels of one of the group's streams, by world rank.
static inline struct jaccl_channel *jaccl_group_channels(const struct jaccl_group *group,
                                                         unsigned wire, uint32_t stream) {
    size_t row = (size_t)wire * JACCL_STREAM_KINDS + stream % JACCL_STREAM_KINDS;
    return &group->channels[row * group->world->size];
}

// The id that the member `rank` has for one of the group's streams.
static inline uint32_t jaccl_group_stream_at(const struct jaccl_group *group, unsigned rank,
                                             uint32_t stream) {
    return group->numbers_at[rank] * JACCL_STREAM_KINDS + stream % JACCL_STREAM_KINDS;
}

// Whether every wire has finished the calls before this one, whose outputs it may read.
static inline bool jaccl_stream_has_reached(const struct jaccl_stream *stream, uint32_t number) {
    // Acquires what jaccl_part_finish released.
    return atomic_load_explicit(&stream->finished, memory_order_acquire) == number;
}

#endif
