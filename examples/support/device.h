/*
 * Stands in for cudaMemcpy and <<< >>>, so that one binary runs with and without a GPU. In your own program, use the
 * CUDA runtime on gpupool's pointers as on any others. All work goes to the default stream; errors end the program.
 */
#pragma once

#include <stddef.h>

/* `device` is a CUDA ordinal or GPUPOOL_HOST. */
void copy_to_device(int device, void *to, const void *from, size_t size);
void copy_from_device(int device, void *to, const void *from, size_t size);

/* Queues a kernel of the image. Its grid has a fixed size, so it must stride over its work. */
void launch(int gpu, const void *image, const char *kernel, void **parameters);

void set_on_gpu(int gpu, void *to, unsigned char value, size_t size);
