/* This process's device addresses, which lie in a region that the CPU cannot touch, and its pinned host memory. */
#ifndef FAKECUDA_RANGE_H
#define FAKECUDA_RANGE_H

#include "tests/fakecuda/block.h"

enum range_kind {
    RANGE_ALLOCATED, /* cuMemAlloc */
    RANGE_OPENED,    /* cuIpcOpenMemHandle */
    RANGE_RESERVED,  /* cuMemAddressReserve */
    RANGE_MAPPED,    /* cuMemMap */
    RANGE_HOST_ALLOCATED,
    RANGE_HOST_REGISTERED,
};

struct range {
    uint64_t base, size;
    enum range_kind kind;
    struct context *context; /* which it dies with; NULL for VMM */
    struct block *block;
    CUmemAccess_flags access[FAKECUDA_GPUS]; /* of a VMM mapping, by GPU */
    unsigned opens;
    uint64_t exporter, exporter_address; /* of an opened range */
};

/* Sorted by address. Ranges never overlap. */
struct ranges {
    struct range **items;
    size_t count, capacity;
};

extern struct ranges reservations; /* allocated, opened and reserved ranges */
extern struct ranges mappings;     /* allocated, opened and mapped ranges */
extern struct ranges pinned;

void ranges_add(struct ranges *ranges, struct range *range);
void ranges_remove(struct ranges *ranges, const struct range *range);
struct range *ranges_find(const struct ranges *ranges, uint64_t inside);
struct range *ranges_find_base(const struct ranges *ranges, uint64_t base, enum range_kind kind);
bool ranges_overlap(const struct ranges *ranges, uint64_t base, uint64_t size);

struct range *range_reserve(enum range_kind kind, uint64_t size, uint64_t alignment); /* NULL if there is no room */
void range_free(struct range *range);                                                 /* of any kind */
void range_free_all_of(const struct context *context);
bool range_allows(const struct range *range, bool write); /* to its own GPU, and so to copies */
bool range_allows_kernel(const struct range *range, const struct context *context, bool write);
bool range_is_accessible(uint64_t address, uint64_t size, bool write);
bool range_is_pinned(const void *address, uint64_t size);

#endif
