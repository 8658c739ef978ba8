#include "client/lib/session/name.h"

#include <errno.h>
#include <grp.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>

#include "client/lib/session/tenant.h"
#include "common/text.h"
#include "proto/object_name.h"
#include "proto/protocol.h"

static bool parse_id(const char *text, uint32_t *out)
{
    size_t digits = strspn(text, "0123456789");

    if (digits == 0 || text[digits] != '\0')
        return false;

    unsigned long long id = strtoull(text, NULL, 10);
    *out = (uint32_t)id;
    return id < UINT32_MAX;
}

/* These two return 0, ERANGE if the buffer is short, or another errno. */
static int find_user(const char *text, char *buffer, size_t size, uint32_t *out)
{
    struct passwd entry, *found;
    int rc = getpwnam_r(text, &entry, buffer, size, &found);

    if (!found)
        return rc ? rc : ENOENT;
    *out = entry.pw_uid;
    return 0;
}

static int find_group(const char *text, char *buffer, size_t size, uint32_t *out)
{
    struct group entry, *found;
    int rc = getgrnam_r(text, &entry, buffer, size, &found);

    if (!found)
        return rc ? rc : ENOENT;
    *out = entry.gr_gid;
    return 0;
}

/* A tenant goes before a user or a group of the same name, which in a container would mean nothing to the daemon. */
static int resolve(gpupool *pool, const char *what, int (*find)(const char *, char *, size_t, uint32_t *),
                   const char *text, uint32_t *out, struct error *err)
{
    char printable[PROTOCOL_MAX_TEXT + 1];

    if (parse_id(text, out))
        return 0;
    int rc = tenant_find_id(pool, text, out, err);
    if (rc != 0 || *out != 0)
        return rc;

    rc = ERANGE;
    /* A group's entry lists all its members, so it has no bound. */
    for (size_t size = 4096; rc == ERANGE; size *= 4) {
        char *buffer = malloc(size);
        if (!buffer)
            return error_no_heap(err);
        rc = find(text, buffer, size, out);
        free(buffer);
    }
    if (rc == 0)
        return 0;
    text_printable(printable, sizeof(printable), text);
    if (rc == ENOENT)
        return error_set(err, GPUPOOL_E_INVALID,
                         "there is no %s '%s' here, and no such tenant; give its name or its number", what, printable);
    errno = rc;
    return error_errno(err, "cannot look up %s '%s'", what, printable);
}

static int parse_owner(gpupool *pool, const char *kind, const char *given, struct name *name, struct error *err)
{
    char user[PROTOCOL_MAX_TEXT + 1];
    const char *slash = strchr(given, '/');

    if (!slash || slash - given > PROTOCOL_MAX_TEXT)
        return error_set(err, GPUPOOL_E_INVALID, "another user's %s is written ~USER/NAME, unlike '%s'", kind,
                         text_printable(user, sizeof(user), given));

    size_t length = (size_t)(slash - given) - 1;
    memcpy(user, given + 1, length);
    user[length] = '\0';
    name->text = slash + 1;
    name->has_owner = length > 0;
    return name->has_owner ? resolve(pool, "user", find_user, user, &name->owner, err) : 0;
}

int name_parse(gpupool *pool, const char *kind, const char *given, struct name *out, struct error *err)
{
    struct name name = {.text = given};
    int rc = given && given[0] == '~' ? parse_owner(pool, kind, given, &name, err) : 0;

    if (rc == 0)
        rc = name_check(kind, name.text, err);
    if (rc == 0)
        *out = name;
    return rc;
}

int group_parse(gpupool *pool, const char *given, uint32_t *out, struct error *err)
{
    return resolve(pool, "group", find_group, given, out, err);
}
