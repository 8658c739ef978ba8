/* The daemon's settings: the config file, with the command line's flags on top. A config never changes once loaded. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#include "common/error.h"
#include "common/uuid.h"
#include "proto/tenant_name.h"

#define UNLIMITED UINT64_MAX

/* As typed; NULL where not given. */
struct config_flags {
    const char *file; /* if NULL, the default file is read if it exists */
    const char *socket;
    const char *idle_timeout;
    const char *max_size;
    const char *sharing;
    const char *store; /* the socket of the store program */
    bool watch_file;
};

/* A device, as the config may name it: "host", "cuda:N" or by UUID. Percentages are of its size. */
struct config_device {
    const char *name;
    struct uuid uuid;
    uint64_t size;
};

/* One user's limits on what is not bytes. Each may be UNLIMITED. */
struct config_quota {
    uint64_t sessions;
    uint64_t descriptors;
    uint64_t objects;
};

enum {
    TENANT_SOCKET_SIZE = 104
};

/* A [tenant NAME] section. Its quotas are asked for by its id, as a user's are. */
struct config_tenant {
    char name[GPUPOOL_MAX_TENANT_NAME + 1];
    tenant_id id;
    char socket[TENANT_SOCKET_SIZE]; /* empty for the default */
    mode_t socket_mode;
    gid_t socket_group; /* (gid_t)-1 for the daemon's own */
    unsigned line;      /* that first names it */
    bool has_section;
};

struct config {
    char *socket;       /* never NULL */
    mode_t socket_mode; /* for a socket that the daemon makes itself */
    gid_t socket_group; /* likewise; (gid_t)-1 leaves it */
    uid_t observer;     /* or (uid_t)-1 */
    uint64_t idle_timeout_ms;
    uint64_t switch_after_ms; /* how long a busy bundle keeps its GPU while others wait for the room */
    gpupool_sharing sharing;
    bool no_gpus;               /* the driver need not even be loaded */
    struct config_rules *rules; /* per device and per user: ask through the functions below */
    struct config_tenant *tenants;
    size_t n_tenants;
};

/* A mistake is GPUPOOL_E_INVALID, and names the file and line or the flag. */
int config_load(const struct config_flags *flags, struct config **out, struct error *err);
void config_free(struct config *config); /* accepts NULL */

/* Only the flags, so that the caller can tell wrong usage from a wrong file. */
int config_check_flags(const struct config_flags *flags, struct error *err);

/* Fails, naming the line, if the config names a GPU that is not among these: all that the machine has. */
int config_check_devices(const struct config *config, const struct config_device *devices, size_t n, struct error *err);

const struct config_tenant *config_find_tenant(const struct config *config, tenant_id id); /* or NULL */

static inline bool config_is_observer(const struct config *config, tenant_id id)
{
    return id == config->observer && !tenant_may_be_named(id);
}

bool config_serves(const struct config *config, const struct config_device *gpu);

/* In bytes. By default a GPU's whole size, and half of the host's. */
uint64_t config_max_size(const struct config *config, const struct config_device *device);

/* In bytes; 0 if not set. */
uint64_t config_keep_free(const struct config *config, const struct config_device *device);

/* In bytes, or UNLIMITED. */
uint64_t config_user_bytes(const struct config *config, tenant_id id, const struct config_device *device);
struct config_quota config_user_quota(const struct config *config, tenant_id id);
