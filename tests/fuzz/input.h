// A fuzzer's input, read as a program of choices. Past its end it is all zeros.
#ifndef JACCL_TESTS_FUZZ_INPUT_H
#define JACCL_TESTS_FUZZ_INPUT_H

#include <stdint.h>
#include <string.h>

struct input {
    const uint8_t *data;
    size_t left;
};

static inline void take_bytes(struct input *input, void *target, size_t bytes) {
    size_t taken = bytes < input->left ? bytes : input->left;
    memcpy(target, input->data, taken);
    memset((char *)target + taken, 0, bytes - taken);
    input->data += taken;
    input->left -= taken;
}

// A number below `limit`, from as few bytes as can hold it.
static inline uint32_t choose(struct input *input, uint32_t limit) {
    uint32_t number = 0;
    for (uint32_t range = limit - 1; range != 0; range >>= 8) {
        uint8_t byte = 0;
        take_bytes(input, &byte, 1);
        number = number << 8 | byte;
    }
    return number % limit;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#endif
