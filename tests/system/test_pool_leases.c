/* How leases travel and go back: when idle, when recalled, and when the daemon restarts. */
#include <pthread.h>
#include <stdatomic.h>

#include "tests/system/pool_helpers.h"

#define NODE (2 * MIB)

/* ---- Sharing kinds ---- */

static unsigned kinds_held(const struct daemon *daemon)
{
    return daemon_client(daemon, getpid()).kinds;
}

TEST_ON(ON_GPU, a_client_may_force_a_kind)
{
    bool ipc = test_variant == ON_IPC;
    struct daemon *daemon = daemon_start(&(struct daemon_options){.sharing = "auto"});

    test_alloc(test_connect(&(gpupool_options){.sharing = ipc ? GPUPOOL_SHARING_IPC : GPUPOOL_SHARING_VMM}), MIB, 1);
    assert_int_equal(kinds_held(daemon), 1U << (ipc ? WIRE__KIND__KIND_IPC : WIRE__KIND__KIND_VMM));
}

TEST_ON(ON_FAKE, leases_travel_by_descriptor_unless_the_gpu_has_no_vmm)
{
    bool ipc = test_variant == ON_IPC;

    fake_set(FAKECUDA_NO_VMM, ipc);
    struct daemon *daemon = daemon_start(&(struct daemon_options){.sharing = ""});
    test_alloc(test_connect(NULL), MIB, 1);
    assert_int_equal(kinds_held(daemon), 1U << (ipc ? WIRE__KIND__KIND_IPC : WIRE__KIND__KIND_VMM));
}

TEST_ON(ON_VMM | NEEDS_FAKE, network_cards_can_reach_an_allocation)
{
    daemon_start(NULL);
    assert_true(device_is_rdma_capable(alloc_on(test_connect(NULL), MIB, NULL)));
}

TEST_ON(ON_VMM | NEEDS_FAKE, a_gpu_without_rdma_is_served_too)
{
    fake_set(FAKECUDA_NO_RDMA, 1);
    daemon_start(NULL);
    assert_false(device_is_rdma_capable(alloc_on(test_connect(NULL), MIB, NULL)));
}

TEST_ON(ON_IPC | NEEDS_FAKE, a_refused_handle_names_the_option_if_ipc_is_forced)
{
    struct daemon *daemon = daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    void *memory;

    fake_set(FAKECUDA_REFUSE_IPC, 1);
    assert_int_not_equal(gpupool_alloc(pool, test_device, 1, &memory), GPUPOOL_OK);
    assert_error_mentions("sharing");
    WAIT_UNTIL(stats_of(daemon).leased_bytes == 0);
}

/* ---- Going back ---- */

TEST_ON(ON_HOST | ON_VMM, empty_leases_go_back_without_a_further_call)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.idle_timeout = "20ms"});
    gpupool *pool = test_connect(NULL);
    gpupool_stream stream = stream_new();
    void *kept = test_alloc(pool, NODE, 1);

    assert_ok(gpupool_free(pool, alloc_on(pool, 100, NULL)));
    assert_ok(gpupool_free_async(pool, alloc_on(pool, 4 * MIB, stream), stream));
    assert_ok(gpupool_free_async(pool, alloc_on(pool, 6 * MIB, NULL), stream));
    WAIT_UNTIL(stats_of(daemon).reserved_bytes == NODE);
    assert_filled(kept, 1, NODE);

    assert_ok(gpupool_free(pool, kept));
    WAIT_UNTIL(stats_of(daemon).reserved_bytes == 0);
    assert_int_equal(process_mappings(getpid(), "memfd:gpupool"), 0);
}

TEST(leases_that_are_traded_in_merge_into_one)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.idle_timeout = "1h"});
    gpupool *pool = test_connect(NULL);
    void *small[8];

    alloc_on(pool, 56 * NODE, NULL);
    for (size_t i = 0; i < ARRAY_SIZE(small); i++)
        small[i] = alloc_on(pool, NODE, NULL);
    for (size_t i = 0; i < ARRAY_SIZE(small); i++)
        assert_ok(gpupool_free(pool, small[i]));
    uint64_t nodes = stats_of(daemon).driver_allocations;

    for (size_t i = 0; i < ARRAY_SIZE(small) / 2; i++)
        alloc_on(pool, 2 * NODE, NULL);
    assert_int_equal(stats_of(daemon).driver_allocations, nodes + 1);
    assert_int_equal(stats_of(daemon).peak_reserved_bytes, 72 * NODE); /* with headroom of a quarter of the pool */
}

TEST_ON(ON_HOST | ON_VMM, a_recall_takes_empty_leases_and_no_others)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.max_size = "10M", .idle_timeout = "1h"});
    gpupool *pool = test_connect(NULL);
    gpupool *next = test_connect(&(gpupool_options){.alloc_timeout_ms = PATIENCE_MS});
    void *kept = test_alloc(pool, 100, 1);

    assert_ok(gpupool_free(pool, alloc_on(pool, 8 * MIB, NULL)));
    assert_ok(gpupool_free(next, test_alloc(next, 8 * MIB, 2)));
    assert_int_equal(stats_of(daemon).driver_allocations, 2);
    daemon_release(daemon);
    WAIT_UNTIL(stats_of(daemon).leased_bytes == NODE);
    assert_filled(kept, 1, 100);
}

TEST_ON(ON_IPC, a_recalled_lease_is_shown_to_wait_for_the_next_call_and_goes_back_in_it)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.idle_timeout = "1h"});
    gpupool *pool = test_connect(NULL);

    alloc_on(pool, 100, NULL);
    assert_ok(gpupool_free(pool, alloc_on(pool, 8 * MIB, NULL)));
    daemon_release(daemon);
    WAIT_UNTIL(daemon_client(daemon, getpid()).deferred_bytes == 8 * MIB);
    assert_int_equal(stats_of(daemon).leased_bytes, 8 * MIB + NODE);

    alloc_on(pool, 100, NULL);
    WAIT_UNTIL(stats_of(daemon).leased_bytes == NODE && daemon_client(daemon, getpid()).deferred_bytes == 0);
}

/* The default stream comes after every blocking one, so a free on it does too. */
TEST_ON(ON_GPU, a_node_goes_back_only_after_the_work_before_its_free)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.idle_timeout = "10ms"});
    gpupool *pool = test_connect(NULL);
    gpupool_stream blocking = device_stream_create(test_device, DEVICE_STREAM_BLOCKING), other = stream_new();
    gpupool_stream pairs[][2] = {{NULL, NULL}, {blocking, NULL}, {other, other}};

    for (size_t i = 0; i < ARRAY_SIZE(pairs); i++) {
        void *memory = alloc_on(pool, NODE, NULL);
        struct device_gate *gate = device_gate_close(test_device, pairs[i][0]);

        device_fill_async(test_device, memory, 1, NODE, pairs[i][0]);
        assert_ok(gpupool_free_async(pool, memory, pairs[i][1]));
        daemon_release(daemon);
        assert_int_equal(stats_of(daemon).leased_bytes, NODE);
        device_gate_open(gate);
        WAIT_UNTIL(next_call_if_ipc(pool) && stats_of(daemon).reserved_bytes == 0);
    }
}

TEST_ON(ON_VMM, a_lease_goes_back_whichever_stream_freed_its_last_range)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.idle_timeout = "10ms"});
    gpupool *pool = test_connect(NULL);
    gpupool_stream streams[] = {NULL, stream_new()};

    for (size_t first = 0; first < 2; first++) {
        void *a = test_alloc(pool, 1000, 1), *b = test_alloc(pool, 1000, 2);

        assert_ok(gpupool_free_async(pool, a, streams[first]));
        assert_ok(gpupool_free_async(pool, b, streams[!first]));
        WAIT_UNTIL(stats_of(daemon).reserved_bytes == 0);
    }
}

TEST(a_disconnect_finishes_the_work_and_hands_everything_back)
{
    struct daemon *daemon = daemon_start(NULL);
    gpupool *pool = test_connect(NULL);

    device_fill_async(test_device, alloc_on(pool, NODE, NULL), 1, NODE, stream_new());
    gpupool_disconnect(pool);
    WAIT_UNTIL(stats_of(daemon).idle_bytes == NODE);

    void *memory = test_alloc(test_connect(NULL), NODE, 2);
    device_sync(test_device);
    assert_filled(memory, 2, NODE);
    assert_int_equal(stats_of(daemon).driver_allocations, 1);
}

static void *take_4_mib(void *pool)
{
    return alloc_on(pool, 4 * MIB, NULL);
}

TEST(an_allocation_may_wait_its_turn)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.max_size = "4M"});
    gpupool *holder = test_connect(NULL);
    void *held = take_4_mib(holder), *memory;
    pthread_t waiter;

    gpupool *hasty = test_connect(&(gpupool_options){.alloc_timeout_ms = 20});
    assert_status(gpupool_alloc(hasty, test_device, 1, &memory), GPUPOOL_E_NO_MEMORY);
    assert_error_mentions("waited");

    gpupool *patient = test_connect(&(gpupool_options){.alloc_timeout_ms = -1});
    gpupool_interrupt(patient);
    assert_status(gpupool_alloc(patient, test_device, 1, &memory), GPUPOOL_E_INTERRUPTED);
    WAIT_UNTIL(stats_of(daemon).waiting == 0);
    MUST(pthread_create(&waiter, NULL, take_4_mib, patient) == 0);
    WAIT_UNTIL(stats_of(daemon).waiting == 1);
    assert_ok(gpupool_free(holder, held));
    next_call_if_ipc(holder);
    pthread_join(waiter, NULL);
}

TEST(a_wait_also_ends_when_room_comes_back_inside_a_lease)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.max_size = "6M"});
    gpupool *pool = test_connect(&(gpupool_options){.alloc_timeout_ms = -1}), *opener = test_connect(NULL);
    pthread_t waiter;
    void *got;

    assert_ok(gpupool_free(pool, alloc_on(pool, 6 * MIB, NULL)));
    alloc_on(pool, MIB, NULL);
    void *sent = take_4_mib(pool), *received = open_ticket(opener, share(pool, sent));
    assert_ok(gpupool_free(pool, sent));

    MUST(pthread_create(&waiter, NULL, take_4_mib, pool) == 0);
    WAIT_UNTIL(stats_of(daemon).waiting == 1);
    assert_ok(gpupool_free(opener, received));
    WAIT_UNTIL(stats_of(daemon).waiting == 0);
    pthread_join(waiter, &got);
    assert_ptr_equal(got, sent);
}

/* ---- Restarts ---- */

static atomic_uint events[GPUPOOL_EVENT_RECONNECTED + 1];

static void count_event(const gpupool_event *event, void *arg)
{
    (void)arg;
    if (event->type < ARRAY_SIZE(events))
        events[event->type]++;
}

static void outlive_the_daemon(bool managed, int signal)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.managed = managed});
    gpupool *pool = test_connect(&(gpupool_options){.notify = count_event});
    char *kept = test_alloc(pool, 1000, 1), *freed = test_alloc(pool, 1000, 2), *shared = test_alloc(pool, 1000, 3);
    gpupool_ticket ticket = share(pool, shared), unset;

    assert_ok(gpupool_free(pool, alloc_on(pool, 4 * MIB, NULL)));
    daemon_restart(daemon, signal);
    WAIT_UNTIL(events[GPUPOOL_EVENT_RECONNECTED] == 1);

    assert_ok(gpupool_free(pool, freed));
    char *fresh = test_alloc(pool, 1000, 4);
    assert_false(overlap(fresh, 1000, kept, NODE));
    assert_int_equal(stats_of(daemon).driver_allocations, 1);
    assert_filled(kept, 1, 1000);

    assert_status(try_open(pool, ticket), GPUPOOL_E_NOT_FOUND);
    assert_error_mentions("restarted");
    assert_status(gpupool_share(pool, kept, NULL, &unset), GPUPOOL_E_NOT_FOUND);
    assert_error_mentions("restarted");
    assert_status(gpupool_share(pool, shared, NULL, &unset), GPUPOOL_E_NOT_FOUND);
    assert_ok(try_open(pool, share(pool, fresh)));

    WAIT_UNTIL(stats_of(daemon).reserved_bytes == 2 * NODE);
    assert_ok(gpupool_free(pool, kept));
    assert_ok(gpupool_free(pool, shared));
    assert_ok(gpupool_trim(pool));
    WAIT_UNTIL(stats_of(daemon).reserved_bytes == NODE);
    assert_int_equal(stats_of(daemon).idle_bytes, 0);
    assert_int_equal(events[GPUPOOL_EVENT_ERROR], 0);
}

TEST_ON(ON_VMM, a_long_kernel_holds_up_no_recall_no_event_and_no_reconnecting)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.idle_timeout = "1h"});
    gpupool *pool = test_connect(&(gpupool_options){.notify = count_event});
    void *late = alloc_on(pool, NODE, NULL);

    assert_ok(gpupool_free(pool, alloc_on(pool, 8 * MIB, NULL)));
    struct device_gate *gate = device_gate_close(test_device, NULL);
    assert_ok(gpupool_free(pool, late));
    WAIT_UNTIL((daemon_release(daemon), stats_of(daemon).leased_bytes == NODE));
    WAIT_UNTIL(!daemon_client(daemon, getpid()).silent);
    daemon_restart(daemon, SIGKILL);
    WAIT_UNTIL(events[GPUPOOL_EVENT_RECONNECTED] == 1);
    device_gate_open(gate);
}

/* What becomes of an IPC mapping whose exporter has died is up to the driver. */
TEST_ON(ON_HOST | ON_VMM, leases_of_a_killed_daemon_are_neither_carved_nor_lent_again)
{
    outlive_the_daemon(false, SIGKILL);
}

TEST_ON(ON_HOST | ON_VMM, nor_are_they_after_a_restart_by_the_service_manager)
{
    outlive_the_daemon(true, SIGTERM);
}

TEST(without_a_daemon_frees_work_and_allocations_fail)
{
    struct daemon *daemon = daemon_start(NULL);
    gpupool *pool = test_connect(&(gpupool_options){.notify = count_event});
    void *plain = alloc_on(pool, 1000, NULL), *shared = alloc_on(pool, 1000, NULL), *memory;
    gpupool_ticket ticket = share(pool, shared);

    daemon_kill(daemon);
    WAIT_UNTIL(events[GPUPOOL_EVENT_DISCONNECTED] == 1);
    assert_status(gpupool_alloc(pool, test_device, 1000, &memory), GPUPOOL_E_NO_DAEMON);
    assert_status(gpupool_share(pool, plain, NULL, &ticket), GPUPOOL_E_NO_DAEMON);
    assert_status(try_open(pool, ticket), GPUPOOL_E_NO_DAEMON);
    assert_ok(gpupool_free(pool, plain));
    assert_ok(gpupool_free(pool, shared));
    assert_ok(gpupool_trim(pool));

    daemon_launch(daemon);
    assert_filled(test_alloc(pool, 1000, 1), 1, 1000);
    assert_status(try_open(pool, ticket), GPUPOOL_E_NOT_FOUND);
    assert_int_equal(stats_of(daemon).reserved_bytes, NODE);
}
