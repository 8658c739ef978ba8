/* What only host nodes can do. */
#pragma once

#include "common/backend/backend.h"

#define HOST_GRANULARITY (2 * MIB)

extern const struct backend host_backend;

/* The machine's memory, or this process's cgroup limit if that is lower. */
uint64_t host_memory_size(void);

/* What could be allocated now without waking the OOM killer, in the machine and in this process's cgroups. */
int host_memory_available(uint64_t *out, struct error *err);

/* Makes a sealable node read-only for good. Fails while anyone has it mapped for writing. May take milliseconds. */
int host_seal(int fd, struct error *err);

/* A second descriptor for the node, through which it cannot be written. The caller closes it. */
int host_reopen_read_only(int fd, int *out, struct error *err);
