/*
 * Notices a change of the config file, for --watch-config. It polls, since Kubernetes replaces a link above the file,
 * which a watch on the file would not report.
 */
#pragma once

#include <event2/event.h>
#include <stdbool.h>
#include <sys/stat.h>

#include "common/error.h"

struct config_watch {
    const char *path;
    struct stat seen; /* at the last look that found the file */
    bool is_changing;
    struct event *timer;
    void (*changed)(void *arg);
    void *arg;
};

/* Before the file is first read, so that no change is missed. Borrows the path. */
void config_watch_init(struct config_watch *watch, const char *path);

int config_watch_start(struct config_watch *watch, struct event_base *loop, void (*changed)(void *arg), void *arg,
                       struct error *err);
void config_watch_stop(struct config_watch *watch); /* accepts one that has not started */
