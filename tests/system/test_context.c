/* Contexts: options, devices, callbacks, and what a context costs while nothing happens. */
#include <errno.h>
#include <glob.h>
#include <pthread.h>
#include <stdatomic.h>

#include "tests/support/bundles.h"

static gpupool_status try_options(gpupool_options options)
{
    gpupool *pool = NULL;

    options.struct_size = sizeof(options);
    gpupool_status status = gpupool_connect(&options, &pool);
    assert_true((status == GPUPOOL_OK) == (pool != NULL));
    gpupool_disconnect(pool);
    return status;
}

TEST_ON(ON_HOST, without_a_daemon_the_error_names_the_socket_and_the_remedy)
{
    assert_status(try_options((gpupool_options){0}), GPUPOOL_E_NO_DAEMON);
    assert_error_mentions("no-daemon.sock");
    assert_error_mentions("systemctl start gpupoold");
}

TEST_ON(ON_HOST, options_are_copied_and_read_back_with_their_defaults)
{
    struct daemon *daemon = daemon_start(NULL);
    gpupool_options read = {.struct_size = sizeof(read)};
    char label[] = "trainer";
    int devices[] = {GPUPOOL_HOST};

    assert_ok(gpupool_get_options(test_connect(NULL), &read));
    assert_string_equal(read.socket_path, daemon->socket.chars);
    assert_string_equal(read.label, program_invocation_short_name);

    gpupool *pool =
        test_connect(&(gpupool_options){.label = label, .devices = devices, .n_devices = 1, .alloc_timeout_ms = 250});
    label[0] = 'X';
    devices[0] = 7;
    assert_ok(gpupool_get_options(pool, &read));
    assert_string_equal(read.label, "trainer");
    assert_int_equal(read.n_devices, 1);
    assert_true(read.devices[0] == GPUPOOL_HOST);
    assert_int_equal(read.alloc_timeout_ms, 250);
}

TEST_ON(ON_HOST, options_of_an_older_or_newer_program_work_unless_they_ask_for_the_unknown)
{
    struct {
        gpupool_options known;
        uint64_t later;
    } options = {.known = {.struct_size = offsetof(gpupool_options, devices), .n_devices = SIZE_MAX}};
    gpupool *pool;

    daemon_start(NULL);
    assert_ok(gpupool_connect(&options.known, &pool));
    gpupool_disconnect(pool);

    options.known = (gpupool_options){.struct_size = sizeof(options)};
    assert_ok(gpupool_connect(&options.known, &pool));
    gpupool_disconnect(pool);

    options.later = 1;
    assert_status(gpupool_connect(&options.known, &pool), GPUPOOL_E_INVALID);
    assert_error_mentions("upgrade");
    assert_status(gpupool_connect(&(gpupool_options){0}, &pool), GPUPOOL_E_INVALID);
    assert_error_mentions("struct_size");
}

TEST_ON(ON_HOST, wrong_arguments_are_named)
{
    char label[257] = "";

    daemon_start(NULL);
    memset(label, 'x', 256);
    assert_status(try_options((gpupool_options){.label = label}), GPUPOOL_E_INVALID);
    assert_ok(try_options((gpupool_options){.label = label + 1}));
    assert_status(try_options((gpupool_options){.sharing = 3}), GPUPOOL_E_INVALID);
    assert_status(try_options((gpupool_options){.alloc_timeout_ms = -2}), GPUPOOL_E_INVALID);
    assert_status(try_options((gpupool_options){.n_devices = 1}), GPUPOOL_E_INVALID);
    assert_status(try_options((gpupool_options){.devices = (int[]){99}, .n_devices = 1}), GPUPOOL_E_NO_DEVICE);
    assert_status(gpupool_connect(NULL, NULL), GPUPOOL_E_INVALID);
    assert_status(gpupool_trim(NULL), GPUPOOL_E_INVALID);
    assert_status(gpupool_on_destroy(test_connect(NULL), NULL, NULL), GPUPOOL_E_INVALID);
    assert_string_equal(gpupool_status_name(GPUPOOL_E_SYSTEM), "GPUPOOL_E_SYSTEM");
    assert_non_null(gpupool_status_name((gpupool_status)99));
}

TEST_ON(ON_FAKE, the_device_list_has_the_host_and_then_each_gpu)
{
    gpupool_device_info devices[4];
    size_t count;

    daemon_start(&(struct daemon_options){.max_size = "1G"});
    gpupool *pool = test_connect(NULL);
    assert_ok(gpupool_devices(pool, NULL, 0, &count));
    assert_int_equal(count, 1 + FAKECUDA_GPUS);
    assert_ok(gpupool_devices(pool, devices, ARRAY_SIZE(devices), &count));
    for (int i = 0; i < (int)count; i++) {
        assert_true(devices[i].device == i - 1);
        assert_int_equal(devices[i].limit, GIB);
        assert_true(*devices[i].name);
    }
    assert_int_equal(devices[1].size, 80 * GIB);
    assert_memory_not_equal(devices[1].uuid, devices[2].uuid, sizeof(devices[1].uuid));
    assert_int_equal(fake_contexts(0), 0);

    pool = test_connect(&(gpupool_options){.devices = (int[]){1}, .n_devices = 1});
    assert_ok(gpupool_devices(pool, devices, ARRAY_SIZE(devices), &count));
    assert_int_equal(count, 2);
    assert_int_equal(devices[1].device, 1);
    assert_status(gpupool_alloc(pool, 0, MIB, &(void *){0}), GPUPOOL_E_NO_DEVICE);
}

TEST_ON(ON_GPU, a_kind_of_sharing_that_the_daemon_forbids_is_named)
{
    daemon_start(&(struct daemon_options){.sharing = test_variant == ON_IPC ? "ipc" : "vmm"});
    gpupool *pool =
        test_connect(&(gpupool_options){.sharing = test_variant == ON_IPC ? GPUPOOL_SHARING_VMM : GPUPOOL_SHARING_IPC});

    assert_status(gpupool_alloc(pool, 0, MIB, &(void *){0}), GPUPOOL_E_INVALID);
    assert_error_mentions("sharing =");
}

static gpupool *ending;
static char callback_order[4];

static void note_and_allocate(void *letter)
{
    callback_order[strlen(callback_order)] = *(const char *)letter;
    test_alloc(ending, MIB, 0);
}

TEST(destroy_callbacks_run_last_in_first_out_and_then_everything_goes_back)
{
    struct daemon *daemon = daemon_start(NULL);

    ending = test_connect(NULL);
    assert_ok(gpupool_on_destroy(ending, note_and_allocate, "a"));
    assert_ok(gpupool_on_destroy(ending, note_and_allocate, "b"));
    assert_ok(gpupool_on_destroy(ending, note_and_allocate, "c"));
    gpupool_disconnect(ending);
    assert_string_equal(callback_order, "cba");
    struct device_stats stats = daemon_stats(daemon, test_device);
    assert_true(stats.reserved_bytes > 0);
    assert_int_equal(stats.idle_bytes, stats.reserved_bytes);
}

TEST_ON(ON_HOST, a_context_leaves_no_thread_descriptor_or_signal_handler)
{
    daemon_start(NULL);
    gpupool_disconnect(test_connect(NULL));
    unsigned files = process_files(getpid(), "");
    uint64_t threads = process_status(getpid(), "Threads:");
    struct sigaction pipe_action;

    gpupool *pool = test_connect(NULL);
    test_alloc(pool, MIB, 0);
    MUST(sigaction(SIGPIPE, NULL, &pipe_action) == 0);
    assert_true(pipe_action.sa_handler == SIG_DFL || pipe_action.sa_handler == SIG_IGN);
    gpupool_disconnect(pool);
    assert_int_equal(process_files(getpid(), ""), files);
    assert_int_equal(process_mappings(getpid(), "memfd:gpupool"), 0);
    WAIT_UNTIL(process_status(getpid(), "Threads:") <= threads);
}

static _Atomic(gpupool *) interrupted;

static void on_alarm(int signal)
{
    (void)signal;
    gpupool_interrupt(interrupted); /* NOLINT(bugprone-signal-handler,cert-sig30-c): it is safe there */
}

static bool has_unread_descriptors(void)
{
    glob_t files = {0};
    bool found = false;

    MUST(glob("/proc/self/fdinfo/*", 0, NULL, &files) == 0);
    for (size_t i = 0; i < files.gl_pathc; i++) {
        char *info = file_read(files.gl_pathv[i]);
        found |= strstr(info, "scm_fds:") && !strstr(info, "scm_fds: 0");
        free(info);
    }
    globfree(&files);
    return found;
}

TEST_ON(ON_HOST, a_reply_that_comes_after_an_interrupt_pins_no_memory)
{
    struct daemon *daemon = daemon_start(NULL);
    gpupool *pool = test_connect(NULL), *other = test_connect(NULL);

    sample_publish(other, "model", MIB, 1, NULL);
    process_pause(daemon->pid);
    gpupool_interrupt(pool);
    assert_status(gpupool_bundle_open(pool, "model", NULL, &(gpupool_bundle *){0}), GPUPOOL_E_INTERRUPTED);
    process_resume(daemon->pid);
    assert_int_equal(bundle_listed(other, "model").count, 1);
    assert_ok(gpupool_bundle_remove(other, "model"));
    WAIT_UNTIL(daemon_stats(daemon, GPUPOOL_HOST).reserved_bytes == 0 && !has_unread_descriptors());
}

TEST_ON(ON_HOST, a_signal_handler_can_end_a_wait_for_a_stopped_daemon)
{
    struct daemon *daemon = daemon_start(NULL);
    struct sigevent signal_event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1};
    timer_t timer;

    interrupted = test_connect(NULL);
    process_pause(daemon->pid);
    MUST(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = on_alarm}, NULL) == 0);
    MUST(timer_create(CLOCK_MONOTONIC, &signal_event, &timer) == 0);
    MUST(timer_settime(timer, 0, &(struct itimerspec){.it_value.tv_nsec = 20 * NS_PER_MS}, NULL) == 0);
    assert_status(gpupool_alloc(interrupted, GPUPOOL_HOST, 32 * MIB, &(void *){0}), GPUPOOL_E_INTERRUPTED);
    timer_delete(timer);

    process_resume(daemon->pid);
    test_alloc(interrupted, 48 * MIB, 0);
    assert_int_equal(daemon_stats(daemon, GPUPOOL_HOST).leased_bytes, 48 * MIB);
}

static void *use_the_gpu(void *pool)
{
    size_t limit;

    assert_ok(gpupool_mem_info(pool, 0, NULL, &limit));
    return NULL;
}

ROLE(forks_while_the_driver_starts)
{
    gpupool *pool = test_connect(NULL);
    pthread_t starter;
    void *memory;

    fake_inject((struct fakecuda_fault){.pid = FAKECUDA_SELF, .call = "cuInit", .nth = 1, .delay_ms = 300});
    assert_int_equal(pthread_create(&starter, NULL, use_the_gpu, pool), 0);
    WAIT_UNTIL(fake_calls(getpid(), "cuInit") > 0);

    pid_t child = fork();
    MUST(child >= 0);
    if (child == 0) {
        alarm(10);
        _exit(gpupool_cuda_malloc(&memory, 1) == 0 || !strstr(gpupool_last_error(), "forked"));
    }
    assert_int_equal(process_wait(child), 0);
    pthread_join(starter, NULL);
}

TEST_ON(ON_IPC | NEEDS_FAKE, a_child_forked_while_the_driver_starts_is_refused_the_gpu)
{
    daemon_start(NULL);
    child_finish(child_start("forks_while_the_driver_starts", NULL));
}
