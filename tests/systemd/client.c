/*
 * usage: systemd-test-client ROLE host|ORDINAL
 *
 * The clients of ./scenario. Some roles act once. The others work until SIGTERM, and write one byte for each round
 * that came out right. Any wrong byte or unexpected error ends the process with status 1.
 */
#include <err.h>
#include <gpupool/gpupool.h>
#include <inttypes.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base.h"
#include "tests/support/device.h"

enum {
    SIZE = 256 << 10,
    CELLS = 4,
    WEIGHT = 0x5a,
    HELD = 0xc3,
    PAUSE_MS = 10,
};

static gpupool *pool;
static int device;
static char bundle_name[32], channel_name[32];
static volatile sig_atomic_t stopping;

#define CHECK(call) check(call, #call)

static void check(gpupool_status status, const char *call)
{
    if (status != GPUPOOL_OK)
        errx(1, "%s: %s: %s", call, gpupool_status_name(status), gpupool_last_error());
}

static void check_bytes(const void *memory, unsigned char value, const char *what)
{
    if (!device_is_filled(device, memory, value, SIZE))
        errx(1, "wrong bytes in %s on device %d", what, device);
}

static void count_round(void)
{
    if (write(STDOUT_FILENO, ".", 1) != 1)
        err(1, "write");
    usleep(PAUSE_MS * 1000);
}

static void publish(void)
{
    gpupool_block_spec spec = {.tag = "weight", .dtype = GPUPOOL_DTYPE_U8, .ndim = 1, .shape = {SIZE}};
    gpupool_bundle *bundle;
    gpupool_block block;

    CHECK(gpupool_bundle_create(pool, bundle_name, device, &spec, 1, NULL, &bundle));
    CHECK(gpupool_bundle_find(bundle, "weight", &block));
    device_fill(device, block.data, WEIGHT, SIZE);
    CHECK(gpupool_bundle_commit(bundle, NULL));
    gpupool_bundle_close(bundle);
}

/* The bundle stays open until the context ends. */
static const void *open_weights(void)
{
    gpupool_bundle *bundle;
    gpupool_block block;

    CHECK(gpupool_bundle_open(pool, bundle_name, NULL, &bundle));
    CHECK(gpupool_bundle_find(bundle, "weight", &block));
    return block.data;
}

static void attach(void)
{
    check_bytes(open_weights(), WEIGHT, "the bundle");
}

static void remove_bundle(void)
{
    CHECK(gpupool_bundle_remove(pool, bundle_name));
}

static void print_limit(void)
{
    size_t limit;

    CHECK(gpupool_mem_info(pool, device, NULL, &limit));
    printf("%zu\n", limit);
}

static void hold(void)
{
    const void *weights = open_weights();
    void *memory;

    CHECK(gpupool_alloc(pool, device, SIZE, &memory));
    device_fill(device, memory, HELD, SIZE);
    while (!stopping) {
        check_bytes(memory, HELD, "an allocation");
        check_bytes(weights, WEIGHT, "the bundle");
        count_round();
    }
    CHECK(gpupool_free(pool, memory));
}

/* Each round needs the daemon, and overwrites whatever it is granted. */
static void churn(void)
{
    while (!stopping) {
        void *memory;
        gpupool_status status = gpupool_alloc(pool, device, SIZE, &memory);

        if (status == GPUPOOL_OK) {
            device_fill(device, memory, 0xff, SIZE);
            CHECK(gpupool_free(pool, memory));
            status = gpupool_trim(pool);
        }
        if (status == GPUPOOL_E_NO_DAEMON) {
            usleep(PAUSE_MS * 1000);
            continue;
        }
        CHECK(status);
        count_round();
    }
}

static void produce(void)
{
    gpupool_channel_options options = {.struct_size = sizeof(options), .min_consumers = 1};
    gpupool_producer *producer;
    gpupool_cell cell;

    CHECK(gpupool_producer_open(pool, channel_name, device, SIZE, CELLS, &options, &producer));
    for (uint64_t sent = 0; !stopping;) {
        gpupool_status status = gpupool_acquire(producer, PAUSE_MS, &cell);
        if (status == GPUPOOL_E_TIMEOUT)
            continue;
        CHECK(status);
        device_fill(device, cell.data, (unsigned char)sent++, SIZE);
        CHECK(gpupool_send(producer, &cell));
        count_round();
    }
    gpupool_producer_close(producer);
}

static void consume(void)
{
    gpupool_consumer *consumer;
    gpupool_cell cell;

    CHECK(gpupool_consumer_open(pool, channel_name, NULL, &consumer));
    for (uint64_t received = 0; !stopping;) {
        gpupool_status status = gpupool_receive(consumer, PAUSE_MS, &cell);
        if (status == GPUPOOL_E_TIMEOUT)
            continue;
        CHECK(status);
        if (cell.sequence != received)
            errx(1, "cell %" PRIu64 " came instead of %" PRIu64, cell.sequence, received);
        check_bytes(cell.data, (unsigned char)received++, "a cell");
        CHECK(gpupool_release(consumer, &cell));
        count_round();
    }
    gpupool_consumer_close(consumer);
}

static void stop(int signal_number)
{
    (void)signal_number;
    stopping = true;
}

static const struct {
    const char *name;
    void (*run)(void);
} roles[] = {
    {"publish", publish}, {"attach", attach}, {"remove", remove_bundle}, {"limit", print_limit},
    {"hold", hold},       {"churn", churn},   {"produce", produce},      {"consume", consume},
};

int main(int argc, char **argv)
{
    size_t role = 0;

    while (argc == 3 && role < ARRAY_SIZE(roles) && strcmp(roles[role].name, argv[1]) != 0)
        role++;
    if (argc != 3 || role == ARRAY_SIZE(roles))
        errx(2, "give a role and a device");
    device = strcmp(argv[2], "host") == 0 ? GPUPOOL_HOST : (int)strtol(argv[2], NULL, 10);
    snprintf(bundle_name, sizeof(bundle_name), "weights-%s", argv[2]);
    snprintf(channel_name, sizeof(channel_name), "frames-%s", argv[2]);

    sigaction(SIGTERM, &(struct sigaction){.sa_handler = stop, .sa_flags = SA_RESTART}, NULL);
    CHECK(gpupool_connect(NULL, &pool));
    roles[role].run();
    gpupool_disconnect(pool);
    return 0;
}
