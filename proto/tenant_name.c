#include "proto/tenant_name.h"

#include <gpupool/context.h>
#include <string.h>

#include "common/text.h"

bool tenant_name_is_valid(const char *name)
{
    size_t length = strspn(name, "abcdefghijklmnopqrstuvwxyz0123456789-_");

    return name[0] >= 'a' && name[0] <= 'z' && name[length] == '\0' && length <= GPUPOOL_MAX_TENANT_NAME &&
           !strchr("-_", name[length - 1]);
}

tenant_id tenant_id_of_name(const char *name)
{
    return (UINT32_C(1) << 31) + (tenant_id)(text_hash(name) % INT32_MAX);
}
