#include "daemon/server/intake.h"

#include <errno.h>
#include <sys/socket.h>

void intake_init(struct intake *intake, tenant_id user, int socket)
{
    *intake = (struct intake){.user = user};
    /* Otherwise a read throws out-of-band bytes away, and with them descriptors that no peek has shown. */
    setsockopt(socket, SOL_SOCKET, SO_OOBINLINE, &(int){1}, sizeof(int));
}

void intake_close_fds(const struct intake *intake, const int *fds, unsigned n)
{
    for (unsigned i = 0; i < n; i++)
        closer_close(intake->user, fds[i]);
}

static void drop_seen_fds(struct intake *intake)
{
    intake_close_fds(intake, intake->seen.group.fds, intake->seen.group.n);
    intake->seen.group = (struct fd_group){0};
}

static enum link_result keep(struct intake *intake, struct link *link, struct skipped skipped, struct error *err)
{
    /* A peek that fills its buffer also shows the descriptors of later bytes. They will come again with those. */
    if (!skipped.had_fds)
        drop_seen_fds(intake);
    if (skipped.size < 0) {
        errno = (int)-skipped.size;
        error_errno(err, "cannot receive a message");
        return LINK_FAILED;
    }
    link_keep(link, (size_t)skipped.size, &intake->seen.group);
    return LINK_OK;
}

enum link_result intake_receive(struct intake *intake, struct link *link, struct error *err)
{
    struct glimpse *seen = &intake->seen;
    struct skipped skipped;

    if (intake->skip) {
        if (!skip_finish(intake->skip, &skipped))
            return LINK_PACED;
        intake->skip = NULL;
        return keep(intake, link, skipped, err);
    }

    bool take_fds = !closer_is_behind(intake->user);
    enum link_result result = link_peek(link, take_fds, seen, err);
    if (result != LINK_OK)
        return result;
    if (!seen->group.truncated)
        return keep(intake, link, skip_now(link->fd, seen->bytes, seen->size), err);
    if (take_fds && !(intake->skip = skip_start(intake->user, link->fd, seen->size)))
        return keep(intake, link, (struct skipped){.size = -ENOMEM}, err);
    return LINK_PACED;
}

void intake_close_link(struct intake *intake, struct link *link)
{
    if (intake->skip) {
        drop_seen_fds(intake);
        skip_hang_up(intake->skip);
        intake->skip = NULL;
    } else {
        closer_hang_up(intake->user, link->fd);
    }
    link->fd = -1;
    for (; link->n_groups > 0; link->n_groups--)
        intake_close_fds(intake, link->groups[link->n_groups - 1].fds, link->groups[link->n_groups - 1].n);
    link_close(link);
}
