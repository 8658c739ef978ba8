/* A draft is a bundle from its creation to its commit. Its one holder is its author. */
#pragma once

#include "daemon/bundle/holder.h"

/* The caller gives it its author. */
int draft_new(struct title *title, const struct bundle_settings *settings, struct bundle **out, struct error *err);

/* On success these two have answered the request, or will. */
int draft_allocate(struct holder *author, uint64_t request, uint64_t size, uint64_t n_blocks, int64_t timeout_ms,
                   struct error *err);

/* Sets *catalog to -1 if it keeps the descriptor. */
int draft_commit(struct holder *author, uint64_t request, int *catalog, struct error *err);

/* Ends the request in progress, if there is one. */
void draft_cancel(struct bundle *draft);

/* Sets GPUPOOL_E_EXISTS. */
int draft_name_taken(const struct title *title, struct error *err);
