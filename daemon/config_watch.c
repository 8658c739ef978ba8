#include "daemon/config_watch.h"

#include "daemon/core/core.h"

static bool is_same(const struct stat *a, const struct stat *b)
{
    return a->st_ino == b->st_ino && a->st_size == b->st_size && a->st_ctim.tv_sec == b->st_ctim.tv_sec &&
           a->st_ctim.tv_nsec == b->st_ctim.tv_nsec;
}

static void look(evutil_socket_t fd, short what, void *arg)
{
    struct config_watch *watch = arg;
    bool was_changing = watch->is_changing;
    struct stat file;

    (void)fd, (void)what;
    /* It may be away for a moment as it is replaced. Without the default file, a reload would remove every tenant. */
    if (stat(watch->path, &file) < 0)
        return;
    watch->is_changing = !is_same(&file, &watch->seen);
    watch->seen = file;
    /* A file that is written in place is read only once it has come to rest. */
    if (was_changing && !watch->is_changing)
        watch->changed(watch->arg);
}

void config_watch_init(struct config_watch *watch, const char *path)
{
    *watch = (struct config_watch){.path = path};
    stat(path, &watch->seen);
}

int config_watch_start(struct config_watch *watch, struct event_base *loop, void (*changed)(void *arg), void *arg,
                       struct error *err)
{
    const struct timeval period = {.tv_usec = 250000};

    watch->changed = changed;
    watch->arg = arg;
    watch->timer = event_new(loop, -1, EV_PERSIST, look, watch);
    return watch->timer && event_add(watch->timer, &period) == 0 ? 0 : error_no_heap(err);
}

void config_watch_stop(struct config_watch *watch)
{
    timer_free(watch->timer);
    watch->timer = NULL;
}
