#include "daemon/passed_fds.h"

#include <errno.h>
#include <stdlib.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

int passed_fds_receive(struct passed_fds *passed, struct error *err)
{
    int count = sd_listen_fds_with_names(1, &passed->names);

    if (count < 0) {
        errno = -count;
        return error_errno(err, "cannot take the descriptors that systemd passed");
    }
    passed->n = count;
    passed->fds = calloc((size_t)count + 1, sizeof(*passed->fds));
    for (int i = 0; passed->fds && i < count; i++)
        passed->fds[i] = SD_LISTEN_FDS_START + i;
    return passed->fds ? 0 : error_no_heap(err);
}

void passed_fds_free(struct passed_fds *passed, struct outbox *outbox)
{
    for (int i = 0; i < passed->n; i++) {
        if (passed->fds && passed->fds[i] >= 0) {
            if (outbox && !ledger_is_own_name(passed->names[i]))
                outbox_tell(outbox, "FDSTOREREMOVE=1\nFDNAME=%s", passed->names[i]);
            close(passed->fds[i]);
        }
        free(passed->names[i]);
    }
    free((void *)passed->names);
    free(passed->fds);
}
