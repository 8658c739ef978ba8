#include "daemon/bundle/registry.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/bundle/eviction.h"
#include "daemon/bundle/move.h"
#include "daemon/bundle/wake.h"

int registry_init(struct registry *registry, struct core *core, struct registry_hooks hooks, struct error *err)
{
    *registry = (struct registry){.core = core, .hooks = hooks, .started = now_ns()};
    list_init(&registry->titles);
    return evictions_init(registry, err);
}

static int title_compare(const void *left, const void *right)
{
    const struct title *a = left, *b = right;

    if (a->owner != b->owner)
        return a->owner < b->owner ? -1 : 1;
    return strcmp(a->name, b->name);
}

static void title_free(struct title *title)
{
    tdelete(title, &title->registry->tree, title_compare);
    list_remove(&title->link);
    timer_free(title->advance);
    free(title);
}

void registry_clear(struct registry *registry)
{
    map_for_each(struct bundle, bundle, &registry->bundles, link)
        bundle_free(bundle);
    map_clear(&registry->bundles);
    list_for_each_safe(struct title, title, &registry->titles, link)
        title_free(title);
    timer_free(registry->review);
}

struct text title_owner(const struct title *title)
{
    return tenant_text(title->registry->core, title->owner);
}

struct title *title_find(struct registry *registry, tenant_id owner, const char *name)
{
    struct title **found = tfind(&(struct title){.owner = owner, .name = name}, &registry->tree, title_compare);

    return found ? *found : NULL;
}

static void on_advance(evutil_socket_t fd, short what, void *arg)
{
    struct title *title = arg;

    (void)fd, (void)what;
    list_for_each_safe(struct holder, waiter, &title->waiters, link)
        waiter_advance(waiter);
    list_for_each_safe(struct bundle, bundle, &title->bundles, title_link) {
        if (bundle->move && bundle_state(bundle) == GPUPOOL_BUNDLE_READY && !wakes_want(bundle) &&
            !waiters_want(bundle)) {
            move_cancel(bundle);
            bundle_settle(bundle);
        }
    }
    if (list_is_empty(&title->waiters) && list_is_empty(&title->bundles) && !title->loss)
        title_free(title);
}

int title_get(struct registry *registry, tenant_id owner, const char *name, struct title **out, struct error *err)
{
    struct title *title = title_find(registry, owner, name);
    if (title) {
        *out = title;
        return 0;
    }

    size_t name_size = strlen(name) + 1;
    title = malloc(sizeof(*title) + name_size);
    if (!title)
        return error_no_heap(err);
    *title = (struct title){.registry = registry, .owner = owner, .name = memcpy(title + 1, name, name_size)};
    list_init(&title->bundles);
    list_init(&title->waiters);
    list_append(&registry->titles, &title->link);
    title->advance = evtimer_new(registry->core->loop, on_advance, title);
    if (!title->advance || !tsearch(title, &registry->tree, title_compare)) {
        title_free(title);
        return error_no_heap(err);
    }
    title_advance(title);
    *out = title;
    return 0;
}

void title_advance(struct title *title)
{
    if (!title->registry->core->stopping)
        event_active(title->advance, EV_TIMEOUT, 0);
}

struct bundle *title_draft(const struct title *title)
{
    list_for_each(struct bundle, bundle, &title->bundles, title_link) {
        if (bundle_state(bundle) == GPUPOOL_BUNDLE_EMPTY)
            return bundle;
    }
    return NULL;
}

void title_announce(struct title *title)
{
    list_for_each(struct bundle, bundle, &title->bundles, title_link) {
        if (bundle->standing == GPUPOOL_BUNDLE_CURRENT)
            continue;
        bundle_resave(bundle);
        list_for_each(struct holder, reader, &bundle->holders, link)
            title->registry->hooks.tell(reader);
    }
}

int title_not_found(const struct title *title, const struct peer *asker, struct error *err)
{
    bool privy = asker->admin || asker->tenant == title->owner;
    const struct bundle *draft = title_draft(title);

    if (privy && draft)
        return error_set(err, GPUPOOL_E_NOT_FOUND, "bundle '%s' has not been committed yet: %s is still filling it",
                         title->name, session_name(draft_author(draft)->hold.session).chars);
    if (privy && title->loss)
        return error_set(err, GPUPOOL_E_NOT_FOUND, "bundle '%s' did not survive %s; load it again", title->name,
                         title->loss);
    return error_set(err, GPUPOOL_E_NOT_FOUND,
                     "%s has no bundle '%s'; `gpupoolctl ls` lists the bundles, and another user's is ~USER/NAME",
                     title_owner(title).chars, title->name);
}

int title_remove(struct title *title, const struct peer *asker, struct error *err)
{
    if (!title->current)
        return title_not_found(title, asker, err);

    int rc = access_check(title->registry->core, &title->current->settings.access, asker, ACCESS_WRITE, "remove",
                          "bundle", title->name, err);
    if (rc != 0)
        return rc;
    bundle_retire(title->current, GPUPOOL_BUNDLE_REMOVED);
    title_announce(title);
    return 0;
}
