#include "client/ctl/commands.h"
#include "client/ctl/models/export.h"
#include "client/ctl/models/listing.h"
#include "client/ctl/output.h"

struct found {
    gpupool_bundle_listing *bundles;
    gpupool_channel_info *channels;
    size_t n_channels;
    gpupool_bundle *opened; /* the current version, if a name was given */
};

static bool has_current_version(const gpupool_bundle_listing *listing)
{
    for (size_t i = 0; i < listing->count; i++)
        if (listing->bundles[i]->standing == GPUPOOL_BUNDLE_CURRENT &&
            listing->bundles[i]->state != GPUPOOL_BUNDLE_EMPTY)
            return true;
    return false;
}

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
    /* After the listing, so that this program is not among the holders. */
    return name && has_current_version(found->bundles) ? export_open(ctl, name, &found->opened, err) : 0;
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
    if (found->opened) {
        json_set_number(all, "version", gpupool_bundle_describe(found->opened)->version);
        json_set(all, "metadata", metadata_json(found->opened));
        json_set(all, "blocks", blocks_json(found->opened));
    }
    json_print(all);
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
        puts("no bundles or channels");
}

static int run_ls(struct invocation *ctl, struct error *err)
{
    struct found found = {0};

    int rc = ctl_connect(ctl, err);
    if (rc != 0)
        return rc;
    rc = find(ctl, ctl->n_args > 0 ? ctl->args[0] : NULL, &found, err);
    if (rc == 0 && option_given(ctl, "json"))
        print_json(&found);
    else if (rc == 0)
        print_tables(&found);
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
    .options = {OPTION_JSON},
    .run = run_ls,
};
