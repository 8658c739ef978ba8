#include "daemon/channel/attachment.h"

#include <stdlib.h>
#include <unistd.h>

#include "common/backend/host.h"
#include "daemon/channel/consumer.h"
#include "daemon/channel/producer.h"

struct attachment {
    struct hold hold;
    struct producer *producer;
    struct consumer *consumer; /* NULL until it is linked */
    unsigned consumer_port;
    struct list link; /* in channels->unlinked */
};

static void attachment_end(struct hold *hold, enum hold_end how)
{
    struct attachment *attachment = container_of(hold, struct attachment, hold);
    struct producer *producer = attachment->producer;
    struct consumer *consumer = attachment->consumer;

    list_remove(&attachment->link);
    free(attachment);
    if (!consumer)
        return;
    producer->node->tainted |= how != HOLD_RELEASED;
    consumer->attached &= ~port_bit(producer->port);
    if (how != HOLD_SHUTDOWN)
        channel_settle(consumer->channel);
}

static const struct hold_type attachment_type = {.end = attachment_end, .waits_for_exit = consumer_waits_for_exit};

static struct attachment *attachment_new(struct producer *producer, unsigned consumer_port, struct session *session,
                                         uint64_t id)
{
    struct attachment *attachment = calloc(1, sizeof(*attachment));

    if (attachment) {
        attachment->producer = producer;
        attachment->consumer_port = consumer_port;
        list_init(&attachment->link);
        hold_begin(&attachment->hold, &attachment_type, session, id);
        attachment->hold.node = producer->node;
    }
    return attachment;
}

static void link_to(struct attachment *attachment, struct consumer *consumer)
{
    attachment->consumer = consumer;
    consumer->attached |= port_bit(attachment->producer->port);
}

static int write_record(struct attachment *attachment, struct error *err)
{
    Wire__ChannelAttachmentRecord body = WIRE__CHANNEL_ATTACHMENT_RECORD__INIT;
    Wire__ChannelRecord record = WIRE__CHANNEL_RECORD__INIT;

    body.consumer_seat = attachment->consumer_port;
    body.producer = attachment->producer->id;
    record.body_case = WIRE__CHANNEL_RECORD__BODY_ATTACHMENT;
    record.attachment = &body;
    return channel_record(attachment->producer->channel, &record, &attachment->hold, NULL, err);
}

static bool is_on_record(struct outbox *outbox, uint64_t position_before)
{
    return outbox_position(outbox) == position_before || outbox_hasten(outbox);
}

/*
 * A receive waits for this, so it must not wait for the store. The record can go ahead of the outbox: it names only a
 * consumer and a producer, and neither is shown to the other before its own record is safe.
 */
static int write_record_at_once(struct attachment *attachment, struct error *err)
{
    struct ledger *ledger = attachment->producer->channel->core->ledger;
    struct outbox *outbox = ledger_outbox(ledger);
    uint64_t position = outbox_position(outbox);

    int rc = write_record(attachment, err);
    if (rc != 0 || is_on_record(outbox, position))
        return rc;

    /* What was in that slot is still to be erased, and must last until then. A new slot has no such past. */
    ledger_erase(ledger, &attachment->hold.slot);
    attachment->hold.slot = ledger_last_slot(ledger) + 1;
    position = outbox_position(outbox);
    rc = write_record(attachment, err);
    if (rc != 0)
        attachment->hold.slot = 0;
    else if (!is_on_record(outbox, position))
        rc = error_errno(err, "the daemon cannot write its restart record");
    return rc;
}

static int send_cells(struct request *request, const struct producer *producer, struct error *err)
{
    Wire__ChannelReply body = WIRE__CHANNEL_REPLY__INIT;
    struct reply reply = {REPLY_INIT};
    struct described_memory memory;
    Wire__ChannelCells cells = producer_describe(producer, &reply, &memory);
    int read_only = -1;

    if (producer->node->kind == NODE_HOST) {
        int rc = host_reopen_read_only(producer->node->backing.handle.fd, &read_only, err);
        if (rc != 0)
            return rc;
        reply.fds[cells.memory->fd_index] = read_only;
    }
    body.cells = &cells;
    channel_reply(request->session, request->message->id, &body, &reply);
    if (read_only >= 0)
        close(read_only);
    return 0;
}

static int attach_to(struct request *request, struct consumer *consumer, struct producer *producer, struct error *err)
{
    if (consumer->attached & port_bit(producer->port))
        return error_set(err, GPUPOOL_E_EXISTS, "this consumer has that producer's cells already");
    if (producer->node->absent)
        return error_set(err, GPUPOOL_E_NOT_FOUND,
                         "the cells of producer '%s' (pid %u) on channel '%s' were shared by IPC handle, which cannot "
                         "be opened after a restart of the daemon or a failure of its driver; restart the producer, "
                         "and set sharing = auto or vmm",
                         producer->label, producer->pid, producer->channel->name);
    struct attachment *attachment = attachment_new(producer, consumer->port, request->session, request->message->id);
    if (!attachment)
        return error_no_heap(err);

    int rc = write_record_at_once(attachment, err);
    if (rc == 0)
        rc = send_cells(request, producer, err);
    if (rc != 0)
        hold_end(&attachment->hold, HOLD_RELEASED);
    else
        link_to(attachment, consumer);
    return rc;
}

int attachment_handle(struct request *request, const Wire__ChannelAttach *attach, struct error *err)
{
    struct consumer *consumer;

    int rc = consumer_find(request->session, attach->consumer, &consumer, err);
    if (rc != 0)
        return rc;
    struct producer *producer = producer_find(consumer->channel, attach->producer);
    if (producer && consumer_wants(consumer, producer))
        return attach_to(request, consumer, producer, err);
    channel_reply_empty(request);
    return 0;
}

bool attachment_restore(struct channels *channels, struct channel *channel, const Wire__ChannelAttachmentRecord *record,
                        struct session *session, uint64_t hold, ledger_slot slot)
{
    struct producer *producer = producer_find(channel, record->producer);
    if (!producer || record->consumer_seat >= GPUPOOL_MAX_CONSUMERS)
        return false;
    struct attachment *attachment = attachment_new(producer, record->consumer_seat, session, hold);
    if (!attachment)
        return false;

    attachment->hold.slot = slot;
    list_append(&channels->unlinked, &attachment->link);
    return true;
}

void attachments_link(struct channels *channels)
{
    while (!list_is_empty(&channels->unlinked)) {
        struct attachment *attachment = list_pop(&channels->unlinked, struct attachment, link);
        struct consumer *consumer = attachment->producer->channel->consumers[attachment->consumer_port];

        if (consumer && consumer->hold.session == attachment->hold.session &&
            !(consumer->attached & port_bit(attachment->producer->port)))
            link_to(attachment, consumer);
        else
            hold_end(&attachment->hold, HOLD_ABANDONED);
    }
}
