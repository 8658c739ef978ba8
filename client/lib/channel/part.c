#include "client/lib/channel/part.h"

#include <stdlib.h>

#include "client/lib/keeper.h"

struct channels {
    pthread_mutex_t lock; /* never held across a call */
    struct list parties;
    struct list cells;
    uint64_t lost_run;      /* connections up to this one have ended */
    uint64_t forgotten_run; /* and the daemon knows nothing of what those up to this one joined */
};

static struct channels *lock_channels(void *state)
{
    struct channels *channels = state;

    pthread_mutex_lock(&channels->lock);
    return channels;
}

static void fail_if_forgotten(const struct channels *channels, struct party *party)
{
    if (party->run <= channels->forgotten_run)
        party_fail(party, GPUPOOL_E_NOT_FOUND);
}

void part_add(struct party *party)
{
    struct channels *channels = lock_channels(party->pool->parts[PART_CHANNELS]);

    list_append(&channels->parties, &party->link);
    fail_if_forgotten(channels, party);
    pthread_mutex_unlock(&channels->lock);
}

void part_remove(struct party *party)
{
    struct channels *channels = lock_channels(party->pool->parts[PART_CHANNELS]);

    list_remove(&party->link);
    pthread_mutex_unlock(&channels->lock);
}

void part_schedule(struct party *party)
{
    struct channels *channels = lock_channels(party->pool->parts[PART_CHANNELS]);

    party->tend_at = 0;
    pthread_mutex_unlock(&channels->lock);
    keeper_wake(party->pool);
}

void part_add_cells(gpupool *pool, struct cells *cells)
{
    struct channels *channels = lock_channels(pool->parts[PART_CHANNELS]);

    list_append(&channels->cells, &cells->link);
    pthread_mutex_unlock(&channels->lock);
}

void part_remove_cells(gpupool *pool, struct cells *cells)
{
    struct channels *channels = lock_channels(pool->parts[PART_CHANNELS]);

    list_remove(&cells->link);
    pthread_mutex_unlock(&channels->lock);
}

static bool channels_find(void *state, const void *inside, gpupool_range *out)
{
    struct channels *channels = lock_channels(state);
    bool found = false;

    list_for_each(struct cells, cells, &channels->cells, link)
        found = found || cells_find(cells, inside, out);
    pthread_mutex_unlock(&channels->lock);
    return found;
}

/* ---- The keeper ---- */

/* The party that is to be tended first, or NULL. */
static struct party *earliest(struct channels *channels)
{
    struct party *first = NULL;

    list_for_each(struct party, party, &channels->parties, link)
        if (party->type->tend && (!first || party->tend_at < first->tend_at))
            first = party;
    return first;
}

static uint64_t channels_tick(void *state, uint64_t now)
{
    struct channels *channels = lock_channels(state);
    struct party *party;

    while ((party = earliest(channels)) && party->tend_at <= now) {
        party->tend_at = NEVER;
        atomic_fetch_add(&party->references, 1);
        pthread_mutex_unlock(&channels->lock);
        uint64_t again = party->type->tend(party);
        pthread_mutex_lock(&channels->lock);
        party->tend_at = min_u64(party->tend_at, again);
        party_unref(party);
    }
    uint64_t next = party ? party->tend_at : NEVER;
    pthread_mutex_unlock(&channels->lock);
    return next;
}

static void review_parties(struct channels *channels)
{
    list_for_each(struct party, party, &channels->parties, link) {
        party->tend_at = 0;
        fail_if_forgotten(channels, party);
    }
}

static void channels_event(void *state, const Wire__Event *event)
{
    if (event->body_case != WIRE__EVENT__BODY_CHANNEL)
        return;
    struct channels *channels = lock_channels(state);
    review_parties(channels);
    pthread_mutex_unlock(&channels->lock);
}

static void channels_lost(void *state, uint64_t run)
{
    ((struct channels *)state)->lost_run = run;
}

static void channels_reconnected(void *state, bool resumed)
{
    struct channels *channels = lock_channels(state);

    if (!resumed)
        channels->forgotten_run = channels->lost_run;
    review_parties(channels);
    pthread_mutex_unlock(&channels->lock);
}

/* ---- Starting and stopping ---- */

static int channels_start(gpupool *pool, void **state, struct error *err)
{
    struct channels *channels = calloc(1, sizeof(*channels));

    (void)pool;
    if (!channels)
        return error_no_heap(err);
    pthread_mutex_init(&channels->lock, NULL);
    list_init(&channels->parties);
    list_init(&channels->cells);
    *state = channels;
    return 0;
}

static void channels_stop(void *state)
{
    struct channels *channels = state;

    list_for_each_safe(struct party, party, &channels->parties, link)
        party->type->close(party);
    pthread_mutex_destroy(&channels->lock);
    free(channels);
}

const struct part channel_part = {
    .start = channels_start,
    .stop = channels_stop,
    .find = channels_find,
    .event = channels_event,
    .tick = channels_tick,
    .lost = channels_lost,
    .reconnected = channels_reconnected,
};
