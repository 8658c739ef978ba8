/* Counts a handle's wakes by the thread or task that made them, to tell a nested wake from a new one. With the lock. */
#pragma once

#include "client/lib/bundle/residence.h"

/* What a caller's 0 stands for. It is even. */
static inline uint64_t owner_or_thread(uint64_t owner)
{
    return owner != 0 ? owner : (uint64_t)pthread_self() * 2;
}

bool owner_has_wake(const struct residence *residence, uint64_t owner);

/* These count n_wakes too. The second accepts a handle without any wake, and an owner without one. */
void owner_add_wake(struct residence *residence, uint64_t owner);
void owner_end_wake(struct residence *residence, uint64_t owner);
