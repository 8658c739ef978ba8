/*
 * The library is loaded into the programs of containers, whose glibc may be much older than the one that it was built
 * with. So it asks for nothing that glibc 2.17 lacks. The linker sends each call of a newer function, or of a newer
 * version of one, to its __wrap_ here. CMakeLists.txt reads the names from this file.
 *
 * A newer glibc may add to these. tests/preload/test_needs.py names whatever is missing.
 */
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifdef __x86_64__
#define FIRST_VERSION(on_x86_64) "GLIBC_" on_x86_64
#else
#define FIRST_VERSION(on_x86_64) "GLIBC_2.17"
#endif

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types and lists of parameters
#define WRAP(name, type, parameters)                                                                                   \
    type __wrap_##name parameters;                                                                                     \
    type __wrap_##name parameters

#define RENAMED(name, old_name, version, type, parameters, arguments)                                                  \
    type old_##name parameters;                                                                                        \
    __asm__(".symver old_" #name ", " #old_name "@" FIRST_VERSION(version));                                           \
    WRAP(name, type, parameters)                                                                                       \
    {                                                                                                                  \
        return old_##name arguments;                                                                                   \
    }
// NOLINTEND(bugprone-macro-parentheses)

#define MOVED(name, ...) RENAMED(name, name, __VA_ARGS__)

/* These got a new version when they moved from libdl and libpthread to libc. The old one is the same function. */
MOVED(dladdr, "2.2.5", int, (const void *address, Dl_info *info), (address, info))
MOVED(dladdr1, "2.3.3", int, (const void *address, Dl_info *info, void **more, int flags), (address, info, more, flags))
MOVED(dlclose, "2.2.5", int, (void *handle), (handle))
MOVED(dlerror, "2.2.5", char *, (void), ())
MOVED(dlopen, "2.2.5", void *, (const char *file, int flags), (file, flags))
MOVED(dlvsym, "2.2.5", void *, (void *handle, const char *name, const char *version), (handle, name, version))
MOVED(pthread_condattr_setclock, "2.3.3", int, (pthread_condattr_t * attributes, clockid_t id), (attributes, id))
MOVED(pthread_create, "2.2.5", int, (pthread_t * out, const pthread_attr_t *how, void *(*run)(void *), void *arg),
      (out, how, run, arg))
MOVED(pthread_join, "2.2.5", int, (pthread_t thread, void **result), (thread, result))
MOVED(pthread_mutex_trylock, "2.2.5", int, (pthread_mutex_t * mutex), (mutex))
MOVED(pthread_once, "2.2.5", int, (pthread_once_t * once, void (*run)(void)), (once, run))
MOVED(pthread_rwlock_rdlock, "2.2.5", int, (pthread_rwlock_t * lock), (lock))
MOVED(pthread_rwlock_unlock, "2.2.5", int, (pthread_rwlock_t * lock), (lock))
MOVED(pthread_rwlock_wrlock, "2.2.5", int, (pthread_rwlock_t * lock), (lock))
MOVED(pthread_setname_np, "2.12", int, (pthread_t thread, const char *name), (thread, name))
MOVED(pthread_sigmask, "2.2.5", int, (int how, const sigset_t *set, sigset_t *before), (how, set, before))

/* The headers of glibc 2.38 give these new names, whose functions also read binary numbers. */
RENAMED(__isoc23_strtol, strtol, "2.2.5", long, (const char *text, char **end, int base), (text, end, base))
RENAMED(__isoc23_strtoul, strtoul, "2.2.5", unsigned long, (const char *text, char **end, int base), (text, end, base))
RENAMED(__isoc23_strtoull, strtoull, "2.2.5", unsigned long long, (const char *text, char **end, int base),
        (text, end, base))

int old_vsscanf(const char *text, const char *format, va_list arguments) __asm__("__isoc99_vsscanf");

WRAP(__isoc23_sscanf, int, (const char *text, const char *format, ...))
{
    va_list arguments;

    va_start(arguments, format);
    int n_read = old_vsscanf(text, format, arguments);
    va_end(arguments);
    return n_read;
}

/* The rest are not in glibc 2.17 at all. On both of our processors, struct stat is the kernel's own. */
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
