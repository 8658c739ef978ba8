/*
 * Allocators with the signatures that PyTorch and CuPy call. They touch nothing of Python's. Each returns NULL on
 * failure. A framework may free a segment that kernels still use, so a free waits its turn behind every stream.
 */
#include "client/python/core/core.h"

GPUPOOL_API void *gpupool_torch_alloc(size_t size, int device, gpupool_stream stream);
GPUPOOL_API void gpupool_torch_free(void *address, size_t size, int device, gpupool_stream stream);
GPUPOOL_API void *gpupool_cupy_alloc(void *pool, size_t size, int device);
GPUPOOL_API void gpupool_cupy_free(void *pool, void *address, int device);

/* PyTorch passes no context. It allocates from the latest, and the earlier ones stay for their segments' sake. */
struct torch_context {
    gpupool *pool;
    const struct torch_context *earlier;
};

static _Atomic(const struct torch_context *) latest;

void *gpupool_cupy_alloc(void *pool, size_t size, int device)
{
    void *address;

    return gpupool_alloc_ready(pool, device, size, 0, &address) == GPUPOOL_OK ? address : NULL;
}

void gpupool_cupy_free(void *pool, void *address, int device)
{
    (void)device;
    if (address)
        gpupool_free_deferred(pool, address);
}

/* What is carved has no work pending on any stream, so it is ready for this one. */
void *gpupool_torch_alloc(size_t size, int device, gpupool_stream stream)
{
    const struct torch_context *context = latest;

    (void)stream;
    return gpupool_cupy_alloc(context ? context->pool : NULL, size, device);
}

void gpupool_torch_free(void *address, size_t size, int device, gpupool_stream stream)
{
    (void)size, (void)device, (void)stream;
    for (const struct torch_context *context = latest; address && context; context = context->earlier)
        if (gpupool_free_deferred(context->pool, address) == GPUPOOL_OK)
            return;
}

/* A framework's segments do not hold their context or their allocator, and may be freed after Python has ended. */
static PyObject *core_keep_for_good(PyObject *module, PyObject *object)
{
    (void)module;
    Py_INCREF(object);
    return Py_NewRef(Py_None);
}

/* The context must be kept for good. */
static PyObject *core_set_torch_context(PyObject *module, PyObject *object)
{
    const struct torch_context *earlier = latest;
    struct handle *handle;

    (void)module;
    if (!as_context(object, &handle))
        return NULL;
    if (!earlier || earlier->pool != handle->pool) {
        struct torch_context *context = malloc(sizeof(*context));
        if (!context)
            return PyErr_NoMemory();
        *context = (struct torch_context){handle->pool, earlier};
        latest = context;
    }
    return Py_NewRef(Py_None);
}

PyMethodDef hook_functions[] = {
    {"keep_for_good", core_keep_for_good, METH_O}, {"set_torch_context", core_set_torch_context, METH_O}, {0}};
