#include "client/ctl/models/json_reader.h"

#include <string.h>

#define MAX_TREE_TEXT MIB

static int malformed(const struct json_reader *reader, const char *cause, struct error *err)
{
    return error_set(err, GPUPOOL_E_INVALID, "malformed JSON at byte %zu of %zu: %s", reader->at, reader->size, cause);
}

int json_reader_peek(struct json_reader *reader)
{
    for (; reader->at < reader->size; reader->at++) {
        unsigned char next = (unsigned char)reader->text[reader->at];
        if (next != ' ' && next != '\t' && next != '\r' && next != '\n')
            return next;
    }
    return -1;
}

static bool take(struct json_reader *reader, char wanted)
{
    if (json_reader_peek(reader) != wanted)
        return false;
    reader->at++;
    return true;
}

int json_reader_value(struct json_reader *reader, json_t **out, struct error *err)
{
    bool is_string = json_reader_peek(reader) == '"';
    size_t left = reader->size - reader->at;
    size_t window = is_string ? left : min_u64(left, MAX_TREE_TEXT);
    json_error_t outcome;

    json_t *value = json_loadb(reader->text + reader->at, window,
                               JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK | JSON_REJECT_DUPLICATES, &outcome);
    reader->at += (size_t)outcome.position;
    if (value) {
        *out = value;
        return 0;
    }
    if (window < left && (size_t)outcome.position >= window)
        return error_set(err, GPUPOOL_E_LIMIT, "the JSON value before byte %zu is longer than the limit of 1 MiB",
                         reader->at);
    if (json_error_code(&outcome) == json_error_null_character)
        return error_set(err, GPUPOOL_E_INVALID,
                         "the JSON string before byte %zu has a NUL character, which a bundle cannot hold", reader->at);
    return malformed(reader, outcome.text, err);
}

/* Stops at the closing quote, or at the end of the text. */
static void skip_string(struct json_reader *reader)
{
    for (reader->at++; reader->at < reader->size && reader->text[reader->at] != '"'; reader->at++)
        if (reader->text[reader->at] == '\\' && reader->at + 1 < reader->size)
            reader->at++;
}

int json_reader_skip(struct json_reader *reader, struct error *err)
{
    size_t depth = 0;

    json_reader_peek(reader);
    for (size_t start = reader->at; reader->at < reader->size; reader->at++) {
        char next = reader->text[reader->at];

        if (depth == 0 && strchr(",}] \t\r\n", next))
            return reader->at > start ? 0 : malformed(reader, "a value expected", err);
        if (next == '"')
            skip_string(reader);
        if (next == '{' || next == '[')
            depth++;
        if (next == '}' || next == ']')
            depth--;
    }
    reader->at = reader->size;
    return malformed(reader, "the text ends too early", err);
}

static int read_member(struct json_reader *reader, json_member_fn member, void *arg, struct error *err)
{
    json_t *key = NULL;

    if (json_reader_peek(reader) != '"')
        return malformed(reader, "a quoted name expected", err);
    int rc = json_reader_value(reader, &key, err);
    if (rc == 0)
        rc = take(reader, ':') ? member(reader, json_string_value(key), arg, err)
                               : malformed(reader, "':' expected", err);
    json_decref(key);
    return rc;
}

int json_reader_object(struct json_reader *reader, json_member_fn member, void *arg, struct error *err)
{
    if (!take(reader, '{'))
        return malformed(reader, "'{' expected", err);
    if (take(reader, '}'))
        return 0;
    do {
        int rc = read_member(reader, member, arg, err);
        if (rc != 0)
            return rc;
    } while (take(reader, ','));
    return take(reader, '}') ? 0 : malformed(reader, "',' or '}' expected", err);
}

int json_read_document(const char *text, size_t size, json_member_fn member, void *arg, struct error *err)
{
    struct json_reader reader = {text, size, 0};

    int rc = json_reader_object(&reader, member, arg, err);
    if (rc == 0 && json_reader_peek(&reader) != -1)
        return malformed(&reader, "there is more after the closing '}'", err);
    return rc;
}
