/* The other ways to take memory, when each gives it back, and what the driver and NVML tell of it. */
#include <sys/wait.h>

#include "tests/contract/contract.h"
#include "tests/contract/nvml.h"

#define ARRAY_WIDTH (32 * 1024) /* so that the noticeable size fits the limits of every GPU */

static CUDA_ARRAY3D_DESCRIPTOR noticeable_shape(void)
{
    return array_shape(ARRAY_WIDTH, NOTICEABLE_SIZE / ARRAY_WIDTH / sizeof(float));
}

CLAUSE(pitched_memory_is_one_allocation_of_its_pitch_times_its_height)
{
    const size_t width = 1000, height = 3000;
    size_t pitch = 0, size = 0;
    CUdeviceptr base = 0;

    CU_MUST(CU(cuMemAllocPitch)(&item->address, &pitch, width, height, 4));
    assert_true(pitch >= width);
    item->size = pitch * height;
    CU_MUST(CU(cuMemGetAddressRange)(&base, &size, item->address + item->size - 1));
    assert_int_equal(base, item->address);
    assert_true(size >= item->size);
    CU_MUST(memory_fill(item));
    CU_MUST(memory_check(item));
    CU_MUST(ipc_free(item));
}

CLAUSE(the_cpu_and_the_gpu_see_each_others_writes_to_managed_memory)
{
    unsigned is_managed = 0;

    CU_MUST(CU(cuMemAllocManaged)(&item->address, item->size, CU_MEM_ATTACH_GLOBAL));
    CU_MUST(CU(cuPointerGetAttribute)(&is_managed, CU_POINTER_ATTRIBUTE_IS_MANAGED, item->address));
    assert_true(is_managed);
    CU_MUST(memory_fill(item));
    assert_true(device_is_filled(DEVICE_HOST, (void *)item->address, item->value, item->size));
    memset((void *)item->address, ++item->value, item->size);
    CU_MUST(memory_check(item));
    CU_MUST(ipc_free(item));
}

CLAUSE_ON(ON_GPU | RUNS_ALONE, an_array_takes_memory_until_it_or_its_context_is_destroyed)
{
    CUDA_ARRAY3D_DESCRIPTOR shape = noticeable_shape();
    size_t free_before = device_free_memory(0);
    CUarray array = NULL;

    CU_MUST(CU(cuArray3DCreate)(&array, &shape));
    assert_true(memory_is_charged(free_before));
    CU_MUST(CU(cuArrayDestroy)(array));
    WAIT_UNTIL(!memory_is_charged(free_before));

    void *created = device_context_create(0);
    CU_MUST(CU(cuArray3DCreate)(&array, &shape));
    assert_true(memory_is_charged(free_before));
    device_context_destroy(created);
    WAIT_UNTIL(!memory_is_charged(free_before));
}

CLAUSE_ON(ON_GPU | RUNS_ALONE, an_array_with_deferred_mapping_takes_no_memory)
{
    CUDA_ARRAY3D_DESCRIPTOR shape = noticeable_shape();
    size_t free_before = device_free_memory(0);
    CUarray array = NULL;

    if (!gpu_attribute(CU_DEVICE_ATTRIBUTE_DEFERRED_MAPPING_CUDA_ARRAY_SUPPORTED))
        skip_because("the GPU has no arrays with deferred mapping");
    shape.Flags = CUDA_ARRAY3D_DEFERRED_MAPPING;
    CU_MUST(CU(cuArray3DCreate)(&array, &shape));
    assert_false(memory_is_charged(free_before));
    CU_MUST(CU(cuArrayDestroy)(array));
}

CLAUSE_ON(ON_VMM | RUNS_ALONE, a_retained_handle_is_the_one_that_was_mapped_and_keeps_the_memory)
{
    size_t free_before = device_free_memory(0);
    CUmemGenericAllocationHandle retained = 0;

    item->size = NOTICEABLE_SIZE;
    CU_MUST(vmm_create(item));
    CU_MUST(vmm_map(item));
    CU_MUST(vmm_set_access(item));
    CU_MUST(vmm_release(item));
    CU_MUST(CU(cuMemRetainAllocationHandle)(&retained, (void *)(item->address + MIB)));
    assert_int_equal(retained, item->vmm);
    CU_MUST(vmm_unmap(item));
    assert_true(memory_is_charged(free_before));
    CU_MUST(vmm_release(item));
    WAIT_UNTIL(!memory_is_charged(free_before));
}

CLAUSE_ON(ON_VMM | RUNS_ALONE, one_unmap_ends_several_whole_mappings)
{
    size_t free_before = device_free_memory(0);

    item->size = NOTICEABLE_SIZE;
    CU_MUST(CU(cuMemAddressReserve)(&item->address, 2 * item->size, 0, 0, 0));
    for (size_t offset = 0; offset <= item->size; offset += item->size) {
        CU_MUST(vmm_create(item));
        CU_MUST(CU(cuMemMap)(item->address + offset, item->size, 0, item->vmm, 0));
        CU_MUST(vmm_release(item));
    }
    assert_true(memory_is_charged(free_before));
    item->size *= 2;
    CU_MUST(vmm_unmap(item));
    WAIT_UNTIL(!memory_is_charged(free_before));
}

CLAUSE(a_reused_address_has_a_new_buffer_id)
{
    unsigned long long ids[2] = {0};

    for (size_t i = 0; i < ARRAY_SIZE(ids); i++) {
        CU_MUST(ipc_create(item));
        CU_MUST(CU(cuPointerGetAttribute)(&ids[i], CU_POINTER_ATTRIBUTE_BUFFER_ID, item->address + 1));
        CU_MUST(ipc_free(item));
    }
    assert_int_not_equal(ids[0], ids[1]);
}

static struct nvml_device *nvml_device_of_gpu_0(void)
{
    struct nvml_device *device = NULL;
    char text[64] = "GPU";
    CUuuid uuid;

    CU_MUST(CU(cuDeviceGetUuid_v2)(&uuid, 0));
    for (size_t i = 0, at = strlen(text); i < sizeof(uuid.bytes); i++) {
        bool starts_group = i == 0 || (i >= 4 && i <= 10 && i % 2 == 0);
        at += (size_t)sprintf(text + at, "%s%02x", starts_group ? "-" : "", (unsigned char)uuid.bytes[i]);
    }
    assert_int_equal(NVML(nvmlInit_v2)(), NVML_SUCCESS);
    enum nvml_result result = NVML(nvmlDeviceGetHandleByUUID)(text, &device);
    if (result == NVML_ERROR_NOT_FOUND && !device_is_fake())
        skip_because("NVML has no %s, so it is probably a MIG instance", text);
    assert_int_equal(result, NVML_SUCCESS);
    return device;
}

CLAUSE_ON(ON_GPU | RUNS_ALONE, nvml_knows_a_gpu_by_its_uuid_and_sees_its_memory_taken)
{
    struct nvml_device *device = nvml_device_of_gpu_0();
    struct nvml_memory before;
    struct nvml_memory_v2 after = {.version = NVML_MEMORY_V2};

    assert_int_equal(NVML(nvmlDeviceGetMemoryInfo)(device, &before), NVML_SUCCESS);
    CU_MUST(CU(cuMemAlloc)(&item->address, NOTICEABLE_SIZE));
    assert_int_equal(NVML(nvmlDeviceGetMemoryInfo_v2)(device, &after), NVML_SUCCESS);
    assert_int_equal(after.total, before.total);
    assert_true(excess(before.free, after.free) > NOTICEABLE_SIZE * 3 / 4);
    CU_MUST(ipc_free(item));
}

TEST_ON(ON_GPU, nvml_counts_hidden_gpus_and_a_child_forked_after_it_can_use_the_driver)
{
    struct item item = ITEM_INIT;
    char *visible = getenv("CUDA_VISIBLE_DEVICES") ? strdup(getenv("CUDA_VISIBLE_DEVICES")) : NULL;
    unsigned count = 0;
    int status = 0;

    MUST(setenv("CUDA_VISIBLE_DEVICES", "", 1) == 0);
    assert_int_equal(NVML(nvmlInit_v2)(), NVML_SUCCESS);
    assert_int_equal(NVML(nvmlDeviceGetCount_v2)(&count), NVML_SUCCESS);
    assert_true(count > 0);
    MUST((visible ? setenv("CUDA_VISIBLE_DEVICES", visible, 1) : unsetenv("CUDA_VISIBLE_DEVICES")) == 0);
    free(visible);

    pid_t pid = fork();
    if (pid == 0)
        _exit(context_start(&item) != CUDA_SUCCESS);
    MUST(pid > 0 && waitpid(pid, &status, 0) == pid);
    assert_int_equal(status, 0);
}
