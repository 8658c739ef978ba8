/*
 * A camera pipeline of 4K frames. Each stage is a process that may start, die and come back at any time:
 *
 *     example-camera source cuda:0      films a moving spot, until Ctrl-C ends the stream
 *     example-camera detector           finds the spot in every frame
 *     example-camera recorder out.gray  appends every frame to a file
 *     example-camera preview            shows the newest frame in a line of text, and holds nobody back
 *
 * The source films only while the detector and the recorder are both there.
 */
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "examples/kernels/kernels.h"
#include "examples/support/device.h"
#include "examples/support/example.h"

#define CHANNEL "camera"

enum {
    WIDTH = 3840,
    HEIGHT = 2160,
    FRAME_SIZE = WIDTH * HEIGHT, /* one byte of grey per pixel */
    SPOT = 64,                   /* pixels along a side */
    CELLS = 4,
    FRAME_MS = 33,
    PREVIEW_MS = 100,
};

/* Travels in each cell's metadata. */
struct frame {
    struct timespec taken;
    uint32_t width, height;
};

static gpupool *pool;

static void sleep_ms(long ms)
{
    nanosleep(&(struct timespec){.tv_nsec = ms * 1000000}, NULL);
}

static void draw(unsigned char *pixels, uint64_t number)
{
    size_t x = number * SPOT % WIDTH, y = (HEIGHT - SPOT) / 2;

    memset(pixels, 16, FRAME_SIZE);
    for (size_t row = y; row < y + SPOT; row++)
        memset(pixels + row * WIDTH + x, 255, SPOT);
}

static volatile sig_atomic_t stopping;

static void stop(int signal_number)
{
    (void)signal_number;
    stopping = 1;
    gpupool_interrupt(pool);
}

static void source(int device, uint64_t limit)
{
    gpupool_channel_options options = {.struct_size = sizeof(options), .keep_consumers = 2};
    unsigned char *sensor = device == GPUPOOL_HOST ? NULL : allocate(FRAME_SIZE);
    gpupool_producer *producer;
    gpupool_status status;
    gpupool_cell cell;
    uint64_t sent = 0;

    check(gpupool_producer_open(pool, CHANNEL, device, FRAME_SIZE, CELLS, &options, &producer));
    sigaction(SIGINT, &(struct sigaction){.sa_handler = stop}, NULL);
    sigaction(SIGTERM, &(struct sigaction){.sa_handler = stop}, NULL);
    for (; sent < limit && !stopping; sent++) {
        if ((status = gpupool_acquire(producer, -1, &cell)) == GPUPOOL_E_INTERRUPTED)
            break;
        check(status);
        draw(sensor ? sensor : cell.data, sent);
        if (sensor)
            copy_to_device(device, cell.data, sensor, FRAME_SIZE);

        struct frame frame = {.width = WIDTH, .height = HEIGHT};
        clock_gettime(CLOCK_MONOTONIC, &frame.taken);
        memcpy(cell.meta, &frame, sizeof(frame));
        check(gpupool_send_async(producer, &cell, NULL));
        sleep_ms(FRAME_MS);
    }
    signal(SIGINT, SIG_DFL);
    signal(SIGTERM, SIG_DFL);
    /* A signal that came between two waits interrupts the next. */
    while ((status = gpupool_producer_finish(producer, -1)) == GPUPOOL_E_INTERRUPTED)
        continue;
    check(status);
    gpupool_producer_close(producer);
    free(sensor);
    printf("sent %" PRIu64 " frames\n", sent);
}

/* A consumer's work on one frame. It adds its findings to the frame's line of output. */
typedef void stage_fn(const gpupool_cell *cell, const struct frame *frame, FILE *file);

static void detect(const gpupool_cell *cell, const struct frame *frame, FILE *file)
{
    uint32_t index;
    void *result;

    (void)file;
    check(gpupool_alloc(pool, cell->device, sizeof(index), &result));
    find_glare(cell->device, cell->data, cell->size, result);
    copy_from_device(cell->device, &index, result, sizeof(index));
    check(gpupool_free(pool, result));
    if (index == NOWHERE)
        printf("no spot");
    else
        printf("spot at %u %u", index % frame->width, index / frame->width);
}

static void record(const gpupool_cell *cell, const struct frame *frame, FILE *file)
{
    static unsigned char pixels[FRAME_SIZE];
    struct timespec now;

    copy_from_device(cell->device, pixels, cell->data, FRAME_SIZE);
    if (fwrite(pixels, FRAME_SIZE, 1, file) != 1 || fflush(file) != 0)
        die("cannot record: %m");
    clock_gettime(CLOCK_MONOTONIC, &now);
    printf("recorded after %ld ms",
           (now.tv_sec - frame->taken.tv_sec) * 1000 + (now.tv_nsec - frame->taken.tv_nsec) / 1000000);
}

static void preview(const gpupool_cell *cell, const struct frame *frame, FILE *file)
{
    unsigned char row[WIDTH];

    (void)file;
    copy_from_device(cell->device, row, (char *)cell->data + (size_t)frame->height / 2 * WIDTH, WIDTH);
    for (size_t x = 0; x < WIDTH; x += SPOT)
        putchar(row[x] == 255 ? '#' : '.');
    printf(" skipped %" PRIu64, cell->missed);
    sleep_ms(PREVIEW_MS); /* a slow screen */
}

static void consume(stage_fn *stage, int latest, FILE *file)
{
    gpupool_channel_options options = {.struct_size = sizeof(options), .latest = latest};
    gpupool_consumer *consumer;
    gpupool_status status;
    gpupool_cell cell;
    struct frame frame;

    check(gpupool_consumer_open(pool, CHANNEL, &options, &consumer));
    while ((status = gpupool_receive(consumer, -1, &cell)) != GPUPOOL_E_CLOSED) {
        check(status);
        memcpy(&frame, cell.meta, sizeof(frame));
        if (frame.width != WIDTH || frame.height != HEIGHT || cell.size != FRAME_SIZE)
            die("a frame of %u by %u pixels in %zu bytes is not from this camera", frame.width, frame.height,
                cell.size);
        printf("source %" PRIu64 " frame %" PRIu64 " ", cell.producer_id, cell.sequence);
        stage(&cell, &frame, file);
        putchar('\n');
        check(gpupool_release(consumer, &cell));
    }
    gpupool_consumer_close(consumer);
    puts("end of stream");
}

static void recorder(const char *path)
{
    FILE *file = fopen(path, "ae");

    if (!file)
        die("cannot open %s: %m", path);
    consume(record, 0, file);
    fclose(file);
}

static int is_stage(int argc, char **argv, const char *name, int least, int most)
{
    if (argc < 2 + least || argc > 2 + most || strcmp(argv[1], name) != 0)
        return 0;
    check(gpupool_connect(&(gpupool_options){.struct_size = sizeof(gpupool_options), .label = name}, &pool));
    return 1;
}

int main(int argc, char **argv)
{
    setvbuf(stdout, NULL, _IOLBF, 0);
    if (is_stage(argc, argv, "source", 1, 2))
        source(device_argument(argv[2]), argc > 3 ? number_argument(argv[3]) : UINT64_MAX);
    else if (is_stage(argc, argv, "detector", 0, 0))
        consume(detect, 0, NULL);
    else if (is_stage(argc, argv, "recorder", 1, 1))
        recorder(argv[2]);
    else if (is_stage(argc, argv, "preview", 0, 0))
        consume(preview, 1, NULL);
    else {
        fputs("usage: example-camera source host|cuda:N [FRAMES] | detector | recorder FILE | preview\n", stderr);
        return 2;
    }
    gpupool_disconnect(pool);
    return 0;
}
