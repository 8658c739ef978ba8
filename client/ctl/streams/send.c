#include <gpupool/binding.h>
#include <gpupool/record.h>
#include <inttypes.h>
#include <poll.h>
#include <unistd.h>

#include "client/ctl/commands.h"
#include "client/ctl/output.h"
#include "client/ctl/streams/frame_format.h"
#include "client/ctl/streams/joining.h"
#include "client/ctl/streams/meter.h"
#include "client/ctl/streams/signals.h"
#include "client/ctl/streams/standard_io.h"
#include "client/ctl/streams/uploader.h"
#include "client/lib/channel/producer_wait.h"

enum {
    DEFAULT_CELLS = 4,
    PAUSE_MS = 10,
};

/* What to do with a frame of a broadcast that has no consumer. */
enum when_alone {
    ALONE_FAIL,
    ALONE_PAUSE,
    ALONE_SEND,
};

struct sending {
    const char *name;
    struct frame_format frame;
    uint64_t cells;
    gpupool_channel_options options;
    enum when_alone when_alone;
    bool leaves_open;
    int device;

    gpupool_producer *producer;
    struct uploader uploader;
    struct meter meter;
};

static int read_options(const struct invocation *ctl, struct sending *sending, struct error *err)
{
    const char *shape = option_value(ctl, "shape"), *dtype = option_value(ctl, "dtype");
    bool waits = !option_given(ctl, "no-wait");
    uint64_t consumers = 1;

    if (!shape)
        return usage_error(err, "send needs --shape, such as 720,1280,3, to know where a frame ends");
    if (!waits && (option_given(ctl, "consumers") || option_given(ctl, "pause")))
        return usage_error(err, "--no-wait goes with neither --consumers nor --pause");
    int rc = joining_read_options(ctl, &sending->options, err);
    if (rc == 0)
        rc = frame_format_parse(shape, dtype ? dtype : "uint8", &sending->frame, err);
    if (rc == 0)
        rc = option_count(ctl, "cells", GPUPOOL_MAX_CELLS, &sending->cells, err);
    if (rc == 0)
        rc = option_count(ctl, "consumers", GPUPOOL_MAX_CONSUMERS, &consumers, err);
    if (rc != 0)
        return rc;
    if (sending->cells == 0)
        return usage_error(err, "--cells must be at least 1");
    if (consumers == 0)
        return usage_error(err, "--consumers must be at least 1; give --no-wait to send without any");

    sending->options.min_consumers = waits ? (unsigned)consumers : 0;
    sending->options.delivery = option_given(ctl, "queue") ? GPUPOOL_DELIVERY_QUEUE : GPUPOOL_DELIVERY_DEFAULT;
    sending->when_alone = !waits ? ALONE_SEND : option_given(ctl, "pause") ? ALONE_PAUSE : ALONE_FAIL;
    sending->leaves_open = option_given(ctl, "leave-open");
    return 0;
}

/* ---- Consumers ---- */

/* From the board, since a listing would ask the daemon at every frame, and keep_consumers leaves out `latest` ones. */
static unsigned count_consumers(const struct sending *sending)
{
    return count_ports(producer_members(sending->producer));
}

static void note_waiting(const struct sending *sending, unsigned consumers)
{
    if (consumers == 1)
        meter_note(&sending->meter, "waiting for a consumer of %s", sending->name);
    else
        meter_note(&sending->meter, "waiting for %u consumers of %s", consumers, sending->name);
}

/* Says so if the wait is due to there being fewer than `consumers`. */
static int acquire(struct sending *sending, unsigned consumers, gpupool_cell *cell, struct error *err)
{
    gpupool_status status;

    for (bool has_said = false; (status = gpupool_acquire(sending->producer, LOOK_UP_MS, cell)) == GPUPOOL_E_TIMEOUT;) {
        if (!has_said && count_consumers(sending) < consumers) {
            note_waiting(sending, consumers);
            has_said = true;
        }
    }
    return library_result(status, err);
}

/* Nothing is read until then, so that the consumers also learn of an input that fails at once. */
static int await_start(struct sending *sending, struct error *err)
{
    gpupool_cell cell;

    int rc = acquire(sending, sending->options.min_consumers, &cell, err);
    return rc != 0 ? rc : library_result(gpupool_discard(sending->producer, &cell), err);
}

/* This comes after the frame has been read: a consumer that leaves with the last frame has missed nothing. */
static int require_consumer(struct sending *sending, struct error *err)
{
    uint64_t sent = sending->meter.frames;
    int rc = 0;

    if (sending->when_alone == ALONE_SEND || sending->producer->cells.board.queue || count_consumers(sending) > 0)
        return 0;
    if (sending->when_alone == ALONE_FAIL)
        return error_set(err, GPUPOOL_E_CLOSED,
                         "the last consumer of channel '%s' has left, with %" PRIu64
                         " frame%s sent and more to come; --pause would wait for another, and --no-wait go on without",
                         sending->name, sent, plural(sent));
    note_waiting(sending, 1);
    while (count_consumers(sending) == 0 && (rc = signals_check(err)) == 0)
        poll(NULL, 0, PAUSE_MS);
    return rc;
}

/* ---- Frames ---- */

/* In these two, *size is how much of a frame the input had. If that is all of it, they have acquired the cell. */
static int read_into_cell(struct sending *sending, gpupool_cell *cell, size_t *size, struct error *err)
{
    size_t ahead = 0;
    char first;

    /* The end of the input needs no cell, and in a queue none may ever come back. */
    *size = 0;
    if (gpupool_acquire(sending->producer, 0, cell) != GPUPOOL_OK) {
        int rc = input_read(&first, 1, &ahead, err);
        if (rc != 0 || ahead == 0 || (rc = acquire(sending, 1, cell, err)) != 0)
            return rc;
        *(char *)cell->data = first;
    }
    int rc = input_read((char *)cell->data + ahead, sending->frame.size - ahead, size, err);
    *size += ahead;
    return rc;
}

static int read_into_buffer(struct sending *sending, gpupool_cell *cell, size_t *size, struct error *err)
{
    int rc = input_read(sending->uploader.buffers[0], sending->frame.size, size, err);

    return rc == 0 && *size == sending->frame.size ? acquire(sending, 1, cell, err) : rc;
}

static int send_cell(struct sending *sending, gpupool_cell *cell, struct error *err)
{
    const struct frame_format *frame = &sending->frame;

    int rc = library_result(gpupool_cell_set_array(cell, frame->dtype, frame->ndim, frame->shape), err);
    if (rc == 0)
        rc = require_consumer(sending, err);
    if (rc != 0)
        return rc;
    if (sending->device != GPUPOOL_HOST)
        return uploader_send(&sending->uploader, sending->producer, cell, err);
    return library_result(gpupool_send(sending->producer, cell), err);
}

static int send_frames(struct sending *sending, struct error *err)
{
    for (;;) {
        uint64_t sent = sending->meter.frames;
        gpupool_cell cell;
        size_t size;

        int rc = (sending->device == GPUPOOL_HOST ? read_into_cell : read_into_buffer)(sending, &cell, &size, err);
        if (rc != 0 || size == 0)
            return rc;
        if (size < sending->frame.size)
            return error_set(err, GPUPOOL_E_INVALID,
                             "the input ended %zu byte%s into a frame of %" PRIu64 " bytes, after %" PRIu64
                             " whole frame%s; check --shape and --dtype",
                             size, plural(size), sending->frame.size, sent, plural(sent));
        rc = send_cell(sending, &cell, err);
        if (rc != 0)
            return rc;
        meter_count(&sending->meter, size);
    }
}

/* ---- The end ---- */

static void abort_stream(struct invocation *ctl, struct sending *sending, struct error *err)
{
    char reason[sizeof(err->text) + 32];
    gpupool_status status;

    signals_check(err); /* a signal is the cause of whatever failed after it */
    snprintf(reason, sizeof(reason), "gpupoolctl send: %s", err->text);
    do {
        gpupool_cancel_interrupt(ctl->pool);
        status = gpupool_producer_abort(sending->producer, reason);
    } while (status == GPUPOOL_E_INTERRUPTED);
}

static int check_drops(struct sending *sending, struct error *err)
{
    const uint64_t *sequences;
    size_t count;

    int rc = library_result(gpupool_producer_dropped(sending->producer, &sequences, &count), err);
    if (rc != 0 || count == 0)
        return rc;
    return error_set(err, GPUPOOL_E_LIMIT,
                     "queue '%s' has dropped %zu frame%s that its consumers failed on %d times, such as frame %" PRIu64
                     ", counting from 0",
                     sending->name, count, plural(count), GPUPOOL_MAX_DELIVERIES, sequences[0]);
}

static int stream(struct invocation *ctl, struct sending *sending, struct error *err)
{
    struct error later;

    pipe_enlarge(STDIN_FILENO, sending->frame.size);
    meter_start(&sending->meter, "sent to", sending->name, option_given(ctl, "quiet") ? METER_SILENT : METER_LIVE);
    int rc = await_start(sending, err);
    if (rc == 0 && sending->device != GPUPOOL_HOST)
        rc = uploader_open(&sending->uploader, sending->device, sending->frame.size, err);
    if (rc == 0)
        rc = send_frames(sending, err);

    /* The whole frames go out whatever has happened since. */
    int flushed = uploader_flush(&sending->uploader, rc == 0 ? err : &later);
    if (rc == 0)
        rc = flushed;
    if (rc == 0 && !sending->leaves_open)
        rc = library_result(gpupool_producer_finish(sending->producer, -1), err);
    if (rc != 0 && !sending->leaves_open)
        abort_stream(ctl, sending, err);
    if (rc == 0)
        rc = check_drops(sending, err);
    meter_stop(&sending->meter, rc == 0);
    return rc;
}

static int run_send(struct invocation *ctl, struct error *err)
{
    struct sending sending = {.name = ctl->args[0], .cells = DEFAULT_CELLS, .device = GPUPOOL_HOST};
    const char *device = option_value(ctl, "device");

    int rc = read_options(ctl, &sending, err);
    if (rc == 0)
        rc = input_check(err);
    if (rc == 0 && device)
        rc = ctl_device_ordinal(ctl, device, &sending.device, err);
    if (rc == 0)
        rc = joining_connect(ctl, STDIN_FILENO, err);
    if (rc == 0)
        rc = library_result(gpupool_producer_open(ctl->pool, sending.name, sending.device, sending.frame.size,
                                                  (unsigned)sending.cells, &sending.options, &sending.producer),
                            err);
    if (rc == 0)
        rc = stream(ctl, &sending, err);
    signals_release();
    uploader_close(&sending.uploader);
    gpupool_producer_close(sending.producer);
    return rc;
}

const struct command send_command = {
    .name = "send",
    .arguments = "NAME",
    .min_args = 1,
    .max_args = 1,
    .summary = "send frames from standard input to a channel",
    .details = "Cuts standard input into frames, and sends each as a cell of the channel. It\n"
               "waits for a consumer first, and fails if the last one leaves before the end,\n"
               "unless the channel is a queue. The end of the input ends the stream. A partial\n"
               "last frame, any other failure or a signal aborts it, so that consumers fail too.\n"
               "\n"
               "  ffmpeg -i in.mp4 -f rawvideo -pix_fmt rgb24 - |\n"
               "      gpupoolctl send camera --shape 720,1280,3 --dtype uint8\n",
    .options =
        {
            {"shape", "SHAPE", "of a frame, as in NumPy: HEIGHT,WIDTH,3 for RGB; required"},
            {"dtype", "TYPE", "of an element, such as float32 or F32; default uint8"},
            {"device", "DEVICE", "where the cells are: host (default), cuda:N or a UUID"},
            {"cells", "N", "how many frames may be on their way; default 4"},
            {"queue", NULL, "give each frame to one consumer, and keep it until then"},
            {"consumers", "N", "start once this many have joined; default 1"},
            {"pause", NULL, "if the last consumer leaves, wait for another"},
            {"no-wait", NULL, "send whether or not there is a consumer"},
            {"leave-open", NULL, "neither end nor abort the stream: a successor goes on"},
            OPTIONS_OF_JOINING,
        },
    .run = run_send,
};
