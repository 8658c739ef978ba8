#include "client/lib/fence/mark.h"

#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

#define SLICE_NS (20 * NS_PER_MS)
/* The driver's own wait spins too. After this, a sleep adds at most a small part of the time so far. */
#define SPIN_NS (5 * NS_PER_MS)
#define LONGEST_SLEEP_NS NS_PER_MS
enum {
    SLEEP_DIVISOR = 64
};

static _Atomic uint64_t last_moment;
static _Thread_local struct {
    gpupool_mark **mark;
    bool in_slices;
} this_call;

uint64_t moment_now(void)
{
    return ++last_moment;
}

uint64_t gpupool_moment(void)
{
    return moment_now();
}

void gpupool_keep_mark(gpupool_mark **mark, int in_slices)
{
    this_call.mark = mark;
    this_call.in_slices = mark && in_slices;
}

bool marks_are_polled(void)
{
    return this_call.in_slices;
}

struct gpupool_mark *mark_find(bool is_barrier, uint64_t moment)
{
    struct gpupool_mark *mark = this_call.mark ? *this_call.mark : NULL;

    return mark && mark->is_barrier == is_barrier && mark->moment > moment ? mark : NULL;
}

struct gpupool_mark *mark_renew(bool is_barrier, unsigned capacity)
{
    if (!this_call.mark)
        return NULL;
    gpupool_mark_free(*this_call.mark);
    struct gpupool_mark *mark = *this_call.mark = calloc(1, sizeof(*mark) + capacity * sizeof(mark->events[0]));
    if (mark) {
        mark->moment = moment_now();
        mark->is_barrier = is_barrier;
        mark->made_ns = now_ns();
    }
    return mark;
}

void gpupool_mark_free(gpupool_mark *mark)
{
    for (unsigned i = 0; mark && i < mark->n_events; i++)
        if (mark->events[i].handle)
            mark->events[i].context.gpu->ops->event_destroy(&mark->events[i]);
    free(mark);
}

void mark_add_stream(struct gpupool_mark *mark, const struct gpu_stream *stream)
{
    struct error ignored;

    mark->has_gaps |= stream->context.gpu->ops->event_record(&mark->events[mark->n_events++], stream, &ignored) != 0;
}

/* An older driver has no event for a whole context. The default stream's covers all but the non-blocking streams. */
void mark_add_context(struct gpupool_mark *mark, const struct gpu_context *context)
{
    struct error ignored;

    if (context->gpu->records_all) {
        mark->has_gaps |= context->gpu->ops->event_record_all(&mark->events[mark->n_events++], context, &ignored) != 0;
    } else {
        mark_add_stream(mark, &(struct gpu_stream){.context = *context});
        mark->has_gaps = true;
    }
}

/* An event that fails counts as passed: the wait that follows tells the caller what is wrong. */
static bool has_passed(struct gpupool_mark *mark)
{
    struct error ignored;

    for (bool done = true; mark->n_passed < mark->n_events; mark->n_passed++) {
        const struct gpu_event *event = &mark->events[mark->n_passed];

        if (event->handle && event->context.gpu->ops->event_query(event, &done, &ignored) != 0)
            mark->has_gaps = true;
        else if (event->handle && !done)
            return false;
    }
    return true;
}

int mark_wait(struct gpupool_mark *mark, struct error *err)
{
    for (uint64_t deadline = now_ns() + SLICE_NS; !has_passed(mark);) {
        uint64_t now = now_ns(), waited = now - mark->made_ns;
        struct timespec pause = timespec_from_ns(min_u64(waited / SLEEP_DIVISOR, LONGEST_SLEEP_NS));

        if (now >= deadline)
            return error_set(err, GPUPOOL_E_INTERRUPTED, "the GPU has not finished its work yet");
        if (waited < SPIN_NS)
            sched_yield();
        else
            nanosleep(&pause, NULL);
    }
    return 0;
}

int gpupool_mark_is_pending(const gpupool_mark *mark)
{
    return mark && mark->n_passed < mark->n_events;
}

void gpupool_mark_poll(gpupool_mark *mark)
{
    struct error ignored;

    if (mark)
        mark_wait(mark, &ignored);
}
