/* Sleeping, waking, polling a descriptor, and long runs between processes and threads. */
#include <pthread.h>

#include "tests/system/channel.h"

#define NO_SPIN OPTIONS(.spin_us = -1)

/* A sleeper looks again by itself after this long, so a lost wake-up shows as a delay and not as a hang. */
#define LOOK_AGAIN_NS (50 * NS_PER_MS)

ROLE(idle_consumer)
{
    gpupool_consumer *consumer = open_consumer(test_connect(NULL), NULL);

    child_signal(parent);
    consume_value(consumer, 1);
}

TEST_ON(ON_HOST, an_idle_consumer_takes_under_one_percent_of_a_core)
{
    gpupool_producer *producer = open_producer(start_pool(), 1, NULL);
    struct child *child = start_stuck("idle_consumer");
    uint64_t used = process_cpu_ns(child->pid), start = now_ns();

    sleep_ms(test_rounds(1000));
    assert_true(process_cpu_ns(child->pid) - used < (now_ns() - start) / 100);
    send_value(producer, 1);
    child_finish(child);
}

ROLE(sleepy_consumer)
{
    gpupool_consumer *consumer = open_consumer(test_connect(NULL), NO_SPIN);
    gpupool_status status;
    gpupool_cell cell;
    int fd = -1;
    bool by_descriptor;

    RECEIVE(parent, by_descriptor);
    if (by_descriptor)
        assert_ok(gpupool_consumer_fd(consumer, &fd));
    while ((status = gpupool_receive(consumer, by_descriptor ? 0 : -1, &cell)) != GPUPOOL_E_CLOSED) {
        if (status == GPUPOOL_E_TIMEOUT)
            assert_true(is_readable(fd, PATIENCE_MS));
        else
            assert_ok(gpupool_release(consumer, &cell));
    }
}

/* With one cell, each side sleeps for each cell. */
static void pass_cells_to_a_sleeper(bool by_descriptor, bool one_core)
{
    gpupool_producer *producer = open_producer(start_pool(), 1, OPTIONS(.spin_us = -1, .min_consumers = 1));
    unsigned rounds = test_rounds(3000), late = 0;
    uint64_t random = 5;
    cpu_set_t cpus = {0};

    CPU_SET(sched_getcpu(), &cpus);
    MUST(!one_core || sched_setaffinity(0, sizeof(cpus), &cpus) == 0);
    struct child *child = child_start("sleepy_consumer", NULL);
    SEND(child, by_descriptor);
    for (unsigned round = 0; round < rounds; round++) {
        uint64_t start = now_ns(), gap = next_random(&random) % 3000;

        while (now_ns() < start + gap)
            continue;
        send_value(producer, 1);
        late += now_ns() - start >= LOOK_AGAIN_NS;
    }
    assert_ok(gpupool_producer_finish(producer, 0));
    child_finish(child);
    assert_in_range(late, 0, rounds / 300); /* a loaded machine makes a few */
}

TEST_ON(ON_HOST, no_wake_up_is_lost_on_one_core)
{
    pass_cells_to_a_sleeper(false, true);
}

TEST_ON(ON_HOST, no_wake_up_is_lost_between_cores)
{
    pass_cells_to_a_sleeper(false, false);
}

TEST_ON(ON_HOST, no_wake_up_is_lost_through_the_descriptor)
{
    pass_cells_to_a_sleeper(true, false);
}

TEST(each_descriptor_is_readable_until_its_consumer_has_heard_everything)
{
    gpupool *pool = start_pool();
    gpupool_consumer *consumers[] = {open_consumer(pool, NULL), open_consumer(pool, NULL)};
    gpupool_producer *producer = open_producer(pool, 2, NULL);
    int fds[2];

    for (int i = 0; i < 2; i++) {
        assert_ok(gpupool_consumer_fd(consumers[i], &fds[i]));
        assert_receive(consumers[i], 0, GPUPOOL_E_TIMEOUT);
    }
    send_value(producer, 1);
    send_value(producer, 2);
    for (int i = 0; i < 2; i++) {
        for (unsigned char value = 1; value <= 2; value++) {
            assert_true(is_readable(fds[i], 0));
            consume_value(consumers[i], value);
        }
        assert_receive(consumers[i], 0, GPUPOOL_E_TIMEOUT);
    }
    WAIT_UNTIL(gpupool_receive(consumers[0], 0, &(gpupool_cell){0}) == GPUPOOL_E_TIMEOUT && !is_readable(fds[0], 5));
    assert_ok(gpupool_producer_finish(producer, 0));
    assert_true(is_readable(fds[0], 0));
    assert_receive(consumers[0], 0, GPUPOOL_E_CLOSED);
    assert_true(is_readable(fds[0], 0));
}

static void interrupt_later(int signal, siginfo_t *info, void *context)
{
    (void)signal, (void)context;
    gpupool_interrupt(info->si_value.sival_ptr);
}

TEST_ON(ON_HOST, an_interrupt_ends_a_sleep_and_a_spin)
{
    gpupool *pool = start_pool();
    gpupool_consumer *consumer = open_consumer(pool, NULL);
    gpupool_producer *producer = open_producer(pool, 1, OPTIONS(.spin_us = INT32_MAX));
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1, .sigev_value.sival_ptr = pool};
    const struct itimerspec soon = {.it_value.tv_nsec = 10 * NS_PER_MS};
    timer_t timer;

    MUST(sigaction(SIGUSR1, &(struct sigaction){.sa_sigaction = interrupt_later, .sa_flags = SA_SIGINFO}, NULL) == 0);
    MUST(timer_create(CLOCK_MONOTONIC, &event, &timer) == 0 && timer_settime(timer, 0, &soon, NULL) == 0);
    assert_receive(consumer, -1, GPUPOOL_E_INTERRUPTED);
    send_value(producer, 1);
    MUST(timer_settime(timer, 0, &soon, NULL) == 0);
    assert_acquire(producer, -1, GPUPOOL_E_INTERRUPTED);
    consume_value(consumer, 1);
    assert_receive(consumer, 1, GPUPOOL_E_TIMEOUT);
}

/* ---- Long runs ---- */

enum {
    WORDS = 8
};

/* Ten million with $GPUPOOL_TEST_SCALE=10. Every stream starts just below the wrap-around of its positions. */
static unsigned long_run(void)
{
    return test_long_rounds(1000000);
}

ROLE(counting_producer)
{
    gpupool_producer *producer = open_producer(test_connect(NULL), 4, NULL);
    uint64_t random = 7;
    gpupool_cell cell;

    for (unsigned left = long_run(); left > 0; left--) {
        uint64_t sum = 0;

        assert_ok(gpupool_acquire(producer, PATIENCE_MS, &cell));
        for (size_t i = 0; i < WORDS; i++)
            sum += ((uint64_t *)cell.data)[i * 15] = next_random(&random);
        memcpy(cell.meta, &sum, sizeof(sum));
        assert_ok(gpupool_send(producer, &cell));
    }
    assert_ok(gpupool_producer_finish(producer, 0));
}

TEST_ON(ON_HOST, a_long_run_through_four_cells_loses_repeats_and_tears_none)
{
    gpupool_consumer *consumer = open_consumer(start_pool(), NULL);
    struct child *child = child_start("counting_producer", NULL);
    uint64_t random = 7;
    gpupool_cell cell;

    for (unsigned sequence = 0, total = long_run(); sequence < total; sequence++) {
        uint64_t sum = 0, expected = 0;

        assert_ok(gpupool_receive(consumer, PATIENCE_MS, &cell));
        for (size_t i = 0; i < WORDS; i++) {
            sum += ((const uint64_t *)cell.data)[i * 15];
            expected += next_random(&random);
        }
        assert_true(cell.sequence == sequence && sum == expected && memcmp(cell.meta, &sum, sizeof(sum)) == 0);
        assert_ok(gpupool_release(consumer, &cell));
    }
    assert_receive(consumer, PATIENCE_MS, GPUPOOL_E_CLOSED);
    child_finish(child);
}

enum {
    SHIFTS = 40,
    CELLS_PER_SHIFT = 25
};

struct handover {
    gpupool_consumer *consumer;
    int pipe[2];
};

static void *produce_in_shifts(void *pool)
{
    for (int shift = 1; shift <= SHIFTS; shift++) {
        gpupool_producer *producer = open_producer(pool, 3, NULL);

        for (int i = 0; i < CELLS_PER_SHIFT; i++) {
            gpupool_cell cell = acquire(producer);
            device_fill_async(test_device, cell.data, cell.meta[0] = (unsigned char)i, cell.size, NULL);
            assert_ok(i % 3 ? gpupool_send_async(producer, &cell, NULL) : gpupool_send(producer, &cell));
        }
        assert_ok(gpupool_producer_finish(producer, PATIENCE_MS));
        gpupool_producer_close(producer);
    }
    return NULL;
}

static void *release_what_is_handed_over(void *arg)
{
    struct handover *handover = arg;
    gpupool_cell cell;

    while (read(handover->pipe[0], &cell, sizeof(cell)) == sizeof(cell)) {
        assert_whole(&cell);
        assert_ok(cell.sequence % 2 ? gpupool_release_async(handover->consumer, &cell, NULL)
                                    : gpupool_release(handover->consumer, &cell));
    }
    return NULL;
}

TEST(another_thread_may_release_while_one_receives_and_producers_come_and_go)
{
    gpupool *pool = start_pool();
    struct handover handover = {.consumer = open_consumer(pool, OPTIONS(.min_producers = SHIFTS))};
    pthread_t producing, releasing;

    MUST(pipe(handover.pipe) == 0);
    MUST(pthread_create(&producing, NULL, produce_in_shifts, pool) == 0);
    MUST(pthread_create(&releasing, NULL, release_what_is_handed_over, &handover) == 0);
    for (int i = 0; i < SHIFTS * CELLS_PER_SHIFT; i++) {
        gpupool_cell cell = receive(handover.consumer);

        assert_int_equal(cell.sequence, i % CELLS_PER_SHIFT);
        MUST(write(handover.pipe[1], &cell, sizeof(cell)) == sizeof(cell));
    }
    assert_receive(handover.consumer, PATIENCE_MS, GPUPOOL_E_CLOSED);
    close(handover.pipe[1]);
    pthread_join(producing, NULL);
    pthread_join(releasing, NULL);
}
