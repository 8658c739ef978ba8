#include "client/lib/pool/heap.h"

#include <assert.h>
#include <stdlib.h>

#include "client/lib/pool/bins.h"

enum {
    SLAB_MAX_SLOTS = 64,
    SLAB_MAX_SIZE = 256 << 10,
    MAX_RESTING = 128, /* bounds the work of merging them */
    MAX_RESTING_SIZE = 2 << 20,
    CHUNK_SIZE = 16 << 10,
    PAGE_UNITS = HEAP_PAGE / HEAP_ALIGNMENT,
};

/* Side by side, so that in a large heap the two cache lines are fetched together. */
struct slab {
    struct block record;
    uint8_t slack[SLAB_MAX_SLOTS];
};

/* Is cut into blocks' records, or into slabs. */
struct chunk {
    _Alignas(sizeof(struct slab)) char bytes[CHUNK_SIZE - sizeof(struct slab)];
    struct chunk *next;
};

/* ---- Records ---- */

STEP void push(struct block **stack, struct block *record)
{
    record->next = *stack;
    *stack = record;
}

STEP struct block *pop(struct block **stack)
{
    struct block *record = *stack;

    *stack = record->next;
    return record;
}

static bool add_spares(struct heap *heap, struct block **spares, size_t size)
{
    struct chunk *chunk = aligned_alloc(_Alignof(struct chunk), sizeof(*chunk));

    if (!chunk)
        return false;
    chunk->next = heap->chunks;
    heap->chunks = chunk;
    for (size_t i = sizeof(chunk->bytes) / size; i-- > 0;)
        push(spares, (struct block *)&chunk->bytes[i * size]);
    return true;
}

bool heap_reserve(struct heap *heap)
{
    return (heap->spare_records && heap->spare_records->next) ||
           add_spares(heap, &heap->spare_records, sizeof(struct block));
}

/* ---- Blocks ---- */

STEP uint64_t page_of(const struct span *span, uint64_t address)
{
    return (address - span->base) / HEAP_PAGE;
}

STEP uint64_t unit_of(const struct span *span, uint64_t address)
{
    return (address - span->base) / HEAP_ALIGNMENT % PAGE_UNITS;
}

/* A record's alignment leaves room for its place in the page, so that a search reads no record but the right one. */
STEP void block_enter(struct block *block)
{
    uint64_t page = page_of(block->span, block->address);

    block->span->starts[page] = (uintptr_t)block + unit_of(block->span, block->address);
    block->span->start_bits[page / 64] |= bit(page);
}

STEP void block_leave(struct block *block)
{
    uint64_t page = page_of(block->span, block->address);

    block->span->start_bits[page / 64] &= ~bit(page);
}

/* The size is rounded, and at least a page. The caller sets the kind. */
STEP struct block *block_take(struct heap *heap, uint64_t size, bool thorough)
{
    struct block *block = bin_find(heap, size, thorough);

    if (!block || (!heap->spare_records && !heap_reserve(heap)))
        return NULL;
    bin_remove(heap, block);
    if (block->size > size) {
        struct block *rest = pop(&heap->spare_records);

        rest->address = block->address + size;
        rest->size = block->size - size;
        rest->span = block->span;
        rest->below = block;
        rest->above = block->above;
        rest->above->below = rest;
        block->above = rest;
        block->size = size;
        bin_insert(heap, rest);
        /* The table is large and sparse, and the range that is carved next from here would wait for its entry. */
        __builtin_prefetch(&rest->span->starts[page_of(rest->span, rest->address)], 1);
    }
    return block;
}

/* The lower record survives, so a span's first never changes. */
STEP void block_absorb_above(struct heap *heap, struct block *block)
{
    struct block *above = block->above;

    block->size += above->size;
    block->above = above->above;
    block->above->below = block;
    push(&heap->spare_records, above);
}

STEP void block_merge(struct heap *heap, struct block *block)
{
    if (block->above->kind == BLOCK_FREE) {
        bin_remove(heap, block->above);
        block_absorb_above(heap, block);
    }
    if (block->below->kind == BLOCK_FREE) {
        block = block->below;
        bin_remove(heap, block);
        block_absorb_above(heap, block);
    }
    bin_insert(heap, block);
}

/* Resting passes over the best fit, so a large block only rests where there is nothing to merge it with. */
STEP bool block_may_rest(const struct heap *heap, const struct block *block)
{
    return block->size == heap->run_size && heap->n_resting < MAX_RESTING &&
           (block->size <= MAX_RESTING_SIZE || block->size == block->span->size);
}

STEP void block_give_back(struct heap *heap, struct block *block)
{
    block_leave(block);
    if (block->span->closed) {
        block->kind = BLOCK_DEAD;
    } else if (block_may_rest(heap, block)) {
        block->kind = BLOCK_DEAD;
        push(&heap->resting, block);
        heap->n_resting++;
    } else {
        block_merge(heap, block);
    }
}

STEP struct block *block_wake(struct heap *heap)
{
    heap->n_resting--;
    return pop(&heap->resting);
}

STEP void merge_resting(struct heap *heap)
{
    while (heap->resting)
        block_merge(heap, block_wake(heap));
}

STEP struct block *block_of_entry(uintptr_t entry)
{
    return (struct block *)(entry & -(uintptr_t)PAGE_UNITS);
}

/* The whole block or slab that starts in the address's page, if any. */
STEP struct block *block_in_page(const struct span *span, uint64_t address)
{
    uint64_t page = page_of(span, address);

    if (address - span->base >= span->size || !(span->start_bits[page / 64] & bit(page)))
        return NULL;
    return block_of_entry(span->starts[page]);
}

/* The last whole block or slab that starts at or below the address. NULL if there is none in the span. */
STEP struct block *block_at_or_below(const struct span *span, uint64_t address)
{
    if (address - span->base >= span->size)
        return NULL;

    uint64_t page = page_of(span, address);
    uint64_t word = page / 64;
    uint64_t own = span->starts[page];
    uint64_t own_counts = own % PAGE_UNITS <= unit_of(span, address);
    uint64_t bits = span->start_bits[word] & ((bit(page) - 1) | own_counts << page % 64);

    while (!bits) {
        if (word == 0)
            return NULL;
        bits = span->start_bits[--word];
    }
    return block_of_entry(span->starts[word * 64 + highest_bit(bits)]);
}

/* ---- Slabs ---- */

STEP uint64_t slot_size(const struct block *slab)
{
    return (uint64_t)slab->bin * HEAP_ALIGNMENT;
}

STEP uint8_t *slot_slack(struct block *slab, uint64_t slot)
{
    return &((struct slab *)slab)->slack[slot];
}

STEP bool slab_is_empty(const struct block *slab)
{
    return slab->vacant == UINT64_MAX >> (64 - slab->slots);
}

/* A class's slabs grow with their number: a program that uses many sizes a little pays only a page for each. */
static struct block *slab_new(struct heap *heap, unsigned units, bool thorough)
{
    uint64_t size = (uint64_t)units * HEAP_ALIGNMENT;
    uint64_t fewest = round_up(HEAP_PAGE, size) / size;
    uint64_t slots = min_u64(fewest << min_u64(heap->n_slabs[units], 4), min_u64(SLAB_MAX_SLOTS, SLAB_MAX_SIZE / size));

    if (!heap->spare_slabs && !add_spares(heap, &heap->spare_slabs, sizeof(struct slab)))
        return NULL;
    struct block *cut = block_take(heap, slots * size, thorough);
    if (!cut) {
        slots = fewest;
        cut = block_take(heap, slots * size, thorough);
    }
    if (!cut)
        return NULL;

    struct block *slab = pop(&heap->spare_slabs);
    *slab = (struct block){.address = cut->address,
                           .span = cut->span,
                           .kind = BLOCK_SLAB,
                           .slots = (uint8_t)slots,
                           .bin = (uint16_t)units,
                           .vacant = UINT64_MAX >> (64 - slots),
                           .cut = cut};
    cut->kind = BLOCK_CUT;
    cut->next = slab;
    cut->parked = 0;
    block_enter(slab);
    heap->n_slabs[units]++;
    chain_push(&heap->slabs[units], slab);
    return slab;
}

__attribute__((noinline)) static void slab_dissolve(struct heap *heap, struct block *slab)
{
    chain_remove(slab);
    heap->n_slabs[slab->bin]--;
    block_give_back(heap, slab->cut);
    push(&heap->spare_slabs, slab);
}

STEP void slab_give_back(struct heap *heap, struct block *slab, unsigned slot)
{
    bool was_full = !slab->vacant;

    slab->vacant |= bit(slot);
    if (slab->span->closed)
        return;
    if (was_full)
        chain_push(&heap->slabs[slab->bin], slab);
    /* The only slab with room stays, or one range allocated and freed in a loop would make a slab each time. */
    else if (slab_is_empty(slab) && (heap->slabs[slab->bin] != slab || slab->next != &heap->edge))
        slab_dissolve(heap, slab);
}

/* ---- Ranges ---- */

STEP struct carving carve_slot(struct block *slab, uint64_t size)
{
    unsigned slot = lowest_bit(slab->vacant);

    slab->vacant &= slab->vacant - 1;
    if (!slab->vacant)
        chain_remove(slab);
    *slot_slack(slab, slot) = (uint8_t)(slot_size(slab) - size);
    slab->span->taken_bytes += slot_size(slab);
    return (struct carving){.address = slab->address + slot * slot_size(slab), .span = slab->span};
}

STEP struct carving carve_whole(struct block *block, uint64_t size)
{
    block->kind = BLOCK_WHOLE;
    block->state = RANGE_PLAIN;
    block->slack = (uint8_t)(block->size - size);
    block->span->taken_bytes += block->size;
    block_enter(block);
    return (struct carving){.address = block->address, .span = block->span};
}

/* Out of line, so that the quick cases of heap_alloc() save no registers. */
__attribute__((noinline)) static struct carving carve(struct heap *heap, uint64_t size, bool thorough)
{
    uint64_t rounded = heap_rounded(size);

    if (rounded < HEAP_PAGE) {
        struct block *slab = heap->slabs[rounded / HEAP_ALIGNMENT];

        if (slab == &heap->edge)
            slab = slab_new(heap, (unsigned)(rounded / HEAP_ALIGNMENT), thorough);
        return slab ? carve_slot(slab, size) : (struct carving){0};
    }
    merge_resting(heap);
    heap->run_size = rounded;
    struct block *block = block_take(heap, rounded, thorough);
    return block ? carve_whole(block, size) : (struct carving){0};
}

struct carving heap_alloc(struct heap *heap, uint64_t size)
{
    uint64_t rounded = heap_rounded(size);

    if (rounded == heap->run_size && heap->resting)
        return carve_whole(block_wake(heap), size);
    if (rounded < HEAP_PAGE && heap->slabs[rounded / HEAP_ALIGNMENT] != &heap->edge)
        return carve_slot(heap->slabs[rounded / HEAP_ALIGNMENT], size);
    return carve(heap, size, false);
}

struct carving heap_alloc_thoroughly(struct heap *heap, uint64_t size)
{
    for (size_t units = 1; units < HEAP_SLAB_CLASSES; units++) {
        for (struct block *slab = heap->slabs[units], *next; slab != &heap->edge; slab = next) {
            next = slab->next;
            if (slab_is_empty(slab))
                slab_dissolve(heap, slab);
        }
    }
    merge_resting(heap);
    return carve(heap, size, true);
}

STEP void give_back(struct heap *heap, struct block *block, unsigned slot)
{
    if (block->kind == BLOCK_SLAB) {
        block->span->taken_bytes -= slot_size(block);
        slab_give_back(heap, block, slot);
    } else {
        block->span->taken_bytes -= block->size;
        block_give_back(heap, block);
    }
}

void heap_free(struct heap *heap, const struct range *range)
{
    if (range->block->kind == BLOCK_SLAB)
        range->block->marked &= ~bit(range->slot);
    give_back(heap, range->block, range->slot);
}

bool heap_free_plain(struct heap *heap, struct span *span, uint64_t address)
{
    struct block *block = block_in_page(span, address);

    if (block && block->address == address && block->kind == BLOCK_WHOLE && block->state == RANGE_PLAIN) {
        give_back(heap, block, 0);
        return true;
    }

    /* Only a slot needs the search. The next range of its class is likely to take its place. */
    block = block_at_or_below(span, address);
    __builtin_prefetch((void *)((uintptr_t)block + offsetof(struct slab, slack)), 1);
    if (!block || block->kind != BLOCK_SLAB)
        return false;

    uint64_t offset = address - block->address;
    uint32_t slot = (uint32_t)offset / (uint32_t)slot_size(block);
    if (slot >= block->slots || slot * slot_size(block) != offset || ((block->vacant | block->marked) & bit(slot)))
        return false;
    give_back(heap, block, slot);
    return true;
}

bool span_find(const struct span *span, uint64_t address, struct range *out)
{
    struct block *block = block_at_or_below(span, address);

    if (!block)
        return false;

    struct range range = {.address = block->address, .block = block};
    if (block->kind == BLOCK_SLAB) {
        uint64_t slot = (address - block->address) / slot_size(block);

        if (slot >= block->slots || block->vacant & bit(slot))
            return false;
        range.slot = (unsigned)slot;
        range.address += slot * slot_size(block);
        range.size = slot_size(block) - *slot_slack(block, slot);
        if (block->marked & bit(slot))
            range.state = block->cut->parked & bit(slot) ? RANGE_PARKED : RANGE_SHARED;
    } else {
        range.size = block->size - block->slack;
        range.state = block->state;
    }
    if (address - range.address >= range.size)
        return false;
    *out = range;
    return true;
}

void range_set_state(struct range *range, enum range_state state)
{
    struct block *block = range->block;
    uint64_t slot = bit(range->slot);

    if (block->kind == BLOCK_SLAB) {
        block->marked = state != RANGE_PLAIN ? block->marked | slot : block->marked & ~slot;
        block->cut->parked = state == RANGE_PARKED ? block->cut->parked | slot : block->cut->parked & ~slot;
    } else {
        block->state = (uint8_t)state;
    }
    range->state = state;
}

void range_resize(struct range *range, uint64_t size)
{
    uint8_t slack = (uint8_t)(heap_rounded(size) - size);

    assert(heap_rounded(size) == heap_rounded(range->size));
    if (range->block->kind == BLOCK_SLAB)
        *slot_slack(range->block, range->slot) = slack;
    else
        range->block->slack = slack;
    range->size = size;
}

/* ---- Spans ---- */

bool span_init(struct span *span, uint64_t base, uint64_t size)
{
    uint64_t pages = size / HEAP_PAGE;

    *span = (struct span){.base = base, .size = size};
    span->starts = calloc(pages, sizeof(*span->starts));
    span->start_bits = calloc(pages / 64 + 1, sizeof(uint64_t));
    if (span->starts && span->start_bits)
        return true;
    span_deinit(span);
    return false;
}

void span_deinit(struct span *span)
{
    free(span->starts);
    free(span->start_bits);
    span->starts = NULL;
    span->start_bits = NULL;
}

void heap_add(struct heap *heap, struct span *span)
{
    struct block *block = pop(&heap->spare_records);

    *block = (struct block){
        .address = span->base,
        .size = span->size,
        .span = span,
        .below = &heap->edge,
        .above = &heap->edge,
    };
    span->first = block;
    span->closed = false;
    bin_insert(heap, block);
}

void heap_close(struct heap *heap, struct span *span)
{
    if (span->closed)
        return;
    merge_resting(heap);
    span->closed = true;
    for (struct block *block = span->first; block != &heap->edge; block = block->above) {
        if (block->kind == BLOCK_FREE) {
            bin_remove(heap, block);
            block->kind = BLOCK_DEAD;
        } else if (block->kind == BLOCK_CUT) {
            heap->n_slabs[block->next->bin]--;
            if (block->next->vacant)
                chain_remove(block->next);
        }
    }
}

void heap_remove(struct heap *heap, struct span *span)
{
    heap_close(heap, span);
    for (struct block *block = span->first; block != &heap->edge; block = block->above) {
        if (block->kind == BLOCK_CUT)
            push(&heap->spare_slabs, block->next);
        span->start_bits[page_of(span, block->address) / 64] = 0;
        push(&heap->spare_records, block);
    }
    span->first = NULL;
    span->taken_bytes = 0;
}

void heap_init(struct heap *heap)
{
    *heap = (struct heap){.edge.kind = BLOCK_DEAD};
    for (size_t i = 0; i < ARRAY_SIZE(heap->slabs); i++)
        heap->slabs[i] = &heap->edge;
    for (size_t i = 0; i < ARRAY_SIZE(heap->bins); i++)
        heap->bins[i] = &heap->edge;
}

void heap_deinit(struct heap *heap)
{
    while (heap->chunks) {
        struct chunk *chunk = heap->chunks;

        heap->chunks = chunk->next;
        free(chunk);
    }
}
