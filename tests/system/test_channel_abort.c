/* Streams that end in an abort. Those with GPU work are in test_channel_streams.c. */
#include <pthread.h>
#include <stdatomic.h>

#include "tests/system/channel.h"

#define SURVIVING (ON_HOST | ON_VMM)
#define REASON "the camera was unplugged"

static void abort_after_two(gpupool_producer *producer)
{
    send_value(producer, 1);
    send_value(producer, 2);
    assert_ok(gpupool_producer_abort(producer, REASON));
}

static void drain_two(gpupool_consumer *consumer)
{
    consume_value(consumer, 1);
    consume_value(consumer, 2);
    assert_null(gpupool_consumer_abort_reason(consumer));
    assert_aborted(consumer, REASON);
}

TEST(every_consumer_drains_and_then_gets_the_reason)
{
    gpupool *pool = start_pool();
    gpupool_consumer *first = open_consumer(pool, NULL), *second = open_consumer(pool, NULL);
    gpupool_producer *producer = open_producer(pool, 3, NULL);
    gpupool_cell unsent = acquire(producer);

    assert_status(gpupool_producer_abort(producer, NULL), GPUPOOL_E_INVALID);
    abort_after_two(producer);
    assert_ok(gpupool_producer_abort(producer, "a second reason"));
    assert_status(gpupool_send(producer, &unsent), GPUPOOL_E_CLOSED);
    assert_acquire(producer, 0, GPUPOOL_E_CLOSED);
    assert_status(gpupool_producer_finish(producer, 0), GPUPOOL_E_CLOSED);

    drain_two(first);
    assert_error_mentions("channel 'frames': " REASON);
    assert_status(gpupool_producer_drain(producer, 0), GPUPOOL_E_TIMEOUT);
    drain_two(second);
    assert_ok(gpupool_producer_drain(producer, 0));
}

TEST_ON(ON_HOST, an_abort_waits_for_no_consumer_and_does_not_undo_a_finish)
{
    gpupool *pool = start_pool();
    gpupool_consumer *consumer = open_consumer(pool, NULL);
    gpupool_producer *finished = open_producer(pool, 1, NULL);

    assert_ok(gpupool_producer_finish(finished, 0));
    assert_status(gpupool_producer_abort(finished, "too late"), GPUPOOL_E_CLOSED);
    assert_receive(consumer, PATIENCE_MS, GPUPOOL_E_CLOSED);
    assert_null(gpupool_consumer_abort_reason(consumer));
    assert_ok(gpupool_producer_abort(open_producer(pool, 1, OPTIONS(.min_consumers = 2)), REASON));
    assert_aborted(consumer, REASON);
}

static void abort_beside_a_busy_producer(gpupool *pool, const gpupool_channel_options *options)
{
    gpupool_consumer *consumer = open_consumer(pool, options);
    gpupool_producer *busy = open_producer(pool, 8, NULL), *failing = open_producer(pool, 2, NULL);

    send_value(busy, 1);
    send_value(busy, 2);
    assert_ok(gpupool_producer_abort(failing, REASON));
    consume_value(consumer, 1);
    send_value(busy, 3);
    consume_value(consumer, 2);
    send_value(busy, 4);
    assert_aborted(consumer, REASON);

    send_value(open_producer(pool, 2, NULL), 5);
    assert_receive(consumer, 0, GPUPOOL_E_ABORTED);
    assert_ok(gpupool_producer_abort(busy, "a later reason"));
    assert_aborted(consumer, REASON);
}

TEST(a_producer_that_goes_on_does_not_put_the_failure_off)
{
    abort_beside_a_busy_producer(start_pool(), NULL);
}

TEST(a_queue_keeps_what_is_sent_after_the_abort_for_the_next_consumer)
{
    gpupool *pool = start_pool();
    unsigned values = 0;

    abort_beside_a_busy_producer(pool, QUEUE);
    gpupool_consumer *next = open_consumer(pool, NULL);
    for (int i = 0; i < 3; i++) {
        gpupool_cell cell = receive(next);

        values |= 1U << cell.meta[0];
        assert_ok(gpupool_release(next, &cell));
    }
    assert_int_equal(values, 1 << 3 | 1 << 4 | 1 << 5);
    assert_receive(next, 0, GPUPOOL_E_TIMEOUT);
}

ROLE(producer_that_aborts_and_dies)
{
    abort_after_two(open_producer(test_connect(NULL), 2, NULL));
    child_signal(parent);
    child_linger();
}

static bool first_producer_has_left(gpupool *pool)
{
    gpupool_channel_info *list;
    size_t count;

    assert_ok(gpupool_channel_list(pool, CHANNEL, &list, &count));
    bool has_left = list->producers[0].state == GPUPOOL_PARTY_LEFT;
    gpupool_channel_list_free(list);
    return has_left;
}

TEST(a_successor_fills_the_vacancy_but_only_for_consumers_that_come_later)
{
    gpupool *pool = start_pool();
    gpupool_consumer *early = open_consumer(pool, NULL);

    child_kill(start_stuck("producer_that_aborts_and_dies"));
    WAIT_UNTIL(first_producer_has_left(pool));
    assert_aborted(open_consumer(pool, NULL), REASON);

    gpupool_producer *successor = open_producer(pool, 2, NULL);
    gpupool_consumer *late = open_consumer(pool, NULL);
    assert_receive(late, 0, GPUPOOL_E_TIMEOUT);
    send_value(successor, 3);
    assert_ok(gpupool_producer_finish(successor, 0));
    consume_value(late, 3);
    assert_receive(late, PATIENCE_MS, GPUPOOL_E_CLOSED);
    for (unsigned char value = 1; value <= 3; value++)
        consume_value(early, value);
    assert_aborted(early, REASON);
}

TEST_ON(ON_HOST, a_later_consumer_gets_the_abort_only_once_no_producer_is_running)
{
    gpupool *pool = start_pool();
    gpupool_producer *running = open_producer(pool, 2, NULL);

    assert_ok(gpupool_producer_abort(open_producer(pool, 1, NULL), REASON));
    gpupool_consumer *late = open_consumer(pool, NULL);
    assert_receive(late, 0, GPUPOOL_E_TIMEOUT);
    send_value(running, 1);
    assert_ok(gpupool_producer_finish(running, 0));
    consume_value(late, 1);
    assert_aborted(late, REASON);
}

TEST(a_latest_consumer_gets_the_newest_cell_first)
{
    gpupool *pool = start_pool();
    gpupool_consumer *consumer = open_consumer(pool, OPTIONS(.latest = 1));

    child_kill(start_stuck("producer_that_aborts_and_dies"));
    assert_int_equal(consume_value(consumer, 2).missed, 1);
    assert_aborted(consumer, REASON);
}

/* ---- Queues ---- */

TEST(a_worker_waits_for_the_cells_that_others_hold)
{
    gpupool *pool = start_pool();
    gpupool_producer *producer = open_producer(pool, 2, QUEUE);
    struct child *other = start_stuck("stuck_consumer");

    abort_after_two(producer);
    child_await(other);
    gpupool_consumer *worker = open_consumer(pool, NULL);
    consume_value(worker, 2);
    assert_receive(worker, 0, GPUPOOL_E_TIMEOUT);
    child_kill(other);
    assert_int_equal(consume_value(worker, 1).deliveries, 2);
    assert_aborted(worker, REASON);
}

TEST_ON(ON_HOST, workers_that_both_hold_cells_get_the_abort_and_it_stays)
{
    gpupool *pool = start_pool();
    gpupool_consumer *first = open_consumer(pool, QUEUE), *second = open_consumer(pool, NULL);

    abort_after_two(open_producer(pool, 2, NULL));
    gpupool_cell one = receive(first), two = receive(second);
    assert_receive(first, 0, GPUPOOL_E_TIMEOUT);
    assert_aborted(second, REASON);
    assert_aborted(first, REASON);
    assert_ok(gpupool_release(first, &one));
    assert_receive(first, 0, GPUPOOL_E_ABORTED);
    assert_ok(gpupool_release(second, &two));
}

TEST_ON(ON_HOST, a_requeued_cell_of_a_producer_that_goes_on_is_drained_too)
{
    gpupool *pool = start_pool();
    gpupool_consumer *worker = open_consumer(pool, QUEUE);

    send_value(open_producer(pool, 2, NULL), 1);
    gpupool_cell cell = receive(worker);
    assert_ok(gpupool_requeue(worker, &cell));
    assert_ok(gpupool_producer_abort(open_producer(pool, 1, NULL), REASON));
    assert_int_equal(consume_value(worker, 1).deliveries, 2);
    assert_aborted(worker, REASON);
}

/* ---- Without the daemon ---- */

TEST_ON(SURVIVING, a_queue_keeps_its_abort_through_a_restart)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.managed = true});
    gpupool_producer *producer = open_producer(test_connect(NULL), 2, QUEUE);

    abort_after_two(producer);
    gpupool_producer_close(producer);
    daemon_restart(daemon, SIGKILL);
    drain_two(open_consumer(test_connect(NULL), NULL));
}

TEST_ON(SURVIVING, an_abort_arrives_while_the_daemon_is_away_and_after_it_is_back)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.managed = true});
    gpupool *pool = test_connect(NULL);
    gpupool_producer *producer = open_producer(pool, 2, NULL);
    gpupool_consumer *quick = open_consumer(pool, NULL), *slow = open_consumer(pool, NULL);

    daemon_kill(daemon);
    abort_after_two(producer);
    gpupool_producer_close(producer);
    drain_two(quick);
    daemon_launch(daemon);
    open_producer(pool, 1, NULL);
    drain_two(slow);
    assert_receive(open_consumer(pool, NULL), 0, GPUPOOL_E_TIMEOUT);
}

/* A `latest` consumer meets a producer only in a receive. */
TEST_ON(ON_HOST, a_successor_that_the_daemon_cannot_introduce_does_not_hide_the_abort)
{
    struct daemon *daemon = daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    gpupool_consumer *consumer = open_consumer(pool, OPTIONS(.latest = 1));

    assert_ok(gpupool_producer_abort(open_producer(pool, 2, NULL), REASON));
    assert_aborted(consumer, REASON);
    open_producer(pool, 2, NULL);
    process_pause(daemon->pid);
    assert_receive(consumer, 0, GPUPOOL_E_ABORTED);
    process_resume(daemon->pid);
}

/* ---- Waking ---- */

TEST(an_abort_raises_the_consumers_descriptor_for_good)
{
    gpupool *pool = start_pool();
    gpupool_producer *producer = open_producer(pool, 1, NULL);
    gpupool_consumer *consumer = open_consumer(pool, NULL);
    int fd;

    assert_ok(gpupool_consumer_fd(consumer, &fd));
    WAIT_UNTIL(gpupool_receive(consumer, 0, &(gpupool_cell){0}) == GPUPOOL_E_TIMEOUT && !is_readable(fd, 5));
    assert_ok(gpupool_producer_abort(producer, REASON));
    assert_true(is_readable(fd, 0));
    assert_receive(consumer, 0, GPUPOOL_E_ABORTED);
    assert_true(is_readable(fd, 0));
}

enum {
    RACERS = 2,
    RACE_CELLS = 3
};

struct racer {
    gpupool_producer *producer;
    char reason[2000];
};

static void *send_and_abort(void *arg)
{
    struct racer *racer = arg;

    for (int i = 0; i < RACE_CELLS; i++)
        send_value(racer->producer, (unsigned char)racer->reason[0]);
    assert_ok(gpupool_producer_abort(racer->producer, racer->reason));
    gpupool_producer_close(racer->producer);
    return NULL;
}

/* The keeper keeps the hub, so that the places of the reasons are used more than once. */
TEST_ON(ON_HOST, of_producers_that_abort_at_once_one_is_heard_whole_and_after_all_its_cells)
{
    gpupool *pool = start_pool();
    gpupool_producer *keeper = open_producer(pool, 1, NULL);

    assert_ok(gpupool_producer_finish(keeper, 0));
    for (unsigned round = 0; round < test_rounds(70); round++) {
        struct racer racers[RACERS] = {0};
        unsigned received[RACERS] = {0};
        pthread_t threads[RACERS];
        gpupool_status status;
        gpupool_cell cell;

        for (int i = 0; i < RACERS; i++) {
            racers[i].producer = open_producer(pool, 2, NULL);
            memset(racers[i].reason, 'a' + i, sizeof(racers[i].reason) - 1 - round % 100);
        }
        gpupool_consumer *consumer = open_consumer(pool, OPTIONS(.spin_us = round % 2 ? -1 : 0));
        for (int i = 0; i < RACERS; i++)
            assert_int_equal(pthread_create(&threads[i], NULL, send_and_abort, &racers[i]), 0);
        while ((status = gpupool_receive(consumer, PATIENCE_MS, &cell)) == GPUPOOL_OK) {
            received[cell.meta[0] - 'a']++;
            assert_ok(gpupool_release(consumer, &cell));
        }
        assert_status(status, GPUPOOL_E_ABORTED);
        int heard = gpupool_consumer_abort_reason(consumer)[0] == 'b';
        assert_string_equal(gpupool_consumer_abort_reason(consumer), racers[heard].reason);
        assert_int_equal(received[heard], RACE_CELLS);
        gpupool_consumer_close(consumer);
        for (int i = 0; i < RACERS; i++)
            pthread_join(threads[i], NULL);
    }
}

/* ---- Reasons ---- */

static void pass_reason(gpupool *pool, const char *given, const char *kept)
{
    gpupool_producer *producer = open_producer(pool, 1, NULL);
    gpupool_consumer *consumer = open_consumer(pool, NULL);

    assert_ok(gpupool_producer_abort(producer, given));
    assert_aborted(consumer, kept);
}

TEST_ON(ON_HOST, a_reason_may_be_empty_unprintable_or_too_long)
{
    static char given[2 * GPUPOOL_MAX_REASON], kept[GPUPOOL_MAX_REASON + 1];
    gpupool *pool = start_pool();

    pass_reason(pool, "", "");
    assert_string_equal(gpupool_last_error(), "a producer aborted the stream on channel 'frames'");
    pass_reason(pool, "\033[2J\n\xff%s", "\033[2J\n\xff%s");
    assert_error_mentions(": \\x1b[2J\\x0a\\xff%s");

    memset(given, 'r', sizeof(given) - 1);
    memset(kept, 'r', sizeof(kept) - 1);
    pass_reason(pool, given, kept);
    assert_error_mentions(": rrrr");
    snprintf(given + GPUPOOL_MAX_REASON - 2, 16, "€ and more");
    kept[GPUPOOL_MAX_REASON - 2] = '\0';
    pass_reason(pool, given, kept);
}
