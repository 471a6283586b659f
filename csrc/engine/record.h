// Records of calls: what a rank remembers of them, tells its peers, and shows in errors.
#ifndef JACCL_ENGINE_RECORD_H
#define JACCL_ENGINE_RECORD_H

#include "engine/call.h"

enum {
    JACCL_RECENT_CALLS = 16,
    JACCL_RECORD_TEXT_BYTES = 200,
};

// Travels between ranks, so no field is trusted.
struct jaccl_record {
    struct jaccl_signature signature;
    uint64_t group;     // its name, which is the same on all its ranks, and 0 for the world
    uint64_t waits_for; // world ranks
    uint32_t number;    // in its stream
    uint8_t operation;  // unlike the signature's, tells a receive from a send
    uint8_t peer;       // of a message, as a world rank
    uint8_t running;
    uint8_t overdue;
};

static_assert(sizeof(struct jaccl_record) == 40, "records are part of the wire protocol");

// A rank's last calls. The first wire's lock guards it.
struct jaccl_history {
    uint64_t count;
    struct jaccl_record records[JACCL_RECENT_CALLS];
};

static inline unsigned jaccl_history_length(const struct jaccl_history *history) {
    return history->count < JACCL_RECENT_CALLS ? (unsigned)history->count : JACCL_RECENT_CALLS;
}

// The latest call has age 0.
static inline const struct jaccl_record *jaccl_history_at(const struct jaccl_history *history,
                                                          unsigned age) {
    return &history->records[(history->count - 1 - age) % JACCL_RECENT_CALLS];
}

struct jaccl_record jaccl_record_of_call(const struct jaccl_call *call);

// The call that a peer's frame belongs to. `receiver` is this world rank.
struct jaccl_record jaccl_record_of_frame(const struct jaccl_header *header, uint64_t group,
                                          unsigned receiver);

// Whether the calls of two ranks belong to streams that feed each other.
bool jaccl_records_share_stream(unsigned rank, const struct jaccl_record *record,
                                unsigned other_rank, const struct jaccl_record *other);

// If the two are the same call of a stream, and differ, describes that and returns true.
bool jaccl_records_disagree(unsigned rank, const struct jaccl_record *record, unsigned other_rank,
                            const struct jaccl_record *other, struct jaccl_failure *failure);

struct jaccl_record_text {
    char text[JACCL_RECORD_TEXT_BYTES];
};

// Such as "all_reduce(sum) of 1024 float32 (collective 7)".
struct jaccl_record_text jaccl_record_describe(const struct jaccl_record *record);

#endif
