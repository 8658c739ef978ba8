/* The allocator's start and end, and what the keeper does for it. */
#include <stdlib.h>
#include <unistd.h>

#include "client/lib/pool/allocator.h"

#define SHORTEST_SWEEP_NS (5 * NS_PER_MS)
#define KEEPER_PATIENCE_NS (200 * NS_PER_MS)
#define FIRST_POLL_NS NS_PER_MS
#define LAST_POLL_NS (64 * NS_PER_MS)

#define for_each_shelf(name, allocator)                                                                                \
    for (struct shelf *name = shelf_from(allocator, GPUPOOL_HOST); name;                                               \
         name = shelf_from(allocator, name->device->ordinal + 1))

static struct shelf *shelf_from(struct allocator *allocator, int device)
{
    struct shelf *shelf = NULL;

    for (int index = device - GPUPOOL_HOST; index < MAX_SHELVES && !shelf; index++)
        shelf = allocator->shelves[index];
    return shelf;
}

int allocator_shelf(struct allocator *allocator, int device, struct shelf **out, struct error *err)
{
    unsigned index = (unsigned)device - (unsigned)GPUPOOL_HOST;
    struct shelf *known = index < MAX_SHELVES ? allocator->shelves[index] : NULL;
    struct device *found;

    if (known) {
        *out = known;
        return 0;
    }
    int rc = device_by_ordinal(allocator->pool, device, &found, err);
    if (rc != 0)
        return rc;
    if (index >= MAX_SHELVES)
        return error_set(err, GPUPOOL_E_LIMIT, "only the first %d GPUs can be used; set CUDA_VISIBLE_DEVICES",
                         MAX_SHELVES - 1);

    struct shelf *fresh = shelf_new(allocator, found);
    if (!fresh)
        return error_no_heap(err);
    if (!atomic_compare_exchange_strong(&allocator->shelves[index], &known, fresh))
        shelf_free(fresh);
    *out = known ? known : fresh;
    return 0;
}

static int start(gpupool *pool, void **state, struct error *err)
{
    struct allocator *allocator = calloc(1, sizeof(*allocator));

    if (!allocator)
        return error_no_heap(err);
    allocator->pool = pool;
    allocator->cores = (unsigned)sysconf(_SC_NPROCESSORS_ONLN);
    allocator->sweep_at = allocator->poll_at = NEVER;
    directory_init(&allocator->directory);
    shares_init(&allocator->shares);
    opens_init(&allocator->opens);
    pthread_mutex_init(&allocator->reset_lock, NULL);
    *state = allocator;
    return 0;
}

static bool always(const struct lease *lease, uint64_t value)
{
    (void)lease;
    (void)value;
    return true;
}

static void stop(void *state)
{
    struct allocator *allocator = state;
    struct error ignored;
    struct list leases;

    for_each_shelf(shelf, allocator) {
        /* If there is no telling whether the work has stopped, nobody else may get these nodes. */
        unsigned flags = shelf->gpu && shelf->gpu->ops->context_sync(shelf->gpu, &ignored) != 0 ? RELEASE_TAINTED : 0;

        opens_forget(shelf);
        parking_collect(shelf, UINT64_MAX);
        attachments_end_unused(shelf, NEVER, flags);
        shares_forget(shelf);
        shelf_detach(shelf, always, 0, &leases);
        shelf_end_leases(shelf, &leases, flags);
    }
    for (size_t i = 0; i < MAX_SHELVES; i++)
        if (allocator->shelves[i])
            shelf_free(allocator->shelves[i]);
    opens_deinit(&allocator->opens);
    shares_deinit(&allocator->shares);
    directory_deinit(&allocator->directory);
    pthread_mutex_destroy(&allocator->reset_lock);
    free(allocator);
}

static bool find(void *state, const void *inside, gpupool_range *out)
{
    struct allocator *allocator = state;
    struct opened_info info = {0};
    struct place place;

    if (place_lock(&allocator->directory, (uintptr_t)inside, &place)) {
        place_unlock(&place);
        if (place.range.state != RANGE_PARKED)
            info = (struct opened_info){
                .address = place.range.address, .size = place.range.size, .shelf = place.arena->shelf};
    }
    if (!info.shelf && !opens_find(allocator, (uintptr_t)inside, &info))
        return false;
    out->base = pointer_to(info.address);
    out->size = info.size;
    out->device = info.shelf->device->ordinal;
    return true;
}

/* Tells the application of the first failure in a row. A capture is none: the next sweep tries again. */
static void hand_back(struct shelf *shelf, uint64_t epoch)
{
    struct error err;

    int rc = shelf_hand_back(shelf, epoch, &err);
    bool failed = rc == GPUPOOL_E_DRIVER && !gpu_process_is_exiting();
    if (failed && !shelf->sweep_failed) {
        error_append(&err, "; so idle memory on GPU %d cannot be handed back", shelf->device->ordinal);
        context_notify(shelf->allocator->pool,
                       (gpupool_event){.type = GPUPOOL_EVENT_ERROR, .status = err.status, .message = err.text});
    }
    shelf->sweep_failed = failed;
}

static bool is_recalled(struct shelf *shelf, const Wire__Recall *recall)
{
    struct uuid device;

    if (!recall->all_devices && !(uuid_from_wire(recall->device, &device) && uuid_equal(&device, &shelf->device->uuid)))
        return false;
    if (!recall->gentle)
        return true;
    parking_collect(shelf, 0);
    struct shelf_usage usage = shelf_measure(shelf, NEVER);
    return 2 * (usage.empty_bytes + parking_unfenced_bytes(&shelf->parking)) >= usage.leased_bytes;
}

static void answer_recall(struct allocator *allocator, const Wire__Recall *recall)
{
    Wire__Request request = WIRE__REQUEST__INIT;
    Wire__Recalled recalled = WIRE__RECALLED__INIT;
    uint64_t run = rpc_session(allocator->pool).run;

    shares_collect(allocator);
    for_each_shelf(shelf, allocator)
        if (is_recalled(shelf, recall))
            hand_back(shelf, NEVER);
    recalled.sequence = recall->sequence;
    request.body_case = WIRE__REQUEST__BODY_RECALLED;
    request.recalled = &recalled;
    rpc_post(allocator->pool, &request, run);
}

static void event(void *state, const Wire__Event *event)
{
    if (event->body_case == WIRE__EVENT__BODY_UNSHARED) {
        shares_unshared(state, event->unshared);
        shares_take_returns(state);
    } else if (event->body_case == WIRE__EVENT__BODY_RECALL) {
        answer_recall(state, event->recall);
    }
}

/* Hands back what has not been used since the last sweep. Says whether another sweep could find something. */
static bool sweep(struct allocator *allocator)
{
    bool more = false;

    for_each_shelf(shelf, allocator) {
        uint64_t epoch = shelf->swept_epoch;

        hand_back(shelf, epoch);
        shelf->swept_epoch = shelf_end_epoch(shelf);
        /* A busy program keeps the sweeps going, so that its frees need not start them again. */
        struct shelf_usage usage = shelf_measure(shelf, NEVER);
        more |= usage.empty_bytes > 0 || usage.freed_in > epoch || shelf->parking.n_parked > 0 ||
                attachments_any_unused(shelf, NEVER);
    }
    return more;
}

/* Says whether references are still parked. Polls less and less often while none of them ends. */
static bool poll_references(struct allocator *allocator)
{
    bool ended = false, more = false;

    for_each_shelf(shelf, allocator) {
        if (shelf->parking.n_references > 0) {
            shelf_notice_reset(shelf);
            ended |= parking_collect(shelf, 0);
        }
        more |= shelf->parking.n_references > 0;
    }
    allocator->poll_interval = ended || !more ? 0 : min_u64(2 * allocator->poll_interval + FIRST_POLL_NS, LAST_POLL_NS);
    return more || ended;
}

/* The flag is cleared before the work, so that whatever the work misses sets it again. */
static uint64_t run_duty(struct allocator *allocator, atomic_bool *wanted, uint64_t *due, uint64_t interval,
                         bool (*work)(struct allocator *allocator))
{
    if (*due != NEVER && now_ns() >= *due) {
        *due = NEVER;
        *wanted = false;
        if (work(allocator))
            *wanted = true;
    }
    if (*due == NEVER && *wanted)
        *due = now_ns() + interval;
    return *due;
}

static uint64_t tick(void *state, uint64_t now)
{
    struct allocator *allocator = state;
    /* What is unused for two sweeps goes, so nothing stays longer than the daemon allows. */
    uint64_t sweep_interval = max_u64(allocator->pool->idle_timeout_ns / 2, SHORTEST_SWEEP_NS);

    (void)now;
    allocator->ticks++;
    uint64_t poll_at = run_duty(allocator, &allocator->polling, &allocator->poll_at,
                                allocator->poll_interval + FIRST_POLL_NS, poll_references);
    return min_u64(poll_at, run_duty(allocator, &allocator->sweeping, &allocator->sweep_at, sweep_interval, sweep));
}

void allocator_await_keeper(struct allocator *allocator)
{
    uint64_t deadline = now_ns() + KEEPER_PATIENCE_NS;
    unsigned before = allocator->ticks;
    bool stopping;

    /* The first round may have looked for events already. */
    while (allocator->ticks - before < 2 && now_ns() < deadline && !keeper_is_caller(allocator->pool, &stopping)) {
        keeper_wake(allocator->pool);
        nap();
    }
}

static void lost(void *state, uint64_t run)
{
    struct allocator *allocator = state;

    allocator->lost_run = run;
    for_each_shelf(shelf, allocator)
        shelf_close_run(shelf, run);
    shares_lose_run(allocator, run);
}

/* Empty leases of the old run are of no use any more, and the new daemon counts them. */
static void reconnected(void *state, bool resumed)
{
    (void)resumed;
    for_each_shelf(shelf, (struct allocator *)state)
        hand_back(shelf, NEVER);
}

const struct part pool_part = {
    .start = start,
    .stop = stop,
    .find = find,
    .event = event,
    .tick = tick,
    .lost = lost,
    .reconnected = reconnected,
};
