/* The heap's invariants, stated as code. Each function returns NULL, or the one that is broken. */
#include "client/lib/heap/bins.h"
#include "client/lib/heap/heap.h"

#define REQUIRE(condition)                                                                                             \
    do {                                                                                                               \
        if (!(condition))                                                                                              \
            return #condition;                                                                                         \
    } while (0)

/* What the spans say that the heap's lists must hold. */
struct census {
    size_t n_gaps, n_slabs_with_room;
    uint32_t n_slabs[HEAP_SLAB_CLASSES];
};

static const char *check_slab(const struct block *block, struct census *census, uint64_t *taken)
{
    const struct slab *slab = block->slab;
    uint64_t slot = (uint64_t)slab->units * HEAP_ALIGNMENT;

    REQUIRE(block->span->size == HEAP_SMALL_SPAN && slab->span == block->span);
    REQUIRE(slab == &block->span->slab_records[page_of(block->span, block->address)]);
    REQUIRE(block->span->base + slab->offset == block->address && slab->slots * slot == block->size);
    REQUIRE(slab->slots == SLAB_MAX_SLOTS || slab->vacant >> slab->slots == 0);
    REQUIRE((slab->vacant & slab->marked) == 0 && (slab->pending & ~slab->marked) == 0);
    *taken += (slab->slots - (uint64_t)__builtin_popcountll(slab->vacant)) * slot;
    if (!span_is_closed(block->span)) {
        REQUIRE(!slab->vacant || *slab->previous == slab);
        census->n_slabs[slab->units]++;
        census->n_slabs_with_room += slab->vacant != 0;
    }
    return NULL;
}

static const char *check_block(const struct span *span, const struct block *block, struct census *census,
                               uint64_t *taken)
{
    REQUIRE(block->span == span && block->bin == bin_of_gap(span, block->gap));
    REQUIRE(block->bin == NO_BIN || *block->previous == block);
    census->n_gaps += block->bin != NO_BIN;
    if (block == &span->blocks[FIRST_BLOCK]) {
        REQUIRE(block->address == span->base && block->size == 0 && !block->slab);
        return NULL;
    }

    unsigned page = page_of(span, block->address);
    REQUIRE(block == &span->blocks[page] && block->size % HEAP_ALIGNMENT == 0);
    REQUIRE(block->size >= UINT64_C(1) << span->page_bits && span->size <= heap_largest_span(block->size));
    REQUIRE(!block->slab == !(span->slabs & page_bit(page)));
    if (block->slab)
        return check_slab(block, census, taken);
    *taken += block->size;
    return NULL;
}

static const char *check_span(const struct span *span, struct census *census)
{
    uint64_t end = span->base + span->size, taken = 0;

    REQUIRE((span->wholes & span->slabs) == 0);
    for_each_block(block, span) {
        const char *broken = check_block(span, block, census, &taken);

        if (broken)
            return broken;
        REQUIRE(block->address + block->size + block->gap == end);
        end = block->address;
    }
    REQUIRE(taken == span->taken_bytes);
    return NULL;
}

static const char *check_lists(const struct heap *heap, struct census *census)
{
    REQUIRE(heap->bins[NO_BIN] == &heap->edge && heap->edge.gap == 0);
    for (unsigned bin = FIRST_BIN; bin < END_OF_BINS; bin++) {
        REQUIRE((heap->bins[bin] == &heap->edge) == !(heap->bins_in_use[bin / 64] & bit(bin)));
        for (const struct block *block = heap->bins[bin]; block != &heap->edge; block = block->next)
            REQUIRE(block->bin == bin && census->n_gaps-- > 0);
    }
    for (unsigned units = 0; units < HEAP_SLAB_CLASSES; units++) {
        REQUIRE(heap->n_slabs[units] == census->n_slabs[units]);
        for (const struct slab *slab = heap->slabs[units]; slab; slab = slab->next)
            REQUIRE(slab->units == units && slab->vacant && census->n_slabs_with_room-- > 0);
    }
    REQUIRE(census->n_gaps == 0 && census->n_slabs_with_room == 0);
    return NULL;
}

const char *heap_check(const struct heap *heap, struct span *const *spans, size_t n_spans)
{
    struct census census = {0};
    const char *broken = NULL;

    for (size_t i = 0; i < n_spans && !broken; i++)
        broken = check_span(spans[i], &census);
    return broken ? broken : check_lists(heap, &census);
}
