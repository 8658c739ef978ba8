/* VMM nodes. The exported descriptor alone keeps the memory, so it is all that the daemon holds once a node is clear.
 */
#include <unistd.h>

#include "common/backend/cuda_driver.h"

static int set_access(const struct view *view, CUdeviceptr base, bool read_only, struct error *err)
{
    CUmemAccessDesc access = {
        .location = cuda_vmm_properties(view->gpu).location,
        .flags = read_only ? CU_MEM_ACCESS_FLAGS_PROT_READ : CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
    };

    return CUDA_CALL(err, cuMemSetAccess, base, view->size, &access, 1);
}

/* Takes the handle: the mapping keeps the memory without it. */
static int map_handle(struct view *view, CUmemGenericAllocationHandle handle, bool read_only, struct error *err)
{
    CUdeviceptr base = 0;

    int rc = CUDA_CALL(err, cuMemAddressReserve, &base, view->size, view->gpu->granularity, 0, 0);
    if (rc == 0) {
        rc = CUDA_CALL(err, cuMemMap, base, view->size, 0, handle, 0);
        if (rc == 0) {
            rc = set_access(view, base, read_only, err);
            if (rc != 0)
                cuda.cuMemUnmap(base, view->size);
        }
        if (rc != 0)
            cuda.cuMemAddressFree(base, view->size);
    }
    cuda.cuMemRelease(handle);
    view->base = rc == 0 ? (void *)base : NULL;
    return rc;
}

static int vmm_map(struct view *view, const struct node_handle *handle, unsigned flags, struct error *err)
{
    CUmemGenericAllocationHandle imported;
    struct scope scope;

    int rc = scope_enter(view->gpu, &scope, err);
    if (rc != 0)
        return rc;
    view->context = scope.context_id;
    /* Import takes the descriptor's value, where export took its address. */
    rc = CUDA_CALL(err, cuMemImportFromShareableHandle, &imported, (void *)(intptr_t)handle->fd,
                   CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    if (rc == 0)
        rc = map_handle(view, imported, flags & MAP_NODE_READ_ONLY, err);
    return scope_leave(&scope, rc);
}

static int vmm_protect(struct view *view, const struct node_handle *handle, struct error *err)
{
    struct scope scope;

    (void)handle;
    int rc = scope_enter(view->gpu, &scope, err);
    return rc != 0 ? rc : scope_leave(&scope, set_access(view, (CUdeviceptr)view->base, true, err));
}

/* A VMM mapping belongs to the process and not to a context, so it has to be undone after a reset too. */
static void vmm_unmap(struct view *view)
{
    struct error ignored;
    struct scope scope;

    if (!gpu_process_is_exiting()) {
        scope_enter_if_active(view->gpu, &scope, &ignored);
        cuda.cuMemUnmap((CUdeviceptr)view->base, view->size);
        cuda.cuMemAddressFree((CUdeviceptr)view->base, view->size);
        scope_leave(&scope, 0);
    }
    view->base = NULL;
}

static int vmm_create(struct backing *backing, struct error *err)
{
    CUmemAllocationProp properties = cuda_vmm_properties(backing->view.gpu);
    CUmemGenericAllocationHandle handle;
    struct scope scope;
    int fd = -1;

    backing->handle.fd = -1;
    int rc = scope_enter(backing->view.gpu, &scope, err);
    if (rc == 0)
        rc = CUDA_CALL(err, cuMemCreate, &handle, backing->view.size, &properties, 0);
    if (rc != 0)
        return scope_leave(&scope, rc);

    rc = CUDA_CALL(err, cuMemExportToShareableHandle, &fd, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    if (rc != 0) {
        cuda.cuMemRelease(handle);
        return scope_leave(&scope, rc);
    }
    backing->handle.fd = fd;
    return scope_leave(&scope, map_handle(&backing->view, handle, false, err));
}

static int vmm_fill(struct backing *backing, struct error *err)
{
    int rc = cuda_clear_slice(backing, err);

    if (backing->filled == backing->view.size)
        vmm_unmap(&backing->view);
    return rc;
}

static bool vmm_destroy(struct backing *backing, bool unused)
{
    (void)unused;
    if (backing->view.base)
        vmm_unmap(&backing->view);
    if (backing->handle.fd >= 0)
        close(backing->handle.fd);
    return true;
}

const struct backend vmm_backend = {
    .name = "vmm",
    .create = vmm_create,
    .fill = vmm_fill,
    .destroy = vmm_destroy,
    .map = vmm_map,
    .protect = vmm_protect,
    .unmap = vmm_unmap,
};
