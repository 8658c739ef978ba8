/* A handle is one hold on one version of a bundle, with its mapping and its catalog. Its context lists it. */
#pragma once

#include <sys/types.h>

#include "client/lib/bundle/catalog.h"
#include "client/lib/bundle/residence.h"
#include "client/lib/session/background.h"

enum stage {
    STAGE_UNDEFINED, /* a draft without blocks */
    STAGE_FILLING,
    STAGE_FAILED, /* its commit did */
    STAGE_OPEN,
};

struct gpupool_bundle {
    gpupool *pool;
    enum stage stage;
    struct device *home;       /* where it belongs; NULL if this process has had no need to know that GPU */
    struct device *device;     /* where the mapping is */
    int node_fd;               /* the host node of a draft, or of a reader that keeps it; else -1 */
    atomic_bool node_fd_taken; /* by a thread that is writing to it */
    bool keeps_node_fd;        /* GPUPOOL_BUNDLE_KEEP_DESCRIPTOR */
    ino_t node_inode;          /* of a kept descriptor, to notice that a forked child has given its number away */
    bool may_sleep;            /* its draft is in host memory only if its GPU has no room */
    struct residence residence;
    struct catalog catalog;
    gpupool_bundle_info *info;
    atomic_bool current;

    /* Written under the context's lock of bundles, once it is listed. */
    struct map_link link;    /* its key is the hold */
    struct mapping *mapping; /* NULL without blocks, or with only the catalog */
    uint64_t version;        /* 0 unless it is a reader */

    /* The background thread's, under that lock. */
    char name[GPUPOOL_MAX_NAME + 1];
    uint64_t newest;  /* the version that has the name, as last heard; 0 if none has */
    uint64_t highest; /* that has been heard of */
    bool unconfirmed; /* the daemon has been asked about it */
};

extern const struct listener bundle_listener;

int bundles_new(gpupool *pool, struct error *err);
void bundles_free(gpupool *pool); /* closes the handles that are left; accepts a context without any */

/* For gpupool_find(). */
bool bundles_find(gpupool *pool, const void *inside, gpupool_range *out);

/*
 * News of a hold can overtake the reply that makes it a reader's. So take a mark before the request, and give it to
 * bundle_handle_opened(), which has the background thread ask again if news has been dropped since.
 */
uint64_t bundle_news_mark(gpupool *pool);

/* Lists a handle for a hold that the daemon has granted. Releases the hold on failure. */
int bundle_handle_new(gpupool *pool, uint64_t hold, gpupool_bundle **out, struct error *err);

/* Takes the reference. The catalog's blocks do not change afterwards. */
void bundle_handle_set_mapping(gpupool_bundle *bundle, struct mapping *mapping, struct device *device);

/* It is now a reader of the version in its info. */
void bundle_handle_opened(gpupool_bundle *bundle, uint64_t mark);

/* What every public call on a handle checks first. `function` is for the message. */
int bundle_handle_check(const gpupool_bundle *bundle, const char *function, struct error *err);

/* The same, and that it is a draft at this stage. */
int bundle_handle_check_stage(const gpupool_bundle *bundle, enum stage stage, const char *function, struct error *err);

/* Whether it is open, with host memory. Such a handle never sleeps. Accepts NULL, and works in a forked child. */
bool bundle_handle_is_on_host(const gpupool_bundle *bundle);

/* What a wake or a sleep checks of any other handle. */
int bundle_handle_check_sleep(const gpupool_bundle *bundle, bool accepts_ipc, const char *function, struct error *err);

/* `index` need not be in range. */
int bundle_handle_block(const gpupool_bundle *bundle, size_t index, gpupool_block *out, struct error *err);

/* The address of a range within a block; NULL if the range is empty. */
int bundle_handle_range(const gpupool_bundle *bundle, size_t index, uint64_t offset, uint64_t size, char **out,
                        struct error *err);
