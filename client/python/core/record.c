/* A cell's fields. The library lays them out; _record.py chooses each one's kind. */
#include "client/python/core/array.h"
#include "client/python/core/channel.h"

int as_open_cell(PyObject *object, gpupool_cell **out)
{
    struct handle *handle;

    if (!as_cell(object, &handle))
        return 0;
    *out = handle->object;
    if (!*out) {
        gpupool_set_last_error("this cell is closed");
        raise_status(GPUPOOL_E_CLOSED);
    }
    return *out != NULL;
}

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
    if (!is_scalar && field->kind != GPUPOOL_FIELD_ARRAY)
        return PyBytes_FromStringAndSize(field->data, (Py_ssize_t)field->size);

    PyObject *dtype = dtype_by_code(field->dtype);
    if (!dtype)
        return NULL;
    if (is_scalar)
        return Py_BuildValue("Oy#", dtype, field->data, (Py_ssize_t)field->size);
    return Py_BuildValue("ONN", dtype, shape_new(field->shape, field->ndim), PyLong_FromVoidPtr(field->data));
}

static int add_entry(PyObject *fields, const gpupool_cell *cell, unsigned index)
{
    gpupool_field field;

    int rc = gpupool_field_at(cell, index, &field);
    if (rc != 0) {
        raise_status(rc);
        return -1;
    }
    PyObject *name = text_from(field.name), *entry = name ? entry_of(&field) : NULL;
    rc = entry ? PyDict_SetItem(fields, name, entry) : -1;
    Py_XDECREF(entry);
    Py_XDECREF(name);
    return rc;
}

PyObject *fields_of(const gpupool_cell *cell)
{
    PyObject *fields = PyDict_New();

    for (unsigned index = 0; fields && index < gpupool_field_count(cell); index++)
        if (add_entry(fields, cell, index) < 0)
            Py_CLEAR(fields);
    return fields;
}

static PyObject *core_add_array(PyObject *module, PyObject *args)
{
    uint64_t extents[GPUPOOL_MAX_DIMS];
    gpupool_cell *cell;
    const char *name;
    PyObject *shape;
    void *data;
    int code;

    (void)module;
    if (!PyArg_ParseTuple(args, "O&siO!", as_open_cell, &cell, &name, &code, &PyTuple_Type, &shape))
        return NULL;
    int ndim = shape_read(shape, extents);
    if (ndim < 0)
        return NULL;
    int rc = gpupool_field_add_array(cell, name, (gpupool_dtype)code, (unsigned)ndim, extents, &data);
    return rc != 0 ? raise_status(rc) : PyLong_FromVoidPtr(data);
}

static PyObject *core_set_value(PyObject *module, PyObject *args)
{
    const char *name, *value;
    gpupool_cell *cell;
    Py_ssize_t size;
    int kind, code;

    (void)module;
    if (!PyArg_ParseTuple(args, "O&siiy#", as_open_cell, &cell, &name, &kind, &code, &value, &size))
        return NULL;
    int rc = gpupool_field_set_value(cell, name, (gpupool_field_kind)kind, (gpupool_dtype)code, value, (size_t)size);
    return rc != 0 ? raise_status(rc) : Py_NewRef(Py_None);
}

PyMethodDef record_functions[] = {
    {"add_array", core_add_array, METH_VARARGS}, {"set_value", core_set_value, METH_VARARGS}, {0}};
