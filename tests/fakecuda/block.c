#include "tests/fakecuda/block.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/fakecuda/ledger.h"

static struct block *blocks[MAX_BLOCKS]; /* by entry */

static CUresult map_block(struct entry *entry, int fd, struct block **out)
{
    struct content content;
    REQUIRE(content_map(&content, fd, entry->size), CUDA_ERROR_OUT_OF_MEMORY);
    struct block *block = zalloc(sizeof(*block));
    *block = (struct block){.entry = entry, .content = content, .references = 1};
    *out = blocks[block_index(block)] = block;
    return CUDA_SUCCESS;
}

CUresult block_new(int gpu, uint64_t size, uint64_t charge, struct block **out)
{
    machine_lock();
    struct entry *entry = gpu == NO_GPU ? ledger_add(0, size, 0) : ledger_add(gpu, size, charge);
    if (entry)
        entry->on_host = gpu == NO_GPU;
    machine_unlock();
    REQUIRE(entry, CUDA_ERROR_OUT_OF_MEMORY);

    CUresult result = CUDA_ERROR_OPERATING_SYSTEM;
    int fd = ledger_open_file(entry, O_RDWR | O_CREAT);
    if (fd >= 0) {
        if (content_create(fd, size, entry->id, (unsigned)(entry - machine->entries)))
            result = map_block(entry, fd, out);
        close(fd);
    }
    if (result != CUDA_SUCCESS) {
        machine_lock();
        ledger_release(entry);
        machine_unlock();
    }
    return result;
}

CUresult block_attach(struct entry *entry, int fd, struct block **out)
{
    struct block *known = blocks[entry - machine->entries];
    if (known) {
        known->references++;
        *out = known;
        return CUDA_SUCCESS;
    }

    int file = fd >= 0 ? fd : ledger_open_file(entry, O_RDWR);
    REQUIRE(file >= 0, CUDA_ERROR_OPERATING_SYSTEM);
    CUresult result = map_block(entry, file, out);
    if (file != fd)
        close(file);
    if (result == CUDA_SUCCESS)
        ledger_hold(entry);
    return result;
}

void block_release(struct block *block)
{
    if (--block->references > 0)
        return;
    blocks[block_index(block)] = NULL;
    content_unmap(&block->content);
    machine_lock();
    ledger_release(block->entry);
    machine_unlock();
    free(block);
}
