/* A block is this process's hold on one allocation, shared by all its handles and mappings of it. */
#ifndef FAKECUDA_BLOCK_H
#define FAKECUDA_BLOCK_H

#include "tests/fakecuda/content.h"
#include "tests/fakecuda/location.h"
#include "tests/fakecuda/machine.h"

struct block {
    struct entry *entry;
    struct content content;
    unsigned references;
    struct range *ipc_mapping;
};

CUresult block_new(int gpu, uint64_t size, uint64_t charge, struct block **out); /* NO_GPU is never charged */
/* With the machine locked. `fd` is borrowed; -1 opens the entry's file by name. */
CUresult block_attach(struct entry *entry, int fd, struct block **out);
void block_release(struct block *block);

static inline unsigned block_index(const struct block *block)
{
    return (unsigned)(block->entry - machine->entries);
}

#endif
