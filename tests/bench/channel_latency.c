/*
 * One-way latency, as half a round trip between two processes. The same two processes take the transports in turns, in
 * short batches, so that all of them see the same cores and the same noise. The figure is the median batch.
 */
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/cpus.h"
#include "common/text.h"
#include "tests/bench/transport.h"

enum {
    BATCHES = 301,
    TRIPS = 100, /* in a batch */
    CELLS = 4,
};

/* ---- The floor: one cache line ---- */

static _Atomic uint64_t *line;
static uint64_t line_seen;
static unsigned line_side;

static void line_open(struct transport_setup setup)
{
    int fd = open(scratch_path("line").chars, O_RDWR | O_CREAT | O_CLOEXEC, 0600);

    MUST(fd >= 0 && ftruncate(fd, sizeof(*line)) == 0);
    MUST((line = mmap(NULL, sizeof(*line), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)) != MAP_FAILED);
    close(fd);
    line_side = setup.side;
}

static void line_send(uint64_t number)
{
    atomic_store_explicit(line, line_seen = number * 2 + line_side, memory_order_release);
}

static uint64_t line_receive(void)
{
    uint64_t word;

    while ((word = atomic_load_explicit(line, memory_order_acquire)) == line_seen)
        continue;
    line_seen = word;
    return word / 2;
}

static const struct transport line_transport = {line_open, line_send, line_receive};

/* ---- Two channels ---- */

static gpupool_producer *producer;
static gpupool_consumer *consumer;

static void channel_open(struct transport_setup setup)
{
    static const char *const names[] = {"ping", "pong"};
    const gpupool_channel_options *options =
        CHANNEL_OPTIONS(.min_consumers = 1, .spin_us = setup.sleeping ? 0 : 1000000);
    gpupool *pool;

    BENCH_OK(gpupool_connect(NULL, &pool));
    BENCH_OK(gpupool_consumer_open(pool, names[!setup.side], options, &consumer));
    BENCH_OK(gpupool_producer_open(pool, names[setup.side], GPUPOOL_HOST, setup.size, CELLS, options, &producer));
}

static void channel_send(uint64_t number)
{
    gpupool_cell cell;

    BENCH_OK(gpupool_acquire(producer, -1, &cell));
    *(uint64_t *)cell.data = number;
    BENCH_OK(gpupool_send(producer, &cell));
}

static uint64_t channel_receive(void)
{
    gpupool_cell cell;

    BENCH_OK(gpupool_receive(consumer, -1, &cell));
    uint64_t number = *(const uint64_t *)cell.data;
    BENCH_OK(gpupool_release(consumer, &cell));
    return number;
}

static const struct transport channel_transport = {channel_open, channel_send, channel_receive};

/* The number travels in the metadata and the CPU leaves the cell alone, as it does with GPU frames. */
static void meta_send(uint64_t number)
{
    gpupool_cell cell;

    BENCH_OK(gpupool_acquire(producer, -1, &cell));
    memcpy(cell.meta, &number, sizeof(number));
    BENCH_OK(gpupool_send(producer, &cell));
}

static uint64_t meta_receive(void)
{
    gpupool_cell cell;
    uint64_t number;

    BENCH_OK(gpupool_receive(consumer, -1, &cell));
    memcpy(&number, cell.meta, sizeof(number));
    BENCH_OK(gpupool_release(consumer, &cell));
    return number;
}

static const struct transport meta_transport = {NULL, meta_send, meta_receive};

/* ---- The rally ---- */

enum {
    CHANNEL,
    META,
    ICEORYX,
    LINE,
    TRANSPORTS
};

struct rally {
    struct transport_setup setup;
    unsigned batches, trips;
};

static double play_batch(const struct transport *transport, const struct rally *rally, uint64_t number)
{
    uint64_t start = 0;

    /* The first trip only brings the two sides together. */
    for (unsigned trip = 0; trip <= rally->trips; trip++, number++) {
        if (trip == 1)
            start = now_ns();
        if (rally->setup.side == 0)
            transport->send(number);
        if (transport->receive() != number)
            bench_fail("a message was lost or repeated");
        if (rally->setup.side == 1)
            transport->send(number);
    }
    return (double)(now_ns() - start) / rally->trips / 2;
}

ROLE(player)
{
    static double samples[TRANSPORTS][BATCHES];
    double medians[TRANSPORTS];
    struct rally rally;

    RECEIVE(parent, rally);
    const struct transport *transports[TRANSPORTS] = {
        [CHANNEL] = &channel_transport,
        [META] = rally.setup.sleeping ? NULL : &meta_transport,
        [ICEORYX] = &iceoryx_transport,
        [LINE] = rally.setup.sleeping ? NULL : &line_transport,
    };
    for (int i = 0; i < TRANSPORTS; i++)
        if (transports[i] && transports[i]->open)
            transports[i]->open(rally.setup);
    bench_pin(rally.setup.sleeping ? 0 : (int)rally.setup.side);

    for (unsigned batch = 0; batch < rally.batches; batch++)
        for (int i = 0; i < TRANSPORTS; i++)
            if (transports[i])
                samples[i][batch] = play_batch(transports[i], &rally, 1 + (uint64_t)batch * (rally.trips + 1));
    for (int i = 0; i < TRANSPORTS; i++)
        medians[i] = bench_percentile(samples[i], rally.batches, 0.5);
    SEND(parent, medians);
    child_await(parent);
}

static void play(const struct bench_args *args, size_t size, bool sleeping, double medians[TRANSPORTS])
{
    struct rally rally = {{0, size, sleeping}, args->quick ? 3 : BATCHES, args->quick ? 3 : TRIPS};
    struct child *players[2];

    unlink(scratch_path("line").chars);
    for (rally.setup.side = 0; rally.setup.side < 2; rally.setup.side++) {
        players[rally.setup.side] = child_start("player", NULL);
        SEND(players[rally.setup.side], rally);
    }
    for (int side = 1; side >= 0; side--)
        child_receive(players[side], medians, TRANSPORTS * sizeof(*medians));
    for (int side = 0; side < 2; side++) {
        child_signal(players[side]);
        child_finish(players[side]);
    }
}

static void report_polling(size_t size, const double ns[TRANSPORTS])
{
    char work[128];

    snprintf(work, sizeof(work), "one way, polling, cells of %s", size_text(size).chars);
    bench_report((struct figure){work, ns[CHANNEL], "ns", "cache-line ping-pong", ns[LINE], GOAL_AT_MOST, 2.5});
    if (roudi_start)
        bench_report((struct figure){work, ns[CHANNEL], "ns", "iceoryx", ns[ICEORYX], GOAL_TIMES_FASTER, 4});
    snprintf(work, sizeof(work), "one way, polling, metadata only, cells of %s", size_text(size).chars);
    bench_report((struct figure){work, ns[META], "ns", "cache-line ping-pong", ns[LINE], GOAL_AT_MOST, 2.5});
}

/* With no other core, this is the time of the instructions alone. */
static void report_alone(const struct bench_args *args)
{
    struct rally rally = {.batches = args->quick ? 3 : BATCHES, .trips = args->quick ? 3 : TRIPS};
    static double samples[BATCHES];
    gpupool *pool;

    BENCH_OK(gpupool_connect(NULL, &pool));
    BENCH_OK(gpupool_producer_open(pool, "alone", GPUPOOL_HOST, 64, CELLS, NULL, &producer));
    BENCH_OK(gpupool_consumer_open(pool, "alone", NULL, &consumer));
    for (unsigned batch = 0; batch < rally.batches; batch++)
        samples[batch] = 2 * play_batch(&channel_transport, &rally, 1);
    gpupool_disconnect(pool);
    bench_report((struct figure){"acquire, send, receive and release on one thread",
                                 bench_percentile(samples, rally.batches, 0.5), "ns"});
}

static void run(const struct bench_args *args)
{
    static const size_t sizes[] = {64, MIB, FRAME_4K};
    double ns[TRANSPORTS];

    if (usable_cpus(2) < 2)
        bench_skip("polling needs two cores");
    daemon_start(NULL);
    report_alone(args);
    pid_t roudi = roudi_start ? roudi_start() : 0;
    for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
        play(args, sizes[i], false, ns);
        report_polling(sizes[i], ns);
    }
    for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
        char work[128];

        play(args, sizes[i], true, ns);
        snprintf(work, sizeof(work), "one way, sleeping, one core, cells of %s", size_text(sizes[i]).chars);
        bench_report(roudi ? (struct figure){work, ns[CHANNEL], "ns", "iceoryx waitset", ns[ICEORYX], GOAL_AT_MOST, 1}
                           : (struct figure){work, ns[CHANNEL], "ns"});
    }
    if (!roudi)
        bench_skip("no comparison with iceoryx: install iceoryx and libiceoryx-binding-c-dev, and build again");
    roudi_stop(roudi);
}

BENCHMARK(run, "channel-latency", BENCH_HOST, "a cell from one process to another, against a cache line and iceoryx")
