#include "client/preload/membership.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <gpupool/binding.h>
#include <limits.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/lib/session/background.h"
#include "client/preload/account.h"
#include "client/preload/cache.h"
#include "client/preload/pooled.h"
#include "common/container.h"
#include "common/text.h"

_Atomic enum membership membership;
bool job_uses_pool;

static struct {
    struct job_setting setting;
    bool is_container;
    char label[HOST_NAME_MAX + 1]; /* of a container's job; otherwise empty, for the program's name */
    pthread_mutex_t connect_lock;
    gpupool *_Atomic pool;
    atomic_bool uses_cuda;
    _Atomic uint64_t absent_since; /* 0 while the daemon is there */
} self = {.connect_lock = PTHREAD_MUTEX_INITIALIZER};

static void in_child(void)
{
    if (self.uses_cuda)
        membership = MEMBERSHIP_FORKED;
    self.connect_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    self.pool = NULL;
}

/*
 * The processes of a container agree on their job through its host name. Another tenant's container may have that name
 * too, and a command could then name neither job. So the id also comes from the folder of the tenant's socket.
 */
static uint64_t id_of_container(const char *host_name)
{
    int fd = open(CONTAINER_SOCKET_FOLDER, O_PATH | O_CLOEXEC);
    char text[HOST_NAME_MAX + 32];
    struct stat folder = {0};

    if (fd >= 0) {
        fstat(fd, &folder);
        close(fd);
    }
    snprintf(text, sizeof(text), "%ju/%s", (uintmax_t)folder.st_ino, host_name);
    return text_hash(text) | 1;
}

/*
 * A process that has the library from a container's tools is in a job even without the variable, so that no process can
 * lose it by accident. That job has only the tenant's limit.
 */
static bool join_container(void)
{
    Dl_info library;

    if (!dladdr(&self, &library) || strcmp(library.dli_fname, CONTAINER_PRELOAD) != 0)
        return false;
    gethostname(self.label, sizeof(self.label));
    self.setting.terms =
        (struct job_terms){.id = id_of_container(self.label), .max_size = NO_SIZE_LIMIT, .started_ns = now_ns()};
    snprintf(self.setting.socket, sizeof(self.setting.socket), "%s", socket_path_or_default(NULL));
    self.is_container = true;
    return true;
}

static void read_environment(void)
{
    bool is_member =
        (job_read_environment(&self.setting) || join_container()) && pthread_atfork(NULL, NULL, in_child) == 0;

    job_uses_pool = is_member && self.setting.uses_pool;
    membership = is_member ? MEMBERSHIP_COUNTING : MEMBERSHIP_NONE;
}

enum membership membership_find(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, read_environment);
    return membership;
}

/* The program may clear its environment later. Another library's constructor may have called a hook already. */
__attribute__((constructor)) static void start(void)
{
    membership_find();
}

const struct job_setting *job_setting(void)
{
    return &self.setting;
}

bool job_is_container(void)
{
    return self.is_container;
}

gpupool *job_context(void)
{
    return self.pool;
}

uint64_t job_limit(uint64_t gpu_size)
{
    struct size_spec max_size = self.setting.terms.max_size;
    gpupool *pool = self.pool;

    if (pool) {
        pthread_mutex_lock(&pool->connection->lock);
        max_size = pool->job.max_size;
        pthread_mutex_unlock(&pool->connection->lock);
    }
    return min_u64(size_spec_bytes(max_size, gpu_size), gpu_size);
}

void membership_note_cuda_use(void)
{
    self.uses_cuda = true;
}

uint64_t daemon_absence_ns(void)
{
    uint64_t now = now_ns(), since = 0;

    return atomic_compare_exchange_strong(&self.absent_since, &since, now) ? 0 : excess(now, since);
}

void tell_once(atomic_bool *has_told, const char *what, const struct error *why)
{
    char text[sizeof(why->text)];

    if (!atomic_exchange(has_told, true))
        dprintf(fileno(stderr), "gpupool: %s: %s\n", what, text_printable(text, sizeof(text), why->text));
}

/* ---- On the background thread ---- */

static void on_event(gpupool *pool, const Wire__Event *event)
{
    (void)pool;
    if (event->body_case == WIRE__EVENT__BODY_RECALL)
        caches_refresh();
    else if (event->body_case == WIRE__EVENT__BODY_JOB)
        accounts_note_new_limit();
}

static uint64_t on_tick(gpupool *pool, uint64_t now)
{
    return min_u64(caches_poll(now), accounts_poll(pool, now));
}

static void on_lost(gpupool *pool, uint64_t generation)
{
    (void)generation;
    pooled_note_loss(pool);
    daemon_absence_ns();
}

static void on_reconnected(gpupool *pool, bool resumed)
{
    (void)resumed;
    self.absent_since = 0;
    accounts_reopen(pool);
}

static const struct listener listener = {
    .event = on_event, .tick = on_tick, .lost = on_lost, .reconnected = on_reconnected};

/* ---- Connecting ---- */

static int start_context(struct error *err)
{
    int64_t wait_ms = self.setting.wait_ms;
    gpupool_options options = {.struct_size = sizeof(options),
                               .socket_path = self.setting.socket,
                               .label = self.label,
                               .alloc_timeout_ms = wait_ms < 0 || wait_ms > INT_MAX ? -1 : (int)wait_ms};
    gpupool *pool = gpupool_context_new();

    if (!pool)
        return error_no_heap(err);
    pool->job = self.setting.terms;
    /* The accounts and caches that a forked child sees are its parent's. */
    pool->listener = is_counting() ? &listener : NULL;
    pool->sees_resets = true;
    gpu_borrow_contexts();
    if (gpupool_context_start(pool, &options) != GPUPOOL_OK) {
        *err = *thread_error();
        gpupool_disconnect(pool);
        return (int)err->status;
    }
    self.absent_since = 0;
    self.pool = pool;
    /* Something may have come up for the background thread while there was none. */
    session_wake(pool);
    return 0;
}

int job_connect(gpupool **out, struct error *err)
{
    int rc = 0;

    if (!self.pool) {
        pthread_mutex_lock(&self.connect_lock);
        rc = self.pool ? 0 : start_context(err);
        pthread_mutex_unlock(&self.connect_lock);
    }
    *out = self.pool;
    return rc;
}

int job_call(gpupool *pool, struct call *call, Wire__JobRequest *request, struct error *err)
{
    call->once = call->now_or_never = call->slow = true;
    return rpc_call_job(pool, call, request, err);
}
