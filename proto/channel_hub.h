/*
 * A hub is the shared memory of a channel as a whole: who produces, who consumes, and who sleeps. With it goes the
 * *bell*, an eventfd that consumers watch edge-triggered and nobody reads. Any party can write to all of the hub, so
 * whatever is read from it is checked. docs/contributing/channels.md explains the protocol, and tests/model
 * checks it.
 */
#pragma once

#include <gpupool/channel.h>
#include <stdalign.h>
#include <stdatomic.h>

#include "common/base.h"

enum {
    SHARED_LINE = 128, /* what different processes write lies this far apart: CPUs fetch cache lines in pairs */
    HUB_NAME_SIZE = 120,
};

/* Declares `port` as the number of each set bit in turn. */
#define for_each_port(port, mask)                                                                                      \
    for (uint64_t port##_rest = (mask), port; port##_rest && ((port) = (unsigned)__builtin_ctzll(port##_rest), true);  \
         port##_rest &= port##_rest - 1)

static inline uint64_t port_bit(uint64_t port)
{
    return UINT64_C(1) << port;
}

static inline unsigned count_ports(uint64_t mask)
{
    return (unsigned)__builtin_popcountll(mask);
}

/* The producers, as the daemon last saw them. */
struct roster {
    uint64_t ids[GPUPOOL_MAX_PRODUCERS]; /* by port; 0 if it is empty */
    uint64_t joined;                     /* the ports whose producer has not left */
    uint64_t superseded; /* those whose producer left before another asked to join: `latest` consumers move on */
    uint64_t finished;   /* how many have finished and left */
    uint64_t vacancies;  /* how many have left unfinished, and not been replaced */
};

enum {
    ROSTER_WORDS = sizeof(struct roster) / sizeof(uint64_t)
};

struct hub_consumer {
    alignas(SHARED_LINE) _Atomic uint64_t received; /* these two are written by the consumer */
    _Atomic uint64_t skipped;
    _Atomic uint32_t abort_at_join;                /* the hub's `last_abort` */
    alignas(SHARED_LINE) char name[HUB_NAME_SIZE]; /* for messages */
};

struct hub {
    /* A bit for each consumer's port. A consumer sets its own, and whoever has news clears them all. */
    alignas(SHARED_LINE) _Atomic uint32_t sleepers; /* a futex */
    _Atomic uint32_t pollers;                       /* who waits for the bell */

    /* The daemon writes the copy that is not in use and then counts, so that its death leaves a whole roster. */
    alignas(SHARED_LINE) _Atomic uint64_t version;
    /* A bit for each of a queue's consumers, which it clears when it takes a cell. Both are zero until the end. */
    _Atomic uint32_t at_end; /* it has found every producer finished, and no cell to take */
    _Atomic uint32_t done;   /* see gpupool_consumer_done() */
    /* Aborts are numbered from 1. */
    _Atomic uint32_t aborts_begun;
    _Atomic uint32_t last_abort; /* stored once its reason is written */
    _Atomic uint32_t old_abort;  /* `last_abort` when a producer last joined: that one ends no stream from then on */
    alignas(SHARED_LINE) _Atomic uint64_t rosters[2][ROSTER_WORDS + 1]; /* each ends with a checksum */

    struct hub_consumer consumers[GPUPOOL_MAX_CONSUMERS];
};

#define REASON_SEAL 0x54524241U

struct hub_reason {
    uint32_t seal; /* REASON_SEAL plus the number of its abort, which tells that from a stray write */
    char text[GPUPOOL_MAX_REASON + 1];
};

/* Aborts take the places in turn, so that producers who abort at once do not write over each other. */
struct hub_annex {
    struct hub_reason reasons[GPUPOOL_MAX_PRODUCERS];
};

void hub_write_roster(struct hub *hub, const struct roster *roster);

/* One attempt, for the daemon, which no peer may keep busy. False if that version is not there in one piece. */
bool hub_try_roster(const struct hub *hub, uint64_t version, struct roster *out);

/* The current one. False if the hub is damaged. */
bool hub_read_roster(const struct hub *hub, struct roster *out, uint64_t *version);

/* Wakes every consumer, whatever the flags say: a party may have died between clearing them and its system call. */
void hub_wake_all(struct hub *hub, int bell);

void bell_ring(int bell);
void futex_wake(_Atomic uint32_t *word);

/* Sleeps unless the word has changed. May return early. */
void futex_sleep(_Atomic uint32_t *word, uint32_t value, uint64_t timeout_ns);

/* Follows the sequentially consistent write that made the news. Costs one load unless somebody sleeps. */
static inline void wake_sleepers(_Atomic uint32_t *sleepers)
{
    if (atomic_load(sleepers) != 0 && atomic_exchange(sleepers, 0) != 0)
        futex_wake(sleepers);
}

static inline void hub_wake(struct hub *hub, int bell)
{
    if (atomic_load(&hub->pollers) != 0 && atomic_exchange(&hub->pollers, 0) != 0)
        bell_ring(bell);
    wake_sleepers(&hub->sleepers);
}

/* Follows a release on a queue, for which consumers at the end of the stream may be waiting. */
static inline void hub_wake_at_end(struct hub *hub, int bell)
{
    if (atomic_load(&hub->at_end) != 0)
        hub_wake(hub, bell);
}

static inline void hub_leave_end(struct hub *hub, unsigned port)
{
    atomic_fetch_and(&hub->at_end, ~(uint32_t)port_bit(port));
    atomic_fetch_and(&hub->done, ~(uint32_t)port_bit(port));
}

/* For news that concerns only the consumer in this port. */
static inline void hub_wake_port(struct hub *hub, int bell, unsigned port)
{
    if ((atomic_load(&hub->pollers) | atomic_load(&hub->sleepers)) & port_bit(port))
        hub_wake(hub, bell);
}
