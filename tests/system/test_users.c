/* Several users on one daemon: what each may see and take, also from inside a container. */
#include <sys/prctl.h>

#include "tests/support/harness.h"
#include "tests/support/raw.h"

#define AS(user) (&(struct process_options){.uid = (user)})

enum verb {
    ALLOCATE,
    FREE_AND_TRIM,
    SHARE,
    OPEN,
    LOOK,
    RELEASE_IDLE,
};

struct order {
    enum verb verb;
    uint64_t size;
    unsigned char value;
    gpupool_ticket ticket;
};

struct outcome {
    gpupool_status status;
    char error[1024];
    bool was_filled; /* with zero when allocated, or with the order's value when opened */
    gpupool_ticket ticket;
    pid_t own_pid;
    bool admin;
    size_t clients_seen, users_seen;
};

static void look(struct outcome *outcome)
{
    struct raw raw = raw_session(getenv("GPUPOOL_SOCKET"));
    Wire__Reply *clients = raw_call(&raw, RAW_REQUEST(CLIENTS, .clients = RAW_EMPTY));
    Wire__Reply *stats = raw_call(&raw, RAW_REQUEST(STATS, .stats = RAW_EMPTY));

    outcome->admin = raw.admin;
    outcome->clients_seen = clients->clients->n_clients;
    outcome->users_seen = stats->stats->n_users;
    raw_free(clients);
    raw_free(stats);
    raw_close(&raw);
}

static void obey(gpupool *pool, const struct order *order, void **memory, struct outcome *outcome)
{
    switch (order->verb) {
    case ALLOCATE:
        if ((outcome->status = gpupool_alloc(pool, test_device, order->size, memory)) == GPUPOOL_OK) {
            outcome->was_filled = device_is_filled(test_device, *memory, 0, order->size);
            device_fill(test_device, *memory, order->value, order->size);
        }
        break;
    case FREE_AND_TRIM:
        assert_ok(gpupool_free(pool, *memory));
        assert_ok(gpupool_trim(pool));
        assert_ok(gpupool_mem_info(pool, test_device, NULL, &(size_t){0}));
        break;
    case SHARE:
        assert_ok(gpupool_share(pool, *memory, NULL, &outcome->ticket));
        break;
    case OPEN:
        if ((outcome->status = gpupool_open(pool, &order->ticket, memory, NULL)) == GPUPOOL_OK)
            outcome->was_filled = device_is_filled(test_device, *memory, order->value, order->size);
        break;
    case LOOK:
        look(outcome);
        break;
    case RELEASE_IDLE:
        daemon_release(&(struct daemon){.socket = scratch_path("daemon1.sock")});
        break;
    }
}

/* Not dumpable, so that nothing can work through /proc/PID/fd or ptrace. */
ROLE(user)
{
    MUST(prctl(PR_SET_DUMPABLE, 0) == 0);
    gpupool *pool = test_connect(&(gpupool_options){.label = getenv("LABEL")});
    void *memory = NULL;

    child_signal(parent);
    for (;;) {
        struct outcome outcome = {.own_pid = getpid()};
        struct order order;

        RECEIVE(parent, order);
        obey(pool, &order, &memory, &outcome);
        (void)snprintf(outcome.error, sizeof(outcome.error), "%s", gpupool_last_error());
        SEND(parent, outcome);
    }
}

static struct child *user_start(const struct process_options *options)
{
    struct child *child = child_start("user", options);

    child_await(child);
    return child;
}

static struct outcome tell(struct child *user, struct order order)
{
    struct outcome outcome;

    SEND(user, order);
    RECEIVE(user, outcome);
    return outcome;
}

static struct outcome allocate(struct child *user, uint64_t size, unsigned char value)
{
    return tell(user, (struct order){.verb = ALLOCATE, .size = size, .value = value});
}

static struct daemon *start_for_users(struct daemon_options options)
{
    if (test_variant != ON_HOST && device_is_fake())
        fake_set(FAKECUDA_IPC_ANY_UID, 1);
    return daemon_start(&options);
}

TEST_ON(ON_ALL | NEEDS_ROOT, a_node_never_passes_from_one_user_to_another)
{
    struct daemon *daemon = start_for_users((struct daemon_options){0});
    struct child *alice = user_start(AS(UID_ALICE)), *bob = user_start(AS(UID_BOB));

    assert_int_equal(allocate(alice, 32 * MIB, 0xa1).status, GPUPOOL_OK);
    tell(alice, (struct order){.verb = FREE_AND_TRIM});
    assert_int_equal(daemon_stats(daemon, test_device).idle_nodes, 1);
    assert_true(allocate(bob, 32 * MIB, 0xb0).was_filled);
    assert_int_equal(daemon_stats(daemon, test_device).driver_allocations, 2);
}

TEST_ON(ON_ALL | NEEDS_ROOT, a_ticket_opens_for_its_own_user_only)
{
    start_for_users((struct daemon_options){0});
    struct child *alice = user_start(AS(UID_ALICE));

    allocate(alice, MIB, 0xa1);
    struct order open = {OPEN, MIB, 0xa1, tell(alice, (struct order){.verb = SHARE}).ticket};
    assert_int_equal(tell(user_start(AS(UID_BOB)), open).status, GPUPOOL_E_DENIED);
    assert_int_equal(tell(user_start(NULL), open).status, GPUPOOL_E_DENIED);
    assert_true(tell(user_start(AS(UID_ALICE)), open).was_filled);
}

TEST_ON(ON_ALL | NEEDS_ROOT, a_quota_of_bytes_binds_one_user_over_all_processes)
{
    start_for_users((struct daemon_options){.config = "[user 61001]\nmax_size = 48M\n"});
    struct child *first = user_start(AS(UID_ALICE)), *second = user_start(AS(UID_ALICE));

    assert_int_equal(allocate(first, 32 * MIB, 1).status, GPUPOOL_OK);
    struct outcome refused = allocate(second, 32 * MIB, 2);
    assert_int_equal(refused.status, GPUPOOL_E_QUOTA);
    assert_contains(refused.error, "quota of 48 MiB");
    assert_int_equal(allocate(user_start(AS(UID_BOB)), 64 * MIB, 3).status, GPUPOOL_OK);

    child_kill(first);
    WAIT_UNTIL(allocate(second, 32 * MIB, 2).status == GPUPOOL_OK);
}

TEST_ON(ON_HOST, quotas_bind_sessions_descriptors_and_objects)
{
    struct daemon *daemon = daemon_start(NULL);
    gpupool *pool = test_connect(NULL), *another;
    gpupool_ticket ticket;
    void *memory;

    daemon_reload(daemon, "[users]\nmax_sessions = 2\nmax_descriptors = 10\nmax_objects = 5\n");
    WAIT_UNTIL(daemon_logged(daemon, "reloaded") == 1);
    gpupool *second = test_connect(NULL);
    assert_status(gpupool_connect(NULL, &another), GPUPOOL_E_QUOTA);
    assert_error_mentions("2 sessions");

    for (int node = 0; node < 4; node++)
        assert_ok(gpupool_alloc(second, GPUPOOL_HOST, 32 * MIB, &memory));
    assert_status(gpupool_alloc(second, GPUPOOL_HOST, 32 * MIB, &memory), GPUPOOL_E_QUOTA);
    assert_error_mentions("10 descriptors");
    gpupool_disconnect(second);

    for (int share = 0; share < PROTOCOL_FREE_SHARES + 5; share++)
        assert_ok(gpupool_share(pool, test_alloc(pool, 1, 0), NULL, &ticket));
    assert_status(gpupool_share(pool, test_alloc(pool, 1, 0), NULL, &ticket), GPUPOOL_E_QUOTA);
    assert_error_mentions("5 objects");
}

TEST_ON(ON_HOST | NEEDS_ROOT, a_user_sees_and_releases_only_their_own)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.max_size = "64M"});
    struct child *alice = user_start(&(struct process_options){.uid = UID_ALICE, .env = {"LABEL=secret-project"}});
    struct child *bob = user_start(AS(UID_BOB));

    allocate(alice, 48 * MIB, 1);
    struct outcome seen = tell(bob, (struct order){.verb = LOOK});
    assert_int_equal(seen.clients_seen, 1);
    assert_int_equal(seen.users_seen, 1);
    assert_int_equal(daemon_clients(daemon, NULL, 0), 2);

    struct outcome refused = allocate(bob, 32 * MIB, 2);
    assert_contains(refused.error, "uid 61001 holds the most");
    assert_null(strstr(refused.error, "secret-project"));

    tell(alice, (struct order){.verb = FREE_AND_TRIM});
    tell(bob, (struct order){.verb = RELEASE_IDLE});
    assert_int_equal(daemon_stats(daemon, GPUPOOL_HOST).idle_bytes, 48 * MIB);
    tell(alice, (struct order){.verb = RELEASE_IDLE});
    assert_int_equal(daemon_stats(daemon, GPUPOOL_HOST).reserved_bytes, 0);
}

TEST_ON(ON_HOST | NEEDS_ROOT, root_and_the_daemons_user_administer_but_not_from_a_container)
{
    static const struct {
        struct process_options who;
        bool admin;
    } cases[] = {
        {{.uid = 0}, true},
        {{.uid = UID_DAEMON}, true},
        {{.uid = UID_ALICE}, false},
        {{.uid = UID_ALICE, .namespaces = CONTAINER}, false},
        {{.uid = UID_DAEMON, .namespaces = CONTAINER}, false},
        {{.uid = 0, .namespaces = CONTAINER}, false},
        {{.uid = 0, .namespaces = CLONE_NEWPID | CLONE_NEWNS}, false},
    };

    daemon_start(&(struct daemon_options){.process.uid = UID_DAEMON});
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
        if (tell(user_start(&cases[i].who), (struct order){.verb = LOOK}).admin != cases[i].admin)
            die("case %zu is%s an administrator", i, cases[i].admin ? " not" : "");
}

TEST_ON(ON_HOST | ON_VMM | NEEDS_ROOT, two_containers_share_through_the_socket_alone)
{
    const struct process_options contained = {.uid = UID_ALICE, .namespaces = CONTAINER};
    struct daemon *daemon = daemon_start(&(struct daemon_options){.process.uid = UID_DAEMON});
    struct child *sender = user_start(&contained), *receiver = user_start(&contained);

    assert_int_equal(allocate(sender, MIB, 0xc0).own_pid, 1);
    struct order open = {OPEN, MIB, 0xc0, tell(sender, (struct order){.verb = SHARE}).ticket};
    struct outcome opened = tell(receiver, open);
    assert_int_equal(opened.own_pid, 1);
    assert_true(opened.was_filled);
    assert_int_equal(daemon_client(daemon, sender->pid).uid, UID_ALICE);

    child_kill(sender);
    WAIT_UNTIL(daemon_clients(daemon, NULL, 0) == 1);
    assert_true(tell(receiver, open).was_filled);
}

TEST_ON(ON_VMM | NEEDS_ROOT, by_default_a_user_other_than_the_daemons_gets_gpu_memory)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.sharing = ""});
    struct child *alice = user_start(AS(UID_ALICE));

    assert_int_equal(allocate(alice, MIB, 1).status, GPUPOOL_OK);
    assert_int_equal(daemon_client(daemon, alice->pid).kinds, 1U << WIRE__KIND__KIND_VMM);
}
