/* Receiving: from which producer, and the descriptor to wait on. */
#include <gpupool/binding.h>
#include <string.h>
#include <sys/epoll.h>

#include "client/lib/channel/ending.h"
#include "client/lib/channel/sources.h"
#include "client/lib/channel/waiting.h"
#include "client/lib/fence/barrier.h"
#include "client/lib/session/fork.h"

enum {
    LOOKS_PER_PAUSE = 8 /* while polling: a pause takes half as long as a cache line's trip */
};

/* ---- The roster ---- */

static void note_departed(gpupool_consumer *consumer, unsigned port)
{
    const uint64_t *ids = consumer->roster.ids;
    unsigned at = consumer->n_departed++;

    for (; at > 0 && ids[consumer->departed[at - 1]] > ids[port]; at--)
        consumer->departed[at] = consumer->departed[at - 1];
    consumer->departed[at] = (uint8_t)port;
}

static bool knows_every_producer(const gpupool_consumer *consumer)
{
    for_each_port(port, consumer->present)
        if (atomic_load(&consumer->ports[port].producer) != consumer->roster.ids[port])
            return false;
    return true;
}

/* After an abort it takes nothing from new ones, so it does not wait for the daemon to introduce them. */
static bool has_producers_to_meet(const gpupool_consumer *consumer)
{
    return !consumer->is_aborted && !knows_every_producer(consumer);
}

/* While the daemon is away the known producers flow on, and the background thread attaches the others when it is back.
 */
static int meet_producers(gpupool_consumer *consumer)
{
    if (!has_producers_to_meet(consumer) || atomic_load(&consumer->party.failure))
        return 0;
    int rc = sources_attach(consumer, thread_error());
    return rc == GPUPOOL_E_NO_DAEMON ? 0 : rc;
}

static int read_roster(gpupool_consumer *consumer)
{
    const struct roster *roster = &consumer->roster;

    if (!hub_read_roster(consumer->party.hub, &consumer->roster, &consumer->version))
        return party_damaged(&consumer->party);
    consumer->present = 0;
    consumer->n_departed = 0;
    for (unsigned port = 0; port < GPUPOOL_MAX_PRODUCERS; port++)
        consumer->present |= roster->ids[port] ? port_bit(port) : 0;
    for_each_port(port, consumer->present & ~roster->joined & ~(consumer->latest ? roster->superseded : 0))
        note_departed(consumer, port);
    return meet_producers(consumer);
}

static bool roster_is_current(const gpupool_consumer *consumer)
{
    return atomic_load(&consumer->party.hub->version) == consumer->version;
}

/* ---- The boards. These run within a scan. ---- */

static int take_from(gpupool_consumer *consumer, unsigned port, gpupool_cell *out)
{
    struct source *source = consumer->ports[port].source;
    struct board_taken taken;

    int rc = cells_check_mapped(&source->cells, &consumer->party);
    if (rc != 0)
        return rc;
    enum board_result result =
        consumer->is_aborted ? ending_take(source, &taken) : board_take(&source->cells.board, &source->reader, &taken);
    if (result == BOARD_NONE)
        return NOT_YET;
    _Atomic uint64_t *receipts = atomic_load_explicit(&consumer->ports[port].receipts, memory_order_relaxed);
    if (result == BOARD_DAMAGED || atomic_load_explicit(&receipts[taken.index], memory_order_relaxed) != 0 ||
        !board_read(&source->cells.board, taken.index, source->cells.layout.size, out))
        return party_damaged(&consumer->party);

    uint64_t receipt = ++consumer->n_received;
    atomic_store_explicit(&receipts[taken.index], receipt, memory_order_release);
    atomic_store_explicit(&source->n_taken, atomic_load_explicit(&source->n_taken, memory_order_relaxed) + 1,
                          memory_order_relaxed);
    if (consumer->max_held)
        atomic_fetch_add(&consumer->n_held, 1);

    struct hub_consumer *counts = &consumer->party.hub->consumers[consumer->party.port];
    consumer->n_skipped += taken.missed;
    atomic_store_explicit(&counts->received, receipt, memory_order_relaxed);
    atomic_store_explicit(&counts->skipped, consumer->n_skipped, memory_order_relaxed);

    if (consumer->at_end || consumer->done) {
        hub_leave_end(consumer->party.hub, consumer->party.port);
        consumer->at_end = consumer->done = false;
    }

    cells_locate(&source->cells, taken.index, out);
    out->sequence = taken.sequence;
    out->missed = taken.missed;
    memset(out->reserved, 0, sizeof(out->reserved));
    out->deliveries = taken.deliveries;
    out->reserved[CELL_PARTY] = (uintptr_t)consumer;
    out->reserved[CELL_RECEIPT] = receipt;
    out->reserved[CELL_PORT] = port;
    out->reserved[CELL_RECORD] = board_record(&source->cells.board, taken.index);
    return 0;
}

static int take_from_any(gpupool_consumer *consumer, uint64_t readable, gpupool_cell *out)
{
    int rc = NOT_YET;

    for (unsigned i = 0; i < consumer->n_departed && rc == NOT_YET; i++)
        if (readable & port_bit(consumer->departed[i]))
            rc = take_from(consumer, consumer->departed[i], out);

    for (uint64_t rest = readable & consumer->roster.joined; rest && rc == NOT_YET;) {
        uint64_t later = rest & ~(port_bit(consumer->next_port) - 1);
        unsigned port = (unsigned)__builtin_ctzll(later ? later : rest);

        rest &= ~port_bit(port);
        consumer->next_port = (port + 1) % GPUPOOL_MAX_PRODUCERS;
        rc = take_from(consumer, port, out);
    }
    return rc;
}

static bool boards_are_sound(const gpupool_consumer *consumer, uint64_t readable)
{
    for_each_port(port, readable)
        if (!board_is_sound(&consumer->ports[port].source->cells.board, &consumer->ports[port].source->reader))
            return false;
    return true;
}

/* Gives the ports whose sources stay mapped until the scan ends. */
static uint64_t begin_scan(gpupool_consumer *consumer)
{
    atomic_fetch_add(&consumer->scans, 1);
    return atomic_load(&consumer->readable);
}

static void end_scan(gpupool_consumer *consumer)
{
    uint64_t scans = atomic_load_explicit(&consumer->scans, memory_order_relaxed);

    atomic_store_explicit(&consumer->scans, scans + 1, memory_order_release);
}

/*
 * The end is looked for first: a producer sends its last cell before it finishes or aborts. `abort` is the hub's last,
 * from before the roster was read.
 */
static int scan(gpupool_consumer *consumer, bool thorough, uint32_t abort, gpupool_cell *out)
{
    bool may_end = (thorough || abort != consumer->abort_at_join) && knows_every_producer(consumer);
    uint64_t readable = begin_scan(consumer);

    bool is_sound = !may_end || abort == 0 || ending_note_abort(consumer, readable, abort);
    bool ended = thorough && (consumer->is_aborted || (may_end && ending_all_have_finished(consumer, readable)));
    int rc = !is_sound || (thorough && !boards_are_sound(consumer, readable)) ? party_damaged(&consumer->party)
                                                                              : take_from_any(consumer, readable, out);
    ended = ended && rc == NOT_YET && !ending_may_get_more(consumer, readable);
    end_scan(consumer);
    return ended && (consumer->is_aborted || roster_is_current(consumer)) ? ending_report(consumer) : rc;
}

static bool has_news(gpupool_consumer *consumer, uint64_t readable)
{
    for (unsigned looks = 0; readable && looks < LOOKS_PER_PAUSE;)
        for_each_port(port, readable) {
            if (board_peek(&consumer->ports[port].source->cells.board, &consumer->ports[port].source->reader))
                return true;
            looks++;
        }
    return false;
}

/* Looks only at the logs, so that a cell's cache lines are on their way while the attempt that follows gets to them. */
static unsigned linger(struct party *party, unsigned most)
{
    gpupool_consumer *consumer = consumer_of(party);
    uint64_t readable = begin_scan(consumer);
    unsigned paused = 0;

    for (; paused < most && !has_news(consumer, readable); paused++)
        cpu_relax();
    end_scan(consumer);
    return paused + 1;
}

/* ---- Receiving ---- */

static int check_room(const gpupool_consumer *consumer)
{
    bool releasing = atomic_load(&consumer->n_releasing) > 0;

    if (atomic_load(&consumer->n_held) < consumer->max_held)
        return 0;
    if (releasing)
        return NOT_YET;
    return error_set(thread_error(), GPUPOOL_E_LIMIT,
                     "this consumer holds %u cells of channel '%s', which is its max_held; release one first",
                     consumer->max_held, consumer->party.name);
}

/* Whether the next attempt could wait for the daemon or a GPU. */
static bool has_slow_work(const gpupool_consumer *consumer, bool thorough)
{
    return atomic_load_explicit(&consumer->retired, memory_order_relaxed) || !roster_is_current(consumer) ||
           (thorough && has_producers_to_meet(consumer));
}

static int do_slow_work(gpupool_consumer *consumer, bool thorough)
{
    if (consumer->party.wait_flags & GPUPOOL_WAIT_LOCAL)
        return error_set(thread_error(), GPUPOOL_E_INTERRUPTED, "this receive would wait for the daemon or a GPU");
    if (atomic_load_explicit(&consumer->retired, memory_order_relaxed) && barrier_check_capture(thread_error()) == 0)
        sources_end_retired(consumer);
    if (!roster_is_current(consumer))
        return read_roster(consumer);
    return thorough ? meet_producers(consumer) : 0;
}

static int try_receive(struct party *party, void *out, bool thorough)
{
    gpupool_consumer *consumer = consumer_of(party);
    int failure = atomic_load_explicit(&party->failure, memory_order_relaxed);
    uint32_t abort = atomic_load(&party->hub->last_abort);

    int rc = has_slow_work(consumer, thorough) ? do_slow_work(consumer, thorough) : 0;
    /* What was sent on a channel that the daemon has forgotten is still delivered. */
    if (failure && failure != GPUPOOL_E_NOT_FOUND)
        return party_failure(party);
    if (rc == 0 && consumer->has_reason)
        return ending_report(consumer);
    if (rc == 0 && consumer->max_held)
        rc = check_room(consumer);
    if (rc == 0)
        rc = scan(consumer, thorough, abort, out);
    return rc == NOT_YET && thorough && failure ? party_failure(party) : rc;
}

static int watch_bell(const gpupool_consumer *consumer, int operation)
{
    struct epoll_event event = {.events = EPOLLIN | EPOLLET};

    return epoll_ctl(consumer->poll_fd, operation, consumer->party.bell, &event);
}

/* Lowers the descriptor, asks for the bell, and looks once more. Watching the bell anew raises the descriptor again. */
static int try_before_polling(gpupool_consumer *consumer, gpupool_cell *out)
{
    struct epoll_event event;

    epoll_wait(consumer->poll_fd, &event, 1, 0);
    atomic_fetch_or(&consumer->party.hub->pollers, (uint32_t)port_bit(consumer->party.port));
    int rc = try_receive(&consumer->party, out, true);
    if (rc != NOT_YET)
        watch_bell(consumer, EPOLL_CTL_MOD);
    return rc;
}

static int explain_timeout(const gpupool_consumer *consumer, int timeout_ms)
{
    const struct roster *roster = &consumer->roster;
    struct error *err = thread_error();

    /* Formatting would be most of the cost of a poll. */
    static const char no_cell[] = "no cell has arrived";
    memcpy(err->text, no_cell, sizeof(no_cell));
    if (timeout_ms != 0)
        error_append(err,
                     " on channel '%s' in %d ms; producers: %u joined, %u finished and left, %u left unfinished "
                     "and not replaced",
                     consumer->party.name, timeout_ms, count_ports(roster->joined), (unsigned)roster->finished,
                     (unsigned)roster->vacancies);
    if (timeout_ms != 0 && consumer->at_end && roster->vacancies == 0)
        error_append(err, "; the stream does not end while other consumers hold cells, which may come back");
    return error_with_status(err, GPUPOOL_E_TIMEOUT);
}

gpupool_status gpupool_receive(gpupool_consumer *consumer, int timeout_ms, gpupool_cell *out)
{
    struct party *party = (struct party *)consumer;

    int rc = party_check(party, out, __func__);
    if (rc != 0)
        return rc;
    waits_begin(party->pool);
    rc = try_receive(party, out, false);
    if (rc != NOT_YET)
        return rc;
    if (party_is_glancing(party, timeout_ms))
        return GPUPOOL_E_TIMEOUT;

    struct goal goal = {try_receive, out, &party->hub->sleepers, (uint32_t)port_bit(party->port), linger};
    rc = party_wait(party, &goal, timeout_ms);
    /* An attempt cannot vouch for the end if the roster changes during it, as when a finished producer leaves. */
    for (unsigned tries = 0; rc == NOT_YET && tries < GPUPOOL_MAX_PRODUCERS && !roster_is_current(consumer); tries++)
        rc = try_receive(party, out, true);
    if (rc == NOT_YET && consumer->poll_fd >= 0)
        rc = try_before_polling(consumer, out);
    return rc == NOT_YET ? explain_timeout(consumer, timeout_ms) : rc;
}

void gpupool_consumer_set_waits(gpupool_consumer *consumer, uint32_t flags)
{
    consumer->party.wait_flags = flags;
}

gpupool_status gpupool_consumer_done(gpupool_consumer *consumer)
{
    struct party *party = (struct party *)consumer;

    int rc = party_check(party, consumer, __func__);
    if (rc != 0)
        return rc;
    consumer->done = true;
    atomic_fetch_or(&party->hub->done, (uint32_t)port_bit(party->port));
    hub_wake_at_end(party->hub, party->bell);
    return GPUPOOL_OK;
}

gpupool_status gpupool_consumer_fd(gpupool_consumer *consumer, int *out)
{
    int rc = party_check((struct party *)consumer, out, __func__);
    if (rc != 0)
        return rc;
    if (consumer->poll_fd < 0) {
        fork_defer();
        consumer->poll_fd = fd_track(epoll_create1(EPOLL_CLOEXEC));
        fork_allow();
        if (consumer->poll_fd < 0 || watch_bell(consumer, EPOLL_CTL_ADD) < 0) {
            rc = error_errno(thread_error(), "cannot make a descriptor for channel '%s'", consumer->party.name);
            fd_close(consumer->poll_fd);
            consumer->poll_fd = -1;
            return rc;
        }
    }
    *out = consumer->poll_fd;
    return GPUPOOL_OK;
}
