/* Channels under a daemon that is restarted, that has quotas, and that serves several users. */
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include "proto/channel_board.h"
#include "proto/channel_record.h"
#include "tests/support/raw.h"
#include "tests/system/channel.h"

#define SURVIVING (ON_HOST | ON_VMM)

static struct daemon *start_managed(void)
{
    return daemon_start(&(struct daemon_options){.managed = true});
}

static void flow_through_a_restart(void (*stop)(struct daemon *))
{
    struct daemon *daemon = start_managed();
    gpupool *pool = test_connect(NULL);
    gpupool_producer *producer = open_producer(pool, 2, NULL);
    gpupool_consumer *consumer = open_consumer(test_connect(NULL), NULL);

    for (int restart = 0; restart < 2; restart++) {
        send_value(producer, 1);
        gpupool_cell held = receive(consumer);
        stop(daemon);
        for (unsigned char value = 2; value < 9; value++) {
            send_value(producer, value);
            consume_value(consumer, value);
        }
        daemon_launch(daemon);
        assert_int_equal(channel_counts(pool).in_flight, 1);
        assert_whole(&held);
        assert_ok(gpupool_release(consumer, &held));
    }
    gpupool_consumer *newcomer = open_consumer(pool, NULL);
    send_value(producer, 9);
    assert_int_equal(consume_value(newcomer, 9).sequence, 16);
    consume_value(consumer, 9);

    stop(daemon);
    assert_ok(gpupool_producer_finish(producer, 0));
    assert_receive(consumer, 0, GPUPOOL_E_CLOSED);
    daemon_launch(daemon);
}

TEST_ON(SURVIVING, cells_flow_through_a_sigkill_of_the_daemon)
{
    flow_through_a_restart(daemon_kill);
}

TEST_ON(SURVIVING, cells_flow_through_an_orderly_restart)
{
    flow_through_a_restart(daemon_terminate);
}

TEST_ON(SURVIVING, deaths_while_the_daemon_is_away_are_noticed)
{
    struct daemon *daemon = start_managed();
    gpupool *pool = test_connect(NULL);
    gpupool_producer *producer = open_producer(pool, 1, NULL);
    gpupool_consumer *consumer = open_consumer(pool, NULL);
    struct child *reader = start_stuck("stuck_consumer"), *writer = start_stuck("stuck_producer");

    child_await(reader);
    consume_value(consumer, 1);
    send_value(producer, 5);
    consume_value(consumer, 5);
    daemon_kill(daemon);
    child_kill(reader);
    child_kill(writer);
    assert_acquire(producer, 0, GPUPOOL_E_TIMEOUT);
    daemon_launch(daemon);

    assert_all_cells_return(producer, 1);
    WAIT_UNTIL(channel_counts(pool).n_producers == 1 && channel_counts(pool).n_consumers == 1);
    assert_ok(gpupool_producer_finish(producer, 0));
    assert_receive(consumer, 0, GPUPOOL_E_TIMEOUT);
    assert_ok(gpupool_producer_finish(open_producer(pool, 1, NULL), 0));
    assert_receive(consumer, 0, GPUPOOL_E_CLOSED);
}

TEST_ON(SURVIVING, a_consumer_that_closes_while_the_daemon_is_away_holds_nobody_back)
{
    struct daemon *daemon = start_managed();
    gpupool *pool = test_connect(NULL);
    gpupool_producer *producer = open_producer(pool, 1, NULL);
    gpupool_consumer *consumer = open_consumer(pool, NULL);

    send_value(producer, 1);
    daemon_kill(daemon);
    gpupool_consumer_close(consumer);
    send_value(producer, 2);
    send_value(producer, 3);
    daemon_launch(daemon);
    WAIT_UNTIL(channel_counts(pool).n_consumers == 0);
}

TEST_ON(SURVIVING, the_cells_and_the_finish_of_a_producer_that_has_left_survive)
{
    struct daemon *daemon = start_managed();
    gpupool *pool = test_connect(NULL);
    gpupool_producer *producer = open_producer(pool, 2, OPTIONS(.delivery = GPUPOOL_DELIVERY_QUEUE, .mode = 0640));

    open_consumer(pool, NULL);
    send_value(producer, 1);
    assert_ok(gpupool_producer_finish(producer, 0));
    gpupool_producer_close(producer);
    daemon_restart(daemon, SIGKILL);

    gpupool_consumer *consumer = open_consumer(test_connect(NULL), NULL);
    consume_value(consumer, 1);
    assert_receive(consumer, PATIENCE_MS, GPUPOOL_E_CLOSED);
    assert_int_equal(channel_counts(pool).mode, 0640);
}

/* Puts a copy in the stored file's place that ends where the first release's did. */
static void cut_off_annex(struct daemon *daemon, size_t size, size_t annex_size)
{
    int stored = stored_with_annex(daemon, size, annex_size);
    int copy = memfd_create("gpupool-channel", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    char *bytes = malloc(size);

    MUST(pread(stored, bytes, size, 0) == (ssize_t)size && write(copy, bytes, size) == (ssize_t)size);
    MUST(fcntl(copy, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0);
    MUST(dup3(copy, stored, O_CLOEXEC) == stored);
    close(copy);
    free(bytes);
}

TEST_ON(SURVIVING, a_hub_and_a_board_without_an_annex_are_restored_and_work)
{
    struct daemon *daemon = start_managed();
    gpupool *pool = test_connect(NULL);
    gpupool_producer *producer = open_producer(pool, 2, QUEUE);
    int64_t id;

    send_value(producer, 1);
    gpupool_producer_close(producer);
    gpupool_disconnect(pool);
    daemon_terminate(daemon);
    cut_off_annex(daemon, sizeof(struct hub), sizeof(struct hub_annex));
    cut_off_annex(daemon, board_size(2), board_annex_size(2));
    daemon_launch(daemon);

    pool = test_connect(NULL);
    gpupool_consumer *consumer = open_consumer(pool, NULL);
    gpupool_cell cell = receive(consumer);
    assert_int_equal(cell.meta[0], 1);
    assert_status(gpupool_field_get_int(&cell, "id", &id), GPUPOOL_E_NOT_FOUND);
    assert_ok(gpupool_release(consumer, &cell));

    /* A new producer's board has an annex, but the hub has no place for its reason. */
    producer = open_producer(pool, 2, NULL);
    cell = acquire(producer);
    assert_ok(gpupool_field_set_int(&cell, "id", 17));
    assert_ok(gpupool_send(producer, &cell));
    assert_ok(gpupool_producer_abort(producer, "unplugged"));
    cell = receive(consumer);
    assert_ok(gpupool_field_get_int(&cell, "id", &id));
    assert_int_equal(id, 17);
    assert_ok(gpupool_release(consumer, &cell));
    assert_receive(consumer, PATIENCE_MS, GPUPOOL_E_ABORTED);
    assert_error_mentions("the reason is lost");
}

ROLE(consumer_that_misses_an_introduction)
{
    gpupool_consumer *consumer = open_consumer(test_connect(NULL), NULL);

    child_signal(parent);
    child_await(parent);
    consume_value(consumer, 1);
    assert_receive(consumer, 0, GPUPOOL_E_TIMEOUT);
    child_signal(parent);
    consume_value(consumer, 2);
    assert_receive(consumer, PATIENCE_MS, GPUPOOL_E_CLOSED);
}

TEST_ON(SURVIVING, a_producer_that_was_not_introduced_in_time_neither_blocks_the_others_nor_is_lost)
{
    struct daemon *daemon = start_managed();
    gpupool *pool = test_connect(NULL);
    gpupool_producer *known = open_producer(pool, 1, NULL);
    struct child *child = start_stuck("consumer_that_misses_an_introduction");

    process_pause(child->pid);
    gpupool_producer *unknown = open_producer(pool, 1, NULL);
    daemon_kill(daemon);
    send_value(known, 1);
    send_value(unknown, 2);
    assert_ok(gpupool_producer_finish(known, 0));
    assert_ok(gpupool_producer_finish(unknown, 0));
    process_resume(child->pid);
    child_signal(child);
    child_await(child);
    daemon_launch(daemon);
    child_finish(child);
}

/* A client may give a hello up, and the socket's backlog keeps it for the next daemon. */
TEST_ON(ON_HOST, a_consumer_outlasts_a_gap_in_which_it_gave_up_a_hello)
{
    struct daemon *daemon = start_managed();
    struct raw raw = raw_session(daemon->socket.chars);
    Wire__ChannelName name = {PROTOBUF_C_MESSAGE_INIT(&wire__channel_name__descriptor), .name = CHANNEL};
    Wire__ChannelTerms terms = WIRE__CHANNEL_TERMS__INIT;
    Wire__ChannelConsume consume = WIRE__CHANNEL_CONSUME__INIT;
    Wire__ChannelRequest request = WIRE__CHANNEL_REQUEST__INIT;
    Wire__Held held = WIRE__HELD__INIT;
    Wire__Release release = WIRE__RELEASE__INIT;
    Wire__Hello hello = WIRE__HELLO__INIT;
    int fds[3] = {(int)syscall(SYS_pidfd_open, getpid(), 0)};

    terms.name = &name;
    consume.terms = &terms;
    request.body_case = WIRE__CHANNEL_REQUEST__BODY_CONSUME;
    request.consume = &consume;
    raw_free(raw_call(&raw, RAW_REQUEST(CHANNEL, .channel = &request)));
    hello.protocol = PROTOCOL_VERSION;
    hello.resume = raw.session;
    held.id = raw.last_id;
    release.ids = &held.id;
    release.n_ids = 1;
    hello.held = (Wire__Held *[]){&held};
    hello.n_held = 1;
    daemon_kill(daemon);
    raw_abandon(&raw);

    MUST(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, &fds[1]) == 0);
    raw = raw_connect(daemon->socket.chars);
    assert_true(raw_send(&raw, RAW_REQUEST(HELLO, .hello = &hello), fds, 2));
    raw_abandon(&raw);
    daemon_launch(daemon);

    raw = raw_connect(daemon->socket.chars);
    Wire__Reply *reply = raw_hello(&raw, &hello);
    assert_true(reply->welcome->resumed);
    raw_free(reply);
    assert_int_equal(channel_counts(test_connect(NULL)).n_consumers, 1);
    raw.last_id = held.id;
    assert_true(raw_send(&raw, RAW_REQUEST(RELEASE, .release = &release), NULL, 0));
    raw_close(&raw);
}

/* A call fails if the daemon is killed again while the library is reconnecting. */
#define PERSIST(call)                                                                                                  \
    do {                                                                                                               \
        gpupool_status outcome;                                                                                        \
        WAIT_UNTIL((outcome = (call)) != GPUPOOL_E_NO_DAEMON);                                                         \
        assert_ok(outcome);                                                                                            \
    } while (0)

ROLE(restless_producer)
{
    gpupool *pool = test_connect(NULL);
    gpupool_producer *producer;
    gpupool_consumer *consumer;
    bool last = false;

    child_signal(parent);
    for (unsigned char value = 0; !last; value++) {
        last = child_has_spoken(parent);
        PERSIST(gpupool_producer_open(pool, CHANNEL, test_device, CELL_SIZE, 2, NULL, &producer));
        PERSIST(gpupool_consumer_open(pool, CHANNEL, NULL, &consumer));
        gpupool_consumer_close(consumer);
        send_value(producer, value);
        PERSIST(gpupool_consumer_open(pool, "seen", NULL, &consumer));
        if (last)
            assert_ok(gpupool_producer_finish(producer, 0));
        receive(consumer);
        gpupool_consumer_close(consumer);
        gpupool_producer_close(producer);
    }
}

TEST_ON(SURVIVING, daemon_kills_amid_joins_and_leaves_lose_no_cell)
{
    struct daemon *daemon = start_managed();
    gpupool *pool = test_connect(NULL);
    gpupool_consumer *consumer = open_consumer(pool, NULL);
    gpupool_producer *seen;
    uint64_t random = 11;
    unsigned char value = 0;
    gpupool_status status;
    gpupool_cell cell;

    assert_ok(gpupool_producer_open(pool, "seen", test_device, 1, 1, QUEUE, &seen));
    struct child *child = start_stuck("restless_producer");
    for (unsigned kills = test_rounds(30); kills > 0; kills--) {
        consume_value(consumer, value++);
        send_value(seen, 0);
        usleep((unsigned)(next_random(&random) % 2000));
        daemon_restart(daemon, SIGKILL);
    }
    child_signal(child);
    while ((status = gpupool_receive(consumer, PATIENCE_MS, &cell)) == GPUPOOL_OK) {
        assert_int_equal(cell.meta[0], value++);
        assert_ok(gpupool_release(consumer, &cell));
        send_value(seen, 0);
    }
    assert_status(status, GPUPOOL_E_CLOSED);
    child_finish(child);
}

TEST_ON(SURVIVING, a_daemon_started_by_hand_forgets_a_channel_and_its_parties_are_told)
{
    struct daemon *daemon = daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    gpupool_producer *producer = open_producer(pool, 1, NULL);
    gpupool_consumer *consumer = open_consumer(pool, NULL);

    daemon_kill(daemon);
    send_value(producer, 1);
    daemon_launch(daemon);
    assert_acquire(producer, PATIENCE_MS, GPUPOOL_E_NOT_FOUND);
    consume_value(consumer, 1);
    assert_receive(consumer, PATIENCE_MS, GPUPOOL_E_NOT_FOUND);
    assert_error_mentions("open it again");

    consumer = open_consumer(pool, NULL);
    send_value(open_producer(pool, 1, NULL), 2);
    consume_value(consumer, 2);
}

TEST_ON(ON_IPC, cells_shared_by_ipc_handle_cannot_be_joined_after_a_restart)
{
    struct daemon *daemon = start_managed();
    gpupool *pool = test_connect(NULL);
    gpupool_consumer *consumer;

    open_producer(pool, 1, NULL);
    daemon_restart(daemon, SIGKILL);
    assert_status(gpupool_consumer_open(pool, CHANNEL, NULL, &consumer), GPUPOOL_E_NOT_FOUND);
    assert_error_mentions("sharing = auto or vmm");
}

TEST_ON(SURVIVING, a_full_store_refuses_the_join)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.managed = true, .store_capacity = 16});
    gpupool *pool = test_connect(NULL);
    gpupool_producer *producer;
    gpupool_status status;

    while ((status = gpupool_producer_open(pool, CHANNEL, test_device, 1, 1, NULL, &producer)) == GPUPOOL_OK)
        continue;
    assert_status(status, GPUPOOL_E_LIMIT);
    assert_error_mentions("FileDescriptorStoreMax");
    assert_int_equal(manager_overflows(daemon->manager), 0);
}

TEST(cells_count_against_the_cap_until_their_last_reader_is_done)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.max_size = "2M"});
    gpupool *pool = test_connect(NULL);
    gpupool_consumer *consumer = open_consumer(pool, NULL);
    gpupool_producer *producer = open_producer(pool, 1, NULL);

    send_value(producer, 1);
    gpupool_producer_close(producer);
    assert_status(gpupool_producer_open(pool, CHANNEL, test_device, 1, 1, NULL, &producer), GPUPOOL_E_NO_MEMORY);
    consume_value(consumer, 1);
    WAIT_UNTIL(receive_nothing_if_ipc(consumer) && daemon_stats(daemon, test_device).channel_bytes == 0);
    open_producer(test_connect(&(gpupool_options){.alloc_timeout_ms = PATIENCE_MS}), 1, NULL);
}

/* ---- Other users ---- */

ROLE(owner)
{
    gpupool *pool = test_connect(NULL);
    gpupool_producer *producer = open_producer(pool, 1, OPTIONS(.group = "61100", .mode = 0640, .min_consumers = 1));

    child_signal(parent);
    send_value(producer, 1);
    assert_ok(gpupool_producer_finish(producer, 0));
}

ROLE(outsider)
{
    gpupool *pool = test_connect(NULL);
    gpupool_consumer *consumer;

    assert_status(gpupool_consumer_open(pool, "~61001/" CHANNEL, NULL, &consumer), GPUPOOL_E_DENIED);
    assert_status(gpupool_consumer_open(pool, "~61001/other", NULL, &consumer), GPUPOOL_E_NOT_FOUND);
    assert_int_equal(channel_counts(pool).n_producers, 0);
    assert_receive(open_consumer(pool, NULL), 0, GPUPOOL_E_TIMEOUT);
}

ROLE(team_member)
{
    gpupool *pool = test_connect(NULL);
    gpupool_producer *producer;
    gpupool_consumer *consumer;

    assert_status(gpupool_producer_open(pool, "~61001/" CHANNEL, test_device, 1, 1, NULL, &producer), GPUPOOL_E_DENIED);
    assert_ok(gpupool_consumer_open(pool, "~61001/" CHANNEL, OPTIONS(.mode = 0666), &consumer));
    consume_value(consumer, 1);
    assert_int_equal(channel_counts(pool).mode, 0640);
    assert_receive(consumer, PATIENCE_MS, GPUPOOL_E_CLOSED);
}

TEST_ON(SURVIVING | NEEDS_ROOT, group_and_mode_decide_who_may_join_also_from_a_container)
{
    daemon_start(NULL);
    struct child *owner = child_start("owner", &(struct process_options){.uid = UID_ALICE, .group = GID_TEAM});

    child_await(owner);
    child_finish(child_start("outsider", &(struct process_options){.uid = UID_BOB}));
    child_finish(child_start("team_member",
                             &(struct process_options){.uid = UID_BOB, .group = GID_TEAM, .namespaces = CONTAINER}));
    child_finish(owner);
}

ROLE(user_with_a_quota)
{
    gpupool *pool = test_connect(NULL);
    gpupool_producer *producer;

    assert_status(gpupool_producer_open(pool, CHANNEL, test_device, 3 * MIB, 2, NULL, &producer), GPUPOOL_E_QUOTA);
    open_producer(pool, 1, NULL);
    gpupool_consumer *consumer = open_consumer(pool, NULL), *refused;
    assert_status(gpupool_consumer_open(pool, CHANNEL, NULL, &refused), GPUPOOL_E_QUOTA);
    assert_error_mentions("objects");
    gpupool_consumer_close(consumer);
    open_consumer(pool, NULL);
}

TEST_ON(SURVIVING | NEEDS_ROOT, cells_channels_and_parties_count_against_quotas)
{
    daemon_start(&(struct daemon_options){.config = "[user 61001]\nmax_size = 4M\nmax_objects = 3\n"});
    child_finish(child_start("user_with_a_quota", &(struct process_options){.uid = UID_ALICE}));
}
