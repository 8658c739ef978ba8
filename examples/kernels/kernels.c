#include "examples/kernels/kernels.h"

#include <gpupool/gpupool.h>
#include <string.h>

#include "examples/kernels/word.h"
#include "examples/support/device.h"

#ifdef KERNELS_FATBIN
__asm__(".pushsection .rodata\n.balign 16\nkernels_fatbin: .incbin \"" KERNELS_FATBIN "\"\n.popsection");
extern __attribute__((visibility("hidden"))) const char kernels_fatbin[];
#else
static const char *const kernels_fatbin = NULL;
#endif

void count_words(int device, const unsigned char *text, size_t size, unsigned char before, uint32_t *words)
{
    if (device != GPUPOOL_HOST) {
        set_on_gpu(device, words, 0, sizeof(*words));
        launch(device, kernels_fatbin, "count_words", (void *[]){&text, &size, &before, &words});
        return;
    }
    uint32_t n = 0;
    for (size_t i = 0; i < size; before = text[i++])
        n += starts_word(before, text[i]);
    *words = n;
}

void find_glare(int device, const unsigned char *pixels, size_t size, uint32_t *index)
{
    if (device != GPUPOOL_HOST) {
        set_on_gpu(device, index, 0xff, sizeof(*index));
        launch(device, kernels_fatbin, "find_glare", (void *[]){&pixels, &size, &index});
        return;
    }
    const unsigned char *found = memchr(pixels, 255, size);
    *index = found ? (uint32_t)(found - pixels) : NOWHERE;
}

void weigh(int device, const uint32_t *weights, size_t count, uint32_t input, uint32_t *sum)
{
    if (device != GPUPOOL_HOST) {
        set_on_gpu(device, sum, 0, sizeof(*sum));
        launch(device, kernels_fatbin, "weigh", (void *[]){&weights, &count, &input, &sum});
        return;
    }
    uint32_t total = 0;
    for (size_t i = 0; i < count; i++)
        total += weights[i] * (input + (uint32_t)i);
    *sum = total;
}
