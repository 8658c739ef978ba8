/* Copies to and from shared host memory, as bundles are loaded and spilled. */
#include <sys/mman.h>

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
