#include "client/lib/pool/open.h"

#include <search.h>
#include <stdlib.h>

#include "client/lib/pool/allocator.h"

struct attachment {
    struct map_link link; /* its key is the node's id */
    struct grant grant;
    struct shelf *shelf;
    struct list ranges;
    uint64_t users;     /* references, parked ones included, and opens under way */
    uint64_t unused_in; /* the epoch in which the last of them ended */
    bool tainted;
    struct attachment *next_ended;
};

struct reference {
    uint64_t id;
    struct reference *next;
};

struct opened {
    uint64_t address;
    uint64_t size;
    gpupool_ticket ticket;
    struct attachment *attachment;
    struct reference *references; /* never none */
    struct list link;
};

void opens_init(struct opens *opens)
{
    pthread_mutex_init(&opens->lock, NULL);
}

void opens_deinit(struct opens *opens)
{
    map_clear(&opens->attachments);
    pthread_mutex_destroy(&opens->lock);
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

static struct opened_info describe(const struct opened *opened)
{
    return (struct opened_info){.address = opened->address,
                                .size = opened->size,
                                .shelf = opened->attachment->shelf,
                                .ticket = opened->ticket,
                                .grant = opened->attachment->grant};
}

bool opens_find(struct allocator *allocator, uint64_t address, struct opened_info *out)
{
    pthread_mutex_lock(&allocator->opens.lock);
    struct opened *opened = find(&allocator->opens, address);
    if (opened)
        *out = describe(opened);
    pthread_mutex_unlock(&allocator->opens.lock);
    return opened != NULL;
}

struct shelf *opens_shelf(struct allocator *allocator, uint64_t address)
{
    struct opened_info info;

    return opens_find(allocator, address, &info) && info.address == address ? info.shelf : NULL;
}

void opens_taint(struct allocator *allocator, uint64_t address)
{
    pthread_mutex_lock(&allocator->opens.lock);
    struct opened *opened = find(&allocator->opens, address);
    if (opened)
        opened->attachment->tainted = true;
    pthread_mutex_unlock(&allocator->opens.lock);
}

/* Counts a user of the node's attachment. If there is none, `fresh` becomes it. */
static struct attachment *attachment_use(struct opens *opens, uint64_t node, struct attachment *fresh)
{
    pthread_mutex_lock(&opens->lock);
    struct attachment *attachment = map_get(&opens->attachments, node, struct attachment, link);
    if (!attachment && fresh) {
        attachment = fresh;
        map_insert(&opens->attachments, &fresh->link, node);
    }
    if (attachment)
        attachment->users++;
    pthread_mutex_unlock(&opens->lock);
    return attachment;
}

static int attach(struct shelf *shelf, uint64_t reference, uint64_t node, struct attachment **out, struct error *err)
{
    struct allocator *allocator = shelf->allocator;

    *out = attachment_use(&allocator->opens, node, NULL);
    if (*out)
        return 0;

    struct attachment *fresh = calloc(1, sizeof(*fresh));
    if (!fresh)
        return error_no_heap(err);
    int rc = grant_attach(allocator->pool, reference, &fresh->grant, err);
    if (rc != 0) {
        free(fresh);
        return rc;
    }
    fresh->shelf = shelf;
    list_init(&fresh->ranges);
    shelf->context = fresh->grant.mapping->view.context;
    *out = attachment_use(&allocator->opens, node, fresh);
    if (*out != fresh) {
        grant_end(allocator->pool, &fresh->grant, 0);
        free(fresh);
    }
    return 0;
}

/* With the lock held. Takes the reference on success, and `fresh` if it sets that to NULL. */
static int enter(struct opens *opens, struct opened **fresh, struct reference *reference, struct error *err)
{
    struct opened **slot = tsearch(*fresh, &opens->tree, compare);

    if (!slot)
        return error_no_heap(err);
    struct opened *opened = *slot;
    if (opened == *fresh) {
        list_append(&opened->attachment->ranges, &opened->link);
        *fresh = NULL;
    } else if (opened->address != (*fresh)->address || opened->size != (*fresh)->size) {
        return error_set(err, GPUPOOL_E_PROTOCOL, "the ticket's range overlaps that of another ticket");
    }
    reference->next = opened->references;
    opened->references = reference;
    return 0;
}

static int record(struct attachment *attachment, const struct call *call, const gpupool_ticket *ticket,
                  struct opened_info *out, struct error *err)
{
    struct opens *opens = &attachment->shelf->allocator->opens;
    const struct view *view = &attachment->grant.mapping->view;
    const Wire__Opened *reply = call->reply->opened;

    if (reply->size == 0 || reply->offset > view->size || reply->size > view->size - reply->offset)
        return error_set(err, GPUPOOL_E_PROTOCOL, "the daemon opened a range that lies outside its node");

    struct reference *reference = malloc(sizeof(*reference));
    struct opened *fresh = malloc(sizeof(*fresh));
    int rc = reference && fresh ? 0 : error_no_heap(err);
    if (rc == 0) {
        reference->id = call->request.id;
        *fresh = (struct opened){.address = (uintptr_t)view->base + reply->offset,
                                 .size = reply->size,
                                 .ticket = *ticket,
                                 .attachment = attachment};
        pthread_mutex_lock(&opens->lock);
        *out = describe(fresh);
        rc = enter(opens, &fresh, reference, err);
        pthread_mutex_unlock(&opens->lock);
    }
    if (rc != 0)
        free(reference);
    free(fresh);
    return rc;
}

static int find_shelf(struct allocator *allocator, const Wire__Node *node, struct shelf **out, struct error *err)
{
    struct device *device;

    if (!node)
        return error_set(err, GPUPOOL_E_PROTOCOL, "the daemon's reply describes no node");
    int rc = device_by_wire(allocator->pool, node->device, &device, err);
    if (rc == 0)
        rc = allocator_shelf(allocator, device->ordinal, out, err);
    if (rc == 0)
        shelf_notice_reset(*out);
    return rc;
}

int opens_open(struct allocator *allocator, const gpupool_ticket *ticket, struct opened_info *out, struct error *err)
{
    struct call call = {CALL_INIT, .expect = WIRE__REPLY__BODY_OPENED};
    gpupool_ticket bytes = *ticket;
    Wire__Open open = WIRE__OPEN__INIT;
    struct attachment *attachment = NULL;
    struct shelf *shelf;

    open.ticket = (ProtobufCBinaryData){.len = sizeof(bytes.bytes), .data = bytes.bytes};
    call.request.body_case = WIRE__REQUEST__BODY_OPEN;
    call.request.open = &open;
    int rc = rpc_call(allocator->pool, &call, err);
    if (rc != 0)
        return rc;

    rc = find_shelf(allocator, call.reply->opened->node, &shelf, err);
    if (rc == 0)
        rc = attach(shelf, call.request.id, call.reply->opened->node->id, &attachment, err);
    if (rc == 0)
        rc = record(attachment, &call, ticket, out, err);
    if (rc != 0 && attachment)
        opens_release(allocator, attachment, call.request.id);
    else if (rc != 0)
        rpc_release(allocator->pool, call.request.id, 0);
    call_end(&call);
    return rc;
}

/* With the lock held. Returns the reference's id; with the last, the range goes too. */
static uint64_t take_reference(struct opens *opens, struct opened *opened)
{
    struct reference *reference = opened->references; // NOLINT(clang-analyzer-unix.Malloc): a freed one is unlisted
    uint64_t id = reference->id;

    opened->references = reference->next;
    free(reference);
    if (!opened->references) {
        tdelete(opened, &opens->tree, compare);
        list_remove(&opened->link);
        free(opened);
    }
    return id;
}

int opens_end(struct shelf *shelf, uint64_t address, struct order order, struct error *err)
{
    struct allocator *allocator = shelf->allocator;
    struct parked *parked = NULL;

    int rc = shelf->gpu ? parked_new(shelf, order, &parked, err) : 0;
    if (rc != 0)
        return rc;
    pthread_mutex_lock(&allocator->opens.lock);
    struct opened *opened = find(&allocator->opens, address);
    struct attachment *attachment = opened && opened->address == address ? opened->attachment : NULL;
    uint64_t reference = attachment ? take_reference(&allocator->opens, opened) : 0;
    pthread_mutex_unlock(&allocator->opens.lock);

    if (!attachment) {
        parked_discard(shelf, parked);
        return allocator_refuse_pointer(allocator, address, err);
    }
    if (!parked) {
        opens_release(allocator, attachment, reference);
        return 0;
    }
    rpc_release(allocator->pool, reference, RELEASE_DRAINING);
    parked->attachment = attachment;
    parked->hold = reference;
    parked_submit(shelf, parked);
    return 0;
}

void opens_release(struct allocator *allocator, struct attachment *attachment, uint64_t reference)
{
    rpc_release(allocator->pool, reference, 0);
    pthread_mutex_lock(&allocator->opens.lock);
    attachment->users--;
    attachment->unused_in = attachment->shelf->epoch;
    pthread_mutex_unlock(&allocator->opens.lock);
    allocator_remind(allocator, &allocator->sweeping);
}

void opens_forget(struct shelf *shelf)
{
    struct opens *opens = &shelf->allocator->opens;

    pthread_mutex_lock(&opens->lock);
    map_for_each(struct attachment, attachment, &opens->attachments, link) {
        while (attachment->shelf == shelf && !list_is_empty(&attachment->ranges)) {
            uint64_t reference = take_reference(opens, list_first(&attachment->ranges, struct opened, link));

            rpc_release(shelf->allocator->pool, reference, 0);
            attachment->users--;
        }
    }
    pthread_mutex_unlock(&opens->lock);
}

static bool is_unused(const struct attachment *attachment, const struct shelf *shelf, uint64_t epoch)
{
    return attachment->shelf == shelf && attachment->users == 0 && attachment->unused_in <= epoch;
}

bool attachments_any_unused(struct shelf *shelf, uint64_t epoch)
{
    struct opens *opens = &shelf->allocator->opens;
    bool any = false;

    pthread_mutex_lock(&opens->lock);
    map_for_each(struct attachment, attachment, &opens->attachments, link)
        any |= is_unused(attachment, shelf, epoch);
    pthread_mutex_unlock(&opens->lock);
    return any;
}

void attachments_end_unused(struct shelf *shelf, uint64_t epoch, unsigned flags)
{
    struct opens *opens = &shelf->allocator->opens;
    struct attachment *ended = NULL;

    pthread_mutex_lock(&opens->lock);
    map_for_each(struct attachment, attachment, &opens->attachments, link) {
        if (is_unused(attachment, shelf, epoch)) {
            map_remove(&opens->attachments, &attachment->link);
            attachment->next_ended = ended;
            ended = attachment;
        }
    }
    pthread_mutex_unlock(&opens->lock);

    for (struct attachment *next; ended; ended = next) {
        next = ended->next_ended;
        grant_end(shelf->allocator->pool, &ended->grant, flags | (ended->tainted ? RELEASE_TAINTED : 0));
        free(ended);
    }
}
