#include "client/ctl/models/export.h"

#include <assert.h>
#include <stdlib.h>

#include "client/ctl/output.h"

#define CHUNK (8 * MIB)

int export_open(struct invocation *ctl, const char *name, gpupool_bundle **out, struct error *err)
{
    gpupool_bundle_options options = {.struct_size = sizeof(options), .flags = GPUPOOL_BUNDLE_NO_LOAD};

    int rc = ctl_connect(ctl, err);
    return rc != 0 ? rc : library_result(gpupool_bundle_open(ctl->pool, name, &options, out), err);
}

gpupool_block export_block_at(gpupool_bundle *bundle, size_t index)
{
    gpupool_block block;
    gpupool_status status = gpupool_bundle_block(bundle, index, &block);

    assert(status == GPUPOOL_OK);
    return block;
}

int sink_open_stdout(struct sink *out, struct error *err)
{
    *out = (struct sink){.stream = stdout, .name = "standard output"};
    return refuse_terminal_output(err);
}

int sink_write(struct sink *sink, const void *bytes, size_t size, struct error *err)
{
    return fwrite(bytes, 1, size, sink->stream) == size ? 0 : error_errno(err, "cannot write to %s", sink->name);
}

int export_block(gpupool_bundle *bundle, const gpupool_block *block, struct sink *sink, struct error *err)
{
    char *staging = block->device != GPUPOOL_HOST && block->size > 0 ? must(malloc(min_u64(block->size, CHUNK))) : NULL;
    int rc = 0;

    for (size_t at = 0; rc == 0 && at < block->size; at += CHUNK) {
        size_t size = min_u64(block->size - at, CHUNK);
        if (staging)
            rc = library_result(gpupool_bundle_read(bundle, block->index, at, staging, size), err);
        if (rc == 0)
            rc = sink_write(sink, staging ? staging : (char *)block->data + at, size, err);
        sink->written += size;
        if (sink->progress)
            progress_show(sink->progress, sink->written);
    }
    free(staging);
    return rc;
}
