/*
 * The records of a heap.
 *
 * A span holds few blocks, and its records are a small array with one for each *page*. A page is no larger than the
 * span's smallest block, so at most one block starts in it. A block is one range, or a *slab* of equal slots for
 * ranges under HEAP_SLOT_LIMIT.
 *
 * Free room has no records. It is the *gap* after a block, and a span begins with an empty block to own its first gap.
 * Freeing a block adds it and its gap to the gap before it, so merging needs no branch. Gaps wait in bins 1/32 of a
 * power of two wide that are found through a bitmap (segregated fit, after Masmano, Ripoll, Crespo and Real, 2004).
 */
#pragma once

#include "common/base.h"

enum {
    HEAP_ALIGNMENT = 256,
    HEAP_SLOT_LIMIT = 16 << 10,
    HEAP_SMALL = 1 << 20,
    HEAP_SMALL_SPAN = 2 << 20,
    HEAP_MAX_RATIO = 32,

    HEAP_SLAB_CLASSES = HEAP_SLOT_LIMIT / HEAP_ALIGNMENT,
    HEAP_BIN_WORDS = 18,
    SLAB_MAX_SLOTS = 64,
    CACHE_LINE = 64,
};

#define HEAP_MAX_SIZE (UINT64_C(1) << 46)

/* The states of a taken range. The heap only stores them. */
enum range_state {
    RANGE_PLAIN,
    RANGE_SHARED,  /* it has a ticket */
    RANGE_PENDING, /* freed by its owner, but not yet safe to reuse */
};

struct block {
    _Alignas(CACHE_LINE) uint64_t address;
    uint64_t size;
    uint64_t gap;
    struct block *next, **previous; /* in the bin of its gap */
    struct span *span;
    struct slab *slab; /* if it is one; the three fields after `bin` are for a block that is not */
    uint16_t bin;
    uint8_t state;
    uint8_t slack; /* its size, less what was asked for */
    uint32_t stamp;
};

/* Two cache lines, which processors fetch together. The masks have a bit for each slot. */
struct slab {
    _Alignas(2 * CACHE_LINE) uint64_t vacant;
    uint64_t marked;               /* not RANGE_PLAIN */
    uint64_t pending;              /* RANGE_PENDING */
    struct slab *next, **previous; /* among its class's slabs that have room */
    struct span *span;
    uint32_t offset; /* in the span */
    uint32_t stamp;
    uint32_t reciprocal; /* of `units`, to find a slot without dividing */
    uint8_t units;       /* its class: the size of a slot in units of HEAP_ALIGNMENT */
    uint8_t slots;
    uint8_t slack[SLAB_MAX_SLOTS];
};

/* A bit for each page of a span. */
__extension__ typedef unsigned __int128 page_set;

struct span {
    page_set wholes, slabs; /* the pages in which a block of each kind starts */
    uint64_t base;
    struct block *blocks; /* by page; the empty block is blocks[-1] */
    uint64_t smallest;    /* block that it may hold; more than any once it is closed */
    uint64_t largest;     /* range that heap_alloc() puts there; heap_alloc_in() raises it */
    uint64_t taken_bytes;
    uint64_t size;
    struct slab *slab_records; /* by page, so that a free need not read the block first; NULL until it has a slab */
    unsigned page_bits;
};

struct heap {
    uint64_t bins_in_use[HEAP_BIN_WORDS];
    struct block edge; /* ends every bin's list, so that linking needs no branch */
    struct slab *slabs[HEAP_SLAB_CLASSES];
    uint32_t n_slabs[HEAP_SLAB_CLASSES];
    struct block *bins[HEAP_BIN_WORDS * 64];
};
