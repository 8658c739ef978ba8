/* Loads through a driver process, without a daemon, so that a test decides when each step is taken. */
#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/mman.h>

#include "common/backend/host.h"
#include "daemon/driver/driver.h"
#include "daemon/driver/pin.h"
#include "daemon/driver/serve.h"
#include "tests/support/harness.h"

#define NODE_SIZE (2 * PIN_SLICE + 2 * MIB)
#define SIZE (NODE_SIZE - 1000) /* of the bytes to load */
#define NODE_NAME "pinned-node"
#define ON_FAKE_VMM (ON_VMM | NEEDS_FAKE)

enum {
    SLICES = 3,
    NODE_ID = 7,
    MARKS = 2 * SLICES,
};

/* The driver process is this program, as it is gpupoold for the daemon. */
__attribute__((constructor)) static void serve_if_asked(int argc, char **argv)
{
    if (argc == 1 && strcmp(argv[0], DRIVER_PROGRAM) == 0)
        driver_serve();
}

static struct driver *driver;
static int host_fd;

/* The node is zero but for the first and the last byte of each slice. */
static uint64_t mark_offset(unsigned mark)
{
    return mark % 2 == 0 ? mark / 2 * PIN_SLICE : min_u64((mark / 2 + 1) * PIN_SLICE, SIZE) - 1;
}

static struct gpu *first_gpu(void)
{
    struct gpu *gpu = NULL;
    struct error err;

    assert_int_equal(gpu_by_ordinal(0, &gpu, &err), 0);
    return gpu;
}

static void start(void)
{
    struct error err;

    host_fd = memfd_create(NODE_NAME, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    MUST(host_fd >= 0 && ftruncate(host_fd, NODE_SIZE) == 0);
    for (unsigned mark = 0; mark < MARKS; mark++)
        MUST(pwrite(host_fd, &(unsigned char){mark + 1}, 1, (off_t)mark_offset(mark)) == 1);
    assert_int_equal(host_seal(host_fd, &err), 0);
    assert_int_equal(driver_new(&first_gpu()->uuid, eventfd(0, EFD_CLOEXEC), &driver, &err), 0);
}

/* The fake counts a driver process's calls as its parent's. This process makes none of those that the tests count. */
static uint64_t calls(const char *call)
{
    return fake_calls(getpid(), call);
}

static pid_t driver_pid(void)
{
    pid_t pid = 0;

    assert_int_equal(process_children(getpid(), &pid, 1), 1);
    return pid;
}

static void assert_node_is_let_go(void)
{
    WAIT_UNTIL(process_files(driver_pid(), NODE_NAME) == 0);
    assert_int_equal(process_mappings(driver_pid(), NODE_NAME), 0);
}

static void assert_marks(const struct backing *backing)
{
    struct view view = {.gpu = first_gpu(), .size = NODE_SIZE};
    struct error err;

    assert_int_equal(view_open(backend_of(NODE_VMM), &view, &backing->handle, MAP_NODE_READ_ONLY, &err), 0);
    for (unsigned mark = 0; mark < MARKS; mark++)
        assert_filled((char *)view.base + mark_offset(mark), mark + 1, 1);
    view_close(backend_of(NODE_VMM), &view);
}

/* Cancels it once it has queued so many copies. A whole load must copy each byte once, and to the right place. */
static int load_until(uint64_t copies)
{
    struct backing backing = {.view.size = NODE_SIZE, .handle.fd = -1};
    struct driver_copy copy = {
        .kind = NODE_VMM, .backing = &backing, .host_fd = host_fd, .size = SIZE, .pin_as = NODE_ID};
    uint64_t copies_before = calls("cuMemcpyHtoDAsync"), bytes_before = fake_bytes_copied(getpid()).to_device;
    bool cancelled = false;

    while (backing.filled < NODE_SIZE)
        assert_int_equal(driver_grow(driver, NODE_VMM, &backing, &copy.node, &copy.err), 0);
    while (!driver_copy_step(driver, &copy, cancelled))
        cancelled = calls("cuMemcpyHtoDAsync") - copies_before == copies;
    if (copy.status == 0 && !cancelled) {
        assert_int_equal(fake_bytes_copied(getpid()).to_device - bytes_before, SIZE);
        assert_marks(&backing);
    }
    driver_destroy(driver, &backing, &copy.node);
    return copy.status;
}

static void load(void)
{
    assert_int_equal(load_until(UINT64_MAX), 0);
}

static unsigned unpin(void)
{
    unsigned steps = 1;

    while (!driver_unpin_step(driver, NODE_ID))
        steps++;
    return steps;
}

TEST_ON(ON_FAKE_VMM, a_node_is_pinned_once_and_unpinned_a_slice_at_a_time)
{
    start();
    load();
    load();
    assert_int_equal(calls("cuMemHostRegister"), SLICES);
    assert_int_equal(calls("cuMemcpyHtoDAsync"), 2 * SLICES);
    assert_int_equal(calls("cuMemHostAlloc"), 0);
    assert_int_equal(process_mappings(driver_pid(), NODE_NAME), 1);

    assert_int_equal(unpin(), SLICES);
    assert_int_equal(calls("cuMemHostUnregister"), SLICES);
    assert_node_is_let_go();
    assert_int_equal(unpin(), 1);
    driver_free(driver);
}

TEST_ON(ON_FAKE_VMM, a_cancelled_or_failed_load_keeps_what_it_pinned)
{
    start();
    assert_int_equal(load_until(1), 0);
    assert_int_equal(calls("cuMemHostRegister"), 1);
    fake_inject((struct fakecuda_fault){.pid = FAKECUDA_EVERYONE, .call = "cuMemcpyHtoDAsync", .nth = 2, .error = 999});
    assert_int_equal(load_until(UINT64_MAX), GPUPOOL_E_DRIVER);
    assert_int_equal(calls("cuMemHostRegister"), 2);
    load();
    assert_int_equal(calls("cuMemHostRegister"), SLICES);
    assert_int_equal(calls("cuMemHostUnregister"), 0);
    driver_free(driver);
}

TEST_ON(ON_FAKE_VMM, a_load_whose_pinning_fails_goes_on_through_stages_and_no_later_one_tries_again)
{
    start();
    fake_inject(
        (struct fakecuda_fault){.pid = FAKECUDA_EVERYONE, .call = "cuMemHostRegister", .nth = SLICES, .error = 2});
    load();
    assert_int_equal(calls("cuMemHostUnregister"), SLICES - 1);
    assert_node_is_let_go();
    load();
    assert_int_equal(calls("cuMemHostRegister"), SLICES);
    assert_int_equal(calls("cuMemHostAlloc"), 2);
    driver_free(driver);
}

TEST_ON(ON_FAKE_VMM, a_gpu_that_cannot_pin_read_only_memory_is_not_asked_to)
{
    fake_set(FAKECUDA_NO_READ_ONLY_PIN, 1);
    start();
    load();
    assert_int_equal(calls("cuMemHostRegister"), 0);
    assert_node_is_let_go();
    driver_free(driver);
}

TEST_ON(ON_FAKE_VMM, pins_end_with_a_rest_and_with_the_process)
{
    start();
    assert_int_equal(unpin(), 1);
    assert_int_equal(process_children(getpid(), NULL, 0), 0);
    load();
    driver_rest(driver);
    assert_int_equal(calls("cuMemHostUnregister"), SLICES);
    assert_node_is_let_go();

    load();
    MUST(kill(driver_pid(), SIGKILL) == 0);
    assert_int_equal(unpin(), 1);
    assert_int_equal(driver_losses(driver, NULL), 1);
    load();
    assert_int_equal(calls("cuMemHostRegister"), 3 * SLICES);
    driver_free(driver);
}
