#include "daemon/bundle/sleep_handlers.h"

#include "daemon/bundle/describe.h"
#include "daemon/bundle/residence.h"
#include "daemon/bundle/wake.h"
#include "daemon/server/reply.h"

static int find_reader(const struct request *request, uint64_t id, struct holder **out, struct error *err)
{
    struct hold *hold = hold_find(request->session, id, &holder_type);
    struct holder *reader = hold ? container_of(hold, struct holder, hold) : NULL;

    if (!reader || !reader->bundle || reader->bundle->version == 0)
        return error_set(err, GPUPOOL_E_NOT_FOUND,
                         "the daemon does not know this bundle, which did not survive a restart or a lost connection; "
                         "close it and open it again");
    if (reader->bundle->settings.kind != NODE_VMM || (hold->node && hold->node->kind != NODE_VMM))
        return error_set(err, GPUPOOL_E_PROTOCOL, "only a reader of VMM memory can sleep");
    *out = reader;
    return 0;
}

int handle_watch(struct request *request, const Wire__BundleWatch *watch, struct error *err)
{
    struct holder *reader;

    if (request->n_fds != 1)
        return error_set(err, GPUPOOL_E_PROTOCOL, "a reader has one page, not %u", request->n_fds);
    int rc = find_reader(request, watch->reader, &reader, err);
    if (rc == 0)
        rc = reader_watch(reader, request->fds[0], watch->node, err);
    if (rc == 0)
        reply_ok(request->session, request->message->id);
    return rc;
}

int handle_unmapped(struct request *request, uint64_t id)
{
    struct holder *reader;
    struct error ignored;

    if (find_reader(request, id, &reader, &ignored) == 0)
        reader_set_node(reader, NULL);
    return 0;
}

int handle_wake(struct request *request, const Wire__BundleWake *wake, struct error *err)
{
    struct holder *readers[2 * GPUPOOL_MAX_WAKE];
    struct wake_spec spec = {.readers = readers, .n_wanted = wake->n_readers, .timeout_ms = wake->timeout_ms};
    struct error ignored;

    if (wake->n_readers == 0 || wake->n_readers > GPUPOOL_MAX_WAKE || wake->n_within > GPUPOOL_MAX_WAKE)
        return error_set(err, GPUPOOL_E_PROTOCOL, "a wake names 1 to %d bundles", GPUPOOL_MAX_WAKE);
    for (size_t i = 0; i < wake->n_readers; i++) {
        int rc = find_reader(request, wake->readers[i], &readers[spec.n_readers++], err);
        if (rc != 0)
            return rc;
    }
    for (size_t i = 0; i < wake->n_within; i++)
        spec.n_readers += find_reader(request, wake->within[i], &readers[spec.n_readers], &ignored) == 0;
    return wake_start(request->session, request->message->id, &spec, err);
}

int handle_map(struct request *request, uint64_t id, struct error *err)
{
    struct holder *reader;

    int rc = find_reader(request, id, &reader, err);
    if (rc == 0)
        rc = wake_give_node(reader, err);
    if (rc == 0)
        describe_memory(reader, request->message->id);
    return rc;
}

int handle_filled(struct request *request, uint64_t wake, struct error *err)
{
    return wake_await_filled(request->session, wake, request->message->id, err);
}
