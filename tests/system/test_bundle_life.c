/* Committing, replacing, removing and closing, and what readers and crashes do to a bundle. */
#include <gpupool/binding.h>
#include <pthread.h>
#include <sys/resource.h>

#include "tests/support/bundles.h"

#define REPLACING BUNDLE_OPTIONS(.flags = GPUPOOL_BUNDLE_REPLACE)

ROLE(publisher)
{
    sample_publish(test_connect(NULL), "model", 3 * MIB, 0x11, NULL);
}

ROLE(reader)
{
    gpupool *pool = test_connect(&(gpupool_options){.label = "reader"});

    assert_sample(sample_open(pool, "model"), 0x11);
    assert_sample(sample_open(pool, "model"), 0x11);
    child_signal(parent);
    child_await(parent);
}

TEST(a_bundle_outlives_its_creator_and_readers_share_one_copy)
{
    struct daemon *daemon = daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    struct child *readers[4];
    gpupool_bundle_listing *listing;

    child_finish(child_start("publisher", NULL));
    for (size_t i = 0; i < ARRAY_SIZE(readers); i++) {
        readers[i] = child_start("reader", NULL);
        child_await(readers[i]);
    }
    assert_int_equal(daemon_stats(daemon, test_device).reserved_bytes, 4 * MIB);
    if (test_variant != ON_HOST && device_is_fake())
        assert_int_equal(fake_bytes_in_use(0), 4 * MIB);

    assert_ok(gpupool_bundle_list(pool, NULL, &listing));
    assert_int_equal(listing->count, 1);
    const gpupool_bundle_info *info = listing->bundles[0];
    assert_string_equal(info->name, "model");
    assert_string_equal(info->device_name, test_variant == ON_HOST ? "host" : "cuda:0");
    assert_true(info->owner == geteuid() && info->mode == 0600 && info->version == 1 && info->size == 3 * MIB);
    assert_true(info->state == GPUPOOL_BUNDLE_LOADED && info->idle_ms == 0 && !info->survives);
    assert_int_equal(info->n_holders, ARRAY_SIZE(readers));
    for (size_t i = 0; i < ARRAY_SIZE(readers); i++) {
        assert_int_equal(info->holders[i].pid, readers[i]->pid);
        assert_int_equal(info->holders[i].references, 2);
        assert_string_equal(info->holders[i].label, "reader");
    }
    gpupool_bundle_listing_free(listing);
    assert_ok(gpupool_bundle_remove(pool, "model"));
}

static void *open_when_committed(void *pool)
{
    gpupool_bundle *bundle;

    assert_ok(gpupool_bundle_open(pool, "model", BUNDLE_OPTIONS(.timeout_ms = -1), &bundle));
    assert_sample(bundle, 0x11);
    return NULL;
}

TEST(a_draft_is_invisible_until_committed)
{
    daemon_start(NULL);
    gpupool *pool = test_connect(NULL), *other = test_connect(NULL);
    gpupool_bundle *draft = sample_draft(pool, "model", MIB, 0x11, NULL), *bundle;
    void *before = block_by_tag(draft, "data").data;
    pthread_t waiter;

    MUST(pthread_create(&waiter, NULL, open_when_committed, other) == 0);
    assert_int_equal(gpupool_bundle_describe(draft)->state, GPUPOOL_BUNDLE_EMPTY);
    assert_int_equal(bundle_listed(other, "model").count, 1);
    assert_int_equal(bundle_listed(other, "model").last.state, GPUPOOL_BUNDLE_EMPTY);
    assert_status(gpupool_bundle_open(other, "model", NULL, &bundle), GPUPOOL_E_NOT_FOUND);
    assert_error_mentions("still filling");
    assert_status(gpupool_bundle_open(other, "model", BUNDLE_OPTIONS(.timeout_ms = 20), &bundle), GPUPOOL_E_TIMEOUT);
    assert_status(sample_create(other, "model", 1, NULL, &bundle), GPUPOOL_E_EXISTS);
    assert_status(gpupool_bundle_remove(other, "model"), GPUPOOL_E_NOT_FOUND);

    assert_ok(gpupool_bundle_commit(draft, NULL));
    pthread_join(waiter, NULL);
    assert_int_equal(gpupool_bundle_describe(draft)->state, GPUPOOL_BUNDLE_LOADED);
    assert_ptr_equal(block_by_tag(draft, "data").data, before);
    assert_sample(draft, 0x11);
    assert_status(gpupool_bundle_commit(draft, NULL), GPUPOOL_E_INVALID);
    assert_status(gpupool_bundle_write(draft, 0, 0, "x", 1), GPUPOOL_E_INVALID);
    assert_status(sample_create(other, "model", 1, NULL, &bundle), GPUPOOL_E_EXISTS);
    assert_ok(gpupool_bundle_remove(pool, "model"));
}

TEST_ON(ON_HOST, an_interrupt_ends_the_wait_for_a_bundle)
{
    daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *bundle;

    gpupool_interrupt(pool);
    assert_status(gpupool_bundle_open(pool, "model", BUNDLE_OPTIONS(.timeout_ms = -1), &bundle), GPUPOOL_E_INTERRUPTED);
    sample_publish(pool, "model", 1, 1, NULL);
    assert_int_equal(bundle_listed(pool, "model").last.n_holders, 0);
    assert_ok(gpupool_bundle_remove(pool, "model"));
}

ROLE(half_loader)
{
    gpupool_bundle *draft;

    assert_ok(sample_create(test_connect(NULL), "model", 2 * MIB, REPLACING, &draft));
    device_fill(test_device, block_by_tag(draft, "data").data, 0xbb, MIB);
    child_signal(parent);
    child_linger();
}

static atomic_bool loaders_are_done;

static void *poll_model(void *pool)
{
    while (!loaders_are_done)
        assert_named_sample(pool, "model", 0x11);
    return NULL;
}

TEST(a_loader_killed_halfway_publishes_nothing)
{
    struct daemon *daemon = daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    pthread_t poller;

    sample_publish(pool, "model", 64 * KIB, 0x11, NULL);
    MUST(pthread_create(&poller, NULL, poll_model, test_connect(NULL)) == 0);
    for (unsigned round = 0; round < test_long_rounds(test_variant == ON_HOST ? 100 : 20); round++) {
        struct child *loader = child_start("half_loader", NULL);
        child_await(loader);
        assert_named_sample(pool, "model", 0x11);
        child_kill(loader);
        WAIT_UNTIL(bundle_listed(pool, "model").count == 1);
    }
    loaders_are_done = true;
    pthread_join(poller, NULL);
    assert_int_equal(daemon_stats(daemon, test_device).peak_reserved_bytes, 4 * MIB);
    assert_ok(gpupool_bundle_remove(pool, "model"));
}

TEST(a_reader_keeps_its_version_and_hears_of_the_next)
{
    static struct news news;
    struct daemon *daemon = daemon_start(NULL);
    gpupool *pool = connect_for_news(&news), *writer = test_connect(NULL);
    gpupool_bundle_listing *listing;

    sample_publish(writer, "model", MIB, 0x11, NULL);
    gpupool_bundle *first = sample_open(pool, "model");
    gpupool_bundle *draft = sample_draft(writer, "model", 3 * MIB, 0x22, REPLACING);
    assert_named_sample(pool, "model", 0x11);
    assert_true(gpupool_bundle_is_current(first));
    assert_ok(gpupool_bundle_commit(draft, NULL));
    assert_int_equal(gpupool_bundle_describe(draft)->version, 2);
    gpupool_bundle_close(draft);
    WAIT_UNTIL(news.replaced == 1);
    assert_int_equal(news.version, 2);
    assert_false(gpupool_bundle_is_current(first));
    assert_named_sample(pool, "model", 0x22);

    assert_ok(gpupool_bundle_remove(writer, "model"));
    WAIT_UNTIL(news.removed == 1);
    sample_publish(writer, "model", MIB, 0x33, NULL);
    WAIT_UNTIL(news.replaced == 2);
    assert_int_equal(news.version, 3);
    assert_sample(first, 0x11);

    assert_ok(gpupool_bundle_list(writer, "model", &listing));
    assert_int_equal(listing->count, 2);
    assert_true(listing->bundles[0]->version == 1 && listing->bundles[0]->standing == GPUPOOL_BUNDLE_REPLACED);
    assert_int_equal(listing->bundles[0]->n_holders, 1);
    assert_true(listing->bundles[1]->version == 3 && listing->bundles[1]->standing == GPUPOOL_BUNDLE_CURRENT);
    gpupool_bundle_listing_free(listing);

    gpupool_bundle_close(first);
    WAIT_UNTIL(daemon_stats(daemon, test_device).reserved_bytes == 2 * MIB);
    assert_ok(gpupool_bundle_remove(pool, "model"));
}

static atomic_uint published;

static void *replace_often(void *pool)
{
    for (unsigned version = 2; version <= 40; version++) {
        sample_publish(pool, "model", 4096, (unsigned char)version, REPLACING);
        published = version;
    }
    return NULL;
}

TEST(replacement_is_atomic_and_no_reader_misses_it)
{
    daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    pthread_t writer;

    sample_publish(pool, "model", 4096, 1, NULL);
    MUST(pthread_create(&writer, NULL, replace_often, test_connect(NULL)) == 0);
    for (uint64_t seen = 0; seen < 40;) {
        unsigned at_least = published;
        gpupool_bundle *bundle = sample_open(pool, "model");

        seen = gpupool_bundle_describe(bundle)->version;
        assert_true(seen >= at_least);
        assert_sample(bundle, (unsigned char)seen);
        WAIT_UNTIL(seen == 40 || !gpupool_bundle_is_current(bundle));
        gpupool_bundle_close(bundle);
    }
    pthread_join(writer, NULL);
    assert_ok(gpupool_bundle_remove(pool, "model"));
}

TEST(readers_that_exit_die_or_fail_to_map_leave_the_bundle)
{
    daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *bundle;

    sample_publish(pool, "model", MIB, 0x11, NULL);
    struct child *leaving = child_start("reader", NULL), *dying = child_start("reader", NULL);
    child_await(leaving);
    child_await(dying);
    assert_int_equal(bundle_listed(pool, "model").last.n_holders, 2);
    child_signal(leaving);
    child_finish(leaving);
    child_kill(dying);

    struct rlimit files;
    MUST(getrlimit(RLIMIT_NOFILE, &files) == 0 && setrlimit(RLIMIT_NOFILE, &(struct rlimit){3, files.rlim_max}) == 0);
    gpupool_status status = gpupool_bundle_open(pool, "model", NULL, &bundle);
    MUST(setrlimit(RLIMIT_NOFILE, &files) == 0);
    assert_status(status, GPUPOOL_E_LIMIT);
    if (test_variant != ON_HOST && device_is_fake()) {
        fake_inject((struct fakecuda_fault){
            .call = test_variant == ON_IPC ? "cuIpcOpenMemHandle" : "cuMemMap", .nth = 1, .error = 205});
        assert_status(gpupool_bundle_open(pool, "model", NULL, &bundle), GPUPOOL_E_DRIVER);
    }

    WAIT_UNTIL(bundle_listed(pool, "model").last.n_holders == 0);
    assert_named_sample(pool, "model", 0x11);
    assert_ok(gpupool_bundle_remove(pool, "model"));
}

TEST(scratch_beside_committed_weights_stays_writable)
{
    daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    void *before = test_alloc(pool, 256, 1);
    gpupool_bundle *draft = sample_draft(pool, "model", 256, 0x11, NULL);
    void *after = test_alloc(pool, 256, 2);

    assert_ok(gpupool_bundle_commit(draft, NULL));
    device_fill(test_device, before, 3, 256);
    device_fill(test_device, after, 4, 256);
    assert_filled(before, 3, 256);
    assert_filled(after, 4, 256);
    assert_sample(draft, 0x11);
    assert_ok(gpupool_bundle_remove(pool, "model"));
}

TEST_ON(ON_GPU, a_commit_waits_for_its_stream_and_a_close_for_every_stream)
{
    daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    void *stream = device_stream_create(test_device, DEVICE_STREAM_NON_BLOCKING);
    void *copy = test_alloc(pool, MIB, 0);
    gpupool_bundle *bundle = sample_draft(pool, "model", MIB, 0, NULL);

    device_fill_async(test_device, block_by_tag(bundle, "data").data, 0x11, MIB, stream);
    assert_ok(gpupool_bundle_commit(bundle, stream));
    assert_sample(bundle, 0x11);

    assert_ok(gpupool_bundle_remove(pool, "model"));
    device_copy_async(test_device, copy, block_by_tag(bundle, "data").data, MIB, stream);
    gpupool_bundle_close(bundle);
    assert_filled(copy, 0x11, MIB);
    device_stream_destroy(test_device, stream);
}

TEST_ON(ON_HOST, only_a_time_to_live_drops_a_bundle)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.idle_timeout = "1ms"});
    gpupool *pool = test_connect(NULL);

    sample_publish(pool, "lasting", MIB, 0x11, NULL);
    gpupool_bundle *held = sample_draft(pool, "model", MIB, 0x22, BUNDLE_OPTIONS(.ttl_ms = 20));
    assert_ok(gpupool_bundle_commit(held, NULL));
    sleep_ms(60);
    daemon_release(daemon);
    assert_named_sample(pool, "model", 0x22);
    gpupool_bundle_close(held);
    WAIT_UNTIL(bundle_listed(pool, "model").count == 0);
    assert_true(bundle_listed(pool, "lasting").last.idle_ms >= 60);
    assert_named_sample(pool, "lasting", 0x11);
    assert_ok(gpupool_bundle_remove(pool, "lasting"));
}

TEST_ON(ON_HOST, a_forked_child_reads_committed_bytes_and_cannot_hold_up_a_commit)
{
    daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    int ends[2];

    sample_publish(pool, "old", MIB, 0x11, NULL);
    gpupool_bundle *old = sample_open(pool, "old"), *draft = sample_draft(pool, "model", MIB, 0x22, NULL);
    gpupool_block block = block_by_tag(old, "data");
    MUST(pipe(ends) == 0);
    pid_t child = fork();
    if (child == 0) {
        bool refused = gpupool_bundle_commit(draft, NULL) == GPUPOOL_E_FORKED;
        char nothing;

        gpupool_bundle_close(draft);
        gpupool_bundle_close(old);
        close(ends[1]);
        _exit(refused && read(ends[0], &nothing, 1) == 0 && device_is_filled(DEVICE_HOST, block.data, 0x11, MIB) ? 0
                                                                                                                 : 1);
    }
    assert_ok(gpupool_bundle_commit(draft, NULL));
    assert_named_sample(pool, "model", 0x22);
    bundles_remove_all(pool);
    gpupool_disconnect(pool);
    close(ends[1]);
    assert_int_equal(process_wait(child), 0);
}

TEST(an_open_passes_over_the_version_with_a_given_id)
{
    daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *bundle;

    sample_publish(pool, "model", MIB, 0x11, NULL);
    gpupool_bundle_info first = bundle_listed(pool, "model").last;
    assert_status(gpupool_bundle_open(pool, "model", BUNDLE_OPTIONS(.other_than = first.id, .timeout_ms = 1), &bundle),
                  GPUPOOL_E_TIMEOUT);
    assert_error_mentions("no newer version than 1");

    assert_ok(gpupool_bundle_remove(pool, "model"));
    sample_publish(pool, "model", MIB, 0x22, NULL);
    assert_ok(gpupool_bundle_open(pool, "model", BUNDLE_OPTIONS(.other_than = first.id), &bundle));
    assert_int_equal(gpupool_bundle_describe(bundle)->version, first.version);
    assert_int_equal(gpupool_bundle_describe(bundle)->author, geteuid());
    assert_sample(bundle, 0x22);
    bundles_remove_all(pool);
    gpupool_disconnect(pool);
}

TEST(only_a_handle_that_asks_keeps_the_descriptor_of_host_memory)
{
    daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    gpupool_bundle_options *keeping = BUNDLE_OPTIONS(.flags = GPUPOOL_BUNDLE_KEEP_DESCRIPTOR);
    gpupool_bundle *bundles[2] = {sample_draft(pool, "model", MIB, 0x11, keeping)};
    gpupool_range memory;
    int fd;

    assert_status(gpupool_bundle_memory(bundles[0], &memory, &fd), GPUPOOL_E_INVALID);
    assert_ok(gpupool_bundle_commit(bundles[0], NULL));
    assert_ok(gpupool_bundle_open(pool, "model", keeping, &bundles[1]));
    for (size_t i = 0; i < ARRAY_SIZE(bundles); i++) {
        char byte = 0;

        assert_ok(gpupool_bundle_memory(bundles[i], &memory, &fd));
        assert_ptr_equal(memory.base, block_by_tag(bundles[i], "data").data);
        assert_int_equal(pread(fd, &byte, 1, 0) == 1 && byte == 0x11, memory.device == GPUPOOL_HOST);
        assert_int_equal(pwrite(fd, &byte, 1, 0), -1);
    }
    assert_ok(gpupool_bundle_memory(sample_open(pool, "model"), &memory, &fd));
    assert_int_equal(fd, -1);
    bundles_remove_all(pool);
    gpupool_disconnect(pool);
}

ROLE(reader_of_reversed_gpus)
{
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *bundle;

    assert_status(gpupool_bundle_open(pool, "model", BUNDLE_OPTIONS(.flags = GPUPOOL_BUNDLE_CHECK_DEVICE), &bundle),
                  GPUPOOL_E_NO_DEVICE);
    bundle = sample_open(pool, "model");
    assert_int_equal(gpupool_bundle_describe(bundle)->device, 1);
    assert_int_equal(block_by_tag(bundle, "data").device, 1);
    assert_sample(bundle, 0x11);
}

ROLE(reader_without_that_gpu)
{
    gpupool_bundle *bundle;

    assert_status(gpupool_bundle_open(test_connect(NULL), "model", NULL, &bundle), GPUPOOL_E_NO_DEVICE);
    assert_error_mentions("CUDA_VISIBLE_DEVICES");
}

TEST_ON(ON_FAKE, a_reader_numbers_the_gpus_in_its_own_way)
{
    daemon_start(NULL);
    gpupool *pool = test_connect(NULL);

    sample_publish(pool, "model", MIB, 0x11, NULL);
    child_finish(
        child_start("reader_of_reversed_gpus", &(struct process_options){.env = {"CUDA_VISIBLE_DEVICES=1,0"}}));
    child_finish(child_start("reader_without_that_gpu", &(struct process_options){.env = {"CUDA_VISIBLE_DEVICES=1"}}));
    assert_ok(gpupool_bundle_remove(pool, "model"));
}
