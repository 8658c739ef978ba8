#include "client/lib/upkeep.h"

#include <stdlib.h>

#include "client/lib/fence/barrier.h"
#include "client/lib/fence/deferral.h"
#include "client/lib/pool/free.h"
#include "client/lib/pool/reclaim.h"
#include "client/lib/ticket/attachment.h"
#include "client/lib/ticket/share.h"

#define SHORTEST_SWEEP_NS (5 * NS_PER_MS)
#define FIRST_POLL_NS NS_PER_MS
#define LAST_POLL_NS (64 * NS_PER_MS)
#define REPORT_DELAY_NS (50 * NS_PER_MS)
/* Enough for the short kernels before a free, and far less than the daemon waits for an answer. */
#define RECALL_PATIENCE_NS (20 * NS_PER_MS)

/* A sender that has gone may have left many tickets of one node, which should not each cost a mapping. */
#define ORPHAN_DELAY_NS (100 * NS_PER_MS)

/* The background thread's own. */
struct upkeep {
    uint64_t sweep_at, poll_at, report_at, orphans_at, poll_interval;
    bool has_offered; /* since the last recall */
    struct {
        uint64_t sequence; /* 0 while there is none to answer */
        uint64_t generation, deadline;
    } recall;
};

int upkeep_new(gpupool *pool, struct error *err)
{
    pool->upkeep = malloc(sizeof(*pool->upkeep));
    if (!pool->upkeep)
        return error_no_heap(err);
    *pool->upkeep = (struct upkeep){.sweep_at = NEVER, .poll_at = NEVER, .report_at = NEVER, .orphans_at = NEVER};
    return 0;
}

void upkeep_free(gpupool *pool)
{
    free(pool->upkeep);
}

static void hand_back(struct allocator *allocator, unsigned flags)
{
    attachments_hand_back(allocator, flags);
    allocator_hand_back(allocator, flags);
}

/* Of leases and attachments. The frees that are deferred are counted in the device. */
static uint64_t deferred_bytes(struct allocator *allocator)
{
    return allocator->gpu ? allocator_measure(allocator).deferred_bytes + attachments_deferred_bytes(allocator) : 0;
}

/* ---- In a call of the program's ---- */

/* Closing an IPC mapping waits for the GPU. A thread that is short of memory waits for that on the lock. */
static void hand_back_in_call(struct allocator *allocator, unsigned flags)
{
    pthread_mutex_lock(&allocator->refill_lock);
    hand_back(allocator, flags);
    pthread_mutex_unlock(&allocator->refill_lock);
}

int upkeep_trim(struct allocator *allocator, struct error *err)
{
    gpupool *pool = allocator->pool;

    allocator_notice_reset(allocator, NULL);
    /* A reference that this context holds to its own range has to end before the daemon can give the range back. */
    int rc = allocator_await_frees(allocator, 0, true, err);
    if (rc == 0)
        rc = shares_collect(pool, true, err);
    if (rc == 0)
        rc = allocator_await_frees(allocator, 0, true, err);
    if (rc == 0 && deferred_bytes(allocator) > 0 && (rc = barrier_check_capture(err)) == 0)
        rc = barrier_await_ahead(err);

    hand_back_in_call(allocator, rc == 0 ? RECLAIM_MAY_CLOSE : 0);
    /* What the background thread took first is not back until it has finished. */
    pthread_mutex_lock(&allocator->handing_back);
    pthread_mutex_unlock(&allocator->handing_back);
    if (allocator->gpu)
        session_ask_for(pool, &pool->wants_report);
    return rc;
}

static int trim_if_wanted(struct allocator *allocator, struct error *err)
{
    int rc = allocator->wanted && atomic_exchange(&allocator->wanted, false) ? upkeep_trim(allocator, err) : 0;

    if (rc == GPUPOOL_E_INTERRUPTED)
        allocator->pool->deferrals->due = allocator->wanted = true;
    return rc;
}

static int trim_wanted(gpupool *pool, struct error *err)
{
    int rc = 0;

    for_each_allocator(allocator, pool)
        rc = rc != 0 ? rc : trim_if_wanted(allocator, err);
    return rc;
}

static void hand_back_idle_deferred(struct allocator *allocator)
{
    struct error ignored;

    if (!allocator->has_idle_deferred || !atomic_exchange(&allocator->has_idle_deferred, false))
        return;
    hand_back_in_call(allocator, RECLAIM_IDLE_ONLY | RECLAIM_MAY_CLOSE);
    /* A lease that a deferred free has emptied may lack the fence for an earlier free on the default stream. */
    for_each_arena(arena, allocator)
        arena_fence_all(arena, false, &ignored);
    session_ask_for(allocator->pool, &allocator->pool->wants_sweep);
    session_ask_for(allocator->pool, &allocator->pool->wants_report);
}

int upkeep_synchronize(gpupool *pool, struct error *err)
{
    bool was_due = atomic_exchange(&pool->deferrals->due, false);
    int rc = deferrals_synchronize(pool, err);
    if (rc == GPUPOOL_E_INTERRUPTED && was_due)
        pool->deferrals->due = true;
    if (rc != 0)
        return rc;
    for_each_allocator(allocator, pool)
        hand_back_idle_deferred(allocator);
    return trim_wanted(pool, err);
}

void upkeep_after_wait(struct allocator *allocator)
{
    struct error ignored;

    hand_back_idle_deferred(allocator);
    trim_if_wanted(allocator, &ignored);
}

int upkeep_catch_up(gpupool *pool, struct error *err)
{
    struct error ignored;

    if (!deferrals_are_due(pool) || barrier_check_capture(&ignored) != 0)
        return 0;
    if (deferrals_can_run(pool))
        return upkeep_synchronize(pool, err);
    pool->deferrals->due = false;
    return trim_wanted(pool, err);
}

/* ---- On the background thread ---- */

static void hand_back_in_background(struct allocator *allocator, unsigned flags)
{
    pthread_mutex_lock(&allocator->handing_back);
    hand_back(allocator, flags);
    pthread_mutex_unlock(&allocator->handing_back);
}

/* Tells the program of the first failure in a row. Says whether the driver answered. */
static bool poll_allocator(struct allocator *allocator)
{
    struct error err;

    allocator_notice_reset(allocator, NULL);
    bool failed = allocator_poll(allocator, &err) != 0;
    if (failed && !allocator->failure_told && !gpu_process_is_exiting()) {
        error_append(&err, "; so idle memory on GPU %d cannot be handed back", allocator->device->ordinal);
        context_notify(allocator->pool,
                       (gpupool_event){.type = GPUPOOL_EVENT_ERROR, .status = err.status, .message = err.text});
    }
    allocator->failure_told = failed;
    return !failed;
}

/* Tells the daemon how much waits for the program's next call, wherever that has changed. As a timer's work, it is
 * never left unfinished. */
static bool report(gpupool *pool)
{
    for (struct device *device = NULL; (device = device_after(pool, device));) {
        Wire__Request request = WIRE__REQUEST__INIT;
        Wire__Deferred deferred = WIRE__DEFERRED__INIT;
        int64_t counted = device->deferred_bytes;

        deferred.bytes = counted > 0 ? (uint64_t)counted : 0;
        for_each_allocator(allocator, pool)
            deferred.bytes += allocator->device == device ? deferred_bytes(allocator) : 0;
        if (deferred.bytes == device->reported_bytes)
            continue;
        device->reported_bytes = deferred.bytes;
        deferred.device = uuid_to_wire(&device->uuid);
        request.body_case = WIRE__REQUEST__BODY_DEFERRED;
        request.deferred = &deferred;
        rpc_post(pool, &request, rpc_session(pool).generation);
    }
    return false;
}

/* Hands back what has not been used since the last sweep. Says whether another sweep could find something. */
static bool sweep(gpupool *pool)
{
    bool more = false;

    for_each_allocator(allocator, pool) {
        poll_allocator(allocator);
        hand_back_in_background(allocator, RECLAIM_IDLE_ONLY);
        allocator->has_idle_deferred = deferred_bytes(allocator) > 0;

        /* A busy program keeps the sweeps going too, so that its frees need not start them again. */
        struct allocator_usage usage = allocator_measure(allocator);
        more |= usage.awaits_gpu || usage.awaits_children;
        more |= allocator_start_period(allocator);
        more |= attachments_start_period(allocator);
    }
    report(pool);
    return more;
}

/* Says whether waiters are left. It comes less and less often while none of them ends. */
static bool poll_waiters(gpupool *pool)
{
    bool ended = false, more = false;

    for_each_allocator(allocator, pool) {
        for_each_arena(arena, allocator) {
            uint64_t before = arena->timeline.n_waiters_run;
            struct error ignored;

            if (!timeline_has_waiters(&arena->timeline) || timeline_poll(&arena->timeline, &ignored) != 0)
                continue;
            ended |= arena->timeline.n_waiters_run != before;
            more |= timeline_has_waiters(&arena->timeline);
        }
    }
    uint64_t *interval = &pool->upkeep->poll_interval;
    *interval = ended || !more ? 0 : min_u64(2 * *interval + FIRST_POLL_NS, LAST_POLL_NS);
    return more || ended;
}

/* The daemon asks those who have made an offer first, so that it need not wake every client for each new lease. */
static void offer(gpupool *pool)
{
    Wire__Request request = WIRE__REQUEST__INIT;
    Wire__Empty empty = WIRE__EMPTY__INIT;

    if (!pool->wants_offer || pool->upkeep->has_offered)
        return;
    pool->upkeep->has_offered = true;
    request.body_case = WIRE__REQUEST__BODY_OFFER;
    request.offer = &empty;
    rpc_post(pool, &request, rpc_session(pool).generation);
}

static bool is_recalled(struct allocator *allocator, const Wire__Recall *recall)
{
    struct uuid device;

    if (!recall->all_devices &&
        !(uuid_from_wire(recall->device, &device) && uuid_equal(&device, &allocator->device->uuid)))
        return false;
    if (!recall->gentle)
        return true;
    poll_allocator(allocator);
    struct allocator_usage usage = allocator_measure(allocator);
    return 2 * usage.empty_bytes >= usage.leased_bytes;
}

static void begin_recall(gpupool *pool, const Wire__Recall *recall)
{
    struct upkeep *upkeep = pool->upkeep;
    struct error ignored;

    if (upkeep->recall.sequence == 0)
        upkeep->recall.deadline = now_ns() + RECALL_PATIENCE_NS;
    upkeep->recall.sequence = recall->sequence;
    upkeep->recall.generation = rpc_session(pool).generation;
    pool->wants_offer = upkeep->has_offered = false;
    shares_collect(pool, true, &ignored);
    for_each_allocator(allocator, pool) {
        allocator_prune(allocator);
        if (!is_recalled(allocator, recall))
            continue;
        if (recall->yield)
            allocator_yield(allocator);
        allocator->recalled = true;
        poll_allocator(allocator);
        /* Somebody needs the memory, which is worth a barrier in the program's next call. */
        if (!recall->gentle && allocator->gpu && (pool->deferrals->count > 0 || deferred_bytes(allocator) > 0))
            pool->deferrals->due = allocator->wanted = true;
    }
}

/* Hands back what it can, and answers unless the GPU may be about to pass more. Returns when to go on, or NEVER. */
static uint64_t continue_recall(gpupool *pool)
{
    struct upkeep *upkeep = pool->upkeep;
    Wire__Request request = WIRE__REQUEST__INIT;
    Wire__Recalled recalled = WIRE__RECALLED__INIT;
    bool hopeful = false;

    if (upkeep->recall.sequence == 0)
        return NEVER;
    for_each_allocator(allocator, pool) {
        if (!allocator->recalled)
            continue;
        /* Measured first, so that a lease which another thread sees pass meanwhile is not missed. */
        hopeful |= poll_allocator(allocator) && allocator_measure(allocator).awaits_gpu;
        hand_back_in_background(allocator, 0);
    }
    if (hopeful && now_ns() < upkeep->recall.deadline)
        return now_ns() + FIRST_POLL_NS;

    for_each_allocator(allocator, pool)
        allocator->recalled = false;
    report(pool);
    recalled.sequence = upkeep->recall.sequence;
    request.body_case = WIRE__REQUEST__BODY_RECALLED;
    request.recalled = &recalled;
    rpc_post(pool, &request, upkeep->recall.generation);
    upkeep->recall.sequence = 0;
    return NEVER;
}

static void on_event(gpupool *pool, const Wire__Event *event)
{
    struct error ignored;

    if (event->body_case == WIRE__EVENT__BODY_UNSHARED)
        shares_collect(pool, false, &ignored);
    else if (event->body_case == WIRE__EVENT__BODY_RECALL)
        begin_recall(pool, event->recall);
    else if (event->body_case == WIRE__EVENT__BODY_ORPHANED)
        attachments_orphan(pool, event->orphaned);
    else if (event->body_case == WIRE__EVENT__BODY_LEASE_LOST)
        for_each_allocator(allocator, pool)
            allocator_close_leases(allocator, 0, event->lease_lost);
}

static bool end_orphans(gpupool *pool)
{
    for_each_allocator(allocator, pool) {
        pthread_mutex_lock(&allocator->handing_back);
        attachments_end_orphans(allocator);
        pthread_mutex_unlock(&allocator->handing_back);
    }
    return false;
}

/* The flag is cleared before the work, so that whatever the work misses sets it again. Returns when it is next due. */
static uint64_t run_timer(gpupool *pool, atomic_bool *wanted, uint64_t *due, uint64_t interval,
                          bool (*work)(gpupool *pool))
{
    if (*due != NEVER && now_ns() >= *due) {
        *due = NEVER;
        *wanted = false;
        if (work(pool))
            *wanted = true;
    }
    if (*due == NEVER && *wanted)
        *due = now_ns() + interval;
    return *due;
}

static uint64_t on_tick(gpupool *pool, uint64_t now)
{
    struct upkeep *upkeep = pool->upkeep;
    /* What is unused for two sweeps goes, so nothing stays longer than the daemon allows. */
    uint64_t sweep_interval = max_u64(pool->idle_timeout_ns / 2, SHORTEST_SWEEP_NS);
    uint64_t poll_interval = upkeep->poll_interval + FIRST_POLL_NS;

    (void)now;
    uint64_t next = continue_recall(pool);
    offer(pool);
    next = min_u64(next, run_timer(pool, &pool->wants_poll, &upkeep->poll_at, poll_interval, poll_waiters));
    next = min_u64(next, run_timer(pool, &pool->wants_sweep, &upkeep->sweep_at, sweep_interval, sweep));
    next =
        min_u64(next, run_timer(pool, &pool->wants_orphans_ended, &upkeep->orphans_at, ORPHAN_DELAY_NS, end_orphans));
    return min_u64(next, run_timer(pool, &pool->wants_report, &upkeep->report_at, REPORT_DELAY_NS, report));
}

static void on_lost(gpupool *pool, uint64_t generation)
{
    pool->allocators->lost_generation = generation;
    for_each_allocator(allocator, pool)
        allocator_close_leases(allocator, generation, 0);
    shares_lose(pool, generation);
}

/* Empty leases of the old connection are of no use any more, and the new daemon counts them. */
static void on_reconnected(gpupool *pool, bool resumed)
{
    (void)resumed;
    for_each_allocator(allocator, pool) {
        poll_allocator(allocator);
        hand_back_in_background(allocator, 0);
    }
    for (struct device *device = NULL; (device = device_after(pool, device));)
        device->reported_bytes = 0;
    pool->upkeep->has_offered = false;
    report(pool);
}

const struct listener upkeep_listener = {
    .event = on_event,
    .tick = on_tick,
    .lost = on_lost,
    .reconnected = on_reconnected,
};
