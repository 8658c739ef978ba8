/*
 * Sends records through a channel: an image, its boxes, a number and a text in each cell.
 *
 *     example-records receive & example-records send cuda:0
 */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "examples/support/device.h"
#include "examples/support/example.h"

static void send(gpupool *pool, int device)
{
    static const unsigned char pixels[48][64][3];
    static const float found[2][4] = {{10, 20, 30, 40}, {50, 60, 70, 80}};
    gpupool_channel_options options = {.struct_size = sizeof(options), .min_consumers = 1};
    gpupool_producer *producer;

    /* Only the arrays lie in the cell, each at a multiple of GPUPOOL_FIELD_ALIGNMENT. */
    size_t cell_size = sizeof(pixels) + GPUPOOL_FIELD_ALIGNMENT + sizeof(found);
    check(gpupool_producer_open(pool, "detections", device, cell_size, 2, &options, &producer));

    for (unsigned frame = 0; frame < 3; frame++) {
        unsigned n_boxes = frame; /* a shape may change from cell to cell */
        gpupool_cell cell;
        void *image, *boxes;

        check(gpupool_acquire(producer, -1, &cell));
        check(gpupool_field_add_array(&cell, "image", GPUPOOL_DTYPE_U8, 3, (uint64_t[]){48, 64, 3}, &image));
        check(gpupool_field_add_array(&cell, "boxes", GPUPOOL_DTYPE_F32, 2, (uint64_t[]){n_boxes, 4}, &boxes));
        copy_to_device(device, image, pixels, sizeof(pixels));
        copy_to_device(device, boxes, found, n_boxes * sizeof(found[0]));
        check(gpupool_field_set_int(&cell, "id", frame));
        check(gpupool_field_set_text(&cell, "camera", "gate"));
        check(gpupool_send(producer, &cell));
    }
    check(gpupool_producer_finish(producer, -1));
    gpupool_producer_close(producer);
}

static void print_record(const gpupool_cell *cell)
{
    gpupool_field boxes;
    const char *camera;
    int64_t id;

    /* Values are in host memory, whatever the cell's device. */
    check(gpupool_field_get_int(cell, "id", &id));
    check(gpupool_field_get_text(cell, "camera", &camera));
    check(gpupool_field_find(cell, "boxes", &boxes));
    if (boxes.dtype != GPUPOOL_DTYPE_F32 || boxes.ndim != 2 || boxes.shape[1] != 4)
        die("the boxes are not rows of four floats");

    printf("%" PRId64 " %s:", id, camera);
    for (uint64_t row = 0; row < boxes.shape[0]; row++) {
        float box[4];

        copy_from_device(boxes.device, box, (const float *)boxes.data + 4 * row, sizeof(box));
        printf(" (%g %g %g %g)", box[0], box[1], box[2], box[3]);
    }
    putchar('\n');
}

static void receive(gpupool *pool)
{
    gpupool_consumer *consumer;
    gpupool_status status;
    gpupool_cell cell;

    check(gpupool_consumer_open(pool, "detections", NULL, &consumer));
    while ((status = gpupool_receive(consumer, -1, &cell)) != GPUPOOL_E_CLOSED) {
        check(status); /* after an abort, this prints the producer's reason */
        print_record(&cell);
        check(gpupool_release(consumer, &cell));
    }
    gpupool_consumer_close(consumer);
}

int main(int argc, char **argv)
{
    int sends = argc == 3 && strcmp(argv[1], "send") == 0;
    gpupool *pool;

    if (!sends && !(argc == 2 && strcmp(argv[1], "receive") == 0)) {
        fputs("usage: example-records send host|cuda:N\n       example-records receive\n", stderr);
        return 2;
    }
    check(gpupool_connect(NULL, &pool));
    if (sends)
        send(pool, device_argument(argv[2]));
    else
        receive(pool);
    gpupool_disconnect(pool);
    return 0;
}
