/* How a party waits: it polls for a moment, and then sleeps on a flag in shared memory, which its peers clear. */
#pragma once

#include <gpupool/binding.h>

#include "client/lib/channel/party.h"

enum {
    NOT_YET = -1
};

struct goal {
    /* Returns a status, or NOT_YET. Unless `thorough`, it may leave out the checks that seldom end a wait. */
    int (*attempt)(struct party *party, void *arg, bool thorough);
    void *arg;
    _Atomic uint32_t *sleepers;
    uint32_t flag;
    unsigned pauses; /* of the CPU, before each look while polling; from 1 to 64 */
};

/* Returns what an attempt did, GPUPOOL_E_INTERRUPTED, or NOT_YET once the time is up and a thorough one has failed. */
int party_wait(struct party *party, const struct goal *goal, int timeout_ms);

static inline bool party_is_glancing(const struct party *party, int timeout_ms)
{
    return timeout_ms == 0 && (party->wait_flags & GPUPOOL_WAIT_GLANCE);
}
