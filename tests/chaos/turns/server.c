#include "tests/chaos/turns/server.h"

#include <gpupool/binding.h>
#include <pthread.h>

#include "tests/chaos/turns/model.h"

enum {
    MAX_THREADS = 3,
    MAX_HELD = 2,
};

static const struct plan {
    unsigned n_threads, n_models, models[MAX_HELD];
    bool is_busy;      /* each wake begins before the last has ended, so it sleeps only when it is made to */
    bool takes_leases; /* which need a model's room */
} plans[SERVERS] = {
    {3, 1, {0}},
    {1, 1, {0}, .takes_leases = true},
    {1, 1, {1}, .is_busy = true},
    {1, 1, {2}, .is_busy = true},
    {2, 2, {2, 3}},
    {1, 2, {3, 2}},
    {1, 1, {3}},
};

struct thread {
    pthread_t id;
    uint64_t random;
    void *stream;
    _Atomic uint64_t requests;
    /* Work that may still be queued. */
    unsigned checks_queued;
    atomic_uint checks_done;
    void *copy; /* GPU memory from the driver, outside the pool */
    bool has_copy;
    uint64_t copy_stamp;
};

static struct {
    unsigned slot;
    const struct plan *plan;
    gpupool *pool;
    struct model models[MAX_HELD];
    struct thread threads[MAX_THREADS];
} self;

struct figures *figures;

void figures_map(void)
{
    board_map();
    figures = shared_map("figures", sizeof(*figures));
}

static unsigned below(struct thread *thread, unsigned limit)
{
    return (unsigned)(random_next(&thread->random) % limit);
}

/* Makes the call until it succeeds. It may fail for want of a daemon or with a copy, but not for good. */
#define PERSIST(call)                                                                                                  \
    for (uint64_t began = now_ns(); !succeeded(call, began, #call);)                                                   \
    sleep_ms(1)

static bool succeeded(gpupool_status status, uint64_t began, const char *call)
{
    uint64_t waited = now_ns() - began, longest = figures->longest_wait_ns;

    if (status != GPUPOOL_OK && status != GPUPOOL_E_NO_DAEMON && status != GPUPOOL_E_DRIVER)
        die("server %u: %s gave %s: %s", self.slot, call, gpupool_status_name(status), gpupool_last_error());
    if (status != GPUPOOL_OK && waited > PATIENCE_MS * NS_PER_MS)
        die("HANG: server %u: %s still fails: %s", self.slot, call, gpupool_last_error());
    while (longest < waited && !atomic_compare_exchange_weak(&figures->longest_wait_ns, &longest, waited))
        continue;
    figures->tallies[SERVED_FAILED_MOVES] += status == GPUPOOL_E_DRIVER;
    return status == GPUPOOL_OK;
}

static void open_model(struct thread *thread, unsigned which)
{
    struct model *model = &self.models[which];
    uint32_t flags = below(thread, 2) ? GPUPOOL_BUNDLE_MAY_SLEEP : 0;

    PERSIST(model_open(self.pool, self.plan->models[which], flags, model));
    if (gpupool_bundle_is_asleep(model->bundle)) {
        assert_int_not_equal(flags, 0);
        figures->tallies[SERVED_OPENS_ASLEEP]++;
        return;
    }
    model_check(model, below(thread, MODEL_BLOCKS));
    PERSIST(gpupool_bundle_sleep(model->bundle));
}

static void finish_work(struct thread *thread)
{
    device_stream_sync(test_device, thread->stream);
    assert_int_equal(thread->checks_done, thread->checks_queued);
    if (thread->has_copy)
        stamp_check(test_device, thread->copy, BLOCK_SIZE, thread->copy_stamp, "a queued copy of a model's block");
    thread->has_copy = false;
}

/* Kernels over the blocks from a random one to the last, and perhaps a copy. */
static void use(struct thread *thread, const struct model *model)
{
    unsigned first = below(thread, MODEL_BLOCKS);

    for (unsigned block = first; block < MODEL_BLOCKS; block++, thread->checks_queued++)
        model_queue_check(model, block, thread->stream, &thread->checks_done);
    if (below(thread, 4) == 0)
        model_check(model, first);
    if (!thread->has_copy && below(thread, 2) == 0) {
        device_copy_async(test_device, thread->copy, model->addresses[first], BLOCK_SIZE, thread->stream);
        thread->has_copy = true;
        thread->copy_stamp = model->stamp + first;
    }
}

static void count_request(struct thread *thread, enum server_tally tally)
{
    uint64_t least = ++thread->requests;

    for (unsigned i = 0; i < self.plan->n_threads; i++)
        least = min_u64(least, self.threads[i].requests);
    figures->requests[self.slot] = least;
    figures->tallies[tally]++;
}

static void answer_request(struct thread *thread)
{
    unsigned n = 1 + (self.plan->n_models == 2 && below(thread, 4) == 0), first = below(thread, self.plan->n_models);
    struct model *models = &self.models[n == 2 ? 0 : first];
    gpupool_bundle *bundles[MAX_HELD];

    for (unsigned i = 0; i < n; i++)
        bundles[i] = models[i].bundle;
    PERSIST(gpupool_bundle_wake_all(bundles, n, PATIENCE_MS));
    for (unsigned i = 0; i < n; i++)
        use(thread, &models[i]);
    if (below(thread, 8) == 0) {
        sleep_ms(1); /* so that the daemon may ask for the memory in between */
        assert_ok(gpupool_bundle_wake(bundles[0], 0));
        assert_ok(gpupool_bundle_sleep(bundles[0]));
        use(thread, &models[0]);
        figures->tallies[SERVED_NESTED]++;
    }
    if (below(thread, 3) == 0)
        finish_work(thread);
    else
        figures->tallies[SERVED_LEFT_RUNNING]++;
    for (unsigned i = 0; i < n; i++)
        assert_ok(gpupool_bundle_sleep(bundles[i]));
    figures->tallies[SERVED_PAIRS] += n == 2;
    figures->tallies[SERVED_OLD_VERSIONS] += !gpupool_bundle_is_current(bundles[0]);
    count_request(thread, SERVED_REQUESTS);
}

/* What a lease writes would show in a model whose room it was given too early. */
static void take_lease(struct thread *thread)
{
    uint64_t stamp = random_next(&thread->random);
    void *memory;

    PERSIST(gpupool_alloc(self.pool, test_device, MODEL_NODE, &memory));
    stamp_write(test_device, memory, BLOCK_SIZE, stamp);
    sleep_ms(below(thread, 2));
    stamp_check(test_device, memory, BLOCK_SIZE, stamp, "a lease");
    assert_ok(gpupool_free(self.pool, memory));
    figures->tallies[SERVED_LEASES]++;
}

/* Only a server of one thread knows that its model is asleep, or may close it. */
static void spend_pause_alone(struct thread *thread)
{
    unsigned which = below(thread, self.plan->n_models);
    char byte;

    assert_status(gpupool_bundle_read(self.models[which].bundle, 0, 0, &byte, 1), GPUPOOL_E_ASLEEP);
    if (self.plan->takes_leases && below(thread, 4) == 0)
        take_lease(thread);
    if (below(thread, 32) == 0) {
        gpupool_bundle_close(self.models[which].bundle);
        open_model(thread, which);
    }
}

static void serve_with_pauses(struct thread *thread)
{
    while (!figures->is_ending) {
        answer_request(thread);
        if (self.plan->n_threads == 1)
            spend_pause_alone(thread);
        sleep_ms(below(thread, 3));
    }
}

/* As two tasks whose requests overlap. */
static void serve_without_pause(struct thread *thread)
{
    gpupool_bundle *bundle = self.models[0].bundle;
    gpupool_wake_options wake = {.struct_size = sizeof(wake), .owner = 1, .timeout_ms = PATIENCE_MS};

    PERSIST(gpupool_bundle_wake_for(&bundle, 1, &wake));
    while (!figures->is_ending) {
        uint64_t last_owner = wake.owner;

        use(thread, &self.models[0]);
        sleep_ms(1);
        if (below(thread, 4) == 0)
            finish_work(thread);
        wake.owner += 2;
        wake.flags = GPUPOOL_WAKE_AT_ONCE;
        gpupool_status status = gpupool_bundle_wake_for(&bundle, 1, &wake);
        assert_ok(gpupool_bundle_sleep_for(bundle, last_owner));
        if (status != GPUPOOL_OK) {
            assert_status(status, GPUPOOL_E_ASLEEP);
            figures->tallies[SERVED_FIRM_WAITS]++;
            wake.flags = 0;
            PERSIST(gpupool_bundle_wake_for(&bundle, 1, &wake));
        }
        count_request(thread, SERVED_BUSY_REQUESTS);
    }
    assert_ok(gpupool_bundle_sleep_for(bundle, wake.owner));
}

static void *serve(void *arg)
{
    int (*allocate)(void **, size_t) = device_driver_symbol("cuMemAlloc_v2");
    struct thread *thread = arg;

    device_make_current(test_device);
    assert_int_equal(allocate(&thread->copy, BLOCK_SIZE), 0);
    if (below(thread, 4) != 0)
        thread->stream = device_stream_create(test_device, DEVICE_STREAM_NON_BLOCKING);
    if (self.plan->is_busy)
        serve_without_pause(thread);
    else
        serve_with_pauses(thread);
    finish_work(thread);
    return NULL;
}

ROLE(server)
{
    struct orders orders;
    char label[16];

    RECEIVE(parent, orders);
    figures_map();
    self.slot = orders.slot;
    self.plan = &plans[orders.slot];
    for (unsigned i = 0; i < self.plan->n_threads; i++)
        self.threads[i].random = random_next(&orders.seed);
    device_make_current(test_device);
    model_load_kernel();

    snprintf(label, sizeof(label), "server %u", self.slot);
    gpupool_options options = {.struct_size = sizeof(options), .label = label, .alloc_timeout_ms = PATIENCE_MS};
    PERSIST(gpupool_connect(&options, &self.pool));
    for (unsigned i = 0; i < self.plan->n_models; i++)
        open_model(&self.threads[0], i);
    for (unsigned i = 0; i < self.plan->n_threads; i++)
        assert_int_equal(pthread_create(&self.threads[i].id, NULL, serve, &self.threads[i]), 0);
    for (unsigned i = 0; i < self.plan->n_threads; i++)
        assert_int_equal(pthread_join(self.threads[i].id, NULL), 0);
    gpupool_disconnect(self.pool);
}
