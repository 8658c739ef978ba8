/* A growth is one new node being made by its device's worker. Its bytes count against cap and quota from the start. */
#pragma once

#include "daemon/core/node.h"

struct growth;

/* From the event loop, unless cancelled: a reference to the node, or NULL and the reason. */
typedef void growth_done(void *arg, struct node *node, const struct error *err);

/* The spec's id is ignored. The node counts for `budget`, which may be NULL. NULL if out of heap. */
struct growth *growth_start(const struct node_spec *spec, struct budget *budget, bool sealable, growth_done *done,
                            void *arg);
void growth_cancel(struct growth *growth); /* accepts NULL */
