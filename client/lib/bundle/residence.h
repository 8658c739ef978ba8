/*
 * The residence of a handle with VMM memory: whether it is awake, and whether its bytes are mapped. The program's
 * threads map, and the background thread unmaps when the daemon asks. See proto/residence.h.
 */
#pragma once

#include "client/lib/fence/barrier.h"
#include "client/lib/mapping/mapping.h"
#include "proto/residence.h"

/* One lock for a whole context, so that several handles wake in one step. It is never held across a call. */
struct residences {
    pthread_mutex_t lock;
    pthread_cond_t changed; /* some `is_busy` or `fence_in_use` has become false */
    struct list all;
};

/* The wakes that one thread or task has not ended yet. */
struct owner {
    uint64_t id;
    size_t n_wakes;
};

struct residence {
    /* Constant once the handle is open. */
    gpupool *pool; /* NULL for any other kind of handle */
    uint64_t hold;
    struct mapping *mapping; /* the handle's */

    struct list link;

    /* All of these keep the bytes mapped. The first two are what makes it awake. */
    bool is_open; /* it has not slept yet, or its last sleep failed */
    size_t n_wakes;
    size_t n_waking, n_fencing, n_copies; /* calls under way */

    struct owner *owners; /* their wakes may add up to less than n_wakes */
    size_t n_owners, owners_capacity;

    bool is_ready; /* it is mapped, and the bytes are all there */
    bool is_busy;  /* one thread is mapping, unmapping, or telling the daemon what is mapped */

    struct barrier_fence fence; /* after the work that was queued before the last sleep */
    bool fence_in_use;

    struct residence_page *page; /* NULL until it first sleeps, or needs the daemon for a wake */
    int page_fd;
    bool is_watched; /* the present daemon has the page, or will never want it */
};

int residences_new(gpupool *pool, struct error *err);
void residences_free(gpupool *pool); /* accepts a context without them; no handle is left */

/* The background thread's part, as in struct listener. */
uint64_t residences_tick(gpupool *pool, uint64_t now);
void residences_lost(gpupool *pool, uint64_t generation);
void residences_reconnected(gpupool *pool);

/* For a handle that has just become a reader of VMM memory. It is awake if that is mapped. */
void residence_begin(struct residence *residence, gpupool *pool, uint64_t hold, struct mapping *mapping);
void residence_end(struct residence *residence); /* accepts one that has not begun */

/* By the thread that has set is_busy. Also tells the daemon if nothing was mapped. */
void residence_unmap(struct residence *residence);

/* ---- With the lock held. ---- */

/* Sees that the daemon has the page, or gets it once it is back. The first call gives up the lock meanwhile. */
int residence_watch(struct residence *residence, struct error *err);

/* Call it after changing what keeps the bytes mapped. */
void residence_publish(struct residence *residence);

/* Waits until the flag is false, sets it, and unlocks. residence_give_up() locks again, and clears it. */
void residence_take(struct residence *residence, bool *flag);
void residence_give_up(struct residence *residence, bool *flag);

static inline enum residence_ask residence_ask(const struct residence *residence)
{
    return residence->page ? atomic_load(&residence->page->ask) : ASK_NOTHING;
}

static inline bool residence_is_awake(const struct residence *residence)
{
    return residence->is_open || residence->n_wakes > 0;
}

#define for_each_residence(name, pool) list_for_each(struct residence, name, &(pool)->residences->all, link)
