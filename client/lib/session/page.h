/* Pages that this process makes and shares with the daemon; see proto/page.h. */
#pragma once

#include "common/base.h"
#include "common/error.h"

/* All zero, with a tracked descriptor. After a failure it is NULL, and *fd is -1. */
void *page_new(const char *name, size_t size, int *fd, struct error *err);
void page_free(void *page, size_t size, int fd); /* accepts NULL */
