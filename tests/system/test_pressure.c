/* What happens when memory runs short: caps, recalls, keep_free, and a machine without pages. */
#include <poll.h>
#include <sys/mount.h>
#include <sys/stat.h>

#include "tests/support/bundles.h"
#include "tests/support/raw.h"
#include "tests/system/pool_helpers.h"

static struct daemon *start_capped(const char *max_size)
{
    return daemon_start(&(struct daemon_options){.max_size = max_size});
}

TEST(of_two_racing_for_the_last_room_exactly_one_wins)
{
    struct daemon *daemon = start_capped("100M");
    struct raw racers[2] = {raw_session(daemon->socket.chars), raw_session(daemon->socket.chars)};

    for (unsigned round = 0; round < test_rounds(1000); round++) {
        struct raw_lease leases[2];

        if (round % 100 == 0)
            daemon_release(daemon);
        raw_ask_lease(&racers[round % 2], test_device, 60 * MIB, 0);
        raw_ask_lease(&racers[1 - round % 2], test_device, 60 * MIB, 0);
        leases[0] = raw_await_lease(&racers[0]);
        leases[1] = raw_await_lease(&racers[1]);
        int winner = leases[1].status == GPUPOOL_OK;
        assert_int_equal(leases[winner].status, GPUPOOL_OK);
        assert_int_equal(leases[1 - winner].status, GPUPOOL_E_NO_MEMORY);
        raw_release(&racers[winner], leases[winner].hold);
    }
    struct device_stats stats = daemon_stats(daemon, test_device);
    assert_int_equal(stats.leased_bytes, 0);
    assert_int_equal(stats.peak_reserved_bytes, 60 * MIB);
    raw_close(&racers[0]);
    raw_close(&racers[1]);
}

TEST(a_refusal_names_the_request_the_cap_and_the_largest_holder)
{
    void *memory;

    start_capped("64M");
    test_alloc(test_connect(&(gpupool_options){.label = "hog"}), 48 * MIB, 0);
    assert_status(gpupool_alloc(test_connect(NULL), test_device, 32 * MIB, &memory), GPUPOOL_E_NO_MEMORY);
    assert_error_mentions("32 MiB");
    assert_error_mentions("cap of 64 MiB");
    assert_error_mentions("hog (pid");
}

TEST(idle_nodes_of_the_wrong_size_make_way)
{
    struct daemon *daemon = start_capped("16M");
    struct raw raw = raw_session(daemon->socket.chars);
    struct raw_lease small[8];

    for (size_t i = 0; i < ARRAY_SIZE(small); i++)
        small[i] = raw_lease(&raw, test_device, 2 * MIB);
    for (size_t i = 0; i < ARRAY_SIZE(small); i++)
        raw_release(&raw, small[i].hold);
    struct raw_lease whole = raw_lease(&raw, test_device, 16 * MIB);
    assert_int_equal(whole.status, GPUPOOL_OK);
    assert_int_equal(daemon_stats(daemon, test_device).peak_reserved_bytes, 16 * MIB);
    raw_release(&raw, whole.hold);
    raw_close(&raw);
}

TEST_ON(ON_HOST | ON_VMM, an_empty_lease_is_recalled_from_a_client_that_makes_no_call)
{
    start_capped("64M");
    gpupool *idle = test_connect(NULL);

    assert_ok(gpupool_free(idle, test_alloc(idle, 48 * MIB, 1)));
    test_alloc(test_connect(&(gpupool_options){.alloc_timeout_ms = PATIENCE_MS}), 64 * MIB, 2);
}

TEST(the_exact_size_is_tried_before_a_refusal)
{
    struct daemon *daemon = start_capped("6M");
    struct raw raw = raw_session(daemon->socket.chars);
    Wire__Lease lease = WIRE__LEASE__INIT;

    if (test_device >= 0)
        lease.device = uuid_to_wire(&raw.gpu);
    lease.min_size = 4 * MIB;
    lease.size = 64 * MIB;
    Wire__Reply *reply = raw_call(&raw, RAW_REQUEST(LEASE, .lease = &lease));
    assert_int_equal(reply->status, GPUPOOL_OK);
    assert_int_equal(reply->memory->node->size, 4 * MIB);
    raw_release(&raw, reply->id);
    raw_free(reply);
    raw_close(&raw);
}

ROLE(sleeper)
{
    gpupool *pool = test_connect(&(gpupool_options){.label = "sleeper"});
    void *kept = test_alloc(pool, 16 * MIB, 0x77);

    assert_ok(gpupool_free(pool, test_alloc(pool, 32 * MIB, 0)));
    child_signal(parent);
    child_await(parent);
    assert_filled(kept, 0x77, 16 * MIB);
    test_alloc(pool, MIB, 0);
    gpupool_disconnect(pool);
}

TEST_ON(ON_HOST | ON_VMM, a_stopped_client_is_named_and_loses_nothing)
{
    struct daemon *daemon = start_capped("64M");
    struct child *child = child_start("sleeper", NULL);
    gpupool *pool = test_connect(NULL);
    void *memory;

    child_await(child);
    process_pause(child->pid);
    assert_status(gpupool_alloc(pool, test_device, 32 * MIB, &memory), GPUPOOL_E_NO_MEMORY);
    assert_error_mentions("sleeper");
    assert_error_mentions("did not answer");
    assert_true(daemon_client(daemon, child->pid).silent);
    assert_ok(gpupool_free(pool, test_alloc(pool, 8 * MIB, 0)));

    process_resume(child->pid);
    WAIT_UNTIL(!daemon_client(daemon, child->pid).silent);
    WAIT_UNTIL(gpupool_alloc(pool, test_device, 32 * MIB, &memory) == GPUPOOL_OK);
    child_signal(child);
    child_finish(child);
}

#define SLOW_BYTES (64 * MIB)

ROLE(slow_to_unmap)
{
    gpupool *pool = test_connect(&(gpupool_options){.label = "slowpoke"});
    void *pieces[SLOW_BYTES / (2 * MIB)];
    size_t size;

    RECEIVE(parent, size);
    for (size_t i = 0; i < SLOW_BYTES / size; i++)
        pieces[i] = test_alloc(pool, size, 0);
    for (size_t i = 0; i < SLOW_BYTES / size; i++)
        assert_ok(gpupool_free(pool, pieces[i]));
    child_signal(parent);

    /* If it is told to, it hands back a lease of host memory while the library's thread is unmapping the others. */
    child_await(parent);
    assert_ok(gpupool_alloc(pool, GPUPOOL_HOST, MIB, &pieces[0]));
    assert_ok(gpupool_free(pool, pieces[0]));
    child_signal(parent);
    assert_ok(gpupool_trim(pool));
    child_linger();
}

struct slow_client {
    struct daemon *daemon;
    struct child *child;
};

/* A client that has freed SLOW_BYTES in pieces of this size, and has begun to unmap them, each with a delay. */
static struct slow_client start_slow_to_unmap(const char *max_size, size_t size, unsigned delay_ms)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.max_size = max_size, .idle_timeout = "100ms"});
    struct child *child = child_start("slow_to_unmap", NULL);

    fake_inject((struct fakecuda_fault){.pid = child->pid, .call = "cuMemUnmap", .delay_ms = delay_ms});
    SEND(child, size);
    child_await(child);
    WAIT_UNTIL(fake_calls(child->pid, "cuMemUnmap") > 0);
    return (struct slow_client){daemon, child};
}

TEST_ON(ON_VMM | NEEDS_FAKE, a_request_waits_for_a_client_that_is_handing_back_many_leases)
{
    start_slow_to_unmap("64M", 2 * MIB, 20);
    test_alloc(test_connect(NULL), SLOW_BYTES, 1);
}

TEST_ON(ON_VMM | NEEDS_FAKE, a_request_waits_for_a_client_that_is_handing_back_one_large_lease)
{
    start_slow_to_unmap("64M", SLOW_BYTES, 500);
    test_alloc(test_connect(NULL), SLOW_BYTES, 1);
}

TEST_ON(ON_VMM | NEEDS_FAKE, a_request_waits_for_it_also_when_another_of_its_threads_has_finished_handing_back)
{
    struct slow_client slow = start_slow_to_unmap("64M", SLOW_BYTES, 1000);

    child_signal(slow.child);
    child_await(slow.child);
    WAIT_UNTIL(daemon_stats(slow.daemon, GPUPOOL_HOST).leased_bytes == 0);
    test_alloc(test_connect(NULL), SLOW_BYTES, 1);
}

TEST_ON(ON_VMM | NEEDS_FAKE, a_request_waits_for_it_also_when_the_driver_is_what_refuses)
{
    start_slow_to_unmap("100%", 2 * MIB, 20);
    fake_set(FAKECUDA_MEMORY_0, SLOW_BYTES);
    test_alloc(test_connect(NULL), SLOW_BYTES, 1);
}

TEST_ON(ON_VMM | NEEDS_FAKE, release_waits_for_a_client_that_is_handing_back)
{
    struct daemon *daemon = start_slow_to_unmap("64M", 2 * MIB, 20).daemon;

    daemon_release(daemon);
    assert_int_equal(daemon_stats(daemon, test_device).reserved_bytes, 0);
}

TEST_ON(ON_VMM | NEEDS_FAKE, a_request_goes_on_once_enough_has_come_back)
{
    struct slow_client slow = start_slow_to_unmap("64M", 2 * MIB, 120);

    test_alloc(test_connect(NULL), 4 * MIB, 1);
    assert_true(daemon_client(slow.daemon, slow.child->pid).leased_bytes > 0);
}

TEST_ON(ON_VMM | NEEDS_FAKE, a_client_that_is_stuck_in_handing_back_is_named)
{
    struct slow_client slow = start_slow_to_unmap("64M", SLOW_BYTES, PATIENCE_MS);
    void *memory;

    assert_status(gpupool_alloc(test_connect(NULL), test_device, SLOW_BYTES, &memory), GPUPOOL_E_NO_MEMORY);
    assert_error_mentions("slowpoke");
    assert_error_mentions("did not answer");
    assert_true(daemon_client(slow.daemon, slow.child->pid).silent);
}

TEST_ON(ON_FAKE, a_full_gpu_gets_the_idle_nodes_back_before_a_refusal)
{
    struct daemon *daemon = daemon_start(NULL);
    gpupool *first = test_connect(NULL), *second = test_connect(&(gpupool_options){.alloc_timeout_ms = 2000});
    void *memory;

    assert_ok(gpupool_free(first, test_alloc(first, 40 * MIB, 0)));
    next_call_if_ipc(first);
    fake_set(FAKECUDA_MEMORY_0, fake_bytes_in_use(0) + 24 * MIB);
    assert_ok(gpupool_alloc(second, 0, 60 * MIB, &memory));
    assert_int_equal(daemon_stats(daemon, 0).reserved_bytes, 60 * MIB);

    assert_status(gpupool_alloc(first, 0, 40 * MIB, &memory), GPUPOOL_E_NO_MEMORY);
    assert_error_mentions("other programs");
}

TEST_ON(ON_VMM | NEEDS_FAKE, keep_free_gives_back_what_is_idle_when_the_gpu_runs_low)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.config = "[device gpus]\nkeep_free = 1G\n"});
    gpupool *pool = test_connect(NULL);
    void *kept = test_alloc(pool, 32 * MIB, 0x55);

    assert_ok(gpupool_free(pool, test_alloc(pool, 64 * MIB, 0)));
    sleep_ms(300);
    assert_int_equal(daemon_stats(daemon, 0).reserved_bytes, 96 * MIB);
    fake_set(FAKECUDA_MEMORY_0, fake_bytes_in_use(0) + GIB - 16 * MIB);
    WAIT_UNTIL(daemon_stats(daemon, 0).reserved_bytes == 32 * MIB);
    assert_filled(kept, 0x55, 32 * MIB);
}

TEST_ON(ON_HOST, more_than_the_machine_can_spare_is_refused_without_taking_a_page)
{
    struct daemon *daemon = start_capped("100%");
    void *memory;

    uint64_t everything = daemon_stats(daemon, GPUPOOL_HOST).limit / (2 * MIB) * (2 * MIB);
    assert_status(gpupool_alloc(test_connect(NULL), GPUPOOL_HOST, everything, &memory), GPUPOOL_E_NO_MEMORY);
    assert_error_mentions("can spare only");
    assert_int_equal(daemon_stats(daemon, GPUPOOL_HOST).peak_reserved_bytes, 0);
}

/* The daemon sees a cgroup with this much room, in a mount namespace of its own. */
static void pretend_cgroup_room(uint64_t room)
{
    static const char *const files[] = {"cgroup/memory.max", "cgroup/memory/memory.limit_in_bytes"};
    char limit[32];

    (void)snprintf(limit, sizeof(limit), "%ju\n", (uintmax_t)room);
    mkdir(scratch_path("cgroup").chars, 0755);
    mkdir(scratch_path("cgroup/memory").chars, 0755);
    file_write(scratch_path("cgroup/memory.current").chars, "0\n");
    file_write(scratch_path("cgroup/memory/memory.usage_in_bytes").chars, "0\n");
    for (size_t i = 0; i < ARRAY_SIZE(files); i++)
        file_write(scratch_path(files[i]).chars, limit);
}

TEST_ON(ON_HOST | NEEDS_ROOT, a_cgroup_that_runs_short_refuses_and_what_was_granted_stays_usable)
{
    void *memory;

    pretend_cgroup_room(GIB);
    MUST(unshare(CLONE_NEWNS) == 0 && mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0);
    MUST(mount(scratch_path("cgroup").chars, "/sys/fs/cgroup", NULL, MS_BIND, NULL) == 0);
    struct daemon *daemon = daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    assert_int_equal(daemon_stats(daemon, GPUPOOL_HOST).limit, GIB / 2);
    assert_ok(gpupool_alloc(pool, GPUPOOL_HOST, 64 * MIB, &memory));

    pretend_cgroup_room(32 * MIB);
    assert_status(gpupool_alloc(pool, GPUPOOL_HOST, 64 * MIB, &(void *){0}), GPUPOOL_E_NO_MEMORY);
    assert_error_mentions("cgroup");
    device_fill(GPUPOOL_HOST, memory, 1, 64 * MIB);
}

static bool has_event(const struct raw *raw)
{
    return poll(&(struct pollfd){.fd = raw->events, .events = POLLIN}, 1, 0) > 0;
}

TEST_ON(ON_HOST | ON_VMM, a_lease_does_not_wake_the_clients_that_have_offered_nothing)
{
    struct daemon *daemon = start_capped("64M");
    struct raw idle = raw_session(daemon->socket.chars), offering = raw_session(daemon->socket.chars),
               asking = raw_session(daemon->socket.chars);
    struct raw_lease kept = raw_lease(&idle, test_device, 34 * MIB);
    struct raw_lease spare = raw_lease(&offering, test_device, 20 * MIB);

    /* The pool is past half its cap. */
    raw_send(&offering, RAW_REQUEST(OFFER, .offer = RAW_EMPTY), NULL, 0);
    raw_ping(&offering);
    raw_release(&asking, raw_lease(&asking, test_device, 4 * MIB).hold);
    assert_true(has_event(&offering));
    assert_false(has_event(&idle));
    raw_release(&offering, spare.hold);
    raw_release(&idle, kept.hold);
    raw_close(&idle);
    raw_close(&offering);
    raw_close(&asking);
}

static bool passes_a_lease_on(const struct daemon *daemon, gpupool *from, gpupool *to)
{
    assert_ok(gpupool_free(from, test_alloc(from, 24 * MIB, 0)));
    uint64_t before = stats_of(daemon).driver_allocations;
    assert_ok(gpupool_free(to, test_alloc(to, 24 * MIB, 0)));
    bool has_passed = stats_of(daemon).driver_allocations == before;
    daemon_release(daemon);
    return has_passed;
}

TEST_ON(ON_HOST | ON_VMM, past_half_the_cap_an_empty_lease_goes_to_another_client_before_the_pool_grows)
{
    struct daemon *daemon = start_capped("64M");
    gpupool *first = test_connect(NULL), *second = test_connect(NULL);

    /* Each round has to make an offer of its own. One can come too late, and then the pool grows. */
    for (int round = 0; round < 3; round++)
        WAIT_UNTIL(passes_a_lease_on(daemon, first, second));
}

TEST_ON(ON_VMM | NEEDS_FAKE, a_request_does_not_wait_out_a_spill_that_it_does_not_need)
{
    struct daemon *daemon = start_capped("300M");
    gpupool *pool = test_connect(NULL);
    struct raw large = raw_session(daemon->socket.chars), small = raw_session(daemon->socket.chars);

    sample_publish(pool, "model", 256 * MIB, 1, BUNDLE_OPTIONS(.flags = GPUPOOL_BUNDLE_SPILLABLE));
    fake_inject((struct fakecuda_fault){.pid = daemon->pid, .call = "cuMemcpyDtoHAsync", .delay_ms = 100});
    raw_ask_lease(&large, test_device, 100 * MIB, 0);
    WAIT_UNTIL(fake_calls(daemon->pid, "cuMemcpyDtoHAsync") > 0);

    /* The first fits, and the second needs the first to be freed. */
    for (uint64_t size = 40 * MIB; size <= 42 * MIB; size += 2 * MIB) {
        struct raw_lease lease = raw_lease(&small, test_device, size);
        assert_int_equal(lease.status, GPUPOOL_OK);
        raw_release(&small, lease.hold);
    }
    assert_int_equal(bundle_listed(pool, "model").last.state, GPUPOOL_BUNDLE_LOADED);
    assert_int_equal(stats_of(daemon).bundle_bytes, 256 * MIB);

    fake_clear_faults();
    raw_release(&large, raw_await_lease(&large).hold);
    raw_close(&large);
    raw_close(&small);
    bundles_remove_all(pool);
}
