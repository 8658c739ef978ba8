/* The limits of a config. Each rule gives one limit to some users on some devices; the most specific one applies. */
#pragma once

#include "common/units.h"
#include "daemon/config/config.h"

#define EVERY_USER ((tenant_id)-1)

enum setting {
    SETTING_SOCKET,
    SETTING_SOCKET_MODE,
    SETTING_SOCKET_GROUP,
    SETTING_OBSERVER,
    SETTING_IDLE_TIMEOUT,
    SETTING_SWITCH_AFTER,
    SETTING_SHARING,
    SETTING_GPUS,
    SETTING_MAX_SIZE,
    SETTING_KEEP_FREE,
    SETTING_USER_SIZE,
    SETTING_USER_SESSIONS,
    SETTING_USER_DESCRIPTORS,
    SETTING_USER_OBJECTS,
    SETTING_SERVED,  /* one entry of SETTING_GPUS */
    SETTING_HEADING, /* a section's own line, so that the device of an empty one is checked too */
};

/* From the least specific to the most. */
enum reach {
    EVERY_DEVICE,
    EVERY_GPU,
    ONE_DEVICE,
};

struct scope {
    tenant_id tenant;
    enum reach reach;
    struct device_spec device; /* empty unless ONE_DEVICE */
};

struct rule {
    enum setting setting;
    struct scope scope;
    struct size_spec amount; /* of a limit: bytes, a count or UNLIMITED */
    unsigned line;
};

struct config_rules {
    char *path; /* of the file, if there is one */
    struct rule *items;
    size_t count;
    bool has_flag_size; /* --max-size */
    struct size_spec flag_size;
};

int rules_add(struct config_rules *rules, struct rule rule, struct error *err);

/* The rule for exactly this scope, or NULL. */
const struct rule *rules_find(const struct config_rules *rules, enum setting setting, const struct scope *scope);
