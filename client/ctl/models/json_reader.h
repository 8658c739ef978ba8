/*
 * Walks a JSON object member by member, and has jansson decode one value at a time. As a single tree, a 100 MB document
 * could take 70 times its size in memory.
 */
#pragma once

#include <jansson.h>

#include "common/base.h"
#include "common/error.h"

struct json_reader {
    const char *text;
    size_t size;
    size_t at;
};

/* Called with the reader at the member's value, which it must consume. */
typedef int (*json_member_fn)(struct json_reader *reader, const char *key, void *arg, struct error *err);

/* The next character that is not white space, or -1 at the end. */
int json_reader_peek(struct json_reader *reader);

/* The caller owns the value. A string may have any length; anything else is at most 1 MiB. */
int json_reader_value(struct json_reader *reader, json_t **out, struct error *err);

/*
 * Passes over a value of any size. It checks only that strings and brackets end, so it accepts the NaN, Infinity, huge
 * integers and repeated keys that Python writes and reads, and that jansson refuses.
 */
int json_reader_skip(struct json_reader *reader, struct error *err);

int json_reader_object(struct json_reader *reader, json_member_fn member, void *arg, struct error *err);

/* The same, for an object that is all of the text. */
int json_read_document(const char *text, size_t size, json_member_fn member, void *arg, struct error *err);
