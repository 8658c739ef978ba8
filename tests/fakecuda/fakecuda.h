/*
 * A strict stand-in for libcuda.so.1, and the controls that tests have over it. This header needs no cuda.h.
 * Most tests reach the controls through tests/support/fake.h.
 *
 * Put the library's folder on LD_LIBRARY_PATH, and name an existing folder in FAKECUDA_DIR. Processes that name the
 * same folder share one machine with two GPUs. A process reads FAKECUDA_DIR once, at its first call, so the folder must
 * last as long as the process. A child forked after cuInit gets error 3 from every driver call, as on hardware; the
 * controls never call cuInit.
 *
 * cuGetProcAddress gives the ABI that a version names, and with the per-thread flag a _ptsz or _ptds form, which is
 * counted and made to fail as the plain one. For a call that the fake lacks it gives a function that answers 801, so
 * NVIDIA's Python packages load it. NVIDIA's runtime makes its look-ups, and gives up when cuGetExportTable refuses.
 * The same folder has a libnvidia-ml.so.1 that reports the same machine without cuInit; see nvml/nvml.h.
 *
 * What each call takes of a GPU's memory:
 *  - cuMemAlloc takes its size rounded up to 512 bytes, or to 2 MiB if it is over 1 MiB. So do pitched and managed
 *    memory, and the texels of an array that is neither sparse nor deferred. All these die with their context.
 *  - A pool grows in chunks, and outlives contexts. What is freed serves the next allocation at once, but leaves the
 *    pool only after the free has run and a stream, event or context has been synchronised.
 *  - A graph's allocations take nothing until a launch or an upload, and then chunks that stay until a trim.
 *  - Memory at a host location takes none. The CPU can use managed memory and that of a host pool, which start as zero.
 *
 * Where a driver is free to choose, the fake chooses what exposes mistakes:
 *  - Device pointers fault when the CPU touches them. New memory holds junk. Addresses and handles are reused at once.
 *  - Queued work runs only when something depends on it: a synchronisation, a host function behind it, or a query
 *    (the first says "not ready"). A plain memset, and the end of a pageable upload, are queued work too.
 *  - Reserved addresses without a mapping are never readable or writable. A copy or a memset is refused at once. A
 *    kernel, or anything in a graph, leaves the sticky error 700, even if the addresses are mapped before it is waited
 *    for. A graph holds addresses, so it uses whatever is mapped there when it runs.
 *  - Host functions run one at a time, on one thread.
 *  - During a graph capture, allocating, freeing, mapping, querying and waiting need relaxed mode. cuCtxSynchronize,
 *    cuCtxRecordEvent, and cuStreamGetId of the capturing stream, fail and spoil the capture in every mode.
 *  - cuMemFree, cuMemFreeHost, cuMemHostUnregister and cuIpcCloseMemHandle wait for the whole context. So even where
 *    the capture mode lets them succeed, they spoil every capture in that context.
 *  - After a reset, a context answers 709 until it is retained again. VMM mappings survive.
 *  - Copies between the GPUs always work. A kernel faults on the other GPU's memory unless it was given access: by
 *    cuMemSetAccess for a VMM mapping, and by cuCtxEnablePeerAccess for the rest. Both need FAKECUDA_PEER_ACCESS.
 *  - From cuInit on, a process has a listening socket named @cuda-uvmfd-..., which a forked child inherits.
 * What a driver refuses, the fake refuses. What is undefined or silent on hardware is a *misuse*: a line on standard
 * error and in $FAKECUDA_DIR/misuse, on which the harness fails the test. Among the misuses are passing the handle of a
 * context after cuCtxDestroy, and exiting while a thread named "gpupool" is inside a driver call.
 */
#ifndef FAKECUDA_H
#define FAKECUDA_H

#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#define FAKECUDA_API __attribute__((visibility("default")))

#define FAKECUDA_GPUS 2

/* Each setting comes from the variable of the same name, which a process reads for good in cuInit.
 * Numbers may end in K, M or G. CUDA_VISIBLE_DEVICES takes indices and UUIDs.
 * With a FAKECUDA_DRIVER_VERSION below 12050, dlsym finds no cuCtxRecordEvent: set it before the driver is first used.
 */
enum fakecuda_setting {
    FAKECUDA_MEMORY_0,         /* bytes on GPU 0; by default FAKECUDA_MEMORY, or 80G */
    FAKECUDA_MEMORY_1,         /* the same for GPU 1 */
    FAKECUDA_GRANULARITY,      /* of VMM sizes and addresses, a power of two; 2M */
    FAKECUDA_NO_VMM,           /* 1: the GPUs have no VMM */
    FAKECUDA_COMPUTE_MODE,     /* 0 shared, 2 prohibited, 3 one process at a time */
    FAKECUDA_REFUSE_IPC,       /* 1: no IPC handle opens, as if each came from another user */
    FAKECUDA_IPC_ANY_UID,      /* 1: another user's IPC handles do open */
    FAKECUDA_PEER_ACCESS,      /* 1: the GPUs are peers */
    FAKECUDA_NO_READ_ONLY_PIN, /* 1: cuMemHostRegister answers 801 to CU_MEMHOSTREGISTER_READ_ONLY */
    FAKECUDA_NO_RDMA,          /* 1: no memory is capable of GPUDirect RDMA, and cuMemCreate refuses to make any */
    FAKECUDA_NOT_READY,        /* 1: cuInit answers 802, as it does with NVSwitch until Fabric Manager is up */
    FAKECUDA_MISSING,          /* a bit for each GPU that cuInit does not find; a process never counts them again */
    FAKECUDA_FAILING,          /* a bit for each GPU that is counted, but answers 999 to every question */
    FAKECUDA_UNFORGIVING, /* 1: a sticky error, and a cuInit that a setting has failed, last for the process's life */
    FAKECUDA_DRIVER_VERSION, /* what cuDriverGetVersion says, and the highest that cuGetProcAddress accepts; 13050 */
    FAKECUDA_FUTURE_ALLOC,   /* 1: for versions above 13000, "cuMemAlloc" names a fakecuda_future_alloc */
    FAKECUDA_POOL_CHUNK,     /* the step in which pools and the memory of graphs grow and shrink; 32M */
    FAKECUDA_NVML_RESERVED,  /* bytes that NVML says the system keeps, on top of each GPU's memory; 0 */
    FAKECUDA_SETTINGS
};

/* An ABI that no header knows: it allocates as cuMemAlloc does, and refuses any flag. */
typedef int fakecuda_future_alloc(uint64_t *address, uint64_t flags, size_t size);

#define FAKECUDA_UNSET UINT64_MAX

/* Overrides the environment of every process, at once, until it is given FAKECUDA_UNSET. */
FAKECUDA_API void fakecuda_set(enum fakecuda_setting setting, uint64_t value);

/* The pid of a daemon stands for all its driver processes, here and in the counts below. */
#define FAKECUDA_SELF ((pid_t)0)
#define FAKECUDA_EVERYONE ((pid_t)-1)

/*
 * Delays calls, fails them, or both. A failed call has no other effect, unless the fault is sticky.
 * A process also takes faults from its environment, separated by commas:
 *     FAKECUDA_FAULTS=cuMemAlloc:nth=3:error=2,cuMemFree:delay_ms=200,any:nth=7:onward=1:error=999
 */
struct fakecuda_fault {
    pid_t pid;         /* a process, which need not have loaded the driver yet; FAKECUDA_SELF; or FAKECUDA_EVERYONE */
    const char *call;  /* with or without _v2; NULL for any call but cuGetErrorName and cuGetErrorString */
    unsigned nth;      /* 1 is the next such call; 0 is every one */
    unsigned onward;   /* 1: also every call after the nth */
    int error;         /* the CUresult to return, or 0 to go on after the delay */
    unsigned delay_ms; /* holds no lock, so other threads' calls go on */
    /*
     * 1: pass over the calls that only give something back, such as cuMemFree, and pushes and pops. With `onward`,
     * queued work ends first: on a GPU whose driver has failed for good, nothing is running any more.
     */
    unsigned gently;
    unsigned sticky; /* 1: the error stays with the calling thread's context, whose queued work is dropped */
};

FAKECUDA_API void fakecuda_inject(const struct fakecuda_fault *fault);
/* Removes every injected fault, and returns how many calls they struck. */
FAKECUDA_API uint64_t fakecuda_clear_faults(void);
/* While it is shielded, no fault counts or strikes the calls of this thread. */
FAKECUDA_API void fakecuda_shield(int shielded);

/* How many times a process, alive or lately dead, has made a call; NULL counts all. An unknown name aborts. */
FAKECUDA_API uint64_t fakecuda_calls(pid_t pid, const char *call);

/* The bytes that such a process has copied, by copies that have run. */
struct fakecuda_copied {
    uint64_t to_device, to_host;
};
FAKECUDA_API struct fakecuda_copied fakecuda_bytes_copied(pid_t pid);

/* Over all processes. `gpu` is the machine's index, whatever CUDA_VISIBLE_DEVICES says. */
FAKECUDA_API uint64_t fakecuda_bytes_in_use(int gpu);
FAKECUDA_API unsigned fakecuda_contexts(int gpu);

/* What the fake NVML knows of a GPU. The call returns 0 if FAKECUDA_DIR is of no use. */
struct fakecuda_gpu {
    const char *name, *uuid;
    uint64_t size, used, reserved; /* `used` is at most `size`, and neither includes `reserved` */
    int is_missing, is_failing;
};
FAKECUDA_API int fakecuda_describe(int gpu, struct fakecuda_gpu *out);

/* A kernel that outlives its process: the fill pins its memory, and happens when any process lands it. */
FAKECUDA_API void fakecuda_late_fill(uint64_t address, unsigned char value, size_t size);
FAKECUDA_API void fakecuda_land_late_fills(void);

/*
 * The fake runs no GPU code. Any image loads as a module, and cuModuleGetFunction finds the stand-ins registered here.
 * A stand-in runs once per launch, in stream order, does the work of the whole grid, and may call only
 * fakecuda_kernel_memory(). `sizes` gives the size of each of the kernel's parameters, and ends with 0.
 */
typedef void fakecuda_kernel(void **parameters);
FAKECUDA_API void fakecuda_register_kernel(const char *name, fakecuda_kernel *stand_in, const size_t *sizes);
/* The bytes behind a device range. NULL if a kernel would fault there; the context then has the sticky error 700. */
FAKECUDA_API void *fakecuda_kernel_memory(uint64_t address, size_t size, int writable);
/* Whether a kernel in this thread's current context could use the range. It runs nothing, so it leaves no error. */
FAKECUDA_API int fakecuda_kernel_can_reach(uint64_t address, size_t size, int writable);

#endif
