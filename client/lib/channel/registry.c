#include "client/lib/channel/registry.h"

#include <stdlib.h>

struct channels {
    pthread_mutex_t lock; /* never held across a call */
    struct list parties;
    struct list cells;
    uint64_t lost_generation;      /* connections up to this one have ended */
    uint64_t forgotten_generation; /* and the daemon knows nothing of what those up to this one joined */
};

static struct channels *lock_channels(gpupool *pool)
{
    struct channels *channels = pool->channels;

    pthread_mutex_lock(&channels->lock);
    return channels;
}

static void fail_if_forgotten(const struct channels *channels, struct party *party)
{
    if (party->generation <= channels->forgotten_generation)
        party_fail(party, GPUPOOL_E_NOT_FOUND);
}

void channels_add_party(struct party *party)
{
    struct channels *channels = lock_channels(party->pool);

    list_append(&channels->parties, &party->link);
    fail_if_forgotten(channels, party);
    pthread_mutex_unlock(&channels->lock);
}

void channels_remove_party(struct party *party)
{
    struct channels *channels = lock_channels(party->pool);

    list_remove(&party->link);
    pthread_mutex_unlock(&channels->lock);
}

void channels_schedule(struct party *party)
{
    struct channels *channels = lock_channels(party->pool);

    party->tend_at = 0;
    pthread_mutex_unlock(&channels->lock);
    session_wake(party->pool);
}

void channels_add_cells(gpupool *pool, struct cell_layout *cells)
{
    struct channels *channels = lock_channels(pool);

    list_append(&channels->cells, &cells->link);
    pthread_mutex_unlock(&channels->lock);
}

void channels_remove_cells(gpupool *pool, struct cell_layout *cells)
{
    struct channels *channels = lock_channels(pool);

    list_remove(&cells->link);
    pthread_mutex_unlock(&channels->lock);
}

static bool cells_find(const struct cell_layout *cells, const void *inside, gpupool_range *out)
{
    uint64_t offset = (uintptr_t)inside - (uintptr_t)cells->base;
    uint64_t index = offset / cells->stride;

    if (index >= cells->count || offset % cells->stride >= cells->size || mapping_is_stale(cells->mapping))
        return false;
    *out = (gpupool_range){.base = cells->base + index * cells->stride, .size = cells->size, .device = cells->ordinal};
    return true;
}

bool channels_find(gpupool *pool, const void *inside, gpupool_range *out)
{
    struct channels *channels = lock_channels(pool);
    bool found = false;

    list_for_each(struct cell_layout, cells, &channels->cells, link)
        found = found || cells_find(cells, inside, out);
    pthread_mutex_unlock(&channels->lock);
    return found;
}

/* ---- On the background thread ---- */

/* The party that is to be tended first, or NULL. */
static struct party *earliest(struct channels *channels)
{
    struct party *first = NULL;

    list_for_each(struct party, party, &channels->parties, link)
        if (party->type->tend && (!first || party->tend_at < first->tend_at))
            first = party;
    return first;
}

static uint64_t channels_tick(gpupool *pool, uint64_t now)
{
    struct channels *channels = lock_channels(pool);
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

static void channels_event(gpupool *pool, const Wire__Event *event)
{
    if (event->body_case != WIRE__EVENT__BODY_CHANNEL)
        return;
    struct channels *channels = lock_channels(pool);
    review_parties(channels);
    pthread_mutex_unlock(&channels->lock);
}

static void channels_lost(gpupool *pool, uint64_t generation)
{
    pool->channels->lost_generation = generation;
}

static void channels_reconnected(gpupool *pool, bool resumed)
{
    struct channels *channels = lock_channels(pool);

    if (!resumed)
        channels->forgotten_generation = channels->lost_generation;
    review_parties(channels);
    pthread_mutex_unlock(&channels->lock);
}

/* ---- Starting and stopping ---- */

int channels_new(gpupool *pool, struct error *err)
{
    struct channels *channels = calloc(1, sizeof(*channels));

    if (!channels)
        return error_no_heap(err);
    pthread_mutex_init(&channels->lock, NULL);
    list_init(&channels->parties);
    list_init(&channels->cells);
    pool->channels = channels;
    return 0;
}

void channels_free(gpupool *pool)
{
    struct channels *channels = pool->channels;

    if (!channels)
        return;
    list_for_each_safe(struct party, party, &channels->parties, link)
        party->type->close(party);
    pthread_mutex_destroy(&channels->lock);
    free(channels);
}

const struct listener channel_listener = {
    .event = channels_event,
    .tick = channels_tick,
    .lost = channels_lost,
    .reconnected = channels_reconnected,
};
