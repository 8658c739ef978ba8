/* "Open it, or else be the one who loads it", and source keys. */
#include <fcntl.h>
#include <sys/stat.h>

#include "tests/support/bundles.h"

enum {
    WORKERS = 8
};

/* Its source key is one byte, and that is what its bundle is filled with. A loader waits to be told to commit. */
ROLE(worker)
{
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *bundle;
    char key[2];
    int must_load;

    child_signal(parent);
    RECEIVE(parent, key);
    assert_ok(gpupool_bundle_open_or_create(pool, "model", test_device, BUNDLE_OPTIONS(.source_key = key), -1, &bundle,
                                            &must_load));
    if (must_load)
        sample_load(bundle, MIB, (unsigned char)key[0]);
    SEND(parent, must_load);
    if (must_load) {
        child_await(parent);
        assert_ok(gpupool_bundle_commit(bundle, NULL));
    }
    assert_sample(bundle, (unsigned char)key[0]);
}

struct crew {
    struct child *workers[WORKERS];
    size_t n;
};

static struct crew crew_start(char key)
{
    struct crew crew = {.n = WORKERS};
    char text[2] = {key};

    for (size_t i = 0; i < WORKERS; i++)
        crew.workers[i] = child_start("worker", NULL);
    for (size_t i = 0; i < WORKERS; i++)
        child_await(crew.workers[i]);
    for (size_t i = 0; i < WORKERS; i++)
        SEND(crew.workers[i], text);
    return crew;
}

/* Takes out the first worker to speak, which must be a loader. */
static struct child *crew_take_loader(struct crew *crew)
{
    size_t i = 0;
    int must_load;

    WAIT_UNTIL(child_has_spoken(crew->workers[i = (i + 1) % crew->n]));
    struct child *loader = crew->workers[i];
    crew->workers[i] = crew->workers[--crew->n];
    RECEIVE(loader, must_load);
    assert_true(must_load);
    return loader;
}

/* Lets the loader commit. Nobody else may have loaded. */
static void crew_finish(struct crew *crew, struct child *loader)
{
    child_signal(loader);
    child_finish(loader);
    for (size_t i = 0; i < crew->n; i++) {
        int must_load;

        RECEIVE(crew->workers[i], must_load);
        assert_false(must_load);
        child_finish(crew->workers[i]);
    }
}

TEST(of_eight_workers_one_loads_and_a_stale_bundle_is_replaced_once)
{
    struct daemon *daemon = daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    struct crew crew = crew_start('A');

    crew_finish(&crew, crew_take_loader(&crew));
    assert_int_equal(daemon_stats(daemon, test_device).driver_allocations, 1);

    gpupool_bundle *old = sample_open(pool, "model");
    crew = crew_start('B');
    crew_finish(&crew, crew_take_loader(&crew));
    assert_int_equal(daemon_stats(daemon, test_device).driver_allocations, 2);
    assert_int_equal(bundle_listed(pool, "model").last.version, 2);
    assert_sample(old, 'A');
    assert_ok(gpupool_bundle_remove(pool, "model"));
}

TEST(a_waiter_takes_over_from_a_killed_loader)
{
    daemon_start(&(struct daemon_options){.max_size = "2M"});
    struct crew crew = crew_start('A');

    child_kill(crew_take_loader(&crew));
    child_kill(crew_take_loader(&crew));
    crew_finish(&crew, crew_take_loader(&crew));
    assert_ok(gpupool_bundle_remove(test_connect(NULL), "model"));
}

TEST_ON(ON_HOST | ON_VMM, the_loader_and_its_waiters_carry_on_through_a_restart)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.managed = true});
    struct crew crew = crew_start('A');
    struct child *loader = crew_take_loader(&crew);

    daemon_restart(daemon, SIGKILL);
    crew_finish(&crew, loader);
    assert_ok(gpupool_bundle_remove(test_connect(NULL), "model"));
}

TEST(a_loader_may_fail_try_again_or_give_up)
{
    daemon_start(&(struct daemon_options){.max_size = "4M"});
    gpupool *pool = test_connect(NULL);
    gpupool_block_spec too_large = bytes_spec("data", 5 * MIB);
    gpupool_bundle *draft, *other;
    int must_load;

    assert_ok(gpupool_bundle_open_or_create(pool, "model", test_device, NULL, 0, &draft, &must_load));
    assert_true(must_load);
    assert_status(gpupool_bundle_open_or_create(pool, "model", test_device, NULL, 10, &other, &must_load),
                  GPUPOOL_E_TIMEOUT);
    assert_error_mentions("still loading");
    assert_status(gpupool_bundle_commit(draft, NULL), GPUPOOL_E_INVALID);
    assert_error_mentions("gpupool_bundle_define()");
    gpupool_bundle_close(draft);

    assert_ok(gpupool_bundle_open_or_create(pool, "model", test_device, BUNDLE_OPTIONS(.source_key = "new"), 0, &draft,
                                            &must_load));
    assert_true(must_load);
    assert_status(gpupool_bundle_define(draft, &too_large, 1), GPUPOOL_E_NO_MEMORY);
    assert_int_equal(gpupool_bundle_block_count(draft), 0);
    sample_load(draft, MIB, 0x11);
    assert_status(gpupool_bundle_define(draft, &too_large, 1), GPUPOOL_E_INVALID);
    assert_ok(gpupool_bundle_commit(draft, NULL));

    assert_status(gpupool_bundle_open(pool, "model", BUNDLE_OPTIONS(.source_key = "newer"), &other),
                  GPUPOOL_E_NOT_FOUND);
    assert_error_mentions("stale");
    assert_ok(gpupool_bundle_open_or_create(pool, "model", test_device, NULL, 0, &other, &must_load));
    assert_false(must_load);
    assert_string_equal(gpupool_bundle_describe(other)->source_key, "new");
    if (test_variant != ON_HOST)
        assert_status(gpupool_bundle_open_or_create(pool, "model", GPUPOOL_HOST, NULL, 0, &other, &must_load),
                      GPUPOOL_E_EXISTS);
    assert_ok(gpupool_bundle_remove(pool, "model"));
}

TEST(a_loader_without_room_for_both_versions_is_told_to_remove_the_stale_one)
{
    daemon_start(&(struct daemon_options){.max_size = "4M"});
    gpupool *pool = test_connect(NULL);
    gpupool_block_spec spec = bytes_spec("data", 4 * MIB);
    gpupool_bundle *draft;
    int must_load;

    sample_publish(pool, "model", 4 * MIB, 0x11, NULL);
    assert_ok(gpupool_bundle_open_or_create(pool, "model", test_device, BUNDLE_OPTIONS(.source_key = "new"), 0, &draft,
                                            &must_load));
    assert_status(gpupool_bundle_define(draft, &spec, 1), GPUPOOL_E_NO_MEMORY);
    assert_error_mentions("version 1 keeps its 4 MiB until the commit, so remove it first");
    assert_ok(gpupool_bundle_remove(pool, "model"));
    sample_load(draft, 4 * MIB, 0x22);
    assert_ok(gpupool_bundle_commit(draft, NULL));
    assert_int_equal(gpupool_bundle_describe(draft)->version, 2);
    assert_named_sample(pool, "model", 0x22);
    assert_ok(gpupool_bundle_remove(pool, "model"));
}

struct key {
    char chars[GPUPOOL_SOURCE_KEY_SIZE];
};

/* Of one or two scratch paths. */
static struct key key_of(const char *first, const char *second)
{
    struct path paths[] = {scratch_path(first), scratch_path(second ? second : "")};
    struct key key;

    assert_ok(gpupool_source_key((const char *[]){paths[0].chars, paths[1].chars}, second ? 2 : 1, key.chars));
    assert_int_equal(strspn(key.chars, "0123456789abcdef"), 32);
    return key;
}

static void link_to(const char *target, const char *name)
{
    unlink(scratch_path(name).chars);
    MUST(symlink(target, scratch_path(name).chars) == 0);
}

TEST_ON(ON_HOST, a_source_key_follows_the_files_and_not_their_spelling)
{
    MUST(mkdir(scratch_path("model").chars, 0700) == 0 && mkdir(scratch_path("model/.cache").chars, 0700) == 0);
    file_write(scratch_path("a").chars, "first");
    file_write(scratch_path("b").chars, "other");
    link_to("../a", "model/one");
    link_to("../b", "model/two");
    link_to(".", "model/loop");

    struct key both = key_of("a", "b"), folder = key_of("model", NULL);
    assert_string_equal(both.chars, key_of("model/two", "./a").chars);
    assert_string_not_equal(both.chars, key_of("a", NULL).chars);
    assert_string_equal(key_of("a", "a").chars, key_of("a", NULL).chars);
    file_write(scratch_path("model/.cache/lock").chars, "x");
    assert_string_equal(folder.chars, key_of("model/", NULL).chars);

    link_to("../b", "model/one");
    link_to("../a", "model/two");
    assert_string_not_equal(folder.chars, key_of("model", NULL).chars);

    /* As `cp -p` leaves it: the same inode, size and time of modification. */
    struct stat before;
    MUST(stat(scratch_path("a").chars, &before) == 0);
    file_write(scratch_path("a").chars, "fresh");
    MUST(utimensat(AT_FDCWD, scratch_path("a").chars, (struct timespec[]){before.st_atim, before.st_mtim}, 0) == 0);
    assert_string_not_equal(both.chars, key_of("a", "b").chars);

    link_to("../gone", "model/two");
    assert_status(gpupool_source_key((const char *[]){scratch_path("model").chars}, 1, both.chars),
                  GPUPOOL_E_NOT_FOUND);
    assert_error_mentions("model/two");
    MUST(mkfifo(scratch_path("fifo").chars, 0600) == 0);
    assert_status(gpupool_source_key((const char *[]){scratch_path("fifo").chars}, 1, both.chars), GPUPOOL_E_INVALID);
    assert_status(gpupool_source_key(NULL, 0, both.chars), GPUPOOL_E_INVALID);
}
