#include "client/lib/channel/producer_wait.h"

#include "client/lib/channel/watcher.h"
#include "common/text.h"

enum {
    MAX_PAUSES = 32
};

/* With all its cells out, a producer loses nothing by letting a few come back before it looks again. */
static unsigned linger(struct party *party, unsigned most)
{
    unsigned pauses = (unsigned)min_u64(min_u64(2 * producer_of(party)->cells.board.n_cells, MAX_PAUSES), most);

    for (unsigned i = 0; i < pauses; i++)
        cpu_relax();
    return pauses;
}

int producer_wait(gpupool_producer *producer, int (*attempt)(struct party *, void *, bool), void *arg, int timeout_ms)
{
    struct goal goal = {.attempt = attempt,
                        .arg = arg,
                        .sleepers = &producer->cells.board.head->sleeper,
                        .flag = SLEEPER_WAITS,
                        .linger = linger};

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

void producer_name_holders(const gpupool_producer *producer, struct error *err)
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

int producer_explain_timeout(const gpupool_producer *producer, bool finishing)
{
    struct error *err = thread_error();

    if (producer->min_consumers > 0)
        return too_few_consumers(producer, "min_consumers", producer->min_consumers, producer_members(producer));
    if (!finishing && !producer_has_kept_consumers(producer))
        return too_few_consumers(producer, "keep_consumers", producer->keep_consumers,
                                 board_holding_members(producer_members(producer)));
    error_format(err,
                 finishing ? "not all that was sent from the %u cells on channel '%s' can be delivered yet"
                           : "none of the producer's %u cells on channel '%s' is free",
                 producer->cells.board.n_cells, producer->party.name);
    producer_name_holders(producer, err);
    return error_with_status(err, GPUPOOL_E_TIMEOUT);
}
