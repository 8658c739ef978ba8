#include "daemon/config/file.h"

#include <grp.h>
#include <pwd.h>
#include <stdlib.h>
#include <strings.h>

#include "common/base.h"
#include "daemon/config/reader.h"
#include "daemon/config/rules.h"
#include "daemon/config/tenants.h"
#include "proto/protocol.h"

#define invalid(err, ...) error_set(err, GPUPOOL_E_INVALID, __VA_ARGS__)

enum section {
    IN_NO_SECTION = 0,
    IN_DAEMON = 1 << 0,
    IN_DEVICE = 1 << 1,
    IN_USER = 1 << 2,
    IN_USER_ON_DEVICE = 1 << 3, /* or of a tenant */
    IN_TENANT = 1 << 4,
};

struct parser {
    struct config *config;
    enum section section;
    struct scope scope;
    struct config_tenant *tenant; /* that the section names, or NULL */
};

static const struct key {
    const char *name;
    enum setting setting;
    unsigned sections;
    const char *home; /* a section that takes it */
} keys[] = {
    {"socket", SETTING_SOCKET, IN_DAEMON | IN_TENANT, "[daemon] or [tenant NAME]"},
    {"socket_mode", SETTING_SOCKET_MODE, IN_DAEMON | IN_TENANT, "[daemon] or [tenant NAME]"},
    {"socket_group", SETTING_SOCKET_GROUP, IN_DAEMON | IN_TENANT, "[daemon] or [tenant NAME]"},
    {"observer", SETTING_OBSERVER, IN_DAEMON, "[daemon]"},
    {"idle_timeout", SETTING_IDLE_TIMEOUT, IN_DAEMON, "[daemon]"},
    {"switch_after", SETTING_SWITCH_AFTER, IN_DAEMON, "[daemon]"},
    {"sharing", SETTING_SHARING, IN_DAEMON, "[daemon]"},
    {"gpus", SETTING_GPUS, IN_DAEMON, "[daemon]"},
    {"max_size", SETTING_MAX_SIZE, IN_DAEMON | IN_DEVICE, "[daemon]"},
    {"keep_free", SETTING_KEEP_FREE, IN_DEVICE, "[device gpus] or [device NAME]"},
    {"max_size", SETTING_USER_SIZE, IN_USER | IN_USER_ON_DEVICE | IN_TENANT, "[daemon]"},
    {"max_sessions", SETTING_USER_SESSIONS, IN_USER | IN_TENANT, "[users], [user NAME] or [tenant NAME]"},
    {"max_descriptors", SETTING_USER_DESCRIPTORS, IN_USER | IN_TENANT, "[users], [user NAME] or [tenant NAME]"},
    {"max_objects", SETTING_USER_OBJECTS, IN_USER | IN_TENANT, "[users], [user NAME] or [tenant NAME]"},
};

static bool is(const char *text, const char *word)
{
    return text && strcasecmp(text, word) == 0;
}

static int parse_id(const char *text, const char *kind, uint32_t *out, struct error *err)
{
    uint64_t id;

    if (parse_count(text, UINT32_MAX - 1, &id, err) != 0)
        return invalid(err, "there is no %s \"%s\" on this machine; give its name or its number", kind, text);
    *out = (uint32_t)id;
    return 0;
}

static int parse_user(const char *text, uid_t *out, struct error *err)
{
    const struct passwd *user = getpwnam(text);

    if (!user)
        return parse_id(text, "user", out, err);
    *out = user->pw_uid;
    return 0;
}

static int parse_group(const char *text, gid_t *out, struct error *err)
{
    const struct group *group = getgrnam(text);

    if (!group)
        return parse_id(text, "group", out, err);
    *out = group->gr_gid;
    return 0;
}

static int parse_reach(const char *text, struct scope *scope, struct error *err)
{
    scope->reach = is(text, "gpus") ? EVERY_GPU : ONE_DEVICE;
    return scope->reach == ONE_DEVICE ? parse_device(text, &scope->device, err) : 0;
}

static int parse_tenant(struct parser *parser, const char *name, unsigned line, struct error *err)
{
    int rc = config_mention_tenant(parser->config, name, line, &parser->tenant, err);

    if (rc == 0) {
        parser->scope.tenant = parser->tenant->id;
        parser->tenant->has_section |= parser->section == IN_TENANT;
    }
    return rc;
}

static int parse_heading(struct parser *parser, unsigned line, const char *heading, struct error *err)
{
    char copy[256], *position = NULL;
    const char *words[] = {"", "", "", "", ""}, *word;
    size_t n = 0;

    bool fits = (size_t)snprintf(copy, sizeof(copy), "%s", heading) < sizeof(copy);
    while (fits && n < ARRAY_SIZE(words) && (word = strtok_r(n ? NULL : copy, " \t\"", &position)))
        words[n++] = word;
    bool is_tenant = is(words[0], "tenant");
    size_t n_who = is(words[0], "users") ? 1 : is_tenant || is(words[0], "user") ? 2 : 0;
    bool on_device = n_who && n == n_who + 2 && is(words[n_who], "on");

    parser->scope = (struct scope){.tenant = EVERY_USER};
    parser->tenant = NULL;
    if (n == 1 && is(words[0], "daemon"))
        parser->section = IN_DAEMON;
    else if (n == 2 && is(words[0], "device"))
        parser->section = IN_DEVICE;
    else if (on_device || (n_who && n == n_who))
        parser->section = on_device ? IN_USER_ON_DEVICE : is_tenant ? IN_TENANT : IN_USER;
    else
        return invalid(err,
                       "unknown section [%.100s]; there are [daemon], [device NAME], [users], [user NAME], "
                       "[tenant NAME], [users on DEVICE], [user NAME on DEVICE] and [tenant NAME on DEVICE]",
                       heading);

    int rc = is_tenant    ? parse_tenant(parser, words[1], line, err)
             : n_who == 2 ? parse_user(words[1], &parser->scope.tenant, err)
                          : 0;
    if (rc == 0 && (on_device || parser->section == IN_DEVICE))
        rc = parse_reach(words[n - 1], &parser->scope, err);
    return rc;
}

static int on_section(void *arg, unsigned line, char *heading, struct error *err)
{
    struct parser *parser = arg;
    int rc = parse_heading(parser, line, heading, err);

    if (rc != 0 || parser->scope.reach != ONE_DEVICE)
        return rc;
    return rules_add(parser->config->rules,
                     (struct rule){.setting = SETTING_HEADING, .scope = parser->scope, .line = line}, err);
}

static int set_socket(struct config *config, struct config_tenant *tenant, const char *path, struct error *err)
{
    struct sockaddr_un address;

    if (path[0] != '/')
        return invalid(err, "\"%s\" is not an absolute path", path);
    if (tenant)
        return config_set_tenant_socket(config, tenant, path, err);
    int rc = socket_address(path, &address, err);
    if (rc != 0)
        return rc;
    config->socket = strdup(path);
    return config->socket ? 0 : error_no_heap(err);
}

static int parse_mode(const char *text, mode_t *out, struct error *err)
{
    unsigned long mode = strtoul(text, NULL, 8);

    if (text[strspn(text, "01234567")] || mode > 0777)
        return invalid(err, "\"%s\" is not a mode; write it in octal, like 0660", text);
    *out = (mode_t)mode;
    return 0;
}

static int set_gpus(struct config *config, char *list, unsigned line, struct error *err)
{
    struct rule rule = {.setting = SETTING_SERVED, .scope = {.tenant = EVERY_USER, .reach = EVERY_GPU}, .line = line};
    char *position = NULL;

    config->no_gpus = is(list, "none");
    if (config->no_gpus)
        return 0;
    if (is(list, "all"))
        return rules_add(config->rules, rule, err);

    rule.scope.reach = ONE_DEVICE;
    char *name = strtok_r(list, ", \t", &position);
    do {
        if (!name || is(name, "host") || parse_device(name, &rule.scope.device, err) != 0)
            return invalid(err, "\"%s\" is not a GPU; write all, none, or a list like cuda:0, 1, GPU-8932f937",
                           name ? name : list);
        int rc = rules_add(config->rules, rule, err);
        if (rc != 0)
            return rc;
    } while ((name = strtok_r(NULL, ", \t", &position)));
    return 0;
}

static int parse_limit(const char *value, struct rule *rule, struct error *err)
{
    if (is(value, "unlimited")) {
        rule->amount.value = UNLIMITED;
        return 0;
    }
    if (rule->setting == SETTING_MAX_SIZE || rule->setting == SETTING_USER_SIZE)
        return parse_size_limit(value, &rule->amount, err);
    return parse_count(value, INT64_MAX, &rule->amount.value, err);
}

static int apply(struct config *config, struct config_tenant *tenant, struct rule *rule, char *value, struct error *err)
{
    if (!*value)
        return invalid(err, "there is no value; give one, or remove the line for the default");
    switch (rule->setting) {
    case SETTING_SOCKET:
        return set_socket(config, tenant, value, err);
    case SETTING_SOCKET_MODE:
        return parse_mode(value, tenant ? &tenant->socket_mode : &config->socket_mode, err);
    case SETTING_SOCKET_GROUP:
        return parse_group(value, tenant ? &tenant->socket_group : &config->socket_group, err);
    case SETTING_OBSERVER:
        return parse_user(value, &config->observer, err);
    case SETTING_IDLE_TIMEOUT:
        return parse_time_ms(value, &config->idle_timeout_ms, err);
    case SETTING_SWITCH_AFTER:
        return parse_time_ms(value, &config->switch_after_ms, err);
    case SETTING_SHARING:
        return parse_sharing(value, &config->sharing, err);
    case SETTING_GPUS:
        return set_gpus(config, value, rule->line, err);
    case SETTING_KEEP_FREE:
        return parse_size_limit(value, &rule->amount, err);
    default:
        return parse_limit(value, rule, err);
    }
}

static int find_key(const char *name, enum section section, const struct key **out, struct error *err)
{
    const struct key *elsewhere = NULL;
    unsigned listed = 0;

    for (const struct key *key = keys; key < keys + ARRAY_SIZE(keys); key++) {
        if (is(name, key->name) && (key->sections & section)) {
            *out = key;
            return 0;
        }
        if (is(name, key->name))
            elsewhere = key;
    }
    if (elsewhere)
        return invalid(err, "%s belongs under %s", elsewhere->name, elsewhere->home);
    if (section == IN_NO_SECTION)
        return invalid(err, "unknown key \"%s\", before any section such as [daemon]", name);
    error_format(err, "unknown key \"%s\"; this section takes", name);
    for (size_t i = 0; i < ARRAY_SIZE(keys); i++)
        if (keys[i].sections & section)
            error_append(err, "%s %s", listed++ ? "," : "", keys[i].name);
    return error_with_status(err, GPUPOOL_E_INVALID);
}

static int on_key(void *arg, unsigned line, const char *name, char *value, struct error *err)
{
    struct parser *parser = arg;
    const struct key *key;

    int rc = find_key(name, parser->section, &key, err);
    if (rc != 0)
        return rc;
    const struct rule *earlier = rules_find(parser->config->rules, key->setting, &parser->scope);
    if (earlier)
        return invalid(err, "%s is already set on line %u; remove one of the two", key->name, earlier->line);

    struct rule rule = {.setting = key->setting, .scope = parser->scope, .line = line};
    rc = apply(parser->config, parser->tenant, &rule, value, err);
    if (rc != 0) {
        config_blame(err, key->name, 0);
        return rc;
    }
    return rules_add(parser->config->rules, rule, err);
}

int config_apply_file(struct config *config, FILE *file, const char *path, struct error *err)
{
    struct parser parser = {.config = config};

    config->rules->path = strdup(path);
    if (!config->rules->path)
        return error_no_heap(err);
    int rc = config_read(file, path, &(struct config_visitor){on_section, on_key, &parser}, err);
    return rc != 0 ? rc : config_check_tenants(config, path, err);
}
