/*
 * The registry owns the titles, and a title is one user's name with all that goes by it: the current version, older
 * ones that are still held, drafts, and the requests that wait for it. Nothing under the registry knows protobuf.
 *
 * Whatever changes a title calls title_advance(). Its waiters are then looked at again from the event loop, and only
 * there is an unused title freed, so no callback ever pulls a title from under its caller.
 */
#pragma once

#include "daemon/core/session.h"

struct bundle;
struct holder;

/* How the registry reaches the layer above it. None of these ends a hold. */
struct registry_hooks {
    /* Answers a request with the holder's bundle, and with its node and its catalog if asked. */
    void (*grant)(struct holder *holder, uint64_t request, bool memory, bool catalog);
    /* Answers a request with a bundle's catalog, for a session that does not hold it. */
    void (*show)(struct session *session, uint64_t request, struct bundle *bundle);
    /* Answers a request with an error or, if that is NULL, with nothing. */
    void (*answer)(struct session *session, uint64_t request, const struct error *err);
    /* The name of a reader's bundle has changed hands. */
    void (*tell)(struct holder *reader);
    /* Answers a wake with the ids of its bundles' nodes. */
    void (*show_nodes)(struct session *session, uint64_t request, uint64_t *ids, size_t n);
    /* What is asked of one of the session's readers has changed. */
    void (*ask)(struct session *session);
    /* These write the restart record. Writing a slot that exists cannot run out of room. */
    int (*save_bundle)(struct bundle *bundle, struct error *err);
    int (*save_reader)(struct holder *reader, struct error *err);
};

struct registry {
    struct core *core;
    struct registry_hooks hooks;
    void *tree;          /* of titles, for tsearch() */
    struct list titles;  /* the same */
    struct map bundles;  /* by id, drafts too */
    struct list victims; /* bundles; these two are eviction.c's */
    struct event *review;
    uint64_t started;
    uint64_t last_arrival; /* of a wake */
};

struct title {
    struct registry *registry;
    struct list link;
    tenant_id owner;
    const char *name;
    uint64_t last_version;
    struct bundle *current;
    const char *loss; /* what its bundle did not survive, and why; it keeps the title until the name is used again */
    struct list bundles;
    struct list waiters; /* holders, in order of arrival */
    struct event *advance;
};

int registry_init(struct registry *registry, struct core *core, struct registry_hooks hooks, struct error *err);

/* Frees every bundle and title. No holder is left. */
void registry_clear(struct registry *registry);

/* "uid 1000" or "tenant vision". */
struct text title_owner(const struct title *title);

struct title *title_find(struct registry *registry, tenant_id owner, const char *name);

/* Makes it if need be. It lasts at least until the event loop runs again. */
int title_get(struct registry *registry, tenant_id owner, const char *name, struct title **out, struct error *err);
void title_advance(struct title *title);

/* The oldest draft, or NULL. */
struct bundle *title_draft(const struct title *title);

/* Tells the readers of every version but the current one, once the records say how far the numbers have got. */
void title_announce(struct title *title);

/* Sets GPUPOOL_E_NOT_FOUND, with what is known about why. */
int title_not_found(const struct title *title, const struct peer *asker, struct error *err);

int title_remove(struct title *title, const struct peer *asker, struct error *err);
