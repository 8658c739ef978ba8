/* Jobs on a small fake machine, and the daemon's figures for them. */
#pragma once

#include "tests/gpu/driver.h"
#include "tests/support/harness.h"
#include "tests/support/job.h"

#define GPU_SIZE GIB
#define CHUNK (32 * MIB) /* the step in which the fake's pools and graphs grow */

/* The runners that are left at its end are killed. */
#define JOB_TEST(name)                                                                                                 \
    static void body_of_##name(void);                                                                                  \
    TEST_ON(ON_VMM | NEEDS_FAKE, name)                                                                                 \
    {                                                                                                                  \
        body_of_##name();                                                                                              \
        runners_kill();                                                                                                \
    }                                                                                                                  \
    static void body_of_##name(void)
void runners_kill(void);

/* Starts a daemon on a machine with two GPUs of GPU_SIZE. The options may be NULL. */
struct daemon *machine_start(const struct daemon_options *options);

struct job {
    struct test_job run;
    uint64_t id;
};

/* `options` are those of `gpupoolctl run`, between spaces. A job that has been queued may not have started yet. */
struct job job_run(const char *options);
struct job job_queue(const char *options);
void job_await_start(struct job *job);

/* Starts a role as a process of the job. `variable` may be NULL. */
struct child *job_spawn(struct job *job, const char *role, const char *variable);

void job_kill_runner(struct job *job);

/* Ends the job's program by a signal, and checks that the runner then says this. */
void job_fail(struct job *job, const char *explanation);

void assert_runner_said(const struct job *job, const char *part);

void job_set_limit(const struct job *job, const char *size);

/* As the daemon reports them; all zero if it does not know the job. `gpu` is the N of its "cuda:N". */
struct job_figures {
    uint64_t used, peak, held, limit, reserved, waiting, refusals;
};
struct job_figures job_figures(const struct job *job, int gpu);

/* ---- Tests that run inside a job ---- */

/* The body runs in the only process of a job with these options, and GPU 0's primary context is current. */
#define TEST_IN_JOB(name, options)                                                                                     \
    static void inside_##name(void);                                                                                   \
    ROLE(name)                                                                                                         \
    {                                                                                                                  \
        device_make_current(0);                                                                                        \
        inside_##name();                                                                                               \
    }                                                                                                                  \
    JOB_TEST(name)                                                                                                     \
    {                                                                                                                  \
        machine_start(NULL);                                                                                           \
        struct job job = job_run(options);                                                                             \
        child_finish(job_spawn(&job, #name, NULL));                                                                    \
    }                                                                                                                  \
    static void inside_##name(void)

struct job_figures own_figures(int gpu);

/* The daemon's count for this job, and what the driver really has in use. */
#define assert_counted(bytes) assert_counted_on(0, bytes)
#define assert_counted_on(gpu, bytes)                                                                                  \
    do {                                                                                                               \
        assert_int_equal(fake_bytes_in_use(gpu), bytes);                                                               \
        assert_int_equal(own_figures(gpu).used, bytes);                                                                \
    } while (0)

/* For what the driver does where no hook sees it. */
#define await_counted(bytes) WAIT_UNTIL(fake_bytes_in_use(0) == (bytes) && own_figures(0).used == (bytes))

#define assert_out_of_memory(call) assert_int_equal(call, CUDA_ERROR_OUT_OF_MEMORY)

/* A call by the name of its symbol, for the forms that cuda.h hides. */
#define CU_AS(function, symbol) ((__typeof__(&function))device_driver_symbol(symbol))

CUdeviceptr must_allocate(size_t size);
CUmemAllocationProp memory_on(int device);
CUmemoryPool pool_on(int device, uint64_t release_threshold);
