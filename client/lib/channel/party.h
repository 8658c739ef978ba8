/* What producers and consumers have in common: a port at a channel's hub, and a place in their context. */
#pragma once

#include "client/lib/channel/polling.h"
#include "client/lib/channel/shared.h"
#include "client/lib/fence/order.h"
#include "proto/channel_hub.h"

struct party;

struct cells;

struct party_type {
    void (*close)(struct party *party);
    /* The cells that this one is among, if the user has it from this party; else NULL. */
    const struct cells *(*cells_of)(struct party *party, const gpupool_cell *cell);
    /* On the background thread, after news from the daemon. Returns when it next wants to be called, or NEVER. May be
     * NULL. */
    uint64_t (*tend)(struct party *party);
};

/* The first member of a producer or a consumer, whose memory goes with the last reference. */
struct party {
    gpupool *pool;
    struct hub *hub;
    int bell;
    unsigned port;
    _Atomic int failure; /* a status that every further acquire or receive gives: see party_failure() */
    struct polling polling;
    uint32_t wait_flags; /* see GPUPOOL_WAIT_CONTINUED */

    const struct party_type *type;
    struct shared shared; /* the hub and its annex */
    uint64_t hold;        /* 0 until it has joined */
    uint64_t generation;  /* of the connection that made the hold */
    char name[PROTOCOL_MAX_TEXT + 1];
    struct gpu *pinning;    /* through which host cells are page-locked, or NULL */
    atomic_bool uses_gpu;   /* this process may have GPU work that uses the cells */
    atomic_uint references; /* the user's, the background thread's while it tends, and one for each stream callback */

    pthread_mutex_t callback_lock; /* keeps stream callbacks apart from each other and from closing */
    bool closed;                   /* under that lock: the shared memory is no longer theirs to touch */

    struct list link; /* these two are under the registry's lock */
    uint64_t tend_at;
};

/* The fields of gpupool_cell.reserved, by which a cell that comes back is recognised. */
enum {
    CELL_PARTY = 1, /* the first is `deliveries` */
    CELL_RECEIPT,
    CELL_PORT,
    CELL_RECORD, /* see record_word() */
};

/* A request's terms, with what they point to. */
struct terms {
    Wire__ChannelTerms wire;
    Wire__ChannelName name;
    gpupool_channel_options options;
};

/* Checks the caller's arguments. The result borrows `name`. */
int terms_read(struct terms *out, gpupool *pool, const char *name, const gpupool_channel_options *options,
               struct error *err);
int channel_name_to_wire(gpupool *pool, const char *given, Wire__ChannelName *out, struct error *err);

#define CHANNEL_REQUEST(which, ...)                                                                                    \
    ((Wire__ChannelRequest){.base = PROTOBUF_C_MESSAGE_INIT(&wire__channel_request__descriptor),                       \
                            .body_case = WIRE__CHANNEL_REQUEST__BODY_##which,                                          \
                            __VA_ARGS__})
int channel_call(gpupool *pool, struct call *call, Wire__ChannelRequest *request, struct error *err);

/* For a request whose reply nobody waits for. It is lost if the daemon is away. */
void channel_post(gpupool *pool, Wire__ChannelRequest *request);

/* `party` is zero, and came from calloc(). After a failure of either, close it as usual. */
int party_init(struct party *party, const struct party_type *type, gpupool *pool, const struct terms *terms,
               struct error *err);
/* Sends the request and maps the hub. After a failure there is no call to end; after success, register the party. */
int party_join(struct party *party, struct call *call, Wire__ChannelRequest *request, unsigned n_ports,
               struct error *err);

/* The first step of closing an unregistered party: waits for the GPU work, and shuts callbacks out. Returns the flags
 * for rpc_release(). */
unsigned party_quiesce(struct party *party);
/* The last step. */
void party_leave(struct party *party, unsigned flags);

void party_unref(struct party *party);

/* The order of an asynchronous call for a cell on `cell_gpu`, or on the host. It may have no stream to wait for. */
int party_order(struct party *party, struct gpu *cell_gpu, gpupool_stream stream, struct order *out, struct error *err);

/* Has fn run after the order's work, with a reference to the party, which fn drops. */
int party_after(struct party *party, const struct order *order, void (*fn)(void *arg, bool failed), void *arg,
                struct error *err);

/* Makes the status permanent, unless another is, and wakes the party. On any thread, while the hub is mapped. */
void party_fail(struct party *party, gpupool_status status);

/* Sets this thread's error to that of party->failure. */
int party_failure(const struct party *party);

/* Both of those, for queues that make no sense. */
int party_damaged(struct party *party);

/* Where the reason of the abort with this number goes. NULL if the hub has no annex. */
static inline struct hub_reason *party_reason(const struct party *party, uint32_t number)
{
    struct hub_annex *annex = (struct hub_annex *)party->shared.annex;

    return annex ? &annex->reasons[number % ARRAY_SIZE(annex->reasons)] : NULL;
}

/* What every call checks first. `party` may be NULL. */
static inline int party_check(const struct party *party, const void *argument, const char *call)
{
    if (!party || !argument)
        return error_set(thread_error(), GPUPOOL_E_INVALID, "%s() was given a NULL pointer", call);
    return party->pool->forked ? context_check(party->pool, thread_error()) : 0;
}
