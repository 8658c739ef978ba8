/*
 * All that a system test includes. The harness supplies main(), and runs each test in a process of its own:
 *
 *     TEST(freed_memory_goes_back)
 *     {
 *         struct daemon *daemon = daemon_start(&(struct daemon_options){.idle_timeout = "50ms"});
 *         gpupool *pool = test_connect(NULL);
 *
 *         assert_ok(gpupool_free(pool, test_alloc(pool, MIB, 0xab)));
 *         WAIT_UNTIL(daemon_stats(daemon, test_device).reserved_bytes == 0);
 *     }
 *
 * Afterwards it kills the children, disconnects test_connect()'s contexts, and calls daemon_finish(). It fails the test
 * if the fake driver saw a misuse or still has memory in use. Assertions work on any thread, and in roles.
 */
#pragma once

#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <cmocka.h>
#include <gpupool/gpupool.h>

#include "tests/support/child.h"
#include "tests/support/daemon.h"
#include "tests/support/device.h"

/* Where a test applies, and what it needs. An unmet need is a visible skip. */
enum {
    ON_HOST = 1 << 0,
    ON_IPC = 1 << 1,
    ON_VMM = 1 << 2,
    ON_GPU = ON_IPC | ON_VMM,
    ON_ALL = ON_HOST | ON_GPU,
    NEEDS_FAKE = 1 << 3, /* if it runs on a GPU, then on the fake one */
    NEEDS_ROOT = 1 << 4, /* other users or namespaces */
    RUNS_ALONE = 1 << 5, /* it watches or fills the memory of the whole GPU, so no other test runs beside it */
    ON_FAKE = ON_GPU | NEEDS_FAKE,
};

/* From $GPUPOOL_TEST_DEVICE, which is host, ipc, vmm or auto. Roles have them too.
 * With auto the daemon has its default, `sharing = auto`, and the tests expect it to choose VMM. */
extern unsigned test_variant; /* ON_HOST, ON_IPC or ON_VMM */
extern int test_device;       /* GPUPOOL_HOST or 0 */

struct test {
    const char *name;
    unsigned where;
    void (*run)(void);
    struct test *next;
};

#define TEST(name) TEST_ON(ON_ALL, name)
#define TEST_ON(where, name)                                                                                           \
    static void test_##name(void);                                                                                     \
    __attribute__((constructor)) static void register_test_##name(void)                                                \
    {                                                                                                                  \
        static struct test test = {#name, where, test_##name, NULL};                                                   \
        test_register(&test);                                                                                          \
    }                                                                                                                  \
    static void test_##name(void)
void test_register(struct test *test);

#undef skip
#define skip() skip_because("%s:%d", __FILE__, __LINE__)

/* These print gpupool_last_error() if they fail. */
#define assert_ok(call) assert_status(call, GPUPOOL_OK)
#define assert_status(call, expected) check_status(call, expected, #call, __FILE__, __LINE__)
#define assert_error_mentions(part) assert_contains(gpupool_last_error(), part)
#define assert_contains(text, part) check_contains(text, part, __FILE__, __LINE__)
#define assert_filled(pointer, value, size) assert_true(device_is_filled(test_device, pointer, value, size))
void check_status(gpupool_status status, gpupool_status expected, const char *call, const char *file, int line);
void check_contains(const char *text, const char *part, const char *file, int line);

/* Fills in struct_size. The test may disconnect the context, or leave that to the harness. */
gpupool *test_connect(const gpupool_options *options);

/* On test_device, and filled with `value` by the time it returns. */
void *test_alloc(gpupool *pool, size_t size, unsigned char value);

/*
 * An IPC mapping is closed only in a call of the program's. This makes one if the test runs with IPC, and else does
 * nothing. Always true, for use in WAIT_UNTIL.
 */
bool next_call_if_ipc(gpupool *pool);

/* `count`, times $GPUPOOL_TEST_SCALE: how long a repeating test goes on. */
unsigned test_rounds(unsigned count);

/* The same for the longest runs across processes. A sanitizer makes them slow and learns nothing from their length. */
unsigned test_long_rounds(unsigned count);

/* For the runner. */
void test_choose_variant(void);
void test_run(const struct test *test);
extern const char *test_shared_fake; /* the folder of one fake machine for all tests; NULL gives each its own */
