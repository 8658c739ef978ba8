/*
 * torch.asarray() takes whatever has a buffer for one dimension of float32. Its request is the same as that of
 * readinto() or torch.frombuffer(), and it has no hook for other types, so only the C stack tells it from them.
 */
#include "client/python/core/array.h"

#include <unwind.h>

/* Ours, Python's, and the three of PyTorch's between its entry point and the request, with some to spare. */
#define MOST_FRAMES 10

struct search {
    uintptr_t function;
    int frames_left;
    bool found;
};

static _Unwind_Reason_Code look_at_frame(struct _Unwind_Context *frame, void *arg)
{
    struct search *search = arg;

    search->found = _Unwind_GetRegionStart(frame) == search->function;
    return search->found || --search->frames_left == 0 ? _URC_END_OF_STACK : _URC_NO_REASON;
}

/* 0 until the program has imported PyTorch. */
static uintptr_t find_asarray(void)
{
    if (PyErr_Occurred()) /* PyTorch makes its second request with the first one's refusal still set */
        return 0;
    PyObject *torch = PyDict_GetItemString(PyImport_GetModuleDict(), "torch._C");
    PyObject *functions = torch ? PyObject_GetAttrString(torch, "_VariableFunctions") : NULL;
    PyObject *asarray = functions ? PyObject_GetAttrString(functions, "asarray") : NULL;
    uintptr_t address = asarray && PyCFunction_Check(asarray) ? (uintptr_t)PyCFunction_GetFunction(asarray) : 0;

    Py_XDECREF(asarray);
    Py_XDECREF(functions);
    PyErr_Clear();
    return address;
}

bool is_called_by_torch_asarray(void)
{
    static uintptr_t asarray;

    if (!asarray && !(asarray = find_asarray()))
        return false;
    struct search search = {.function = asarray, .frames_left = MOST_FRAMES};
    _Unwind_Backtrace(look_at_frame, &search);
    return search.found;
}
