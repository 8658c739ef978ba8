/* The driver's calls are declared here by their stable ABI, so that a host-only build compiles the same code. */
#include "tests/support/device.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    MAX_DEVICES = 64,
    MAX_GATES = 4096,
    PIECE_SIZE = 1 << 20,
    ERROR_NOT_READY = 600,
    ERROR_PEER_ACCESS_ALREADY_ENABLED = 704,
    ERROR_ALREADY_REGISTERED = 712,
    ERROR_CAPTURE_INVALIDATED = 901,
    STREAM_NON_BLOCKING = 1,
    HOST_PORTABLE_AND_MAPPED = 3,
    WAIT_AT_LEAST = 0,
    CAPTURE_GLOBAL = 0,
    CAPTURE_RELAXED = 2,
    POINTER_IS_RDMA_CAPABLE = 15,
};

#define DRIVER_CALLS(X)                                                                                                \
    X(cuInit, unsigned)                                                                                                \
    X(cuDeviceGetCount, int *)                                                                                         \
    X(cuDevicePrimaryCtxRetain, void **, int)                                                                          \
    X(cuDevicePrimaryCtxRelease_v2, int)                                                                               \
    X(cuDevicePrimaryCtxReset_v2, int)                                                                                 \
    X(cuDeviceCanAccessPeer, int *, int, int)                                                                          \
    X(cuCtxCreate_v2, void **, unsigned, int)                                                                          \
    X(cuCtxDestroy_v2, void *)                                                                                         \
    X(cuCtxEnablePeerAccess, void *, unsigned)                                                                         \
    X(cuPointerGetAttribute, void *, int, uintptr_t)                                                                   \
    X(cuCtxPushCurrent_v2, void *)                                                                                     \
    X(cuCtxPopCurrent_v2, void **)                                                                                     \
    X(cuCtxGetCurrent, void **)                                                                                        \
    X(cuCtxSetCurrent, void *)                                                                                         \
    X(cuCtxSynchronize, void)                                                                                          \
    X(cuThreadExchangeStreamCaptureMode, int *)                                                                        \
    X(cuMemGetInfo_v2, size_t *, size_t *)                                                                             \
    X(cuMemHostRegister_v2, void *, size_t, unsigned)                                                                  \
    X(cuMemHostGetDevicePointer_v2, uintptr_t *, void *, unsigned)                                                     \
    X(cuMemsetD8Async, uintptr_t, unsigned char, size_t, void *)                                                       \
    X(cuMemcpyHtoDAsync_v2, uintptr_t, const void *, size_t, void *)                                                   \
    X(cuMemcpyDtoHAsync_v2, void *, uintptr_t, size_t, void *)                                                         \
    X(cuMemcpyDtoDAsync_v2, uintptr_t, uintptr_t, size_t, void *)                                                      \
    X(cuStreamCreate, void **, unsigned)                                                                               \
    X(cuStreamDestroy_v2, void *)                                                                                      \
    X(cuStreamSynchronize, void *)                                                                                     \
    X(cuStreamQuery, void *)                                                                                           \
    X(cuStreamWaitValue32_v2, void *, uintptr_t, uint32_t, unsigned)                                                   \
    X(cuStreamBeginCapture_v2, void *, int)                                                                            \
    X(cuStreamEndCapture, void *, void **)                                                                             \
    X(cuGraphInstantiateWithFlags, void **, void *, unsigned long long)                                                \
    X(cuGraphLaunch, void *, void *)                                                                                   \
    X(cuGraphDestroy, void *)                                                                                          \
    X(cuGraphExecDestroy, void *)

#define DECLARE(name, ...) int (*name)(__VA_ARGS__); // NOLINT(bugprone-macro-parentheses): a declarator
static struct {
    DRIVER_CALLS(DECLARE)
} driver;

struct gpu {
    void *context;
    void *stream; /* private; NULL until first use, and after a reset */
};

/* A gate is a wait for its word to reach `number`. Numbers only grow, so reusing a word closes no earlier gate. */
struct device_gate {
    _Atomic uint32_t *word;
    uint32_t number;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *library;
static atomic_int gpu_count;
static struct gpu gpus[MAX_DEVICES];
static _Atomic uint32_t *gate_words;
static bool gate_is_closed[MAX_GATES];

static _Noreturn void die(const char *what, int error)
{
    (void)fprintf(stderr, "test support: %s (error %d)\n", what, error);
    abort();
}

static void must(int result, const char *call)
{
    if (result != 0)
        die(call, result);
}

#define MUST(call) must(driver.call, #call)

static void open_library(void)
{
    library = dlopen("libcuda.so.1", RTLD_NOW);
}

static void *find_symbol(const char *name)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_library);
    return library ? dlsym(library, name) : NULL;
}

void *device_driver_symbol(const char *versioned_name)
{
    void *symbol = find_symbol(versioned_name);
    if (!symbol) {
        (void)fprintf(stderr, "test support: no libcuda.so.1 with %s was found\n", versioned_name);
        abort();
    }
    return symbol;
}

static void start_driver(void)
{
    if (!find_symbol("cuInit"))
        return;
#define RESOLVE(name, ...) driver.name = (__typeof__(driver.name))device_driver_symbol(#name);
    DRIVER_CALLS(RESOLVE)
    int count = 0;
    if (driver.cuInit(0) == 0 && driver.cuDeviceGetCount(&count) == 0)
        gpu_count = count < MAX_DEVICES ? count : MAX_DEVICES;
}

int device_count(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_driver);
    return gpu_count;
}

bool device_is_fake(void)
{
    return find_symbol("fakecuda_calls") != NULL;
}

bool device_has_context_events(void)
{
    return find_symbol("cuCtxRecordEvent") != NULL;
}

static void check_gpu(int device)
{
    if (device < 0 || device >= device_count())
        die("there is no such GPU", device);
}

struct visit {
    struct gpu gpu;
    int capture_mode;
    bool in_current_context; /* then gpu.stream is made on demand, and lasts for this visit */
};

/* Relaxed mode keeps a test's own reads and waits from spoiling a capture that it has begun. */
static struct visit enter(int device)
{
    struct visit visit = {.capture_mode = CAPTURE_RELAXED, .in_current_context = device == DEVICE_CURRENT};
    check_gpu(visit.in_current_context ? 0 : device);
    MUST(cuThreadExchangeStreamCaptureMode(&visit.capture_mode));
    if (visit.in_current_context) {
        MUST(cuCtxGetCurrent(&visit.gpu.context));
        if (!visit.gpu.context)
            die("DEVICE_CURRENT was used on a thread that has no context", 0);
        return visit;
    }

    pthread_mutex_lock(&lock);
    struct gpu *gpu = &gpus[device];
    if (!gpu->stream)
        MUST(cuDevicePrimaryCtxRetain(&gpu->context, device));
    MUST(cuCtxPushCurrent_v2(gpu->context));
    if (!gpu->stream)
        MUST(cuStreamCreate(&gpu->stream, STREAM_NON_BLOCKING));
    visit.gpu = *gpu;
    pthread_mutex_unlock(&lock);
    return visit;
}

static void *private_stream(struct visit *visit)
{
    if (!visit->gpu.stream)
        MUST(cuStreamCreate(&visit->gpu.stream, STREAM_NON_BLOCKING));
    return visit->gpu.stream;
}

static void leave(struct visit visit)
{
    if (!visit.in_current_context)
        MUST(cuCtxPopCurrent_v2(&visit.gpu.context));
    else if (visit.gpu.stream)
        (void)driver.cuStreamDestroy_v2(visit.gpu.stream); /* fails after a fault, which device_try_fill() reports */
    MUST(cuThreadExchangeStreamCaptureMode(&visit.capture_mode));
}

#define ON_GPU(device, call)                                                                                           \
    do {                                                                                                               \
        struct visit visit = enter(device);                                                                            \
        MUST(call);                                                                                                    \
        leave(visit);                                                                                                  \
    } while (0)

size_t device_free_memory(int device)
{
    if (device == DEVICE_HOST)
        return (size_t)sysconf(_SC_AVPHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
    size_t available = 0;
    size_t total = 0;
    ON_GPU(device, cuMemGetInfo_v2(&available, &total));
    return available;
}

void device_read(int device, void *to_host, const void *from, size_t size)
{
    if (size == 0)
        return;
    if (device == DEVICE_HOST) {
        memcpy(to_host, from, size);
        return;
    }
    struct visit visit = enter(device);
    MUST(cuMemcpyDtoHAsync_v2(to_host, (uintptr_t)from, size, private_stream(&visit)));
    MUST(cuStreamSynchronize(private_stream(&visit)));
    leave(visit);
}

void device_write(int device, void *to, const void *from_host, size_t size)
{
    if (size == 0)
        return;
    if (device == DEVICE_HOST) {
        memcpy(to, from_host, size);
        return;
    }
    struct visit visit = enter(device);
    MUST(cuMemcpyHtoDAsync_v2((uintptr_t)to, from_host, size, private_stream(&visit)));
    MUST(cuStreamSynchronize(private_stream(&visit)));
    leave(visit);
}

int device_try_fill(int device, void *to, unsigned char value, size_t size)
{
    struct visit visit = enter(device);
    int result = driver.cuMemsetD8Async((uintptr_t)to, value, size, private_stream(&visit));
    if (result == 0)
        result = driver.cuStreamSynchronize(private_stream(&visit));
    leave(visit);
    return result;
}

void device_fill(int device, void *to, unsigned char value, size_t size)
{
    if (size == 0)
        return;
    if (device == DEVICE_HOST)
        memset(to, value, size);
    else
        must(device_try_fill(device, to, value, size), "device_fill");
}

typedef void piece_visitor(const unsigned char *bytes, size_t size, uint64_t *state);

static void read_in_pieces(int device, const unsigned char *from, size_t size, piece_visitor *visit, uint64_t *state)
{
    if (size == 0)
        return;
    if (device == DEVICE_HOST) {
        visit(from, size, state);
        return;
    }
    unsigned char *piece = malloc(size < PIECE_SIZE ? size : PIECE_SIZE);
    if (!piece)
        die("out of memory", 0);
    for (size_t done = 0; done < size; done += PIECE_SIZE) {
        size_t length = size - done < PIECE_SIZE ? size - done : PIECE_SIZE;
        device_read(device, piece, from + done, length);
        visit(piece, length, state);
    }
    free(piece);
}

static void expect_value(const unsigned char *bytes, size_t size, uint64_t *value)
{
    if (bytes[0] != *value || memcmp(bytes, bytes + 1, size - 1) != 0)
        *value = UINT64_MAX;
}

bool device_is_filled(int device, const void *from, unsigned char value, size_t size)
{
    uint64_t found = value;
    read_in_pieces(device, from, size, expect_value, &found);
    return found == value;
}

static uint64_t mix(uint64_t sum, uint64_t word)
{
    sum = (sum ^ word) * 0x9e3779b97f4a7c15U;
    return sum ^ (sum >> 32);
}

static void add_to_sum(const unsigned char *bytes, size_t size, uint64_t *sum)
{
    uint64_t running = *sum;
    size_t done = 0;
    for (uint64_t word; size - done >= sizeof(word); done += sizeof(word)) {
        memcpy(&word, bytes + done, sizeof(word));
        running = mix(running, word);
    }
    for (; done < size; done++)
        running = mix(running, bytes[done]);
    *sum = running;
}

uint64_t device_checksum(int device, const void *from, size_t size)
{
    uint64_t sum = mix(1, size << 1);
    read_in_pieces(device, from, size, add_to_sum, &sum);
    return sum;
}

void *device_stream_create(int device, enum device_stream_kind kind)
{
    void *stream = NULL;
    if (device != DEVICE_HOST)
        ON_GPU(device, cuStreamCreate(&stream, kind == DEVICE_STREAM_NON_BLOCKING ? STREAM_NON_BLOCKING : 0));
    return stream;
}

void device_stream_destroy(int device, void *stream)
{
    if (device != DEVICE_HOST)
        ON_GPU(device, cuStreamDestroy_v2(stream));
}

void device_stream_sync(int device, void *stream)
{
    if (device != DEVICE_HOST)
        ON_GPU(device, cuStreamSynchronize(stream));
}

bool device_stream_is_idle(int device, void *stream)
{
    if (device == DEVICE_HOST)
        return true;
    struct visit visit = enter(device);
    int result = driver.cuStreamQuery(stream);
    if (result != ERROR_NOT_READY)
        must(result, "cuStreamQuery");
    leave(visit);
    return result == 0;
}

void device_sync(int device)
{
    if (device != DEVICE_HOST)
        ON_GPU(device, cuCtxSynchronize());
}

void device_fill_async(int device, void *to, unsigned char value, size_t size, void *stream)
{
    if (device == DEVICE_HOST)
        memset(to, value, size);
    else
        ON_GPU(device, cuMemsetD8Async((uintptr_t)to, value, size, stream));
}

void device_copy_async(int device, void *to, const void *from, size_t size, void *stream)
{
    if (device == DEVICE_HOST)
        memcpy(to, from, size);
    else
        ON_GPU(device, cuMemcpyDtoDAsync_v2((uintptr_t)to, (uintptr_t)from, size, stream));
}

static struct device_gate *gate_new(void)
{
    const size_t size = MAX_GATES * sizeof(*gate_words);
    struct device_gate *gate = malloc(sizeof(*gate));

    pthread_mutex_lock(&lock);
    if (!gate_words && (gate_words = aligned_alloc(size, size)))
        memset((void *)gate_words, 0, size);
    size_t index = 0;
    while (index < MAX_GATES && gate_is_closed[index])
        index++;
    if (!gate || !gate_words || index == MAX_GATES)
        die("there is no room for another gate", 0);
    gate_is_closed[index] = true;
    *gate = (struct device_gate){.word = &gate_words[index], .number = gate_words[index] + 1};

    /* Tried every time, since a reset undoes it. */
    int result = driver.cuMemHostRegister_v2((void *)gate_words, size, HOST_PORTABLE_AND_MAPPED);
    if (result != ERROR_ALREADY_REGISTERED)
        must(result, "cuMemHostRegister");
    pthread_mutex_unlock(&lock);
    return gate;
}

/* A host function that waited would be simpler, but could hold up the host functions of every other stream. */
struct device_gate *device_gate_close(int device, void *stream)
{
    if (device == DEVICE_HOST)
        return NULL;
    struct visit visit = enter(device);
    struct device_gate *gate = gate_new();
    uintptr_t address = 0;
    MUST(cuMemHostGetDevicePointer_v2(&address, (void *)gate->word, 0));
    MUST(cuStreamWaitValue32_v2(stream, address, gate->number, WAIT_AT_LEAST));
    leave(visit);
    return gate;
}

void device_gate_open(struct device_gate *gate)
{
    if (!gate)
        return;
    pthread_mutex_lock(&lock);
    *gate->word = gate->number;
    gate_is_closed[gate->word - gate_words] = false;
    pthread_mutex_unlock(&lock);
    free(gate);
}

void device_capture_begin(int device, void *stream)
{
    ON_GPU(device, cuStreamBeginCapture_v2(stream, CAPTURE_GLOBAL));
}

void *device_capture_end(int device, void *stream)
{
    struct visit visit = enter(device);
    void *graph = NULL;
    void *runnable = NULL;
    int result = driver.cuStreamEndCapture(stream, &graph);
    if (result != ERROR_CAPTURE_INVALIDATED) {
        must(result, "cuStreamEndCapture");
        MUST(cuGraphInstantiateWithFlags(&runnable, graph, 0));
        MUST(cuGraphDestroy(graph));
    }
    leave(visit);
    return runnable;
}

void device_graph_launch(int device, void *graph, void *stream)
{
    ON_GPU(device, cuGraphLaunch(graph, stream));
}

void device_graph_destroy(int device, void *graph)
{
    ON_GPU(device, cuGraphExecDestroy(graph));
}

void device_make_current(int device)
{
    if (device == DEVICE_HOST) {
        while (device_current_context())
            MUST(cuCtxSetCurrent(NULL));
        return;
    }
    struct visit visit = enter(device);
    leave(visit);
    MUST(cuCtxSetCurrent(visit.gpu.context));
}

void *device_current_context(void)
{
    void *loaded = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    if (!loaded)
        return NULL;
    void *context = NULL;
    int result = ((__typeof__(driver.cuCtxGetCurrent))device_driver_symbol("cuCtxGetCurrent"))(&context);
    dlclose(loaded);
    if (result != 0 || device_count() == 0)
        return NULL;
    return context;
}

void device_reset(int device)
{
    if (device == DEVICE_HOST)
        return;
    check_gpu(device);
    leave(enter(device));
    pthread_mutex_lock(&lock);
    MUST(cuDevicePrimaryCtxReset_v2(device));
    MUST(cuDevicePrimaryCtxRelease_v2(device));
    gpus[device].stream = NULL;
    pthread_mutex_unlock(&lock);
}

void *device_context_create(int device)
{
    void *context = NULL;
    check_gpu(device);
    MUST(cuCtxCreate_v2(&context, 0, device));
    return context;
}

void device_context_destroy(void *context)
{
    MUST(cuCtxDestroy_v2(context));
}

void device_context_set_current(void *context)
{
    MUST(cuCtxSetCurrent(context));
}

bool device_can_access_peer(int from, int to)
{
    int can = 0;
    check_gpu(from);
    MUST(cuDeviceCanAccessPeer(&can, from, to));
    return can;
}

void device_enable_peer_access(int from, int to)
{
    struct visit peer = enter(to);
    leave(peer);
    struct visit visit = enter(from);
    int result = driver.cuCtxEnablePeerAccess(peer.gpu.context, 0);
    if (result != ERROR_PEER_ACCESS_ALREADY_ENABLED)
        must(result, "cuCtxEnablePeerAccess");
    leave(visit);
}

bool device_is_rdma_capable(const void *address)
{
    unsigned capable = 0;
    check_gpu(0);
    MUST(cuPointerGetAttribute(&capable, POINTER_IS_RDMA_CAPABLE, (uintptr_t)address));
    return capable;
}

static bool kernel_can_reach(int device, const void *address, bool write)
{
    struct visit visit = enter(device);
    bool can = FAKE_CONTROL(fakecuda_kernel_can_reach)((uintptr_t)address, 1, write);
    leave(visit);
    return can;
}

bool device_kernel_can_read(int device, const void *address)
{
    return kernel_can_reach(device, address, false);
}

bool device_kernel_can_write(int device, const void *address)
{
    return kernel_can_reach(device, address, true);
}
