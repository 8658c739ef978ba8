#include "tests/fakecuda/call.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "tests/fakecuda/capture.h"
#include "tests/fakecuda/context.h"
#include "tests/fakecuda/fault.h"
#include "tests/fakecuda/machine.h"

extern const char *first_call[] __asm__("__start_fakecuda_calls") __attribute__((visibility("hidden")));
extern const char *end_of_calls[] __asm__("__stop_fakecuda_calls") __attribute__((visibility("hidden")));

pthread_mutex_t driver_lock = PTHREAD_MUTEX_INITIALIZER;
_Thread_local bool in_host_function;

static enum {
    FRESH,
    STARTED,
    FORKED,
    EXITING
} phase;
static _Thread_local const char *current_call = "a queued operation";

/* A thread that is inside a driver call. Others can see it there only while it waits, or is delayed by a fault. */
struct caller {
    pthread_t thread;
    const char *call;
    struct caller *next;
};

static struct caller *callers;
static _Thread_local struct caller this_caller;

void fatal(const char *format, ...)
{
    char text[512];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    (void)fprintf(stderr, "fakecuda: %s\n", text);
    abort();
}

void misuse(const char *format, ...)
{
    char text[400];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);

    char line[600];
    (void)snprintf(line, sizeof(line), "%.64s[%d]: %.64s: %s\n", program_invocation_short_name, getpid(), current_call,
                   text);
    (void)fprintf(stderr, "fakecuda: MISUSE by %s", line);
    int fd = machine_open("misuse", O_WRONLY | O_CREAT | O_APPEND);
    if (fd < 0 || write(fd, line, strlen(line)) < 0)
        fatal("cannot record a misuse: %s", strerror(errno));
    close(fd);
}

void *zalloc(size_t size)
{
    void *memory = calloc(1, size);
    if (!memory)
        fatal("out of host memory");
    return memory;
}

const char *call_name_at(int index)
{
    const char *name = first_call[index];
    return strncmp(name, "export_", strlen("export_")) == 0 ? name + strlen("export_") : name;
}

int call_index(const char *name)
{
    size_t length = strlen(name);
    for (int index = 0; index < end_of_calls - first_call; index++) {
        const char *call = call_name_at(index);
        if (strncmp(call, name, length) == 0 && (call[length] == '\0' || strcmp(call + length, "_v2") == 0))
            return index;
    }
    fatal("there is no call named %s", name);
}

static void before_fork(void)
{
    pthread_mutex_lock(&driver_lock);
}

static void after_fork_in_parent(void)
{
    pthread_mutex_unlock(&driver_lock);
}

static void after_fork_in_child(void)
{
    if (phase == STARTED)
        phase = FORKED;
    callers = NULL;
    machine_forget();
    pthread_mutex_unlock(&driver_lock);
}

__attribute__((constructor)) static void watch_forks(void)
{
    if (end_of_calls - first_call > MAX_CALLS)
        fatal("MAX_CALLS is too small");
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

/* A real driver frees its state at exit, under any thread that is using it. Only gpupool's own is gpupool's fault. */
static void report_library_threads(void)
{
    current_call = "exit";
    for (const struct caller *caller = callers; caller; caller = caller->next) {
        char name[16] = "";
        if (caller != &this_caller && pthread_getname_np(caller->thread, name, sizeof(name)) == 0 &&
            strcmp(name, "gpupool") == 0)
            misuse("the thread named gpupool is still inside %s", caller->call);
    }
}

static void begin_exit(void)
{
    pthread_mutex_lock(&driver_lock);
    if (phase == STARTED) {
        phase = EXITING;
        report_library_threads();
    }
    pthread_mutex_unlock(&driver_lock);
}

void call_start(void)
{
    if (phase == FRESH && atexit(begin_exit) == 0)
        phase = STARTED;
}

static CUresult count_and_strike(int index)
{
    if (!machine_join())
        return CUDA_SUCCESS;
    machine_self()->calls[index]++;

    unsigned delay_ms = 0;
    CUresult result = (CUresult)fault_strike(index, &delay_ms);
    if (delay_ms > 0) {
        struct timespec left = {.tv_sec = delay_ms / 1000, .tv_nsec = delay_ms % 1000 * 1000000L};
        pthread_mutex_unlock(&driver_lock);
        while (nanosleep(&left, &left) != 0 && errno == EINTR)
            continue;
        pthread_mutex_lock(&driver_lock);
    }
    return result;
}

CUresult call_enter(const char **name, unsigned needs)
{
    pthread_mutex_lock(&driver_lock);
    current_call = call_name_at((int)(name - first_call));
    this_caller = (struct caller){.thread = pthread_self(), .call = current_call, .next = callers};
    callers = &this_caller;
    if (in_host_function) {
        misuse("a host function may make no driver call");
        return CUDA_ERROR_NOT_PERMITTED;
    }
    TRY(count_and_strike((int)(name - first_call)));
    REQUIRE(phase != FORKED, CUDA_ERROR_NOT_INITIALIZED);
    REQUIRE(phase != EXITING, CUDA_ERROR_DEINITIALIZED);
    REQUIRE(phase == STARTED || !(needs & NEEDS_INIT), CUDA_ERROR_NOT_INITIALIZED);
    if ((needs & NEEDS_CONTEXT) == NEEDS_CONTEXT)
        TRY(context_check(context_current()));
    return needs & NEEDS_NO_CAPTURE ? capture_check_unsafe_call() : CUDA_SUCCESS;
}

void call_leave(const CUresult *entered)
{
    (void)entered;
    struct caller **link = &callers;
    while (*link != &this_caller)
        link = &(*link)->next;
    *link = this_caller.next;
    pthread_mutex_unlock(&driver_lock);
}
