/* Roles that run as jobs, and what they do with the driver. They are linked to it, as any CUDA program may be. */
#pragma once

#include <cuda.h>

#include "tests/support/harness.h"

/* The options of `gpupoolctl run` end with NULL. The child's pid is that of gpupoolctl, and its output is job.log. */
__attribute__((sentinel)) struct child *job_run(const char *role, ...);

#define LIMIT (256 * MIB)
#define POOLED "--pool", "--max-size", "256MiB"

/* A test that is one role, in a job with the options POOLED, and with the primary context of GPU 0 current. */
#define JOB_TEST(name) JOB_TEST_ON(ON_FAKE, name)
#define JOB_TEST_ON(where, name)                                                                                       \
    static void job_##name(void);                                                                                      \
    ROLE(name)                                                                                                         \
    {                                                                                                                  \
        use_gpu(0);                                                                                                    \
        job_##name();                                                                                                  \
    }                                                                                                                  \
    TEST_ON((where) | NEEDS_FAKE, name)                                                                                \
    {                                                                                                                  \
        daemon_start(NULL);                                                                                            \
        child_finish(job_run(#name, POOLED, NULL));                                                                    \
    }                                                                                                                  \
    static void job_##name(void)

#define assert_cu(call) assert_gives(call, CUDA_SUCCESS)
#define assert_gives(call, expected) check_result(call, expected, #call, __FILE__, __LINE__)
void check_result(CUresult result, CUresult expected, const char *call, const char *file, int line);

/* Retains the GPU's primary context once, and makes it current. */
CUcontext use_gpu(int ordinal);
CUcontext create_context(int ordinal); /* and makes it current */
CUstream create_stream(void);          /* non-blocking */

/* Each is complete on return. */
CUdeviceptr allocate(size_t size);
CUdeviceptr allocate_filled(size_t size, unsigned char value);
bool is_filled(CUdeviceptr address, unsigned char value, size_t size);

size_t free_memory(void);            /* by cuMemGetInfo */
uint64_t driver_allocations(void);   /* this process's calls of cuMemAlloc that have reached the driver */
struct device_stats gpu_stats(void); /* the daemon's, of GPU 0 */

/* Work that the fake runs only once something waits for it. */
struct work {
    CUstream stream;
    CUevent done;
};
struct work queue_fill(CUdeviceptr address, unsigned char value, size_t size);
bool has_run(struct work work); /* ask only once, since asking makes it run */
