#include <inttypes.h>
#include <stdlib.h>

#include "client/ctl/figures.h"
#include "client/ctl/models/export.h"
#include "client/ctl/models/listing.h"
#include "client/ctl/output.h"
#include "client/ctl/tenants.h"
#include "client/ctl/turns.h"

static void add_bundle_row(struct table *table, const gpupool_bundle_info *info, bool with_switches)
{
    char *holders = holders_text(info);

    table_cell(table, "%s", info->name);
    table_cell(table, "%s", user_text(info->owner).chars);
    table_cell(table, "%03o", info->mode);
    table_cell(table, "%" PRIu64, info->version);
    table_bundle_state(table, info);
    table_cell(table, "%s", info->device_name);
    table_size(table, info->size);
    table_cell(table, "%" PRIu64, info->n_blocks);
    if (info->n_holders == 0)
        table_cell(table, "%s ago", age_text(info->idle_ms).chars);
    else
        table_cell(table, "%s",
                   bundle_count_holders(info, GPUPOOL_HOLDER_ASLEEP) == info->n_holders ? "asleep" : "now");
    if (with_switches)
        table_switches(table, info);
    table_cell(table, "%s", holders);
    free(holders);
}

/* Once for each GPU. */
static void print_unavailable(const gpupool_bundle_listing *listing)
{
    for (size_t i = 0; i < listing->count; i++) {
        const gpupool_bundle_info *info = listing->bundles[i];
        size_t first = 0;

        if (!*info->unavailable)
            continue;
        while (strcmp(listing->bundles[first]->device_name, info->device_name) != 0)
            first++;
        if (first == i)
            print_line(stdout, "%s is unavailable, and its bundles are kept: %s", info->device_name, info->unavailable);
    }
}

void bundles_print(const gpupool_bundle_listing *listing)
{
    struct table table = table_new("BUNDLE,OWNER,MODE,>VERSION,STATE,DEVICE,>SIZE,>BLOCKS,>LAST USE");
    bool with_switches = listing_has(listing, bundle_has_switched);

    if (with_switches)
        table_add_column(&table, ">SWITCHES");
    table_add_column(&table, "HOLDERS");
    for (size_t i = 0; i < listing->count; i++)
        add_bundle_row(&table, listing->bundles[i], with_switches);
    table_print(&table, stdout, 0);
    print_unavailable(listing);
}

void json_set_access(json_t *object, uint32_t uid, uint32_t gid, unsigned mode)
{
    json_set_text(object, "owner", user_text(uid).chars);
    json_set_number(object, "uid", uid);
    json_set_text(object, "group", group_text(gid).chars);
    json_set_number(object, "gid", gid);
    json_set(object, "mode", json_sprintf("%04o", mode));
}

static json_t *holder_json(const gpupool_bundle_holder *holder)
{
    json_t *object = must(json_object());

    json_set_number(object, "pid", holder->pid);
    json_set_number(object, "uid", holder->uid);
    json_set_text(object, "label", holder->label);
    json_set_text(object, "command", holder->command);
    json_set_number(object, "references", holder->references);
    json_set_text(object, "state", holder_state_name(holder->state));
    json_set_number(object, "waiting_ms", holder->waiting_ms);
    return object;
}

json_t *bundle_json(const gpupool_bundle_info *info)
{
    json_t *object = must(json_object());

    json_set_text(object, "name", info->name);
    json_set_access(object, info->owner, info->group, info->mode);
    json_set_number(object, "version", info->version);
    json_set_text(object, "state", bundle_state_name(info->state));
    json_set_text(object, "standing", bundle_standing_name(info->standing));
    json_set_text(object, "device", info->device_name);
    json_set_text(object, "unavailable", *info->unavailable ? info->unavailable : NULL);
    json_set_number(object, "size_bytes", info->size);
    json_set_number(object, "reserved_bytes", info->reserved_bytes);
    json_set_number(object, "host_copy_bytes", info->host_copy_bytes);
    json_set_number(object, "switches", info->switches);
    json_set_number(object, "switch_ms", info->switch_ns / NS_PER_MS);
    json_set_number(object, "block_count", info->n_blocks);
    json_set(object, "spillable", json_boolean(info->flags & GPUPOOL_BUNDLE_SPILLABLE));
    json_set(object, "survives_restart", json_boolean(info->survives));
    json_set_text(object, "source_key", *info->source_key ? info->source_key : NULL);
    json_set(object, "ttl_ms", info->ttl_ms > 0 ? json_integer(info->ttl_ms) : json_null());
    json_set_number(object, "age_ms", info->age_ms);
    json_set_number(object, "idle_ms", info->idle_ms);
    json_t *holders = json_set_array(object, "holders");
    for (size_t i = 0; i < info->n_holders; i++)
        json_push(holders, holder_json(&info->holders[i]));
    return object;
}

static void add_block_row(struct table *table, const gpupool_block *block)
{
    char shape[GPUPOOL_MAX_DIMS * sizeof("18446744073709551615, ")] = "";
    int used = 0;

    for (uint32_t i = 0; i < block->ndim; i++)
        used += snprintf(shape + used, sizeof(shape) - (size_t)used, "%s%" PRIu64, i ? ", " : "", block->shape[i]);
    if (block->alias_of)
        table_cell(table, "%s -> %s", block->tag, block->alias_of);
    else
        table_cell(table, "%s", block->tag);
    if (block->dtype == GPUPOOL_DTYPE_RAW)
        table_cell(table, "RAW(%" PRIu64 ")", block->element_size);
    else
        table_cell(table, "%s", gpupool_dtype_name(block->dtype));
    table_cell(table, "[%s]", shape);
    table_size(table, block->size);
}

void contents_print(gpupool_bundle *bundle)
{
    const char *key, *value;

    /* Not a table: a value can be megabytes long, and every row would be padded to it. */
    for (size_t i = 0; gpupool_bundle_metadata_at(bundle, i, &key, &value) == GPUPOOL_OK; i++) {
        if (i == 0)
            puts("\nMETADATA");
        print_line(stdout, "%s: %s", key, value);
    }
    if (gpupool_bundle_block_count(bundle) == 0)
        return;

    struct table table = table_new("TAG,TYPE,SHAPE,>SIZE");
    for (size_t i = 0; i < gpupool_bundle_block_count(bundle); i++) {
        gpupool_block block = export_block_at(bundle, i);
        add_block_row(&table, &block);
    }
    putchar('\n');
    table_print(&table, stdout, 0);
}

json_t *block_json(void *bundle, size_t index)
{
    gpupool_block block = export_block_at(bundle, index);
    json_t *object = must(json_object());

    json_set_text(object, "tag", block.tag);
    json_set_text(object, "dtype", gpupool_dtype_name(block.dtype));
    json_t *shape = json_set_array(object, "shape");
    for (uint32_t i = 0; i < block.ndim; i++)
        json_push(shape, json_integer((json_int_t)block.shape[i]));
    json_set_number(object, "size_bytes", block.size);
    json_set_number(object, "element_bytes", block.element_size);
    json_set_text(object, "alias_of", block.alias_of);
    return object;
}

json_t *metadata_json(gpupool_bundle *bundle)
{
    json_t *metadata = must(json_object());
    const char *key, *value;

    for (size_t i = 0; gpupool_bundle_metadata_at(bundle, i, &key, &value) == GPUPOOL_OK; i++)
        json_set_text(metadata, key, value);
    return metadata;
}
