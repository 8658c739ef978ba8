/* gpupool_hold(): tickets and bundles that the daemon holds while a message is on its way. */
#include <errno.h>
#include <fcntl.h>
#include <gpupool/binding.h>
#include <poll.h>
#include <sys/socket.h>

#include "tests/support/bundles.h"
#include "tests/support/raw.h"
#include "tests/system/pool_helpers.h"

#define SIZE (256 * KIB)
#define LASTING (ON_HOST | ON_VMM)
#define HOLD(...) (&(gpupool_hold_options){.struct_size = sizeof(gpupool_hold_options), .hold_ms = -1, __VA_ARGS__})

enum {
    READER,
    WRITER,
    VALUE = 0x5a,
};

struct sent {
    gpupool_ticket ticket;
    uint64_t bundle;
    uint64_t hold;
};

static void pipe_with_a_message(int ends[2])
{
    assert_int_equal(pipe2(ends, O_CLOEXEC), 0);
    assert_int_equal(write(ends[WRITER], "m", 1), 1);
}

/* Afterwards only the daemon holds it. */
static struct sent send_buffer(gpupool *pool, int fd)
{
    void *memory = test_alloc(pool, SIZE, VALUE);
    struct sent sent = {.ticket = share(pool, memory)};

    assert_ok(gpupool_hold(pool, HOLD(.ticket = &sent.ticket, .flags = GPUPOOL_HOLD_WATCH, .fd = fd), &sent.hold));
    assert_ok(gpupool_free(pool, memory));
    return sent;
}

static struct sent send_bundle(gpupool *pool, int fd)
{
    gpupool_bundle *bundle = sample_open(pool, "model");
    struct sent sent = {.bundle = gpupool_bundle_describe(bundle)->id};

    assert_ok(gpupool_hold(pool, HOLD(.bundle = sent.bundle, .flags = GPUPOOL_HOLD_WATCH, .fd = fd), &sent.hold));
    gpupool_bundle_close(bundle);
    return sent;
}

static void assert_buffer_arrives(gpupool *pool, struct sent sent)
{
    char *memory = open_ticket(pool, sent.ticket);

    assert_filled(memory, VALUE, SIZE);
    assert_ok(gpupool_free(pool, memory));
}

static void assert_old_bundle_arrives(gpupool *pool, struct sent sent)
{
    gpupool_bundle *bundle;

    assert_ok(gpupool_bundle_open(pool, "model", BUNDLE_OPTIONS(.id = sent.bundle), &bundle));
    assert_sample(bundle, VALUE);
    assert_false(gpupool_bundle_is_current(bundle));
    gpupool_bundle_close(bundle);
}

static bool is_hung_up(int fd)
{
    return poll(&(struct pollfd){.fd = fd}, 1, 0) == 1;
}

TEST(a_hold_ends_by_its_id_and_not_at_an_open)
{
    daemon_start(NULL);
    gpupool *sender = test_connect(NULL), *receiver = test_connect(NULL);
    int ends[2];

    pipe_with_a_message(ends);
    struct sent sent = send_buffer(sender, ends[WRITER]);
    gpupool_disconnect(sender);
    assert_buffer_arrives(receiver, sent);
    assert_buffer_arrives(receiver, sent);
    gpupool_end_hold(receiver, sent.hold);
    assert_status(try_open(receiver, sent.ticket), GPUPOOL_E_NOT_FOUND);
}

TEST(holds_end_with_the_last_reader_of_their_pipe)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.max_size = "8MiB"});
    gpupool *pool = test_connect(NULL);
    int ends[2];
    void *memory;

    pipe_with_a_message(ends);
    struct sent sent = send_buffer(pool, ends[WRITER]);
    send_buffer(pool, ends[WRITER]);
    assert_status(gpupool_alloc(pool, test_device, 8 * MIB, &memory), GPUPOOL_E_NO_MEMORY);
    assert_error_mentions("held tickets keep 512 KiB");

    int other_reader = dup(ends[READER]);
    close(ends[READER]);
    close(ends[WRITER]);
    assert_buffer_arrives(pool, sent);
    close(other_reader);
    WAIT_UNTIL(gpupool_trim(pool) == GPUPOOL_OK && stats_of(daemon).leased_bytes == 0);
}

/* The daemon gives up on a pipe that has been read only once it has no writer. A second pipe shows when it would have.
 */
TEST_ON(ON_HOST, a_pipe_that_has_been_read_is_watched_while_it_has_a_writer)
{
    daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    int ends[2], others[2];

    assert_int_equal(pipe2(ends, O_CLOEXEC), 0);
    assert_int_equal(pipe2(others, O_CLOEXEC), 0);
    struct sent watched = send_buffer(pool, ends[WRITER]), given_up = send_buffer(pool, others[WRITER]);
    close(others[WRITER]);
    WAIT_UNTIL(is_hung_up(others[READER]));

    close(ends[READER]);
    assert_buffer_arrives(pool, watched); /* its reader may have closed the pipe just before opening the ticket */
    WAIT_UNTIL(try_open(pool, watched.ticket) == GPUPOOL_E_NOT_FOUND);
    assert_buffer_arrives(pool, given_up);
    gpupool_end_hold(pool, given_up.hold);
}

/* Both ways, so that each end has unread bytes. */
static void send_on_sockets(gpupool *pool, int sockets[2], struct sent sent[2])
{
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets), 0);
    for (int i = 0; i < 2; i++) {
        sent[i] = send_buffer(pool, sockets[i]);
        assert_int_equal(write(sockets[i], "m", 1), 1);
    }
}

TEST_ON(ON_HOST, a_hold_does_not_keep_a_socket_open_and_ends_with_its_receivers_end)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.managed = true});
    gpupool *pool = test_connect(NULL);
    struct sent sent[2];
    int sockets[2];

    send_on_sockets(pool, sockets, sent);
    close(sockets[0]);
    assert_int_equal(send(sockets[1], "r", 1, MSG_NOSIGNAL | MSG_DONTWAIT), -1);
    assert_int_equal(errno, EPIPE);
    struct sent too_late = send_buffer(pool, sockets[1]);
    WAIT_UNTIL(try_open(pool, sent[1].ticket) == GPUPOOL_E_NOT_FOUND);
    assert_status(try_open(pool, too_late.ticket), GPUPOOL_E_NOT_FOUND);

    daemon_restart(daemon, SIGTERM);
    assert_buffer_arrives(pool, sent[0]);
    close(sockets[1]);
    WAIT_UNTIL(try_open(pool, sent[0].ticket) == GPUPOOL_E_NOT_FOUND);
}

TEST(a_receiver_does_not_keep_the_node_of_a_sender_that_has_gone)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.idle_timeout = "1h"});
    gpupool *receiver = test_connect(NULL);
    int ends[2];

    pipe_with_a_message(ends);
    for (int leaves_first = 0; leaves_first < 2; leaves_first++) {
        gpupool *sender = test_connect(NULL);
        struct sent sent = send_buffer(sender, ends[WRITER]);

        if (leaves_first)
            gpupool_disconnect(sender);
        assert_buffer_arrives(receiver, sent);
        gpupool_end_hold(receiver, sent.hold);
        if (!leaves_first)
            gpupool_disconnect(sender);
        /* Closing an IPC handle waits for the GPU, so it takes a call of the program's. */
        WAIT_UNTIL((test_variant != ON_IPC || gpupool_trim(receiver) == GPUPOOL_OK) &&
                   stats_of(daemon).leased_bytes == 0);
    }
}

TEST(a_held_version_outlasts_its_name)
{
    daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *bundle;
    int ends[2];

    pipe_with_a_message(ends);
    sample_publish(pool, "model", MIB, VALUE, NULL);
    struct sent sent = send_bundle(pool, ends[WRITER]);
    if (test_variant != ON_HOST) {
        assert_status(gpupool_bundle_spill(pool, "model"), GPUPOOL_E_DENIED);
        assert_error_mentions("held tickets");
    }
    sample_publish(pool, "model", MIB, VALUE + 1, BUNDLE_OPTIONS(.flags = GPUPOOL_BUNDLE_REPLACE));
    assert_old_bundle_arrives(pool, sent);
    assert_ok(gpupool_bundle_remove(pool, "model"));
    assert_old_bundle_arrives(pool, sent);
    assert_status(gpupool_bundle_open(pool, "other", BUNDLE_OPTIONS(.id = sent.bundle), &bundle), GPUPOOL_E_NOT_FOUND);

    gpupool_end_hold(pool, sent.hold);
    assert_status(gpupool_bundle_open(pool, "model", BUNDLE_OPTIONS(.id = sent.bundle), &bundle), GPUPOOL_E_NOT_FOUND);
    assert_int_equal(bundle_listed(pool, NULL).count, 0);
}

TEST_ON(ON_HOST, a_held_bundle_does_not_expire)
{
    daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    int ends[2];

    pipe_with_a_message(ends);
    gpupool_bundle *bundle = sample_draft(pool, "model", MIB, VALUE, BUNDLE_OPTIONS(.ttl_ms = 20));
    assert_ok(gpupool_bundle_commit(bundle, NULL));
    send_bundle(pool, ends[WRITER]);
    gpupool_bundle_close(bundle);
    sample_publish(pool, "clock", MIB, VALUE, BUNDLE_OPTIONS(.ttl_ms = 60));
    WAIT_UNTIL(bundle_listed(pool, "clock").count == 0);
    assert_int_equal(bundle_listed(pool, "model").last.standing, GPUPOOL_BUNDLE_CURRENT);
    assert_int_equal(bundle_listed(pool, "model").count, 1);

    close(ends[READER]);
    WAIT_UNTIL(bundle_listed(pool, "model").count == 0);
}

TEST_ON(LASTING, holds_and_their_pipes_survive_a_restart)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.managed = true});
    gpupool *gone = test_connect(NULL), *staying = test_connect(NULL);
    int ends[2];

    pipe_with_a_message(ends);
    sample_publish(gone, "model", MIB, VALUE, NULL);
    struct sent bundle = send_bundle(gone, ends[WRITER]), orphan = send_buffer(gone, ends[WRITER]);
    struct sent buffer = send_buffer(staying, ends[WRITER]), received = send_buffer(staying, ends[WRITER]);
    assert_ok(gpupool_bundle_remove(gone, "model"));
    gpupool_disconnect(gone);

    daemon_restart(daemon, SIGTERM);
    gpupool *receiver = test_connect(NULL);
    gpupool_end_hold(receiver, received.hold);
    assert_status(try_open(receiver, received.ticket), GPUPOOL_E_NOT_FOUND);
    daemon_restart(daemon, SIGKILL);
    daemon_restart(daemon, SIGTERM);
    assert_ok(gpupool_free(staying, test_alloc(staying, SIZE, VALUE + 1)));
    assert_old_bundle_arrives(receiver, bundle);
    assert_buffer_arrives(receiver, orphan);
    assert_buffer_arrives(receiver, buffer);
    assert_status(try_open(receiver, received.ticket), GPUPOOL_E_NOT_FOUND);

    close(ends[READER]);
    WAIT_UNTIL(try_open(receiver, buffer.ticket) == GPUPOOL_E_NOT_FOUND && bundle_listed(receiver, NULL).count == 0);
}

ROLE(stranger)
{
    gpupool *pool = test_connect(NULL);
    struct raw raw = raw_session(getenv("GPUPOOL_SOCKET"));
    Wire__Reclaim reclaim = WIRE__RECLAIM__INIT;
    gpupool_bundle *bundle;
    struct sent sent[2];
    uint64_t hold;

    RECEIVE(parent, sent);
    assert_status(gpupool_hold(pool, HOLD(.ticket = &sent[0].ticket), &hold), GPUPOOL_E_DENIED);
    assert_status(gpupool_hold(pool, HOLD(.bundle = sent[1].bundle), &hold), GPUPOOL_E_NOT_FOUND);
    assert_status(gpupool_bundle_open(pool, "~0/model", BUNDLE_OPTIONS(.id = sent[1].bundle), &bundle),
                  GPUPOOL_E_DENIED);
    raw_release(&raw, sent[0].hold);
    reclaim.all_devices = reclaim.tickets = true;
    raw_free(raw_call(&raw, RAW_REQUEST(RECLAIM, .reclaim = &reclaim)));
    Wire__Reply *reply = raw_call(&raw, RAW_REQUEST(CLIENTS, .clients = RAW_EMPTY));
    assert_int_equal(reply->clients->n_senders, 0);
    raw_free(reply);
    raw_close(&raw);
}

TEST_ON(ON_HOST | NEEDS_ROOT, another_user_neither_sees_nor_ends_a_hold)
{
    daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    struct child *stranger = child_start("stranger", &(struct process_options){.uid = UID_ALICE});
    int ends[2];

    pipe_with_a_message(ends);
    sample_publish(pool, "model", MIB, VALUE, NULL);
    struct sent sent[] = {send_buffer(pool, ends[WRITER]), send_bundle(pool, ends[WRITER])};
    assert_ok(gpupool_bundle_remove(pool, "model"));
    SEND(stranger, sent);
    child_finish(stranger);
    assert_buffer_arrives(pool, sent[0]);
    assert_old_bundle_arrives(pool, sent[1]);
    close(ends[READER]);
}

TEST_ON(ON_HOST, a_refused_hold_holds_nothing)
{
    daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    void *memory = test_alloc(pool, SIZE, VALUE);
    gpupool_ticket ticket = share(pool, memory);
    int ends[2], datagrams[2];
    uint64_t hold;

    pipe_with_a_message(ends);
    assert_int_equal(socketpair(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0, datagrams), 0);
    int wrong[] = {-1, open("/dev/null", O_WRONLY | O_CLOEXEC), ends[READER], datagrams[0]};
    for (size_t i = 0; i < ARRAY_SIZE(wrong); i++)
        assert_status(gpupool_hold(pool, HOLD(.ticket = &ticket, .flags = GPUPOOL_HOLD_WATCH, .fd = wrong[i]), &hold),
                      GPUPOOL_E_INVALID);
    assert_status(gpupool_hold(pool, NULL, &hold), GPUPOOL_E_INVALID);
    assert_status(gpupool_hold(pool, HOLD(.ticket = &ticket), NULL), GPUPOOL_E_INVALID);
    assert_status(gpupool_hold(pool, HOLD(.ticket = &ticket, .bundle = 1), &hold), GPUPOOL_E_INVALID);
    assert_status(gpupool_hold(pool, HOLD(.ticket = &ticket, .flags = 4), &hold), GPUPOOL_E_INVALID);

    gpupool_bundle *draft = sample_draft(pool, "model", MIB, VALUE, NULL);
    assert_status(gpupool_hold(pool, HOLD(.bundle = gpupool_bundle_describe(draft)->id), &hold), GPUPOOL_E_NOT_FOUND);
    gpupool_bundle_close(draft);
    assert_ok(gpupool_free(pool, memory));
    assert_status(try_open(pool, ticket), GPUPOOL_E_NOT_FOUND);
}
