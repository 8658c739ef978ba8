#include "client/preload/charge.h"

#include "client/preload/cache.h"
#include "client/preload/capture_mode.h"
#include "client/preload/pooled.h"
#include "common/text.h"

/* A charge is taken with this much to spare: an eighth of what is in use, within these bounds. */
#define SMALLEST_BATCH (32 * MIB)
#define LARGEST_BATCH (512 * MIB)

/* A restart is over by then. After that a process goes on without the daemon, within its share of the limit. */
#define RESTART_NS (2 * NS_PER_S)
/* A process that needs more than that share waits this long for a daemon, or for --wait if that is longer. */
#define ABSENCE_NS (30 * NS_PER_S)
/* A request beyond the limit is sent only for the daemon to explain it later, so a stopped one is not waited for. */
#define REFUSAL_NS NS_PER_S
#define NAP_NS (50 * NS_PER_MS)

/* The most that the driver may need for an allocation beyond its size, for page tables and a pool's next chunk. */
#define DRIVER_OVERHEAD(size) (64 * MIB + (size) / 64)

enum {
    MAX_DRIVER_TRIES = 3 /* without --wait */
};

enum answer {
    GRANTED,
    REFUSED,
    ASK_AGAIN
};

/* Says whether a signal's handler has cut it short. */
static bool nap(void)
{
    return nanosleep(&(struct timespec){.tv_nsec = NAP_NS}, NULL) < 0;
}

static uint64_t batch_of(const struct account *account)
{
    return min_u64(max_u64(account->page->used / 8, SMALLEST_BATCH), LARGEST_BATCH);
}

static uint64_t waited_ms(const struct attempt *attempt)
{
    return (now_ns() - attempt->began) / NS_PER_MS;
}

/* What is left of --wait. */
static int64_t timeout_ms(const struct attempt *attempt)
{
    int64_t wait_ms = job_setting()->wait_ms;

    return wait_ms < 0 ? -1 : (int64_t)excess((uint64_t)wait_ms, waited_ms(attempt));
}

static bool is_beyond_limit(const struct attempt *attempt)
{
    return attempt->account->page->used + attempt->bytes > attempt->account->page->limit;
}

struct patience {
    const struct attempt *attempt;
    uint64_t ends;
};

/* The limit in the page may be an old one until the daemon has read the request. */
static bool is_refusal_overdue(void *arg)
{
    struct patience *patience = arg;

    if (!is_beyond_limit(patience->attempt))
        patience->ends = now_ns() + REFUSAL_NS;
    return now_ns() >= patience->ends;
}

/* On success *counted says whether it got to use the charge, which another thread may have been quicker to. */
static int ask_daemon(const struct attempt *attempt, bool driver_refused, bool *counted, struct error *err)
{
    struct patience patience = {attempt, now_ns() + REFUSAL_NS};
    struct call call = {CALL_INIT, .should_cancel = is_refusal_overdue, .arg = &patience};
    Wire__JobRequest request = WIRE__JOB_REQUEST__INIT;
    Wire__Charge message = WIRE__CHARGE__INIT;
    gpupool *pool;

    int rc = job_connect(&pool, err);
    if (rc == 0)
        rc = account_open(attempt->account, pool, &message.account, err);
    if (rc != 0)
        return rc;
    message.min_size = attempt->bytes;
    message.size = attempt->bytes + batch_of(attempt->account);
    message.timeout_ms = timeout_ms(attempt);
    /* The daemon's refusal tells of the wait only if the request has a timeout, so one that has run out keeps 1 ms. */
    if (message.timeout_ms == 0 && job_setting()->wait_ms > 0)
        message.timeout_ms = 1;
    message.waited_ms = waited_ms(attempt);
    message.driver_refused = driver_refused;
    request.body_case = WIRE__JOB_REQUEST__BODY_CHARGE;
    request.charge = &message;
    rc = job_call(pool, &call, &request, err);
    if (rc != 0)
        return rc;
    *counted = account_try(attempt->account, attempt->bytes);
    rpc_release(pool, call.request.id, 0);
    call_end(&call);
    return 0;
}

/* The daemon tells `gpupoolctl run` of its own refusals. Here it cannot, and the program only knows "out of memory". */
static enum answer give_up(const struct error *why)
{
    static atomic_bool has_told;

    tell_once(&has_told, "the job was refused memory", why);
    return REFUSED;
}

static enum answer take_alone(const struct attempt *attempt, uint64_t most)
{
    struct account *account = attempt->account;
    uint64_t needed = account->page->used + attempt->bytes;

    if (needed > most)
        return REFUSED;
    account_allow_alone(account, min_u64(needed + batch_of(account), most));
    return account_try(account, attempt->bytes) ? GRANTED : ASK_AGAIN;
}

static enum answer refuse_for_limit(const struct attempt *attempt)
{
    const struct account_page *page = attempt->account->page;
    struct error why;

    error_format(&why, "this process uses %s of its limit of %s, and has asked for %s more",
                 size_text(page->used).chars, size_text(page->limit).chars, size_text(attempt->bytes).chars);
    return give_up(&why);
}

static enum answer do_without_daemon(const struct attempt *attempt, bool driver_refused, const struct error *why)
{
    /* Only the daemon can tell the job of a Ctrl-C. Without it, any signal may be one, and so ends --wait. */
    static _Atomic uint64_t signalled_at;
    uint64_t absence = daemon_absence_ns(), share = pooled_allowed_alone(attempt->account);
    bool may_wait = timeout_ms(attempt) != 0 && signalled_at + absence < now_ns();

    if (is_beyond_limit(attempt))
        return refuse_for_limit(attempt);
    if (driver_refused && !may_wait && absence >= RESTART_NS)
        return REFUSED;
    if (absence >= RESTART_NS && !driver_refused) {
        enum answer answer = take_alone(attempt, share);
        if (answer != REFUSED)
            return answer;
    }
    if (absence >= ABSENCE_NS && !may_wait)
        return give_up(why);
    if (nap())
        signalled_at = now_ns();
    return ASK_AGAIN;
}

/* A container has no limit but its tenant's, which only the daemon knows. */
static void warn_of_unserved_gpu(const struct error *why)
{
    static atomic_bool has_told;

    if (job_is_container())
        tell_once(&has_told, "the tenant's limit does not hold on this GPU", why);
}

static enum answer ask_once(const struct attempt *attempt, bool driver_refused)
{
    struct account *account = attempt->account;
    bool counted = false;
    struct error err;

    switch (ask_daemon(attempt, driver_refused, &counted, &err)) {
    case GPUPOOL_OK:
        return counted ? GRANTED : ASK_AGAIN;
    case GPUPOOL_E_NOT_FOUND: /* the daemon has restarted since the account was opened */
        return ASK_AGAIN;
    case GPUPOOL_E_NO_DAEMON:
        return do_without_daemon(attempt, driver_refused, &err);
    case GPUPOOL_E_NO_DEVICE:
        warn_of_unserved_gpu(&err);
        account->page->limit = job_limit(account->gpu_size);
        if (is_beyond_limit(attempt))
            return refuse_for_limit(attempt);
        return driver_refused ? REFUSED : take_alone(attempt, account->page->limit);
    case GPUPOOL_E_NO_MEMORY:
    case GPUPOOL_E_TIMEOUT:
    case GPUPOOL_E_INTERRUPTED:
        return REFUSED;
    case GPUPOOL_E_QUOTA:
        return job_context() ? REFUSED : give_up(&err);
    default:
        return give_up(&err);
    }
}

static bool charge(struct attempt *attempt, bool driver_refused)
{
    struct account *account = attempt->account;
    enum answer answer = ASK_AGAIN;

    if (attempt->began == 0)
        attempt->began = now_ns();
    caches_refresh();
    /* The driver would give a pool's spare memory to an allocation that needs it, so that must not be in the way. */
    if (driver_refused || account->page->used + attempt->bytes > account->page->allowed_alone)
        give_up_spare_memory(account, NULL);
    while (answer == ASK_AGAIN) {
        /* The room that the cache seemed to have may have gone since. */
        if (attempt->cache && !driver_refused)
            attempt->bytes = cache_shortfall(attempt->cache, attempt->size);
        answer = !driver_refused && account_try(account, attempt->bytes) ? GRANTED : ask_once(attempt, driver_refused);
        if (answer == REFUSED && give_up_spare_memory(account, NULL))
            answer = ASK_AGAIN;
    }
    return answer == GRANTED;
}

bool account_take(struct account *account, uint64_t bytes)
{
    return account_try(account, bytes) || charge(&(struct attempt){.account = account, .bytes = bytes}, false);
}

/* The driver has other reasons to be out of memory, such as a pool's own maximum. No room or wait would help those. */
static bool is_gpu_full(const struct attempt *attempt)
{
    size_t free_bytes, total;
    CUdevice device;

    if (REAL(cuCtxGetDevice)(&device) != CUDA_SUCCESS || device != attempt->account->device)
        return true;

    CUstreamCaptureMode mode = capture_mode_relax();
    CUresult result = REAL(cuMemGetInfo_v2)(&free_bytes, &total);
    capture_mode_restore(mode);
    return result != CUDA_SUCCESS || free_bytes < attempt->bytes + DRIVER_OVERHEAD(attempt->bytes);
}

/* The driver may refuse what it says is free, as it needs some for itself, so trying again must not be a busy loop. */
static bool may_try_again(struct attempt *attempt, bool *gpu_is_full)
{
    if (attempt->result != CUDA_ERROR_OUT_OF_MEMORY)
        return false;
    attempt->bytes = max_u64(attempt->bytes, attempt->size);
    *gpu_is_full = is_gpu_full(attempt);
    /* The memory may also have come free just after the refusal. */
    if (!*gpu_is_full)
        return ++attempt->n_refusals_with_room < MAX_DRIVER_TRIES;
    if (attempt->n_tries < MAX_DRIVER_TRIES)
        return attempt->bytes > 0;
    if (timeout_ms(attempt) == 0)
        return false;
    nap();
    return true;
}

bool attempt_next_slowly(struct attempt *attempt)
{
    bool gpu_is_full = false;

    if (attempt->n_tries > 0) {
        account_give_back(attempt->account, attempt->bytes);
        if (!may_try_again(attempt, &gpu_is_full))
            return false;
    }
    attempt->result = CUDA_ERROR_OUT_OF_MEMORY;
    attempt->n_tries++;
    return attempt->account && charge(attempt, gpu_is_full);
}
