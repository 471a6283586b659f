// Fuzzes a link's receiver: both ends send and receive as the input says, which also damages what
// travels between them.
#include <stdlib.h>

#include "base/memory.h"
#include "fuzz/link_pair.h"
#include "support/check.h"

enum {
    MAX_BURST = 40,
    PATTERN_SHIFTS = 251,
    // Bounds the time that one input takes.
    BUDGET_BYTES = 6 * 1024 * 1024,
};

struct trial {
    struct jaccl_link *ends[2];
    uint32_t sent[2];
    uint32_t received[2];
    uint32_t latest_length[2];
    size_t spent_bytes;
    enum harm harm;
};

static const uint8_t *payload_of(uint32_t number) {
    static uint8_t pattern[PATTERN_SHIFTS + JACCL_MAX_TCP_PAYLOAD_BYTES];
    if (pattern[1] == 0) {
        for (size_t index = 0; index < sizeof pattern; index++) {
            pattern[index] = (uint8_t)(index % PATTERN_SHIFTS);
        }
    }
    return pattern + number % PATTERN_SHIFTS;
}

static void send_frames(struct trial *trial, unsigned side, struct input *input) {
    struct jaccl_link *link = trial->ends[side];
    uint32_t length = choose(input, longest_payload + 1);
    length >>= choose(input, 16);
    trial->latest_length[side] = length;
    bool urgent = choose(input, 8) == 0 && length <= JACCL_MAX_URGENT_BYTES;
    for (uint32_t count = choose(input, MAX_BURST); count > 0; count--) {
        if (trial->spent_bytes > BUDGET_BYTES ||
            link->operations->reserve(link, length, urgent) == NULL) {
            return;
        }
        struct jaccl_header header = {.call = trial->sent[side]++, .length = length};
        header.signature.bytes = length;
        link->operations->commit(link, &header, payload_of(header.call));
        trial->spent_bytes += length + 4096;
    }
}

static bool receive_frame(struct trial *trial, unsigned side) {
    static uint8_t copy[JACCL_MAX_TCP_PAYLOAD_BYTES];
    struct jaccl_link *link = trial->ends[side];
    // A frame of the latest length is expected, in a place that lasts no longer than this attempt.
    uint32_t length = trial->latest_length[1 - side];
    struct jaccl_expected_frame expected = {
        .header = {.signature.bytes = length, .call = trial->received[side], .length = length},
        .place = malloc(length),
    };
    struct jaccl_header header;
    link->expected = &expected;
    const void *payload = link->operations->peek(link, &header);
    link->expected = NULL;
    if (payload == NULL) {
        CHECK(trial->harm != HARM_NONE || link->failure.status == JACCL_OK, "%s",
              link->failure.message);
        free(expected.place);
        return false;
    }
    CHECK(header.length <= longest_payload && (uintptr_t)payload % 16 == 0, "%u", header.length);
    memcpy(copy, payload, header.length);
    uint32_t number = trial->received[side]++;
    bool exact = header.call == number && header.length == header.signature.bytes &&
                 memcmp(copy, payload_of(number), header.length) == 0;
    CHECK(exact || trial->harm == HARM_FORGERY, "frame %u is wrong", number);
    link->operations->release(link);
    free(expected.place);
    return true;
}

static void act(struct trial *trial, struct input *input) {
    unsigned side = choose(input, 2);
    switch (choose(input, 4)) {
    case 0:
        send_frames(trial, side, input);
        break;
    case 1:
        for (uint32_t count = choose(input, 256); count > 0 && receive_frame(trial, side);) {
            count--;
        }
        break;
    case 2:
        (void)trial->ends[side]->operations->pump(trial->ends[side], choose(input, 2));
        break;
    default: {
        enum harm harm = interfere(input, trial->ends, side);
        trial->harm = harm > trial->harm ? harm : trial->harm;
    }
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct input input = {data, size};
    struct trial trial = {0};
    open_pair(trial.ends);
    while (input.left > 0) {
        act(&trial, &input);
    }
    for (unsigned side = 0; side < 2; side++) {
        while (receive_frame(&trial, side)) {
        }
    }
    for (unsigned side = 0; side < 2; side++) {
        trial.ends[side]->operations->close(trial.ends[side]);
    }
    CHECK(jaccl_memory_held() == 0, "%ld allocations are left", jaccl_memory_held());
    return 0;
}
