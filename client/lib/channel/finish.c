/* How a producer ends its stream, by a finish or an abort, and waits for the return of all that it sent. */
#include <string.h>

#include "client/lib/channel/producer_wait.h"

static int try_finish(struct party *party, void *arg, bool thorough)
{
    gpupool_producer *producer = producer_of(party);

    (void)arg, (void)thorough;
    int rc = producer_check_health(producer);
    if (rc != 0)
        return rc;
    return producer_has_started(producer) && atomic_load(&producer->n_published) == producer->n_sent ? 0 : NOT_YET;
}

gpupool_status gpupool_producer_finish(gpupool_producer *producer, int timeout_ms)
{
    int rc = party_check((struct party *)producer, producer, __func__);
    if (rc != 0 || producer->has_finished)
        return rc;
    rc = try_finish(&producer->party, NULL, true);
    if (rc == NOT_YET)
        rc = producer_wait(producer, try_finish, NULL, timeout_ms);
    if (rc != 0)
        return rc == NOT_YET ? producer_explain_timeout(producer, true) : rc;

    producer->has_finished = true;
    atomic_store(&producer->party.failure, GPUPOOL_E_CLOSED);
    atomic_store(&producer->cells.board.head->stage, BOARD_FINISHED);
    hub_wake(producer->party.hub, producer->party.bell);
    producer_wake_self(producer);
    return GPUPOOL_OK;
}

/* After a fault, the sends that wait never go out. */
static int try_abort(struct party *party, void *arg, bool thorough)
{
    gpupool_producer *producer = producer_of(party);

    (void)arg, (void)thorough;
    return atomic_load(&producer->n_published) == producer->n_sent || atomic_load(&producer->has_faulted) ? 0 : NOT_YET;
}

static void write_reason(struct hub_reason *to, uint32_t number, const char *reason)
{
    size_t length = strnlen(reason, GPUPOOL_MAX_REASON);

    /* Not in the middle of a character. */
    for (int back = 0; back < 3 && length > 0 && (reason[length] & 0xc0) == 0x80; back++)
        length--;
    *(char *)mempcpy(to->text, reason, length) = '\0';
    to->seal = REASON_SEAL + number;
}

gpupool_status gpupool_producer_abort(gpupool_producer *producer, const char *reason)
{
    struct party *party = (struct party *)producer;

    int rc = party_check(party, reason, __func__);
    if (rc != 0 || producer->has_aborted)
        return rc;
    rc = producer->has_finished ? party_failure(party) : producer_wait(producer, try_abort, NULL, -1);
    if (rc != 0)
        return rc;

    uint32_t number = atomic_fetch_add(&party->hub->aborts_begun, 1) + 1;
    struct hub_reason *place = party_reason(party, number);
    if (place && !shared_back((char *)place, sizeof(*place)))
        return error_errno(thread_error(), "cannot get memory for the reason of an abort");
    if (place)
        write_reason(place, number, reason);
    producer->has_aborted = true;
    atomic_store(&producer->cells.board.head->aborted, 1);
    atomic_store(&party->hub->last_abort, number);
    party_fail(party, GPUPOOL_E_CLOSED);
    hub_wake(party->hub, party->bell);
    producer_wake_self(producer);
    return GPUPOOL_OK;
}

static int try_drain(struct party *party, void *arg, bool thorough)
{
    gpupool_producer *producer = producer_of(party);
    int failure = atomic_load(&party->failure);
    struct board_census census;

    (void)arg;
    if (failure && failure != GPUPOOL_E_CLOSED)
        return party_failure(party);
    /* Counting takes the cells' cache lines from the consumers, so it is not done at every poll. */
    if (!thorough || atomic_load(&producer->n_published) != producer->n_sent)
        return NOT_YET;
    board_count(&producer->cells.board, &census);
    return census.in_flight == 0 ? 0 : NOT_YET;
}

gpupool_status gpupool_producer_drain(gpupool_producer *producer, int timeout_ms)
{
    struct error *err = thread_error();

    int rc = party_check((struct party *)producer, producer, __func__);
    if (rc == 0)
        rc = producer_wait(producer, try_drain, NULL, timeout_ms);
    if (rc != NOT_YET)
        return rc;
    error_format(err, "not all that was sent on channel '%s' has been released", producer->party.name);
    producer_name_holders(producer, err);
    return error_with_status(err, GPUPOOL_E_TIMEOUT);
}
