#include "daemon/core/watch.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "common/socket_probe.h"
#include "daemon/core/closer.h"

enum {
    LOOK_MS = 200,
    GIVE_UP_MS = 1000, /* a sender asks for its stays first, and writes its message afterwards */
};

struct watch {
    struct map_link link; /* in core->watches; see identify() */
    struct core *core;
    tenant_id user;
    int fd;          /* a pipe's writing end, or a probe */
    uint32_t socket; /* see watch_spec */
    bool ending;     /* it is telling its users, and frees itself afterwards */
    uint64_t stored; /* its key in the ledger, or 0 */
    uint64_t last_unread;
    uint64_t last_harmless; /* when its descriptor last stood in nobody's way */
    struct list users;
    struct event *look;
    struct charge descriptor;
};

static void watch_free(struct watch *watch)
{
    map_remove(&watch->core->watches, &watch->link);
    if (watch->stored)
        ledger_drop_fd(watch->core->ledger, watch->stored);
    timer_free(watch->look);
    closer_close(watch->user, watch->fd);
    charge_refund(&watch->descriptor);
    free(watch);
}

void watch_leave(struct watch_user *user)
{
    struct watch *watch = user->watch;

    if (!watch)
        return;
    user->watch = NULL;
    list_remove(&user->link);
    if (list_is_empty(&watch->users) && !watch->ending)
        watch_free(watch);
}

static void end(struct watch *watch, enum watch_end how)
{
    watch->ending = true;
    list_for_each_safe(struct watch_user, user, &watch->users, link)
        user->ended(user, how);
    while (!list_is_empty(&watch->users))
        list_pop(&watch->users, struct watch_user, link)->watch = NULL;
    watch_free(watch);
}

struct sight {
    bool readers, unread;
};

/* In doubt there are readers. */
static struct sight look(struct watch *watch)
{
    struct socket_state state = {0};
    struct pollfd end = {.fd = watch->fd};
    struct sight sight;
    int count = 0;

    if (watch->socket) {
        sight.readers = socket_probe_ask(watch->fd, watch->socket, &state) != ENOENT;
        sight.unread = state.unread > 0;
    } else {
        sight.readers = poll(&end, 1, 0) <= 0 || !(end.revents & (POLLERR | POLLHUP));
        sight.unread = ioctl(watch->fd, FIONREAD, &count) == 0 && count > 0;
    }
    if (sight.unread)
        watch->last_unread = now_ns();
    return sight;
}

uint64_t watch_last_unread(struct watch *watch)
{
    look(watch);
    return watch->last_unread;
}

static bool has_other_writers(const struct watch *watch)
{
    if (flock(watch->fd, LOCK_EX | LOCK_NB) != 0)
        return errno == EWOULDBLOCK;
    flock(watch->fd, LOCK_UN);
    return false;
}

static void on_look(evutil_socket_t fd, short what, void *arg)
{
    struct watch *watch = arg;
    struct sight sight = look(watch);

    (void)fd, (void)what;
    if (!sight.readers)
        end(watch, sight.unread ? WATCH_UNREAD : WATCH_CLOSED);
    else if (watch->socket || sight.unread || has_other_writers(watch))
        watch->last_harmless = now_ns();
    else if (now_ns() - watch->last_harmless >= GIVE_UP_MS * NS_PER_MS)
        end(watch, WATCH_GAVE_UP);
}

/* A named pipe will not do, as a new reader may come at any time. */
static bool is_pipe_for_writing(int fd)
{
    struct statfs filesystem;

    /* The kind comes first, since fstatfs() on another file could block. */
    return fcntl(fd, F_GETPIPE_SZ) >= 0 && (fcntl(fd, F_GETFL) & O_ACCMODE) == O_WRONLY &&
           fstatfs(fd, &filesystem) == 0 && filesystem.f_type == PIPEFS_MAGIC;
}

/* Pipes and sockets draw their inode numbers from one counter of 32 bits. */
static int identify(int fd, const struct watch_spec *spec, uint64_t *key, struct error *err)
{
    struct stat status = {.st_ino = spec->socket};

    if (spec->socket ? !socket_probe_is_one(fd) : !is_pipe_for_writing(fd) || fstat(fd, &status) != 0)
        return error_set(err, GPUPOOL_E_INVALID,
                         "the descriptor is neither the writing end of an unnamed pipe, nor a probe for a socket");
    *key = (uint64_t)status.st_ino ^ (uint64_t)spec->tenant->id << 32;
    return 0;
}

static int watch_new(const struct watch_spec *spec, uint64_t key, int fd, struct watch **out, struct error *err)
{
    struct core *core = spec->tenant->core;
    struct watch *watch = malloc(sizeof(*watch));

    if (!watch)
        return error_no_heap(err);
    *watch = (struct watch){.core = core, .user = spec->tenant->id, .fd = -1, .socket = spec->socket};
    list_init(&watch->users);
    map_insert(&core->watches, &watch->link, key);

    int rc = 0;
    if (spec->restored)
        charge_force(&watch->descriptor, spec->tenant, RESOURCE_DESCRIPTORS, 1);
    else
        rc = charge_take(&watch->descriptor, spec->tenant, RESOURCE_DESCRIPTORS, 1, err);

    /* A pipe's writing end is readable only once its readers have gone. */
    watch->look =
        event_new(core->loop, spec->socket ? -1 : fd, EV_PERSIST | (spec->socket ? 0 : EV_READ), on_look, watch);
    if (rc == 0 && (!watch->look || event_add(watch->look, &(struct timeval){.tv_usec = LOOK_MS * 1000L}) < 0))
        rc = error_errno(err, "the daemon cannot watch the pipe");
    if (rc != 0) {
        watch_free(watch);
        return rc;
    }
    watch->fd = fd;
    *out = watch;
    return 0;
}

static void add_user(struct watch *watch, struct watch_user *user)
{
    watch->last_harmless = now_ns();
    user->watch = watch;
    list_append(&watch->users, &user->link);
}

int watch_join(struct watch_user *user, const struct watch_spec *spec, int *fd, struct error *err)
{
    uint64_t key;

    int rc = identify(*fd, spec, &key, err);
    if (rc != 0)
        return rc;
    struct watch *watch = map_get(&spec->tenant->core->watches, key, struct watch, link);
    if (!watch) {
        rc = watch_new(spec, key, *fd, &watch, err);
        if (rc != 0)
            return rc;
        *fd = -1;
    }
    add_user(watch, user);
    return 0;
}

int watch_store(struct watch *watch, uint64_t *key, uint32_t *socket, struct error *err)
{
    if (!watch->stored) {
        uint64_t fresh = core_new_id(watch->core);
        int rc = ledger_store_fd(watch->core->ledger, fresh, watch->fd, err);
        if (rc != 0)
            return rc;
        watch->stored = fresh;
    }
    *key = watch->stored;
    *socket = watch->socket;
    return 0;
}

void watch_rejoin(struct watch_user *user, const struct watch_spec *spec, uint64_t key)
{
    struct core *core = spec->tenant->core;
    struct error ignored;

    int fd = ledger_take_fd(core->ledger, key);
    if (fd < 0) {
        map_for_each(struct watch, watch, &core->watches, link)
            if (watch->stored == key)
                add_user(watch, user);
        return;
    }
    if (watch_join(user, spec, &fd, &ignored) == 0 && fd < 0) {
        user->watch->stored = key;
        return;
    }
    ledger_drop_fd(core->ledger, key);
    closer_close(spec->tenant->id, fd);
}
