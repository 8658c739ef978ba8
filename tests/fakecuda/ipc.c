/* Sharing the blocks of cuMemAlloc through IPC handles. */
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/fakecuda/context.h"
#include "tests/fakecuda/device.h"
#include "tests/fakecuda/ledger.h"
#include "tests/fakecuda/range.h"

#define MAGIC UINT64_C(0x79726f6d656d6369)

/* It has no id of the block, so that a new block at the same address can have the same handle, as on some drivers. */
struct ipc_handle {
    uint64_t magic, exporter, address, pid_namespace;
    uint32_t slot, entry, pid, uid;
};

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
        TRY(range_place(RANGE_OPENED, block, &range));
        range->context = context_current();
        range->exporter = handle.exporter;
        range->exporter_address = handle.address;
        block->ipc_mapping = range;
    }
    range->opens++;
    *out = range->base;
    return CUDA_SUCCESS;
}

EXPORT(cuIpcOpenMemHandle, CUdeviceptr *out, CUipcMemHandle bytes, unsigned flags)
{
    return cuIpcOpenMemHandle_v2(out, bytes, flags);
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
