/* The daemon is killed after it has sent an IPC handle, and before the client has opened it. */
#include "tests/support/harness.h"

enum {
    OPEN_DELAY_MS = 500
};

static struct daemon *start_daemon(void)
{
    return daemon_start(&(struct daemon_options){.managed = true});
}

static void restart_while_it_opens(struct daemon *daemon, struct child *client)
{
    fake_inject(
        (struct fakecuda_fault){.pid = client->pid, .call = "cuIpcOpenMemHandle", .nth = 1, .delay_ms = OPEN_DELAY_MS});
    child_signal(client);
    WAIT_UNTIL(fake_calls(client->pid, "cuIpcOpenMemHandle") > 0);
    process_pause(client->pid);
    daemon_restart(daemon, SIGKILL);
    process_resume(client->pid);
}

ROLE(allocator)
{
    gpupool *pool = test_connect(NULL);

    child_await(parent);
    test_alloc(pool, MIB, 1);
    child_signal(parent);
    child_linger();
}

TEST_ON(ON_IPC | NEEDS_FAKE, an_allocation_goes_on)
{
    struct daemon *daemon = start_daemon();
    struct child *client = child_start("allocator", NULL);

    restart_while_it_opens(daemon, client);
    child_await(client);
    struct client_stats stats = daemon_client(daemon, client->pid);
    assert_int_equal(stats.kinds, 1U << WIRE__KIND__KIND_IPC);
}

ROLE(opener)
{
    gpupool *pool = test_connect(NULL);
    gpupool_ticket ticket;
    void *memory = NULL;

    RECEIVE(parent, ticket);
    child_await(parent);
    assert_status(gpupool_open(pool, &ticket, &memory, NULL), GPUPOOL_E_NOT_FOUND);
    assert_error_mentions("went away");
    gpupool_disconnect(pool);
}

TEST_ON(ON_IPC | NEEDS_FAKE, a_ticket_is_stale_and_the_driver_is_not_blamed)
{
    struct daemon *daemon = start_daemon();
    struct child *client = child_start("opener", NULL);
    gpupool *pool = test_connect(NULL);
    gpupool_ticket ticket;

    assert_ok(gpupool_share(pool, test_alloc(pool, MIB, 1), NULL, &ticket));
    SEND(client, ticket);
    restart_while_it_opens(daemon, client);
    child_finish(client);
}
