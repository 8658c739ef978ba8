/* This process's device addresses, which lie in a region that the CPU cannot touch, and its pinned host memory. */
#ifndef FAKECUDA_RANGE_H
#define FAKECUDA_RANGE_H

#include "tests/fakecuda/block.h"

#define LARGE_PAGE (UINT64_C(2) << 20)
#define SMALL_ALIGNMENT UINT64_C(512)

enum range_kind {
    RANGE_ALLOCATED, /* cuMemAlloc */
    RANGE_OPENED,    /* cuIpcOpenMemHandle */
    RANGE_RESERVED,  /* cuMemAddressReserve */
    RANGE_MAPPED,    /* cuMemMap */
    RANGE_MANAGED,   /* cuMemAllocManaged */
    RANGE_OF_POOL,   /* cuMemAllocAsync */
    RANGE_OF_GRAPH,  /* an allocation node */
    RANGE_HOST_ALLOCATED,
    RANGE_HOST_REGISTERED,
};

struct range {
    uint64_t base, size;
    enum range_kind kind;
    struct context *context; /* which it dies with; NULL for VMM, pools and graphs */
    struct block *block;
    CUmemAccess_flags access[FAKECUDA_GPUS]; /* of a VMM mapping, by GPU */
    uint64_t allocation;                     /* the handle behind a VMM mapping */
    uint64_t id;                             /* never reused */
    bool is_freed;                           /* as the program sees it: the free may still be queued */
    bool syncs_memops;                       /* only remembered */
    struct pool *pool;
    unsigned lives, nodes; /* see ordered.h */
    unsigned opens;
    uint64_t exporter, exporter_address; /* of an opened range */
};

/* Sorted by address. Ranges never overlap. */
struct ranges {
    struct range **items;
    size_t count, capacity;
};

extern struct ranges reservations; /* what takes addresses in the region */
extern struct ranges mappings;     /* what has a block */
extern struct ranges pinned;

void ranges_add(struct ranges *ranges, struct range *range);
void ranges_remove(struct ranges *ranges, const struct range *range);
struct range *ranges_find(const struct ranges *ranges, uint64_t inside);
struct range *ranges_find_base(const struct ranges *ranges, uint64_t base, enum range_kind kind);
bool ranges_overlap(const struct ranges *ranges, uint64_t base, uint64_t size);

struct range *range_reserve(enum range_kind kind, uint64_t size, uint64_t alignment); /* NULL if there is no room */
uint64_t range_charge(uint64_t size);                                                 /* what cuMemAlloc takes for it */
/* These two take the block. Memory that is open to the CPU, managed or on the host, lies outside the region. */
CUresult range_place(enum range_kind kind, struct block *block, struct range **out);
struct range *range_open_to_cpu(enum range_kind kind, struct block *block);
struct range *range_to_free(uint64_t base); /* an allocation that cuMemFree would take, or NULL */
void range_free(struct range *range);       /* of any kind */
void range_free_all_of(const struct context *context);
bool range_allows(const struct range *range, bool write); /* to its own GPU, and so to copies */
bool range_allows_kernel(const struct range *range, const struct context *context, bool write);
bool range_is_accessible(uint64_t address, uint64_t size, bool write);
bool range_is_pinned(const void *address, uint64_t size);

#endif
