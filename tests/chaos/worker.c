#include "tests/chaos/worker.h"

#include <inttypes.h>

#include "tests/chaos/exec.h"
#include "tests/chaos/jobs.h"

enum {
    HELD = 8,
    CELLS = 4,
    CELL_SIZE = 16 << 10,
    BURST = 4,
    ALLOC_TIMEOUT_MS = 500,
};

/* An allocation or an opened ticket. */
struct held {
    void *memory;
    size_t size;
    uint64_t stamp;
};

static struct {
    uint64_t random;
    uint64_t outages; /* as the action began */
    bool is_patient;  /* its contexts wait for memory */
    gpupool *pool;    /* for bundles and channels, which survive a restart only with VMM */
    gpupool *leases;  /* for allocations and tickets; a second context if those travel by IPC handle */
    struct held held[HELD];
    gpupool_producer *producer;
    unsigned produces_on;
    gpupool_consumer *consumer;
    bool has_cell;
    gpupool_cell cell; /* kept over other actions, and checked again when it is released */
} self;

bool worked(gpupool_status status, gpupool_status allowed, const char *call)
{
    if (status == GPUPOOL_E_NO_DEVICE && (self.outages % 2 == 1 || self.outages != board->outages))
        return false;
    if (status != GPUPOOL_OK && status != allowed && status != GPUPOOL_E_NO_DAEMON && status != GPUPOOL_E_NO_MEMORY)
        die("%s gave %s: %s", call, gpupool_status_name(status), gpupool_last_error());
    return status == GPUPOOL_OK;
}

static unsigned below(uint64_t limit)
{
    return (unsigned)(random_next(&self.random) % limit);
}

static void let_go(struct held *held)
{
    if (!held->memory)
        return;
    stamp_check(test_device, held->memory, held->size, held->stamp, "an allocation");
    assert_ok(gpupool_free(self.leases, held->memory));
    held->memory = NULL;
}

static struct held *free_any(void)
{
    struct held *held = &self.held[below(HELD)];

    let_go(held);
    return held;
}

static void allocate(void)
{
    struct held *held = free_any();

    held->size = 1 + below(below(32) == 0 ? 3 * MIB : 32 * KIB);
    held->stamp = random_next(&self.random);
    if (!WORKED(gpupool_alloc(self.leases, test_device, held->size, &held->memory), GPUPOOL_OK))
        return;
    stamp_write(test_device, held->memory, held->size, held->stamp);
    board->tallies[TALLY_ALLOCATIONS]++;
}

/* Only a few of these fit at once, so that requests wait in line, have turns, time out and are killed there. */
static void allocate_much(void)
{
    size_t available, limit;
    uint64_t stamp = random_next(&self.random);
    char *memory;

    if (!self.is_patient || !WORKED(gpupool_mem_info(self.leases, test_device, &available, &limit), GPUPOOL_OK))
        return;
    size_t size = limit / 3 + below(limit / 8);
    if (!WORKED(gpupool_alloc(self.leases, test_device, size, (void **)&memory), GPUPOOL_OK))
        return;
    board->tallies[TALLY_WAITS] += available < size;
    stamp_write(test_device, memory + size - KIB, KIB, stamp);
    allocate();
    stamp_check(test_device, memory + size - KIB, KIB, stamp, "a large allocation");
    assert_ok(gpupool_free(self.leases, memory));
    next_call_if_ipc(self.leases);
}

static uint64_t offer_check(const uint64_t ticket[2], uint64_t stamp, uint64_t size)
{
    uint64_t state = ticket[0];

    state = random_next(&state) ^ ticket[1];
    state = random_next(&state) ^ stamp;
    state = random_next(&state) ^ size;
    return random_next(&state);
}

static void share(void)
{
    const struct held *held = &self.held[below(HELD)];
    gpupool_share_options options = {.struct_size = sizeof(options), .hold_ms = below(2) ? 0 : 200};
    struct offer *offer = &board->offers[below(TICKETS)];
    gpupool_ticket ticket;
    uint64_t words[2];

    /* Memory that was leased before a restart gets no ticket. */
    if (!held->memory || !WORKED(gpupool_share(self.leases, held->memory, &options, &ticket), GPUPOOL_E_NOT_FOUND))
        return;
    memcpy(words, &ticket, sizeof(words));
    offer->ticket[0] = words[0];
    offer->ticket[1] = words[1];
    offer->stamp = held->stamp;
    offer->size = held->size;
    offer->check = offer_check(words, held->stamp, held->size);
}

static void open_ticket(void)
{
    const struct offer *offer = &board->offers[below(TICKETS)];
    uint64_t words[2] = {offer->ticket[0], offer->ticket[1]}, stamp = offer->stamp, size = offer->size;
    gpupool_ticket ticket;

    if (offer->check != offer_check(words, stamp, size))
        return;
    struct held *held = free_any();
    memcpy(&ticket, words, sizeof(ticket));
    if (!WORKED(gpupool_open(self.leases, &ticket, &held->memory, &held->size), GPUPOOL_E_NOT_FOUND))
        return;
    assert_int_equal(held->size, size);
    held->stamp = stamp;
    stamp_check(test_device, held->memory, size, stamp, "an opened ticket");
    board->tallies[TALLY_TICKETS]++;
}

static void publish_bundle(void)
{
    /* Nobody replaces the first, so it has to survive every kill. */
    bundle_publish(self.pool, 1 + below(BUNDLES), random_next(&self.random));
}

static void verify_bundle(void)
{
    bundle_verify(self.pool, below(BUNDLES + 1));
}

static void remove_bundle(void)
{
    WORKED(gpupool_bundle_remove(self.pool, bundle_name(BUNDLES)), GPUPOOL_E_NOT_FOUND);
}

static void spill_bundle(void)
{
    if (test_device != GPUPOOL_HOST)
        WORKED(gpupool_bundle_spill(self.pool, bundle_name(below(BUNDLES))), GPUPOOL_E_DENIED);
}

static void produce(void)
{
    gpupool_channel_options options;
    gpupool_cell cell;

    if (!self.producer)
        self.produces_on = below(CHANNELS);
    const char *name = channel_describe(self.produces_on, &options);
    if (!self.producer &&
        !WORKED(gpupool_producer_open(self.pool, name, test_device, CELL_SIZE, CELLS, &options, &self.producer),
                GPUPOOL_E_LIMIT))
        return;
    for (unsigned i = 0; i < BURST && WORKED(gpupool_acquire(self.producer, 1, &cell), GPUPOOL_E_TIMEOUT); i++) {
        uint64_t stamp = random_next(&self.random);
        cell.size = 1 + below(CELL_SIZE);
        stamp_write(cell.device, cell.data, cell.size, stamp);
        memcpy(cell.meta, &stamp, sizeof(stamp));
        if (stamp % 2)
            assert_ok(gpupool_field_set_int(&cell, "stamp", (int64_t)stamp));
        if (is_queue(self.produces_on))
            job_send(self.producer, self.produces_on, &cell);
        else
            assert_ok(gpupool_send(self.producer, &cell));
    }
}

static void check_cell(void)
{
    uint64_t stamp = 0;
    int64_t field = 0;

    memcpy(&stamp, self.cell.meta, sizeof(stamp));
    stamp_check(self.cell.device, self.cell.data, self.cell.size, stamp, "a cell");
    assert_int_equal(gpupool_field_count(&self.cell), stamp % 2);
    if (stamp % 2) {
        assert_ok(gpupool_field_get_int(&self.cell, "stamp", &field));
        assert_int_equal(field, stamp);
    }
}

static void release_cell(void)
{
    if (!self.has_cell)
        return;
    check_cell();
    if (self.cell.deliveries > 0)
        job_finish(self.consumer, &self.cell);
    else
        assert_ok(gpupool_release(self.consumer, &self.cell));
    self.has_cell = false;
}

static void consume(void)
{
    gpupool_channel_options options;
    const char *name = channel_describe(below(CHANNELS), &options);

    if (!self.consumer && !WORKED(gpupool_consumer_open(self.pool, name, &options, &self.consumer), GPUPOOL_E_LIMIT))
        return;
    for (unsigned i = 0; i < BURST; i++) {
        uint64_t last_producer = self.cell.producer_id, last_sequence = self.cell.sequence;
        release_cell();
        if (!WORKED(gpupool_receive(self.consumer, 1, &self.cell), GPUPOOL_E_TIMEOUT))
            return;
        self.has_cell = true;
        check_cell();
        if (self.cell.deliveries > 0)
            job_received(&self.cell);
        else if (self.cell.producer_id == last_producer && self.cell.sequence == last_sequence)
            die("cell %" PRIu64 " arrived twice", last_sequence);
        board->tallies[TALLY_CELLS]++;
    }
}

static void leave_channels(void)
{
    release_cell();
    if (self.producer)
        jobs_hear_of_drops(self.producer);
    gpupool_consumer_close(self.consumer);
    gpupool_producer_close(self.producer);
    self.consumer = NULL;
    self.producer = NULL;
    self.cell = (gpupool_cell){0};
}

static void trim(void)
{
    WORKED(gpupool_trim(self.leases), GPUPOOL_OK);
}

static void disconnect(void)
{
    /* Sometimes the consumer is left for the disconnect to close, with the cell that it holds. */
    if (below(2)) {
        self.consumer = NULL;
        self.has_cell = false;
    }
    leave_channels();
    for (size_t i = 0; i < HELD; i++)
        let_go(&self.held[i]);
    if (self.leases != self.pool)
        gpupool_disconnect(self.leases);
    gpupool_disconnect(self.pool);
    self.pool = self.leases = NULL;
}

static bool connect_if_needed(void)
{
    gpupool_options options = {.struct_size = sizeof(options), .alloc_timeout_ms = self.is_patient * ALLOC_TIMEOUT_MS};

    if (!self.pool && !WORKED(gpupool_connect(&options, &self.pool), GPUPOOL_OK))
        return false;
    if (test_variant != ON_IPC)
        self.leases = self.pool;
    options.sharing = GPUPOOL_SHARING_IPC;
    return self.leases || WORKED(gpupool_connect(&options, &self.leases), GPUPOOL_OK);
}

static const struct action {
    unsigned weight;
    void (*take)(void);
} actions[] = {
    {25, allocate},     {14, share},       {14, open_ticket},  {3, publish_bundle}, {8, verify_bundle},
    {1, remove_bundle}, {1, spill_bundle}, {14, produce},      {14, consume},       {2, leave_channels},
    {3, trim},          {1, disconnect},   {1, allocate_much},
};

static void take_an_action(void)
{
    const struct action *action = actions;
    unsigned total = 0;

    for (size_t i = 0; i < ARRAY_SIZE(actions); i++)
        total += actions[i].weight;
    for (unsigned pick = below(total); pick >= action->weight; action++)
        pick -= action->weight;
    action->take();
}

ROLE(worker)
{
    struct orders orders;

    RECEIVE(parent, orders);
    board_map();
    self.random = orders.seed;
    self.is_patient = below(2);
    exec_prepare();
    device_make_current(test_device); /* before an outage can meet it */
    MUST(nice(10) != -1);             /* so that the kills come on time */
    for (;;) {
        self.outages = board->outages;
        if (!connect_if_needed()) {
            sleep_ms(1);
            continue;
        }
        take_an_action();
        board->actions[orders.slot]++;
        board->tallies[TALLY_ACTIONS]++;
    }
}
