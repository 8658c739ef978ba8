/* For tests of bundles. A *sample* is a bundle on test_device with one block, "data", whose bytes are all the same. */
#pragma once

#include <stdatomic.h>

#include "tests/support/harness.h"

/* BUNDLE_OPTIONS(.mode = 0640) */
#define BUNDLE_OPTIONS(...) (&(gpupool_bundle_options){.struct_size = sizeof(gpupool_bundle_options), __VA_ARGS__})
#define SPILLABLE BUNDLE_OPTIONS(.flags = GPUPOOL_BUNDLE_SPILLABLE)

gpupool_block_spec bytes_spec(const char *tag, uint64_t size);
gpupool_block block_by_tag(gpupool_bundle *bundle, const char *tag);

gpupool_status sample_create(gpupool *pool, const char *name, size_t size, const gpupool_bundle_options *options,
                             gpupool_bundle **out);
gpupool_bundle *sample_draft(gpupool *pool, const char *name, size_t size, unsigned char value,
                             const gpupool_bundle_options *options);
void sample_publish(gpupool *pool, const char *name, size_t size, unsigned char value,
                    const gpupool_bundle_options *options);                /* and closes it */
void sample_load(gpupool_bundle *draft, size_t size, unsigned char value); /* defines and fills a loader's draft */

gpupool_bundle *sample_open(gpupool *pool, const char *name);
void assert_sample(gpupool_bundle *bundle, unsigned char value);
void assert_named_sample(gpupool *pool, const char *name, unsigned char value); /* opens and closes it */

/* The listing of one name. `last` is its last entry, without its pointers; all zero if it has none. */
struct listed {
    size_t count;
    gpupool_bundle_info last;
};
struct listed bundle_listed(gpupool *pool, const char *name);

/* Removes every bundle that the caller can see. */
void bundles_remove_all(gpupool *pool);

/* What a context has been told of the bundle "model". */
struct news {
    atomic_uint replaced, removed, lost, reconnected;
    _Atomic uint64_t version;
};
gpupool *connect_for_news(struct news *news);
