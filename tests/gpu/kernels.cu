// The kernels behind kernels.h. Each has a stand-in in kernels.c.
#include <stddef.h>
#include <stdint.h>

static __device__ uint64_t now_ns()
{
    uint64_t ns;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(ns));
    return ns;
}

static __device__ uint64_t deadline_after(unsigned ms)
{
    return now_ns() + ms * UINT64_C(1000000);
}

static __device__ void dawdle(unsigned ms)
{
    for (uint64_t deadline = deadline_after(ms); now_ns() < deadline;)
        continue;
}

extern "C" __global__ void fill(unsigned char *to, size_t size, unsigned char value, unsigned delay_ms)
{
    dawdle(delay_ms);
    for (size_t i = threadIdx.x; i < size; i += blockDim.x)
        to[i] = value;
}

extern "C" __global__ void add(unsigned char *to, const unsigned char *from, size_t size, unsigned char addend,
                               unsigned delay_ms)
{
    dawdle(delay_ms);
    for (size_t i = threadIdx.x; i < size; i += blockDim.x)
        to[i] = from[i] + addend;
}

extern "C" __global__ void count(volatile uint64_t *word, unsigned duration_ms)
{
    for (uint64_t deadline = deadline_after(duration_ms), n = *word; now_ns() < deadline;) {
        *word = ++n;
        __threadfence_system();
    }
}
