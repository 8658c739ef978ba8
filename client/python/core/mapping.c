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

struct bundle_memory {
    struct handle *bundle;
    gpupool_range range;
    int fd;
};

/* Returns 0 with an exception, as the other converters do. */
static int as_bundle_memory(PyObject *object, struct bundle_memory *out)
{
    if (!as_bundle(object, &out->bundle))
        return 0;
    int rc = gpupool_bundle_memory(out->bundle->object, &out->range, &out->fd);
    if (rc != 0)
        raise_status(rc);
    return rc == 0;
}

static PyObject *core_bundle_memory(PyObject *module, PyObject *object)
{
    struct bundle_memory memory;

    (void)module;
    if (!as_bundle_memory(object, &memory))
        return NULL;
    return Py_BuildValue("NKi", PyLong_FromVoidPtr(memory.range.base), (unsigned long long)memory.range.size,
                         memory.range.device);
}

static PyObject *core_map_privately(PyObject *module, PyObject *object)
{
    struct bundle_memory memory;

    (void)module;
    if (!as_bundle_memory(object, &memory))
        return NULL;
    struct handle *mapping = handle_new(HANDLE_MAPPING, memory.bundle, unmap);
    if (!mapping)
        return NULL;

    /* Few pages are ever written, so the kernel is not to count them all against its commit limit. */
    void *base = mmap(NULL, memory.range.size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, memory.fd, 0);
    if (base == MAP_FAILED) {
        gpupool_set_last_error("this process cannot map the bundle once more; see vm.max_map_count, "
                               "vm.overcommit_memory and ulimit -v");
        raise_status(GPUPOOL_E_NO_MEMORY);
    } else {
        mapping->object = base;
        mapping->bytes = memory.range.size;
    }
    return handle_result(mapping, base == MAP_FAILED);
}

/* The library maps a draft privately at its commit, and views from before then may still be written to. */
static PyObject *core_allow_writes(PyObject *module, PyObject *object)
{
    struct bundle_memory memory;

    (void)module;
    if (!as_bundle_memory(object, &memory))
        return NULL;
    /* If the kernel will not commit to that much, they stay read-only. The bundle is published, so that is no error. */
    if (memory.fd >= 0)
        mprotect(memory.range.base, memory.range.size, PROT_READ | PROT_WRITE);
    return Py_NewRef(Py_None);
}

/* Some of a mapping's bytes, and where the bundle has them. */
struct stretch {
    const char *bytes;
    size_t size;
    int fd;
    size_t offset;
};

static bool differs(const struct stretch *stretch, size_t from, size_t to)
{
    char original[16384];

    for (size_t size; from < to; from += size) {
        size = min_u64(to - from, sizeof(original));
        if (pread(stretch->fd, original, size, (off_t)(stretch->offset + from)) != (ssize_t)size ||
            memcmp(stretch->bytes + from, original, size) != 0)
            return true;
    }
    return false;
}

/*
 * Blocks share pages at their ends, so a copied page may be a neighbour's doing: there the bytes decide. They also do
 * where the kernel does not say which pages are copies, as under gVisor and after a change of user.
 */
static bool is_written(const struct stretch *stretch, int pagemap)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE), size = stretch->size;
    uintptr_t start = (uintptr_t)stretch->bytes;
    uint64_t entries[2048];

    for (size_t done = 0; done < size;) {
        uintptr_t first = (start + done) / page, last = (start + size - 1) / page;
        size_t count = min_u64(last - first + 1, ARRAY_SIZE(entries));

        if (pread(pagemap, entries, count * sizeof(*entries), (off_t)(first * sizeof(*entries))) !=
            (ssize_t)(count * sizeof(*entries)))
            return differs(stretch, done, size);
        for (size_t i = 0; i < count; i++) {
            size_t part = min_u64(size - done, page - (start + done) % page);
            bool copied = (entries[i] & (PAGE_PRESENT | PAGE_SWAPPED)) && !(entries[i] & PAGE_OF_A_FILE);

            if (copied && (part == page || differs(stretch, done, done + part)))
                return true;
            done += part;
        }
    }
    return false;
}

/* The caller keeps the mapping at `base`. */
static PyObject *core_is_written(PyObject *module, PyObject *args)
{
    struct stretch stretch;
    struct handle *bundle;
    gpupool_range memory;
    char *base;

    (void)module;
    if (!PyArg_ParseTuple(args, "O&O&O&O&", as_bundle, &bundle, as_pointer, &base, as_size, &stretch.offset, as_size,
                          &stretch.size))
        return NULL;
    /* In a child that has closed the descriptor, nothing shows that the bytes are still the bundle's. */
    if (gpupool_bundle_memory(bundle->object, &memory, &stretch.fd) != GPUPOOL_OK)
        return Py_NewRef(Py_True);
    if (stretch.offset > memory.size || stretch.size > memory.size - stretch.offset)
        return PyErr_Format(PyExc_ValueError, "the range is not within the mapping");
    stretch.bytes = base + stretch.offset;

    PyThreadState *thread = PyEval_SaveThread();
    int pagemap = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
    bool written = is_written(&stretch, pagemap);
    if (pagemap >= 0)
        close(pagemap);
    PyEval_RestoreThread(thread);
    return PyBool_FromLong(written);
}

PyMethodDef mapping_functions[] = {{"bundle_memory", core_bundle_memory, METH_O},
                                   {"map_privately", core_map_privately, METH_O},
                                   {"allow_writes", core_allow_writes, METH_O},
                                   {"is_written", core_is_written, METH_VARARGS},
                                   {0}};
