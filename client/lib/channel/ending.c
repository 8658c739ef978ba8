#include "client/lib/channel/ending.h"

#include <gpupool/bundle.h>

#include "common/text.h"
#include "proto/channel_requeue.h"

/* A finish shows on the producer's board, so a stream can end while the daemon is away. */
bool ending_all_have_finished(const gpupool_consumer *consumer, uint64_t readable)
{
    const struct roster *roster = &consumer->roster;

    if (roster->vacancies > 0 || (roster->joined & ~readable) ||
        roster->finished + count_ports(roster->joined) < consumer->min_producers)
        return false;
    for_each_port(port, roster->joined)
        if (atomic_load(&consumer->ports[port].source->cells.board.head->stage) != BOARD_FINISHED)
            return false;
    return true;
}

/*
 * If we hold cells ourselves, we do not wait for those who have come to the end as well, since they would be waiting
 * for us.
 */
bool ending_may_get_more(gpupool_consumer *consumer, uint64_t readable)
{
    struct hub *hub = consumer->party.hub;
    uint32_t self = (uint32_t)port_bit(consumer->party.port), holders = 0;
    struct board_census census;

    for_each_port(port, readable) {
        const struct board *board = &consumer->ports[port].source->cells.board;

        if (!board->queue)
            return false;
        if (consumer->is_aborted && consumer->ports[port].source->drain_end != UINT64_MAX)
            continue;
        /* The bit goes up before we look at the cells, and a peer looks at it after a release. */
        if (!consumer->at_end) {
            consumer->at_end = true;
            atomic_fetch_or(&hub->at_end, self);
            hub_wake(hub, consumer->party.bell);
        }
        board_count(board, &census);
        if (census.waiting > 0)
            return true;
        holders |= census.holders;
    }
    return (holders & ~(self | atomic_load(&hub->done) | (holders & self ? atomic_load(&hub->at_end) : 0))) != 0;
}

/* ---- Aborts ---- */

static bool may_send_more(const gpupool_consumer *consumer, unsigned port)
{
    const struct cells *cells = &consumer->ports[port].source->cells;
    const struct board_head *head = cells->board.head;

    /* The background thread has attached it since we read the roster. */
    if (cells->producer != consumer->roster.ids[port])
        return true;
    return (consumer->roster.joined & port_bit(port)) && atomic_load(&head->stage) != BOARD_FINISHED &&
           !atomic_load(&head->aborted);
}

/* An abort from before the consumer joined is the stream's end only if that was the last thing to happen to it. */
static bool concerns(const gpupool_consumer *consumer, uint64_t readable, uint32_t number)
{
    if (number != consumer->abort_at_join)
        return true;
    if (number == atomic_load(&consumer->party.hub->old_abort) || (consumer->roster.joined & ~readable))
        return false;
    for_each_port(port, readable)
        if (may_send_more(consumer, port))
            return false;
    return true;
}

/* A later abort may have taken the place since. */
static bool is_sealed(const struct hub_reason *reason, uint32_t number)
{
    uint32_t later = reason->seal - REASON_SEAL - number;

    return later % GPUPOOL_MAX_PRODUCERS == 0 && later <= UINT16_MAX;
}

bool ending_note_abort(gpupool_consumer *consumer, uint64_t readable, uint32_t number)
{
    static const char lost[] = "(the reason is lost, as this channel was made by a daemon that had no room for one)";
    const struct hub_reason *reason = party_reason(&consumer->party, number);

    if (consumer->is_aborted || !concerns(consumer, readable, number))
        return true;
    if (reason && !is_sealed(reason, number))
        return false;
    consumer->is_aborted = true;
    memcpy(consumer->reason, reason ? reason->text : lost, reason ? GPUPOOL_MAX_REASON : sizeof(lost));

    /* A producer that goes on must not put the failure off for ever. */
    for_each_port(port, readable) {
        struct source *source = consumer->ports[port].source;

        source->drain_end = may_send_more(consumer, port) ? atomic_load(&source->cells.board.head->sent) : UINT64_MAX;
    }
    return true;
}

enum board_result ending_take(struct source *source, struct board_taken *out)
{
    const struct board *board = &source->cells.board;
    struct board_reader *reader = &source->reader;

    if (atomic_load(&reader->next) < source->drain_end)
        return board_take(board, reader, out);
    bool may_have_requeued = board->queue && source->drain_end > 0 && board_has_requeue_news(board, reader);
    return may_have_requeued && board_take_requeued(board, reader, out) ? BOARD_OK : BOARD_NONE;
}

int ending_report(gpupool_consumer *consumer)
{
    struct error *err = thread_error();
    char printable[sizeof(err->text) - GPUPOOL_MAX_NAME - 64];

    if (!consumer->is_aborted)
        return error_set(err, GPUPOOL_E_CLOSED, "the stream on channel '%s' has ended", consumer->party.name);
    consumer->has_reason = true;
    return error_set(err, GPUPOOL_E_ABORTED, "a producer aborted the stream on channel '%s'%s%s", consumer->party.name,
                     consumer->reason[0] ? ": " : "", text_printable(printable, sizeof(printable), consumer->reason));
}

const char *gpupool_consumer_abort_reason(const gpupool_consumer *consumer)
{
    return consumer && consumer->has_reason ? consumer->reason : NULL;
}
