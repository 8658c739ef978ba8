#include "tests/contract/steps.h"

#include <stdlib.h>
#include <string.h>

CUresult driver_start(struct item *item)
{
    (void)item;
    return CU(cuInit)(0);
}

CUresult context_start(struct item *item)
{
    CUcontext context = NULL;

    TRY(driver_start(item));
    TRY(CU(cuDevicePrimaryCtxRetain)(&context, 0));
    return CU(cuCtxSetCurrent)(context);
}

CUresult free_memory(struct item *item)
{
    size_t total = 0;

    return CU(cuMemGetInfo)(&item->figure, &total);
}

CUresult memory_fill(struct item *item)
{
    TRY(CU(cuMemsetD8)(item->address, item->value, item->size));
    return CU(cuStreamSynchronize)(NULL);
}

CUresult memory_upload(struct item *item)
{
    void *bytes = malloc(item->size);

    MUST(bytes);
    CUresult result = CU(cuMemcpyHtoD)(item->address, memset(bytes, item->value, item->size), item->size);
    free(bytes);
    TRY(result);
    return CU(cuStreamSynchronize)(NULL);
}

CUresult memory_fill_by_kernel(struct item *item)
{
    kernels_load();
    TRY(kernel_fill(item->address, item->size, item->value, 0, NULL));
    return CU(cuStreamSynchronize)(NULL);
}

CUresult context_fault(struct item *item)
{
    (void)item;
    return memory_fill_by_kernel(&(struct item){.address = 256, .size = 256});
}

CUresult memory_check(struct item *item)
{
    unsigned char *bytes = malloc(item->size);

    MUST(bytes);
    CUresult result = CU(cuMemcpyDtoH)(bytes, item->address, item->size);
    if (result == CUDA_SUCCESS && !device_is_filled(DEVICE_HOST, bytes, item->value, item->size))
        result = WRONG_BYTES;
    free(bytes);
    return result;
}

CUresult ipc_create(struct item *item)
{
    TRY(CU(cuMemAlloc)(&item->address, item->size));
    TRY(memory_fill(item));
    return ipc_export(item);
}

CUresult ipc_export(struct item *item)
{
    return CU(cuIpcGetMemHandle)(&item->ipc, item->address);
}

CUresult ipc_open(struct item *item)
{
    return CU(cuIpcOpenMemHandle)(&item->address, item->ipc, item->ipc_flags);
}

CUresult ipc_close(struct item *item)
{
    return CU(cuIpcCloseMemHandle)(item->address);
}

CUresult ipc_free(struct item *item)
{
    return CU(cuMemFree)(item->address);
}

CUmemAllocationProp vmm_properties(void)
{
    return (CUmemAllocationProp){
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
        .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE},
    };
}

CUmemPoolProps pool_properties(void)
{
    return (CUmemPoolProps){.allocType = CU_MEM_ALLOCATION_TYPE_PINNED, .location = vmm_properties().location};
}

CUmemoryPool pool_current(void)
{
    CUmemoryPool pool = NULL;

    CU_MUST(CU(cuDeviceGetMemPool)(&pool, 0));
    return pool;
}

uint64_t pool_reserved(CUmemoryPool pool)
{
    cuuint64_t bytes = 0;

    CU_MUST(CU(cuMemPoolGetAttribute)(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &bytes));
    return bytes;
}

uint64_t graphs_reserved(void)
{
    cuuint64_t bytes = 0;

    CU_MUST(CU(cuDeviceGetGraphMemAttribute)(0, CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT, &bytes));
    return bytes;
}

CUDA_ARRAY3D_DESCRIPTOR array_shape(size_t width, size_t height)
{
    return (CUDA_ARRAY3D_DESCRIPTOR){.Width = width, .Height = height, .Format = CU_AD_FORMAT_FLOAT, .NumChannels = 1};
}

int gpu_attribute(CUdevice_attribute attribute)
{
    int value = 0;

    CU_MUST(CU(cuDeviceGetAttribute)(&value, attribute, 0));
    return value;
}

CUresult vmm_create(struct item *item)
{
    CUmemAllocationProp properties = vmm_properties();

    return CU(cuMemCreate)(&item->vmm, item->size, &properties, 0);
}

CUresult vmm_export(struct item *item)
{
    return CU(cuMemExportToShareableHandle)(&item->fd, item->vmm, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
}

CUresult vmm_import(struct item *item)
{
    void *fd = (void *)(intptr_t)item->fd;

    return CU(cuMemImportFromShareableHandle)(&item->vmm, fd, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
}

CUresult vmm_release(struct item *item)
{
    return CU(cuMemRelease)(item->vmm);
}

CUresult vmm_map(struct item *item)
{
    TRY(CU(cuMemAddressReserve)(&item->address, item->size, 0, 0, 0));
    return CU(cuMemMap)(item->address, item->size, item->map_offset, item->vmm, 0);
}

CUresult vmm_set_access(struct item *item)
{
    CUmemAccessDesc access = {.location = vmm_properties().location, .flags = item->access};

    return CU(cuMemSetAccess)(item->address, item->size, &access, 1);
}

CUresult vmm_unmap_only(struct item *item)
{
    return CU(cuMemUnmap)(item->address, item->size);
}

CUresult vmm_free_addresses(struct item *item)
{
    return CU(cuMemAddressFree)(item->address, item->size);
}

CUresult vmm_unmap(struct item *item)
{
    TRY(vmm_unmap_only(item));
    return vmm_free_addresses(item);
}

CUresult vmm_create_full(struct item *item)
{
    TRY(vmm_create(item));
    TRY(vmm_map(item));
    TRY(vmm_set_access(item));
    TRY(memory_fill(item));
    return vmm_export(item);
}

CUresult vmm_open(struct item *item)
{
    TRY(vmm_import(item));
    TRY(vmm_map(item));
    TRY(vmm_set_access(item));
    return vmm_release(item);
}

CUresult vmm_open_in_place(struct item *item)
{
    TRY(vmm_import(item));
    TRY(CU(cuMemMap)(item->address, item->size, 0, item->vmm, 0));
    TRY(vmm_set_access(item));
    return vmm_release(item);
}

static _Alignas(4096) char page[4096];

CUresult page_pin(struct item *item)
{
    (void)item;
    return CU(cuMemHostRegister)(page, sizeof(page), CU_MEMHOSTREGISTER_PORTABLE);
}

CUresult page_unpin(struct item *item)
{
    (void)item;
    return CU(cuMemHostUnregister)(page);
}

CUresult event_create(struct item *item)
{
    TRY(CU(cuEventCreate)(&item->event, CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING));
    return CU(cuIpcGetEventHandle)(&item->event_handle, item->event);
}

CUresult event_record_stalled(struct item *item)
{
    void *stream = device_stream_create(0, DEVICE_STREAM_NON_BLOCKING);

    device_gate_close(0, stream);
    return CU(cuEventRecord)(item->event, stream);
}

CUresult event_open(struct item *item)
{
    return CU(cuIpcOpenEventHandle)(&item->event, item->event_handle);
}

CUresult event_query(struct item *item)
{
    return CU(cuEventQuery)(item->event);
}
