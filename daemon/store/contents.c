#include "daemon/store/contents.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "daemon/core/closer.h"
#include "daemon/store/message.h"

void contents_init(struct contents *contents)
{
    list_init(&contents->all);
    contents->count = 0;
}

static void discard(struct contents *contents, struct stored *stored)
{
    struct stat file;

    /* A listening socket may hold connections with clients' descriptors in them, which can be slow to close. */
    if (fstat(stored->fd, &file) == 0 && S_ISSOCK(file.st_mode))
        closer_close(geteuid(), stored->fd);
    else
        close(stored->fd);
    list_remove(&stored->link);
    contents->count--;
    free(stored);
}

void contents_clear(struct contents *contents)
{
    list_for_each_safe(struct stored, stored, &contents->all, link)
        discard(contents, stored);
}

static int add(struct contents *contents, const char *name, int fd)
{
    struct stored *stored = malloc(sizeof(*stored) + strlen(name) + 1);

    if (!stored) {
        close(fd);
        return ENOMEM;
    }
    stored->fd = fd;
    memcpy(stored->name, name, strlen(name) + 1);
    list_append(&contents->all, &stored->link);
    contents->count++;
    return 0;
}

void contents_remove_last(struct contents *contents)
{
    discard(contents, container_of(contents->all.prev, struct stored, link));
}

int contents_apply(struct contents *contents, const char *text, int fd)
{
    char name[STORE_MESSAGE_SIZE];
    bool named = store_message_find(text, "FDNAME", name);

    if (named && fd >= 0 && store_message_find(text, "FDSTORE", NULL))
        return add(contents, name, fd);
    if (fd >= 0)
        close(fd);
    if (named && store_message_find(text, "FDSTOREREMOVE", NULL))
        list_for_each_safe(struct stored, stored, &contents->all, link)
            if (strcmp(stored->name, name) == 0)
                discard(contents, stored);
    return 0;
}
