#include "client/lib/channel/party.h"

#include <stdio.h>
#include <stdlib.h>

#include "client/lib/fence/barrier.h"
#include "client/lib/session/fork.h"
#include "client/lib/session/name.h"
#include "client/lib/session/options.h"

int channel_name_to_wire(gpupool *pool, const char *given, Wire__ChannelName *out, struct error *err)
{
    struct name name;

    int rc = name_parse(pool, "channel", given, &name, err);
    if (rc == 0) {
        wire__channel_name__init(out);
        out->name = (char *)name.text;
        out->has_owner = name.has_owner;
        out->owner = name.owner;
    }
    return rc;
}

static int check_options(const gpupool_channel_options *options, struct error *err)
{
    if ((unsigned)options->delivery > GPUPOOL_DELIVERY_QUEUE)
        return error_set(err, GPUPOOL_E_INVALID, "%d is no delivery: choose broadcast or queue", options->delivery);
    if (options->spin_us < -1)
        return error_set(err, GPUPOOL_E_INVALID, "spin_us is %d; give microseconds, or -1 for none", options->spin_us);
    if (options->padding != 0)
        return error_set(err, GPUPOOL_E_INVALID, "the channel options' padding must be zero");
    return 0;
}

int terms_read(struct terms *out, gpupool *pool, const char *name, const gpupool_channel_options *options,
               struct error *err)
{
    int rc = context_check(pool, err);
    if (rc == 0)
        rc = channel_name_to_wire(pool, name, &out->name, err);
    if (rc == 0)
        rc = options_read(&out->options, sizeof(out->options), options, err);
    if (rc == 0)
        rc = check_options(&out->options, err);
    if (rc != 0)
        return rc;

    wire__channel_terms__init(&out->wire);
    out->wire.name = &out->name;
    out->wire.delivery = (Wire__Delivery)out->options.delivery;
    out->wire.mode = out->options.mode;
    out->wire.has_group = out->options.group != NULL;
    return out->options.group ? group_parse(pool, out->options.group, &out->wire.group, err) : 0;
}

int channel_call(gpupool *pool, struct call *call, Wire__ChannelRequest *request, struct error *err)
{
    call->request.body_case = WIRE__REQUEST__BODY_CHANNEL;
    call->request.channel = request;
    call->expect = WIRE__REPLY__BODY_CHANNEL;
    return rpc_call(pool, call, err);
}

void channel_post(gpupool *pool, Wire__ChannelRequest *request)
{
    Wire__Request message = WIRE__REQUEST__INIT;

    message.body_case = WIRE__REQUEST__BODY_CHANNEL;
    message.channel = request;
    rpc_post(pool, &message, rpc_session(pool).generation);
}

/* ---- Joining and leaving ---- */

int party_init(struct party *party, const struct party_type *type, gpupool *pool, const struct terms *terms,
               struct error *err)
{
    party->pool = pool;
    party->type = type;
    party->bell = -1;
    party->polling = polling_new(terms->options.spin_us);
    party->references = 1;
    party->tend_at = NEVER;
    snprintf(party->name, sizeof(party->name), "%s", terms->name.name);
    pthread_mutex_init(&party->callback_lock, NULL);
    list_init(&party->link);

    if (terms->options.pinned && gpu_current(&party->pinning, err) != 0)
        return error_append(err, "; `pinned` cells need a GPU");
    return 0;
}

static int take_port(struct party *party, struct call *call, unsigned n_ports, struct error *err)
{
    const Wire__ChannelJoined *joined = call->reply->channel->joined;

    if (!joined || joined->seat >= n_ports || joined->bell_fd_index >= call->n_reply_fds)
        return error_set(err, GPUPOOL_E_PROTOCOL, "the daemon's description of a channel makes no sense");
    int rc = shared_map(&party->shared, call, joined->hub_fd_index, sizeof(struct hub), sizeof(struct hub_annex), err);
    if (rc != 0)
        return rc;
    party->hub = party->shared.base;
    party->port = joined->seat;
    party->bell = call->reply_fds[joined->bell_fd_index];
    call->reply_fds[joined->bell_fd_index] = -1;
    return 0;
}

int party_join(struct party *party, struct call *call, Wire__ChannelRequest *request, unsigned n_ports,
               struct error *err)
{
    call->resumable = true;
    int rc = channel_call(party->pool, call, request, err);
    if (rc != 0)
        return rc;
    party->hold = call->request.id;
    party->generation = call->generation;
    rc = take_port(party, call, n_ports, err);
    if (rc != 0)
        call_end(call);
    return rc;
}

unsigned party_quiesce(struct party *party)
{
    struct error ignored;

    /* Unmapping does not wait for kernels, and the streams that use the cells are unknown. */
    unsigned flags = party->uses_gpu && barrier_wait(&ignored) != 0 ? RELEASE_TAINTED : 0;

    pthread_mutex_lock(&party->callback_lock);
    party->closed = true;
    pthread_mutex_unlock(&party->callback_lock);
    return flags;
}

void party_leave(struct party *party, unsigned flags)
{
    shared_unmap(&party->shared);
    fd_close(party->bell);
    if (party->hold)
        rpc_release(party->pool, party->hold, flags);
    party_unref(party);
}

void party_unref(struct party *party)
{
    if (atomic_fetch_sub(&party->references, 1) == 1)
        free(party);
}

/* ---- Streams ---- */

int party_order(struct party *party, struct gpu *cell_gpu, gpupool_stream stream, struct order *out, struct error *err)
{
    struct gpu *gpu = cell_gpu;

    int rc = !gpu && (stream || party->pinning) ? gpu_current(&gpu, err) : 0;
    if (rc == 0)
        rc = order_of(gpu, stream, out, err);
    return rc != 0 ? rc : order_check_capture(out, err);
}

int party_after(struct party *party, const struct order *order, void (*fn)(void *arg, bool failed), void *arg,
                struct error *err)
{
    party->uses_gpu = true;
    atomic_fetch_add(&party->references, 1);
    int rc = order_then(order, fn, arg, err);
    if (rc != 0)
        atomic_fetch_sub(&party->references, 1);
    return rc;
}

/* ---- Permanent failures ---- */

void party_fail(struct party *party, gpupool_status status)
{
    int none = 0;

    if (atomic_compare_exchange_strong(&party->failure, &none, (int)status))
        hub_wake_all(party->hub, party->bell);
}

int party_failure(const struct party *party)
{
    struct error *err = thread_error();

    switch (atomic_load(&party->failure)) {
    case GPUPOOL_E_CLOSED:
        return error_set(err, GPUPOOL_E_CLOSED, "this party has finished with channel '%s'", party->name);
    case GPUPOOL_E_NOT_FOUND:
        return error_set(
            err, GPUPOOL_E_NOT_FOUND,
            "channel '%s' did not survive the daemon's restart, as only those of a daemon with a descriptor store "
            "do; close it and open it again",
            party->name);
    case GPUPOOL_E_DRIVER:
        return error_set(err, GPUPOOL_E_DRIVER,
                         "the GPU work before an asynchronous send on channel '%s' failed, so that cell and all later "
                         "ones were not delivered; restart this process",
                         party->name);
    default:
        return error_set(err, GPUPOOL_E_PROTOCOL,
                         "the queues of channel '%s' are damaged: one of its parties wrote where it should not; close "
                         "the channel and open it again",
                         party->name);
    }
}

int party_damaged(struct party *party)
{
    party_fail(party, GPUPOOL_E_PROTOCOL);
    return party_failure(party);
}
