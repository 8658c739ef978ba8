/*
 * Preloaded into the programs as they are shipped, this fails the calls that a plan names. Each fails with an error
 * that Linux can give for it. Calls that only give something back, such as free, close and munmap, never fail.
 */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tests/faults/plan.h"

static struct plan *plan;

/* Inside a call that was let through, whose own calls are not the product's. */
static _Thread_local bool is_nested __attribute__((tls_model("initial-exec")));

__attribute__((constructor)) static void map_plan(void)
{
    const char *path = getenv("FAULT_PLAN");
    int fd = path ? open(path, O_RDWR | O_CLOEXEC) : -1;
    void *mapping = mmap(NULL, sizeof(*plan), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);

    if (mapping == MAP_FAILED)
        abort();
    close(fd);
    plan = mapping;
}

/* The loader and the fake driver end the process when they run short. */
static bool is_spared(void *caller)
{
    struct dl_find_object object;

    if (_dl_find_object(caller, &object) != 0 || (uintptr_t)object.dlfo_map_start == getauxval(AT_BASE))
        return true;
    const char *name = object.dlfo_link_map->l_name;
    return *name ? strstr(name, "libcuda.so") || strstr(name, "san.so") : plan->spare_program;
}

static bool strikes(enum fault_kind kind, const char *name, void *caller)
{
    if (!plan || plan->kind != (int)kind || is_nested || is_spared(caller))
        return false;
    unsigned seen = ++plan->seen;
    if (seen == plan->nth)
        strncpy(plan->struck, name, sizeof(plan->struck) - 1);
    return seen == plan->nth || (plan->onward && seen > plan->nth);
}

static bool is_file(long fd)
{
    struct stat status;

    return fd > STDERR_FILENO && fstat((int)fd, &status) == 0 && S_ISREG(status.st_mode);
}

/* No call here takes more words than syscall(), and words that a caller did not pass are harmless to hand on. */
typedef long any_call(long, long, long, long, long, long, long);

#define FAIL_IF(condition, kind, name, result, error)                                                                  \
    __attribute__((visibility("default"))) any_call inject_##name __asm__(#name);                                      \
    long inject_##name(long a, long b, long c, long d, long e, long f, long g)                                         \
    {                                                                                                                  \
        static any_call *_Atomic next;                                                                                 \
        if ((condition) && strikes(kind, #name, __builtin_return_address(0))) {                                        \
            errno = error;                                                                                             \
            return result;                                                                                             \
        }                                                                                                              \
        bool was_nested = is_nested;                                                                                   \
        is_nested = true;                                                                                              \
        if (!next)                                                                                                     \
            next = (any_call *)dlsym(RTLD_NEXT, #name);                                                                \
        long returned = next(a, b, c, d, e, f, g);                                                                     \
        is_nested = was_nested;                                                                                        \
        return returned;                                                                                               \
    }

#define HEAP(name, result) FAIL_IF(true, FAULT_HEAP, name, result, ENOMEM)
#define SYSTEM_IF(condition, name, error) FAIL_IF(condition, FAULT_SYSTEM, name, -1, error)
#define SYSTEM(name, error) SYSTEM_IF(true, name, error)

HEAP(malloc, 0)
HEAP(calloc, 0)
HEAP(realloc, 0)
HEAP(reallocarray, 0)
HEAP(aligned_alloc, 0)
HEAP(posix_memalign, ENOMEM)
HEAP(strdup, 0)
HEAP(strndup, 0)

SYSTEM(accept4, ENFILE)
SYSTEM(bind, ENOMEM)
SYSTEM(connect, ENOMEM)
SYSTEM(dup, EMFILE)
SYSTEM(epoll_create1, EMFILE)
SYSTEM_IF((int)b == EPOLL_CTL_ADD, epoll_ctl, ENOSPC)
SYSTEM(eventfd, EMFILE)
SYSTEM(fallocate, ENOSPC)
SYSTEM_IF((int)b == F_DUPFD_CLOEXEC, fcntl, EMFILE)
SYSTEM_IF((int)b == F_ADD_SEALS, fcntl64, EBUSY)
SYSTEM(ftruncate, ENOSPC)
SYSTEM(listen, EADDRINUSE)
SYSTEM(madvise, ENOMEM)
SYSTEM(memfd_create, EMFILE)
SYSTEM(mmap, ENOMEM)
SYSTEM(mprotect, ENOMEM)
SYSTEM(mremap, ENOMEM)
SYSTEM(open, EMFILE)
SYSTEM(openat, EMFILE)
SYSTEM(pidfd_open, EMFILE)
SYSTEM(pipe2, EMFILE)
SYSTEM(pread, EIO)
SYSTEM(pwrite, ENOSPC)
SYSTEM_IF(is_file(a), read, EIO)
SYSTEM(recvmsg, ENOMEM)
SYSTEM(sendmsg, ENOBUFS)
SYSTEM(signalfd, EMFILE)
SYSTEM(socket, EMFILE)
SYSTEM(socketpair, EMFILE)
SYSTEM_IF(a == SYS_pidfd_open, syscall, EMFILE)
SYSTEM(timerfd_create, EMFILE)
SYSTEM_IF(is_file(a), write, ENOSPC)
FAIL_IF(true, FAULT_SYSTEM, fopen, 0, EMFILE)
FAIL_IF(true, FAULT_SYSTEM, opendir, 0, EMFILE)
FAIL_IF(true, FAULT_SYSTEM, pthread_create, EAGAIN, EAGAIN)

/* AddressSanitizer calls this in each new thread, and cannot bear a failure of the allocations in it. */
SYSTEM_IF(false, pthread_getattr_np, 0)
