/* Bundle requests, and the replies as the API gives them. */
#pragma once

#include "client/lib/session/device.h"
#include "client/lib/session/rpc.h"

/* BUNDLE_REQUEST(OPEN, .open = &open) */
#define BUNDLE_REQUEST(which, ...)                                                                                     \
    ((Wire__BundleRequest){.base = PROTOBUF_C_MESSAGE_INIT(&wire__bundle_request__descriptor),                         \
                           .body_case = WIRE__BUNDLE_REQUEST__BODY_##which,                                            \
                           __VA_ARGS__})

/* As rpc_call(). If `expect` is not set, the reply is empty. A grant has its info. */
int bundle_call(gpupool *pool, struct call *call, Wire__BundleRequest *request, Wire__BundleReply__BodyCase expect,
                struct error *err);

/* The result borrows from `given`. */
int bundle_name_to_wire(gpupool *pool, const char *given, Wire__BundleName *out, struct error *err);

/* Replaces *info, which may be NULL, with one allocation. `home` is the bundle's device, or NULL if not looked up. */
int bundle_info_from_wire(const Wire__BundleInfo *wire, const struct device *home, gpupool_bundle_info **info,
                          struct error *err);

/* The committed version that has the name, in a listing of one name; NULL if there is none. */
const gpupool_bundle_info *bundle_listing_current(const gpupool_bundle_listing *listing);

static inline bool bundle_is_published(const gpupool_bundle_info *info)
{
    return info->standing == GPUPOOL_BUNDLE_CURRENT && info->state != GPUPOOL_BUNDLE_EMPTY;
}
