/* The named tenants of a config, while its file is read. */
#pragma once

#include "daemon/config/config.h"

/* For a heading that names it. *out is valid until the next call. */
int config_mention_tenant(struct config *config, const char *name, unsigned line, struct config_tenant **out,
                          struct error *err);

int config_set_tenant_socket(struct config *config, struct config_tenant *tenant, const char *path, struct error *err);

/* At the end of the file. */
int config_check_tenants(const struct config *config, const char *path, struct error *err);
