#include "client/python/core/core.h"

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "gpupool._core", .m_size = -1};

static int fill_module(PyObject *module)
{
    PyMethodDef *const tables[] = {blocking_functions, context_functions,   memory_functions, bundle_functions,
                                   mapping_functions,  channel_functions,   export_functions, hook_functions,
                                   deferred_functions, residence_functions, modules_functions};

    for (size_t i = 0; i < ARRAY_SIZE(tables); i++)
        if (PyModule_AddFunctions(module, tables[i]) < 0)
            return -1;
    if (deferred_start() < 0)
        return -1;
    handle_type = (PyTypeObject *)PyType_FromSpec(&handle_spec);
    if (!handle_type || PyModule_AddType(module, handle_type) < 0)
        return -1;

    PyObject *exporter = PyType_FromSpec(&exporter_spec);
    int rc = PyModule_AddObjectRef(module, "Exporter", exporter);
    Py_XDECREF(exporter);
    return rc < 0 ? rc : PyModule_AddStringConstant(module, "version", PACKAGE_VERSION);
}

PyMODINIT_FUNC PyInit__core(void); // NOLINT(readability-identifier-naming): Python chooses the name

PyMODINIT_FUNC PyInit__core(void)
{
    /* A library that lacks one of our calls does not get this far: the loader has refused it. */
    if (strverscmp(gpupool_version(), PACKAGE_VERSION) < 0)
        return PyErr_Format(PyExc_ImportError, "libgpupool-client %s is older than the package's %s", gpupool_version(),
                            PACKAGE_VERSION);

    PyObject *module = PyModule_Create(&definition);
    if (module && fill_module(module) < 0)
        Py_CLEAR(module);
    return module;
}
