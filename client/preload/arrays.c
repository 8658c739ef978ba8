/* CUDA arrays. The driver tells their size only if their mapping is deferred, so it is worked out from their shape. */
#include "client/preload/allocations.h"

struct address_table arrays;

static uint64_t bits_per_element(const CUDA_ARRAY3D_DESCRIPTOR *shape)
{
    uint64_t channels = shape->NumChannels;

    switch (shape->Format) {
    case CU_AD_FORMAT_UNSIGNED_INT8:
    case CU_AD_FORMAT_SIGNED_INT8:
    case CU_AD_FORMAT_UNORM_INT8X1 ... CU_AD_FORMAT_UNORM_INT8X4:
    case CU_AD_FORMAT_SNORM_INT8X1 ... CU_AD_FORMAT_SNORM_INT8X4:
        return 8 * channels;
    case CU_AD_FORMAT_UNSIGNED_INT32:
    case CU_AD_FORMAT_SIGNED_INT32:
    case CU_AD_FORMAT_FLOAT:
        return 32 * channels;
    case CU_AD_FORMAT_BC1_UNORM ... CU_AD_FORMAT_BC1_UNORM_SRGB:
    case CU_AD_FORMAT_BC4_UNORM ... CU_AD_FORMAT_BC4_SNORM:
        return 4;
    case CU_AD_FORMAT_BC2_UNORM ... CU_AD_FORMAT_BC3_UNORM_SRGB:
    case CU_AD_FORMAT_BC5_UNORM ... CU_AD_FORMAT_BC7_UNORM_SRGB:
        return 8;
    case CU_AD_FORMAT_NV12:
        return 12;
    default: /* the 16-bit formats, and an upper bound for the other formats of video */
        return 16 * channels;
    }
}

static uint64_t times(uint64_t bytes, uint64_t count)
{
    uint64_t product;

    return __builtin_mul_overflow(bytes, max_u64(count, 1), &product) ? MAX_COUNT : min_u64(product, MAX_COUNT);
}

static uint64_t size_of_array(const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels)
{
    bool has_layers = shape->Flags & (CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_CUBEMAP);
    uint64_t width = shape->Width, height = shape->Height, depth = shape->Depth, bytes = 0;

    /* Their memory comes from cuMemCreate. */
    if (shape->Flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING))
        return 0;
    for (unsigned level = 0; level == 0 || (level < levels && (width | height | (has_layers ? 0 : depth))); level++) {
        bytes += times(times((times(bits_per_element(shape), width) + 7) / 8, height), depth);
        width /= 2;
        height /= 2;
        depth /= has_layers ? 1 : 2;
    }
    return size_in_driver(bytes);
}

CUresult hook_cuArray3DCreate_v2(CUarray *out, const CUDA_ARRAY3D_DESCRIPTOR *shape)
{
    struct current current;

    if (!shape || !current_find(&current))
        return REAL(cuArray3DCreate_v2)(out, shape);

    struct attempt attempt = {.account = current.account, .bytes = size_of_array(shape, 1)};
    while (attempt_next(&attempt))
        attempt.result = REAL(cuArray3DCreate_v2)(out, shape);
    if (attempt.result == CUDA_SUCCESS)
        attempt_remember(&attempt, &arrays, (uintptr_t)*out, current.context);
    return attempt.result;
}

CUresult hook_cuArrayCreate_v2(CUarray *out, const CUDA_ARRAY_DESCRIPTOR *shape)
{
    struct current current;

    if (!shape || !current_find(&current))
        return REAL(cuArrayCreate_v2)(out, shape);

    CUDA_ARRAY3D_DESCRIPTOR flat = {
        .Width = shape->Width, .Height = shape->Height, .Format = shape->Format, .NumChannels = shape->NumChannels};
    struct attempt attempt = {.account = current.account, .bytes = size_of_array(&flat, 1)};
    while (attempt_next(&attempt))
        attempt.result = REAL(cuArrayCreate_v2)(out, shape);
    if (attempt.result == CUDA_SUCCESS)
        attempt_remember(&attempt, &arrays, (uintptr_t)*out, current.context);
    return attempt.result;
}

CUresult hook_cuMipmappedArrayCreate(CUmipmappedArray *out, const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels)
{
    struct current current;

    if (!shape || !current_find(&current))
        return REAL(cuMipmappedArrayCreate)(out, shape, levels);

    struct attempt attempt = {.account = current.account, .bytes = size_of_array(shape, levels)};
    while (attempt_next(&attempt))
        attempt.result = REAL(cuMipmappedArrayCreate)(out, shape, levels);
    if (attempt.result == CUDA_SUCCESS)
        attempt_remember(&attempt, &arrays, (uintptr_t)*out, current.context);
    return attempt.result;
}

CUresult hook_cuArrayDestroy(CUarray array)
{
    struct allocation allocation = free_begin(&arrays, (uintptr_t)array);

    return free_end(&arrays, &allocation, REAL(cuArrayDestroy)(array));
}

CUresult hook_cuMipmappedArrayDestroy(CUmipmappedArray array)
{
    struct allocation allocation = free_begin(&arrays, (uintptr_t)array);

    return free_end(&arrays, &allocation, REAL(cuMipmappedArrayDestroy)(array));
}
