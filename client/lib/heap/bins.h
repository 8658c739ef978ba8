/* The lists in which a heap keeps its gaps, by size, and the search for a span's blocks. Only for this folder. */
#pragma once

#include <float.h>

#include "client/lib/heap/layout.h"

/* The fast paths are split into steps for the reader, not for the processor. */
#define STEP static inline __attribute__((always_inline))

enum {
    BIN_STEP_BITS = 5,
    /* For a gap that is too small to use. Its list is kept empty, and no search looks at its word of the bitmap. */
    NO_BIN = 0,
    FIRST_BIN = 64,
    END_OF_BINS = HEAP_BIN_WORDS * 64,
    FIRST_BLOCK = -1,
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

STEP unsigned page_of(const struct span *span, uint64_t address)
{
    return (unsigned)((address - span->base) >> span->page_bits);
}

STEP page_set page_bit(unsigned page)
{
    return (page_set)1 << page;
}

/* FIRST_BLOCK if the set is empty. Which half it is in cannot be predicted, so this has no branch. */
STEP int last_page(page_set pages)
{
    uint64_t low = (uint64_t)pages, high = (uint64_t)(pages >> 64);
    uint64_t in_high = -(uint64_t)(high != 0);
    uint64_t word = high | (low & ~in_high);

    return (int)(highest_bit(word | 1) + (in_high & 64)) - (word == 0);
}

/* The last block that starts in an earlier page. */
STEP struct block *block_before(const struct span *span, unsigned page)
{
    return &span->blocks[last_page((span->wholes | span->slabs) & (page_bit(page) - 1))];
}

/* NULL before the empty first block. */
STEP struct block *block_below(const struct span *span, const struct block *block)
{
    return block < span->blocks ? NULL : block_before(span, (unsigned)(block - span->blocks));
}

/* From the last block to the empty first one. */
#define for_each_block(name, span)                                                                                     \
    for (struct block *name = &(span)->blocks[last_page((span)->wholes | (span)->slabs)]; name;                        \
         name = block_below(span, name))

/*
 * Meaningful from HEAP_SLOT_LIMIT on. A double holds every size exactly, and its top bits are the power of two and the
 * step within it. Converting to one is quicker than finding the highest bit and shifting by it.
 */
STEP unsigned bin_of(uint64_t size)
{
    union {
        double value;
        uint64_t bits;
    } number = {(double)(int64_t)size}, first = {HEAP_SLOT_LIMIT};

    return FIRST_BIN + (unsigned)((number.bits - first.bits) >> (DBL_MANT_DIG - 1 - BIN_STEP_BITS));
}

/* A gap beyond the span's `largest` passes for one of that size, so larger ranges do not find it. */
STEP unsigned bin_of_gap(const struct span *span, uint64_t gap)
{
    return bin_of(min_u64(gap, span->largest)) & -(unsigned)(gap >= span->smallest);
}

/* Gives a block that is in no bin its gap. */
STEP void bin_insert(struct heap *heap, struct block *block, uint64_t gap, unsigned bin)
{
    struct block *next = heap->bins[bin];

    block->gap = gap;
    block->bin = (uint16_t)bin;
    block->next = next;
    block->previous = &heap->bins[bin];
    next->previous = &block->next;
    heap->bins[bin] = block;
    heap->bins[NO_BIN] = &heap->edge;
    heap->bins_in_use[bin / 64] |= bit(bin);
}

STEP void bin_remove(struct heap *heap, struct block *block)
{
    unsigned bin = block->bin;

    *block->previous = block->next;
    block->next->previous = block->previous;
    heap->bins_in_use[bin / 64] ^= (uint64_t)(heap->bins[bin] == &heap->edge) << (bin % 64);
}

/* The first bin in use from this one on, or END_OF_BINS. Scanning is cheaper than keeping a summary of the words. */
STEP unsigned bin_first_from(const struct heap *heap, unsigned bin)
{
    unsigned word = bin / 64;
    uint64_t bins = heap->bins_in_use[word] & ~(bit(bin) - 1);

    for (; !bins; bins = heap->bins_in_use[word])
        if (++word == HEAP_BIN_WORDS)
            return END_OF_BINS;
    return word * 64 + lowest_bit(bins);
}
