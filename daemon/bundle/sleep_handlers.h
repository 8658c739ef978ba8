/* Decodes and checks the requests of readers that sleep. */
#pragma once

#include "daemon/server/server.h"

int handle_watch(struct request *request, const Wire__BundleWatch *watch, struct error *err);
int handle_unmapped(struct request *request, uint64_t id);
int handle_wake(struct request *request, const Wire__BundleWake *wake, struct error *err);
int handle_map(struct request *request, uint64_t id, struct error *err);
int handle_filled(struct request *request, uint64_t wake, struct error *err);
