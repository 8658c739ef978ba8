/* Pinned host memory. Nothing is really locked, and it counts as pinned for every context. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "tests/fakecuda/queue.h"
#include "tests/fakecuda/range.h"

static void pin(void *address, size_t size, enum range_kind kind)
{
    struct range *range = zalloc(sizeof(*range));
    *range = (struct range){.base = (uintptr_t)address, .size = size, .kind = kind, .context = context_current()};
    ranges_add(&pinned, range);
}

static CUresult allocate(void **out, size_t size)
{
    REQUIRE(out && size > 0, CUDA_ERROR_INVALID_VALUE);
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(memory != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
    for (struct range *stale; (stale = ranges_find(&pinned, (uintptr_t)memory)); range_free(stale))
        misuse("host memory at %p was unmapped while it was registered", memory);
    pin(memory, size, RANGE_HOST_ALLOCATED);
    *out = memory;
    return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **out, size_t size, unsigned flags)
{
    ENTER(NEEDS_CONTEXT | NEEDS_NO_CAPTURE);
    REQUIRE(flags < 2 * CU_MEMHOSTALLOC_WRITECOMBINED, CUDA_ERROR_INVALID_VALUE);
    return allocate(out, size);
}

CUresult cuMemAllocHost_v2(void **out, size_t size)
{
    ENTER(NEEDS_CONTEXT | NEEDS_NO_CAPTURE);
    return allocate(out, size);
}

CUresult cuMemFreeHost(void *address)
{
    ENTER(NEEDS_CONTEXT | NEEDS_NO_CAPTURE);
    context_wait_implicitly(context_current());
    struct range *range = ranges_find_base(&pinned, (uintptr_t)address, RANGE_HOST_ALLOCATED);
    REQUIRE(range, CUDA_ERROR_INVALID_VALUE);
    range_free(range);
    return CUDA_SUCCESS;
}

/* The driver pins pages for writing unless told otherwise, which fails on a read-only mapping. */
static bool is_mapped(uint64_t address, uint64_t end, bool writable)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps)
        return true;
    char *line = NULL;
    size_t capacity = 0;
    while (address < end && getline(&line, &capacity, maps) > 0) {
        char *rest = NULL;
        uint64_t from = strtoull(line, &rest, 16);
        uint64_t to = strtoull(rest + 1, &rest, 16);
        if (from <= address && address < to && rest[1] == 'r' && (!writable || rest[2] == 'w'))
            address = to;
    }
    free(line);
    (void)fclose(maps);
    return address >= end;
}

CUresult cuMemHostRegister_v2(void *address, size_t size, unsigned flags)
{
    ENTER(NEEDS_CONTEXT | NEEDS_NO_CAPTURE);
    uint64_t base = (uintptr_t)address;
    REQUIRE(address && base + size > base && flags < 2 * CU_MEMHOSTREGISTER_READ_ONLY, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(!(flags & CU_MEMHOSTREGISTER_READ_ONLY) || !setting(FAKECUDA_NO_READ_ONLY_PIN), CUDA_ERROR_NOT_SUPPORTED);
    REQUIRE(!ranges_overlap(&pinned, base, size), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    REQUIRE(is_mapped(base, base + size, !(flags & CU_MEMHOSTREGISTER_READ_ONLY)), CUDA_ERROR_INVALID_VALUE);
    pin(address, size, RANGE_HOST_REGISTERED);
    return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *address)
{
    ENTER(NEEDS_CONTEXT | NEEDS_NO_CAPTURE);
    context_wait_implicitly(context_current());
    struct range *range = ranges_find_base(&pinned, (uintptr_t)address, RANGE_HOST_REGISTERED);
    REQUIRE(range, CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
    if (queue_any_touches(range->base, range->size))
        misuse("queued work of another context still uses the host memory at %p", address);
    range_free(range);
    return CUDA_SUCCESS;
}

CUresult cuMemHostGetDevicePointer_v2(CUdeviceptr *out, void *address, unsigned flags)
{
    ENTER(NEEDS_CONTEXT);
    REQUIRE(out && flags == 0 && range_is_pinned(address, 1), CUDA_ERROR_INVALID_VALUE);
    *out = (uintptr_t)address;
    return CUDA_SUCCESS;
}
