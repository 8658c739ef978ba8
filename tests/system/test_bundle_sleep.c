/* Sleeping and waking: what moves when, and what a handle may do meanwhile. */
#include "tests/support/models.h"

#define MAY_SLEEP BUNDLE_OPTIONS(.flags = GPUPOOL_BUNDLE_SPILLABLE | GPUPOOL_BUNDLE_MAY_SLEEP)

TEST_ON(ON_VMM, three_models_take_turns_at_their_own_addresses)
{
    struct daemon *daemon = daemon_with(ROOM_FOR_TWO);
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *models[] = {model_new(pool, "a", MODEL_SIZE), model_new(pool, "b", MODEL_SIZE),
                                model_new(pool, "c", MODEL_SIZE)};
    gpupool_bundle *second = model_open(test_connect(NULL), "b");
    void *addresses[3];

    model_use(models[2]);
    for (size_t i = 0; i < 3; i++)
        addresses[i] = block_by_tag(models[i], "data").data;
    for (size_t i = 0; i < 9; i++) {
        assert_ok(gpupool_bundle_wake(models[i % 3], 0));
        assert_filled(addresses[i % 3], (unsigned char)('a' + i % 3), MODEL_SIZE);
        assert_ptr_equal(block_by_tag(models[i % 3], "data").data, addresses[i % 3]);
        assert_ok(gpupool_bundle_sleep(models[i % 3]));
    }
    model_use(second);
    assert_int_equal(daemon_stats(daemon, test_device).switches, 9);
    assert_int_equal(daemon_stats(daemon, test_device).peak_reserved_bytes, 2 * MODEL_SIZE);
    assert_int_equal(bundle_listed(pool, "a").last.switches, 3);
    bundles_remove_all(pool);
}

TEST_ON(ON_VMM, a_block_that_moves_nothing_needs_no_daemon)
{
    struct daemon *daemon = daemon_with(NULL);
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *model = model_new(pool, "a", MODEL_SIZE);

    process_pause(daemon->pid);
    for (int i = 0; i < 100; i++)
        model_use(model);
    process_resume(daemon->pid);
    assert_int_equal(daemon_stats(daemon, test_device).wakes, 0);
    assert_int_equal(daemon_stats(daemon, GPUPOOL_HOST).reserved_bytes, 0);
    bundles_remove_all(pool);
}

TEST_ON(ON_VMM, a_handle_is_awake_until_its_first_sleep_and_wakes_nest)
{
    daemon_with(ROOM_FOR_ONE);
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *other = model_new(pool, "b", MODEL_SIZE);
    char byte;

    sample_publish(pool, "a", MODEL_SIZE, 'a', SPILLABLE);
    gpupool_bundle *model = sample_open(pool, "a");
    assert_status(gpupool_bundle_wake(other, 0), GPUPOOL_E_TIMEOUT);
    assert_error_mentions("bundle 'a' is open in test_bundle_sleep");

    assert_ok(gpupool_bundle_wake(model, 0));
    assert_ok(gpupool_bundle_wake(model, 0));
    assert_ok(gpupool_bundle_sleep(model));
    assert_model(model);
    assert_int_equal(holder_state(pool, "a", getpid()), GPUPOOL_HOLDER_AWAKE);
    assert_status(gpupool_bundle_spill(pool, "a"), GPUPOOL_E_DENIED);

    assert_ok(gpupool_bundle_sleep(model));
    assert_ok(gpupool_bundle_sleep(model));
    assert_true(gpupool_bundle_is_asleep(model));
    assert_int_equal(holder_state(pool, "a", getpid()), GPUPOOL_HOLDER_ASLEEP);
    assert_status(gpupool_bundle_read(model, 0, 0, &byte, 1), GPUPOOL_E_ASLEEP);
    assert_error_mentions("bundle 'a' is asleep");
    assert_loaded(pool, "a");

    model_use(other);
    assert_ok(gpupool_bundle_wake(model, 0));
    assert_ok(gpupool_bundle_read(model, 0, MODEL_SIZE - 1, &byte, 1));
    assert_int_equal(byte, 'a');
    bundles_remove_all(pool);
}

TEST_ON(ON_VMM, every_holder_must_be_asleep)
{
    daemon_with(ROOM_FOR_ONE);
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *other = model_new(pool, "b", MODEL_SIZE);

    model_new(pool, "a", MODEL_SIZE);
    struct child *server = server_start("a");
    server_do(server, SERVER_WAKE);
    assert_status(gpupool_bundle_wake(other, 30), GPUPOOL_E_TIMEOUT);
    assert_error_mentions("bundle 'a' is awake in test_bundle_sleep");
    assert_error_mentions("(waited 30 ms)");
    server_do(server, SERVER_SLEEP);
    model_use(other);
    server_do(server, SERVER_WAKE);
    bundles_remove_all(pool);
}

TEST_ON(ON_VMM, work_that_was_queued_before_the_sleep_finishes_first)
{
    struct daemon *daemon = daemon_with("[device gpus]\nmax_size = 6M\n");
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *other = model_new(pool, "b", MODEL_SIZE), *model = model_new(pool, "a", MODEL_SIZE);
    void *stream = device_stream_create(test_device, DEVICE_STREAM_NON_BLOCKING), *result = test_alloc(pool, MIB, 0);
    struct waker waker;

    assert_ok(gpupool_bundle_wake(model, 0));
    struct device_gate *gate = device_gate_close(test_device, stream);
    device_copy_async(test_device, result, block_by_tag(model, "data").data, MIB, stream);
    assert_ok(gpupool_bundle_sleep(model));

    waker_start(&waker, other, NULL);
    WAIT_UNTIL(daemon_stats(daemon, test_device).waiting_wakes == 1);
    sleep_ms(100);
    assert_loaded(pool, "a");
    device_gate_open(gate);
    assert_ok(waker_finish(&waker));
    assert_model(other);
    assert_filled(result, 'a', MIB);
    device_stream_destroy(test_device, stream);
    bundles_remove_all(pool);
}

TEST_ON(ON_VMM, a_sleeper_whose_work_goes_on_counts_as_used)
{
    daemon_with("[device gpus]\nmax_size = 12M\n");
    gpupool *pool = test_connect(NULL), *patient = test_connect(&(gpupool_options){.alloc_timeout_ms = PATIENCE_MS});
    gpupool_bundle *a = model_new(pool, "a", MODEL_SIZE), *b = model_new(pool, "b", MODEL_SIZE);
    gpupool_bundle *c = model_new(pool, "c", MODEL_SIZE);
    void *stream = device_stream_create(test_device, DEVICE_STREAM_NON_BLOCKING), *memory;
    struct child *servers[] = {server_start("b"), server_start("c")};

    gpupool_bundle_close(b);
    gpupool_bundle_close(c);
    assert_ok(gpupool_bundle_wake(a, 0));
    struct device_gate *gate = device_gate_close(test_device, stream);
    assert_ok(gpupool_bundle_sleep(a));
    for (size_t i = 0; i < ARRAY_SIZE(servers); i++) {
        server_do(servers[i], SERVER_WAKE);
        server_do(servers[i], SERVER_SLEEP);
    }
    assert_ok(gpupool_alloc(patient, test_device, MODEL_SIZE, &memory));
    assert_loaded(pool, "ac");
    device_gate_open(gate);
    assert_ok(gpupool_alloc(pool, test_device, MODEL_SIZE, &memory));
    assert_loaded(pool, "a");
    device_stream_destroy(test_device, stream);
    bundles_remove_all(pool);
}

/* The fake runs queued work only when it must, and reports an unmap under work that has not run. */
static void switch_behind_queued_work(bool in_created_context)
{
    daemon_with("[device gpus]\nmax_size = 6M\n");
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *other = model_new(pool, "b", MODEL_SIZE), *model = model_new(pool, "a", MODEL_SIZE);
    void *result = test_alloc(pool, MIB, 0), *context = in_created_context ? device_context_create(test_device) : NULL;
    int where = in_created_context ? DEVICE_CURRENT : test_device;
    void *stream = device_stream_create(where, DEVICE_STREAM_NON_BLOCKING);

    assert_ok(gpupool_bundle_wake(model, 0));
    device_copy_async(where, result, block_by_tag(model, "data").data, MIB, stream);
    assert_ok(gpupool_bundle_sleep(model));
    model_use(other);
    assert_filled(result, 'a', MIB);
    device_stream_destroy(where, stream);
    if (context)
        device_context_destroy(context);
    model_use(model);
    bundles_remove_all(pool);
}

TEST_ON(ON_VMM, so_does_work_in_a_context_that_the_program_has_created)
{
    switch_behind_queued_work(true);
}

TEST_ON(ON_VMM | NEEDS_FAKE, so_does_work_under_a_driver_that_has_no_event_for_a_whole_context)
{
    fake_set(FAKECUDA_DRIVER_VERSION, 12040);
    switch_behind_queued_work(false);
    assert_int_equal(fake_calls(FAKECUDA_SELF, "cuCtxRecordEvent"), 0);
}

TEST_ON(ON_VMM, a_reset_of_the_gpu_costs_a_sleeper_nothing)
{
    daemon_with(ROOM_FOR_ONE);
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *away = model_new(pool, "b", MODEL_SIZE), *mapped = model_new(pool, "a", MODEL_SIZE);

    device_reset(test_device);
    model_use(away);
    model_use(mapped);
    bundles_remove_all(pool);
}

TEST_ON(ON_VMM, a_graph_replays_after_a_switch_and_a_switch_spoils_no_capture)
{
    daemon_with("[device gpus]\nmax_size = 6M\n");
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *other = model_new(pool, "b", MODEL_SIZE), *model = model_new(pool, "a", MODEL_SIZE);
    void *stream = device_stream_create(test_device, DEVICE_STREAM_BLOCKING), *result = test_alloc(pool, MIB, 0);

    assert_ok(gpupool_bundle_wake(model, 0));
    device_capture_begin(test_device, stream);
    device_copy_async(test_device, result, block_by_tag(model, "data").data, MIB, stream);
    assert_status(gpupool_bundle_sleep(model), GPUPOOL_E_INVALID);
    assert_error_mentions("stays awake");
    void *graph = device_capture_end(test_device, stream);
    assert_non_null(graph);
    assert_model(model);
    assert_ok(gpupool_bundle_sleep(model));

    device_capture_begin(test_device, stream);
    assert_ok(gpupool_bundle_wake(other, 0));
    void *unspoilt = device_capture_end(test_device, stream);
    assert_non_null(unspoilt);
    assert_ok(gpupool_bundle_sleep(other));

    assert_ok(gpupool_bundle_wake(model, 0));
    device_graph_launch(test_device, graph, stream);
    device_stream_sync(test_device, stream);
    assert_filled(result, 'a', MIB);
    device_graph_destroy(test_device, graph);
    device_graph_destroy(test_device, unspoilt);
    device_stream_destroy(test_device, stream);
    bundles_remove_all(pool);
}

/* With the cap, or with a GPU that is full before the cap is reached. */
static void evict_no_more_than_is_needed(gpupool *pool)
{
    gpupool_bundle *a = model_new(pool, "a", 2 * MIB), *b = model_new(pool, "b", 2 * MIB);
    gpupool_bundle *c = model_new(pool, "c", 8 * MIB), *d = model_new(pool, "d", 2 * MIB);
    void *memory;

    model_use(a);
    model_new(pool, "e", 4 * MIB);
    assert_loaded(pool, "acde");

    /* The order is now d, c, a, e. Taking d would not save taking c. */
    model_use(c);
    model_use(a);
    sample_publish(pool, "fixed", 6 * MIB, 1, NULL);
    assert_loaded(pool, "acf");
    model_use(d);
    model_use(b);
    assert_loaded(pool, "abdf");

    assert_status(gpupool_alloc(pool, test_device, 12 * MIB, &memory), GPUPOOL_E_NO_MEMORY);
    assert_loaded(pool, "abdf");
    assert_ok(gpupool_alloc(pool, test_device, 6 * MIB, &memory));
    assert_loaded(pool, "bdf");
    bundles_remove_all(pool);
}

TEST_ON(ON_VMM, the_cap_takes_the_least_recently_used_and_no_more)
{
    daemon_with("[device gpus]\nmax_size = 16M\n");
    evict_no_more_than_is_needed(test_connect(NULL));
}

TEST_ON(ON_VMM, a_quota_takes_the_least_recently_used_and_no_more)
{
    daemon_with("[users on gpus]\nmax_size = 8M\n");
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *a = model_new(pool, "a", 2 * MIB);

    model_new(pool, "b", 2 * MIB);
    model_new(pool, "c", 4 * MIB);
    model_use(a);
    model_new(pool, "d", 4 * MIB);
    assert_loaded(pool, "abd"); /* b is older than c, but would not have been enough */
    bundles_remove_all(pool);
}

TEST_ON(ON_VMM | NEEDS_FAKE, a_full_gpu_takes_the_least_recently_used_and_no_more)
{
    daemon_with(NULL);
    gpupool *pool = test_connect(NULL);

    fake_set(FAKECUDA_MEMORY_0, 16 * MIB);
    evict_no_more_than_is_needed(pool);
}

TEST_ON(ON_VMM | NEEDS_FAKE, the_host_copy_is_made_and_pinned_once)
{
    struct daemon *daemon = daemon_with(ROOM_FOR_ONE);
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *a = model_new(pool, "a", MODEL_SIZE), *b = model_new(pool, "b", MODEL_SIZE);

    model_use(a);
    model_use(b);
    assert_false(device_kernel_can_read(test_device, block_by_tag(a, "data").data));
    uint64_t pins = fake_calls(daemon->pid, "cuMemHostRegister") + fake_calls(daemon->pid, "cuMemHostAlloc");
    for (int i = 0; i < 4; i++)
        model_use(i % 2 ? b : a);
    assert_int_equal(fake_calls(daemon->pid, "cuMemHostRegister") + fake_calls(daemon->pid, "cuMemHostAlloc"), pins);
    assert_int_equal(fake_bytes_copied(daemon->pid).to_host, 2 * MODEL_SIZE);
    assert_int_equal(fake_bytes_copied(daemon->pid).to_device, 6 * MODEL_SIZE);
    assert_int_equal(daemon_stats(daemon, GPUPOOL_HOST).host_copy_bytes, MODEL_SIZE);

    bundles_remove_all(pool);
    gpupool_bundle_close(a);
    gpupool_bundle_close(b);
    WAIT_UNTIL(fake_calls(daemon->pid, "cuMemHostUnregister") == 2);
}

TEST_ON(ON_VMM, a_host_copy_gives_way_to_whoever_needs_the_host)
{
    struct daemon *daemon = daemon_with(ROOM_FOR_ONE "[users on host]\nmax_size = 8M\n");
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *a = model_new(pool, "a", MODEL_SIZE), *b = model_new(pool, "b", MODEL_SIZE);
    void *memory;

    model_use(a);
    assert_int_equal(bundle_listed(pool, "a").last.host_copy_bytes, MODEL_SIZE);
    assert_status(gpupool_alloc(pool, GPUPOOL_HOST, 6 * MIB, &memory), GPUPOOL_E_QUOTA);
    assert_int_equal(bundle_listed(pool, "a").last.host_copy_bytes, MODEL_SIZE);
    assert_ok(gpupool_alloc(pool, GPUPOOL_HOST, 4 * MIB, &memory));
    assert_int_equal(daemon_stats(daemon, GPUPOOL_HOST).host_copy_bytes, 0);

    assert_status(gpupool_bundle_wake(b, 0), GPUPOOL_E_TIMEOUT);
    assert_error_mentions("bundle 'a' could not be copied to the host");
    assert_error_mentions("of its quota of 8 MiB");
    model_use(a);
    assert_ok(gpupool_free(pool, memory));
    assert_ok(gpupool_bundle_wake(b, PATIENCE_MS));
    assert_model(b);
    bundles_remove_all(pool);
}

TEST_ON(ON_VMM, what_does_not_fit_yet_begins_asleep)
{
    struct daemon *daemon = daemon_with(ROOM_FOR_ONE);
    gpupool *pool = test_connect(&(gpupool_options){.alloc_timeout_ms = -1});
    gpupool_bundle *first = sample_draft(pool, "a", MODEL_SIZE, 'a', MAY_SLEEP), *opened;

    assert_ok(gpupool_bundle_commit(first, NULL));
    assert_model(first);
    assert_status(sample_create(pool, "huge", 2 * MODEL_SIZE, MAY_SLEEP, &opened), GPUPOOL_E_NO_MEMORY);

    gpupool_bundle *made = sample_draft(pool, "b", MODEL_SIZE, 'b', MAY_SLEEP);
    assert_int_equal(block_by_tag(made, "data").device, GPUPOOL_HOST);
    assert_ok(gpupool_bundle_commit(made, NULL));
    assert_ok(gpupool_bundle_open(pool, "b", MAY_SLEEP, &opened));
    assert_true(gpupool_bundle_is_asleep(made) && gpupool_bundle_is_asleep(opened));
    assert_int_equal(holder_state(pool, "b", getpid()), GPUPOOL_HOLDER_ASLEEP);
    gpupool_block blocks[] = {block_by_tag(made, "data"), block_by_tag(opened, "data")};
    assert_int_equal(blocks[0].device, test_device);
    assert_int_equal(daemon_stats(daemon, GPUPOOL_HOST).reserved_bytes, MODEL_SIZE);

    assert_ok(gpupool_bundle_sleep(first));
    assert_ok(gpupool_bundle_wake_all((gpupool_bundle *[]){made, opened}, 2, 0));
    assert_filled(blocks[0].data, 'b', MODEL_SIZE);
    assert_filled(blocks[1].data, 'b', MODEL_SIZE);
    bundles_remove_all(pool);
}

TEST_ON(ON_VMM, a_replaced_or_removed_version_still_takes_turns)
{
    daemon_with(ROOM_FOR_ONE);
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *old = model_new(pool, "a", MODEL_SIZE);

    sample_publish(pool, "a", MODEL_SIZE, 2, BUNDLE_OPTIONS(.flags = GPUPOOL_BUNDLE_REPLACE));
    gpupool_bundle *newer = model_open(pool, "a");
    model_use(old);
    assert_ok(gpupool_bundle_remove(pool, "a"));
    assert_ok(gpupool_bundle_wake(newer, 0));
    assert_sample(newer, 2);
    assert_ok(gpupool_bundle_sleep(newer));
    model_use(old);
}

TEST_ON(ON_VMM, only_a_spill_by_hand_moves_a_bundle_that_is_not_spillable)
{
    struct daemon *daemon = daemon_with(NULL);
    gpupool *pool = test_connect(NULL);
    void *memory;

    sample_publish(pool, "a", MODEL_SIZE, 'a', NULL);
    gpupool_bundle *model = model_open(pool, "a");
    daemon_reload(daemon, ROOM_FOR_ONE);
    WAIT_UNTIL(daemon_stats(daemon, test_device).limit == MODEL_SIZE);
    assert_status(gpupool_alloc(pool, test_device, MIB, &memory), GPUPOOL_E_NO_MEMORY);
    assert_error_mentions("bundle 'a' is not spillable");

    assert_ok(gpupool_bundle_spill(pool, "a"));
    assert_loaded(pool, "");
    model_use(model);
    WAIT_UNTIL(daemon_stats(daemon, GPUPOOL_HOST).reserved_bytes == 0);
    bundles_remove_all(pool);
}

TEST_ON(ON_IPC, sleeping_is_refused_with_ipc_handles)
{
    daemon_with(NULL);
    gpupool *pool = test_connect(NULL);

    sample_publish(pool, "a", MODEL_SIZE, 'a', MAY_SLEEP);
    gpupool_bundle *model = sample_open(pool, "a");
    assert_ok(gpupool_bundle_wake(model, 0));
    assert_status(gpupool_bundle_sleep(model), GPUPOOL_E_INVALID);
    assert_error_mentions("sharing = vmm");
    assert_model(model);
    bundles_remove_all(pool);
}

TEST_ON(ON_HOST, on_the_host_it_does_nothing)
{
    struct daemon *daemon = daemon_with(NULL);
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *model = model_new(pool, "a", MODEL_SIZE);

    process_pause(daemon->pid);
    assert_model(model);
    model_use(model);
    pid_t child = fork();
    if (child == 0)
        _exit(gpupool_bundle_wake(model, 0) != GPUPOOL_OK || gpupool_bundle_sleep(model) != GPUPOOL_OK);
    assert_int_equal(process_wait(child), 0);
    process_resume(daemon->pid);
    bundles_remove_all(pool);
}

TEST(what_cannot_sleep_says_why)
{
    daemon_with(NULL);
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *bundle = sample_draft(pool, "a", MIB, 'a', SPILLABLE), *catalog, *many[GPUPOOL_MAX_WAKE + 1];

    assert_status(gpupool_bundle_sleep(NULL), GPUPOOL_E_INVALID);
    assert_status(gpupool_bundle_sleep(bundle), GPUPOOL_E_INVALID);
    assert_error_mentions("until it has been committed");
    assert_ok(gpupool_bundle_commit(bundle, NULL));
    assert_ok(gpupool_bundle_open(pool, "a", BUNDLE_OPTIONS(.flags = GPUPOOL_BUNDLE_CATALOG_ONLY), &catalog));
    assert_status(gpupool_bundle_wake(catalog, 0), GPUPOOL_E_INVALID);
    assert_error_mentions("only the catalog");

    for (size_t i = 0; i < ARRAY_SIZE(many); i++)
        many[i] = bundle;
    assert_status(gpupool_bundle_wake_all(many, ARRAY_SIZE(many), 0), GPUPOOL_E_LIMIT);
    assert_ok(gpupool_bundle_wake_all(many, GPUPOOL_MAX_WAKE, 0));
    many[1] = sample_open(test_connect(NULL), "a");
    assert_status(gpupool_bundle_wake_all(many, 2, 0), test_variant == ON_VMM ? GPUPOOL_E_INVALID : GPUPOOL_OK);
    bundles_remove_all(pool);
}
