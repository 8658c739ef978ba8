/*
 * A client for gpupoolctl to look at: cli-holder LABEL DEVICE [ACTION ARGUMENT]...
 * It takes the actions, prints "ready", and holds what they gave it until its standard input ends. Each line there is
 * one more ACTION ARGUMENT, after which it prints "ready" again.
 */
#include <gpupool/gpupool.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base.h"

enum {
    CELL_SIZE = 4096,
    CELLS = 4,
    CELLS_SENT = 3,
};

static gpupool *pool;
static int device;
static gpupool_bundle *opened; /* the last */

static void require(gpupool_status status)
{
    if (status != GPUPOOL_OK) {
        fprintf(stderr, "cli-holder: %s\n", gpupool_last_error());
        exit(EXIT_FAILURE);
    }
}

static void *allocate(const char *bytes)
{
    void *memory;

    require(gpupool_alloc(pool, device, strtoull(bytes, NULL, 10), &memory));
    return memory;
}

static void hold_allocation(const char *bytes)
{
    allocate(bytes);
}

static void keep_empty_lease(const char *bytes)
{
    require(gpupool_free(pool, allocate(bytes)));
}

static void open_bundle(const char *name)
{
    require(gpupool_bundle_open(pool, name, NULL, &opened));
}

static void open_and_sleep(const char *name)
{
    open_bundle(name);
    require(gpupool_bundle_sleep(opened));
}

static void wake(const char *timeout_ms)
{
    require(gpupool_bundle_wake(opened, (int)strtol(timeout_ms, NULL, 10)));
}

static void sleep_again(const char *unused)
{
    (void)unused;
    require(gpupool_bundle_sleep(opened));
}

/* With the kinds of block that no safetensors file can give. */
static void publish_odd_bundle(const char *name)
{
    static const gpupool_block_spec specs[] = {
        {.tag = "records", .dtype = GPUPOOL_DTYPE_RAW, .ndim = 1, .shape = {2}, .element_size = 3},
        {.tag = "tied", .dtype = GPUPOOL_DTYPE_U8, .ndim = 1, .shape = {6}, .alias_of = "records"},
        {.tag = "complex", .dtype = GPUPOOL_DTYPE_C128},
    };
    gpupool_bundle *bundle;

    require(gpupool_bundle_create(pool, name, device, specs, ARRAY_SIZE(specs), NULL, &bundle));
    require(gpupool_bundle_write(bundle, 0, 0, "abcdef", 6));
    require(gpupool_bundle_commit(bundle, NULL));
}

static void consume(const char *name)
{
    gpupool_consumer *consumer;

    require(gpupool_consumer_open(pool, name, NULL, &consumer));
}

static void produce(const char *name)
{
    gpupool_channel_options options = {.struct_size = sizeof(options), .min_consumers = 1};
    gpupool_producer *producer;
    gpupool_cell cell;

    require(gpupool_producer_open(pool, name, device, CELL_SIZE, CELLS, &options, &producer));
    for (int i = 0; i < CELLS_SENT; i++) {
        require(gpupool_acquire(producer, -1, &cell));
        require(gpupool_send(producer, &cell));
    }
}

static void ignore_signal(const char *number)
{
    signal((int)strtol(number, NULL, 10), SIG_IGN);
}

static const struct {
    const char *name;
    void (*take)(const char *argument);
} actions[] = {
    {"alloc", hold_allocation},
    {"alloc-and-free", keep_empty_lease},
    {"open", open_bundle},
    {"publish-odd", publish_odd_bundle},
    {"consume", consume},
    {"produce", produce},
    {"ignore", ignore_signal},
    {"open-and-sleep", open_and_sleep},
    {"wake", wake},
    {"sleep", sleep_again},
};

static void take_action(const char *name, const char *argument)
{
    size_t which = 0;

    while (which < ARRAY_SIZE(actions) && strcmp(actions[which].name, name) != 0)
        which++;
    if (which == ARRAY_SIZE(actions))
        exit(2);
    actions[which].take(argument);
}

int main(int argc, char **argv)
{
    if (argc < 3 || argc % 2 == 0)
        return 2;
    device = strcmp(argv[2], "host") == 0 ? GPUPOOL_HOST : (int)strtol(argv[2], NULL, 10);
    require(gpupool_connect(&(gpupool_options){.struct_size = sizeof(gpupool_options), .label = argv[1]}, &pool));
    for (int i = 3; i < argc; i += 2)
        take_action(argv[i], argv[i + 1]);
    for (char name[32], argument[256];; take_action(name, argument)) {
        puts("ready");
        fflush(stdout);
        if (scanf("%31s %255s", name, argument) != 2)
            break;
    }
    gpupool_disconnect(pool);
    return 0;
}
