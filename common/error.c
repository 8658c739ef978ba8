#include "common/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>

void error_format(struct error *err, const char *format, ...)
{
    va_list args;

    va_start(args, format);
    vsnprintf(err->text, sizeof(err->text), format, args);
    va_end(args);
}

void error_format_errno(struct error *err, const char *format, ...)
{
    int cause = errno;
    struct rlimit files;
    va_list args;

    va_start(args, format);
    vsnprintf(err->text, sizeof(err->text), format, args);
    va_end(args);
    errno = cause;
    error_append(err, ": %m");

    err->status = cause == EMFILE || cause == ENFILE || cause == ETOOMANYREFS ? GPUPOOL_E_LIMIT : GPUPOOL_E_SYSTEM;
    if (err->status == GPUPOOL_E_LIMIT && getrlimit(RLIMIT_NOFILE, &files) == 0)
        error_append(err, "; the open-file limit (RLIMIT_NOFILE) of %s is %ju: raise it with ulimit -n or LimitNOFILE=",
                     program_invocation_short_name, (uintmax_t)files.rlim_cur);
    errno = cause;
}

int error_append(struct error *err, const char *format, ...)
{
    size_t used = strlen(err->text);
    va_list args;

    va_start(args, format);
    vsnprintf(err->text + used, sizeof(err->text) - used, format, args);
    va_end(args);
    return (int)err->status;
}
