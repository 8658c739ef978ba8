/*
 * A lock for sections of a few dozen instructions. It costs one atomic operation where a mutex costs two, because
 * nobody is woken: a waiter spins, and then naps, so that a holder of lower priority can finish.
 */
#pragma once

#include <stdatomic.h>

#include "common/base.h"

struct spin {
    atomic_bool held;
};

static inline bool spin_try(struct spin *spin)
{
    return !atomic_exchange_explicit(&spin->held, true, memory_order_acquire);
}

void spin_wait(struct spin *spin);

static inline void spin_lock(struct spin *spin)
{
    if (__builtin_expect(!spin_try(spin), false))
        spin_wait(spin);
}

static inline void spin_unlock(struct spin *spin)
{
    atomic_store_explicit(&spin->held, false, memory_order_release);
}
