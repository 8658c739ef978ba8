#include "daemon/channel/shared.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "proto/channel_annex.h"

#define SEALS (F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL)

static bool map(struct shared *out, int fd, uint64_t key, size_t size)
{
    void *base = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);

    if (base != MAP_FAILED)
        *out = (struct shared){.base = base, .size = size, .key = key, .fd = fd};
    return base != MAP_FAILED;
}

int shared_create(struct shared *out, struct ledger *ledger, uint64_t key, size_t size, size_t annex_size,
                  struct error *err)
{
    int fd = memfd_create("gpupool-channel", MFD_CLOEXEC | MFD_ALLOW_SEALING);

    if (fd < 0 || ftruncate(fd, (off_t)(annex_offset(size) + annex_size)) < 0 || fallocate(fd, 0, 0, (off_t)size) < 0 ||
        fcntl(fd, F_ADD_SEALS, SEALS) < 0 || !map(out, fd, key, size)) {
        int rc = error_errno(err, "the daemon cannot make the queues of a channel");
        if (fd >= 0)
            close(fd);
        return rc;
    }
    int rc = ledger_store_fd(ledger, key, fd, err);
    if (rc != 0)
        shared_destroy(out, ledger);
    return rc;
}

bool shared_restore(struct shared *out, struct ledger *ledger, uint64_t key, size_t size)
{
    int fd = ledger_take_fd(ledger, key);
    struct stat file;

    if (fd < 0)
        return false;
    int seals = fcntl(fd, F_GET_SEALS);
    if (seals >= 0 && (seals & SEALS) == SEALS && fstat(fd, &file) == 0 && (size_t)file.st_size >= size &&
        map(out, fd, key, size))
        return true;
    close(fd);
    ledger_drop_fd(ledger, key);
    return false;
}

void shared_destroy(struct shared *shared, struct ledger *ledger)
{
    if (!shared->base)
        return;
    ledger_drop_fd(ledger, shared->key);
    munmap(shared->base, shared->size);
    close(shared->fd);
    *shared = (struct shared){0};
}
