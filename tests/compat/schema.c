#include "tests/compat/schema.h"

#include <stdio.h>

#include "tests/compat/fields.h"
#include "tests/compat/store.h"

enum {
    MAX_TYPES = 512
};

struct listing {
    FILE *out;
    const void *seen[MAX_TYPES];
    size_t n_seen;
};

static bool is_new(struct listing *listing, const void *type)
{
    for (size_t i = 0; i < listing->n_seen; i++)
        if (listing->seen[i] == type)
            return false;
    MUST(listing->n_seen < MAX_TYPES);
    listing->seen[listing->n_seen++] = type;
    return true;
}

static const char *type_name(field_type *field)
{
    static const char *const scalars[] = {"int32",  "sint32",  "sfixed32", "int64",   "sint64", "sfixed64",
                                          "uint32", "fixed32", "uint64",   "fixed64", "float",  "double",
                                          "bool",   "enum",    "string",   "bytes"};

    return field->type == PROTOBUF_C_TYPE_MESSAGE ? ((const ProtobufCMessageDescriptor *)field->descriptor)->name
                                                  : scalars[field->type];
}

static void list_enum(struct listing *listing, const ProtobufCEnumDescriptor *type)
{
    for (unsigned i = 0; i < type->n_values; i++)
        fprintf(listing->out, "%s.%s = %d\n", type->name, type->values[i].name, type->values[i].value);
}

static void list_message(struct listing *listing, const ProtobufCMessageDescriptor *type)
{
    for (unsigned i = 0; i < type->n_fields; i++) {
        field_type *field = &type->fields[i];
        fprintf(listing->out, "%s.%s = %u: %s%s\n", type->name, field->name, field->id,
                field->label == PROTOBUF_C_LABEL_REPEATED ? "repeated " : "", type_name(field));
    }
    for (unsigned i = 0; i < type->n_fields; i++) {
        field_type *field = &type->fields[i];
        if (field->type == PROTOBUF_C_TYPE_MESSAGE && is_new(listing, field->descriptor))
            list_message(listing, field->descriptor);
        else if (field->type == PROTOBUF_C_TYPE_ENUM && is_new(listing, field->descriptor))
            list_enum(listing, field->descriptor);
    }
}

char *schema_text(void)
{
    char *text = NULL;
    size_t size = 0;
    struct listing listing = {.out = open_memstream(&text, &size)};

    MUST(listing.out);
    list_message(&listing, &wire__request__descriptor);
    list_message(&listing, &wire__reply__descriptor);
    list_message(&listing, &wire__event__descriptor);
    list_message(&listing, &wire__record__descriptor);
    MUST(fclose(listing.out) == 0);
    return text;
}
