#include "daemon/core/share.h"

#include <stdlib.h>

struct ownership {
    struct hold hold;
    struct share_reference reference;
};

struct stay {
    struct share *share;
    struct list link;
    struct event *timer;
    uint64_t deadline;
    struct charge charge;
};

static void share_free(struct share *share)
{
    if (share->owner)
        share->owner->n_shares--;
    list_remove(&share->session_link);
    charge_refund(&share->charge);
    free(share);
}

static bool ticket_works(const struct share *share)
{
    return !list_is_empty(&share->references) || !list_is_empty(&share->stays);
}

static void end_if_unused(struct share *share)
{
    struct core *core = share->node->device->core;
    struct session *owner = share->owner;

    if (ticket_works(share) || share->n_draining > 0)
        return;
    map_remove(&core->shares, &share->link);
    node_unref(share->node);
    share->node = NULL;
    if (!owner) {
        share_free(share);
        return;
    }
    list_remove(&share->session_link);
    list_append(&owner->unshared, &share->session_link);
    owner->n_unshared++;
    core->hooks.send_unshared(owner);
}

static void add_reference(struct share_reference *reference, struct share *share, struct session *session)
{
    *reference = (struct share_reference){.share = share, .session = session};
    list_append(&share->references, &reference->link);
}

void share_drain(struct share_reference *reference)
{
    list_remove(&reference->link);
    reference->share->n_draining += !reference->draining;
    reference->draining = true;
}

void share_close(struct share_reference *reference)
{
    share_drain(reference);
    reference->share->n_draining--;
    end_if_unused(reference->share);
}

static void end_ownership(struct hold *hold, enum hold_end how)
{
    struct ownership *ownership = container_of(hold, struct ownership, hold);

    (void)how;
    share_close(&ownership->reference);
    free(ownership);
}

static const struct hold_type ownership_type = {.end = end_ownership};

int share_new(struct session *owner, const struct share_spec *spec, struct error *err)
{
    if (spec->size == 0 || spec->offset > spec->node->size || spec->size > spec->node->size - spec->offset)
        return error_set(err, GPUPOOL_E_INVALID, "the range to share is empty, or not inside its lease");
    if (map_find(&owner->core->shares, spec->id))
        return error_set(err, GPUPOOL_E_EXISTS, "there is a share with this id already");

    struct share *share = calloc(1, sizeof(*share));
    struct ownership *ownership = calloc(1, sizeof(*ownership));
    int rc = share && ownership ? 0 : error_no_heap(err);
    if (rc == 0 && spec->charged)
        rc = charge_take(&share->charge, owner->tenant, RESOURCE_OBJECTS, 1, err);
    if (rc != 0) {
        free(share);
        free(ownership);
        return rc;
    }

    share->node = ownership->hold.node = node_ref(spec->node);
    share->offset = spec->offset;
    share->size = spec->size;
    share->owner = owner;
    share->owner_id = session_id(owner);
    list_init(&share->references);
    list_init(&share->stays);
    list_append(&owner->shares, &share->session_link);
    owner->n_shares++;
    map_insert(&owner->core->shares, &share->link, spec->id);
    add_reference(&ownership->reference, share, owner);
    hold_begin(&ownership->hold, &ownership_type, owner, spec->id);
    return 0;
}

struct share *share_find(struct core *core, uint64_t owner_id, uint64_t id)
{
    struct share *share = map_get(&core->shares, id, struct share, link);

    return share && share->owner_id == owner_id && ticket_works(share) ? share : NULL;
}

struct session *share_witness(const struct share *share)
{
    return list_is_empty(&share->stays) ? list_first(&share->references, struct share_reference, link)->session : NULL;
}

static void stay_free(struct stay *stay)
{
    list_remove(&stay->link);
    timer_free(stay->timer);
    charge_refund(&stay->charge);
    free(stay);
}

void share_open(struct share_reference *reference, struct share *share, struct session *session)
{
    add_reference(reference, share, session);
    if (!list_is_empty(&share->stays))
        stay_free(list_pop(&share->stays, struct stay, link));
}

static void on_stay_timer(evutil_socket_t fd, short what, void *arg)
{
    struct stay *stay = arg;
    struct share *share = stay->share;

    (void)fd, (void)what;
    if (now_ns() < stay->deadline) {
        timer_set(stay->timer, stay->deadline);
        return;
    }
    stay_free(stay);
    end_if_unused(share);
}

int share_prolong(struct share *share, int64_t hold_ms, struct error *err)
{
    struct tenant *tenant = share->node->tenant;
    struct stay *stay = calloc(1, sizeof(*stay));

    if (!stay)
        return error_no_heap(err);
    stay->share = share;
    stay->deadline = deadline_after(hold_ms);
    stay->timer = evtimer_new(tenant->core->loop, on_stay_timer, stay);
    list_append(&share->stays, &stay->link);

    int rc = stay->timer ? charge_take(&stay->charge, tenant, RESOURCE_OBJECTS, 1, err) : error_no_heap(err);
    if (rc == 0)
        timer_set(stay->timer, stay->deadline);
    else
        stay_free(stay);
    return rc;
}

size_t shares_collect(struct session *owner, uint64_t *ids, size_t capacity)
{
    size_t count = 0;

    for (; count < capacity && !list_is_empty(&owner->unshared); count++) {
        struct share *share = list_pop(&owner->unshared, struct share, session_link);
        ids[count] = share->link.key;
        share_free(share);
    }
    owner->n_unshared -= count;
    return count;
}

void shares_disown(struct session *owner)
{
    while (!list_is_empty(&owner->unshared))
        share_free(list_pop(&owner->unshared, struct share, session_link));
    while (!list_is_empty(&owner->shares)) {
        struct share *share = list_pop(&owner->shares, struct share, session_link);
        share->owner = NULL;
        /* Or sessions could come and go, and leave their free shares behind without bound. */
        if (!share->charge.tenant)
            charge_force(&share->charge, owner->tenant, RESOURCE_OBJECTS, 1);
    }
}

void shares_stop(struct core *core)
{
    map_for_each(struct share, share, &core->shares, link) {
        while (!list_is_empty(&share->stays))
            stay_free(list_pop(&share->stays, struct stay, link));
        end_if_unused(share);
    }
}
