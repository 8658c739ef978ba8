#include "daemon/server/access.h"

int access_init(struct access *out, const struct peer *peer, bool has_group, uint32_t group, uint32_t mode,
                struct error *err)
{
    if (mode > 0777)
        return error_set(err, GPUPOOL_E_INVALID, "mode 0%o has bits beyond 0777; a mode is octal, such as 0640", mode);
    if (has_group && !peer->admin && !peer_in_group(peer, group))
        return error_set(err, GPUPOOL_E_DENIED, "uid %u is not a member of group %u; name one of its own groups",
                         peer->uid, group);
    *out = (struct access){
        .owner = peer->uid,
        .group = has_group ? group : peer->gid,
        .mode = mode ? mode : ACCESS_DEFAULT_MODE,
    };
    return 0;
}

bool access_allows(const struct access *access, const struct peer *peer, unsigned rights)
{
    if (peer->admin || peer->uid == access->owner)
        return true;

    unsigned granted = peer_in_group(peer, access->group) ? access->mode >> 3 : access->mode;
    /* It may be in the group after all, and a mode can give the group less than it gives to others. */
    if (peer->groups_unknown)
        granted &= access->mode >> 3;
    return (granted & rights) == rights;
}

int access_check(const struct access *access, const struct peer *peer, unsigned rights, const char *verb,
                 const char *kind, const char *name, struct error *err)
{
    if (access_allows(access, peer, rights))
        return 0;
    return error_set(err, GPUPOOL_E_DENIED,
                     "uid %u may not %s %s '~%u/%s', which has group %u and mode %04o; its owner can create it with "
                     "another group or mode",
                     peer->uid, verb, kind, access->owner, name, access->group, access->mode);
}
