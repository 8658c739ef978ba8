#include "client/ctl/run/reservation.h"

#include <poll.h>
#include <stdlib.h>
#include <sys/random.h>

#include "client/ctl/output.h"
#include "client/ctl/run/own_job.h"

enum {
    RETRY_MS = 50,        /* for a daemon that is away */
    RENEW_RETRY_MS = 500, /* for one that cannot renew a reservation yet */
    ANSWER_MS = 5000,     /* what a daemon may take beyond the time that it was given */
};

/* The reservation on one GPU. Until it is granted, its account is the main thread's, and then the background one's. */
struct part {
    struct chosen_gpu gpu; /* its `reserve` is under the lock, as a lower limit lowers it */
    uint64_t key;
    uint64_t account;    /* the hold, or 0 */
    uint64_t generation; /* of the connection that opened it */
};

static struct {
    pthread_mutex_t lock;
    struct part parts[MAX_GPUS];
    size_t n_parts, n_granted;
    size_t n_explained; /* the parts up to the last one whose wait has been printed */
} reservation = {.lock = PTHREAD_MUTEX_INITIALIZER};

static uint64_t bytes_of(const struct part *part)
{
    pthread_mutex_lock(&reservation.lock);
    uint64_t bytes = part->gpu.reserve;
    pthread_mutex_unlock(&reservation.lock);
    return bytes;
}

/* With the lock held. */
static void follow_limit(struct size_spec limit)
{
    for (size_t i = 0; i < reservation.n_parts; i++) {
        struct chosen_gpu *gpu = &reservation.parts[i].gpu;
        gpu->reserve = min_u64(gpu->reserve, size_spec_bytes(limit, gpu->size));
    }
}

/* The new account has the key of the old one, and so takes its place. */
static int open_account(gpupool *pool, struct part *part, uint64_t reserved, uint64_t deadline, struct error *err)
{
    struct call call = {CALL_INIT, .resumable = true, .now_or_never = true, .deadline = deadline};
    Wire__OpenAccount open = WIRE__OPEN_ACCOUNT__INIT;
    Wire__JobRequest request = WIRE__JOB_REQUEST__INIT;

    open.device = uuid_to_wire(&part->gpu.uuid);
    open.key = part->key;
    open.reserved = reserved;
    request.body_case = WIRE__JOB_REQUEST__BODY_OPEN;
    request.open = &open;
    int rc = rpc_call_job(pool, &call, &request, err);
    if (rc != 0)
        return rc;
    call_end(&call);
    if (part->account)
        rpc_release(pool, part->account, 0);
    part->account = call.request.id;
    part->generation = call.generation;
    return 0;
}

static uint64_t answer_deadline(uint64_t deadline)
{
    return deadline == NEVER ? NEVER : max_u64(deadline, now_ns()) + ANSWER_MS * NS_PER_MS;
}

static int ask(gpupool *pool, const struct part *part, uint64_t bytes, uint64_t deadline, struct error *err)
{
    struct call call = {CALL_INIT, .slow = true, .once = true, .deadline = answer_deadline(deadline)};
    Wire__Charge charge = WIRE__CHARGE__INIT;
    Wire__JobRequest request = WIRE__JOB_REQUEST__INIT;

    charge.account = part->account;
    charge.min_size = charge.size = bytes;
    charge.reserves = true;
    charge.timeout_ms = deadline == NEVER ? -1 : (int64_t)((excess(deadline, now_ns()) + NS_PER_MS - 1) / NS_PER_MS);
    request.body_case = WIRE__JOB_REQUEST__BODY_CHARGE;
    request.charge = &charge;
    int rc = rpc_call_job(pool, &call, &request, err);
    if (rc != 0)
        return rc;
    call_end(&call);
    rpc_release(pool, call.request.id, 0);
    return 0;
}

/* A lower limit makes the daemon refuse what is in line. The event that tells of it may come after the refusal. */
static bool has_been_lowered(gpupool *pool, const struct part *part, uint64_t asked)
{
    struct call call;
    const Wire__JobInfo *job = job_ask_about(pool, &call);

    if (job) {
        pthread_mutex_lock(&reservation.lock);
        follow_limit(size_spec_from_wire(job->max_size));
        pthread_mutex_unlock(&reservation.lock);
        call_end(&call);
    }
    return bytes_of(part) < asked;
}

static int take_part(gpupool *pool, struct part *part, uint64_t deadline, struct error *err)
{
    if (getrandom(&part->key, sizeof(part->key), 0) < 0)
        return error_errno(err, "cannot make a random key");
    for (;;) {
        uint64_t bytes = bytes_of(part);
        int rc = open_account(pool, part, 0, answer_deadline(deadline), err);
        bool is_open = rc == 0;
        if (is_open && bytes > 0)
            rc = ask(pool, part, bytes, deadline, err);
        if (rc == 0)
            return 0;
        /* A daemon that has come since the account was opened may not know it. */
        bool is_lost = rc == GPUPOOL_E_NO_DAEMON || (is_open && rpc_session(pool).generation != part->generation);
        if (is_lost ? now_ns() >= deadline : !has_been_lowered(pool, part, bytes)) {
            struct error cause = *err;
            return error_set(err, cause.status, "the job did not start: %s", cause.text);
        }
        if (is_lost)
            poll(NULL, 0, RETRY_MS);
    }
}

static int by_uuid(const void *left, const void *right)
{
    const struct part *a = left, *b = right;

    return memcmp(&a->gpu.uuid, &b->gpu.uuid, sizeof(a->gpu.uuid));
}

int reservation_take(gpupool *pool, const struct chosen_gpus *gpus, int64_t wait_ms, struct error *err)
{
    uint64_t began = now_ns(), deadline = deadline_after(wait_ms);
    bool has_waited = false;
    int rc = 0;

    pthread_mutex_lock(&reservation.lock);
    for (size_t i = 0; i < gpus->count; i++)
        if (gpus->each[i].reserve > 0)
            reservation.parts[reservation.n_parts++].gpu = gpus->each[i];
    /* Every job takes its GPUs in the same order, so no two can each hold what the other waits for. */
    qsort(reservation.parts, reservation.n_parts, sizeof(struct part), by_uuid);
    pthread_mutex_unlock(&reservation.lock);

    for (size_t i = 0; rc == 0 && i < reservation.n_parts; i++) {
        rc = take_part(pool, &reservation.parts[i], deadline, err);
        pthread_mutex_lock(&reservation.lock);
        reservation.n_granted += rc == 0;
        has_waited = reservation.n_explained > 0;
        pthread_mutex_unlock(&reservation.lock);
        session_wake(pool); /* the daemon may have restarted since its answer */
    }
    if (rc == 0 && has_waited)
        print_line(stderr, "gpupoolctl: the memory is reserved; starting after %s",
                   age_text((now_ns() - began) / NS_PER_MS).chars);
    return rc;
}

/* Once for each GPU. The event comes on another socket than the grant, and may be the later of the two. */
static void explain_wait(const char *reason)
{
    if (reservation.n_granted == reservation.n_parts || reservation.n_explained > reservation.n_granted)
        return;
    const struct chosen_gpu *gpu = &reservation.parts[reservation.n_granted].gpu;
    reservation.n_explained = reservation.n_granted + 1;
    print_line(stderr, "gpupoolctl: waiting for %s on %s: %s", size_text(gpu->reserve).chars, gpu->name.chars, reason);
}

static void on_event(gpupool *pool, const Wire__Event *event)
{
    (void)pool;
    if (event->body_case != WIRE__EVENT__BODY_JOB)
        return;
    pthread_mutex_lock(&reservation.lock);
    if (event->job->body_case == WIRE__JOB_EVENT__BODY_WAITING)
        explain_wait(event->job->waiting);
    else if (event->job->body_case == WIRE__JOB_EVENT__BODY_TERMS)
        follow_limit(size_spec_from_wire(event->job->terms->max_size));
    pthread_mutex_unlock(&reservation.lock);
}

/* A daemon without a store learns from this what its predecessor has granted. Each new connection ends in a tick. */
static uint64_t renew(gpupool *pool, uint64_t now)
{
    uint64_t generation = rpc_session(pool).generation, next = NEVER;
    struct error ignored;

    pthread_mutex_lock(&reservation.lock);
    size_t n_granted = reservation.n_granted;
    pthread_mutex_unlock(&reservation.lock);
    for (struct part *part = reservation.parts; generation != 0 && part < reservation.parts + n_granted; part++)
        if (part->generation != generation && open_account(pool, part, bytes_of(part), NEVER, &ignored) != 0)
            next = now + RENEW_RETRY_MS * NS_PER_MS;
    return next;
}

const struct listener reservation_listener = {.event = on_event, .tick = renew};
