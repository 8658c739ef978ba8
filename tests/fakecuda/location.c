#include "tests/fakecuda/location.h"

#include "tests/fakecuda/device.h"

CUresult location_read(const CUmemLocation *given, struct location *out)
{
    REQUIRE(given, CUDA_ERROR_INVALID_VALUE);
    enum location_type type = (enum location_type)given->type;
    if (type == LOCATION_DEVICE) {
        REQUIRE(gpu_of_ordinal(given->id) >= 0, CUDA_ERROR_INVALID_DEVICE);
        *out = location_of_gpu(gpu_of_ordinal(given->id));
        return CUDA_SUCCESS;
    }
    REQUIRE(type == LOCATION_HOST || (type == LOCATION_HOST_NUMA && given->id == 0), CUDA_ERROR_INVALID_VALUE);
    *out = (struct location){type, NO_GPU};
    return CUDA_SUCCESS;
}

CUresult location_check_access(int owner, const CUmemAccessDesc *wanted)
{
    struct location from;
    TRY(location_read(&wanted->location, &from));
    REQUIRE(from.gpu != NO_GPU, owner == NO_GPU ? CUDA_ERROR_NOT_SUPPORTED : CUDA_ERROR_INVALID_VALUE);
    REQUIRE(wanted->flags <= CU_MEM_ACCESS_FLAGS_PROT_READ || wanted->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
            CUDA_ERROR_INVALID_VALUE);
    REQUIRE(owner == NO_GPU || from.gpu == owner || gpus_are_peers(from.gpu, owner), CUDA_ERROR_INVALID_DEVICE);
    return CUDA_SUCCESS;
}
