/* Allocating, freeing and finding on the default stream, with good input and bad. */
#include <linux/seccomp.h>
#include <pthread.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "tests/system/pool_helpers.h"

TEST(allocations_are_aligned_and_keep_their_bytes)
{
    const size_t sizes[] = {1, 255, 256, 257, 4096, 16 * KIB - 1, 16 * KIB, 100000, MIB, 2 * MIB, 2 * MIB + 1, 7 * MIB};
    struct daemon *daemon = daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    void *memory[2 * ARRAY_SIZE(sizes)];

    for (size_t i = 0; i < ARRAY_SIZE(memory); i++)
        memory[i] = test_alloc(pool, sizes[i / 2], (unsigned char)i);
    for (size_t i = 0; i < ARRAY_SIZE(memory); i++) {
        assert_int_equal((uintptr_t)memory[i] % 256, 0);
        assert_filled(memory[i], (unsigned char)i, sizes[i / 2]);
        assert_ok(gpupool_free(pool, memory[i]));
    }
    assert_ok(gpupool_trim(pool));
    assert_int_equal(stats_of(daemon).leased_bytes, 0);
    assert_int_equal(stats_of(daemon).idle_bytes, stats_of(daemon).reserved_bytes);
}

TEST(zero_bytes_are_null_and_cost_nothing)
{
    struct daemon *daemon = daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    void *memory = &memory;

    assert_ok(gpupool_alloc(pool, test_device, 0, &memory));
    assert_null(memory);
    assert_ok(gpupool_free(pool, NULL));
    assert_ok(gpupool_free_async(pool, NULL, stream_new()));
    assert_int_equal(stats_of(daemon).driver_allocations, 0);
}

TEST(huge_sizes_are_refused)
{
    const size_t sizes[] = {8 * MIB + 1, 1ULL << 46, (1ULL << 46) + 1, SIZE_MAX / 2, SIZE_MAX - 255, SIZE_MAX};
    void *memory = &memory;

    daemon_start(&(struct daemon_options){.max_size = "8M"});
    gpupool *pool = test_connect(NULL);
    void *kept = test_alloc(pool, 100, 1);
    for (size_t i = 0; i < ARRAY_SIZE(sizes); i++)
        assert_status(gpupool_alloc(pool, test_device, sizes[i], &memory), GPUPOOL_E_NO_MEMORY);
    assert_error_mentions("negative");
    assert_ptr_equal(memory, &memory);
    assert_filled(kept, 1, 100);
}

TEST(a_refusal_names_the_size_the_cap_and_the_holder)
{
    void *memory;

    daemon_start(&(struct daemon_options){.max_size = "10M"});
    alloc_on(test_connect(&(gpupool_options){.label = "the-hog"}), 8 * MIB, NULL);
    assert_status(gpupool_alloc(test_connect(NULL), test_device, 4 * MIB, &memory), GPUPOOL_E_NO_MEMORY);
    assert_error_mentions("4 MiB");
    assert_error_mentions("10 MiB");
    assert_error_mentions("the-hog");
}

TEST(unknown_devices_and_missing_arguments_are_refused)
{
    const int devices[] = {-2, 99, 254, 255, 256, INT32_MAX, INT32_MIN};
    gpupool_range range;
    void *memory;

    daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    for (size_t i = 0; i < ARRAY_SIZE(devices); i++) {
        assert_status(gpupool_alloc(pool, devices[i], 1, &memory), GPUPOOL_E_NO_DEVICE);
        assert_status(gpupool_mem_info(pool, devices[i], NULL, NULL), GPUPOOL_E_NO_DEVICE);
    }
    memory = alloc_on(pool, 1, NULL);
    assert_status(gpupool_alloc(pool, test_device, 1, NULL), GPUPOOL_E_INVALID);
    assert_status(gpupool_find(pool, memory, NULL), GPUPOOL_E_INVALID);
    assert_status(gpupool_alloc(NULL, test_device, 1, &memory), GPUPOOL_E_INVALID);
    assert_status(gpupool_free(NULL, memory), GPUPOOL_E_INVALID);
    assert_status(gpupool_find(NULL, memory, &range), GPUPOOL_E_INVALID);
    assert_status(gpupool_mem_info(NULL, test_device, NULL, NULL), GPUPOOL_E_INVALID);
    assert_status(gpupool_trim(NULL), GPUPOOL_E_INVALID);
    assert_ok(gpupool_free(pool, memory));
}

static void refuse_wrong_frees(gpupool *pool, gpupool *other, size_t size, gpupool_stream stream)
{
    char *kept = test_alloc(pool, size, 1), *freed = test_alloc(pool, size, 2);

    assert_ok(gpupool_free_async(pool, freed, stream));
    assert_status(gpupool_free_async(pool, freed, stream), GPUPOOL_E_INVALID);
    assert_error_mentions("freed already");
    assert_status(gpupool_free_async(pool, kept + 256, stream), GPUPOOL_E_INVALID);
    assert_error_mentions("256 bytes into");
    assert_status(gpupool_free_async(pool, &size, stream), GPUPOOL_E_INVALID);
    assert_status(gpupool_free_async(pool, (char *)1, stream), GPUPOOL_E_INVALID);
    assert_status(gpupool_free_async(pool, (char *)UINTPTR_MAX, stream), GPUPOOL_E_INVALID);
    assert_status(gpupool_free_async(pool, kept + (1ULL << 48), stream), GPUPOOL_E_INVALID);
    assert_status(gpupool_free_async(other, kept, stream), GPUPOOL_E_INVALID);

    assert_ptr_not_equal(test_alloc(pool, size, 3), test_alloc(pool, size, 4));
    assert_filled(kept, 1, size);
    assert_ok(gpupool_free_async(pool, kept, stream));
}

TEST(a_wrong_pointer_harms_nothing)
{
    daemon_start(NULL);
    gpupool *pool = test_connect(NULL), *other = test_connect(NULL);

    for (size_t size = 512; size <= 2 * MIB; size *= 64) {
        refuse_wrong_frees(pool, other, size, NULL);
        refuse_wrong_frees(pool, other, size, stream_new());
    }
}

static void assert_found(gpupool *pool, const char *inside, const char *base, size_t size)
{
    gpupool_range range;

    assert_ok(gpupool_find(pool, inside, &range));
    assert_true(range.base == base && range.size == size && range.device == test_device);
}

TEST(find_knows_every_byte_and_no_other)
{
    gpupool_range range;

    daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    assert_status(gpupool_find(pool, NULL, &range), GPUPOOL_E_NOT_FOUND);
    for (size_t size = 100; size < 20 * MIB; size *= 47) {
        char *three[] = {alloc_on(pool, size, NULL), alloc_on(pool, size, NULL), alloc_on(pool, size, NULL)};

        assert_ok(gpupool_free(pool, three[1]));
        assert_status(gpupool_find(pool, three[1] + size / 2, &range), GPUPOOL_E_NOT_FOUND);
        for (size_t i = 0; i < 3; i += 2) {
            assert_found(pool, three[i], three[i], size);
            assert_found(pool, three[i] + size / 2, three[i], size);
            assert_found(pool, three[i] + size - 1, three[i], size);
            assert_status(gpupool_find(pool, three[i] - 1, &range), GPUPOOL_E_NOT_FOUND);
            assert_status(gpupool_find(pool, three[i] + size, &range), GPUPOOL_E_NOT_FOUND);
        }
    }
}

TEST(mem_info_counts_the_room_in_own_leases)
{
    size_t available, limit;

    daemon_start(&(struct daemon_options){.max_size = "16M"});
    gpupool *pool = test_connect(NULL), *other = test_connect(NULL);
    void *memory = alloc_on(pool, 5 * MIB, NULL);

    assert_ok(gpupool_mem_info(pool, test_device, &available, &limit));
    assert_int_equal(limit, 16 * MIB);
    assert_int_equal(available, 11 * MIB);
    assert_ok(gpupool_mem_info(other, test_device, &available, NULL));
    assert_int_equal(available, 10 * MIB);
    assert_ok(gpupool_free(pool, memory));
    assert_ok(gpupool_mem_info(pool, test_device, &available, NULL));
    assert_int_equal(available, 16 * MIB);
}

TEST(trim_keeps_what_is_in_use_and_its_nodes_are_lent_again)
{
    struct daemon *daemon = daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    void *kept = test_alloc(pool, 100, 7);

    assert_ok(gpupool_free(pool, alloc_on(pool, 4 * MIB, NULL)));
    assert_ok(gpupool_trim(pool));
    assert_int_equal(stats_of(daemon).leased_bytes, 2 * MIB);
    assert_int_equal(stats_of(daemon).idle_bytes, 4 * MIB);
    test_alloc(test_connect(NULL), 4 * MIB, 8);
    assert_int_equal(stats_of(daemon).driver_allocations, 2);
    assert_filled(kept, 7, 100);
}

TEST(the_whole_cap_can_be_had_in_any_shape)
{
    daemon_start(&(struct daemon_options){.max_size = "16M"});
    gpupool *pool = test_connect(NULL);

    assert_int_equal(overwrite_all(pool, 128 * KIB), 128);
    assert_int_equal(overwrite_all(pool, 16 * MIB), 1);
    assert_int_equal(overwrite_all(pool, 2 * MIB), 8);
    assert_int_equal(overwrite_all(pool, 8 * MIB), 2);
}

static bool carve_and_merge(gpupool *pool)
{
    void *memory[32];
    bool ok = true;

    for (size_t i = 0; i < ARRAY_SIZE(memory); i++)
        ok &= gpupool_alloc(pool, test_device, 100 + i * 1500, &memory[i]) == GPUPOOL_OK;
    for (size_t i = 0; i < ARRAY_SIZE(memory); i++)
        ok &= gpupool_free(pool, memory[i * 7 % ARRAY_SIZE(memory)]) == GPUPOOL_OK;
    return ok;
}

TEST_ON(ON_FAKE, a_lease_with_room_costs_one_look_at_the_context_and_no_other_driver_call)
{
    daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    device_make_current(test_device);
    alloc_on(pool, 1, NULL);

    uint64_t calls = fake_calls(getpid(), NULL), looks = fake_calls(getpid(), "cuCtxGetId");
    assert_true(carve_and_merge(pool));
    assert_int_equal(fake_calls(getpid(), NULL) - calls, 64);
    assert_int_equal(fake_calls(getpid(), "cuCtxGetId") - looks, 64);
}

/* Strict mode kills a thread at any call but read, write and exit. The process then ends without a verdict. */
static void *carve_confined(void *arg)
{
    struct child *parent = arg;
    gpupool *pool = test_connect(NULL);

    alloc_on(pool, 1, NULL);
    assert_true(carve_and_merge(pool));
    char verdict = prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT) != 0 ? 's' : carve_and_merge(pool) ? 'y' : 'n';
    if (write(parent->socket, &verdict, 1) == 1)
        syscall(SYS_exit, 0);
    return NULL;
}

ROLE(confined)
{
    pthread_t thread;

    MUST(pthread_create(&thread, NULL, carve_confined, parent) == 0);
    pthread_join(thread, NULL);
    _exit(0);
}

TEST(a_lease_with_room_costs_no_system_call)
{
    char verdict;

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    skip_because("a sanitizer makes system calls of its own");
#endif
    daemon_start(NULL);
    RECEIVE(child_start("confined", NULL), verdict);
    if (verdict == 's')
        skip_because("seccomp's strict mode is not available here");
    assert_int_equal(verdict, 'y');
}

static void use_every_call(gpupool *pool, void *context)
{
    void *memory = alloc_on(pool, MIB, NULL);

    assert_ptr_equal(device_current_context(), context);
    assert_ok(gpupool_free(pool, open_ticket(pool, share(pool, memory))));
    assert_ok(gpupool_free_async(pool, memory, stream_new()));
    assert_ptr_equal(device_current_context(), context);
    assert_ok(gpupool_mem_info(pool, test_device, NULL, NULL));
    assert_ok(gpupool_trim(pool));
    assert_ptr_equal(device_current_context(), context);
}

TEST_ON(ON_GPU, the_current_context_is_left_as_it_was)
{
    daemon_start(NULL);
    gpupool *pool = test_connect(NULL);

    use_every_call(pool, NULL);
    device_make_current(device_count() - 1);
    use_every_call(pool, device_current_context());
}

TEST_ON(ON_FAKE, host_memory_never_loads_the_driver)
{
    void *memory;

    daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    assert_ok(gpupool_alloc_async(pool, GPUPOOL_HOST, 1, &memory, &memory));
    assert_ok(gpupool_free(pool, open_ticket(pool, share(pool, memory))));
    assert_ok(gpupool_free_async(pool, memory, &memory));
    assert_ok(gpupool_trim(pool));
    assert_int_equal(fake_calls(getpid(), NULL), 0);
}

/* Allocates on its own GPU 0, and tries a ticket. */
ROLE(with_other_numbers)
{
    gpupool *pool = test_connect(NULL);
    gpupool_range range = {.device = -1};
    gpupool_ticket ticket;
    void *memory;

    test_alloc(pool, MIB, 1);
    RECEIVE(parent, ticket);
    gpupool_status status = gpupool_open(pool, &ticket, &memory, NULL);
    if (status == GPUPOOL_OK) {
        assert_ok(gpupool_find(pool, memory, &range));
        assert_true(device_is_filled(range.device, memory, 9, 100));
    } else {
        assert_status(status, GPUPOOL_E_NO_DEVICE);
        assert_error_mentions("CUDA_VISIBLE_DEVICES");
    }
    SEND(parent, range.device);
    child_linger();
}

static int ordinal_of_our_gpu_under(const char *setting)
{
    struct daemon *daemon = daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    gpupool_ticket ticket = share(pool, test_alloc(pool, 100, 9));
    struct child *child = child_start("with_other_numbers", &(struct process_options){.env = {setting}});
    int ordinal;

    SEND(child, ticket);
    RECEIVE(child, ordinal);
    assert_int_equal(daemon_stats(daemon, 0).leased_bytes, 2 * MIB);
    assert_int_equal(daemon_stats(daemon, 1).leased_bytes, 2 * MIB);
    return ordinal;
}

TEST_ON(ON_FAKE, a_client_with_the_gpus_reversed_gets_the_one_it_means)
{
    assert_int_equal(ordinal_of_our_gpu_under("CUDA_VISIBLE_DEVICES=1,0"), 1);
}

TEST_ON(ON_FAKE, a_ticket_for_an_unseen_gpu_is_a_clear_error)
{
    assert_int_equal(ordinal_of_our_gpu_under("CUDA_VISIBLE_DEVICES=1"), -1);
}
