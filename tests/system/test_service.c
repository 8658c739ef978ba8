/* gpupoold as a program: its flags, its socket, its signals, and what it tells the service manager. */
#include <sys/stat.h>

#include "tests/support/harness.h"
#include "tests/support/raw.h"

static void expect_exit(struct program_result result, int status, const char *part)
{
    assert_contains(result.output, part);
    assert_int_equal(result.status, status);
}

static struct program_result run_daemon_at(const char *socket)
{
    return program_run(NULL, "gpupoold", "--config", "/dev/null", "--socket", socket, NULL);
}

TEST_ON(ON_HOST, wrong_usage_is_named)
{
    expect_exit(program_run(NULL, "gpupoold", "--max-size", "lots", NULL), 2, "lots");
    expect_exit(program_run(NULL, "gpupoold", "--idle-timeout", "-3s", NULL), 2, "--idle-timeout");
    expect_exit(program_run(NULL, "gpupoold", "--sharing", "both", NULL), 2, "vmm");
    expect_exit(program_run(NULL, "gpupoold", "start", NULL), 2, "start");
    expect_exit(program_run(NULL, "gpupoold", "--help", NULL), 0, "--max-size");
    expect_exit(program_run(NULL, "gpupoold", "--version", NULL), 0, gpupool_version());
}

TEST_ON(ON_HOST, a_mistake_in_the_config_is_named_with_its_line)
{
    struct path config = scratch_path("wrong.conf");

    expect_exit(program_run(NULL, "gpupoold", "--config", config.chars, NULL), 78, "No such file");
    file_write(config.chars, "[daemon]\n\nidle_timeout = soon\n");
    expect_exit(program_run(NULL, "gpupoold", "--config", config.chars, NULL), 78, "wrong.conf:3");
    expect_exit(program_run(NULL, "gpupoold", "--config", config.chars, "--check", NULL), 1, "wrong.conf:3");
    file_write(config.chars, "[daemon]\nidle_timeout = 5min\n");
    assert_int_equal(program_run(NULL, "gpupoold", "--config", config.chars, "--check", NULL).status, 0);
}

TEST_ON(ON_HOST, a_socket_path_that_is_too_long_is_refused_on_both_sides)
{
    char name[200] = "";
    gpupool *pool;

    memset(name, 'x', sizeof(name) - 1);
    struct path path = scratch_path(name);
    struct program_result result = run_daemon_at(path.chars);
    assert_int_not_equal(result.status, 0);
    assert_contains(result.output, "107");
    assert_status(gpupool_connect(&(gpupool_options){sizeof(gpupool_options), .socket_path = path.chars}, &pool),
                  GPUPOOL_E_INVALID);
    assert_error_mentions("107");
}

TEST_ON(ON_HOST, a_second_daemon_leaves_a_live_socket_alone)
{
    for (int managed = 0; managed <= 1; managed++) {
        struct daemon *daemon = daemon_start(&(struct daemon_options){.managed = managed});

        expect_exit(run_daemon_at(daemon->socket.chars), 1, "already serves");
        test_alloc(test_connect(NULL), MIB, 0);
    }
}

TEST_ON(ON_HOST, a_file_in_the_sockets_place_is_kept)
{
    struct path path = scratch_path("precious");

    file_write(path.chars, "words");
    expect_exit(run_daemon_at(path.chars), 1, "not a socket");
    char *text = file_read(path.chars);
    assert_string_equal(text, "words");
    free(text);
}

TEST_ON(ON_HOST, a_stale_socket_is_replaced_and_a_clean_stop_leaves_none)
{
    struct daemon *daemon = daemon_start(NULL);

    daemon_kill(daemon);
    assert_int_equal(access(daemon->socket.chars, F_OK), 0);
    daemon_launch(daemon);
    test_alloc(test_connect(NULL), MIB, 0);
    daemon_terminate(daemon);
    assert_int_equal(access(daemon->socket.chars, F_OK), -1);
}

TEST_ON(ON_HOST | NEEDS_ROOT, an_unprivileged_daemon_serves_its_own_user_and_not_the_world)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.process.uid = UID_DAEMON, .private_socket = true});
    struct stat file;

    MUST(stat(daemon->socket.chars, &file) == 0);
    assert_int_equal(file.st_uid, UID_DAEMON);
    assert_int_equal(file.st_mode & S_IRWXO, 0);
    assert_int_equal(program_run(&(struct process_options){.uid = UID_DAEMON}, "gpupoolctl", "stats", NULL).status, 0);
    expect_exit(program_run(&(struct process_options){.uid = UID_BOB}, "gpupoolctl", "stats", NULL), 1, "group");
}

TEST_ON(ON_FAKE, without_a_gpu_it_serves_the_host_and_says_why)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.process.env = {"CUDA_VISIBLE_DEVICES="}});
    gpupool *pool = test_connect(NULL);
    void *memory;

    assert_int_equal(daemon_logged(daemon, "serving no GPU"), 1);
    assert_status(gpupool_alloc(pool, 0, MIB, &memory), GPUPOOL_E_NO_DEVICE);
    assert_error_mentions("CUDA_ERROR_NO_DEVICE");
    assert_int_equal(daemon_stats(daemon, GPUPOOL_HOST).reserved_bytes, 0);
    assert_ok(gpupool_alloc(pool, GPUPOOL_HOST, MIB, &memory));
}

TEST_ON(ON_FAKE, the_config_chooses_the_gpus_and_caps_each)
{
    struct daemon *daemon =
        daemon_start(&(struct daemon_options){.config = "[daemon]\ngpus = 1\n[device cuda:1]\nmax_size = 1.5 GiB\n"});
    gpupool *pool = test_connect(NULL);
    void *memory;

    assert_status(gpupool_alloc(pool, 0, MIB, &memory), GPUPOOL_E_NO_DEVICE);
    assert_error_mentions("config");
    assert_ok(gpupool_alloc(pool, 1, MIB, &memory));
    assert_int_equal(daemon_stats(daemon, 1).limit, 1536 * MIB);
}

TEST_ON(ON_HOST, by_default_the_host_keeps_half_of_its_memory)
{
    uint64_t machine = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);

    assert_in_range(daemon_stats(daemon_start(NULL), GPUPOOL_HOST).limit, 2 * MIB, machine / 2);
}

TEST_ON(ON_HOST, the_service_manager_hears_ready_watchdog_and_stopping)
{
    struct daemon *daemon =
        daemon_start(&(struct daemon_options){.managed = true, .process.env = {"WATCHDOG_USEC=20000"}});

    assert_int_equal(manager_heard(daemon->manager, "READY=1"), 1);
    WAIT_UNTIL(manager_heard(daemon->manager, "WATCHDOG=1") >= 3);
    daemon_terminate(daemon);
    assert_int_equal(manager_heard(daemon->manager, "STOPPING=1"), 1);
}

TEST_ON(ON_HOST, a_signal_sent_the_moment_it_is_ready_stops_it)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.managed = true});

    for (unsigned round = 0; round < test_rounds(20); round++) {
        MUST(kill(daemon->pid, round % 2 ? SIGTERM : SIGINT) == 0);
        assert_int_equal(daemon_wait(daemon), 0);
        daemon_launch(daemon);
    }
}

TEST(a_reload_applies_new_limits_and_keeps_the_old_if_the_file_is_wrong)
{
    struct daemon *daemon = daemon_start(
        &(struct daemon_options){.managed = true, .config = "[device host]\nmax_size=8M\n[device gpus]\nmax_size=8M"});
    struct raw raw = raw_session(daemon->socket.chars);

    assert_int_equal(raw_lease(&raw, test_device, 16 * MIB).status, GPUPOOL_E_NO_MEMORY);
    daemon_reload(daemon, "[device host]\nmax_size = 16M\n[device gpus]\nmax_size = 16M\n");
    WAIT_UNTIL(manager_heard(daemon->manager, "READY=1") == 2);
    struct raw_lease lease = raw_lease(&raw, test_device, 16 * MIB);
    assert_int_equal(lease.status, GPUPOOL_OK);

    daemon_reload(daemon, "[device host]\nmax_size = 4M\n[device gpus]\nmax_size = 4M\nmax_sise = 4M\n");
    WAIT_UNTIL(manager_heard(daemon->manager, "READY=1") == 3);
    assert_int_equal(daemon_logged(daemon, ".conf:5"), 1);
    assert_int_equal(daemon_stats(daemon, test_device).limit, 16 * MIB);

    /* A lower cap takes nothing away, and what comes back is not kept. */
    daemon_reload(daemon, "[device host]\nmax_size = 4M\n[device gpus]\nmax_size = 4M\n");
    WAIT_UNTIL(manager_heard(daemon->manager, "READY=1") == 4);
    assert_int_equal(daemon_stats(daemon, test_device).leased_bytes, 16 * MIB);
    raw_release(&raw, lease.hold);
    assert_int_equal(daemon_stats(daemon, test_device).idle_bytes, 0);
    raw_close(&raw);
}
