/*
 * An intake reads a client's socket so that the event loop never closes a descriptor that the client sent.
 *
 * A plain read could: the kernel drops the descriptors that do not fit into the reader's buffer or file table, and the
 * reader waits for that. So an intake peeks, which gives it copies and drops nothing, and then skips what it has seen.
 * If it could not get a copy of each descriptor, it leaves the skipping to the closer.
 */
#pragma once

#include "daemon/core/closer.h"
#include "proto/link.h"

struct intake {
    tenant_id user;
    struct skip *skip; /* NULL unless the closer is skipping */
    struct glimpse seen;
};

/* Prepares a socket that has just been accepted. */
void intake_init(struct intake *intake, tenant_id user, int socket);

/* As link_receive(). LINK_PACED means that the closer has to get on first, so ask again after a while. */
enum link_result intake_receive(struct intake *intake, struct link *link, struct error *err);

/* Hands descriptors that were received to the closer. Some may be -1. */
void intake_close_fds(const struct intake *intake, const int *fds, unsigned n);

/* As link_close(). */
void intake_close_link(struct intake *intake, struct link *link);
