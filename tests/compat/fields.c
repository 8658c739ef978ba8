#include "tests/compat/fields.h"

#include <string.h>

void *field_quantifier(const ProtobufCMessage *message, field_type *field)
{
    return (char *)message + field->quantifier_offset;
}

size_t field_count(const ProtobufCMessage *message, field_type *field)
{
    if (field->label == PROTOBUF_C_LABEL_REPEATED)
        return *(size_t *)field_quantifier(message, field);
    if (field->flags & PROTOBUF_C_FIELD_FLAG_ONEOF)
        return *(uint32_t *)field_quantifier(message, field) == field->id;
    return field->type != PROTOBUF_C_TYPE_MESSAGE || *(void **)field_value(message, field, 0);
}

void *field_value(const ProtobufCMessage *message, field_type *field, size_t index)
{
    void *member = (char *)message + field->offset;

    return field->label == PROTOBUF_C_LABEL_REPEATED ? *(char **)member + index * field_width(field) : member;
}

size_t field_width(field_type *field)
{
    switch (field->type) {
    case PROTOBUF_C_TYPE_BYTES:
        return sizeof(ProtobufCBinaryData);
    case PROTOBUF_C_TYPE_STRING:
    case PROTOBUF_C_TYPE_MESSAGE:
        return sizeof(void *);
    case PROTOBUF_C_TYPE_UINT64:
    case PROTOBUF_C_TYPE_INT64:
    case PROTOBUF_C_TYPE_SINT64:
    case PROTOBUF_C_TYPE_FIXED64:
    case PROTOBUF_C_TYPE_SFIXED64:
    case PROTOBUF_C_TYPE_DOUBLE:
        return sizeof(uint64_t);
    default:
        return sizeof(uint32_t);
    }
}

void fields_visit(ProtobufCMessage *message, field_visitor *visit, void *arg)
{
    const ProtobufCMessageDescriptor *type = message->descriptor;

    for (unsigned f = 0; f < type->n_fields; f++) {
        field_type *field = &type->fields[f];
        visit(message, field, arg);
        for (size_t i = 0; field->type == PROTOBUF_C_TYPE_MESSAGE && i < field_count(message, field); i++)
            fields_visit(*(ProtobufCMessage **)field_value(message, field, i), visit, arg);
    }
}

bool field_is_among(field_type *field, const char *const *names)
{
    while (*names && strcmp(*names, field->name) != 0)
        names++;
    return *names;
}
