#include "tests/chaos/turns/model.h"

#include <inttypes.h>

#include "tests/support/bundles.h"

static const char *const tags[MODEL_BLOCKS] = {"a", "b", "c", "d", "e", "f", "g", "h"};

const char *model_name(unsigned index)
{
    static const char *const names[MODELS] = {"ant", "bee", "cat", "dog"};

    return names[index];
}

gpupool_status model_publish(gpupool *pool, unsigned index, uint64_t stamp)
{
    uint32_t flags = GPUPOOL_BUNDLE_SPILLABLE | GPUPOOL_BUNDLE_REPLACE | (stamp % 2 ? GPUPOOL_BUNDLE_MAY_SLEEP : 0);
    gpupool_block_spec specs[MODEL_BLOCKS];
    gpupool_bundle *draft;
    char text[24];

    for (unsigned i = 0; i < MODEL_BLOCKS; i++)
        specs[i] = bytes_spec(tags[i], BLOCK_SIZE);
    gpupool_status status = gpupool_bundle_create(pool, model_name(index), test_device, specs, MODEL_BLOCKS,
                                                  BUNDLE_OPTIONS(.flags = flags), &draft);
    if (status != GPUPOOL_OK)
        return status;
    snprintf(text, sizeof(text), "%" PRIu64, stamp);
    assert_ok(gpupool_bundle_set_metadata(draft, "stamp", text));
    for (unsigned i = 0; i < MODEL_BLOCKS; i++) {
        gpupool_block block = block_by_tag(draft, tags[i]);
        stamp_write(block.device, block.data, block.size, stamp + i);
    }
    status = gpupool_bundle_commit(draft, NULL);
    gpupool_bundle_close(draft);
    return status;
}

gpupool_status model_open(gpupool *pool, unsigned index, uint32_t flags, struct model *out)
{
    gpupool_status status = gpupool_bundle_open(pool, model_name(index), BUNDLE_OPTIONS(.flags = flags), &out->bundle);
    const char *stamp;

    if (status != GPUPOOL_OK)
        return status;
    assert_ok(gpupool_bundle_metadata(out->bundle, "stamp", &stamp));
    out->stamp = strtoull(stamp, NULL, 10);
    for (unsigned i = 0; i < MODEL_BLOCKS; i++)
        out->addresses[i] = block_by_tag(out->bundle, tags[i]).data;
    return GPUPOOL_OK;
}

static void *address_of(const struct model *model, unsigned block)
{
    void *address = block_by_tag(model->bundle, tags[block]).data;

    if (address != model->addresses[block])
        die("MOVED: a block was at %p, and is at %p", model->addresses[block], address);
    return address;
}

void model_check(const struct model *model, unsigned block)
{
    stamp_check(test_device, address_of(model, block), BLOCK_SIZE, model->stamp + block, "a copy of a model's block");
}

static void check_kernel(void **parameters)
{
    const void *bytes = fakecuda_kernel_memory(*(uint64_t *)parameters[0], BLOCK_SIZE, 0);

    if (!bytes)
        die("AWAY: a kernel that was queued before the sleep has found no memory");
    stamp_check(DEVICE_HOST, bytes, BLOCK_SIZE, *(uint64_t *)parameters[1], "a kernel's block of a model");
    ++**(atomic_uint **)parameters[2];
}

static void *kernel;
static int (*launch)(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                     unsigned block_y, unsigned block_z, unsigned shared, void *stream, void **parameters,
                     void **extra);

void model_load_kernel(void)
{
    static const size_t sizes[] = {8, 8, 8, 0};
    int (*load)(void **, const void *) = device_driver_symbol("cuModuleLoadData");
    int (*find)(void **, void *, const char *) = device_driver_symbol("cuModuleGetFunction");
    void *module;

    fakecuda_register_kernel("check", check_kernel, sizes);
    assert_int_equal(load(&module, "any image"), 0);
    assert_int_equal(find(&kernel, module, "check"), 0);
    launch = device_driver_symbol("cuLaunchKernel");
}

void model_queue_check(const struct model *model, unsigned block, void *stream, atomic_uint *checks_done)
{
    void *address = address_of(model, block);
    uint64_t stamp = model->stamp + block;

    assert_int_equal(launch(kernel, 1, 1, 1, 1, 1, 1, 0, stream, (void *[]){&address, &stamp, &checks_done}, NULL), 0);
}
