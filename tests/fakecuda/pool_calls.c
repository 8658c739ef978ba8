/* The calls that find, make, tune and destroy pools. None of them needs a context. */
#include <string.h>

#include "tests/fakecuda/device.h"
#include "tests/fakecuda/handle.h"
#include "tests/fakecuda/pool.h"

/* The pools of one location and one type of allocation. */
struct choice {
    struct location location;
    bool is_managed;
    struct pool *by_default; /* made at first use */
    struct pool *chosen;     /* NULL for the default one */
};

static struct handles handles = HANDLES("memory pool", 7);

static struct choice *choice_at(struct location location, bool is_managed)
{
    static struct choice choices[2][FAKECUDA_GPUS + LOCATION_TYPES];
    int place = location.gpu == NO_GPU ? FAKECUDA_GPUS + (int)location.type : location.gpu;
    struct choice *choice = &choices[is_managed][place];
    choice->location = location;
    choice->is_managed = is_managed;
    return choice;
}

static CUresult choice_for(const CUmemLocation *given, unsigned type, struct choice **out)
{
    REQUIRE(given && (type == ALLOCATION_PINNED || type == ALLOCATION_MANAGED), CUDA_ERROR_INVALID_VALUE);
    struct location location = {LOCATION_NONE, NO_GPU};
    if (type == ALLOCATION_PINNED || (enum location_type)given->type != LOCATION_NONE)
        TRY(location_read(given, &location));
    *out = choice_at(location, type == ALLOCATION_MANAGED);
    return CUDA_SUCCESS;
}

static struct pool *create(const struct choice *choice)
{
    struct pool *pool = pool_new(choice->location, choice->is_managed);
    pool->handle = handle_new(&handles, pool);
    return pool;
}

static struct pool *default_of(struct choice *choice)
{
    if (!choice->by_default) {
        choice->by_default = create(choice);
        choice->by_default->is_default = true;
    }
    return choice->by_default;
}

static struct pool *current_of(struct choice *choice)
{
    return choice->chosen ? choice->chosen : default_of(choice);
}

struct pool *pool_current(int gpu)
{
    return current_of(choice_at(location_of_gpu(gpu), false));
}

CUresult pool_find(CUmemoryPool handle, struct pool **out)
{
    *out = handle ? handle_get(&handles, (uintptr_t)handle) : NULL;
    return *out ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

static CUresult get(CUmemoryPool *out, const CUmemLocation *location, unsigned type,
                    struct pool *(*which)(struct choice *))
{
    REQUIRE(out, CUDA_ERROR_INVALID_VALUE);
    struct choice *choice = NULL;
    TRY(choice_for(location, type, &choice));
    *out = as_pointer(which(choice)->handle);
    return CUDA_SUCCESS;
}

static CUresult choose(const CUmemLocation *location, unsigned type, CUmemoryPool handle)
{
    struct choice *choice = NULL;
    struct pool *pool = NULL;
    TRY(choice_for(location, type, &choice));
    TRY(pool_find(handle, &pool));
    REQUIRE(choice == choice_at(pool->location, pool->is_managed), CUDA_ERROR_INVALID_VALUE);
    choice->chosen = pool;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool *out, CUdevice device)
{
    ENTER(NEEDS_INIT);
    return get(out, &(CUmemLocation){CU_MEM_LOCATION_TYPE_DEVICE, device}, ALLOCATION_PINNED, default_of);
}

CUresult cuDeviceGetMemPool(CUmemoryPool *out, CUdevice device)
{
    ENTER(NEEDS_INIT);
    return get(out, &(CUmemLocation){CU_MEM_LOCATION_TYPE_DEVICE, device}, ALLOCATION_PINNED, current_of);
}

CUresult cuDeviceSetMemPool(CUdevice device, CUmemoryPool handle)
{
    ENTER(NEEDS_INIT);
    return choose(&(CUmemLocation){CU_MEM_LOCATION_TYPE_DEVICE, device}, ALLOCATION_PINNED, handle);
}

EXPORT(cuMemGetDefaultMemPool, CUmemoryPool *out, CUmemLocation *location, CUmemAllocationType type)
{
    ENTER(NEEDS_INIT);
    return get(out, location, type, default_of);
}

EXPORT(cuMemGetMemPool, CUmemoryPool *out, CUmemLocation *location, CUmemAllocationType type)
{
    ENTER(NEEDS_INIT);
    return get(out, location, type, current_of);
}

EXPORT(cuMemSetMemPool, CUmemLocation *location, CUmemAllocationType type, CUmemoryPool handle)
{
    ENTER(NEEDS_INIT);
    return choose(location, type, handle);
}

CUresult cuMemPoolCreate(CUmemoryPool *out, const CUmemPoolProps *properties)
{
    ENTER(NEEDS_INIT | NEEDS_NO_CAPTURE);
    REQUIRE(out && properties && properties->handleTypes <= CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
            CUDA_ERROR_INVALID_VALUE);
    struct choice *choice = NULL;
    TRY(choice_for(&properties->location, properties->allocType, &choice));
    REQUIRE(choice->location.type != LOCATION_HOST || !properties->handleTypes, CUDA_ERROR_INVALID_VALUE);
    struct pool *pool = create(choice);
#if CUDA_VERSION >= 12020
    pool->max_size = smaller(properties->maxSize, SIZE_MAX / 2);
#endif
    *out = as_pointer(pool->handle);
    return CUDA_SUCCESS;
}

CUresult cuMemPoolDestroy(CUmemoryPool handle)
{
    ENTER(NEEDS_INIT | NEEDS_NO_CAPTURE);
    struct pool *pool = NULL;
    TRY(pool_find(handle, &pool));
    REQUIRE(!pool->is_default, CUDA_ERROR_INVALID_VALUE);
    struct choice *choice = choice_at(pool->location, pool->is_managed);
    if (choice->chosen == pool)
        choice->chosen = NULL;
    handle_free(&handles, pool->handle);
    pool_destroy(pool);
    return CUDA_SUCCESS;
}

CUresult cuMemPoolTrimTo(CUmemoryPool handle, size_t keep)
{
    ENTER(NEEDS_INIT | NEEDS_NO_CAPTURE);
    struct pool *pool = NULL;
    TRY(pool_find(handle, &pool));
    pool_trim(pool, keep);
    return CUDA_SUCCESS;
}

struct field {
    void *address;
    size_t size;
};

#define FIELD(member) ((struct field){&(member), sizeof(member)})

static struct field field_of(struct pool *pool, CUmemPool_attribute attribute)
{
    switch (attribute) {
    case CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES:
    case CU_MEMPOOL_ATTR_REUSE_ALLOW_OPPORTUNISTIC:
    case CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES:
        return FIELD(pool->reuse[attribute - CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES]);
    case CU_MEMPOOL_ATTR_RELEASE_THRESHOLD:
        return FIELD(pool->threshold);
    case CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT:
        return FIELD(pool->stock.size);
    case CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH:
        return FIELD(pool->reserved_high);
    case CU_MEMPOOL_ATTR_USED_MEM_CURRENT:
        return FIELD(pool->used);
    case CU_MEMPOOL_ATTR_USED_MEM_HIGH:
        return FIELD(pool->used_high);
    default:
        return (struct field){0};
    }
}

CUresult cuMemPoolGetAttribute(CUmemoryPool handle, CUmemPool_attribute attribute, void *out)
{
    ENTER(NEEDS_INIT | NEEDS_NO_CAPTURE);
    struct pool *pool = NULL;
    TRY(pool_find(handle, &pool));
    struct field field = field_of(pool, attribute);
    REQUIRE(out && field.address, CUDA_ERROR_INVALID_VALUE);
    memcpy(out, field.address, field.size);
    return CUDA_SUCCESS;
}

CUresult cuMemPoolSetAttribute(CUmemoryPool handle, CUmemPool_attribute attribute, void *value)
{
    ENTER(NEEDS_INIT | NEEDS_NO_CAPTURE);
    struct pool *pool = NULL;
    TRY(pool_find(handle, &pool));
    struct field field = field_of(pool, attribute);
    REQUIRE(value && field.address, CUDA_ERROR_INVALID_VALUE);
    /* Of the figures, only a high mark can be set, and only to zero. */
    bool is_mark = attribute == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH || attribute == CU_MEMPOOL_ATTR_USED_MEM_HIGH;
    REQUIRE(attribute <= CU_MEMPOOL_ATTR_RELEASE_THRESHOLD || (is_mark && *(const uint64_t *)value == 0),
            CUDA_ERROR_INVALID_VALUE);
    memcpy(field.address, value, field.size);
    return CUDA_SUCCESS;
}

CUresult cuMemPoolSetAccess(CUmemoryPool handle, const CUmemAccessDesc *wanted, size_t count)
{
    ENTER(NEEDS_INIT | NEEDS_NO_CAPTURE);
    struct pool *pool = NULL;
    TRY(pool_find(handle, &pool));
    REQUIRE(wanted && count > 0, CUDA_ERROR_INVALID_VALUE);
    for (size_t i = 0; i < count; i++)
        TRY(location_check_access(pool->location.gpu, &wanted[i]));
    for (size_t i = 0; i < count; i++)
        pool->access[gpu_of_ordinal(wanted[i].location.id)] = wanted[i].flags;
    return CUDA_SUCCESS;
}

CUresult cuMemPoolGetAccess(CUmemAccess_flags *out, CUmemoryPool handle, CUmemLocation *given)
{
    ENTER(NEEDS_INIT);
    struct pool *pool = NULL;
    struct location from;
    TRY(pool_find(handle, &pool));
    TRY(location_read(given, &from));
    REQUIRE(out, CUDA_ERROR_INVALID_VALUE);
    if (from.gpu != NO_GPU)
        *out = pool->access[from.gpu];
    else
        *out = pool_is_open_to_cpu(pool) ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_NONE;
    return CUDA_SUCCESS;
}
