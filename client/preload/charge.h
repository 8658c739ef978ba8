/*
 * An allocation is counted before the driver is asked for it, and may have to be tried again:
 *
 *     struct attempt attempt = {.account = account, .bytes = bytes};
 *     while (attempt_next(&attempt))
 *         attempt.result = REAL(cuMemAlloc_v2)(out, size);
 *
 * Afterwards attempt.bytes are counted if, and only if, the result is CUDA_SUCCESS.
 */
#pragma once

#include "client/preload/account.h"

struct attempt {
    struct account *account; /* NULL if account_get() failed, and then the result is out of memory */
    uint64_t bytes;
    struct cache *cache; /* that it comes from, if any */
    uint64_t size;       /* of such an allocation; `bytes` is the part that the cache has no room for */
    CUresult result;

    unsigned n_tries, n_refusals_with_room;
    uint64_t began; /* when it first had to ask the daemon */
};

/* Counts the bytes, asking the daemon and waiting if need be. */
bool account_take(struct account *account, uint64_t bytes);

bool attempt_next_slowly(struct attempt *attempt);

static inline bool attempt_next(struct attempt *attempt)
{
    if (attempt->n_tries == 0 && attempt->account && account_try(attempt->account, attempt->bytes)) {
        attempt->n_tries = 1;
        return true;
    }
    if (attempt->n_tries == 0 || attempt->result != CUDA_SUCCESS)
        return attempt_next_slowly(attempt);
    account_note_peak(attempt->account);
    return false;
}
