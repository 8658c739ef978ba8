/* What happens inside one test's process. */
#include "tests/support/harness.h"

#include <pthread.h>
#include <sys/stat.h>

unsigned test_variant = ON_HOST;
int test_device = GPUPOOL_HOST;
const char *test_shared_fake;

struct tracked_context {
    gpupool *pool;
    struct list link;
};

static struct list contexts = {&contexts, &contexts};
static pthread_mutex_t contexts_lock = PTHREAD_MUTEX_INITIALIZER;

void check_status(gpupool_status status, gpupool_status expected, const char *call, const char *file, int line)
{
    if (status != expected)
        die("%s:%d: %s gave %s instead of %s: %s", file, line, call, gpupool_status_name(status),
            gpupool_status_name(expected), status == GPUPOOL_OK ? "no error" : gpupool_last_error());
}

void check_contains(const char *text, const char *part, const char *file, int line)
{
    if (!strstr(text, part))
        die("%s:%d: \"%s\" is not in: %s", file, line, part, text);
}

static void untrack(void *arg)
{
    struct tracked_context *tracked = arg;

    pthread_mutex_lock(&contexts_lock);
    list_remove(&tracked->link);
    pthread_mutex_unlock(&contexts_lock);
    free(tracked);
}

gpupool *test_connect(const gpupool_options *options)
{
    gpupool_options sized = options ? *options : (gpupool_options){0};
    struct tracked_context *tracked = calloc(1, sizeof(*tracked));

    MUST(tracked);
    sized.struct_size = sizeof(sized);
    assert_ok(gpupool_connect(&sized, &tracked->pool));
    assert_ok(gpupool_on_destroy(tracked->pool, untrack, tracked));
    pthread_mutex_lock(&contexts_lock);
    list_append(&contexts, &tracked->link);
    pthread_mutex_unlock(&contexts_lock);
    return tracked->pool;
}

void *test_alloc(gpupool *pool, size_t size, unsigned char value)
{
    void *memory = NULL;

    assert_ok(gpupool_alloc(pool, test_device, size, &memory));
    device_fill(test_device, memory, value, size);
    return memory;
}

bool next_call_if_ipc(gpupool *pool)
{
    if (test_variant == ON_IPC)
        assert_ok(gpupool_trim(pool));
    return true;
}

unsigned test_rounds(unsigned count)
{
    const char *scale = getenv("GPUPOOL_TEST_SCALE");

    return scale ? count * (unsigned)strtoul(scale, NULL, 10) : count;
}

unsigned test_long_rounds(unsigned count)
{
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    count /= 5;
#endif
    return test_rounds(count);
}

void test_choose_variant(void)
{
    const char *name = getenv("GPUPOOL_TEST_DEVICE");

    if (!name || strcmp(name, "host") == 0)
        return;
    if (strcmp(name, "ipc") != 0 && strcmp(name, "vmm") != 0 && strcmp(name, "auto") != 0)
        die("GPUPOOL_TEST_DEVICE is \"%s\", but must be host, ipc, vmm or auto", name);
    test_variant = strcmp(name, "ipc") == 0 ? ON_IPC : ON_VMM;
    test_device = 0;
}

static void check_needs(unsigned needs)
{
    const char *why = needs & NEEDS_ROOT ? why_no_other_users() : NULL;

    if (why)
        skip_because("%s", why);
    if ((needs & NEEDS_FAKE) && test_variant != ON_HOST && !device_is_fake())
        skip_because("it needs the fake driver");
}

static void check_fake_memory(void)
{
    fake_land_late_fills();
    for (int gpu = 0; gpu < FAKECUDA_GPUS; gpu++)
        WAIT_UNTIL(fake_bytes_in_use(gpu) == 0);
}

static void check_fake_misuse(const char *machine)
{
    char path[PATH_SIZE + sizeof("/misuse")];

    (void)snprintf(path, sizeof(path), "%s/misuse", machine);
    char *misuse = file_read(path);
    if (*misuse)
        die("the driver was misused:\n%s", misuse);
    free(misuse);
}

void test_run(const struct test *test)
{
    struct path own = scratch_path("fakecuda");
    /* A test that needs the fake changes its settings or injects faults, which would strike the other tests too. */
    bool shared = test_shared_fake && !(test->where & NEEDS_FAKE);
    const char *machine = shared ? test_shared_fake : own.chars;

    /* A test that forgets to start a daemon must not reach the machine's own. */
    MUST(setenv("GPUPOOL_SOCKET", scratch_path("no-daemon.sock").chars, 1) == 0);
    MUST(mkdir(own.chars, 0777) == 0 && chmod(own.chars, 0777) == 0);
    MUST(setenv("FAKECUDA_DIR", machine, 1) == 0);
    check_needs(test->where);

    test->run();

    bool fake = test_variant != ON_HOST && device_is_fake();
    if (fake)
        fake_clear_faults();
    children_kill();
    while (!list_is_empty(&contexts))
        gpupool_disconnect(list_first(&contexts, struct tracked_context, link)->pool);
    daemons_finish();
    if (fake && !shared)
        check_fake_memory();
    if (fake)
        check_fake_misuse(machine);
}
