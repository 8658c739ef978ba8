/*
 * Host memory is shared with a forked child, not copied. So a range that was live at a fork must not be reused until
 * that child, and any that it forks in turn, has exited or called exec.
 *
 * Children are numbered from 1. A range is *stamped* with the number of children so far when it is allocated, so the
 * ones that have it are those with a higher number that were forked before its free.
 */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "client/lib/fence/waiter.h"

struct child_numbers {
    _Atomic uint32_t last;
    _Atomic uint32_t last_living; /* as far as we know; 0 if none is */
};

extern struct child_numbers child_numbers __attribute__((visibility("hidden")));

static inline uint32_t children_stamp(void)
{
    return atomic_load_explicit(&child_numbers.last, memory_order_relaxed);
}

/* A range with at least this stamp has been inherited by no living child. */
static inline uint32_t children_safe_stamp(void)
{
    return atomic_load_explicit(&child_numbers.last_living, memory_order_relaxed);
}

/* What waits for children to end. Children are watched only while there is such a queue. */
struct child_queue {
    pthread_mutex_t lock; /* held while waiters run, so that whoever polls finds their memory free */
    struct list leaders;  /* for each child that is waited for, one waiter; the others are its followers */
    _Atomic size_t count;
};

/* After the handlers of session/fork.h have been installed. False if malloc fails. */
bool child_queue_init(struct child_queue *queue);
void child_queue_deinit(struct child_queue *queue); /* runs the waiters that are left */

/* Runs the waiter once no child has the range that is freed now. That may be at once. */
void child_queue_add(struct child_queue *queue, struct waiter *waiter, uint32_t stamp);
void child_queue_poll(struct child_queue *queue);

/* Finds out which children have ended, with a system call for each. */
void children_look(void);
