/* IPC nodes: cuMemAlloc blocks, which stay mapped in the daemon and cannot be opened once it is gone. */
#include "common/backend/cuda_driver.h"

_Static_assert(sizeof(CUipcMemHandle) == IPC_HANDLE_SIZE, "an IPC handle travels as plain bytes");

static int ipc_create(struct backing *backing, struct error *err)
{
    CUdeviceptr base = 0;
    CUipcMemHandle handle = {0};
    struct scope scope;

    backing->handle.fd = -1;
    int rc = scope_enter(backing->view.gpu, &scope, err);
    if (rc != 0)
        return rc;
    rc = CUDA_CALL(err, cuMemAlloc_v2, &base, backing->view.size);
    if (rc == 0) {
        backing->view.base = (void *)base;
        backing->view.context = scope.context_id;
        rc = CUDA_CALL(err, cuIpcGetMemHandle, &handle, base);
        memcpy(backing->handle.ipc, &handle, sizeof(handle));
    }
    return scope_leave(&scope, rc);
}

static bool ipc_destroy(struct backing *backing, bool unused)
{
    struct scope scope;

    (void)unused;
    if (backing->view.base && scope_enter_existing(backing->view.gpu, backing->view.context, &scope))
        scope_leave(&scope, (int)cuda.cuMemFree_v2((CUdeviceptr)backing->view.base));
    return true;
}

static int ipc_map(struct view *view, const struct node_handle *handle, unsigned flags, struct error *err)
{
    CUipcMemHandle ipc;
    CUdeviceptr base = 0;
    struct scope scope;

    (void)flags;
    int rc = scope_enter(view->gpu, &scope, err);
    if (rc != 0)
        return rc;
    memcpy(&ipc, handle->ipc, sizeof(ipc));
    /* The driver insists on this flag, even with one GPU. */
    rc = CUDA_CALL(err, cuIpcOpenMemHandle_v2, &base, ipc, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    view->base = rc == 0 ? (void *)base : NULL;
    view->context = scope.context_id;
    return scope_leave(&scope, rc);
}

static int ipc_protect(struct view *view, const struct node_handle *handle, struct error *err)
{
    (void)view, (void)handle, (void)err;
    return 0;
}

static void ipc_unmap(struct view *view)
{
    struct scope scope;

    if (scope_enter_existing(view->gpu, view->context, &scope))
        scope_leave(&scope, (int)cuda.cuIpcCloseMemHandle((CUdeviceptr)view->base));
    view->base = NULL;
}

const struct backend ipc_backend = {
    .name = "ipc",
    .create = ipc_create,
    .fill = cuda_clear_slice,
    .destroy = ipc_destroy,
    .map = ipc_map,
    .protect = ipc_protect,
    .unmap = ipc_unmap,
};
