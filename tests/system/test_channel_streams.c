/* Sends and releases that follow the work on a stream. */
#include <pthread.h>

#include "tests/system/channel.h"

static void *new_stream(void)
{
    return device_stream_create(0, DEVICE_STREAM_NON_BLOCKING);
}

static void send_on(gpupool_producer *producer, unsigned char value, void *stream)
{
    gpupool_cell cell = acquire(producer);

    device_fill_async(cell.device, cell.data, value, cell.size, stream);
    cell.meta[0] = value;
    assert_ok(gpupool_send_async(producer, &cell, stream));
}

TEST_ON(ON_HOST, on_the_host_without_a_stream_they_take_effect_at_once)
{
    gpupool *pool = start_pool();
    gpupool_consumer *consumer = open_consumer(pool, NULL);
    gpupool_producer *producer = open_producer(pool, 1, NULL);
    gpupool_cell cell;

    send_on(producer, 1, NULL);
    assert_ok(gpupool_receive(consumer, 0, &cell));
    assert_ok(gpupool_release_async(consumer, &cell, NULL));
    assert_acquire(producer, 0, GPUPOOL_OK);
    assert_int_equal(process_mappings(getpid(), "libcuda"), 0);
}

TEST_ON(ON_GPU, a_plain_send_and_release_wait_for_the_default_stream)
{
    gpupool *pool = start_pool();
    gpupool_consumer *consumer = open_consumer(pool, NULL);
    gpupool_producer *producer = open_producer(pool, 1, NULL);
    void *copy = test_alloc(pool, CELL_SIZE, 0);
    gpupool_cell cell = acquire(producer);

    device_fill_async(0, cell.data, cell.meta[0] = 5, cell.size, NULL);
    assert_ok(gpupool_send(producer, &cell));
    cell = receive(consumer);
    device_copy_async(0, copy, cell.data, cell.size, NULL);
    assert_ok(gpupool_release(consumer, &cell));
    assert_filled(copy, 5, CELL_SIZE);
}

TEST_ON(ON_GPU, cells_arrive_after_their_work_and_in_the_order_of_the_calls)
{
    gpupool *pool = start_pool();
    gpupool_consumer *consumer = open_consumer(pool, NULL);
    gpupool_producer *producer = open_producer(pool, 3, NULL);
    void *slow = new_stream(), *quick = new_stream();
    struct device_gate *gate = device_gate_close(0, slow);

    send_on(producer, 1, slow);
    send_on(producer, 2, quick);
    send_value(producer, 3);
    assert_receive(consumer, 20, GPUPOOL_E_TIMEOUT);
    assert_acquire(producer, 0, GPUPOOL_E_TIMEOUT);
    assert_error_mentions("3 wait for this process's GPU work");
    assert_status(gpupool_producer_finish(producer, 1), GPUPOOL_E_TIMEOUT);

    device_gate_open(gate);
    assert_ok(gpupool_producer_finish(producer, PATIENCE_MS));
    for (unsigned char value = 1; value <= 3; value++)
        assert_int_equal(consume_value(consumer, value).sequence, value - 1);
    assert_receive(consumer, 0, GPUPOOL_E_CLOSED);
}

TEST_ON(ON_GPU, a_cell_goes_back_only_after_the_work_that_reads_it)
{
    gpupool *pool = start_pool();
    gpupool_consumer *consumer = open_consumer(pool, OPTIONS(.max_held = 1));
    gpupool_producer *producer = open_producer(pool, 2, NULL);
    void *copy = test_alloc(pool, CELL_SIZE, 0), *stream = new_stream();
    int fd;

    assert_ok(gpupool_consumer_fd(consumer, &fd));
    send_value(producer, 1);
    send_value(producer, 2);
    gpupool_cell cell = receive(consumer);
    struct device_gate *gate = device_gate_close(0, stream);
    device_copy_async(0, copy, cell.data, cell.size, stream);
    assert_ok(gpupool_release_async(consumer, &cell, stream));
    assert_status(gpupool_release(consumer, &cell), GPUPOOL_E_INVALID);
    assert_acquire(producer, 20, GPUPOOL_E_TIMEOUT);
    assert_receive(consumer, 0, GPUPOOL_E_TIMEOUT);
    assert_false(is_readable(fd, 0));

    device_gate_open(gate);
    assert_true(is_readable(fd, PATIENCE_MS));
    send_value(producer, 3);
    assert_filled(copy, 1, CELL_SIZE);
    consume_value(consumer, 2);
}

TEST_ON(ON_GPU, three_frames_are_in_three_stages_at_once)
{
    gpupool *pool = start_pool();
    gpupool_consumer *consumer = open_consumer(pool, NULL);
    gpupool_producer *producer = open_producer(pool, 3, NULL);
    void *upload = new_stream(), *compute = new_stream(), *download = new_stream();

    send_value(producer, 1);
    send_value(producer, 2);
    gpupool_cell first = receive(consumer), second = receive(consumer);
    struct device_gate *gates[] = {device_gate_close(0, download), device_gate_close(0, compute),
                                   device_gate_close(0, upload)};
    assert_ok(gpupool_release_async(consumer, &first, download));
    assert_ok(gpupool_release_async(consumer, &second, compute));
    send_on(producer, 3, upload);
    assert_acquire(producer, 0, GPUPOOL_E_TIMEOUT);

    device_gate_open(gates[1]);
    assert_int_equal(acquire(producer).index, second.index);
    device_gate_open(gates[2]);
    consume_value(consumer, 3);
    device_gate_open(gates[0]);
}

static void *abort_producer(void *producer)
{
    assert_ok(gpupool_producer_abort(producer, "unplugged"));
    return NULL;
}

TEST_ON(ON_GPU, an_abort_follows_the_sends_under_way_and_a_record_stays_with_its_cell)
{
    gpupool *pool = start_pool();
    gpupool_consumer *consumer = open_consumer(pool, NULL);
    gpupool_producer *producer = open_producer(pool, 2, NULL);
    void *stream = new_stream();
    struct device_gate *gate = device_gate_close(0, stream);
    pthread_t thread;
    int64_t id;

    for (int64_t i = 0; i < 2; i++) {
        gpupool_cell cell = acquire(producer);

        assert_ok(gpupool_field_set_int(&cell, "id", i));
        assert_ok(gpupool_send_async(producer, &cell, stream));
    }
    assert_int_equal(pthread_create(&thread, NULL, abort_producer, producer), 0);
    assert_receive(consumer, 20, GPUPOOL_E_TIMEOUT);
    device_gate_open(gate);
    for (int64_t i = 0; i < 2; i++) {
        gpupool_cell cell = receive(consumer);

        assert_ok(gpupool_field_get_int(&cell, "id", &id));
        assert_int_equal(id, i);
    }
    assert_aborted(consumer, "unplugged");
    pthread_join(thread, NULL);
}

TEST_ON(ON_GPU, a_send_that_completes_raises_the_producers_descriptor)
{
    gpupool_producer *producer = open_producer(start_pool(), 1, NULL);
    void *stream = new_stream();
    struct device_gate *gate = device_gate_close(0, stream);
    int fd = producer_fd(producer);

    send_on(producer, 1, stream);
    assert_quiet(fd, gpupool_producer_finish(producer, 0));
    device_gate_open(gate);
    assert_raised(fd);
    assert_ok(gpupool_producer_finish(producer, 0));
}

TEST_ON(ON_GPU, closing_delivers_the_sends_under_way)
{
    gpupool *pool = start_pool();
    gpupool_consumer *consumer = open_consumer(pool, NULL);
    gpupool_producer *producer = open_producer(pool, 2, NULL);

    send_on(producer, 1, new_stream());
    send_on(producer, 2, new_stream());
    gpupool_producer_close(producer);
    consume_value(consumer, 1);
    gpupool_cell cell = receive(consumer);
    assert_ok(gpupool_release_async(consumer, &cell, new_stream()));
    gpupool_consumer_close(consumer);
}

TEST_ON(ON_FAKE, after_a_failed_send_or_release_the_cell_is_still_the_callers)
{
    gpupool *pool = start_pool();
    gpupool_consumer *consumer = open_consumer(pool, OPTIONS(.max_held = 1));
    gpupool_producer *producer = open_producer(pool, 1, NULL);
    gpupool_cell cell = acquire(producer);
    void *stream = new_stream();

    device_capture_begin(0, stream);
    assert_status(gpupool_send_async(producer, &cell, stream), GPUPOOL_E_INVALID);
    assert_non_null(device_capture_end(0, stream));
    fake_inject((struct fakecuda_fault){.call = "cuStreamAddCallback", .error = 999});
    assert_status(gpupool_send_async(producer, &cell, stream), GPUPOOL_E_DRIVER);
    assert_ok(gpupool_send(producer, &cell));
    cell = receive(consumer);
    assert_status(gpupool_release_async(consumer, &cell, stream), GPUPOOL_E_DRIVER);
    assert_receive(consumer, 0, GPUPOOL_E_LIMIT);
    assert_ok(gpupool_release(consumer, &cell));
    assert_acquire(producer, 0, GPUPOOL_OK);
    assert_int_equal(fake_clear_faults(), 2);
}

TEST_ON(ON_GPU, pinned_host_cells_follow_a_stream_and_may_have_two_consumers_in_a_process)
{
    gpupool *pool = start_pool();
    gpupool_consumer *first = open_consumer(pool, OPTIONS(.pinned = 1));
    gpupool_consumer *second = open_consumer(pool, OPTIONS(.pinned = 1));
    int (*get_address)(uint64_t *, void *, unsigned) = device_driver_symbol("cuMemHostGetDevicePointer_v2");
    gpupool_producer *producer;
    void *stream = new_stream();
    uint64_t address;

    device_make_current(0);
    assert_ok(gpupool_producer_open(pool, CHANNEL, GPUPOOL_HOST, CELL_SIZE, 1, OPTIONS(.pinned = 1), &producer));
    gpupool_cell cell = acquire(producer);
    assert_int_equal(get_address(&address, cell.data, 0), 0);
    struct device_gate *gate = device_gate_close(0, stream);
    assert_ok(gpupool_send_async(producer, &cell, stream));
    assert_receive(first, 20, GPUPOOL_E_TIMEOUT);
    device_gate_open(gate);

    cell = receive(second);
    consume_value(first, 0);
    gpupool_consumer_close(first);
    assert_int_equal(get_address(&address, cell.data, 0), 0);
    gpupool_consumer_close(second);
    assert_int_not_equal(get_address(&address, cell.data, 0), 0);
}

ROLE(consumer_without_the_gpu)
{
    gpupool_consumer *consumer;

    assert_status(gpupool_consumer_open(test_connect(NULL), CHANNEL, NULL, &consumer), GPUPOOL_E_NO_DEVICE);
    assert_error_mentions("CUDA_VISIBLE_DEVICES");
}

TEST_ON(ON_FAKE, a_consumer_that_cannot_see_the_gpu_is_told_and_holds_nobody_back)
{
    gpupool_producer *producer = open_producer(start_pool(), 1, NULL);

    child_finish(child_start("consumer_without_the_gpu", &(struct process_options){.env = {"CUDA_VISIBLE_DEVICES=1"}}));
    send_value(producer, 1);
    send_value(producer, 2);
}

static __typeof__(fakecuda_kernel_memory) *kernel_memory;

static void write_through_null(void **parameters)
{
    (void)parameters;
    kernel_memory(0, 1, 1);
}

static void launch_faulting_kernel(void *stream)
{
    __typeof__(fakecuda_register_kernel) *define = device_driver_symbol("fakecuda_register_kernel");
    int (*load)(void **, const void *) = device_driver_symbol("cuModuleLoadData");
    int (*find)(void **, void *, const char *) = device_driver_symbol("cuModuleGetFunction");
    int (*launch)(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **,
                  void **) = device_driver_symbol("cuLaunchKernel");
    static const size_t no_parameters[] = {0};
    void *module, *function;

    kernel_memory = device_driver_symbol("fakecuda_kernel_memory");
    define("fault", write_through_null, no_parameters);
    device_make_current(0);
    assert_int_equal(load(&module, "any image"), 0);
    assert_int_equal(find(&function, module, "fault"), 0);
    assert_int_equal(launch(function, 1, 1, 1, 1, 1, 1, 0, stream, NULL, NULL), 0);
}

ROLE(producer_whose_gpu_work_faults)
{
    gpupool *pool = test_connect(NULL);
    gpupool_producer *producer = open_producer(pool, 2, NULL);
    void *stream = new_stream();

    send_value(producer, 1);
    gpupool_cell cell = acquire(producer);
    launch_faulting_kernel(stream);
    assert_ok(gpupool_send_async(producer, &cell, stream));
    assert_acquire(producer, PATIENCE_MS, GPUPOOL_E_DRIVER);
    assert_status(gpupool_producer_finish(producer, 0), GPUPOOL_E_DRIVER);
    gpupool_disconnect(pool);
}

TEST_ON(ON_FAKE, a_cell_whose_gpu_work_failed_is_never_delivered)
{
    gpupool_consumer *consumer = open_consumer(start_pool(), NULL);

    child_finish(child_start("producer_whose_gpu_work_faults", NULL));
    consume_value(consumer, 1);
    assert_receive(consumer, 20, GPUPOOL_E_TIMEOUT);
}

ROLE(producer_that_aborts_after_a_fault)
{
    gpupool *pool = test_connect(NULL);
    gpupool_producer *producer = open_producer(pool, 2, NULL);
    void *stream = new_stream();
    bool loses_its_channel;

    send_value(producer, 1);
    gpupool_cell cell = acquire(producer);
    struct device_gate *gate = device_gate_close(0, stream);
    launch_faulting_kernel(stream);
    assert_ok(gpupool_send_async(producer, &cell, stream));
    child_signal(parent);
    RECEIVE(parent, loses_its_channel);
    if (loses_its_channel)
        WAIT_UNTIL(gpupool_producer_drain(producer, 0) == GPUPOOL_E_NOT_FOUND);
    device_gate_open(gate);
    assert_ok(gpupool_producer_abort(producer, "a kernel faulted"));
    gpupool_disconnect(pool);
}

static void abort_after_a_fault(bool loses_its_channel)
{
    struct daemon *daemon = daemon_start(NULL);
    gpupool_consumer *consumer = open_consumer(test_connect(NULL), NULL);
    struct child *child = start_stuck("producer_that_aborts_after_a_fault");

    consume_value(consumer, 1);
    if (loses_its_channel)
        daemon_restart(daemon, SIGTERM);
    SEND(child, loses_its_channel);
    child_finish(child);
    assert_aborted(consumer, "a kernel faulted");
}

TEST_ON(ON_FAKE, an_abort_does_not_wait_for_a_send_whose_gpu_work_failed)
{
    abort_after_a_fault(false);
}

TEST_ON(ON_VMM | NEEDS_FAKE, nor_does_it_if_another_failure_came_first)
{
    abort_after_a_fault(true);
}

ROLE(worker_whose_gpu_work_faults)
{
    gpupool_consumer *consumer = open_consumer(test_connect(NULL), NULL);
    gpupool_cell first = receive(consumer);
    void *stream = new_stream();

    receive(consumer);
    launch_faulting_kernel(stream);
    assert_ok(gpupool_release_async(consumer, &first, stream));
    gpupool_consumer_close(consumer);
}

TEST_ON(ON_FAKE, a_queue_takes_no_cell_as_processed_whose_gpu_work_failed)
{
    gpupool *pool = start_pool();
    gpupool_producer *producer = open_producer(pool, 2, QUEUE);

    send_value(producer, 1);
    send_value(producer, 2);
    child_finish(child_start("worker_whose_gpu_work_faults", NULL));
    gpupool_consumer *consumer = open_consumer(pool, NULL);
    assert_int_equal(consume_value(consumer, 1).deliveries, 2);
    assert_int_equal(consume_value(consumer, 2).deliveries, 2);
}
