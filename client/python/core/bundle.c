/* Bundles. A committed bundle never changes, so looking things up in it needs no lock, and keeps the GIL. */
#include "client/python/core/array.h"

static void end_bundle(struct handle *handle)
{
    gpupool_bundle_close(handle->object);
}

/* Returns NULL with an exception. `device` is where the call wants memory. */
static struct handle *bundle_new(struct handle *context, int device)
{
    /* An open may be of the host's bundle, and then must not wait for the GPU without need. */
    int rc = device == ANY_DEVICE ? deferred_before_request(context, device) : deferred_before_load(context, device);

    return rc < 0 ? NULL : handle_new(HANDLE_BUNDLE, context, end_bundle);
}

/* The blocks say where the memory is: a bundle that belongs on a GPU may be mapped as its host copy. */
static void locate_bundle(struct handle *bundle)
{
    gpupool_block block;

    if (bundle->object && gpupool_bundle_block_count(bundle->object) > 0 &&
        gpupool_bundle_block(bundle->object, 0, &block) == GPUPOOL_OK)
        handle_locate(bundle, block.device, gpupool_bundle_describe(bundle->object)->size);
}

/* Borrows the tuple's strings. */
static int as_options(PyObject *tuple, gpupool_bundle_options *out)
{
    long long ttl_ms = 0;

    *out = (gpupool_bundle_options){.struct_size = sizeof(*out)};
    int parsed = PyArg_ParseTuple(tuple, "IIzzL", &out->flags, &out->mode, &out->group, &out->source_key, &ttl_ms);
    out->ttl_ms = ttl_ms;
    out->flags |= GPUPOOL_BUNDLE_KEEP_DESCRIPTOR; /* for mapping.c */
    return parsed;
}

/* ---- Opening and creating ---- */

static int open_bundle(struct handle *bundle, const char *name, gpupool_bundle_options *options, uint64_t deadline)
{
    options->timeout_ms = remaining_ms(deadline);
    return gpupool_bundle_open(bundle->pool, name, options, (gpupool_bundle **)&bundle->object);
}

static PyObject *core_bundle_open(PyObject *module, PyObject *args)
{
    gpupool_bundle_options options;
    struct handle *context;
    int timeout_ms, failed;
    unsigned long long id = 0;
    const char *name;

    (void)module;
    if (!PyArg_ParseTuple(args, "O&sO&i|K", as_context, &context, &name, as_options, &options, &timeout_ms, &id))
        return NULL;
    options.id = id;
    struct handle *bundle = bundle_new(context, ANY_DEVICE);
    if (!bundle)
        return NULL;
    uint64_t deadline = deadline_after(timeout_ms);
    BLOCKING(failed, context->pool, open_bundle(bundle, name, &options, deadline));
    locate_bundle(bundle);
    return handle_result(bundle, failed);
}

static PyObject *core_bundle_open_or_create(PyObject *module, PyObject *args)
{
    int device, timeout_ms, must_load = 0, failed;
    unsigned long long other_than;
    gpupool_bundle_options options;
    struct handle *context;
    const char *name;

    (void)module;
    if (!PyArg_ParseTuple(args, "O&siO&iK", as_context, &context, &name, &device, as_options, &options, &timeout_ms,
                          &other_than))
        return NULL;
    options.other_than = other_than;
    struct handle *bundle = bundle_new(context, device);
    if (!bundle)
        return NULL;
    uint64_t deadline = deadline_after(timeout_ms);
    BLOCKING(failed, context->pool,
             gpupool_bundle_open_or_create(context->pool, name, device, &options, remaining_ms(deadline),
                                           (gpupool_bundle **)&bundle->object, &must_load));
    locate_bundle(bundle);
    return Py_BuildValue("NN", handle_result(bundle, failed), PyBool_FromLong(must_load));
}

static int read_spec(PyObject *tuple, void *out)
{
    gpupool_block_spec *spec = out;
    PyObject *shape;
    int dtype;

    if (!PyArg_ParseTuple(tuple, "siO!z", &spec->tag, &dtype, &PyTuple_Type, &shape, &spec->alias_of))
        return 0;
    spec->dtype = (gpupool_dtype)dtype;
    spec->ndim = (uint32_t)PyTuple_Size(shape);
    for (uint32_t i = 0; i < spec->ndim && i < GPUPOOL_MAX_DIMS; i++)
        spec->shape[i] = PyLong_AsUnsignedLongLong(PyTuple_GetItem(shape, i));
    return !PyErr_Occurred();
}

/* A C array from a tuple, whose strings it borrows. Free it with PyMem_Free(). */
static void *read_array(PyObject *tuple, size_t item_size, int (*read_item)(PyObject *, void *), size_t *count)
{
    *count = (size_t)PyTuple_Size(tuple);
    char *items = PyMem_Calloc(*count, item_size);
    if (!items)
        return PyErr_NoMemory();

    for (size_t i = 0; i < *count; i++) {
        if (!read_item(PyTuple_GetItem(tuple, (Py_ssize_t)i), items + i * item_size)) {
            PyMem_Free(items);
            return NULL;
        }
    }
    return items;
}

static PyObject *core_bundle_create(PyObject *module, PyObject *args)
{
    gpupool_bundle_options options;
    struct handle *context;
    int device, failed = 1;
    const char *name;
    PyObject *tuple;
    size_t count;

    (void)module;
    if (!PyArg_ParseTuple(args, "O&siO&O!", as_context, &context, &name, &device, as_options, &options, &PyTuple_Type,
                          &tuple))
        return NULL;
    struct handle *bundle = bundle_new(context, device);
    if (!bundle)
        return NULL;
    gpupool_block_spec *specs = read_array(tuple, sizeof(*specs), read_spec, &count);
    if (specs)
        BLOCKING(failed, context->pool,
                 gpupool_bundle_create(context->pool, name, device, specs, count, &options,
                                       (gpupool_bundle **)&bundle->object));
    PyMem_Free(specs);
    locate_bundle(bundle);
    return handle_result(bundle, failed);
}

/* ---- Drafts. The package makes these calls on one thread at a time. ---- */

static PyObject *core_bundle_define(PyObject *module, PyObject *args)
{
    struct handle *bundle;
    PyObject *tuple;
    int failed = 1;
    size_t count;

    (void)module;
    if (!PyArg_ParseTuple(args, "O&O!", as_bundle, &bundle, &PyTuple_Type, &tuple))
        return NULL;
    gpupool_block_spec *specs = read_array(tuple, sizeof(*specs), read_spec, &count);
    if (specs)
        BLOCKING(failed, bundle->pool, gpupool_bundle_define(bundle->object, specs, count));
    PyMem_Free(specs);
    if (!failed)
        locate_bundle(bundle);
    return none_unless(failed);
}

static int read_fill(PyObject *tuple, void *out)
{
    gpupool_fill *fill = out;

    return PyArg_ParseTuple(tuple, "O&O&O&O&", as_size, &fill->block, as_size, &fill->offset, as_pointer, &fill->memory,
                            as_size, &fill->size);
}

static PyObject *core_bundle_fill(PyObject *module, PyObject *args)
{
    struct handle *bundle;
    PyObject *tuple;
    int failed = 1;
    size_t count;

    (void)module;
    if (!PyArg_ParseTuple(args, "O&O!", as_bundle, &bundle, &PyTuple_Type, &tuple))
        return NULL;
    gpupool_fill *fills = read_array(tuple, sizeof(*fills), read_fill, &count);
    /* Filling a GPU ends by freeing its page-locked stages, which waits for all GPU work inside the driver. */
    if (fills && device_await(bundle->pool, count > 0 ? bundle->device : GPUPOOL_HOST) == 0)
        BLOCKING(failed, bundle->pool, gpupool_bundle_fill(bundle->object, fills, count, NULL));
    PyMem_Free(fills);
    return none_unless(failed);
}

static PyObject *core_bundle_set_metadata(PyObject *module, PyObject *args)
{
    const char *key, *value;
    struct handle *bundle;

    (void)module;
    if (!PyArg_ParseTuple(args, "O&ss", as_bundle, &bundle, &key, &value))
        return NULL;
    int rc = gpupool_bundle_set_metadata(bundle->object, key, value);
    return rc != 0 ? raise_status(rc) : Py_NewRef(Py_None);
}

/* An interrupted commit cannot be repeated, so it is an error even if no handler raises. */
static PyObject *core_bundle_commit(PyObject *module, PyObject *args)
{
    struct handle *bundle;
    gpupool_stream stream;
    int rc;

    (void)module;
    if (!PyArg_ParseTuple(args, "O&O&", as_bundle, &bundle, as_pointer, &stream))
        return NULL;
    BLOCKING_WITH(rc, gpupool_bundle_commit(bundle->object, stream), .pool = bundle->pool, .cannot_restart = true);
    if (rc == 0)
        locate_bundle(bundle); /* one that begins asleep was filled in host memory */
    return none_unless(rc);
}

/* ---- Reading ---- */

static PyObject *block_to_tuple(const gpupool_block *block)
{
    return Py_BuildValue("O&O&NKiiN", text_from, block->tag, text_from, block->alias_of,
                         PyLong_FromVoidPtr(block->data), (unsigned long long)block->size, block->device,
                         (int)block->dtype, shape_new(block->shape, block->ndim));
}

static PyObject *core_bundle_blocks(PyObject *module, PyObject *object)
{
    struct handle *bundle;
    gpupool_block block;

    (void)module;
    if (!as_bundle(object, &bundle))
        return NULL;
    PyObject *list = PyList_New((Py_ssize_t)gpupool_bundle_block_count(bundle->object));
    for (Py_ssize_t i = 0; list && i < PyList_Size(list); i++) {
        int rc = gpupool_bundle_block(bundle->object, (size_t)i, &block);
        PyObject *item = rc != 0 ? raise_status(rc) : block_to_tuple(&block);
        if (!item || PyList_SetItem(list, i, item) < 0)
            Py_CLEAR(list);
    }
    return list;
}

static PyObject *core_bundle_metadata(PyObject *module, PyObject *object)
{
    const char *key, *value;
    struct handle *bundle;

    (void)module;
    if (!as_bundle(object, &bundle))
        return NULL;
    PyObject *list = PyList_New((Py_ssize_t)gpupool_bundle_metadata_count(bundle->object));
    for (Py_ssize_t i = 0; list && i < PyList_Size(list); i++) {
        int rc = gpupool_bundle_metadata_at(bundle->object, (size_t)i, &key, &value);
        PyObject *item = rc != 0 ? raise_status(rc) : Py_BuildValue("O&O&", text_from, key, text_from, value);
        if (!item || PyList_SetItem(list, i, item) < 0)
            Py_CLEAR(list);
    }
    return list;
}

static PyObject *holder_to_tuple(const void *item)
{
    const gpupool_bundle_holder *holder = item;

    return Py_BuildValue("IO&iK", holder->pid, text_from, holder->label, (int)holder->state,
                         (unsigned long long)holder->waiting_ms);
}

static PyObject *info_to_tuple(const gpupool_bundle_info *info)
{
    return Py_BuildValue("O&IKO&KO&iiKIiNKKKN", text_from, info->name, info->owner, (unsigned long long)info->version,
                         text_from, info->device_name, (unsigned long long)info->size, text_from, info->source_key,
                         (int)info->state, (int)info->standing, (unsigned long long)info->id, info->author,
                         info->device, PyBool_FromLong(info->flags & GPUPOOL_BUNDLE_SPILLABLE),
                         (unsigned long long)info->host_copy_bytes, (unsigned long long)info->switches,
                         (unsigned long long)info->switch_ns,
                         list_of(info->holders, info->n_holders, sizeof(*info->holders), holder_to_tuple));
}

static PyObject *core_bundle_describe(PyObject *module, PyObject *object)
{
    struct handle *bundle;

    (void)module;
    return as_bundle(object, &bundle) ? info_to_tuple(gpupool_bundle_describe(bundle->object)) : NULL;
}

static PyObject *core_bundle_is_current(PyObject *module, PyObject *object)
{
    struct handle *bundle;

    (void)module;
    return as_bundle(object, &bundle) ? PyBool_FromLong(gpupool_bundle_is_current(bundle->object)) : NULL;
}

/* Only the catalog is asked for, so the wait loads nothing onto a GPU and does not count as a use. */
static int wait_for_other(gpupool *pool, const char *name, uint64_t id, uint64_t deadline)
{
    gpupool_bundle_options options = {.struct_size = sizeof(options),
                                      .flags = GPUPOOL_BUNDLE_CATALOG_ONLY,
                                      .timeout_ms = remaining_ms(deadline),
                                      .other_than = id};
    gpupool_bundle *found = NULL;

    int rc = gpupool_bundle_open(pool, name, &options, &found);
    gpupool_bundle_close(found);
    return rc;
}

static PyObject *core_bundle_wait_for_other(PyObject *module, PyObject *args)
{
    struct handle *context;
    int timeout_ms, failed;
    unsigned long long id;
    const char *name;

    (void)module;
    if (!PyArg_ParseTuple(args, "O&sKi", as_context, &context, &name, &id, &timeout_ms))
        return NULL;
    uint64_t deadline = deadline_after(timeout_ms);
    BLOCKING(failed, context->pool, wait_for_other(context->pool, name, id, deadline));
    return none_unless(failed);
}

/* ---- Managing ---- */

static PyObject *core_bundle_list(PyObject *module, PyObject *args)
{
    gpupool_bundle_listing *listing;
    struct handle *context;
    const char *name;
    int failed;

    (void)module;
    if (!PyArg_ParseTuple(args, "O&z", as_context, &context, &name))
        return NULL;
    BLOCKING(failed, context->pool, gpupool_bundle_list(context->pool, name, &listing));
    if (failed)
        return NULL;

    PyObject *list = PyList_New((Py_ssize_t)listing->count);
    for (Py_ssize_t i = 0; list && i < PyList_Size(list); i++) {
        PyObject *item = info_to_tuple(listing->bundles[i]);
        if (!item || PyList_SetItem(list, i, item) < 0)
            Py_CLEAR(list);
    }
    gpupool_bundle_listing_free(listing);
    return list;
}

static PyObject *core_bundle_remove(PyObject *module, PyObject *args)
{
    (void)module;
    return call_by_name(args, gpupool_bundle_remove);
}

static PyObject *core_bundle_spill(PyObject *module, PyObject *args)
{
    (void)module;
    return call_by_name(args, gpupool_bundle_spill);
}

static int read_path(PyObject *bytes, void *out)
{
    return PyBytes_AsStringAndSize(bytes, out, NULL) == 0;
}

static PyObject *core_source_key(PyObject *module, PyObject *args)
{
    char key[GPUPOOL_SOURCE_KEY_SIZE];
    int failed = 1;
    size_t count;

    (void)module;
    const char **paths = read_array(args, sizeof(*paths), read_path, &count);
    if (paths)
        BLOCKING(failed, NULL, gpupool_source_key(paths, count, key));
    PyMem_Free(paths);
    return failed ? NULL : text_from(key);
}

PyMethodDef bundle_functions[] = {{"bundle_open", core_bundle_open, METH_VARARGS},
                                  {"bundle_open_or_create", core_bundle_open_or_create, METH_VARARGS},
                                  {"bundle_create", core_bundle_create, METH_VARARGS},
                                  {"bundle_define", core_bundle_define, METH_VARARGS},
                                  {"bundle_fill", core_bundle_fill, METH_VARARGS},
                                  {"bundle_set_metadata", core_bundle_set_metadata, METH_VARARGS},
                                  {"bundle_commit", core_bundle_commit, METH_VARARGS},
                                  {"bundle_blocks", core_bundle_blocks, METH_O},
                                  {"bundle_metadata", core_bundle_metadata, METH_O},
                                  {"bundle_describe", core_bundle_describe, METH_O},
                                  {"bundle_is_current", core_bundle_is_current, METH_O},
                                  {"bundle_wait_for_other", core_bundle_wait_for_other, METH_VARARGS},
                                  {"bundle_list", core_bundle_list, METH_VARARGS},
                                  {"bundle_remove", core_bundle_remove, METH_VARARGS},
                                  {"bundle_spill", core_bundle_spill, METH_VARARGS},
                                  {"source_key", core_source_key, METH_VARARGS},
                                  {0}};
