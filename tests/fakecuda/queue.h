/*
 * A queue is the work of one stream, and outlives it for as long as there is work or an event refers to it.
 *
 * Nothing runs until it is *wanted*, so a missing synchronisation always shows. Wanted work is run by whichever thread
 * is in the driver; one thread of our own runs host functions, and polls for values. Waiting gives up the driver lock.
 */
#ifndef FAKECUDA_QUEUE_H
#define FAKECUDA_QUEUE_H

#include "tests/fakecuda/operation.h"

enum queue_kind {
    QUEUE_LEGACY,
    QUEUE_BLOCKING,
    QUEUE_NON_BLOCKING
};

struct queue {
    struct context *context;
    enum queue_kind kind;
    unsigned references;
    uint64_t submitted, wanted, done; /* counts of operations */
    size_t backlog_bytes;
    struct operation *first, *last;
    bool is_listed;
    struct queue *next_busy;
};

struct queue *queue_new(struct context *context, enum queue_kind kind);
struct queue *queue_ref(struct queue *queue);
void queue_unref(struct queue *queue); /* accepts NULL */

/* Orders the queue after what the rules of the legacy stream make it wait for. Returns the count that is then due. */
uint64_t queue_mark(struct queue *queue);
void queue_submit(struct queue *queue, struct operation *operation); /* takes it */
void queue_wait_for(struct queue *queue, struct queue *other, uint64_t count);

void queue_hurry(struct queue *queue);
bool queue_poll(struct queue *queue, uint64_t count); /* if it is not done, it may be by the next poll */
void queue_finish(struct queue *queue, uint64_t count);
struct queue *queue_after_all_of(const struct context *context); /* a new one, done when the work so far is */
void queue_finish_all_of(const struct context *context);         /* NULL for every context */
bool queue_any_touches(uint64_t base, uint64_t size);
void queue_hurry_all_that_touch(uint64_t base, uint64_t size);

#endif
