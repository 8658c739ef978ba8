/* Taking turns while holders stop or die, moves fail, and the daemon restarts. */
#include "proto/residence.h"
#include "tests/support/models.h"
#include "tests/support/raw.h"

static void assert_names(pid_t pid)
{
    char name[32];

    snprintf(name, sizeof(name), "(pid %d,", pid);
    assert_error_mentions(name);
}

TEST_ON(ON_VMM, a_stopped_sleeper_is_passed_over_and_named)
{
    struct daemon *daemon = daemon_with(ROOM_FOR_TWO);
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *c = model_new(pool, "c", MODEL_SIZE), *a = model_new(pool, "a", MODEL_SIZE);
    struct child *server = server_start("a");
    gpupool_bundle *b = model_new(pool, "b", MODEL_SIZE);

    process_pause(server->pid);
    assert_ok(gpupool_bundle_wake(c, 0));
    assert_loaded(pool, "ac");
    assert_int_equal(holder_state(pool, "a", server->pid), GPUPOOL_HOLDER_SILENT);
    assert_int_equal(daemon_logged(daemon, "does not answer"), 1);
    assert_status(gpupool_bundle_wake(b, 0), GPUPOOL_E_TIMEOUT);
    assert_error_mentions("is it stopped?");
    assert_names(server->pid);
    model_use(a);

    process_resume(server->pid);
    assert_ok(gpupool_bundle_wake(b, PATIENCE_MS));
    assert_loaded(pool, "bc");
    bundles_remove_all(pool);
}

ROLE(stranger)
{
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *model;

    child_signal(parent);
    sleep_ms(100);
    assert_status(gpupool_bundle_open(pool, "~root/public", NULL, &model), GPUPOOL_E_NO_MEMORY);
    assert_error_mentions("a bundle of uid 0 is mapped by a process of uid 0");
}

TEST_ON(ON_VMM | NEEDS_ROOT, a_load_that_two_users_wait_for_tells_neither_the_other_s_names)
{
    daemon_with(ROOM_FOR_ONE);
    gpupool *pool = test_connect(NULL);

    sample_publish(pool, "public", MODEL_SIZE, 'p', BUNDLE_OPTIONS(.flags = GPUPOOL_BUNDLE_SPILLABLE, .mode = 0644));
    gpupool_bundle *model = model_open(pool, "public");
    model_new(pool, "secret", MODEL_SIZE);
    struct child *server = server_start("secret");
    process_pause(server->pid);

    /* The load lasts until the server counts as silent. */
    struct child *stranger = child_start("stranger", &(struct process_options){.uid = UID_BOB});
    child_await(stranger);
    assert_status(gpupool_bundle_wake(model, 0), GPUPOOL_E_TIMEOUT);
    child_finish(stranger);
    child_kill(server);
    bundles_remove_all(pool);
}

TEST_ON(ON_VMM, a_holder_that_is_stopped_while_awake_holds_up_nobody_else)
{
    struct daemon *daemon = daemon_with(QUICK_TURNS ROOM_FOR_ONE);
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *b = model_new(test_connect(NULL), "b", MODEL_SIZE), *a = model_new(pool, "a", MODEL_SIZE);
    struct child *server = server_start("a");
    struct waker waker;

    server_do(server, SERVER_WAKE);
    process_pause(server->pid);
    waker_start(&waker, b, NULL);
    WAIT_UNTIL(daemon_logged(daemon, "does not answer") > 0);
    model_use(a);
    child_kill(server);
    assert_ok(waker_finish(&waker));
    assert_model(b);
    bundles_remove_all(pool);
}

TEST_ON(ON_VMM, a_wake_that_only_a_stopped_holder_could_help_does_not_wait_for_good)
{
    daemon_with(ROOM_FOR_ONE);
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *b = model_new(pool, "b", MODEL_SIZE);

    model_new(pool, "a", MODEL_SIZE);
    struct child *server = server_start("a");
    process_pause(server->pid);
    assert_status(gpupool_bundle_wake(b, -1), GPUPOOL_E_TIMEOUT);
    assert_error_mentions("is it stopped?");
    assert_names(server->pid);
    process_resume(server->pid);
    assert_ok(gpupool_bundle_wake(b, PATIENCE_MS));
    bundles_remove_all(pool);
}

TEST_ON(ON_VMM, a_waiter_that_is_stopped_loses_its_turn_and_gets_another)
{
    struct daemon *daemon = daemon_with(QUICK_TURNS ROOM_FOR_ONE);
    gpupool *pool = test_connect(NULL);

    gpupool_bundle_close(model_new(pool, "b", MODEL_SIZE));
    gpupool_bundle *a = model_new(pool, "a", MODEL_SIZE);
    assert_ok(gpupool_bundle_wake(a, 0));
    struct child *server = server_start("b");
    server_send(server, SERVER_WAKE);
    WAIT_UNTIL(daemon_stats(daemon, test_device).waiting == 1);
    process_pause(server->pid);
    assert_ok(gpupool_bundle_sleep(a));
    WAIT_UNTIL(strcmp(models_loaded(pool).chars, "b") == 0);

    assert_ok(gpupool_bundle_wake(a, PATIENCE_MS));
    assert_ok(gpupool_bundle_sleep(a));
    process_resume(server->pid);
    child_await(server);
    bundles_remove_all(pool);
}

TEST_ON(ON_VMM | NEEDS_FAKE, a_waker_that_is_killed_during_the_load_leaves_the_room_to_others)
{
    struct daemon *daemon = daemon_with(ROOM_FOR_ONE);
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *b = model_new(pool, "b", MODEL_SIZE), *a = model_new(pool, "a", MODEL_SIZE);

    assert_ok(gpupool_bundle_wake(a, 0));
    struct child *server = server_start("b");
    assert_ok(gpupool_bundle_sleep(a));
    fake_inject((struct fakecuda_fault){.pid = daemon->pid, .call = "cuMemcpyHtoDAsync", .nth = 1, .delay_ms = 500});
    server_send(server, SERVER_WAKE);
    WAIT_UNTIL(fake_calls(server->pid, "cuMemSetAccess") > 0);
    assert_loaded(pool, ""); /* so it has mapped the node while that is still being filled */
    child_kill(server);
    assert_ok(gpupool_bundle_wake(a, PATIENCE_MS));
    assert_ok(gpupool_bundle_sleep(a));
    model_use(b);
    bundles_remove_all(pool);
}

TEST_ON(ON_VMM | NEEDS_FAKE, a_sleeper_whose_kernel_has_faulted_still_gives_way)
{
    daemon_with(ROOM_FOR_ONE);
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *b = model_new(pool, "b", MODEL_SIZE);

    model_new(pool, "a", MODEL_SIZE);
    struct child *server = server_start("a");
    server_do(server, SERVER_WAKE);
    server_do(server, SERVER_SLEEP);
    fake_inject(
        (struct fakecuda_fault){.pid = server->pid, .call = "cuEventQuery", .nth = 1, .error = 700, .sticky = 1});
    model_use(b);
    child_kill(server);
    bundles_remove_all(pool);
}

/* Of the one handle of this process that has slept. */
static struct residence_page *find_page(void)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    void *page = NULL;
    char line[512];

    while (!page && fgets(line, sizeof(line), maps))
        if (strstr(line, "gpupool-residence"))
            MUST(sscanf(line, "%p", &page) == 1);
    fclose(maps);
    assert_non_null(page);
    return page;
}

/* As in a container with a time namespace. */
TEST_ON(ON_VMM, a_sleeper_whose_clock_is_ahead_gives_way_too)
{
    daemon_with(ROOM_FOR_ONE);
    gpupool *pool = test_connect(NULL);

    model_new(pool, "a", MODEL_SIZE);
    find_page()->last_used += 3600 * NS_PER_S;
    test_alloc(pool, MODEL_SIZE, 1);
    bundles_remove_all(pool);
}

TEST_ON(ON_VMM | NEEDS_FAKE, a_waker_that_is_slow_to_map_keeps_its_turn)
{
    daemon_with(ROOM_FOR_TWO);
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *models[] = {model_new(pool, "a", MODEL_SIZE), model_new(pool, "b", MODEL_SIZE)};

    assert_ok(gpupool_bundle_spill(pool, "a"));
    assert_ok(gpupool_bundle_spill(pool, "b"));
    uint64_t mappings = fake_calls(FAKECUDA_SELF, "cuMemSetAccess");
    fake_inject((struct fakecuda_fault){.call = "cuMemSetAccess", .nth = 1, .delay_ms = 1300});
    assert_ok(gpupool_bundle_wake_all(models, 2, 0));
    assert_int_equal(fake_calls(FAKECUDA_SELF, "cuMemSetAccess"), mappings + 2);
    bundles_remove_all(pool);
}

TEST_ON(ON_VMM, a_first_sleep_that_fails_leaves_the_handle_awake)
{
    daemon_with("[users]\nmax_descriptors = 16\n");
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *model;
    gpupool_status status = GPUPOOL_OK;

    sample_publish(pool, "a", MODEL_SIZE, 'a', SPILLABLE);
    for (int i = 0; i < 16 && status == GPUPOOL_OK; i++)
        status = gpupool_bundle_sleep(model = sample_open(pool, "a"));
    assert_status(status, GPUPOOL_E_QUOTA);
    assert_model(model);
    bundles_remove_all(pool);
}

TEST_ON(ON_VMM | NEEDS_FAKE, a_switch_that_fails_leaves_both_bundles_whole)
{
    struct daemon *daemon = daemon_with(ROOM_FOR_ONE);
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *b = model_new(pool, "b", MODEL_SIZE), *a = model_new(pool, "a", MODEL_SIZE);
    const struct fakecuda_fault faults[] = {
        {.pid = daemon->pid, .call = "cuMemcpyDtoHAsync", .nth = 1, .error = 999},
        {.pid = daemon->pid, .call = "cuMemCreate", .nth = 1, .error = 999},
        {.pid = daemon->pid, .call = "cuMemcpyHtoDAsync", .nth = 1, .error = 999},
        {.pid = daemon->pid, .call = "cuMemcpyHtoDAsync", .nth = 1, .error = 700, .sticky = 1},
        {.call = "cuMemMap", .nth = 1, .error = 999},
        {.call = "cuMemSetAccess", .nth = 1, .error = 999},
    };

    for (size_t i = 0; i < ARRAY_SIZE(faults); i++) {
        fake_inject(faults[i]);
        assert_status(gpupool_bundle_wake(b, 0), i == 0 ? GPUPOOL_E_TIMEOUT : GPUPOOL_E_DRIVER);
        assert_int_equal(fake_clear_faults(), 1);
        assert_true(gpupool_bundle_is_asleep(b));
        for (int turn = 0; turn < 2; turn++) {
            assert_ok(gpupool_bundle_wake(turn ? a : b, PATIENCE_MS));
            assert_model(turn ? a : b);
            assert_ok(gpupool_bundle_sleep(turn ? a : b));
        }
    }
    bundles_remove_all(pool);
}

TEST_ON(ON_VMM, asleep_or_awake_a_bundle_survives_a_restart)
{
    struct daemon *daemon = daemon_with(ROOM_FOR_TWO);
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *a = model_new(pool, "a", MODEL_SIZE), *b = model_new(pool, "b", MODEL_SIZE);
    gpupool_bundle *c = model_new(pool, "c", MODEL_SIZE);

    for (int i = 0; i < 2; i++) {
        assert_ok(gpupool_bundle_wake(a, PATIENCE_MS));
        model_use(c);
        assert_loaded(pool, "ac");
        daemon_restart(daemon, i == 0 ? SIGKILL : SIGTERM);
        assert_int_equal(bundle_listed(pool, "a").last.host_copy_bytes, MODEL_SIZE);
        assert_ok(gpupool_bundle_wake(b, PATIENCE_MS));
        assert_loaded(pool, "ab");
        assert_model(a);
        assert_model(b);
        assert_ok(gpupool_bundle_sleep(b));
        assert_ok(gpupool_bundle_sleep(a));
    }
    bundles_remove_all(pool);
}

TEST_ON(ON_VMM | NEEDS_FAKE, a_wake_goes_on_through_restarts_while_it_waits_and_while_it_is_loaded)
{
    struct daemon *daemon = daemon_with(ROOM_FOR_ONE);
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *b = model_new(test_connect(NULL), "b", MODEL_SIZE), *a = model_new(pool, "a", MODEL_SIZE);
    struct waker waker;

    assert_ok(gpupool_bundle_wake(a, 0));
    waker_start(&waker, b, NULL);
    WAIT_UNTIL(daemon_stats(daemon, test_device).waiting == 1);
    daemon_restart(daemon, SIGKILL);

    uint64_t mappings = fake_calls(FAKECUDA_SELF, "cuMemSetAccess");
    fake_inject((struct fakecuda_fault){.pid = daemon->pid, .call = "cuMemcpyHtoDAsync", .delay_ms = PATIENCE_MS});
    assert_ok(gpupool_bundle_sleep(a));
    WAIT_UNTIL(fake_calls(FAKECUDA_SELF, "cuMemSetAccess") > mappings);
    daemon_restart(daemon, SIGKILL);
    assert_ok(waker_finish(&waker));
    assert_model(b);
    WAIT_UNTIL(fake_bytes_in_use(0) == MODEL_SIZE);
    bundles_remove_all(pool);
}

TEST_ON(ON_VMM, without_a_store_only_what_is_mapped_outlasts_the_daemon)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.config = ROOM_FOR_ONE});
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *away = model_new(pool, "b", MODEL_SIZE), *mapped = model_new(pool, "a", MODEL_SIZE);

    daemon_kill(daemon);
    model_use(mapped);
    assert_status(gpupool_bundle_wake(away, 0), GPUPOOL_E_NO_DAEMON);
    daemon_launch(daemon);
    assert_status(gpupool_bundle_wake(away, 0), GPUPOOL_E_NOT_FOUND);
    assert_error_mentions("did not survive a restart");
    model_use(mapped);
}

static gpupool_status raw_status(struct raw *raw, Wire__BundleRequest body, const int *fd)
{
    body.base.descriptor = &wire__bundle_request__descriptor;
    assert_true(raw_send(raw, RAW_REQUEST(BUNDLE, .bundle = &body), fd, fd != NULL));
    Wire__Reply *reply = raw_receive(raw);
    gpupool_status status = (gpupool_status)reply->status;

    raw_free(reply);
    return status;
}

#define RAW_BUNDLE(which, ...) ((Wire__BundleRequest){.body_case = WIRE__BUNDLE_REQUEST__BODY_##which, __VA_ARGS__})

TEST_ON(ON_VMM, requests_out_of_order_are_refused_and_give_no_memory)
{
    struct daemon *daemon = daemon_with(NULL);
    gpupool *pool = test_connect(NULL);
    struct raw raw = raw_session(daemon->socket.chars);
    Wire__BundleName name = WIRE__BUNDLE_NAME__INIT;
    Wire__BundleOpen open = WIRE__BUNDLE_OPEN__INIT;
    Wire__BundleWatch watch = WIRE__BUNDLE_WATCH__INIT;
    Wire__BundleWake wake = WIRE__BUNDLE_WAKE__INIT;
    uint64_t readers[GPUPOOL_MAX_WAKE + 1] = {0};

    gpupool_bundle *model = model_new(pool, "a", MODEL_SIZE);
    name.text = "a";
    open.name = &name;
    assert_ok(raw_status(&raw, RAW_BUNDLE(OPEN, .open = &open), NULL));
    watch.reader = raw.last_id;

    assert_status(raw_status(&raw, RAW_BUNDLE(WATCH, .watch = &watch), NULL), GPUPOOL_E_PROTOCOL);
    assert_status(raw_status(&raw, RAW_BUNDLE(WATCH, .watch = &watch), &raw.events), GPUPOOL_E_PROTOCOL);
    assert_status(raw_status(&raw, RAW_BUNDLE(MAP, .map = watch.reader), NULL), GPUPOOL_E_NOT_FOUND);
    assert_status(raw_status(&raw, RAW_BUNDLE(FILLED, .filled = watch.reader), NULL), GPUPOOL_E_NOT_FOUND);
    wake.readers = readers;
    assert_status(raw_status(&raw, RAW_BUNDLE(WAKE, .wake = &wake), NULL), GPUPOOL_E_PROTOCOL);
    wake.n_readers = ARRAY_SIZE(readers);
    assert_status(raw_status(&raw, RAW_BUNDLE(WAKE, .wake = &wake), NULL), GPUPOOL_E_PROTOCOL);
    wake.n_readers = 1;
    assert_status(raw_status(&raw, RAW_BUNDLE(WAKE, .wake = &wake), NULL), GPUPOOL_E_NOT_FOUND);

    readers[0] = watch.reader;
    assert_ok(raw_status(&raw, RAW_BUNDLE(WAKE, .wake = &wake), NULL));
    uint64_t granted = raw.last_id;
    raw_release(&raw, watch.reader);
    assert_status(raw_status(&raw, RAW_BUNDLE(FILLED, .filled = granted), NULL), GPUPOOL_E_INVALID);
    raw_close(&raw);
    model_use(model);
    bundles_remove_all(pool);
}
