/* The library in a process that it does not own: its descriptors, its interrupts and its exit. */
#include <fcntl.h>

#include "tests/support/bundles.h"
#include "tests/system/channel.h"
#include "tests/system/pool_helpers.h"

ROLE(without_standard_streams)
{
    int log = dup(STDERR_FILENO), polled;
    bool all_closed = true;

    /* The fake driver's own descriptors are not the library's to move. */
    device_make_current(test_device);
    for (int fd = 0; fd <= STDERR_FILENO; fd++)
        close(fd);
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *draft = sample_draft(pool, "model", KIB, 1, NULL);
    assert_ok(gpupool_consumer_fd(open_consumer(pool, NULL), &polled));
    open_producer(pool, 1, NULL);
    open_ticket(pool, share(pool, alloc_on(pool, KIB, NULL)));
    if (test_device == GPUPOOL_HOST && fork() == 0)
        _exit(0);
    for (int fd = 0; fd <= STDERR_FILENO; fd++)
        all_closed &= fcntl(fd, F_GETFD) < 0;
    gpupool_bundle_close(draft);
    gpupool_disconnect(pool);
    dup2(log, STDERR_FILENO);
    assert_true(all_closed);
}

TEST(the_librarys_descriptors_never_become_0_1_or_2)
{
    daemon_start(NULL);
    child_finish(child_start("without_standard_streams", NULL));
}

/* Each of these calls first makes a request of its own, which must not use the interrupt up. */
TEST(an_interrupt_ends_the_public_call_whichever_request_meets_it)
{
    struct daemon *daemon = daemon_start(NULL);
    gpupool *pool = test_connect(NULL), *fresh = test_connect(NULL);
    void *sent = alloc_on(pool, 2 * MIB, NULL), *unshared = alloc_on(fresh, KIB, NULL), *memory;
    gpupool_ticket ticket = share_held(pool, sent, -1), unset;

    assert_ok(gpupool_free(pool, sent));
    process_pause(daemon->pid);
    gpupool_interrupt(pool);
    assert_status(gpupool_alloc(pool, test_device, 2 * MIB, &memory), GPUPOOL_E_INTERRUPTED);
    gpupool_interrupt(pool);
    assert_status(gpupool_trim(pool), GPUPOOL_E_INTERRUPTED);
    gpupool_interrupt(fresh);
    assert_status(gpupool_open(fresh, &ticket, &memory, NULL), GPUPOOL_E_INTERRUPTED);
    gpupool_interrupt(fresh);
    assert_status(gpupool_share(fresh, unshared, NULL, &unset), GPUPOOL_E_INTERRUPTED);
    process_resume(daemon->pid);

    assert_ok(try_open(fresh, ticket));
    assert_ok(try_open(pool, share(fresh, unshared)));
}

TEST(more_freed_shares_than_a_page_holds_all_come_back)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.idle_timeout = "20ms"});
    gpupool *owner = test_connect(NULL), *opener = test_connect(NULL);

    for (int i = 0; i < 300; i++) {
        void *memory = alloc_on(owner, KIB, NULL);

        open_ticket(opener, share(owner, memory));
        assert_ok(gpupool_free(owner, memory));
    }
    gpupool_disconnect(opener);
    WAIT_UNTIL(next_call_if_ipc(owner) && stats_of(daemon).reserved_bytes == 0);
}

/* The fake reports a misuse if its exit handler finds the library's thread inside a call. */
ROLE(exiting_during_a_sweep)
{
    gpupool *pool = test_connect(NULL);

    fake_inject((struct fakecuda_fault){.pid = getpid(), .call = "cuEventQuery", .delay_ms = 300});
    assert_ok(gpupool_free(pool, alloc_on(pool, MIB, NULL)));
    WAIT_UNTIL(fake_calls(getpid(), "cuEventQuery") > 0);
}

TEST_ON(ON_FAKE, exit_waits_until_the_librarys_thread_has_left_the_driver)
{
    daemon_start(&(struct daemon_options){.idle_timeout = "10ms"});
    child_finish(child_start("exiting_during_a_sweep", NULL));
}
