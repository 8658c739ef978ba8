#include "proto/object_name.h"

#include <string.h>

#include "common/text.h"
#include "proto/protocol.h"

int name_check(const char *kind, const char *name, struct error *err)
{
    char printable[4 * PROTOCOL_MAX_TEXT + 1];
    size_t length = name ? strlen(name) : 0;

    if (length == 0)
        return error_set(err, GPUPOOL_E_INVALID, "a %s needs a name", kind);
    if (length > PROTOCOL_MAX_TEXT)
        return error_set(err, GPUPOOL_E_LIMIT, "the %s's name has %zu bytes, and the limit is %d", kind, length,
                         PROTOCOL_MAX_TEXT);
    if (strcmp(text_printable(printable, sizeof(printable), name), name) != 0)
        return error_set(err, GPUPOOL_E_INVALID, "a %s's name must be UTF-8 without control characters, unlike '%s'",
                         kind, printable);
    if (name[0] == '~')
        return error_set(err, GPUPOOL_E_INVALID, "a %s's own name cannot start with '~', as '%s' does", kind, name);
    return 0;
}

int source_key_check(const char *key, struct error *err)
{
    if (strlen(key) > PROTOCOL_MAX_TEXT)
        return error_set(err, GPUPOOL_E_LIMIT, "the source key has %zu bytes, and the limit is %d; give a hash of it",
                         strlen(key), PROTOCOL_MAX_TEXT);
    return text_is_utf8(key) ? 0 : error_set(err, GPUPOOL_E_INVALID, "the source key is not UTF-8");
}
