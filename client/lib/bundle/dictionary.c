#include "client/lib/bundle/dictionary.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    FIRST_SLOTS = 8,
    STORED_ALIGNMENT = 8
};

/* Part of the stored format. */
static uint32_t hash(uint64_t seed, const char *key)
{
    for (; *key; key++) {
        seed = (seed ^ (unsigned char)*key) * UINT64_C(0x9e3779b97f4a7c15);
        seed ^= seed >> 32;
    }
    return (uint32_t)seed;
}

const char *dictionary_key(const struct dictionary *dictionary, uint32_t index)
{
    uint32_t offset = dictionary->entries[index].key;

    return offset < dictionary->header.blob_size ? dictionary->blob + offset : NULL;
}

const char *dictionary_value(const struct dictionary *dictionary, uint32_t index, size_t *size)
{
    const struct dictionary_entry *entry = &dictionary->entries[index];

    *size = entry->value_size;
    return (uint64_t)entry->value + entry->value_size < dictionary->header.blob_size ? dictionary->blob + entry->value
                                                                                     : NULL;
}

/* The key's slot, or the empty one where it belongs. NULL if there are no slots, or they are damaged. */
static uint32_t *find_slot(const struct dictionary *dictionary, const char *key)
{
    const struct dictionary_header *header = &dictionary->header;
    uint32_t start = hash(header->seed, key);

    for (uint32_t i = 0; i < header->n_slots; i++) {
        uint32_t *slot = &dictionary->slots[(start + i) & (header->n_slots - 1)];
        if (*slot == 0)
            return slot;

        const char *its_key = *slot <= header->count ? dictionary_key(dictionary, *slot - 1) : NULL;
        if (!its_key)
            return NULL;
        if (strcmp(its_key, key) == 0)
            return slot;
    }
    return NULL;
}

uint32_t dictionary_find(const struct dictionary *dictionary, const char *key)
{
    const uint32_t *slot = find_slot(dictionary, key);

    return slot && *slot ? *slot - 1 : NO_ENTRY;
}

/* At most half the slots are ever in use. */
static bool make_room_for_entry(struct dictionary *dictionary)
{
    struct dictionary_header *header = &dictionary->header;

    if (header->count < header->n_slots / 2)
        return true;

    uint32_t n_slots = header->n_slots ? 2 * header->n_slots : FIRST_SLOTS;
    struct dictionary_entry *entries = realloc(dictionary->entries, n_slots / 2 * sizeof(*entries));
    if (!entries)
        return false;
    dictionary->entries = entries;

    uint32_t *slots = calloc(n_slots, sizeof(*slots));
    if (!slots)
        return false;
    free(dictionary->slots);
    dictionary->slots = slots;
    header->n_slots = n_slots;
    header->seed = now_ns() ^ (uintptr_t)slots;
    for (uint32_t i = 0; i < header->count; i++) {
        uint32_t at = hash(header->seed, dictionary->blob + entries[i].key);
        while (slots[at & (n_slots - 1)])
            at++;
        slots[at & (n_slots - 1)] = i + 1;
    }
    return true;
}

static uint32_t append(struct dictionary *dictionary, const void *bytes, size_t size)
{
    uint32_t offset = dictionary->header.blob_size;

    memcpy(dictionary->blob + offset, bytes, size);
    dictionary->blob[offset + size] = '\0';
    dictionary->header.blob_size += (uint32_t)size + 1;
    return offset;
}

/* Moves what is not garbage to a new blob, and leaves the old one to the caller, whose bytes may lie in it. */
static bool make_room_in_blob(struct dictionary *dictionary, size_t size, char **old)
{
    if (dictionary->blob && size <= dictionary->blob_capacity - dictionary->header.blob_size)
        return true;

    size_t capacity = 2 * (dictionary->header.blob_size - dictionary->garbage + size);
    char *blob = malloc(capacity);
    if (!blob)
        return false;
    *old = dictionary->blob;
    dictionary->blob = blob;
    dictionary->blob_capacity = capacity;
    dictionary->header.blob_size = 0;
    dictionary->garbage = 0;
    for (uint32_t i = 0; *old && i < dictionary->header.count; i++) {
        struct dictionary_entry *entry = &dictionary->entries[i];
        entry->key = append(dictionary, *old + entry->key, strlen(*old + entry->key));
        entry->value = append(dictionary, *old + entry->value, entry->value_size);
    }
    return true;
}

int dictionary_put(struct dictionary *dictionary, const char *key, const void *value, size_t size, struct error *err)
{
    size_t key_size = strlen(key);
    char *old_blob = NULL;

    if (!make_room_for_entry(dictionary) || !make_room_in_blob(dictionary, key_size + size + 2, &old_blob))
        return error_no_heap(err);

    uint32_t offset = append(dictionary, value, size);
    uint32_t *slot = find_slot(dictionary, key);
    if (*slot) {
        /* Readers must not find a value that its writer took back. */
        const struct dictionary_entry *replaced = &dictionary->entries[*slot - 1];
        memset(dictionary->blob + replaced->value, 0, replaced->value_size);
        dictionary->garbage += replaced->value_size + 1;
    } else {
        *slot = ++dictionary->header.count;
        dictionary->entries[*slot - 1].key = append(dictionary, key, key_size);
    }
    dictionary->entries[*slot - 1].value = offset;
    dictionary->entries[*slot - 1].value_size = (uint32_t)size;
    free(old_blob);
    return 0;
}

void dictionary_free(struct dictionary *dictionary)
{
    free(dictionary->entries);
    free(dictionary->slots);
    free(dictionary->blob);
    *dictionary = (struct dictionary){0};
}

static bool write_all(int fd, const void *bytes, size_t size)
{
    for (size_t done = 0; done < size;) {
        ssize_t n = write(fd, (const char *)bytes + done, size - done);
        if (n < 0 && errno != EINTR)
            return false;
        done += n > 0 ? (size_t)n : 0;
    }
    return true;
}

static uint64_t unpadded_size(const struct dictionary_header *header)
{
    return sizeof(*header) + (uint64_t)header->count * sizeof(struct dictionary_entry) +
           (uint64_t)header->n_slots * sizeof(uint32_t) + header->blob_size;
}

uint64_t dictionary_stored_size(const struct dictionary *dictionary)
{
    return round_up(unpadded_size(&dictionary->header), STORED_ALIGNMENT);
}

bool dictionary_write(const struct dictionary *dictionary, int fd)
{
    static const char zeros[STORED_ALIGNMENT];
    const struct dictionary_header *header = &dictionary->header;

    return write_all(fd, header, sizeof(*header)) &&
           write_all(fd, dictionary->entries, header->count * sizeof(*dictionary->entries)) &&
           write_all(fd, dictionary->slots, header->n_slots * sizeof(*dictionary->slots)) &&
           write_all(fd, dictionary->blob, header->blob_size) &&
           write_all(fd, zeros, dictionary_stored_size(dictionary) - unpadded_size(header));
}

bool dictionary_view(struct dictionary *out, const char **at, const char *end)
{
    struct dictionary_header header;

    if ((size_t)(end - *at) < sizeof(header))
        return false;
    memcpy(&header, *at, sizeof(header));

    uint64_t size = round_up(unpadded_size(&header), STORED_ALIGNMENT);
    if (size > (size_t)(end - *at) || (header.n_slots & (header.n_slots - 1)) != 0)
        return false;
    *out = (struct dictionary){.header = header, .entries = (struct dictionary_entry *)(*at + sizeof(header))};
    out->slots = (uint32_t *)(out->entries + header.count);
    out->blob = (char *)(out->slots + header.n_slots);
    *at += size;
    return header.blob_size == 0 || out->blob[header.blob_size - 1] == '\0';
}
