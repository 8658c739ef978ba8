/* Failing, waiting and scratch files, for tests and benchmarks alike. Nothing here needs cmocka. */
#pragma once

#include "common/base.h"

enum {
    EXIT_SKIPPED = 77,
    PATIENCE_MS = 30000, /* for what should happen at once; generous, since only a failing test waits it out */
    PATH_SIZE = 1024,
};

/* Prints the sentence and ends the process, from any thread. */
__attribute__((format(printf, 1, 2))) _Noreturn void die(const char *format, ...);
__attribute__((format(printf, 1, 2))) _Noreturn void skip_because(const char *format, ...);

/* For a system call, or anything else that sets errno. */
#define MUST(condition) ((condition) ? (void)0 : die_errno(__FILE__, __LINE__, #condition))
_Noreturn void die_errno(const char *file, int line, const char *condition);

/* Evaluates the condition about every millisecond until it holds. Fails once PATIENCE_MS have passed. */
#define WAIT_UNTIL(condition)                                                                                          \
    for (uint64_t wait_deadline = deadline_after(PATIENCE_MS); !(condition);)                                          \
    wait_a_moment(wait_deadline, __FILE__, __LINE__, #condition)
void wait_a_moment(uint64_t deadline, const char *file, int line, const char *condition);

/* Only to show that something does not happen. To wait for something, use WAIT_UNTIL. */
void sleep_ms(unsigned ms);

struct path {
    char chars[PATH_SIZE];
};

/* A name in a folder that every user may write, and that is removed when the test or program ends. */
struct path scratch_path(const char *name);
void folder_remove(const char *path);

/* A program of this build, which lies beside the running one or in ../bin. */
struct path program_path(const char *name);

void file_write(const char *path, const char *text);
char *file_read(const char *path); /* the caller frees it; empty if there is no such file */
