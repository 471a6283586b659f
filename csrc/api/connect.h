// What happens once, while connecting or splitting: a world is made from links, and a group from a
// list of members. Meeting the other ranks and choosing a topology stay in Python.
//
// Create the world, add its links, create and form its first group, and then start it.
#ifndef JACCL_API_CONNECT_H
#define JACCL_API_CONNECT_H

#include "api/jaccl.h"
#include "engine/schedules/plan.h"
#include "links/link.h"

enum jaccl_transport {
    JACCL_RDMA,
    JACCL_SHM,
    JACCL_TCP,
    JACCL_TRANSPORT_COUNT,
};

// docs/configuration.md says where these come from.
extern const struct jaccl_tuning jaccl_default_tunings[JACCL_TRANSPORT_COUNT];

#define JACCL_CONTROL_WIRE JACCL_MAX_WIRES
#define JACCL_DEFAULT_SPIN_NS UINT64_C(2000000)

struct jaccl_settings {
    unsigned rank;
    unsigned size;
    enum jaccl_transport transport; // It picks the tuning.

    // The number of links between each two ranks, as `size` rows of `size`. It must be symmetric.
    // Two ranks that have no link get a route through others.
    const uint8_t *links;
    // This is NULL, or has the same shape, with a 1 for each pair whose control link may carry data
    // where no other path is left. Together with `links`, it must connect all ranks.
    const uint8_t *network;

    uint64_t timeout_ns; // How long a peer that a call needs may send nothing at all.
    uint64_t spin_ns;    // How long a waiting call keeps its core before it starts to sleep.
    bool oversubscribed; // Ranks outnumber cores, so spinning would only delay a peer.
};

// Gives a new reference, or NULL.
struct jaccl_world *jaccl_world_create(const struct jaccl_settings *settings,
                                       struct jaccl_error *error);

// Takes the link over if it succeeds. `index` is its wire, or JACCL_CONTROL_WIRE for a socket that
// is to show a rank's death at once, where a cable would show only silence.
bool jaccl_world_add_link(struct jaccl_world *world, unsigned index, struct jaccl_link *link,
                          struct jaccl_error *error);

// Starts the world's threads, once it has every link.
bool jaccl_world_start(struct jaccl_world *world, struct jaccl_error *error);

// Tests and benchmarks force algorithms with these. All ranks must change their tuning alike, while
// they have no call in progress.
struct jaccl_tuning jaccl_world_tuning(struct jaccl_world *world);
bool jaccl_world_tune(struct jaccl_world *world, const struct jaccl_tuning *tuning,
                      struct jaccl_error *error);

// Gives a new reference to a group with no members, or NULL. It can already take frames, because a
// quicker rank may send to it as soon as that rank knows its number.
struct jaccl_group *jaccl_group_create(struct jaccl_world *world, struct jaccl_error *error);
uint32_t jaccl_group_number(const struct jaccl_group *group);

// Each array has one entry for each member, and ranks are the group's own unless stated.
struct jaccl_membership {
    // This is the same on all members, and 0 for the world's first group. Errors show an odd one.
    uint64_t name;
    enum jaccl_topology topology;
    unsigned size;
    unsigned wires;          // How many its collectives may use.
    const uint8_t *members;  // Their world ranks.
    const uint32_t *numbers; // The number that each has for this group.
    const uint8_t *order;    // The rank at each position of a ring; any permutation otherwise.
    const uint8_t *parents;  // Each rank's parent in a tree, where the centre is its own parent.
};

bool jaccl_group_form(struct jaccl_group *group, const struct jaccl_membership *membership,
                      struct jaccl_error *error);

#endif
