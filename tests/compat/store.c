#include "tests/compat/store.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tests/compat/fields.h"

Recording__File *store_ledger(const Recording__Recording *recording)
{
    for (size_t i = 0; i < recording->n_stored; i++)
        if (strcmp(recording->stored[i]->name, "ledger") == 0)
            return recording->stored[i];
    return NULL;
}

void store_split_slots(Recording__File *ledger)
{
    int fd = file_revive(ledger, NULL);

    while (ledger->n_runs > 0)
        protobuf_c_message_free_unpacked(&ledger->runs[--ledger->n_runs]->base, NULL);
    for (uint64_t offset = 0; offset < ledger->size; offset += SLOT_SIZE) {
        uint32_t slot[SLOT_SIZE / sizeof(uint32_t)] = {0};
        MUST(pread(fd, slot, SLOT_SIZE, (off_t)offset) > 0);
        if (slot[0] == 0)
            continue;
        Recording__File__Run *run = APPEND(ledger, runs, recording__file__run);
        run->offset = offset;
        run->bytes = bytes_copy(slot, offset == 0 ? sizeof("gpupool") + sizeof(*slot) : sizeof(*slot) + slot[0]);
    }
    close(fd);
}

Wire__Record *slot_unpack(const Recording__File__Run *slot, ProtobufCAllocator *allocator)
{
    if (slot->offset == 0 || slot->bytes.len < sizeof(uint32_t))
        return NULL;
    return wire__record__unpack(allocator, slot->bytes.len - sizeof(uint32_t), slot->bytes.data + sizeof(uint32_t));
}

size_t slot_pack(const Wire__Record *record, uint8_t *out)
{
    uint32_t size = (uint32_t)wire__record__get_packed_size(record);

    if (sizeof(size) + size > SLOT_SIZE)
        return 0;
    memcpy(out, &size, sizeof(size));
    return sizeof(size) + wire__record__pack(record, out + sizeof(size));
}

static void adopt_field(ProtobufCMessage *message, field_type *field, void *all_known)
{
    static const char *const users[] = {"uid", "owner", "tenant", NULL}, *const processes[] = {"pid", NULL};

    *(bool *)all_known &= message->n_unknown_fields == 0;
    if (field_is_among(field, users))
        *(uint32_t *)field_value(message, field, 0) = geteuid();
    else if (field_is_among(field, processes))
        *(uint32_t *)field_value(message, field, 0) = (uint32_t)getpid();
}

bool store_adopt(Recording__Recording *recording)
{
    Recording__File *ledger = store_ledger(recording);
    bool all_known = true;

    for (size_t i = 0; ledger && i < ledger->n_runs; i++) {
        Recording__File__Run *slot = ledger->runs[i];
        Wire__Record *record = slot_unpack(slot, NULL);
        uint8_t bytes[SLOT_SIZE];
        if (!record)
            continue;
        fields_visit(&record->base, adopt_field, &all_known);
        free(slot->bytes.data);
        slot->bytes = bytes_copy(bytes, slot_pack(record, bytes));
        wire__record__free_unpacked(record, NULL);
    }
    return all_known;
}
