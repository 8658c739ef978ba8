/* What a forked child has of its parent's context and memory. */
#include <pthread.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "tests/system/pool_helpers.h"

#define NODE (2 * MIB)

static void check_inherited(gpupool *pool, char *memory, gpupool_ticket ticket)
{
    gpupool_range range;
    void *unset;

    assert_status(gpupool_alloc(pool, test_device, 1, &unset), GPUPOOL_E_FORKED);
    assert_status(gpupool_free(pool, memory), GPUPOOL_E_FORKED);
    assert_status(gpupool_free_async(pool, memory, &unset), GPUPOOL_E_FORKED);
    assert_status(gpupool_find(pool, memory, &range), GPUPOOL_E_FORKED);
    assert_status(gpupool_share(pool, memory, NULL, &ticket), GPUPOOL_E_FORKED);
    assert_status(gpupool_open(pool, &ticket, &unset, NULL), GPUPOOL_E_FORKED);
    assert_status(gpupool_mem_info(pool, test_device, NULL, NULL), GPUPOOL_E_FORKED);
    assert_status(gpupool_trim(pool), GPUPOOL_E_FORKED);
    gpupool_disconnect(pool);
}

TEST(a_forked_child_can_free_nothing_and_keeps_no_descriptor)
{
    struct daemon *daemon = daemon_start(NULL);
    unsigned sockets = process_files(getpid(), "socket:");
    gpupool *pool = test_connect(NULL);
    char *memory = test_alloc(pool, MIB, 1);
    gpupool_ticket ticket = share(pool, memory);

    pid_t child = fork();
    if (child == 0) {
        assert_int_equal(process_files(getpid(), "socket:"), sockets);
        assert_int_equal(process_files(getpid(), "memfd:gpupool"), 0);
        check_inherited(pool, memory, ticket);
        if (test_device == GPUPOOL_HOST)
            memory[0] = 2;
        _exit(0);
    }
    assert_int_equal(process_wait(child), 0);
    assert_filled(memory, test_device == GPUPOOL_HOST ? 2 : 1, 1);
    assert_int_equal(stats_of(daemon).leased_bytes, NODE);
    assert_ok(try_open(test_connect(NULL), ticket));
}

static void fork_briefly(void)
{
    pid_t child = fork();

    if (child == 0)
        _exit(0);
    assert_int_equal(process_wait(child), 0);
}

TEST_ON(ON_HOST, a_node_that_was_mapped_at_a_fork_is_never_lent_again)
{
    struct daemon *daemon = daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    void *before = alloc_on(pool, NODE, NULL);

    fork_briefly();
    assert_ok(gpupool_free(pool, alloc_on(pool, 4 * MIB, NULL)));
    assert_ok(gpupool_free(pool, before));
    assert_ok(gpupool_trim(pool));
    WAIT_UNTIL(stats_of(daemon).driver_frees == 1);
    assert_int_equal(stats_of(daemon).idle_bytes, 4 * MIB);
}

ROLE(forking_opener)
{
    gpupool *pool = test_connect(NULL);
    gpupool_ticket ticket;

    RECEIVE(parent, ticket);
    open_ticket(pool, ticket);
    fork_briefly();
    gpupool_disconnect(pool);
}

TEST_ON(ON_HOST, nor_is_one_whose_opener_forked)
{
    struct daemon *daemon = daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    gpupool_ticket ticket = share(pool, alloc_on(pool, NODE, NULL));
    struct child *opener = child_start("forking_opener", NULL);

    SEND(opener, ticket);
    child_finish(opener);
    gpupool_disconnect(pool);
    WAIT_UNTIL(stats_of(daemon).driver_frees == 1);
}

/* A child that has inherited a range. When it is told to, it checks the bytes and exits. */
struct heir {
    pid_t pid;
    int go;
};

static struct heir heir_start(const void *memory, unsigned char value, size_t size)
{
    int ends[2];
    char go;

    MUST(pipe(ends) == 0);
    pid_t pid = fork();
    if (pid == 0) {
        /* As many children do. It must not make the parent take this one for gone. */
        MUST(dup2(ends[0], STDIN_FILENO) == STDIN_FILENO);
        closefrom(STDERR_FILENO + 1);
        _exit(read(STDIN_FILENO, &go, 1) != 1 || !device_is_filled(DEVICE_HOST, memory, value, size));
    }
    close(ends[0]);
    return (struct heir){pid, ends[1]};
}

static void heir_finish(struct heir heir)
{
    MUST(write(heir.go, "", 1) == 1);
    close(heir.go);
    assert_int_equal(process_wait(heir.pid), 0);
}

TEST_ON(ON_HOST, a_child_keeps_its_bytes_whatever_the_parent_frees)
{
    const size_t sizes[] = {100, 64 * KIB, 2 * MIB};

    daemon_start(&(struct daemon_options){.max_size = "8M"});
    gpupool *pool = test_connect(NULL);
    for (size_t i = 0; i < 2 * ARRAY_SIZE(sizes); i++) {
        size_t size = sizes[i / 2];
        void *memory = test_alloc(pool, size, 1);

        if (i % 2)
            share(pool, memory);
        struct heir heir = heir_start(memory, 1, size);
        assert_ok(gpupool_free(pool, memory));
        assert_ok(gpupool_free(pool, test_alloc(pool, size, 2)));
        assert_true(overwrite_all(pool, 64 * KIB) < 128);
        heir_finish(heir);
        assert_int_equal(overwrite_all(pool, NODE), 4);
    }
}

static gpupool *forking_pool;
static void *allocated_in_fork;

static void allocate_in_fork(void)
{
    if (forking_pool)
        allocated_in_fork = test_alloc(forking_pool, MIB, 1);
}

/* The handler is installed before the library's, so it runs after those, as another thread's allocation could. */
TEST_ON(ON_HOST, a_child_keeps_what_was_allocated_while_it_was_being_forked)
{
    MUST(pthread_atfork(allocate_in_fork, NULL, NULL) == 0);
    daemon_start(NULL);
    gpupool *pool = test_connect(NULL);

    alloc_on(pool, MIB, NULL); /* leaves room for one more in its lease */
    forking_pool = pool;
    struct heir heir = heir_start(&allocated_in_fork, 0, 0);
    forking_pool = NULL;
    assert_ok(gpupool_free(pool, allocated_in_fork));
    assert_ptr_not_equal(alloc_on(pool, MIB, NULL), allocated_in_fork);
    heir_finish(heir);
}

TEST_ON(ON_HOST, the_memory_comes_back_with_no_further_call_once_the_child_is_gone)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.idle_timeout = "10ms"});
    gpupool *pool = test_connect(NULL);
    void *memory = test_alloc(pool, NODE, 1);
    struct heir heir = heir_start(memory, 1, NODE);

    assert_ok(gpupool_free(pool, memory));
    daemon_release(daemon);
    assert_int_equal(stats_of(daemon).leased_bytes, NODE);
    heir_finish(heir);
    WAIT_UNTIL(stats_of(daemon).reserved_bytes == 0);
}

/* Workers overlap, so that some child is always alive, and an early one lives throughout. */
TEST_ON(ON_HOST, a_worker_for_each_task_needs_only_the_memory_of_the_living_ones)
{
    daemon_start(&(struct daemon_options){.max_size = "8M"});
    gpupool *pool = test_connect(NULL);
    struct heir early = heir_start(test_alloc(pool, 100, 0xaa), 0xaa, 100), workers[3];

    for (unsigned task = 0; task < 100 + ARRAY_SIZE(workers); task++) {
        size_t size = task % 2 ? MIB : 100;

        if (task >= ARRAY_SIZE(workers))
            heir_finish(workers[task % ARRAY_SIZE(workers)]);
        if (task >= 100)
            continue;
        void *input = test_alloc(pool, size, (unsigned char)task);
        workers[task % ARRAY_SIZE(workers)] = heir_start(input, (unsigned char)task, size);
        assert_ok(gpupool_free(pool, input));
    }
    heir_finish(early);
}

TEST_ON(ON_HOST, a_child_that_calls_exec_keeps_nothing)
{
    daemon_start(&(struct daemon_options){.max_size = "2M"});
    gpupool *pool = test_connect(NULL);
    void *memory = alloc_on(pool, NODE, NULL);

    pid_t child = fork();
    if (child == 0)
        _exit(execlp("sleep", "sleep", "1000", (char *)NULL));
    assert_ok(gpupool_free(pool, memory));
    WAIT_UNTIL(gpupool_alloc(pool, test_device, NODE, &memory) == GPUPOOL_OK);
    kill(child, SIGKILL);
    assert_int_equal(process_wait(child), 128 + SIGKILL);
}

enum leaving {
    BY_FREE,
    BY_DISCONNECT,
    BY_EXIT,
};

/* Its child stops itself, and checks the bytes when it is continued. */
ROLE(opener_with_a_child)
{
    gpupool *pool = test_connect(NULL);
    gpupool_ticket ticket;
    enum leaving how;

    RECEIVE(parent, ticket);
    RECEIVE(parent, how);
    char *memory = open_ticket(pool, ticket);
    pid_t heir = fork();
    if (heir == 0) {
        raise(SIGSTOP);
        _exit(!device_is_filled(DEVICE_HOST, memory, 1, NODE));
    }
    MUST(waitpid(heir, NULL, WUNTRACED) == heir);
    if (how == BY_FREE)
        assert_ok(gpupool_free(pool, memory));
    if (how == BY_DISCONNECT)
        gpupool_disconnect(pool);
    SEND(parent, heir);
    if (how == BY_EXIT)
        _exit(0);
    child_await(parent);
    assert_int_equal(process_wait(heir), 0);
    child_signal(parent);
    child_linger();
}

TEST_ON(ON_HOST, a_child_keeps_an_opened_ticket_however_its_parent_lets_go)
{
    daemon_start(&(struct daemon_options){.max_size = "2M", .idle_timeout = "20ms"});
    gpupool *pool = test_connect(NULL);
    char *memory = alloc_on(pool, NODE, NULL);

    MUST(prctl(PR_SET_CHILD_SUBREAPER, 1) == 0);
    for (enum leaving how = BY_FREE; how <= BY_EXIT; how++) {
        struct child *opener = child_start("opener_with_a_child", NULL);
        pid_t heir;

        memset(memory, 1, NODE);
        gpupool_ticket ticket = share(pool, memory);
        SEND(opener, ticket);
        SEND(opener, how);
        RECEIVE(opener, heir);
        if (how == BY_EXIT)
            child_finish(opener);
        assert_ok(gpupool_free(pool, memory));
        assert_int_equal(overwrite_all(pool, NODE), 0);

        process_resume(heir);
        if (how == BY_EXIT) {
            assert_int_equal(process_wait(heir), 0);
        } else {
            child_signal(opener);
            child_await(opener);
        }
        WAIT_UNTIL(gpupool_alloc(pool, test_device, NODE, (void **)&memory) == GPUPOOL_OK);
    }
}
