/* A cell's fields. The library lays them out, and record.py turns whatever is not plain into something that is. */
#include "client/python/core/channel.h"

/* ---- Reading ---- */

/* Python's own types come as they are. */
static PyObject *entry_of(const gpupool_field *field)
{
    bool is_scalar = field->kind == GPUPOOL_FIELD_SCALAR;

    if (field->kind == GPUPOOL_FIELD_NONE)
        return Py_NewRef(Py_None);
    if (field->kind == GPUPOOL_FIELD_TEXT)
        return PyUnicode_DecodeUTF8(field->data, (Py_ssize_t)field->size, "surrogateescape");
    if (is_scalar && field->dtype == GPUPOOL_DTYPE_I64)
        return PyLong_FromLongLong(*(const int64_t *)field->data);
    if (is_scalar && field->dtype == GPUPOOL_DTYPE_F64)
        return PyFloat_FromDouble(*(const double *)field->data);
    if (is_scalar && field->dtype == GPUPOOL_DTYPE_BOOL)
        return PyBool_FromLong(*(const uint8_t *)field->data);
    if (!is_scalar && field->kind != GPUPOOL_FIELD_ARRAY)
        return PyBytes_FromStringAndSize(field->data, (Py_ssize_t)field->size);

    PyObject *dtype = dtype_by_code(field->dtype);
    if (!dtype)
        return NULL;
    if (is_scalar)
        return Py_BuildValue("Oy#", dtype, field->data, (Py_ssize_t)field->size);
    return Py_BuildValue("ONN", dtype, shape_new(field->shape, field->ndim), PyLong_FromVoidPtr(field->data));
}

static void add_entry(const gpupool_field *field, void *arg)
{
    PyObject **entries = (PyObject **)arg;

    if (PyErr_Occurred() || (!*entries && !(*entries = PyDict_New())))
        return;
    PyObject *name = text_from(field->name), *entry = name ? entry_of(field) : NULL;
    if (entry)
        PyDict_SetItem(*entries, name, entry);
    Py_XDECREF(entry);
    Py_XDECREF(name);
}

int record_read(const gpupool_cell *cell, gpupool_field *own, PyObject **entries)
{
    int rc = gpupool_cell_visit(cell, own, add_entry, (void *)entries);

    if (PyErr_Occurred())
        return -1;
    if (rc != 0)
        raise_status(rc);
    return rc != 0 ? -1 : 0;
}

/* Python 3.11 may collect in any allocation, and a finaliser or another thread could then send or close the cell. */
static int read_acquired(struct cell *cell, const gpupool_cell *open)
{
    PyObject *entries = NULL;

    int was_enabled = PyGC_Disable();
    int failed = record_read(open, &(gpupool_field){0}, &entries);
    if (was_enabled)
        PyGC_Enable();
    if (failed)
        Py_XDECREF(entries);
    else
        cell->entries = entries;
    return failed;
}

PyObject *record_get_entries(PyObject *self, void *unused)
{
    struct cell *cell = (struct cell *)self;
    struct handle *handle = array_handle(&cell->array);

    (void)unused;
    if (!cell->entries && !cell->array.readonly && handle && handle->object && read_acquired(cell, handle->object) < 0)
        return NULL;
    return cell->entries ? Py_NewRef(cell->entries) : PyDict_New();
}

/* Numbered items, rare scalars and every error are left to the Python class. */
PyObject *record_subscript(PyObject *self, PyObject *key)
{
    struct cell *cell = (struct cell *)self;

    PyObject *entries = record_get_entries(self, NULL), *result;
    if (!entries)
        return NULL;
    struct handle *handle = array_handle(&cell->array);
    PyObject *entry = PyUnicode_CheckExact(key) ? PyDict_GetItem(entries, key) : NULL;
    if (entry && !PyTuple_CheckExact(entry))
        result = Py_NewRef(entry);
    else if (entry && PyTuple_Size(entry) == 3 && handle && !gpupool_is_forked(handle->pool))
        result = array_part(&cell->array, PyTuple_GetItem(entry, 0), PyTuple_GetItem(entry, 1),
                            PyLong_AsVoidPtr(PyTuple_GetItem(entry, 2)));
    else
        result = PyObject_CallMethod(self, "_look_up", "(O)", key);
    Py_DECREF(entries);
    return result;
}

/* ---- Writing ---- */

/* The first argument is the field's name. NULL with an exception. */
static gpupool_cell *begin_writing(PyObject *self, PyObject *const *args, bool has_all_args, const char **name)
{
    struct cell *cell = (struct cell *)self;

    if (!has_all_args || cell->array.readonly) {
        PyErr_SetString(PyExc_TypeError, "this is no way to write a field");
        return NULL;
    }
    Py_CLEAR(cell->entries);
    return PyArg_Parse(args[0], "s", name) ? cell_check_open(array_handle(&cell->array)) : NULL;
}

/* The arguments are a name, a type and a shape. Gives the array. */
PyObject *record_add_array(PyObject *self, PyObject *const *args, Py_ssize_t n_args)
{
    uint64_t extents[GPUPOOL_MAX_DIMS];
    const char *name;
    void *data;

    gpupool_cell *cell = begin_writing(self, args, n_args == 3, &name);
    int ndim = cell ? shape_read(args[2], extents) : -1;
    if (ndim < 0)
        return NULL;
    gpupool_dtype dtype = (gpupool_dtype)dtype_number(args[1], DTYPE_CODE);
    int rc = gpupool_field_add_array(cell, name, dtype, (unsigned)ndim, extents, &data);
    return rc != 0 ? raise_status(rc) : array_part((struct array *)self, args[1], args[2], data);
}

static int set_bytes(gpupool_cell *cell, const char *name, gpupool_field_kind kind, long dtype, PyObject *bytes)
{
    Py_ssize_t size;
    char *data;

    if (!bytes || PyBytes_AsStringAndSize(bytes, &data, &size) < 0)
        return -1;
    return gpupool_field_set_value(cell, name, kind, (gpupool_dtype)dtype, data, (size_t)size);
}

/* Returns a status, or -1 with an exception. */
static int set_entry(gpupool_cell *cell, const char *name, PyObject *entry)
{
    if (Py_IsNone(entry))
        return gpupool_field_set_value(cell, name, GPUPOOL_FIELD_NONE, GPUPOOL_DTYPE_U8, NULL, 0);
    if (PyBool_Check(entry))
        return gpupool_field_set_value(cell, name, GPUPOOL_FIELD_SCALAR, GPUPOOL_DTYPE_BOOL, &(bool){Py_IsTrue(entry)},
                                       1);
    if (PyLong_Check(entry)) {
        long long value = PyLong_AsLongLong(entry);
        return PyErr_Occurred() ? -1 : (int)gpupool_field_set_int(cell, name, value);
    }
    if (PyFloat_Check(entry))
        return gpupool_field_set_float(cell, name, PyFloat_AsDouble(entry));
    if (PyTuple_CheckExact(entry) && PyTuple_Size(entry) == 2)
        return set_bytes(cell, name, GPUPOOL_FIELD_SCALAR, dtype_number(PyTuple_GetItem(entry, 0), DTYPE_CODE),
                         PyTuple_GetItem(entry, 1));
    if (!PyUnicode_Check(entry))
        return set_bytes(cell, name, GPUPOOL_FIELD_BYTES, GPUPOOL_DTYPE_U8, entry);

    PyObject *text = PyUnicode_AsEncodedString(entry, "utf-8", "surrogateescape");
    int rc = set_bytes(cell, name, GPUPOOL_FIELD_TEXT, GPUPOOL_DTYPE_U8, text);
    Py_XDECREF(text);
    return rc;
}

/* The arguments are a name, and the entry of a value. */
PyObject *record_set_value(PyObject *self, PyObject *const *args, Py_ssize_t n_args)
{
    const char *name;

    gpupool_cell *cell = begin_writing(self, args, n_args == 2, &name);
    int rc = cell ? set_entry(cell, name, args[1]) : -1;
    return rc > 0 ? raise_status(rc) : none_unless(rc);
}
