/*
 * A presence file tells whether any process still has a certain mapping. A forked child inherits it, and loses it only
 * together with the rest of its memory, at exit or exec. A descriptor would not do, as children often close them all.
 *
 * It is an empty memfd. The kernel refuses to seal one against writes while anyone has it mapped for writing.
 */
#pragma once

#include <fcntl.h>
#include <stdbool.h>
#include <sys/mman.h>

/* A descriptor, or -1 with errno. */
static inline int presence_file_new(void)
{
    return memfd_create("presence", MFD_CLOEXEC | MFD_ALLOW_SEALING);
}

/* NULL on failure. The mapping is never touched, and needs the descriptor no more. */
static inline void *presence_file_map(int fd)
{
    void *mapping = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);

    return mapping == MAP_FAILED ? NULL : mapping;
}

/* Accepts NULL. */
static inline void presence_file_unmap(void *mapping)
{
    if (mapping)
        munmap(mapping, 1);
}

/* Once it has said no, the file cannot be mapped again. */
static inline bool presence_file_is_mapped(int fd)
{
    return fcntl(fd, F_ADD_SEALS, F_SEAL_WRITE) != 0;
}
