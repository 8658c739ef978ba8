/* The few types of NVML that the hooks need. Its header is not part of every CUDA installation. */
#pragma once

typedef int nvml_result; /* 0 is success */
typedef struct nvml_device_st *nvml_device;

enum {
    NVML_UUID_SIZE = 96
};

struct nvml_memory {
    unsigned long long total, free, used;
};

struct nvml_memory_v2 {
    unsigned version;
    unsigned long long total, reserved, free, used;
};

#define NVML_MEMORY_V2_VERSION (2U << 24 | (unsigned)sizeof(struct nvml_memory_v2))
