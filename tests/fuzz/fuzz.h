/* libFuzzer's interface, and the mutator for inputs that are recordings (tests/compat/recording.proto). */
#pragma once

#include "tests/compat/recording.h"

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed);
size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t max_size);

enum aim {
    AIM_AT_DAEMON,  /* requests, their descriptors, and writes to shared memory */
    AIM_AT_LIBRARY, /* replies, events and their descriptors */
    AIM_AT_RESTART, /* the descriptor store */
};

/* Changes fields rather than bytes, most of the time, so that an input gets past protobuf-c and into our own checks. */
size_t recording_mutate(enum aim aim, uint8_t *data, size_t size, size_t max_size, unsigned seed);
