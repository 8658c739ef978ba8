/* Bundles as the protocol describes them: the replies and events. */
#pragma once

#include "daemon/bundle/holder.h"
#include "daemon/server/server.h"

/* These are the registry's hooks. */
void describe_grant(struct holder *holder, uint64_t request, bool memory, bool catalog);
void describe_catalog(struct session *session, uint64_t request, struct bundle *bundle);
void describe_answer(struct session *session, uint64_t request, const struct error *err);
void describe_tell(struct holder *reader);
void describe_nodes(struct session *session, uint64_t request, uint64_t *ids, size_t n);
void describe_ask(struct session *session);

/* Replies with the reader's node. */
void describe_memory(struct holder *reader, uint64_t request);

/* Replies with what the asker may see of one title, or of all if `only` is NULL. */
int describe_listing(struct registry *registry, const struct title *only, const struct request *request,
                     struct error *err);

/* Replies with what has become of the name of each bundle that the asker has open. */
int describe_news(const struct request *request, struct error *err);
