#include "client/python/core/array.h"
#include "client/python/core/channel.h"

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "gpupool._core", .m_size = -1};

static int add_type(PyObject *module, PyTypeObject **out, PyType_Spec *spec, PyTypeObject *base)
{
    *out = (PyTypeObject *)PyType_FromSpecWithBases(spec, (PyObject *)base);
    return *out ? PyModule_AddType(module, *out) : -1;
}

static int fill_module(PyObject *module)
{
    PyMethodDef *const tables[] = {
        blocking_functions, context_functions,   memory_functions,  bundle_functions,
        mapping_functions,  channel_functions,   export_functions,  hook_functions,
        deferred_functions, residence_functions, modules_functions, array_functions,
        party_functions,    return_functions,    event_functions,   channel_list_functions,
    };

    for (size_t i = 0; i < ARRAY_SIZE(tables); i++)
        if (PyModule_AddFunctions(module, tables[i]) < 0)
            return -1;
    if (deferred_start() < 0)
        return -1;
    if (add_type(module, &handle_type, &handle_spec, NULL) < 0 ||
        add_type(module, &bytes_type, &bytes_spec, NULL) < 0 || add_type(module, &array_type, &array_spec, NULL) < 0 ||
        add_type(module, &cell_type, &cell_spec, array_type) < 0 ||
        add_type(module, &producer_type, &producer_spec, NULL) < 0 ||
        add_type(module, &consumer_type, &consumer_spec, NULL) < 0)
        return -1;
    return PyModule_AddStringConstant(module, "version", GPUPOOL_VERSION);
}

PyMODINIT_FUNC PyInit__core(void); // NOLINT(readability-identifier-naming): Python chooses the name

PyMODINIT_FUNC PyInit__core(void)
{
    /* A library that lacks one of our calls does not get this far: the loader has refused it. */
    if (strverscmp(gpupool_version(), GPUPOOL_VERSION) < 0)
        return PyErr_Format(PyExc_ImportError, "libgpupool-client %s is older than the package's %s", gpupool_version(),
                            GPUPOOL_VERSION);

    PyObject *module = PyModule_Create(&definition);
    if (module && fill_module(module) < 0)
        Py_CLEAR(module);
    return module;
}
