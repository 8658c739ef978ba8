#include "client/lib/channel/shared.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/lib/session/fork.h"
#include "proto/channel_annex.h"

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif

static bool map_over(char *at, size_t size, int flags, int fd, size_t offset)
{
    return mmap(at, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED | flags, fd, (off_t)offset) != MAP_FAILED;
}

static int map_file(struct shared *out, int fd, size_t size, size_t annex_size, struct error *err)
{
    size_t offset = annex_offset(size), mapped = annex_offset(offset + annex_size) + 1;
    char *base = mmap(NULL, mapped, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    if (base != MAP_FAILED && map_over(base, size, MAP_POPULATE, fd, 0) &&
        (annex_size == 0 || map_over(base + offset, annex_size, 0, fd, offset)) &&
        madvise(base, mapped, MADV_DONTFORK) == 0) {
        *out = (struct shared){.base = base, .mapped = mapped, .annex = annex_size > 0 ? base + offset : NULL};
        return 0;
    }
    int rc = error_errno(err, "cannot map a channel's queues");
    if (base != MAP_FAILED)
        munmap(base, mapped);
    return rc;
}

int shared_map(struct shared *out, const struct call *call, unsigned fd_index, size_t size, size_t annex_size,
               struct error *err)
{
    int fd = fd_index < call->n_reply_fds ? call->reply_fds[fd_index] : -1;
    int seals = fcntl(fd, F_GET_SEALS);
    struct stat file;

    if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstat(fd, &file) < 0 || (size_t)file.st_size < size)
        return error_set(err, GPUPOOL_E_PROTOCOL,
                         "the daemon sent a channel's queues unsealed, too small, or not at all");
    bool has_annex = (size_t)file.st_size >= annex_offset(size) + annex_size;
    fork_defer();
    int rc = map_file(out, fd, size, has_annex ? annex_size : 0, err);
    fork_allow();
    return rc;
}

void shared_unmap(struct shared *shared)
{
    if (shared->base)
        munmap(shared->base, shared->mapped);
}

/* Kernels before 5.14 do not know the advice. There the write itself takes the memory, as one to the heap does. */
bool shared_back(char *from, size_t size)
{
    size_t lead = (uintptr_t)from % (size_t)getpagesize();

    return madvise(from - lead, lead + size, MADV_POPULATE_WRITE) == 0 || errno == EINVAL;
}
