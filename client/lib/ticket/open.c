#include "client/lib/ticket/open.h"

#include <search.h>
#include <stdlib.h>

#include "client/lib/pool/free.h"
#include "client/lib/pool/reclaim.h"

struct opens {
    pthread_mutex_t lock;
    void *tree;         /* of opened ranges, for tsearch() */
    struct list ranges; /* the same */
    atomic_bool ending;
};

struct opened {
    uint64_t address;
    uint64_t size;
    gpupool_ticket ticket;
    struct list references; /* never none; the newest first */
    struct list link;
};

struct reference {
    struct waiter waiter; /* its link is in the range's list until it is freed */
    gpupool *pool;
    uint64_t id;
    uint32_t stamp;
    struct attachment *attachment;
};

int opens_new(gpupool *pool, struct error *err)
{
    struct opens *opens = pool->opens = calloc(1, sizeof(*opens));

    if (!opens)
        return error_no_heap(err);
    pthread_mutex_init(&opens->lock, NULL);
    list_init(&opens->ranges);
    return 0;
}

void opens_free(gpupool *pool)
{
    free(pool->opens);
}

/* Ranges that overlap are equal. */
static int compare(const void *left, const void *right)
{
    const struct opened *a = left, *b = right;

    return a->address + a->size <= b->address ? -1 : b->address + b->size <= a->address;
}

/* With the lock held. */
static struct opened *find(struct opens *opens, uint64_t address)
{
    struct opened key = {.address = address, .size = 1};
    struct opened **found = address < UINT64_MAX ? tfind(&key, &opens->tree, compare) : NULL;

    return found ? *found : NULL;
}

static struct reference *newest(const struct opened *opened)
{
    return list_first(&opened->references, struct reference, waiter.link);
}

static struct opened_info describe(const struct opened *opened)
{
    struct attachment *attachment = newest(opened)->attachment;

    return (struct opened_info){opened->address, opened->size,          opened->ticket,
                                attachment,      attachment->allocator, attachment->grant};
}

bool opens_find(gpupool *pool, uint64_t address, struct opened_info *out)
{
    pthread_mutex_lock(&pool->opens->lock);
    struct opened *opened = find(pool->opens, address);
    if (opened)
        *out = describe(opened);
    pthread_mutex_unlock(&pool->opens->lock);
    return opened != NULL;
}

/* ---- Ending ---- */

static bool may_be_inherited(const struct reference *reference)
{
    return reference->attachment->grant.mapping->kind == NODE_HOST && reference->stamp < children_safe_stamp();
}

static void release(struct waiter *waiter)
{
    struct reference *reference = container_of(waiter, struct reference, waiter);
    gpupool *pool = reference->pool;

    /* The daemon ends a draining one when nobody has this context's presence file mapped any more. */
    rpc_release(pool, reference->id, pool->opens->ending && may_be_inherited(reference) ? RELEASE_DRAINING : 0);
    attachment_put(pool, reference->attachment);
    free(reference);
}

/* With the lock held. The range goes with its last reference. */
static void remove_if_unheld(struct opens *opens, struct opened *opened)
{
    if (!list_is_empty(&opened->references))
        return;
    tdelete(opened, &opens->tree, compare);
    list_remove(&opened->link);
    free(opened);
}

bool opens_end(gpupool *pool, uint64_t address, const struct order *order)
{
    pthread_mutex_lock(&pool->opens->lock);
    struct opened *opened = find(pool->opens, address);
    struct reference *reference = opened && opened->address == address ? newest(opened) : NULL;
    if (reference) {
        list_remove(&reference->waiter.link);
        remove_if_unheld(pool->opens, opened);
    }
    pthread_mutex_unlock(&pool->opens->lock);
    if (!reference)
        return false;

    struct allocator *allocator = reference->attachment->allocator;
    /* The ticket stops working now, even if the range has to wait. */
    if (allocator->gpu || may_be_inherited(reference))
        rpc_release(pool, reference->id, RELEASE_DRAINING);
    allocator_after(allocator, order, reference->stamp, &reference->waiter);
    /* Its owner may be waiting for the range. */
    if (allocator->gpu)
        session_ask_for(pool, &pool->wants_poll);
    return true;
}

void opens_forget(struct allocator *allocator)
{
    struct opens *opens = allocator->pool->opens;
    struct list ended;

    list_init(&ended);
    pthread_mutex_lock(&opens->lock);
    list_for_each_safe(struct opened, opened, &opens->ranges, link) {
        list_for_each_safe(struct reference, reference, &opened->references, waiter.link) {
            if (reference->attachment->allocator != allocator)
                continue;
            list_remove(&reference->waiter.link);
            list_append(&ended, &reference->waiter.link);
        }
        remove_if_unheld(opens, opened);
    }
    pthread_mutex_unlock(&opens->lock);
    waiters_finish(&ended);
}

void opens_leave_to_children(gpupool *pool)
{
    children_look();
    pool->opens->ending = true;
}

/* ---- Opening ---- */

/* Takes `fresh` and the reference, if it succeeds. */
static int enter(struct opens *opens, struct opened *fresh, struct reference *reference, struct opened_info *out,
                 struct error *err)
{
    int rc = 0;

    pthread_mutex_lock(&opens->lock);
    struct opened **slot = tsearch(fresh, &opens->tree, compare);
    struct opened *opened = slot ? *slot : NULL;
    if (!opened)
        rc = error_no_heap(err);
    else if (opened == fresh)
        list_append(&opens->ranges, &fresh->link);
    else if (opened->address != fresh->address || opened->size != fresh->size)
        rc = error_set(err, GPUPOOL_E_PROTOCOL, "the ticket's range overlaps that of another ticket");
    else
        free(fresh);
    if (rc == 0) {
        list_append(opened->references.next, &reference->waiter.link); /* before the first */
        *out = describe(opened);
    }
    pthread_mutex_unlock(&opens->lock);
    return rc;
}

static int record(struct attachment *attachment, const struct call *call, const gpupool_ticket *ticket,
                  struct opened_info *out, struct error *err)
{
    const struct view *view = &attachment->grant.mapping->view;
    const Wire__Opened *reply = call->reply->opened;
    gpupool *pool = attachment->allocator->pool;

    if (reply->size == 0 || reply->offset > view->size || reply->size > view->size - reply->offset)
        return error_set(err, GPUPOOL_E_PROTOCOL, "the daemon opened a range that lies outside its node");

    struct reference *reference = malloc(sizeof(*reference));
    struct opened *fresh = malloc(sizeof(*fresh));
    int rc = reference && fresh ? 0 : error_no_heap(err);
    if (rc == 0) {
        *reference =
            (struct reference){.waiter = {.done = release, .device = attachment->grant.device, .size = reply->size},
                               .pool = pool,
                               .id = call->request.id,
                               .stamp = children_stamp(),
                               .attachment = attachment};
        *fresh =
            (struct opened){.address = (uintptr_t)view->base + reply->offset, .size = reply->size, .ticket = *ticket};
        list_init(&fresh->references);
        rc = enter(pool->opens, fresh, reference, out, err);
    }
    if (rc != 0) {
        free(reference);
        free(fresh);
    }
    return rc;
}

static int find_allocator(gpupool *pool, const Wire__Node *node, struct allocator **out, struct error *err)
{
    struct device *device;
    struct order order;

    if (!node)
        return error_set(err, GPUPOOL_E_PROTOCOL, "the daemon's reply describes no node");
    int rc = device_by_wire(pool, node->device, &device, err);
    if (rc == 0)
        rc = allocator_for_stream(pool, device->ordinal, NULL, out, &order, err);
    if (rc != 0 || !device->gpu)
        return rc;
    /* On every GPU, as the new mapping may get an address that another one had before its reset. */
    for_each_allocator(allocator, pool)
        allocator_notice_reset(allocator, &order);
    return 0;
}

int opens_open(gpupool *pool, const gpupool_ticket *ticket, struct opened_info *out, struct error *err)
{
    struct call call = {CALL_INIT, .expect = WIRE__REPLY__BODY_OPENED};
    gpupool_ticket bytes = *ticket;
    Wire__Open open = WIRE__OPEN__INIT;
    struct attachment *attachment = NULL;
    struct allocator *allocator;

    open.ticket = (ProtobufCBinaryData){.len = sizeof(bytes.bytes), .data = bytes.bytes};
    call.request.body_case = WIRE__REQUEST__BODY_OPEN;
    call.request.open = &open;
    int rc = rpc_call(pool, &call, err);
    if (rc != 0)
        return rc;

    rc = find_allocator(pool, call.reply->opened->node, &allocator, err);
    if (rc == 0)
        rc = attachment_get(allocator, call.reply->opened->node->id, call.request.id, &attachment, err);
    if (rc == 0 && call.reply->opened->orphaned)
        attachments_orphan(pool, call.reply->opened->node->id);
    if (rc == 0)
        rc = record(attachment, &call, ticket, out, err);
    if (rc != 0)
        rpc_release(pool, call.request.id, 0);
    if (rc != 0 && attachment)
        attachment_put(pool, attachment);
    call_end(&call);
    return rc;
}
