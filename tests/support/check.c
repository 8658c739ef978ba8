#include "tests/support/check.h"

#include <errno.h>
#include <ftw.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static char own_folder[] = "/tmp/gpupool-test-XXXXXX";
static pid_t folder_owner;

__attribute__((format(printf, 1, 0))) static void say(const char *format, va_list arguments)
{
    (void)fflush(stdout);
    (void)vfprintf(stderr, format, arguments);
    (void)fputc('\n', stderr);
}

void die(const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    say(format, arguments);
    va_end(arguments);
    if (folder_owner == getpid())
        (void)fprintf(stderr, "the daemon's log is in %s\n", own_folder);
    _exit(1);
}

void skip_because(const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    say(format, arguments);
    va_end(arguments);
    if (folder_owner == getpid())
        folder_remove(own_folder);
    _exit(EXIT_SKIPPED);
}

void die_errno(const char *file, int line, const char *condition)
{
    die("%s:%d: %s: %s", file, line, condition, strerror(errno));
}

void sleep_ms(unsigned ms)
{
    struct timespec left = timespec_from_ns(ms * NS_PER_MS);

    while (nanosleep(&left, &left) != 0)
        continue;
}

void wait_a_moment(uint64_t deadline, const char *file, int line, const char *condition)
{
    if (now_ns() > deadline)
        die("%s:%d: waited %d s in vain for: %s", file, line, PATIENCE_MS / 1000, condition);
    sleep_ms(1);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *position)
{
    (void)status, (void)type, (void)position;
    (void)remove(path);
    return 0;
}

void folder_remove(const char *path)
{
    nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
}

static void remove_own_folder(void)
{
    if (folder_owner == getpid())
        folder_remove(own_folder);
}

static struct path path_join(const char *folder, const char *name)
{
    struct path path;

    MUST(snprintf(path.chars, sizeof(path.chars), "%s/%s", folder, name) < (int)sizeof(path.chars));
    return path;
}

struct path scratch_path(const char *name)
{
    const char *folder = getenv("GPUPOOL_TEST_DIR");

    if (!folder) {
        folder = mkdtemp(own_folder);
        MUST(folder && chmod(folder, 01777) == 0 && setenv("GPUPOOL_TEST_DIR", folder, 1) == 0);
        folder_owner = getpid();
        MUST(atexit(remove_own_folder) == 0);
    }
    return path_join(folder, name);
}

struct path program_path(const char *name)
{
    char folder[PATH_SIZE] = "";

    MUST(readlink("/proc/self/exe", folder, sizeof(folder) - 1) > 0);
    char *slash = strrchr(folder, '/');
    MUST(slash);
    *slash = '\0';
    struct path path = path_join(folder, name);
    return access(path.chars, X_OK) == 0 ? path : path_join(path_join(folder, "../bin").chars, name);
}

void file_write(const char *path, const char *text)
{
    FILE *file = fopen(path, "we");

    MUST(file && fputs(text, file) >= 0);
    MUST(fclose(file) == 0);
}

char *file_read(const char *path)
{
    char *text = NULL;
    size_t size = 0;
    FILE *copy = open_memstream(&text, &size);
    FILE *file = fopen(path, "re");

    MUST(copy);
    for (int byte; file && (byte = getc_unlocked(file)) != EOF;)
        (void)putc_unlocked(byte, copy);
    MUST(!file || fclose(file) == 0);
    MUST(fclose(copy) == 0);
    return text;
}
