/* An error is a gpupool_status and a sentence, written once, where the cause is known. Functions return the status. */
#pragma once

#include <gpupool/context.h>

struct error {
    gpupool_status status;
    char text[1024];
};

__attribute__((format(printf, 2, 3), cold)) void error_format(struct error *err, const char *format, ...);
__attribute__((format(printf, 2, 3), cold)) void error_format_errno(struct error *err, const char *format, ...);

/* These are inline or macros so that the compiler and the analyser can see that a failure is never 0. */
static inline int error_with_status(struct error *err, gpupool_status status)
{
    if (status == GPUPOOL_OK)
        __builtin_unreachable();
    err->status = status;
    return (int)status;
}

#define error_set(err, status, ...) (error_format(err, __VA_ARGS__), error_with_status(err, status))

/* "What failed: strerror(errno)", as GPUPOOL_E_SYSTEM; or as GPUPOOL_E_LIMIT, naming the open-file limit. */
#define error_errno(err, ...) (error_format_errno(err, __VA_ARGS__), error_with_status(err, (err)->status))

/* malloc failed. */
#define error_no_heap(err) error_set(err, GPUPOOL_E_SYSTEM, "out of heap memory in %s()", __func__)

/* Adds to the sentence, as far as there is room, and returns its status. */
__attribute__((format(printf, 2, 3))) int error_append(struct error *err, const char *format, ...);
