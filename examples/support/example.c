#include "examples/support/example.h"

#include <err.h>
#include <limits.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

void die(const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    vwarnx(format, arguments);
    va_end(arguments);
    exit(EXIT_FAILURE);
}

void check(gpupool_status status)
{
    if (status != GPUPOOL_OK)
        die("%s: %s", gpupool_status_name(status), gpupool_last_error());
}

void *allocate(size_t size)
{
    void *memory = malloc(size);

    if (!memory)
        die("no memory for %zu bytes", size);
    return memory;
}

int device_argument(const char *text)
{
    if (strcasecmp(text, "host") == 0)
        return GPUPOOL_HOST;
    return (int)number_argument(strncasecmp(text, "cuda:", 5) == 0 ? text + 5 : text);
}

unsigned number_argument(const char *text)
{
    char *end;
    long number = strtol(text, &end, 10);

    if (end == text || *end || number < 0 || number > INT_MAX)
        errx(2, "\"%s\" is not a whole number from 0 to %d", text, INT_MAX);
    return (unsigned)number;
}
