#include "client/lib/session/tenant.h"

#include <stdio.h>
#include <string.h>

#include "client/lib/session/session.h"

int tenants_fetch(gpupool *pool, tenant_id id, struct call *call, struct error *err)
{
    *call = (struct call){CALL_INIT, .expect = WIRE__REPLY__BODY_TENANTS};
    call->request.body_case = WIRE__REQUEST__BODY_TENANTS;
    call->request.tenants = id;
    return rpc_call(pool, call, err);
}

int tenant_find_name(gpupool *pool, tenant_id id, char out[GPUPOOL_MAX_TENANT_NAME + 1], struct error *err)
{
    struct call call;

    *out = '\0';
    if (!tenant_may_be_named(id))
        return 0;
    int rc = tenants_fetch(pool, id, &call, err);
    if (rc != 0)
        return rc;
    const Wire__Tenants *found = call.reply->tenants;
    if (found->n_tenants > 0 && tenant_name_is_valid(found->tenants[0]->name))
        snprintf(out, GPUPOOL_MAX_TENANT_NAME + 1, "%s", found->tenants[0]->name);
    call_end(&call);
    return 0;
}

int tenant_find_id(gpupool *pool, const char *name, tenant_id *out, struct error *err)
{
    char found[GPUPOOL_MAX_TENANT_NAME + 1];

    *out = 0;
    if (!tenant_name_is_valid(name))
        return 0;
    int rc = tenant_find_name(pool, tenant_id_of_name(name), found, err);
    if (rc == 0 && strcmp(found, name) == 0)
        *out = tenant_id_of_name(name);
    return rc;
}

gpupool_status gpupool_tenant(gpupool *pool, uint32_t *id)
{
    int rc = context_check(pool, thread_error());

    if (rc == 0 && !id)
        rc = error_set(thread_error(), GPUPOOL_E_INVALID, "gpupool_tenant() was given no place for the id");
    if (rc == 0)
        *id = rpc_session(pool).uid;
    return rc;
}

gpupool_status gpupool_tenant_name(gpupool *pool, uint32_t id, char name[GPUPOOL_MAX_TENANT_NAME + 1])
{
    int rc = context_check(pool, thread_error());

    if (rc == 0 && !name)
        rc = error_set(thread_error(), GPUPOOL_E_INVALID, "gpupool_tenant_name() was given no place for the name");
    return rc != 0 ? rc : tenant_find_name(pool, id, name, thread_error());
}
