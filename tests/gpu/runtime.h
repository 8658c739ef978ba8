/* Runs runtime_open.c on an IPC handle. */
#pragma once

#include "tests/support/process.h"

/* `handle` is 64 bytes. Skips the test if the build found no CUDA runtime. */
struct program_result runtime_open(const void *handle, uint64_t offset, uint64_t size, unsigned char value);
