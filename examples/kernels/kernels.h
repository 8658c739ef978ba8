/* The examples' computations: a CUDA kernel on a GPU, queued on the default stream, and plain C on host memory. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define NOWHERE UINT32_MAX

/* The text and the result are both on `device`. `before` is the byte that precedes the text. */
void count_words(int device, const unsigned char *text, size_t size, unsigned char before, uint32_t *words);

/* The index of the first pixel that is 255, or NOWHERE. The pixels and the result are both on `device`. */
void find_glare(int device, const unsigned char *pixels, size_t size, uint32_t *index);

/* The sum of weights[i] * (input + i), modulo 2^32. The weights and the result are both on `device`. */
void weigh(int device, const uint32_t *weights, size_t count, uint32_t input, uint32_t *sum);
