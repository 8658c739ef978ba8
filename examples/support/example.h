/* What the examples share: giving up on an error, and reading arguments. */
#pragma once

#include <gpupool/gpupool.h>

__attribute__((noreturn, format(printf, 1, 2))) void die(const char *format, ...);

/* Ends the program, with the library's sentence, unless the call succeeded. */
void check(gpupool_status status);

void *allocate(size_t size);

/* "host", "cuda:N" or "N". */
int device_argument(const char *text);

unsigned number_argument(const char *text);
