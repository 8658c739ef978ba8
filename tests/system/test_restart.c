/* Sessions and their charges across a restart of the daemon. Bundles and channels have restart tests of their own. */
#include <pthread.h>
#include <stdatomic.h>
#include <sys/socket.h>

#include "tests/support/harness.h"
#include "tests/support/raw.h"

enum {
    LEDGER_VERSION_OFFSET = 8,
    LEDGER_SLOT_SIZE = 1024,
};

static struct daemon *start_managed(void)
{
    return daemon_start(&(struct daemon_options){.managed = true, .max_size = "64M"});
}

ROLE(holder)
{
    gpupool *pool = test_connect(NULL);
    void *memory = test_alloc(pool, 48 * MIB, 0x48);

    child_signal(parent);
    child_await(parent);
    if (test_variant != ON_IPC)
        assert_filled(memory, 0x48, 48 * MIB);
    gpupool_disconnect(pool);
}

static struct child *start_holder(void)
{
    struct child *child = child_start("holder", NULL);

    child_await(child);
    return child;
}

TEST(the_charges_of_a_client_that_has_not_come_back_stand)
{
    struct daemon *daemon = start_managed();
    struct child *child = start_holder();
    uint64_t session = daemon_client(daemon, child->pid).session;
    void *memory;

    process_pause(child->pid);
    daemon_restart(daemon, SIGKILL);
    daemon_restart(daemon, SIGTERM);
    struct client_stats client = daemon_client(daemon, child->pid);
    assert_int_equal(client.state, WIRE__CLIENT__STATE__DETACHED);
    assert_int_equal(client.bytes, 48 * MIB);
    gpupool *pool = test_connect(NULL);
    assert_status(gpupool_alloc(pool, test_device, 32 * MIB, &memory), GPUPOOL_E_NO_MEMORY);

    process_resume(child->pid);
    WAIT_UNTIL((client = daemon_client(daemon, child->pid)).state == WIRE__CLIENT__STATE__CONNECTED);
    assert_int_equal(client.session, session);
    assert_int_equal(client.bytes, 48 * MIB);
    child_signal(child);
    child_finish(child);
    WAIT_UNTIL(daemon_stats(daemon, test_device).reserved_bytes == 0);
    test_alloc(pool, 64 * MIB, 0);
}

TEST(a_death_during_or_after_the_gap_is_noticed)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.managed = true});
    struct child *early = start_holder(), *late = start_holder();

    process_pause(late->pid);
    daemon_kill(daemon);
    child_kill(early);
    daemon_launch(daemon);
    WAIT_UNTIL(daemon_stats(daemon, test_device).reserved_bytes == 48 * MIB);
    child_kill(late);
    WAIT_UNTIL(daemon_stats(daemon, test_device).reserved_bytes == 0);
}

TEST(what_a_client_let_go_during_the_gap_is_refunded)
{
    struct daemon *daemon = start_managed();
    gpupool *pool = test_connect(NULL);
    void *dropped = test_alloc(pool, 32 * MIB, 1);

    test_alloc(pool, 24 * MIB, 2);
    daemon_kill(daemon);
    assert_ok(gpupool_free(pool, dropped));
    assert_ok(gpupool_trim(pool));
    daemon_launch(daemon);
    WAIT_UNTIL(daemon_stats(daemon, test_device).reserved_bytes == 24 * MIB);
}

TEST_ON(ON_HOST | ON_VMM, a_request_made_during_the_gap_is_answered_by_the_next_run)
{
    struct daemon *daemon = start_managed();
    gpupool *pool = test_connect(NULL);

    daemon_kill(daemon);
    daemon_spawn(daemon);
    test_alloc(pool, MIB, 0);
}

/* Plays a daemon that dies during a hello, and whose successor then has the socket. */
static void *hang_up_and_make_way(void *listener)
{
    int fd = accept4(*(int *)listener, NULL, NULL, SOCK_CLOEXEC);

    MUST(fd >= 0 && unlink(scratch_path("dying.sock").chars) == 0);
    MUST(symlink(getenv("GPUPOOL_SOCKET"), scratch_path("dying.sock").chars) == 0);
    close(fd);
    return NULL;
}

TEST_ON(ON_HOST, a_hello_that_the_daemon_did_not_survive_is_said_again)
{
    struct path path = scratch_path("dying.sock");
    int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    struct sockaddr_un address;
    struct error err;
    pthread_t thread;

    daemon_start(NULL);
    MUST(socket_address(path.chars, &address, &err) == 0);
    MUST(bind(listener, (struct sockaddr *)&address, sizeof(address)) == 0 && listen(listener, 1) == 0);
    MUST(pthread_create(&thread, NULL, hang_up_and_make_way, &listener) == 0);
    test_alloc(test_connect(&(gpupool_options){.socket_path = path.chars}), MIB, 0);
    pthread_join(thread, NULL);
    close(listener);
}

TEST(without_a_record_clients_declare_what_they_hold)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.max_size = "64M"});
    struct child *child = start_holder();
    void *memory;

    assert_int_equal(daemon_logged(daemon, "will not survive a restart"), 1);
    daemon_restart(daemon, SIGKILL);
    WAIT_UNTIL(daemon_client(daemon, child->pid).bytes == 48 * MIB);
    assert_status(gpupool_alloc(test_connect(NULL), test_device, 32 * MIB, &memory), GPUPOOL_E_NO_MEMORY);
    child_signal(child);
    child_finish(child);
}

struct heard {
    atomic_uint disconnected, resumed, started_afresh;
};

static void listen_for_restarts(const gpupool_event *event, void *arg)
{
    struct heard *heard = arg;

    assert_true(*event->message);
    if (event->type == GPUPOOL_EVENT_DISCONNECTED)
        heard->disconnected++;
    else if (event->type == GPUPOOL_EVENT_RECONNECTED)
        atomic_fetch_add(event->status == GPUPOOL_OK ? &heard->resumed : &heard->started_afresh, 1);
}

TEST_ON(ON_HOST, the_library_reconnects_unasked_and_says_whether_anything_was_lost)
{
    static struct heard heard;
    struct daemon *daemon = start_managed();

    test_alloc(test_connect(&(gpupool_options){.notify = listen_for_restarts, .notify_arg = &heard}), MIB, 0);
    daemon_kill(daemon);
    WAIT_UNTIL(heard.disconnected == 1);
    daemon_launch(daemon);
    WAIT_UNTIL(heard.resumed == 1);

    daemon_terminate(daemon);
    manager_clear(daemon->manager);
    daemon_launch(daemon);
    WAIT_UNTIL(heard.started_afresh == 1);
    assert_int_equal(heard.disconnected, 2);
}

TEST_ON(ON_HOST, a_context_that_held_nothing_has_lost_nothing)
{
    static struct heard heard;
    struct daemon *daemon = start_managed();

    test_connect(&(gpupool_options){.notify = listen_for_restarts, .notify_arg = &heard});
    daemon_restart(daemon, SIGKILL);
    WAIT_UNTIL(heard.resumed + heard.started_afresh == 1);
    assert_int_equal(heard.resumed, 1);
}

TEST_ON(ON_HOST, a_context_that_has_disconnected_is_not_restored)
{
    struct daemon *daemon = start_managed();

    for (unsigned round = 0; round < test_rounds(10); round++) {
        gpupool *pool = test_connect(NULL);
        test_alloc(pool, MIB, 0);
        gpupool_disconnect(pool);
        daemon_restart(daemon, SIGKILL);
        assert_int_equal(daemon_clients(daemon, NULL, 0), 0);
    }
}

TEST_ON(ON_HOST, only_its_own_process_resumes_a_session)
{
    struct daemon *daemon = start_managed();
    struct child *child = start_holder();
    Wire__Hello hello = WIRE__HELLO__INIT;

    hello.protocol = PROTOCOL_VERSION;
    hello.resume = daemon_client(daemon, child->pid).session;
    process_pause(child->pid);
    daemon_restart(daemon, SIGKILL);
    struct raw raw = raw_connect(daemon->socket.chars);
    raw_free(raw_hello(&raw, &hello));
    assert_int_not_equal(raw.session, hello.resume);
    raw_close(&raw);
    assert_int_equal(daemon_client(daemon, child->pid).bytes, 48 * MIB);
}

TEST_ON(ON_HOST, a_full_store_does_not_stop_leases)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.managed = true, .store_capacity = 2});
    struct child *recorded = start_holder(), *unrecorded = start_holder();

    assert_int_equal(manager_stored(daemon->manager), 2);
    daemon_restart(daemon, SIGKILL);
    WAIT_UNTIL(daemon_client(daemon, recorded->pid).bytes + daemon_client(daemon, unrecorded->pid).bytes == 96 * MIB);
}

static void set_record_version(int ledger, uint32_t version)
{
    MUST(pwrite(ledger, &version, sizeof(version), LEDGER_VERSION_OFFSET) == sizeof(version));
}

TEST_ON(ON_HOST, a_record_of_a_newer_version_is_refused_and_left_intact)
{
    struct daemon *daemon = start_managed();
    struct child *child = start_holder();
    char before[4 * LEDGER_SLOT_SIZE] = "", after[sizeof(before)] = "";

    process_pause(child->pid);
    daemon_kill(daemon);
    int ledger = manager_stored_fd(daemon->manager, "ledger");
    unsigned stored = manager_stored(daemon->manager);
    set_record_version(ledger, 2);
    MUST(pread(ledger, before, sizeof(before), 0) > 0);

    daemon_spawn(daemon);
    assert_int_equal(daemon_wait(daemon), 78);
    assert_int_equal(daemon_logged(daemon, "format 2"), 1);
    assert_int_equal(manager_stored(daemon->manager), stored);
    MUST(pread(ledger, after, sizeof(after), 0) > 0);
    assert_memory_equal(before, after, sizeof(before));

    set_record_version(ledger, 1);
    daemon_launch(daemon);
    assert_int_equal(daemon_client(daemon, child->pid).bytes, 48 * MIB);
}

TEST_ON(ON_HOST, a_garbled_slot_costs_only_itself)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.managed = true});
    struct child *first = start_holder(), *second = start_holder();
    char junk[LEDGER_SLOT_SIZE];

    process_pause(first->pid);
    process_pause(second->pid);
    daemon_kill(daemon);
    memset(junk, 0xff, sizeof(junk));
    MUST(pwrite(manager_stored_fd(daemon->manager, "ledger"), junk, sizeof(junk), LEDGER_SLOT_SIZE) > 0);
    daemon_launch(daemon);
    assert_int_equal(daemon_logged(daemon, "slot 1 of the restart record is garbled"), 1);
    assert_int_equal(daemon_client(daemon, second->pid).bytes, 48 * MIB);

    process_resume(first->pid);
    WAIT_UNTIL(daemon_client(daemon, first->pid).bytes == 48 * MIB);
}
