#include <gpupool/binding.h>

#include "client/lib/session/session.h"

struct error *thread_error(void)
{
    static _Thread_local struct error error;

    return &error;
}

const char *gpupool_last_error(void)
{
    return thread_error()->text;
}

void gpupool_set_last_error(const char *text)
{
    struct error copy;

    error_format(&copy, "%s", text ? text : "");
    error_format(thread_error(), "%s", copy.text);
}

const char *gpupool_status_name(gpupool_status status)
{
#define NAME(status) [status] = #status
    static const char *const names[] = {
        NAME(GPUPOOL_OK),          NAME(GPUPOOL_E_INVALID), NAME(GPUPOOL_E_NO_DAEMON),   NAME(GPUPOOL_E_NO_DEVICE),
        NAME(GPUPOOL_E_NO_MEMORY), NAME(GPUPOOL_E_QUOTA),   NAME(GPUPOOL_E_NOT_FOUND),   NAME(GPUPOOL_E_EXISTS),
        NAME(GPUPOOL_E_DENIED),    NAME(GPUPOOL_E_TIMEOUT), NAME(GPUPOOL_E_INTERRUPTED), NAME(GPUPOOL_E_CLOSED),
        NAME(GPUPOOL_E_LIMIT),     NAME(GPUPOOL_E_FORKED),  NAME(GPUPOOL_E_DRIVER),      NAME(GPUPOOL_E_PROTOCOL),
        NAME(GPUPOOL_E_SYSTEM),    NAME(GPUPOOL_E_ASLEEP),  NAME(GPUPOOL_E_ABORTED),
    };
#undef NAME

    return (size_t)status < ARRAY_SIZE(names) ? names[status] : "GPUPOOL_E_UNKNOWN";
}
