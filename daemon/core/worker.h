/* A worker is the thread that makes one device's blocking calls. Tasks run in slices, and take turns. */
#pragma once

#include <event2/event.h>

#include "common/error.h"
#include "common/list.h"

struct worker;

struct task {
    /* On the worker. Does a few milliseconds of work, and says whether that was all. Touches nothing of the core's. */
    bool (*step)(struct task *task);
    /* On the event loop, after the last step. The task may be freed or submitted again here. */
    void (*done)(struct task *task);
    bool background; /* gives way to the other tasks, but shares the time evenly with those that are `lengthy` */
    bool lengthy;    /* may take many seconds in all */
    struct list link;
};

int worker_new(struct event_base *loop, const char *name, struct worker **out, struct error *err);

/* The task must live until its done(). There is no cancelling: set an atomic flag that step() reads. */
void worker_submit(struct worker *worker, struct task *task);

/* Blocks until the worker has no task, running each done(). Says whether there was any. For shutdown. */
bool worker_drain(struct worker *worker);
void worker_free(struct worker *worker); /* accepts NULL */
