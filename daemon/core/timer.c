#include "daemon/core/core.h"

void timer_set(struct event *timer, uint64_t deadline)
{
    if (deadline == NEVER) {
        evtimer_del(timer);
        return;
    }
    struct timespec left = timespec_from_ns(round_up(excess(deadline, now_ns()), 1000));
    /* Without heap for the timer it fires at once, which its owner must bear anyway. Never would be a hang. */
    if (evtimer_add(timer, (&(struct timeval){.tv_sec = left.tv_sec, .tv_usec = left.tv_nsec / 1000})) < 0)
        event_active(timer, EV_TIMEOUT, 0);
}

void timer_free(struct event *timer)
{
    if (timer)
        event_free(timer);
}
