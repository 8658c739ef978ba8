#include "tests/faults/scenarios.h"

#include <fcntl.h>
#include <gpupool/binding.h>

enum {
    SIZE = 3000,
    CELLS = 2,
    MANY_TICKETS = 20,
    WAIT_MS = 1000, /* for the other context of this process */
};

/* A failure must not blame the caller, or claim that something exists which does not. */
static bool succeeded(gpupool_status status, const char *call)
{
    if (status == GPUPOOL_OK)
        return true;
    const char *why = gpupool_last_error();
    printf("%s gave %s: %s\n", call, gpupool_status_name(status), why);
    if (strlen(why) < sizeof("too short") || status == GPUPOOL_E_INVALID || status == GPUPOOL_E_PROTOCOL ||
        status == GPUPOOL_E_EXISTS || status == GPUPOOL_E_DENIED || status == GPUPOOL_E_FORKED)
        die("that is not a clear error");
    return false;
}

#define OK(call) succeeded(call, #call)

/* The test's own driver calls must not fail. */
static void shield(bool on)
{
    if (test_device != GPUPOOL_HOST)
        ((__typeof__(&fakecuda_shield))device_driver_symbol("fakecuda_shield"))(on);
}

static bool fill(void *memory, unsigned char value)
{
    shield(true);
    device_fill(test_device, memory, value, SIZE);
    shield(false);
    return true;
}

static bool holds(const void *memory, unsigned char value)
{
    shield(true);
    assert_filled(memory, value, SIZE);
    shield(false);
    return true;
}

static void *stream_new(void)
{
    shield(true);
    void *stream = device_stream_create(test_device, DEVICE_STREAM_NON_BLOCKING);
    shield(false);
    return stream;
}

static bool allocation(struct contexts *contexts)
{
    gpupool *pool = contexts->first;
    void *small = NULL, *large = NULL, *queued = NULL;
    gpupool_device_info devices[4];
    gpupool_range range;
    size_t count = 0;

    bool ok = OK(gpupool_devices(pool, devices, ARRAY_SIZE(devices), &count)) &&
              OK(gpupool_alloc(pool, test_device, SIZE, &small)) && fill(small, 1) &&
              OK(gpupool_alloc(pool, test_device, 5 * MIB, &large)) && fill(large, 2);
    void *stream = ok ? stream_new() : NULL;
    ok = ok && OK(gpupool_alloc_async(pool, test_device, SIZE, stream, &queued)) && fill(queued, 3) &&
         OK(gpupool_find(pool, small, &range)) && OK(gpupool_mem_info(pool, test_device, &count, NULL)) &&
         holds(small, 1) && holds(large, 2) && holds(queued, 3);
    ok &= OK(gpupool_free_async(pool, queued, stream));
    ok &= OK(gpupool_free(pool, large));
    ok &= OK(gpupool_free(pool, small));
    return ok && OK(gpupool_trim(pool));
}

static bool tickets(struct contexts *contexts)
{
    gpupool_share_options held = {.struct_size = sizeof(held), .hold_ms = 50};
    void *memory = NULL, *opened = NULL, *again = NULL, *next = NULL;
    gpupool_ticket ticket;

    bool ok = OK(gpupool_alloc(contexts->first, test_device, SIZE, &memory)) && fill(memory, 4) &&
              OK(gpupool_share(contexts->first, memory, &held, &ticket)) &&
              OK(gpupool_open(contexts->second, &ticket, &opened, NULL)) &&
              OK(gpupool_open(contexts->second, &ticket, &again, NULL));
    ok &= OK(gpupool_free(contexts->first, memory));
    ok = ok && OK(gpupool_alloc(contexts->first, test_device, SIZE, &next)) && fill(next, 5) && holds(opened, 4);
    ok &= OK(gpupool_free(contexts->second, again));
    ok &= OK(gpupool_free(contexts->second, opened));
    ok &= OK(gpupool_free(contexts->first, next));
    return ok && OK(gpupool_trim(contexts->second)) && OK(gpupool_trim(contexts->first));
}

static bool holds_with_a_pipe(struct contexts *contexts)
{
    gpupool_hold_options options = {.struct_size = sizeof(options), .hold_ms = -1, .flags = GPUPOOL_HOLD_WATCH};
    void *memory = NULL, *opened = NULL;
    gpupool_ticket ticket;
    uint64_t hold;
    int ends[2];

    MUST(pipe2(ends, O_CLOEXEC) == 0 && write(ends[1], "m", 1) == 1);
    options.ticket = &ticket;
    options.fd = ends[1];
    bool ok = OK(gpupool_alloc(contexts->first, test_device, SIZE, &memory)) && fill(memory, 4) &&
              OK(gpupool_share(contexts->first, memory, NULL, &ticket)) &&
              OK(gpupool_hold(contexts->first, &options, &hold));
    ok &= OK(gpupool_free(contexts->first, memory));
    ok = ok && OK(gpupool_open(contexts->second, &ticket, &opened, NULL)) && holds(opened, 4);
    ok &= OK(gpupool_free(contexts->second, opened));
    close(ends[0]);
    close(ends[1]);
    return ok;
}

/* Enough of them for the library to leave its shares and releases in shared memory. */
static bool many_tickets(struct contexts *contexts)
{
    bool ok = true;

    for (unsigned char i = 0; ok && i < MANY_TICKETS; i++) {
        void *memory = NULL, *opened = NULL;
        gpupool_ticket ticket;

        ok = OK(gpupool_alloc(contexts->first, test_device, SIZE, &memory)) && fill(memory, i) &&
             OK(gpupool_share(contexts->first, memory, NULL, &ticket)) &&
             (i < MANY_TICKETS - 2 || (OK(gpupool_open(contexts->second, &ticket, &opened, NULL)) && holds(opened, i)));
        ok &= OK(gpupool_free(contexts->second, opened));
        ok &= OK(gpupool_free(contexts->first, memory));
    }
    return ok;
}

static bool publish(gpupool *pool, unsigned char value, uint32_t flags)
{
    gpupool_block_spec spec = {.tag = "weights", .dtype = GPUPOOL_DTYPE_U8, .ndim = 1, .shape = {SIZE}};
    gpupool_bundle_options options = {.struct_size = sizeof(options), .flags = GPUPOOL_BUNDLE_REPLACE | flags};
    gpupool_bundle *draft = NULL;
    unsigned char bytes[SIZE];

    bool ok = OK(gpupool_bundle_create(pool, SCENARIO_BUNDLE, test_device, &spec, 1, &options, &draft)) &&
              OK(gpupool_bundle_set_metadata(draft, "key", "value")) &&
              OK(gpupool_bundle_write(draft, 0, 0, memset(bytes, value, SIZE), SIZE)) &&
              OK(gpupool_bundle_commit(draft, NULL));
    gpupool_bundle_close(draft);
    return ok;
}

static bool reads(gpupool_bundle *bundle, unsigned char value)
{
    unsigned char bytes[SIZE];

    if (!OK(gpupool_bundle_read(bundle, 0, 0, bytes, SIZE)))
        return false;
    assert_true(device_is_filled(DEVICE_HOST, bytes, value, SIZE));
    return true;
}

/* An IPC node stays with a process that has lost its connection, until it exits, and the refusal names that process. */
static bool spill(gpupool *pool)
{
    gpupool_status status = test_device == GPUPOOL_HOST ? GPUPOOL_OK : gpupool_bundle_spill(pool, SCENARIO_BUNDLE);

    return !(status == GPUPOOL_E_DENIED && test_variant == ON_IPC) && OK(status);
}

static bool bundles(struct contexts *contexts)
{
    gpupool_bundle *old = NULL, *new = NULL;
    gpupool_bundle_listing *listing = NULL;

    bool ok = publish(contexts->first, 6, 0) &&
              OK(gpupool_bundle_open(contexts->second, SCENARIO_BUNDLE, NULL, &old)) &&
              publish(contexts->first, 7, 0) && OK(gpupool_bundle_list(contexts->first, NULL, &listing)) &&
              spill(contexts->first) && OK(gpupool_bundle_open(contexts->second, SCENARIO_BUNDLE, NULL, &new)) &&
              OK(gpupool_bundle_remove(contexts->first, SCENARIO_BUNDLE)) && reads(old, 6) && reads(new, 7);
    gpupool_bundle_listing_free(listing);
    gpupool_bundle_close(old);
    gpupool_bundle_close(new);
    return ok;
}

/* A holder that cannot pass its page, or cannot tell that its work has finished, keeps the memory. */
static bool takes_a_turn(gpupool *pool, gpupool_bundle *bundle, unsigned char value)
{
    if (!OK(gpupool_bundle_sleep(bundle)))
        return false;
    gpupool_status status = gpupool_bundle_spill(pool, SCENARIO_BUNDLE);
    return status != GPUPOOL_E_DENIED && OK(status) && OK(gpupool_bundle_wake(bundle, WAIT_MS)) && reads(bundle, value);
}

/* The second turn finds the host copy made and pinned. */
static bool turns(struct contexts *contexts)
{
    gpupool_bundle *bundle = NULL;

    bool ok = publish(contexts->first, 11, GPUPOOL_BUNDLE_SPILLABLE) &&
              OK(gpupool_bundle_open(contexts->second, SCENARIO_BUNDLE, NULL, &bundle)) &&
              takes_a_turn(contexts->first, bundle, 11) && takes_a_turn(contexts->first, bundle, 11) &&
              OK(gpupool_bundle_remove(contexts->first, SCENARIO_BUNDLE));
    gpupool_bundle_close(bundle);
    return ok;
}

static bool pass_cell(gpupool_producer *producer, gpupool_consumer *consumer, unsigned char value, void *stream)
{
    gpupool_cell cell;

    return OK(gpupool_acquire(producer, WAIT_MS, &cell)) && fill(cell.data, value) &&
           OK(stream ? gpupool_send_async(producer, &cell, stream) : gpupool_send(producer, &cell)) &&
           OK(gpupool_receive(consumer, WAIT_MS, &cell)) && holds(cell.data, value) &&
           OK(stream ? gpupool_release_async(consumer, &cell, stream) : gpupool_release(consumer, &cell));
}

/* Its text takes more than the one page that the first field has backed. */
static bool pass_record(gpupool_producer *producer, gpupool_consumer *consumer)
{
    char text[2 * SIZE] = {0};
    gpupool_field field;
    gpupool_cell cell;
    const char *got;
    void *data;

    memset(text, 't', sizeof(text) - 1);
    bool ok = OK(gpupool_acquire(producer, WAIT_MS, &cell)) &&
              OK(gpupool_field_add_array(&cell, "frame", GPUPOOL_DTYPE_U8, 1, &(uint64_t){SIZE}, &data)) &&
              fill(data, 12) && OK(gpupool_field_set_text(&cell, "text", text)) && OK(gpupool_send(producer, &cell)) &&
              OK(gpupool_receive(consumer, WAIT_MS, &cell)) && OK(gpupool_field_find(&cell, "frame", &field)) &&
              holds(field.data, 12) && OK(gpupool_field_get_text(&cell, "text", &got));
    if (ok)
        assert_string_equal(got, text);
    return ok && OK(gpupool_release(consumer, &cell));
}

static bool pass_abort(gpupool_producer *producer, gpupool_consumer *consumer)
{
    if (!OK(gpupool_producer_abort(producer, "unplugged")))
        return false;
    gpupool_status status = gpupool_receive(consumer, WAIT_MS, &(gpupool_cell){0});
    if (status != GPUPOOL_E_ABORTED) {
        assert_false(OK(status));
        return false;
    }
    assert_string_equal(gpupool_consumer_abort_reason(consumer), "unplugged");
    return true;
}

static bool channels(struct contexts *contexts)
{
    gpupool_channel_options options = {.struct_size = sizeof(options), .min_consumers = 1};
    gpupool_producer *producer = NULL;
    gpupool_consumer *consumer = NULL;
    gpupool_channel_info *list = NULL;
    static unsigned runs;
    size_t count = 0;
    char name[32];
    int fd = -1;

    snprintf(name, sizeof(name), "frames-%d-%u", getpid(), runs++);
    bool ok = OK(gpupool_consumer_open(contexts->second, name, NULL, &consumer)) &&
              OK(gpupool_consumer_fd(consumer, &fd)) &&
              OK(gpupool_producer_open(contexts->first, name, test_device, SIZE, CELLS, &options, &producer)) &&
              OK(gpupool_producer_fd(producer, &fd)) && pass_record(producer, consumer) &&
              pass_cell(producer, consumer, 8, NULL) && pass_cell(producer, consumer, 9, stream_new()) &&
              pass_cell(producer, consumer, 10, NULL) &&
              OK(gpupool_channel_list(contexts->first, NULL, &list, &count)) && pass_abort(producer, consumer);
    gpupool_channel_list_free(list);
    gpupool_producer_close(producer);
    gpupool_consumer_close(consumer);
    return ok;
}

const struct scenario scenarios[] = {{"allocation", allocation},
                                     {"tickets", tickets},
                                     {"holds", holds_with_a_pipe},
                                     {"notes", many_tickets},
                                     {"bundles", bundles},
                                     {"channels", channels},
                                     {"turns", turns}};

bool scenario_run(const struct scenario *scenario, struct contexts *contexts)
{
    return (contexts->first || OK(gpupool_connect(NULL, &contexts->first))) &&
           (contexts->second || OK(gpupool_connect(NULL, &contexts->second))) && scenario->run(contexts);
}
