#include "tests/fakecuda/range.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "tests/fakecuda/context.h"
#include "tests/fakecuda/pool.h"

#define REGION_SIZE (UINT64_C(256) << 30)
#define STAGGER (UINT64_C(2) << 20)

struct ranges reservations, mappings, pinned;

static uint64_t region_start, region_end;
static uint64_t search_from; /* drops to whatever is freed, so that addresses are reused at once */

/* The index of the first range that ends after the address. */
static size_t position(const struct ranges *ranges, uint64_t address)
{
    size_t low = 0;
    for (size_t high = ranges->count; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (ranges->items[middle]->base + ranges->items[middle]->size <= address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

void ranges_add(struct ranges *ranges, struct range *range)
{
    static uint64_t last_id;
    if (!range->id)
        range->id = ++last_id;
    if (ranges->count == ranges->capacity) {
        ranges->capacity = ranges->capacity * 2 + 64;
        ranges->items = reallocarray(ranges->items, ranges->capacity, sizeof(struct range *));
        if (!ranges->items)
            fatal("out of host memory");
    }
    size_t at = position(ranges, range->base);
    memmove(ranges->items + at + 1, ranges->items + at, (ranges->count++ - at) * sizeof(struct range *));
    ranges->items[at] = range;
}

void ranges_remove(struct ranges *ranges, const struct range *range)
{
    size_t at = position(ranges, range->base);
    memmove(ranges->items + at, ranges->items + at + 1, (--ranges->count - at) * sizeof(struct range *));
}

struct range *ranges_find(const struct ranges *ranges, uint64_t inside)
{
    size_t at = position(ranges, inside);
    return at < ranges->count && ranges->items[at]->base <= inside ? ranges->items[at] : NULL;
}

struct range *ranges_find_base(const struct ranges *ranges, uint64_t base, enum range_kind kind)
{
    struct range *range = ranges_find(ranges, base);
    return range && range->base == base && range->kind == kind ? range : NULL;
}

bool ranges_overlap(const struct ranges *ranges, uint64_t base, uint64_t size)
{
    size_t at = position(ranges, base);
    return at < ranges->count && ranges->items[at]->base < base + size;
}

static void reserve_region(void)
{
    void *region = map_untracked(REGION_SIZE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1);
    if (!region)
        return;
    /* Processes get different addresses even where the kernel does not randomise them. */
    region_start = search_from = (uintptr_t)region + machine_own_slot() * STAGGER;
    region_end = (uintptr_t)region + REGION_SIZE;
}

static uint64_t find_gap(uint64_t from, uint64_t size, uint64_t alignment)
{
    uint64_t base = round_up(from, alignment);
    for (size_t i = position(&reservations, base); i < reservations.count; i++) {
        const struct range *next = reservations.items[i];
        if (base + size <= next->base)
            break;
        base = round_up(next->base + next->size, alignment);
    }
    return base + size <= region_end ? base : 0;
}

struct range *range_reserve(enum range_kind kind, uint64_t size, uint64_t alignment)
{
    if (!region_end)
        reserve_region();
    if (size > REGION_SIZE || alignment > REGION_SIZE)
        return NULL;
    uint64_t base = find_gap(search_from, size, alignment);
    if (!base)
        base = find_gap(region_start, size, alignment);
    if (!base)
        return NULL;
    search_from = base + size;

    struct range *range = zalloc(sizeof(*range));
    *range = (struct range){.base = base, .size = size, .kind = kind};
    ranges_add(&reservations, range);
    return range;
}

static uint64_t alignment_for(uint64_t size)
{
    return size > LARGE_PAGE / 2 ? LARGE_PAGE : SMALL_ALIGNMENT;
}

uint64_t range_charge(uint64_t size)
{
    return round_up(size, alignment_for(size));
}

CUresult range_place(enum range_kind kind, struct block *block, struct range **out)
{
    struct range *range = range_reserve(kind, block->entry->size, alignment_for(block->entry->size));
    if (!range) {
        block_release(block);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    range->block = block;
    ranges_add(&mappings, range);
    *out = range;
    return CUDA_SUCCESS;
}

struct range *range_open_to_cpu(enum range_kind kind, struct block *block)
{
    uint64_t size = block->entry->size;
    content_open_to_cpu(&block->content, size);
    struct range *range = zalloc(sizeof(*range));
    *range = (struct range){.base = (uintptr_t)block->content.bytes, .size = size, .kind = kind, .block = block};
    ranges_add(&mappings, range);
    return range;
}

struct range *range_to_free(uint64_t base)
{
    struct range *range = ranges_find(&mappings, base);
    if (!range || range->base != base || range->is_freed)
        return NULL;
    return range->kind == RANGE_OPENED || range->kind == RANGE_MAPPED ? NULL : range;
}

static bool is_open_to_cpu(const struct range *range)
{
    return range->block && range->block->content.is_open_to_cpu;
}

void range_free(struct range *range)
{
    bool is_in_region = range->kind != RANGE_MAPPED && !is_open_to_cpu(range);
    if (range->block) {
        if (range->kind == RANGE_ALLOCATED)
            range->block->entry->owner = 0;
        range->block->ipc_mapping = NULL;
        ranges_remove(&mappings, range);
        block_release(range->block);
    }
    if (range->kind == RANGE_HOST_ALLOCATED || range->kind == RANGE_HOST_REGISTERED) {
        ranges_remove(&pinned, range);
        if (range->kind == RANGE_HOST_ALLOCATED)
            munmap(as_pointer(range->base), range->size);
    } else if (is_in_region) {
        ranges_remove(&reservations, range);
        search_from = smaller(search_from, range->base);
    }
    free(range);
}

static void free_those_of(const struct ranges *ranges, const struct context *context)
{
    for (size_t i = ranges->count; i-- > 0;) {
        if (ranges->items[i]->context == context)
            range_free(ranges->items[i]);
    }
}

void range_free_all_of(const struct context *context)
{
    free_those_of(&mappings, context);
    free_those_of(&pinned, context);
}

static bool access_allows(CUmemAccess_flags access, bool write)
{
    return write ? access == CU_MEM_ACCESS_FLAGS_PROT_READWRITE : access != CU_MEM_ACCESS_FLAGS_PROT_NONE;
}

bool range_allows(const struct range *range, bool write)
{
    if (range->kind != RANGE_MAPPED)
        return true;
    const struct entry *entry = range->block->entry;
    for (int gpu = 0; gpu < FAKECUDA_GPUS; gpu++) {
        if ((entry->on_host || gpu == entry->gpu) && access_allows(range->access[gpu], write))
            return true;
    }
    return false;
}

bool range_allows_kernel(const struct range *range, const struct context *context, bool write)
{
    if (range->kind == RANGE_MAPPED)
        return access_allows(range->access[context->gpu], write);
    if (range->pool)
        return access_allows(range->pool->access[context->gpu], write);
    return range->kind == RANGE_MANAGED || range->context->gpu == context->gpu ||
           context_has_peer(context, range->context);
}

/* Only VMM mappings join up with their neighbours. */
bool range_is_accessible(uint64_t address, uint64_t size, bool write)
{
    for (bool first = true;; first = false) {
        const struct range *range = ranges_find(&mappings, address);
        if (!range || !range_allows(range, write))
            return false;
        uint64_t room = range->base + range->size - address;
        if (range->kind != RANGE_MAPPED)
            return first && size <= room;
        if (size <= room)
            return true;
        address += room;
        size -= room;
    }
}

bool range_is_pinned(const void *address, uint64_t size)
{
    const struct range *range = ranges_find(&pinned, (uintptr_t)address);
    if (!range && (range = ranges_find(&mappings, (uintptr_t)address)) && !is_open_to_cpu(range))
        return false;
    return range && size <= range->base + range->size - (uintptr_t)address;
}
