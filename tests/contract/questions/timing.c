/* Questions about when things happen, and how long they take. */
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/pidfd.h>
#include <unistd.h>

#include "tests/contract/questions/questions.h"

enum {
    PAGE = 4096,
    COUNT_MS = 5000,
    WATCH_MS = 1500, /* after a kill */
    LONG_KERNEL_MS = 200,
    SAMPLES = 9,
    MPS_ENABLED = 133, /* a device attribute that cuda.h names only from 12.3 */
};

static double ms_between(uint64_t from, uint64_t to)
{
    return (double)(int64_t)(to - from) / NS_PER_MS;
}

static uint64_t watch_deadline(void)
{
    return deadline_after(device_is_fake() ? WATCH_MS / 20 : WATCH_MS);
}

static void *map_page(int fd)
{
    void *page = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);

    MUST(page != MAP_FAILED);
    return page;
}

/* The kernel counts in shared host memory, where a process without CUDA sees each write as it lands. */
static CUresult start_counting(struct item *item)
{
    void *page = map_page(item->fd);

    kernels_load();
    TRY(CU(cuMemHostRegister)(page, PAGE, CU_MEMHOSTREGISTER_DEVICEMAP));
    TRY(CU(cuMemHostGetDevicePointer)(&item->address, page, 0));
    return kernel_count(item->address, COUNT_MS, NULL);
}

static CUresult poll_default_stream(struct item *item)
{
    (void)item;
    return CU(cuStreamQuery)(NULL);
}

/* The child keeps the driver's descriptors, but not the socket, and ends by itself. */
static CUresult fork_idle_child(struct item *item)
{
    pid_t pid = fork();

    (void)item;
    MUST(pid >= 0);
    if (pid == 0) {
        close(STDERR_FILENO + 1);
        sleep_ms(device_is_fake() ? WATCH_MS / 10 : 2 * WATCH_MS);
        _exit(0);
    }
    return CUDA_SUCCESS;
}

static void watch_kill(const char *subject, bool with_child)
{
    struct peer writer = peer_start(NULL);

    MUST((writer.item.fd = memfd_create("counter", MFD_CLOEXEC)) >= 0 && ftruncate(writer.item.fd, PAGE) == 0);
    volatile uint64_t *counter = map_page(writer.item.fd);
    if (with_child)
        CU_MUST(peer_do(&writer, fork_idle_child));
    CU_MUST(peer_do(&writer, start_counting));
    WAIT_UNTIL(peer_do(&writer, poll_default_stream) != PEER_DIED && *counter > 0);

    struct pollfd ends[] = {{writer.child->socket, POLLIN}, {pidfd_open(writer.child->pid, 0), POLLIN}};
    uint64_t ended[ARRAY_SIZE(ends)] = {0}, seen = *counter, killed = now_ns(), last_write = killed;
    MUST(ends[1].fd >= 0 && kill(writer.child->pid, SIGKILL) == 0);
    for (uint64_t deadline = watch_deadline(); now_ns() < deadline || !ended[0] || !ended[1];) {
        MUST(poll(ends, ARRAY_SIZE(ends), 0) >= 0);
        for (size_t i = 0; i < ARRAY_SIZE(ends); i++)
            if (ends[i].revents && !ended[i])
                ended[i] = now_ns();
        if (*counter != seen) {
            seen = *counter;
            last_write = now_ns();
        }
    }
    answer_text(subject, "last write %.2f ms after the kill, end of file %.2f, pidfd %.2f%s",
                ms_between(killed, last_write), ms_between(killed, ended[0]), ms_between(killed, ended[1]),
                last_write > ended[1] ? ": WRITTEN AFTER THE PIDFD" : "");
    child_wait(writer.child);
}

void ask_last_write(void)
{
    answer_text("MPS", device_attribute((CUdevice_attribute)MPS_ENABLED) ? "in use" : "not in use");
    watch_kill("alone", false);
    watch_kill("with a forked child alive", true);
}

static CUresult open_gate_by_cpu_store(struct item *item)
{
    void *stream = device_stream_create(0, DEVICE_STREAM_NON_BLOCKING);
    struct device_gate *gate = device_gate_close(0, stream);

    (void)item;
    sleep_ms(10);
    device_gate_open(gate);
    return CU(cuStreamSynchronize)(stream);
}

void ask_dead_recorder(void)
{
    struct peer recorder = peer_start(NULL), waiter = peer_start(NULL);
    CUresult result = CUDA_ERROR_NOT_READY;

    CU_MUST(peer_do(&recorder, event_create));
    CU_MUST(peer_do(&recorder, event_record_stalled));
    item_hand_over(&waiter.item, &recorder.item);
    CU_MUST(peer_do(&waiter, event_open));
    answer("querying a pending event", peer_do(&waiter, event_query));
    child_kill(recorder.child);
    for (uint64_t deadline = watch_deadline(); result == CUDA_ERROR_NOT_READY && now_ns() < deadline; sleep_ms(1))
        result = peer_do(&waiter, event_query);
    answer("querying it after its recorder was killed", result);
    answer("ending a wait for a value with a CPU store", peer_do(&waiter, open_gate_by_cpu_store));
}

/* In this order each finds the item as it needs it. */
static const struct call {
    const char *name;
    step_fn *step;
} calls[] = {
    {"cuIpcOpenMemHandle", ipc_open},
    {"cuIpcCloseMemHandle", ipc_close},
    {"cuMemImportFromShareableHandle", vmm_import},
    {"cuMemAddressReserve and cuMemMap", vmm_map},
    {"cuMemSetAccess", vmm_set_access},
    {"cuMemUnmap", vmm_unmap_only},
    {"cuMemAddressFree", vmm_free_addresses},
    {"cuMemRelease", vmm_release},
    {"cuMemHostRegister, of one page", page_pin},
    {"cuMemHostUnregister, of one page", page_unpin},
    {"cuEventQuery", event_query},
};

static CUresult time_behind_kernel(struct item *item)
{
    void *stream = device_stream_create(0, DEVICE_STREAM_NON_BLOCKING);
    CUdeviceptr scratch = 0;

    kernels_load();
    TRY(CU(cuMemAlloc)(&scratch, PAGE));
    TRY(CU(cuEventCreate)(&item->event, CU_EVENT_DISABLE_TIMING));
    for (size_t i = 0; i < ARRAY_SIZE(calls); i++) {
        TRY(kernel_fill(scratch, PAGE, 0, LONG_KERNEL_MS, stream));
        uint64_t start = now_ns();
        TRY(calls[i].step(item));
        answer_text(calls[i].name, "%.2f ms", ms_between(start, now_ns()));
        TRY(CU(cuCtxSynchronize)());
    }
    return CUDA_SUCCESS;
}

struct intruder {
    step_fn *step;
    struct item *item;
    CUstreamCaptureMode mode;
    CUresult result;
};

static void *intrude(void *arg)
{
    struct intruder *intruder = arg;

    device_make_current(0);
    CU_MUST(CU(cuThreadExchangeStreamCaptureMode)(&intruder->mode));
    intruder->result = intruder->step(intruder->item);
    return NULL;
}

/* The call has succeeded by the time this returns, so that the next finds its item ready. */
static bool spoils_capture(step_fn *step, struct item *item, CUstreamCaptureMode mode)
{
    struct intruder intruder = {step, item, mode};
    void *stream = device_stream_create(0, DEVICE_STREAM_NON_BLOCKING);
    pthread_t thread;

    device_capture_begin(0, stream);
    MUST(pthread_create(&thread, NULL, intrude, &intruder) == 0 && pthread_join(thread, NULL) == 0);
    void *graph = device_capture_end(0, stream);
    if (graph)
        device_graph_destroy(0, graph);
    if (intruder.result != CUDA_SUCCESS)
        CU_MUST(step(item));
    return !graph;
}

static CUresult try_during_captures(struct item *item)
{
    bool spoils[ARRAY_SIZE(calls)];

    for (size_t i = 0; i < ARRAY_SIZE(calls); i++)
        spoils[i] = spoils_capture(calls[i].step, item, CU_STREAM_CAPTURE_MODE_GLOBAL);
    for (size_t i = 0; i < ARRAY_SIZE(calls); i++)
        answer_text(calls[i].name, "%s in global mode, %s in relaxed mode", spoils[i] ? "spoils" : "harmless",
                    spoils_capture(calls[i].step, item, CU_STREAM_CAPTURE_MODE_RELAXED) ? "spoils" : "harmless");
    return CUDA_SUCCESS;
}

static void export_both_kinds(struct peer *exporter, struct peer *importer)
{
    CU_MUST(peer_do(exporter, ipc_create));
    CU_MUST(peer_do(exporter, vmm_create_full));
    item_hand_over(&importer->item, &exporter->item);
}

void ask_blocking(void)
{
    struct peer exporter = peer_start(NULL), importer = peer_start(NULL);

    export_both_kinds(&exporter, &importer);
    printf("  behind a kernel of %d ms on a non-blocking stream\n", LONG_KERNEL_MS);
    CU_MUST(peer_do(&importer, time_behind_kernel));
    puts("  while another thread captures a graph");
    CU_MUST(peer_do(&importer, try_during_captures));
}

static CUresult allocate(struct item *item)
{
    return CU(cuMemAlloc)(&item->address, item->size);
}

static CUresult allocate_and_free_async(struct item *item)
{
    TRY(CU(cuMemAllocAsync)(&item->address, item->size, NULL));
    return CU(cuMemFreeAsync)(item->address, NULL);
}

static const struct call own_calls[] = {
    {"cuMemAlloc", allocate},
    {"cuMemsetD8 and its wait", memory_fill},
    {"cuMemFree", ipc_free},
    {"cuMemCreate", vmm_create},
    {"cuMemRelease, the last", vmm_release},
    {"cuMemAllocAsync and cuMemFreeAsync, warm", allocate_and_free_async},
};

static int compare_u64(const void *a, const void *b)
{
    return (*(const uint64_t *)a > *(const uint64_t *)b) - (*(const uint64_t *)a < *(const uint64_t *)b);
}

static CUresult time_calls(const struct call *list, size_t n, struct item *item)
{
    uint64_t samples[ARRAY_SIZE(calls)][SAMPLES];

    MUST(n <= ARRAY_SIZE(samples));
    for (size_t sample = 0; sample < SAMPLES; sample++) {
        for (size_t i = 0; i < n; i++) {
            uint64_t start = now_ns();
            TRY(list[i].step(item));
            samples[i][sample] = now_ns() - start;
        }
    }
    for (size_t i = 0; i < n; i++) {
        qsort(samples[i], SAMPLES, sizeof(uint64_t), compare_u64);
        uint64_t median = samples[i][SAMPLES / 2];
        answer_text(list[i].name, "%.1f us", (double)median / 1000);
    }
    return CUDA_SUCCESS;
}

static CUresult time_all_calls(struct item *item)
{
    CUmemoryPool pool = NULL;

    /* At its default of 0 the driver's own pool gives everything back at each synchronisation. */
    TRY(CU(cuDeviceGetDefaultMemPool)(&pool, 0));
    TRY(CU(cuMemPoolSetAttribute)(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &(cuuint64_t){UINT64_MAX}));
    TRY(CU(cuEventCreate)(&item->event, CU_EVENT_DISABLE_TIMING));
    TRY(time_calls(own_calls, ARRAY_SIZE(own_calls), item));
    return time_calls(calls, ARRAY_SIZE(calls), item);
}

void ask_costs(void)
{
    const size_t sizes[] = {2 * MIB, 64 * MIB, GIB};
    struct peer exporter = peer_start(NULL), importer = peer_start(NULL);

    for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
        exporter.item.size = sizes[i];
        export_both_kinds(&exporter, &importer);
        printf("  %zu MiB, median of %d\n", sizes[i] / MIB, SAMPLES);
        CU_MUST(peer_do(&importer, time_all_calls));
    }
}
