/*
 * The other end of `gpupoolctl send` and `receive`.
 *
 *     cli-records fill DEVICE      leaves the queues "records" and "values" filled and finished
 *     cli-records describe NAME    prints the type and shape of the channel's next cell
 */
#include <gpupool/binding.h>
#include <gpupool/gpupool.h>
#include <gpupool/record.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base.h"

#define SCALAR(dtype, type, ...)                                                                                       \
    {                                                                                                                  \
        GPUPOOL_FIELD_SCALAR, GPUPOOL_DTYPE_##dtype, (type[]){__VA_ARGS__}, sizeof((type[]){__VA_ARGS__})              \
    }
#define TEXT(text)                                                                                                     \
    {                                                                                                                  \
        GPUPOOL_FIELD_TEXT, GPUPOOL_DTYPE_U8, text, sizeof(text) - 1                                                   \
    }

/* test_receive.py has the line that each should give. */
static const struct {
    gpupool_field_kind kind;
    gpupool_dtype dtype;
    const void *data;
    size_t size;
} values[] = {
    SCALAR(BOOL, uint8_t, 1),
    SCALAR(I8, int8_t, -128),
    SCALAR(U16, uint16_t, 65535),
    SCALAR(I32, int32_t, -7),
    SCALAR(I64, int64_t, INT64_MIN),
    SCALAR(U64, uint64_t, UINT64_MAX),
    SCALAR(F32, float, 0.1F),
    SCALAR(F64, double, 0.1 + 0.2),
    SCALAR(F64, double, 100),
    SCALAR(C64, float, 1.5F, -2),
    SCALAR(C128, double, 0, 0.25),
    SCALAR(F16, uint16_t, 0x7bff),
    SCALAR(F16, uint16_t, 0x0001),
    SCALAR(F16, uint16_t, 0xfc00),
    SCALAR(BF16, uint16_t, 0xc049),
    SCALAR(F8_E5M2, uint8_t, 0x7b),
    SCALAR(F8_E4M3, uint8_t, 0x7e),
    SCALAR(F8_E4M3, uint8_t, 0xff),
    SCALAR(F8_E8M0, uint8_t, 0x82),
    SCALAR(F8_E4M3FNUZ, uint8_t, 0x7f),
    SCALAR(F8_E5M2FNUZ, uint8_t, 0x80),
    {GPUPOOL_FIELD_NONE, GPUPOOL_DTYPE_U8, NULL, 0},
    TEXT("two\nlines"),
    TEXT("caf\xc3\xa9\t\033[2J\0\xff"),
};

static void must_succeed(gpupool_status status)
{
    if (status == GPUPOOL_OK)
        return;
    fprintf(stderr, "cli-records: %s\n", gpupool_last_error());
    exit(EXIT_FAILURE);
}

static void add_array(gpupool_cell *cell, const char *name, const char *bytes, uint64_t size)
{
    void *data;

    must_succeed(gpupool_field_add_array(cell, name, GPUPOOL_DTYPE_U8, 1, &size, &data));
    must_succeed(gpupool_upload(cell->device, data, bytes, size));
}

static void fill_record(gpupool_cell *cell, size_t index)
{
    add_array(cell, "image", &"abcdef"[index], 4);
    add_array(cell, "boxes", "XY", index);
    must_succeed(gpupool_field_set_int(cell, "id", (int64_t)index));
    must_succeed(gpupool_field_set_value(cell, "blob", GPUPOOL_FIELD_BYTES, GPUPOOL_DTYPE_U8, "\0\n", 2));
}

static void fill_value(gpupool_cell *cell, size_t index)
{
    must_succeed(gpupool_field_set_value(cell, "value", values[index].kind, values[index].dtype, values[index].data,
                                         values[index].size));
}

static void fill_queue(gpupool *pool, const char *name, int device, unsigned count,
                       void (*fill)(gpupool_cell *, size_t))
{
    gpupool_channel_options options = {.struct_size = sizeof(options), .delivery = GPUPOOL_DELIVERY_QUEUE};
    gpupool_producer *producer;
    gpupool_cell cell;

    must_succeed(gpupool_producer_open(pool, name, device, KIB, count, &options, &producer));
    for (size_t i = 0; i < count; i++) {
        must_succeed(gpupool_acquire(producer, 0, &cell));
        fill(&cell, i);
        must_succeed(gpupool_send(producer, &cell));
    }
    must_succeed(gpupool_producer_finish(producer, -1));
}

static void describe(gpupool *pool, const char *name)
{
    gpupool_consumer *consumer;
    gpupool_field array;
    gpupool_cell cell;

    must_succeed(gpupool_consumer_open(pool, name, NULL, &consumer));
    must_succeed(gpupool_receive(consumer, -1, &cell));
    must_succeed(gpupool_cell_get_array(&cell, &array));
    fputs(gpupool_dtype_name(array.dtype), stdout);
    for (unsigned i = 0; i < array.ndim; i++)
        printf(" %llu", (unsigned long long)array.shape[i]);
    putchar('\n');
}

int main(int argc, char **argv)
{
    gpupool *pool;

    if (argc != 3)
        return 2;
    must_succeed(gpupool_connect(NULL, &pool));
    if (strcmp(argv[1], "describe") == 0) {
        describe(pool, argv[2]);
    } else {
        int device = strcmp(argv[2], "host") == 0 ? GPUPOOL_HOST : 0;
        fill_queue(pool, "records", device, 3, fill_record);
        fill_queue(pool, "values", device, ARRAY_SIZE(values), fill_value);
    }
    gpupool_disconnect(pool);
    return 0;
}
