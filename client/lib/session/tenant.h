/* Asks the daemon about named tenants. */
#pragma once

#include "client/lib/session/rpc.h"
#include "proto/tenant_name.h"

/* The named tenant with this id, if there is one; or with 0, all that we may know of. Read call->reply->tenants. */
int tenants_fetch(gpupool *pool, tenant_id id, struct call *call, struct error *err);

/* Gives "" if the id is a uid. */
int tenant_find_name(gpupool *pool, tenant_id id, char out[GPUPOOL_MAX_TENANT_NAME + 1], struct error *err);

/* Gives 0 if no tenant has that name. */
int tenant_find_id(gpupool *pool, const char *name, tenant_id *out, struct error *err);
