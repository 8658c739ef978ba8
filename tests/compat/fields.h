/* The fields of any protobuf-c message, through its descriptor. */
#pragma once

#include <protobuf-c/protobuf-c.h>
#include <stdbool.h>

typedef const ProtobufCFieldDescriptor field_type;

/* The length of a repeated field; 0 for an absent message, or a member of a oneof that is not chosen; otherwise 1. */
size_t field_count(const ProtobufCMessage *message, field_type *field);
void *field_value(const ProtobufCMessage *message, field_type *field, size_t index);
size_t field_width(field_type *field); /* of one value, in memory */

/* A repeated field's length, a size_t; or a oneof's choice, a uint32_t. */
void *field_quantifier(const ProtobufCMessage *message, field_type *field);

/* Calls back for every field, set or not, of the message and of all the messages in it. */
typedef void field_visitor(ProtobufCMessage *message, field_type *field, void *arg);
void fields_visit(ProtobufCMessage *message, field_visitor *visit, void *arg);

bool field_is_among(field_type *field, const char *const *names); /* which end with NULL */
