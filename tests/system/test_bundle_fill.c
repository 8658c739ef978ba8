/* Filling a draft from memory and from files. */
#include <fcntl.h>
#include <pthread.h>
#include <sys/resource.h>

#include "tests/support/bundles.h"

#define FILL_OPTIONS(...) (&(gpupool_fill_options){.struct_size = sizeof(gpupool_fill_options), __VA_ARGS__})
#define SOURCE_SIZE (9 * MIB)

/* The same bytes, in memory and in a file. No stretch of them repeats. */
static unsigned char source[SOURCE_SIZE], copy[SOURCE_SIZE];
static int source_fd;

static gpupool *start(void)
{
    uint64_t state = 1;

    for (size_t i = 0; i < SOURCE_SIZE; i += sizeof(state)) {
        state = state * 6364136223846793005U + 1442695040888963407U;
        memcpy(source + i, &state, sizeof(state));
    }
    source_fd = open(scratch_path("source").chars, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    MUST(source_fd >= 0 && pwrite(source_fd, source, SOURCE_SIZE, 0) == (ssize_t)SOURCE_SIZE);
    daemon_start(NULL);
    return test_connect(NULL);
}

static gpupool_fill from_file(size_t block, uint64_t at, uint64_t size)
{
    return (gpupool_fill){.block = block, .size = size, .fd = source_fd, .file_offset = at, .file_name = "weights.bin"};
}

static void assert_block_is_source(gpupool_bundle *bundle, size_t block, uint64_t at, uint64_t size)
{
    assert_ok(gpupool_bundle_read(bundle, block, 0, copy, size));
    assert_true(memcmp(copy, source + at, size) == 0);
}

static void fill_and_check(gpupool *pool, const gpupool_fill_options *options)
{
    static const uint64_t sizes[] = {3, 300007, 0, 256, 512, 1, 131072, 70001};
    static const char *const tags[] = {"a", "b", "c", "d", "e", "f", "g", "h"};
    gpupool_block_spec specs[ARRAY_SIZE(sizes)];
    gpupool_fill fills[ARRAY_SIZE(sizes)];
    gpupool_bundle *draft;
    uint64_t at = 13;

    for (size_t i = 0; i < ARRAY_SIZE(sizes); at += sizes[i++]) {
        specs[i] = bytes_spec(tags[i], sizes[i]);
        fills[i] = from_file(i, at, sizes[i]);
        fills[i].memory = i == 5 || i == 6 ? source + at : NULL;
    }
    assert_ok(gpupool_bundle_create(pool, "model", test_device, specs, ARRAY_SIZE(specs), NULL, &draft));
    assert_ok(gpupool_bundle_fill(draft, fills, ARRAY_SIZE(fills), options));
    for (size_t i = 0; i < ARRAY_SIZE(sizes); i++)
        assert_block_is_source(draft, i, fills[i].file_offset, sizes[i]);
    assert_filled((char *)block_by_tag(draft, "a").data + 3, 0, 253);
    gpupool_bundle_close(draft);
}

TEST(the_ring_wraps_with_one_two_and_three_stages_of_any_size)
{
    static const size_t stage_sizes[] = {4099, 65536, 100003};
    gpupool *pool = start();

    for (uint32_t stages = 1; stages <= 3; stages++)
        for (uint32_t threads = 1; threads <= 4; threads += 3)
            for (size_t i = 0; i < ARRAY_SIZE(stage_sizes); i++)
                fill_and_check(pool, FILL_OPTIONS(.stages = stages, .threads = threads, .stage_size = stage_sizes[i]));
    fill_and_check(pool, NULL);
    assert_int_equal(lseek(source_fd, 0, SEEK_CUR), 0);
}

static void *write_second_half(void *draft)
{
    assert_ok(gpupool_bundle_write(draft, 0, SOURCE_SIZE / 2, source + SOURCE_SIZE / 2, SOURCE_SIZE / 2));
    return NULL;
}

TEST(two_threads_fill_one_block)
{
    gpupool *pool = start();
    gpupool_fill first_half = from_file(0, 0, SOURCE_SIZE / 2);
    gpupool_bundle *draft;
    pthread_t other;

    assert_ok(sample_create(pool, "model", SOURCE_SIZE, NULL, &draft));
    MUST(pthread_create(&other, NULL, write_second_half, draft) == 0);
    assert_ok(gpupool_bundle_fill(draft, &first_half, 1, NULL));
    pthread_join(other, NULL);
    assert_ok(gpupool_bundle_commit(draft, NULL));
    assert_block_is_source(sample_open(pool, "model"), 0, 0, SOURCE_SIZE);
    assert_ok(gpupool_bundle_read(draft, 0, 1001, copy, 5));
    assert_memory_equal(copy, source + 1001, 5);
    assert_ok(gpupool_bundle_remove(pool, "model"));
}

TEST(wrong_ranges_are_refused_before_anything_is_copied)
{
    gpupool *pool = start();
    gpupool_fill fills[2] = {from_file(0, 0, 10)};
    gpupool_bundle *draft;
    int ends[2];

    MUST(pipe(ends) == 0);
    const struct {
        gpupool_fill fill;
        gpupool_status status;
        const char *mentions;
    } cases[] = {
        {from_file(1, 0, 1), GPUPOOL_E_NOT_FOUND, "index 1"},
        {from_file(0, 0, 101), GPUPOOL_E_INVALID, "beyond block 'data'"},
        {{.offset = UINT64_MAX, .size = 2, .memory = source}, GPUPOOL_E_INVALID, "beyond block 'data'"},
        {from_file(0, SOURCE_SIZE - 9, 10), GPUPOOL_E_INVALID, "weights.bin has 9437184 bytes"},
        {from_file(0, UINT64_MAX, 10), GPUPOOL_E_INVALID, "truncated"},
        {{.size = 1, .fd = ends[0]}, GPUPOOL_E_INVALID, "regular file"},
        {{.size = 1, .fd = -1}, GPUPOOL_E_INVALID, "descriptor -1"},
        {{.size = 1, .memory = source, .reserved = {1}}, GPUPOOL_E_INVALID, "reserved"},
    };
    assert_ok(sample_create(pool, "model", 100, NULL, &draft));
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
        fills[1] = cases[i].fill;
        assert_status(gpupool_bundle_fill(draft, fills, 2, NULL), cases[i].status);
        assert_error_mentions(cases[i].mentions);
    }
    assert_status(gpupool_bundle_fill(draft, fills, 1, FILL_OPTIONS(.threads = 100000)), GPUPOOL_E_LIMIT);
    assert_status(gpupool_bundle_write(draft, 0, 0, NULL, 1), GPUPOOL_E_INVALID);
    assert_status(gpupool_bundle_read(draft, 0, 100, copy, 1), GPUPOOL_E_INVALID);
    assert_sample(draft, 0);
}

TEST(a_file_that_cannot_be_read_is_named)
{
    gpupool *pool = start();
    gpupool_fill fill = from_file(0, 0, SOURCE_SIZE);
    gpupool_bundle *draft;

    MUST((fill.fd = open(scratch_path("source").chars, O_WRONLY | O_CLOEXEC)) >= 0);
    assert_ok(sample_create(pool, "model", SOURCE_SIZE, NULL, &draft));
    assert_status(gpupool_bundle_fill(draft, &fill, 1, NULL), GPUPOOL_E_SYSTEM);
    assert_error_mentions("cannot read weights.bin");
}

TEST_ON(ON_HOST, a_limit_on_file_sizes_does_not_kill_the_loader)
{
    gpupool *pool = start();
    gpupool_fill fill = from_file(0, 0, MIB);
    gpupool_bundle *draft;
    static char long_value[64 * KIB];

    MUST(setrlimit(RLIMIT_FSIZE, &(struct rlimit){sizeof(long_value), sizeof(long_value)}) == 0);
    assert_ok(sample_create(pool, "model", 2 * MIB, NULL, &draft));
    assert_ok(gpupool_bundle_write(draft, 0, MIB, source + MIB, MIB));
    assert_ok(gpupool_bundle_fill(draft, &fill, 1, NULL));
    assert_block_is_source(draft, 0, 0, 2 * MIB);

    memset(long_value, 'v', sizeof(long_value) - 1);
    assert_ok(gpupool_bundle_set_metadata(draft, "key", long_value));
    assert_status(gpupool_bundle_commit(draft, NULL), GPUPOOL_E_LIMIT);
    assert_error_mentions("ulimit -f");
}

struct progress {
    pthread_t caller;
    uint64_t done;
    bool cancel, truncate;
};

static int on_progress(uint64_t done, uint64_t total, void *arg)
{
    struct progress *progress = arg;

    assert_true(pthread_equal(pthread_self(), progress->caller));
    assert_true(done >= progress->done && done <= total && total == SOURCE_SIZE);
    progress->done = done;
    if (progress->truncate)
        MUST(ftruncate(source_fd, 0) == 0);
    return progress->cancel;
}

TEST(progress_is_reported_and_a_fill_can_be_ended)
{
    gpupool *pool = start();
    gpupool_fill fill = from_file(0, 0, SOURCE_SIZE);
    struct progress progress = {.caller = pthread_self()};
    gpupool_fill_options *options = FILL_OPTIONS(.progress = on_progress, .progress_arg = &progress);
    gpupool_bundle *draft;

    assert_ok(sample_create(pool, "model", SOURCE_SIZE, NULL, &draft));
    assert_ok(gpupool_bundle_fill(draft, &fill, 1, options));
    assert_int_equal(progress.done, SOURCE_SIZE);

    /* A byte at a time takes seconds. */
    options->stage_size = 1;
    progress = (struct progress){.caller = pthread_self(), .cancel = true};
    assert_status(gpupool_bundle_fill(draft, &fill, 1, options), GPUPOOL_E_INTERRUPTED);
    assert_true(progress.done < SOURCE_SIZE);

    progress = (struct progress){.caller = pthread_self()};
    gpupool_interrupt(pool);
    assert_status(gpupool_bundle_fill(draft, &fill, 1, options), GPUPOOL_E_INTERRUPTED);

    progress = (struct progress){.caller = pthread_self(), .truncate = true};
    assert_status(gpupool_bundle_fill(draft, &fill, 1, options), GPUPOOL_E_INVALID);
    assert_error_mentions("weights.bin was cut short");
}

TEST_ON(ON_FAKE, a_failed_upload_can_be_repeated)
{
    static const char *const calls[] = {"cuStreamCreate", "cuMemHostAlloc", "cuMemcpyHtoDAsync",
                                        "cuEventCreate",  "cuEventRecord",  "cuEventSynchronize"};
    gpupool *pool = start();
    gpupool_fill fill = from_file(0, 0, MIB);
    const gpupool_fill_options *options = FILL_OPTIONS(.stages = 2, .stage_size = 64 * KIB);
    gpupool_bundle *draft;

    assert_ok(sample_create(pool, "model", MIB, NULL, &draft));
    for (size_t i = 0; i < ARRAY_SIZE(calls); i++) {
        fake_inject((struct fakecuda_fault){.call = calls[i], .nth = i == 0 ? 1 : 2, .error = 999});
        assert_status(gpupool_bundle_fill(draft, &fill, 1, options), GPUPOOL_E_DRIVER);
        assert_error_mentions(calls[i]);
        fake_clear_faults();
    }
    assert_ok(gpupool_bundle_fill(draft, &fill, 1, options));
    assert_block_is_source(draft, 0, 0, MIB);
}
