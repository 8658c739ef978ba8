/* Each clause is one thing that gpupool assumes of the driver. Where the fake and hardware differ, the fake is wrong.
 */
#pragma once

#include "tests/contract/peer.h"
#include "tests/support/harness.h"

/* The body has an `item`, and starts with GPU 0's primary context current. */
#define CLAUSE(name) CLAUSE_ON(ON_GPU, name)
#define CLAUSE_ON(where, name)                                                                                         \
    static void clause_##name(struct item *item);                                                                      \
    TEST_ON(where, name)                                                                                               \
    {                                                                                                                  \
        struct item item = ITEM_INIT;                                                                                  \
        CU_MUST(context_start(&item));                                                                                 \
        clause_##name(&item);                                                                                          \
    }                                                                                                                  \
    static void clause_##name(struct item *item __attribute__((unused)))

#define assert_cuda(call, expected) assert_int_equal(call, expected)
#define assert_refused(call) assert_in_range(call, CUDA_ERROR_INVALID_VALUE, CUDA_ERROR_UNKNOWN)

#define FAKE_TEST(name) CLAUSE_ON(ON_FAKE, name)

/* Also forgives it, as the harness would otherwise fail the test. */
static inline void assert_misuse(const char *part)
{
    struct path path = scratch_path("fakecuda/misuse");
    char *text = file_read(path.chars);

    assert_contains(text, part);
    free(text);
    unlink(path.chars);
}

/* So large that a context, or whatever else the driver keeps, does not blur it in the GPU's free memory. */
#define NOTICEABLE_SIZE (2 * GIB)

static inline bool memory_is_charged(size_t free_before)
{
    return excess(free_before, device_free_memory(0)) > NOTICEABLE_SIZE * 3 / 4;
}

/* A peer that has made and filled a block of `size` bytes, whose handle is now in *item. */
static inline struct peer exporter_start(step_fn *create, size_t size, struct item *item)
{
    struct peer exporter = peer_start(NULL);

    exporter.item.size = size;
    CU_MUST(peer_do(&exporter, create));
    item_hand_over(item, &exporter.item);
    return exporter;
}

static inline void *look_up(const char *name, int version, cuuint64_t flags)
{
    void *call = NULL;

    CU_MUST(CU(cuGetProcAddress)(name, &call, version, flags, NULL));
    return call;
}

static inline void *graph_of_capture(void *stream)
{
    void *graph = device_capture_end(0, stream);

    assert_non_null(graph);
    return graph;
}
