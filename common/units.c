#include "common/units.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "common/base.h"
#include "common/text.h"

#define DIGITS "0123456789"
#define SPACES " \t\r\n"
#define MILLION UINT64_C(1000000)
#define SMALLEST_LIMIT (2 * MIB) /* one node */
#define MS_PER_DAY (UINT64_C(24) * 3600 * 1000)

/* Wide enough for any 64-bit number times any unit. */
typedef unsigned __int128 wide;

struct unit {
    const char *names; /* separated by spaces */
    uint64_t factor;
};

static int refuse(struct error *err, const char *text, const char *why)
{
    char shown[128];

    return error_set(err, GPUPOOL_E_INVALID, "\"%s\" %s", text_printable(shown, sizeof(shown), text), why);
}

/* Whether `text`, but for case and surrounding spaces, is one of the words. */
static bool is_one_of(const char *text, const char *words)
{
    text += strspn(text, SPACES);
    size_t length = strcspn(text, SPACES);
    if (text[length + strspn(text + length, SPACES)])
        return false;
    for (size_t n; *words; words += n + (words[n] == ' ')) {
        n = strcspn(words, " ");
        if (n == length && strncasecmp(text, words, n) == 0)
            return true;
    }
    return false;
}

static bool is_blank(const char *text)
{
    return text[strspn(text, SPACES)] == '\0';
}

/* Stops growing once it is beyond 64 bits. */
static wide read_digits(const char *digits, size_t n)
{
    wide value = 0;

    for (size_t i = 0; i < n && value <= UINT64_MAX; i++)
        value = value * 10 + (unsigned)(digits[i] - '0');
    return value;
}

/* A decimal number times its unit, rounded down; the first unit is the default. NULL if the text is anything else. */
static const struct unit *read_quantity(const char *text, const struct unit *units, size_t n_units, wide *out)
{
    const char *whole = text + strspn(text, SPACES);
    size_t n_whole = strspn(whole, DIGITS);
    const char *fraction = whole + n_whole + (whole[n_whole] == '.');
    size_t n_fraction = strspn(fraction, DIGITS);
    const char *suffix = fraction + n_fraction;
    const struct unit *unit = is_blank(suffix) ? units : NULL;

    for (size_t i = 0; i < n_units; i++)
        if (is_one_of(suffix, units[i].names))
            unit = &units[i];
    if (!unit || n_whole + n_fraction == 0)
        return NULL;

    wide part = 0;
    for (size_t i = n_fraction; i-- > 0;)
        part = (part + (wide)unit->factor * (unsigned)(fraction[i] - '0')) / 10;
    *out = read_digits(whole, n_whole) * unit->factor + part;
    return unit;
}

/* Whether a quantity was written as 0, which one that only rounds to 0 was not. */
static bool is_zero(const char *text)
{
    return !strpbrk(text, "123456789");
}

static const struct unit size_units[] = {
    {"b byte bytes", 1},       {"k kb ki kib", KIB},      {"m mb mi mib", MIB},     {"g gb gi gib", GIB},
    {"t tb ti tib", GIB *KIB}, {"p pb pi pib", GIB *MIB}, {"%", WHOLE_SHARE / 100},
};

int parse_size(const char *text, struct size_spec *out, struct error *err)
{
    wide value;
    const struct unit *unit = read_quantity(text, size_units, ARRAY_SIZE(size_units), &value);

    if (!unit)
        return refuse(err, text, "is not a size; write it like 512M, 1.5GiB or 80%");
    bool is_share = unit->names[0] == '%';
    if (is_share && value > WHOLE_SHARE)
        return refuse(err, text, "is more than 100%");
    if (value > INT64_MAX)
        return refuse(err, text, "is too large; a size must be below 8192 PiB");
    *out = (struct size_spec){.value = (uint64_t)value, .is_share = is_share};
    return 0;
}

/* Adds to the sentence what somebody who typed this too small size has probably meant. */
static int suggest_size(const char *text, struct error *err)
{
    const char *number = text + strspn(text, SPACES);
    int length = (int)min_u64(strspn(number, DIGITS "."), 32);
    char digits[40];
    wide millionths = 0;

    snprintf(digits, sizeof(digits), "%.*s", length, number);
    read_quantity(digits, &(struct unit){"", MILLION}, 1, &millionths);
    if (millionths < MILLION / 1000)
        return error_append(err, "; write 0 if that is meant");
    if (millionths <= MILLION)
        return error_append(err, "; did you mean %g%% or %sGiB?", (double)millionths / 1e4, digits);
    if (millionths <= (wide)100 * MILLION)
        return error_append(err, "; did you mean %sGiB or %s%%?", digits, digits);
    if (millionths < (wide)1024 * MILLION)
        return error_append(err, "; did you mean %sMiB or %sGiB?", digits, digits);
    return error_append(err, "; did you mean %sMiB?", digits);
}

int parse_size_limit(const char *text, struct size_spec *out, struct error *err)
{
    struct size_spec size;

    int rc = parse_size(text, &size, err);
    if (rc != 0)
        return rc;
    if (size.value < (size.is_share ? 1 : SMALLEST_LIMIT) && !is_zero(text)) {
        refuse(err, text, size.is_share ? "rounds to nothing" : "is only");
        if (!size.is_share)
            error_append(err, " %" PRIu64 " byte%s", size.value, size.value == 1 ? "" : "s");
        suggest_size(text, err);
        return GPUPOOL_E_INVALID;
    }
    *out = size;
    return 0;
}

uint64_t size_spec_bytes(struct size_spec spec, uint64_t whole)
{
    return spec.is_share ? (uint64_t)((wide)whole * spec.value / WHOLE_SHARE) : spec.value;
}

int parse_time_ms(const char *text, uint64_t *out, struct error *err)
{
    static const struct unit units[] = {
        {"s sec secs second seconds", 1000},  {"ms msec millisecond milliseconds", 1},
        {"m min mins minute minutes", 60000}, {"h hr hrs hour hours", 3600000},
        {"d day days", MS_PER_DAY},
    };
    wide value;

    if (!read_quantity(text, units, ARRAY_SIZE(units), &value))
        return refuse(err, text, "is not a time; write it like 500ms, 30s or 5min");
    if (value > (wide)365 * MS_PER_DAY)
        return refuse(err, text, "is too long; a time is at most 365d");
    if (value == 0 && !is_zero(text))
        return refuse(err, text, "is less than a millisecond; write 1ms or more, or 0 if that is meant");
    *out = (uint64_t)value;
    return 0;
}

int parse_count(const char *text, uint64_t max, uint64_t *out, struct error *err)
{
    const char *digits = text + strspn(text, SPACES);
    size_t n = strspn(digits, DIGITS);
    wide value = read_digits(digits, n);

    if (n == 0 || !is_blank(digits + n))
        return refuse(err, text, "is not a whole number; write digits only");
    if (value > max) {
        refuse(err, text, "is too large");
        error_append(err, "; the most is %" PRIu64, max);
        return GPUPOOL_E_INVALID;
    }
    *out = (uint64_t)value;
    return 0;
}

static const char *const sharing_names[] = {
    [GPUPOOL_SHARING_AUTO] = "auto",
    [GPUPOOL_SHARING_IPC] = "ipc",
    [GPUPOOL_SHARING_VMM] = "vmm",
};

int parse_sharing(const char *text, gpupool_sharing *out, struct error *err)
{
    for (size_t i = 0; i < ARRAY_SIZE(sharing_names); i++) {
        if (is_one_of(text, sharing_names[i])) {
            *out = (gpupool_sharing)i;
            return 0;
        }
    }
    return refuse(err, text, "is not a kind of sharing; write auto, ipc or vmm");
}

const char *sharing_name(gpupool_sharing sharing)
{
    return (size_t)sharing < ARRAY_SIZE(sharing_names) ? sharing_names[sharing] : "unknown";
}

static bool read_uuid(const char *text, struct device_spec *out)
{
    static const char pattern[] = "xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx";
    struct device_spec spec = {"GPU-"};

    if (strncasecmp(text, "GPU-", 4) == 0 || strncasecmp(text, "MIG-", 4) == 0)
        text += 4;
    size_t length = strspn(text, DIGITS "abcdefABCDEF-");
    if (length < 8 || length > strlen(pattern) || !is_blank(text + length))
        return false;
    for (size_t i = 0; i < length; i++) {
        if ((text[i] == '-') != (pattern[i] == '-'))
            return false;
        spec.name[4 + i] = (char)tolower((unsigned char)text[i]);
    }
    *out = spec;
    return true;
}

bool parse_uuid(const char *text, struct uuid *out)
{
    struct device_spec spec;
    const char *next = spec.name + strlen("GPU");

    if (!read_uuid(text, &spec) || strlen(spec.name) != strlen("GPU-xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx"))
        return false;
    for (size_t i = 0; i < sizeof(out->bytes); i++, next += 2) {
        next += *next == '-';
        out->bytes[i] = (uint8_t)strtoul((char[]){next[0], next[1], '\0'}, NULL, 16);
    }
    return true;
}

int parse_device(const char *text, struct device_spec *out, struct error *err)
{
    const char *start = text + strspn(text, SPACES);
    uint64_t ordinal;

    if (is_one_of(start, "host"))
        *out = (struct device_spec){"host"};
    else if (parse_count(strncasecmp(start, "cuda:", 5) == 0 ? start + 5 : start, 9999, &ordinal, err) == 0)
        snprintf(out->name, sizeof(out->name), "cuda:%" PRIu64, ordinal);
    else if (!read_uuid(start, out))
        return refuse(err, text, "is not a device; write host, cuda:0, 0, or a UUID as `nvidia-smi -L` prints it");
    return 0;
}

bool device_spec_matches(const struct device_spec *spec, const char *name, const struct uuid *uuid)
{
    return strcmp(spec->name, name) == 0 || strncmp(spec->name, uuid_text(uuid).chars, strlen(spec->name)) == 0;
}
