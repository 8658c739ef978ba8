#include "daemon/server/peer.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/proc.h"

enum {
    LINE_SIZE = 512
};

int peer_identify(int socket, struct peer *peer, struct error *err)
{
    struct ucred credentials;
    socklen_t size = sizeof(credentials);

    if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &credentials, &size) < 0)
        return error_errno(err, "the daemon cannot tell who has connected");
    *peer = (struct peer){.tenant = credentials.uid, .gid = credentials.gid, .pid = credentials.pid};

    size = 0;
    if (getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, NULL, &size) == 0)
        return 0;
    /* gVisor lacks this option. The list in /proc is no substitute, as it may have changed since the connect. */
    peer->groups_unknown = errno == ENOPROTOOPT;
    if (peer->groups_unknown) {
        /* Most versions of gVisor answer SO_PEERCRED with the caller's own identity. */
        if (peer->pid == getpid())
            *peer =
                (struct peer){.tenant = (tenant_id)-1, .gid = (gid_t)-1, .groups_unknown = true, .is_unknown = true};
        return 0;
    }
    if (errno != ERANGE || !(peer->groups = malloc(size)) ||
        getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, peer->groups, &size) < 0)
        return error_errno(err, "the daemon cannot tell the client's groups");
    peer->n_groups = size / sizeof(gid_t);
    return 0;
}

static int pass_credentials(int socket, int on)
{
    return setsockopt(socket, SOL_SOCKET, SO_PASSCRED, &on, sizeof(on));
}

int peer_identify_sender(int socket, struct peer *peer, struct error *err)
{
    /* There is room for the credentials alone, so the message's descriptors stay where they are. */
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(struct ucred))];
    struct msghdr message = {.msg_iov = &(struct iovec){&(char){0}, 1},
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = sizeof(control)};
    struct ucred credentials = {0};

    ssize_t got = pass_credentials(socket, true) < 0 ? -1 : recvmsg(socket, &message, MSG_PEEK | MSG_DONTWAIT);
    if (got < 0 || pass_credentials(socket, false) < 0)
        return error_errno(err, "the daemon cannot tell who has connected");
    /* It has hung up without a word, and nothing can follow. */
    if (got == 0)
        return 0;
    const struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    if (header && header->cmsg_level == SOL_SOCKET && header->cmsg_type == SCM_CREDENTIALS)
        memcpy(&credentials, CMSG_DATA(header), sizeof(credentials));
    /* gVisor names the thread that sent it. */
    credentials.pid = proc_process_of(credentials.pid);
    if (credentials.pid <= 0)
        return error_set(err, GPUPOOL_E_DENIED,
                         "this kernel does not tell the daemon which process has connected; upgrade the client's "
                         "library, and run both in one pid namespace");
    *peer = (struct peer){
        .tenant = credentials.uid, .gid = credentials.gid, .pid = credentials.pid, .groups_unknown = true};
    return 0;
}

int peer_assign_tenant(struct peer *peer, const struct core *core, const struct tenant *of_socket, struct error *err)
{
    const struct tenant *of_uid = tenant_find(core, peer->tenant);

    if (of_socket) {
        free(peer->groups);
        *peer = (struct peer){
            .tenant = of_socket->id, .gid = of_socket->id, .pid = peer->pid, .is_unknown = peer->is_unknown};
    } else if (of_uid && tenant_is_named(of_uid)) {
        return error_set(err, GPUPOOL_E_DENIED, "uid %u happens to be the id of a named tenant; rename that tenant",
                         peer->tenant);
    }
    return 0;
}

/* The first line of /proc/PID/NAME that `wanted` accepts, without its newline. Sets errno, to 0 if there is none. */
static bool read_proc_line(pid_t pid, const char *name, bool (*wanted)(const char *line), char out[LINE_SIZE])
{
    char path[64];
    bool found = false;

    snprintf(path, sizeof(path), "/proc/%d/%s", pid, name);
    FILE *file = fopen(path, "re");
    if (!file)
        return false;
    while (!found && fgets(out, LINE_SIZE, file))
        found = !wanted || wanted(out);
    fclose(file);
    out[found ? strcspn(out, "\n") : 0] = '\0';
    errno = 0;
    return found;
}

static bool is_pid_line(const char *line)
{
    return strncmp(line, "Pid:", strlen("Pid:")) == 0;
}

static bool read_fdinfo_line(int fd, bool (*wanted)(const char *line), char out[LINE_SIZE])
{
    char name[32];

    snprintf(name, sizeof(name), "fdinfo/%d", fd);
    return read_proc_line(getpid(), name, wanted, out);
}

static int open_pidfd(pid_t pid)
{
    return (int)syscall(SYS_pidfd_open, pid, 0);
}

/* As read_fdinfo_line(), of a pidfd that is opened for the purpose. */
static bool read_pidfd_line(pid_t pid, bool (*wanted)(const char *line), char out[LINE_SIZE])
{
    int pidfd = open_pidfd(pid);

    if (pidfd < 0)
        return false;
    bool found = read_fdinfo_line(pidfd, wanted, out);
    int error = errno;
    close(pidfd);
    errno = error;
    return found;
}

static bool kernel_hides_pid_of_pidfd(void)
{
    char line[LINE_SIZE];

    return !read_pidfd_line(getpid(), is_pid_line, line) && errno == 0;
}

/* If the client has died and its pid is in use again, this watches a stranger, which only keeps its memory longer. */
static int open_by_pid(const struct peer *peer, int *out, struct error *err)
{
    if (peer->pid == 0)
        return error_set(err, GPUPOOL_E_DENIED,
                         "the daemon has no pidfd of the client, and cannot see its process; run both in one pid "
                         "namespace, or let the client call pidfd_open");
    *out = proc_open_pidfd_or_folder(peer->pid);
    return *out < 0 ? error_errno(err, "the daemon cannot open the client's process") : 0;
}

int peer_open_process(const struct peer *peer, int *pidfd, int *out, struct error *err)
{
    char line[LINE_SIZE];

    if (!pidfd)
        return open_by_pid(peer, out, err);
    bool found = read_fdinfo_line(*pidfd, is_pid_line, line);
    if (!found && errno != 0)
        return error_errno(err, "the daemon cannot examine the client's pidfd");
    if (!found && kernel_hides_pid_of_pidfd())
        return open_by_pid(peer, out, err);
    if (!found || strtol(line + strlen("Pid:"), NULL, 10) != peer->pid)
        return error_set(err, GPUPOOL_E_PROTOCOL,
                         "a hello's first descriptor must be the pidfd of the process that connected");
    *out = *pidfd;
    *pidfd = -1;
    return 0;
}

static bool is_nspid_line(const char *line)
{
    return strncmp(line, "NSpid:", strlen("NSpid:")) == 0;
}

static bool is_root_mount(const char *line)
{
    char point[3] = "";

    return sscanf(line, "%*s %*s %*s %*s %2s", point) == 1 && strcmp(point, "/") == 0;
}

/* What tells a container from the machine. The links in /proc/PID/ns would say it better, but are not ours to read. */
struct surroundings {
    unsigned pid_depth;
    char uid_map[LINE_SIZE];
    char root_device[32], root_path[LINE_SIZE];
};

static bool read_surroundings(pid_t pid, struct surroundings *out)
{
    char line[LINE_SIZE];

    /* gVisor's status has no such line. If a pidfd has none either, a container cannot be ruled out. */
    if (!read_proc_line(pid, "status", is_nspid_line, line) &&
        (errno != 0 || !read_pidfd_line(pid, is_nspid_line, line)))
        return false;
    out->pid_depth = 0;
    for (const char *tab = line; (tab = strchr(tab, '\t')); tab++)
        out->pid_depth++;
    return read_proc_line(pid, "uid_map", NULL, out->uid_map) &&
           read_proc_line(pid, "mountinfo", is_root_mount, line) &&
           sscanf(line, "%*s %*s %31s %511s", out->root_device, out->root_path) == 2;
}

bool peer_is_admin(const struct peer *peer)
{
    static struct surroundings ours;
    static bool known;
    struct surroundings theirs;

    if (peer->pid == 0 || (peer->tenant != 0 && peer->tenant != geteuid()))
        return false;
    known = known || read_surroundings(getpid(), &ours);
    return known && read_surroundings(peer->pid, &theirs) && theirs.pid_depth == ours.pid_depth &&
           strcmp(theirs.uid_map, ours.uid_map) == 0 && strcmp(theirs.root_device, ours.root_device) == 0 &&
           strcmp(theirs.root_path, ours.root_path) == 0;
}

static bool is_systemd_cgroup(const char *line)
{
    return strncmp(line, "0::", strlen("0::")) == 0 || strstr(line, ":name=systemd:");
}

void peer_read_cgroup(const struct peer *peer, char out[SESSION_TEXT_SIZE])
{
    char line[LINE_SIZE];
    const char *path = read_proc_line(peer->pid, "cgroup", is_systemd_cgroup, line) ? strchr(line, '/') : NULL;

    snprintf(out, SESSION_TEXT_SIZE, "%s", path ? path : "");
}
