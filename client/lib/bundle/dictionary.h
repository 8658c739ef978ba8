/*
 * A dictionary maps strings to bytes, in the order first put. It is three flat arrays without pointers, so the process
 * that built one can write it to a file, and others can use it where they map it.
 *
 * A mapped dictionary may be another user's. Looking one up is safe whatever its bytes are.
 */
#pragma once

#include "common/base.h"
#include "common/error.h"

#define NO_ENTRY UINT32_MAX

/* Stored. */
struct dictionary_header {
    uint64_t seed;      /* of the hash, so that no file can choose tags that collide */
    uint32_t count;     /* of entries */
    uint32_t n_slots;   /* a power of two, or 0 */
    uint32_t blob_size; /* its last byte is NUL */
    uint32_t padding;
};

/* Stored. Offsets are in the blob. */
struct dictionary_entry {
    uint32_t key;
    uint32_t value;
    uint32_t value_size; /* a NUL follows it */
};

/* All zero is empty. */
struct dictionary {
    struct dictionary_header header;
    struct dictionary_entry *entries;
    uint32_t *slots; /* an entry's index plus one, or 0; probed linearly */
    char *blob;

    /* Only in one that is being built. */
    size_t blob_capacity;
    size_t garbage; /* bytes of replaced values */
};

/* Replaces the value of a key that is there. The caller keeps the blob well under 2 GiB. */
int dictionary_put(struct dictionary *dictionary, const char *key, const void *value, size_t size, struct error *err);

/* Not for a mapped one. Leaves it empty. */
void dictionary_free(struct dictionary *dictionary);

/* The entry's index, or NO_ENTRY. */
uint32_t dictionary_find(const struct dictionary *dictionary, const char *key);

/* `index` is below the count. NULL if the entry is damaged. Either is also a string that ends within the blob. */
const char *dictionary_key(const struct dictionary *dictionary, uint32_t index);
const char *dictionary_value(const struct dictionary *dictionary, uint32_t index, size_t *size);

uint64_t dictionary_stored_size(const struct dictionary *dictionary); /* a multiple of 8 */

/* Appends it to the file. Sets errno on failure. */
bool dictionary_write(const struct dictionary *dictionary, int fd);

/* Uses what dictionary_write() wrote at *at, and moves *at past it. Fails if that does not end by `end`. */
bool dictionary_view(struct dictionary *out, const char **at, const char *end);
