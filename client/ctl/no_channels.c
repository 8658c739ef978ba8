/* Until the library has channels, there are none to list. */
#include <gpupool/channel.h>

__attribute__((weak)) gpupool_status gpupool_channel_list(gpupool *pool, const char *name, gpupool_channel_info **out,
                                                          size_t *count)
{
    (void)pool;
    (void)name;
    *out = NULL;
    *count = 0;
    return GPUPOOL_OK;
}

__attribute__((weak)) void gpupool_channel_list_free(gpupool_channel_info *list)
{
    (void)list;
}
