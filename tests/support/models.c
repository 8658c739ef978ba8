#include "tests/support/models.h"

struct daemon *daemon_with(const char *config)
{
    return daemon_start(&(struct daemon_options){.config = config, .managed = true});
}

gpupool_bundle *model_new(gpupool *pool, const char *name, size_t size)
{
    gpupool_bundle *model = sample_draft(pool, name, size, (unsigned char)*name, SPILLABLE);

    assert_ok(gpupool_bundle_commit(model, NULL));
    assert_ok(gpupool_bundle_sleep(model));
    return model;
}

gpupool_bundle *model_open(gpupool *pool, const char *name)
{
    gpupool_bundle *model;

    assert_ok(gpupool_bundle_open(pool, name, BUNDLE_OPTIONS(.flags = GPUPOOL_BUNDLE_MAY_SLEEP), &model));
    assert_ok(gpupool_bundle_sleep(model));
    return model;
}

void assert_model(gpupool_bundle *model)
{
    assert_false(gpupool_bundle_is_asleep(model));
    assert_sample(model, (unsigned char)*gpupool_bundle_describe(model)->name);
}

void model_use(gpupool_bundle *model)
{
    assert_ok(gpupool_bundle_wake(model, 0));
    assert_model(model);
    assert_ok(gpupool_bundle_sleep(model));
}

struct letters models_loaded(gpupool *pool)
{
    gpupool_bundle_listing *listing;
    struct letters letters = {0};
    size_t n = 0;

    assert_ok(gpupool_bundle_list(pool, NULL, &listing));
    for (size_t i = 0; i < listing->count && n + 1 < sizeof(letters.chars); i++)
        if (listing->bundles[i]->state == GPUPOOL_BUNDLE_LOADED &&
            listing->bundles[i]->standing == GPUPOOL_BUNDLE_CURRENT)
            letters.chars[n++] = *listing->bundles[i]->name;
    gpupool_bundle_listing_free(listing);
    return letters;
}

gpupool_holder_state holder_state(gpupool *pool, const char *name, pid_t pid)
{
    gpupool_bundle_listing *listing;

    assert_ok(gpupool_bundle_list(pool, name, &listing));
    assert_int_equal(listing->count, 1);
    for (size_t i = 0; i < listing->bundles[0]->n_holders; i++) {
        gpupool_bundle_holder holder = listing->bundles[0]->holders[i];

        if (holder.pid == (uint32_t)pid) {
            gpupool_bundle_listing_free(listing);
            return holder.state;
        }
    }
    die("process %d does not hold bundle '%s'", pid, name);
}

static void *wake(void *arg)
{
    struct waker *waker = arg;

    waker->status = gpupool_bundle_wake_all(waker->models, waker->models[1] ? 2 : 1, -1);
    waker->is_done = true;
    return NULL;
}

void waker_start(struct waker *waker, gpupool_bundle *model, gpupool_bundle *second_or_null)
{
    *waker = (struct waker){.models = {model, second_or_null}};
    MUST(pthread_create(&waker->thread, NULL, wake, waker) == 0);
}

gpupool_status waker_finish(struct waker *waker)
{
    WAIT_UNTIL(waker->is_done);
    pthread_join(waker->thread, NULL);
    return waker->status;
}

ROLE(model_server)
{
    struct letters name;
    enum server_order order;

    RECEIVE(parent, name);
    gpupool_bundle *model = model_open(test_connect(NULL), name.chars);
    for (;;) {
        child_signal(parent);
        RECEIVE(parent, order);
        assert_ok(order == SERVER_WAKE ? gpupool_bundle_wake(model, -1) : gpupool_bundle_sleep(model));
        if (order == SERVER_WAKE)
            assert_model(model);
    }
}

struct child *server_start(const char *name)
{
    struct child *server = child_start("model_server", NULL);
    struct letters message = {0};

    snprintf(message.chars, sizeof(message.chars), "%s", name);
    SEND(server, message);
    child_await(server);
    return server;
}

void server_send(struct child *server, enum server_order order)
{
    SEND(server, order);
}

void server_do(struct child *server, enum server_order order)
{
    server_send(server, order);
    child_await(server);
}
