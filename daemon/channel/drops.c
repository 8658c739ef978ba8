#include "daemon/channel/drops.h"

#include <inttypes.h>

#include "daemon/log.h"

void drops_log(const struct producer *producer)
{
    const struct channel *channel = producer->channel;
    struct board_head *head = producer_board(producer).head;
    uint64_t dropped = producer_count_queue(producer).dropped, logged = atomic_load(&head->drops_logged);

    if (dropped <= logged)
        return;
    log_warning("channel '~%s/%s' has dropped cell %" PRIu64 " of producer '%s' (pid %u) after %d failed deliveries; "
                "that producer's drops: %" PRIu64 " new, %" PRIu64 " in all",
                tenant_word(channel->core, channel->access.owner).chars, channel->name,
                atomic_load(&head->last_dropped), producer->label, producer->pid, GPUPOOL_MAX_DELIVERIES,
                dropped - logged, dropped);
    atomic_store(&head->drops_logged, dropped);
}

void drops_close(const struct producer *producer)
{
    struct channel *channel = producer->channel;
    gpupool_queue_counts counts = producer_count_queue(producer);

    /* The last run may have been killed between counting the producer and erasing it. */
    if (channel->tally.closed & port_bit(producer->port) || counts.waiting + counts.requeued + counts.dropped == 0)
        return;
    drops_log(producer);
    if (counts.waiting > 0)
        log_warning("channel '~%s/%s' has dropped the waiting cells of producer '%s' (pid %u), %" PRIu64
                    " in all: they were shared by IPC handle, which cannot be opened after a restart of the daemon "
                    "or a failure of its driver; set sharing = auto or vmm",
                    tenant_word(channel->core, channel->access.owner).chars, channel->name, producer->label,
                    producer->pid, counts.waiting);
    channel->tally.closed |= port_bit(producer->port);
    channel->tally.requeued += counts.requeued;
    channel->tally.dropped += counts.dropped + counts.waiting;
    channel_save(channel);
}
