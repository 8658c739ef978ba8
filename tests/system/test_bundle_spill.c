/* READY and LOADED: moving bundles between a GPU and host memory. */
#include <pthread.h>

#include "tests/support/bundles.h"

static gpupool_bundle_state state_of(gpupool *pool, const char *name)
{
    return bundle_listed(pool, name).last.state;
}

static void await_reserved(const struct daemon *daemon, uint64_t on_gpu, uint64_t on_host)
{
    WAIT_UNTIL(daemon_stats(daemon, test_device).reserved_bytes == on_gpu &&
               daemon_stats(daemon, GPUPOOL_HOST).reserved_bytes == on_host);
}

TEST_ON(ON_GPU, a_spilled_bundle_comes_back_byte_for_byte)
{
    static uint32_t words[(17 * MIB + 12) / sizeof(uint32_t)];
    struct daemon *daemon = daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *bundle;

    for (uint32_t i = 0; i < ARRAY_SIZE(words); i++)
        words[i] = i;
    uint64_t sum = device_checksum(DEVICE_HOST, words, sizeof(words));
    assert_ok(sample_create(pool, "model", sizeof(words), NULL, &bundle));
    assert_ok(gpupool_bundle_write(bundle, 0, 0, words, sizeof(words)));
    assert_ok(gpupool_bundle_commit(bundle, NULL));
    assert_status(gpupool_bundle_spill(pool, "model"), GPUPOOL_E_DENIED);
    assert_error_mentions("closed or put to sleep by test_bundle");
    gpupool_bundle_close(bundle);

    assert_ok(gpupool_bundle_spill(pool, "model"));
    assert_ok(gpupool_bundle_spill(pool, "model"));
    assert_int_equal(state_of(pool, "model"), GPUPOOL_BUNDLE_READY);
    await_reserved(daemon, 0, 18 * MIB);

    assert_ok(gpupool_bundle_open(pool, "model", BUNDLE_OPTIONS(.flags = GPUPOOL_BUNDLE_NO_LOAD), &bundle));
    gpupool_block on_host = block_by_tag(bundle, "data");
    assert_int_equal(on_host.device, GPUPOOL_HOST);
    assert_int_equal(state_of(pool, "model"), GPUPOOL_BUNDLE_READY);

    gpupool_block loaded = block_by_tag(sample_open(pool, "model"), "data");
    assert_int_equal(loaded.device, test_device);
    assert_int_equal(state_of(pool, "model"), GPUPOOL_BUNDLE_LOADED);
    assert_int_equal(device_checksum(test_device, loaded.data, loaded.size), sum);
    assert_int_equal(device_checksum(DEVICE_HOST, on_host.data, on_host.size), sum);
    gpupool_bundle_close(bundle);
    await_reserved(daemon, 18 * MIB, 0);
    assert_ok(gpupool_bundle_remove(pool, "model"));
}

TEST(a_bundle_without_bytes_spills_unless_it_belongs_on_the_host)
{
    daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *bundle;

    assert_status(gpupool_bundle_spill(pool, "model"), GPUPOOL_E_NOT_FOUND);
    assert_ok(sample_create(pool, "model", 0, NULL, &bundle));
    assert_ok(gpupool_bundle_commit(bundle, NULL));
    gpupool_bundle_close(bundle);
    assert_status(gpupool_bundle_spill(pool, "model"), test_variant == ON_HOST ? GPUPOOL_E_INVALID : GPUPOOL_OK);
    assert_int_equal(gpupool_bundle_describe(sample_open(pool, "model"))->state, GPUPOOL_BUNDLE_LOADED);
    assert_ok(gpupool_bundle_remove(pool, "model"));
}

TEST_ON(ON_GPU, new_weights_for_a_full_gpu_are_committed_as_ready)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.config = "[device gpus]\nmax_size = 6M\n"});
    gpupool *pool = test_connect(NULL);
    const gpupool_bundle_options *ready = BUNDLE_OPTIONS(.flags = GPUPOOL_BUNDLE_COMMIT_READY | GPUPOOL_BUNDLE_REPLACE);
    gpupool_bundle *bundle;

    sample_publish(pool, "model", 4 * MIB, 0x11, NULL);
    gpupool_bundle *old = sample_open(pool, "model");
    assert_status(sample_create(pool, "model", 7 * MIB, ready, &bundle), GPUPOOL_E_NO_MEMORY);
    assert_error_mentions("could never be loaded");
    sample_publish(pool, "model", 4 * MIB, 0x22, ready);
    assert_int_equal(state_of(pool, "model"), GPUPOOL_BUNDLE_READY);

    assert_status(gpupool_bundle_open(pool, "model", NULL, &bundle), GPUPOOL_E_NO_MEMORY);
    assert_error_mentions("cannot load bundle 'model'");
    assert_sample(old, 0x11);
    gpupool_bundle_close(old);
    assert_named_sample(pool, "model", 0x22);
    assert_int_equal(daemon_stats(daemon, test_device).peak_reserved_bytes, 4 * MIB);
    assert_ok(gpupool_bundle_remove(pool, "model"));
}

static void *open_patiently(void *pool)
{
    assert_named_sample(pool, "model", 0x22);
    return NULL;
}

TEST_ON(ON_GPU, each_opener_waits_for_room_as_long_as_it_chose)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.config = "[device gpus]\nmax_size = 2M\n"});
    gpupool *pool = test_connect(NULL), *brief = test_connect(&(gpupool_options){.alloc_timeout_ms = 20});
    gpupool_bundle *bundle;
    pthread_t patient;

    sample_publish(pool, "other", MIB, 0x11, NULL);
    sample_publish(pool, "model", MIB, 0x22, BUNDLE_OPTIONS(.flags = GPUPOOL_BUNDLE_COMMIT_READY));
    MUST(pthread_create(&patient, NULL, open_patiently, test_connect(&(gpupool_options){.alloc_timeout_ms = -1})) == 0);
    WAIT_UNTIL(daemon_stats(daemon, test_device).waiting == 1);
    assert_status(gpupool_bundle_open(pool, "model", NULL, &bundle), GPUPOOL_E_NO_MEMORY);
    assert_status(gpupool_bundle_open(brief, "model", NULL, &bundle), GPUPOOL_E_NO_MEMORY);
    assert_error_mentions("waited");
    assert_ok(gpupool_bundle_remove(pool, "other"));
    pthread_join(patient, NULL);
    assert_ok(gpupool_bundle_remove(pool, "model"));
}

TEST_ON(ON_FAKE, committing_as_ready_takes_not_even_a_context_on_the_gpu)
{
    daemon_start(NULL);
    gpupool *pool = test_connect(NULL);

    sample_publish(pool, "model", MIB, 0x11, BUNDLE_OPTIONS(.flags = GPUPOOL_BUNDLE_COMMIT_READY));
    assert_int_equal(fake_contexts(0), 0);
    assert_ok(gpupool_bundle_remove(pool, "model"));
}

TEST_ON(ON_GPU, a_commit_as_ready_waits_for_its_stream)
{
    daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    void *stream = device_stream_create(test_device, DEVICE_STREAM_NON_BLOCKING);
    gpupool_bundle *draft =
        sample_draft(pool, "model", MIB, 0x11, BUNDLE_OPTIONS(.flags = GPUPOOL_BUNDLE_COMMIT_READY));

    device_fill_async(test_device, test_alloc(pool, MIB, 0), 1, MIB, stream);
    assert_ok(gpupool_bundle_commit(draft, stream));
    assert_true(device_stream_is_idle(test_device, stream));
    device_stream_destroy(test_device, stream);
    assert_ok(gpupool_bundle_remove(pool, "model"));
}

TEST_ON(ON_GPU, the_least_recently_used_spillable_bundle_makes_room)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.config = "[device gpus]\nmax_size = 8M\n"});
    gpupool *pool = test_connect(NULL);
    void *memory;

    sample_publish(pool, "fixed", 2 * MIB, 1, NULL);
    sample_publish(pool, "open", 2 * MIB, 2, SPILLABLE);
    gpupool_bundle *open = sample_open(pool, "open");
    sample_publish(pool, "recent", 2 * MIB, 3, SPILLABLE);
    sample_publish(pool, "stale", 2 * MIB, 4, SPILLABLE);
    assert_named_sample(pool, "recent", 3);

    sample_publish(pool, "new", 2 * MIB, 5, NULL);
    assert_int_equal(state_of(pool, "stale"), GPUPOOL_BUNDLE_READY);
    assert_int_equal(state_of(pool, "recent"), GPUPOOL_BUNDLE_LOADED);
    assert_named_sample(pool, "stale", 4);
    assert_int_equal(state_of(pool, "recent"), GPUPOOL_BUNDLE_READY);

    test_alloc(pool, 2 * MIB, 6);
    assert_int_equal(state_of(pool, "stale"), GPUPOOL_BUNDLE_READY);
    assert_status(gpupool_alloc(pool, test_device, 2 * MIB, &memory), GPUPOOL_E_NO_MEMORY);
    assert_int_equal(state_of(pool, "fixed"), GPUPOOL_BUNDLE_LOADED);
    assert_sample(open, 2);
    await_reserved(daemon, 8 * MIB, 4 * MIB);
    bundles_remove_all(pool);
}

TEST_ON(ON_GPU, a_spill_is_at_its_owners_expense_and_never_drops_the_bundle)
{
    daemon_start(&(struct daemon_options){.config = "[device gpus]\nmax_size = 4M\n[users on host]\nmax_size = 2M\n"});
    gpupool *pool = test_connect(NULL);
    void *memory;

    sample_publish(pool, "model", 4 * MIB, 0x11, SPILLABLE);
    assert_status(gpupool_bundle_spill(pool, "model"), GPUPOOL_E_QUOTA);
    assert_error_mentions("cannot spill bundle 'model'");
    assert_status(gpupool_alloc(pool, test_device, MIB, &memory), GPUPOOL_E_NO_MEMORY);
    assert_int_equal(state_of(pool, "model"), GPUPOOL_BUNDLE_LOADED);
    assert_named_sample(pool, "model", 0x11);
    assert_ok(gpupool_bundle_remove(pool, "model"));
}

TEST_ON(ON_FAKE, keep_free_spills_when_the_gpu_runs_low)
{
    fake_set(FAKECUDA_MEMORY_0, 64 * MIB);
    daemon_start(&(struct daemon_options){.config = "[device gpus]\nkeep_free = 16M\n"});
    gpupool *pool = test_connect(NULL);

    sample_publish(pool, "fixed", 4 * MIB, 1, NULL);
    sample_publish(pool, "stale", 8 * MIB, 2, SPILLABLE);
    sample_publish(pool, "recent", 8 * MIB, 3, SPILLABLE);
    assert_int_equal(state_of(pool, "stale"), GPUPOOL_BUNDLE_LOADED);

    /* As if a program that does not use the pool had taken 32 MiB. */
    fake_set(FAKECUDA_MEMORY_0, 32 * MIB);
    WAIT_UNTIL(fake_bytes_in_use(0) == 12 * MIB);
    assert_int_equal(state_of(pool, "stale"), GPUPOOL_BUNDLE_READY);
    assert_int_equal(state_of(pool, "recent"), GPUPOOL_BUNDLE_LOADED);
    bundles_remove_all(pool);
}

TEST_ON(ON_FAKE, a_move_that_fails_leaves_the_bundle_whole)
{
    struct daemon *daemon = daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *bundle;

    sample_publish(pool, "model", 10 * MIB, 0x11, NULL);
    fake_inject((struct fakecuda_fault){.pid = daemon->pid, .call = "cuMemcpyDtoHAsync", .nth = 2, .error = 999});
    assert_status(gpupool_bundle_spill(pool, "model"), GPUPOOL_E_DRIVER);
    await_reserved(daemon, 10 * MIB, 0);
    assert_ok(gpupool_bundle_spill(pool, "model"));

    fake_inject((struct fakecuda_fault){.pid = daemon->pid, .call = "cuMemcpyHtoDAsync", .nth = 1, .error = 999});
    assert_status(gpupool_bundle_open(pool, "model", NULL, &bundle), GPUPOOL_E_DRIVER);
    await_reserved(daemon, 0, 10 * MIB);
    assert_named_sample(pool, "model", 0x11);
    assert_ok(gpupool_bundle_remove(pool, "model"));
}

struct spiller {
    pthread_t thread;
    gpupool *pool;
    gpupool_status status;
};

static void *spill(void *arg)
{
    struct spiller *spiller = arg;

    spiller->status = gpupool_bundle_spill(spiller->pool, "model");
    return NULL;
}

static void start_slow_spill(const struct daemon *daemon, struct spiller *spiller)
{
    uint64_t copies = fake_calls(daemon->pid, "cuMemcpyDtoHAsync");

    MUST(pthread_create(&spiller->thread, NULL, spill, spiller) == 0);
    WAIT_UNTIL(fake_calls(daemon->pid, "cuMemcpyDtoHAsync") > copies);
}

TEST_ON(ON_FAKE, opening_or_removing_overtakes_a_spill)
{
    struct daemon *daemon = daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    struct spiller spiller = {.pool = test_connect(NULL)};

    sample_publish(pool, "model", 64 * MIB, 0x11, NULL);
    fake_inject((struct fakecuda_fault){.pid = daemon->pid, .call = "cuMemcpyDtoHAsync", .delay_ms = 100});
    start_slow_spill(daemon, &spiller);
    gpupool_bundle *bundle = sample_open(pool, "model");
    pthread_join(spiller.thread, NULL);
    assert_int_equal(spiller.status, GPUPOOL_E_DENIED);
    assert_sample(bundle, 0x11);
    gpupool_bundle_close(bundle);
    await_reserved(daemon, 64 * MIB, 0);

    start_slow_spill(daemon, &spiller);
    assert_ok(gpupool_bundle_remove(pool, "model"));
    pthread_join(spiller.thread, NULL);
    assert_int_equal(spiller.status, GPUPOOL_E_NOT_FOUND);
}

TEST_ON(ON_VMM | NEEDS_FAKE, a_daemon_killed_during_a_spill_finishes_it_after_the_restart)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.managed = true});
    struct spiller spiller = {.pool = test_connect(NULL)};

    sample_publish(spiller.pool, "model", 16 * MIB, 0x11, NULL);
    fake_inject((struct fakecuda_fault){.pid = daemon->pid, .call = "cuMemcpyDtoHAsync", .delay_ms = 1000});
    start_slow_spill(daemon, &spiller);
    daemon_restart(daemon, SIGKILL);
    pthread_join(spiller.thread, NULL);
    assert_int_equal(spiller.status, GPUPOOL_OK);
    assert_named_sample(spiller.pool, "model", 0x11);
    assert_ok(gpupool_bundle_remove(spiller.pool, "model"));
}

ROLE(opener)
{
    sample_open(test_connect(NULL), "model");
    child_linger();
}

TEST_ON(ON_FAKE, a_load_ends_with_its_last_opener)
{
    struct daemon *daemon = daemon_start(NULL);
    gpupool *pool = test_connect(NULL);

    sample_publish(pool, "model", 64 * MIB, 0x11, BUNDLE_OPTIONS(.flags = GPUPOOL_BUNDLE_COMMIT_READY));
    fake_inject((struct fakecuda_fault){.pid = daemon->pid, .call = "cuMemcpyHtoDAsync", .delay_ms = 300});
    struct child *opener = child_start("opener", NULL);
    WAIT_UNTIL(fake_calls(daemon->pid, "cuMemcpyHtoDAsync") > 0);
    child_kill(opener);
    await_reserved(daemon, 0, 64 * MIB);
    fake_clear_faults();
    assert_named_sample(pool, "model", 0x11);
    assert_ok(gpupool_bundle_remove(pool, "model"));
}
