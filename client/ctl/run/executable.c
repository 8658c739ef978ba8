#include "client/ctl/run/executable.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    EXIT_CANNOT_RUN = 126,
    EXIT_NOT_FOUND = 127,
    FIRST_LINE_SIZE = 256, /* what the kernel reads of a script */
};

struct finding {
    int cause;                         /* an errno, or 0 */
    char interpreter[FIRST_LINE_SIZE]; /* if that is what cannot be run */
    bool needs_musl;
};

static int check_file(const char *path)
{
    struct stat file;

    if (stat(path, &file) != 0 || faccessat(AT_FDCWD, path, X_OK, AT_EACCESS) != 0)
        return errno;
    return S_ISREG(file.st_mode) ? 0 : EACCES;
}

/* Whether it is a program that names musl's loader. */
static bool needs_musl(const char *path)
{
    char loader[FIRST_LINE_SIZE] = "";
    ElfW(Ehdr) header;
    ElfW(Phdr) segment;
    int fd = open(path, O_RDONLY | O_CLOEXEC);

    if (fd < 0)
        return false;
    bool is_program = read(fd, &header, sizeof(header)) == sizeof(header) &&
                      memcmp(header.e_ident, ELFMAG, SELFMAG) == 0 && header.e_phentsize == sizeof(segment);
    for (size_t i = 0; is_program && i < header.e_phnum; i++)
        if (pread(fd, &segment, sizeof(segment), (off_t)(header.e_phoff + i * sizeof(segment))) != sizeof(segment) ||
            (segment.p_type == PT_INTERP && pread(fd, loader, sizeof(loader) - 1, (off_t)segment.p_offset) > 0))
            break;
    close(fd);
    return strstr(loader, "/ld-musl-") != NULL;
}

static struct finding check_program(const char *path)
{
    struct finding finding = {.cause = check_file(path)};
    char line[FIRST_LINE_SIZE] = "";
    FILE *file = finding.cause == 0 ? fopen(path, "re") : NULL;

    if (!file)
        return finding;
    /* A carriage return is a part of the name to the kernel, and so it is here. */
    if (fgets(line, sizeof(line), file) && strncmp(line, "#!", 2) == 0 &&
        sscanf(line + 2 + strspn(line + 2, " \t"), "%255[^ \t\n]", finding.interpreter) == 1)
        finding.cause = check_file(finding.interpreter);
    fclose(file);
    finding.needs_musl = finding.cause == 0 && needs_musl(*finding.interpreter ? finding.interpreter : path);
    return finding;
}

/* A file that cannot be run does not end the search, but it is the better reason if no other is found. */
static struct finding search_path(const char *name)
{
    const char *folders = getenv("PATH");
    struct finding best = {.cause = ENOENT};

    for (const char *folder = folders ? folders : "/bin:/usr/bin";; folder++) {
        int length = (int)strcspn(folder, ":");
        char path[PATH_MAX];
        if ((size_t)snprintf(path, sizeof(path), "%.*s%s%s", length, folder, length ? "/" : "", name) < sizeof(path)) {
            struct finding finding = check_program(path);
            if (finding.cause == 0)
                return finding;
            if (best.cause != EACCES && (finding.cause == EACCES || *finding.interpreter))
                best = finding;
        }
        folder += length;
        if (!*folder)
            return best;
    }
}

int executable_refuse(const char *name, int cause, int *exit_status, struct error *err)
{
    *exit_status = cause == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN;
    return error_set(err, GPUPOOL_E_SYSTEM, "cannot run \"%s\": %s", name, strerror(cause));
}

int executable_check(const char *name, int *exit_status, struct error *err)
{
    struct finding finding = !*name || strchr(name, '/') ? check_program(name) : search_path(name);

    if (finding.needs_musl)
        return error_set(err, GPUPOOL_E_INVALID,
                         "\"%s\" runs on musl, and the library that counts a job's memory needs glibc, as NVIDIA's "
                         "driver does; start it without `gpupoolctl run`",
                         name);
    if (finding.cause == 0)
        return 0;
    int rc = executable_refuse(name, finding.cause, exit_status, err);
    return *finding.interpreter ? error_append(err, " (its interpreter, \"%s\")", finding.interpreter) : rc;
}
