#include "daemon/config/tenants.h"

#include <stdlib.h>
#include <string.h>

#include "daemon/config/reader.h"

enum {
    MAX_TENANTS = 1024
};

const struct config_tenant *config_find_tenant(const struct config *config, tenant_id id)
{
    for (size_t i = 0; i < config->n_tenants; i++)
        if (config->tenants[i].id == id)
            return &config->tenants[i];
    return NULL;
}

static int add(struct config *config, const char *name, unsigned line, struct config_tenant **out, struct error *err)
{
    if (config->n_tenants == MAX_TENANTS)
        return error_set(err, GPUPOOL_E_INVALID, "the file has more than %d tenants", MAX_TENANTS);
    struct config_tenant *tenants = reallocarray(config->tenants, config->n_tenants + 1, sizeof(*tenants));
    if (!tenants)
        return error_no_heap(err);
    config->tenants = tenants;

    struct config_tenant *tenant = &tenants[config->n_tenants++];
    *tenant = (struct config_tenant){
        .id = tenant_id_of_name(name), .socket_mode = 0600, .socket_group = (gid_t)-1, .line = line};
    snprintf(tenant->name, sizeof(tenant->name), "%s", name);
    *out = tenant;
    return 0;
}

int config_mention_tenant(struct config *config, const char *name, unsigned line, struct config_tenant **out,
                          struct error *err)
{
    if (!tenant_name_is_valid(name))
        return error_set(err, GPUPOOL_E_INVALID,
                         "\"%.100s\" cannot be a tenant's name; use up to %d of a-z, 0-9, - and _, with a letter first "
                         "and a letter or digit last",
                         name, GPUPOOL_MAX_TENANT_NAME);
    *out = (struct config_tenant *)config_find_tenant(config, tenant_id_of_name(name));
    if (!*out)
        return add(config, name, line, out, err);
    if (strcmp((*out)->name, name) != 0)
        return error_set(err, GPUPOOL_E_INVALID, "the names %s and %s happen to give the same id; change one of them",
                         (*out)->name, name);
    return 0;
}

int config_set_tenant_socket(struct config *config, struct config_tenant *tenant, const char *path, struct error *err)
{
    if (strlen(path) >= sizeof(tenant->socket))
        return error_set(err, GPUPOOL_E_INVALID, "the path has %zu bytes, and a tenant's socket may have %zu",
                         strlen(path), sizeof(tenant->socket) - 1);
    if (path[strlen(path) - 1] == '/')
        return error_set(err, GPUPOOL_E_INVALID, "\"%s\" is a folder; add the socket's name, such as gpupool.sock",
                         path);
    for (size_t i = 0; i < config->n_tenants; i++)
        if (strcmp(config->tenants[i].socket, path) == 0)
            return error_set(err, GPUPOOL_E_INVALID, "tenant %s has this socket already; each needs its own",
                             config->tenants[i].name);
    snprintf(tenant->socket, sizeof(tenant->socket), "%s", path);
    return 0;
}

/* Otherwise a typo in a heading would make a new tenant, and leave the intended one without its limit. */
int config_check_tenants(const struct config *config, const char *path, struct error *err)
{
    for (size_t i = 0; i < config->n_tenants; i++) {
        const struct config_tenant *tenant = &config->tenants[i];
        if (tenant->has_section)
            continue;
        error_format(err, "there is no section [tenant %s]; add it, or mend the name", tenant->name);
        config_blame(err, path, tenant->line);
        return error_with_status(err, GPUPOOL_E_INVALID);
    }
    return 0;
}
