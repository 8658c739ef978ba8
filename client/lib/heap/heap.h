/*
 * A heap carves ranges out of spans of addresses, and never touches the memory. It has no lock, and knows nothing of
 * streams or the daemon.
 *
 * One live range keeps its whole span from being handed back, so the heap bounds that. A range under HEAP_SMALL lies in
 * a span of HEAP_SMALL_SPAN, and any other in a span of at most HEAP_MAX_RATIO times its size.
 *
 * So a span holds few blocks, and its records are a small array with one for each *page*. A page is no larger than the
 * span's smallest block, so at most one block starts in it. A block is one range, or a *slab* of equal slots for
 * ranges under HEAP_SLOT_LIMIT.
 *
 * Free room has no records. It is the *gap* after a block, and a span begins with an empty block to own its first gap.
 * Freeing a block adds it and its gap to the gap before it, so merging needs no branch. Gaps wait in bins 1/32 of a
 * power of two wide that are found through bitmaps (two-level segregated fit: Masmano, Ripoll, Crespo and Real, 2004).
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
    uint64_t taken_bytes;
    uint64_t size;
    unsigned page_bits;
};

struct heap {
    uint64_t words_in_use;
    uint64_t bins_in_use[HEAP_BIN_WORDS];
    struct block edge; /* ends every bin's list, so that linking needs no branch */
    struct slab *slabs[HEAP_SLAB_CLASSES];
    uint32_t n_slabs[HEAP_SLAB_CLASSES];
    struct block *bins[HEAP_BIN_WORDS * 64];
};

/* A taken range. Valid until the heap next changes. */
struct range {
    uint64_t address;
    uint64_t size; /* as asked for */
    enum range_state state;
    uint32_t stamp; /* given when it was carved; for a slot, when its slab was */
    struct block *block;
    unsigned slot;
};

static inline uint64_t heap_rounded(uint64_t size)
{
    return round_up(size, HEAP_ALIGNMENT);
}

/* The largest span that may hold a range of this size. */
static inline uint64_t heap_largest_span(uint64_t size)
{
    uint64_t rounded = heap_rounded(size);

    return rounded < HEAP_SMALL ? HEAP_SMALL_SPAN : rounded * HEAP_MAX_RATIO / HEAP_SMALL_SPAN * HEAP_SMALL_SPAN;
}

/* The size is a multiple of HEAP_SMALL_SPAN. Returns false if malloc fails. */
bool span_init(struct span *span, uint64_t base, uint64_t size);
void span_deinit(struct span *span); /* it is in no heap; forgets whatever is still taken */

/* The taken range that holds the address, if any. */
bool span_find(const struct span *span, uint64_t address, struct range *out);

static inline bool span_is_closed(const struct span *span)
{
    return span->smallest == UINT64_MAX;
}

void range_set_state(struct range *range, enum range_state state);

void heap_init(struct heap *heap);

/* A span keeps its taken ranges when it goes from one heap to another. Each step takes a time that is bounded. */
void heap_add(struct heap *heap, struct span *span);
void heap_remove(struct heap *heap, struct span *span);

/* Nothing more is carved from the span. Its taken ranges can still be found and freed. */
void heap_close(struct heap *heap, struct span *span);

/*
 * The size is from 1 to HEAP_MAX_SIZE, and the stamp is the caller's own. Returns 0 if nothing fits or malloc fails.
 * It looks at only the first gap of each bin, so it may miss a fit.
 */
uint64_t heap_alloc(struct heap *heap, uint64_t size, uint32_t stamp);

/* A slower search, which looks at up to `looks` gaps. `accept` may be NULL. */
struct heap_search {
    uint64_t size;
    size_t looks;
    bool (*accept)(const struct span *span, const void *arg);
    const void *arg;
};

/* The span that has the best fit, or NULL. First dissolves the empty slabs that the heap keeps for speed. */
struct span *heap_search(struct heap *heap, const struct heap_search *search);

/* Carves from a span that heap_search() gave for this size. Returns 0 if malloc fails. */
uint64_t heap_alloc_in(struct heap *heap, struct span *span, uint64_t size, uint32_t stamp);

void heap_free(struct heap *heap, const struct range *range);

/* Frees the range that starts at the address, if there is one that is RANGE_PLAIN and has at least this stamp. */
bool heap_free_plain(struct heap *heap, struct span *span, uint64_t address, uint32_t min_stamp);

/* For tests. NULL if the heap, which has exactly these spans, keeps all its invariants; else the one that it breaks. */
const char *heap_check(const struct heap *heap, struct span *const *spans, size_t n_spans);
