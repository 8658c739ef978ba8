/* Copies to and from shared host memory, as bundles are loaded and spilled. */
#include <fcntl.h>
#include <sys/mman.h>

#include "common/proc.h"
#include "tests/contract/contract.h"

CLAUSE(a_shared_mapping_can_be_pinned_and_copied_both_ways)
{
    int fd = memfd_create("contract", MFD_CLOEXEC);

    MUST(fd >= 0 && ftruncate(fd, (off_t)item->size) == 0);
    void *host = mmap(NULL, item->size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    MUST(host != MAP_FAILED);
    CU_MUST(ipc_create(item));
    CU_MUST(CU(cuMemHostRegister)(host, item->size, CU_MEMHOSTREGISTER_PORTABLE));
    CU_MUST(CU(cuMemcpyDtoHAsync)(host, item->address, item->size, NULL));
    CU_MUST(CU(cuStreamSynchronize)(NULL));
    assert_true(device_is_filled(DEVICE_HOST, host, item->value, item->size));
    CU_MUST(CU(cuMemcpyHtoDAsync)(item->address, memset(host, ++item->value, item->size), item->size, NULL));
    CU_MUST(memory_check(item));
    CU_MUST(CU(cuMemHostUnregister)(host));
    CU_MUST(ipc_free(item));
}

CLAUSE(a_pageable_source_may_be_reused_as_soon_as_the_copy_is_queued)
{
    void *host = malloc(item->size);

    MUST(host);
    CU_MUST(ipc_create(item));
    CU_MUST(CU(cuMemcpyHtoDAsync)(item->address, memset(host, ++item->value, item->size), item->size, NULL));
    explicit_bzero(host, item->size);
    free(host);
    CU_MUST(memory_check(item));
    CU_MUST(ipc_free(item));
}

static void check_read_only_pin(const struct item *item)
{
    int fd = memfd_create("contract", MFD_CLOEXEC);

    MUST(fd >= 0 && ftruncate(fd, (off_t)item->size) == 0);
    void *host = mmap(NULL, item->size, PROT_READ, MAP_SHARED, fd, 0);
    MUST(host != MAP_FAILED);
    CUresult result = CU(cuMemHostRegister)(host, item->size, CU_MEMHOSTREGISTER_READ_ONLY);
    bool supported = gpu_attribute(CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED);
    assert_cuda(result, supported ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED);
    if (supported)
        CU_MUST(CU(cuMemHostUnregister)(host));
}

CLAUSE(a_read_only_mapping_can_be_pinned_exactly_if_the_gpu_says_so)
{
    check_read_only_pin(item);
}

enum {
    SLICES = 4
};

/* As the daemon maps a host node: shared, through a read-only descriptor. Slice n has n + 1 in every byte. */
static char *map_sealed_slices(size_t slice)
{
    int fd = memfd_create("contract", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    char *bytes = malloc(slice);

    MUST(fd >= 0 && bytes);
    for (int i = 0; i < SLICES; i++)
        MUST(write(fd, memset(bytes, i + 1, slice), slice) == (ssize_t)slice);
    free(bytes);
    MUST(fcntl(fd, F_ADD_SEALS, F_SEAL_WRITE | F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0);
    int read_only = proc_reopen(fd, O_RDONLY);
    char *host = mmap(NULL, SLICES * slice, PROT_READ, MAP_SHARED, read_only, 0);
    MUST(host != MAP_FAILED && close(read_only) == 0 && close(fd) == 0);
    return host;
}

CLAUSE(a_sealed_file_can_be_pinned_a_slice_at_a_time_while_earlier_slices_are_copied)
{
    if (!gpu_attribute(CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED))
        skip_because("the GPU cannot pin read-only memory");
    size_t slice = item->size / SLICES;
    char *host = map_sealed_slices(slice);
    void *stream = device_stream_create(0, DEVICE_STREAM_NON_BLOCKING);

    CU_MUST(ipc_create(item));
    for (size_t at = 0; at < item->size; at += slice) {
        CU_MUST(CU(cuMemHostRegister)(host + at, slice, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_READ_ONLY));
        CU_MUST(CU(cuMemcpyHtoDAsync)(item->address + at, host + at, slice, stream));
    }
    device_stream_sync(0, stream);
    for (size_t i = SLICES; i-- > 0;) {
        assert_true(device_is_filled(0, (char *)item->address + i * slice, i + 1, slice));
        CU_MUST(CU(cuMemHostUnregister)(host + i * slice));
        MUST(munmap(host + i * slice, slice) == 0);
    }
    CU_MUST(ipc_free(item));
}

CLAUSE_ON(ON_FAKE, the_fake_can_lack_read_only_pinning)
{
    fake_set(FAKECUDA_NO_READ_ONLY_PIN, 1);
    assert_false(gpu_attribute(CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED));
    check_read_only_pin(item);
}
