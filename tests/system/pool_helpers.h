/* What the tests of the allocator and of tickets have in common. */
#pragma once

#include "tests/support/harness.h"

static inline struct device_stats stats_of(const struct daemon *daemon)
{
    return daemon_stats(daemon, test_device);
}

/* Not filled. */
static inline char *alloc_on(gpupool *pool, size_t size, gpupool_stream stream)
{
    void *memory = NULL;

    assert_ok(gpupool_alloc_async(pool, test_device, size, stream, &memory));
    return memory;
}

static inline bool overlap(const char *a, size_t a_size, const char *b, size_t b_size)
{
    return a < b + b_size && b < a + a_size;
}

static inline gpupool_ticket share_held(gpupool *pool, void *memory, int64_t hold_ms)
{
    gpupool_share_options options = {.struct_size = sizeof(options), .hold_ms = hold_ms};
    gpupool_ticket ticket;

    assert_ok(gpupool_share(pool, memory, &options, &ticket));
    return ticket;
}

static inline gpupool_ticket share(gpupool *pool, void *memory)
{
    return share_held(pool, memory, 0);
}

static inline char *open_ticket(gpupool *pool, gpupool_ticket ticket)
{
    void *memory = NULL;

    assert_ok(gpupool_open(pool, &ticket, &memory, NULL));
    return memory;
}

static inline gpupool_status try_open(gpupool *pool, gpupool_ticket ticket)
{
    void *memory = NULL;

    gpupool_status status = gpupool_open(pool, &ticket, &memory, NULL);
    assert_ok(gpupool_free(pool, memory));
    return status;
}

/* Allocates and fills all that the daemon's cap allows, frees it again, and returns how many pieces that was. */
static inline unsigned overwrite_all(gpupool *pool, size_t piece)
{
    void *pieces[256];
    unsigned count = 0;
    gpupool_status status;

    while ((status = gpupool_alloc(pool, test_device, piece, &pieces[count])) == GPUPOOL_OK) {
        device_fill(test_device, pieces[count], 0xee, piece);
        assert_true(++count < ARRAY_SIZE(pieces));
    }
    assert_status(status, GPUPOOL_E_NO_MEMORY);
    for (unsigned i = 0; i < count; i++)
        assert_ok(gpupool_free(pool, pieces[i]));
    return count;
}

static inline gpupool_stream stream_new(void)
{
    return device_stream_create(test_device, DEVICE_STREAM_NON_BLOCKING);
}
