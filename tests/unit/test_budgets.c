/*
 * Jobs' limits, charges and reservations, on the real core. The host device stands for a GPU, and the test plays the
 * jobs' processes and a client outside any job. A seed fixes its choices, but not when a worker finishes.
 */
#include <fcntl.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cmocka.h>

#include "daemon/core/account.h"
#include "daemon/core/claim.h"
#include "daemon/core/page.h"
#include "daemon/core/recall.h"
#include "proto/account.h"
#include "proto/page.h"
#include "tests/support/check.h"

#define UNIT (128 * KIB)
#define CAP (48 * UNIT)
#define QUOTA (32 * UNIT)

enum {
    JOBS = 4,
    PROCESSES = 2 * JOBS + 1, /* the last is in no job */
    SEEDS = 12,
    STEPS = 4000,
};

/* It makes one request at a time, and has one lease at most. */
struct process {
    struct session *session;
    struct budget *budget;
    struct account account;
    struct pledge pledge;
    struct claim *claim;
    struct node *lease;
    uint64_t asked;
    bool is_guaranteed; /* what it asks for has been within its job's reservation all along */
};

static struct {
    struct config *config;
    struct core *core;
    struct device *device;
    struct process processes[PROCESSES];
    uint64_t seed, random;
} world;

static struct {
    unsigned without_asking, charges, leases, reservations, guarantees, over_limit, over_cap;
} seen;

#define for_each_process(name) for (struct process *name = world.processes; name < world.processes + PROCESSES; name++)

static unsigned draw(unsigned bound)
{
    world.random = world.random * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return (unsigned)(world.random >> 33) % bound;
}

static void require(bool holds, const char *otherwise)
{
    if (!holds)
        die("seed %ju: %s", (uintmax_t)world.seed, otherwise);
}

static void ignore_recall(struct session *session, uint64_t sequence, const struct recall_spec *spec)
{
    (void)session, (void)sequence, (void)spec;
}

static void spill_nothing(void *arg, struct demand *demand)
{
    (void)arg, (void)demand;
}

static void ignore_revision(struct job *job)
{
    (void)job;
}

static void ignore_change(struct account *account)
{
    (void)account;
}

/* ---- Processes ---- */

static void join(struct process *process, uint64_t job)
{
    int fd = memfd_create("account", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    struct error err;

    MUST(fd >= 0 && ftruncate(fd, sizeof(struct account_page)) == 0 && fcntl(fd, F_ADD_SEALS, PAGE_SEALS) == 0);
    assert_int_equal(job_join(process->session, &(struct job_terms){.id = job, .max_size = {20 * UNIT}}, &err), 0);
    world.device->gpu = &(struct gpu_facts){0}; /* only a GPU has budgets */
    assert_int_equal(budget_get(process->session, world.device, &process->budget, &err), 0);
    world.device->gpu = NULL;
    process->account = (struct account){.session = process->session, .is_for_process = true, .changed = ignore_change};
    process->account.page = page_map(fd, sizeof(struct account_page), &err);
    assert_non_null(process->account.page);
    account_begin(&process->account, process->budget);
    close(fd);
}

static void start(struct process *process)
{
    size_t index = (size_t)(process - world.processes), job = index / 2;
    struct error err;

    *process = (struct process){0};
    list_init(&process->pledge.link);
    assert_int_equal(session_new(world.core, core_new_id(world.core), 1000 + job % 2, eventfd(0, EFD_CLOEXEC),
                                 SESSION_OF_PROGRAM, &process->session, &err),
                     0);
    process->session->state = SESSION_CONNECTED;
    if (job < JOBS)
        join(process, job + 1);
}

static void end_lease(struct process *process)
{
    budget_drop_node(process->lease);
    node_unref(process->lease);
    process->lease = NULL;
}

static void end(struct process *process)
{
    claim_cancel(process->claim);
    end_lease(process);
    if (process->budget)
        account_end(&process->account);
    session_free(process->session);
    *process = (struct process){0};
}

static bool allocate(struct process *process, uint64_t bytes)
{
    struct account_page *page = process->account.page;

    if (page->used + bytes > page->allowed)
        return false;
    page->used += bytes;
    require(budget_use(process->budget) <= budget_limit(process->budget), "a job has gone beyond its limit");
    return true;
}

static void on_done(void *arg, struct node *node, const struct error *err)
{
    struct process *process = arg;

    process->claim = NULL;
    seen.guarantees += process->is_guaranteed;
    require(!err || !process->is_guaranteed, "a job was refused what it had reserved");
    if (err) {
        ++*(err->status == GPUPOOL_E_QUOTA ? &seen.over_limit : &seen.over_cap);
    } else if (node) {
        process->lease = node;
        seen.leases++;
    } else if (process->pledge.reserves) {
        seen.reservations++;
    } else {
        require(allocate(process, process->asked), "a charge was taken back before it could be used");
        seen.charges++;
    }
    pledge_end(&process->pledge);
}

static void ask(struct process *process, enum node_use use, uint64_t bytes, bool reserves)
{
    struct claim_spec spec = {.device = world.device,
                              .tenant = process->session->tenant,
                              .asker = process->session,
                              .budget = process->budget,
                              .pledge = use == NODE_JOB ? &process->pledge : NULL,
                              .use = use,
                              .min_size = bytes,
                              .size = reserves ? 0 : bytes + draw(4) * UNIT,
                              .timeout_ms = draw(4) == 0 ? -1 : 0,
                              .done = on_done,
                              .arg = process};
    struct error err;

    process->asked = bytes;
    process->is_guaranteed = process->budget && !reserves;
    if (spec.pledge)
        pledge_begin(&process->pledge, &process->account, bytes, reserves);
    if (claim_start(&spec, &process->claim, &err) != 0)
        pledge_end(&process->pledge);
}

static void act(struct process *process)
{
    struct account_page *page = process->account.page;
    uint64_t bytes = 1 + draw(6 * UNIT);
    unsigned choice = draw(20);

    if (choice < 8 && page)
        page->used -= min_u64(page->used, bytes);
    else if (process->claim)
        return;
    else if (process->lease && (choice < 12 || !page))
        end_lease(process);
    else if (choice < 10 || !page)
        ask(process, NODE_LEASED, round_up(bytes * (page ? 1 : 4), UNIT), false);
    else if (choice == 10 && process->budget->reserved == 0)
        ask(process, NODE_JOB, 3 * bytes, true);
    else if (allocate(process, bytes))
        seen.without_asking++;
    else
        ask(process, NODE_JOB, bytes, false);
}

/* ---- The run ---- */

/* A lease that is being made may come out larger than was asked, and so counts with its growth. */
static void check_guarantees(void)
{
    for_each_process(process) {
        if (!process->claim || !process->budget)
            continue;
        uint64_t wanted = budget_use(process->budget);
        for_each_process(other)
            wanted += other->budget == process->budget && other->claim ? other->asked + 3 * UNIT : 0;
        process->is_guaranteed &= wanted <= process->budget->reserved;
    }
}

static void check(void)
{
    struct error why;

    require(claims_are_valid(world.device, &why), why.text);
    /* A cancelled node counts until its worker has undone it, while its job's reservation is whole again at once. */
    require(device_bytes_in_use(world.device) <= CAP + world.device->growing, "more than the cap is in use");
    for_each_process(process) {
        require(process->session->tenant->bytes[0] <= QUOTA + world.device->growing,
                "a user has more than their quota");
        require(!process->budget || process->account.page->used <= process->account.charged,
                "a process uses more than it is charged for");
    }
    check_guarantees();
}

static void take_a_step(void)
{
    struct process *process = &world.processes[draw(PROCESSES)];
    unsigned choice = draw(200);

    if (choice < 90) {
        act(process);
    } else if (choice < 140) {
        event_base_loop(world.core->loop, EVLOOP_NONBLOCK);
    } else if (choice < 160) {
        core_drain(world.core);
    } else if (choice < 195) {
        recall_note_answer(process->session, process->session->recall_sent);
    } else if (choice < 198) {
        end(process);
        start(process);
    } else if (process->budget) {
        struct process *first = &world.processes[(process - world.processes) / 2 * 2];
        end(first), end(first + 1), start(first), start(first + 1);
    }
}

static void world_begin(void)
{
    struct core_hooks hooks = {
        .send_recall = ignore_recall, .make_room = spill_nothing, .job_revised = ignore_revision};
    struct path path = scratch_path("gpupool.conf");
    struct ledger *ledger;
    struct error err;

    file_write(path.chars, "[daemon]\ngpus = none\n[device host]\nmax_size = 6MiB\n[users]\nmax_size = 4MiB\n");
    assert_int_equal(config_load(&(struct config_flags){.file = path.chars}, &world.config, &err), 0);
    assert_int_equal(ledger_open(&(struct passed_fds){0}, &ledger, &err), 0);
    assert_int_equal(core_new(event_base_new(), world.config, ledger, hooks, &world.core, &err), 0);
    world.device = world.core->devices[0];
    world.device->granularity = UNIT;
    for_each_process(process)
        start(process);
}

static void world_end(void)
{
    struct event_base *loop = world.core->loop;

    for_each_process(process)
        end(process);
    core_drain(world.core);
    assert_int_equal(device_bytes_in_use(world.device), 0);
    core_stop(world.core);
    core_drain(world.core);
    core_free(world.core);
    config_free(world.config);
    event_base_free(loop);
}

static void random_jobs_keep_their_limits_and_get_what_they_have_reserved(void **state)
{
    (void)state;
    for (uint64_t seed = 1; seed <= SEEDS; seed++) {
        world.seed = world.random = seed;
        world_begin();
        for (unsigned step = 0; step < STEPS; step++) {
            take_a_step();
            check();
        }
        world_end();
    }
    assert_true(seen.without_asking && seen.charges && seen.leases && seen.reservations && seen.guarantees);
    assert_true(seen.over_limit && seen.over_cap);
}

/* ---- What a process may get wrong ---- */

static void a_page_is_not_believed_until_the_gpus_size_is_known(void **state)
{
    struct process *process = &world.processes[0];

    (void)state;
    world_begin();
    uint64_t size = world.device->size;
    world.device->size = 0;
    account_restore(&process->account, UNIT);
    process->account.page->used = UINT64_MAX;
    budgets_settle(world.device);
    assert_int_equal(device_bytes_in_use(world.device), UNIT);
    world.device->size = size;
    budgets_settle(world.device);
    assert_int_equal(device_bytes_in_use(world.device), QUOTA);
    world_end();
}

static void the_latest_pledge_that_is_left_keeps_the_charge(void **state)
{
    enum {
        COUNT = 1 << 20 /* as many as a user may have. A look at all of them for each would never end */
    };
    struct pledge *pledges = calloc(COUNT, sizeof(*pledges));
    struct account *account = &world.processes[0].account;

    (void)state;
    MUST(pledges);
    world_begin();
    for (size_t i = 0; i < COUNT; i++) {
        pledge_begin(&pledges[i], account, 1, false);
        pledge_grant(&pledges[i], 2);
    }
    pledge_end(&pledges[0]);
    budgets_settle(world.device);
    assert_int_equal(account->charged, COUNT);
    pledge_end(&pledges[COUNT - 1]);
    budgets_settle(world.device);
    assert_int_equal(account->charged, COUNT - 1);
    world_end();
    free(pledges);
}

static int map_file(uint64_t size, uint64_t allocated, int seals)
{
    int fd = memfd_create("account", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    struct account_page *page;
    struct error err;

    MUST(fd >= 0 && ftruncate(fd, (off_t)size) == 0);
    MUST(allocated == 0 || fallocate(fd, FALLOC_FL_KEEP_SIZE, 0, (off_t)allocated) == 0);
    MUST(fcntl(fd, F_ADD_SEALS, seals) == 0);
    page = page_map(fd, sizeof(*page), &err);
    if (page)
        munmap(page, sizeof(*page));
    close(fd);
    return page ? 0 : (int)err.status;
}

static void a_page_must_be_small_and_stay_so(void **state)
{
    uint64_t size = sizeof(struct account_page);

    (void)state;
    assert_int_equal(map_file(size, 0, PAGE_SEALS), 0);
    assert_int_equal(map_file(size, 0, F_SEAL_GROW), GPUPOOL_E_PROTOCOL);
    assert_int_equal(map_file(size, 0, F_SEAL_SHRINK), GPUPOOL_E_PROTOCOL);
    assert_int_equal(map_file(size - 1, 0, PAGE_SEALS), GPUPOOL_E_PROTOCOL);
    assert_int_equal(map_file(GIB, 0, PAGE_SEALS), GPUPOOL_E_PROTOCOL);
    assert_int_equal(map_file(size, 4 * MIB, PAGE_SEALS), GPUPOOL_E_PROTOCOL);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_jobs_keep_their_limits_and_get_what_they_have_reserved),
        cmocka_unit_test(a_page_is_not_believed_until_the_gpus_size_is_known),
        cmocka_unit_test(the_latest_pledge_that_is_left_keeps_the_charge),
        cmocka_unit_test(a_page_must_be_small_and_stay_so),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
