/* What takes the daemon: a request, a lease, and handing an allocation to another process. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/bench/driver_calls.h"
#include "tests/bench/workload.h"

#define NODE_SIZE (2 * MIB)
#define HANDED_SIZE MIB

enum {
    CALLS = 20000,
    CALLS_PER_TURN = 1000,
    DRIVER_CALLS_PER_TURN = 10,
    COUNTED_CALLS = 256,
    SAMPLES = 201,
    QUICK_SAMPLES = 5,
    NS_PER_US = 1000,
    IPC_LAZY_PEER_ACCESS = 1,
};

struct loop {
    struct contender contender;
    struct child *receiver;
    void *memory;
};

static void report_us(const char *work, double ns, const char *peer, double peer_ns, enum goal goal, double target)
{
    bench_report((struct figure){.work = work,
                                 .value = ns / NS_PER_US,
                                 .unit = "us",
                                 .peer = peer,
                                 .peer_value = peer_ns / NS_PER_US,
                                 .goal = goal,
                                 .target = target});
}

/* With nothing to hand back, a trim is one request and its reply. */
static void ask(void *pool)
{
    BENCH_OK(gpupool_trim(pool));
}

static void request(const struct bench_args *args)
{
    bench_pin(0);
    patient_daemon(args->device);
    struct echo echo = echo_start();
    double floor_ns = bench_time_each(echo_round_trip, &echo, CALLS);
    echo_finish(&echo);
    gpupool *pool = contender_gpupool(args->device, NULL).pool;

    report_us("a request and its reply, on one core", bench_time_each(ask, pool, CALLS), "bare round trip", floor_ns,
              GOAL_AT_MOST, 2);
    gpupool_disconnect(pool);
}
BENCHMARK(request, "request", BENCH_HOST, "one request and its reply")

/* ---- Hand-off. Both kinds pay for a message to the receiver and for its answer. ---- */

struct ipc_handle {
    char bytes[64];
};

/* child_receive() would add a poll(). */
static void pass_and_wait(const struct child *receiver, const void *message, size_t size)
{
    char answer;

    MUST(write(receiver->socket, message, size) == (ssize_t)size && read(receiver->socket, &answer, 1) == 1);
}

ROLE(ticket_receiver)
{
    gpupool_ticket ticket;
    gpupool *pool;
    void *memory;

    BENCH_OK(gpupool_connect(NULL, &pool));
    while (read(parent->socket, &ticket, sizeof(ticket)) == sizeof(ticket)) {
        BENCH_OK(gpupool_open(pool, &ticket, &memory, NULL));
        BENCH_OK(gpupool_free(pool, memory));
        child_signal(parent);
    }
    gpupool_disconnect(pool);
}

static void hand_ticket(void *arg)
{
    struct loop *loop = arg;
    const struct contender *ours = &loop->contender;
    void *memory = ours->alloc(ours, HANDED_SIZE);
    gpupool_ticket ticket;

    BENCH_OK(gpupool_share(ours->pool, memory, NULL, &ticket));
    pass_and_wait(loop->receiver, &ticket, sizeof(ticket));
    ours->free(ours, memory);
}

ROLE(handle_receiver)
{
    struct ipc_handle handle;
    void *memory;
    int device;

    RECEIVE(parent, device);
    device_make_current(device);
    while (read(parent->socket, &handle, sizeof(handle)) == sizeof(handle)) {
        DRIVER(cuIpcOpenMemHandle_v2, (void **, struct ipc_handle, unsigned), &memory, handle, IPC_LAZY_PEER_ACCESS);
        DRIVER(cuIpcCloseMemHandle, (void *), memory);
        child_signal(parent);
    }
}

/* One allocation serves every turn, as it would under a caching allocator. */
static void hand_handle(void *arg)
{
    struct loop *loop = arg;
    struct ipc_handle handle;

    DRIVER(cuIpcGetMemHandle, (struct ipc_handle *, void *), &handle, loop->memory);
    pass_and_wait(loop->receiver, &handle, sizeof(handle));
}

/* A message of any other size ends the receiver. */
static void end_receiver(struct child *receiver)
{
    child_signal(receiver);
    child_finish(receiver);
}

struct turn {
    void (*work)(void *arg);
    void *arg;
    size_t calls;
};

static double time_turn(void *arg)
{
    const struct turn *turn = arg;

    return bench_time_each(turn->work, turn->arg, turn->calls);
}

static void compare_hand_off(struct loop *ours, struct turn theirs, const char *peer, enum goal goal, double target)
{
    struct turn turn = {hand_ticket, ours, CALLS_PER_TURN};
    struct side sides[] = {{time_turn, &turn}, {time_turn, &theirs}};

    bench_alternate(sides, ARRAY_SIZE(sides));
    report_us("alloc, share, open elsewhere, free both", sides[0].median, peer, sides[1].median, goal, target);
}

/* One operation is a whole hand-off. */
static void count_driver_calls(struct loop *ours)
{
    pid_t receiver = ours->receiver->pid;
    struct driver_calls sent = driver_calls_of(FAKECUDA_SELF), received = driver_calls_of(receiver);

    for (size_t i = 0; i < COUNTED_CALLS; i++)
        hand_ticket(ours);
    driver_calls_report("the sender", driver_calls_since(FAKECUDA_SELF, sent), COUNTED_CALLS);
    driver_calls_report("the receiver", driver_calls_since(receiver, received), COUNTED_CALLS);
}

static void hand_off_on_host(void)
{
    bench_pin(0);
    patient_daemon(GPUPOOL_HOST);
    struct echo echo = echo_start();
    struct loop ours = {.receiver = child_start("ticket_receiver", NULL)};

    ours.contender = contender_gpupool(GPUPOOL_HOST, NULL);
    compare_hand_off(&ours, (struct turn){echo_round_trip, &echo, CALLS_PER_TURN}, "bare round trip", GOAL_AT_MOST,
                     2.5);
    end_receiver(ours.receiver);
    gpupool_disconnect(ours.contender.pool);
    echo_finish(&echo);
}

static void hand_off_on_gpu(int device)
{
    patient_daemon(device);
    struct loop ours = {.receiver = child_start("ticket_receiver", NULL)};
    struct loop theirs = {.receiver = child_start("handle_receiver", NULL)};

    ours.contender = contender_gpupool(device, NULL);
    theirs.contender = contender_cuda_malloc(device);
    theirs.memory = theirs.contender.alloc(&theirs.contender, NODE_SIZE);
    SEND(theirs.receiver, device);
    compare_hand_off(&ours, (struct turn){hand_handle, &theirs, DRIVER_CALLS_PER_TURN},
                     "opening an IPC handle each time", GOAL_TIMES_FASTER, 20);
    if (driver_calls_are_counted())
        count_driver_calls(&ours);

    end_receiver(theirs.receiver);
    theirs.contender.free(&theirs.contender, theirs.memory);
    end_receiver(ours.receiver);
    gpupool_disconnect(ours.contender.pool);
}

static void handoff(const struct bench_args *args)
{
    if (args->device == GPUPOOL_HOST)
        hand_off_on_host();
    else
        hand_off_on_gpu(args->device);
}
BENCHMARK(handoff, "handoff", BENCH_HOST | BENCH_GPU, "handing an allocation to another process")

/* ---- Leases. Giving the memory back is not timed. ---- */

static void write_every_page(volatile char *memory)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE);

    for (size_t offset = 0; offset < NODE_SIZE; offset += page)
        memory[offset] = 1;
}

static double time_fresh_memfd(void)
{
    uint64_t start = now_ns();
    int fd = memfd_create("fresh", MFD_CLOEXEC);

    MUST(fd >= 0 && ftruncate(fd, NODE_SIZE) == 0);
    char *memory = mmap(NULL, NODE_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    MUST(memory != MAP_FAILED);
    write_every_page(memory);
    uint64_t ns = now_ns() - start;
    munmap(memory, NODE_SIZE);
    close(fd);
    return (double)ns;
}

static double time_first_use(const struct contender *contender, int device)
{
    uint64_t start = now_ns();
    void *memory = contender->alloc(contender, NODE_SIZE);

    if (device == GPUPOOL_HOST)
        write_every_page(memory);
    uint64_t ns = now_ns() - start;
    contender->free(contender, memory);
    if (contender->pool)
        BENCH_OK(gpupool_trim(contender->pool));
    return (double)ns;
}

static void lease(const struct bench_args *args)
{
    bool on_host = args->device == GPUPOOL_HOST;
    struct daemon *daemon = patient_daemon(args->device);
    struct contender ours = contender_gpupool(args->device, NULL);
    struct contender driver = on_host ? (struct contender){0} : contender_cuda_malloc(args->device);
    const char *peer = on_host ? "a fresh memfd" : "cudaMalloc";
    size_t n = args->quick ? QUICK_SAMPLES : SAMPLES;
    double idle[SAMPLES], fresh[SAMPLES], theirs[SAMPLES];

    double first = time_first_use(&ours, args->device);
    for (size_t i = 0; i < n; i++)
        idle[i] = time_first_use(&ours, args->device);
    if (daemon_stats(daemon, args->device).driver_allocations != 1)
        bench_fail("the idle node was not lent again");
    for (size_t i = 0; i < n; i++)
        theirs[i] = on_host ? time_fresh_memfd() : time_first_use(&driver, args->device);

    /* It keeps the daemon's CUDA context alive. */
    ours.alloc(&ours, NODE_SIZE);
    for (size_t i = 0; i < n; i++) {
        fresh[i] = time_first_use(&ours, args->device);
        daemon_release(daemon);
    }
    gpupool_disconnect(ours.pool);

    double peer_ns = bench_percentile(theirs, n, 0.5);
    report_us(on_host ? "lease an idle 2 MiB node, write every page" : "lease an idle 2 MiB node",
              bench_percentile(idle, n, 0.5), peer, peer_ns, on_host ? GOAL_TIMES_FASTER : GOAL_NONE, 5);
    report_us("the same with a new node", bench_percentile(fresh, n, 0.5), peer, peer_ns, GOAL_NONE, 0);
    if (!on_host)
        report_us("the daemon's first node, with its CUDA context", first, NULL, 0, GOAL_NONE, 0);
}
BENCHMARK(lease, "lease", BENCH_HOST | BENCH_GPU, "the cold costs: an idle node, and a new one")
