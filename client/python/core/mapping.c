/*
 * Private mappings of a host bundle. PyTorch has no read-only tensors, so it is given one of these: a page is the
 * bundle's own until it is first written to, and from then on a copy that only this mapping has.
 */
#include "client/python/core/core.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

/* Bits of an entry in /proc/self/pagemap. */
#define PAGE_PRESENT (UINT64_C(1) << 63)
#define PAGE_SWAPPED (UINT64_C(1) << 62)
#define PAGE_OF_A_FILE (UINT64_C(1) << 61)

static void unmap(struct handle *mapping)
{
    munmap(mapping->object, mapping->bytes);
}

static PyObject *core_bundle_memory(PyObject *module, PyObject *object)
{
    struct handle *bundle;
    gpupool_range memory;
    int fd;

    (void)module;
    if (!as_bundle(object, &bundle))
        return NULL;
    int rc = gpupool_bundle_memory(bundle->object, &memory, &fd);
    if (rc != 0)
        return raise_status(rc);
    return Py_BuildValue("NKi", PyLong_FromVoidPtr(memory.base), (unsigned long long)memory.size, memory.device);
}

static PyObject *core_map_privately(PyObject *module, PyObject *object)
{
    struct handle *bundle;
    gpupool_range memory;
    int fd;

    (void)module;
    if (!as_bundle(object, &bundle))
        return NULL;
    int rc = gpupool_bundle_memory(bundle->object, &memory, &fd);
    if (rc != 0)
        return raise_status(rc);
    struct handle *mapping = handle_new(HANDLE_MAPPING, bundle, unmap);
    if (!mapping)
        return NULL;

    /* Few pages are ever written, so the kernel is not to count them all against its commit limit. */
    void *base = mmap(NULL, memory.size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, fd, 0);
    if (base == MAP_FAILED) {
        gpupool_set_last_error("this process cannot map the bundle once more; see vm.max_map_count, "
                               "vm.overcommit_memory and ulimit -v");
        raise_status(GPUPOOL_E_NO_MEMORY);
    } else {
        mapping->object = base;
        mapping->bytes = memory.size;
    }
    return handle_result(mapping, base == MAP_FAILED);
}

/*
 * Blocks share pages at their ends, so a copied page may be a neighbour's doing: there the bytes decide. They also do
 * where the kernel does not say which pages are copies, as under gVisor and after a change of user.
 */
static bool is_written(const char *bytes, const char *original, size_t size, int pagemap)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    uint64_t entries[2048];

    for (size_t done = 0; done < size;) {
        uintptr_t first = ((uintptr_t)bytes + done) / page, last = ((uintptr_t)bytes + size - 1) / page;
        size_t count = min_u64(last - first + 1, ARRAY_SIZE(entries));

        if (pread(pagemap, entries, count * sizeof(*entries), (off_t)(first * sizeof(*entries))) !=
            (ssize_t)(count * sizeof(*entries)))
            return memcmp(bytes + done, original + done, size - done) != 0;
        for (size_t i = 0; i < count; i++) {
            size_t part = min_u64(size - done, page - ((uintptr_t)bytes + done) % page);
            bool copied = (entries[i] & (PAGE_PRESENT | PAGE_SWAPPED)) && !(entries[i] & PAGE_OF_A_FILE);

            if (copied && (part == page || memcmp(bytes + done, original + done, part) != 0))
                return true;
            done += part;
        }
    }
    return false;
}

static PyObject *core_is_written(PyObject *module, PyObject *args)
{
    struct handle *mapping;
    size_t offset, size;
    char *original;

    (void)module;
    if (!PyArg_ParseTuple(args, "O&O&O&O&", as_mapping, &mapping, as_pointer, &original, as_size, &offset, as_size,
                          &size))
        return NULL;
    if (offset > mapping->bytes || size > mapping->bytes - offset)
        return PyErr_Format(PyExc_ValueError, "the range is not within the mapping");

    PyThreadState *thread = PyEval_SaveThread();
    int pagemap = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
    bool written = is_written((char *)mapping->object + offset, original + offset, size, pagemap);
    if (pagemap >= 0)
        close(pagemap);
    PyEval_RestoreThread(thread);
    return PyBool_FromLong(written);
}

PyMethodDef mapping_functions[] = {{"bundle_memory", core_bundle_memory, METH_O},
                                   {"map_privately", core_map_privately, METH_O},
                                   {"is_written", core_is_written, METH_VARARGS},
                                   {0}};
