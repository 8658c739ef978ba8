#include "daemon/bundle/residence.h"

#include <sys/mman.h>

#include "daemon/bundle/eviction.h"
#include "daemon/core/page.h"
#include "daemon/log.h"

static bool is_user(const struct holder *reader)
{
    return reader->hold.node == reader->bundle->node || reader->n_granted > 0;
}

static bool has_heard(const struct holder *reader)
{
    return !reader->page || atomic_load(&reader->page->heard) == reader->ask_number;
}

bool reader_is_silent(const struct holder *reader, uint64_t now)
{
    return !has_heard(reader) && now > reader->unheard_since + SILENT_AFTER_NS;
}

bool reader_is_asleep(const struct holder *reader)
{
    return reader->page ? atomic_load(&reader->page->state) == RESIDENCE_ASLEEP
                        : !reader->hold.node && reader->bundle->version != 0;
}

enum activity reader_activity(const struct holder *reader, uint64_t now)
{
    if (!is_user(reader))
        return ACTIVITY_UNUSED;
    if (reader_is_silent(reader, now))
        return ACTIVITY_SILENT;

    uint32_t state = reader->page ? atomic_load(&reader->page->state) : RESIDENCE_OPEN;
    if (state == RESIDENCE_ASLEEP)
        return reader->n_granted > 0 ? ACTIVITY_BUSY : ACTIVITY_ASLEEP;
    return state == RESIDENCE_BUSY ? ACTIVITY_BUSY : ACTIVITY_OPEN;
}

/* A time that is well ahead is not of the daemon's clock, and would make the bundle look used at every moment. */
static uint64_t last_use(const struct holder *reader, uint64_t now)
{
    uint64_t time = reader->page ? atomic_load(&reader->page->last_used) : 0;

    return time > now + NS_PER_S ? 0 : min_u64(time, now);
}

struct use bundle_use(const struct bundle *bundle, uint64_t now)
{
    struct use use = {.activity = bundle->held.n_stays > 0 ? ACTIVITY_OPEN : ACTIVITY_UNUSED,
                      .last_used = bundle->last_used};

    list_for_each(struct holder, reader, &bundle->holders, link) {
        enum activity activity = reader_activity(reader, now);

        if (activity > use.activity) {
            use.activity = activity;
            use.whose = reader;
        }
        use.last_used = max_u64(use.last_used, last_use(reader, now));
    }
    use.last_used = use.activity > ACTIVITY_ASLEEP ? now : use.last_used;
    return use;
}

void use_log_silence(struct use use)
{
    struct holder *user = use.whose;

    if (use.activity != ACTIVITY_SILENT || user->logged_silence == user->unheard_since)
        return;
    user->logged_silence = user->unheard_since;
    log_warning("bundle '%s' of %s stays on %s: %s does not answer; is it stopped?", user->title->name,
                title_owner(user->title).chars, user->bundle->settings.device->name,
                session_name(user->hold.session).chars);
}

static enum residence_ask ask_for(const struct holder *reader)
{
    const struct bundle *bundle = reader->bundle;

    if (bundle->victim.demand && is_user(reader))
        return bundle->victim.firm_since != 0 ? ASK_FIRMLY : ASK_IF_ASLEEP;
    return reader->has_stray_node ? ASK_IF_ASLEEP : ASK_NOTHING;
}

static void send_ask(struct holder *reader, enum residence_ask ask)
{
    if (has_heard(reader))
        reader->unheard_since = now_ns();
    reader->ask = ask;
    atomic_store(&reader->page->ask, ask);
    atomic_store(&reader->page->ask_number, ++reader->ask_number);
    reader->title->registry->hooks.ask(reader->hold.session);
}

void reader_update_ask(struct holder *reader)
{
    if (reader->page && ask_for(reader) != reader->ask)
        send_ask(reader, ask_for(reader));
}

bool reader_ping(struct holder *reader, uint64_t now)
{
    if (reader->page && has_heard(reader))
        send_ask(reader, reader->ask);
    return reader->page && !reader_is_silent(reader, now);
}

void reader_set_node(struct holder *reader, struct node *node)
{
    struct node *old = reader->hold.node;
    struct error err;

    reader->has_stray_node = false;
    reader->hold.node = node ? node_ref(node) : NULL;
    if (node != old && reader->title->registry->hooks.save_reader(reader, &err) != 0)
        log_error("cannot update the restart record of a reader of bundle '%s': %s", reader->title->name, err.text);
    node_unref(old);
    reader_update_ask(reader);
    evictions_review_soon(reader->title->registry);
}

/* The last run of the daemon may have died between a change and its record. */
static void learn_node(struct holder *reader, uint64_t mapped)
{
    struct bundle *bundle = reader->bundle;
    struct node *node = reader->hold.node;

    if (!node || node_id(node) != mapped)
        node = bundle->node->kind == NODE_VMM && node_id(bundle->node) == mapped ? bundle->node : NULL;
    reader_set_node(reader, node);
    reader->has_stray_node = mapped != 0 && node != bundle->node && node != bundle_gpu_node(bundle) && !bundle->lost;
}

int reader_watch(struct holder *reader, int page, uint64_t mapped, struct error *err)
{
    reader_unwatch(reader);
    /* It keeps no descriptor, but the daemon's mappings are as limited. */
    int rc = charge_take(&reader->page_charge, reader->hold.session->tenant, RESOURCE_DESCRIPTORS, 1, err);
    if (rc != 0)
        return rc;
    struct residence_page *made = page_map(page, sizeof(*made), err);
    if (!made) {
        charge_refund(&reader->page_charge);
        return error_with_status(err, err->status);
    }
    learn_node(reader, mapped);
    reader->page = made;
    reader->ask_number = atomic_load(&made->heard);
    reader->unheard_since = now_ns();
    send_ask(reader, ask_for(reader));
    claims_advance(reader->bundle->settings.device);
    return 0;
}

void reader_unwatch(struct holder *reader)
{
    if (!reader->page)
        return;
    struct bundle *bundle = reader->bundle;

    bundle->last_used = max_u64(bundle->last_used, last_use(reader, now_ns()));
    munmap(reader->page, sizeof(*reader->page));
    reader->page = NULL;
    charge_refund(&reader->page_charge);
}
