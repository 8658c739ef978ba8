#include "common/text.h"

#include <inttypes.h>
#include <stdio.h>
#include <wchar.h>

#include "common/base.h"

struct text size_text(uint64_t bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    unsigned power = bytes ? (63 - (unsigned)__builtin_clzll(bytes)) / 10 : 0;
    uint64_t unit = UINT64_C(1) << (10 * power);
    struct text text;

    snprintf(text.chars, sizeof(text.chars), "%.*f %s", bytes % unit ? 2 : 0, (double)bytes / (double)unit,
             units[power]);
    return text;
}

struct text uuid_text(const struct uuid *uuid)
{
    const uint8_t *b = uuid->bytes;
    struct text text = {"host"};

    if (!uuid_is_host(uuid))
        snprintf(text.chars, sizeof(text.chars),
                 "GPU-%02x%02x%02x%02x-%02x%02x-%02x%02x-%02x%02x-%02x%02x%02x%02x%02x%02x", b[0], b[1], b[2], b[3],
                 b[4], b[5], b[6], b[7], b[8], b[9], b[10], b[11], b[12], b[13], b[14], b[15]);
    return text;
}

uint64_t text_hash(const char *text)
{
    uint64_t hash = UINT64_C(0xcbf29ce484222325);

    for (; *text; text++)
        hash = (hash ^ (unsigned char)*text) * UINT64_C(0x100000001b3);
    return hash;
}

/*
 * The length of the character that starts `text`, or 0 if no valid one does. The C library would need a UTF-8 locale
 * for this, and many containers have none.
 */
static size_t decode(const char *text, wchar_t *out)
{
    static const wchar_t least_of_length[] = {[2] = 0x80, [3] = 0x800, [4] = 0x10000};
    const unsigned char *bytes = (const unsigned char *)text;

    *out = bytes[0];
    if (bytes[0] < 0x80)
        return 1;
    if (bytes[0] < 0xc0 || bytes[0] >= 0xf8)
        return 0;
    size_t length = bytes[0] < 0xe0 ? 2 : bytes[0] < 0xf0 ? 3 : 4;
    wchar_t character = bytes[0] & (0x7f >> length);
    for (size_t i = 1; i < length; i++) {
        if ((bytes[i] & 0xc0) != 0x80)
            return 0;
        character = character << 6 | (bytes[i] & 0x3f);
    }
    *out = character;
    bool is_surrogate = character >= 0xd800 && character <= 0xdfff;
    return character >= least_of_length[length] && character <= 0x10ffff && !is_surrogate ? length : 0;
}

bool text_is_utf8(const char *text)
{
    wchar_t character;

    for (size_t length; *text; text += length)
        if ((length = decode(text, &character)) == 0)
            return false;
    return true;
}

static bool is_control(wchar_t c)
{
    return c < 0x20 || (c >= 0x7f && c <= 0x9f) || (c >= 0x2028 && c <= 0x202e) || (c >= 0x2066 && c <= 0x2069);
}

char *text_printable(char *out, size_t size, const char *text)
{
    size_t used = 0;

    while (*text) {
        wchar_t character;
        size_t length = decode(text, &character);
        bool escape = length == 0 || is_control(character);

        if (used + (escape ? 4 : length) >= size)
            break;
        if (escape) {
            used += (size_t)snprintf(out + used, 5, "\\x%02x", (unsigned char)*text++);
        } else {
            memcpy(out + used, text, length);
            used += length;
            text += length;
        }
    }
    out[used] = '\0';
    return out;
}
