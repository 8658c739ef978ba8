/*
 * 4K frames from one process's GPU memory to another's. The producer draws each frame and the consumer reads all of it.
 * The peer is the best that can be done through host memory: pinned cells, asynchronous copies, and the same overlap.
 */
#include "tests/bench/transport.h"

enum {
    CELLS = 4
};

struct film {
    int device;
    bool through_host;
    unsigned frames;
};

/* One side's way to the GPU. */
struct stage {
    gpupool *pool;
    void *stream;
    void *frame; /* its own, for the copy through the host */
};

static struct stage stage_open(const struct film *film)
{
    struct stage stage = {.stream = device_stream_create(film->device, DEVICE_STREAM_NON_BLOCKING)};

    device_make_current(film->device);
    BENCH_OK(gpupool_connect(NULL, &stage.pool));
    BENCH_OK(gpupool_alloc(stage.pool, film->device, FRAME_4K, &stage.frame));
    return stage;
}

static void stage_close(const struct film *film, struct stage *stage)
{
    device_stream_destroy(film->device, stage->stream);
    gpupool_disconnect(stage->pool);
}

/* Both of the driver's calls take two addresses, a size and a stream. */
static void copy_frame(const char *call, void *to, const void *from, void *stream)
{
    int (*copy)(void *, const void *, size_t, void *) = device_driver_symbol(call);

    if (copy(to, from, FRAME_4K, stream) != 0)
        bench_fail("%s failed", call);
}

ROLE(camera)
{
    gpupool_producer *producer;
    gpupool_cell cell;
    struct film film;

    RECEIVE(parent, film);
    struct stage stage = stage_open(&film);
    BENCH_OK(gpupool_producer_open(stage.pool, "film", film.through_host ? GPUPOOL_HOST : film.device, FRAME_4K, CELLS,
                                   CHANNEL_OPTIONS(.pinned = film.through_host), &producer));
    for (unsigned frame = 1; frame <= film.frames; frame++) {
        BENCH_OK(gpupool_acquire(producer, PATIENCE_MS, &cell));
        device_fill_async(film.device, film.through_host ? stage.frame : cell.data, (unsigned char)frame, FRAME_4K,
                          stage.stream);
        if (film.through_host)
            copy_frame("cuMemcpyDtoHAsync_v2", cell.data, stage.frame, stage.stream);
        BENCH_OK(gpupool_send_async(producer, &cell, stage.stream));
    }
    BENCH_OK(gpupool_producer_finish(producer, PATIENCE_MS));
    stage_close(&film, &stage);
}

/* The clock starts with the second lap of the cells, when everything has been mapped and touched. */
static double frames_per_second(struct film film)
{
    struct stage stage = stage_open(&film);
    gpupool_consumer *consumer;
    gpupool_cell cell;
    uint64_t start = 0;
    void *result;

    BENCH_OK(gpupool_alloc(stage.pool, film.device, FRAME_4K, &result));
    BENCH_OK(gpupool_consumer_open(stage.pool, "film", CHANNEL_OPTIONS(.pinned = film.through_host), &consumer));
    struct child *camera = child_start("camera", NULL);
    SEND(camera, film);
    for (unsigned frame = 1; frame <= film.frames; frame++) {
        BENCH_OK(gpupool_receive(consumer, PATIENCE_MS, &cell));
        if (film.through_host)
            copy_frame("cuMemcpyHtoDAsync_v2", stage.frame, cell.data, stage.stream);
        device_copy_async(film.device, result, film.through_host ? stage.frame : cell.data, FRAME_4K, stage.stream);
        BENCH_OK(gpupool_release_async(consumer, &cell, stage.stream));
        if (frame == CELLS) {
            device_stream_sync(film.device, stage.stream);
            start = now_ns();
        }
    }
    device_stream_sync(film.device, stage.stream);
    double seconds = (double)(now_ns() - start) / NS_PER_S;

    if (!device_is_filled(film.device, result, (unsigned char)film.frames, FRAME_4K))
        bench_fail("the last frame is not what was drawn");
    child_finish(camera);
    stage_close(&film, &stage);
    return (film.frames - CELLS) / seconds;
}

static void run(const struct bench_args *args)
{
    unsigned frames = args->quick || device_is_fake() ? CELLS + 2 : 2000;

    daemon_start(NULL);
    double direct = frames_per_second((struct film){args->device, false, frames});
    double copied = frames_per_second((struct film){args->device, true, frames});
    bench_report((struct figure){"4K RGBA frames between processes", direct, "frames/s", "through pinned host memory",
                                 copied, GOAL_AT_LEAST, 1});
}

BENCHMARK(run, "channel-frames", BENCH_GPU, "4K frames a second, against a copy through host memory")
