/* The file of a hub or a board, mapped into this process. A forked child does not inherit it. */
#pragma once

#include "client/lib/session/rpc.h"

/* All zero is none. */
struct shared {
    void *base;
    size_t mapped;
    char *annex; /* NULL if the file has none. Zeros follow it, so a string in it ends whatever a peer writes. */
};

/* Maps a descriptor of the reply's. */
int shared_map(struct shared *out, const struct call *call, unsigned fd_index, size_t size, size_t annex_size,
               struct error *err);
void shared_unmap(struct shared *shared);

/* Before the first write to a part of an annex. False, with errno, if a write there would raise SIGBUS. */
bool shared_back(char *from, size_t size);
