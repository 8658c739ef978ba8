/* How much of what one process has freed, between a few allocations that it keeps, another process can get. */
#include <stdio.h>
#include <stdlib.h>

#include "common/text.h"
#include "common/units.h"
#include "tests/bench/workload.h"

#define TARGET 0.9
#define PIECE_SIZE (2 * MIB) /* the smallest node, so that the second process wastes nothing itself */

enum {
    HANDFUL = 8,
    MARK_SIZE = 256,
    MARK = 0x5a,
    /* A refusal counts only after this long, so that a first process that answers its recall late is not passed over.
     */
    WAIT_MS = 500,
};

struct mix {
    size_t smallest, largest; /* log-uniform */
    size_t one_in;            /* this part of the allocations survives; if 0, a HANDFUL do */
    bool has_no_target;
};

static const struct mix mixes[] = {
    {64 * KIB, 64 * KIB, .one_in = 0},
    {64 * KIB, 64 * KIB, .one_in = 400},
    /* Memory moves in nodes of at least 2 MiB. Here over a quarter of such nodes hold a survivor, whatever the policy.
     */
    {64 * KIB, 64 * KIB, .one_in = 100, .has_no_target = true},
    {MIB, MIB, .one_in = 0},
    {MIB, MIB, .one_in = 100},
    {16 * MIB, 16 * MIB, .one_in = 0},
    {16 * MIB, 16 * MIB, .one_in = 100},
    {4 * KIB, 16 * MIB, .one_in = 0},
    {4 * KIB, 16 * MIB, .one_in = 100},
};

struct order {
    int device;
    struct mix mix;
    uint64_t bytes;
};

struct allocation {
    void *memory;
    size_t size;
    bool survives;
};

struct tally {
    uint64_t freed, kept;
    size_t n_kept, n_all;
};

static struct allocation *fill(gpupool *pool, const struct order *order, size_t *count)
{
    struct allocation *all = calloc(order->bytes / order->mix.smallest + 1, sizeof(*all));
    uint64_t seed = 1, live = 0;

    MUST(all);
    for (*count = 0; live < order->bytes; ++*count) {
        struct allocation *next = &all[*count];

        next->size = random_size(&seed, order->mix.smallest, order->mix.largest);
        BENCH_OK(gpupool_alloc(pool, order->device, next->size, &next->memory));
        live += next->size;
    }
    return all;
}

static struct tally free_all_but_survivors(gpupool *pool, const struct order *order, struct allocation *all, size_t n)
{
    size_t one_in = order->mix.one_in, wanted = one_in > 0 ? (n + one_in - 1) / one_in : min_u64(HANDFUL, n / 2);
    struct tally tally = {.n_all = n};
    uint64_t seed = 2;

    /* Each survives with the chance that leaves exactly `wanted` in the end, all equally likely. */
    for (size_t i = 0; i < n; i++) {
        all[i].survives = bench_random(&seed) % (n - i) < wanted - tally.n_kept;
        if (all[i].survives) {
            device_fill(order->device, all[i].memory, MARK, MARK_SIZE);
            tally.kept += all[i].size;
            tally.n_kept++;
        } else {
            BENCH_OK(gpupool_free(pool, all[i].memory));
            tally.freed += all[i].size;
        }
    }
    return tally;
}

ROLE(first_owner)
{
    struct order order;
    gpupool *pool;
    size_t count;
    bool trims;

    RECEIVE(parent, order);
    BENCH_OK(gpupool_connect(NULL, &pool));
    struct allocation *all = fill(pool, &order, &count);
    child_signal(parent);

    RECEIVE(parent, trims);
    struct tally tally = free_all_but_survivors(pool, &order, all, count);
    if (trims)
        BENCH_OK(gpupool_trim(pool));
    SEND(parent, tally);

    child_await(parent);
    for (size_t i = 0; i < count; i++)
        if (all[i].survives && !device_is_filled(order.device, all[i].memory, MARK, MARK_SIZE))
            die("allocation %zu, which was kept, has lost its bytes", i);
    gpupool_disconnect(pool);
    free(all);
}

/* Writes to each piece, which would spoil a survivor that shared its memory. */
static uint64_t take_all(const struct bench_args *args)
{
    gpupool_options options = {.struct_size = sizeof(options), .alloc_timeout_ms = args->quick ? 0 : WAIT_MS};
    gpupool_status status;
    uint64_t bytes = 0;
    gpupool *pool;
    void *piece;

    BENCH_OK(gpupool_connect(&options, &pool));
    while ((status = gpupool_alloc(pool, args->device, PIECE_SIZE, &piece)) == GPUPOOL_OK) {
        device_fill(args->device, piece, 0, MARK_SIZE);
        bytes += PIECE_SIZE;
    }
    if (status != GPUPOOL_E_NO_MEMORY)
        bench_fail("%s", gpupool_last_error());
    gpupool_disconnect(pool);
    return bytes;
}

static void measure(const struct bench_args *args, const char *cap, const struct mix *mix)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.idle_timeout = "1h", .max_size = cap});
    struct child *first = child_start("first_owner", NULL);
    uint64_t limit = daemon_stats(daemon, args->device).limit;
    struct order order = {args->device, *mix, limit / 4 * 3};
    struct tally tally;
    char work[160];

    SEND(first, order);
    child_await(first);
    /* The second process could have had this much anyway, so it does not count. */
    uint64_t spare = limit - daemon_stats(daemon, args->device).leased_bytes;
    /* Closing an IPC handle waits for the whole context, so the library does it only within a call of the program's. */
    bool trims = daemon_client(daemon, first->pid).kinds & 1U << WIRE__KIND__KIND_IPC;
    SEND(first, trims);
    RECEIVE(first, tally);

    uint64_t got = take_all(args);
    if (got + tally.kept > limit)
        bench_fail("the two processes had %s under a cap of %s", size_text(got + tally.kept).chars, cap);
    child_signal(first);
    child_finish(first);
    daemon_finish(daemon);

    bool is_uniform = mix->smallest == mix->largest;
    snprintf(work, sizeof(work), "%s%s%s, keeps %zu of %zu%s: got / freed", size_text(mix->smallest).chars,
             is_uniform ? "" : " to ", is_uniform ? "" : size_text(mix->largest).chars, tally.n_kept, tally.n_all,
             trims ? ", then trims" : "");
    bench_report((struct figure){.work = work,
                                 .value = (double)excess(got, spare) / (double)tally.freed,
                                 .goal = mix->has_no_target ? GOAL_NONE : GOAL_AT_LEAST,
                                 .target = TARGET,
                                 .not_speed = true});
}

static void reclaim(const struct bench_args *args)
{
    const char *cap = args->n_operands > 0 ? args->operands[0] : args->quick ? "128MiB" : "4GiB";
    struct size_spec size;
    struct error err;

    if (parse_size(cap, &size, &err) != 0)
        bench_fail("%s", err.text);
    if (size.is_share || size.value < 128 * MIB || (args->device == GPUPOOL_HOST && size.value >= HOST_BUDGET))
        bench_fail("the cap must be a size of at least 128 MiB and, on the host, below %s",
                   size_text(HOST_BUDGET).chars);
    for (size_t i = 0; i < ARRAY_SIZE(mixes); i++)
        if (!args->quick || mixes[i].one_in == 100)
            measure(args, cap, &mixes[i]);
}
BENCHMARK(reclaim, "reclaim", BENCH_HOST | BENCH_GPU,
          "[CAP]: what another process gets of memory freed between survivors")
