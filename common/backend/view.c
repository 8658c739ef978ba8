#include "common/backend/backend.h"

int view_open(const struct backend *backend, struct view *view, const struct node_handle *handle, unsigned flags,
              struct error *err)
{
    int rc = backend->reserve(view, err);

    if (rc == 0)
        rc = backend->map(view, handle, flags, err);
    if (rc == 0)
        rc = backend->set_access(view, handle, flags, err);
    if (rc != 0)
        view_close(backend, view);
    return rc;
}

void view_close(const struct backend *backend, struct view *view)
{
    if (view->mapped)
        backend->unmap(view);
    if (view->base)
        backend->unreserve(view);
}
