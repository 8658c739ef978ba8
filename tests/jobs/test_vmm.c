/* Memory from cuMemCreate, which lasts until its last handle and its last mapping are gone. */
#include "tests/jobs/fixture.h"

#define PIECE (4 * MIB)

static CUdeviceptr reserve(size_t size)
{
    CUdeviceptr address = 0;

    CU_MUST(CU(cuMemAddressReserve)(&address, size, 0, 0, 0));
    return address;
}

static CUmemGenericAllocationHandle create(CUmemAllocationProp properties)
{
    CUmemGenericAllocationHandle handle = 0;

    CU_MUST(CU(cuMemCreate)(&handle, PIECE, &properties, 0));
    return handle;
}

TEST_IN_JOB(released_memory_counts_until_its_last_mapping_ends, "")
{
    CUmemGenericAllocationHandle handle = create(memory_on(0));
    CUdeviceptr base = reserve(2 * PIECE);

    CU_MUST(CU(cuMemMap)(base, PIECE, 0, handle, 0));
    CU_MUST(CU(cuMemMap)(base + PIECE, PIECE, 0, handle, 0));
    CU_MUST(CU(cuMemRelease)(handle));
    CU_MUST(CU(cuMemUnmap)(base, PIECE));
    assert_counted(PIECE);

    /* The driver may give the old handle's value to new memory. */
    CU_MUST(CU(cuMemRelease)(create(memory_on(0))));
    assert_counted(PIECE);
    CU_MUST(CU(cuMemUnmap)(base + PIECE, PIECE));
    assert_counted(0);
}

TEST_IN_JOB(a_retained_handle_keeps_memory_counted, "")
{
    CUmemGenericAllocationHandle handle = create(memory_on(0)), early, late;
    CUdeviceptr base = reserve(PIECE);

    CU_MUST(CU(cuMemMap)(base, PIECE, 0, handle, 0));
    CU_MUST(CU(cuMemRetainAllocationHandle)(&early, (void *)(uintptr_t)base));
    CU_MUST(CU(cuMemRelease)(handle));
    CU_MUST(CU(cuMemRelease)(early));
    CU_MUST(CU(cuMemRetainAllocationHandle)(&late, (void *)(uintptr_t)(base + PIECE - 1)));
    CU_MUST(CU(cuMemUnmap)(base, PIECE));
    assert_counted(PIECE);
    CU_MUST(CU(cuMemRelease)(late));
    assert_counted(0);
}

TEST_IN_JOB(one_unmap_ends_many_mappings_on_any_gpu, "")
{
    CUdeviceptr base = reserve(8 * PIECE);

    for (int i = 0; i < 8; i++) {
        CUmemGenericAllocationHandle handle = create(memory_on(i % 2));

        CU_MUST(CU(cuMemMap)(base + (uint64_t)i * PIECE, PIECE, 0, handle, 0));
        CU_MUST(CU(cuMemRelease)(handle));
    }
    assert_int_not_equal(CU(cuMemUnmap)(base + PIECE / 2, 2 * PIECE), CUDA_SUCCESS);
    assert_counted_on(1, 4 * PIECE);
    CU_MUST(CU(cuMemUnmap)(base + PIECE, 6 * PIECE));
    assert_counted_on(0, PIECE);
    assert_counted_on(1, PIECE);
}

TEST_IN_JOB(host_memory_and_imported_memory_do_not_count, "--max-size 4MiB")
{
    CUmemAllocationProp on_host = memory_on(0), shareable = memory_on(0);
    CUmemGenericAllocationHandle imported;
    int fd;

    on_host.location.type = (CUmemLocationType)3; /* a NUMA node, which cuda.h has from 12.2 on */
    shareable.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    CUmemGenericAllocationHandle own = create(shareable), host = create(on_host);
    CU_MUST(CU(cuMemExportToShareableHandle)(&fd, own, shareable.requestedHandleTypes, 0));
    CU_MUST(CU(cuMemImportFromShareableHandle)(&imported, (void *)(intptr_t)fd, shareable.requestedHandleTypes));
    close(fd);
    assert_counted(PIECE);
    CU_MUST(CU(cuMemRelease)(imported));
    CU_MUST(CU(cuMemRelease)(host));
    assert_counted(PIECE);
    CU_MUST(CU(cuMemRelease)(own));
    assert_counted(0);
}
