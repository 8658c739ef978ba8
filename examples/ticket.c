/*
 * Passes a buffer to another process without a copy:
 *
 *     example-ticket receive "$(example-ticket send cuda:0 'Hello')"
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "examples/support/device.h"
#include "examples/support/example.h"

static void send(gpupool *pool, int device, const char *message)
{
    size_t size = strlen(message) + 1;
    void *buffer;

    check(gpupool_alloc(pool, device, size, &buffer));
    copy_to_device(device, buffer, message, size);

    /* The daemon holds the buffer until it is opened, for up to a minute, so this process need not wait. */
    gpupool_share_options options = {.struct_size = sizeof(options), .hold_ms = 60000};
    gpupool_ticket ticket;
    check(gpupool_share(pool, buffer, &options, &ticket));
    check(gpupool_free(pool, buffer));

    char text[GPUPOOL_TICKET_TEXT_SIZE];
    gpupool_ticket_format(&ticket, text);
    puts(text);
}

static void receive(gpupool *pool, const char *text)
{
    gpupool_ticket ticket;
    gpupool_range range;
    void *buffer;
    size_t size;

    check(gpupool_ticket_parse(text, &ticket));
    check(gpupool_open(pool, &ticket, &buffer, &size));
    check(gpupool_find(pool, buffer, &range)); /* to learn its device */

    char *message = allocate(size);
    copy_from_device(range.device, message, buffer, size);
    check(gpupool_free(pool, buffer));

    printf("%.*s\n", (int)strnlen(message, size), message);
    free(message);
}

int main(int argc, char **argv)
{
    int sends = argc == 4 && strcmp(argv[1], "send") == 0;
    gpupool *pool;

    if (!sends && !(argc == 3 && strcmp(argv[1], "receive") == 0)) {
        fputs("usage: example-ticket send host|cuda:N MESSAGE\n       example-ticket receive TICKET\n", stderr);
        return 2;
    }
    check(gpupool_connect(NULL, &pool));
    if (sends)
        send(pool, device_argument(argv[2]), argv[3]);
    else
        receive(pool, argv[2]);
    gpupool_disconnect(pool);
    return 0;
}
