#include "client/ctl/streams/value.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "client/ctl/output.h"
#include "common/base.h"

/* The floating-point types that C does not have. They differ in which of their codes are not finite. */
static const struct small_float {
    gpupool_dtype dtype;
    int exponent_bits, fraction_bits, bias;
    enum {
        AS_IN_IEEE,
        NAN_IS_ALL_ONES,
        NAN_IS_MINUS_ZERO
    } specials;
} small_floats[] = {
    {GPUPOOL_DTYPE_F16, 5, 10, 15, AS_IN_IEEE},
    {GPUPOOL_DTYPE_BF16, 8, 7, 127, AS_IN_IEEE},
    {GPUPOOL_DTYPE_F8_E5M2, 5, 2, 15, AS_IN_IEEE},
    {GPUPOOL_DTYPE_F8_E4M3, 4, 3, 7, NAN_IS_ALL_ONES},
    {GPUPOOL_DTYPE_F8_E8M0, 8, 0, 127, NAN_IS_ALL_ONES},
    {GPUPOOL_DTYPE_F8_E4M3FNUZ, 4, 3, 8, NAN_IS_MINUS_ZERO},
    {GPUPOOL_DTYPE_F8_E5M2FNUZ, 5, 2, 16, NAN_IS_MINUS_ZERO},
};

static double decode(const struct small_float *type, unsigned code)
{
    unsigned sign_bit = 1U << (type->exponent_bits + type->fraction_bits), one = 1U << type->fraction_bits;
    unsigned magnitude = code & (sign_bit - 1), fraction = magnitude & (one - 1);
    int exponent = (int)(magnitude >> type->fraction_bits);
    double sign = code & sign_bit ? -1 : 1;

    if (type->specials == AS_IN_IEEE && magnitude >= sign_bit - one)
        return fraction ? (double)NAN : sign * (double)INFINITY;
    if ((type->specials == NAN_IS_ALL_ONES && magnitude == sign_bit - 1) ||
        (type->specials == NAN_IS_MINUS_ZERO && code == sign_bit))
        return (double)NAN;
    if (exponent == 0 && type->fraction_bits > 0)
        return sign * ldexp(fraction, 1 - type->bias - type->fraction_bits);
    return sign * ldexp(one + fraction, exponent - type->bias - type->fraction_bits);
}

/* With as many digits as it takes to read the same number back. */
static struct text real_text(double value, bool is_double)
{
    struct text text = {"nan"};

    for (int digits = is_double ? DBL_DIG : FLT_DIG; !isnan(value) && digits <= DBL_DECIMAL_DIG; digits++) {
        snprintf(text.chars, sizeof(text.chars), "%.*g", digits, value);
        if ((is_double ? strtod(text.chars, NULL) : (double)strtof(text.chars, NULL)) == value)
            break;
    }
    return text;
}

static void print_complex(FILE *out, double real, double imaginary, bool is_double)
{
    struct text second = real_text(imaginary, is_double);

    fprintf(out, "%s%s%sj", real_text(real, is_double).chars, second.chars[0] == '-' ? "" : "+", second.chars);
}

static bool print_scalar(FILE *out, const gpupool_field *field)
{
    union {
        uint8_t u8;
        uint16_t u16;
        uint32_t u32;
        uint64_t u64;
        float f32[2];
        double f64[2];
    } value = {.f64 = {0}};

    memcpy(&value, field->data, min_u64(field->size, sizeof(value)));
    uint64_t code = field->size == 1   ? value.u8
                    : field->size == 2 ? value.u16
                    : field->size == 4 ? value.u32
                                       : value.u64;
    uint64_t sign_bit = UINT64_C(1) << ((8 * field->size - 1) % 64);

    switch (field->dtype) {
    case GPUPOOL_DTYPE_BOOL:
        fputs(code ? "true" : "false", out);
        return true;
    case GPUPOOL_DTYPE_U8:
    case GPUPOOL_DTYPE_U16:
    case GPUPOOL_DTYPE_U32:
    case GPUPOOL_DTYPE_U64:
        fprintf(out, "%" PRIu64, code);
        return true;
    case GPUPOOL_DTYPE_I8:
    case GPUPOOL_DTYPE_I16:
    case GPUPOOL_DTYPE_I32:
    case GPUPOOL_DTYPE_I64:
        fprintf(out, "%" PRId64, (int64_t)((code ^ sign_bit) - sign_bit));
        return true;
    case GPUPOOL_DTYPE_F32:
        fputs(real_text((double)value.f32[0], false).chars, out);
        return true;
    case GPUPOOL_DTYPE_F64:
        fputs(real_text(value.f64[0], true).chars, out);
        return true;
    case GPUPOOL_DTYPE_C64:
        print_complex(out, (double)value.f32[0], (double)value.f32[1], false);
        return true;
    case GPUPOOL_DTYPE_C128:
        print_complex(out, value.f64[0], value.f64[1], true);
        return true;
    default:
        for (size_t i = 0; i < ARRAY_SIZE(small_floats); i++) {
            if (small_floats[i].dtype == field->dtype) {
                fputs(real_text(decode(&small_floats[i], (unsigned)code), false).chars, out);
                return true;
            }
        }
        return false;
    }
}

static void print_text(FILE *out, const char *text, size_t size)
{
    for (const char *end = text + size, *newline; text < end; text = newline + 1) {
        newline = memchr(text, '\n', (size_t)(end - text));
        fwrite(text, 1, (size_t)((newline ? newline : end) - text), out);
        if (!newline)
            break;
        fputs("\\x0a", out);
    }
}

static void print_printable(FILE *out, const char *text, size_t size)
{
    /* The channel's parties can still write to the text, so only a copy is sure to end in a NUL. */
    char *copy = memcpy(must(calloc(size + 1, 1)), text, size), *printable = must(malloc(4 * size + 1));

    for (size_t at = 0; at <= size; at += strlen(copy + at) + 1)
        fprintf(out, "%s%s", at > 0 ? "\\x00" : "", text_printable(printable, 4 * size + 1, copy + at));
    free(printable);
    free(copy);
}

int value_line(const gpupool_field *field, bool for_terminal, char **line, size_t *size, struct error *err)
{
    FILE *out = must(open_memstream(line, size));
    bool is_known = true;

    if (field->kind == GPUPOOL_FIELD_TEXT)
        (for_terminal ? print_printable : print_text)(out, field->data, field->size);
    else if (field->kind != GPUPOOL_FIELD_NONE)
        is_known = field->kind == GPUPOOL_FIELD_SCALAR && print_scalar(out, field);
    fputc('\n', out);
    bool has_failed = ferror(out);
    if (fclose(out) == 0 && !has_failed && is_known)
        return 0;
    free(*line);
    if (is_known)
        return error_no_heap(err);
    return error_set(err, GPUPOOL_E_PROTOCOL, "the field is of a kind that gpupoolctl %s does not know",
                     gpupool_version());
}
