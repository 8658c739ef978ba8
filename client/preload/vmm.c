/*
 * Memory from cuMemCreate. The driver frees it once every handle has been released and every mapping is gone, so it is
 * counted until then. No lock is held across a call of the driver, which may wait for the GPU.
 */
#include <search.h>
#include <stdlib.h>

#include "client/preload/charge.h"
#include "client/preload/pooled.h"

struct memory {
    struct account *account;
    uint64_t bytes;
    atomic_uint references; /* one for each time that a handle was given out, and one for each mapping */
};

struct handle {
    struct map_link link; /* its key is the driver's handle */
    struct memory *memory;
    unsigned count;
};

struct mapping {
    uint64_t start, end;
    struct memory *memory;
    struct mapping *next; /* while it is out of the tree */
};

static struct {
    pthread_mutex_t lock;
    struct map handles;
    void *mappings; /* a tree of tsearch() */
} known = {.lock = PTHREAD_MUTEX_INITIALIZER};

/* Accepts NULL, which stands for memory that is not counted: imported, or on the host. */
static void memory_unref(struct memory *memory)
{
    if (!memory || --memory->references > 0)
        return;
    account_give_back(memory->account, memory->bytes);
    free(memory);
}

/* ---- Handles ---- */

/* Takes the reference. */
static void handle_add(CUmemGenericAllocationHandle value, struct memory *memory)
{
    if (!memory)
        return;
    pthread_mutex_lock(&known.lock);
    struct handle *handle = map_get(&known.handles, value, struct handle, link);
    if (!handle && (handle = calloc(1, sizeof(*handle)))) {
        handle->memory = memory;
        map_insert(&known.handles, &handle->link, value);
    }
    bool is_kept = handle && handle->memory == memory;
    if (is_kept)
        handle->count++;
    pthread_mutex_unlock(&known.lock);
    if (!is_kept)
        memory_unref(memory);
}

/* False for lack of heap. */
static bool handle_add_new(CUmemGenericAllocationHandle value, const struct attempt *attempt)
{
    struct memory *memory = malloc(sizeof(*memory));

    if (!memory)
        return false;
    memory->account = attempt->account;
    memory->bytes = attempt->bytes;
    atomic_init(&memory->references, 1);
    handle_add(value, memory);
    return true; // NOLINT(clang-analyzer-unix.Malloc): the handle has the reference, or it has been dropped
}

/* A reference to its memory: a new one, or if `release` the handle's own. */
static struct memory *handle_find(CUmemGenericAllocationHandle value, bool release)
{
    if (!is_counting())
        return NULL;
    pthread_mutex_lock(&known.lock);
    struct handle *handle = map_get(&known.handles, value, struct handle, link);
    struct memory *memory = handle ? handle->memory : NULL;
    if (handle && !release) {
        memory->references++;
    } else if (handle && --handle->count == 0) {
        map_remove(&known.handles, &handle->link);
        free(handle);
    }
    pthread_mutex_unlock(&known.lock);
    return memory;
}

CUresult hook_cuMemCreate(CUmemGenericAllocationHandle *out, size_t size, const CUmemAllocationProp *properties,
                          unsigned long long flags)
{
    CUdevice device;

    if (!is_counting() || !properties || properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE ||
        REAL(cuDeviceGet)(&device, properties->location.id) != CUDA_SUCCESS)
        return REAL(cuMemCreate)(out, size, properties, flags);

    struct attempt attempt = {.account = account_get(device), .bytes = min_u64(size, MAX_COUNT)};
    while (attempt_next(&attempt))
        attempt.result = REAL(cuMemCreate)(out, size, properties, flags);
    if (attempt.result != CUDA_SUCCESS || handle_add_new(*out, &attempt))
        return attempt.result;
    REAL(cuMemRelease)(*out);
    *out = 0;
    account_give_back(attempt.account, attempt.bytes);
    return CUDA_ERROR_OUT_OF_MEMORY;
}

/* The handle is forgotten first, since another thread may be given the same value as soon as the driver has it. */
CUresult hook_cuMemRelease(CUmemGenericAllocationHandle handle)
{
    struct memory *memory = handle_find(handle, true);
    CUresult result = REAL(cuMemRelease)(handle);

    if (result == CUDA_SUCCESS)
        memory_unref(memory);
    else
        handle_add(handle, memory);
    return result;
}

/* ---- Mappings ---- */

/* Ranges that overlap compare as equal. */
static int compare(const void *left, const void *right)
{
    const struct mapping *a = left, *b = right;

    return a->end <= b->start ? -1 : a->start >= b->end;
}

/* With the lock held. */
static struct mapping *mapping_in(uint64_t start, uint64_t size)
{
    struct mapping **found = tfind(&(struct mapping){.start = start, .end = start + size}, &known.mappings, compare);

    return found ? *found : NULL;
}

static void mapping_free(struct mapping *mapping)
{
    memory_unref(mapping->memory);
    free(mapping);
}

/* Takes it. */
static void mapping_add(struct mapping *mapping)
{
    pthread_mutex_lock(&known.lock);
    struct mapping **entered = tsearch(mapping, &known.mappings, compare);
    bool is_kept = entered && *entered == mapping;
    pthread_mutex_unlock(&known.lock);
    if (!is_kept)
        mapping_free(mapping);
}

CUresult hook_cuMemMap(CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                       unsigned long long flags)
{
    struct memory *memory = handle_find(handle, false);
    struct mapping *mapping = memory ? malloc(sizeof(*mapping)) : NULL;
    CUresult result =
        memory && !mapping ? CUDA_ERROR_OUT_OF_MEMORY : REAL(cuMemMap)(address, size, offset, handle, flags);

    if (mapping && result == CUDA_SUCCESS) {
        *mapping = (struct mapping){.start = address, .end = address + size, .memory = memory};
        mapping_add(mapping);
    } else {
        free(mapping);
        memory_unref(memory);
    }
    return result;
}

/* One call may end many mappings. As with a handle, they are forgotten first. */
CUresult hook_cuMemUnmap(CUdeviceptr address, size_t size)
{
    struct mapping *ended = NULL, *mapping;

    if (!is_counting())
        return REAL(cuMemUnmap)(address, size);
    pthread_mutex_lock(&known.lock);
    while ((mapping = mapping_in(address, size))) {
        tdelete(mapping, &known.mappings, compare);
        mapping->next = ended;
        ended = mapping;
    }
    pthread_mutex_unlock(&known.lock);

    CUresult result = REAL(cuMemUnmap)(address, size);
    while ((mapping = ended)) {
        ended = mapping->next;
        (result == CUDA_SUCCESS ? mapping_free : mapping_add)(mapping);
    }
    return result;
}

/* It fails for cuMemAlloc's memory, and must for the pool's too, or NCCL would export the whole node again. */
CUresult hook_cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *out, void *address)
{
    CUresult result =
        REAL(cuMemRetainAllocationHandle)(out, pooled_has((uintptr_t)address) ? (void *)NOWHERE : address);

    if (result != CUDA_SUCCESS || !is_counting())
        return result;
    pthread_mutex_lock(&known.lock);
    struct mapping *mapping = mapping_in((uintptr_t)address, 1);
    struct memory *memory = mapping ? mapping->memory : NULL;
    if (memory)
        memory->references++;
    pthread_mutex_unlock(&known.lock);
    handle_add(*out, memory);
    return result;
}
