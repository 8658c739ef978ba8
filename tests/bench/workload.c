#include "tests/bench/workload.h"

#include <dlfcn.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    PREFETCH_STEPS = 8,
    TIMED_RUNS = 3,
    SLICE_PAIRS = 2048,         /* short enough that most slices run without losing their core */
    POOL_RELEASE_THRESHOLD = 4, /* a CUmemPool_attribute */
};

/* With the gaps between them, the live allocations must fit under the cap. */
#define MAX_LIVE_BYTES (11 * GIB / 2)

struct step {
    uint32_t slot; /* to free */
    uint32_t size;
};

struct script {
    struct workload workload;
    const struct contender *contender;
    void **live;
    struct step *steps;
};

size_t random_size(uint64_t *seed, size_t smallest, size_t largest)
{
    double fraction = (double)bench_random(seed) / 0x1p32;

    return (size_t)((double)smallest * pow((double)largest / (double)smallest, fraction));
}

static void shuffle_slots(struct step *batch, size_t count, uint64_t *seed)
{
    for (size_t i = 0; i < count; i++) {
        size_t other = bench_random(seed) % (i + 1);

        batch[i].slot = batch[other].slot;
        batch[other].slot = (uint32_t)i;
    }
}

/* Returns the sizes that the steps leave in the slots, which is how every run finds them. */
static uint32_t *draw_churn(const struct workload *workload, struct step *steps, uint64_t *seed)
{
    uint32_t *sizes = calloc(workload->live, sizeof(*sizes));
    uint64_t live_bytes = 0;

    MUST(sizes);
    for (size_t i = 0; i < workload->live + workload->pairs; i++) {
        size_t slot = i < workload->live ? i : bench_random(seed) % workload->live;

        live_bytes -= sizes[slot];
        do
            sizes[slot] = (uint32_t)random_size(seed, workload->smallest, workload->largest);
        while (live_bytes + sizes[slot] > MAX_LIVE_BYTES && sizes[slot] > MIB);
        live_bytes += sizes[slot];
        if (i >= workload->live)
            *steps++ = (struct step){.slot = (uint32_t)slot, .size = sizes[slot]};
    }
    return sizes;
}

struct script *script_new(const struct workload *workload, const struct contender *contender)
{
    struct script *script = malloc(sizeof(*script));
    size_t n_steps = round_up(workload->pairs, workload->live);
    uint64_t seed = 1;

    MUST(script);
    *script = (struct script){.workload = *workload,
                              .contender = contender,
                              .live = calloc(workload->live, sizeof(void *)),
                              .steps = calloc(n_steps + PREFETCH_STEPS, sizeof(struct step))};
    MUST(script->live && script->steps);
    if (workload->pattern == PATTERN_BATCHES) {
        for (size_t i = 0; i < n_steps; i++)
            script->steps[i].size = (uint32_t)random_size(&seed, workload->smallest, workload->largest);
        for (size_t i = 0; i < n_steps; i += workload->live)
            shuffle_slots(&script->steps[i], workload->live, &seed);
        return script;
    }

    uint32_t *sizes = draw_churn(workload, script->steps, &seed);
    for (size_t i = 0; i < workload->live; i++)
        script->live[i] = contender->alloc(contender, sizes[i]);
    free(sizes);
    return script;
}

static void run_steps(const struct script *script, const struct step *step, size_t count)
{
    const struct contender contender = *script->contender;
    const struct step *end = step + count;
    const size_t batch = script->workload.live;
    void **live = script->live;

    if (script->workload.pattern == PATTERN_CHURN) {
        for (; step < end; step++) {
            /* A miss in this list of pointers is no cost of the allocator's. */
            __builtin_prefetch(&live[step[PREFETCH_STEPS].slot], 1, 0);
            contender.free(&contender, live[step->slot]);
            live[step->slot] = contender.alloc(&contender, step->size);
        }
        return;
    }
    for (; step < end; step += batch) {
        for (size_t i = 0; i < batch; i++)
            live[i] = contender.alloc(&contender, step[i].size);
        for (size_t i = 0; i < batch; i++)
            contender.free(&contender, live[step[i].slot]); // NOLINT(clang-analyzer-unix.Malloc): each slot comes once
    }
}

void script_run(void *arg)
{
    const struct script *script = arg;

    run_steps(script, script->steps, script->workload.pairs);
}

void script_free(struct script *script)
{
    for (size_t i = 0; script->workload.pattern == PATTERN_CHURN && i < script->workload.live; i++)
        script->contender->free(script->contender, script->live[i]);
    free(script->live);
    free(script->steps);
    free(script);
}

double script_time(void *arg)
{
    struct script *script = arg;
    size_t slice = min_u64(script->workload.pairs, SLICE_PAIRS), n_slices = script->workload.pairs / slice;
    double *samples = calloc(TIMED_RUNS * n_slices, sizeof(double));

    MUST(samples);
    script_run(script);
    for (size_t i = 0; i < TIMED_RUNS * n_slices; i++) {
        uint64_t start = now_ns();

        run_steps(script, script->steps + i % n_slices * slice, slice);
        samples[i] = (double)(now_ns() - start) / (double)slice;
    }
    double ns = bench_percentile(samples, TIMED_RUNS * n_slices, 0.5);
    free(samples);
    return ns;
}

double workload_time(const struct workload *workload, const struct contender *contender)
{
    struct script *script = script_new(workload, contender);
    double ns = script_time(script);

    script_free(script);
    return ns;
}

/* ---- gpupool ---- */

struct daemon *patient_daemon(int device)
{
    return daemon_start(
        &(struct daemon_options){.idle_timeout = "1h", .max_size = device == GPUPOOL_HOST ? HOST_CAP_TEXT : "100%"});
}

static void *pool_alloc(const struct contender *contender, size_t size)
{
    void *memory;

    BENCH_OK(gpupool_alloc(contender->pool, contender->device, size, &memory));
    return memory;
}

static void pool_free(const struct contender *contender, void *memory)
{
    BENCH_OK(gpupool_free(contender->pool, memory));
}

static void *pool_alloc_async(const struct contender *contender, size_t size)
{
    void *memory;

    BENCH_OK(gpupool_alloc_async(contender->pool, contender->device, size, contender->stream, &memory));
    return memory;
}

static void pool_free_async(const struct contender *contender, void *memory)
{
    BENCH_OK(gpupool_free_async(contender->pool, memory, contender->stream));
}

struct contender contender_gpupool(int device, gpupool_stream stream)
{
    struct contender contender = {.alloc = stream ? pool_alloc_async : pool_alloc,
                                  .free = stream ? pool_free_async : pool_free,
                                  .device = device,
                                  .stream = stream};

    BENCH_OK(gpupool_connect(NULL, &contender.pool));
    return contender;
}

/* ---- The driver's allocators ---- */

static void *cuda_alloc(const struct contender *contender, size_t size)
{
    void *memory;

    (void)contender;
    DRIVER(cuMemAlloc_v2, (void **, size_t), &memory, size);
    return memory;
}

static void cuda_free(const struct contender *contender, void *memory)
{
    (void)contender;
    DRIVER(cuMemFree_v2, (void *), memory);
}

struct contender contender_cuda_malloc(int device)
{
    device_make_current(device);
    return (struct contender){.alloc = cuda_alloc, .free = cuda_free};
}

static void *cuda_alloc_async(const struct contender *contender, size_t size)
{
    void *memory;

    DRIVER(cuMemAllocAsync, (void **, size_t, void *), &memory, size, contender->stream);
    return memory;
}

static void cuda_free_async(const struct contender *contender, void *memory)
{
    DRIVER(cuMemFreeAsync, (void *, void *), memory, contender->stream);
}

struct contender contender_cuda_malloc_async(int device, gpupool_stream stream)
{
    uint64_t threshold = UINT64_MAX;
    void *pool;

    device_make_current(device);
    DRIVER(cuDeviceGetDefaultMemPool, (void **, int), &pool, device);
    DRIVER(cuMemPoolSetAttribute, (void *, int, void *), pool, POOL_RELEASE_THRESHOLD, &threshold);
    return (struct contender){.alloc = cuda_alloc_async, .free = cuda_free_async, .stream = stream};
}

/* ---- Other mallocs ---- */

static const struct other_malloc {
    const char *name, *preload, *own_symbol, *package;
} other_mallocs[] = {
    {"tcmalloc", "LD_PRELOAD=libtcmalloc_minimal.so.4", "tc_malloc", "libtcmalloc-minimal4"},
    {"jemalloc", "LD_PRELOAD=libjemalloc.so.2", "mallctl", "libjemalloc2"},
    {"mimalloc", "LD_PRELOAD=libmimalloc.so.2", "mi_malloc", "libmimalloc2.0"},
};

struct malloc_job {
    struct workload workload;
    size_t which;
};

static void *libc_alloc(const struct contender *contender, size_t size)
{
    void *memory = malloc(size);

    (void)contender;
    MUST(memory);
    return memory;
}

static void libc_free(const struct contender *contender, void *memory)
{
    (void)contender;
    free(memory);
}

/* Answers 0 if the loader did not find the library. */
ROLE(other_malloc)
{
    struct malloc_job job;
    double ns = 0;

    RECEIVE(parent, job);
    if (dlsym(RTLD_DEFAULT, other_mallocs[job.which].own_symbol))
        ns = workload_time(&job.workload, &(struct contender){.alloc = libc_alloc, .free = libc_free});
    SEND(parent, ns);
}

double workload_time_malloc(const struct workload *workload, const char *name)
{
    struct malloc_job job = {.workload = *workload};
    double ns;

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    bench_skip("another malloc cannot be loaded beside a sanitizer's");
#endif
    while (strcmp(other_mallocs[job.which].name, name) != 0)
        job.which++;
    struct child *child =
        child_start("other_malloc", &(struct process_options){.env = {other_mallocs[job.which].preload}});
    SEND(child, job);
    RECEIVE(child, ns);
    child_finish(child);
    if (ns == 0)
        bench_skip("%s is not installed; Debian's package is %s", name, other_mallocs[job.which].package);
    return ns;
}
