#include "daemon/core/files.h"

#include <errno.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <unistd.h>

#include "common/base.h"

enum {
    MAX_RESERVE = 128
};

static uint64_t file_limit(void)
{
    struct rlimit files = {0};

    getrlimit(RLIMIT_NOFILE, &files);
    return files.rlim_cur;
}

uint64_t files_raise_limit(void)
{
    struct rlimit files;

    if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
        files.rlim_cur = files.rlim_max;
        setrlimit(RLIMIT_NOFILE, &files);
    }
    return file_limit();
}

static unsigned reserve_of(uint64_t limit)
{
    return (unsigned)min_u64(limit / 4, MAX_RESERVE);
}

unsigned files_reserve_size(void)
{
    return reserve_of(file_limit());
}

bool files_are_reserved_from(int fd, enum file_user user)
{
    uint64_t limit = file_limit(), reserve = reserve_of(limit);

    return fd >= 0 && user != FILES_FOR_ADMIN &&
           (uint64_t)fd >= limit - (user == FILES_FOR_CONTROL ? reserve / 2 : reserve);
}

int files_check(int fd, enum file_user user, struct error *err)
{
    if (!files_are_reserved_from(fd, user))
        return 0;
    errno = EMFILE;
    return error_errno(err, "the daemon keeps its last descriptors for gpupoolctl");
}

int files_check_next(enum file_user user, struct error *err)
{
    int next = eventfd(0, EFD_CLOEXEC);

    if (next < 0)
        return error_errno(err, "the daemon cannot open another descriptor");
    close(next);
    return files_check(next, user, err);
}
