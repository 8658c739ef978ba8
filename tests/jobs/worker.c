#include "tests/jobs/worker.h"

#include <fcntl.h>

#include "tests/contract/nvml.h"

enum {
    MAX_ALLOCATIONS = 1024
};

struct order {
    uint64_t verb, size;
};

static struct {
    CUdeviceptr allocations[MAX_ALLOCATIONS];
    size_t n_allocations;
    gpupool *pool;
    void *leased;
} own;

static struct nvml_device *nvml_start(unsigned gpu)
{
    struct nvml_device *device;

    assert_int_equal(NVML(nvmlInit_v2)(), 0);
    assert_int_equal(NVML(nvmlDeviceGetHandleByIndex_v2)(gpu, &device), 0);
    return device;
}

uint64_t nvml_free(unsigned gpu)
{
    struct nvml_memory memory;

    assert_int_equal(NVML(nvmlDeviceGetMemoryInfo)(nvml_start(gpu), &memory), 0);
    assert_int_equal(NVML(nvmlShutdown)(), 0);
    return memory.free;
}

struct sizes nvml_sizes(unsigned gpu)
{
    struct nvml_memory_v2 second = {.version = NVML_MEMORY_V2};
    struct nvml_device *device = nvml_start(gpu);
    struct nvml_memory first;

    assert_int_equal(NVML(nvmlDeviceGetMemoryInfo)(device, &first), 0);
    assert_int_equal(NVML(nvmlDeviceGetMemoryInfo_v2)(device, &second), 0);
    assert_int_equal(NVML(nvmlShutdown)(), 0);
    assert_int_equal(first.total, second.total);
    assert_int_equal(first.free, second.free);
    assert_int_equal(first.free + first.used, first.total);
    assert_int_equal(second.free + second.used + second.reserved, second.total);
    return (struct sizes){first.total, first.free};
}

static struct sizes agreed_sizes(void)
{
    struct sizes sizes = nvml_sizes(0);
    size_t free_bytes, total;

    CU_MUST(CU(cuMemGetInfo)(&free_bytes, &total));
    assert_int_equal(total, sizes.total);
    assert_int_equal(free_bytes, sizes.free);
    CU_MUST(CU(cuDeviceTotalMem)(&total, 0));
    assert_int_equal(total, sizes.total);
    return sizes;
}

static bool allocate(uint64_t size)
{
    MUST(own.n_allocations < MAX_ALLOCATIONS);
    CUresult result = CU(cuMemAlloc)(&own.allocations[own.n_allocations], size);

    if (result != CUDA_SUCCESS)
        assert_out_of_memory(result);
    own.n_allocations += result == CUDA_SUCCESS;
    return result == CUDA_SUCCESS;
}

static bool lease(uint64_t size)
{
    if (!own.pool)
        own.pool = test_connect(NULL);
    gpupool_status status = gpupool_alloc(own.pool, 0, size, &own.leased);

    if (status != GPUPOOL_E_QUOTA && status != GPUPOOL_E_NO_MEMORY)
        assert_ok(status);
    return status == GPUPOOL_OK;
}

static bool obey(struct order order, const struct child *parent)
{
    switch (order.verb) {
    case WORKER_ALLOCATE:
        return allocate(order.size);
    case WORKER_FREE:
        return CU(cuMemFree)(own.allocations[--own.n_allocations]) == CUDA_SUCCESS;
    case WORKER_LEASE:
        return lease(order.size);
    case WORKER_UNLEASE:
        assert_ok(gpupool_free(own.pool, own.leased));
        device_sync(0);
        return true;
    case WORKER_TRIM:
        return gpupool_trim(own.pool) == GPUPOOL_OK;
    default:
        MUST(fcntl(parent->socket, F_SETFD, 0) == 0);
        return execl("/proc/self/exe", "test_jobs", "--role", "worker", NULL) == 0;
    }
}

ROLE(worker)
{
    bool answer = true;

    device_make_current(0);
    SEND(parent, answer);
    for (;;) {
        struct order order;

        RECEIVE(parent, order);
        if (order.verb == WORKER_SIZES) {
            struct sizes sizes = agreed_sizes();
            SEND(parent, sizes);
        } else {
            answer = obey(order, parent);
            SEND(parent, answer);
        }
    }
}

struct child *worker_start(struct job *job)
{
    struct child *worker = job ? job_spawn(job, "worker", NULL) : child_start("worker", NULL);

    assert_true(worker_answer(worker));
    return worker;
}

void worker_order(struct child *worker, enum worker_verb verb, uint64_t size)
{
    struct order order = {verb, size};

    SEND(worker, order);
}

bool worker_answer(struct child *worker)
{
    bool answer;

    RECEIVE(worker, answer);
    return answer;
}

bool worker_do(struct child *worker, enum worker_verb verb, uint64_t size)
{
    worker_order(worker, verb, size);
    return worker_answer(worker);
}

struct child *worker_holding(struct job *job, uint64_t size)
{
    struct child *worker = worker_start(job);

    assert_gets(worker, size);
    return worker;
}

void worker_wait_for(struct child *worker, const struct job *job, uint64_t size)
{
    worker_order(worker, WORKER_ALLOCATE, size);
    WAIT_UNTIL(job_figures(job, 0).waiting == size || child_has_spoken(worker));
    assert_false(child_has_spoken(worker));
}

struct sizes worker_sizes(struct child *worker)
{
    struct sizes sizes;

    worker_order(worker, WORKER_SIZES, 0);
    RECEIVE(worker, sizes);
    return sizes;
}
