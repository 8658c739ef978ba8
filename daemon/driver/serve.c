#include "daemon/driver/serve.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "common/map.h"
#include "common/text.h"
#include "daemon/driver/message.h"
#include "daemon/driver/pin.h"
#include "daemon/driver/transfer.h"

/* A node that is growing, an IPC node, or a copy. */
struct object {
    struct map_link link;
    enum node_kind kind;
    struct backing backing;
    struct transfer transfer;
};

/* One request and its reply. The descriptors are closed afterwards; to keep one, set its slot to -1. */
struct exchange {
    struct driver_request request;
    struct driver_reply reply;
    int fds[DRIVER_MAX_FDS], reply_fds[DRIVER_MAX_FDS];
};

static struct gpu *gpu;
static struct map objects;
static uint64_t last_object;

static struct object *object_new(const struct driver_request *request)
{
    struct object *object = calloc(1, sizeof(*object));

    if (object) {
        object->kind = request->kind;
        object->backing = (struct backing){.view = {.gpu = gpu, .size = request->node_size}, .handle.fd = -1};
        map_insert(&objects, &object->link, ++last_object);
    }
    return object;
}

static struct object *object_find(uint64_t id)
{
    return map_get(&objects, id, struct object, link);
}

static void object_free(struct object *object)
{
    map_remove(&objects, &object->link);
    free(object);
}

static int take_fd(int *slot)
{
    int fd = *slot;

    *slot = -1;
    return fd;
}

static int open_gpu(const struct driver_request *request, struct gpu_facts *out, struct error *err)
{
    int count = 0;

    if (request->alone && setenv("CUDA_VISIBLE_DEVICES", uuid_text(&request->uuid).chars, 1) != 0)
        return error_no_heap(err);
    int rc = gpu_count(&count, err);
    for (int ordinal = 0; rc == 0 && ordinal < count; ordinal++) {
        rc = gpu_by_ordinal(ordinal, &gpu, err);
        if (rc != 0 || !uuid_equal(&gpu->uuid, &request->uuid))
            continue;
        *out = (struct gpu_facts){.size = gpu->size,
                                  .granularity = gpu->granularity,
                                  .compute_mode = gpu->compute_mode,
                                  .has_vmm = gpu->has_vmm};
        memcpy(out->model, gpu->model, sizeof(out->model));
        memcpy(out->pci_bus_id, gpu->pci_bus_id, sizeof(out->pci_bus_id));
        return 0;
    }
    return rc != 0 ? rc : error_set(err, GPUPOOL_E_NO_DEVICE, "the driver does not list it; check nvidia-smi");
}

static void destroy(struct object *node)
{
    while (!backend_of(node->kind)->destroy(&node->backing, true))
        continue;
    object_free(node);
}

static int grow(struct exchange *exchange, struct error *err)
{
    const struct driver_request *request = &exchange->request;
    const struct backend *backend = backend_of(request->kind);
    struct driver_reply *reply = &exchange->reply;
    struct object *node = request->object ? object_find(request->object) : object_new(request);

    if (!node)
        return error_no_heap(err);
    int rc = request->object ? 0 : backend->create(&node->backing, err);
    if (rc == 0)
        rc = backend->fill(&node->backing, err);
    if (rc != 0) {
        destroy(node);
        return rc;
    }
    reply->finished = node->backing.filled == node->backing.view.size;
    memcpy(reply->ipc, node->backing.handle.ipc, sizeof(reply->ipc));
    /* The descriptor is all that there is to a finished VMM node, so it does not depend on this process. */
    if (reply->finished && node->kind == NODE_VMM) {
        exchange->reply_fds[0] = node->backing.handle.fd;
        object_free(node);
    } else {
        reply->object = node->link.key;
    }
    return 0;
}

static int begin_copy(struct exchange *exchange, struct object **out, struct error *err)
{
    const struct driver_request *request = &exchange->request;

    if (exchange->fds[request->kind == NODE_VMM] < 0) {
        errno = EMFILE;
        return error_errno(err, "the daemon's driver process cannot receive a descriptor");
    }
    struct object *copy = *out = object_new(request);
    if (!copy)
        return error_no_heap(err);
    copy->backing.handle.fd = take_fd(&exchange->fds[1]);
    copy->transfer = (struct transfer){
        .to_host = request->to_host,
        .kind = request->kind,
        .backing = request->kind == NODE_IPC ? &object_find(request->ipc_node)->backing : &copy->backing,
        .gpu = gpu,
        .node_size = request->node_size,
        .host_fd = take_fd(&exchange->fds[0]),
        .size = request->copy_size,
        .pin = request->pin,
    };
    return 0;
}

static int copy_slice(struct exchange *exchange, struct error *err)
{
    struct object *copy = object_find(exchange->request.object);

    int rc = copy ? 0 : begin_copy(exchange, &copy, err);
    if (rc != 0)
        return rc;
    exchange->reply.finished = transfer_step(&copy->transfer, exchange->request.verb == DRIVER_CANCEL_COPY);
    if (!exchange->reply.finished) {
        exchange->reply.object = copy->link.key;
        return 0;
    }
    rc = copy->transfer.status;
    *err = copy->transfer.err;
    close(copy->transfer.host_fd);
    if (copy->backing.handle.fd >= 0)
        close(copy->backing.handle.fd);
    object_free(copy);
    return rc;
}

static int handle(struct exchange *exchange, struct error *err)
{
    switch (exchange->request.verb) {
    case DRIVER_LIST:
        return gpu_list(&exchange->reply.list, err);
    case DRIVER_OPEN:
        return open_gpu(&exchange->request, &exchange->reply.facts, err);
    case DRIVER_GROW:
        return grow(exchange, err);
    case DRIVER_DESTROY:
        destroy(object_find(exchange->request.object));
        return 0;
    case DRIVER_COPY:
    case DRIVER_CANCEL_COPY:
        return copy_slice(exchange, err);
    case DRIVER_UNPIN:
        exchange->reply.finished = pin_shrink(exchange->request.pin);
        return 0;
    case DRIVER_MEASURE:
        return gpu->ops->free_memory(gpu, &exchange->reply.bytes, err);
    default:
        pins_drop();
        gpu->ops->primary_release(gpu);
        return 0;
    }
}

static bool context_works(struct error *err)
{
    struct gpu_context context;

    return gpu->ops->primary_context(gpu, true, &context, err) == 0 && gpu->ops->context_sync(&context, err) == 0;
}

/*
 * Which errors are sticky differs between drivers, so this tries the context instead of knowing their codes. It tries
 * twice, since giving up on the process costs its IPC nodes. A free reports no error, and is therefore always checked.
 */
static void check_context(struct exchange *exchange)
{
    struct driver_reply *reply = &exchange->reply;
    struct error first, second;

    if ((reply->err.status != GPUPOOL_E_DRIVER && exchange->request.verb != DRIVER_DESTROY) || context_works(&first) ||
        context_works(&second))
        return;
    reply->broken = true;
    if (reply->err.status == GPUPOOL_OK)
        reply->err = first;
}

void driver_serve(void)
{
    /* A daemon that is killed takes this process with it, even out of a long call. */
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    prctl(PR_SET_NAME, DRIVER_PROGRAM);

    for (;;) {
        struct exchange exchange = {.reply_fds = {-1, -1}};
        struct error err;

        if (!driver_message_receive(STDIN_FILENO, &exchange.request, sizeof(exchange.request), exchange.fds))
            break;
        if (handle(&exchange, &err) != 0)
            exchange.reply.err = err;
        if (exchange.request.verb > DRIVER_OPEN)
            check_context(&exchange);
        if (!driver_message_send(STDIN_FILENO, &exchange.reply, sizeof(exchange.reply), exchange.reply_fds))
            break;
        for (size_t i = 0; i < DRIVER_MAX_FDS; i++) {
            if (exchange.fds[i] >= 0)
                close(exchange.fds[i]);
            if (exchange.reply_fds[i] >= 0)
                close(exchange.reply_fds[i]);
        }
    }
    /* Not exit(), at which the driver might free IPC nodes that clients have mapped. */
    _exit(EXIT_FAILURE);
}
