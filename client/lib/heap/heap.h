/*
 * A heap carves ranges out of spans of addresses, and never touches the memory. It has no lock, and knows nothing of
 * streams or the daemon.
 *
 * One live range keeps its whole span from being handed back, so the heap bounds that. A range under HEAP_SMALL lies in
 * a span of HEAP_SMALL_SPAN, and any other in a span of at most HEAP_MAX_RATIO times its size.
 */
#pragma once

#include "client/lib/heap/layout.h"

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

/*
 * Larger ranges than this go to the span only if they fit nowhere else. They could use spans that this size may not,
 * so if they took its room, it would need a new span while theirs lay empty. The span is in no heap.
 */
void span_keep_for(struct span *span, uint64_t size);

/* No smaller range goes to the span, which is in no heap. */
static inline void span_refuse_below(struct span *span, uint64_t size)
{
    span->smallest = max_u64(span->smallest, size);
}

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
void heap_reopen(struct heap *heap, struct span *span, uint64_t smallest); /* with the `smallest` that it had */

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
