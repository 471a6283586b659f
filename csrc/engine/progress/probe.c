#include "engine/progress/probe.h"

#include "engine/progress/receiving.h"

enum jaccl_turn jaccl_part_probe(struct jaccl_wire *wire, struct jaccl_part *part) {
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
