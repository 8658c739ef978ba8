/*
 * Publishes the weights of a tiny model, which outlive the process, and uses them from another:
 *
 *     example-bundle publish tiny cuda:0
 *     example-bundle attach tiny
 *     gpupoolctl rm tiny
 */
#include <stdio.h>
#include <string.h>

#include "examples/support/device.h"
#include "examples/support/example.h"

static void publish(gpupool *pool, const char *name, int device)
{
    const float weight[2][3] = {{1, 2, 3}, {4, 5, 6}}, bias[2] = {0.5F, -0.5F};
    const gpupool_block_spec specs[] = {
        {.tag = "weight", .dtype = GPUPOOL_DTYPE_F32, .ndim = 2, .shape = {2, 3}},
        {.tag = "bias", .dtype = GPUPOOL_DTYPE_F32, .ndim = 1, .shape = {2}},
    };
    gpupool_bundle *bundle;

    check(gpupool_bundle_create(pool, name, device, specs, 2, NULL, &bundle));
    check(gpupool_bundle_write(bundle, 0, 0, weight, sizeof(weight)));
    check(gpupool_bundle_write(bundle, 1, 0, bias, sizeof(bias)));
    check(gpupool_bundle_commit(bundle, NULL)); /* only now can others see it */
    gpupool_bundle_close(bundle);
}

/* block.data is the one shared copy, which a real program would hand to its kernels. */
static void read_block(gpupool_bundle *bundle, const char *tag, void *to, size_t size)
{
    gpupool_block block;

    check(gpupool_bundle_find(bundle, tag, &block));
    if (block.dtype != GPUPOOL_DTYPE_F32 || block.size != size)
        die("%s has %zu bytes of %s, not %zu of F32", tag, block.size, gpupool_dtype_name(block.dtype), size);
    copy_from_device(block.device, to, block.data, size);
}

static void attach(gpupool *pool, const char *name)
{
    float weight[2][3], bias[2];
    gpupool_bundle *bundle;

    check(gpupool_bundle_open(pool, name, NULL, &bundle));
    read_block(bundle, "weight", weight, sizeof(weight));
    read_block(bundle, "bias", bias, sizeof(bias));
    gpupool_bundle_close(bundle);

    for (int row = 0; row < 2; row++)
        printf("y%d = %g a + %g b + %g c %+g\n", row, weight[row][0], weight[row][1], weight[row][2], bias[row]);
}

int main(int argc, char **argv)
{
    int publishes = argc == 4 && strcmp(argv[1], "publish") == 0;
    gpupool *pool;

    if (!publishes && !(argc == 3 && strcmp(argv[1], "attach") == 0)) {
        fputs("usage: example-bundle publish NAME host|cuda:N\n       example-bundle attach NAME\n", stderr);
        return 2;
    }
    check(gpupool_connect(NULL, &pool));
    if (publishes)
        publish(pool, argv[2], device_argument(argv[3]));
    else
        attach(pool, argv[2]);
    gpupool_disconnect(pool);
    return 0;
}
