#include "daemon/core/stay.h"

#include <stdio.h>
#include <stdlib.h>

/* For a receiver that closes its end between reading a ticket and opening it. */
enum {
    GRACE_MS = 1000
};

void stay_target_init(struct stay_target *target, void (*released)(struct stay_target *target))
{
    *target = (struct stay_target){.released = released};
    list_init(&target->unnamed);
}

static struct sender *sender_get(const struct stay_spec *spec)
{
    struct core *core = spec->tenant->core;
    struct sender *sender = map_get(&core->senders, spec->session, struct sender, link);

    if (sender || !(sender = malloc(sizeof(*sender))))
        return sender;
    *sender = (struct sender){.tenant = spec->tenant, .pid = spec->pid};
    snprintf(sender->label, sizeof(sender->label), "%s", spec->label);
    snprintf(sender->command, sizeof(sender->command), "%s", spec->command);
    list_init(&sender->stays);
    map_insert(&core->senders, &sender->link, spec->session);
    return sender;
}

void stay_free(struct stay *stay)
{
    struct stay_target *target = stay->target;
    struct sender *sender = stay->sender;
    struct core *core = sender->tenant->core;

    ledger_erase(core->ledger, &stay->slot);
    watch_leave(&stay->watching);
    timer_free(stay->timer);
    charge_refund(&stay->charge);
    map_remove(&core->stays, &stay->link);
    list_remove(&stay->target_link);
    list_remove(&stay->sender_link);
    free(stay);

    if (list_is_empty(&sender->stays)) {
        map_remove(&core->senders, &sender->link);
        free(sender);
    }
    if (--target->n_stays == 0) {
        target->device->ticket_bytes -= target->size;
        target->released(target);
    }
}

uint64_t stay_deadline(struct stay *stay)
{
    uint64_t unread = stay->watching.watch && stay->renewal_ms > 0 ? watch_last_unread(stay->watching.watch) : 0;

    if (unread == 0)
        return stay->deadline;
    uint64_t renewal = min_u64((uint64_t)stay->renewal_ms, (NEVER - unread) / NS_PER_MS) * NS_PER_MS;
    return max_u64(stay->deadline, unread + renewal);
}

static void on_timer(evutil_socket_t fd, short what, void *arg)
{
    struct stay *stay = arg;

    (void)fd, (void)what;
    stay->deadline = stay_deadline(stay);
    if (now_ns() < stay->deadline)
        timer_set(stay->timer, stay->deadline);
    else
        stay_free(stay);
}

static void on_watch_ended(struct watch_user *user, enum watch_end how)
{
    struct stay *stay = container_of(user, struct stay, watching);

    if (how == WATCH_UNREAD) {
        stay_free(stay);
        return;
    }
    stay->deadline = min_u64(stay_deadline(stay), how == WATCH_CLOSED ? deadline_after(GRACE_MS) : NEVER);
    timer_set(stay->timer, stay->deadline);
}

int stay_new(struct stay_target *target, const struct stay_spec *spec, struct stay **out, struct error *err)
{
    struct core *core = spec->tenant->core;
    uint64_t id = spec->id ? spec->id : core_new_id(core);
    struct charge charge = {0};

    if (map_find(&core->stays, id))
        return error_set(err, GPUPOOL_E_EXISTS, "there is a held ticket with this id already");
    /* A receiver needs objects to open what is held, before it can end the stay. Its sender has other ways to send. */
    uint64_t quota = config_user_quota(core->config, spec->tenant->id).objects;
    if (spec->id && !spec->restored && spec->tenant->used[RESOURCE_OBJECTS] >= quota / 2)
        return error_set(err, GPUPOOL_E_QUOTA, "%s has used half its quota of objects, and the rest is for receivers",
                         tenant_text(core, spec->tenant->id).chars);
    if (spec->restored)
        charge_force(&charge, spec->tenant, RESOURCE_OBJECTS, 1);
    else if (charge_take(&charge, spec->tenant, RESOURCE_OBJECTS, 1, err) != 0)
        return (int)err->status;

    struct stay *stay = malloc(sizeof(*stay));
    struct event *timer = stay ? evtimer_new(core->loop, on_timer, stay) : NULL;
    struct sender *sender = timer ? sender_get(spec) : NULL;
    if (!sender) {
        timer_free(timer);
        free(stay);
        charge_refund(&charge);
        return error_no_heap(err);
    }
    *stay = (struct stay){.named = spec->id != 0,
                          .target = target,
                          .sender = sender,
                          .began = spec->began,
                          .deadline = spec->deadline,
                          .renewal_ms = spec->renewal_ms,
                          .watching.ended = on_watch_ended,
                          .timer = timer,
                          .charge = charge};
    map_insert(&core->stays, &stay->link, id);
    list_append(&sender->stays, &stay->sender_link);
    list_init(&stay->target_link);
    if (!stay->named)
        list_append(&target->unnamed, &stay->target_link);
    if (target->n_stays++ == 0)
        target->device->ticket_bytes += target->size;
    timer_set(timer, stay->deadline);
    *out = stay;
    return 0;
}

int stay_watch(struct stay *stay, int *fd, uint32_t socket, struct error *err)
{
    struct watch_spec spec = {.tenant = stay->sender->tenant, .socket = socket};

    return watch_join(&stay->watching, &spec, fd, err);
}

void stay_watch_again(struct stay *stay, uint64_t key, uint32_t socket)
{
    struct watch_spec spec = {.tenant = stay->sender->tenant, .socket = socket, .restored = true};

    watch_rejoin(&stay->watching, &spec, key);
}

void stay_release(struct tenant *tenant, uint64_t id)
{
    struct stay *stay = map_get(&tenant->core->stays, id, struct stay, link);

    if (stay && stay->named && stay->sender->tenant == tenant)
        stay_free(stay);
}

void stay_note_open(struct stay_target *target)
{
    if (!list_is_empty(&target->unnamed))
        stay_free(list_first(&target->unnamed, struct stay, target_link));
}

uint64_t stays_drop(struct core *core, const struct tenant *tenant, const struct device *device)
{
    uint64_t count = 0;

    map_for_each(struct stay, stay, &core->stays, link) {
        if ((tenant && stay->sender->tenant != tenant) || (device && stay->target->device != device))
            continue;
        stay_free(stay);
        count++;
    }
    return count;
}

uint64_t sender_bytes(const struct sender *sender, const struct device *device)
{
    uint64_t visit = ++device->core->last_visit, bytes = 0;

    list_for_each(struct stay, stay, &sender->stays, sender_link) {
        struct stay_target *target = stay->target;

        if (target->device == device && target->visit != visit)
            bytes += target->size;
        target->visit = visit;
    }
    return bytes;
}
