#include "daemon/config/rules.h"

#include <stdlib.h>

#include "common/base.h"
#include "common/text.h"
#include "daemon/config/reader.h"

enum {
    MAX_RULES = 20000,
    /*
     * A session takes up to four descriptors and a node one. That is enough for 100 GiB in the smallest nodes, and one
     * user at these limits leaves others room.
     */
    DEFAULT_SESSIONS = 2048,
    DEFAULT_DESCRIPTORS = 65536,
    DEFAULT_OBJECTS = 1 << 20,
};

int rules_add(struct config_rules *rules, struct rule rule, struct error *err)
{
    if (rules->count == MAX_RULES)
        return error_set(err, GPUPOOL_E_INVALID, "the file has more than %d sections and settings", MAX_RULES);
    if ((rules->count & (rules->count - 1)) == 0) {
        struct rule *items = reallocarray(rules->items, max_u64(2 * rules->count, 1), sizeof(*items));
        if (!items)
            return error_no_heap(err);
        rules->items = items;
    }
    rules->items[rules->count++] = rule;
    return 0;
}

const struct rule *rules_find(const struct config_rules *rules, enum setting setting, const struct scope *scope)
{
    for (size_t i = 0; i < rules->count; i++) {
        const struct rule *rule = &rules->items[i];
        if (rule->setting == setting && rule->scope.tenant == scope->tenant && rule->scope.reach == scope->reach &&
            strcmp(rule->scope.device.name, scope->device.name) == 0)
            return rule;
    }
    return NULL;
}

static bool reaches(const struct scope *scope, const struct config_device *device)
{
    if (scope->reach == EVERY_DEVICE)
        return true;
    if (!device)
        return false;
    if (scope->reach == EVERY_GPU)
        return !uuid_is_host(&device->uuid);
    return device_spec_matches(&scope->device, device->name, &device->uuid);
}

/* Naming the user counts for more than naming the device. */
static unsigned specificity(const struct scope *scope)
{
    return (scope->tenant == EVERY_USER ? 0 : ONE_DEVICE + 1) + scope->reach;
}

static const struct rule *rule_for(const struct config *config, enum setting setting, tenant_id id,
                                   const struct config_device *device)
{
    const struct rule *best = NULL;

    for (size_t i = 0; i < config->rules->count; i++) {
        const struct rule *rule = &config->rules->items[i];
        if (rule->setting == setting && (rule->scope.tenant == EVERY_USER || rule->scope.tenant == id) &&
            reaches(&rule->scope, device) && (!best || specificity(&rule->scope) > specificity(&best->scope)))
            best = rule;
    }
    return best;
}

static uint64_t amount_for(const struct config *config, enum setting setting, tenant_id id,
                           const struct config_device *device, uint64_t fallback)
{
    const struct rule *rule = rule_for(config, setting, id, device);

    return rule ? size_spec_bytes(rule->amount, device ? device->size : 0) : fallback;
}

bool config_serves(const struct config *config, const struct config_device *gpu)
{
    if (uuid_is_host(&gpu->uuid))
        return true;
    return !rule_for(config, SETTING_GPUS, EVERY_USER, NULL) || rule_for(config, SETTING_SERVED, EVERY_USER, gpu);
}

uint64_t config_max_size(const struct config *config, const struct config_device *device)
{
    const struct rule *rule = rule_for(config, SETTING_MAX_SIZE, EVERY_USER, device);
    uint64_t size = uuid_is_host(&device->uuid) ? device->size / 2 : device->size;

    if (rule)
        size = size_spec_bytes(rule->amount, device->size);
    if (config->rules->has_flag_size) {
        uint64_t flag = size_spec_bytes(config->rules->flag_size, device->size);
        size = rule && rule->scope.reach != EVERY_DEVICE ? min_u64(size, flag) : flag;
    }
    return min_u64(size, device->size);
}

uint64_t config_keep_free(const struct config *config, const struct config_device *device)
{
    return amount_for(config, SETTING_KEEP_FREE, EVERY_USER, device, 0);
}

uint64_t config_user_bytes(const struct config *config, tenant_id id, const struct config_device *device)
{
    return amount_for(config, SETTING_USER_SIZE, id, device, UNLIMITED);
}

struct config_quota config_user_quota(const struct config *config, tenant_id id)
{
    return (struct config_quota){
        .sessions = amount_for(config, SETTING_USER_SESSIONS, id, NULL, DEFAULT_SESSIONS),
        .descriptors = amount_for(config, SETTING_USER_DESCRIPTORS, id, NULL, DEFAULT_DESCRIPTORS),
        .objects = amount_for(config, SETTING_USER_OBJECTS, id, NULL, DEFAULT_OBJECTS),
    };
}

/* "cuda:0" and a UUID can be one GPU, which only the machine can tell. */
static int check_not_twice(const struct config_rules *rules, const struct rule *rule,
                           const struct config_device *device, struct error *err)
{
    if (rule->setting == SETTING_HEADING || rule->setting == SETTING_SERVED)
        return 0;
    for (const struct rule *earlier = rules->items; earlier < rule; earlier++)
        if (earlier->setting == rule->setting && earlier->scope.tenant == rule->scope.tenant &&
            earlier->scope.reach == ONE_DEVICE && reaches(&earlier->scope, device))
            return error_set(err, GPUPOOL_E_INVALID, "line %u has already set this, as %s and %s are the same GPU",
                             earlier->line, earlier->scope.device.name, rule->scope.device.name);
    return 0;
}

static int check_gpu(const struct config_rules *rules, const struct rule *rule, const struct config_device *devices,
                     size_t n, struct error *err)
{
    const struct config_device *found = NULL;
    unsigned listed = 0;

    for (size_t i = 0; i < n; i++) {
        if (!reaches(&rule->scope, &devices[i]))
            continue;
        if (found)
            return error_set(err, GPUPOOL_E_INVALID, "%s fits both %s and %s; write more of the UUID",
                             rule->scope.device.name, found->name, devices[i].name);
        found = &devices[i];
    }
    if (found)
        return check_not_twice(rules, rule, found, err);

    error_format(err, "there is no GPU %s; the daemon sees", rule->scope.device.name);
    for (size_t i = 0; i < n; i++)
        if (!uuid_is_host(&devices[i].uuid))
            error_append(err, "%s %s (%s)", listed++ ? "," : "", devices[i].name, uuid_text(&devices[i].uuid).chars);
    if (!listed)
        error_append(err, " none");
    return error_with_status(err, GPUPOOL_E_INVALID);
}

int config_check_devices(const struct config *config, const struct config_device *devices, size_t n, struct error *err)
{
    const struct config_rules *rules = config->rules;

    for (size_t i = 0; i < rules->count && !config->no_gpus; i++) {
        const struct rule *rule = &rules->items[i];
        if (rule->scope.reach != ONE_DEVICE || strcmp(rule->scope.device.name, "host") == 0)
            continue;
        int rc = check_gpu(rules, rule, devices, n, err);
        if (rc != 0) {
            config_blame(err, rules->path, rule->line);
            return rc;
        }
    }
    return 0;
}
