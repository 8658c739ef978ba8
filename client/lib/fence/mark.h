/*
 * Nothing can end a wait inside the driver. So a binding may ask for *slices*: a wait of its thread's then records
 * events, which are the *mark*, and polls them. If they do not pass within a slice, the call fails without effect. The
 * binding waits for the mark at its leisure and repeats the call, which finds the mark passed. Work that other threads
 * have queued meanwhile does not hold it up.
 */
#pragma once

#include <gpupool/binding.h>

#include "common/backend/gpu.h"

struct gpupool_mark {
    uint64_t moment; /* it comes after the work that was queued before this */
    bool is_barrier; /* else it is of one stream */
    bool has_gaps;   /* the events miss some of the work, or have failed, so a wait in the driver has to follow */
    uint64_t made_ns;
    unsigned n_passed, n_events;
    struct gpu_event events[];
};

/* A number that is higher than all that any thread has been given before. */
uint64_t moment_now(void);

/* Whether this thread's waits go in slices. */
bool marks_are_polled(void);

/* The mark of this thread's call, if it has one of that kind from after `moment`. */
struct gpupool_mark *mark_find(bool is_barrier, uint64_t moment);

/* Gives this thread's call a new mark with room for `capacity` events. NULL if it keeps none, or the heap is full. */
struct gpupool_mark *mark_renew(bool is_barrier, unsigned capacity);

/* Adds the work queued so far on the stream, or on every stream of the context. */
void mark_add_stream(struct gpupool_mark *mark, const struct gpu_stream *stream);
void mark_add_context(struct gpupool_mark *mark, const struct gpu_context *context);

/* Polls for one slice. Gives 0 or GPUPOOL_E_INTERRUPTED. */
int mark_wait(struct gpupool_mark *mark, struct error *err);

static inline bool mark_covers_all(const struct gpupool_mark *mark)
{
    return mark && mark->n_passed == mark->n_events && !mark->has_gaps;
}

/* Whether this thread's call has already waited for all the work that was queued before it began. */
static inline bool mark_shows_all_done(void)
{
    return mark_covers_all(mark_find(true, 0));
}
