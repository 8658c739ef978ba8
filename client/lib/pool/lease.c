#include "client/lib/pool/lease.h"

#include <inttypes.h>
#include <stdlib.h>

void directory_init(struct directory *directory)
{
    pthread_mutex_init(&directory->lock, NULL);
    list_init(&directory->spare_leases);
}

void directory_deinit(struct directory *directory)
{
    for (size_t i = 0; i < DIRECTORY_LEAVES; i++)
        free(atomic_load_explicit(&directory->leaves[i], memory_order_relaxed));
    while (!list_is_empty(&directory->spare_leases))
        free(list_pop(&directory->spare_leases, struct lease, link));
    pthread_mutex_destroy(&directory->lock);
}

static bool make_leaves(struct directory *directory, uint64_t base, uint64_t size)
{
    const unsigned shift = GRANULE_BITS + LEAF_BITS;

    for (uint64_t i = base >> shift; i <= (base + size - 1) >> shift; i++) {
        if (!directory->leaves[i])
            directory->leaves[i] = calloc(LEAF_ENTRIES, sizeof(directory_entry));
        if (!directory->leaves[i])
            return false;
    }
    return true;
}

/* A device reset unmaps a lease behind our back, so by the time it is removed its entries may be another's. */
static void set_entries(struct directory *directory, struct lease *lease, bool present)
{
    const struct span *span = &lease->span;

    for (uint64_t granule = span->base >> GRANULE_BITS; granule < (span->base + span->size) >> GRANULE_BITS;
         granule++) {
        directory_entry *entry = &directory->leaves[granule / LEAF_ENTRIES][granule % LEAF_ENTRIES];

        if (present || atomic_load_explicit(entry, memory_order_relaxed) == lease)
            atomic_store_explicit(entry, present ? lease : NULL, memory_order_release);
    }
}

int lease_new(struct directory *directory, const struct grant *grant, struct lease **out, struct error *err)
{
    uint64_t base = (uintptr_t)grant->mapping->view.base;
    uint64_t size = grant->mapping->view.size;
    struct lease *lease = NULL;
    struct span span;

    if ((base + size) >> ADDRESS_BITS)
        return error_set(err, GPUPOOL_E_LIMIT, "a node was mapped at %#" PRIx64 ", beyond the first %d bits of address",
                         base, ADDRESS_BITS);
    if (!span_init(&span, base, size))
        return error_no_heap(err);

    pthread_mutex_lock(&directory->lock);
    if (make_leaves(directory, base, size))
        lease = list_is_empty(&directory->spare_leases) ? calloc(1, sizeof(*lease))
                                                        : list_pop(&directory->spare_leases, struct lease, link);
    if (lease) {
        lease->span = span;
        lease->grant = *grant;
        lease->tainted = false;
        set_entries(directory, lease, true);
    }
    pthread_mutex_unlock(&directory->lock);

    if (!lease) {
        span_deinit(&span);
        return error_no_heap(err);
    }
    *out = lease;
    return 0;
}

struct grant lease_free(struct directory *directory, struct lease *lease)
{
    struct grant grant = lease->grant;

    span_deinit(&lease->span);
    pthread_mutex_lock(&directory->lock);
    set_entries(directory, lease, false);
    list_append(&directory->spare_leases, &lease->link);
    pthread_mutex_unlock(&directory->lock);
    return grant;
}
