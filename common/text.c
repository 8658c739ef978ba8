#include "common/text.h"

#include <inttypes.h>
#include <locale.h>
#include <pthread.h>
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

static locale_t utf8_locale;

static void load_utf8_locale(void)
{
    utf8_locale = newlocale(LC_CTYPE_MASK, "C.UTF-8", (locale_t)0);
}

/* The length of the character that starts `text`, or 0 if no valid one does. */
static size_t decode(const char *text, wchar_t *out)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    *out = (unsigned char)*text;
    if (*out < 0x80)
        return 1;
    pthread_once(&once, load_utf8_locale);
    locale_t before = uselocale(utf8_locale);
    size_t length = mbrtowc(out, text, strnlen(text, 4), &(mbstate_t){0});
    uselocale(before);
    return length <= 4 && *out <= 0x10ffff ? length : 0;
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
