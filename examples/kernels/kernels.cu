#include <stddef.h>

#include "word.h"

/* *words must be 0 beforehand. */
extern "C" __global__ void count_words(const unsigned char *text, size_t size, unsigned char before, unsigned *words)
{
    unsigned mine = 0;

    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < size; i += gridDim.x * blockDim.x)
        mine += starts_word(i > 0 ? text[i - 1] : before, text[i]);
    if (mine > 0)
        atomicAdd(words, mine);
}

/* *index must be all ones beforehand. */
extern "C" __global__ void find_glare(const unsigned char *pixels, size_t size, unsigned *index)
{
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < size; i += gridDim.x * blockDim.x) {
        if (pixels[i] == 255) {
            atomicMin(index, (unsigned)i);
            return;
        }
    }
}

/* *sum must be 0 beforehand. */
extern "C" __global__ void weigh(const unsigned *weights, size_t count, unsigned input, unsigned *sum)
{
    unsigned mine = 0;

    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
        mine += weights[i] * (input + (unsigned)i);
    atomicAdd(sum, mine);
}
