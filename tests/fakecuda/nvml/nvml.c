/*
 * The fake libnvidia-ml.so.1. It sees the machine through the fake driver's library, because a second opening of the
 * shared state would share this process's locks on it. It never calls cuInit, and ignores CUDA_VISIBLE_DEVICES.
 */
#include "tests/fakecuda/nvml/nvml.h"

#include <stdatomic.h>
#include <string.h>

#define REQUIRE(condition, error)                                                                                      \
    do {                                                                                                               \
        if (!(condition))                                                                                              \
            return error;                                                                                              \
    } while (0)

struct nvml_device {
    int gpu;
};

static struct nvml_device devices[FAKECUDA_GPUS] = {{0}, {1}};
static atomic_uint users;

enum nvml_result nvmlInitWithFlags(unsigned flags)
{
    struct fakecuda_gpu gpu;
    (void)flags;
    REQUIRE(fakecuda_describe(0, &gpu), NVML_ERROR_DRIVER_NOT_LOADED);
    users++;
    return NVML_SUCCESS;
}

enum nvml_result nvmlInit_v2(void)
{
    return nvmlInitWithFlags(0);
}

enum nvml_result nvmlShutdown(void)
{
    for (unsigned before = users; before > 0;) {
        if (atomic_compare_exchange_weak(&users, &before, before - 1))
            return NVML_SUCCESS;
    }
    return NVML_ERROR_UNINITIALIZED;
}

const char *nvmlErrorString(enum nvml_result result)
{
#define NAMED(name)                                                                                                    \
    case name:                                                                                                         \
        return #name
    switch (result) {
        NAMED(NVML_SUCCESS);
        NAMED(NVML_ERROR_UNINITIALIZED);
        NAMED(NVML_ERROR_INVALID_ARGUMENT);
        NAMED(NVML_ERROR_NOT_FOUND);
        NAMED(NVML_ERROR_INSUFFICIENT_SIZE);
        NAMED(NVML_ERROR_DRIVER_NOT_LOADED);
        NAMED(NVML_ERROR_GPU_IS_LOST);
        NAMED(NVML_ERROR_ARGUMENT_VERSION_MISMATCH);
    }
    return "an error that the fake never gives";
}

/* A missing GPU has no index. NULL past the last one. */
static struct nvml_device *device_at(unsigned index, struct fakecuda_gpu *gpu)
{
    for (struct nvml_device *device = devices; device < devices + FAKECUDA_GPUS; device++) {
        if (fakecuda_describe(device->gpu, gpu) && !gpu->is_missing && index-- == 0)
            return device;
    }
    return NULL;
}

enum nvml_result nvmlDeviceGetCount_v2(unsigned *count)
{
    struct fakecuda_gpu gpu;
    REQUIRE(users > 0, NVML_ERROR_UNINITIALIZED);
    REQUIRE(count, NVML_ERROR_INVALID_ARGUMENT);
    for (*count = 0; device_at(*count, &gpu);)
        ++*count;
    return NVML_SUCCESS;
}

enum nvml_result nvmlDeviceGetHandleByIndex_v2(unsigned index, struct nvml_device **out)
{
    struct fakecuda_gpu gpu;
    REQUIRE(users > 0, NVML_ERROR_UNINITIALIZED);
    struct nvml_device *device = device_at(index, &gpu);
    REQUIRE(device && out, NVML_ERROR_INVALID_ARGUMENT);
    *out = device;
    return NVML_SUCCESS;
}

enum nvml_result nvmlDeviceGetHandleByUUID(const char *uuid, struct nvml_device **out)
{
    struct fakecuda_gpu gpu;
    REQUIRE(users > 0, NVML_ERROR_UNINITIALIZED);
    REQUIRE(uuid && out, NVML_ERROR_INVALID_ARGUMENT);
    for (unsigned index = 0;; index++) {
        struct nvml_device *device = device_at(index, &gpu);
        REQUIRE(device, NVML_ERROR_NOT_FOUND);
        if (strcmp(gpu.uuid, uuid) == 0) {
            *out = device;
            return NVML_SUCCESS;
        }
    }
}

static enum nvml_result describe(const struct nvml_device *device, const void *out, struct fakecuda_gpu *gpu)
{
    REQUIRE(users > 0, NVML_ERROR_UNINITIALIZED);
    REQUIRE(out && (device == &devices[0] || device == &devices[1]), NVML_ERROR_INVALID_ARGUMENT);
    REQUIRE(fakecuda_describe(device->gpu, gpu) && !gpu->is_missing && !gpu->is_failing, NVML_ERROR_GPU_IS_LOST);
    return NVML_SUCCESS;
}

static enum nvml_result copy_text(char *to, unsigned size, const char *text)
{
    REQUIRE(strlen(text) < size, NVML_ERROR_INSUFFICIENT_SIZE);
    memcpy(to, text, strlen(text) + 1);
    return NVML_SUCCESS;
}

enum nvml_result nvmlDeviceGetUUID(struct nvml_device *device, char *uuid, unsigned size)
{
    struct fakecuda_gpu gpu;
    enum nvml_result result = describe(device, uuid, &gpu);
    return result == NVML_SUCCESS ? copy_text(uuid, size, gpu.uuid) : result;
}

enum nvml_result nvmlDeviceGetName(struct nvml_device *device, char *name, unsigned size)
{
    struct fakecuda_gpu gpu;
    enum nvml_result result = describe(device, name, &gpu);
    return result == NVML_SUCCESS ? copy_text(name, size, gpu.name) : result;
}

enum nvml_result nvmlDeviceGetMemoryInfo(struct nvml_device *device, struct nvml_memory *out)
{
    struct fakecuda_gpu gpu;
    enum nvml_result result = describe(device, out, &gpu);
    REQUIRE(result == NVML_SUCCESS, result);
    *out = (struct nvml_memory){.total = gpu.size + gpu.reserved, .free = gpu.size - gpu.used};
    out->used = gpu.used + gpu.reserved;
    return NVML_SUCCESS;
}

enum nvml_result nvmlDeviceGetMemoryInfo_v2(struct nvml_device *device, struct nvml_memory_v2 *out)
{
    struct fakecuda_gpu gpu;
    enum nvml_result result = describe(device, out, &gpu);
    REQUIRE(result == NVML_SUCCESS, result);
    REQUIRE(out->version == NVML_MEMORY_V2, NVML_ERROR_ARGUMENT_VERSION_MISMATCH);
    out->total = gpu.size + gpu.reserved;
    out->reserved = gpu.reserved;
    out->free = gpu.size - gpu.used;
    out->used = gpu.used;
    return NVML_SUCCESS;
}
