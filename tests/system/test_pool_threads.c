/* Many threads on one context. ThreadSanitizer makes the most of these. */
#include <pthread.h>
#include <stdatomic.h>

#include "tests/system/pool_helpers.h"

enum {
    THREADS = 8,
    MAILBOXES = 64,
    STAMP = 16,
};

struct crowd {
    gpupool *pools[2];
    gpupool_ticket tickets[THREADS];
    _Atomic(char *) mailboxes[MAILBOXES];
    atomic_uint next_number;
};

static void run_crowd(struct crowd *crowd, void *(*work)(void *crowd))
{
    pthread_t threads[THREADS];

    for (size_t i = 0; i < THREADS; i++)
        MUST(pthread_create(&threads[i], NULL, work, crowd) == 0);
    for (size_t i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
}

/* Both ends of an allocation carry a byte that depends on its size. */
static char *alloc_stamped(gpupool *pool, size_t size, gpupool_stream stream)
{
    char *memory = alloc_on(pool, size, stream);

    device_fill_async(test_device, memory, (unsigned char)size, STAMP, stream);
    device_fill_async(test_device, memory + size - STAMP, (unsigned char)size, STAMP, stream);
    device_stream_sync(test_device, stream);
    return memory;
}

static void free_stamped(gpupool *pool, char *memory, gpupool_stream stream)
{
    gpupool_range range;

    if (!memory)
        return;
    assert_ok(gpupool_find(pool, memory + STAMP, &range));
    assert_ptr_equal(range.base, memory);
    assert_filled(memory, (unsigned char)range.size, STAMP);
    assert_filled(memory + range.size - STAMP, (unsigned char)range.size, STAMP);
    assert_ok(gpupool_free_async(pool, memory, stream));
}

static void *swap_allocations(void *arg)
{
    struct crowd *crowd = arg;
    unsigned number = crowd->next_number++;
    unsigned short seed[3] = {0, (unsigned short)number};
    gpupool_stream stream = number % 2 ? stream_new() : NULL;
    gpupool *pool = crowd->pools[0];

    for (unsigned i = 0; i < test_rounds(test_device == GPUPOOL_HOST ? 3000 : 200); i++) {
        size_t size = (size_t)(2L * STAMP + nrand48(seed) % (256L << nrand48(seed) % 13));
        char *memory = alloc_stamped(pool, size, stream);

        if (nrand48(seed) % 16 == 0)
            assert_ok(try_open(crowd->pools[nrand48(seed) % 2], share(pool, memory)));
        free_stamped(pool, atomic_exchange(&crowd->mailboxes[nrand48(seed) % MAILBOXES], memory), stream);
        if (nrand48(seed) % 256 == 0)
            assert_ok(gpupool_trim(pool));
    }
    return NULL;
}

TEST(threads_free_each_others_allocations_and_strand_nothing)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.idle_timeout = "10ms"});
    struct crowd crowd = {.pools = {test_connect(NULL), test_connect(NULL)}};

    run_crowd(&crowd, swap_allocations);
    for (size_t i = 0; i < MAILBOXES; i++)
        free_stamped(crowd.pools[0], crowd.mailboxes[i], NULL);
    WAIT_UNTIL(next_call_if_ipc(crowd.pools[0]) && next_call_if_ipc(crowd.pools[1]) &&
               stats_of(daemon).reserved_bytes == 0);
}

static void *use_an_eighth(void *arg)
{
    struct crowd *crowd = arg;

    for (unsigned i = 0; i < test_rounds(20000); i++)
        assert_ok(gpupool_free(crowd->pools[0], alloc_on(crowd->pools[0], 2 * MIB / THREADS, NULL)));
    return NULL;
}

TEST(threads_share_one_node_when_the_cap_allows_no_more)
{
    daemon_start(&(struct daemon_options){.max_size = "2M"});
    run_crowd(&(struct crowd){.pools = {test_connect(NULL)}}, use_an_eighth);
}

/* The unmapping outlasts the 5 s that the daemon waits for it, so the first answer to the allocation is a refusal. */
TEST_ON(ON_VMM | NEEDS_FAKE, a_lease_that_another_thread_is_handing_back_serves_an_allocation)
{
    daemon_start(&(struct daemon_options){.max_size = "2M", .idle_timeout = "10ms"});
    gpupool *pool = test_connect(NULL);
    void *memory = alloc_on(pool, 2 * MIB, NULL);

    fake_inject((struct fakecuda_fault){.pid = getpid(), .call = "cuMemUnmap", .nth = 1, .delay_ms = 5500});
    assert_ok(gpupool_free(pool, memory));
    WAIT_UNTIL(fake_calls(getpid(), "cuMemUnmap") == 1);
    alloc_on(pool, 2 * MIB, NULL);
}

TEST_ON(ON_VMM | NEEDS_FAKE, a_trim_waits_for_a_lease_that_the_background_thread_is_handing_back)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.idle_timeout = "10ms"});
    gpupool *pool = test_connect(NULL);
    void *memory = alloc_on(pool, 2 * MIB, NULL);

    fake_inject((struct fakecuda_fault){.pid = getpid(), .call = "cuMemUnmap", .nth = 1, .delay_ms = 500});
    assert_ok(gpupool_free(pool, memory));
    WAIT_UNTIL(fake_calls(getpid(), "cuMemUnmap") == 1);
    assert_ok(gpupool_trim(pool));
    assert_int_equal(stats_of(daemon).leased_bytes, 0);
}

static void *open_and_free(void *arg)
{
    struct crowd *crowd = arg;
    unsigned number = crowd->next_number++;
    gpupool *pool = crowd->pools[number % 2];

    for (unsigned i = 0; i < test_rounds(40); i++) {
        unsigned which = (number + i) % THREADS;
        char *memory = open_ticket(pool, crowd->tickets[which]);

        assert_filled(memory, (unsigned char)which, 1000);
        assert_ok(gpupool_free(pool, memory));
    }
    return NULL;
}

ROLE(crowd_of_openers)
{
    struct crowd crowd = {.pools = {test_connect(NULL), test_connect(NULL)}};

    RECEIVE(parent, crowd.tickets);
    run_crowd(&crowd, open_and_free);
    if (test_device == GPUPOOL_HOST)
        assert_int_equal(process_mappings(getpid(), "memfd:gpupool"), 1);
    gpupool_disconnect(crowd.pools[0]);
    gpupool_disconnect(crowd.pools[1]);
}

TEST_ON(ON_HOST | ON_FAKE, two_contexts_of_a_process_open_a_node_once)
{
    bool ipc = test_variant == ON_IPC;
    gpupool_ticket tickets[THREADS];

    daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    for (size_t i = 0; i < THREADS; i++)
        tickets[i] = share(pool, test_alloc(pool, 1000, (unsigned char)i));
    struct child *child = child_start("crowd_of_openers", NULL);
    pid_t pid = child->pid;

    SEND(child, tickets);
    child_finish(child);
    if (test_device != GPUPOOL_HOST) {
        assert_int_equal(fake_calls(pid, ipc ? "cuIpcOpenMemHandle" : "cuMemMap"), 1);
        assert_int_equal(fake_calls(pid, ipc ? "cuIpcCloseMemHandle" : "cuMemUnmap"), 1);
    }
}
