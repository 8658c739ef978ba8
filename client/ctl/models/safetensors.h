/*
 * The safetensors format: a little-endian 64-bit length, that many bytes of JSON, and the tensors' bytes, which fill
 * the rest of the file exactly. Nothing here does I/O. Messages leave it to the caller to name the file.
 */
#pragma once

#include <gpupool/bundle.h>
#include <jansson.h>

#include "common/base.h"
#include "common/error.h"

#define SAFETENSORS_PREFIX 8
#define SAFETENSORS_MAX_HEADER 100000000
#define SAFETENSORS_METADATA_KEY "__metadata__"

struct tensor {
    char *name;
    gpupool_dtype dtype;
    uint32_t ndim;
    uint64_t shape[GPUPOOL_MAX_DIMS];
    uint64_t offset; /* in the file */
    uint64_t size;
    size_t listed; /* its place in the header */
};

/* All zero is empty. */
struct safetensors {
    struct tensor *tensors; /* by offset */
    size_t n_tensors;
    json_t *metadata; /* an object of strings, or NULL */
};

/* How much of a file safetensors_parse() needs, given its first `size` bytes. */
int safetensors_header_end(const void *start, size_t size, uint64_t file_size, size_t *out, struct error *err);

/* Checks everything that the format promises. `start` is the first `size` bytes of a file of `file_size`. */
int safetensors_parse(const void *start, size_t size, uint64_t file_size, struct safetensors *out, struct error *err);

void safetensors_clear(struct safetensors *header);
