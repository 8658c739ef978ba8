/* What a restart of the daemon does to bundles, drafts and readers. */
#include <pthread.h>

#include "tests/support/bundles.h"

#define LASTING (ON_HOST | ON_VMM)
#define MANAGED (&(struct daemon_options){.managed = true})
#define REPLACING BUNDLE_OPTIONS(.flags = GPUPOOL_BUNDLE_REPLACE)

static void restart_under(struct daemon *daemon, int signal, const struct news *news)
{
    unsigned before = news->reconnected;

    daemon_restart(daemon, signal);
    WAIT_UNTIL(news->reconnected > before);
}

TEST_ON(LASTING, a_bundle_survives_with_all_that_describes_it)
{
    struct daemon *daemon = daemon_start(MANAGED);
    gpupool *pool = test_connect(NULL);
    char name[GPUPOOL_MAX_NAME + 1] = {0};
    const char *value;

    memset(name, 'n', GPUPOOL_MAX_NAME);
    sample_publish(pool, name, MIB, 0x10, NULL);
    gpupool_bundle *bundle = sample_draft(pool, name, 3 * MIB, 0x11,
                                          BUNDLE_OPTIONS(.flags = GPUPOOL_BUNDLE_REPLACE | GPUPOOL_BUNDLE_SPILLABLE,
                                                         .mode = 0640, .source_key = name, .ttl_ms = INT64_MAX));
    assert_ok(gpupool_bundle_set_metadata(bundle, "format", "pt"));
    assert_ok(gpupool_bundle_commit(bundle, NULL));
    assert_true(gpupool_bundle_describe(bundle)->survives);
    gpupool_bundle_close(bundle);

    daemon_restart(daemon, SIGKILL);
    daemon_restart(daemon, SIGTERM);
    assert_int_equal(daemon_stats(daemon, test_device).bundle_bytes, 4 * MIB);
    bundle = sample_open(pool, name);
    const gpupool_bundle_info *info = gpupool_bundle_describe(bundle);
    assert_true(info->version == 2 && info->mode == 0640 && info->flags == GPUPOOL_BUNDLE_SPILLABLE);
    assert_true(info->size == 3 * MIB && info->n_blocks == 1 && info->ttl_ms == INT64_MAX);
    assert_string_equal(info->source_key, name);
    assert_ok(gpupool_bundle_metadata(bundle, "format", &value));
    assert_string_equal(value, "pt");
    assert_sample(bundle, 0x11);
    gpupool_bundle_close(bundle);

    if (test_variant != ON_HOST)
        assert_ok(gpupool_bundle_spill(pool, name));
    assert_named_sample(pool, name, 0x11);
    assert_ok(gpupool_bundle_remove(pool, name));
    daemon_restart(daemon, SIGKILL);
    assert_int_equal(bundle_listed(pool, NULL).count, 0);
}

ROLE(reader)
{
    sample_open(test_connect(NULL), "model");
    child_signal(parent);
    child_linger();
}

TEST_ON(LASTING, readers_stay_counted_and_keep_hearing)
{
    static struct news news;
    struct daemon *daemon = daemon_start(MANAGED);
    gpupool *pool = connect_for_news(&news);

    sample_publish(pool, "model", MIB, 0x11, NULL);
    gpupool_bundle *old = sample_open(pool, "model");
    struct child *dying = child_start("reader", NULL);
    child_await(dying);
    daemon_kill(daemon);
    child_kill(dying);
    assert_sample(old, 0x11);
    daemon_launch(daemon);
    WAIT_UNTIL(news.reconnected == 1 && bundle_listed(pool, "model").last.n_holders == 1);
    assert_true(gpupool_bundle_is_current(old));

    sample_publish(pool, "model", MIB, 0x22, REPLACING);
    WAIT_UNTIL(news.replaced == 1);
    restart_under(daemon, SIGKILL, &news);
    assert_int_equal(daemon_stats(daemon, test_device).reserved_bytes, 4 * MIB);
    assert_sample(old, 0x11);
    assert_ok(gpupool_bundle_remove(pool, "model"));
    WAIT_UNTIL(news.removed == 1);
    assert_int_equal(news.replaced, 1);
    assert_int_equal(news.lost, 0);
}

TEST_ON(LASTING, no_version_number_comes_twice_under_a_reader)
{
    static struct news news;
    struct daemon *daemon = daemon_start(MANAGED);
    gpupool *pool = connect_for_news(&news);

    sample_publish(pool, "model", MIB, 1, NULL);
    sample_open(pool, "model");
    sample_publish(pool, "model", MIB, 2, REPLACING);
    sample_publish(pool, "model", MIB, 3, REPLACING);
    assert_ok(gpupool_bundle_remove(pool, "model"));
    WAIT_UNTIL(news.removed == 1);
    restart_under(daemon, SIGKILL, &news);
    sample_publish(pool, "model", MIB, 4, NULL);
    assert_int_equal(bundle_listed(pool, "model").last.version, 4);
    WAIT_UNTIL(news.version == 4);
    assert_ok(gpupool_bundle_remove(pool, "model"));
}

ROLE(sleeping_reader)
{
    static struct news news;
    gpupool_bundle *bundle = sample_open(connect_for_news(&news), "model");

    child_signal(parent);
    WAIT_UNTIL(news.replaced == 1);
    assert_int_equal(news.version, 2);
    assert_sample(bundle, 0x11);
}

TEST_ON(LASTING, a_reader_hears_what_happened_before_it_reconnected)
{
    struct daemon *daemon = daemon_start(MANAGED);
    gpupool *pool = test_connect(NULL);

    sample_publish(pool, "model", MIB, 0x11, NULL);
    struct child *reader = child_start("sleeping_reader", NULL);
    child_await(reader);
    process_pause(reader->pid);
    daemon_restart(daemon, SIGTERM);
    sample_publish(pool, "model", MIB, 0x22, REPLACING);
    assert_int_equal(bundle_listed(pool, "model").count, 2);
    process_resume(reader->pid);
    child_finish(reader);
    assert_ok(gpupool_bundle_remove(pool, "model"));
}

TEST(a_draft_stays_counted_and_is_committed_if_its_memory_survived)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.managed = true, .max_size = "4M"});
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *draft = sample_draft(pool, "model", 4 * MIB, 0x11, NULL), *undefined;
    void *memory;
    int must_load;

    assert_ok(gpupool_bundle_open_or_create(pool, "later", test_device, NULL, 0, &undefined, &must_load));
    daemon_restart(daemon, SIGKILL);
    assert_status(gpupool_alloc(pool, test_device, MIB, &memory), GPUPOOL_E_NO_MEMORY);
    if (test_variant == ON_IPC) {
        assert_status(gpupool_bundle_commit(draft, NULL), GPUPOOL_E_NOT_FOUND);
        assert_error_mentions("did not survive");
    } else {
        assert_ok(gpupool_bundle_commit(draft, NULL));
        assert_named_sample(pool, "model", 0x11);
        assert_ok(gpupool_bundle_remove(pool, "model"));
    }
    gpupool_bundle_close(draft);
    sample_load(undefined, MIB, 0x22);
    assert_ok(gpupool_bundle_commit(undefined, NULL));
    assert_ok(gpupool_bundle_remove(pool, "later"));
}

TEST_ON(ON_GPU, a_ready_bundle_survives_in_either_kind)
{
    struct daemon *daemon = daemon_start(MANAGED);
    gpupool *pool = test_connect(NULL);

    sample_publish(pool, "model", MIB, 0x11, NULL);
    assert_ok(gpupool_bundle_spill(pool, "model"));
    assert_true(bundle_listed(pool, "model").last.survives);
    daemon_restart(daemon, SIGKILL);
    assert_int_equal(bundle_listed(pool, "model").last.state, GPUPOOL_BUNDLE_READY);
    assert_named_sample(pool, "model", 0x11);
    assert_ok(gpupool_bundle_remove(pool, "model"));
}

static void check_loss(struct daemon *daemon, const char *reason)
{
    static struct news news;
    gpupool *pool = connect_for_news(&news);
    gpupool_bundle *bundle;

    sample_publish(pool, "model", MIB, 0x11, NULL);
    gpupool_bundle *held = sample_open(pool, "model");
    assert_false(gpupool_bundle_describe(held)->survives);
    daemon_restart(daemon, SIGKILL);
    WAIT_UNTIL(news.lost == 1);
    assert_false(gpupool_bundle_is_current(held));
    assert_sample(held, 0x11);
    assert_status(gpupool_bundle_open(pool, "model", NULL, &bundle), GPUPOOL_E_NOT_FOUND);
    assert_error_mentions(reason);
    sample_publish(pool, "model", MIB, 0x22, NULL);
    assert_named_sample(pool, "model", 0x22);
    assert_ok(gpupool_bundle_remove(pool, "model"));
}

TEST_ON(ON_IPC | NEEDS_FAKE, an_ipc_bundle_is_lost_and_says_why)
{
    check_loss(daemon_start(MANAGED), "sharing = vmm");
}

TEST_ON(LASTING, a_daemon_started_by_hand_loses_its_bundles_and_readers_hear_so)
{
    check_loss(daemon_start(NULL), "has no bundle 'model'");
}

/* A bundle takes two descriptors, so two neighbouring capacities run out at its node and at its catalog. */
TEST_ON(LASTING, a_full_store_is_noticed_before_a_commit_succeeds)
{
    for (int capacity = 8; capacity <= 9; capacity++) {
        struct daemon *daemon = daemon_start(&(struct daemon_options){.managed = true, .store_capacity = capacity});
        gpupool *pool = test_connect(NULL);
        gpupool_status status = GPUPOOL_OK;
        size_t committed = 0;

        for (char name[2] = "a"; status == GPUPOOL_OK; name[0]++) {
            gpupool_bundle *draft = NULL;

            status = sample_create(pool, name, 1, NULL, &draft);
            if (status == GPUPOOL_OK)
                status = gpupool_bundle_commit(draft, NULL);
            committed += status == GPUPOOL_OK;
            assert_true(committed < 8);
            gpupool_bundle_close(draft);
        }
        assert_status(status, GPUPOOL_E_LIMIT);
        assert_error_mentions("FileDescriptorStoreMax");
        assert_int_equal(bundle_listed(pool, NULL).count, committed);
        daemon_restart(daemon, SIGKILL);
        assert_true(committed > 0);
        assert_int_equal(bundle_listed(pool, NULL).count, committed);
        bundles_remove_all(pool);
        gpupool_disconnect(pool);
        daemon_finish(daemon);
    }
}

static atomic_uint confirmed;
static atomic_bool stopping;

/* A request fails only if the daemon dies under it again and again. */
static void *replace_until_stopped(void *pool)
{
    while (!stopping) {
        unsigned next = confirmed + 1;

        sample_publish(pool, "model", 4096, (unsigned char)next, REPLACING);
        confirmed = next;
    }
    return NULL;
}

TEST_ON(LASTING, kills_at_any_moment_lose_no_commit_and_repeat_none)
{
    struct daemon *daemon = daemon_start(MANAGED);
    gpupool *pool = test_connect(NULL);
    unsigned seed = 1;
    pthread_t writer;

    MUST(pthread_create(&writer, NULL, replace_until_stopped, test_connect(NULL)) == 0);
    WAIT_UNTIL(confirmed > 0);
    for (unsigned round = 0; round < test_rounds(20); round++) {
        usleep((unsigned)rand_r(&seed) % 2000);
        unsigned before = confirmed;
        daemon_restart(daemon, round % 4 ? SIGKILL : SIGTERM);

        gpupool_bundle *bundle = sample_open(pool, "model");
        uint64_t version = gpupool_bundle_describe(bundle)->version;
        assert_true(version >= before);
        assert_sample(bundle, (unsigned char)version);
        gpupool_bundle_close(bundle);
        before = confirmed;
        WAIT_UNTIL(confirmed > before);
    }
    stopping = true;
    pthread_join(writer, NULL);
    assert_int_equal(bundle_listed(pool, "model").last.version, confirmed);
    assert_ok(gpupool_bundle_remove(pool, "model"));
}
