#include "tests/pooled/job.h"

#include <sys/socket.h>

enum {
    MAX_ARGUMENTS = 24
};

struct child *job_run(const char *role, ...)
{
    struct path ctl = program_path("gpupoolctl"), self = program_path("test_pooled"), log = scratch_path("job.log");
    const char *argv[MAX_ARGUMENTS] = {ctl.chars, "run"};
    struct child *child = calloc(1, sizeof(*child));
    size_t count = 2;
    va_list options;
    int ends[2];

    va_start(options, role);
    while ((argv[count] = va_arg(options, const char *)))
        count++;
    va_end(options);
    /* In a sanitized build, the twin takes the place of the library that `run` has chosen. */
    static const char preload[] = "LD_PRELOAD=" TESTED_LIBRARY;
    const char *program[] = {"--", "env", preload, self.chars, "--role", role};
    MUST(count + ARRAY_SIZE(program) < MAX_ARGUMENTS);
    memcpy(argv + count, program, sizeof(program));

    MUST(child && socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) == 0);
    *child = (struct child){.socket = ends[0], .role = role};
    list_init(&child->link);
    child->pid = process_start(argv, NULL, (struct process_files){.output = log.chars, .fds = &ends[1], .n_fds = 1});
    close(ends[1]);
    return child;
}

void check_result(CUresult result, CUresult expected, const char *call, const char *file, int line)
{
    if (result != expected)
        die("%s:%d: %s gave %d instead of %d", file, line, call, (int)result, (int)expected);
}

CUcontext use_gpu(int ordinal)
{
    CUcontext context;

    assert_cu(cuInit(0));
    assert_cu(cuDevicePrimaryCtxRetain(&context, ordinal));
    assert_cu(cuCtxSetCurrent(context));
    return context;
}

CUcontext create_context(int ordinal)
{
    CUcontext context = device_context_create(ordinal);

    /* It takes the place of the current one, as a primary one does. */
    assert_cu(cuCtxPopCurrent(&context));
    assert_cu(cuCtxSetCurrent(context));
    return context;
}

CUstream create_stream(void)
{
    CUstream stream;

    assert_cu(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    return stream;
}

CUdeviceptr allocate(size_t size)
{
    CUdeviceptr address = 0;

    assert_cu(cuMemAlloc(&address, size));
    return address;
}

CUdeviceptr allocate_filled(size_t size, unsigned char value)
{
    CUdeviceptr address = allocate(size);

    assert_cu(cuMemsetD8(address, value, size));
    assert_cu(cuStreamSynchronize(NULL));
    return address;
}

bool is_filled(CUdeviceptr address, unsigned char value, size_t size)
{
    unsigned char *copy = malloc(size);

    MUST(copy);
    assert_cu(cuMemcpyDtoH(copy, address, size));
    bool is_same = copy[0] == value && memcmp(copy, copy + 1, size - 1) == 0;
    free(copy);
    return is_same;
}

size_t free_memory(void)
{
    size_t available, total;

    assert_cu(cuMemGetInfo(&available, &total));
    return available;
}

uint64_t driver_allocations(void)
{
    return fakecuda_calls(FAKECUDA_SELF, "cuMemAlloc") + fakecuda_calls(FAKECUDA_SELF, "cuMemAllocPitch");
}

struct device_stats gpu_stats(void)
{
    struct daemon daemon = {0};

    (void)snprintf(daemon.socket.chars, sizeof(daemon.socket.chars), "%s", getenv("GPUPOOL_SOCKET"));
    return daemon_stats(&daemon, 0);
}

struct work queue_fill(CUdeviceptr address, unsigned char value, size_t size)
{
    struct work work = {.stream = create_stream()};

    assert_cu(cuEventCreate(&work.done, CU_EVENT_DISABLE_TIMING));
    assert_cu(cuMemsetD8Async(address, value, size, work.stream));
    assert_cu(cuEventRecord(work.done, work.stream));
    return work;
}

bool has_run(struct work work)
{
    return cuEventQuery(work.done) == CUDA_SUCCESS;
}
