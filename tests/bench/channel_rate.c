/* How many cells a channel carries, what it costs when it carries none, and how soon it recovers from a kill. */
#include <signal.h>
#include <stdio.h>

#include "common/text.h"
#include "tests/bench/transport.h"

enum {
    CELLS = 16,
    BATCHES = 501,
    BATCH = 2000,
    KILLS = 100,
};

static gpupool *connect_pool(void)
{
    gpupool *pool;

    BENCH_OK(gpupool_connect(NULL, &pool));
    return pool;
}

ROLE(counting_sink)
{
    gpupool_consumer *consumer;
    gpupool_status status;
    gpupool_cell cell;
    uint64_t count = 0;

    BENCH_OK(gpupool_consumer_open(connect_pool(), "rate", NULL, &consumer));
    bench_pin(1);
    while ((status = gpupool_receive(consumer, -1, &cell)) == GPUPOOL_OK) {
        if (*(const uint64_t *)cell.data != count++)
            bench_fail("a cell was lost or repeated");
        BENCH_OK(gpupool_release(consumer, &cell));
    }
    if (status != GPUPOOL_E_CLOSED)
        bench_fail("%s", gpupool_last_error());
    SEND(parent, count);
}

static void measure_rate(const struct bench_args *args, gpupool *pool, size_t size)
{
    unsigned batches = args->quick ? 1 : BATCHES;
    struct child *sink = child_start("counting_sink", NULL);
    gpupool_producer *producer;
    double rates[BATCHES];
    uint64_t sent = 0, received;
    gpupool_cell cell;
    char work[128];

    BENCH_OK(
        gpupool_producer_open(pool, "rate", GPUPOOL_HOST, size, CELLS, CHANNEL_OPTIONS(.min_consumers = 1), &producer));
    bench_pin(0);
    for (unsigned batch = 0; batch < batches; batch++) {
        uint64_t start = now_ns();

        for (int i = 0; i < BATCH; i++) {
            BENCH_OK(gpupool_acquire(producer, -1, &cell));
            *(uint64_t *)cell.data = sent++;
            BENCH_OK(gpupool_send(producer, &cell));
        }
        rates[batch] = BATCH * 1e3 / (double)(now_ns() - start);
    }
    bench_pin(-1);
    BENCH_OK(gpupool_producer_finish(producer, -1));
    RECEIVE(sink, received);
    if (received != sent)
        bench_fail("the stream ended early");
    child_finish(sink);
    gpupool_producer_close(producer);

    snprintf(work, sizeof(work), "a stream through %d cells of %s", CELLS, size_text(size).chars);
    bench_report((struct figure){work, bench_percentile(rates, batches, 0.5), "M cells/s", .goal = GOAL_AT_LEAST, 5});
}

ROLE(holding_sink)
{
    gpupool_consumer *consumer;
    gpupool_cell cell;

    BENCH_OK(gpupool_consumer_open(connect_pool(), "held", NULL, &consumer));
    child_signal(parent);
    BENCH_OK(gpupool_receive(consumer, -1, &cell));
    child_signal(parent);
    child_linger();
}

static void measure_idling(const struct bench_args *args)
{
    struct child *sink = child_start("holding_sink", NULL);

    child_await(sink);
    uint64_t used = process_cpu_ns(sink->pid), start = now_ns();
    sleep_ms(args->quick ? 100 : 5000);
    double share = (double)(process_cpu_ns(sink->pid) - used) / (double)(now_ns() - start);
    child_kill(sink);
    bench_report((struct figure){"a consumer that waits", share * 100, "% of a core", .goal = GOAL_AT_MOST, 1});
}

static void measure_recovery(const struct bench_args *args, gpupool *pool)
{
    unsigned kills = args->quick ? 2 : KILLS;
    gpupool_producer *producer;
    gpupool_cell cell;
    double ms[KILLS];

    BENCH_OK(gpupool_producer_open(pool, "held", GPUPOOL_HOST, 64, 1, NULL, &producer));
    BENCH_OK(gpupool_acquire(producer, -1, &cell));
    for (unsigned i = 0; i < kills; i++) {
        struct child *sink = child_start("holding_sink", NULL);

        child_await(sink);
        BENCH_OK(gpupool_send(producer, &cell));
        child_await(sink);
        uint64_t start = now_ns();
        kill(sink->pid, SIGKILL);
        BENCH_OK(gpupool_acquire(producer, PATIENCE_MS, &cell));
        ms[i] = (double)(now_ns() - start) / NS_PER_MS;
        child_wait(sink);
    }
    gpupool_producer_close(producer);
    bench_report((struct figure){"from SIGKILL of a consumer to its cell, at worst", bench_percentile(ms, kills, 1),
                                 "ms", .goal = GOAL_AT_MOST, 100});
}

static void run(const struct bench_args *args)
{
    daemon_start(NULL);
    gpupool *pool = connect_pool();

    measure_rate(args, pool, 64);
    measure_rate(args, pool, MIB);
    measure_rate(args, pool, args->quick ? 2 * MIB : FRAME_4K);
    measure_recovery(args, pool);
    measure_idling(args);
    gpupool_disconnect(pool);
}

BENCHMARK(run, "channel-rate", BENCH_HOST, "cells a second, recovery from a kill, and the cost of waiting")
