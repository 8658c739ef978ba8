#include "daemon/core/closer.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/list.h"
#include "common/thread.h"

enum {
    THREADS_PER_LANE = 8, /* as many stay while idle, so that one busy user does not keep starting threads */
    MAX_BACKLOG = 256,
    PATIENCE_NS = 100000,
};

/*
 * A user has one lane for the descriptors that it sent, and one for its sockets. The first can be kept short by taking
 * no more, but connections have to be accepted, so they must not queue behind files that hang.
 */
enum lane_kind {
    LANE_SENT,
    LANE_SOCKETS
};

/* Exists while it has chores. */
struct lane {
    struct list link;
    tenant_id user;
    enum lane_kind kind;
    size_t n_chores;     /* the first THREADS_PER_LANE of them are ready or running */
    struct list waiting; /* the rest */
};

struct chore {
    struct list link;
    struct lane *lane; /* NULL once it is done */
    int fd;
    bool is_skip;
};

struct skip {
    struct chore chore;
    tenant_id user;
    bool abandoned; /* the closer's thread closes the socket, and frees the skip */
    struct skipped result;
    size_t size;
    char buffer[];
};

static struct {
    pthread_mutex_t lock;
    pthread_cond_t has_ready;
    struct list lanes, ready;
    size_t n_ready, n_threads, n_idle;
} closer = {.lock = PTHREAD_MUTEX_INITIALIZER,
            .has_ready = PTHREAD_COND_INITIALIZER,
            .lanes = {&closer.lanes, &closer.lanes},
            .ready = {&closer.ready, &closer.ready}};

struct skipped skip_now(int socket, void *buffer, size_t size)
{
    struct msghdr message = {.msg_iov = &(struct iovec){buffer, size}, .msg_iovlen = 1};
    ssize_t got = recvmsg(socket, &message, MSG_DONTWAIT);

    return (struct skipped){.size = got < 0 ? -errno : got, .had_fds = got > 0 && (message.msg_flags & MSG_CTRUNC)};
}

/* ---- The threads ---- */

static void make_ready(struct chore *chore)
{
    list_append(&closer.ready, &chore->link);
    closer.n_ready++;
}

static void leave_lane(struct chore *chore)
{
    struct lane *lane = chore->lane;

    chore->lane = NULL;
    if (!list_is_empty(&lane->waiting))
        make_ready(list_pop(&lane->waiting, struct chore, link));
    if (--lane->n_chores == 0) {
        list_remove(&lane->link);
        free(lane);
    }
}

static void set_alarm(const timer_t *alarm, long period_ns)
{
    if (alarm)
        timer_settime(*alarm, 0, &(struct itimerspec){{.tv_nsec = period_ns}, {.tv_nsec = period_ns}}, NULL);
}

/* Called with the lock, which it gives up meanwhile. */
static void do_next_chore(const timer_t *alarm)
{
    struct chore *chore = list_pop(&closer.ready, struct chore, link);
    struct skip *skip = chore->is_skip ? container_of(chore, struct skip, chore) : NULL;

    closer.n_ready--;
    for (bool skipping = skip != NULL;; skipping = false) {
        pthread_mutex_unlock(&closer.lock);
        set_alarm(alarm, PATIENCE_NS);
        if (skipping)
            skip->result = skip_now(chore->fd, skip->buffer, skip->size);
        else
            close(chore->fd);
        set_alarm(alarm, 0);
        pthread_mutex_lock(&closer.lock);
        if (!skipping || !skip->abandoned)
            break;
    }
    leave_lane(chore);
    if (!skip || skip->abandoned)
        free(chore);
}

static void on_alarm(int signal)
{
    (void)signal;
}

/* A signal ends the wait of a lingering socket. The kernel goes on sending its data, as after any other close. */
static bool make_alarm(timer_t *out)
{
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SIGRTMIN};
    sigset_t only;

    event._sigev_un._tid = (pid_t)syscall(SYS_gettid);
    sigaction(SIGRTMIN, &(struct sigaction){.sa_handler = on_alarm, .sa_flags = SA_RESTART}, NULL);
    sigemptyset(&only);
    sigaddset(&only, SIGRTMIN);
    pthread_sigmask(SIG_UNBLOCK, &only, NULL);
    return timer_create(CLOCK_MONOTONIC, &event, out) == 0;
}

static void *work(void *arg)
{
    timer_t alarm;
    bool has_alarm = make_alarm(&alarm);

    (void)arg;
    pthread_mutex_lock(&closer.lock);
    while (closer.n_ready > 0 || closer.n_idle <= THREADS_PER_LANE) {
        if (closer.n_ready == 0) {
            pthread_cond_wait(&closer.has_ready, &closer.lock);
            continue;
        }
        closer.n_idle--;
        do_next_chore(has_alarm ? &alarm : NULL);
        closer.n_idle++;
    }
    closer.n_idle--;
    closer.n_threads--;
    pthread_mutex_unlock(&closer.lock);
    if (has_alarm)
        timer_delete(alarm);
    return NULL;
}

static void start_thread(void)
{
    struct error ignored;
    pthread_t thread;

    if (thread_start(&thread, "closer", work, NULL, &ignored) == 0) {
        pthread_detach(thread);
        closer.n_threads++;
        closer.n_idle++;
    }
}

/* ---- Handing over ---- */

static struct lane *find_lane(tenant_id user, enum lane_kind kind)
{
    list_for_each(struct lane, lane, &closer.lanes, link)
        if (lane->user == user && lane->kind == kind)
            return lane;
    return NULL;
}

static struct lane *get_lane(tenant_id user, enum lane_kind kind)
{
    struct lane *lane = find_lane(user, kind);

    if (lane || !(lane = malloc(sizeof(*lane))))
        return lane;
    *lane = (struct lane){.user = user, .kind = kind};
    list_init(&lane->waiting);
    list_append(&closer.lanes, &lane->link);
    return lane;
}

static void submit(struct chore *chore, struct lane *lane)
{
    chore->lane = lane;
    if (lane->n_chores++ >= THREADS_PER_LANE) {
        list_append(&lane->waiting, &chore->link);
        return;
    }
    make_ready(chore);
    if (closer.n_ready > closer.n_idle)
        start_thread();
}

/* False if there is no memory or no thread for it. */
static bool hand_over(struct chore *chore, tenant_id user, enum lane_kind kind)
{
    pthread_mutex_lock(&closer.lock);
    if (closer.n_threads == 0)
        start_thread();
    struct lane *lane = closer.n_threads > 0 ? get_lane(user, kind) : NULL;
    if (lane)
        submit(chore, lane);
    pthread_mutex_unlock(&closer.lock);
    pthread_cond_signal(&closer.has_ready);
    return lane != NULL;
}

static void close_in_lane(tenant_id user, enum lane_kind kind, int fd)
{
    int error = errno;
    struct chore *chore = malloc(sizeof(*chore));

    if (chore)
        *chore = (struct chore){.fd = fd};
    if (!chore || !hand_over(chore, user, kind)) {
        free(chore);
        close(fd);
    }
    errno = error;
}

void closer_close(tenant_id user, int fd)
{
    if (fd >= 0)
        close_in_lane(user, LANE_SENT, fd);
}

bool closer_is_behind(tenant_id user)
{
    pthread_mutex_lock(&closer.lock);
    const struct lane *lane = find_lane(user, LANE_SENT);
    bool behind = lane && lane->n_chores >= MAX_BACKLOG;
    pthread_mutex_unlock(&closer.lock);
    return behind;
}

void closer_hang_up(tenant_id user, int socket)
{
    int unread = 0;

    if (socket < 0)
        return;
    /* Nothing arrives after the shutdown, and descriptors travel only with bytes. */
    if (shutdown(socket, SHUT_RDWR) == 0 && ioctl(socket, FIONREAD, &unread) == 0 && unread == 0)
        close(socket);
    else
        close_in_lane(user, LANE_SOCKETS, socket);
}

struct skip *skip_start(tenant_id user, int socket, size_t size)
{
    struct skip *skip = malloc(sizeof(*skip) + size);

    if (!skip)
        return NULL;
    *skip = (struct skip){.chore = {.fd = socket, .is_skip = true}, .user = user, .size = size};
    if (!hand_over(&skip->chore, user, LANE_SOCKETS))
        skip->result = skip_now(socket, skip->buffer, size);
    return skip;
}

bool skip_finish(struct skip *skip, struct skipped *out)
{
    pthread_mutex_lock(&closer.lock);
    bool done = !skip->chore.lane;
    pthread_mutex_unlock(&closer.lock);

    if (done) {
        *out = skip->result;
        free(skip);
    }
    return done;
}

void skip_hang_up(struct skip *skip)
{
    shutdown(skip->chore.fd, SHUT_RDWR);
    pthread_mutex_lock(&closer.lock);
    bool done = !skip->chore.lane;
    skip->abandoned = true;
    pthread_mutex_unlock(&closer.lock);

    if (done) {
        closer_hang_up(skip->user, skip->chore.fd);
        free(skip);
    }
}
