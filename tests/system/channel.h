/* What the tests of channels share. Each cell is filled with one byte, which its metadata repeats. */
#pragma once

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/stat.h>

#include "proto/channel_annex.h"
#include "tests/support/harness.h"

#define CHANNEL "frames"
#define OPTIONS(...) (&(gpupool_channel_options){.struct_size = sizeof(gpupool_channel_options), __VA_ARGS__})
#define QUEUE OPTIONS(.delivery = GPUPOOL_DELIVERY_QUEUE)

enum {
    CELL_SIZE = 1000
};

static inline gpupool_producer *open_producer(gpupool *pool, unsigned cells, const gpupool_channel_options *options)
{
    gpupool_producer *producer;

    assert_ok(gpupool_producer_open(pool, CHANNEL, test_device, CELL_SIZE, cells, options, &producer));
    return producer;
}

static inline gpupool_consumer *open_consumer(gpupool *pool, const gpupool_channel_options *options)
{
    gpupool_consumer *consumer;

    assert_ok(gpupool_consumer_open(pool, CHANNEL, options, &consumer));
    return consumer;
}

static inline gpupool_cell acquire(gpupool_producer *producer)
{
    gpupool_cell cell;

    assert_ok(gpupool_acquire(producer, PATIENCE_MS, &cell));
    return cell;
}

static inline void send_value(gpupool_producer *producer, unsigned char value)
{
    gpupool_cell cell = acquire(producer);

    device_fill(cell.device, cell.data, value, cell.size);
    cell.meta[0] = value;
    assert_ok(gpupool_send(producer, &cell));
}

static inline void assert_whole(const gpupool_cell *cell)
{
    assert_true(device_is_filled(cell->device, cell->data, cell->meta[0], cell->size));
}

static inline gpupool_cell receive(gpupool_consumer *consumer)
{
    gpupool_cell cell;

    assert_ok(gpupool_receive(consumer, PATIENCE_MS, &cell));
    assert_whole(&cell);
    return cell;
}

/* Receives, checks and releases. */
static inline gpupool_cell consume_value(gpupool_consumer *consumer, unsigned char value)
{
    gpupool_cell cell = receive(consumer);

    assert_int_equal(cell.meta[0], value);
    assert_ok(gpupool_release(consumer, &cell));
    return cell;
}

/* A consumer closes a spent producer's IPC mapping only when it receives. Always true, for use in WAIT_UNTIL. */
static inline bool receive_nothing_if_ipc(gpupool_consumer *consumer)
{
    if (test_variant == ON_IPC)
        assert_int_not_equal(gpupool_receive(consumer, 0, &(gpupool_cell){0}), GPUPOOL_OK);
    return true;
}

#define assert_receive(consumer, timeout_ms, status)                                                                   \
    assert_status(gpupool_receive(consumer, timeout_ms, &(gpupool_cell){0}), status)
#define assert_acquire(producer, timeout_ms, status)                                                                   \
    assert_status(gpupool_acquire(producer, timeout_ms, &(gpupool_cell){0}), status)

/* At this receive, and at the next. */
static inline void assert_aborted(gpupool_consumer *consumer, const char *reason)
{
    assert_receive(consumer, PATIENCE_MS, GPUPOOL_E_ABORTED);
    assert_receive(consumer, 0, GPUPOOL_E_ABORTED);
    assert_string_equal(gpupool_consumer_abort_reason(consumer), reason);
}

/* The counts only: its pointers are no longer valid. All zero if there is no such channel. */
static inline gpupool_channel_info channel_counts(gpupool *pool)
{
    gpupool_channel_info *list, counts = {0};
    size_t n;

    assert_ok(gpupool_channel_list(pool, NULL, &list, &n));
    if (n > 0)
        counts = list[0];
    gpupool_channel_list_free(list);
    return counts;
}

static inline bool is_readable(int fd, int timeout_ms)
{
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, timeout_ms) == 1;
}

/* Waits for a producer's descriptor, and lowers it. */
static inline void assert_raised(int fd)
{
    assert_true(is_readable(fd, PATIENCE_MS));
    MUST(eventfd_read(fd, &(eventfd_t){0}) == 0);
}

/* A producer's call times out, and is repeated until its descriptor has no more old news. */
#define assert_quiet(fd, call)                                                                                         \
    WAIT_UNTIL((eventfd_read(fd, &(eventfd_t){0}), assert_status(call, GPUPOOL_E_TIMEOUT), !is_readable(fd, 5)))

static inline int producer_fd(gpupool_producer *producer)
{
    int fd;

    assert_ok(gpupool_producer_fd(producer, &fd));
    return fd;
}

/* The file of a hub or a board in a managed daemon's store, found by its size. Borrowed. */
static inline int stored_with_annex(struct daemon *daemon, size_t size, size_t annex_size)
{
    struct stat file;

    for (unsigned i = 0; i < manager_stored(daemon->manager); i++) {
        int fd = manager_stored_fd(daemon->manager, manager_stored_name(daemon->manager, i));

        if (fstat(fd, &file) == 0 && (size_t)file.st_size == annex_offset(size) + annex_size)
            return fd;
    }
    die("the store has no file of %zu bytes with an annex of %zu", size, annex_size);
}

/* Starts a daemon, and connects to it. */
static inline gpupool *start_pool(void)
{
    daemon_start(NULL);
    return test_connect(NULL);
}

/* Takes all of a producer's cells, which shows that none is lost, and gives them back. */
static inline void assert_all_cells_return(gpupool_producer *producer, unsigned n_cells)
{
    gpupool_cell *cells = calloc(n_cells, sizeof(*cells));

    for (unsigned i = 0; i < n_cells; i++)
        cells[i] = acquire(producer);
    for (unsigned i = 0; i < n_cells; i++)
        assert_ok(gpupool_discard(producer, &cells[i]));
    free(cells);
}

static inline uint64_t next_random(uint64_t *state)
{
    *state = *state * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return *state >> 32;
}

/* Sends the value 1, half fills another cell, and stays. */
ROLE(stuck_producer)
{
    gpupool_producer *producer = open_producer(test_connect(NULL), 2, NULL);

    send_value(producer, 1);
    device_fill(test_device, acquire(producer).data, 2, CELL_SIZE / 2);
    child_signal(parent);
    child_linger();
}

/* Signals when it has joined, and again when it holds a cell. */
ROLE(stuck_consumer)
{
    gpupool_consumer *consumer = open_consumer(test_connect(NULL), NULL);

    child_signal(parent);
    receive(consumer);
    child_signal(parent);
    child_linger();
}

static inline struct child *start_stuck(const char *role)
{
    struct child *child = child_start(role, NULL);

    child_await(child);
    return child;
}
