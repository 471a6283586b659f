// What links.c needs from the file of the link that it fuzzes.
#ifndef JACCL_TESTS_FUZZ_LINK_PAIR_H
#define JACCL_TESTS_FUZZ_LINK_PAIR_H

#include "fuzz/input.h"
#include "links/link.h"

// A link of this kind must give no payload that is longer.
extern const uint32_t longest_payload;

enum harm {
    HARM_NONE,
    HARM_LOSS,    // frames may stop coming, but none may be wrong
    HARM_FORGERY, // frames may be anything, but must stay within their memory
};

void open_pair(struct jaccl_link *ends[2]);

// Interferes with what is on its way to the end `side`, or with what comes next.
enum harm interfere(struct input *input, struct jaccl_link *ends[2], unsigned side);

#endif
