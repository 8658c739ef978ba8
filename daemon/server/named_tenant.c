#include "daemon/server/named_tenant.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "daemon/core/closer.h"
#include "daemon/log.h"
#include "daemon/server/listener.h"
#include "daemon/server/record.h"
#include "daemon/server/reply.h"
#include "daemon/server/tenant_socket.h"

struct named_tenant {
    struct map_link link; /* in server->named_tenants; its key is the tenant's id */
    struct server *server;
    struct tenant *tenant;
    struct tenant_socket socket;
    struct listener *listener;
    bool is_stored; /* the socket is in the ledger */
    ledger_slot slot;
    struct error trouble; /* why it has no listener, though the config has it */
};

static int get(struct server *server, const char *name, struct named_tenant **out, struct error *err)
{
    struct tenant *tenant;

    int rc = tenant_get(server->core, tenant_id_of_name(name), &tenant, err);
    if (rc != 0)
        return rc;
    struct named_tenant *named = map_get(&server->named_tenants, tenant->id, struct named_tenant, link);
    if (!named) {
        if (!(named = malloc(sizeof(*named))))
            return error_no_heap(err);
        *named = (struct named_tenant){.server = server, .tenant = tenant, .socket = {TENANT_SOCKET_INIT}};
        snprintf(tenant->name, sizeof(tenant->name), "%s", name);
        map_insert(&server->named_tenants, &named->link, tenant->id);
    }
    *out = named;
    return 0;
}

/* ---- The restart record ---- */

static int save(struct named_tenant *named, struct error *err)
{
    struct core *core = named->server->core;
    Wire__TenantRecord saved = WIRE__TENANT_RECORD__INIT;
    Wire__Record record = WIRE__RECORD__INIT;

    saved.name = named->tenant->name;
    saved.socket = named->socket.path;
    saved.inode = named->socket.inode;
    record.body_case = WIRE__RECORD__BODY_NAMED_TENANT;
    record.named_tenant = &saved;

    /* Without its socket in the store, the next run makes a new one, and clients only have to try again. */
    if (ledger_store_fd(core->ledger, ledger_socket_key(named->tenant->id), named->socket.fd, err) != 0)
        log_warning("the socket of tenant %s will be closed during a restart: %s", saved.name, err->text);
    else
        named->is_stored = ledger_capacity(core->ledger) > 0;
    return record_write(core, &named->slot, &record, err);
}

bool named_tenant_restore(struct server *server, const Wire__TenantRecord *record, ledger_slot slot)
{
    struct named_tenant *named;
    struct error ignored;

    if (!tenant_name_is_valid(record->name) || get(server, record->name, &named, &ignored) != 0 || named->slot)
        return false;
    named->slot = slot;
    snprintf(named->socket.path, sizeof(named->socket.path), "%s", record->socket);
    named->socket.inode = record->inode;
    named->socket.fd = ledger_take_fd(server->core->ledger, ledger_socket_key(named->tenant->id));
    named->is_stored = named->socket.fd >= 0;
    return true;
}

/* ---- Sockets ---- */

static void stop_listening(struct named_tenant *named)
{
    listener_free(named->listener);
    named->listener = NULL;
    /* Connections that were never accepted may hold descriptors too. */
    closer_close(named->tenant->id, named->socket.fd);
    named->socket.fd = -1;
}

static void drop_socket(struct named_tenant *named)
{
    tenant_socket_unlink(&named->socket);
    ledger_drop_fd(named->server->core->ledger, ledger_socket_key(named->tenant->id));
    named->is_stored = false;
    stop_listening(named);
}

static void give_up_place(struct named_tenant *named)
{
    drop_socket(named);
    tenant_socket_unlock(&named->socket);
    named->socket = (struct tenant_socket){TENANT_SOCKET_INIT};
}

/* By default it lies beside the daemon's own socket, which systemd may have chosen. */
static int choose_path(const struct server *server, const struct config_tenant *wanted, char out[TENANT_SOCKET_SIZE],
                       struct error *err)
{
    struct sockaddr_un own = {0};

    memcpy(out, wanted->socket, TENANT_SOCKET_SIZE);
    if (*out)
        return 0;
    getsockname(listener_fd(server->listener), (struct sockaddr *)&own, &(socklen_t){sizeof(own) - 1});
    const char *slash = strrchr(own.sun_path, '/');
    if (snprintf(out, TENANT_SOCKET_SIZE, "%.*s%s/gpupool.sock", slash ? (int)(slash + 1 - own.sun_path) : 0,
                 own.sun_path, wanted->name) >= TENANT_SOCKET_SIZE)
        return error_set(err, GPUPOOL_E_LIMIT, "a path beside the daemon's own socket would be too long; set `socket`");
    return 0;
}

static int open_socket(struct named_tenant *named, const struct config_tenant *wanted, struct error *err)
{
    int rc = choose_path(named->server, wanted, named->socket.path, err);

    if (rc == 0)
        rc = tenant_socket_prepare(&named->socket, wanted, err);
    if (rc == 0 && !tenant_socket_is_reachable(&named->socket)) {
        drop_socket(named);
        rc = tenant_socket_listen(&named->socket, err);
    }
    if (rc != 0 || named->listener)
        return rc;
    rc = save(named, err);
    if (rc == 0)
        rc = listener_new(named->server, named->socket.fd, named->tenant, &named->listener, err);
    if (rc == 0)
        log_info("tenant %s is served on %s", wanted->name, named->socket.path);
    return rc;
}

static void serve(struct named_tenant *named, const struct config_tenant *wanted)
{
    struct error *err = &named->trouble;

    int rc = strcmp(named->tenant->name, wanted->name) == 0
                 ? open_socket(named, wanted, err)
                 : error_set(err, GPUPOOL_E_EXISTS,
                             "its name happens to give the id of the former tenant %s; change it", named->tenant->name);
    if (rc == 0) {
        *err = (struct error){0};
        return;
    }
    /* Also if it had one: the access to that may be wider than the config now allows. */
    give_up_place(named);
    log_error("tenant %s has no socket until this is mended and the config reloaded: %s", wanted->name, err->text);
}

static void see_off(struct named_tenant *named)
{
    struct tenant *tenant = named->tenant;

    if (named->socket.fd >= 0 && tenant_is_active(tenant))
        log_warning("tenant %s has left the config, and gets no more memory. It keeps what it has until it returns, or "
                    "until its programs end and `gpupoolctl rm` removes its bundles",
                    tenant->name);
    else if (named->socket.fd >= 0)
        log_info("tenant %s has left the config", tenant->name);
    give_up_place(named);
    if (!tenant_is_active(tenant))
        ledger_erase(named->server->core->ledger, &named->slot);
}

int named_tenants_serve(struct server *server, struct error *err)
{
    const struct config *config = server->core->config;

    /* All that leave or move go first, as another may want their path. */
    map_for_each(struct named_tenant, named, &server->named_tenants, link) {
        const struct config_tenant *wanted = config_find_tenant(config, named->tenant->id);
        char path[TENANT_SOCKET_SIZE];

        named->trouble = (struct error){0};
        if (!wanted)
            see_off(named);
        else if (choose_path(server, wanted, path, err) != 0 || strcmp(path, named->socket.path) != 0)
            give_up_place(named);
    }
    /* After a restart no path is locked yet. If two want one, it stays with the tenant whose containers have it. */
    map_for_each(struct named_tenant, named, &server->named_tenants, link)
        if (named->socket.fd >= 0)
            serve(named, config_find_tenant(config, named->tenant->id));
    for (size_t i = 0; i < config->n_tenants; i++) {
        struct named_tenant *named;

        int rc = get(server, config->tenants[i].name, &named, err);
        if (rc != 0)
            return rc;
        if (!named->listener && !*named->trouble.text)
            serve(named, &config->tenants[i]);
    }
    return 0;
}

void named_tenants_free(struct server *server)
{
    map_for_each(struct named_tenant, named, &server->named_tenants, link) {
        if (!named->is_stored)
            tenant_socket_unlink(&named->socket);
        stop_listening(named);
        tenant_socket_unlock(&named->socket);
        free(named);
    }
    map_clear(&server->named_tenants);
}

/* ---- Listing ---- */

static size_t describe_all(const struct session *viewer, struct server *server, Wire__Tenant **out)
{
    const struct config *config = server->core->config;
    size_t count = 0;

    for (size_t i = 0; i < config->n_tenants; i++) {
        struct named_tenant *named = map_get(&server->named_tenants, config->tenants[i].id, struct named_tenant, link);
        if (!named || (tenant_is_named(viewer->tenant) && viewer->tenant != named->tenant))
            continue;
        Wire__Tenant *described = out[count++];
        described->id = named->tenant->id;
        described->name = (char *)config->tenants[i].name;
        described->socket = named->socket.path;
        described->mount = named->listener ? tenant_socket_mount(&named->socket) : NULL;
        described->unavailable =
            named->listener && !described->mount ? "its folder is gone; reload the config" : named->trouble.text;
    }
    return count;
}

int named_tenants_handle_list(struct request *request, struct error *err)
{
    struct core *core = request->server->core;
    tenant_id id = request->message->tenants;
    struct tenant *tenant = tenant_find(core, id);
    Wire__Tenants list = WIRE__TENANTS__INIT;
    struct reply reply = {REPLY_INIT};

    list.tenants = (Wire__Tenant **)repeated_new(id ? 1 : core->config->n_tenants, &wire__tenant__descriptor);
    if (!list.tenants)
        return error_no_heap(err);
    if (id == 0) {
        list.n_tenants = describe_all(request->session, request->server, list.tenants);
    } else if (tenant && tenant_is_named(tenant)) {
        list.tenants[list.n_tenants++]->id = id;
        list.tenants[0]->name = tenant->name;
    }
    reply.message.body_case = WIRE__REPLY__BODY_TENANTS;
    reply.message.tenants = &list;
    reply_send(request->session, request->message->id, &reply);

    for (size_t i = 0; id == 0 && i < list.n_tenants; i++)
        free(list.tenants[i]->mount);
    free((void *)list.tenants);
    return 0;
}
