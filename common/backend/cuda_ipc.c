/* IPC nodes: cuMemAlloc blocks, which stay mapped in the daemon and cannot be opened once it is gone. */
#include "common/backend/cuda_driver.h"

_Static_assert(sizeof(CUipcMemHandle) == IPC_HANDLE_SIZE, "an IPC handle travels as plain bytes");

/* A handle can be open in only one context of a process, so that is always the primary one. */
static int enter_primary(struct view *view, struct scope *scope, struct error *err)
{
    int rc = cuda_primary_context(view->gpu, true, &view->context, err);

    return rc != 0 ? rc : scope_enter(&view->context, scope, err);
}

static int ipc_create(struct backing *backing, struct error *err)
{
    CUdeviceptr base = 0;
    CUipcMemHandle handle = {0};
    struct scope scope;

    backing->handle.fd = -1;
    int rc = enter_primary(&backing->view, &scope, err);
    if (rc != 0)
        return rc;
    rc = CUDA_CALL(err, cuMemAlloc_v2, &base, backing->view.size);
    if (rc == 0) {
        backing->view.base = (void *)base;
        rc = CUDA_CALL(err, cuIpcGetMemHandle, &handle, base);
        memcpy(backing->handle.ipc, &handle, sizeof(handle));
    }
    return scope_leave(&scope, rc);
}

static bool ipc_destroy(struct backing *backing, bool unused)
{
    struct scope scope;

    (void)unused;
    if (backing->view.base && scope_enter_to_free(&backing->view.context, &scope))
        scope_leave(&scope, (int)cuda.cuMemFree_v2((CUdeviceptr)backing->view.base));
    return true;
}

static int ipc_reserve(struct view *view, struct error *err)
{
    (void)view, (void)err;
    return 0;
}

static int ipc_map(struct view *view, const struct node_handle *handle, unsigned flags, struct error *err)
{
    CUipcMemHandle ipc;
    CUdeviceptr base = 0;
    struct scope scope;

    (void)flags;
    int rc = enter_primary(view, &scope, err);
    if (rc != 0)
        return rc;
    memcpy(&ipc, handle->ipc, sizeof(ipc));
    /* The driver insists on this flag, even with one GPU. */
    rc = CUDA_CALL(err, cuIpcOpenMemHandle_v2, &base, ipc, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    view->mapped = view->writable = rc == 0;
    view->base = rc == 0 ? (void *)base : NULL;
    return scope_leave(&scope, rc);
}

/* Peers get their access as they do to cudaMalloc's memory: when the program enables it. */
static int ipc_set_access(struct view *view, const struct node_handle *handle, unsigned flags, struct error *err)
{
    (void)view, (void)handle, (void)flags, (void)err;
    return 0;
}

static void ipc_unreserve(struct view *view)
{
    view->base = NULL;
}

static void ipc_unmap(struct view *view)
{
    struct scope scope;

    if (scope_enter_to_free(&view->context, &scope))
        scope_leave(&scope, (int)cuda.cuIpcCloseMemHandle((CUdeviceptr)view->base));
    view->mapped = false;
    ipc_unreserve(view);
}

const struct backend ipc_backend = {
    .name = "ipc",
    .create = ipc_create,
    .fill = cuda_clear_slice,
    .destroy = ipc_destroy,
    .reserve = ipc_reserve,
    .map = ipc_map,
    .set_access = ipc_set_access,
    .unmap = ipc_unmap,
    .unreserve = ipc_unreserve,
};
