/* An input is a whole file, or with "{" first just the header of a file that has 24 bytes of tensors. */
#include "client/ctl/models/safetensors.h"

#include <assert.h>
#include <endian.h>
#include <stdlib.h>
#include <string.h>

#include "tests/fuzz/fuzz.h"

enum {
    DATA_SIZE = 24
};

static void parse(const uint8_t *start, size_t size, uint64_t file_size)
{
    struct safetensors header = {0};
    struct error err = {0};
    size_t header_end = 0;

    if (safetensors_parse(start, size, file_size, &header, &err) != 0) {
        assert(*err.text && header.n_tensors == 0);
        return;
    }
    assert(safetensors_header_end(start, size, file_size, &header_end, &err) == 0);
    uint64_t end = header_end;
    for (const struct tensor *tensor = header.tensors; tensor && tensor < header.tensors + header.n_tensors; tensor++) {
        assert(tensor->offset == end && tensor->size <= file_size - end && tensor->ndim <= GPUPOOL_MAX_DIMS);
        assert(strlen(tensor->name) <= GPUPOOL_MAX_NAME && gpupool_dtype_bits(tensor->dtype) > 0);
        end += tensor->size;
    }
    assert(end == file_size);
    safetensors_clear(&header);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    uint64_t length = htole64(size);

    if (size == 0 || *data != '{') {
        parse(data, size, size);
        return 0;
    }
    uint8_t *start = malloc(sizeof(length) + size);
    MUST(start);
    memcpy(start, &length, sizeof(length));
    memcpy(start + sizeof(length), data, size);
    parse(start, sizeof(length) + size, sizeof(length) + size + DATA_SIZE);
    free(start);
    return 0;
}
