/* An intrusive hash table with 64-bit keys. Inserting cannot fail: if the table cannot grow, its chains do. */
#pragma once

#include "common/base.h"

struct map_link {
    uint64_t key;
    struct map_link *next;
};

/* All zero is an empty map. map_clear() frees the buckets. */
struct map {
    struct map_link **buckets; /* NULL while `only` serves */
    struct map_link *only;
    unsigned bits;
    size_t count;
};

/* The key must not be in the map. */
void map_insert(struct map *map, struct map_link *link, uint64_t key);
void map_remove(struct map *map, struct map_link *link);
struct map_link *map_find(const struct map *map, uint64_t key);

/* The entry after `link` in no particular order, or the first if `link` is NULL. */
struct map_link *map_next(const struct map *map, const struct map_link *link);

/* Forgets the entries without touching them. */
void map_clear(struct map *map);

static inline void *map_owner(struct map_link *link, size_t offset)
{
    return link ? (char *)link - offset : NULL;
}

#define map_get(map, key, type, member) ((type *)map_owner(map_find(map, key), offsetof(type, member)))
#define map_after(map, link, type, member) ((type *)map_owner(map_next(map, link), offsetof(type, member)))

/* Declares `item` as a pointer to each entry in turn. The body may remove or free `item`, and insert nothing. */
#define map_for_each(type, item, map, member)                                                                          \
    for (type *item = map_after(map, NULL, type, member), *item##_next;                                                \
         (item) && (item##_next = map_after(map, &(item)->member, type, member), true); (item) = item##_next)
