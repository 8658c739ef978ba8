#include "client/ctl/tenants.h"

#include <grp.h>
#include <pthread.h>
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
static pthread_mutex_t known_lock = PTHREAD_MUTEX_INITIALIZER; /* also around getpwuid() */
static _Thread_local const struct invocation *asker;

int tenants_list(struct invocation *ctl, struct call *call, struct error *err)
{
    int rc = ctl_connect(ctl, err);

    return rc != 0 ? rc : tenants_fetch(ctl->pool, 0, call, err);
}

void tenants_ask_through(const struct invocation *ctl)
{
    asker = ctl;
}

static struct text name_or_number(const char *name, unsigned id)
{
    struct text text;

    if (!name || !*name || (size_t)snprintf(text.chars, sizeof(text.chars), "%s", name) >= sizeof(text.chars))
        snprintf(text.chars, sizeof(text.chars), "%u", id);
    return text;
}

static bool recall_name(uid_t uid, struct text *out)
{
    pthread_mutex_lock(&known_lock);
    const struct known_name *known = map_get(&known_users, uid, struct known_name, link);
    if (known)
        *out = known->name;
    pthread_mutex_unlock(&known_lock);
    return known != NULL;
}

static void remember_name(uid_t uid, struct text name)
{
    struct known_name *known = must(malloc(sizeof(*known)));

    known->name = name;
    pthread_mutex_lock(&known_lock);
    map_insert(&known_users, &known->link, uid);
    pthread_mutex_unlock(&known_lock);
}

static struct text login_text(uid_t uid)
{
    pthread_mutex_lock(&known_lock);
    const struct passwd *user = getpwuid(uid);
    struct text login = name_or_number(user ? user->pw_name : NULL, uid);
    pthread_mutex_unlock(&known_lock);
    return login;
}

static int ask_for_name(gpupool *pool, uid_t uid, struct text *out)
{
    char tenant[GPUPOOL_MAX_TENANT_NAME + 1];
    struct error ignored;
    tenant_id namesake = 0;

    int rc = tenant_find_name(pool, uid, tenant, &ignored);
    *out = *tenant ? name_or_number(tenant, uid) : login_text(uid);
    if (rc == 0 && !*tenant)
        rc = tenant_find_id(pool, out->chars, &namesake, &ignored);
    if (namesake != 0)
        *out = name_or_number(NULL, uid);
    return rc;
}

struct text user_text(uid_t uid)
{
    struct text name;

    if (recall_name(uid, &name))
        return name;
    if (!asker || !asker->pool)
        return login_text(uid);
    if (ask_for_name(asker->pool, uid, &name) == 0)
        remember_name(uid, name);
    else
        asker = NULL; /* each row of a listing would wait for the daemon anew */
    return name;
}

struct text group_text(gid_t gid)
{
    const struct group *group = getgrgid(gid);

    return !group && tenant_may_be_named(gid) ? user_text(gid) : name_or_number(group ? group->gr_name : NULL, gid);
}
