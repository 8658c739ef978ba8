/* How large a GPU is, and how much of it is free, as the job sees it. Programs crash if these calls disagree. */
#include "client/preload/cache.h"
#include "client/preload/pooled.h"

/* A stopped daemon must not hold up a program that only asks. */
#define ANSWER_NS (2 * NS_PER_S)

struct sizes {
    uint64_t total, free;
};

static int ask_daemon(const struct uuid *uuid, struct sizes *sizes)
{
    struct call call = {CALL_INIT, .expect = WIRE__REPLY__BODY_JOB};
    Wire__JobRequest request = WIRE__JOB_REQUEST__INIT;
    struct error err;
    gpupool *pool;

    request.body_case = WIRE__JOB_REQUEST__BODY_ROOM;
    request.room = uuid_to_wire(uuid);
    int rc = job_connect(&pool, &err);
    call.deadline = now_ns() + ANSWER_NS;
    if (rc != 0 || (rc = job_call(pool, &call, &request, &err)) != 0)
        return rc;
    if (call.reply->job->body_case == WIRE__JOB_REPLY__BODY_ROOM) {
        const Wire__JobRoom *room = call.reply->job->room;

        sizes->total = min_u64(sizes->total, room->limit);
        sizes->free = min_u64(excess(sizes->free + room->idle, room->promised), room->available);
    }
    call_end(&call);
    return 0;
}

static const struct account *account_with(const struct uuid *uuid)
{
    for (CUdevice device = 0; is_counting() && device < MAX_GPUS; device++)
        if (accounts[device] && uuid_equal(&accounts[device]->uuid, uuid))
            return accounts[device];
    return NULL;
}

/* Takes the driver's own figures. */
static struct sizes as_job_sees(const struct uuid *uuid, struct sizes sizes)
{
    caches_refresh();
    if (ask_daemon(uuid, &sizes) != 0) {
        const struct account *account = account_with(uuid);
        bool was_served = account && !account->is_unserved && account->page->allowed_alone > 0;

        sizes.total = min_u64(sizes.total, was_served ? account->page->limit : job_limit(sizes.total));
        sizes.free = min_u64(sizes.free, excess(was_served ? pooled_allowed_alone(account) : sizes.total,
                                                account ? account->page->used : 0));
    }
    sizes.free = min_u64(sizes.free + pooled_free_bytes(uuid), sizes.total);
    return sizes;
}

/* Either pointer may be NULL, as OptiX has it. */
CUresult hook_cuMemGetInfo_v2(size_t *free_bytes, size_t *total)
{
    CUresult result = REAL(cuMemGetInfo_v2)(free_bytes, total);
    CUdevice device;

    if (result != CUDA_SUCCESS || !is_counting() || REAL(cuCtxGetDevice)(&device) != CUDA_SUCCESS)
        return result;

    const struct account *account = account_get(device);
    if (!account)
        return CUDA_ERROR_OUT_OF_MEMORY;
    struct sizes sizes =
        as_job_sees(&account->uuid, (struct sizes){.total = account->gpu_size, .free = free_bytes ? *free_bytes : 0});
    if (free_bytes)
        *free_bytes = sizes.free;
    if (total)
        *total = sizes.total;
    return CUDA_SUCCESS;
}

CUresult hook_cuDeviceTotalMem_v2(size_t *total, CUdevice device)
{
    CUresult result = REAL(cuDeviceTotalMem_v2)(total, device);

    if (result != CUDA_SUCCESS || !is_counting())
        return result;

    const struct account *account = account_get(device);
    if (!account)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *total = as_job_sees(&account->uuid, (struct sizes){.total = *total}).total;
    return CUDA_SUCCESS;
}

/* ---- NVML ---- */

/* Says whether it has changed them. */
static bool adjust(nvml_device device, unsigned long long *total, unsigned long long *free_bytes,
                   unsigned long long *used)
{
    char text[NVML_UUID_SIZE];
    struct uuid uuid;

    if (!is_in_job() || REAL(nvmlDeviceGetUUID)(device, text, sizeof(text)) != 0 || !parse_uuid(text, &uuid))
        return false;

    /* CUDA's total leaves out what the driver keeps for itself, so a share of the GPU must do so too. */
    struct nvml_memory_v2 all = {.version = NVML_MEMORY_V2_VERSION};
    uint64_t kept = REAL(nvmlDeviceGetMemoryInfo_v2)(device, &all) == 0 ? all.reserved : 0;
    struct sizes sizes = as_job_sees(&uuid, (struct sizes){.total = excess(*total, kept), .free = *free_bytes});
    *total = sizes.total;
    *free_bytes = sizes.free;
    *used = sizes.total - sizes.free;
    return true;
}

nvml_result hook_nvmlDeviceGetMemoryInfo(nvml_device device, struct nvml_memory *out)
{
    nvml_result result = REAL(nvmlDeviceGetMemoryInfo)(device, out);

    if (result == 0)
        adjust(device, &out->total, &out->free, &out->used);
    return result;
}

nvml_result hook_nvmlDeviceGetMemoryInfo_v2(nvml_device device, struct nvml_memory_v2 *out)
{
    nvml_result result = REAL(nvmlDeviceGetMemoryInfo_v2)(device, out);

    /* What the driver keeps for itself is no part of the job's limit. */
    if (result == 0 && adjust(device, &out->total, &out->free, &out->used))
        out->reserved = 0;
    return result;
}
