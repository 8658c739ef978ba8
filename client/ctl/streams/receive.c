#include <gpupool/binding.h>
#include <stdlib.h>
#include <unistd.h>

#include "client/ctl/commands.h"
#include "client/ctl/output.h"
#include "client/ctl/streams/joining.h"
#include "client/ctl/streams/meter.h"
#include "client/ctl/streams/signals.h"
#include "client/ctl/streams/standard_io.h"
#include "client/ctl/streams/value.h"

#define DOWNLOAD_SIZE (8 * MIB)

struct receiving {
    const char *field; /* NULL for the cell's own array */
    uint64_t count;
    bool to_terminal, to_pipe;

    gpupool_consumer *consumer;
    char *buffer;   /* of DOWNLOAD_SIZE, from the first array on a GPU on */
    size_t largest; /* that the pipe has been enlarged for */
    struct meter meter;
};

static int write_bytes(struct receiving *receiving, const gpupool_field *field, struct error *err)
{
    int rc = receiving->to_terminal ? refuse_terminal_output(err) : 0;
    if (rc != 0)
        return rc;
    if (field->size > receiving->largest) {
        receiving->largest = field->size;
        pipe_enlarge(STDOUT_FILENO, field->size);
    }
    if (field->device == GPUPOOL_HOST)
        return output_write(field->data, field->size, err);

    if (!receiving->buffer)
        receiving->buffer = must(malloc(DOWNLOAD_SIZE));
    for (size_t at = 0; rc == 0 && at < field->size; at += DOWNLOAD_SIZE) {
        size_t size = min_u64(field->size - at, DOWNLOAD_SIZE);
        rc = library_result(gpupool_download(field->device, receiving->buffer, (char *)field->data + at, size), err);
        if (rc == 0)
            rc = output_write(receiving->buffer, size, err);
    }
    return rc;
}

static int write_line(const struct receiving *receiving, const gpupool_field *field, size_t *size, struct error *err)
{
    char *line;

    int rc = value_line(field, receiving->to_terminal, &line, size, err);
    if (rc != 0)
        return rc;
    rc = output_write(line, *size, err);
    free(line);
    return rc;
}

static int write_cell(struct receiving *receiving, const gpupool_cell *cell, struct error *err)
{
    gpupool_field field;

    int rc = library_result(receiving->field ? gpupool_field_find(cell, receiving->field, &field)
                                             : gpupool_cell_get_array(cell, &field),
                            err);
    if (rc == GPUPOOL_E_NOT_FOUND && !receiving->field)
        error_append(err, "; choose one with --field");
    if (rc != 0)
        return rc;

    size_t size = field.size;
    if (field.kind == GPUPOOL_FIELD_ARRAY || field.kind == GPUPOOL_FIELD_BYTES)
        rc = write_bytes(receiving, &field, err);
    else
        rc = write_line(receiving, &field, &size, err);
    if (rc == 0)
        meter_count(&receiving->meter, size);
    return rc;
}

static int await_cell(struct receiving *receiving, gpupool_cell *cell, struct error *err)
{
    int rc = signals_check(err);

    while (rc == 0) {
        gpupool_status status = gpupool_receive(receiving->consumer, LOOK_UP_MS, cell);
        if (status != GPUPOOL_E_TIMEOUT)
            return library_result(status, err);
        rc = output_check_reader(err);
    }
    return rc;
}

static int receive_cells(struct receiving *receiving, struct error *err)
{
    gpupool_cell cell;
    int rc = 0;

    while (rc == 0 && receiving->meter.frames < receiving->count) {
        rc = await_cell(receiving, &cell, err);
        if (rc != 0)
            return rc == GPUPOOL_E_CLOSED ? 0 : rc;
        rc = write_cell(receiving, &cell, err);
        /* What lies in a pipe is lost with its reader, so a queue's cell is done only once it has been read. */
        if (rc == 0 && cell.deliveries > 0 && receiving->to_pipe)
            rc = output_await_reader(err);
        if (rc == 0)
            rc = library_result(gpupool_release(receiving->consumer, &cell), err);
        else
            gpupool_requeue(receiving->consumer, &cell);
    }
    return rc;
}

static enum meter_style choose_style(const struct invocation *ctl, const struct receiving *receiving)
{
    if (option_given(ctl, "quiet"))
        return METER_SILENT;
    return receiving->to_terminal ? METER_LINES : METER_LIVE; /* the values would scroll over the rate */
}

static int run_receive(struct invocation *ctl, struct error *err)
{
    struct receiving receiving = {.field = option_value(ctl, "field"),
                                  .count = UINT64_MAX,
                                  .to_terminal = isatty(STDOUT_FILENO),
                                  .to_pipe = output_is_pipe()};
    gpupool_channel_options options;

    int rc = joining_read_options(ctl, &options, err);
    options.latest = option_given(ctl, "latest");
    if (rc == 0)
        rc = option_count(ctl, "count", UINT64_MAX, &receiving.count, err);
    if (rc == 0 && !receiving.field)
        rc = refuse_terminal_output(err);
    if (rc == 0)
        rc = output_check(err);
    /* Joining for no cell would start a producer that waits for a consumer, only to leave it alone. */
    if (rc != 0 || receiving.count == 0)
        return rc;

    rc = joining_connect(ctl, STDOUT_FILENO, err);
    if (rc == 0)
        rc = library_result(gpupool_consumer_open(ctl->pool, ctl->args[0], &options, &receiving.consumer), err);
    if (rc == 0) {
        meter_start(&receiving.meter, "received from", ctl->args[0], choose_style(ctl, &receiving));
        rc = receive_cells(&receiving, err);
        meter_stop(&receiving.meter, rc == 0);
    }
    signals_release();
    /* After a failure, disconnecting does the closing. That requeues a cell that is still held. */
    if (rc == 0)
        gpupool_consumer_close(receiving.consumer);
    free(receiving.buffer);
    return rc;
}

const struct command receive_command = {
    .name = "receive",
    .arguments = "NAME",
    .min_args = 1,
    .max_args = 1,
    .summary = "write a channel's frames to standard output",
    .details = "Writes the array of each cell to standard output, until the stream ends. If a\n"
               "producer aborts the stream, it writes what was sent, and fails with the reason.\n"
               "\n"
               "  gpupoolctl receive camera |\n"
               "      ffplay -f rawvideo -pixel_format rgb24 -video_size 1280x720 -\n",
    .options =
        {
            {"latest", NULL, "skip to the newest frame, and hold no producer back"},
            {"count", "N", "stop after this many frames"},
            {"field", "NAME", "write this field of a record; text and numbers as lines"},
            OPTIONS_OF_JOINING,
        },
    .run = run_receive,
};
