/*
 * A wait for a channel's peer goes in slices, which costs a busy channel nothing. Between slices, signal handlers run,
 * other threads may use or close the party, and GPU cells that they have dropped go back.
 */
#include "client/python/core/channel.h"

enum {
    LONGEST_SLICE_MS = 50
};

/* The library's sentence speaks of the last slice. */
static void restate_timeout(int last_ms, int timeout_ms)
{
    const char *said = gpupool_last_error();
    char slice[32], restated[1024];

    int length = snprintf(slice, sizeof(slice), " %d ms", last_ms);
    const char *at = strstr(said, slice);
    if (!at)
        return;
    snprintf(restated, sizeof(restated), "%.*s %d ms%s", (int)(at - said), said, timeout_ms, at + length);
    gpupool_set_last_error(restated);
}

static int refuse_closed(void)
{
    gpupool_set_last_error("this end of the channel has been closed");
    return GPUPOOL_E_CLOSED;
}

/* A receive asks the daemon about each new producer. That has no timeout, so only then must signals be relayed. */
static int attempt_locked(struct handle *party, attempt_fn *attempt, int timeout_ms, uint32_t flags, void *arg)
{
    bool is_local = flags & GPUPOOL_WAIT_LOCAL;
    PyThreadState *thread = is_local ? PyEval_SaveThread() : blocking_begin(party->pool);

    handle_lock(party);
    int rc = party->closed ? refuse_closed() : attempt(party, timeout_ms, flags, arg);
    handle_unlock(party);
    if (is_local)
        PyEval_RestoreThread(thread);
    else
        blocking_end(thread, &(int){GPUPOOL_OK});
    return rc;
}

/* A GPU cell that another thread drops goes back only between slices. That adds an eighth to the wait, or 1 ms. */
static int slice_ms(const struct handle *party, uint64_t began)
{
    if (!party->uses_gpu)
        return LONGEST_SLICE_MS;
    return (int)min_u64(max_u64((now_ns() - began) / NS_PER_MS / 8, 1), LONGEST_SLICE_MS);
}

int wait_in_slices(struct handle *party, attempt_fn *attempt, int timeout_ms, void *arg)
{
    uint64_t deadline = deadline_after(timeout_ms), began = party->uses_gpu ? now_ns() : 0;
    uint32_t flags = GPUPOOL_WAIT_LOCAL;

    for (int left_ms = timeout_ms;;) {
        if (deferred_before_using(party) < 0)
            return -1;
        int slice = slice_ms(party, began);
        bool is_last = left_ms >= 0 && left_ms <= slice;
        int rc = attempt_locked(party, attempt, is_last ? left_ms : slice, flags, arg);
        if (rc == 0)
            return 0;
        if (rc == GPUPOOL_E_TIMEOUT && is_last) {
            restate_timeout(left_ms, timeout_ms);
            raise_status(rc);
            return rc;
        }
        if (rc != GPUPOOL_E_TIMEOUT && rc != GPUPOOL_E_INTERRUPTED) {
            raise_status(rc);
            return rc;
        }
        if (PyErr_CheckSignals() < 0)
            return rc;
        flags = rc == GPUPOOL_E_TIMEOUT ? GPUPOOL_WAIT_LOCAL | GPUPOOL_WAIT_CONTINUED : flags & ~GPUPOOL_WAIT_LOCAL;
        left_ms = remaining_ms(deadline);
        left_ms += left_ms == 0 && timeout_ms != 0; /* a poll would not say why it found nothing */
    }
}

/* Taking the GIL back from a busy thread takes milliseconds. But a GPU's cells need the driver, which may block. */
int wait_after_glance(struct handle *party, attempt_fn *attempt, int timeout_ms, void *arg)
{
    if (deferred_before_using(party) < 0)
        return -1;
    if (!party->uses_gpu && !party->closed && handle_try_lock(party)) {
        int rc = attempt(party, 0, GPUPOOL_WAIT_LOCAL | GPUPOOL_WAIT_GLANCE, arg);

        handle_unlock(party);
        if (rc == 0)
            return 0;
    }
    return wait_in_slices(party, attempt, timeout_ms, arg);
}
