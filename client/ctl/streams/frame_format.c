#include "client/ctl/streams/frame_format.h"

#include <ctype.h>
#include <stdlib.h>
#include <strings.h>

#include "client/ctl/command.h"
#include "client/lib/channel/record.h"

static const char *const numpy_names[] = {
#define NAME(dtype, name) [GPUPOOL_DTYPE_##dtype] = name
    NAME(BOOL, "bool"),
    NAME(U8, "uint8"),
    NAME(I8, "int8"),
    NAME(U16, "uint16"),
    NAME(I16, "int16"),
    NAME(U32, "uint32"),
    NAME(I32, "int32"),
    NAME(U64, "uint64"),
    NAME(I64, "int64"),
    NAME(F16, "float16"),
    NAME(BF16, "bfloat16"),
    NAME(F32, "float32"),
    NAME(F64, "float64"),
    NAME(C64, "complex64"),
    NAME(F8_E5M2, "float8_e5m2"),
    NAME(F8_E4M3, "float8_e4m3fn"),
    NAME(F8_E8M0, "float8_e8m0fnu"),
    NAME(F8_E4M3FNUZ, "float8_e4m3fnuz"),
    NAME(F8_E5M2FNUZ, "float8_e5m2fnuz"),
    NAME(F6_E2M3, "float6_e2m3fn"),
    NAME(F6_E3M2, "float6_e3m2fn"),
    NAME(F4, "float4_e2m1fn"),
    NAME(C128, "complex128"),
#undef NAME
};

/* NumPy's short codes count bytes, and the names of safetensors count bits. */
static const struct {
    const char *code;
    gpupool_dtype in_bits, in_bytes;
} ambiguous[] = {
    {"u8", GPUPOOL_DTYPE_U8, GPUPOOL_DTYPE_U64},
    {"i8", GPUPOOL_DTYPE_I8, GPUPOOL_DTYPE_I64},
    {"f4", GPUPOOL_DTYPE_F4, GPUPOOL_DTYPE_F32},
};

static int parse_dtype(const char *typed, gpupool_dtype *out, struct error *err)
{
    for (size_t i = 0; i < ARRAY_SIZE(ambiguous); i++)
        if (strcmp(typed, ambiguous[i].code) == 0)
            return usage_error(err, "--dtype %s could be %s or, as in NumPy, %s; write one of those", typed,
                               numpy_names[ambiguous[i].in_bits], numpy_names[ambiguous[i].in_bytes]);
    if (gpupool_dtype_parse(typed, out) == GPUPOOL_OK && *out != GPUPOOL_DTYPE_RAW)
        return 0;

    error_format(err, "--dtype \"%s\" is no element type; there are", typed);
    for (size_t i = GPUPOOL_DTYPE_BOOL; i < ARRAY_SIZE(numpy_names); i++) {
        if (strcasecmp(typed, numpy_names[i]) == 0) {
            *out = (gpupool_dtype)i;
            return 0;
        }
        error_append(err, "%s %s", i > GPUPOOL_DTYPE_BOOL ? "," : "", numpy_names[i]);
    }
    return WRONG_USAGE;
}

static const char *skip_spaces(const char *at)
{
    return at + strspn(at, " \t");
}

static int parse_shape(const char *typed, struct frame_format *frame, struct error *err)
{
    const char *at = skip_spaces(typed);
    const char *closing = *at == '(' ? ")" : *at == '[' ? "]" : "";
    bool is_complete = *closing; /* "()" is the shape of one element */

    for (at = skip_spaces(at + strlen(closing)); isdigit((unsigned char)*at);) {
        char *end;

        if (frame->ndim == GPUPOOL_MAX_DIMS)
            return usage_error(err, "--shape may have %d dimensions", GPUPOOL_MAX_DIMS);
        frame->shape[frame->ndim] = strtoull(at, &end, 10); /* too large a number stays too large */
        if (frame->shape[frame->ndim++] == 0)
            return usage_error(err, "--shape \"%s\" has a 0 in it, so a frame would have no bytes", typed);
        at = skip_spaces(end);
        is_complete = *at != 'x' && *at != 'X';
        if (*at == ',' || !is_complete)
            at = skip_spaces(at + 1);
    }
    if (!is_complete || strncmp(at, closing, strlen(closing)) != 0 || *skip_spaces(at + strlen(closing)))
        return usage_error(
            err, "--shape takes whole numbers, such as 720,1280,3 for height, width and colours, not \"%s\"", typed);
    return 0;
}

int frame_format_parse(const char *shape, const char *dtype, struct frame_format *out, struct error *err)
{
    *out = (struct frame_format){0};

    int rc = parse_shape(shape, out, err);
    if (rc == 0)
        rc = parse_dtype(dtype, &out->dtype, err);
    if (rc != 0 || array_size(out->dtype, out->ndim, out->shape, &out->size))
        return rc;
    bool fits = array_size(GPUPOOL_DTYPE_U8, out->ndim, out->shape, &out->size) && gpupool_dtype_bits(out->dtype) < 8;
    return usage_error(err, "a shape of %s in %s %s", shape, numpy_names[out->dtype],
                       fits ? "does not fill whole bytes" : "is too large for any memory");
}
