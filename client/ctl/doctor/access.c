#include <errno.h>
#include <grp.h>
#include <libgen.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/ctl/doctor/checks.h"
#include "client/ctl/tenants.h"

static bool is_listed_member(gid_t gid, const char *user)
{
    const struct group *group = getgrgid(gid);

    for (size_t i = 0; group && group->gr_mem[i]; i++)
        if (strcmp(group->gr_mem[i], user) == 0)
            return true;
    return false;
}

/* `needed` is the group's permission bit that would let us in. */
static void report_locked_out(struct report *report, const char *path, const struct stat *file, mode_t needed)
{
    struct text user = user_text(geteuid()), group = group_text(file->st_gid);
    char remedy[256];

    if (!(file->st_mode & needed) || file->st_gid == 0)
        snprintf(remedy, sizeof(remedy),
                 "give it to a group that you are in: socket_group and socket_mode in the "
                 "daemon's config, or SocketGroup= and SocketMode= in gpupoold.socket");
    else if (is_listed_member(file->st_gid, user.chars))
        snprintf(remedy, sizeof(remedy), "you joined %s after logging in: log in again, or run `newgrp %s`",
                 group.chars, group.chars);
    else
        snprintf(remedy, sizeof(remedy),
                 "run `sudo usermod -aG %s %s` and log in again; give a container `--group-add %u`", group.chars,
                 user.chars, file->st_gid);
    report_add((struct check){report, "group"}, VERDICT_FAILED, remedy,
               "%s may not use %s, which is %s:%s with mode %04o", user.chars, path, user_text(file->st_uid).chars,
               group.chars, file->st_mode & 07777);
}

/* The nearest folder that can be examined is the one that cannot be entered. */
static void report_closed_folder(struct report *report, const char *path)
{
    char *copy = must(strdup(path)), *folder = copy;
    struct stat file = {0};

    do
        folder = dirname(folder);
    while (stat(folder, &file) != 0 && strchr(folder + 1, '/'));
    report_locked_out(report, folder, &file, S_IXGRP);
    free(copy);
}

bool check_socket(struct report *report, const char *path)
{
    static const char choose[] = "name the daemon's socket with --socket or GPUPOOL_SOCKET";
    struct check check = {report, "socket"};
    struct sockaddr_un address;
    struct error err;
    struct stat file;

    if (socket_address(path, &address, &err) != 0) {
        report_add(check, VERDICT_FAILED, choose, "%s", err.text);
        return false;
    }
    if (stat(path, &file) != 0) {
        if (errno == EACCES)
            report_closed_folder(report, path);
        else
            report_add(check, VERDICT_FAILED,
                       "run `sudo systemctl start gpupoold`, or name a running daemon's socket with --socket or "
                       "GPUPOOL_SOCKET; a container needs the socket's folder mounted",
                       "%s: %s", path, strerror(errno));
        return false;
    }
    if (!S_ISSOCK(file.st_mode)) {
        report_add(check, VERDICT_FAILED, choose, "%s is not a socket", path);
        return false;
    }
    report_ok(check, "%s", path);

    if (eaccess(path, W_OK) != 0 && errno == EACCES) {
        report_locked_out(report, path, &file, S_IWGRP);
        return false;
    }
    check.name = "group";
    report_ok(check, "%s may use the socket, which is %s:%s with mode %04o", user_text(geteuid()).chars,
              user_text(file.st_uid).chars, group_text(file.st_gid).chars, file.st_mode & 07777);
    return true;
}
