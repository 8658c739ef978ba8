/* Addresses that stay reserved while their memory goes and other memory comes, as when bundles take turns. */
#include "tests/contract/contract.h"

enum {
    PART = 64 << 10 /* what the kernels touch, since they run in one block of threads */
};

static CUresult vmm_leave_addresses(struct item *item)
{
    TRY(vmm_unmap_only(item));
    return vmm_release(item);
}

static CUresult create_mapped(struct item *item)
{
    TRY(vmm_create_full(item));
    close(item->fd);
    item->fd = -1;
    return CUDA_SUCCESS;
}

/* Maps new memory of another process's at the item's address, with the next value in every byte. */
static void map_successor(struct item *item)
{
    struct peer exporter = peer_start(NULL);

    exporter.item.value = item->value + 1;
    CU_MUST(peer_do(&exporter, vmm_create_full));
    item_hand_over(item, &exporter.item);
    CU_MUST(vmm_open_in_place(item));
    close(item->fd);
}

CLAUSE(other_memory_can_be_mapped_at_the_address_of_an_unmapped_reservation)
{
    CU_MUST(create_mapped(item));
    CU_MUST(vmm_leave_addresses(item));
    map_successor(item);
    CU_MUST(memory_check(item));
    CU_MUST(vmm_unmap(item));
}

CLAUSE(a_graph_and_a_kernel_read_the_memory_that_is_mapped_at_an_address_when_they_run)
{
    void *stream = device_stream_create(0, DEVICE_STREAM_NON_BLOCKING);
    struct item results = ITEM_INIT;

    kernels_load();
    CU_MUST(ipc_create(&results));
    CU_MUST(create_mapped(item));
    CU_MUST(vmm_release(item));
    char *by_graph = (char *)results.address, *by_graphs_copy = by_graph + PART, *by_kernel = by_graphs_copy + PART;
    device_capture_begin(0, stream);
    CU_MUST(kernel_add((CUdeviceptr)by_graph, item->address, PART, 1, 0, stream));
    device_copy_async(0, by_graphs_copy, (void *)item->address, PART, stream);
    void *graph = graph_of_capture(stream);

    item->access = CU_MEM_ACCESS_FLAGS_PROT_READ;
    for (int round = 0; round < 3; round++) {
        if (round > 0)
            map_successor(item);
        device_graph_launch(0, graph, stream);
        CU_MUST(kernel_add((CUdeviceptr)by_kernel, item->address, PART, 2, 0, stream));
        device_stream_sync(0, stream);
        assert_true(device_is_filled(0, by_graphs_copy, item->value, PART));
        assert_true(device_is_filled(0, by_graph, item->value + 1, PART));
        assert_true(device_is_filled(0, by_kernel, item->value + 2, PART));
        CU_MUST(vmm_unmap_only(item));
    }
    device_graph_destroy(0, graph);
    CU_MUST(vmm_free_addresses(item));
    CU_MUST(ipc_free(&results));
}

/* A gate belongs to the process that takes these two steps. */
static struct device_gate *upload_gate;
static void *upload_stream;

static CUresult upload_behind_gate(struct item *item)
{
    void *bytes = NULL;

    TRY(CU(cuMemHostAlloc)(&bytes, item->size, 0));
    memset(bytes, item->value, item->size);
    upload_stream = device_stream_create(0, DEVICE_STREAM_NON_BLOCKING);
    TRY(CU(cuMemcpyHtoDAsync)(item->address, bytes, PART, upload_stream));
    upload_gate = device_gate_close(0, upload_stream);
    return CU(cuMemcpyHtoDAsync)(item->address + PART, bytes, item->size - PART, upload_stream);
}

static CUresult finish_upload(struct item *item)
{
    (void)item;
    device_gate_open(upload_gate);
    return CU(cuStreamSynchronize)(upload_stream);
}

CLAUSE(memory_can_be_mapped_while_another_process_is_copying_into_it)
{
    struct peer copier = exporter_start(vmm_create_full, BLOCK_SIZE, item);

    copier.item.value = ++item->value;
    CU_MUST(peer_do(&copier, upload_behind_gate));
    item->access = CU_MEM_ACCESS_FLAGS_PROT_READ;
    CU_MUST(vmm_open(item));
    close(item->fd);
    copier.item.fd = -1;
    CU_MUST(peer_do(&copier, finish_upload));
    CU_MUST(memory_check(item));
    CU_MUST(vmm_unmap(item));
}

/* A peer with addresses whose memory has gone. */
static struct peer peer_without_memory(void)
{
    struct peer peer = peer_start(NULL);

    CU_MUST(peer_do(&peer, create_mapped));
    CU_MUST(peer_do(&peer, vmm_leave_addresses));
    return peer;
}

static CUresult read_by_kernel(struct item *item)
{
    struct item result = ITEM_INIT;

    kernels_load();
    CU_MUST(ipc_create(&result));
    CU_MUST(kernel_add(result.address, item->address, PART, 0, 0, NULL));
    return CU(cuStreamSynchronize)(NULL);
}

CLAUSE(a_kernel_that_reads_an_unmapped_reservation_leaves_a_sticky_error)
{
    struct peer peer = peer_without_memory();

    assert_cuda(peer_do(&peer, read_by_kernel), CUDA_ERROR_ILLEGAL_ADDRESS);
    assert_cuda(peer_do(&peer, ipc_create), CUDA_ERROR_ILLEGAL_ADDRESS);
}

static CUresult copy_within(struct item *item)
{
    return CU(cuMemcpyDtoDAsync)(item->address, item->address + PART, PART, NULL);
}

FAKE_TEST(the_fake_refuses_copies_and_memsets_on_an_unmapped_reservation)
{
    step_fn *const accesses[] = {memory_fill, memory_upload, memory_check, copy_within};
    struct peer peer = peer_without_memory();

    for (size_t i = 0; i < ARRAY_SIZE(accesses); i++)
        assert_cuda(peer_do(&peer, accesses[i]), CUDA_ERROR_INVALID_VALUE);
}

enum work {
    WORK_KERNEL,
    WORK_MEMSET,
    WORK_COPY,
    WORKS
};

/* The item's `figure` says which work. */
static void queue_work(const struct item *item, void *stream)
{
    if (item->figure == WORK_KERNEL)
        CU_MUST(kernel_fill(item->address, PART, 0, 0, stream));
    else if (item->figure == WORK_MEMSET)
        device_fill_async(0, (void *)item->address, 0, PART, stream);
    else
        device_copy_async(0, (void *)item->address, (char *)item->address + PART, PART, stream);
}

static CUresult unmap_under_work(struct item *item)
{
    CU_MUST(create_mapped(item));
    kernels_load();
    queue_work(item, NULL);
    CU_MUST(vmm_leave_addresses(item));
    return CU(cuCtxSynchronize)();
}

FAKE_TEST(the_fake_faults_work_that_was_queued_before_an_unmap)
{
    for (enum work work = 0; work < WORKS; work++) {
        struct peer peer = peer_start(NULL);

        peer.item.figure = work;
        assert_cuda(peer_do(&peer, unmap_under_work), CUDA_ERROR_ILLEGAL_ADDRESS);
        assert_misuse("queued work still uses");
    }
}

static CUresult replay_between_mappings(struct item *item)
{
    void *stream = device_stream_create(0, DEVICE_STREAM_NON_BLOCKING);

    CU_MUST(create_mapped(item));
    kernels_load();
    device_capture_begin(0, stream);
    queue_work(item, stream);
    void *graph = device_capture_end(0, stream);
    CU_MUST(vmm_unmap_only(item));
    device_graph_launch(0, graph, stream);
    CU_MUST(CU(cuMemMap)(item->address, item->size, 0, item->vmm, 0));
    CU_MUST(vmm_set_access(item));
    return CU(cuCtxSynchronize)();
}

FAKE_TEST(the_fake_faults_a_replay_on_unmapped_addresses_even_if_they_are_mapped_before_the_wait)
{
    for (enum work work = 0; work < WORKS; work++) {
        struct peer peer = peer_start(NULL);

        peer.item.figure = work;
        assert_cuda(peer_do(&peer, replay_between_mappings), CUDA_ERROR_ILLEGAL_ADDRESS);
    }
}
