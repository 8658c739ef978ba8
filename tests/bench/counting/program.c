/*
 * Frees and allocates among LIVE allocations, and prints the nanoseconds for each pair, and then how many allocations
 * cuMemGetInfo accounts for. It frees a batch at random before it allocates again, so that an address is no longer
 * in the processor's nearest caches when it comes back.
 */
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>

#include "tests/bench/bench.h"

enum {
    SIZE = 4096,
    BATCHES = 2, /* in the live allocations */
    DECIMAL = 10,
};

static void shuffle(CUdeviceptr *live, size_t count, uint64_t *random)
{
    for (size_t i = count - 1; i > 0; i--) {
        size_t other = bench_random(random) % (i + 1);
        CUdeviceptr kept = live[i];

        live[i] = live[other];
        live[other] = kept;
    }
}

int main(int argc, char **argv)
{
    if (argc != 3)
        return EXIT_FAILURE;
    size_t n_live = strtoul(argv[1], NULL, DECIMAL), n_pairs = strtoul(argv[2], NULL, DECIMAL);
    size_t batch = n_live / BATCHES, done = 0, free_bytes = 0, total = 0;
    CUdeviceptr *live = calloc(n_live, sizeof(*live));
    uint64_t random = 1, elapsed = 0;
    unsigned failed = !live;

    for (size_t i = 0; !failed && i < n_live; i++)
        failed |= cuMemAlloc(&live[i], SIZE);
    for (; !failed && done < n_pairs; done += batch) {
        shuffle(live, n_live, &random);
        uint64_t began = now_ns();
        for (size_t i = 0; i < batch; i++)
            failed |= cuMemFree(live[i]);
        for (size_t i = 0; i < batch; i++)
            failed |= cuMemAlloc(&live[i], SIZE);
        elapsed += now_ns() - began;
    }
    failed |= cuMemGetInfo(&free_bytes, &total);
    printf("%f %zu\n", (double)elapsed / (double)done, (total - free_bytes) / SIZE);
    free(live);
    return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
