/* Starting the driver, and the GPUs that this process sees. */
#ifndef FAKECUDA_DEVICE_H
#define FAKECUDA_DEVICE_H

#include <stdbool.h>

#include "tests/fakecuda/fakecuda.h"

extern const char *const gpu_names[FAKECUDA_GPUS], *const gpu_uuids[FAKECUDA_GPUS];

int gpu_of_ordinal(int ordinal);         /* -1 if there is none */
int ordinal_of_gpu(int gpu);             /* -1 if it is hidden */
bool gpus_are_peers(int gpu, int other); /* a GPU is not its own peer */

#endif
