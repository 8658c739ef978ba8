#include "tests/fakecuda/array.h"

#include <stdlib.h>

#include "tests/fakecuda/handle.h"
#include "tests/fakecuda/range.h"
#include "tests/fakecuda/stock.h"

enum {
    MAX_EXTENT = 1 << 17,
    CUBE_FACES = 6
};

struct array {
    struct context *context;
    uint64_t handle;
    struct stock stock;
};

static struct handles arrays = HANDLES("array", 8);
static struct handles mipmapped_arrays = HANDLES("mipmapped array", 9);

/* 0 for the packed and compressed formats, which the fake lacks. */
static uint64_t channel_size(CUarray_format format)
{
    switch (format) {
    case CU_AD_FORMAT_UNSIGNED_INT8:
    case CU_AD_FORMAT_SIGNED_INT8:
        return 1;
    case CU_AD_FORMAT_UNSIGNED_INT16:
    case CU_AD_FORMAT_SIGNED_INT16:
    case CU_AD_FORMAT_HALF:
        return 2;
    case CU_AD_FORMAT_UNSIGNED_INT32:
    case CU_AD_FORMAT_SIGNED_INT32:
    case CU_AD_FORMAT_FLOAT:
        return 4;
    default:
        return 0;
    }
}

static CUresult check_shape(const CUDA_ARRAY3D_DESCRIPTOR *shape)
{
    REQUIRE(shape && shape->Width > 0 && larger(shape->Width, larger(shape->Height, shape->Depth)) <= MAX_EXTENT,
            CUDA_ERROR_INVALID_VALUE);
    REQUIRE(shape->NumChannels == 1 || shape->NumChannels == 2 || shape->NumChannels == 4, CUDA_ERROR_INVALID_VALUE);
    bool is_layered = shape->Flags & CUDA_ARRAY3D_LAYERED;
    REQUIRE(is_layered ? shape->Depth > 0 : shape->Height > 0 || shape->Depth == 0, CUDA_ERROR_INVALID_VALUE);
    if (shape->Flags & CUDA_ARRAY3D_CUBEMAP)
        REQUIRE(shape->Width == shape->Height &&
                    (is_layered ? shape->Depth % CUBE_FACES == 0 : shape->Depth == CUBE_FACES),
                CUDA_ERROR_INVALID_VALUE);
    return channel_size(shape->Format) > 0 ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}

/* Each level halves the extents, but not the number of layers or faces. The levels end at a single texel. */
static uint64_t size_of(const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels)
{
    bool has_layers = shape->Flags & (CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_CUBEMAP);
    uint64_t layers = has_layers ? shape->Depth : 1, depth = has_layers ? 0 : shape->Depth, texels = 0;
    for (unsigned level = 0; level < larger(levels, 1); level++) {
        uint64_t in_level =
            larger(shape->Width >> level, 1) * larger(shape->Height >> level, 1) * larger(depth >> level, 1);
        texels += in_level;
        if (in_level == 1)
            break;
    }
    return texels * layers * shape->NumChannels * channel_size(shape->Format);
}

static CUresult create(struct handles *handles, const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels, void **out)
{
    REQUIRE(out, CUDA_ERROR_INVALID_VALUE);
    TRY(check_shape(shape));
    struct stock stock = {.gpu = context_current()->gpu};
    if (!(shape->Flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING)))
        TRY(stock_resize(&stock, range_charge(size_of(shape, levels))));
    struct array *array = zalloc(sizeof(*array));
    *array = (struct array){.context = context_current(), .stock = stock, .handle = handle_new(handles, array)};
    *out = as_pointer(array->handle);
    return CUDA_SUCCESS;
}

static void array_free(struct handles *handles, struct array *array)
{
    (void)stock_resize(&array->stock, 0);
    handle_free(handles, array->handle);
    free(array);
}

static void free_those_of(struct handles *handles, const struct context *context)
{
    for (size_t i = 0; i < handles->capacity; i++) {
        struct array *array = handles->objects[i];
        if (array && array->context == context)
            array_free(handles, array);
    }
}

void array_free_all_of(const struct context *context)
{
    free_those_of(&arrays, context);
    free_those_of(&mipmapped_arrays, context);
}

static CUresult destroy(struct handles *handles, const void *handle)
{
    context_wait_implicitly(context_current());
    struct array *array = handle_get(handles, (uintptr_t)handle);
    REQUIRE(array, CUDA_ERROR_INVALID_HANDLE);
    array_free(handles, array);
    return CUDA_SUCCESS;
}

CUresult cuArrayCreate_v2(CUarray *out, const CUDA_ARRAY_DESCRIPTOR *flat)
{
    ENTER(NEEDS_CONTEXT | NEEDS_NO_CAPTURE);
    REQUIRE(flat, CUDA_ERROR_INVALID_VALUE);
    CUDA_ARRAY3D_DESCRIPTOR shape = {
        .Width = flat->Width,
        .Height = flat->Height,
        .Format = flat->Format,
        .NumChannels = flat->NumChannels,
    };
    return create(&arrays, &shape, 1, (void **)out);
}

CUresult cuArray3DCreate_v2(CUarray *out, const CUDA_ARRAY3D_DESCRIPTOR *shape)
{
    ENTER(NEEDS_CONTEXT | NEEDS_NO_CAPTURE);
    return create(&arrays, shape, 1, (void **)out);
}

CUresult cuMipmappedArrayCreate(CUmipmappedArray *out, const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels)
{
    ENTER(NEEDS_CONTEXT | NEEDS_NO_CAPTURE);
    return create(&mipmapped_arrays, shape, levels, (void **)out);
}

CUresult cuArrayDestroy(CUarray handle)
{
    ENTER(NEEDS_CONTEXT | NEEDS_NO_CAPTURE);
    return destroy(&arrays, handle);
}

CUresult cuMipmappedArrayDestroy(CUmipmappedArray handle)
{
    ENTER(NEEDS_CONTEXT | NEEDS_NO_CAPTURE);
    return destroy(&mipmapped_arrays, handle);
}
