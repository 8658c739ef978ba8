/*
 * Replacements for the functions that glibc 2.17 lacks. The linker sends each call of one to its __wrap_ here.
 * old_glibc.cmake says why, and reads the names from this file.
 */
#include <errno.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types and lists of parameters
#define WRAP(name, type, parameters)                                                                                   \
    type __wrap_##name parameters;                                                                                     \
    type __wrap_##name parameters

#define RENAMED(name, old_name, type)                                                                                  \
    type old_##old_name(const char *text, char **end, int base) __asm__(#old_name);                                    \
    WRAP(name, type, (const char *text, char **end, int base))                                                         \
    {                                                                                                                  \
        return old_##old_name(text, end, base);                                                                        \
    }
// NOLINTEND(bugprone-macro-parentheses)

/* The headers of glibc 2.38 give these four new names, whose functions also read binary numbers. */
RENAMED(__isoc23_strtol, strtol, long)
RENAMED(__isoc23_strtoul, strtoul, unsigned long)
RENAMED(__isoc23_strtoull, strtoull, unsigned long long)

int old_vsscanf(const char *text, const char *format, va_list arguments) __asm__("__isoc99_vsscanf");

WRAP(__isoc23_sscanf, int, (const char *text, const char *format, ...))
{
    va_list arguments;

    va_start(arguments, format);
    int n_read = old_vsscanf(text, format, arguments);
    va_end(arguments);
    return n_read;
}

/* On both of our processors, struct stat is the kernel's own. */
WRAP(fstat, int, (int fd, struct stat *out))
{
    return (int)syscall(SYS_fstat, fd, out);
}

WRAP(getrandom, ssize_t, (void *buffer, size_t size, unsigned flags))
{
    return syscall(SYS_getrandom, buffer, size, flags);
}

WRAP(gettid, pid_t, (void))
{
    return (pid_t)syscall(SYS_gettid);
}

WRAP(memfd_create, int, (const char *name, unsigned flags))
{
    return (int)syscall(SYS_memfd_create, name, flags);
}

WRAP(reallocarray, void *, (void *items, size_t count, size_t item_size))
{
    size_t size;

    if (!__builtin_mul_overflow(count, item_size, &size))
        return realloc(items, size);
    errno = ENOMEM;
    return NULL;
}
