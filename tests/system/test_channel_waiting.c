/* Sleeping, waking, polling a descriptor, and long runs between processes and threads. */
#include <gpupool/binding.h>
#include <pthread.h>
#include <sys/resource.h>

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

/* ---- The producer's descriptor. Its thread raises it only for news, so a lost wake-up is a hang. ---- */

static gpupool_status try_acquire(gpupool_producer *producer)
{
    return gpupool_acquire(producer, 0, &(gpupool_cell){0});
}

TEST(joins_releases_and_deaths_raise_the_producers_descriptor)
{
    gpupool *pool = start_pool();
    gpupool_producer *producer = open_producer(pool, 1, OPTIONS(.min_consumers = 1));
    int fd = producer_fd(producer);

    assert_int_equal(producer_fd(producer), fd);
    assert_true(is_readable(fd, 0));
    assert_quiet(fd, gpupool_producer_finish(producer, 0));
    struct child *victim = start_stuck("stuck_consumer");
    assert_raised(fd);
    send_value(producer, 1);
    child_await(victim);

    assert_quiet(fd, gpupool_acquire(producer, 1, &(gpupool_cell){0}));
    child_kill(victim);
    assert_raised(fd);
    gpupool_consumer *consumer = open_consumer(pool, NULL);
    send_value(producer, 2);

    assert_ok(gpupool_producer_finish(producer, 0));
    assert_quiet(fd, gpupool_producer_drain(producer, 0));
    assert_false(is_readable(fd, 2 * LOOK_AGAIN_NS / NS_PER_MS));
    consume_value(consumer, 2);
    assert_raised(fd);
    assert_ok(gpupool_producer_drain(producer, 0));
}

/* As when one task of an event loop waits to acquire, and another has the cell. */
TEST_ON(ON_HOST, the_producers_own_calls_raise_its_descriptor)
{
    gpupool *pool = start_pool();

    for (int aborts = 0; aborts < 2; aborts++) {
        gpupool_producer *producer = open_producer(pool, 1, NULL);
        int fd = producer_fd(producer);

        for (int sends = 0; sends < 2; sends++) {
            gpupool_cell cell = acquire(producer);

            assert_quiet(fd, try_acquire(producer));
            assert_ok(sends ? gpupool_send(producer, &cell) : gpupool_discard(producer, &cell));
            assert_raised(fd);
        }
        assert_ok(try_acquire(producer));
        assert_quiet(fd, try_acquire(producer));
        assert_ok(aborts ? gpupool_producer_abort(producer, "") : gpupool_producer_finish(producer, 0));
        assert_raised(fd);
        assert_acquire(producer, 0, GPUPOOL_E_CLOSED);
    }
}

TEST_ON(ON_HOST, a_forgotten_channel_raises_the_producers_descriptor)
{
    struct daemon *daemon = daemon_start(NULL);
    gpupool_producer *producer = open_producer(test_connect(NULL), 1, OPTIONS(.min_consumers = 1));
    int fd = producer_fd(producer);

    assert_quiet(fd, try_acquire(producer));
    daemon_restart(daemon, SIGKILL);
    assert_raised(fd);
    assert_acquire(producer, 0, GPUPOOL_E_NOT_FOUND);
}

static void *consume_all(void *consumer)
{
    gpupool_status status;
    gpupool_cell cell;

    while ((status = gpupool_receive(consumer, PATIENCE_MS, &cell)) == GPUPOOL_OK)
        assert_ok(gpupool_release(consumer, &cell));
    assert_status(status, GPUPOOL_E_CLOSED);
    return NULL;
}

/* The release comes at any point among the calls, and one that follows it must not swallow the news for an earlier. */
TEST_ON(ON_HOST, no_wake_up_is_lost_with_several_calls_waiting_on_the_producers_descriptor)
{
    gpupool *pool = start_pool();
    gpupool_producer *producer = open_producer(pool, 2, NULL);
    gpupool_consumer *slow = open_consumer(pool, OPTIONS(.latest = 1));
    int fd = producer_fd(producer);
    uint64_t random = 15;
    pthread_t thread;
    gpupool_cell cell;

    /* This cell stays out, so every drain times out. */
    send_value(producer, 1);
    gpupool_cell held = receive(slow);
    assert_int_equal(pthread_create(&thread, NULL, consume_all, open_consumer(pool, NULL)), 0);
    for (unsigned sent = 0; sent < test_rounds(5000);) {
        gpupool_status status = gpupool_acquire(producer, 0, &cell);

        for (unsigned drains = next_random(&random) % 4; drains > 0; drains--)
            assert_status(gpupool_producer_drain(producer, 0), GPUPOOL_E_TIMEOUT);
        if (status == GPUPOOL_E_TIMEOUT) {
            assert_raised(fd);
        } else {
            assert_ok(status);
            assert_ok(gpupool_send(producer, &cell));
            sent++;
        }
    }
    assert_ok(gpupool_producer_finish(producer, 0));
    pthread_join(thread, NULL);
    assert_ok(gpupool_release(slow, &held));
    assert_ok(gpupool_producer_drain(producer, 0));
}

TEST_ON(ON_HOST, the_producers_descriptor_and_thread_go_at_a_close_and_are_not_inherited)
{
    gpupool *pool = start_pool();
    uint64_t threads = process_status(getpid(), "Threads:");
    unsigned files = process_files(getpid(), "eventfd");

    for (int is_armed = 0; is_armed < 2; is_armed++) {
        gpupool_producer *producer = open_producer(pool, 1, OPTIONS(.min_consumers = 1));
        int fd = producer_fd(producer);

        if (is_armed)
            assert_quiet(fd, try_acquire(producer));
        pid_t child = fork();
        if (child == 0) {
            assert_int_equal(process_files(getpid(), "eventfd"), 0);
            assert_status(gpupool_producer_fd(producer, &fd), GPUPOOL_E_FORKED);
            assert_status(gpupool_producer_abort(producer, "forked"), GPUPOOL_E_FORKED);
            gpupool_producer_close(producer);
            _exit(0);
        }
        assert_int_equal(process_wait(child), 0);
        assert_int_equal(is_readable(fd, 0), !is_armed);
        gpupool_producer_close(producer);
        assert_int_equal(process_files(getpid(), "eventfd"), files);
        WAIT_UNTIL(process_status(getpid(), "Threads:") == threads);
    }
}

/* ---- The flags of a binding ---- */

/* A wait that polls never sleeps, however little of the CPU it gets. */
static bool sleeps_in_a_wait(gpupool_consumer *consumer, uint32_t flags, int timeout_ms)
{
    struct rusage before, after;

    gpupool_consumer_set_waits(consumer, flags);
    getrusage(RUSAGE_THREAD, &before);
    assert_receive(consumer, timeout_ms, GPUPOOL_E_TIMEOUT);
    getrusage(RUSAGE_THREAD, &after);
    return after.ru_nvcsw > before.ru_nvcsw;
}

TEST_ON(ON_HOST, a_continued_wait_polls_only_for_the_rest_of_its_time)
{
    gpupool *pool = start_pool();
    gpupool_consumer *patient = open_consumer(pool, OPTIONS(.spin_us = INT32_MAX));
    gpupool_consumer *brief = open_consumer(pool, OPTIONS(.spin_us = 20000));

    if (!sleeps_in_a_wait(open_consumer(pool, NO_SPIN), 0, 100))
        skip_because("this system does not count a thread's sleeps");
    /* A page fault may sleep too, so a wait that should poll has more tries. */
    WAIT_UNTIL(!sleeps_in_a_wait(patient, 0, 5) && !sleeps_in_a_wait(patient, GPUPOOL_WAIT_CONTINUED, 5));
    sleeps_in_a_wait(brief, 0, 20);
    WAIT_UNTIL(sleeps_in_a_wait(brief, GPUPOOL_WAIT_CONTINUED, 5) &&
               sleeps_in_a_wait(brief, GPUPOOL_WAIT_CONTINUED, 5) &&
               sleeps_in_a_wait(brief, GPUPOOL_WAIT_CONTINUED, 5));
    WAIT_UNTIL(!sleeps_in_a_wait(brief, 0, 5));
}

TEST_ON(ON_HOST, a_glance_finds_a_cell_and_else_leaves_no_trace)
{
    gpupool *pool = start_pool();
    gpupool_producer *producer = open_producer(pool, 1, NULL);
    gpupool_consumer *consumer = open_consumer(pool, NULL);
    int fd = producer_fd(producer), consumer_fd;
    gpupool_cell cell;

    assert_raised(fd);
    assert_ok(gpupool_consumer_fd(consumer, &consumer_fd));
    gpupool_producer_set_waits(producer, GPUPOOL_WAIT_GLANCE);
    gpupool_consumer_set_waits(consumer, GPUPOOL_WAIT_GLANCE);
    send_value(producer, 1);
    assert_ok(gpupool_receive(consumer, 0, &cell));

    assert_status(gpupool_producer_fd(producer, NULL), GPUPOOL_E_INVALID);
    assert_receive(consumer, 0, GPUPOOL_E_TIMEOUT);
    assert_acquire(producer, 0, GPUPOOL_E_TIMEOUT);
    assert_error_mentions("NULL pointer");
    assert_true(is_readable(consumer_fd, 0));
    assert_ok(gpupool_release(consumer, &cell));
    assert_false(is_readable(fd, 20));
    assert_ok(try_acquire(producer));

    assert_receive(consumer, 1, GPUPOOL_E_TIMEOUT);
    assert_error_mentions("no cell has arrived");
    assert_acquire(producer, 1, GPUPOOL_E_TIMEOUT);
    assert_error_mentions("has acquired 1");
}

/* A `latest` consumer meets a producer only in a receive. */
TEST_ON(ON_HOST, a_local_receive_does_not_wait_for_the_daemon)
{
    struct daemon *daemon = daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    gpupool_consumer *consumer = open_consumer(pool, OPTIONS(.latest = 1));
    gpupool_producer *producer = open_producer(pool, 2, NULL);

    send_value(producer, 1);
    process_pause(daemon->pid);
    gpupool_consumer_set_waits(consumer, GPUPOOL_WAIT_LOCAL);
    assert_receive(consumer, -1, GPUPOOL_E_INTERRUPTED);
    process_resume(daemon->pid);
    gpupool_consumer_set_waits(consumer, 0);
    consume_value(consumer, 1);

    gpupool_consumer_set_waits(consumer, GPUPOOL_WAIT_LOCAL);
    assert_receive(consumer, 1, GPUPOOL_E_TIMEOUT);
    send_value(producer, 2);
    consume_value(consumer, 2);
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
