#include "client/ctl/commands.h"
#include "client/ctl/models/export.h"

static int run_cat(struct invocation *ctl, struct error *err)
{
    gpupool_bundle *bundle = NULL;
    gpupool_block block;
    struct sink sink;

    int rc = sink_open_stdout(&sink, err);
    if (rc == 0)
        rc = export_open(ctl, ctl->args[0], &bundle, err);
    if (rc == 0)
        rc = library_result(gpupool_bundle_find(bundle, ctl->args[1], &block), err);
    if (rc == 0)
        rc = export_block(bundle, &block, &sink, err);
    gpupool_bundle_close(bundle);
    return rc;
}

const struct command cat_command = {
    .name = "cat",
    .arguments = "NAME TAG",
    .min_args = 2,
    .max_args = 2,
    .summary = "write a block's bytes to standard output",
    .details = "Writes a block's bytes to standard output. `gpupoolctl ls NAME` lists the tags.\n",
    .run = run_cat,
};
