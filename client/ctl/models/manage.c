/* spill and rm. */
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>

#include "client/ctl/commands.h"
#include "client/ctl/turns.h"

/* As rm(1) does, this goes on after a failure. It prints each error but the last, which it returns. */
static int for_each_name(struct invocation *ctl, int (*act)(gpupool *, const char *, struct error *), struct error *err)
{
    int rc = ctl_connect(ctl, err);

    for (int i = 0; ctl->pool && i < ctl->n_args; i++) {
        struct error failure;
        if (act(ctl->pool, ctl->args[i], &failure) == 0)
            continue;
        if (rc != 0)
            print_line(stderr, "gpupoolctl: %s", err->text);
        *err = failure;
        rc = (int)failure.status;
    }
    return rc;
}

static int spill(gpupool *pool, const char *name, struct error *err)
{
    int rc = library_result(gpupool_bundle_spill(pool, name), err);

    if (rc == 0)
        print_line(stdout, "spilled %s to host memory; opening or waking it loads it again", name);
    return rc;
}

static int remove_bundle(gpupool *pool, const char *name, struct error *err)
{
    gpupool_bundle_listing *listing = NULL;

    int rc = library_result(gpupool_bundle_remove(pool, name), err);
    if (rc != 0)
        return rc;
    print_line(stdout, "removed %s", name);
    rc = library_result(gpupool_bundle_list(pool, name, &listing), err);
    for (size_t i = 0; rc == 0 && i < listing->count; i++) {
        const gpupool_bundle_info *info = listing->bundles[i];
        if (info->standing == GPUPOOL_BUNDLE_CURRENT || info->n_holders == 0)
            continue;
        char *holders = holders_text(info);
        print_line(stdout, "version %" PRIu64 " (%s on %s) is still held by %s", info->version,
                   size_text(info->size).chars, info->state == GPUPOOL_BUNDLE_READY ? "host" : info->device_name,
                   holders);
        free(holders);
    }
    gpupool_bundle_listing_free(listing);
    return rc;
}

static int remove_channel(gpupool *pool, const char *name, struct error *err)
{
    int rc = library_result(gpupool_channel_remove(pool, name), err);

    if (rc == 0)
        print_line(stdout, "removed channel %s and its waiting cells", name);
    return rc;
}

static int remove_either(gpupool *pool, const char *name, struct error *err)
{
    struct error for_channel;

    int rc = remove_bundle(pool, name, err);
    if (rc != GPUPOOL_E_NOT_FOUND)
        return rc;
    rc = remove_channel(pool, name, &for_channel);
    if (rc == GPUPOOL_E_NOT_FOUND)
        error_append(err, "; there is no channel of that name either");
    else if (rc != 0)
        *err = for_channel;
    return rc;
}

static int run_spill(struct invocation *ctl, struct error *err)
{
    return for_each_name(ctl, spill, err);
}

static int run_rm(struct invocation *ctl, struct error *err)
{
    return for_each_name(ctl, option_given(ctl, "channel") ? remove_channel : remove_either, err);
}

const struct command spill_command = {
    .name = "spill",
    .arguments = "NAME...",
    .min_args = 1,
    .max_args = INT_MAX,
    .summary = "move a bundle from its GPU to host memory",
    .details = "Moves bundles from their GPU to host memory, if nobody has them open or all who\n"
               "do are asleep. They are then READY, and opening or waking one loads it again.\n",
    .run = run_spill,
};

const struct command rm_command = {
    .name = "rm",
    .arguments = "NAME...",
    .min_args = 1,
    .max_args = INT_MAX,
    .summary = "remove a bundle, or a queue that nobody has open",
    .details = "Removes bundles. The name is free at once. Programs that have one open keep its\n"
               "bytes until they close it, and are named.\n"
               "A NAME that is no bundle's may be a queue channel's. If that has no producer or\n"
               "consumer, it is removed with the cells that wait in it.\n",
    .options = {{"channel", NULL, "remove only channels, even if a bundle has the name"}},
    .run = run_rm,
};
