/* What the daemon cannot learn about a client, it must not assume in the client's favour. */
#include <sys/socket.h>
#include <sys/syscall.h>

#include "tests/support/bundles.h"
#include "tests/support/raw.h"

static struct daemon *start_daemon(bool bare_fdinfo)
{
    static char preload[PATH_SIZE + sizeof("LD_PRELOAD=")];

    (void)snprintf(preload, sizeof(preload), "LD_PRELOAD=%s", program_path("gvisor-preload.so").chars);
    return daemon_start(&(struct daemon_options){.process.env = {preload, "ASAN_OPTIONS=verify_asan_link_order=0",
                                                                 bare_fdinfo ? "GVISOR_BARE_FDINFO=1" : NULL}});
}

static bool is_admin(const char *socket)
{
    struct raw raw = raw_session(socket);
    bool admin = raw.admin;

    raw_close(&raw);
    return admin;
}

TEST(a_client_is_served_and_the_daemons_user_administers)
{
    struct daemon *daemon = start_daemon(false);

    assert_filled(test_alloc(test_connect(NULL), MIB, 7), 7, MIB);
    assert_true(is_admin(daemon->socket.chars));
}

ROLE(no_admin)
{
    assert_false(is_admin(getenv("GPUPOOL_SOCKET")));
}

TEST_ON(ON_HOST | NEEDS_ROOT, root_in_another_pid_namespace_does_not_administer)
{
    start_daemon(false);
    child_finish(child_start("no_admin", &(struct process_options){.namespaces = CLONE_NEWPID}));
}

ROLE(holder)
{
    test_alloc(test_connect(NULL), MIB, 1);
    child_signal(parent);
    child_linger();
}

TEST(without_pids_in_fdinfo_clients_are_served_and_nobody_administers)
{
    struct daemon *daemon = start_daemon(true);
    struct child *holder = child_start("holder", NULL);

    child_await(holder);
    assert_false(is_admin(daemon->socket.chars));
    assert_true(daemon_stats(daemon, GPUPOOL_HOST).leased_bytes > 0);
    child_kill(holder);
    WAIT_UNTIL(daemon_stats(daemon, GPUPOOL_HOST).reserved_bytes == 0);
}

TEST(without_pids_in_fdinfo_the_daemon_does_not_watch_the_pidfd_that_it_was_sent)
{
    struct daemon *daemon = start_daemon(true);
    struct child *other = child_start("holder", NULL);
    struct raw raw = raw_connect(daemon->socket.chars);
    Wire__Hello hello = WIRE__HELLO__INIT;
    int events[2];

    child_await(other);
    MUST(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, events) == 0);
    int fds[] = {(int)syscall(SYS_pidfd_open, other->pid, 0), events[1]};
    hello.protocol = PROTOCOL_VERSION;
    raw.events = events[0];
    raw_send(&raw, RAW_REQUEST(HELLO, .hello = &hello), fds, 2);
    Wire__Reply *reply = raw_receive(&raw);
    assert_true(reply && reply->status == GPUPOOL_OK);
    raw_free(reply);

    child_kill(other);
    WAIT_UNTIL(daemon_stats(daemon, GPUPOOL_HOST).reserved_bytes == 0);
    raw_ping(&raw);
    raw_close(&raw);
}

ROLE(owner)
{
    gpupool *pool = test_connect(NULL);

    sample_publish(pool, "for-all", MIB, 1, BUNDLE_OPTIONS(.mode = 0644));
    sample_publish(pool, "for-the-group", MIB, 2, BUNDLE_OPTIONS(.mode = 0640));
    sample_publish(pool, "not-for-the-group", MIB, 3, BUNDLE_OPTIONS(.mode = 0604));
}

ROLE(member)
{
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *bundle;

    assert_named_sample(pool, "~61001/for-all", 1);
    assert_status(gpupool_bundle_open(pool, "~61001/for-the-group", NULL, &bundle), GPUPOOL_E_DENIED);
    assert_status(gpupool_bundle_open(pool, "~61001/not-for-the-group", NULL, &bundle), GPUPOOL_E_DENIED);
}

TEST_ON(ON_HOST | NEEDS_ROOT, a_client_with_unknown_groups_may_do_only_what_both_the_group_and_others_may)
{
    start_daemon(false);
    child_finish(child_start("owner", &(struct process_options){.uid = UID_ALICE}));
    child_finish(child_start("member", &(struct process_options){.uid = UID_BOB, .group = UID_ALICE}));
    bundles_remove_all(test_connect(NULL));
}
