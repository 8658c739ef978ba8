#include "daemon/core/page.h"

#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "proto/page.h"

/* One page, which the kernel may make a huge one. */
#define LARGEST_FILE (2 * MIB)

/*
 * Touching the page of any other file could block, or raise SIGBUS. And the event loop's munmap() may be what frees the
 * file, which takes long for a large one. Only a memfd has seals, so they come first.
 */
static bool is_small_sealed_memfd(int fd, size_t least)
{
    int seals = fcntl(fd, F_GET_SEALS);
    struct statfs system;
    struct stat file;

    if (seals < 0 || (seals & PAGE_SEALS) != PAGE_SEALS || fstatfs(fd, &system) < 0 || system.f_type != TMPFS_MAGIC ||
        fstat(fd, &file) < 0)
        return false;
    uint64_t size = (uint64_t)file.st_size, allocated = (uint64_t)file.st_blocks * S_BLKSIZE;
    return size >= least && max_u64(size, allocated) <= LARGEST_FILE;
}

void *page_map(int fd, size_t size, struct error *err)
{
    if (!is_small_sealed_memfd(fd, size)) {
        error_set(err, GPUPOOL_E_PROTOCOL, "a shared page must be a small memfd whose size is sealed");
        return NULL;
    }
    void *page = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (page != MAP_FAILED)
        return page;
    error_errno(err, "cannot map a client's page");
    return NULL;
}
