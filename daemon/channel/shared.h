/* Memory that the daemon makes for a channel's parties and maps itself: a hub or a board. It is kept in the ledger. */
#pragma once

#include "daemon/core/ledger.h"

/* All zero is none. */
struct shared {
    void *base;
    size_t size;
    uint64_t key;
    int fd;
};

/* Zero, backed, and sealed against resizing, so that no peer can make an access to it fault. See channel_annex.h. */
int shared_create(struct shared *out, struct ledger *ledger, uint64_t key, size_t size, size_t annex_size,
                  struct error *err);

/* What an earlier run stored under the key, if that has at least this size. */
bool shared_restore(struct shared *out, struct ledger *ledger, uint64_t key, size_t size);

void shared_destroy(struct shared *shared, struct ledger *ledger);
