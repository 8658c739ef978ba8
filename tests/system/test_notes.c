/* Notes must change nothing but the speed of tickets. */
#include <pthread.h>
#include <sys/mman.h>

#include "proto/notes.h"
#include "tests/support/raw.h"
#include "tests/system/pool_helpers.h"

static void hand_over(gpupool *owner, gpupool *opener, size_t size)
{
    void *memory = alloc_on(owner, size, NULL);
    gpupool_ticket ticket = share(owner, memory);

    assert_ok(try_open(opener, ticket));
    assert_ok(gpupool_free(owner, memory));
    assert_status(try_open(opener, ticket), GPUPOOL_E_NOT_FOUND);
}

static void become_busy(gpupool *owner, gpupool *opener)
{
    for (int i = 0; i < 20; i++)
        hand_over(owner, opener, 1000);
    assert_int_equal(process_mappings(getpid(), "memfd:notes"), 2);
}

/* The pauses straddle the end of an invitation. */
TEST(a_ticket_begins_and_ends_at_once_and_its_memory_goes_back)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.idle_timeout = "20ms"});
    gpupool *owner = test_connect(NULL), *opener = test_connect(NULL);

    become_busy(owner, opener);
    for (unsigned i = 0; i < test_rounds(600); i++) {
        hand_over(owner, opener, 1000);
        if (i % 30 == 0)
            sleep_ms(i / 30 % 15);
    }
    WAIT_UNTIL(next_call_if_ipc(opener) && next_call_if_ipc(owner) && stats_of(daemon).reserved_bytes == 0);
    gpupool_disconnect(owner);
    gpupool_disconnect(opener);
    assert_int_equal(process_mappings(getpid(), "memfd:notes"), 0);
    WAIT_UNTIL(process_mappings(daemon->pid, "memfd:notes") == 0);
}

TEST_ON(ON_HOST, more_frees_than_a_page_holds_keep_their_order)
{
    struct daemon *daemon = daemon_start(NULL);
    gpupool *owner = test_connect(NULL), *opener = test_connect(NULL);
    gpupool_ticket tickets[3 * NOTES_PER_PAGE];
    void *memory[ARRAY_SIZE(tickets)];

    become_busy(owner, opener);
    for (size_t i = 0; i < ARRAY_SIZE(tickets); i++)
        tickets[i] = share(owner, memory[i] = alloc_on(owner, 1000, NULL));
    process_pause(daemon->pid);
    for (size_t i = 0; i < ARRAY_SIZE(tickets); i++)
        assert_ok(gpupool_free(owner, memory[i]));
    process_resume(daemon->pid);
    for (size_t i = ARRAY_SIZE(tickets); i-- > 0;)
        assert_status(try_open(opener, tickets[i]), GPUPOOL_E_NOT_FOUND);
    assert_ok(gpupool_trim(owner));
    assert_int_equal(stats_of(daemon).idle_bytes + stats_of(daemon).leased_bytes, 2 * MIB);
    assert_ok(gpupool_trim(opener));
    assert_int_equal(stats_of(daemon).leased_bytes, 0);
}

enum {
    TRIMMERS = 4,
    MANY_PAGES = 16 * RETURNS_PER_PAGE,
};

struct trimmers {
    struct daemon *daemon;
    gpupool *pool;
    pthread_barrier_t start;
};

static void *trim_and_find_nothing_left(void *arg)
{
    struct trimmers *trimmers = arg;

    pthread_barrier_wait(&trimmers->start);
    assert_ok(gpupool_trim(trimmers->pool));
    assert_int_equal(stats_of(trimmers->daemon).leased_bytes, 0);
    return NULL;
}

/* A thread that finds the page empty must not conclude that the daemon has no more: another may have emptied it. */
TEST_ON(ON_HOST, threads_that_collect_many_pages_of_returns_each_see_the_last)
{
    struct trimmers trimmers = {.daemon = daemon_start(NULL)};
    gpupool *pool = trimmers.pool = test_connect(NULL);
    void *memory[MANY_PAGES];
    pthread_t threads[TRIMMERS];

    pthread_barrier_init(&trimmers.start, NULL, TRIMMERS + 1);
    for (unsigned round = 0; round < test_rounds(10); round++) {
        for (size_t i = 0; i < ARRAY_SIZE(memory); i++)
            share(pool, memory[i] = alloc_on(pool, 1000, NULL));
        for (size_t i = 0; i < TRIMMERS; i++)
            MUST(pthread_create(&threads[i], NULL, trim_and_find_nothing_left, &trimmers) == 0);
        process_pause(trimmers.daemon->pid);
        for (size_t i = 0; i < ARRAY_SIZE(memory); i++)
            assert_ok(gpupool_free(pool, memory[i]));
        pthread_barrier_wait(&trimmers.start);
        process_resume(trimmers.daemon->pid);
        for (size_t i = 0; i < TRIMMERS; i++)
            pthread_join(threads[i], NULL);
    }
}

TEST_ON(ON_HOST, a_restarted_daemon_gives_new_pages)
{
    struct daemon *daemon = daemon_start(NULL);
    gpupool *owner = test_connect(NULL), *opener = test_connect(NULL);

    become_busy(owner, opener);
    daemon_restart(daemon, SIGKILL);
    WAIT_UNTIL(process_mappings(getpid(), "memfd:notes") == 0 && daemon_clients(daemon, NULL, 0) == 2);
    WAIT_UNTIL(stats_of(daemon).reserved_bytes == 0);
    become_busy(owner, opener);
}

TEST_ON(ON_HOST, a_garbled_page_ends_only_its_own_session)
{
    struct daemon *daemon = daemon_start(NULL);
    struct raw raw = raw_session(daemon->socket.chars);

    raw_free(raw_call(&raw, RAW_REQUEST(NOTES, .notes = RAW_EMPTY)));
    assert_int_not_equal(ftruncate(raw.fds[0], 0), 0);
    struct note_page *page = mmap(NULL, sizeof(*page), PROT_WRITE, MAP_SHARED, raw.fds[0], 0);
    MUST(page != MAP_FAILED);
    memset(page, 0xff, sizeof(*page));

    raw_send(&raw, RAW_REQUEST(PING, .ping = RAW_EMPTY), NULL, 0);
    WAIT_UNTIL(daemon_logged(daemon, "a note is garbled") == 1);
    raw_close(&raw);
    munmap(page, sizeof(*page));
    become_busy(test_connect(NULL), test_connect(NULL));
}
