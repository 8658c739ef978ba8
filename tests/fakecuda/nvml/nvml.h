/* The part of NVML that the fake has. The toolkit's nvml.h is a separate package, so the ABI is declared here. */
#ifndef FAKECUDA_NVML_H
#define FAKECUDA_NVML_H

#include "tests/fakecuda/fakecuda.h"

enum nvml_result {
    NVML_SUCCESS = 0,
    NVML_ERROR_UNINITIALIZED = 1,
    NVML_ERROR_INVALID_ARGUMENT = 2,
    NVML_ERROR_NOT_FOUND = 6,
    NVML_ERROR_INSUFFICIENT_SIZE = 7,
    NVML_ERROR_DRIVER_NOT_LOADED = 9,
    NVML_ERROR_GPU_IS_LOST = 15,
    NVML_ERROR_ARGUMENT_VERSION_MISMATCH = 25,
};

struct nvml_device;

/* `used` includes what the system has reserved. */
struct nvml_memory {
    unsigned long long total, free, used;
};

/* `used` leaves it out. The caller sets `version`. */
struct nvml_memory_v2 {
    unsigned version;
    unsigned long long total, reserved, free, used;
};

#define NVML_MEMORY_V2 (2U << 24 | (unsigned)sizeof(struct nvml_memory_v2))

FAKECUDA_API enum nvml_result nvmlInit_v2(void);
FAKECUDA_API enum nvml_result nvmlInitWithFlags(unsigned flags);
FAKECUDA_API enum nvml_result nvmlShutdown(void);
FAKECUDA_API const char *nvmlErrorString(enum nvml_result result);
FAKECUDA_API enum nvml_result nvmlDeviceGetCount_v2(unsigned *count);
FAKECUDA_API enum nvml_result nvmlDeviceGetHandleByIndex_v2(unsigned index, struct nvml_device **out);
FAKECUDA_API enum nvml_result nvmlDeviceGetHandleByUUID(const char *uuid, struct nvml_device **out);
FAKECUDA_API enum nvml_result nvmlDeviceGetUUID(struct nvml_device *device, char *uuid, unsigned size);
FAKECUDA_API enum nvml_result nvmlDeviceGetName(struct nvml_device *device, char *name, unsigned size);
FAKECUDA_API enum nvml_result nvmlDeviceGetMemoryInfo(struct nvml_device *device, struct nvml_memory *out);
FAKECUDA_API enum nvml_result nvmlDeviceGetMemoryInfo_v2(struct nvml_device *device, struct nvml_memory_v2 *out);

#endif
