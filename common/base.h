/* Arithmetic and clocks that every part uses. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <time.h>

#define KIB (UINT64_C(1) << 10)
#define MIB (UINT64_C(1) << 20)
#define GIB (UINT64_C(1) << 30)

#define NS_PER_MS UINT64_C(1000000)
#define NS_PER_S UINT64_C(1000000000)
#define NEVER UINT64_MAX /* as a deadline */

#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))
#define container_of(pointer, type, member) ((type *)(void *)((char *)(pointer)-offsetof(type, member)))

static inline uint64_t min_u64(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static inline uint64_t max_u64(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

/* a - b, or 0 if b is larger. */
static inline uint64_t excess(uint64_t a, uint64_t b)
{
    return a > b ? a - b : 0;
}

/* The caller has bounded `value`, so that this cannot wrap. */
static inline uint64_t round_up(uint64_t value, uint64_t unit)
{
    return (value + unit - 1) / unit * unit;
}

static inline uint64_t now_ns(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * NS_PER_S + (uint64_t)now.tv_nsec;
}

/* A negative timeout, or one of centuries, never ends. */
static inline uint64_t deadline_after(int64_t timeout_ms)
{
    return (uint64_t)timeout_ms > INT64_MAX / NS_PER_MS ? NEVER : now_ns() + (uint64_t)timeout_ms * NS_PER_MS;
}

/* The reverse, rounded up: -1 for NEVER, and 0 once it has passed. */
static inline int64_t timeout_until(uint64_t deadline)
{
    return deadline == NEVER ? -1 : (int64_t)(round_up(excess(deadline, now_ns()), NS_PER_MS) / NS_PER_MS);
}

static inline struct timespec timespec_from_ns(uint64_t ns)
{
    return (struct timespec){.tv_sec = (time_t)(ns / NS_PER_S), .tv_nsec = (long)(ns % NS_PER_S)};
}
