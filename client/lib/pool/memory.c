#include <gpupool/memory.h>

#include "client/lib/pool/allocator.h"
#include "common/text.h"

#define LIKELY(condition) __builtin_expect(!!(condition), true)

static int check_size(const struct shelf *shelf, size_t size, struct error *err)
{
    if (size <= HEAP_MAX_SIZE)
        return 0;
    return error_set(err, GPUPOOL_E_NO_MEMORY, "%zu bytes were asked for, and the whole device has %s%s", size,
                     size_text(shelf->device->size).chars, size > SIZE_MAX / 2 ? "; is the size negative?" : "");
}

static uint64_t carve_quickly(struct shelf *shelf, uint64_t stream, size_t size)
{
    struct arena *arena = shelf_arena(shelf, stream);
    uint64_t address = 0;

    if (!arena)
        return 0;
    if (!spin_try(&arena->lock)) {
        spin_wait(&arena->lock);
        /* Only another thread that allocates is worth moving away from: one that frees would follow. */
        if (stream == ORDER_DEFAULT && arena->last_thread != thread_slot()) {
            spin_unlock(&arena->lock);
            shelf_spread(shelf, arena);
            return 0;
        }
    }
    if (arena->stream == stream)
        address = heap_alloc(&arena->heap, size).address;
    spin_unlock(&arena->lock);
    return address;
}

__attribute__((noinline)) static int alloc_slowly(gpupool *pool, int device, size_t size, gpupool_stream stream,
                                                  void **out)
{
    struct error *err = thread_error();
    struct shelf *shelf;
    struct order order;

    int rc = context_check(pool, err);
    if (rc == 0 && !out)
        rc = error_set(err, GPUPOOL_E_INVALID, "the allocation was given no place for its pointer");
    if (rc == 0)
        rc = allocator_shelf(allocator_of(pool), device, &shelf, err);
    if (rc == 0)
        rc = check_size(shelf, size, err);
    if (rc != 0)
        return rc;
    if (size == 0) {
        *out = NULL;
        return 0;
    }

    rc = order_of(shelf->gpu, stream, &order, err);
    if (rc != 0)
        return rc;
    uint64_t address = carve_quickly(shelf, order.id, size);
    if (!address)
        rc = refill(shelf, order.id, size, &address, err);
    if (rc == 0)
        *out = pointer_to(address);
    return rc;
}

static inline int alloc(gpupool *pool, int device, size_t size, gpupool_stream stream, void **out)
{
    unsigned index = (unsigned)device - (unsigned)GPUPOOL_HOST;

    if (!LIKELY(pool && !pool->forked && out && index < MAX_SHELVES && size - 1 < HEAP_MAX_SIZE &&
                (stream_is_default(stream) || device == GPUPOOL_HOST)))
        return alloc_slowly(pool, device, size, stream, out);

    struct shelf *shelf = atomic_load_explicit(&allocator_of(pool)->shelves[index], memory_order_acquire);
    unsigned slot = thread_slot();
    struct arena *arena = shelf ? atomic_load_explicit(&shelf->by_thread[slot], memory_order_acquire) : NULL;
    if (LIKELY(arena && spin_try(&arena->lock))) {
        uint64_t address = heap_alloc(&arena->heap, size).address;

        arena->last_thread = slot;
        spin_unlock(&arena->lock);
        if (LIKELY(address)) {
            *out = pointer_to(address);
            return 0;
        }
    }
    return alloc_slowly(pool, device, size, NULL, out);
}

gpupool_status gpupool_alloc(gpupool *pool, int device, size_t size, void **out)
{
    return alloc(pool, device, size, NULL, out);
}

gpupool_status gpupool_alloc_async(gpupool *pool, int device, size_t size, gpupool_stream stream, void **out)
{
    return alloc(pool, device, size, stream, out);
}

__attribute__((noinline)) static int free_slowly(gpupool *pool, void *ptr, gpupool_stream stream)
{
    struct error *err = thread_error();

    int rc = context_check(pool, err);
    return rc != 0 || !ptr ? rc : allocator_free(allocator_of(pool), (uintptr_t)ptr, stream, false, err);
}

gpupool_status gpupool_free(gpupool *pool, void *ptr)
{
    uint64_t address = (uintptr_t)ptr;
    struct lease *lease =
        LIKELY(pool && !pool->forked) ? directory_peek(&allocator_of(pool)->directory, address) : NULL;
    struct arena *arena = lease ? atomic_load_explicit(&lease->arena, memory_order_acquire) : NULL;

    if (LIKELY(arena)) {
        spin_lock(&arena->lock);
        if (LIKELY(lease->arena == arena && arena->stream == ORDER_DEFAULT &&
                   heap_free_plain(&arena->heap, &lease->span, address))) {
            arena_unlock_after_free(arena, lease);
            return GPUPOOL_OK;
        }
        spin_unlock(&arena->lock);
    }
    return free_slowly(pool, ptr, NULL);
}

gpupool_status gpupool_free_async(gpupool *pool, void *ptr, gpupool_stream stream)
{
    return stream_is_default(stream) ? gpupool_free(pool, ptr) : (gpupool_status)free_slowly(pool, ptr, stream);
}

gpupool_status gpupool_trim(gpupool *pool)
{
    struct error *err = thread_error();
    struct error ignored;

    int rc = context_check(pool, err);
    if (rc != 0)
        return rc;

    struct allocator *allocator = allocator_of(pool);
    /* A reference that this context holds to its own range has to end before the daemon can give the range back. */
    for (size_t i = 0; i < MAX_SHELVES; i++) {
        struct shelf *shelf = allocator->shelves[i];
        uint64_t epoch;

        if (shelf && shelf->parking.n_references > 0)
            shelf_sync(shelf, &epoch, &ignored);
    }
    shares_collect_all(allocator);
    for (size_t i = 0; i < MAX_SHELVES; i++) {
        struct shelf *shelf = allocator->shelves[i];
        int failure = shelf ? shelf_hand_back(shelf, NEVER, rc == 0 ? err : &ignored) : 0;

        rc = rc != 0 ? rc : failure;
    }
    /* So that the daemon's figures show it on return. Without a daemon there is nobody to tell. */
    if (rpc_session(pool).run != 0)
        rpc_ping(pool, &ignored);
    return rc;
}

gpupool_status gpupool_mem_info(gpupool *pool, int device, size_t *available, size_t *limit)
{
    struct call call = {CALL_INIT, .slow = true, .expect = WIRE__REPLY__BODY_ROOM};
    Wire__MemInfo mem_info = WIRE__MEM_INFO__INIT;
    struct error *err = thread_error();
    struct shelf *shelf;

    int rc = context_check(pool, err);
    if (rc == 0)
        rc = allocator_shelf(allocator_of(pool), device, &shelf, err);
    if (rc != 0)
        return rc;
    mem_info.device = uuid_to_wire(&shelf->device->uuid);
    call.request.body_case = WIRE__REQUEST__BODY_MEM_INFO;
    call.request.mem_info = &mem_info;
    rc = rpc_call(pool, &call, err);
    if (rc != 0)
        return rc;

    uint64_t own = shelf_measure(shelf, NEVER).free_bytes + parking_unfenced_bytes(&shelf->parking);
    if (available)
        *available = min_u64(call.reply->room->available + own, call.reply->room->limit);
    if (limit)
        *limit = call.reply->room->limit;
    call_end(&call);
    return GPUPOOL_OK;
}
