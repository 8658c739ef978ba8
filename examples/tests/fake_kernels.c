/* The fake driver runs no GPU code. Linked into an example, this file gives it what kernels.cu does. */
#include <gpupool/gpupool.h>

#include "examples/kernels/kernels.h"
#include "tests/fakecuda/fakecuda.h"

#define PARAMETER(type, n) (*(type *)parameters[n])

static void fake_count_words(void **parameters)
{
    size_t size = PARAMETER(size_t, 1);
    const unsigned char *text = fakecuda_kernel_memory(PARAMETER(uint64_t, 0), size, 0);
    uint32_t *total = fakecuda_kernel_memory(PARAMETER(uint64_t, 3), sizeof(*total), 1), words;

    if (!text || !total)
        return;
    count_words(GPUPOOL_HOST, text, size, PARAMETER(unsigned char, 2), &words);
    *total += words;
}

static void fake_find_glare(void **parameters)
{
    size_t size = PARAMETER(size_t, 1);
    const unsigned char *pixels = fakecuda_kernel_memory(PARAMETER(uint64_t, 0), size, 0);
    uint32_t *least = fakecuda_kernel_memory(PARAMETER(uint64_t, 2), sizeof(*least), 1), index;

    if (!pixels || !least)
        return;
    find_glare(GPUPOOL_HOST, pixels, size, &index);
    if (index < *least)
        *least = index;
}

static void fake_weigh(void **parameters)
{
    size_t count = PARAMETER(size_t, 1);
    const uint32_t *weights = fakecuda_kernel_memory(PARAMETER(uint64_t, 0), count * sizeof(*weights), 0);
    uint32_t *total = fakecuda_kernel_memory(PARAMETER(uint64_t, 3), sizeof(*total), 1), sum;

    if (!weights || !total)
        return;
    weigh(GPUPOOL_HOST, weights, count, PARAMETER(uint32_t, 2), &sum);
    *total += sum;
}

__attribute__((constructor)) static void register_kernels(void)
{
    static const size_t count_words_sizes[] = {8, 8, 1, 8, 0}, find_glare_sizes[] = {8, 8, 8, 0},
                        weigh_sizes[] = {8, 8, 4, 8, 0};

    fakecuda_register_kernel("count_words", fake_count_words, count_words_sizes);
    fakecuda_register_kernel("find_glare", fake_find_glare, find_glare_sizes);
    fakecuda_register_kernel("weigh", fake_weigh, weigh_sizes);
}
