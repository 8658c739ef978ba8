#include "client/ctl/tenants.h"

#include <grp.h>
#include <pwd.h>

#include "client/ctl/output.h"
#include "client/lib/session/tenant.h"
#include "common/map.h"

/* A lookup may go over the network, and a listing asks for the same name many times. */
struct known_name {
    struct map_link link;
    struct text name;
};

static struct map known_users;
static const char *daemon_socket;

int tenants_list(struct invocation *ctl, struct call *call, struct error *err)
{
    int rc = ctl_connect(ctl, err);

    return rc != 0 ? rc : tenants_fetch(ctl->pool, 0, call, err);
}

void tenants_use_socket(const char *socket)
{
    daemon_socket = socket;
}

static struct text name_or_number(const char *name, unsigned id)
{
    struct text text;

    if (!name || !*name || (size_t)snprintf(text.chars, sizeof(text.chars), "%s", name) >= sizeof(text.chars))
        snprintf(text.chars, sizeof(text.chars), "%u", id);
    return text;
}

/* It has a connection of its own, as the command's may have ended by the time that it prints. */
static int look_up_user(uid_t uid, struct text *out)
{
    char tenant[GPUPOOL_MAX_TENANT_NAME + 1] = "";
    struct invocation asker = {.socket = daemon_socket};
    struct error ignored;
    int rc = 0;

    if (tenant_may_be_named(uid) && daemon_socket && (rc = ctl_connect(&asker, &ignored)) == 0) {
        rc = tenant_find_name(asker.pool, uid, tenant, &ignored);
        gpupool_disconnect(asker.pool);
    }
    const struct passwd *user = *tenant ? NULL : getpwuid(uid);
    *out = name_or_number(user ? user->pw_name : tenant, uid);
    return rc;
}

struct text user_text(uid_t uid)
{
    struct known_name *known = map_get(&known_users, uid, struct known_name, link);
    struct text name;

    if (known)
        return known->name;
    if (look_up_user(uid, &name) == 0) {
        known = must(malloc(sizeof(*known)));
        known->name = name;
        map_insert(&known_users, &known->link, uid);
    }
    return name;
}

struct text group_text(gid_t gid)
{
    const struct group *group = getgrgid(gid);

    return !group && tenant_may_be_named(gid) ? user_text(gid) : name_or_number(group ? group->gr_name : NULL, gid);
}

struct text owner_text(gpupool *pool, uid_t uid)
{
    struct text name = user_text(uid);
    struct error ignored;
    tenant_id tenant;

    if (tenant_find_id(pool, name.chars, &tenant, &ignored) != 0 || (tenant != 0 && tenant != uid))
        return name_or_number(NULL, uid);
    return name;
}
