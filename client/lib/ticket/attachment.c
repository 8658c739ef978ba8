#include "client/lib/ticket/attachment.h"

#include <stdlib.h>

#include "client/lib/pool/reclaim.h"

struct attachments {
    pthread_mutex_t lock;
    struct map by_node[2]; /* by for_created_contexts */
    struct list all;
};

int attachments_new(gpupool *pool, struct error *err)
{
    struct attachments *attachments = pool->attachments = calloc(1, sizeof(*attachments));

    if (!attachments)
        return error_no_heap(err);
    pthread_mutex_init(&attachments->lock, NULL);
    list_init(&attachments->all);
    return 0;
}

static void end_all(gpupool *pool, struct list *list, unsigned flags)
{
    while (!list_is_empty(list)) {
        struct attachment *attachment = list_pop(list, struct attachment, link);

        grant_end(pool, &attachment->grant, flags | (attachment->tainted ? RELEASE_TAINTED : 0));
        free(attachment);
    }
}

void attachments_free(gpupool *pool, unsigned flags)
{
    if (!pool->attachments)
        return;
    end_all(pool, &pool->attachments->all, flags);
    map_clear(&pool->attachments->by_node[false]);
    map_clear(&pool->attachments->by_node[true]);
    free(pool->attachments);
}

static struct attachments *lock(const struct allocator *allocator)
{
    pthread_mutex_lock(&allocator->pool->attachments->lock);
    return allocator->pool->attachments;
}

/* If the node has no attachment, `fresh` becomes it. */
static struct attachment *add_user(struct allocator *allocator, uint64_t node, struct attachment *fresh)
{
    struct attachments *attachments = lock(allocator);
    struct map *by_node = &attachments->by_node[allocator->for_created_contexts];
    struct attachment *attachment = map_get(by_node, node, struct attachment, by_node);

    if (!attachment && fresh) {
        attachment = fresh;
        map_insert(by_node, &fresh->by_node, node);
        list_append(&attachments->all, &fresh->link);
    }
    if (attachment)
        attachment->n_users++;
    pthread_mutex_unlock(&attachments->lock);
    return attachment;
}

int attachment_get(struct allocator *allocator, uint64_t node, uint64_t open_id, struct attachment **out,
                   struct error *err)
{
    *out = add_user(allocator, node, NULL);
    if (*out)
        return 0;

    struct attachment *fresh = calloc(1, sizeof(*fresh));
    if (!fresh)
        return error_no_heap(err);
    int rc = grant_attach(allocator->pool, open_id, &fresh->grant, err);
    if (rc != 0) {
        free(fresh);
        return rc;
    }
    fresh->allocator = allocator;
    allocator_note_mapping(allocator, fresh->grant.mapping);
    *out = add_user(allocator, node, fresh);
    if (*out != fresh) {
        grant_end(allocator->pool, &fresh->grant, 0);
        free(fresh);
    }
    return 0;
}

void attachment_put(gpupool *pool, struct attachment *attachment)
{
    pthread_mutex_lock(&pool->attachments->lock);
    attachment->n_users--;
    attachment->used = true;
    bool is_due = attachment->orphaned && attachment->n_users == 0;
    pthread_mutex_unlock(&pool->attachments->lock);
    session_note_unused(pool);
    if (is_due)
        session_ask_for(pool, &pool->wants_orphans_ended);
}

void attachments_orphan(gpupool *pool, uint64_t node)
{
    struct attachments *attachments = pool->attachments;
    bool is_due = false;

    pthread_mutex_lock(&attachments->lock);
    for (size_t i = 0; i < ARRAY_SIZE(attachments->by_node); i++) {
        struct attachment *attachment = map_get(&attachments->by_node[i], node, struct attachment, by_node);

        if (attachment) {
            attachment->orphaned = true;
            is_due |= attachment->n_users == 0;
        }
    }
    pthread_mutex_unlock(&attachments->lock);
    if (is_due)
        session_ask_for(pool, &pool->wants_orphans_ended);
}

bool attachments_cover(gpupool *pool, uint64_t address)
{
    bool found = false;

    pthread_mutex_lock(&pool->attachments->lock);
    list_for_each(struct attachment, attachment, &pool->attachments->all, link) {
        const struct view *view = &attachment->grant.mapping->view;

        found |= !attachment->forgotten && address - (uintptr_t)view->base < view->size;
    }
    pthread_mutex_unlock(&pool->attachments->lock);
    return found;
}

static bool is_unused(const struct attachment *attachment, const struct allocator *allocator)
{
    return attachment->allocator == allocator && attachment->n_users == 0;
}

/* A reset has closed the handle already. */
static bool needs_closing(const struct attachment *attachment)
{
    return attachment->grant.mapping->kind == NODE_IPC && !attachment->forgotten;
}

static void forget(struct attachments *attachments, struct attachment *attachment)
{
    if (!attachment->forgotten)
        map_remove(&attachments->by_node[attachment->allocator->for_created_contexts], &attachment->by_node);
    attachment->forgotten = true;
}

static void hand_back(struct allocator *allocator, unsigned flags, bool only_orphans)
{
    struct attachments *attachments = lock(allocator);
    struct list ended;

    list_init(&ended);
    list_for_each_safe(struct attachment, attachment, &attachments->all, link) {
        if (!is_unused(attachment, allocator) || (only_orphans && !attachment->orphaned) ||
            !reclaim_allows(flags, attachment->used, needs_closing(attachment)))
            continue;
        forget(attachments, attachment);
        list_remove(&attachment->link);
        list_append(&ended, &attachment->link);
    }
    pthread_mutex_unlock(&attachments->lock);
    if (!list_is_empty(&ended))
        grant_announce_end(allocator->pool, &container_of(ended.prev, struct attachment, link)->grant);
    end_all(allocator->pool, &ended, 0);
}

void attachments_hand_back(struct allocator *allocator, unsigned flags)
{
    hand_back(allocator, flags, false);
}

void attachments_end_orphans(struct allocator *allocator)
{
    hand_back(allocator, 0, true);
}

uint64_t attachments_deferred_bytes(struct allocator *allocator)
{
    struct attachments *attachments = lock(allocator);
    uint64_t bytes = 0;

    list_for_each(struct attachment, attachment, &attachments->all, link)
        if (is_unused(attachment, allocator) && needs_closing(attachment))
            bytes += attachment->grant.mapping->view.size;
    pthread_mutex_unlock(&attachments->lock);
    return bytes;
}

bool attachments_start_period(struct allocator *allocator)
{
    struct attachments *attachments = lock(allocator);
    bool any = false;

    list_for_each(struct attachment, attachment, &attachments->all, link) {
        if (attachment->allocator != allocator)
            continue;
        any |= attachment->used || attachment->n_users == 0;
        attachment->used = false;
    }
    pthread_mutex_unlock(&attachments->lock);
    return any;
}

void attachments_forget(struct allocator *allocator)
{
    struct attachments *attachments = lock(allocator);

    list_for_each(struct attachment, attachment, &attachments->all, link)
        if (attachment->allocator == allocator)
            forget(attachments, attachment);
    pthread_mutex_unlock(&attachments->lock);
    attachments_hand_back(allocator, 0);
}
