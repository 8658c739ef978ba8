#include <strings.h>

#include "client/lib/session/session.h"
#include "common/text.h"

static const struct {
    const char *name;
    unsigned bits;
} dtypes[] = {
#define DTYPE(name, bits) [GPUPOOL_DTYPE_##name] = {#name, bits}
    DTYPE(RAW, 0),     DTYPE(BOOL, 8),    DTYPE(U8, 8),      DTYPE(I8, 8),          DTYPE(U16, 16),
    DTYPE(I16, 16),    DTYPE(U32, 32),    DTYPE(I32, 32),    DTYPE(U64, 64),        DTYPE(I64, 64),
    DTYPE(F16, 16),    DTYPE(BF16, 16),   DTYPE(F32, 32),    DTYPE(F64, 64),        DTYPE(C64, 64),
    DTYPE(F8_E5M2, 8), DTYPE(F8_E4M3, 8), DTYPE(F8_E8M0, 8), DTYPE(F8_E4M3FNUZ, 8), DTYPE(F8_E5M2FNUZ, 8),
    DTYPE(F6_E2M3, 6), DTYPE(F6_E3M2, 6), DTYPE(F4, 4),      DTYPE(C128, 128),
#undef DTYPE
};

const char *gpupool_dtype_name(gpupool_dtype dtype)
{
    return (size_t)dtype < ARRAY_SIZE(dtypes) ? dtypes[dtype].name : NULL;
}

unsigned gpupool_dtype_bits(gpupool_dtype dtype)
{
    return (size_t)dtype < ARRAY_SIZE(dtypes) ? dtypes[dtype].bits : 0;
}

gpupool_status gpupool_dtype_parse(const char *name, gpupool_dtype *out)
{
    char printable[64];

    if (!name || !out)
        return error_set(thread_error(), GPUPOOL_E_INVALID, "gpupool_dtype_parse() was given a NULL pointer");
    for (size_t i = 0; i < ARRAY_SIZE(dtypes); i++) {
        if (strcasecmp(name, dtypes[i].name) == 0) {
            *out = (gpupool_dtype)i;
            return GPUPOOL_OK;
        }
    }
    return error_set(thread_error(), GPUPOOL_E_INVALID,
                     "'%s' is no element type that gpupool %s knows, such as F32 or BF16",
                     text_printable(printable, sizeof(printable), name), GPUPOOL_VERSION);
}
