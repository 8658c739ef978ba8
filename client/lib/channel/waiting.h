/* How a party waits: it polls for a moment, and then sleeps on a flag in shared memory, which its peers clear. */
#pragma once

#include <gpupool/binding.h>

#include "client/lib/channel/party.h"

enum {
    NOT_YET = -1
};

static inline void cpu_relax(void)
{
#if defined(__x86_64__) || defined(__i386__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

struct goal {
    /* Returns a status, or NOT_YET. Unless `thorough`, it may leave out the checks that seldom end a wait. */
    int (*attempt)(struct party *party, void *arg, bool thorough);
    void *arg;
    _Atomic uint32_t *sleepers;
    uint32_t flag;
    /* While polling, before each attempt. Waits for up to `most` pauses of the CPU. Says about how many, and never 0.
     */
    unsigned (*linger)(struct party *party, unsigned most);
};

/* Returns what an attempt did, GPUPOOL_E_INTERRUPTED, or NOT_YET once the time is up and a thorough one has failed. */
int party_wait(struct party *party, const struct goal *goal, int timeout_ms);

static inline bool party_is_glancing(const struct party *party, int timeout_ms)
{
    return timeout_ms == 0 && (party->wait_flags & GPUPOOL_WAIT_GLANCE);
}
