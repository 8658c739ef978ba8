/* Whatever one connection says or does, it gets a clear answer, and the daemon and all other clients carry on. */
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "proto/link.h"
#include "tests/support/harness.h"
#include "tests/support/raw.h"

static void expect_error(Wire__Reply *reply, gpupool_status status, const char *part)
{
    assert_non_null(reply);
    assert_int_equal(reply->status, status);
    assert_contains(reply->error, part);
    raw_free(reply);
}

static void expect_expelled(struct raw *raw, const char *part)
{
    expect_error(raw_receive(raw), GPUPOOL_E_PROTOCOL, part);
    assert_null(raw_receive(raw));
    raw_abandon(raw);
}

TEST_ON(ON_HOST, a_garbled_message_ends_only_its_own_session)
{
    struct daemon *daemon = daemon_start(NULL);
    struct raw bystander = raw_session(daemon->socket.chars), raw = raw_session(daemon->socket.chars);
    const struct {
        struct frame_header header;
        uint8_t bytes[8];
    } message = {{8, 0, FRAME_MAGIC}, {0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff}};

    assert_int_equal(raw_lease(&raw, GPUPOOL_HOST, 2 * MIB).status, GPUPOOL_OK);
    raw_write(&raw, &message, sizeof(message), NULL, 0);
    expect_expelled(&raw, "garbled");
    WAIT_UNTIL(daemon_stats(daemon, GPUPOOL_HOST).reserved_bytes == 0);
    raw_ping(&bystander);
    raw_close(&bystander);
}

TEST_ON(ON_HOST, another_protocol_is_told_so)
{
    static const char request[] = "GET / HTTP/1.1\r\n\r\n";
    struct raw raw = raw_connect(daemon_start(NULL)->socket.chars);

    raw_write(&raw, request, strlen(request), NULL, 0);
    expect_expelled(&raw, "not a gpupool message");
}

TEST_ON(ON_HOST, an_oversized_message_is_refused_by_its_header)
{
    const struct frame_header header = {PROTOCOL_MAX_REQUEST + 1, 0, FRAME_MAGIC};
    struct raw raw = raw_session(daemon_start(NULL)->socket.chars);

    raw_write(&raw, &header, sizeof(header), NULL, 0);
    expect_expelled(&raw, "limit");
}

TEST_ON(ON_HOST, a_message_may_arrive_byte_by_byte)
{
    struct raw raw = raw_session(daemon_start(NULL)->socket.chars);
    size_t size;
    uint8_t *bytes = raw_frame(&RAW_REQUEST(PING, .id = 7, .ping = RAW_EMPTY), 0, &size);

    for (size_t i = 0; i < size; i++)
        assert_true(raw_write(&raw, bytes + i, 1, NULL, 0));
    Wire__Reply *reply = raw_receive(&raw);
    assert_int_equal(reply->id, 7);
    assert_int_equal(reply->status, GPUPOOL_OK);
    raw_free(reply);
    free(bytes);
    raw_close(&raw);
}

/* The harness checks afterwards that the daemon has kept none of them. */
TEST_ON(ON_HOST, stray_descriptors_are_closed)
{
    struct daemon *daemon = daemon_start(NULL);
    struct raw raw = raw_session(daemon->socket.chars);
    int fds[100];

    fds[0] = open("/dev/null", O_RDONLY | O_CLOEXEC);
    for (size_t i = 1; i < ARRAY_SIZE(fds); i++)
        fds[i] = fds[0];
    raw_send(&raw, RAW_REQUEST(PING, .ping = RAW_EMPTY), fds, 3);
    expect_error(raw_receive(&raw), GPUPOOL_E_PROTOCOL, "takes no descriptors");
    raw_ping(&raw);
    raw_close(&raw);

    static const struct {
        unsigned announced, sent;
    } lies[] = {{0, 3}, {3, 0}, {2, 3}, {100, 100}, {1, 100}};
    for (size_t i = 0; i < ARRAY_SIZE(lies); i++) {
        size_t size;
        uint8_t *bytes = raw_frame(&RAW_REQUEST(PING, .id = 7, .ping = RAW_EMPTY), lies[i].announced, &size);

        raw = raw_session(daemon->socket.chars);
        raw_write(&raw, bytes, size, fds, lies[i].sent);
        raw_send(&raw, RAW_REQUEST(PING, .ping = RAW_EMPTY), fds, 1);
        Wire__Reply *reply = raw_receive(&raw);
        if (reply->status == GPUPOOL_OK) {
            raw_free(reply);
            reply = raw_receive(&raw);
        }
        expect_error(reply, GPUPOOL_E_PROTOCOL, "descriptor");
        raw_close(&raw);
        free(bytes);
    }
    close(fds[0]);
}

TEST_ON(ON_HOST, a_session_begins_with_one_hello)
{
    struct daemon *daemon = daemon_start(NULL);
    struct raw raw = raw_connect(daemon->socket.chars);
    Wire__Hello hello = WIRE__HELLO__INIT;

    raw_send(&raw, RAW_REQUEST(PING, .ping = RAW_EMPTY), NULL, 0);
    expect_expelled(&raw, "hello");

    raw = raw_session(daemon->socket.chars);
    expect_error(raw_hello(&raw, NULL), GPUPOOL_E_PROTOCOL, "hello");
    raw_close(&raw);

    raw = raw_connect(daemon->socket.chars);
    hello.protocol = PROTOCOL_VERSION;
    raw_send(&raw, RAW_REQUEST(HELLO, .hello = &hello), (int[]){raw.socket, raw.socket}, 2);
    expect_expelled(&raw, "pidfd");
}

TEST_ON(ON_HOST, a_newer_client_is_served_in_the_daemons_version)
{
    struct raw raw = raw_connect(daemon_start(NULL)->socket.chars);
    Wire__Hello hello = WIRE__HELLO__INIT;

    hello.protocol = PROTOCOL_VERSION + 5;
    Wire__Reply *reply = raw_hello(&raw, &hello);
    assert_int_equal(reply->welcome->protocol, PROTOCOL_VERSION);
    raw_free(reply);
    expect_error(raw_call(&raw, RAW_REQUEST(_NOT_SET, .id = 0)), GPUPOOL_E_PROTOCOL, "upgrade");
    raw_ping(&raw);
    raw_close(&raw);
}

TEST(impossible_leases_are_refused)
{
    static const uint64_t sizes[] = {64 * MIB + 1, INT64_MAX, UINT64_MAX - 1, UINT64_MAX};
    struct raw raw = raw_session(daemon_start(&(struct daemon_options){.max_size = "64M"})->socket.chars);

    assert_int_equal(raw_lease(&raw, test_device, 0).status, GPUPOOL_E_INVALID);
    for (size_t i = 0; i < ARRAY_SIZE(sizes); i++)
        assert_int_equal(raw_lease(&raw, test_device, sizes[i]).status, GPUPOOL_E_NO_MEMORY);
    struct raw_lease lease = raw_lease(&raw, test_device, 64 * MIB);
    assert_int_equal(lease.status, GPUPOOL_OK);
    raw_release(&raw, lease.hold);

    memset(raw.gpu.bytes, 0x5a, sizeof(raw.gpu.bytes));
    raw_ask_lease(&raw, 0, 2 * MIB, 0);
    expect_error(raw_receive(&raw), GPUPOOL_E_NO_DEVICE, "does not serve GPU-5a5a5a5a");
    raw_close(&raw);
}

ROLE(asks_and_never_reads)
{
    struct raw raw = raw_session(getenv("GPUPOOL_SOCKET"));

    raw_ask_lease(&raw, test_device, 64 * MIB, 0);
    child_signal(parent);
    child_linger();
}

TEST(a_client_killed_before_its_reply_leaves_nothing)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.idle_timeout = "20ms"});

    for (unsigned round = 0; round < test_rounds(10); round++) {
        struct child *child = child_start("asks_and_never_reads", NULL);
        child_await(child);
        child_kill(child);
    }
    WAIT_UNTIL(daemon_clients(daemon, NULL, 0) == 0 && daemon_stats(daemon, test_device).reserved_bytes == 0);
}

TEST(a_client_outlives_its_daemon)
{
    struct daemon *daemon = daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    void *kept = test_alloc(pool, MIB, 0x11), *more = NULL;

    signal(SIGPIPE, SIG_DFL);
    daemon_kill(daemon);
    for (int i = 0; i < 3; i++) {
        assert_status(gpupool_alloc(pool, test_device, 256 * MIB, &more), GPUPOOL_E_NO_DAEMON);
        assert_error_mentions(daemon->socket.chars);
    }
    /* A driver promises nothing about IPC memory whose exporter has gone. */
    if (test_variant != ON_IPC) {
        assert_filled(kept, 0x11, MIB);
        device_fill(test_device, kept, 0x22, MIB);
        assert_filled(kept, 0x22, MIB);
    }
    assert_ok(gpupool_free(pool, kept));
}

TEST_ON(ON_HOST | ON_VMM, a_client_at_its_file_limit_is_told_so)
{
    struct daemon *daemon = daemon_start(NULL);
    gpupool *pool = test_connect(NULL), *second = NULL;
    struct rlimit before;
    void *memory = NULL;

    test_alloc(pool, 1, 0);
    MUST(getrlimit(RLIMIT_NOFILE, &before) == 0);
    uint64_t leased = daemon_stats(daemon, test_device).leased_bytes;
    MUST(setrlimit(RLIMIT_NOFILE, &(struct rlimit){3, before.rlim_max}) == 0);
    assert_status(gpupool_alloc(pool, test_device, 64 * MIB, &memory), GPUPOOL_E_LIMIT);
    assert_error_mentions("open-file limit");
    assert_status(gpupool_connect(NULL, &second), GPUPOOL_E_LIMIT);
    assert_error_mentions("open-file limit");
    MUST(setrlimit(RLIMIT_NOFILE, &before) == 0);

    WAIT_UNTIL(daemon_stats(daemon, test_device).leased_bytes == leased);
    assert_ok(gpupool_alloc(pool, test_device, 64 * MIB, &memory));
}

TEST_ON(ON_HOST, a_daemon_at_its_file_limit_says_so_and_rests)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.process.file_limit = 48});
    struct raw holder = raw_session(daemon->socket.chars);
    gpupool *pool = NULL;
    Wire__Reply *reply;

    for (;; raw_free(reply)) {
        raw_ask_lease(&holder, GPUPOOL_HOST, 2 * MIB, 0);
        if ((reply = raw_receive(&holder))->status != GPUPOOL_OK)
            break;
    }
    expect_error(reply, GPUPOOL_E_LIMIT, "open-file limit");

    int waiting[8];
    for (size_t i = 0; i < ARRAY_SIZE(waiting); i++)
        waiting[i] = raw_dial(daemon->socket.chars);
    assert_status(gpupool_connect(NULL, &pool), GPUPOOL_E_LIMIT);
    assert_error_mentions("open-file limit");

    uint64_t before = process_cpu_ns(daemon->pid);
    sleep_ms(300);
    assert_in_range(process_cpu_ns(daemon->pid) - before, 0, 50 * NS_PER_MS);
    for (size_t i = 0; i < ARRAY_SIZE(waiting); i++)
        close(waiting[i]);
    raw_close(&holder);
    WAIT_UNTIL(gpupool_connect(NULL, &pool) == GPUPOOL_OK);
    gpupool_disconnect(pool);
}

TEST_ON(ON_HOST, a_client_that_never_reads_gets_one_descriptor_at_a_time)
{
    enum {
        LEASES = 20
    };
    struct daemon *daemon = daemon_start(NULL);
    struct raw raw = raw_session(daemon->socket.chars);
    char in_flight[64], peeked[4096];

    for (int i = 0; i < LEASES; i++)
        raw_ask_lease(&raw, GPUPOOL_HOST, 2 * MIB, 0);
    WAIT_UNTIL(recv(raw.socket, peeked, sizeof(peeked), MSG_PEEK | MSG_DONTWAIT) > 0);
    test_alloc(test_connect(NULL), MIB, 0);

    (void)snprintf(in_flight, sizeof(in_flight), "/proc/self/fdinfo/%d", raw.socket);
    char *info = file_read(in_flight);
    assert_contains(info, "scm_fds: 1\n");
    free(info);
    for (int i = 0; i < LEASES; i++)
        assert_int_equal(raw_await_lease(&raw).status, GPUPOOL_OK);
    raw_close(&raw);
}

TEST_ON(ON_HOST, a_flood_of_unread_requests_is_held_back_and_all_are_answered)
{
    struct daemon *daemon = daemon_start(NULL);
    struct raw raw = raw_session(daemon->socket.chars), bystander = raw_session(daemon->socket.chars);
    size_t size, sent = 0;
    uint8_t *bytes = raw_frame(&RAW_REQUEST(STATS, .id = 7, .stats = RAW_EMPTY), 0, &size);

    /* Once the daemon has stopped reading, a round trip of another client makes no more room. */
    for (size_t before = SIZE_MAX; sent != before; raw_ping(&bystander), raw_ping(&bystander))
        for (before = sent; send(raw.socket, bytes, size, MSG_DONTWAIT) == (ssize_t)size;)
            assert_in_range(++sent, 0, 1000000);
    while (sent-- > 0) {
        Wire__Reply *reply = raw_receive(&raw);
        assert_int_equal(reply->body_case, WIRE__REPLY__BODY_STATS);
        raw_free(reply);
    }
    free(bytes);
    raw_close(&raw);
    raw_close(&bystander);
}

TEST_ON(ON_HOST, two_clients_with_one_label_stay_two)
{
    struct daemon *daemon = daemon_start(NULL);
    gpupool *first = test_connect(&(gpupool_options){.label = "twin"});
    gpupool *second = test_connect(&(gpupool_options){.label = "twin"});
    struct client_stats clients[2];

    test_alloc(first, MIB, 1);
    void *kept = test_alloc(second, MIB, 2);
    assert_int_equal(daemon_clients(daemon, clients, 2), 2);
    assert_string_equal(clients[0].label, clients[1].label);
    assert_int_not_equal(clients[0].session, clients[1].session);

    gpupool_disconnect(first);
    WAIT_UNTIL(daemon_clients(daemon, clients, 2) == 1);
    assert_true(clients[0].leased_bytes > 0);
    assert_filled(kept, 2, MIB);
}

TEST_ON(ON_HOST, a_label_reaches_the_log_as_text)
{
    struct daemon *daemon = daemon_start(NULL);
    struct raw raw = raw_connect(daemon->socket.chars);
    Wire__Hello hello = WIRE__HELLO__INIT;

    hello.protocol = PROTOCOL_VERSION;
    hello.label = "a\033[2J\n<0>b";
    raw_free(raw_hello(&raw, &hello));
    raw_write(&raw, "nonsense", 8, NULL, 0);
    expect_expelled(&raw, "not a gpupool message");
    assert_int_equal(daemon_logged(daemon, "a\\x1b[2J\\x0a<0>b"), 1);
    assert_int_equal(daemon_logged(daemon, "\033"), 0);
}

TEST_ON(ON_HOST, a_thousand_sessions_are_served_at_once)
{
    enum {
        SESSIONS = 1000
    };
    static struct raw sessions[SESSIONS];
    struct rlimit files;

    MUST(getrlimit(RLIMIT_NOFILE, &files) == 0);
    if (files.rlim_max < 4 * (rlim_t)SESSIONS)
        skip_because("the open-file limit is %ju", (uintmax_t)files.rlim_max);
    struct daemon *daemon = daemon_start(NULL);
    for (size_t i = 0; i < SESSIONS; i++)
        sessions[i] = raw_session(daemon->socket.chars);
    assert_int_equal(daemon_clients(daemon, NULL, 0), SESSIONS);
    for (size_t i = 0; i < SESSIONS; i++) {
        raw_release(&sessions[i], raw_lease(&sessions[i], GPUPOOL_HOST, 2 * MIB).hold);
        raw_abandon(&sessions[i]);
    }
    assert_int_equal(daemon_stats(daemon, GPUPOOL_HOST).driver_allocations, 1);
}
