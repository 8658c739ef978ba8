/* `ulimit -f` also covers a memfd, and a write beyond it kills the process with SIGXFSZ. */
#pragma once

#include <stdint.h>
#include <sys/resource.h>

static inline uint64_t file_size_limit(void)
{
    struct rlimit limit = {.rlim_cur = RLIM_INFINITY};

    getrlimit(RLIMIT_FSIZE, &limit);
    return limit.rlim_cur;
}
