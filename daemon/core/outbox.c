#include "daemon/core/outbox.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "daemon/core/core.h"
#include "daemon/log.h"
#include "daemon/send.h"
#include "daemon/store/connection.h"

enum {
    MAX_WAITING = 16384, /* steps, of about 1 KiB at most */
    STEPS_PER_TURN = 32,
    RETRY_MS = 100,
    MAX_TEXT = 512,
};

struct step {
    struct list link;
    int file; /* to write to; -1 for a message */
    off_t offset;
    int fd; /* that goes with the message, or -1. A step that waits has its own copy. */
    const void *bytes;
    size_t size;
};

struct outbox {
    struct store_connection *store; /* takes the place of the socket, if there is one */
    int socket;                     /* -1 if there is nobody to tell */
    struct sockaddr_un address;
    socklen_t address_size;
    bool connected;

    struct list steps, waiters;
    uint64_t n_queued, n_done; /* steps that had to wait, ever */
    unsigned n_fds, max_fds;
    bool owes_ping;
    struct event *writable, *retry; /* NULL without a loop */
};

/* ---- One step ---- */

/* These give 0 or an errno. Only a connected socket can be watched for room in its receiver's queue. */
static int send_message(struct outbox *outbox, const struct step *step)
{
    if (outbox->store)
        return store_connection_send(outbox->store, step->bytes, step->size, step->fd);
    if (outbox->socket < 0)
        return ENOENT;
    if (outbox->connected) {
        int error = send_with_fd(outbox->socket, step->bytes, step->size, step->fd);
        if (error != ECONNREFUSED)
            return error;
    }
    /* The first message, or systemd has closed its socket and may have made another. */
    outbox->connected = connect(outbox->socket, (struct sockaddr *)&outbox->address, outbox->address_size) == 0;
    return outbox->connected ? send_with_fd(outbox->socket, step->bytes, step->size, step->fd) : errno;
}

static int attempt(struct outbox *outbox, const struct step *step)
{
    if (step->file < 0)
        return send_message(outbox, step);
    ssize_t wrote = pwrite(step->file, step->bytes, step->size, step->offset);
    return wrote == (ssize_t)step->size ? 0 : wrote < 0 ? errno : ENOSPC;
}

static void wait_for_room(const struct outbox *outbox)
{
    send_await_room(outbox->store ? store_connection_socket(outbox->store) : outbox->socket);
}

static int explain(const struct step *step, int error, struct error *err)
{
    errno = error;
    if (step->file >= 0)
        return error_errno(err, "the daemon cannot write its restart record");
    return error_errno(err, "the daemon cannot %s its descriptor store",
                       step->fd >= 0 ? "hand a descriptor to" : "send a message to");
}

/* ---- The line ---- */

static bool is_idle(const struct outbox *outbox)
{
    return list_is_empty(&outbox->steps) && !outbox->owes_ping;
}

static void remove_first(struct outbox *outbox)
{
    struct step *step = list_pop(&outbox->steps, struct step, link);

    if (step->fd >= 0) {
        close(step->fd);
        outbox->n_fds--;
    }
    free(step);
    outbox->n_done++;
}

/* Gives 0, or the errno of a temporary failure. */
static int advance(struct outbox *outbox)
{
    static const char ping[] = "WATCHDOG=1";
    const struct step *step = outbox->owes_ping
                                  ? &(struct step){.file = -1, .fd = -1, .bytes = ping, .size = sizeof(ping) - 1}
                                  : list_first(&outbox->steps, struct step, link);
    int error = attempt(outbox, step);
    struct error err;

    if (send_failure_is_temporary(error))
        return error;
    if (error && (step->file >= 0 || step->fd >= 0)) {
        explain(step, error, &err);
        log_warning("%s", err.text);
    }
    if (outbox->owes_ping)
        outbox->owes_ping = false;
    else
        remove_first(outbox);
    while (!list_is_empty(&outbox->waiters) &&
           outbox_has_reached(outbox, list_first(&outbox->waiters, struct outbox_waiter, link)->position)) {
        struct outbox_waiter *waiter = list_pop(&outbox->waiters, struct outbox_waiter, link);
        waiter->reached(waiter);
    }
    return 0;
}

/* `error` is that of the last attempt. */
static void schedule(struct outbox *outbox, int error)
{
    if (outbox->retry && !is_idle(outbox) &&
        (error != EAGAIN || outbox->store || event_add(outbox->writable, NULL) < 0))
        timer_set(outbox->retry, error ? deadline_after(RETRY_MS) : 0);
}

static void take_turn(evutil_socket_t fd, short what, void *arg)
{
    struct outbox *outbox = arg;
    int error = 0;

    (void)fd, (void)what;
    for (int i = 0; i < STEPS_PER_TURN && error == 0 && !is_idle(outbox); i++)
        error = advance(outbox);
    schedule(outbox, error);
}

int outbox_flush(struct outbox *outbox, struct error *err)
{
    while (!is_idle(outbox)) {
        int error = advance(outbox);

        if (error == EAGAIN) {
            wait_for_room(outbox);
        } else if (error) {
            errno = error;
            return error_errno(err, "the daemon cannot bring its descriptor store up to date");
        }
    }
    return 0;
}

/* `error` is that of the attempt to do it at once, or 0 if there was none. */
static int enqueue(struct outbox *outbox, const struct step *step, int error, struct error *err)
{
    struct step *copy = malloc(sizeof(*copy) + step->size);

    if (!copy)
        return error_no_heap(err);
    *copy = *step;
    copy->bytes = memcpy(copy + 1, step->bytes, step->size);
    if (step->fd >= 0 && (copy->fd = fcntl(step->fd, F_DUPFD_CLOEXEC, 0)) < 0) {
        int rc = explain(step, errno, err);
        free(copy);
        return rc;
    }
    outbox->n_fds += step->fd >= 0;
    outbox->n_queued++;
    list_append(&outbox->steps, &copy->link);
    if (error)
        schedule(outbox, error);
    return 0;
}

static int add_or_refuse(struct outbox *outbox, const struct step *step, struct error *err)
{
    if (list_is_empty(&outbox->steps)) {
        int error = attempt(outbox, step);
        return error == 0 ? 0 : error == EAGAIN ? enqueue(outbox, step, error, err) : explain(step, error, err);
    }
    if (outbox->n_queued - outbox->n_done >= MAX_WAITING || (step->fd >= 0 && outbox->n_fds >= outbox->max_fds))
        return error_set(err, GPUPOOL_E_LIMIT,
                         "%s has stopped reading the daemon's messages, so this would not survive a restart of "
                         "the daemon; try again once %s",
                         outbox->store ? "the store program" : "systemd",
                         outbox->store ? "it runs" : "`systemctl status` answers");
    return enqueue(outbox, step, 0, err);
}

static void add_always(struct outbox *outbox, const struct step *step)
{
    struct error err;
    int error = 0;

    if (list_is_empty(&outbox->steps) && !send_failure_is_temporary(error = attempt(outbox, step)))
        return;
    /* Without memory for a place in the line, the only way to keep the order is to wait. */
    while (enqueue(outbox, step, error, &err) != 0) {
        if (outbox_flush(outbox, &err) != 0 || (error = attempt(outbox, step)) != EAGAIN) {
            if (error || !list_is_empty(&outbox->steps))
                log_warning("a message to the descriptor store, or a change to the restart record, is lost: %s",
                            err.text);
            return;
        }
        wait_for_room(outbox);
    }
}

int outbox_send_fd(struct outbox *outbox, const char *text, int fd, struct error *err)
{
    return add_or_refuse(outbox, &(struct step){.file = -1, .fd = fd, .bytes = text, .size = strlen(text)}, err);
}

int outbox_write(struct outbox *outbox, int file, off_t offset, const void *bytes, size_t size, struct error *err)
{
    return add_or_refuse(outbox, &(struct step){.file = file, .offset = offset, .fd = -1, .bytes = bytes, .size = size},
                         err);
}

void outbox_tell(struct outbox *outbox, const char *format, ...)
{
    char text[MAX_TEXT];
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    add_always(outbox, &(struct step){.file = -1, .fd = -1, .bytes = text, .size = strlen(text)});
}

static struct step zero_step(int file, off_t offset)
{
    static const uint32_t zero;

    return (struct step){.file = file, .offset = offset, .fd = -1, .bytes = &zero, .size = sizeof(zero)};
}

void outbox_write_zero(struct outbox *outbox, int file, off_t offset)
{
    const struct step zero = zero_step(file, offset);

    add_always(outbox, &zero);
}

void outbox_take_back(struct outbox *outbox, int file, off_t offset)
{
    const struct step zero = zero_step(file, offset);

    for (struct list *link = outbox->steps.prev; link != &outbox->steps; link = link->prev) {
        struct step *step = container_of(link, struct step, link);

        if (step->file == file && step->offset == offset) {
            memcpy(step + 1, zero.bytes, zero.size);
            return;
        }
    }
    if (attempt(outbox, &zero) != 0)
        add_always(outbox, &zero);
}

bool outbox_hasten(struct outbox *outbox)
{
    struct step *last = container_of(outbox->steps.prev, struct step, link);

    list_for_each(struct step, step, &outbox->steps, link)
        if (step != last && step->file == last->file && step->offset == last->offset)
            return false;
    if (attempt(outbox, last) != 0)
        return false;
    list_remove(&last->link);
    free(last);
    outbox->n_queued--;
    return true;
}

void outbox_ping(struct outbox *outbox)
{
    outbox->owes_ping = true;
    schedule(outbox, advance(outbox));
}

uint64_t outbox_position(const struct outbox *outbox)
{
    return outbox->n_queued;
}

bool outbox_has_reached(const struct outbox *outbox, uint64_t position)
{
    return outbox->n_done >= position;
}

void outbox_await(struct outbox *outbox, struct outbox_waiter *waiter)
{
    waiter->position = outbox->n_queued;
    if (outbox_has_reached(outbox, waiter->position))
        waiter->reached(waiter);
    else
        list_append(&outbox->waiters, &waiter->link);
}

/* ---- Coming and going ---- */

/* A path, or after an @ a name in the abstract namespace. */
static bool read_address(struct outbox *outbox)
{
    const char *name = getenv("NOTIFY_SOCKET");

    if (!name || (*name != '/' && *name != '@') || strlen(name) >= sizeof(outbox->address.sun_path))
        return false;
    outbox->address.sun_family = AF_UNIX;
    memcpy(outbox->address.sun_path, name, strlen(name));
    if (*name == '@')
        outbox->address.sun_path[0] = '\0';
    outbox->address_size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + strlen(name));
    return true;
}

int outbox_new(unsigned max_fds, struct outbox **out, struct error *err)
{
    struct outbox *outbox = malloc(sizeof(*outbox));

    if (!outbox)
        return error_no_heap(err);
    *outbox = (struct outbox){.socket = -1, .max_fds = max_fds};
    list_init(&outbox->steps);
    list_init(&outbox->waiters);
    if (read_address(outbox) && (outbox->socket = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)) < 0) {
        int rc = error_errno(err, "cannot make a socket for messages to systemd");
        outbox_free(outbox);
        return rc;
    }
    *out = outbox;
    return 0;
}

void outbox_use_store(struct outbox *outbox, struct store_connection *store)
{
    outbox->store = store;
}

int outbox_run_on(struct outbox *outbox, struct event_base *loop, struct error *err)
{
    outbox->writable = event_new(loop, outbox->socket, EV_WRITE, take_turn, outbox);
    outbox->retry = outbox->writable ? evtimer_new(loop, take_turn, outbox) : NULL;
    if (!outbox->retry)
        return error_no_heap(err);
    schedule(outbox, 0);
    return outbox->store ? store_connection_run_on(outbox->store, loop, outbox->retry, err) : 0;
}

void outbox_free(struct outbox *outbox)
{
    struct error err;

    if (!outbox)
        return;
    if (outbox_flush(outbox, &err) != 0)
        log_warning("%s", err.text);
    while (!list_is_empty(&outbox->steps))
        remove_first(outbox);
    if (outbox->writable)
        event_free(outbox->writable);
    timer_free(outbox->retry);
    if (outbox->socket >= 0)
        close(outbox->socket);
    free(outbox);
}
