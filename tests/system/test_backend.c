/* The back end's steps of mapping, used directly. */
#include "common/backend/backend.h"
#include "tests/support/harness.h"

static struct backing make_node(const struct backend *backend, struct gpu *gpu)
{
    struct backing node = {.view = {.gpu = gpu, .size = 2 * MIB}};
    struct error err;

    assert_ok(backend->create(&node, &err));
    while (node.filled < node.view.size)
        assert_ok(backend->fill(&node, &err));
    return node;
}

TEST_ON(ON_HOST | ON_VMM, memory_can_leave_and_return_at_the_same_address)
{
    const struct backend *backend = backend_of(test_device == GPUPOOL_HOST ? NODE_HOST : NODE_VMM);
    struct view view = {.size = 2 * MIB};
    struct error err;

    if (test_device != GPUPOOL_HOST)
        assert_ok(gpu_by_ordinal(test_device, &view.gpu, &err));
    struct backing nodes[] = {make_node(backend, view.gpu), make_node(backend, view.gpu)};
    assert_ok(backend->reserve(&view, &err));
    void *base = view.base;

    /* Each node comes twice, and has kept its bytes the second time. */
    for (unsigned char turn = 0; turn < 4; turn++) {
        const struct node_handle *handle = &nodes[turn % 2].handle;

        assert_ok(backend->map(&view, handle, 0, &err));
        assert_ok(backend->set_access(&view, handle, 0, &err));
        assert_filled(base, turn < 2 ? 0 : turn - 1, view.size);
        device_fill(test_device, base, turn + 1, view.size);
        backend->unmap(&view);
        assert_ptr_equal(view.base, base);
    }
    backend->unreserve(&view);
    for (size_t i = 0; i < ARRAY_SIZE(nodes); i++)
        while (!backend->destroy(&nodes[i], true))
            continue;
}
