/*
 * VMM nodes. The exported descriptor alone keeps the memory, so it is all that the daemon holds once a node is clear.
 * A mapping belongs to the process and not to a context: every context can use it, and it outlives them all.
 */
#include <unistd.h>

#include "common/backend/cuda_driver.h"

static int enter(const struct view *view, struct scope *scope, struct error *err)
{
    struct gpu_context context;

    return scope_enter_gpu(view->gpu, &context, scope, err);
}

/* Undoing a mapping is no reason to make a context. */
static bool enter_to_free(const struct view *view, struct scope *scope)
{
    struct gpu_context context;
    struct error ignored;

    if (cuda_primary_context(view->gpu, false, &context, &ignored) != 0 || context.id == 0)
        context = (struct gpu_context){0};
    return scope_enter_to_free(&context, scope);
}

static int vmm_reserve(struct view *view, struct error *err)
{
    CUdeviceptr base = 0;
    struct scope scope;

    int rc = enter(view, &scope, err);
    if (rc == 0)
        rc = CUDA_CALL(err, cuMemAddressReserve, &base, view->size, view->gpu->granularity, 0, 0);
    view->base = rc == 0 ? (void *)base : NULL;
    return scope_leave(&scope, rc);
}

/* Takes the handle: the mapping keeps the memory without it. */
static int map_handle(struct view *view, CUmemGenericAllocationHandle handle, struct error *err)
{
    int rc = CUDA_CALL(err, cuMemMap, (CUdeviceptr)view->base, view->size, 0, handle, 0);

    view->mapped = rc == 0;
    cuda.cuMemRelease(handle);
    return rc;
}

static int vmm_map(struct view *view, const struct node_handle *handle, unsigned flags, struct error *err)
{
    CUmemGenericAllocationHandle imported;
    struct scope scope;

    (void)flags;
    int rc = enter(view, &scope, err);
    /* Import takes the descriptor's value, where export took its address. */
    if (rc == 0)
        rc = CUDA_CALL(err, cuMemImportFromShareableHandle, &imported, (void *)(intptr_t)handle->fd,
                       CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    return scope_leave(&scope, rc != 0 ? rc : map_handle(view, imported, err));
}

static int vmm_set_access(struct view *view, const struct node_handle *handle, unsigned flags, struct error *err)
{
    const struct cuda_gpu *gpu = cuda_gpu_of(view->gpu);
    size_t count = 1 + (flags & MAP_NODE_PEERS ? gpu->n_peers : 0);
    CUmemAccessDesc access[1 + MAX_PEERS];
    struct scope scope;

    (void)handle;
    for (size_t i = 0; i < count; i++)
        access[i] = (CUmemAccessDesc){
            .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = i == 0 ? gpu->device : gpu->peers[i - 1]},
            .flags = flags & MAP_NODE_READ_ONLY ? CU_MEM_ACCESS_FLAGS_PROT_READ : CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    int rc = enter(view, &scope, err);
    if (rc != 0)
        return rc;
    CUresult result = cuda.cuMemSetAccess((CUdeviceptr)view->base, view->size, access, count);
    /* Without NVSwitch a GPU can have only eight peers at once. Its own kernels must still get their memory. */
    while (result == CUDA_ERROR_TOO_MANY_PEERS && --count > 0)
        result = cuda.cuMemSetAccess((CUdeviceptr)view->base, view->size, access, count);
    view->writable = !(flags & MAP_NODE_READ_ONLY);
    return scope_leave(&scope, cuda_status(result, "cuMemSetAccess", err));
}

static void vmm_unmap(struct view *view)
{
    struct scope scope;

    if (enter_to_free(view, &scope))
        scope_leave(&scope, (int)cuda.cuMemUnmap((CUdeviceptr)view->base, view->size));
    view->mapped = false;
}

static void vmm_unreserve(struct view *view)
{
    struct scope scope;

    if (enter_to_free(view, &scope))
        scope_leave(&scope, (int)cuda.cuMemAddressFree((CUdeviceptr)view->base, view->size));
    view->base = NULL;
}

static int vmm_create(struct backing *backing, struct error *err)
{
    CUmemAllocationProp properties = cuda_vmm_properties(backing->view.gpu);
    CUmemGenericAllocationHandle handle;
    struct scope scope;
    int fd = -1;

    backing->handle.fd = -1;
    int rc = enter(&backing->view, &scope, err);
    if (rc == 0)
        rc = CUDA_CALL(err, cuMemCreate, &handle, backing->view.size, &properties, 0);
    if (rc != 0)
        return scope_leave(&scope, rc);

    rc = CUDA_CALL(err, cuMemExportToShareableHandle, &fd, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    if (rc == 0) {
        backing->handle.fd = fd;
        rc = vmm_reserve(&backing->view, err);
    }
    if (rc == 0)
        rc = map_handle(&backing->view, handle, err);
    else
        cuda.cuMemRelease(handle);
    return scope_leave(&scope, rc != 0 ? rc : vmm_set_access(&backing->view, &backing->handle, 0, err));
}

static int vmm_fill(struct backing *backing, struct error *err)
{
    int rc = cuda_clear_slice(backing, err);

    if (backing->filled == backing->view.size)
        view_close(&vmm_backend, &backing->view);
    return rc;
}

static bool vmm_destroy(struct backing *backing, bool unused)
{
    (void)unused;
    view_close(&vmm_backend, &backing->view);
    if (backing->handle.fd >= 0)
        close(backing->handle.fd);
    return true;
}

const struct backend vmm_backend = {
    .name = "vmm",
    .create = vmm_create,
    .fill = vmm_fill,
    .destroy = vmm_destroy,
    .reserve = vmm_reserve,
    .map = vmm_map,
    .set_access = vmm_set_access,
    .unmap = vmm_unmap,
    .unreserve = vmm_unreserve,
};
