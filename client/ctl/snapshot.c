#include "client/ctl/snapshot.h"

#include "client/ctl/figures.h"
#include "client/ctl/senders.h"

int snapshot_take(struct invocation *ctl, bool named, struct snapshot *out, struct error *err)
{
    *out = (struct snapshot){0};
    int rc = ctl_fetch_stats(ctl, &out->stats_call, err);
    if (rc != 0)
        return rc;
    out->stats = out->stats_call.reply->stats;

    rc = ctl_fetch_clients(ctl, &out->clients_call, err);
    if (rc == 0) {
        clients_sort(out->clients_call.reply->clients);
        senders_sort(out->clients_call.reply->clients);
        out->clients = out->clients_call.reply->clients;
    }
    if (rc == 0 && named)
        rc = library_result(gpupool_bundle_list(ctl->pool, NULL, &out->bundles), err);
    if (rc == 0 && named)
        rc = library_result(gpupool_channel_list(ctl->pool, NULL, &out->channels, &out->n_channels), err);
    if (rc != 0)
        snapshot_end(out);
    return rc;
}

void snapshot_end(struct snapshot *snapshot)
{
    if (snapshot->stats)
        call_end(&snapshot->stats_call);
    if (snapshot->clients)
        call_end(&snapshot->clients_call);
    gpupool_bundle_listing_free(snapshot->bundles);
    gpupool_channel_list_free(snapshot->channels);
    *snapshot = (struct snapshot){0};
}
