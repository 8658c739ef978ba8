/* Framing on a socket pair: order, backlogs and descriptors. The daemon's answers to bad frames are a system test. */
#include <fcntl.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cmocka.h>

#include "proto/link.h"
#include "tests/support/process.h"

static struct link sender, receiver;
static struct error err;
static unsigned files_before;

static int open_pair(void **state)
{
    int ends[2];

    (void)state;
    files_before = process_files(getpid(), "");
    MUST(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0);
    sender = (struct link){.fd = ends[0], .pace_fds = true};
    receiver = (struct link){.fd = ends[1], .max_size = PROTOCOL_MAX_REQUEST};
    link_init(&sender);
    link_init(&receiver);
    return 0;
}

static int close_pair(void **state)
{
    (void)state;
    link_close(&sender);
    link_close(&receiver);
    return process_files(getpid(), "") == files_before ? 0 : -1;
}

static enum link_result send_numbered(uint64_t id, size_t padding, unsigned n_fds)
{
    Wire__Reply message = WIRE__REPLY__INIT;
    int fds[PROTOCOL_MAX_FDS];

    for (unsigned i = 0; i < n_fds; i++)
        fds[i] = STDERR_FILENO;
    message.id = id;
    message.error = calloc(padding + 1, 1);
    MUST(message.error);
    memset(message.error, 'x', padding);
    enum link_result result = link_send(&sender, &message.base, fds, n_fds, &err);
    free(message.error);
    return result;
}

static void expect_numbered(uint64_t id, size_t padding, unsigned n_fds)
{
    struct frame frame;
    enum link_result result;

    while ((result = link_next(&receiver, &frame, &err)) == LINK_AGAIN) {
        assert_int_not_equal(link_flush(&sender, &err), LINK_FAILED);
        assert_int_equal(link_receive(&receiver, MSG_DONTWAIT, &err), LINK_OK);
    }
    assert_int_equal(result, LINK_OK);
    Wire__Reply *message = wire__reply__unpack(NULL, frame.size, frame.data);
    assert_int_equal(message->id, id);
    assert_int_equal(strlen(message->error), padding);
    assert_int_equal(frame.group.n, n_fds);
    for (unsigned i = 0; i < n_fds; i++)
        assert_int_equal(fcntl(frame.group.fds[i], F_GETFD), FD_CLOEXEC);
    link_close_fds(&receiver, frame.group.fds, frame.group.n);
    wire__reply__free_unpacked(message, NULL);
}

static size_t padding_of(uint64_t id)
{
    static const size_t sizes[] = {0, 3, 490, 510, 4070, 4100, 300000};

    return sizes[id * 2654435761U % 1009 % ARRAY_SIZE(sizes)];
}

static unsigned fds_of(uint64_t id)
{
    return id % 3 ? 0 : (unsigned)(id % (PROTOCOL_MAX_FDS + 1));
}

static void messages_of_any_size_keep_their_order_and_their_descriptors(void **state)
{
    (void)state;
    for (uint64_t sent = 0, received = 0, burst = 1; burst < 30; burst++) {
        for (uint64_t i = 0; i < burst; i++, sent++)
            assert_in_range(send_numbered(sent, padding_of(sent), fds_of(sent)), LINK_OK, LINK_PACED);
        for (; received < sent; received++)
            expect_numbered(received, padding_of(received), fds_of(received));
    }
    assert_int_equal(sender.queued_bytes, 0);
}

static void descriptors_wait_until_the_last_ones_were_read(void **state)
{
    (void)state;
    assert_int_equal(send_numbered(1, 0, 1), LINK_OK);
    assert_int_equal(send_numbered(2, 0, 1), LINK_PACED);
    assert_int_equal(link_flush(&sender, &err), LINK_PACED);
    expect_numbered(1, 0, 1);
    assert_int_equal(link_flush(&sender, &err), LINK_OK);
    expect_numbered(2, 0, 1);
}

static void closing_drops_the_descriptors_in_transit(void **state)
{
    (void)state;
    assert_int_equal(send_numbered(1, MIB, 2), LINK_AGAIN);
    assert_int_equal(send_numbered(2, 0, 3), LINK_AGAIN);
    assert_int_equal(link_receive(&receiver, 0, &err), LINK_OK);
    assert_int_equal(process_files(getpid(), ""), files_before + 2 + 2 + 3 + 2);
}

static void a_peer_that_has_gone_raises_no_signal(void **state)
{
    (void)state;
    link_close(&receiver);
    assert_int_equal(send_numbered(1, 0, 0), LINK_CLOSED);
}

int main(void)
{
#define LINK_TEST(test) cmocka_unit_test_setup_teardown(test, open_pair, close_pair)
    const struct CMUnitTest tests[] = {
        LINK_TEST(messages_of_any_size_keep_their_order_and_their_descriptors),
        LINK_TEST(descriptors_wait_until_the_last_ones_were_read),
        LINK_TEST(closing_drops_the_descriptors_in_transit),
        LINK_TEST(a_peer_that_has_gone_raises_no_signal),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
