/* The calls that take a name and no handle. */
#include <stdlib.h>

#include "client/lib/bundle/request.h"

static int call_by_name(gpupool *pool, const char *name, Wire__BundleName *wire, Wire__BundleRequest request,
                        struct call call)
{
    int rc = context_check(pool, thread_error());

    if (rc == 0)
        rc = bundle_name_to_wire(pool, name, wire, thread_error());
    if (rc == 0)
        rc = bundle_call(pool, &call, &request, WIRE__BUNDLE_REPLY__BODY__NOT_SET, thread_error());
    call_end(&call);
    return rc;
}

gpupool_status gpupool_bundle_remove(gpupool *pool, const char *name)
{
    Wire__BundleName wire;

    /* Sent again after a restart, it could remove a version that was committed in between. */
    return call_by_name(pool, name, &wire, BUNDLE_REQUEST(REMOVE, .remove = &wire),
                        (struct call){CALL_INIT, .once = true});
}

gpupool_status gpupool_bundle_spill(gpupool *pool, const char *name)
{
    Wire__BundleName wire;

    return call_by_name(pool, name, &wire, BUNDLE_REQUEST(SPILL, .spill = &wire),
                        (struct call){CALL_INIT, .slow = true});
}

struct listing {
    gpupool_bundle_listing public;
    gpupool_bundle_info *infos[];
};

void gpupool_bundle_listing_free(gpupool_bundle_listing *listing)
{
    for (size_t i = 0; listing && i < listing->count; i++)
        free(((struct listing *)listing)->infos[i]);
    free(listing);
}

static int read_listing(const Wire__BundleListing *wire, gpupool_bundle_listing **out, struct error *err)
{
    struct listing *listing = calloc(1, sizeof(*listing) + wire->n_bundles * sizeof(gpupool_bundle_info *));
    int rc = 0;

    if (!listing)
        return error_no_heap(err);
    listing->public.bundles = (const gpupool_bundle_info *const *)listing->infos;
    listing->public.count = wire->n_bundles;
    for (size_t i = 0; rc == 0 && i < wire->n_bundles; i++)
        rc = bundle_info_from_wire(wire->bundles[i], NULL, &listing->infos[i], err);
    if (rc == 0)
        *out = &listing->public;
    else
        gpupool_bundle_listing_free(&listing->public);
    return rc;
}

gpupool_status gpupool_bundle_list(gpupool *pool, const char *name, gpupool_bundle_listing **out)
{
    struct error *err = thread_error();
    Wire__BundleName wire = WIRE__BUNDLE_NAME__INIT;
    Wire__BundleRequest request = BUNDLE_REQUEST(LIST, .list = &wire);
    struct call call = {CALL_INIT};

    int rc = context_check(pool, err);
    if (rc == 0 && !out)
        rc = error_set(err, GPUPOOL_E_INVALID, "gpupool_bundle_list() was given no place for the listing");
    if (rc == 0 && name)
        rc = bundle_name_to_wire(pool, name, &wire, err);
    if (rc == 0)
        rc = bundle_call(pool, &call, &request, WIRE__BUNDLE_REPLY__BODY_LISTING, err);
    if (rc == 0)
        rc = read_listing(call.reply->bundle->listing, out, err);
    call_end(&call);
    return rc;
}
