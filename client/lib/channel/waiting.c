#include "client/lib/channel/waiting.h"

enum {
    PAUSES_PER_ROUND = 64 /* of polling, which ends with a thorough attempt and a look at the clock */
};

/* *now follows the clock from round to round. */
static int poll_until(struct party *party, const struct goal *goal, uint64_t end, uint64_t *now)
{
    do {
        for (unsigned paused = 0; paused < PAUSES_PER_ROUND;) {
            paused += goal->linger(party, PAUSES_PER_ROUND - paused);
            int rc = goal->attempt(party, goal->arg, paused >= PAUSES_PER_ROUND);
            if (rc != NOT_YET)
                return rc;
        }
        if (wait_is_interrupted(party->pool, thread_error()))
            return GPUPOOL_E_INTERRUPTED;
    } while ((*now = now_ns()) < end);
    return NOT_YET;
}

/* The flag goes up before the last look, and a peer looks at it after its news, so one of the two sees the other. */
static int sleep_until(struct party *party, const struct goal *goal, uint64_t deadline)
{
    int rc;

    do {
        uint32_t flags = atomic_fetch_or(goal->sleepers, goal->flag) | goal->flag;
        rc = goal->attempt(party, goal->arg, true);
        uint64_t left = excess(deadline, now_ns());
        if (rc != NOT_YET || left == 0)
            break;
        if (wait_is_interrupted(party->pool, thread_error())) {
            rc = GPUPOOL_E_INTERRUPTED;
            break;
        }
        futex_sleep(goal->sleepers, flags, min_u64(left, WAIT_SLICE_NS));
        rc = goal->attempt(party, goal->arg, false);
    } while (rc == NOT_YET);

    if (atomic_load_explicit(goal->sleepers, memory_order_relaxed) & goal->flag)
        atomic_fetch_and(goal->sleepers, ~goal->flag);
    return rc;
}

int party_wait(struct party *party, const struct goal *goal, int timeout_ms)
{
    if (timeout_ms == 0)
        return goal->attempt(party, goal->arg, true);

    uint64_t now = now_ns();
    uint64_t deadline = timeout_ms < 0 ? NEVER : now + (uint64_t)timeout_ms * NS_PER_MS;

    /* On a busy channel no wait lasts long enough to sleep. */
    if (wait_has_interrupt(party->pool)) {
        int rc = goal->attempt(party, goal->arg, true);
        if (rc != NOT_YET)
            return rc;
        if (wait_is_interrupted(party->pool, thread_error()))
            return GPUPOOL_E_INTERRUPTED;
    }
    struct polling *polling = &party->polling;
    if (!(party->wait_flags & GPUPOOL_WAIT_CONTINUED))
        polling_begin(polling, now);
    if (now < polling->until) {
        int rc = poll_until(party, goal, min_u64(polling->until, deadline), &now);
        polling_note_poll(polling, now, rc != NOT_YET);
        if (rc != NOT_YET)
            return rc;
    }
    int rc = sleep_until(party, goal, deadline);
    if (polling->until == 0 && polling->adaptive)
        polling_note_gap(polling, now_ns());
    return rc;
}
