/* The store program keeps a daemon's bundles and sockets where there is no systemd. */
#include <sys/socket.h>
#include <sys/stat.h>

#include "common/text.h"
#include "daemon/send.h"
#include "tests/support/bundles.h"
#include "tests/support/raw.h"

#define LASTING (ON_HOST | ON_VMM)

static struct path store_path, store_log;
static pid_t store;

static bool store_has_logged(const char *part)
{
    char *log = file_read(store_log.chars);
    bool found = strstr(log, part);

    free(log);
    return found;
}

static void start_store(const struct process_options *options)
{
    store_path = scratch_path("store.sock");
    store_log = scratch_path("store.log");
    unlink(store_log.chars);
    store = process_start((const char *[]){program_path("gpupoold").chars, "--serve-store", store_path.chars, NULL},
                          options, (struct process_files){.output = store_log.chars});
    WAIT_UNTIL(store_has_logged("is ready"));
}

static void end_store(int signal)
{
    MUST(kill(store, signal) == 0);
    assert_int_equal(process_wait(store), signal == SIGKILL ? 128 + SIGKILL : 0);
}

static struct daemon *start_both(const struct process_options *store_options)
{
    start_store(store_options);
    return daemon_start(&(struct daemon_options){.store = store_path.chars});
}

static void finish(struct daemon *daemon, gpupool *pool)
{
    bundles_remove_all(pool);
    gpupool_disconnect(pool);
    daemon_finish(daemon);
    end_store(SIGTERM);
}

static bool survives(gpupool *pool, const char *name)
{
    return bundle_listed(pool, name).last.survives;
}

static struct text numbered(unsigned number)
{
    struct text name;

    (void)snprintf(name.chars, sizeof(name.chars), "model%u", number);
    return name;
}

TEST_ON(LASTING, bundles_survive_and_removed_ones_go)
{
    struct daemon *daemon = start_both(NULL);
    gpupool *pool = test_connect(NULL);

    sample_publish(pool, "model", MIB, 0x11, NULL);
    sample_publish(pool, "removed", MIB, 0x22, NULL);
    assert_true(survives(pool, "model"));
    assert_ok(gpupool_bundle_remove(pool, "removed"));
    daemon_restart(daemon, SIGKILL);
    daemon_restart(daemon, SIGTERM);
    assert_named_sample(pool, "model", 0x11);
    assert_int_equal(bundle_listed(pool, NULL).count, 1);

    bundles_remove_all(pool);
    gpupool_disconnect(pool);
    daemon_finish(daemon);
    /* The record and the sessions' marks are all that may be left. */
    WAIT_UNTIL(process_files(store, "memfd:") <= 2);
    end_store(SIGTERM);
}

ROLE(late_reader)
{
    child_signal(parent);
    assert_named_sample(test_connect(NULL), "model", 0x11);
    child_signal(parent);
}

TEST_ON(ON_HOST, a_new_client_waits_through_the_gap)
{
    struct daemon *daemon = start_both(NULL);
    gpupool *pool = test_connect(NULL);

    sample_publish(pool, "model", KIB, 0x11, NULL);
    for (int orderly = 0; orderly < 2; orderly++) {
        (orderly ? daemon_terminate : daemon_kill)(daemon);
        struct child *reader = child_start("late_reader", NULL);
        child_await(reader);
        sleep_ms(50);
        assert_false(child_has_spoken(reader));
        daemon_launch(daemon);
        child_await(reader);
        child_finish(reader);
    }
    finish(daemon, pool);
}

TEST_ON(ON_HOST, a_socket_whose_file_is_gone_is_made_again)
{
    struct daemon *daemon = start_both(NULL);

    sample_publish(test_connect(NULL), "model", KIB, 0x11, NULL);
    MUST(unlink(daemon->socket.chars) == 0);
    daemon_restart(daemon, SIGKILL);
    assert_named_sample(test_connect(NULL), "model", 0x11);
    bundles_remove_all(test_connect(NULL));
}

TEST_ON(ON_HOST, the_daemon_waits_for_a_late_store)
{
    struct daemon *daemon = start_both(NULL);

    daemon_terminate(daemon);
    end_store(SIGKILL);
    unsigned waits = daemon_logged(daemon, "waiting for the store");
    daemon_spawn(daemon);
    WAIT_UNTIL(daemon_logged(daemon, "waiting for the store") == waits + 1);
    daemon_terminate(daemon);

    daemon_spawn(daemon);
    WAIT_UNTIL(daemon_logged(daemon, "waiting for the store") == waits + 2);
    start_store(NULL);
    WAIT_UNTIL(daemon_logged(daemon, "is ready on") == 2);
    finish(daemon, test_connect(NULL));
}

ROLE(publishes_until_killed)
{
    gpupool *pool = test_connect(NULL);

    for (unsigned i = 0;; i++) {
        sample_publish(pool, numbered(i).chars, KIB, (unsigned char)i, NULL);
        SEND(parent, i);
    }
}

/* The store reads nothing until the next daemon has connected, so every message is still queued at the kill. */
TEST_ON(ON_HOST, what_was_answered_survives_a_store_that_lags)
{
    struct daemon *daemon = start_both(NULL);
    unsigned last;

    process_pause(store);
    struct child *publisher = child_start("publishes_until_killed", NULL);
    do {
        RECEIVE(publisher, last);
        if (!child_has_spoken(publisher))
            sleep_ms(100);
    } while (child_has_spoken(publisher));
    daemon_stats(daemon, test_device);
    child_kill(publisher);
    daemon_kill(daemon);
    unsigned waits = daemon_logged(daemon, "waiting for the store");
    daemon_spawn(daemon);
    WAIT_UNTIL(daemon_logged(daemon, "waiting for the store") > waits);
    process_resume(store);

    gpupool *pool = test_connect(NULL);
    for (unsigned i = 0; i <= last; i++)
        assert_named_sample(pool, numbered(i).chars, (unsigned char)i);
    finish(daemon, pool);
}

TEST_ON(ON_HOST, what_was_answered_survives_a_kill_of_either_at_any_moment)
{
    struct daemon *daemon = start_both(NULL);

    for (unsigned round = 0; round < test_rounds(6); round++) {
        struct child *publisher = child_start("publishes_until_killed", NULL);
        unsigned last, returns = daemon_logged(daemon, "has all");

        RECEIVE(publisher, last);
        if (round % 2) {
            end_store(SIGKILL);
            start_store(NULL);
            while (daemon_logged(daemon, "has all") == returns)
                RECEIVE(publisher, last);
        }
        for (unsigned i = 0; i < round % 7 * 3; i++)
            RECEIVE(publisher, last);
        daemon_kill(daemon);
        child_kill(publisher);
        daemon_launch(daemon);

        gpupool *pool = test_connect(NULL);
        for (unsigned i = 0; i <= last; i++)
            assert_named_sample(pool, numbered(i).chars, (unsigned char)i);
        bundles_remove_all(pool);
        gpupool_disconnect(pool);
    }
    finish(daemon, test_connect(NULL));
}

enum {
    CHURNED_NAMES = 8
};

/* A draft ends with the daemon, so any step may have to be taken again. A value of 0 removes the bundle. */
static bool try_to_set(gpupool *pool, const char *name, unsigned char value)
{
    gpupool_bundle *draft = NULL;
    gpupool_status status;

    if (value == 0)
        return (status = gpupool_bundle_remove(pool, name)) == GPUPOOL_OK || status == GPUPOOL_E_NOT_FOUND;
    status = sample_create(pool, name, KIB, BUNDLE_OPTIONS(.flags = GPUPOOL_BUNDLE_REPLACE), &draft);
    if (status == GPUPOOL_OK) {
        memset(block_by_tag(draft, "data").data, value, KIB);
        status = gpupool_bundle_commit(draft, NULL);
    }
    gpupool_bundle_close(draft);
    return status == GPUPOOL_OK;
}

static bool try_to_check(gpupool *pool, const char *name, unsigned char value)
{
    gpupool_bundle *bundle = NULL;
    gpupool_status status = gpupool_bundle_open(pool, name, NULL, &bundle);

    if (status == GPUPOOL_E_NO_DAEMON)
        return false;
    assert_status(status, value ? GPUPOOL_OK : GPUPOOL_E_NOT_FOUND);
    if (value)
        assert_sample(bundle, value);
    gpupool_bundle_close(bundle);
    return true;
}

/* Replaces, removes and checks bundles until the parent speaks. */
ROLE(churns)
{
    unsigned char values[CHURNED_NAMES] = {0};
    struct path socket;
    unsigned seed;

    RECEIVE(parent, socket);
    RECEIVE(parent, seed);
    gpupool *pool = test_connect(&(gpupool_options){.socket_path = socket.chars});
    child_signal(parent);
    while (!child_has_spoken(parent)) {
        unsigned changed = (unsigned)rand_r(&seed) % CHURNED_NAMES, checked = (unsigned)rand_r(&seed) % CHURNED_NAMES;

        values[changed] = rand_r(&seed) % 4 ? (unsigned char)rand_r(&seed) : 0;
        WAIT_UNTIL(try_to_set(pool, numbered(changed).chars, values[changed]));
        WAIT_UNTIL(try_to_check(pool, numbered(checked).chars, values[checked]));
    }
    for (unsigned i = 0; i < CHURNED_NAMES; i++)
        WAIT_UNTIL(try_to_check(pool, numbered(i).chars, values[i]));
    child_await(parent);
    gpupool_disconnect(pool);
}

static void choose_a_moment(unsigned *seed, unsigned within_ms)
{
    usleep((unsigned)rand_r(seed) % (within_ms * 1000));
}

static void replace_store(void)
{
    end_store(SIGKILL);
    start_store(NULL);
}

/* Each of these begins and ends with the contents in both programs, and leaves them in one all the while. */
static void disturb(struct daemon *daemon, unsigned round, unsigned *seed)
{
    choose_a_moment(seed, 20);
    switch (round % 4) {
    case 0: /* the daemon dies, and the next one too as it starts */
        daemon_kill(daemon);
        daemon_spawn(daemon);
        choose_a_moment(seed, 60);
        daemon_restart(daemon, SIGKILL);
        break;
    case 1: /* the store dies, and the next one too as it is filled */
        replace_store();
        choose_a_moment(seed, 60);
        replace_store();
        break;
    case 2: /* the daemon dies while the store lags */
        process_pause(store);
        choose_a_moment(seed, 60);
        daemon_kill(daemon);
        process_resume(store);
        daemon_launch(daemon);
        break;
    default: /* a store that lags dies, and the daemon is stopped before or while it fills the next */
        process_pause(store);
        choose_a_moment(seed, 60);
        replace_store();
        choose_a_moment(seed, 60);
        daemon_restart(daemon, SIGTERM);
    }
    WAIT_UNTIL(store_has_logged("a daemon has joined"));
}

TEST_ON(ON_HOST, nothing_is_lost_or_left_over_when_the_two_die_in_turn)
{
    const unsigned n_steady = 150; /* more descriptors than one socket queues */
    unsigned seed = 1;

    start_store(NULL);
    unsigned own_sockets = process_files(store, "socket:");
    struct daemon *daemon =
        daemon_start(&(struct daemon_options){.store = store_path.chars, .config = "[tenant vision]"});
    gpupool *pool = test_connect(NULL);
    const struct path sockets[] = {daemon->socket, scratch_path("vision/gpupool.sock")};
    struct child *churners[ARRAY_SIZE(sockets)];

    for (unsigned i = 0; i < n_steady; i++)
        sample_publish(pool, numbered(CHURNED_NAMES + i).chars, KIB, (unsigned char)i, NULL);
    for (unsigned i = 0; i < ARRAY_SIZE(sockets); i++) {
        churners[i] = child_start("churns", NULL);
        SEND(churners[i], sockets[i]);
        SEND(churners[i], i);
        child_await(churners[i]);
    }
    for (unsigned round = 0; round < test_rounds(8); round++)
        disturb(daemon, round, &seed);
    for (unsigned i = 0; i < ARRAY_SIZE(sockets); i++) {
        child_signal(churners[i]);
        child_finish(churners[i]);
    }
    for (unsigned i = 0; i < n_steady; i++)
        assert_named_sample(pool, numbered(CHURNED_NAMES + i).chars, (unsigned char)i);
    assert_int_equal(daemon_logged(daemon, "did not survive"), 0);

    bundles_remove_all(pool);
    gpupool_disconnect(pool);
    daemon_finish(daemon);
    /* What stays is the record, the sessions' marks, the daemon's two sockets and the store's own. */
    WAIT_UNTIL(process_files(store, "memfd:") <= 2 && process_files(store, "pidfd") == 0 &&
               process_files(store, "socket:") == own_sockets + 2);
    end_store(SIGTERM);
}

TEST_ON(ON_HOST, a_daemon_that_is_stopping_says_that_it_waits_for_the_store)
{
    struct daemon *daemon = start_both(NULL);
    gpupool *pool = test_connect(NULL);

    for (unsigned i = 0; i < 200; i++)
        sample_publish(pool, numbered(i).chars, KIB, (unsigned char)i, NULL);
    process_pause(daemon->pid);
    replace_store();
    process_pause(store);
    MUST(kill(daemon->pid, SIGTERM) == 0);
    process_resume(daemon->pid);
    /* It need not wait on a machine whose sockets queue much more than is usual. */
    WAIT_UNTIL(daemon_logged(daemon, "the descriptor store is not reading") == 1 || process_has_ended(daemon->pid));
    process_resume(store);
    assert_int_equal(daemon_wait(daemon), 0);
    daemon_launch(daemon);
    assert_int_equal(bundle_listed(pool, NULL).count, 200);
    finish(daemon, pool);
}

TEST_ON(LASTING, a_lost_store_is_reported_and_the_next_is_filled)
{
    /* On the host, more descriptors than one socket queues. */
    const unsigned count = test_variant == ON_HOST ? 200 : 2;
    struct daemon *daemon = start_both(NULL);
    gpupool *pool = test_connect(NULL);

    sample_publish(pool, "removed", KIB, 0x22, NULL);
    for (unsigned i = 0; i < count; i++)
        sample_publish(pool, numbered(i).chars, KIB, (unsigned char)i, NULL);
    end_store(SIGKILL);
    WAIT_UNTIL(!survives(pool, "model0"));
    assert_int_equal(daemon_logged(daemon, "will not survive a restart until it is back"), 1);
    assert_contains(program_run(NULL, "gpupoolctl", "stats", "--prometheus", NULL).output,
                    "\ngpupool_max_stored_fds 0\n");
    sample_publish(pool, "meanwhile", KIB, 0x33, NULL);
    assert_ok(gpupool_bundle_remove(pool, "removed"));

    start_store(NULL);
    WAIT_UNTIL(survives(pool, "model0"));
    daemon_restart(daemon, SIGKILL);
    assert_int_equal(bundle_listed(pool, NULL).count, count + 1);
    assert_named_sample(pool, "meanwhile", 0x33);
    for (unsigned i = 0; i < count; i++)
        assert_named_sample(pool, numbered(i).chars, (unsigned char)i);
    finish(daemon, pool);
}

TEST_ON(ON_HOST, a_daemon_that_stops_fills_a_store_that_it_has_not_met)
{
    struct daemon *daemon = start_both(NULL);
    gpupool *pool = test_connect(NULL);

    sample_publish(pool, "model", KIB, 0x11, NULL);
    process_pause(daemon->pid);
    end_store(SIGTERM);
    start_store(NULL);
    MUST(kill(daemon->pid, SIGTERM) == 0);
    process_resume(daemon->pid);
    assert_int_equal(daemon_wait(daemon), 0);
    daemon_launch(daemon);
    assert_named_sample(pool, "model", 0x11);

    bundles_remove_all(pool);
    end_store(SIGTERM);
    daemon_terminate(daemon);
    assert_int_equal(daemon_logged(daemon, "they end with this daemon"), 1);
}

static int dial_store(void)
{
    struct sockaddr_un address;
    struct error err;
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);

    MUST(socket_address(store_path.chars, &address, &err) == 0);
    MUST(connect(fd, (struct sockaddr *)&address, sizeof(address)) == 0);
    return fd;
}

/* These bytes are what a store of any release has to understand. */
TEST_ON(ON_HOST, only_a_whole_fill_counts)
{
    static const char *const fill[] = {"X_FILL=10", "FDSTORE=1\nFDNAME=one", "X_END=1"};

    start_store(NULL);
    for (size_t sent = 2; sent <= 3; sent++) {
        char heard[64] = "";
        int fd = dial_store();

        for (size_t i = 0; i < sent; i++)
            MUST(send_with_fd(fd, fill[i], strlen(fill[i]), i == 1 ? STDERR_FILENO : -1) == 0);
        close(fd);
        fd = dial_store();
        MUST(write(fd, "X_TAKE=1", strlen("X_TAKE=1")) > 0 && read(fd, heard, sizeof(heard) - 1) > 0);
        assert_contains(heard, sent == 3 ? fill[1] : "X_END=");
        close(fd);
    }
    end_store(SIGTERM);
}

TEST_ON(ON_HOST, a_full_store_refuses_a_bundle_and_a_smaller_one_the_daemon)
{
    struct daemon *daemon = start_both(&(struct process_options){.file_limit = 32});
    gpupool *pool = test_connect(NULL);
    gpupool_status status = GPUPOOL_OK;
    unsigned count = 0;

    for (; status == GPUPOOL_OK; count += status == GPUPOOL_OK) {
        gpupool_bundle *draft = NULL;

        if ((status = sample_create(pool, numbered(count).chars, KIB, NULL, &draft)) == GPUPOOL_OK)
            status = gpupool_bundle_commit(draft, NULL);
        if (status != GPUPOOL_OK)
            assert_error_mentions("the store program's open-file limit");
        gpupool_bundle_close(draft);
    }
    assert_status(status, GPUPOOL_E_LIMIT);
    assert_in_range(count, 4, 8);
    daemon_restart(daemon, SIGKILL);
    assert_int_equal(bundle_listed(pool, NULL).count, count);

    end_store(SIGKILL);
    start_store(&(struct process_options){.file_limit = 24});
    WAIT_UNTIL(daemon_logged(daemon, "open-file limit is too low") > 0);
    assert_false(survives(pool, "model0"));
    finish(daemon, pool);
}

TEST_ON(ON_HOST, a_second_daemon_or_store_changes_nothing)
{
    struct daemon *daemon = start_both(NULL);
    gpupool *pool = test_connect(NULL);
    struct path file = scratch_path("file");

    sample_publish(pool, "model", KIB, 0x11, NULL);
    struct program_result second = program_run(NULL, "gpupoold", "--config", daemon->config.chars, "--store",
                                               store_path.chars, "--socket", scratch_path("other").chars, NULL);
    assert_int_equal(second.status, 1);
    assert_contains(second.output, "another daemon is using the store");

    file_write(file.chars, "precious");
    const char *taken[] = {store_path.chars, daemon->socket.chars, file.chars};
    for (size_t i = 0; i < ARRAY_SIZE(taken); i++)
        assert_int_equal(program_run(NULL, "gpupoold", "--serve-store", taken[i], NULL).status, 1);
    assert_int_equal(access(file.chars, F_OK), 0);
    assert_int_equal(program_run(NULL, "gpupoold", "--serve-store", file.chars, "--check", NULL).status, 2);

    daemon_restart(daemon, SIGKILL);
    assert_named_sample(pool, "model", 0x11);
    finish(daemon, pool);
}

ROLE(stranger)
{
    char heard[128] = "";

    RECEIVE(parent, store_path);
    MUST(read(dial_store(), heard, sizeof(heard) - 1) > 0);
    assert_contains(heard, "X_REFUSED=it runs as another user");
}

TEST_ON(ON_HOST | NEEDS_ROOT, the_store_and_the_daemon_are_of_one_user)
{
    struct stat file;

    start_store(&(struct process_options){.uid = UID_DAEMON});
    MUST(stat(store_path.chars, &file) == 0);
    assert_int_equal(file.st_mode & 0777, 0600);

    MUST(chmod(store_path.chars, 0666) == 0);
    struct child *stranger = child_start("stranger", &(struct process_options){.uid = UID_ALICE});
    SEND(stranger, store_path);
    child_finish(stranger);

    struct program_result root = program_run(NULL, "gpupoold", "--config", "/dev/null", "--store", store_path.chars,
                                             "--socket", scratch_path("other").chars, NULL);
    assert_int_equal(root.status, 1);
    assert_contains(root.output, "of the daemon's own user");
    end_store(SIGTERM);
}

TEST_ON(ON_HOST, a_tenants_socket_stays_open_and_stays_the_tenants)
{
    start_store(NULL);
    struct daemon *daemon =
        daemon_start(&(struct daemon_options){.store = store_path.chars, .config = "[tenant vision]"});
    struct path socket = scratch_path("vision/gpupool.sock");
    gpupool *vision = test_connect(&(gpupool_options){.socket_path = socket.chars});

    sample_publish(vision, "model", KIB, 0x11, NULL);
    daemon_kill(daemon);
    struct raw early = raw_connect(socket.chars);
    daemon_launch(daemon);
    Wire__Reply *reply = raw_hello(&early, NULL);
    assert_true(reply->status == GPUPOOL_OK && !reply->welcome->admin);
    raw_free(reply);
    raw_close(&early);
    assert_named_sample(vision, "model", 0x11);
    finish(daemon, vision);
}

TEST_ON(ON_HOST, a_watched_config_is_reloaded_when_it_changes)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.watch_config = true});

    file_write(daemon->config.chars, "[device host]\nmax_size = 64MiB\n");
    WAIT_UNTIL(daemon_stats(daemon, GPUPOOL_HOST).limit == 64 * MIB);
    file_write(daemon->config.chars, "[device host]\nmax_size = much\n");
    WAIT_UNTIL(daemon_logged(daemon, "the old config stays") == 1);
    assert_int_equal(daemon_stats(daemon, GPUPOOL_HOST).limit, 64 * MIB);
    assert_int_equal(daemon_logged(daemon, "reloaded the config"), 1);
}
