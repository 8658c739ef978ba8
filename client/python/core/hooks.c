/*
 * Allocators with the signatures that PyTorch and CuPy call. They touch nothing of Python's. Each returns NULL on
 * failure. A framework may free a segment that kernels still use, so it is reused only after a wait for every stream.
 * The framework would call cudaMalloc or cudaFree here, so that wait may happen here too, unless a capture is known.
 */
#include "client/python/core/core.h"

GPUPOOL_API void *gpupool_torch_alloc(size_t size, int device, gpupool_stream stream);
GPUPOOL_API void gpupool_torch_free(void *address, size_t size, int device, gpupool_stream stream);
GPUPOOL_API void *gpupool_cupy_alloc(void *pool, size_t size, int device);
GPUPOOL_API void *gpupool_cupy_alloc_capturing(void *pool, size_t size, int device);
GPUPOOL_API void gpupool_cupy_free(void *pool, void *address, int device);

/* PyTorch passes no context. It allocates from the current one, and the others stay for their segments' sake. */
struct torch_context {
    gpupool *pool;
    const struct torch_context *next;
};

static _Atomic(const struct torch_context *) torch_contexts;
static _Atomic(gpupool *) torch_pool;

static void *allocate(gpupool *pool, size_t size, int device, bool capturing)
{
    void *address;

    if (capturing)
        return gpupool_alloc_ready(pool, device, size, GPUPOOL_ALLOC_CAPTURING, &address) == GPUPOOL_OK ? address
                                                                                                        : NULL;

    deferred_make_room();
    int rc = gpupool_alloc_ready(pool, device, size, 0, &address);

    /* Before refusing, the daemon has asked our other contexts for their memory, and some can give it only in a call.
     */
    if (rc == GPUPOOL_E_NO_MEMORY || rc == GPUPOOL_E_QUOTA) {
        deferred_make_room();
        rc = gpupool_alloc_ready(pool, device, size, 0, &address);
    }
    return rc == GPUPOOL_OK ? address : NULL;
}

/* CuPy passes no stream, so gpupool.cupy picks one of these two. */
void *gpupool_cupy_alloc(void *pool, size_t size, int device)
{
    return allocate(pool, size, device, false);
}

void *gpupool_cupy_alloc_capturing(void *pool, size_t size, int device)
{
    return allocate(pool, size, device, true);
}

void gpupool_cupy_free(void *pool, void *address, int device)
{
    (void)device;
    if (address && gpupool_free_deferred(pool, address) == GPUPOOL_OK)
        gpupool_catch_up(pool);
}

/* The driver refuses to answer for the default stream while a stream that it would wait for is being captured. */
static bool may_be_capturing(int device, gpupool_stream stream)
{
    int capturing;

    return gpupool_stream_is_capturing(device, stream, &capturing) != GPUPOOL_OK || capturing;
}

void *gpupool_torch_alloc(size_t size, int device, gpupool_stream stream)
{
    return allocate(torch_pool, size, device, may_be_capturing(device, stream));
}

void gpupool_torch_free(void *address, size_t size, int device, gpupool_stream stream)
{
    const struct torch_context *context = address ? torch_contexts : NULL;

    (void)size;
    while (context && gpupool_free_deferred(context->pool, address) != GPUPOOL_OK)
        context = context->next;
    if (context && !may_be_capturing(device, stream))
        gpupool_catch_up(context->pool);
}

/* A framework's segments do not hold their context or their allocator, and may be freed after Python has ended. */
static PyObject *core_keep_for_good(PyObject *module, PyObject *object)
{
    (void)module;
    Py_INCREF(object);
    return Py_NewRef(Py_None);
}

/* Gives a context to the hooks, for good. */
static PyObject *core_add_hooks_context(PyObject *module, PyObject *object)
{
    struct handle *handle;

    (void)module;
    if (!as_context(object, &handle))
        return NULL;
    struct torch_context *context = malloc(sizeof(*context));
    if (!context)
        return PyErr_NoMemory();
    *context = (struct torch_context){handle->pool, torch_contexts};
    torch_contexts = context;
    Py_INCREF(object);
    handle_uses_gpu(handle);
    return Py_NewRef(Py_None);
}

/* The context must have been added. */
static PyObject *core_set_torch_context(PyObject *module, PyObject *object)
{
    struct handle *handle;

    (void)module;
    if (!as_context(object, &handle))
        return NULL;
    torch_pool = handle->pool;
    return Py_NewRef(Py_None);
}

PyMethodDef hook_functions[] = {{"keep_for_good", core_keep_for_good, METH_O},
                                {"add_hooks_context", core_add_hooks_context, METH_O},
                                {"set_torch_context", core_set_torch_context, METH_O},
                                {0}};
