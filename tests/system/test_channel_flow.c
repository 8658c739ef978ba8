/* Cells, deliveries, and the start and end of a stream. */
#include "tests/system/channel.h"

TEST(a_cell_carries_its_bytes_size_sequence_and_metadata)
{
    gpupool *pool = start_pool();
    gpupool_consumer *consumer = open_consumer(pool, NULL);
    gpupool_producer *producer = open_producer(pool, 1, NULL);
    static const unsigned char blank[GPUPOOL_CELL_META_SIZE];

    for (size_t length = GPUPOOL_CELL_META_SIZE; length > 0; length--) {
        gpupool_cell sent = acquire(producer), got;

        assert_int_equal(sent.size, CELL_SIZE);
        assert_memory_equal(sent.meta, blank, sizeof(blank));
        sent.size = length;
        memset(sent.meta, (int)(length % 255 + 1), length);
        device_fill(test_device, sent.data, sent.meta[0], length);
        assert_ok(gpupool_send(producer, &sent));

        memset(&got, 0xee, sizeof(got));
        assert_ok(gpupool_receive(consumer, 0, &got));
        assert_whole(&got);
        assert_memory_equal(got.meta, sent.meta, sizeof(got.meta));
        assert_true(got.size == length && got.capacity == CELL_SIZE && got.device == test_device && got.missed == 0);
        assert_true(got.sequence == GPUPOOL_CELL_META_SIZE - length && got.sequence == sent.sequence);
        assert_true(got.producer_id == sent.producer_id && got.producer_id != 0);
        assert_ok(gpupool_release(consumer, &got));
    }
}

TEST(cells_start_zero_and_keep_their_index_and_aligned_address)
{
    gpupool *pool = start_pool();
    gpupool_producer *producer = open_producer(pool, 3, NULL);
    gpupool_consumer *consumer = open_consumer(pool, NULL);
    gpupool_cell listed[3];
    void *seen[3] = {0};
    gpupool_range range;

    for (unsigned index = 0; index < 3; index++) {
        assert_ok(gpupool_producer_cell(producer, index, &listed[index]));
        assert_int_equal((uintptr_t)listed[index].data % GPUPOOL_CELL_ALIGNMENT, 0);
        assert_filled(listed[index].data, 0, CELL_SIZE);
    }
    assert_status(gpupool_producer_cell(producer, 3, &listed[0]), GPUPOOL_E_INVALID);
    for (unsigned char value = 1; value < 10; value++) {
        send_value(producer, value);
        gpupool_cell cell = consume_value(consumer, value);
        assert_filled(listed[cell.index].data, value, CELL_SIZE);
        assert_true(!seen[cell.index] || seen[cell.index] == cell.data);
        seen[cell.index] = cell.data;
    }
    assert_ok(gpupool_find(pool, (char *)seen[1] + CELL_SIZE - 1, &range));
    assert_true(range.base == seen[1] && range.size == CELL_SIZE && range.device == test_device);
    assert_status(gpupool_find(pool, (char *)seen[1] + CELL_SIZE, &range), GPUPOOL_E_NOT_FOUND);
}

ROLE(writing_consumer)
{
    gpupool_consumer *consumer = open_consumer(test_connect(NULL), NULL);
    gpupool_cell cell = receive(consumer);

    if (test_device == GPUPOOL_HOST)
        _exit(read(parent->socket, cell.data, 1) < 0 ? 0 : 1); /* the kernel's write is refused, and nothing crashes */
    _exit(device_try_fill(test_device, cell.data, 9, 1) != 0 ? 0 : 1);
}

TEST_ON(ON_HOST | ON_VMM, a_consumer_cannot_write_to_a_cell)
{
    gpupool_producer *producer = open_producer(start_pool(), 1, OPTIONS(.min_consumers = 1));
    struct child *child = child_start("writing_consumer", NULL);

    send_value(producer, 7);
    if (test_device == GPUPOOL_HOST)
        child_signal(child);
    child_finish(child);
    assert_filled(acquire(producer).data, 7, CELL_SIZE);
}

TEST(a_discarded_cell_is_free_and_takes_no_sequence_number)
{
    gpupool *pool = start_pool();
    gpupool_consumer *consumer = open_consumer(pool, NULL);
    gpupool_producer *producer = open_producer(pool, 1, NULL);
    gpupool_cell cell = acquire(producer);

    assert_acquire(producer, 0, GPUPOOL_E_TIMEOUT);
    assert_error_mentions("acquired 1 and not sent");
    assert_ok(gpupool_discard(producer, &cell));
    assert_receive(consumer, 0, GPUPOOL_E_TIMEOUT);
    send_value(producer, 1);
    assert_int_equal(consume_value(consumer, 1).sequence, 0);
}

TEST(a_stale_foreign_or_oversized_cell_is_refused_and_harms_nothing)
{
    gpupool *pool = start_pool();
    gpupool_consumer *consumer = open_consumer(pool, NULL), *other = open_consumer(pool, NULL);
    gpupool_producer *producer = open_producer(pool, 1, NULL);
    gpupool_cell stale = acquire(producer), blank = {0};

    assert_ok(gpupool_discard(producer, &stale));
    gpupool_cell cell = acquire(producer);
    assert_status(gpupool_send(producer, &stale), GPUPOOL_E_INVALID);
    assert_status(gpupool_discard(producer, &blank), GPUPOOL_E_INVALID);
    assert_status(gpupool_send(producer, NULL), GPUPOOL_E_INVALID);
    cell.size++;
    assert_status(gpupool_send(producer, &cell), GPUPOOL_E_INVALID);
    cell.size--;
    assert_ok(gpupool_send(producer, &cell));
    assert_status(gpupool_send(producer, &cell), GPUPOOL_E_INVALID);

    gpupool_cell theirs = receive(other);
    stale = receive(consumer);
    assert_status(gpupool_release(consumer, &theirs), GPUPOOL_E_INVALID);
    assert_status(gpupool_release(consumer, &blank), GPUPOOL_E_INVALID);
    assert_ok(gpupool_release(consumer, &stale));
    assert_ok(gpupool_release(other, &theirs));
    gpupool_consumer_close(other);
    send_value(producer, 2);
    receive(consumer);
    assert_status(gpupool_release(consumer, &stale), GPUPOOL_E_INVALID);
    assert_acquire(producer, 0, GPUPOOL_E_TIMEOUT);
}

TEST(wrong_arguments_and_limits_are_named)
{
    gpupool *pool = start_pool();
    gpupool_producer *producer;
    gpupool_consumer *consumer;

    assert_status(gpupool_producer_open(pool, CHANNEL, test_device, 0, 1, NULL, &producer), GPUPOOL_E_INVALID);
    assert_status(gpupool_producer_open(pool, CHANNEL, test_device, 1, 0, NULL, &producer), GPUPOOL_E_INVALID);
    assert_status(gpupool_producer_open(pool, CHANNEL, test_device, 1, 4097, NULL, &producer), GPUPOOL_E_LIMIT);
    assert_status(gpupool_producer_open(pool, CHANNEL, test_device, SIZE_MAX, 2, NULL, &producer), GPUPOOL_E_NO_MEMORY);
    assert_status(gpupool_producer_open(pool, CHANNEL, test_device, 1, 1, OPTIONS(.min_consumers = 33), &producer),
                  GPUPOOL_E_LIMIT);
    assert_status(gpupool_consumer_open(pool, NULL, NULL, &consumer), GPUPOOL_E_INVALID);
    assert_status(gpupool_consumer_open(pool, "", NULL, &consumer), GPUPOOL_E_INVALID);
    assert_status(gpupool_consumer_open(pool, CHANNEL, OPTIONS(.mode = 660), &consumer), GPUPOOL_E_INVALID);
    assert_status(gpupool_consumer_open(pool, CHANNEL, OPTIONS(.delivery = 3), &consumer), GPUPOOL_E_INVALID);
    assert_int_equal(channel_counts(pool).n_consumers, 0);

    for (int i = 0; i < GPUPOOL_MAX_CONSUMERS; i++)
        open_consumer(pool, QUEUE);
    assert_status(gpupool_consumer_open(pool, CHANNEL, NULL, &consumer), GPUPOOL_E_LIMIT);
    assert_status(gpupool_producer_open(pool, CHANNEL, test_device, 1, 1,
                                        OPTIONS(.delivery = GPUPOOL_DELIVERY_BROADCAST), &producer),
                  GPUPOOL_E_INVALID);
    assert_error_mentions("queue delivery");
}

enum {
    CROWD = 16,
    CROWD_CELLS = 3
};

/* Sixteen of each, who open in turns. Returns how many cells were received. */
static unsigned run_crowd(const gpupool_channel_options *options)
{
    gpupool *pool = start_pool();
    gpupool_producer *producers[CROWD];
    gpupool_consumer *consumers[CROWD];
    int last[CROWD][CROWD] = {0};
    unsigned received = 0;
    gpupool_cell cell;

    for (int i = 0; i < CROWD; i++) {
        producers[i] = open_producer(pool, CROWD_CELLS, options);
        consumers[i] = open_consumer(pool, options);
    }
    for (int i = 0; i < CROWD * CROWD_CELLS; i++)
        send_value(producers[i % CROWD], (unsigned char)(CROWD + i));
    for (int i = 0; gpupool_receive(consumers[i], 0, &cell) == GPUPOOL_OK; i = (i + 1) % CROWD, received++) {
        assert_whole(&cell);
        assert_true(cell.meta[0] > last[i][cell.meta[0] % CROWD]);
        last[i][cell.meta[0] % CROWD] = cell.meta[0];
        assert_ok(gpupool_release(consumers[i], &cell));
    }
    assert_int_equal(channel_counts(pool).in_flight, 0);
    return received;
}

TEST(broadcast_gives_every_consumer_every_cell_in_order)
{
    assert_int_equal(run_crowd(NULL), CROWD * CROWD * CROWD_CELLS);
}

TEST(a_queue_gives_each_cell_to_one_consumer)
{
    assert_int_equal(run_crowd(QUEUE), CROWD * CROWD_CELLS);
}

TEST(busy_producers_take_turns)
{
    gpupool *pool = start_pool();
    gpupool_consumer *consumer = open_consumer(pool, NULL);
    gpupool_producer *producers[] = {open_producer(pool, 3, NULL), open_producer(pool, 3, NULL)};

    for (unsigned char i = 0; i < 6; i++)
        send_value(producers[i / 3], i / 3);
    for (unsigned char i = 0; i < 6; i++)
        consume_value(consumer, i % 2);
}

TEST(a_slow_consumer_holds_the_producer_back_and_is_named)
{
    gpupool *pool = start_pool();
    gpupool_consumer *quick = open_consumer(test_connect(&(gpupool_options){.label = "quick"}), NULL);
    gpupool_consumer *slow = open_consumer(test_connect(&(gpupool_options){.label = "recorder"}), NULL);
    gpupool_producer *producer = open_producer(pool, 2, NULL);

    for (unsigned char value = 1; value <= 2; value++) {
        send_value(producer, value);
        consume_value(quick, value);
    }
    gpupool_cell first = receive(slow), second = receive(slow);
    assert_acquire(producer, 1, GPUPOOL_E_TIMEOUT);
    assert_error_mentions("recorder (pid");
    assert_null(strstr(gpupool_last_error(), "quick"));

    assert_ok(gpupool_release(slow, &second));
    for (unsigned char value = 3; value < 9; value++) {
        send_value(producer, value);
        consume_value(quick, value);
        consume_value(slow, value);
    }
    assert_whole(&first);
}

TEST(a_late_consumer_starts_with_the_next_cell)
{
    gpupool *pool = start_pool();
    gpupool_producer *producer = open_producer(pool, 2, NULL);

    for (int i = 0; i < 5; i++)
        send_value(producer, 1);
    gpupool_consumer *consumer = open_consumer(pool, NULL);
    assert_receive(consumer, 0, GPUPOOL_E_TIMEOUT);
    send_value(producer, 2);
    assert_int_equal(consume_value(consumer, 2).sequence, 5);
}

TEST(latest_skips_says_how_many_and_never_stalls_the_producer)
{
    gpupool *pool = start_pool();
    gpupool_consumer *preview = open_consumer(pool, OPTIONS(.latest = 1));
    gpupool_producer *producer = open_producer(pool, 2, NULL);

    for (unsigned char value = 1; value <= 10; value++)
        send_value(producer, value);
    gpupool_cell held = receive(preview);
    assert_true(held.meta[0] == 10 && held.missed == 9);
    for (unsigned char value = 11; value <= 15; value++)
        send_value(producer, value);
    assert_receive(preview, 0, GPUPOOL_E_LIMIT);
    assert_whole(&held);
    assert_ok(gpupool_release(preview, &held));

    assert_ok(gpupool_producer_finish(producer, 0));
    gpupool_producer_close(producer);
    assert_int_equal(consume_value(preview, 15).missed, 4);
    assert_receive(preview, PATIENCE_MS, GPUPOOL_E_CLOSED);
    assert_int_equal(channel_counts(pool).skipped, 13);
}

TEST(a_join_that_lets_latest_consumers_stall_a_producer_is_refused)
{
    gpupool *pool = start_pool();
    gpupool_producer *producer = open_producer(pool, 3, NULL);
    gpupool_consumer *consumer = open_consumer(pool, OPTIONS(.latest = 1, .max_held = 2));

    assert_status(gpupool_consumer_open(pool, CHANNEL, OPTIONS(.latest = 1), &consumer), GPUPOOL_E_LIMIT);
    assert_status(gpupool_producer_open(pool, CHANNEL, test_device, 1, 2, NULL, &producer), GPUPOOL_E_LIMIT);
    assert_error_mentions("at least 3");
    assert_status(
        gpupool_consumer_open(pool, "work", OPTIONS(.latest = 1, .delivery = GPUPOOL_DELIVERY_QUEUE), &consumer),
        GPUPOOL_E_INVALID);
}

TEST(min_consumers_holds_the_start_and_keep_consumers_the_rest)
{
    gpupool *pool = start_pool();
    gpupool_producer *producer = open_producer(pool, 4, OPTIONS(.min_consumers = 2, .keep_consumers = 1));
    gpupool_consumer *first = open_consumer(pool, NULL);

    assert_acquire(producer, 0, GPUPOOL_E_TIMEOUT);
    assert_error_mentions("1 of the 2 consumers that min_consumers");
    assert_status(gpupool_producer_finish(producer, 0), GPUPOOL_E_TIMEOUT);
    gpupool_consumer *second = open_consumer(pool, NULL);
    send_value(producer, 1);
    gpupool_consumer_close(first);
    send_value(producer, 2);
    gpupool_consumer_close(second);
    assert_acquire(producer, 0, GPUPOOL_E_TIMEOUT);
    assert_error_mentions("keep_consumers");
}

TEST(sent_cells_outlive_their_producer_and_then_go_back)
{
    struct daemon *daemon = daemon_start(NULL);
    gpupool_consumer *consumer = open_consumer(test_connect(NULL), NULL);
    gpupool *pool = test_connect(NULL);
    gpupool_producer *producer = open_producer(pool, 2, NULL);

    send_value(producer, 1);
    send_value(producer, 2);
    assert_ok(gpupool_producer_finish(producer, 0));
    assert_ok(gpupool_producer_finish(producer, 0));
    assert_acquire(producer, 0, GPUPOOL_E_CLOSED);
    gpupool_disconnect(pool);

    consume_value(consumer, 1);
    gpupool_cell last = receive(consumer);
    assert_receive(consumer, PATIENCE_MS, GPUPOOL_E_CLOSED);
    assert_whole(&last);
    assert_ok(gpupool_release(consumer, &last));
    WAIT_UNTIL(receive_nothing_if_ipc(consumer) && daemon_stats(daemon, test_device).reserved_bytes == 0);
    assert_status(gpupool_release(consumer, &last), GPUPOOL_E_INVALID);
    assert_receive(consumer, 0, GPUPOOL_E_CLOSED);
}

TEST(the_stream_ends_when_every_producer_and_at_least_min_producers_have_finished)
{
    gpupool *pool = start_pool();
    gpupool_consumer *any = open_consumer(pool, NULL), *three = open_consumer(pool, OPTIONS(.min_producers = 3));

    assert_receive(any, 0, GPUPOOL_E_TIMEOUT);
    gpupool_producer *first = open_producer(pool, 1, NULL), *second = open_producer(pool, 1, NULL);
    assert_ok(gpupool_producer_finish(first, 0));
    gpupool_producer_close(first);
    assert_receive(any, 0, GPUPOOL_E_TIMEOUT);
    assert_ok(gpupool_producer_finish(second, 0));
    assert_receive(any, 0, GPUPOOL_E_CLOSED);
    assert_receive(three, 0, GPUPOOL_E_TIMEOUT);
    assert_ok(gpupool_producer_finish(open_producer(pool, 1, NULL), 0));
    assert_receive(three, 0, GPUPOOL_E_CLOSED);
}

ROLE(producers_that_leave)
{
    gpupool *pool = test_connect(NULL);
    gpupool_producer *producers[32];

    for (size_t i = 0; i < ARRAY_SIZE(producers); i++)
        assert_ok(gpupool_producer_finish(producers[i] = open_producer(pool, 1, NULL), 0));
    child_signal(parent);
    child_await(parent);
    for (size_t i = 0; i < ARRAY_SIZE(producers); i++) {
        gpupool_producer_close(producers[i]);
        channel_counts(pool); /* so that each is a change of its own */
    }
    child_signal(parent);
}

TEST_ON(ON_HOST, a_stream_that_has_ended_stays_so_while_its_producers_leave)
{
    gpupool_consumer *consumer = open_consumer(start_pool(), NULL);
    struct child *child = start_stuck("producers_that_leave");

    child_signal(child);
    while (!is_readable(child->socket, 0))
        for (int i = 0; i < 100; i++)
            assert_receive(consumer, 0, GPUPOOL_E_CLOSED);
    child_finish(child);
}

TEST(a_plain_close_is_not_the_end_and_its_cells_come_before_its_successors)
{
    gpupool *pool = start_pool();
    gpupool_consumer *consumer = open_consumer(pool, NULL);
    gpupool_producer *producer = open_producer(pool, 2, NULL);

    gpupool_producer_close(producer);
    assert_int_equal(channel_counts(pool).sent, 0);
    assert_receive(consumer, 1, GPUPOOL_E_TIMEOUT);
    assert_error_mentions("1 left unfinished");
    for (unsigned char value = 1; value <= 6; value += 2) {
        producer = open_producer(pool, 2, NULL);
        send_value(producer, value);
        send_value(producer, value + 1);
        if (value < 5)
            gpupool_producer_close(producer);
    }
    assert_ok(gpupool_producer_finish(producer, 0));
    for (unsigned char value = 1; value <= 6; value++)
        consume_value(consumer, value);
    assert_receive(consumer, 0, GPUPOOL_E_CLOSED);
}

TEST(a_stopped_consumer_keeps_only_what_it_holds)
{
    gpupool *pool = start_pool();
    gpupool_consumer *consumer = open_consumer(pool, NULL);
    gpupool_producer *producer = open_producer(pool, 2, NULL);

    send_value(producer, 1);
    send_value(producer, 2);
    gpupool_cell held = receive(consumer);
    assert_ok(gpupool_consumer_stop(consumer));
    for (unsigned char value = 3; value < 9; value++)
        send_value(producer, value);
    assert_receive(consumer, 0, GPUPOOL_E_CLOSED);
    assert_whole(&held);
    assert_ok(gpupool_release(consumer, &held));
    assert_int_not_equal(acquire(producer).index, acquire(producer).index);
}

TEST(the_listing_shows_parties_cells_in_flight_and_counts)
{
    gpupool *pool = start_pool();
    gpupool_consumer *consumer = open_consumer(test_connect(&(gpupool_options){.label = "detector"}), NULL);
    gpupool_producer *producer = open_producer(pool, 4, NULL);
    gpupool_channel_info *list;
    size_t n;

    for (unsigned char value = 1; value <= 3; value++)
        send_value(producer, value);
    gpupool_cell cell = consume_value(consumer, 1);
    assert_status(gpupool_channel_list(pool, "other", &list, &n), GPUPOOL_E_NOT_FOUND);
    assert_ok(gpupool_channel_list(pool, CHANNEL, &list, &n));
    assert_true(n == 1 && list->n_producers == 1 && list->n_consumers == 1 && list->mode == 0600);
    assert_string_equal(list->name, CHANNEL);
    assert_true(list->cells == 4 && list->in_flight == 2 && list->sent == 3);
    assert_true(list->producers->id == cell.producer_id && list->producers->cell_size == CELL_SIZE);
    assert_string_equal(list->producers->device, test_device == GPUPOOL_HOST ? "host" : "cuda:0");
    assert_string_equal(list->consumers->label, "detector");
    assert_true(list->consumers->received == 1 && list->consumers->in_flight == 2);
    gpupool_channel_list_free(list);
}
