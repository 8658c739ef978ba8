#include "tests/support/child.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum {
    PARENT_SOCKET = 3
};

static struct role *roles;
static struct list children = {&children, &children};

void role_register(struct role *role)
{
    role->next = roles;
    roles = role;
}

static const struct role *role_find(const char *name)
{
    for (const struct role *role = roles; role; role = role->next)
        if (strcmp(role->name, name) == 0)
            return role;
    die("this program has no role \"%s\"", name);
}

void roles_dispatch(int argc, char **argv)
{
    if (argc != 3 || strcmp(argv[1], "--role") != 0)
        return;
    MUST(fcntl(PARENT_SOCKET, F_SETFD, FD_CLOEXEC) == 0);
    role_find(argv[2])->play(&(struct child){.pid = getppid(), .socket = PARENT_SOCKET, .role = "parent"});
    exit(0);
}

struct child *child_start(const char *role, const struct process_options *options)
{
    char program[PATH_SIZE] = "";
    struct child *child = calloc(1, sizeof(*child));
    int ends[2];

    MUST(child && readlink("/proc/self/exe", program, sizeof(program) - 1) > 0);
    MUST(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) == 0);
    child->role = role_find(role)->name;
    child->socket = ends[0];
    child->pid = process_start((const char *[]){program, "--role", role, NULL}, options,
                               (struct process_files){.fds = &ends[1], .n_fds = 1});
    close(ends[1]);
    list_append(&children, &child->link);
    return child;
}

void child_send(struct child *to, const void *message, size_t size)
{
    if (TEMP_FAILURE_RETRY(send(to->socket, message, size, MSG_NOSIGNAL)) != (ssize_t)size)
        die("cannot send to the %s: %s", to->role, strerror(errno));
}

static bool is_readable(int fd, int timeout_ms)
{
    return TEMP_FAILURE_RETRY(poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, timeout_ms)) == 1;
}

void child_receive(struct child *from, void *message, size_t size)
{
    /* A child waits for good, as it ends with its parent. */
    bool is_child = from->link.next != NULL;

    if (!is_readable(from->socket, is_child ? PATIENCE_MS : -1))
        die("waited %d s in vain for a message from the %s", PATIENCE_MS / 1000, from->role);
    ssize_t got = recv(from->socket, message, size, MSG_TRUNC);
    if (got <= 0)
        die("the %s ended without sending the message that was awaited", from->role);
    if ((size_t)got != size)
        die("the %s sent %zd bytes where %zu were expected", from->role, got, size);
}

void child_signal(struct child *to)
{
    child_send(to, "!", 1);
}

void child_await(struct child *from)
{
    char signal = 0;

    RECEIVE(from, signal);
}

bool child_has_spoken(struct child *from)
{
    return is_readable(from->socket, 0);
}

void child_linger(void)
{
    for (;;)
        pause();
}

int child_wait(struct child *child)
{
    int status = process_wait(child->pid);

    close(child->socket);
    list_remove(&child->link);
    free(child);
    return status;
}

void child_finish(struct child *child)
{
    const char *role = child->role;
    int status = child_wait(child);

    if (status != 0)
        die("the %s ended with status %d", role, status);
}

void child_kill(struct child *child)
{
    const char *role = child->role;

    MUST(kill(child->pid, SIGKILL) == 0);
    int status = child_wait(child);
    if (status != 0 && status != 128 + SIGKILL)
        die("the %s had ended with status %d", role, status);
}

void children_kill(void)
{
    list_for_each_safe(struct child, child, &children, link)
        child_kill(child);
}
