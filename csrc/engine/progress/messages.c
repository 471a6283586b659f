#include "engine/progress/messages.h"

#include "engine/progress/arrivals.h"
#include "engine/progress/receiving.h"
#include "engine/progress/sending.h"
#include "engine/schedules/flow.h"

// Pays for this wire's slice of a send, or announces it if the budget does not cover that.
static void pay(struct jaccl_wire *wire, struct jaccl_part *part) {
    JACCL_CHECK(part->phase == JACCL_NOT_BEGUN && wire->index < part->plan.wires);
    const struct jaccl_call *call = part->call;
    const struct jaccl_plan *plan = &part->plan;
    struct jaccl_endpoint *endpoint = &wire->endpoints[call->peer];
    struct jaccl_span whole = {0, call->pattern.block_bytes};
    size_t bytes = jaccl_span_share(whole, plan->wires, wire->index).bytes;
    size_t frames = bytes <= plan->chunk_bytes ? 1 : (bytes - 1) / plan->chunk_bytes + 1;
    struct jaccl_announcement terms = {
        .cost_bytes = bytes + frames * JACCL_FRAME_COST_BYTES,
        .stream = call->header.stream,
    };
    if (endpoint->spent_bytes + terms.cost_bytes <= wire->world->tuning.budget_bytes) {
        endpoint->spent_bytes += terms.cost_bytes;
        part->phase = JACCL_FLOWING;
    } else {
        struct jaccl_header header = call->header;
        header.kind = JACCL_FRAME_ANNOUNCEMENT;
        header.stream = jaccl_group_stream_at(call->group, call->pattern.root, header.stream);
        header.length = sizeof terms;
        jaccl_endpoint_post(wire, endpoint, &header, &terms);
        part->phase = JACCL_ANNOUNCED;
        part->cost_bytes = terms.cost_bytes;
    }
}

static enum jaccl_turn advance_send(struct jaccl_wire *wire, struct jaccl_part *part) {
    const struct jaccl_call *call = part->call;
    if (part->phase == JACCL_NOT_BEGUN) {
        pay(wire, part);
    }
    if (part->phase == JACCL_FLOWING) {
        return jaccl_part_execute(wire, part);
    }
    part->waits_for = jaccl_rank_bit(call->peer);
    jaccl_wire_expect(wire, call->peer);
    (void)jaccl_call_check_peer(wire, call, call->peer);
    return JACCL_IDLE;
}

static enum jaccl_turn advance_receive(struct jaccl_wire *wire, struct jaccl_part *part) {
    enum jaccl_turn turn =
        jaccl_message_grant(wire, part) ? JACCL_MOVED : jaccl_part_execute(wire, part);
    if (turn != JACCL_WAITS) {
        part->phase = JACCL_FLOWING;
    }
    return part->phase == JACCL_NOT_BEGUN && part->mailbox->early.first == NULL ? JACCL_IDLE : turn;
}

// A probe ends when some sender's next message has begun to arrive and no receive has claimed it.
// It picks the sender that a probe picked longest ago, so none is starved, and leaves that group
// rank in the pattern's `root`. A receive from any rank starts in the same way.
static enum jaccl_turn advance_probe(struct jaccl_wire *wire, struct jaccl_part *part) {
    struct jaccl_call *call = part->call;
    struct jaccl_group *group = call->group;
    JACCL_CHECK(wire->index == 0);
    if (call->pattern.operation == JACCL_RECEIVE && !call->from_any) {
        return JACCL_FINISHED; // It was only waiting for its place in the order.
    }
    struct jaccl_mailbox *chosen = NULL;
    unsigned leaver = JACCL_ANY_PEER;
    enum jaccl_turn turn = JACCL_IDLE;
    jaccl_wire_drain(wire);
    part->waits_for = 0;
    for (unsigned rank = 0; rank < group->layout.size; rank++) {
        unsigned peer = group->members[rank];
        if (rank == group->layout.rank || (!call->from_any && call->peer != peer)) {
            continue;
        }
        struct jaccl_mailbox *mailbox =
            jaccl_mailbox_find(&group->wires[0].mailboxes, peer, call->header.signature.tag);
        bool arrived = mailbox != NULL && mailbox->early.first != NULL;
        if (!arrived && jaccl_peer_has_left(wire, call, peer) &&
            wire->endpoints[peer].payload == NULL) {
            // One that went without a goodbye on this link is the likelier cause.
            if (leaver == JACCL_ANY_PEER || !wire->endpoints[peer].has_goodbye) {
                leaver = peer;
            }
            continue;
        }
        part->waits_for |= jaccl_rank_bit(peer);
        if (arrived ? !jaccl_stream_is_idle(&mailbox->streams[JACCL_RECEIVING])
                    : jaccl_peer_has_left(wire, call, peer)) {
            turn = JACCL_WAITS; // A receive is in the way, and its end may wake nobody.
        } else if (arrived && (chosen == NULL || mailbox->probed_at < chosen->probed_at)) {
            chosen = mailbox;
            call->pattern.root = rank;
        }
    }
    if (chosen != NULL) {
        chosen->probed_at = ++group->probes;
        return JACCL_FINISHED;
    }
    if (part->waits_for == 0) {
        (void)jaccl_call_check_peer(wire, call, leaver);
    }
    return turn;
}

enum jaccl_turn jaccl_message_advance(struct jaccl_wire *wire, struct jaccl_part *part) {
    JACCL_CHECK(jaccl_wire_is_locked(wire) && part->oldest);
    const struct jaccl_call *call = part->call;
    enum jaccl_role role = jaccl_call_role(call);
    if (part->mailbox == NULL) {
        part->mailbox =
            jaccl_group_mailbox(call->group, wire, call->peer, call->header.signature.tag);
        if (part->mailbox == NULL) {
            return JACCL_WAITS;
        }
        JACCL_CHECK(part->mailbox->ready[role] == NULL);
        part->mailbox->ready[role] = part;
    }
    if (role == JACCL_PROBING || call->peer == JACCL_ANY_PEER) {
        return advance_probe(wire, part);
    }
    return role == JACCL_SENDING ? advance_send(wire, part) : advance_receive(wire, part);
}
