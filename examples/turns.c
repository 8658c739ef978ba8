/*
 * A server whose model takes turns on the GPU with those of other servers. It answers each number on standard input,
 * and checks the answer on the CPU. Three of these can serve from a GPU that holds two of their models:
 *
 *     gpupoold with [device gpus] max_size = 38M: two models of 16 MiB, and 2 MiB for each server's answers
 *     for name in ant bee cat; do seq 100 | example-turns $name cuda:0 16 & done
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "examples/kernels/kernels.h"
#include "examples/support/device.h"
#include "examples/support/example.h"

enum {
    TIMEOUT_MS = 60000
};

/* Stands for reading a model's files. */
static uint32_t *make_weights(const char *name, size_t count)
{
    uint32_t *weights = allocate(count * sizeof(*weights)), state = 0;

    while (*name)
        state = 31 * state + (unsigned char)*name++;
    for (size_t i = 0; i < count; i++)
        weights[i] = state = 1664525 * state + 1013904223;
    return weights;
}

/* If the GPU has no room now, the model goes to host memory and the handle begins asleep. */
static gpupool_bundle *load(gpupool *pool, const char *name, int device, const uint32_t *weights, size_t count)
{
    gpupool_block_spec spec = {.tag = "weights", .dtype = GPUPOOL_DTYPE_U32, .ndim = 1, .shape = {count}};
    gpupool_bundle_options options = {
        .struct_size = sizeof(options),
        .flags = GPUPOOL_BUNDLE_SPILLABLE | GPUPOOL_BUNDLE_MAY_SLEEP | GPUPOOL_BUNDLE_REPLACE,
    };
    gpupool_bundle *model;

    check(gpupool_bundle_create(pool, name, device, &spec, 1, &options, &model));
    check(gpupool_bundle_write(model, 0, 0, weights, count * sizeof(*weights)));
    check(gpupool_bundle_commit(model, NULL));
    check(gpupool_bundle_sleep(model)); /* from now on, others may have its room */
    return model;
}

static void serve(gpupool *pool, const char *name, int device, size_t count)
{
    uint32_t *weights = make_weights(name, count), *result, answer, expected;
    gpupool_bundle *model = load(pool, name, device, weights, count);
    gpupool_block block;

    check(gpupool_bundle_find(model, "weights", &block)); /* block.data never changes */
    check(gpupool_alloc(pool, device, sizeof(*result), (void **)&result));
    for (char line[32]; scanf("%31s", line) == 1;) {
        uint32_t input = number_argument(line);

        check(gpupool_bundle_wake(model, TIMEOUT_MS));
        weigh(device, block.data, count, input, result);
        check(gpupool_bundle_sleep(model)); /* the weights stay until the kernel has finished */

        copy_from_device(device, &answer, result, sizeof(answer));
        weigh(GPUPOOL_HOST, weights, count, input, &expected);
        if (answer != expected)
            die("%s(%" PRIu32 ") gave %" PRIu32 ", not %" PRIu32, name, input, answer, expected);
        printf("%s(%" PRIu32 ") = %" PRIu32 "\n", name, input, answer);
        fflush(stdout);
    }
    gpupool_bundle_close(model);
    free(weights);
}

int main(int argc, char **argv)
{
    gpupool *pool;

    if (argc != 4 || argv[1][0] == '-') {
        fputs("usage: example-turns NAME host|cuda:N MEBIBYTES < NUMBERS\n", stderr);
        return 2;
    }
    int device = device_argument(argv[2]);
    size_t count = ((size_t)number_argument(argv[3]) << 20) / sizeof(uint32_t);
    gpupool_options options = {.struct_size = sizeof(options), .label = argv[1], .alloc_timeout_ms = TIMEOUT_MS};

    check(gpupool_connect(&options, &pool));
    serve(pool, argv[1], device, count);
    check(gpupool_bundle_remove(pool, argv[1]));
    gpupool_disconnect(pool);
    return 0;
}
