/* Values as people read them. A struct text lives to the end of its expression: printf("%s", size_text(n).chars). */
#pragma once

#include <stddef.h>

#include "common/uuid.h"

struct text {
    char chars[48];
};

/* "512 B", "2 MiB", "1.50 GiB". */
struct text size_text(uint64_t bytes);

/* "GPU-xxxxxxxx-xxxx-...", as nvidia-smi prints it, or "host". */
struct text uuid_text(const struct uuid *uuid);

/* FNV-1a. Tenants' ids come from it, so it never changes. */
uint64_t text_hash(const char *text);

/* Whether the string is well-formed UTF-8. */
bool text_is_utf8(const char *text);

/*
 * Copies `text` for a log or a terminal: control characters (C0, DEL, C1, and those that reorder text) and bytes that
 * are not UTF-8 become \xNN. Cuts at a character's edge if `size` is short; 4 * strlen + 1 is always enough.
 */
char *text_printable(char *out, size_t size, const char *text);
