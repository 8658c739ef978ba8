/* The Container Device Interface file, which says what a container gets for each device that it names. */
#pragma once

#include "client/ctl/cdi/tools.h"
#include "client/ctl/command.h"
#include "client/ctl/output.h"

#define CDI_KIND "gpupool.io/tenant"

/* Ends the name of a tenant's second device, which also makes the container a job. No tenant's name has a dot. */
#define LIMITED_SUFFIX ".limited"

int spec_make(const struct tools *tools, const Wire__Tenants *tenants, json_t **out, struct error *err);
