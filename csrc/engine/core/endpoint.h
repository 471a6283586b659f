// An endpoint is the engine's end of one link. The wire's lock guards it.
//
// A link is a numbered sequence of frames each way between two ranks, and it outlives whatever
// carries it. That is normally its direct link: the cable, socket or shared mapping between the
// two. Where there is none, or it has failed, the frames travel as packets on a route
// (progress/route.h). The receiver takes each number once and in order, however it came.
#ifndef JACCL_ENGINE_CORE_ENDPOINT_H
#define JACCL_ENGINE_CORE_ENDPOINT_H

#include "base/types.h"
#include "engine/core/call_info.h"

// What carries a link's frames.
enum jaccl_path {
    JACCL_PATH_CABLE,
    JACCL_PATH_RELAY,
    JACCL_PATH_NETWORK,
    JACCL_PATH_MEMORY,
};

// See control/repair.h.
struct jaccl_repair {
    struct jaccl_attempt own; // Its version is the cable's on the map.
    struct jaccl_attempt heard;
    struct jaccl_failure cause;
    uint64_t since_ns;    // The watchdog's running time when the cable's version last changed.
    uint32_t seen;        // This is that version.
    uint32_t delivered;   // This many frames were known to have arrived at the last failure.
    unsigned strikes;     // This counts recent failures, each of which doubles the rest.
    unsigned fruitless;   // This counts attempts since a frame last got through.
    unsigned starved;     // This counts changes in a row with frames waiting, and none delivered.
    bool found_fault;     // This end found the failure, and so knows its cause.
    bool said_unrepaired; // The log has it that the cable cannot be taken back.
};

struct jaccl_endpoint {
    struct jaccl_link *link;   // Steps send on this, which is `direct` or `route`.
    struct jaccl_link *direct; // This is NULL if the two ranks have none on this wire.
    const void *payload;       // The oldest unused frame, if it is data and has been looked at.
    struct jaccl_header header;
    bool payload_is_in_inbox; // Otherwise it lies in the direct link.
    uint32_t sent;            // These are the numbers of the next frames to be sent and accepted.
    uint32_t accepted;
    struct jaccl_traffic traffic;
    struct jaccl_queue outbox; // These frames wait for room on the direct link.
    uint64_t spent_bytes; // This rank's messages have cost this much more than has been refunded.
    uint64_t owed_bytes;  // This much is yet to be refunded to the peer.

    // On a full link, steps and the outbox take turns, so that relaying and this rank's own calls
    // cannot starve each other. A step whose turn it is has to ask again after every flush.
    bool step_sent_last;
    bool step_wants_room;

    struct jaccl_queue inbox;       // These frames were accepted from the route.
    struct jaccl_queue unconfirmed; // These were sent on it, and may have to be sent again,
    struct jaccl_frame *unsent;     // as must those from this one on.
    struct jaccl_frame *reserved;
    unsigned unconfirmed_by_us; // This many frames have left the inbox since the last confirmation.
    bool confirmation_due;

    // Each of these control messages is sent once at most.
    bool sent_goodbye;
    bool has_goodbye;
    bool has_goodbye_answer;
    bool sent_abort;
    bool has_abort;

    bool heard; // Some frame has come since the watchdog last looked.
    uint64_t silent_ns;
    uint64_t silent_alone_ns; // For this much of that time, other links heard from the peer.
    bool has_latest_call;
    struct jaccl_call_info latest_call; // The peer's keep-alives bring this.

    uint32_t cable_version; // The map had this when the direct link was last taken into use.
    struct jaccl_repair repair;
    struct jaccl_wire *wire;
    struct jaccl_link route;
};

static inline void jaccl_traffic_count_received(struct jaccl_traffic *traffic,
                                                const struct jaccl_header *header) {
    if (header->kind == JACCL_FRAME_DATA) {
        traffic->frames_received++;
        traffic->bytes_received += header->length;
    }
}

#endif
