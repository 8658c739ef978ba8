#include "client/preload/pooled_table.h"

#include <search.h>
#include <stdlib.h>

/* The driver counts its own buffers up from zero. */
#define FIRST_ID (UINT64_C(1) << 62)

static struct {
    pthread_mutex_t lock;
    void *tree;      /* of tsearch(); it has the newest buffer of each range, and the others hang on that */
    struct list all; /* through their links */
    uint64_t last_id;
} table = {.lock = PTHREAD_MUTEX_INITIALIZER, .all = {&table.all, &table.all}, .last_id = FIRST_ID};

/* ---- With the lock held ---- */

/* Ranges that overlap compare as equal. */
static int compare(const void *left, const void *right)
{
    const struct buffer *a = left, *b = right;

    return a->address + a->size <= b->address ? -1 : b->address + b->size <= a->address;
}

/* The place in the tree, which may be given another buffer of the same range. */
static struct buffer **place_of(uint64_t address)
{
    return address < UINT64_MAX ? tfind(&(struct buffer){.address = address, .size = 1}, &table.tree, compare) : NULL;
}

static void take_out(struct buffer *buffer)
{
    struct buffer **place = place_of(buffer->address);

    list_remove(&buffer->link);
    if (*place == buffer && !buffer->earlier) {
        tdelete(buffer, &table.tree, compare);
        return;
    }
    while (*place != buffer)
        place = &(*place)->earlier;
    *place = buffer->earlier;
}

static bool is_same_open(const struct buffer *a, const struct buffer *b)
{
    return a->is_opened && b->is_opened && a->address == b->address && a->size == b->size;
}

/* Takes the buffer, and frees it if it fails. */
static bool put(struct buffer *buffer)
{
    struct buffer **place;

    /* What else lies there has lost its memory in a reset, and the driver has given out the address again. */
    while ((place = tsearch(buffer, &table.tree, compare)) && *place != buffer && !is_same_open(*place, buffer)) {
        struct buffer *stale = *place;

        take_out(stale);
        free(stale);
    }
    if (!place) {
        free(buffer);
        return false;
    }
    buffer->earlier = *place != buffer ? *place : NULL;
    *place = buffer;
    list_append(&table.all, &buffer->link);
    return true;
}

/* ---- Without it ---- */

bool buffer_enter(const struct buffer *buffer)
{
    struct buffer *copy = malloc(sizeof(*copy));

    if (!copy)
        return false;
    *copy = *buffer;
    pthread_mutex_lock(&table.lock);
    copy->id = ++table.last_id;
    bool is_entered = put(copy);
    pthread_mutex_unlock(&table.lock);
    return is_entered;
}

void buffer_put_back(struct buffer *buffer)
{
    pthread_mutex_lock(&table.lock);
    put(buffer);
    pthread_mutex_unlock(&table.lock);
}

bool buffer_find(uint64_t address, struct buffer *out)
{
    pthread_mutex_lock(&table.lock);
    struct buffer **place = place_of(address);
    const struct buffer *buffer = place ? *place : NULL;
    while (buffer && buffer->earlier)
        buffer = buffer->earlier;
    if (buffer)
        *out = *buffer;
    pthread_mutex_unlock(&table.lock);
    return buffer != NULL;
}

void buffer_set_syncs_memops(uint64_t address, bool value)
{
    pthread_mutex_lock(&table.lock);
    struct buffer **place = place_of(address);
    for (struct buffer *buffer = place ? *place : NULL; buffer; buffer = buffer->earlier)
        buffer->syncs_memops = value;
    pthread_mutex_unlock(&table.lock);
}

struct buffer *buffer_take(uint64_t address, bool is_opened, CUcontext context)
{
    pthread_mutex_lock(&table.lock);
    struct buffer **place = place_of(address);
    struct buffer *buffer = place && (*place)->address == address && (*place)->is_opened == is_opened ? *place : NULL;
    while (buffer && buffer->context != context && buffer->earlier)
        buffer = buffer->earlier;
    if (buffer)
        take_out(buffer);
    pthread_mutex_unlock(&table.lock);
    return buffer;
}

uint64_t buffers_last_id(void)
{
    pthread_mutex_lock(&table.lock);
    uint64_t id = table.last_id;
    pthread_mutex_unlock(&table.lock);
    return id;
}

void buffers_take_all(CUcontext context, uint64_t last_id, struct list *out)
{
    pthread_mutex_lock(&table.lock);
    list_for_each_safe(struct buffer, buffer, &table.all, link) {
        if (!buffer_ends_with(buffer, context, last_id))
            continue;
        take_out(buffer);
        list_append(out, &buffer->link);
    }
    pthread_mutex_unlock(&table.lock);
}
