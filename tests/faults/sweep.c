#include "tests/faults/sweep.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sysexits.h>

#include "tests/support/bundles.h"
#include "tests/support/job.h"

enum {
    CUDA_OUT_OF_MEMORY = 2,
    CUDA_UNKNOWN = 999,
    RECOVERY_ROUNDS = 1000,
    LASTING_FAULT_MS = 150,
};

static struct plan *plan;

/* Makes the plan, and returns how to start a process that follows it. */
static struct process_options prepare_injector(void)
{
    static char preload[PATH_SIZE + 16], plan_variable[PATH_SIZE + 16];
    struct path path = scratch_path("plan");
    int fd = open(path.chars, O_RDWR | O_CREAT | O_CLOEXEC, 0600);

    MUST(fd >= 0 && ftruncate(fd, sizeof(*plan)) == 0);
    MUST((plan = mmap(NULL, sizeof(*plan), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)) != MAP_FAILED);
    close(fd);
    snprintf(preload, sizeof(preload), "LD_PRELOAD=%s", program_path("fault-injector.so").chars);
    snprintf(plan_variable, sizeof(plan_variable), "FAULT_PLAN=%s", path.chars);
    return (struct process_options){
        .env = {preload, plan_variable, "ASAN_OPTIONS=verify_asan_link_order=0:print_suppressions=0"}};
}

static void arm(const struct sweep *sweep, pid_t victim)
{
    if (sweep->kind == FAULT_DRIVER) {
        fake_inject((struct fakecuda_fault){.pid = victim,
                                            .nth = sweep->nth,
                                            .onward = sweep->onward,
                                            .gently = true,
                                            .error = sweep->onward ? CUDA_UNKNOWN : CUDA_OUT_OF_MEMORY});
        return;
    }
    *plan = (struct plan){.nth = sweep->nth, .onward = sweep->onward, .spare_program = sweep->victim == VICTIM_LIBRARY};
    plan->kind = sweep->kind;
}

static bool has_struck(const struct sweep *sweep)
{
    return sweep->kind != FAULT_DRIVER && plan->seen >= sweep->nth;
}

/* Says whether a call was struck. */
static bool disarm(struct sweep *sweep)
{
    if (sweep->kind == FAULT_DRIVER)
        return fake_clear_faults() > 0;
    plan->kind = FAULT_NONE;
    memcpy(sweep->struck, plan->struck, sizeof(sweep->struck));
    return has_struck(sweep);
}

static unsigned own_files(void)
{
    return process_files(getpid(), "") - process_files(getpid(), "fakecuda");
}

static bool is_gone(gpupool_status status)
{
    return status == GPUPOOL_OK || status == GPUPOOL_E_NOT_FOUND;
}

/* Runs the scenario under the fault, and then again without it on the same contexts, which must still work. */
ROLE(client)
{
    struct contexts contexts = {0};
    unsigned index = 0;

    MUST(freopen(scratch_path("client.log").chars, "w", stdout) && setvbuf(stdout, NULL, _IONBF, 0) == 0);
    unsigned files = own_files();
    child_signal(parent);
    RECEIVE(parent, index);
    bool succeeded = scenario_run(&scenarios[index], &contexts);
    SEND(parent, succeeded);

    child_await(parent);
    puts("now without the fault");
    for (unsigned round = 0; !scenario_run(&scenarios[index], &contexts); round++) {
        assert_in_range(round, 0, RECOVERY_ROUNDS);
        sleep_ms(5);
    }
    assert_true(is_gone(gpupool_bundle_remove(contexts.first, SCENARIO_BUNDLE)));
    gpupool_disconnect(contexts.second);
    gpupool_disconnect(contexts.first);
    assert_int_equal(own_files(), files);
    assert_int_equal(process_mappings(getpid(), "memfd:"), 0);
    assert_int_equal(process_mappings(getpid(), "fakecuda/block"), 0);
}

/* A managed daemon, so that writing the record is among what can fail. */
static struct daemon_options daemon_options(struct process_options process)
{
    return (struct daemon_options){.managed = true, .max_size = "256M", .process = process};
}

static bool gpu_is_empty_after_release(const struct daemon *daemon)
{
    daemon_release(daemon);
    return fake_bytes_in_use(0) == 0;
}

/* By the driver's count too, while the daemon lives. */
static void check_all_is_back(struct daemon *daemon)
{
    if (test_variant != ON_HOST)
        WAIT_UNTIL(gpu_is_empty_after_release(daemon));
    struct path log = daemon->log, config = daemon->config;
    daemon_finish(daemon);
    MUST(unlink(log.chars) == 0 && unlink(config.chars) == 0); /* so that a failure leaves only its own */
    assert_int_not_equal(access(scratch_path("fakecuda/misuse").chars, F_OK), 0);
}

/* The runner meets no fault. Its job's process is the role in job.c. */
static struct child *start_in_job(struct test_job *job, const struct process_options *injected)
{
    job_start(job, (const char *[]){"--max-size", "128MiB", NULL});
    WAIT_UNTIL(job_has_started(job));

    struct process_options options = job_member_options(job, injected ? program_path("fault-injector.so").chars : NULL);
    options.env[3] = injected ? injected->env[1] : NULL;
    return child_start("job", &options);
}

static bool try_scenario(struct sweep *sweep, struct process_options injected)
{
    bool in_daemon = sweep->victim == VICTIM_DAEMON, succeeded = false;
    struct daemon_options options = daemon_options(in_daemon ? injected : (struct process_options){0});
    struct daemon *daemon = daemon_start(&options);
    struct test_job job = {0};
    struct child *client = sweep->scenario == JOB_SCENARIO ? start_in_job(&job, in_daemon ? NULL : &injected)
                                                           : child_start("client", in_daemon ? NULL : &injected);

    child_await(client);
    arm(sweep, in_daemon ? daemon->pid : client->pid);
    SEND(client, sweep->scenario);
    /* A client rightly waits for a daemon that can neither accept nor answer, so a lasting fault has to end. */
    uint64_t relief = sweep->onward ? deadline_after(LASTING_FAULT_MS) : NEVER;
    WAIT_UNTIL(child_has_spoken(client) || (now_ns() > relief && has_struck(sweep)));
    bool struck = disarm(sweep);
    RECEIVE(client, succeeded);
    assert_true(struck || succeeded);
    child_signal(client);
    child_finish(client);
    if (job.runner)
        job_kill(&job);
    check_all_is_back(daemon);
    return struck;
}

/* Holds one of everything across the restart. */
ROLE(survivor)
{
    gpupool *pool = test_connect(NULL);
    gpupool_block_spec spec = {.tag = "weights", .ndim = 1, .shape = {KIB}};
    gpupool *leases = test_variant == ON_IPC ? test_connect(&(gpupool_options){.sharing = GPUPOOL_SHARING_IPC}) : pool;
    void *memory = test_alloc(leases, KIB, 1);
    gpupool_producer *producer = NULL;
    gpupool_consumer *consumer = NULL, *late = NULL;
    gpupool_bundle *bundle = NULL, *reopened = NULL;
    gpupool_block block;
    gpupool_cell cell;
    struct path socket;

    RECEIVE(parent, socket);
    gpupool *tenant = test_connect(&(gpupool_options){.socket_path = socket.chars});
    sample_publish(tenant, "kept", KIB, 4, NULL);
    assert_ok(gpupool_bundle_create(pool, "kept", test_device, &spec, 1, NULL, &bundle));
    assert_ok(gpupool_bundle_find(bundle, "weights", &block));
    device_fill(test_device, block.data, 2, KIB);
    assert_ok(gpupool_bundle_commit(bundle, NULL));
    assert_ok(gpupool_producer_open(pool, "kept", test_device, KIB, 2, NULL, &producer));
    assert_ok(gpupool_consumer_open(pool, "kept", NULL, &consumer));
    child_signal(parent);

    child_await(parent);
    WAIT_UNTIL(gpupool_mem_info(pool, test_device, NULL, NULL) == GPUPOOL_OK);
    assert_ok(gpupool_bundle_open(pool, "kept", NULL, &reopened));
    assert_ok(gpupool_bundle_find(reopened, "weights", &block));
    assert_ok(gpupool_consumer_open(pool, "kept", NULL, &late));
    assert_ok(gpupool_acquire(producer, PATIENCE_MS, &cell));
    assert_ok(gpupool_send(producer, &cell));
    assert_ok(gpupool_receive(consumer, PATIENCE_MS, &cell));
    test_alloc(leases, MIB, 3);
    assert_filled(memory, 1, KIB);
    assert_filled(block.data, 2, KIB);
    assert_ok(gpupool_bundle_remove(pool, "kept"));
    WAIT_UNTIL(gpupool_mem_info(tenant, test_device, NULL, NULL) == GPUPOOL_OK);
    assert_named_sample(tenant, "kept", 4);
    assert_ok(gpupool_bundle_remove(tenant, "kept"));
    gpupool_disconnect(tenant);
    if (leases != pool)
        gpupool_disconnect(leases);
    gpupool_disconnect(pool);
}

/* The daemon may give up, but must say why, and must leave the next one all that it found. */
static bool try_restart(struct sweep *sweep, struct process_options injected)
{
    struct daemon_options options = daemon_options(injected);

    options.sharing = test_variant == ON_IPC ? "auto" : NULL; /* or the bundle would not survive */
    options.config = "[tenant vision]";
    struct daemon *daemon = daemon_start(&options);
    struct child *survivor = child_start("survivor", NULL);
    struct path tenant_socket = scratch_path("vision/gpupool.sock");
    SEND(survivor, tenant_socket);
    child_await(survivor);
    process_pause(survivor->pid);
    daemon_kill(daemon);

    unsigned lines = daemon_logged(daemon, "\n");
    arm(sweep, FAKECUDA_EVERYONE);
    daemon_spawn(daemon);
    WAIT_UNTIL(process_has_ended(daemon->pid) || manager_heard(daemon->manager, "READY=1"));
    bool struck = disarm(sweep);
    if (manager_heard(daemon->manager, "READY=1")) {
        daemon_kill(daemon);
    } else {
        int status = daemon_wait(daemon);
        assert_true(status == EXIT_FAILURE || status == EX_CONFIG);
        assert_true(struck && daemon_logged(daemon, "\n") > lines);
    }
    daemon_launch(daemon);
    process_resume(survivor->pid);
    child_signal(survivor);
    child_finish(survivor);
    check_all_is_back(daemon);
    return struck;
}

void sweep_run(struct sweep *sweep)
{
    struct process_options injected = prepare_injector();

    for (sweep->nth = sweep->first;; sweep->nth += sweep->step) {
        *sweep->struck = '\0';
        if (!(sweep->victim == VICTIM_RESTART ? try_restart : try_scenario)(sweep, injected))
            return;
        sweep->points++;
    }
}
