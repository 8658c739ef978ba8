/*
 * This folder answers one question: has everyone who might still use some memory passed this point? It has the only
 * code that waits for the program's GPU work.
 *
 *   order.h      which streams a call comes after, and waiting for them
 *   timeline.h   points in a stream's work, marked with events
 *   barrier.h    the wait for every stream, which only a call of the program's may make
 *   mark.h       waits that a binding can leave and take up again
 *   deferral.h   what waits for the next barrier
 *   children.h   forked children, which keep the host memory that they inherited
 */
#pragma once

#include "common/list.h"

/* Something to do once a point has been passed. Its owner embeds it in a larger struct. */
struct waiter {
    struct list link;
    void (*done)(struct waiter *waiter); /* runs once, on any thread, and never waits; it may free the waiter */
    struct device *device;
    uint64_t size;           /* of the memory that it keeps from being used */
    bool in_created_context; /* the memory was used in a context from cuCtxCreate */
    uint64_t deferred_at;    /* deferral.c's: a moment */

    /* children.c's */
    uint32_t first_child, last_child; /* those that may have the memory; it is the first that is being waited for */
    struct list followers;
};

static inline void waiters_finish(struct list *waiters)
{
    while (!list_is_empty(waiters)) {
        struct waiter *waiter = list_pop(waiters, struct waiter, link);

        waiter->done(waiter);
    }
}
