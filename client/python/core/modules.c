/*
 * Listing the tensors of PyTorch modules. Each resident() block of a model does so if the process has other bundles,
 * and in Python that would be most of the block's cost.
 */
#include "client/python/core/core.h"

/* Appends the values of fields[key] but for None, or returns -1. TorchScript's tables are no dicts. */
static int append_values(PyObject *list, PyObject *fields, PyObject *key)
{
    PyObject *table = PyObject_GetItem(fields, key), *value;
    Py_ssize_t position = 0;

    if (table && !PyDict_Check(table)) {
        PyObject *items = PyMapping_Items(table);

        Py_DECREF(table);
        table = items ? PyObject_CallFunctionObjArgs((PyObject *)&PyDict_Type, items, NULL) : NULL;
        Py_XDECREF(items);
    }
    int rc = table ? 0 : -1;
    while (rc == 0 && PyDict_Next(table, &position, NULL, &value))
        rc = value == Py_None ? 0 : PyList_Append(list, value);
    Py_XDECREF(table);
    return rc;
}

static PyObject *core_list_tensors(PyObject *self, PyObject *args)
{
    PyObject *modules, *tensors, *parameters, *buffers, *children;
    Py_ssize_t limit;

    (void)self;
    if (!PyArg_ParseTuple(args, "O!O!n(UUU)", &PyList_Type, &modules, &PyList_Type, &tensors, &limit, &parameters,
                          &buffers, &children))
        return NULL;
    for (Py_ssize_t i = 0; i < PyList_Size(modules) && i < limit; i++) {
        PyObject *fields = PyObject_GenericGetDict(PyList_GetItem(modules, i), NULL);
        bool failed = !fields || append_values(tensors, fields, parameters) < 0 ||
                      append_values(tensors, fields, buffers) < 0 || append_values(modules, fields, children) < 0;

        Py_XDECREF(fields);
        if (failed)
            return NULL;
    }
    return Py_NewRef(Py_None);
}

PyMethodDef modules_functions[] = {{"list_tensors", core_list_tensors, METH_VARARGS}, {0}};
