/* A stream is a handle on a queue, whose work goes into a graph instead while it is being captured. */
#ifndef FAKECUDA_STREAM_H
#define FAKECUDA_STREAM_H

#include "tests/fakecuda/queue.h"

struct stream {
    struct queue *queue;
    uint64_t handle, id;
    uint64_t thread; /* nonzero for a per-thread default stream */
    int priority;    /* only remembered */
    struct capture *capture;
    struct stream *next_in_capture;
};

extern _Thread_local bool in_per_thread_form;

/* Defines a _ptsz or _ptds form, which makes `call` with a NULL stream meaning the thread's own. */
#define PER_THREAD(symbol, call, ...)                                                                                  \
    EXPORT(symbol, __VA_ARGS__)                                                                                        \
    {                                                                                                                  \
        in_per_thread_form = true;                                                                                     \
        CUresult result = call;                                                                                        \
        in_per_thread_form = false;                                                                                    \
        return result;                                                                                                 \
    }

uint64_t thread_number(void); /* never reused */
CUresult stream_find(CUstream handle, struct stream **out);
/* As stream_find, for a call that queues work or waits: that can fail, and spoil a capture. */
CUresult stream_use(CUstream handle, struct stream **out);
CUresult stream_submit(struct stream *stream, const struct operation *model, const void *data);
CUresult stream_finish(struct stream *stream);
void stream_free_all_of(struct context *context);

#endif
