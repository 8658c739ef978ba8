#include "client/lib/pool/allocator.h"

#include <stdlib.h>
#include <unistd.h>

/* Beyond this many, a new stream takes over a settled arena, so that short-lived streams do not pile them up. */
enum {
    OWN_STREAM_ARENAS = 8
};

static struct arena *add_arena(struct allocator *allocator, uint64_t order)
{
    struct arena *arena = arena_new(allocator, order, !allocator->gpu);

    if (!arena)
        return NULL;
    arena->next = allocator->arenas;
    while (!atomic_compare_exchange_weak(&allocator->arenas, &arena->next, arena))
        continue;
    return arena;
}

static struct allocator *allocator_new(gpupool *pool, struct device *device, bool for_created_contexts)
{
    struct allocator *allocator = malloc(sizeof(*allocator));

    if (!allocator)
        return NULL;
    *allocator = (struct allocator){.pool = pool,
                                    .device = device,
                                    .gpu = device->gpu,
                                    .for_created_contexts = for_created_contexts,
                                    .next = pool->allocators->all,
                                    .reset_lock = PTHREAD_MUTEX_INITIALIZER,
                                    .refill_lock = PTHREAD_MUTEX_INITIALIZER,
                                    .handing_back = PTHREAD_MUTEX_INITIALIZER};
    struct arena *first = add_arena(allocator, ORDER_DEFAULT);
    if (!first || (!device->gpu && !child_queue_init(&allocator->children))) {
        free(first);
        free(allocator);
        return NULL;
    }
    for (size_t slot = 0; slot < THREAD_SLOTS; slot++)
        atomic_init(&allocator->by_thread[slot], first);
    return allocator;
}

int allocator_get(gpupool *pool, int device, bool for_created_contexts, struct allocator **out, struct error *err)
{
    struct allocators *allocators = pool->allocators;
    unsigned index = (unsigned)device - (unsigned)GPUPOOL_HOST;
    struct device *found;

    if (index < MAX_DEVICES && (*out = allocators->by_device[for_created_contexts][index]))
        return 0;
    int rc = device_by_ordinal(pool, device, &found, err);
    if (rc != 0)
        return rc;
    if (index >= MAX_DEVICES)
        return error_set(err, GPUPOOL_E_LIMIT, "only the first %d GPUs can be used; set CUDA_VISIBLE_DEVICES",
                         MAX_DEVICES - 1);

    pthread_mutex_lock(&allocators->lock);
    *out = allocators->by_device[for_created_contexts][index];
    if (!*out && (*out = allocator_new(pool, found, for_created_contexts))) {
        allocators->all = *out;
        allocators->by_device[for_created_contexts][index] = *out;
    }
    pthread_mutex_unlock(&allocators->lock);
    return *out ? 0 : error_no_heap(err);
}

int allocator_for_stream(gpupool *pool, int device, gpupool_stream stream, struct allocator **out, struct order *order,
                         struct error *err)
{
    int rc = allocator_get(pool, device, false, out, err);

    if (rc == 0)
        rc = order_of((*out)->gpu, stream, order, err);
    return rc == 0 && order_is_in_created_context(order, (*out)->gpu) ? allocator_get(pool, device, true, out, err)
                                                                      : rc;
}

struct arena *allocator_arena(struct allocator *allocator, uint64_t order)
{
    unsigned n_streams = 0;

    if (order == ORDER_DEFAULT)
        return allocator->by_thread[thread_slot()];
    for_each_arena(arena, allocator) {
        if (arena->order == order)
            return arena;
        n_streams += arena->order >= FIRST_STREAM_ORDER;
    }
    if (n_streams >= OWN_STREAM_ARENAS && order >= FIRST_STREAM_ORDER) {
        for_each_arena(arena, allocator)
            if (arena->order >= FIRST_STREAM_ORDER && arena_reassign(arena, order))
                return arena;
    }
    return add_arena(allocator, order);
}

/* This thread has met another in `crowded`: from now on it uses a different arena, if there are cores for one. */
static void move_thread(struct allocator *allocator, struct arena *crowded)
{
    static atomic_long cores;
    struct arena *newer = NULL, *oldest = crowded;
    bool passed = false;
    long count = 0;

    /* The list starts with the newest. Threads go round it the other way. */
    for_each_arena(arena, allocator) {
        if (arena->order != ORDER_DEFAULT)
            continue;
        passed |= arena == crowded;
        newer = passed ? newer : arena;
        oldest = arena;
        count++;
    }
    if (cores == 0)
        cores = sysconf(_SC_NPROCESSORS_ONLN);
    if (!newer && count < cores)
        newer = add_arena(allocator, ORDER_DEFAULT);
    allocator->by_thread[thread_slot()] = newer ? newer : oldest;
}

uint64_t allocator_carve(struct allocator *allocator, uint64_t order, uint64_t size)
{
    struct arena *arena = allocator_arena(allocator, order);
    uint64_t address = 0;

    if (!arena)
        return 0;
    if (!spin_try(&arena->lock)) {
        spin_wait(&arena->lock);
        /* Only another thread that allocates is worth moving away from: one that frees would follow. */
        if (order == ORDER_DEFAULT && arena->last_thread != thread_slot()) {
            spin_unlock(&arena->lock);
            move_thread(allocator, arena);
            return 0;
        }
    }
    if (arena->order == order)
        address = heap_alloc(&arena->heap, size, children_stamp());
    arena->last_thread = thread_slot();
    spin_unlock(&arena->lock);
    return address;
}

void allocator_end_lease(struct allocator *allocator, struct lease *lease, unsigned flags)
{
    unsigned taint = lease->tainted ? RELEASE_TAINTED : 0;
    struct grant grant = lease_free(&allocator->pool->allocators->directory, lease);

    grant_end(allocator->pool, &grant, flags | taint);
}

void allocator_end_leases(struct allocator *allocator, unsigned flags)
{
    for_each_arena(arena, allocator) {
        for (;;) {
            spin_lock(&arena->lock);
            struct lease *lease = list_is_empty(&arena->leases) ? NULL : list_first(&arena->leases, struct lease, link);
            if (lease)
                arena_remove(arena, lease);
            spin_unlock(&arena->lock);
            if (!lease)
                break;
            allocator_end_lease(allocator, lease, flags);
        }
    }
}

int allocators_new(gpupool *pool, const struct ticket_hooks *tickets, struct error *err)
{
    struct allocators *allocators = pool->allocators = calloc(1, sizeof(*allocators));

    if (!allocators)
        return error_no_heap(err);
    allocators->tickets = tickets;
    directory_init(&allocators->directory);
    pthread_mutex_init(&allocators->lock, NULL);
    return 0;
}

void allocators_free(gpupool *pool, unsigned flags)
{
    for (struct allocator *allocator = pool->allocators->all, *next; allocator; allocator = next) {
        next = allocator->next;
        /* First, so that a waiter finds no range to free in an arena that has gone. */
        allocator_end_leases(allocator, flags);
        if (!allocator->gpu)
            child_queue_deinit(&allocator->children);
        for (struct arena *arena = allocator->arenas, *older; arena; arena = older) {
            older = arena->next;
            arena_free(arena);
        }
        free(allocator);
    }
    directory_deinit(&pool->allocators->directory);
    free(pool->allocators);
}
