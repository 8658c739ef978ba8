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
