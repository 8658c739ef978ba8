#include "client/lib/mapping/mapping.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "client/lib/session/fork.h"
#include "common/backend/host.h"

#define MAX_NODE_SIZE (UINT64_C(1) << 47)
#define READ_ONLY_KEY (UINT64_C(1) << 63) /* node ids leave this bit clear */

static struct {
    pthread_mutex_t lock;   /* never held across a driver call: a mapping is `busy` meanwhile */
    pthread_cond_t settled; /* some mapping is no longer busy */
    struct map mappings;
} table = {.lock = PTHREAD_MUTEX_INITIALIZER, .settled = PTHREAD_COND_INITIALIZER};

/* The parent's mappings are not a child's to find. */
static void forget_in_child(void)
{
    table.lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    table.settled = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    table.mappings = (struct map){0}; /* not freed: another thread may have been changing it */
}

/* At load time, as it cannot fail to come before a fork then. */
__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, forget_in_child);
}

static int check_context(const struct mapping *mapping, struct error *err)
{
    struct gpu *gpu = mapping->view.gpu;
    struct gpu_context current = {0};

    int rc = mapping->kind == NODE_IPC ? gpu->ops->current_context(&current, err) : 0;
    if (rc == 0 && current.id != 0 && current.gpu == gpu && !current.primary)
        return error_set(err, GPUPOOL_E_INVALID,
                         "this thread's CUDA context came from cuCtxCreate, and an IPC handle can be open only in the "
                         "GPU's primary one; set sharing = vmm, or use cuDevicePrimaryCtxRetain");
    return rc;
}

int mapping_check(const struct mapping *mapping, const char *what, const char *name, struct error *err)
{
    if (mapping_is_stale(mapping))
        return error_set(
            err, GPUPOOL_E_NOT_FOUND,
            "the memory of %s '%s' was unmapped when this process reset the GPU; close it and open it again", what,
            name);
    return check_context(mapping, err);
}

static int read_description(gpupool *pool, const Wire__Memory *memory, const struct call *call, struct mapping *out,
                            struct device **device, struct error *err)
{
    const Wire__Node *node = memory ? memory->node : NULL;

    if (!node)
        return error_set(err, GPUPOOL_E_PROTOCOL, "the daemon's reply describes no node");
    int rc = device_by_wire(pool, node->device, device, err);
    if (rc != 0)
        return rc;

    bool by_handle = node->kind == WIRE__KIND__KIND_IPC;
    if (!backend_of((unsigned)node->kind) || (node->kind == WIRE__KIND__KIND_HOST) != !(*device)->gpu ||
        node->size == 0 || node->size % HOST_GRANULARITY != 0 || node->size > MAX_NODE_SIZE ||
        (by_handle ? memory->ipc_handle.len != IPC_HANDLE_SIZE : memory->fd_index >= call->n_reply_fds))
        return error_set(err, GPUPOOL_E_PROTOCOL, "the daemon's description of a node makes no sense");

    *out = (struct mapping){.view = {.gpu = (*device)->gpu, .size = node->size},
                            .kind = (enum node_kind)node->kind,
                            .handle.fd = by_handle ? -1 : call->reply_fds[memory->fd_index],
                            .node = node->id,
                            .references = 1,
                            .busy = true,
                            .listed = true};
    if (by_handle)
        memcpy(out->handle.ipc, memory->ipc_handle.data, IPC_HANDLE_SIZE);
    return check_context(out, err);
}

/* Takes a reference to the mapping with this key, or else enters `fresh` in its place and returns NULL. */
static struct mapping *find_or_enter(uint64_t key, struct mapping *fresh)
{
    struct mapping *found;

    pthread_mutex_lock(&table.lock);
    while ((found = map_get(&table.mappings, key, struct mapping, link)) && found->busy)
        pthread_cond_wait(&table.settled, &table.lock);
    if (found)
        found->references++;
    else
        map_insert(&table.mappings, &fresh->link, key);
    pthread_mutex_unlock(&table.lock);
    return found;
}

static void unlist(struct mapping *mapping)
{
    if (mapping->listed)
        map_remove(&table.mappings, &mapping->link);
    mapping->listed = false;
}

/* The same, but a stale mapping is left to those who hold it, and `fresh` takes its place. */
static struct mapping *find_usable(uint64_t key, struct mapping *fresh)
{
    struct mapping *found;

    while ((found = find_or_enter(key, fresh)) && mapping_is_stale(found)) {
        pthread_mutex_lock(&table.lock);
        unlist(found);
        pthread_mutex_unlock(&table.lock);
        mapping_put(found);
    }
    return found;
}

static void end_busy(struct mapping *mapping, bool mapped)
{
    pthread_mutex_lock(&table.lock);
    mapping->busy = false;
    if (!mapped)
        unlist(mapping);
    pthread_cond_broadcast(&table.settled);
    pthread_mutex_unlock(&table.lock);
    if (!mapped)
        free(mapping);
}

/* A handle ends with its daemon, which the driver reports just as it does a handle that it would never open. */
static int blame_for_handle(gpupool *pool, const struct call *call, struct error *err)
{
    struct error failure;

    int rc = rpc_ping(pool, &failure);
    if (rc == GPUPOOL_E_INTERRUPTED)
        return error_set(err, GPUPOOL_E_INTERRUPTED, "%s", failure.text);
    if (rc == 0 && rpc_session(pool).generation == call->generation)
        return error_append(err, "; the driver refuses IPC handles from another user or pid namespace: set sharing = "
                                 "vmm in the options of whoever made the memory, or in the daemon's config");
    return error_set(err, GPUPOOL_E_NO_DAEMON, "the daemon at %s went away before its IPC handle could be opened",
                     pool->options.socket_path);
}

static int map(struct mapping *mapping, unsigned flags, struct error *err)
{
    const struct backend *backend = backend_of(mapping->kind);

    if (mapping->kind != NODE_HOST || !(flags & MAP_NODE_NO_FORK))
        return view_open(backend, &mapping->view, &mapping->handle, flags | MAP_NODE_PEERS, err);

    /* No fork may come between mapping it and marking it. Populating takes too long to hold one up for. */
    fork_defer();
    int rc = view_open(backend, &mapping->view, &mapping->handle, flags & ~(unsigned)MAP_NODE_POPULATE, err);
    fork_allow();
    if (rc == 0 && (flags & MAP_NODE_POPULATE))
        madvise(mapping->view.base, mapping->view.size, MADV_POPULATE_READ);
    return rc;
}

int mapping_get(gpupool *pool, const Wire__Memory *memory, const struct call *call, unsigned flags,
                struct mapping **out, struct device **device, struct error *err)
{
    struct mapping *fresh = malloc(sizeof(*fresh));
    struct device *its_device;

    if (!fresh)
        return error_no_heap(err);
    int rc = read_description(pool, memory, call, fresh, &its_device, err);
    if (rc != 0) {
        free(fresh);
        return rc;
    }
    if (device)
        *device = its_device;
    fresh->inheritable = fresh->kind == NODE_HOST && !(flags & (MAP_NODE_READ_ONLY | MAP_NODE_NO_FORK));
    fresh->forks = fork_count();

    bool separate = (flags & MAP_NODE_READ_ONLY) && fresh->kind != NODE_IPC;
    struct mapping *found = find_usable(fresh->node ^ (separate ? READ_ONLY_KEY : 0), fresh);
    if (found) {
        bool same = found->view.size == fresh->view.size && found->view.gpu == fresh->view.gpu;
        free(fresh);
        if (!same) {
            mapping_put(found);
            return error_set(err, GPUPOOL_E_PROTOCOL, "the daemon described one node in two ways");
        }
        *out = found;
        return 0;
    }

    rc = map(fresh, flags, err);
    fresh->handle.fd = -1;
    if (rc == 0)
        *out = fresh;
    bool handle_refused = rc == GPUPOOL_E_DRIVER && fresh->kind == NODE_IPC;
    end_busy(fresh, rc == 0);
    return handle_refused ? blame_for_handle(pool, call, err) : rc;
}

int mapping_reserve(const struct device *device, uint64_t size, struct mapping **out, struct error *err)
{
    if (!device->gpu || size > MAX_NODE_SIZE)
        return error_set(err, GPUPOOL_E_PROTOCOL, "the daemon's description of a bundle makes no sense");

    struct mapping *mapping = malloc(sizeof(*mapping));
    if (!mapping)
        return error_no_heap(err);
    *mapping =
        (struct mapping){.view = {.gpu = device->gpu, .size = round_up(max_u64(size, 1), device->gpu->granularity)},
                         .kind = NODE_VMM,
                         .handle.fd = -1,
                         .references = 1};
    int rc = backend_of(NODE_VMM)->reserve(&mapping->view, err);
    if (rc == 0)
        *out = mapping;
    else
        free(mapping);
    return rc;
}

int mapping_attach(gpupool *pool, struct mapping *mapping, const Wire__Memory *memory, const struct call *call,
                   struct error *err)
{
    const struct backend *backend = backend_of(NODE_VMM);
    unsigned flags = MAP_NODE_READ_ONLY | MAP_NODE_PEERS;
    struct mapping described;
    struct device *device;

    int rc = read_description(pool, memory, call, &described, &device, err);
    if (rc != 0)
        return rc;
    if (described.kind != NODE_VMM || described.view.gpu != mapping->view.gpu ||
        described.view.size != mapping->view.size)
        return error_set(err, GPUPOOL_E_PROTOCOL, "the daemon sent a node that does not fit the bundle's addresses");
    rc = backend->map(&mapping->view, &described.handle, flags, err);
    if (rc == 0)
        rc = backend->set_access(&mapping->view, &described.handle, flags, err);
    if (rc == 0)
        mapping->node = described.node;
    else
        mapping_detach(mapping);
    return rc;
}

void mapping_detach(struct mapping *mapping)
{
    if (mapping->view.mapped)
        backend_of(NODE_VMM)->unmap(&mapping->view);
    mapping->node = 0;
}

unsigned mapping_put(struct mapping *mapping)
{
    bool inheritable = mapping->inheritable;
    uint64_t forks = mapping->forks;

    pthread_mutex_lock(&table.lock);
    bool last = --mapping->references == 0;
    mapping->busy = last;
    pthread_mutex_unlock(&table.lock);
    if (last) {
        view_close(backend_of(mapping->kind), &mapping->view);
        end_busy(mapping, false);
    }
    return inheritable && fork_count() != forks ? RELEASE_TAINTED : 0;
}
