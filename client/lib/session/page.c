#include "client/lib/session/page.h"

#include <sys/mman.h>
#include <unistd.h>

#include "client/lib/session/fork.h"
#include "proto/page.h"

void *page_new(const char *name, size_t size, int *fd, struct error *err)
{
    fork_defer();
    *fd = fd_track(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING));
    fork_allow();

    bool is_made = *fd >= 0 && ftruncate(*fd, (off_t)size) == 0 && fcntl(*fd, F_ADD_SEALS, PAGE_SEALS) == 0;
    void *page = is_made ? mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, *fd, 0) : MAP_FAILED;
    if (page != MAP_FAILED)
        return page;
    error_errno(err, "cannot make a page to share with the daemon");
    fd_close(*fd);
    *fd = -1;
    return NULL;
}

void page_free(void *page, size_t size, int fd)
{
    if (!page)
        return;
    munmap(page, size);
    fd_close(fd);
}
