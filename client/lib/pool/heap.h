/*
 * A heap carves ranges out of spans of addresses, in constant time, and never touches the memory. It knows nothing of
 * locks, streams or the daemon.
 *
 * A span is tiled by blocks. Free blocks merge with their neighbours, and wait in bins 1/32 of a power of two wide that
 * are found through bitmaps (two-level segregated fit: Masmano, Ripoll, Crespo and Real, 2004). A range smaller than a
 * page is a slot in a slab, which is a block cut into equal parts; so at most one taken block starts in any page, and a
 * table with an entry per page leads from an address to its block.
 *
 * Programs allocate in runs of one size. A freed block of the size that was last asked for *rests*, unmerged, until
 * that size is wanted again or another is, if it is small or fills its span.
 */
#pragma once

#include "common/base.h"

enum {
    HEAP_ALIGNMENT = 256,
    HEAP_PAGE = 16 << 10,
    HEAP_SLAB_CLASSES = HEAP_PAGE / HEAP_ALIGNMENT,
    HEAP_BIN_WORDS = 18,
};

#define HEAP_MAX_SIZE (UINT64_C(1) << 46)

/* The states of a taken range. The heap only stores them. */
enum range_state {
    RANGE_PLAIN,
    RANGE_SHARED, /* it has a ticket */
    RANGE_PARKED, /* freed by its owner, but not yet safe to reuse */
};

enum block_kind {
    BLOCK_FREE,
    BLOCK_WHOLE, /* one range */
    BLOCK_CUT,   /* into slots; `next` is its slab */
    BLOCK_SLAB,  /* describes a cut block, and is no part of the tiling */
    BLOCK_DEAD,  /* neither taken nor on offer: it rests, is in a closed span, or is the heap's edge */
};

/* One cache line. */
struct block {
    _Alignas(HEAP_PAGE / HEAP_ALIGNMENT) uint64_t address;
    struct block *next; /* in its bin, or among its class's slabs that have room */
    union {
        struct block **previous;
        uint64_t parked; /* of a cut block: the marked slots of its slab that are RANGE_PARKED */
    };
    struct span *span;
    uint8_t kind;
    uint8_t state; /* of a whole block */
    uint8_t slack; /* its size, less what was asked for */
    uint8_t slots;
    uint16_t bin; /* or a slab's class: its slot size in units of HEAP_ALIGNMENT */
    union {
        struct {
            uint64_t size;
            struct block *below, *above;
        };
        struct {
            uint64_t vacant; /* a slab's free slots */
            uint64_t marked; /* those whose state is not RANGE_PLAIN */
            struct block *cut;
        };
    };
};

struct span {
    uint64_t base;
    uint64_t size;
    /* By page, and valid only where start_bits is set: the whole block or slab that starts there, plus where. */
    uintptr_t *starts;
    uint64_t *start_bits;
    uint64_t taken_bytes;
    bool closed;
    struct block *first;
};

struct heap {
    uint64_t run_size;
    struct block *resting;
    unsigned n_resting;
    struct block *spare_records;
    uint64_t words_in_use;
    uint64_t bins_in_use[HEAP_BIN_WORDS];
    struct block edge; /* ends every list, so that linking needs no branch */
    struct block *slabs[HEAP_SLAB_CLASSES];
    uint32_t n_slabs[HEAP_SLAB_CLASSES];
    struct block *bins[HEAP_BIN_WORDS * 64];
    struct block *spare_slabs;
    struct chunk *chunks;
};

/* A taken range. Valid until the heap next changes. */
struct range {
    uint64_t address;
    uint64_t size; /* as asked for */
    enum range_state state;
    struct block *block;
    unsigned slot;
};

/* An address of 0 means that nothing was carved. */
struct carving {
    uint64_t address;
    struct span *span;
};

/* A span's tables. The size is a multiple of HEAP_PAGE. Returns false if malloc fails. */
bool span_init(struct span *span, uint64_t base, uint64_t size);
void span_deinit(struct span *span);

/* The taken range that holds the address, if any. */
bool span_find(const struct span *span, uint64_t address, struct range *out);

void range_set_state(struct range *range, enum range_state state);

/* Gives a taken range another size that rounds up to the same. */
void range_resize(struct range *range, uint64_t size);

void heap_init(struct heap *heap);
void heap_deinit(struct heap *heap); /* its spans have been removed */

/* Makes sure of the records for one heap_add() and one split. Returns false if malloc fails. */
bool heap_reserve(struct heap *heap);

/* After heap_reserve(). */
void heap_add(struct heap *heap, struct span *span);

/* Nothing more is carved from the span. Its taken ranges can still be found and freed. */
void heap_close(struct heap *heap, struct span *span);

/* Forgets whatever is still taken. The span can then be added to any heap. */
void heap_remove(struct heap *heap, struct span *span);

/* The size is from 1 to HEAP_MAX_SIZE. Looks at a bounded number of blocks, so it may miss a close fit. */
struct carving heap_alloc(struct heap *heap, uint64_t size);

/* Misses no fit, and first dissolves the empty slabs that the heap keeps for speed. */
struct carving heap_alloc_thoroughly(struct heap *heap, uint64_t size);

void heap_free(struct heap *heap, const struct range *range);

/* Frees the range that starts at the address, if there is one and it is RANGE_PLAIN. */
bool heap_free_plain(struct heap *heap, struct span *span, uint64_t address);

static inline uint64_t heap_rounded(uint64_t size)
{
    return round_up(size, HEAP_ALIGNMENT);
}
