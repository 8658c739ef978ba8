/* The restart record among a recording's stored files. This states docs/contributing/formats.md a second time. */
#pragma once

#include "proto/record.pb-c.h"
#include "tests/compat/recording.h"

enum {
    SLOT_SIZE = 1024
};

Recording__File *store_ledger(const Recording__Recording *recording); /* NULL if there is none */

/* Gives the ledger one run for each slot, and none for what is free. */
void store_split_slots(Recording__File *ledger);

/* NULL unless the run is a slot with a record in it. */
Wire__Record *slot_unpack(const Recording__File__Run *slot, ProtobufCAllocator *allocator);
/* Into SLOT_SIZE bytes; returns how many it has used, or 0 if the record does not fit. */
size_t slot_pack(const Wire__Record *record, uint8_t *out);

/* Makes it as if this user and this process had left the record. False if a record has fields of unknown numbers. */
bool store_adopt(Recording__Recording *recording);
