/* Bundles, their blocks and channels as `ls` shows them: each as a table on standard output, or as JSON. */
#pragma once

#include <gpupool/bundle.h>
#include <gpupool/channel.h>
#include <jansson.h>

void bundles_print(const gpupool_bundle_listing *listing);
json_t *bundle_json(const gpupool_bundle_info *info);

void contents_print(gpupool_bundle *bundle); /* its blocks and metadata */
json_t *block_json(void *bundle, size_t index);
json_t *metadata_json(gpupool_bundle *bundle);

void channels_print(const gpupool_channel_info *channels, size_t count); /* and their parties */
json_t *channel_json(const gpupool_channel_info *channel);

/* Sets owner, uid, group, gid and mode. */
void json_set_access(json_t *object, uint32_t uid, uint32_t gid, unsigned mode);
