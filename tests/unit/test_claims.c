/*
 * The daemon's claims, on the real core and the host device. The test plays the clients, the bundles that can be
 * spilled and the admin. A seed fixes its choices, but not when the worker finishes a task or a timer fires.
 */
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/resource.h>

#include <cmocka.h>

#include "daemon/config/rules.h"
#include "daemon/core/claim.h"
#include "daemon/core/demand.h"
#include "daemon/core/recall.h"
#include "tests/support/check.h"

/* The size of the smallest node. With the usual 2 MiB, the test would spend its time on allocating pages. */
#define UNIT (4 * KIB)

enum {
    USERS = 3,
    FIRST_UID = 1000,
    SLOTS = 16,
    SEEDS = 8,
    STEPS = 4000,
    STEPS_PER_SETTLING = 2000,
};

/* Empty, or a claim under way, or the node that the claim was granted. */
struct slot {
    struct world *world;
    struct claim_spec spec;
    struct claim *claim;
    struct node *node;
    uint64_t started;
};

struct world {
    struct event_base *loop;
    struct config *config;
    struct core *core;
    struct device *device;
    struct session *sessions[USERS];
    uint64_t session_descriptors; /* what a user is charged with no claim and no node */
    struct slot slots[SLOTS];
    struct rlimit file_limit;
    bool lacks_files;

    uint64_t seed, random;
    unsigned step;
    uint64_t committed, charged[USERS]; /* at the last check */
};

/* Over all the seeds, to show that the runs reach each outcome. */
static struct {
    unsigned fresh, recycled, timeouts, cancels, spills, answers;
    unsigned over_cap, over_quota, out_of_files;
} seen;

static unsigned draw(struct world *world, unsigned bound)
{
    world->random = world->random * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return (unsigned)(world->random >> 33) % bound;
}

/* ---- The world ---- */

/* session->recall_sent records it, and a later step answers. */
static void send_recall(struct session *session, uint64_t sequence, const struct recall_spec *spec)
{
    (void)session, (void)sequence, (void)spec;
}

static void start_spill(void *arg, struct demand *demand)
{
    demand->device->spilling += draw(arg, 4) == 0 ? UNIT : 0;
}

static struct config *make_config(unsigned cap_units, unsigned quota_units)
{
    struct path path = scratch_path("gpupool.conf");
    struct config *config;
    struct error err;

    file_write(path.chars, "[daemon]\ngpus = none\n[device host]\nmax_size = 0\n[users]\nmax_size = 0\n");
    if (config_load(&(struct config_flags){.file = path.chars, .idle_timeout = "1h"}, &config, &err) != 0)
        die("%s", err.text);
    /* A config cannot ask for so little. */
    for (struct rule *rule = config->rules->items; rule < config->rules->items + config->rules->count; rule++)
        if (rule->setting == SETTING_MAX_SIZE || rule->setting == SETTING_USER_SIZE)
            rule->amount.value = (rule->setting == SETTING_MAX_SIZE ? cap_units : quota_units) * UNIT;
    return config;
}

static struct world *world_new(uint64_t seed, unsigned cap_units, unsigned quota_units)
{
    struct world *world = calloc(1, sizeof(*world));
    struct core_hooks hooks = {.send_recall = send_recall, .make_room = start_spill, .arg = world};
    struct ledger *ledger;
    struct error err;

    MUST(world && getrlimit(RLIMIT_NOFILE, &world->file_limit) == 0);
    world->seed = world->random = seed;
    world->loop = event_base_new();
    world->config = make_config(cap_units, quota_units);
    assert_int_equal(ledger_open(&(struct passed_fds){0}, &ledger, &err), 0);
    assert_int_equal(core_new(world->loop, world->config, ledger, hooks, &world->core, &err), 0);
    world->device = world->core->devices[0];
    world->device->granularity = UNIT;
    for (unsigned user = 0; user < USERS; user++) {
        /* An eventfd that nobody writes stands for the pidfd of a process that never exits. */
        assert_int_equal(session_new(world->core, core_new_id(world->core), FIRST_UID + user, eventfd(0, EFD_CLOEXEC),
                                     SESSION_OF_PROGRAM, &world->sessions[user], &err),
                         0);
        world->sessions[user]->state = SESSION_CONNECTED;
    }
    world->session_descriptors = world->sessions[0]->tenant->used[RESOURCE_DESCRIPTORS];
    return world;
}

static void require(const struct world *world, bool holds, const char *otherwise)
{
    if (!holds)
        die("seed %ju, step %u: %s", (uintmax_t)world->seed, world->step, otherwise);
}

/* A lowered limit may be below what is in use, but then the use must not rise. */
static void check(struct world *world)
{
    const struct device *device = world->device;
    uint64_t committed = device->reserved + device->growing;
    struct error why;

    require(world, claims_are_valid(device, &why), why.text);
    require(world, committed <= max_u64(world->committed, device->limit), "the pool grew beyond its cap");
    world->committed = committed;
    for (unsigned user = 0; user < USERS; user++) {
        const struct tenant *tenant = world->sessions[user]->tenant;
        uint64_t charged = tenant->bytes[device->index], descriptors = world->session_descriptors;

        require(world, charged <= max_u64(world->charged[user], tenant_quota(tenant, device)),
                "a user was granted more than their quota");
        world->charged[user] = charged;
        /* A claim whose new node is ready pays for two descriptors, until the next pass hands the node over. */
        if (evtimer_pending(device->advance, NULL))
            continue;
        for (const struct slot *slot = world->slots; slot < world->slots + SLOTS; slot++)
            descriptors += slot->spec.tenant == tenant && (slot->claim || slot->node);
        require(world, tenant->used[RESOURCE_DESCRIPTORS] == descriptors, "a user's descriptors are miscounted");
    }
}

/* ---- What clients and the admin do ---- */

static void check_grant(const struct slot *slot, const struct node *node)
{
    const struct claim_spec *spec = &slot->spec;
    uint64_t least = round_up(spec->min_size, UNIT), preferred = max_u64(least, round_up(spec->size, UNIT));
    uint64_t largest_idle = spec->max_size > 0 ? max_u64(spec->max_size, least) : 2 * preferred;

    assert_ptr_equal(node->tenant, spec->tenant);
    assert_int_equal(node->use, spec->use);
    assert_int_equal(node->references, 1);
    assert_false(node->tainted);
    assert_true(spec->use == NODE_LEASED || !node->recycled);
    assert_in_range(node->size, least, node->recycled ? largest_idle : preferred);
    for (const struct slot *other = slot->world->slots; other < slot->world->slots + SLOTS; other++)
        assert_ptr_not_equal(other->node, node);
}

static void on_done(void *arg, struct node *node, const struct error *err)
{
    struct slot *slot = arg;

    assert_non_null(slot->claim);
    slot->claim = NULL;
    if (node) {
        check_grant(slot, node);
        slot->node = node;
        ++*(node->recycled ? &seen.recycled : &seen.fresh);
        return;
    }
    assert_true(err->status == GPUPOOL_E_NO_MEMORY || err->status == GPUPOOL_E_QUOTA || err->status == GPUPOOL_E_LIMIT);
    seen.over_cap += err->status == GPUPOOL_E_NO_MEMORY;
    seen.over_quota += err->status == GPUPOOL_E_QUOTA;
    seen.out_of_files += err->status == GPUPOOL_E_LIMIT;
    /* A claim that meets the open-file limit does not wait. Any other is refused only when its time is up. */
    if (slot->spec.timeout_ms != 0 && err->status != GPUPOOL_E_LIMIT) {
        assert_true(slot->spec.timeout_ms > 0);
        assert_true(now_ns() - slot->started >= (uint64_t)slot->spec.timeout_ms * NS_PER_MS);
        seen.timeouts++;
    }
}

static void start(struct world *world, struct slot *slot, unsigned user, struct claim_spec spec)
{
    struct error err;

    spec.device = world->device;
    spec.tenant = world->sessions[user]->tenant;
    spec.asker = world->sessions[user];
    spec.kind = NODE_HOST;
    spec.done = on_done;
    spec.arg = slot;
    *slot = (struct slot){.world = world, .spec = spec, .started = now_ns()};

    bool could_fit =
        round_up(spec.min_size, UNIT) <= min_u64(spec.device->limit, tenant_quota(spec.tenant, spec.device));
    assert_int_equal(claim_start(&spec, &slot->claim, &err) == 0, could_fit);
}

static void start_at_random(struct world *world, struct slot *slot)
{
    static const int64_t timeouts_ms[] = {0, 0, 0, 0, 0, 1, 20, -1};
    struct claim_spec spec = {0};

    spec.use = draw(world, 8) == 0 ? NODE_BUNDLE : NODE_LEASED;
    spec.min_size = 1 + draw(world, 3 * UNIT);
    spec.size = draw(world, 5) * UNIT;
    spec.max_size = draw(world, 2) == 0 ? 0 : draw(world, 5 * UNIT);
    spec.timeout_ms = timeouts_ms[draw(world, ARRAY_SIZE(timeouts_ms))];
    spec.after_frees = draw(world, 4) == 0;
    start(world, slot, draw(world, USERS), spec);
}

static void empty(struct slot *slot)
{
    seen.cancels += slot->claim != NULL;
    claim_cancel(slot->claim);
    node_unref(slot->node);
    slot->claim = NULL;
    slot->node = NULL;
}

static void use_a_slot(struct world *world)
{
    struct slot *slot = &world->slots[draw(world, SLOTS)];
    unsigned choice = draw(world, 8);

    if (slot->node) {
        slot->node->tainted = choice == 0;
        slot->node->replaced = choice == 1;
        empty(slot);
    } else if (!slot->claim) {
        start_at_random(world, slot);
    } else if (choice < 2) {
        empty(slot);
    }
}

static void answer_recall(struct session *session)
{
    seen.answers += session->recall_answered < session->recall_sent;
    recall_note_answer(session, session->recall_sent);
}

static void end_spills(struct world *world)
{
    if (world->device->spilling == 0)
        return;
    seen.spills++;
    world->device->spilling = 0;
    claims_advance(world->device);
}

/* With no descriptor to be had, the worker cannot make a node. That is the host's way to be refused by its driver. */
static void allow_new_files(struct world *world, bool allowed)
{
    struct rlimit none = {0, world->file_limit.rlim_max};

    MUST(setrlimit(RLIMIT_NOFILE, allowed ? &world->file_limit : &none) == 0);
    world->lacks_files = !allowed;
}

static void change_limits(struct world *world)
{
    unsigned cap_units = 2 + draw(world, 24), quota_units = 2 + draw(world, 12);
    struct error err;

    allow_new_files(world, true);
    struct config *config = make_config(cap_units, quota_units);
    assert_int_equal(core_reconfigure(world->core, config, &err), 0);
    config_free(world->config);
    world->config = config;
}

/* ---- Letting the core work ---- */

static void run_loop(struct world *world, int flags)
{
    assert_int_equal(event_base_loop(world->loop, flags), 0);
}

static bool has_claim_that_must_end(const struct world *world)
{
    for (const struct slot *slot = world->slots; slot < world->slots + SLOTS; slot++)
        if (slot->claim && slot->spec.timeout_ms >= 0)
            return true;
    return false;
}

static bool has_settled(struct world *world)
{
    for (unsigned user = 0; user < USERS; user++)
        answer_recall(world->sessions[user]);
    end_spills(world);
    core_drain(world->core);
    check(world);
    run_loop(world, EVLOOP_NONBLOCK);
    check(world);
    return !has_claim_that_must_end(world);
}

static void take_a_step(struct world *world)
{
    struct session *session = world->sessions[draw(world, USERS)];
    unsigned choice = draw(world, 200);

    if (choice < 90)
        use_a_slot(world);
    else if (choice < 150)
        run_loop(world, EVLOOP_NONBLOCK);
    else if (choice < 165)
        core_drain(world->core);
    else if (choice < 188)
        answer_recall(session);
    else if (choice < 193)
        end_spills(world);
    else if (choice < 195)
        session->devices[world->device->index].n_mapped = draw(world, 2); /* whether recalls ask it */
    else if (choice < 198)
        allow_new_files(world, draw(world, 6) > 0);
    else
        change_limits(world);
}

/* Fails unless every byte and every charge comes back. */
static void world_free(struct world *world)
{
    struct device *device = world->device;

    allow_new_files(world, true);
    for (struct slot *slot = world->slots; slot < world->slots + SLOTS; slot++) {
        empty(slot);
        check(world);
    }
    core_drain(world->core);
    nodes_retire_idle(device, UINT64_MAX);
    core_drain(world->core);
    run_loop(world, EVLOOP_NONBLOCK);
    check(world);
    assert_int_equal(device->reserved + device->growing, 0);
    assert_int_equal(device->driver_frees, device->driver_allocations);
    assert_true(list_is_empty(&device->claims) && list_is_empty(&world->core->recalls));

    core_stop(world->core);
    core_free(world->core);
    config_free(world->config);
    event_base_free(world->loop);
    free(world);
}

static void random_runs_keep_the_claims_valid_and_return_every_byte(void **state)
{
    (void)state;
    for (uint64_t seed = 1; seed <= SEEDS; seed++) {
        struct world *world = world_new(seed, 16, 8);

        for (world->step = 1; world->step <= STEPS; world->step++) {
            take_a_step(world);
            check(world);
            if (world->step % STEPS_PER_SETTLING == STEPS_PER_SETTLING / 2)
                WAIT_UNTIL(has_settled(world));
        }
        world_free(world);
    }
    assert_true(seen.fresh && seen.recycled && seen.timeouts && seen.cancels && seen.spills && seen.answers);
    assert_true(seen.over_cap && seen.over_quota && seen.out_of_files);
}

static struct node *lease(struct world *world, struct slot *slot, uint64_t size, uint64_t max_size)
{
    start(world, slot, 0, (struct claim_spec){.use = NODE_LEASED, .min_size = size, .max_size = max_size});
    WAIT_UNTIL(has_settled(world));
    assert_non_null(slot->node);
    return slot->node;
}

static void no_idle_node_larger_than_max_size_is_lent(void **state)
{
    (void)state;
    static const struct {
        uint64_t idle, size, max_size;
        bool is_lent;
    } cases[] = {
        {4 * UNIT, 2 * UNIT, 0, true},        {5 * UNIT, 2 * UNIT, 0, false},
        {3 * UNIT, 2 * UNIT, 3 * UNIT, true}, {3 * UNIT, 2 * UNIT, 3 * UNIT - 1, false},
        {5 * UNIT, 2 * UNIT, 5 * UNIT, true}, {2 * UNIT, UNIT + 1, UNIT + 1, true},
    };

    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
        struct world *world = world_new(i, 32, 32);
        struct slot *slot = world->slots;
        uint64_t idle = node_id(lease(world, slot, cases[i].idle, 0));

        empty(slot);
        assert_int_equal(node_id(lease(world, slot, cases[i].size, cases[i].max_size)) == idle, cases[i].is_lent);
        world_free(world);
    }
}

static void assert_found_out(const struct device *device, uint64_t *counter)
{
    struct error why;

    *counter += UNIT;
    assert_false(claims_are_valid(device, &why));
    *counter -= UNIT;
    assert_true(claims_are_valid(device, &why));
}

static void the_check_notices_a_wrong_counter_and_a_claim_that_was_not_woken(void **state)
{
    (void)state;
    struct world *world = world_new(1, 4, 8);
    struct device *device = world->device;
    struct node *node = lease(world, &world->slots[0], 4 * UNIT, 0);
    uint64_t *counters[] = {&device->reserved,
                            &device->growing,
                            &device->n_nodes,
                            &device->n_idle,
                            &device->frees_started,
                            &device->bytes[NODE_LEASED],
                            &device->bytes[NODE_FREEING],
                            &node->size,
                            &node->tenant->bytes[device->index]};

    for (size_t i = 0; i < ARRAY_SIZE(counters); i++)
        assert_found_out(device, counters[i]);

    start(world, &world->slots[1], 0, (struct claim_spec){.use = NODE_LEASED, .min_size = UNIT, .timeout_ms = -1});
    WAIT_UNTIL(has_settled(world) && claims_waiting(device) == 1);
    assert_found_out(device, &device->limit);
    world_free(world);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_runs_keep_the_claims_valid_and_return_every_byte),
        cmocka_unit_test(no_idle_node_larger_than_max_size_is_lent),
        cmocka_unit_test(the_check_notices_a_wrong_counter_and_a_claim_that_was_not_woken),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
