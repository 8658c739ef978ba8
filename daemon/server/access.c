#include "daemon/server/access.h"

int access_init(struct access *out, const struct session *session, bool has_group, uint32_t group, uint32_t mode,
                struct error *err)
{
    const struct tenant *guest = tenant_find(session->core, group);
    const struct peer *peer = &session->peer;

    if (mode > 0777)
        return error_set(err, GPUPOOL_E_INVALID, "mode 0%o has bits beyond 0777; a mode is octal, such as 0640", mode);
    if (has_group && !peer->admin && !peer_in_group(peer, group) && !(guest && tenant_is_named(guest)))
        return error_set(err, GPUPOOL_E_DENIED,
                         "%s is not a member of group %u; name one of its own groups, or a tenant",
                         tenant_text(session->core, peer->tenant).chars, group);
    *out = (struct access){
        .owner = peer->tenant,
        .group = has_group ? group : peer->gid,
        .mode = mode ? mode : ACCESS_DEFAULT_MODE,
    };
    return 0;
}

bool access_allows(const struct access *access, const struct peer *peer, unsigned rights)
{
    if (peer->admin || peer->tenant == access->owner)
        return true;

    unsigned granted = peer_in_group(peer, access->group) ? access->mode >> 3 : access->mode;
    /* It may be in the group after all, and a mode can give the group less than it gives to others. */
    if (peer->groups_unknown)
        granted &= access->mode >> 3;
    return (granted & rights) == rights;
}

int access_check(const struct core *core, const struct access *access, const struct peer *peer, unsigned rights,
                 const char *verb, const char *kind, const char *name, struct error *err)
{
    if (access_allows(access, peer, rights))
        return 0;
    return error_set(err, GPUPOOL_E_DENIED,
                     "%s may not %s %s '~%s/%s', which has group %s and mode %04o; its owner can create it with "
                     "another group or mode",
                     tenant_text(core, peer->tenant).chars, verb, kind, tenant_word(core, access->owner).chars, name,
                     tenant_word(core, access->group).chars, access->mode);
}
