#include "daemon/core/share.h"

#include <stdlib.h>

struct ownership {
    struct hold hold;
    struct share_reference reference;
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
    return !list_is_empty(&share->references) || share->held.n_stays > 0;
}

void share_end_if_unused(struct share *share)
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
    share_end_if_unused(reference->share);
}

static void end_ownership(struct hold *hold, enum hold_end how)
{
    struct ownership *ownership = container_of(hold, struct ownership, hold);

    (void)how;
    share_close(&ownership->reference);
    free(ownership);
}

static const struct hold_type ownership_type = {.end = end_ownership};

static void on_stays_ended(struct stay_target *held)
{
    share_end_if_unused(container_of(held, struct share, held));
}

static int check_spec(const struct share_spec *spec, struct error *err)
{
    if (spec->size == 0 || spec->offset > spec->node->size || spec->size > spec->node->size - spec->offset)
        return error_set(err, GPUPOOL_E_INVALID, "the range to share is empty, or not inside its lease");
    if (map_find(&spec->node->device->core->shares, spec->id))
        return error_set(err, GPUPOOL_E_EXISTS, "there is a share with this id already");
    return 0;
}

static void enter(struct share *share, uint64_t owner_id, const struct share_spec *spec)
{
    share->node = spec->node;
    share->offset = spec->offset;
    share->size = spec->size;
    share->owner_id = owner_id;
    list_init(&share->session_link);
    list_init(&share->references);
    stay_target_init(&share->held, on_stays_ended);
    share->held.device = spec->node->device;
    share->held.size = spec->size;
    map_insert(&spec->node->device->core->shares, &share->link, spec->id);
}

struct share *share_restore(uint64_t owner_id, const struct share_spec *spec)
{
    struct error ignored;
    struct share *share = check_spec(spec, &ignored) == 0 ? calloc(1, sizeof(*share)) : NULL;

    if (!share) {
        node_unref(spec->node);
        return NULL;
    }
    enter(share, owner_id, spec);
    charge_force(&share->charge, spec->node->tenant, RESOURCE_OBJECTS, 1);
    return share;
}

int share_new(struct session *owner, const struct share_spec *spec, struct error *err)
{
    int rc = check_spec(spec, err);
    if (rc != 0)
        return rc;

    struct share *share = calloc(1, sizeof(*share));
    struct ownership *ownership = calloc(1, sizeof(*ownership));
    rc = share && ownership ? 0 : error_no_heap(err);
    if (rc == 0 && spec->charged)
        rc = charge_take(&share->charge, owner->tenant, RESOURCE_OBJECTS, 1, err);
    if (rc != 0) {
        free(share);
        free(ownership);
        return rc;
    }

    ownership->hold.node = node_ref(spec->node);
    enter(share, session_id(owner), spec);
    share->owner = owner;
    list_append(&owner->shares, &share->session_link);
    owner->n_shares++;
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
    return share->held.n_stays == 0 ? list_first(&share->references, struct share_reference, link)->session : NULL;
}

void share_open(struct share_reference *reference, struct share *share, struct session *session)
{
    add_reference(reference, share, session);
    stay_note_open(&share->held);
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
