#include "common/map.h"

#include <stdlib.h>

static size_t bucket_index(const struct map *map, uint64_t key)
{
    return map->buckets ? (key * UINT64_C(0x9e3779b97f4a7c15)) >> (64 - map->bits) : 0;
}

static struct map_link **bucket_at(const struct map *map, size_t index)
{
    return map->buckets ? &map->buckets[index] : (struct map_link **)&map->only;
}

static void link_into(struct map *map, struct map_link *link)
{
    struct map_link **bucket = bucket_at(map, bucket_index(map, link->key));

    link->next = *bucket;
    *bucket = link;
}

static void grow(struct map *map)
{
    struct map grown = {.bits = map->bits + 2, .count = map->count};

    grown.buckets = calloc((size_t)1 << grown.bits, sizeof(struct map_link *));
    if (!grown.buckets)
        return;
    for (struct map_link *link = map_next(map, NULL), *next; link; link = next) {
        next = map_next(map, link);
        link_into(&grown, link);
    }
    free(map->buckets);
    *map = grown;
}

void map_insert(struct map *map, struct map_link *link, uint64_t key)
{
    if (map->count >> map->bits > 0)
        grow(map);
    link->key = key;
    link_into(map, link);
    map->count++;
}

void map_remove(struct map *map, struct map_link *link)
{
    struct map_link **at = bucket_at(map, bucket_index(map, link->key));

    while (*at != link)
        at = &(*at)->next;
    *at = link->next;
    map->count--;
}

struct map_link *map_find(const struct map *map, uint64_t key)
{
    struct map_link *link = *bucket_at(map, bucket_index(map, key));

    while (link && link->key != key)
        link = link->next;
    return link;
}

struct map_link *map_next(const struct map *map, const struct map_link *link)
{
    if (link && link->next)
        return link->next;
    for (size_t i = link ? bucket_index(map, link->key) + 1 : 0; i < (size_t)1 << map->bits; i++)
        if (*bucket_at(map, i))
            return *bucket_at(map, i);
    return NULL;
}

void map_clear(struct map *map)
{
    free(map->buckets);
    *map = (struct map){0};
}
