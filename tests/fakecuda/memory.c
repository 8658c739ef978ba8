/* cuMemAlloc, and sharing its blocks through IPC handles. */
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/fakecuda/device.h"
#include "tests/fakecuda/ledger.h"
#include "tests/fakecuda/range.h"
#include "tests/fakecuda/stream.h"

#define MAGIC UINT64_C(0x79726f6d656d6369)
#define LARGE_PAGE (UINT64_C(2) << 20)
#define SMALL_ALIGNMENT UINT64_C(512)

/* It has no id of the block, so that a new block at the same address can have the same handle, as on some drivers. */
struct ipc_handle {
    uint64_t magic, exporter, address, pid_namespace;
    uint32_t slot, entry, pid, uid;
};

static CUresult place(struct block *block, enum range_kind kind, struct range **out)
{
    uint64_t size = block->entry->size;
    struct range *range = range_reserve(kind, size, size > LARGE_PAGE / 2 ? LARGE_PAGE : SMALL_ALIGNMENT);
    if (!range) {
        block_release(block);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    range->block = block;
    range->context = context_current();
    ranges_add(&mappings, range);
    *out = range;
    return CUDA_SUCCESS;
}

static CUresult allocate(CUdeviceptr *out, size_t size)
{
    REQUIRE(out && size > 0, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(size < SIZE_MAX / 2, CUDA_ERROR_OUT_OF_MEMORY);
    uint64_t charge = round_up(size, size > LARGE_PAGE / 2 ? LARGE_PAGE : SMALL_ALIGNMENT);
    struct block *block = NULL;
    struct range *range = NULL;
    TRY(block_new(context_current()->gpu, size, charge, &block));
    TRY(place(block, RANGE_ALLOCATED, &range));
    block->entry->rdma_capable = !setting(FAKECUDA_NO_RDMA);
    block->entry->address = *out = range->base;
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc_v2(CUdeviceptr *out, size_t size)
{
    ENTER(NEEDS_CONTEXT | NEEDS_NO_CAPTURE);
    return allocate(out, size);
}

static void report_importers(const struct range *range)
{
    struct entry *entry = range->block->entry;
    machine_lock();
    entry->owner = 0;
    for (unsigned slot = 0; slot < MAX_PROCESSES; slot++) {
        if (slot == machine_own_slot() || !ledger_is_held_by(entry, slot))
            continue;
        machine->freed_under_importer = true;
        misuse("process %d still has the block of %" PRIu64 " bytes at %#" PRIx64 " open", machine->processes[slot].pid,
               range->size, range->base);
    }
    machine_unlock();
}

static CUresult release(CUdeviceptr address)
{
    struct range *range = ranges_find_base(&mappings, address, RANGE_ALLOCATED);
    REQUIRE(range, CUDA_ERROR_INVALID_VALUE);
    if (range->block->entry->owner)
        report_importers(range);
    range_free(range);
    return CUDA_SUCCESS;
}

CUresult cuMemFree_v2(CUdeviceptr address)
{
    ENTER(NEEDS_CONTEXT | NEEDS_NO_CAPTURE);
    if (address == 0)
        return CUDA_SUCCESS;
    const struct range *range = ranges_find_base(&mappings, address, RANGE_ALLOCATED);
    REQUIRE(range, CUDA_ERROR_INVALID_VALUE);
    context_wait_implicitly(range->context);
    return release(address);
}

/* The stream-ordered allocator is only here so that benchmarks which compare against it can be rehearsed. */
CUresult cuMemAllocAsync(CUdeviceptr *out, size_t size, CUstream handle)
{
    ENTER(NEEDS_CONTEXT | NEEDS_NO_CAPTURE);
    struct stream *stream = NULL;
    TRY(stream_use(handle, &stream));
    return allocate(out, size);
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream handle)
{
    ENTER(NEEDS_CONTEXT | NEEDS_NO_CAPTURE);
    struct stream *stream = NULL;
    TRY(stream_use(handle, &stream));
    TRY(stream_finish(stream));
    return release(address);
}

static char default_pool;

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool *out, CUdevice device)
{
    ENTER(NEEDS_INIT);
    REQUIRE(out && gpu_of_ordinal(device) >= 0, CUDA_ERROR_INVALID_VALUE);
    *out = (CUmemoryPool)&default_pool;
    return CUDA_SUCCESS;
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void *value)
{
    ENTER(NEEDS_INIT);
    REQUIRE(pool == (CUmemoryPool)&default_pool && value, CUDA_ERROR_INVALID_VALUE);
    return attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuMemGetInfo_v2(size_t *available, size_t *total)
{
    ENTER(NEEDS_CONTEXT);
    int gpu = context_current()->gpu;
    uint64_t size = setting(FAKECUDA_MEMORY_0 + gpu);
    machine_lock();
    ledger_sweep();
    if (available)
        *available = size - smaller(size, machine->used[gpu]);
    machine_unlock();
    if (total)
        *total = size;
    return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange_v2(CUdeviceptr *base, size_t *size, CUdeviceptr inside)
{
    ENTER(NEEDS_CONTEXT);
    const struct range *range = ranges_find(&mappings, inside);
    REQUIRE(range, CUDA_ERROR_NOT_FOUND);
    if (base)
        *base = range->base;
    if (size)
        *size = range->size;
    return CUDA_SUCCESS;
}

static uint64_t pid_namespace(void)
{
    struct stat status;
    return stat("/proc/self/ns/pid", &status) == 0 ? status.st_ino : 0;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *out, CUdeviceptr address)
{
    ENTER(NEEDS_CONTEXT);
    const struct range *range = ranges_find_base(&mappings, address, RANGE_ALLOCATED);
    REQUIRE(out && range, CUDA_ERROR_INVALID_VALUE);
    if (range->size % LARGE_PAGE != 0)
        misuse("a block of %" PRIu64 " bytes is no multiple of 2 MiB, so its handle exposes its neighbours",
               range->size);
    struct ipc_handle handle = {
        .magic = MAGIC,
        .exporter = machine_self()->serial,
        .address = address,
        .pid_namespace = pid_namespace(),
        .slot = machine_own_slot(),
        .entry = block_index(range->block),
        .pid = (uint32_t)getpid(),
        .uid = geteuid(),
    };
    range->block->entry->owner = handle.exporter;
    memset(out, 0, sizeof(*out));
    memcpy(out, &handle, sizeof(handle));
    return CUDA_SUCCESS;
}

static CUresult check_may_open(const struct ipc_handle *handle)
{
    REQUIRE(handle->magic == MAGIC && handle->slot < MAX_PROCESSES && handle->entry < MAX_BLOCKS,
            CUDA_ERROR_INVALID_VALUE);
    REQUIRE(handle->pid != (uint32_t)getpid(), CUDA_ERROR_INVALID_CONTEXT);
    REQUIRE(!setting(FAKECUDA_REFUSE_IPC), CUDA_ERROR_INVALID_VALUE);
    if (setting(FAKECUDA_IPC_ANY_UID))
        return CUDA_SUCCESS;
    REQUIRE(handle->pid_namespace == pid_namespace(), CUDA_ERROR_INVALID_CONTEXT);
    return handle->uid == geteuid() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

static bool has_stale_mapping(const struct ipc_handle *handle, const struct entry *entry)
{
    for (size_t i = 0; machine->freed_under_importer && i < mappings.count; i++) {
        const struct range *range = mappings.items[i];
        if (range->exporter == handle->exporter && range->exporter_address == handle->address &&
            range->block->entry != entry)
            return true;
    }
    return false;
}

static CUresult attach(const struct ipc_handle *handle, struct block **out)
{
    struct entry *entry = &machine->entries[handle->entry];
    REQUIRE(entry->id != 0 && entry->owner == handle->exporter && entry->address == handle->address &&
                machine->processes[handle->slot].serial == handle->exporter && ledger_is_held_by(entry, handle->slot),
            CUDA_ERROR_INVALID_HANDLE);
    int gpu = context_current()->gpu;
    REQUIRE(entry->gpu == gpu || gpus_are_peers(gpu, entry->gpu), CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    REQUIRE(!has_stale_mapping(handle, entry), CUDA_ERROR_ALREADY_MAPPED);
    return block_attach(entry, -1, out);
}

CUresult cuIpcOpenMemHandle_v2(CUdeviceptr *out, CUipcMemHandle bytes, unsigned flags)
{
    ENTER(NEEDS_CONTEXT | NEEDS_NO_CAPTURE);
    REQUIRE(out && flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, CUDA_ERROR_INVALID_VALUE);
    struct ipc_handle handle;
    memcpy(&handle, &bytes, sizeof(handle));
    TRY(check_may_open(&handle));

    struct block *block = NULL;
    machine_lock();
    CUresult result = attach(&handle, &block);
    machine_unlock();
    TRY(result);

    struct range *range = block->ipc_mapping;
    if (range) {
        block_release(block);
        REQUIRE(range->context == context_current(), CUDA_ERROR_INVALID_CONTEXT);
    } else {
        TRY(place(block, RANGE_OPENED, &range));
        range->exporter = handle.exporter;
        range->exporter_address = handle.address;
        block->ipc_mapping = range;
    }
    range->opens++;
    *out = range->base;
    return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address)
{
    ENTER(NEEDS_CONTEXT | NEEDS_NO_CAPTURE);
    context_wait_implicitly(context_current());
    struct range *range = ranges_find_base(&mappings, address, RANGE_OPENED);
    REQUIRE(range, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(range->context == context_current(), CUDA_ERROR_INVALID_CONTEXT);
    if (--range->opens == 0)
        range_free(range);
    return CUDA_SUCCESS;
}
