// The operations of links/link.h as plain functions, which link_pairs.py calls through ctypes.
#include "links/link.h"

static_assert(sizeof(struct jaccl_header) == 40, "link_pairs.py has this size as HEADER_BYTES");

unsigned end_peer(const struct jaccl_link *link) {
    return link->peer;
}

bool end_needs_pump(const struct jaccl_link *link) {
    return link->needs_pump;
}

void *end_reserve(struct jaccl_link *link, uint32_t length, bool urgent) {
    return link->operations->reserve(link, length, urgent);
}

void end_commit(struct jaccl_link *link, const struct jaccl_header *header, const void *payload) {
    link->operations->commit(link, header, payload);
}

const void *end_peek(struct jaccl_link *link, struct jaccl_header *header) {
    return link->operations->peek(link, header);
}

const void *end_peek_expecting(struct jaccl_link *link, struct jaccl_header *header, void *place) {
    struct jaccl_expected_frame expected = {.header = *header, .place = place};
    link->expected = &expected;
    const void *payload = link->operations->peek(link, header);
    link->expected = NULL;
    return payload;
}

void end_release(struct jaccl_link *link) {
    link->operations->release(link);
}

bool end_pump(struct jaccl_link *link, bool thorough) {
    return link->operations->pump(link, thorough);
}

void *end_share(struct jaccl_link *const *links, unsigned count, uint32_t length) {
    return links[0]->operations->share(links, count, length);
}

const void *end_recall(struct jaccl_link *link, struct jaccl_header *header) {
    return link->operations->recall(link, header);
}

void end_renew(struct jaccl_link *link, struct jaccl_attempt *own,
               const struct jaccl_attempt *heard) {
    link->operations->renew(link, own, heard);
}

bool end_is_plugged(struct jaccl_link *link) {
    return link->operations->is_plugged(link);
}
