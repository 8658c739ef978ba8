/* The lists in which a heap keeps its free blocks, by size. Only for heap.c. */
#pragma once

#include "client/lib/pool/heap.h"

/* The fast paths are split into steps for the reader, not for the processor. */
#define STEP static inline __attribute__((always_inline))

enum {
    BIN_STEP_BITS = 5
};

STEP uint64_t bit(uint64_t index)
{
    return UINT64_C(1) << (index % 64);
}

STEP unsigned lowest_bit(uint64_t bits)
{
    return (unsigned)__builtin_ctzll(bits);
}

STEP unsigned highest_bit(uint64_t bits)
{
    return 63 - (unsigned)__builtin_clzll(bits);
}

STEP void chain_push(struct block **head, struct block *block)
{
    block->next = *head;
    block->previous = head;
    block->next->previous = &block->next;
    *head = block;
}

STEP void chain_remove(struct block *block)
{
    *block->previous = block->next;
    block->next->previous = block->previous;
}

STEP unsigned bin_of(uint64_t size)
{
    uint64_t units = size / HEAP_ALIGNMENT;
    unsigned shift = highest_bit(units | bit(BIN_STEP_BITS)) - BIN_STEP_BITS;

    return (shift << BIN_STEP_BITS) + (unsigned)(units >> shift);
}

STEP void bin_insert(struct heap *heap, struct block *block)
{
    unsigned bin = bin_of(block->size);

    block->kind = BLOCK_FREE;
    block->bin = (uint16_t)bin;
    chain_push(&heap->bins[bin], block);
    heap->bins_in_use[bin / 64] |= bit(bin);
    heap->words_in_use |= bit(bin / 64);
}

STEP void bin_remove(struct heap *heap, struct block *block)
{
    unsigned bin = block->bin;

    chain_remove(block);
    uint64_t word = heap->bins_in_use[bin / 64] ^ ((uint64_t)(heap->bins[bin] == &heap->edge) << (bin % 64));
    heap->bins_in_use[bin / 64] = word;
    heap->words_in_use ^= (uint64_t)(word == 0) << (bin / 64);
}

/* A block of the first bin in use from this one on. */
STEP struct block *bin_first_from(const struct heap *heap, unsigned bin)
{
    unsigned word = bin / 64;
    uint64_t bins = heap->bins_in_use[word] & ~(bit(bin) - 1);

    if (!bins) {
        uint64_t words = heap->words_in_use & (~UINT64_C(1) << word);

        if (!words)
            return NULL;
        word = lowest_bit(words);
        bins = heap->bins_in_use[word];
    }
    return heap->bins[word * 64 + lowest_bit(bins)];
}

/* Some blocks of the size's own bin may be too small, so a quick search tries only the first. */
STEP struct block *bin_find(const struct heap *heap, uint64_t size, bool thorough)
{
    unsigned bin = bin_of(size);
    struct block *block = bin_first_from(heap, bin + (heap->bins[bin]->size < size));

    if (block || !thorough)
        return block;
    for (block = heap->bins[bin]; block != &heap->edge; block = block->next)
        if (block->size >= size)
            return block;
    return NULL;
}
