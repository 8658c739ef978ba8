#include "client/ctl/commands.h"
#include "client/ctl/models/export.h"
#include "client/ctl/models/listing.h"
#include "client/ctl/output.h"
#include "client/ctl/tenants.h"
#include "client/lib/bundle/request.h"

struct found {
    gpupool_bundle_listing *bundles;
    gpupool_channel_info *channels;
    size_t n_channels;
    gpupool_bundle *opened; /* the current version, if a name was given */
};

static int find(struct invocation *ctl, const char *name, struct found *found, struct error *err)
{
    int rc = library_result(gpupool_bundle_list(ctl->pool, name, &found->bundles), err);
    if (rc != 0)
        return rc;
    gpupool_status status = gpupool_channel_list(ctl->pool, name, &found->channels, &found->n_channels);
    if (status != GPUPOOL_OK && status != GPUPOOL_E_NOT_FOUND)
        return library_result(status, err);
    if (name && found->bundles->count + found->n_channels == 0)
        return error_set(err, GPUPOOL_E_NOT_FOUND,
                         "there is no bundle or channel \"%s\" that you may read; another user's is ~USER/NAME", name);
    if (!name || !bundle_listing_current(found->bundles))
        return 0;
    gpupool_bundle_options options = {.struct_size = sizeof(options), .flags = GPUPOOL_BUNDLE_CATALOG_ONLY};
    return library_result(gpupool_bundle_open(ctl->pool, name, &options, &found->opened), err);
}

static void print_json(const struct found *found)
{
    json_t *all = must(json_object());

    json_t *bundles = json_set_array(all, "bundles");
    for (size_t i = 0; i < found->bundles->count; i++)
        json_push(bundles, bundle_json(found->bundles->bundles[i]));
    json_t *channels = json_set_array(all, "channels");
    for (size_t i = 0; i < found->n_channels; i++)
        json_push(channels, channel_json(&found->channels[i]));
    if (!found->opened) {
        json_print(all);
        return;
    }
    json_set_number(all, "version", gpupool_bundle_describe(found->opened)->version);
    json_set(all, "metadata", metadata_json(found->opened));
    json_print_with_array(all, "blocks", gpupool_bundle_block_count(found->opened), block_json, found->opened);
}

static void print_tables(const struct found *found)
{
    if (found->bundles->count > 0)
        bundles_print(found->bundles);
    if (found->opened)
        contents_print(found->opened);
    if (found->bundles->count > 0 && found->n_channels > 0)
        putchar('\n');
    if (found->n_channels > 0)
        channels_print(found->channels, found->n_channels);
    if (found->bundles->count + found->n_channels == 0)
        puts("No bundles or channels.");
}

/* As another command of this user would take it. */
static void print_name(const char *name, uint32_t owner, uint32_t own_uid)
{
    if (owner == own_uid)
        print_line(stdout, "%s", name);
    else
        print_line(stdout, "~%s/%s", user_text(owner).chars, name);
}

static void print_channel_names(const struct found *found, uint32_t own_uid)
{
    for (size_t i = 0; i < found->n_channels; i++)
        print_name(found->channels[i].name, found->channels[i].uid, own_uid);
}

static void print_names(const gpupool_bundle_listing *listing, uint32_t own_uid)
{
    for (size_t i = 0; i < listing->count; i++) {
        const gpupool_bundle_info *info = listing->bundles[i];
        if (bundle_is_published(info))
            print_name(info->name, info->owner, own_uid);
    }
}

static void print_tags(gpupool_bundle *bundle)
{
    for (size_t i = 0; i < gpupool_bundle_block_count(bundle); i++)
        print_line(stdout, "%s", export_block_at(bundle, i).tag);
}

static void print(const struct invocation *ctl, const struct found *found)
{
    if (option_given(ctl, "json"))
        print_json(found);
    else if (option_given(ctl, "channel-names"))
        print_channel_names(found, rpc_session(ctl->pool).uid);
    else if (!option_given(ctl, "names"))
        print_tables(found);
    else if (ctl->n_args == 0)
        print_names(found->bundles, rpc_session(ctl->pool).uid);
    else if (found->opened)
        print_tags(found->opened);
}

static int run_ls(struct invocation *ctl, struct error *err)
{
    struct found found = {0};

    if (option_given(ctl, "json") && option_given(ctl, "names"))
        return usage_error(err, "give --json or --names, not both");
    if (option_given(ctl, "channel-names") && (option_given(ctl, "json") || option_given(ctl, "names")))
        return usage_error(err, "--channel-names goes with neither --json nor --names");
    int rc = ctl_connect(ctl, err);
    if (rc != 0)
        return rc;
    rc = find(ctl, ctl->n_args > 0 ? ctl->args[0] : NULL, &found, err);
    if (rc == 0)
        print(ctl, &found);
    gpupool_bundle_close(found.opened);
    gpupool_channel_list_free(found.channels);
    gpupool_bundle_listing_free(found.bundles);
    return rc;
}

const struct command ls_command = {
    .name = "ls",
    .arguments = "[NAME]",
    .max_args = 1,
    .summary = "list bundles and channels, or a bundle's blocks",
    .details = "Lists the bundles and channels that you may read. With a NAME it lists only that\n"
               "one, and a bundle's metadata and blocks too. Another user's is ~USER/NAME, in\n"
               "quotes so that the shell leaves it alone.\n",
    .options = {OPTION_JSON,
                {"names", NULL, "print only bundles' names, or with NAME its tags, one a line"},
                {"channel-names", NULL, "print only channels' names, one a line"}},
    .run = run_ls,
};
