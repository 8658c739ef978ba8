#include "tests/compat/scripts.h"

#include <stdio.h>
#include <string.h>

#include "common/base.h"

#define TEXT "the same bytes"

static bool holds(struct stage *stage, bool condition, const char *what)
{
    if (!condition && !stage->failed)
        snprintf(stage->why, sizeof(stage->why), "%s; the last error was: %s", what, gpupool_last_error());
    stage->failed |= !condition;
    return condition;
}

#define HOLDS(condition) holds(stage, condition, "not true: " #condition)
#define OK(call) holds(stage, (call) == GPUPOOL_OK, "failed: " #call)

static bool is_text(const void *bytes, size_t size)
{
    return size >= sizeof(TEXT) && memcmp(bytes, TEXT, sizeof(TEXT)) == 0;
}

static void *share_text(struct stage *stage, int64_t hold_ms, gpupool_ticket *ticket)
{
    gpupool_share_options options = {.struct_size = sizeof(options), .hold_ms = hold_ms};
    void *memory = NULL;

    if (!OK(gpupool_alloc(stage->first, GPUPOOL_HOST, sizeof(TEXT), &memory)))
        return NULL;
    memcpy(memory, TEXT, sizeof(TEXT));
    OK(gpupool_share(stage->first, memory, &options, ticket));
    return memory;
}

static void *open_text(struct stage *stage, const gpupool_ticket *ticket)
{
    void *opened = NULL;
    size_t size = 0;

    if (OK(gpupool_open(stage->second, ticket, &opened, &size)))
        HOLDS(is_text(opened, size) && ((volatile char *)opened)[size - 1] == '\0');
    return opened;
}

static void use_pool(struct stage *stage)
{
    gpupool_ticket plain = {0}, held = {0};
    gpupool_device_info device;
    size_t count = 0;
    void *nothing = NULL;

    OK(gpupool_devices(stage->first, &device, 1, &count));
    OK(gpupool_mem_info(stage->first, GPUPOOL_HOST, &count, NULL));
    void *kept = share_text(stage, 0, &plain);
    OK(gpupool_free(stage->first, share_text(stage, 60000, &held)));
    OK(gpupool_free(stage->second, open_text(stage, &plain)));
    OK(gpupool_free(stage->second, open_text(stage, &held)));
    OK(gpupool_trim(stage->second));
    OK(gpupool_free(stage->first, kept));
    OK(gpupool_trim(stage->first));
    HOLDS(gpupool_open(stage->second, &plain, &nothing, NULL) == GPUPOOL_E_NOT_FOUND);
    HOLDS(gpupool_alloc(stage->second, GPUPOOL_HOST, GIB, &nothing) == GPUPOOL_E_NO_MEMORY);
}

static void publish(struct stage *stage)
{
    const gpupool_block_spec specs[] = {
        {.tag = "matrix", .dtype = GPUPOOL_DTYPE_BF16, .ndim = 2, .shape = {3, 5}},
        {.tag = "text", .dtype = GPUPOOL_DTYPE_U8, .ndim = 1, .shape = {sizeof(TEXT)}},
        {.tag = "tied", .dtype = GPUPOOL_DTYPE_U8, .ndim = 1, .shape = {sizeof(TEXT)}, .alias_of = "text"},
    };
    gpupool_bundle_options options = {.struct_size = sizeof(options),
                                      .flags = GPUPOOL_BUNDLE_REPLACE | GPUPOOL_BUNDLE_SPILLABLE,
                                      .source_key = "key"};
    gpupool_bundle *draft = NULL;

    if (OK(gpupool_bundle_create(stage->first, "model", GPUPOOL_HOST, specs, ARRAY_SIZE(specs), &options, &draft)) &&
        OK(gpupool_bundle_set_metadata(draft, "format", "pt")) &&
        OK(gpupool_bundle_write(draft, 1, 0, TEXT, sizeof(TEXT))))
        OK(gpupool_bundle_commit(draft, NULL));
    gpupool_bundle_close(draft);
}

static gpupool_bundle *read_model(struct stage *stage)
{
    gpupool_bundle *bundle = NULL;
    const char *key = NULL, *value = NULL;
    gpupool_block block;

    if (!OK(gpupool_bundle_open(stage->second, "model", NULL, &bundle)))
        return NULL;
    if (OK(gpupool_bundle_find(bundle, "tied", &block)))
        HOLDS(is_text(block.data, block.size) && block.alias_of && strcmp(block.alias_of, "text") == 0);
    if (OK(gpupool_bundle_block(bundle, 0, &block)))
        HOLDS(strcmp(block.tag, "matrix") == 0 && block.dtype == GPUPOOL_DTYPE_BF16 && block.shape[1] == 5);
    if (OK(gpupool_bundle_metadata_at(bundle, 0, &key, &value)))
        HOLDS(strcmp(key, "format") == 0 && strcmp(value, "pt") == 0);
    HOLDS(strcmp(gpupool_bundle_describe(bundle)->source_key, "key") == 0);
    return bundle;
}

static void list_bundles(struct stage *stage)
{
    gpupool_bundle_listing *listing = NULL;

    if (OK(gpupool_bundle_list(stage->first, NULL, &listing)))
        HOLDS(listing->count > 0 && strcmp(listing->bundles[0]->name, "model") == 0);
    gpupool_bundle_listing_free(listing);
}

static void use_bundles(struct stage *stage)
{
    gpupool_bundle *missing = NULL, *draft = NULL;
    int must_load = 0;

    publish(stage);
    gpupool_bundle *old = read_model(stage);
    publish(stage);
    list_bundles(stage);
    gpupool_bundle_close(read_model(stage));
    OK(gpupool_bundle_remove(stage->first, "model"));
    HOLDS(gpupool_bundle_open(stage->second, "model", NULL, &missing) == GPUPOOL_E_NOT_FOUND);
    gpupool_bundle_close(old);
    OK(gpupool_bundle_open_or_create(stage->second, "other", GPUPOOL_HOST, NULL, 0, &draft, &must_load));
    HOLDS(must_load);
    gpupool_bundle_close(draft);
}

struct parties {
    gpupool_producer *producer;
    gpupool_consumer *consumer;
};

static struct parties join(struct stage *stage, const char *name, gpupool_delivery delivery)
{
    gpupool_channel_options options = {.struct_size = sizeof(options), .delivery = delivery, .spin_us = -1};
    struct parties parties = {0};

    OK(gpupool_consumer_open(stage->second, name, &options, &parties.consumer));
    OK(gpupool_producer_open(stage->first, name, GPUPOOL_HOST, sizeof(TEXT), 2, &options, &parties.producer));
    return parties;
}

static void pass_cell(struct stage *stage, struct parties parties)
{
    gpupool_cell cell;

    if (parties.producer && OK(gpupool_acquire(parties.producer, 0, &cell))) {
        memcpy(cell.data, TEXT, min_u64(cell.capacity, sizeof(TEXT)));
        OK(gpupool_send(parties.producer, &cell));
    }
    if (parties.consumer && OK(gpupool_receive(parties.consumer, 0, &cell))) {
        HOLDS(is_text(cell.data, cell.size));
        OK(gpupool_release(parties.consumer, &cell));
    }
}

static void leave(struct stage *stage, struct parties parties)
{
    if (parties.consumer)
        OK(gpupool_consumer_stop(parties.consumer));
    if (parties.producer)
        OK(gpupool_producer_finish(parties.producer, 0));
    gpupool_consumer_close(parties.consumer);
    gpupool_producer_close(parties.producer);
}

static void list_channel(struct stage *stage, const char *name)
{
    gpupool_channel_info *list = NULL;
    size_t count = 0;

    if (OK(gpupool_channel_list(stage->first, name, &list, &count)))
        HOLDS(count == 1 && list->sent == 1 && list->n_consumers == 1 && list->consumers->received == 1);
    gpupool_channel_list_free(list);
}

static void use_channels(struct stage *stage)
{
    for (gpupool_delivery delivery = GPUPOOL_DELIVERY_BROADCAST; delivery <= GPUPOOL_DELIVERY_QUEUE; delivery++) {
        const char *name = delivery == GPUPOOL_DELIVERY_QUEUE ? "jobs" : "frames";
        struct parties parties = join(stage, name, delivery);
        pass_cell(stage, parties);
        list_channel(stage, name);
        leave(stage, parties);
    }
}

void script_inherit(struct stage *stage)
{
    list_bundles(stage);
    gpupool_bundle_close(read_model(stage));
    list_channel(stage, "frames");
}

static void live_through_restart(struct stage *stage)
{
    gpupool_bundle *draft = NULL;
    gpupool_ticket ticket = {0};
    int must_load = 0;

    publish(stage);
    gpupool_bundle *old = read_model(stage);
    publish(stage);
    OK(gpupool_bundle_open_or_create(stage->first, "other", GPUPOOL_HOST, NULL, 0, &draft, &must_load));
    void *memory = share_text(stage, 0, &ticket), *opened = open_text(stage, &ticket);
    struct parties parties = join(stage, "frames", GPUPOOL_DELIVERY_BROADCAST);
    pass_cell(stage, parties);

    if (stage->restart_daemon)
        stage->restart_daemon();
    script_inherit(stage);
    pass_cell(stage, parties);
    leave(stage, parties);
    OK(gpupool_free(stage->second, opened));
    OK(gpupool_free(stage->first, memory));
    gpupool_bundle_close(draft);
    gpupool_bundle_close(old);
    OK(gpupool_bundle_remove(stage->first, "model"));
}

const struct script scripts[SCRIPTS] = {
    [SCRIPT_POOL] = {"pool", use_pool},
    [SCRIPT_BUNDLES] = {"bundles", use_bundles},
    [SCRIPT_CHANNELS] = {"channels", use_channels},
    [SCRIPT_RESTART] = {"restart", live_through_restart},
};

void script_run(void (*run)(struct stage *stage), struct stage *stage)
{
    gpupool_options options = {.struct_size = sizeof(options), .socket_path = stage->socket_path, .label = "script"};

    if (OK(gpupool_connect(&options, &stage->first)) && OK(gpupool_connect(&options, &stage->second)))
        run(stage);
    gpupool_disconnect(stage->second);
    gpupool_disconnect(stage->first);
}
