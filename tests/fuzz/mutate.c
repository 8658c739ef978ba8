#include <stdlib.h>
#include <string.h>

#include "tests/compat/fields.h"
#include "tests/compat/store.h"
#include "tests/fuzz/fuzz.h"

enum {
    MAX_GROWTH = 300, /* of a string, so that it can pass the limit on names */
    MAX_KNOWN_IDS = 512,
};

/* Nothing is freed during a mutation, so parts may be shared and dropped at will. */
static _Alignas(max_align_t) char arena[32 * MIB];
static size_t arena_used;

static unsigned random_state;
static uint64_t known_ids[MAX_KNOWN_IDS];
static size_t n_known_ids;

static void *arena_alloc(void *unused, size_t size)
{
    void *memory = arena + arena_used;

    (void)unused;
    arena_used += round_up(size, _Alignof(max_align_t));
    MUST(arena_used <= sizeof(arena));
    return memset(memory, 0, size);
}

static void arena_free(void *unused, void *memory)
{
    (void)unused, (void)memory;
}

static ProtobufCAllocator allocator = {.alloc = arena_alloc, .free = arena_free};

static void *arena_copy(const void *bytes, size_t size, size_t room)
{
    void *copy = arena_alloc(NULL, size + room);

    return size > 0 ? memcpy(copy, bytes, size) : copy;
}

static size_t below(size_t limit)
{
    return (size_t)rand_r(&random_state) % limit;
}

static ProtobufCBinaryData mutated_bytes(const void *bytes, size_t size)
{
    uint8_t *copy = arena_copy(bytes, size, MAX_GROWTH + 1);
    size_t new_size = LLVMFuzzerMutate(copy, size, below(2) && size > 0 ? size : size + MAX_GROWTH);

    copy[new_size] = '\0';
    return (ProtobufCBinaryData){new_size, copy};
}

static uint64_t mutated_number(field_type *field, uint64_t number)
{
    if (field->type == PROTOBUF_C_TYPE_FIXED64 && n_known_ids > 0 && below(4) > 0)
        return known_ids[below(n_known_ids)];
    switch (below(5)) {
    case 0:
        return below(5);
    case 1:
        return number + below(5) - 2;
    case 2:
        return (UINT64_C(1) << below(8 * field_width(field))) + below(3) - 1;
    case 3:
        return -(uint64_t)below(3) << below(24);
    default:
        LLVMFuzzerMutate((uint8_t *)&number, field_width(field), field_width(field));
        return number;
    }
}

static void set_default(field_type *field, void *value)
{
    memset(value, 0, field_width(field));
    if (field->type == PROTOBUF_C_TYPE_STRING) {
        *(const char **)value = "";
    } else if (field->type == PROTOBUF_C_TYPE_MESSAGE) {
        const ProtobufCMessageDescriptor *type = field->descriptor;
        protobuf_c_message_init(type, *(void **)value = arena_alloc(NULL, type->sizeof_message));
    }
}

static void mutate_value(field_type *field, void *value)
{
    ProtobufCBinaryData *bytes = value;
    uint64_t number = 0;

    if (field->type == PROTOBUF_C_TYPE_MESSAGE) {
        set_default(field, value);
    } else if (field->type == PROTOBUF_C_TYPE_STRING) {
        *(uint8_t **)value = mutated_bytes(*(char **)value, strlen(*(char **)value)).data;
    } else if (field->type == PROTOBUF_C_TYPE_BYTES) {
        *bytes = mutated_bytes(bytes->data, bytes->len);
    } else {
        memcpy(&number, value, field_width(field));
        number = field->type == PROTOBUF_C_TYPE_BOOL ? !number : mutated_number(field, number);
        memcpy(value, &number, field_width(field));
    }
}

/* Drops an element, copies one to another place, does both, or adds a new one. */
static void mutate_list(ProtobufCMessage *message, field_type *field)
{
    size_t *count = field_quantifier(message, field), width = field_width(field), how = *count ? below(4) : 3;
    char **items = (char **)(void *)((char *)message + field->offset);
    char *item = arena_alloc(NULL, width);

    *items = arena_copy(*items, *count * width, width);
    set_default(field, item);
    if (how < 3) {
        size_t from = below(*count);
        memcpy(item, *items + from * width, width);
        if (how != 1)
            memmove(*items + from * width, *items + (from + 1) * width, (--*count - from) * width);
    }
    if (how > 0) {
        size_t to = below(*count + 1);
        memmove(*items + (to + 1) * width, *items + to * width, ((*count)++ - to) * width);
        memcpy(*items + to * width, item, width);
    }
}

static void mutate_field(ProtobufCMessage *message, field_type *field)
{
    size_t count = field_count(message, field);
    bool is_message = field->type == PROTOBUF_C_TYPE_MESSAGE, is_choice = field->flags & PROTOBUF_C_FIELD_FLAG_ONEOF;

    if (field->label == PROTOBUF_C_LABEL_REPEATED && (count == 0 || is_message || below(2))) {
        mutate_list(message, field);
    } else if (count == 0) {
        set_default(field, field_value(message, field, 0));
        if (is_choice)
            *(uint32_t *)field_quantifier(message, field) = field->id;
    } else if (is_message && !is_choice) {
        *(void **)field_value(message, field, 0) = NULL;
    } else {
        mutate_value(field, field_value(message, field, below(count)));
    }
}

struct pick {
    ProtobufCMessage *message;
    field_type *field;
    size_t total_weight;
};

static void consider(ProtobufCMessage *message, field_type *field, void *arg)
{
    struct pick *pick = arg;
    size_t weight = field->flags & PROTOBUF_C_FIELD_FLAG_ONEOF ? 1 : 10;

    pick->total_weight += weight;
    if (below(pick->total_weight) < weight)
        *pick = (struct pick){message, field, pick->total_weight};
}

static void mutate_any_field(ProtobufCMessage *message)
{
    struct pick pick = {0};

    fields_visit(message, consider, &pick);
    mutate_field(pick.message, pick.field);
}

static void note_id(ProtobufCMessage *message, field_type *field, void *unused)
{
    (void)unused;
    if (field->type == PROTOBUF_C_TYPE_FIXED64 && field_count(message, field) > 0 && n_known_ids < MAX_KNOWN_IDS)
        known_ids[n_known_ids++] = *(uint64_t *)field_value(message, field, 0);
}

static ProtobufCMessage *unpack_body(const Recording__Message *message)
{
    const ProtobufCMessageDescriptor *type = body_type(message);

    return type ? protobuf_c_message_unpack(type, &allocator, message->body.len, message->body.data) : NULL;
}

static void mutate_message(const Recording__Recording *recording, size_t index)
{
    Recording__Message *message = recording->messages[index];
    ProtobufCMessage *body = unpack_body(message);

    for (size_t i = index; i-- > 0;) {
        ProtobufCMessage *earlier = unpack_body(recording->messages[i]);
        if (earlier)
            fields_visit(earlier, note_id, NULL);
    }
    if (body && below(4) > 0) {
        mutate_any_field(body);
        message->body.data = arena_alloc(NULL, protobuf_c_message_get_packed_size(body));
        message->body.len = protobuf_c_message_pack(body, message->body.data);
    } else {
        mutate_any_field(&message->base);
    }
    struct frame_header header = {(uint32_t)message->body.len, (uint16_t)message->n_files, FRAME_MAGIC};
    if (body && below(16) > 0)
        message->header = (ProtobufCBinaryData){sizeof(header), arena_copy(&header, sizeof(header), 0)};
}

static bool is_aimed_at(enum aim aim, const Recording__Message *message)
{
    return (aim == AIM_AT_LIBRARY) ==
           (message->kind == RECORDING__MESSAGE__KIND__REPLY || message->kind == RECORDING__MESSAGE__KIND__EVENT);
}

static void mutate_messages(enum aim aim, Recording__Recording *recording)
{
    size_t index = recording->n_messages > 0 && below(6) > 0 ? below(recording->n_messages) : SIZE_MAX;

    while (index < recording->n_messages && !is_aimed_at(aim, recording->messages[index]))
        index++;
    if (index < recording->n_messages)
        mutate_message(recording, index);
    else
        mutate_list(&recording->base,
                    protobuf_c_message_descriptor_get_field_by_name(recording->base.descriptor, "messages"));
}

static void mutate_store(Recording__Recording *recording)
{
    Recording__File *ledger = store_ledger(recording);
    Recording__File__Run *slot = ledger && ledger->n_runs > 0 ? ledger->runs[below(ledger->n_runs)] : NULL;
    Wire__Record *record = slot ? slot_unpack(slot, &allocator) : NULL;

    if (!record || below(4) == 0) {
        if (recording->n_stored > 0 && below(8) > 0)
            mutate_any_field(&recording->stored[below(recording->n_stored)]->base);
        else
            mutate_list(&recording->base,
                        protobuf_c_message_descriptor_get_field_by_name(recording->base.descriptor, "stored"));
        return;
    }
    for (size_t i = 0; i < ledger->n_runs; i++) {
        Wire__Record *other = slot_unpack(ledger->runs[i], &allocator);
        if (other)
            fields_visit(&other->base, note_id, NULL);
    }
    mutate_any_field(&record->base);
    /* Into another slot, it is there twice. */
    if (below(8) == 0)
        slot = ledger->runs[below(ledger->n_runs)];
    slot->bytes.data = arena_alloc(NULL, SLOT_SIZE);
    slot->bytes.len = slot_pack(record, slot->bytes.data);
}

size_t recording_mutate(enum aim aim, uint8_t *data, size_t size, size_t max_size, unsigned seed)
{
    arena_used = n_known_ids = 0;
    random_state = seed;

    Recording__Recording *recording = recording__recording__unpack(&allocator, size, data);
    if (!recording)
        return 0;
    if (aim == AIM_AT_RESTART)
        mutate_store(recording);
    else
        mutate_messages(aim, recording);
    return recording__recording__get_packed_size(recording) <= max_size ? recording__recording__pack(recording, data)
                                                                        : size;
}
