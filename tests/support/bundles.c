#include "tests/support/bundles.h"

gpupool_block_spec bytes_spec(const char *tag, uint64_t size)
{
    return (gpupool_block_spec){.tag = tag, .dtype = GPUPOOL_DTYPE_U8, .ndim = 1, .shape = {size}};
}

gpupool_block block_by_tag(gpupool_bundle *bundle, const char *tag)
{
    gpupool_block block;

    assert_ok(gpupool_bundle_find(bundle, tag, &block));
    return block;
}

gpupool_status sample_create(gpupool *pool, const char *name, size_t size, const gpupool_bundle_options *options,
                             gpupool_bundle **out)
{
    gpupool_block_spec spec = bytes_spec("data", size);

    return gpupool_bundle_create(pool, name, test_device, &spec, 1, options, out);
}

static void fill_sample(gpupool_bundle *draft, unsigned char value)
{
    gpupool_block block = block_by_tag(draft, "data");

    device_fill(block.device, block.data, value, block.size);
}

gpupool_bundle *sample_draft(gpupool *pool, const char *name, size_t size, unsigned char value,
                             const gpupool_bundle_options *options)
{
    gpupool_bundle *draft;

    assert_ok(sample_create(pool, name, size, options, &draft));
    fill_sample(draft, value);
    return draft;
}

void sample_publish(gpupool *pool, const char *name, size_t size, unsigned char value,
                    const gpupool_bundle_options *options)
{
    gpupool_bundle *bundle = sample_draft(pool, name, size, value, options);

    assert_ok(gpupool_bundle_commit(bundle, NULL));
    gpupool_bundle_close(bundle);
}

void sample_load(gpupool_bundle *draft, size_t size, unsigned char value)
{
    gpupool_block_spec spec = bytes_spec("data", size);

    assert_ok(gpupool_bundle_define(draft, &spec, 1));
    fill_sample(draft, value);
}

gpupool_bundle *sample_open(gpupool *pool, const char *name)
{
    gpupool_bundle *bundle;

    assert_ok(gpupool_bundle_open(pool, name, NULL, &bundle));
    return bundle;
}

void assert_sample(gpupool_bundle *bundle, unsigned char value)
{
    gpupool_block block = block_by_tag(bundle, "data");

    if (block.size == 0 || !device_is_filled(block.device, block.data, value, block.size))
        die("bundle '%s' is not all 0x%02x", gpupool_bundle_describe(bundle)->name, value);
}

void assert_named_sample(gpupool *pool, const char *name, unsigned char value)
{
    gpupool_bundle *bundle = sample_open(pool, name);

    assert_sample(bundle, value);
    gpupool_bundle_close(bundle);
}

struct listed bundle_listed(gpupool *pool, const char *name)
{
    gpupool_bundle_listing *listing;

    assert_ok(gpupool_bundle_list(pool, name, &listing));
    struct listed listed = {.count = listing->count};
    if (listing->count > 0)
        listed.last = *listing->bundles[listing->count - 1];
    listed.last.name = listed.last.device_name = listed.last.source_key = NULL;
    listed.last.holders = NULL;
    gpupool_bundle_listing_free(listing);
    return listed;
}

void bundles_remove_all(gpupool *pool)
{
    gpupool_bundle_listing *listing;

    assert_ok(gpupool_bundle_list(pool, NULL, &listing));
    for (size_t i = 0; i < listing->count; i++) {
        const gpupool_bundle_info *info = listing->bundles[i];
        char name[GPUPOOL_MAX_NAME + 16];

        snprintf(name, sizeof(name), "~%u/%s", info->owner, info->name);
        if (info->version != 0 && info->standing == GPUPOOL_BUNDLE_CURRENT)
            assert_ok(gpupool_bundle_remove(pool, name));
    }
    gpupool_bundle_listing_free(listing);
}

static void on_event(const gpupool_event *event, void *arg)
{
    struct news *news = arg;

    if (event->type == GPUPOOL_EVENT_RECONNECTED)
        news->reconnected++;
    if (!event->name || strcmp(event->name, "model") != 0)
        return;
    assert_contains(event->message, "'model'");
    news->version = event->version;
    if (event->type == GPUPOOL_EVENT_BUNDLE_REPLACED)
        news->replaced++;
    else if (event->status == GPUPOOL_OK)
        news->removed++;
    else
        news->lost++;
}

gpupool *connect_for_news(struct news *news)
{
    return test_connect(&(gpupool_options){.notify = on_event, .notify_arg = news});
}
