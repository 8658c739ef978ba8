/*
 * Channels: named streams of fixed-size cells from producers to consumers, with no copy, no lock and no daemon on the
 * path. A producer brings its own cells: acquire, fill, send. A consumer borrows them: receive, read, release.
 *
 * Either side may open first. A channel exists while it has a party, and a queue also while it has a cell to deliver.
 * Names are those of bundles: another user's channel is "~USER/NAME", and must exist already.
 *
 * A producer or consumer is used by one thread at a time, except that gpupool_release(), gpupool_release_async() and
 * gpupool_requeue() may run on any thread, also while another is in gpupool_receive(). A forked child has neither the
 * queues nor the cells: there, closing does nothing and every other call gives GPUPOOL_E_FORKED.
 *
 * Order. Each producer's cells arrive in the order of its sends, except those that a queue delivers again, which come
 * first. Joined producers take turns, after the cells of those that have left. The first party to name a delivery sets
 * it.
 *
 * The end. The stream ends when every producer has finished, and there have been min_producers. A crash, an abort or a
 * close without a finish leaves a vacancy, which the next producer to join fills, and the stream does not end while
 * there is one. So to replace a producer, end the old one first. A queue with no party and no cell is forgotten, with
 * its counts and its end: a consumer that opens it then waits for a new producer.
 *
 * Deaths. What a dead producer had sent is delivered, and what it was filling is never seen. A dead consumer's cells go
 * back, or in a queue to another consumer, once its process has exited or called exec. Cells keep flowing without a
 * daemon, and under systemd the next one takes the channel over. Otherwise, once a new daemon starts, consumers drain
 * and both sides give GPUPOOL_E_NOT_FOUND: close, and open again. Cells that are shared by IPC handle cannot be joined
 * after any restart, so those that wait in a queue are dropped once their producer, and the consumers that had them
 * mapped, have left.
 *
 * Waiting. By default a wait polls for twice as long as the recent waits took, if that was up to 0.5 ms, and otherwise
 * sleeps at once. A consumer asks the daemon once about each new producer, so a stopped daemon can then make a receive
 * outlast its timeout.
 *
 * Trust. Any party can stall or garble the stream, but cannot make another touch memory out of bounds. Damage that is
 * noticed gives GPUPOOL_E_PROTOCOL until the party is closed. Consumers map cells read-only, unless those are shared by
 * IPC handle.
 */
#ifndef GPUPOOL_CHANNEL_H
#define GPUPOOL_CHANNEL_H

#include <gpupool/context.h>

#ifdef __cplusplus
extern "C" {
#endif

#define GPUPOOL_MAX_PRODUCERS 64 /* of a channel, counting those that have left cells behind */
#define GPUPOOL_MAX_CONSUMERS 32
#define GPUPOOL_MAX_CELLS 4096   /* of a producer */
#define GPUPOOL_MAX_DELIVERIES 3 /* of a queue's cell; if the last fails too, the cell is dropped */
#define GPUPOOL_CELL_ALIGNMENT 512
#define GPUPOOL_CELL_META_SIZE 256
#define GPUPOOL_MAX_REASON 4000 /* bytes of an abort's reason that are kept */

typedef struct gpupool_producer gpupool_producer;
typedef struct gpupool_consumer gpupool_consumer;

typedef enum gpupool_delivery {
    GPUPOOL_DELIVERY_DEFAULT = 0,   /* what the channel has; broadcast if its first producer finds nothing chosen */
    GPUPOOL_DELIVERY_BROADCAST = 1, /* every consumer gets every cell that is sent while it is joined */
    GPUPOOL_DELIVERY_QUEUE = 2,     /* one consumer gets each cell, and another does if that one dies with it */
} gpupool_delivery;

/* Each side ignores the other's fields, so one struct can serve both. */
typedef struct gpupool_channel_options {
    size_t struct_size;
    const char *group;         /* a group's name or number; default: the owner's own. Only the owner sets these two. */
    unsigned mode;             /* as for a file: read to consume, write to produce; default 0600 */
    gpupool_delivery delivery; /* a join that contradicts the channel's is refused */
    int pinned;                /* page-lock host cells in this process, for asynchronous copies; needs a GPU */
    int spin_us;               /* how long a wait polls before it sleeps; -1: never; default: as long as pays */

    /* Producers. */
    unsigned min_consumers;  /* the stream starts, and the first acquire returns, once this many have joined */
    unsigned keep_consumers; /* every acquire waits until this many are joined, not counting `latest` ones */

    /* Consumers. */
    int latest;             /* skip to each producer's newest cell, and never hold a producer back */
    unsigned max_held;      /* cells held at once; default: 1 if `latest`, else no limit */
    unsigned min_producers; /* the stream ends only after this many have finished; default 1 */
    uint32_t padding;       /* zero */
} gpupool_channel_options;

/*
 * A plain value, which may be copied whole. Change only `size` and `meta`, and only between acquire and send. The calls
 * in <gpupool/record.h> give it a type and a shape, or fields.
 */
typedef struct gpupool_cell {
    void *data;           /* read-only to consumers; the same for this index as long as its producer is joined */
    size_t size;          /* bytes in use; acquire sets it to the capacity */
    size_t capacity;      /* the producer's cell_size */
    int device;           /* this process's CUDA ordinal, or GPUPOOL_HOST */
    unsigned index;       /* among its producer's cells */
    uint64_t producer_id; /* never reused, so a restarted producer has a new one */
    uint64_t sequence;    /* counts its producer's sends from 0; set by send and by receive */
    uint64_t missed;      /* how many of its producer's cells were skipped to get to this one; 0 unless `latest` */
    __extension__ union {
        uint64_t deliveries; /* in a queue, how often it has been received, this time included; else 0 */
        uint64_t reserved[5];
    };
    unsigned char meta[GPUPOOL_CELL_META_SIZE]; /* yours; 8-byte aligned; zeroed by acquire, copied by send */
} gpupool_cell;

/* ---- Producers ---- */

/*
 * Allocates `cells` cells of `cell_size` bytes each, all zero, and joins the channel.
 *
 * They take at least 2 MiB of the user's quota, also while they wait in a queue after the producer has gone. The
 * channel and each party count as one object.
 */
GPUPOOL_API gpupool_status gpupool_producer_open(gpupool *pool, const char *name, int device, size_t cell_size,
                                                 unsigned cells, const gpupool_channel_options *options,
                                                 gpupool_producer **out);

/* A free cell, with its old contents. After GPUPOOL_E_TIMEOUT, gpupool_last_error() names who holds the cells. */
GPUPOOL_API gpupool_status gpupool_acquire(gpupool_producer *producer, int timeout_ms, gpupool_cell *out);

/* For a GPU cell, first waits for the default stream. Never waits for a consumer. On failure the cell stays yours. */
GPUPOOL_API gpupool_status gpupool_send(gpupool_producer *producer, gpupool_cell *cell);

/*
 * Returns at once; consumers see the cell when the work queued on `stream` so far has finished. Cells arrive in the
 * order of the send calls. For a host cell the stream is one of the current GPU's, and NULL means no stream at all
 * unless the producer is `pinned`.
 *
 * It is refused during a graph capture. If the work faults, neither this cell nor any later one is delivered, and the
 * producer gives GPUPOOL_E_DRIVER.
 */
GPUPOOL_API gpupool_status gpupool_send_async(gpupool_producer *producer, gpupool_cell *cell, gpupool_stream stream);

/* Gives an acquired cell back unsent. Does not wait for GPU work: the next acquire may return the same cell. */
GPUPOOL_API gpupool_status gpupool_discard(gpupool_producer *producer, gpupool_cell *cell);

/*
 * Waits for the asynchronous sends and for min_consumers. Then marks the end of this producer's stream: it may close or
 * exit at once, and acquire and send give GPUPOOL_E_CLOSED. After a timeout nothing is marked, and the call may be
 * repeated.
 */
GPUPOOL_API gpupool_status gpupool_producer_finish(gpupool_producer *producer, int timeout_ms);

/*
 * Ends the stream as a failure: consumers drain what has been sent, and then get GPUPOOL_E_ABORTED with the reason,
 * even if other producers go on. It waits for the asynchronous sends, and for nothing else. Afterwards the producer may
 * close or exit at once, and acquire, send and finish give GPUPOOL_E_CLOSED, as does an abort after a finish. A second
 * abort does nothing. A reason that is too long is cut.
 *
 * Close a consumer that has got the abort, since it still holds other producers back. One that joins later gets it too,
 * once no producer is running, unless another has joined since. A queue keeps its unfinished cells for the next
 * consumers.
 */
GPUPOOL_API gpupool_status gpupool_producer_abort(gpupool_producer *producer, const char *reason);

/* Waits until every cell that was sent has been released or dropped. It may come before or after the finish. */
GPUPOOL_API gpupool_status gpupool_producer_drain(gpupool_producer *producer, int timeout_ms);

/*
 * The sequence numbers of all of this producer's cells that a queue has dropped so far. Later calls only add to the
 * end. The array belongs to the producer, and is valid until the next call on it.
 */
GPUPOOL_API gpupool_status gpupool_producer_dropped(gpupool_producer *producer, const uint64_t **sequences,
                                                    size_t *count);

/*
 * An eventfd for poll, epoll or asyncio. After an acquire, a finish or a drain has timed out, it becomes readable when
 * that may be worth repeating. Read its 8 bytes, and then repeat each call that you wait for, with a timeout of 0. It
 * begins readable. The producer owns it, and has a thread for it from the first call on.
 */
GPUPOOL_API gpupool_status gpupool_producer_fd(gpupool_producer *producer, int *out);

/* Describes the cell with this index without acquiring it, so that an encoder can register every cell up front. */
GPUPOOL_API gpupool_status gpupool_producer_cell(gpupool_producer *producer, unsigned index, gpupool_cell *out);

/*
 * Waits for this process's GPU work, leaves, and unmaps the cells: no `data` pointer may be used afterwards. Consumers
 * still get what was sent. Without a finish this is not the end of the stream. Accepts NULL.
 */
GPUPOOL_API void gpupool_producer_close(gpupool_producer *producer);

/* ---- Consumers ---- */

/*
 * A `latest` join is refused with GPUPOOL_E_LIMIT if such consumers could then hold all of some producer's cells.
 *
 * A queue has no `latest` consumers. A departed producer's last cell is kept for them only until another producer asks
 * to join. One that pauses keeps the memory of a producer whose cell it holds, and also that of the others that it was
 * receiving from, if its process is stopped or their cells are pinned or shared by IPC handle. With `pinned`, cells
 * stay pageable on a GPU that cannot pin read-only memory.
 */
GPUPOOL_API gpupool_status gpupool_consumer_open(gpupool *pool, const char *name,
                                                 const gpupool_channel_options *options, gpupool_consumer **out);

/*
 * The next cell, which stays valid and unchanged until it is released, whatever becomes of its producer. Gives
 * GPUPOOL_E_CLOSED when the stream has ended and is drained, or GPUPOOL_E_ABORTED from then on if a producer aborted
 * it. A consumer that holds max_held cells waits for a release that is under way, and gets GPUPOOL_E_LIMIT if there is
 * none.
 *
 * A queue is not drained while another consumer holds a cell, since that may come back. But consumers that hold cells
 * and have both found nothing more to receive do not wait for each other.
 *
 * A receive unmaps the cells of a producer that has left. If they are pinned or shared by IPC handle, that waits for
 * the whole CUDA context, and does not belong in a graph capture.
 */
GPUPOOL_API gpupool_status gpupool_receive(gpupool_consumer *consumer, int timeout_ms, gpupool_cell *out);

/* After GPUPOOL_E_ABORTED, the producer's reason as raw text, which lasts as long as the consumer. Else NULL. */
GPUPOOL_API const char *gpupool_consumer_abort_reason(const gpupool_consumer *consumer);

/* In any order. For a GPU cell, first waits for the default stream. A second release gives GPUPOOL_E_INVALID. */
GPUPOOL_API gpupool_status gpupool_release(gpupool_consumer *consumer, gpupool_cell *cell);

/*
 * Returns at once; the cell goes back when the work queued on `stream` so far has finished. If that work faults, the
 * cell is requeued. See send_async.
 */
GPUPOOL_API gpupool_status gpupool_release_async(gpupool_consumer *consumer, gpupool_cell *cell, gpupool_stream stream);

/*
 * In place of a release, for a cell that could not be processed. A queue delivers it again, to this consumer or
 * another, or drops it if that was its last delivery. With broadcast this is a plain release.
 */
GPUPOOL_API gpupool_status gpupool_requeue(gpupool_consumer *consumer, gpupool_cell *cell);

/*
 * For a queue's consumer that keeps cells past the end of its work, and may wait for its peers meanwhile: until it
 * receives another, they get the end of the stream without waiting for the cells that it holds.
 */
GPUPOOL_API gpupool_status gpupool_consumer_done(gpupool_consumer *consumer);

/*
 * A descriptor for poll, epoll or asyncio. It is readable from when a receive may have something to say until a receive
 * gives GPUPOOL_E_TIMEOUT, so receive with a timeout of 0 until then. The consumer owns it: do not read or close it.
 */
GPUPOOL_API gpupool_status gpupool_consumer_fd(gpupool_consumer *consumer, int *out);

/*
 * Stops receiving, for a caller that cannot close yet because it still uses some cells. Those stay valid until they are
 * released; nothing else holds a producer back, and receive gives GPUPOOL_E_CLOSED. No release may run meanwhile.
 */
GPUPOOL_API gpupool_status gpupool_consumer_stop(gpupool_consumer *consumer);

/*
 * Waits for this process's GPU work, releases every cell, and unmaps them: no `data` pointer may be used afterwards. No
 * other call on the consumer may be in progress. Accepts NULL.
 *
 * A released cell counts as processed, so first requeue any that is not. The cells are requeued instead if the GPU work
 * has failed, and if the context is disconnected or the process ends without this call.
 */
GPUPOOL_API void gpupool_consumer_close(gpupool_consumer *consumer);

/* ---- Listing. The counts are read while cells flow, so they need not add up exactly. ---- */

typedef enum gpupool_party_state {
    GPUPOOL_PARTY_JOINED = 0,
    GPUPOOL_PARTY_FINISHED = 1, /* a producer that has finished, or a consumer that has stopped */
    GPUPOOL_PARTY_LEFT = 2,     /* a producer that has closed or died, and whose cells are still wanted */
} gpupool_party_state;

/* Of a queue, or of one of its producers. All zero otherwise. */
typedef struct gpupool_queue_counts {
    uint64_t waiting;    /* cells that wait for a consumer */
    uint64_t deliveries; /* the most that any cell in flight has had */
    uint64_t requeued;   /* how often a cell has gone back to wait again */
    uint64_t dropped;
} gpupool_queue_counts;

typedef struct gpupool_party_info {
    uint64_t id;       /* a producer's is its cells' producer_id */
    const char *label; /* of its context: raw text */
    uint32_t pid;      /* in the daemon's pid namespace */
    uint32_t uid;
    gpupool_party_state state;
    unsigned in_flight; /* a producer's cells that are sent and not back; those that a consumer holds or is owed */

    /* Producers. */
    const char *device; /* "host" or "cuda:N", as the daemon numbers its GPUs; "" for a consumer */
    uint64_t cell_size;
    uint64_t bytes; /* reserved for its cells */
    uint64_t sent;
    unsigned cells;

    /* Consumers. */
    int latest;
    uint64_t received;
    uint64_t skipped;

    __extension__ union {
        gpupool_queue_counts queue; /* a producer's */
        uint64_t reserved[4];
    };
} gpupool_party_info;

typedef struct gpupool_channel_info {
    const char *name; /* without "~USER/" */
    uint32_t uid;     /* the owner */
    uint32_t gid;
    unsigned mode;
    gpupool_delivery delivery; /* GPUPOOL_DELIVERY_DEFAULT while nobody has chosen */
    uint64_t bytes;
    uint64_t cells;
    uint64_t in_flight;
    uint64_t sent; /* these two include parties that are gone */
    uint64_t skipped;
    const gpupool_party_info *producers;
    size_t n_producers;
    const gpupool_party_info *consumers;
    size_t n_consumers;
    __extension__ union {
        gpupool_queue_counts queue; /* `requeued` and `dropped` include producers that are gone */
        uint64_t reserved[4];
    };
} gpupool_channel_info;

/*
 * The channels that this user may see, sorted by owner and name; or only `name` if that is not NULL, which gives
 * GPUPOOL_E_NOT_FOUND if there is none. Free *out, and with it all that it points to, with gpupool_channel_list_free().
 */
GPUPOOL_API gpupool_status gpupool_channel_list(gpupool *pool, const char *name, gpupool_channel_info **out,
                                                size_t *count);
GPUPOOL_API void gpupool_channel_list_free(gpupool_channel_info *list); /* accepts NULL */

/*
 * Removes a queue that is kept only for its waiting cells, and those with it. That takes write permission. Gives
 * GPUPOOL_E_DENIED while the channel has a party.
 */
GPUPOOL_API gpupool_status gpupool_channel_remove(gpupool *pool, const char *name);

#ifdef __cplusplus
}
#endif

#endif
