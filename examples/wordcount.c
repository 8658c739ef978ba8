/*
 * Counts the words on standard input, in a pipeline of three processes joined by two channels:
 *
 *     read --- text ---> count --- counts ---> sum
 *
 *     example-wordcount cuda:0 4 1048576 < book.txt
 */
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "examples/kernels/kernels.h"
#include "examples/support/device.h"
#include "examples/support/example.h"

struct pipeline {
    int device;
    unsigned cells;
    size_t cell_size;
    char text_channel[64];
    char counts_channel[64];
};

/* The stages start in any order, so a producer waits for its consumer. */
static const gpupool_channel_options options = {.struct_size = sizeof(options), .min_consumers = 1};

/* False at the end of the stream. */
static int next_cell(gpupool_consumer *consumer, gpupool_cell *cell)
{
    gpupool_status status = gpupool_receive(consumer, -1, cell);

    if (status != GPUPOOL_E_CLOSED)
        check(status);
    return status == GPUPOOL_OK;
}

static void read_stage(gpupool *pool, const struct pipeline *p)
{
    gpupool_producer *out;
    gpupool_cell cell;

    check(gpupool_producer_open(pool, p->text_channel, p->device, p->cell_size, p->cells, &options, &out));
    unsigned char *text = allocate(p->cell_size), before = ' ';
    for (size_t size; (size = fread(text, 1, p->cell_size, stdin)) > 0; before = text[size - 1]) {
        check(gpupool_acquire(out, -1, &cell));
        copy_to_device(p->device, cell.data, text, size);
        cell.size = size;
        cell.meta[0] = before; /* so that a word cut in two is counted once */
        check(gpupool_send(out, &cell));
    }
    if (ferror(stdin))
        die("cannot read the input: %m");
    free(text);
    check(gpupool_producer_finish(out, -1));
    gpupool_producer_close(out);
}

static void count_stage(gpupool *pool, const struct pipeline *p)
{
    gpupool_consumer *in;
    gpupool_producer *out;
    gpupool_cell text, count;

    check(gpupool_consumer_open(pool, p->text_channel, &options, &in));
    check(gpupool_producer_open(pool, p->counts_channel, p->device, sizeof(uint32_t), p->cells, &options, &out));
    while (next_cell(in, &text)) {
        check(gpupool_acquire(out, -1, &count));
        count_words(p->device, text.data, text.size, text.meta[0], count.data);
        /* Neither waits for the kernel: both take effect when it has finished. */
        check(gpupool_release_async(in, &text, NULL));
        check(gpupool_send_async(out, &count, NULL));
    }
    check(gpupool_producer_finish(out, -1));
    gpupool_producer_close(out);
    gpupool_consumer_close(in);
}

static void sum_stage(gpupool *pool, const struct pipeline *p)
{
    gpupool_consumer *in;
    gpupool_cell count;
    uint64_t total = 0;

    check(gpupool_consumer_open(pool, p->counts_channel, &options, &in));
    while (next_cell(in, &count)) {
        uint32_t words;
        copy_from_device(count.device, &words, count.data, sizeof(words));
        total += words;
        check(gpupool_release(in, &count));
    }
    gpupool_consumer_close(in);
    printf("%" PRIu64 "\n", total);
}

static void start(void (*stage)(gpupool *, const struct pipeline *), const struct pipeline *p)
{
    pid_t parent = getpid(), child = fork();
    gpupool *pool;

    if (child < 0)
        die("cannot fork: %m");
    if (child > 0)
        return;
    /* A crash does not end a stream, since the stage might come back. Here none will, so all end with the parent. */
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent)
        exit(EXIT_FAILURE);
    check(gpupool_connect(NULL, &pool));
    stage(pool, p);
    gpupool_disconnect(pool);
    exit(EXIT_SUCCESS);
}

int main(int argc, char **argv)
{
    if (argc < 2 || argc > 4 || argv[1][0] == '-') {
        fputs("usage: example-wordcount host|cuda:N [CELLS [BYTES_PER_CELL]] < FILE\n", stderr);
        return 2;
    }
    struct pipeline p = {
        .device = device_argument(argv[1]),
        .cells = argc > 2 ? number_argument(argv[2]) : 4,
        .cell_size = argc > 3 ? number_argument(argv[3]) : 1 << 20,
    };
    snprintf(p.text_channel, sizeof(p.text_channel), "wordcount-%d-text", getpid());
    snprintf(p.counts_channel, sizeof(p.counts_channel), "wordcount-%d-counts", getpid());

    start(read_stage, &p);
    start(count_stage, &p);
    start(sum_stage, &p);
    for (int status; wait(&status) > 0;) {
        if (WIFSIGNALED(status))
            die("a stage was ended by signal %d", WTERMSIG(status));
        if (status != 0)
            return EXIT_FAILURE;
    }
    return EXIT_SUCCESS;
}
