#include "tests/compat/compare.h"

#include <string.h>

#include "tests/compat/fields.h"

static const char *const circumstantial[] = {
    "error",      "no_gpu_reason", "uid",    "owner",       "group",      "tenant",    "admin",
    "pid",        "cgroup",        "age_ms", "idle_ms",     "uptime_ms",  "available", "file_limit",
    "files_open", "freeing_bytes", "model",  "descriptors", "store_used", "shares",    NULL};

static bool is_circumstantial(const ProtobufCMessage *message, field_type *field)
{
    return field_is_among(field, circumstantial) ||
           (message->descriptor == &wire__device__descriptor && strcmp(field->name, "size") == 0) ||
           (message->descriptor == &wire__welcome__descriptor && strcmp(field->name, "version") == 0);
}

static bool values_match(struct ids *ids, field_type *field, const void *recorded, const void *actual)
{
    const ProtobufCBinaryData *old = recorded, *new = actual;

    switch (field->type) {
    case PROTOBUF_C_TYPE_FIXED64:
        return ids_learn(ids, *(const uint64_t *)recorded, *(const uint64_t *)actual);
    case PROTOBUF_C_TYPE_STRING:
        return strcmp(*(char *const *)recorded, *(char *const *)actual) == 0;
    case PROTOBUF_C_TYPE_BYTES:
        return old->len == new->len && (old->len == 0 || memcmp(old->data, new->data, old->len) == 0);
    default:
        return memcmp(recorded, actual, field_width(field)) == 0;
    }
}

/* Then it was not on the wire, and may be newer than the recording. An error must not pass for that. */
static bool is_unsaid(field_type *field, const void *value)
{
    static const char zero[sizeof(ProtobufCBinaryData)];

    if (field->label == PROTOBUF_C_LABEL_REPEATED || strcmp(field->name, "status") == 0)
        return false;
    return field->type == PROTOBUF_C_TYPE_STRING ? !**(char *const *)value
                                                 : memcmp(value, zero, field_width(field)) == 0;
}

static const char *field_difference(struct ids *ids, field_type *field, const ProtobufCMessage *recorded,
                                    const ProtobufCMessage *actual)
{
    const char *difference = NULL;

    if (field_count(actual, field) < field_count(recorded, field))
        return field->name;
    for (size_t i = 0; !difference && i < field_count(recorded, field); i++) {
        void *old = field_value(recorded, field, i), *new = field_value(actual, field, i);
        if (field->type == PROTOBUF_C_TYPE_MESSAGE)
            difference = first_difference(ids, *(ProtobufCMessage **)old, *(ProtobufCMessage **)new);
        else if (!is_unsaid(field, old) && !values_match(ids, field, old, new))
            difference = field->name;
    }
    return difference;
}

const char *first_difference(struct ids *ids, const ProtobufCMessage *recorded, const ProtobufCMessage *actual)
{
    const char *difference = recorded->n_unknown_fields > 0 ? "a field whose number is no longer known" : NULL;

    for (unsigned i = 0; !difference && i < recorded->descriptor->n_fields; i++) {
        field_type *field = &recorded->descriptor->fields[i];
        if (!is_circumstantial(recorded, field))
            difference = field_difference(ids, field, recorded, actual);
    }
    return difference;
}
