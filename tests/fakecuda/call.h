/* The way into every driver call: counting, injected faults, the checks that calls share, and the one lock that guards
 * all of a process's state. */
#ifndef FAKECUDA_CALL_H
#define FAKECUDA_CALL_H

#include <pthread.h>
#include <stdbool.h>

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include "tests/fakecuda/fakecuda.h"

enum call_needs {
    NEEDS_NOTHING = 0,
    NEEDS_INIT = 1,
    NEEDS_CONTEXT = NEEDS_INIT | 2, /* current, alive, and without a sticky error */
    NEEDS_NO_CAPTURE = 4,           /* unless this thread is in relaxed mode */
};

extern pthread_mutex_t driver_lock;
extern _Thread_local bool in_host_function;

/* Returns with the lock held, whatever the result. */
CUresult call_enter(const char **name, unsigned needs);
void call_leave(const CUresult *entered);

/* The linker gathers the names in one array, so a call's index is the same in every process. */
#define ENTER(needs)                                                                                                   \
    static const char *call_name __attribute__((section("fakecuda_calls"), used)) = __func__;                          \
    const CUresult entered __attribute__((cleanup(call_leave))) = call_enter(&call_name, needs);                       \
    TRY(entered)

/*
 * Begins the definition of a call that some cuda.h lacks, or whose name it gives to a newer form. In C it is then named
 * export_<symbol>. A form that passes on to another, without ENTER, is counted and made to fail as that one.
 */
#define EXPORT(symbol, ...)                                                                                            \
    FAKECUDA_API CUresult export_##symbol(__VA_ARGS__) __asm__(#symbol);                                               \
    CUresult export_##symbol(__VA_ARGS__)

#define TRY(expression)                                                                                                \
    do {                                                                                                               \
        CUresult tried = (expression);                                                                                 \
        if (tried != CUDA_SUCCESS)                                                                                     \
            return tried;                                                                                              \
    } while (0)

#define REQUIRE(condition, error) TRY((condition) ? CUDA_SUCCESS : (error))

void call_start(void);            /* cuInit has succeeded */
int call_index(const char *name); /* aborts on an unknown name */
const char *call_name_at(int index);
void misuse(const char *format, ...) __attribute__((format(printf, 1, 2)));
_Noreturn void fatal(const char *format, ...) __attribute__((format(printf, 1, 2)));
void *zalloc(size_t size); /* never fails */

static inline uint64_t round_up(uint64_t value, uint64_t unit)
{
    return (value + unit - 1) / unit * unit;
}

static inline uint64_t smaller(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static inline uint64_t larger(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

static inline void *as_pointer(uint64_t address)
{
    return (void *)(uintptr_t)address; // NOLINT(performance-no-int-to-ptr): the driver's API passes them as integers
}

#endif
