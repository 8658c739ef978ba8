/* Removing a queue that nobody has open. */
#include "client/lib/channel/party.h"

gpupool_status gpupool_channel_remove(gpupool *pool, const char *name)
{
    struct error *err = thread_error();
    /* Sent again after a restart, it could remove cells that were sent in between. */
    struct call call = {CALL_INIT, .once = true};
    Wire__ChannelName wire;

    int rc = context_check(pool, err);
    if (rc == 0)
        rc = channel_name_to_wire(pool, name, &wire, err);
    if (rc == 0)
        rc = channel_call(pool, &call, &CHANNEL_REQUEST(REMOVE, .remove = &wire), err);
    if (rc == 0)
        call_end(&call);
    return rc;
}
