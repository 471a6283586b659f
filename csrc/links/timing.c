#include "links/timing.h"

#include "base/platform.h"

// A wait that has lasted this long pauses between tries, as the peer may need its core.
#define SPIN_NS (20 * JACCL_MICROSECOND)
// It also makes the link's slow checks this often.
#define CHECK_EVERY_NS JACCL_MILLISECOND

static bool try_move(struct jaccl_link *link, struct jaccl_move *move, const void *payload) {
    struct jaccl_header header = {.length = (uint32_t)move->length};
    move->tried_ns = jaccl_clock_ns();
    if (move->length >= 0 && link->operations->reserve(link, header.length, false) != NULL) {
        link->operations->commit(link, &header, payload);
    } else if (move->length < 0 && link->operations->peek(link, &header) != NULL) {
        link->operations->release(link);
    } else {
        return false;
    }
    move->done_ns = jaccl_clock_ns();
    return true;
}

bool jaccl_link_time(struct jaccl_link *link, struct jaccl_move *moves, size_t count,
                     const void *payload, uint64_t patience_ns) {
    for (struct jaccl_move *move = moves; move < moves + count; move++) {
        uint64_t start_ns = jaccl_clock_ns();
        uint64_t checked_ns = start_ns;
        while (link->failure.status == JACCL_OK && !try_move(link, move, payload)) {
            bool check_due = move->tried_ns - checked_ns > CHECK_EVERY_NS;
            if (check_due || link->needs_pump) {
                (void)link->operations->pump(link, check_due);
                checked_ns = check_due ? move->tried_ns : checked_ns;
            }
            if (move->tried_ns - start_ns > patience_ns) {
                jaccl_failure_set(&link->failure, JACCL_LINK_FAILED, 0, "nothing moved for %g s",
                                  (double)patience_ns / JACCL_SECOND);
            } else if (move->tried_ns - start_ns > SPIN_NS) {
                jaccl_pause();
            }
        }
    }
    return link->failure.status == JACCL_OK;
}
