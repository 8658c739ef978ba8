#include "daemon/core/recall.h"

#include <stdlib.h>

#include "daemon/log.h"

enum {
    RECALL_WAIT_MS = 100,
    MAX_OFFERS_ASKED = 8,
};

struct recall {
    struct recall_spec spec;
    uint64_t sequence;
    struct event *timer;
    struct list link; /* in core->recalls */
    size_t n_awaited;
    uint64_t awaited[]; /* sessions, by id */
};

static bool concerns(const struct recall_spec *spec, const struct session *session)
{
    return session->state != SESSION_DETACHED && session_id(session) != spec->spared &&
           (!spec->tenant || session->tenant == spec->tenant) && (!spec->job || session->job == spec->job) &&
           session_has_mapped(session, spec->device);
}

/* One that has hung up is most often exiting, so its exit is waited for like an answer. */
static struct session *still_awaited(const struct recall *recall, size_t i)
{
    struct session *session = session_find(recall->spec.core, recall->awaited[i]);

    return session && !session->silent && session->recall_answered < recall->sequence &&
                   session_has_mapped(session, recall->spec.device)
               ? session
               : NULL;
}

static void on_end(evutil_socket_t fd, short what, void *arg)
{
    struct recall *recall = arg;
    struct recall_spec spec = recall->spec;
    uint64_t now = now_ns();
    bool any_busy = false;

    (void)fd, (void)what;
    for (size_t i = 0; i < recall->n_awaited; i++) {
        struct session *session = still_awaited(recall, i);
        if (!session)
            continue;
        bool busy = now < min_u64(session->busy_until, spec.busy_deadline);
        any_busy |= busy;
        session->silent = !busy;
        if (session->silent && session->state == SESSION_CONNECTED)
            log_info("%s did not answer a recall within %d ms", session_name(session).chars,
                     now < session->busy_until ? RECALL_BUSY_WAIT_MS : RECALL_WAIT_MS);
    }
    recall_cancel(recall);
    spec.done(spec.arg, any_busy);
}

static struct recall *recall_new(const struct recall_spec *spec, uint64_t sequence)
{
    struct recall *recall = malloc(sizeof(*recall) + spec->core->sessions.count * sizeof(recall->awaited[0]));

    if (!recall)
        return NULL;
    *recall = (struct recall){.spec = *spec, .sequence = sequence};
    list_append(&spec->core->recalls, &recall->link);
    recall->timer = evtimer_new(spec->core->loop, on_end, recall);
    if (recall->timer)
        return recall;
    recall_cancel(recall);
    return NULL;
}

/* Says whether it did. A silent session has a recall to read already. */
static bool ask(struct session *session, const struct recall_spec *spec, uint64_t sequence, struct recall *recall)
{
    if (session->silent || !concerns(spec, session))
        return false;
    list_remove(&session->offer);
    session->recall_sent = sequence;
    spec->core->hooks.send_recall(session, sequence, spec);
    if (recall)
        recall->awaited[recall->n_awaited++] = session_id(session);
    return true;
}

static void ask_offers(const struct recall_spec *spec, uint64_t sequence, struct recall *recall)
{
    struct list *offers = &spec->core->offers, *earlier;
    unsigned n_asked = 0;

    for (struct list *link = offers->prev; link != offers && n_asked < MAX_OFFERS_ASKED; link = earlier) {
        earlier = link->prev;
        n_asked += ask(container_of(link, struct session, offer), spec, sequence, recall);
    }
}

struct recall *recall_start(const struct recall_spec *spec)
{
    struct core *core = spec->core;
    uint64_t sequence = ++core->last_recall;
    struct recall *recall = spec->done ? recall_new(spec, sequence) : NULL;

    if (spec->offers_only)
        ask_offers(spec, sequence, recall);
    else
        map_for_each(struct session, session, &core->sessions, link)
            ask(session, spec, sequence, recall);
    if (!recall || recall->n_awaited == 0) {
        recall_cancel(recall);
        return NULL;
    }
    timer_set(recall->timer, deadline_after(RECALL_WAIT_MS));
    return recall;
}

void recall_cancel(struct recall *recall)
{
    if (!recall)
        return;
    list_remove(&recall->link);
    timer_free(recall->timer);
    free(recall);
}

void recalls_check(struct core *core)
{
    list_for_each(struct recall, recall, &core->recalls, link) {
        while (recall->n_awaited > 0 && !still_awaited(recall, recall->n_awaited - 1))
            recall->n_awaited--;
        if (recall->n_awaited == 0)
            event_active(recall->timer, EV_TIMEOUT, 0);
    }
}

void recall_note_offer(struct session *session)
{
    list_remove(&session->offer);
    list_append(&session->core->offers, &session->offer);
}

void recall_note_answer(struct session *session, uint64_t sequence)
{
    session->recall_answered = max_u64(session->recall_answered, min_u64(sequence, session->recall_sent));
    session->silent = false;
    recalls_check(session->core);
}

/* Afterwards it gets the usual time to answer, or to begin on more nodes. */
void recall_note_handing_back(struct session *session, bool under_way)
{
    session->n_hand_backs = under_way ? session->n_hand_backs + 1 : session->n_hand_backs - 1;
    session->busy_until = session->n_hand_backs > 0 ? NEVER : deadline_after(RECALL_WAIT_MS);
}
