#include <inttypes.h>

#include "tests/chaos/worker.h"

#define WEIGHTS "weights"

const char *bundle_name(unsigned index)
{
    static char name[32];

    snprintf(name, sizeof(name), "bundle-%u", index);
    return name;
}

static uint64_t committed_version(unsigned index)
{
    return index < BUNDLES ? board->committed[index] : 0;
}

static void note_commit(unsigned index, uint64_t before, uint64_t version)
{
    board->tallies[TALLY_COMMITS]++;
    if (index == BUNDLES)
        return;
    if (version <= before)
        die("LOST BUNDLE: %s got version %" PRIu64 " after version %" PRIu64, bundle_name(index), version, before);
    while (before < version && !atomic_compare_exchange_weak(&board->committed[index], &before, version))
        continue;
}

bool bundle_publish(gpupool *pool, unsigned index, uint64_t stamp)
{
    gpupool_block_spec spec = {.tag = WEIGHTS, .ndim = 1, .shape = {1 + stamp % (128 * KIB)}};
    gpupool_bundle_options options = {.struct_size = sizeof(options),
                                      .flags = GPUPOOL_BUNDLE_REPLACE | GPUPOOL_BUNDLE_SPILLABLE};
    uint64_t before = committed_version(index);
    gpupool_bundle *draft = NULL;
    gpupool_block block;
    char text[24];

    if (!WORKED(gpupool_bundle_create(pool, bundle_name(index), test_device, &spec, 1, &options, &draft), GPUPOOL_OK))
        return false;
    snprintf(text, sizeof(text), "%" PRIu64, stamp);
    assert_ok(gpupool_bundle_set_metadata(draft, "stamp", text));
    assert_ok(gpupool_bundle_find(draft, WEIGHTS, &block));
    stamp_write(block.device, block.data, block.size, stamp);
    /* A draft does not survive a restart. */
    bool committed = WORKED(gpupool_bundle_commit(draft, NULL), GPUPOOL_E_NOT_FOUND);
    if (committed)
        note_commit(index, before, gpupool_bundle_describe(draft)->version);
    gpupool_bundle_close(draft);
    return committed;
}

bool bundle_verify(gpupool *pool, unsigned index)
{
    uint64_t committed = committed_version(index);
    gpupool_bundle *bundle = NULL;
    const char *stamp = NULL;
    gpupool_block block;

    if (!WORKED(gpupool_bundle_open(pool, bundle_name(index), NULL, &bundle),
                committed ? GPUPOOL_OK : GPUPOOL_E_NOT_FOUND))
        return false;
    if (gpupool_bundle_describe(bundle)->version < committed)
        die("LOST BUNDLE: %s is older than its committed version %" PRIu64, bundle_name(index), committed);
    assert_ok(gpupool_bundle_metadata(bundle, "stamp", &stamp));
    assert_ok(gpupool_bundle_find(bundle, WEIGHTS, &block));
    stamp_check(block.device, block.data, block.size, strtoull(stamp, NULL, 10), "a bundle");
    board->tallies[TALLY_BUNDLES]++;
    gpupool_bundle_close(bundle);
    return true;
}
