/* A device's identity, which unlike an ordinal is the same in every process. All zero is the host. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

struct uuid {
    uint8_t bytes[16];
};

static inline bool uuid_equal(const struct uuid *a, const struct uuid *b)
{
    return memcmp(a, b, sizeof(*a)) == 0;
}

static inline bool uuid_is_host(const struct uuid *uuid)
{
    return uuid_equal(uuid, &(struct uuid){0});
}
