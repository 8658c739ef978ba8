/* Waiting for a turn on the GPU: busy models, wakes of several bundles, and who may go ahead. */
#include "tests/support/models.h"

static void await_waiting(const struct daemon *daemon, uint64_t n)
{
    WAIT_UNTIL(daemon_stats(daemon, test_device).waiting_wakes == n);
}

/* Says whether a new thread's wake would have to wait. */
static void *try_wake(void *model)
{
    gpupool_status status = gpupool_bundle_wake(model, 0);

    if (status == GPUPOOL_OK)
        assert_ok(gpupool_bundle_sleep(model));
    else
        assert_error_mentions("to a request that has waited longer");
    return status == GPUPOOL_E_TIMEOUT ? model : NULL;
}

static bool new_wakes_queue(gpupool_bundle *model)
{
    pthread_t thread;
    void *result;

    MUST(pthread_create(&thread, NULL, try_wake, model) == 0);
    pthread_join(thread, &result);
    return result != NULL;
}

TEST_ON(ON_VMM, new_wakes_of_a_busy_model_queue_behind_a_waiter_but_nested_ones_do_not)
{
    struct daemon *daemon = daemon_with(QUICK_TURNS ROOM_FOR_ONE);
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *other = model_new(test_connect(NULL), "b", MODEL_SIZE), *busy = model_new(pool, "a", MODEL_SIZE);
    struct waker first, second;

    assert_ok(gpupool_bundle_wake(busy, 0));
    waker_start(&first, other, NULL);
    WAIT_UNTIL(new_wakes_queue(busy));
    assert_int_equal(holder_state(pool, "b", getpid()), GPUPOOL_HOLDER_WAITING);
    waker_start(&second, busy, NULL);
    await_waiting(daemon, 2);
    model_use(busy);

    assert_ok(gpupool_bundle_sleep(busy));
    assert_ok(waker_finish(&first));
    assert_model(other);
    assert_false(second.is_done);
    assert_ok(gpupool_bundle_sleep(other));
    assert_ok(waker_finish(&second));
    assert_model(busy);
    bundles_remove_all(pool);
}

TEST_ON(ON_VMM, a_busy_model_keeps_its_place_until_the_waiter_has_waited_long_enough)
{
    struct daemon *daemon = daemon_with("[daemon]\nswitch_after = 1h\n" ROOM_FOR_ONE);
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *other = model_new(test_connect(NULL), "b", MODEL_SIZE), *busy = model_new(pool, "a", MODEL_SIZE);
    struct waker waker;

    assert_ok(gpupool_bundle_wake(busy, 0));
    waker_start(&waker, other, NULL);
    await_waiting(daemon, 1);
    sleep_ms(100);
    assert_false(new_wakes_queue(busy));
    assert_ok(gpupool_bundle_sleep(busy));
    assert_ok(waker_finish(&waker));
    bundles_remove_all(pool);
}

struct server {
    pthread_t thread;
    gpupool_bundle *models[2];
    atomic_bool *stop;
    atomic_uint n_served;
};

static void *serve(void *arg)
{
    struct server *server = arg;
    size_t n = server->models[1] ? 2 : 1;

    for (; !*server->stop; server->n_served++) {
        assert_ok(gpupool_bundle_wake_all(server->models, n, PATIENCE_MS));
        for (size_t i = 0; i < n; i++) {
            assert_model(server->models[i]);
            assert_ok(gpupool_bundle_sleep(server->models[i]));
        }
    }
    return NULL;
}

static void start_servers(struct server *servers, size_t n, atomic_bool *stop)
{
    for (size_t i = 0; i < n; i++) {
        servers[i].stop = stop;
        MUST(pthread_create(&servers[i].thread, NULL, serve, &servers[i]) == 0);
    }
}

static void stop_servers(struct server *servers, size_t n)
{
    *servers->stop = true;
    for (size_t i = 0; i < n; i++)
        pthread_join(servers[i].thread, NULL);
}

/* None of them ever pauses, and each must be served again and again. */
static void run_servers(struct server *servers, size_t n)
{
    atomic_bool stop = false;

    start_servers(servers, n, &stop);
    for (size_t round = 0; round < 5 * n; round++) {
        unsigned before = servers[round % n].n_served;

        WAIT_UNTIL(servers[round % n].n_served > before + 1);
    }
    stop_servers(servers, n);
}

TEST_ON(ON_VMM, busy_servers_with_overlapping_threads_all_get_turns)
{
    daemon_with(QUICK_TURNS ROOM_FOR_ONE);
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *a = model_new(pool, "a", MODEL_SIZE), *b = model_new(test_connect(NULL), "b", MODEL_SIZE);
    gpupool_bundle *c = model_new(test_connect(NULL), "c", MODEL_SIZE);
    struct server servers[] = {{.models = {a}}, {.models = {a}}, {.models = {b}}, {.models = {b}}, {.models = {c}}};

    run_servers(servers, ARRAY_SIZE(servers));
    bundles_remove_all(pool);
}

TEST_ON(ON_VMM | NEEDS_FAKE, a_large_model_gets_a_turn_though_some_small_one_is_always_being_loaded)
{
    struct daemon *daemon = daemon_with(QUICK_TURNS ROOM_FOR_TWO);
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *large = model_new(pool, "l", 2 * MODEL_SIZE);
    struct server servers[] = {{.models = {model_new(pool, "a", MODEL_SIZE)}},
                               {.models = {model_new(pool, "b", MODEL_SIZE)}},
                               {.models = {model_new(pool, "c", MODEL_SIZE)}},
                               {.models = {model_new(pool, "d", MODEL_SIZE)}}};
    atomic_bool stop = false;

    fake_inject((struct fakecuda_fault){.pid = daemon->pid, .call = "cuMemcpyHtoDAsync", .delay_ms = 40});
    start_servers(servers, ARRAY_SIZE(servers), &stop);
    WAIT_UNTIL(daemon_stats(daemon, test_device).switches >= ARRAY_SIZE(servers));
    uint64_t switches = daemon_stats(daemon, test_device).switches;
    assert_ok(gpupool_bundle_wake(large, PATIENCE_MS));
    /* Those that were waiting go first. The rest is for those that pass before this thread has asked. */
    assert_in_range(daemon_stats(daemon, test_device).switches - switches, 1, 50);
    assert_model(large);
    assert_ok(gpupool_bundle_sleep(large));
    stop_servers(servers, ARRAY_SIZE(servers));
    bundles_remove_all(pool);
}

TEST_ON(ON_VMM, servers_of_two_bundles_each_do_not_deadlock_on_halves)
{
    daemon_with(QUICK_TURNS ROOM_FOR_TWO);
    gpupool *one = test_connect(NULL), *two = test_connect(NULL);
    struct server servers[] = {{.models = {model_new(one, "a", MODEL_SIZE), model_new(one, "b", MODEL_SIZE)}},
                               {.models = {model_new(two, "c", MODEL_SIZE), model_new(two, "d", MODEL_SIZE)}}};

    model_use(servers[0].models[0]);
    assert_loaded(one, "ad");
    run_servers(servers, ARRAY_SIZE(servers));
    bundles_remove_all(one);
}

static gpupool_bundle *model_on(gpupool *pool, const char *name, int device)
{
    int usual = test_device;

    test_device = device;
    gpupool_bundle *model = model_new(pool, name, MODEL_SIZE);
    test_device = usual;
    return model;
}

TEST_ON(ON_VMM | NEEDS_FAKE, nor_do_they_when_the_halves_are_on_two_gpus)
{
    daemon_with(QUICK_TURNS ROOM_FOR_ONE);
    gpupool *one = test_connect(NULL), *two = test_connect(NULL);
    struct server servers[] = {{.models = {model_on(one, "a", 0), model_on(one, "b", 1)}},
                               {.models = {model_on(two, "c", 1), model_on(two, "d", 0)}}};

    model_use(servers[0].models[0]);
    assert_loaded(one, "ac");
    run_servers(servers, ARRAY_SIZE(servers));
    bundles_remove_all(one);
}

TEST_ON(ON_VMM, a_wake_that_cannot_get_all_its_bundles_keeps_none)
{
    struct daemon *daemon = daemon_with(QUICK_TURNS ROOM_FOR_TWO);
    gpupool *pool = test_connect(NULL), *other_pool = test_connect(NULL);
    gpupool_bundle *a = model_new(pool, "a", MODEL_SIZE), *c = model_new(other_pool, "c", MODEL_SIZE);
    gpupool_bundle *b = model_new(pool, "b", MODEL_SIZE);
    struct waker waker;

    sample_publish(pool, "fixed", MODEL_SIZE, 1, NULL);
    assert_loaded(pool, "bf");
    assert_status(gpupool_bundle_wake_all((gpupool_bundle *[]){a, b}, 2, 0), GPUPOOL_E_TIMEOUT);
    assert_true(gpupool_bundle_is_asleep(a) && gpupool_bundle_is_asleep(b));

    waker_start(&waker, a, b);
    WAIT_UNTIL(daemon_stats(daemon, test_device).waiting == 1);
    model_use(c);
    /* It comes back into line, and takes nothing that it could not use. */
    WAIT_UNTIL(daemon_stats(daemon, test_device).waiting == 1);
    sleep_ms(100);
    assert_loaded(pool, "cf");
    assert_ok(gpupool_bundle_remove(pool, "fixed"));
    assert_ok(waker_finish(&waker));
    assert_model(a);
    assert_model(b);
    bundles_remove_all(pool);
}

TEST_ON(ON_VMM, a_wake_that_has_waited_long_keeps_its_half_through_a_brief_obstacle)
{
    struct daemon *daemon = daemon_with(QUICK_TURNS ROOM_FOR_TWO);
    gpupool *pool = test_connect(NULL), *other_pool = test_connect(NULL);
    gpupool_bundle *a = model_new(pool, "a", MODEL_SIZE), *c = model_new(other_pool, "c", MODEL_SIZE);
    gpupool_bundle *b = model_new(pool, "b", MODEL_SIZE), *busy = model_new(other_pool, "x", MODEL_SIZE);
    struct waker waker;

    assert_ok(gpupool_bundle_wake(busy, 0));
    waker_start(&waker, a, b);
    WAIT_UNTIL(daemon_stats(daemon, test_device).waiting == 1);
    sleep_ms(300);

    uint64_t began = now_ns();
    gpupool_bundle *obstacle = sample_open(other_pool, "x");
    assert_ok(gpupool_bundle_sleep(busy));
    assert_ok(gpupool_bundle_wake(c, PATIENCE_MS));
    assert_true(now_ns() - began >= 100 * NS_PER_MS);

    assert_ok(gpupool_bundle_sleep(c));
    gpupool_bundle_close(obstacle);
    assert_ok(waker_finish(&waker));
    bundles_remove_all(pool);
}

ROLE(other_owner)
{
    sample_publish(test_connect(NULL), "b", MODEL_SIZE, 'b',
                   BUNDLE_OPTIONS(.flags = GPUPOOL_BUNDLE_SPILLABLE, .mode = 0644));
}

TEST_ON(ON_VMM | NEEDS_ROOT, a_wake_of_two_users_bundles_needs_each_quota_only_for_its_own)
{
    daemon_with("[users on gpus]\nmax_size = 4M\n");
    gpupool *pool = test_connect(NULL);

    child_finish(child_start("other_owner", &(struct process_options){.uid = UID_BOB}));
    gpupool_bundle *models[] = {model_new(pool, "a", MODEL_SIZE), model_open(pool, "~61002/b")};
    model_new(pool, "c", MODEL_SIZE);
    assert_ok(gpupool_bundle_spill(pool, "~61002/b"));
    assert_ok(gpupool_bundle_wake_all(models, 2, 0));
    assert_model(models[0]);
    assert_model(models[1]);
    bundles_remove_all(pool);
}

TEST_ON(ON_VMM, bundles_that_could_never_be_awake_together_are_refused_at_once)
{
    daemon_with(ROOM_FOR_ONE);
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *models[] = {model_new(pool, "a", MODEL_SIZE), model_new(pool, "b", MODEL_SIZE)};

    assert_status(gpupool_bundle_wake_all(models, 2, -1), GPUPOOL_E_NO_MEMORY);
    assert_error_mentions("it needs 8 MiB on cuda:0, where the pool's cap is 4 MiB");
    assert_ok(gpupool_bundle_wake(models[1], 0));
    assert_status(gpupool_bundle_wake(models[0], -1), GPUPOOL_E_NO_MEMORY);
    bundles_remove_all(pool);
}

TEST_ON(ON_VMM, a_wake_within_another_model_s_passes_whoever_waits_for_both)
{
    daemon_with(QUICK_TURNS ROOM_FOR_TWO);
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *large = model_new(test_connect(NULL), "l", 2 * MODEL_SIZE);
    gpupool_bundle *inner = model_new(pool, "b", MODEL_SIZE), *outer = model_new(pool, "a", MODEL_SIZE);
    struct waker waker;

    assert_ok(gpupool_bundle_wake(outer, 0));
    waker_start(&waker, large, NULL);
    WAIT_UNTIL(new_wakes_queue(outer) && new_wakes_queue(inner));
    model_use(inner);
    assert_ok(gpupool_bundle_sleep(outer));
    assert_ok(waker_finish(&waker));
    assert_model(large);
    bundles_remove_all(pool);
}

TEST_ON(ON_VMM, a_wake_within_another_model_s_gets_room_that_was_being_made_for_a_waiter)
{
    struct daemon *daemon = daemon_with(QUICK_TURNS ROOM_FOR_TWO);
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *large = model_new(test_connect(NULL), "l", 2 * MODEL_SIZE);
    gpupool_bundle *inner = model_new(pool, "b", MODEL_SIZE), *outer = model_new(pool, "a", MODEL_SIZE);
    struct waker waker;

    model_new(pool, "c", MODEL_SIZE);
    assert_loaded(pool, "ac");
    assert_ok(gpupool_bundle_wake(outer, 0));
    waker_start(&waker, large, NULL);
    WAIT_UNTIL(new_wakes_queue(outer));
    unsigned n_given_up = daemon_logged(daemon, "has not done with it");
    assert_ok(gpupool_bundle_wake(inner, PATIENCE_MS));
    assert_int_equal(daemon_logged(daemon, "has not done with it"), n_given_up);
    assert_ok(gpupool_bundle_sleep(inner));
    assert_ok(gpupool_bundle_sleep(outer));
    assert_ok(waker_finish(&waker));
    bundles_remove_all(pool);
}

TEST_ON(ON_VMM, a_block_that_waits_for_another_thread_s_wake_is_held_up_only_for_a_while)
{
    struct daemon *daemon = daemon_with(QUICK_TURNS ROOM_FOR_ONE);
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *other = model_new(test_connect(NULL), "b", MODEL_SIZE), *busy = model_new(pool, "a", MODEL_SIZE);
    struct waker waiter, helper;

    assert_ok(gpupool_bundle_wake(busy, 0));
    waker_start(&waiter, other, NULL);
    WAIT_UNTIL(new_wakes_queue(busy));
    waker_start(&helper, busy, NULL);
    assert_ok(waker_finish(&helper));
    assert_true(daemon_logged(daemon, "has not done with it") > 0);
    assert_ok(gpupool_bundle_sleep(busy));
    assert_ok(gpupool_bundle_sleep(busy));
    assert_ok(waker_finish(&waiter));
    bundles_remove_all(pool);
}

TEST_ON(ON_VMM, a_lease_that_waits_gets_a_busy_model_s_room_too)
{
    daemon_with(QUICK_TURNS ROOM_FOR_ONE);
    gpupool *pool = test_connect(NULL), *waiter = test_connect(&(gpupool_options){.alloc_timeout_ms = PATIENCE_MS});
    atomic_bool stop = false;
    struct server server = {.models = {model_new(pool, "a", MODEL_SIZE)}, .stop = &stop};

    MUST(pthread_create(&server.thread, NULL, serve, &server) == 0);
    WAIT_UNTIL(server.n_served > 0);
    void *memory = test_alloc(waiter, MODEL_SIZE, 1);
    assert_loaded(pool, "");
    stop = true;
    assert_ok(gpupool_free(waiter, memory));
    pthread_join(server.thread, NULL);
    bundles_remove_all(pool);
}

TEST_ON(ON_VMM, an_interrupt_ends_a_wake_and_leaves_nothing_waiting)
{
    struct daemon *daemon = daemon_with(QUICK_TURNS ROOM_FOR_ONE);
    gpupool *pool = test_connect(NULL), *waiter = test_connect(NULL);
    gpupool_bundle *other = model_new(waiter, "b", MODEL_SIZE), *busy = model_new(pool, "a", MODEL_SIZE);
    struct waker waker;

    assert_ok(gpupool_bundle_wake(busy, 0));
    waker_start(&waker, other, NULL);
    WAIT_UNTIL(new_wakes_queue(busy));
    gpupool_interrupt(waiter);
    assert_status(waker_finish(&waker), GPUPOOL_E_INTERRUPTED);
    assert_true(gpupool_bundle_is_asleep(other));
    WAIT_UNTIL(daemon_stats(daemon, test_device).waiting == 0);
    assert_false(new_wakes_queue(busy));
    bundles_remove_all(pool);
}

/* The sleeper was used a moment ago and took long to load, so a wake that can wait leaves it alone at first. */
TEST_ON(ON_VMM | NEEDS_FAKE, a_short_timeout_does_no_worse_than_none)
{
    struct daemon *daemon = daemon_with(ROOM_FOR_ONE);
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *models[] = {model_new(pool, "a", MODEL_SIZE), model_new(pool, "b", MODEL_SIZE)};

    fake_inject((struct fakecuda_fault){.pid = daemon->pid, .call = "cuMemcpyHtoDAsync", .delay_ms = 100});
    fake_inject((struct fakecuda_fault){.pid = daemon->pid, .call = "cuMemcpyDtoHAsync", .delay_ms = 100});
    for (int i = 0; i < 6; i++) {
        assert_ok(gpupool_bundle_wake(models[i % 2], 1));
        assert_ok(gpupool_bundle_sleep(models[i % 2]));
    }
    bundles_remove_all(pool);
}
