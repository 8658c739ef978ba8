/* The life of a node: when it is made, lent again, and given back to the driver. */
#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "tests/support/harness.h"
#include "tests/support/raw.h"

TEST(a_node_handed_back_is_lent_again_and_freed_after_the_idle_time)
{
    struct daemon *daemon = daemon_start(NULL);
    struct raw raw = raw_session(daemon->socket.chars);
    struct raw_lease first = raw_lease(&raw, test_device, 3 * MIB);

    assert_false(first.recycled);
    raw_release(&raw, first.hold);
    struct device_stats stats = daemon_stats(daemon, test_device);
    assert_int_equal(stats.idle_nodes, 1);
    assert_int_equal(stats.idle_bytes, 4 * MIB);
    assert_int_equal(stats.leased_bytes, 0);

    struct raw_lease second = raw_lease(&raw, test_device, 4 * MIB);
    assert_true(second.recycled);
    assert_int_equal(second.node, first.node);
    raw_release(&raw, second.hold);

    daemon_reload(daemon, "[daemon]\nidle_timeout = 30ms\n");
    WAIT_UNTIL((stats = daemon_stats(daemon, test_device)).reserved_bytes == 0);
    assert_int_equal(stats.driver_allocations, 1);
    assert_int_equal(stats.driver_frees, 1);
    assert_int_equal(stats.peak_reserved_bytes, 4 * MIB);
    raw_close(&raw);
}

TEST(a_session_releases_only_its_own_holds_and_each_once)
{
    struct daemon *daemon = daemon_start(NULL);
    struct raw owner = raw_session(daemon->socket.chars), other = raw_session(daemon->socket.chars);
    struct raw_lease lease = raw_lease(&owner, test_device, 2 * MIB);

    raw_release(&other, lease.hold);
    assert_int_equal(daemon_stats(daemon, test_device).leased_bytes, 2 * MIB);
    raw_release(&owner, lease.hold);
    struct raw_lease again = raw_lease(&other, test_device, 2 * MIB);
    raw_release(&owner, lease.hold);
    assert_int_equal(daemon_stats(daemon, test_device).leased_bytes, 2 * MIB);
    raw_release(&other, again.hold);
    raw_close(&owner);
    raw_close(&other);
}

TEST_ON(ON_HOST, ids_differ_between_runs)
{
    struct daemon *daemon = daemon_start(NULL);
    uint64_t nodes[2], sessions[2];

    for (int run = 0; run < 2; run++) {
        struct raw raw = raw_session(daemon->socket.chars);
        sessions[run] = raw.session;
        nodes[run] = raw_lease(&raw, GPUPOOL_HOST, 2 * MIB).node;
        raw_close(&raw);
        daemon_restart(daemon, SIGKILL);
    }
    assert_int_not_equal(sessions[0], sessions[1]);
    assert_int_not_equal(nodes[0], nodes[1]);
}

TEST_ON(ON_HOST, a_host_node_is_backed_in_full_and_cannot_be_resized_or_sealed)
{
    struct raw raw = raw_session(daemon_start(NULL)->socket.chars);
    struct stat file;

    assert_int_equal(raw_lease(&raw, GPUPOOL_HOST, 70 * MIB).status, GPUPOOL_OK);
    MUST(fstat(raw.fds[0], &file) == 0);
    assert_int_equal(file.st_blocks * 512, 70 * MIB);
    assert_true(ftruncate(raw.fds[0], 0) < 0 && errno == EPERM);
    assert_true(ftruncate(raw.fds[0], 72 * MIB) < 0 && errno == EPERM);
    assert_true(fcntl(raw.fds[0], F_ADD_SEALS, F_SEAL_FUTURE_WRITE) < 0 && errno == EPERM);
    raw_close(&raw);
}

TEST(a_new_node_is_zero)
{
    void *memory;

    daemon_start(NULL);
    assert_ok(gpupool_alloc(test_connect(NULL), test_device, 6 * MIB, &memory));
    assert_filled(memory, 0, 6 * MIB);
}

ROLE(leaves_a_late_kernel)
{
    void *memory = test_alloc(test_connect(NULL), 2 * MIB, 0x33);

    if (test_variant != ON_HOST)
        fake_late_fill(memory, 0xdd, 2 * MIB);
    child_signal(parent);
    child_linger();
}

TEST_ON(ON_HOST | ON_FAKE, what_a_dead_client_could_write_is_never_lent_again)
{
    struct daemon *daemon = daemon_start(NULL);
    struct child *child = child_start("leaves_a_late_kernel", NULL);

    child_await(child);
    child_kill(child);
    WAIT_UNTIL(daemon_stats(daemon, test_device).reserved_bytes == 0);

    void *memory = test_alloc(test_connect(NULL), 2 * MIB, 0x44);
    if (test_variant != ON_HOST)
        fake_land_late_fills();
    assert_filled(memory, 0x44, 2 * MIB);
    assert_int_equal(daemon_stats(daemon, test_device).driver_allocations, 2);
}

ROLE(hangs_up_and_lives_on)
{
    struct raw raw = raw_session(getenv("GPUPOOL_SOCKET"));

    assert_int_equal(raw_lease(&raw, test_device, 2 * MIB).status, GPUPOOL_OK);
    raw_close(&raw);
    child_signal(parent);
    child_linger();
}

TEST(an_ipc_node_waits_for_the_exit_of_a_client_that_hung_up_and_no_other_does)
{
    struct daemon *daemon = daemon_start(NULL);
    struct child *child = child_start("hangs_up_and_lives_on", NULL);

    child_await(child);
    if (test_variant == ON_IPC) {
        daemon_release(daemon);
        assert_int_equal(daemon_client(daemon, child->pid).state, WIRE__CLIENT__STATE__HUNG_UP);
        assert_int_equal(daemon_stats(daemon, test_device).leased_bytes, 2 * MIB);
        child_kill(child);
    }
    WAIT_UNTIL(daemon_stats(daemon, test_device).reserved_bytes == 0);
}

TEST_ON(ON_FAKE, a_gpu_has_a_context_only_while_it_is_in_use)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.idle_timeout = "30ms"});
    struct raw raw = raw_session(daemon->socket.chars);

    assert_int_equal(fake_contexts(0), 0);
    for (int round = 0; round < 2; round++) {
        struct raw_lease lease = raw_lease(&raw, 0, 2 * MIB);
        assert_int_equal(lease.status, GPUPOOL_OK);
        sleep_ms(90);
        assert_int_equal(fake_contexts(0), 1);
        assert_int_equal(fake_contexts(1), 0);
        raw_release(&raw, lease.hold);
        WAIT_UNTIL(fake_contexts(0) == 0 && fake_bytes_in_use(0) == 0);
    }
    raw_close(&raw);
}

ROLE(uses_host_memory_only)
{
    gpupool *pool = test_connect(NULL);
    gpupool_ticket ticket;
    void *memory;

    assert_ok(gpupool_alloc(pool, GPUPOOL_HOST, MIB, &memory));
    assert_ok(gpupool_share(pool, memory, NULL, &ticket));
    assert_ok(gpupool_free(pool, memory));
    assert_ok(gpupool_trim(pool));
    assert_int_equal(process_mappings(getpid(), "libcuda"), 0);
    gpupool_disconnect(pool);
}

TEST_ON(ON_IPC | NEEDS_FAKE, host_calls_never_touch_cuda)
{
    daemon_start(NULL);
    child_finish(child_start("uses_host_memory_only", NULL));
    assert_int_equal(fake_contexts(0), 0);
}

ROLE(holds_a_hundred_nodes)
{
    struct raw raw = raw_session(getenv("GPUPOOL_SOCKET"));

    for (int i = 0; i < 100; i++)
        assert_int_equal(raw_lease(&raw, test_device, 2 * MIB).status, GPUPOOL_OK);
    child_signal(parent);
    child_linger();
}

/* A VMM node is freed by closing its descriptor, which the fake cannot delay. */
TEST_ON(ON_IPC | NEEDS_FAKE, an_allocation_overtakes_slow_frees)
{
    struct daemon *daemon = daemon_start(NULL);
    struct child *child = child_start("holds_a_hundred_nodes", NULL);

    child_await(child);
    fake_inject((struct fakecuda_fault){.pid = daemon->pid, .call = "cuMemFree", .delay_ms = 200});
    child_kill(child);
    WAIT_UNTIL(daemon_stats(daemon, 0).freeing_bytes > 0);

    test_alloc(test_connect(NULL), MIB, 0);
    assert_in_range(daemon_stats(daemon, 0).driver_frees, 0, 50);
    assert_true(fake_clear_faults() > 0);
}

TEST_ON(ON_FAKE, a_stuck_driver_call_delays_only_its_own_device)
{
    struct daemon *daemon = daemon_start(NULL);
    struct raw stuck = raw_session(daemon->socket.chars), other = raw_session(daemon->socket.chars);
    const char *call = test_variant == ON_IPC ? "cuMemAlloc" : "cuMemCreate";

    raw_release(&other, raw_lease(&other, 0, 2 * MIB).hold);
    fake_inject((struct fakecuda_fault){.pid = daemon->pid, .call = call, .nth = 1, .delay_ms = 60000});
    raw_ask_lease(&stuck, 0, 64 * MIB, 0);
    WAIT_UNTIL(fake_calls(daemon->pid, call) == 2);

    assert_true(raw_lease(&other, 0, 2 * MIB).recycled);
    assert_int_equal(raw_lease(&other, GPUPOOL_HOST, 2 * MIB).status, GPUPOOL_OK);
    assert_int_equal(daemon_stats(daemon, 0).driver_allocations, 1);
    daemon_kill(daemon);
    raw_abandon(&stuck);
    raw_abandon(&other);
}

TEST_ON(ON_FAKE, a_failing_driver_is_reported_and_the_next_request_works)
{
    struct daemon *daemon = daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    const char *call = test_variant == ON_IPC ? "cuMemAlloc" : "cuMemCreate";
    void *memory;

    fake_inject((struct fakecuda_fault){.pid = daemon->pid, .call = call, .nth = 1, .error = 999});
    assert_status(gpupool_alloc(pool, 0, MIB, &memory), GPUPOOL_E_DRIVER);
    assert_error_mentions("CUDA_ERROR_UNKNOWN");
    assert_int_equal(daemon_stats(daemon, 0).reserved_bytes, 0);
    assert_ok(gpupool_alloc(pool, 0, MIB, &memory));
}
