/* Pages that clients make and share with the daemon. The client can write all of one, at any time. */
#pragma once

#include "common/base.h"
#include "common/error.h"

/* Borrows the descriptor. NULL after a failure. */
void *page_map(int fd, size_t size, struct error *err);
