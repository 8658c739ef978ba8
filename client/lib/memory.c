/* Allocating and freeing. Only the host has fast paths: on a GPU, each call asks the driver for its context. */
#include "client/lib/memory.h"

#include <gpupool/memory.h>

#include "client/lib/fence/barrier.h"
#include "client/lib/fence/deferral.h"
#include "client/lib/find.h"
#include "client/lib/pool/free.h"
#include "client/lib/pool/reclaim.h"
#include "client/lib/ticket/share.h"
#include "client/lib/upkeep.h"
#include "common/text.h"

#define LIKELY(condition) __builtin_expect(!!(condition), true)

/* ---- Allocating ---- */

static int check_size(const struct allocator *allocator, size_t size, struct error *err)
{
    if (size <= HEAP_MAX_SIZE)
        return 0;
    return error_set(err, GPUPOOL_E_NO_MEMORY, "%zu bytes were asked for, and the whole device has %s%s", size,
                     size_text(allocator->device->size).chars, size > SIZE_MAX / 2 ? "; is the size negative?" : "");
}

/* A free on the default stream gets no fence while a blocking stream is captured, so a later call records it. */
static void retry_fences(struct allocator *allocator)
{
    struct error ignored;

    for_each_arena(arena, allocator)
        if (arena_lacks_fence(arena))
            arena_fence_all(arena, false, &ignored);
}

struct alloc_spec {
    int device;
    size_t size;
    gpupool_stream stream;
    bool ready; /* any stream may use the memory at once, and not only that one */
    enum barrier_use barrier;
};

static int alloc_any(gpupool *pool, struct alloc_spec spec, void **out, struct error *err)
{
    struct refill request = {.size = spec.size, .barrier = spec.barrier};
    struct order order;

    int rc = context_check(pool, err);
    if (rc == 0 && !out)
        rc = error_set(err, GPUPOOL_E_INVALID, "the allocation was given no place for its pointer");
    if (rc == 0)
        rc = allocator_for_stream(pool, spec.device, spec.size > 0 ? spec.stream : NULL, &request.allocator, &order,
                                  err);
    if (rc == 0)
        rc = check_size(request.allocator, request.size, err);
    if (rc != 0)
        return rc;
    /* Any other failure may be that of another GPU, which is no reason to refuse this one's memory. */
    if (request.allocator->gpu && request.barrier == BARRIER_WHEN_DUE && deferrals_are_due(pool) &&
        upkeep_catch_up(pool, err) == GPUPOOL_E_INTERRUPTED)
        return GPUPOOL_E_INTERRUPTED;

    allocator_notice_reset(request.allocator, &order);
    request.order = request.allocator->gpu && (spec.ready || !order.is_one_stream) ? ORDER_NONE : order.id;
    if (request.order == ORDER_DEFAULT)
        retry_fences(request.allocator);
    if (request.size > 0 && !(request.address = allocator_carve(request.allocator, request.order, request.size)))
        rc = refill(&request, err);
    if (rc == 0)
        *out = pointer_to(request.address);
    return rc;
}

int memory_alloc_ready(gpupool *pool, int device, size_t size, enum barrier_use barrier, void **out, struct error *err)
{
    struct alloc_spec spec = {.device = device, .size = size, .ready = true, .barrier = barrier};

    return alloc_any(pool, spec, out, err);
}

/*
 * An allocation on the default stream may wait for the GPU, as cudaMalloc does. One on a named stream avoids that,
 * since the program may be capturing another stream meanwhile.
 */
__attribute__((noinline)) static int alloc_slowly(gpupool *pool, int device, size_t size, gpupool_stream stream,
                                                  void **out)
{
    struct alloc_spec spec = {.device = device,
                              .size = size,
                              .stream = stream,
                              .barrier = stream_is_default(stream) ? BARRIER_WHEN_DUE : BARRIER_LAST_RESORT};

    return alloc_any(pool, spec, out, thread_error());
}

static inline int alloc(gpupool *pool, int device, size_t size, gpupool_stream stream, void **out)
{
    if (!LIKELY(pool && !pool->forked && out && device == GPUPOOL_HOST && size - 1 < HEAP_MAX_SIZE))
        return alloc_slowly(pool, device, size, stream, out);

    struct allocator *allocator = atomic_load_explicit(&pool->allocators->by_device[false][0], memory_order_acquire);
    unsigned slot = thread_slot();
    struct arena *arena = allocator ? atomic_load_explicit(&allocator->by_thread[slot], memory_order_acquire) : NULL;
    if (LIKELY(arena && spin_try(&arena->lock))) {
        uint64_t address = heap_alloc(&arena->heap, size, children_stamp());

        arena->last_thread = slot;
        spin_unlock(&arena->lock);
        if (LIKELY(address)) {
            *out = pointer_to(address);
            return 0;
        }
    }
    return alloc_slowly(pool, GPUPOOL_HOST, size, NULL, out);
}

gpupool_status gpupool_alloc(gpupool *pool, int device, size_t size, void **out)
{
    return alloc(pool, device, size, NULL, out);
}

gpupool_status gpupool_alloc_async(gpupool *pool, int device, size_t size, gpupool_stream stream, void **out)
{
    return alloc(pool, device, size, stream, out);
}

/* ---- Freeing ---- */

/* The allocator of the allocation or the opened ticket that holds the address, or NULL. */
static struct allocator *find_allocator(gpupool *pool, uint64_t address)
{
    struct locked_range locked;
    struct opened_info opened;

    if (range_lock(&pool->allocators->directory, address, &locked)) {
        range_unlock(&locked);
        return locked.arena->allocator;
    }
    return opens_find(pool, address, &opened) ? opened.allocator : NULL;
}

static int free_in_order(struct allocator *allocator, uint64_t address, const struct order *order, struct error *err)
{
    gpupool *pool = allocator->pool;
    struct locked_range locked;

    allocator_notice_reset(allocator, order);
    if (range_lock_start(&pool->allocators->directory, address, RANGE_PLAIN, &locked))
        return range_free(&locked, order, err);
    /* A context may open its own ticket, and then has two references at one address. The open one goes first. */
    int rc = opens_end(pool, address, order) ? 0 : shares_end(pool, address, order, err);
    return rc == GPUPOOL_E_INVALID ? refuse_pointer(pool, address, err) : rc;
}

/* The free comes after the stream's work, unless `given` names another order. */
static int free_any(gpupool *pool, void *ptr, gpupool_stream stream, const struct order *given, struct error *err)
{
    struct order order;

    int rc = context_check(pool, err);
    if (rc != 0 || !ptr)
        return rc;
    struct allocator *allocator = find_allocator(pool, (uintptr_t)ptr);
    if (!allocator)
        return refuse_pointer(pool, (uintptr_t)ptr, err);
    rc = given ? 0 : order_of(allocator->gpu, stream, &order, err);
    return rc != 0 ? rc : free_in_order(allocator, (uintptr_t)ptr, given ? given : &order, err);
}

int memory_free_unordered(gpupool *pool, void *ptr, uint64_t order_id, struct error *err)
{
    return free_any(pool, ptr, NULL, &(struct order){.id = order_id}, err);
}

__attribute__((noinline)) static int free_slowly(gpupool *pool, void *ptr, gpupool_stream stream)
{
    return free_any(pool, ptr, stream, NULL, thread_error());
}

static inline int free_on_stream(gpupool *pool, void *ptr, gpupool_stream stream)
{
    uint64_t address = (uintptr_t)ptr;
    struct lease *lease = LIKELY(pool && !pool->forked) ? directory_peek(&pool->allocators->directory, address) : NULL;
    struct arena *arena = lease ? atomic_load_explicit(&lease->arena, memory_order_acquire) : NULL;

    if (LIKELY(arena && arena->on_host)) {
        spin_lock(&arena->lock);
        if (LIKELY(lease->arena == arena &&
                   heap_free_plain(&arena->heap, &lease->span, address, children_safe_stamp()))) {
            lease->used = true;
            range_unlock_after_free(pool, arena, lease);
            return GPUPOOL_OK;
        }
        spin_unlock(&arena->lock);
    }
    return free_slowly(pool, ptr, stream);
}

gpupool_status gpupool_free(gpupool *pool, void *ptr)
{
    return free_on_stream(pool, ptr, NULL);
}

gpupool_status gpupool_free_async(gpupool *pool, void *ptr, gpupool_stream stream)
{
    return free_on_stream(pool, ptr, stream);
}

/* ---- The pool as a whole ---- */

gpupool_status gpupool_trim(gpupool *pool)
{
    struct error *err = thread_error();
    struct error later;

    int rc = context_check(pool, err);
    if (rc != 0)
        return rc;
    if (deferrals_can_run(pool) && (rc = barrier_check_capture(err)) == 0)
        rc = upkeep_synchronize(pool, err);
    /* One device's failure does not keep the others' memory. */
    for_each_allocator(allocator, pool) {
        int failure = upkeep_trim(allocator, rc == 0 ? err : &later);

        rc = rc != 0 ? rc : failure;
    }
    /* So that the daemon's figures show it on return. Without a daemon there is nobody to tell. */
    if (rpc_session(pool).generation != 0 && rpc_ping(pool, &later) == GPUPOOL_E_INTERRUPTED)
        rc = error_set(err, GPUPOOL_E_INTERRUPTED, "%s", later.text);
    return rc;
}

gpupool_status gpupool_mem_info(gpupool *pool, int device, size_t *available, size_t *limit)
{
    struct call call = {CALL_INIT, .slow = true, .expect = WIRE__REPLY__BODY_ROOM};
    Wire__MemInfo mem_info = WIRE__MEM_INFO__INIT;
    struct error *err = thread_error();
    struct device *found;

    int rc = context_check(pool, err);
    if (rc == 0)
        rc = device_by_ordinal(pool, device, &found, err);
    if (rc != 0)
        return rc;
    mem_info.device = uuid_to_wire(&found->uuid);
    call.request.body_case = WIRE__REQUEST__BODY_MEM_INFO;
    call.request.mem_info = &mem_info;
    rc = rpc_call(pool, &call, err);
    if (rc != 0)
        return rc;

    uint64_t own = 0;
    for_each_allocator(allocator, pool)
        own += allocator->device == found ? allocator_free_bytes(allocator) : 0;
    if (available)
        *available = min_u64(call.reply->room->available + own, call.reply->room->limit);
    if (limit)
        *limit = call.reply->room->limit;
    call_end(&call);
    return GPUPOOL_OK;
}
