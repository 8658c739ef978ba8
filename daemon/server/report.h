/* Statistics and lists of clients. Whoever is no administrator sees the devices' totals, and only their own user. */
#pragma once

#include "daemon/server/server.h"

int report_handle_stats(struct request *request, struct error *err);
int report_handle_clients(struct request *request, struct error *err);

/* The other sessions that `viewer` may see, the oldest first. They borrow from the sessions. NULL if out of heap. */
Wire__Client **report_clients(const struct session *viewer, bool only_silent, size_t *count);
void report_free_clients(Wire__Client **clients, size_t count); /* accepts NULL */
