#include "client/ctl/run/gpus.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

static bool wants_first_gpu(const struct run_request *request)
{
    return request->n_devices == 0 && request->reserve.value > 0;
}

/*
 * A child asks, since the driver cannot be unloaded. Its threads would take the runner's signals, its descriptors would
 * reach the program, and each job in line would keep the GPU's device files open.
 */
int gpus_find_first(const struct run_request *request, struct first_gpu *out, struct error *err)
{
    if (!wants_first_gpu(request))
        return 0;
    struct first_gpu *answer = mmap(NULL, sizeof(*answer), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (answer == MAP_FAILED)
        return error_errno(err, "cannot map a page");
    error_set(&answer->err, GPUPOOL_E_DRIVER, "the process that asked the driver has died");

    pid_t child = fork();
    if (child == 0) {
        struct gpu *gpu;
        if (gpu_by_ordinal(0, &gpu, &answer->err) == 0)
            *answer = (struct first_gpu){.uuid = gpu->uuid};
        _exit(EXIT_SUCCESS);
    }
    int rc = child < 0 ? error_errno(err, "cannot start a process") : 0;
    while (rc == 0 && waitpid(child, NULL, 0) < 0 && errno == EINTR)
        continue;
    *out = *answer;
    munmap(answer, sizeof(*answer));
    return rc;
}

static int add_gpu(const Wire__Device *device, const struct run_request *request, struct chosen_gpus *gpus,
                   struct error *err)
{
    struct chosen_gpu gpu = {.size = device->size, .reserve = size_spec_bytes(request->reserve, device->size)};
    uint64_t limit = size_spec_bytes(request->job.terms.max_size, device->size);

    uuid_from_wire(device->uuid, &gpu.uuid);
    snprintf(gpu.name.chars, sizeof(gpu.name.chars), "%s", device->name);
    for (size_t i = 0; i < gpus->count; i++)
        if (uuid_equal(&gpus->each[i].uuid, &gpu.uuid))
            return usage_error(err, "--device names %s twice", device->name);
    if (request->reserve.value > 0 && device->size == 0)
        return error_set(err, GPUPOOL_E_NO_DEVICE, "the daemon's %s is unavailable: %s", device->name,
                         device->unavailable);
    if (gpu.reserve > limit)
        return usage_error(err, "--reserve is %s on %s, which is more than the %s that --max-size lets the job use",
                           size_text(gpu.reserve).chars, device->name, size_text(limit).chars);
    gpus->each[gpus->count++] = gpu;
    return 0;
}

/* The daemon's reason comes first: it is the one that names the remedy. */
static int choose_first(const Wire__Stats *stats, const struct run_request *request, const struct first_gpu *first,
                        struct chosen_gpus *gpus, struct error *err)
{
    const Wire__Device *device;
    struct device_spec spec;

    if (first->err.status != GPUPOOL_OK)
        return error_set(err, GPUPOOL_E_NO_DEVICE, "there is no GPU to reserve memory on: %s",
                         *stats->no_gpu_reason ? stats->no_gpu_reason : first->err.text);
    snprintf(spec.name, sizeof(spec.name), "%s", uuid_text(&first->uuid).chars);
    if (ctl_find_device(stats, &spec, &device, err) != 0)
        return error_append(err, "; that is the program's device 0, so choose another with --device");
    return add_gpu(device, request, gpus, err);
}

static int choose_named(const Wire__Stats *stats, const struct run_request *request, struct chosen_gpus *gpus,
                        struct error *err)
{
    char visible[MAX_GPUS * sizeof(struct text)];
    size_t length = 0;

    for (size_t i = 0; i < request->n_devices; i++) {
        const Wire__Device *device;
        int rc = ctl_find_device(stats, &request->devices[i], &device, err);
        if (rc == 0)
            rc = add_gpu(device, request, gpus, err);
        if (rc != 0)
            return rc;
        /* A MIG instance's UUID has a prefix of its own, and only its model tells that it is one. */
        length += (size_t)snprintf(visible + length, sizeof(visible) - length, "%s%s%s", i ? "," : "",
                                   strstr(device->model, " MIG ") ? "MIG" : "GPU",
                                   uuid_text(&gpus->each[i].uuid).chars + strlen("GPU"));
    }
    return setenv("CUDA_VISIBLE_DEVICES", visible, true) == 0 ? 0 : error_no_heap(err);
}

int gpus_choose(struct invocation *ctl, const struct run_request *request, const struct first_gpu *first,
                struct chosen_gpus *out, struct error *err)
{
    struct call call;

    out->count = 0;
    if (request->n_devices == 0 && !wants_first_gpu(request))
        return 0;
    int rc = ctl_fetch_stats(ctl, &call, err);
    if (rc != 0)
        return rc;
    rc = request->n_devices > 0 ? choose_named(call.reply->stats, request, out, err)
                                : choose_first(call.reply->stats, request, first, out, err);
    call_end(&call);
    return rc;
}
