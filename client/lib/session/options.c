#include "client/lib/session/options.h"

#include <errno.h>
#include <stdlib.h>

/* Far above any real struct, so that a struct_size that was never set is an error and not a long read. */
enum {
    MAX_STRUCT_SIZE = 4096,
    MAX_DEVICES = 1024
};

static int check_struct_size(size_t size, struct error *err)
{
    if (size < sizeof(size_t) || size > MAX_STRUCT_SIZE)
        return error_set(err, GPUPOOL_E_INVALID, "the options have a struct_size of %zu; set it to their sizeof", size);
    return 0;
}

int options_read(void *out, size_t size, const void *given, struct error *err)
{
    size_t given_size;

    memset(out, 0, size);
    if (given) {
        memcpy(&given_size, given, sizeof(given_size));
        int rc = check_struct_size(given_size, err);
        if (rc != 0)
            return rc;
        for (size_t i = size; i < given_size; i++)
            if (((const char *)given)[i] != 0)
                return error_set(err, GPUPOOL_E_INVALID,
                                 "the options set a field at byte %zu, which gpupool %s does not know; upgrade the "
                                 "library",
                                 i, GPUPOOL_VERSION);
        memcpy(out, given, min_u64(size, given_size));
    }
    memcpy(out, &size, sizeof(size));
    return 0;
}

static int check_options(const gpupool_options *options, struct error *err)
{
    if (options->label && strlen(options->label) > PROTOCOL_MAX_TEXT)
        return error_set(err, GPUPOOL_E_INVALID, "the label has %zu bytes; the limit is %d", strlen(options->label),
                         PROTOCOL_MAX_TEXT);
    if ((unsigned)options->sharing > GPUPOOL_SHARING_VMM)
        return error_set(err, GPUPOOL_E_INVALID, "the sharing option is %d, which is no gpupool_sharing",
                         (int)options->sharing);
    if (options->alloc_timeout_ms < -1)
        return error_set(err, GPUPOOL_E_INVALID, "alloc_timeout_ms is %d; give -1 to wait for good",
                         options->alloc_timeout_ms);
    if (options->n_devices > MAX_DEVICES || (options->n_devices > 0 && !options->devices))
        return error_set(err, GPUPOOL_E_INVALID, "n_devices is %zu, but `devices` is NULL or the limit of %d is passed",
                         options->n_devices, MAX_DEVICES);
    return 0;
}

int context_options_copy(gpupool_options *out, const gpupool_options *given, struct error *err)
{
    gpupool_options options;

    int rc = options_read(&options, sizeof(options), given, err);
    if (rc == 0)
        rc = check_options(&options, err);
    if (rc != 0)
        return rc;

    int *devices = options.n_devices > 0 ? calloc(options.n_devices, sizeof(int)) : NULL;
    if (devices)
        memcpy(devices, options.devices, options.n_devices * sizeof(int));
    *out = options;
    out->devices = devices;
    out->socket_path = strdup(socket_path_or_default(options.socket_path));
    out->label =
        strndup(options.label && *options.label ? options.label : program_invocation_short_name, PROTOCOL_MAX_TEXT);
    return out->socket_path && out->label && (devices || options.n_devices == 0) ? 0 : error_no_heap(err);
}

void context_options_free(gpupool_options *options)
{
    free((void *)options->socket_path);
    free((void *)options->label);
    free((void *)options->devices);
}

gpupool_status gpupool_get_options(gpupool *pool, gpupool_options *out)
{
    int rc = context_check(pool, thread_error());
    if (rc == 0)
        rc = check_struct_size(out ? out->struct_size : 0, thread_error());
    if (rc != 0)
        return rc;

    size_t size = out->struct_size;
    memset(out, 0, size);
    memcpy(out, &pool->options, min_u64(size, sizeof(pool->options)));
    out->struct_size = size;
    return GPUPOOL_OK;
}
