#include "engine/control/repair.h"

#include "engine/core/mail.h"
#include "engine/progress/route.h"

enum {
    // A cable counts as out after this many attempts in a row that got no frame through.
    MOST_FRUITLESS_ATTEMPTS = 4,
    // The rest before an attempt doubles with each recent failure, up to about a minute.
    MOST_STRIKES = 11,
};

#define FIRST_REST_NS (30 * JACCL_MILLISECOND)
// A cable that has worked for this long starts afresh, with no rest.
#define FORGIVEN_AFTER_NS (10 * JACCL_SECOND)
// With a short timeout, a frozen peer must still be named before its cable is given up.
#define SHORTEST_ATTEMPT_NS JACCL_SECOND
// The rank that found a fault knows most about it, so the others give it this long to say so.
#define CAUSE_GRACE_NS (300 * JACCL_MILLISECOND)
// A cable that was out may just have been plugged in again, which its ends notice within this time.
#define REPLUG_GRACE_NS (150 * JACCL_MILLISECOND)

static bool has_control_connection(struct jaccl_wire *wire, unsigned peer) {
    struct jaccl_world *world = wire->world;
    return (world->controlled & jaccl_rank_bit(peer)) != 0 &&
           jaccl_wire_cable_news(&world->wires[world->wire_count], peer).version == 0;
}

// Either way may be the only one, as the control connection may run over this very cable.
static void tell_attempt(struct jaccl_wire *wire, const struct jaccl_endpoint *endpoint) {
    struct jaccl_world *world = wire->world;
    const struct jaccl_attempt *own = &endpoint->repair.own;
    struct jaccl_header header = {.kind = JACCL_FRAME_REPAIR, .length = sizeof *own};
    header = jaccl_packet_header(endpoint, header);
    jaccl_packet_pass(wire, &header, own);
    jaccl_lock_take(&world->map_lock);
    jaccl_wire_mail(&world->wires[world->wire_count], header.destination, &header, own);
    jaccl_lock_release(&world->map_lock);
}

// Tells whether frames are waiting, and none has arrived by any path since the cable's last change.
static bool is_starving(const struct jaccl_endpoint *endpoint) {
    unsigned waiting = endpoint->unconfirmed.length;
    return waiting > 0 && endpoint->sent - waiting == endpoint->repair.delivered;
}

static void note_change(struct jaccl_endpoint *endpoint, uint32_t version,
                        const struct jaccl_tick *tick) {
    struct jaccl_repair *repair = &endpoint->repair;
    uint32_t delivered = endpoint->sent - endpoint->unconfirmed.length;
    if (repair->seen <= endpoint->cable_version &&
        (repair->seen == 0 || tick->now_ns - repair->since_ns >= FORGIVEN_AFTER_NS)) {
        repair->strikes = 0;
    } else if (jaccl_cable_state_of(version) == JACCL_CABLE_BROKEN) {
        repair->strikes += repair->strikes < MOST_STRIKES;
    }
    if (repair->seen <= endpoint->cable_version &&
        (delivered != repair->delivered || repair->strikes == 0)) {
        repair->fruitless = 0;
    }
    repair->fruitless += jaccl_cable_state_of(version) == JACCL_CABLE_BROKEN;
    repair->starved = is_starving(endpoint) ? repair->starved + 1 : 0;
    repair->delivered = delivered;
    repair->seen = version;
    repair->since_ns = tick->now_ns;
}

// Gives the state that the cable should have next.
static enum jaccl_cable_state attempt(struct jaccl_wire *wire, struct jaccl_endpoint *endpoint,
                                      struct jaccl_tick *tick, bool *failed) {
    struct jaccl_repair *repair = &endpoint->repair;
    struct jaccl_attempt *own = &repair->own;
    JACCL_ASSERT(endpoint->link == &endpoint->route && endpoint->outbox.first == NULL);
    if (own->version != repair->seen) {
        *own = (struct jaccl_attempt){.version = repair->seen, .stage = JACCL_OPENING};
        repair->since_ns = tick->now_ns;
    }
    uint32_t stage = own->stage;
    endpoint->direct->operations->renew(endpoint->direct, own, &repair->heard);
    uint64_t limit_ns = wire->world->silence_ns / MOST_FRUITLESS_ATTEMPTS;
    uint64_t spent_ns = tick->now_ns - repair->since_ns;
    *failed =
        own->stage == JACCL_RESTING || (spent_ns >= limit_ns && spent_ns >= SHORTEST_ATTEMPT_NS);
    if (own->stage >= JACCL_OPEN && (own->stage != stage || tick->check_due)) {
        tell_attempt(wire, endpoint);
    }
    tick->is_repairing = tick->is_repairing || spent_ns < SHORTEST_ATTEMPT_NS;
    bool far_end_is_connected =
        repair->heard.version == own->version && repair->heard.stage == JACCL_CONNECTED;
    return own->stage == JACCL_CONNECTED && far_end_is_connected ? JACCL_CABLE_WORKS
                                                                 : JACCL_CABLE_BROKEN;
}

void jaccl_cable_repair(struct jaccl_wire *wire, struct jaccl_endpoint *endpoint,
                        struct jaccl_tick *tick) {
    struct jaccl_link *cable = endpoint->direct;
    struct jaccl_repair *repair = &endpoint->repair;
    uint64_t peer = jaccl_rank_bit(cable->peer);
    JACCL_ASSERT(jaccl_wire_is_locked(wire) && (wire->working & peer) == 0);
    struct jaccl_news news = jaccl_wire_cable_news(wire, cable->peer);
    enum jaccl_cable_state state = jaccl_cable_state_of(news.version);
    if (cable->operations->renew == NULL || state == JACCL_CABLE_WORKS) {
        return;
    }
    if (news.version != repair->seen) {
        note_change(endpoint, news.version, tick);
    }
    // Several dead cables would otherwise be rebuilt in turn for ever, each as the others' detour.
    bool is_reachable = (tick->view.reachable & peer) != 0 &&
                        !(repair->starved >= MOST_FRUITLESS_ATTEMPTS && is_starving(endpoint));
    bool is_plugged = cable->operations->is_plugged(cable);
    bool can_try = is_plugged && (tick->view.gone & peer) == 0 &&
                   (is_reachable || has_control_connection(wire, cable->peer));
    if (!is_plugged) {
        repair->strikes = repair->fruitless = 0;
    }
    uint64_t rest_ns = FIRST_REST_NS << repair->strikes;
    bool has_rested = tick->now_ns - repair->since_ns >= rest_ns;
    enum jaccl_cable_state next = state;
    bool failed = false;
    if (state == JACCL_CABLE_OUT) {
        next = can_try && has_rested && (is_reachable || repair->fruitless == 0)
                   ? JACCL_CABLE_BROKEN
                   : state;
    } else if (!can_try) {
        next = JACCL_CABLE_OUT;
    } else if (has_rested || repair->strikes == 0 || !is_reachable ||
               repair->own.version == news.version || repair->heard.version == news.version) {
        next = attempt(wire, endpoint, tick, &failed);
    }
    if (next != JACCL_CABLE_WORKS && (failed || (!is_reachable && state == JACCL_CABLE_BROKEN)) &&
        repair->fruitless + failed > MOST_FRUITLESS_ATTEMPTS) {
        next = JACCL_CABLE_OUT;
    }
    if (is_plugged && is_reachable && repair->fruitless >= MOST_FRUITLESS_ATTEMPTS &&
        state == JACCL_CABLE_OUT && !repair->said_unrepaired) {
        repair->said_unrepaired = true;
        jaccl_world_notify(wire->world, true,
                           "%s is plugged in, but cannot be rebuilt, so its detour stays. Restart "
                           "the processes at both of its ends to use it again",
                           cable->name);
    }
    if (next != state || failed) {
        news.version = jaccl_cable_next(news.version, next);
        jaccl_world_tell(wire->world, &news);
    }
}

// Gives the failure of a cable of this rank's that leads to one of `lost`, preferring the latest.
static struct jaccl_failure own_cause(struct jaccl_world *world, uint64_t lost, bool *is_latest) {
    JACCL_ASSERT(jaccl_world_is_locked(world) && jaccl_lock_is_held(&world->map_lock));
    struct jaccl_failure cause = {0};
    const struct jaccl_news *latest = &world->map.latest_fault;
    for (unsigned index = 0; index < world->wire_count; index++) {
        const struct jaccl_wire *wire = &world->wires[index];
        for (uint64_t peers = wire->neighbours & ~wire->working & lost; peers && !*is_latest;) {
            unsigned peer = jaccl_ranks_pop(&peers);
            const struct jaccl_endpoint *endpoint = &wire->endpoints[peer];
            cause = endpoint->repair.cause;
            *is_latest =
                endpoint->repair.found_fault && latest->wire == index &&
                cause.ranks == (jaccl_rank_bit(latest->rank) | jaccl_rank_bit(latest->peer));
        }
    }
    return cause;
}

// Gives two neighbours that have no working cable left, or 0.
static uint64_t find_severed_pair(const struct jaccl_map *map) {
    for (unsigned rank = 0; rank < map->size; rank++) {
        uint64_t peers = map->cabled[0][rank];
        for (unsigned wire = 0; wire <= map->wire_count; wire++) {
            peers &= ~map->working[wire][rank];
        }
        if (peers != 0) {
            return jaccl_rank_bit(rank) | jaccl_rank_bit(jaccl_ranks_pop(&peers));
        }
    }
    return 0;
}

void jaccl_world_check_paths(struct jaccl_world *world, struct jaccl_tick *tick) {
    const struct jaccl_view *view = &tick->view;
    uint64_t parted = view->left | atomic_load(&world->goodbyes);
    uint64_t lost = jaccl_ranks_below(world->size) & ~view->hopeful & ~parted;
    if (lost == 0 || (view->left & jaccl_rank_bit(world->rank)) != 0) {
        tick->had_paths_at_ns = tick->now_ns;
        return;
    }
    tick->is_repairing = true;
    bool is_latest = false;
    jaccl_world_lock(world);
    jaccl_lock_take(&world->map_lock);
    uint64_t ends = jaccl_map_find_cut(&world->map);
    uint64_t peers = ~view->hopeful & ~view->gone;
    if (ends == 0) { // The ranks at the failed cables have gone since.
        ends = find_severed_pair(&world->map);
        peers = ends & jaccl_rank_bit(world->rank) ? ends : 0;
    }
    struct jaccl_failure cause = own_cause(world, peers, &is_latest);
    uint64_t grace_ns = cause.status != JACCL_OK ? CAUSE_GRACE_NS : 2 * CAUSE_GRACE_NS;
    if (is_latest) {
        grace_ns = view->faults > 1 ? REPLUG_GRACE_NS : 0;
    }
    jaccl_lock_release(&world->map_lock);
    jaccl_world_unlock(world);
    if (tick->now_ns - tick->had_paths_at_ns < grace_ns) {
        return;
    }
    // A rank that is no end of the last cable gets this far only if it hears nothing from them.
    ends = ends != 0 ? ends : lost | jaccl_rank_bit(world->rank);
    jaccl_failure_set(&cause, JACCL_LINK_FAILED, ends, "the connection between %s has failed",
                      jaccl_ranks_describe(ends).text);
    jaccl_text_append(
        cause.message, sizeof cause.message,
        ". No other path leads from rank %u to rank %u. To survive this, add a cable, "
        "or set JACCL_NETWORK=1 so that ranks may use the ordinary network",
        world->rank, jaccl_ranks_pop(&lost));
    jaccl_world_adopt_failure(world, &cause);
}
