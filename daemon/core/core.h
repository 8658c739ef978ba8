/*
 * The core owns the devices, nodes, tenants and sessions, and knows no socket and no protobuf. All of it runs on the
 * event loop's thread, which never blocks; only a task's step() runs elsewhere.
 */
#pragma once

#include <event2/event.h>

#include "common/list.h"
#include "common/map.h"
#include "daemon/config/config.h"

struct demand;
struct device;
struct job;
struct recall_spec;
struct refusal;
struct session;
struct tenant;

enum {
    MAX_DEVICES = 128 /* the host, the machine's GPUs, and those that only the ledger knows */
};

/* How the core reaches the layer above it. */
struct core_hooks {
    void (*send_recall)(struct session *session, uint64_t sequence, const struct recall_spec *spec);
    /* The session has shares that nobody holds any more. */
    void (*send_unshared)(struct session *session);
    /* Ends the session's connection, if it has one, before the session is freed. */
    void (*close)(struct session *session);
    /*
     * Chooses the demand's victims anew, and starts evicting them. Bytes that are about to come free count in
     * device->spilling until they have, or will not after all, and claims_advance() is called then.
     */
    void (*make_room)(void *arg, struct demand *demand);
    void (*spare_victims)(void *arg, struct demand *demand);
    /* Adds to a refusal what keeps bundles from being evicted. May be NULL. */
    void (*explain_bundles)(void *arg, const struct refusal *refusal, struct error *err);
    /* A GPU has become available or unavailable, or some of its nodes absent. May be NULL. */
    void (*device_changed)(void *arg, struct device *device);
    /* Its limit has changed. */
    void (*job_revised)(struct job *job);
    void *arg;
};

struct core {
    struct event_base *loop;
    const struct config *config;
    struct core_hooks hooks;
    struct ledger *ledger;
    struct marks *marks;

    struct device *devices[MAX_DEVICES]; /* the host first. GPUs may be added at any time, and none is removed. */
    size_t n_devices;
    struct survey *survey;
    int silence_fd; /* an eventfd, by which the GPUs' workers tell of driver calls that take long */
    struct event *silence;
    char no_gpu_reason[sizeof(((struct error *)0)->text)]; /* empty while any is available */

    struct map nodes;    /* by id */
    struct map tenants;  /* by id */
    struct map sessions; /* by id */
    struct map shares;   /* by id */
    struct map stays;    /* by id */
    struct map senders;  /* of stays, by session id */
    struct map watches;
    struct list recalls;
    struct list offers;     /* sessions that have had memory to spare since they were last asked, the latest last */
    uint64_t serving_since; /* when clients could first be heard; NEVER until then */
    uint64_t last_id;
    uint64_t last_recall;
    uint64_t last_visit; /* see node->visit */
    bool stopping;
};

/* It has only the host until survey_run(). Takes the ledger; borrows the rest. */
int core_new(struct event_base *loop, const struct config *config, struct ledger *ledger, struct core_hooks hooks,
             struct core **out, struct error *err);

/* Ends every session with HOLD_SHUTDOWN, and leaves the ledger as it is for the next run. */
void core_stop(struct core *core);

/* Blocks until no worker has a task. After core_stop(), a driver that hangs delays that only by seconds. */
void core_drain(struct core *core);

/* After core_stop() and core_drain(), once nobody holds a node. */
void core_free(struct core *core);

/* Applies new limits, and looks for GPUs again. On failure the old config stays in force. */
int core_reconfigure(struct core *core, const struct config *config, struct error *err);

/* For a node, session, bundle or anything else: never 0, never reused, and different in every run. */
static inline uint64_t core_new_id(struct core *core)
{
    return ++core->last_id;
}

/* Whether this run may yet give out an id that somebody says is an earlier run's. */
static inline bool core_id_is_to_come(const struct core *core, uint64_t id)
{
    return id - (core->last_id + 1) < UINT64_C(1) << 40;
}

/* Arms a timer for a time of now_ns(), or disarms it for NEVER. It may fire early, as libevent's clock is coarse. */
void timer_set(struct event *timer, uint64_t deadline);
void timer_free(struct event *timer); /* accepts NULL */
