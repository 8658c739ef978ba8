#include "client/lib/pool/heap.h"

#include <assert.h>
#include <limits.h>
#include <stdlib.h>

/* The fast paths are split into steps for the reader, not for the processor. */
#define STEP static inline __attribute__((always_inline))

enum {
    BIN_STEP_BITS = 5,
    QUICK_LOOKS = 4, /* at blocks in the request's own bin, where some may be too small */
    SLAB_MAX_SLOTS = 64,
    SLAB_MAX_SIZE = 256 << 10,
    CHUNK_RECORDS = 170,
};

struct record_chunk {
    struct block records[CHUNK_RECORDS];
    struct record_chunk *next;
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

/* ---- Records and lists ---- */

STEP void record_put(struct heap *heap, struct block *record)
{
    record->next = heap->spare_records;
    heap->spare_records = record;
}

STEP struct block *record_get(struct heap *heap)
{
    struct block *record = heap->spare_records;

    heap->spare_records = record->next;
    return record;
}

bool heap_reserve(struct heap *heap)
{
    if (heap->spare_records && heap->spare_records->next)
        return true;

    struct record_chunk *chunk = malloc(sizeof(*chunk));
    if (!chunk)
        return false;
    chunk->next = heap->chunks;
    heap->chunks = chunk;
    for (size_t i = CHUNK_RECORDS; i-- > 0;)
        record_put(heap, &chunk->records[i]);
    return true;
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

/* ---- Bins ---- */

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

STEP struct block *bin_find(const struct heap *heap, uint64_t size, unsigned looks)
{
    unsigned bin = bin_of(size);

    for (struct block *block = heap->bins[bin]; block != &heap->edge && looks-- > 0; block = block->next)
        if (block->size >= size)
            return block;

    unsigned word = bin / 64;
    uint64_t larger = heap->bins_in_use[word] & (~UINT64_C(1) << (bin % 64));
    if (!larger) {
        uint64_t words = heap->words_in_use & (~UINT64_C(1) << word);

        if (!words)
            return NULL;
        word = lowest_bit(words);
        larger = heap->bins_in_use[word];
    }
    return heap->bins[word * 64 + lowest_bit(larger)];
}

/* ---- Blocks ---- */

STEP uint64_t page_of(const struct span *span, uint64_t address)
{
    return (address - span->base) / HEAP_PAGE;
}

/* The size is rounded, and at least a page. The caller sets the kind. */
STEP struct block *block_take(struct heap *heap, uint64_t size, unsigned looks)
{
    struct block *block = bin_find(heap, size, looks);

    if (!block || (!heap->spare_records && !heap_reserve(heap)))
        return NULL;
    bin_remove(heap, block);
    if (block->size > size) {
        struct block *rest = record_get(heap);

        rest->address = block->address + size;
        rest->size = block->size - size;
        rest->span = block->span;
        rest->below = block;
        rest->above = block->above;
        rest->above->below = rest;
        block->above = rest;
        block->size = size;
        bin_insert(heap, rest);
    }

    uint64_t page = page_of(block->span, block->address);
    block->span->starts[page] = block;
    block->span->start_bits[page / 64] |= bit(page);
    block->marked = 0;
    return block;
}

/* The lower record survives, so a span's first never changes. */
STEP void block_absorb_above(struct heap *heap, struct block *block)
{
    struct block *above = block->above;

    block->size += above->size;
    block->above = above->above;
    block->above->below = block;
    record_put(heap, above);
}

STEP void block_give_back(struct heap *heap, struct block *block)
{
    struct span *span = block->span;
    uint64_t page = page_of(span, block->address);

    span->start_bits[page / 64] &= ~bit(page);
    if (span->closed) {
        block->kind = BLOCK_DEAD;
        return;
    }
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

/* The last taken block that starts at or below the address, which is in the span. */
STEP struct block *block_at_or_below(const struct span *span, uint64_t address)
{
    uint64_t page = page_of(span, address);
    uint64_t word = page / 64;
    uint64_t bits = span->start_bits[word] & (bit(page) | (bit(page) - 1));

    for (;;) {
        while (!bits) {
            if (word == 0)
                return NULL;
            bits = span->start_bits[--word];
        }
        struct block *block = span->starts[word * 64 + highest_bit(bits)];
        if (block->address <= address)
            return block;
        bits ^= bit(highest_bit(bits));
    }
}

/* ---- Slabs ---- */

STEP uint64_t slot_size(const struct block *slab)
{
    return (uint64_t)slab->bin * HEAP_ALIGNMENT;
}

STEP bool slab_is_empty(const struct block *slab)
{
    return slab->vacant == UINT64_MAX >> (64 - slab->slots);
}

/* A class's slabs grow with their number: a program that uses many sizes a little pays only a page for each. */
static struct block *slab_new(struct heap *heap, unsigned units, unsigned looks)
{
    uint64_t size = (uint64_t)units * HEAP_ALIGNMENT;
    uint64_t fewest = round_up(HEAP_PAGE, size) / size;
    uint64_t slots = min_u64(fewest << min_u64(heap->n_slabs[units], 4), min_u64(SLAB_MAX_SLOTS, SLAB_MAX_SIZE / size));
    struct block *slab = block_take(heap, slots * size, looks);

    if (!slab) {
        slots = fewest;
        slab = block_take(heap, slots * size, looks);
    }
    if (!slab)
        return NULL;
    slab->slot_slack = malloc(slots);
    if (!slab->slot_slack) {
        block_give_back(heap, slab);
        return NULL;
    }
    slab->kind = BLOCK_SLAB;
    slab->bin = (uint16_t)units;
    slab->slots = (uint8_t)slots;
    slab->vacant = UINT64_MAX >> (64 - slots);
    heap->n_slabs[units]++;
    chain_push(&heap->slabs[units], slab);
    return slab;
}

static void slab_dissolve(struct heap *heap, struct block *slab)
{
    chain_remove(slab);
    heap->n_slabs[slab->bin]--;
    free(slab->slot_slack);
    block_give_back(heap, slab);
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

STEP struct carving carve(struct heap *heap, uint64_t size, unsigned looks)
{
    uint64_t rounded = heap_rounded(size);
    struct block *block;
    uint64_t address;

    if (rounded < HEAP_PAGE) {
        block = heap->slabs[rounded / HEAP_ALIGNMENT];
        if (block == &heap->edge)
            block = slab_new(heap, (unsigned)(rounded / HEAP_ALIGNMENT), looks);
        if (!block)
            return (struct carving){0};

        unsigned slot = lowest_bit(block->vacant);
        block->vacant &= block->vacant - 1;
        if (!block->vacant)
            chain_remove(block);
        block->slot_slack[slot] = (uint8_t)(rounded - size);
        address = block->address + slot * rounded;
    } else {
        block = block_take(heap, rounded, looks);
        if (!block)
            return (struct carving){0};
        block->kind = BLOCK_WHOLE;
        block->slack = (uint8_t)(rounded - size);
        address = block->address;
    }
    block->span->taken_bytes += rounded;
    return (struct carving){.address = address, .span = block->span};
}

struct carving heap_alloc(struct heap *heap, uint64_t size)
{
    return carve(heap, size, QUICK_LOOKS);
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
    return carve(heap, size, UINT_MAX);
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
    range->block->marked &= ~bit(range->slot);
    give_back(heap, range->block, range->slot);
}

bool heap_free_plain(struct heap *heap, struct span *span, uint64_t address)
{
    struct block *block = address - span->base < span->size ? block_at_or_below(span, address) : NULL;

    if (!block)
        return false;

    uint64_t offset = address - block->address;
    if (block->kind == BLOCK_WHOLE) {
        if (offset != 0 || block->marked)
            return false;
        give_back(heap, block, 0);
        return true;
    }

    uint32_t slot = (uint32_t)offset / (uint32_t)slot_size(block);
    if (slot >= block->slots || slot * slot_size(block) != offset || ((block->vacant | block->marked) & bit(slot)))
        return false;
    give_back(heap, block, slot);
    return true;
}

bool span_find(const struct span *span, uint64_t address, struct range *out)
{
    struct block *block = address - span->base < span->size ? block_at_or_below(span, address) : NULL;

    if (!block || address - block->address >= block->size)
        return false;

    struct range range = {.address = block->address, .block = block};
    if (block->kind == BLOCK_SLAB) {
        range.slot = (unsigned)((address - block->address) / slot_size(block));
        if (block->vacant & bit(range.slot))
            return false;
        range.address += range.slot * slot_size(block);
        range.size = slot_size(block) - block->slot_slack[range.slot];
    } else {
        range.size = block->size - block->slack;
    }
    if (address - range.address >= range.size)
        return false;
    if (block->marked & bit(range.slot))
        range.state = block->parked & bit(range.slot) ? RANGE_PARKED : RANGE_SHARED;
    *out = range;
    return true;
}

void range_set_state(struct range *range, enum range_state state)
{
    struct block *block = range->block;
    uint64_t slot = bit(range->slot);

    block->parked &= block->marked & ~slot;
    block->marked &= ~slot;
    if (state != RANGE_PLAIN)
        block->marked |= slot;
    if (state == RANGE_PARKED)
        block->parked |= slot;
    range->state = state;
}

void range_resize(struct range *range, uint64_t size)
{
    uint8_t slack = (uint8_t)(heap_rounded(size) - size);

    assert(heap_rounded(size) == heap_rounded(range->size));
    if (range->block->kind == BLOCK_SLAB)
        range->block->slot_slack[range->slot] = slack;
    else
        range->block->slack = slack;
    range->size = size;
}

/* ---- Spans ---- */

bool span_init(struct span *span, uint64_t base, uint64_t size)
{
    uint64_t pages = size / HEAP_PAGE;

    *span = (struct span){.base = base, .size = size};
    span->starts = malloc(pages * sizeof(struct block *));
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
    struct block *block = record_get(heap);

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
    span->closed = true;
    for (struct block *block = span->first; block != &heap->edge; block = block->above) {
        if (block->kind == BLOCK_FREE) {
            bin_remove(heap, block);
            block->kind = BLOCK_DEAD;
        } else if (block->kind == BLOCK_SLAB) {
            heap->n_slabs[block->bin]--;
            if (block->vacant)
                chain_remove(block);
        }
    }
}

void heap_remove(struct heap *heap, struct span *span)
{
    heap_close(heap, span);
    for (struct block *block = span->first; block != &heap->edge; block = block->above) {
        if (block->kind == BLOCK_SLAB)
            free(block->slot_slack);
        span->start_bits[page_of(span, block->address) / 64] = 0;
        record_put(heap, block);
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
        struct record_chunk *chunk = heap->chunks;

        heap->chunks = chunk->next;
        free(chunk);
    }
}
