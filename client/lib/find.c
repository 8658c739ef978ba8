#include "client/lib/find.h"

#include <inttypes.h>

#include "client/lib/bundle/handle.h"
#include "client/lib/channel/registry.h"
#include "client/lib/pool/reclaim.h"

static bool find_around(gpupool *pool, uint64_t address, struct holding *out)
{
    struct locked_range locked;
    struct opened_info opened;

    if (range_lock(&pool->allocators->directory, address, &locked)) {
        *out = (struct holding){locked.arena->allocator, locked.range.address, locked.range.size, locked.lease->grant};
        range_unlock(&locked);
        if (locked.range.state != RANGE_PENDING)
            return true;
    }
    if (!opens_find(pool, address, &opened))
        return false;
    *out = (struct holding){opened.allocator, opened.address, opened.size, opened.grant, opened};
    return true;
}

static bool find_live(gpupool *pool, uint64_t address, struct holding *out)
{
    if (!find_around(pool, address, out))
        return false;
    return !allocator_notice_reset(out->allocator, NULL) || find_around(pool, address, out);
}

gpupool_status gpupool_find(gpupool *pool, const void *inside, gpupool_range *out)
{
    struct holding holding;

    int rc = context_check(pool, thread_error());
    if (rc != 0)
        return rc;
    if (!out)
        return error_set(thread_error(), GPUPOOL_E_INVALID, "gpupool_find() was given no place for the range");

    if (find_live(pool, (uintptr_t)inside, &holding))
        *out = (gpupool_range){pointer_to(holding.address), holding.size, holding.allocator->device->ordinal};
    else if (!bundles_find(pool, inside, out) && !channels_find(pool, inside, out))
        return error_set(thread_error(), GPUPOOL_E_NOT_FOUND, "%p is not inside anything that this context handed out",
                         inside);
    return GPUPOOL_OK;
}

bool is_in_node(gpupool *pool, uint64_t address)
{
    struct locked_range locked;

    if (!lease_lock(&pool->allocators->directory, address, &locked))
        return attachments_cover(pool, address);
    range_unlock(&locked);
    return true;
}

int refuse_pointer(gpupool *pool, uint64_t address, struct error *err)
{
    gpupool_range range;

    if (gpupool_find(pool, pointer_to(address), &range) != GPUPOOL_OK)
        return error_set(err, GPUPOOL_E_INVALID,
                         "%p is not an allocation of this context: it has been freed already, or came from elsewhere",
                         pointer_to(address));
    if (range.base != pointer_to(address))
        return error_set(err, GPUPOOL_E_INVALID, "%p is %" PRIu64 " bytes into the %zu at %p; give the start",
                         pointer_to(address), address - (uintptr_t)range.base, range.size, range.base);
    return error_set(err, GPUPOOL_E_INVALID, "%p belongs to a bundle or a channel, and is not an allocation",
                     pointer_to(address));
}

int holding_find(gpupool *pool, uint64_t address, struct holding *out, struct error *err)
{
    return find_live(pool, address, out) && out->address == address ? 0 : refuse_pointer(pool, address, err);
}
