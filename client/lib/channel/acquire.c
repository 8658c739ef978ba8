/* What a producer waits for: a free cell, the end of its stream, and the return of all that it sent. */
#include <string.h>

#include "client/lib/channel/drops.h"
#include "client/lib/channel/waiting.h"
#include "client/lib/channel/watcher.h"
#include "common/text.h"
#include "proto/channel_requeue.h"

enum {
    MAX_PAUSES = 32,
    CROWDED_LAPS = 16, /* through all the cells: how long a full channel is expected to fill again */
};

static unsigned count_ports(uint64_t mask)
{
    return (unsigned)__builtin_popcountll(mask);
}

static uint64_t members_of(const gpupool_producer *producer)
{
    return atomic_load(&producer->cells.board.head->members);
}

static bool has_started(gpupool_producer *producer)
{
    if (producer->min_consumers > 0 && count_ports(members_of(producer)) >= producer->min_consumers)
        producer->min_consumers = 0;
    return producer->min_consumers == 0;
}

static bool has_kept_consumers(const gpupool_producer *producer)
{
    return producer->keep_consumers == 0 ||
           count_ports(board_holding_members(members_of(producer))) >= producer->keep_consumers;
}

static int check_health(gpupool_producer *producer)
{
    if (atomic_load_explicit(&producer->party.failure, memory_order_relaxed))
        return party_failure(&producer->party);
    if (atomic_load_explicit(&producer->cells.board.head->stage, memory_order_relaxed) != BOARD_RUNNING)
        return party_damaged(&producer->party);
    return 0;
}

static int wait_for(gpupool_producer *producer, int (*attempt)(struct party *, void *, bool), void *arg, int timeout_ms)
{
    struct goal goal = {
        .attempt = attempt, .arg = arg, .sleepers = &producer->cells.board.head->sleeper, .flag = SLEEPER_WAITS};

    /* With all its cells out, a producer loses nothing by letting a few come back before it looks again. */
    goal.pauses = (unsigned)min_u64(2 * producer->cells.board.n_cells, MAX_PAUSES);

    waits_begin(producer->party.pool);
    int rc = party_wait(&producer->party, &goal, timeout_ms);
    if (rc != NOT_YET || !producer->watcher)
        return rc;
    watcher_arm(producer->watcher);
    return attempt(&producer->party, arg, true);
}

void gpupool_producer_set_waits(gpupool_producer *producer, uint32_t flags)
{
    producer->party.wait_flags = flags;
}

/* ---- Saying why a wait timed out ---- */

static void name_holders(const gpupool_producer *producer, struct error *err)
{
    uint64_t pending = producer->n_sent - atomic_load(&producer->n_published);
    struct board_census census;
    unsigned on_loan = 0;

    for (unsigned index = 0; index < producer->cells.board.n_cells; index++)
        on_loan += producer->own[index].receipt != 0;
    board_count(&producer->cells.board, &census);
    if (on_loan > 0)
        error_append(err, "; this producer has acquired %u and not sent them", on_loan);
    if (pending > 0)
        error_append(err, "; %u wait for this process's GPU work", (unsigned)pending);
    if (census.waiting > 0)
        error_append(err, "; %u wait in the queue for a consumer to receive them", census.waiting);
    for (unsigned port = 0; port < GPUPOOL_MAX_CONSUMERS; port++) {
        char name[HUB_NAME_SIZE] = {0}, printable[HUB_NAME_SIZE];

        if (census.held[port] == 0)
            continue;
        memcpy(name, producer->party.hub->consumers[port].name, sizeof(name) - 1);
        error_append(err, "; %s holds or has yet to receive %u", text_printable(printable, sizeof(printable), name),
                     census.held[port]);
    }
}

static int too_few_consumers(const gpupool_producer *producer, const char *option, unsigned wanted, uint64_t ports)
{
    return error_set(thread_error(), GPUPOOL_E_TIMEOUT, "channel '%s' has %u of the %u consumers that %s asks for",
                     producer->party.name, count_ports(ports), wanted, option);
}

static int explain_timeout(const gpupool_producer *producer, bool finishing)
{
    struct error *err = thread_error();

    if (producer->min_consumers > 0)
        return too_few_consumers(producer, "min_consumers", producer->min_consumers, members_of(producer));
    if (!finishing && !has_kept_consumers(producer))
        return too_few_consumers(producer, "keep_consumers", producer->keep_consumers,
                                 board_holding_members(members_of(producer)));
    error_format(err,
                 finishing ? "not all that was sent from the %u cells on channel '%s' can be delivered yet"
                           : "none of the producer's %u cells on channel '%s' is free",
                 producer->cells.board.n_cells, producer->party.name);
    name_holders(producer, err);
    return error_with_status(err, GPUPOOL_E_TIMEOUT);
}

/* ---- Acquiring ---- */

static int lend(gpupool_producer *producer, struct own_cell *cell, gpupool_cell *out)
{
    list_remove(&cell->link);
    cell->receipt = ++producer->last_receipt;
    cells_locate(&producer->cells, own_index(cell), out);
    out->size = producer->cells.layout.size;
    out->sequence = out->missed = 0;
    memset(out->reserved, 0, sizeof(out->reserved));
    out->reserved[CELL_PARTY] = (uintptr_t)producer;
    out->reserved[CELL_RECEIPT] = cell->receipt;
    meta_clear(out->meta);
    return 0;
}

/* Cells mostly come back in order, and a look at one that has not takes its cache line from a consumer. */
static int reclaim(gpupool_producer *producer, bool thorough, gpupool_cell *out)
{
    const struct board *board = &producer->cells.board;
    uint64_t n_published = atomic_load(&producer->n_published);

    int rc = board->queue ? drops_reserve(&producer->drops) : 0;
    if (rc != 0)
        return rc;
    list_for_each(struct own_cell, cell, &producer->sent, link) {
        if (cell->sequence >= n_published)
            break;
        enum board_result result = board_reclaim(board, own_index(cell), cell->sequence);
        if (result == BOARD_DAMAGED)
            return party_damaged(&producer->party);
        if (result == BOARD_OK) {
            producer->last_reclaimed = max_u64(producer->last_reclaimed, cell->sequence);
            if (board->queue)
                drops_collect(producer, cell);
            return lend(producer, cell, out);
        }
        if (board->queue && n_published - cell->sequence > BOARD_OLD_AGE)
            board_note_age(board, own_index(cell), cell->sequence);
        if (!thorough && cell->sequence >= producer->last_reclaimed)
            break;
    }
    return NOT_YET;
}

static int try_acquire(struct party *party, void *out, bool thorough)
{
    gpupool_producer *producer = producer_of(party);

    int rc = check_health(producer);
    if (rc != 0)
        return rc;
    if (!has_started(producer) || !has_kept_consumers(producer))
        return NOT_YET;
    if (!list_is_empty(&producer->unused))
        return lend(producer, list_first(&producer->unused, struct own_cell, link), out);

    return reclaim(producer, thorough, out);
}

gpupool_status gpupool_acquire(gpupool_producer *producer, int timeout_ms, gpupool_cell *out)
{
    int rc = party_check((struct party *)producer, out, __func__);
    if (rc == 0)
        rc = cells_check_mapped(&producer->cells, &producer->party);
    if (rc != 0)
        return rc;
    rc = try_acquire(&producer->party, out, false);
    if (rc == NOT_YET) {
        producer->crowded_until = producer->n_sent + (uint64_t)CROWDED_LAPS * producer->cells.board.n_cells;
        if (party_is_glancing(&producer->party, timeout_ms))
            return GPUPOOL_E_TIMEOUT;
        rc = wait_for(producer, try_acquire, out, timeout_ms);
    }
    return rc == NOT_YET ? explain_timeout(producer, false) : rc;
}

gpupool_status gpupool_discard(gpupool_producer *producer, gpupool_cell *cell)
{
    struct own_cell *own;

    int rc = producer_find_loan(producer, cell, __func__, &own);
    if (rc != 0)
        return rc;
    own->receipt = 0;
    list_append(&producer->unused, &own->link);
    return GPUPOOL_OK;
}

/* ---- Finishing, aborting and draining ---- */

static int try_finish(struct party *party, void *arg, bool thorough)
{
    gpupool_producer *producer = producer_of(party);

    (void)arg, (void)thorough;
    int rc = check_health(producer);
    if (rc != 0)
        return rc;
    return has_started(producer) && atomic_load(&producer->n_published) == producer->n_sent ? 0 : NOT_YET;
}

gpupool_status gpupool_producer_finish(gpupool_producer *producer, int timeout_ms)
{
    int rc = party_check((struct party *)producer, producer, __func__);
    if (rc != 0 || producer->has_finished)
        return rc;
    rc = try_finish(&producer->party, NULL, true);
    if (rc == NOT_YET)
        rc = wait_for(producer, try_finish, NULL, timeout_ms);
    if (rc != 0)
        return rc == NOT_YET ? explain_timeout(producer, true) : rc;

    producer->has_finished = true;
    atomic_store(&producer->party.failure, GPUPOOL_E_CLOSED);
    atomic_store(&producer->cells.board.head->stage, BOARD_FINISHED);
    hub_wake(producer->party.hub, producer->party.bell);
    return GPUPOOL_OK;
}

/* After a fault, the sends that wait never go out. */
static int try_abort(struct party *party, void *arg, bool thorough)
{
    gpupool_producer *producer = producer_of(party);

    (void)arg, (void)thorough;
    return atomic_load(&producer->n_published) == producer->n_sent || atomic_load(&party->failure) == GPUPOOL_E_DRIVER
               ? 0
               : NOT_YET;
}

static void write_reason(struct hub_reason *to, uint32_t number, const char *reason)
{
    size_t length = strnlen(reason, GPUPOOL_MAX_REASON);

    /* Not in the middle of a character. */
    for (int back = 0; back < 3 && length > 0 && (reason[length] & 0xc0) == 0x80; back++)
        length--;
    *(char *)mempcpy(to->text, reason, length) = '\0';
    to->number = number;
}

gpupool_status gpupool_producer_abort(gpupool_producer *producer, const char *reason)
{
    struct party *party = (struct party *)producer;

    int rc = party_check(party, reason, __func__);
    if (rc != 0 || producer->has_aborted)
        return rc;
    rc = producer->has_finished ? party_failure(party) : wait_for(producer, try_abort, NULL, -1);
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
        rc = wait_for(producer, try_drain, NULL, timeout_ms);
    if (rc != NOT_YET)
        return rc;
    error_format(err, "not all that was sent on channel '%s' has been released", producer->party.name);
    name_holders(producer, err);
    return error_with_status(err, GPUPOOL_E_TIMEOUT);
}
