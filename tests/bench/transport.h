/* A way to pass a number between two processes, in both directions. A process opens each transport at most once. */
#pragma once

#include "tests/bench/bench.h"

#define CHANNEL_OPTIONS(...) (&(gpupool_channel_options){.struct_size = sizeof(gpupool_channel_options), __VA_ARGS__})

enum {
    FRAME_4K = 3840 * 2160 * 4
};

struct transport_setup {
    unsigned side; /* 0 or 1 */
    size_t size;   /* of a message, whose first eight bytes are the number */
    bool sleeping; /* otherwise a receive polls */
};

struct transport {
    void (*open)(struct transport_setup setup); /* returns once the other side has opened it too */
    void (*send)(uint64_t number);
    uint64_t (*receive)(void);
};

/* These are only defined if iceoryx is installed. Its daemon runs from the first call to the second. */
extern const struct transport iceoryx_transport __attribute__((weak));
pid_t roudi_start(void) __attribute__((weak));
void roudi_stop(pid_t roudi) __attribute__((weak));
