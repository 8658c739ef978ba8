#include "daemon/core/recovery.h"

#include <inttypes.h>
#include <stdlib.h>

#include "daemon/core/node.h"
#include "daemon/core/survey.h"
#include "daemon/log.h"

enum {
    /* A call may rightly wait behind another program's kernel, and giving up fails the requests in progress. */
    SILENCE_PATIENCE_S = 300
};

struct recovery {
    struct device *device;

    uint64_t call_logged, call_spared; /* the silent call that the log has told of, and of keeping its process */

    struct task check;
    bool checking, check_again;

    struct task start;
    bool starting;
    uint64_t losses_at_start;
    struct gpu_facts facts;
    int rc;
    struct error err;
};

static bool start_process(struct task *task)
{
    struct recovery *recovery = container_of(task, struct recovery, start);

    recovery->rc = driver_start(recovery->device->driver, &recovery->facts, &recovery->err);
    return true;
}

void recovery_start(struct device *device)
{
    struct recovery *recovery = device->recovery;

    if (recovery->starting || device->core->stopping)
        return;
    recovery->starting = true;
    recovery->losses_at_start = device->driver_losses;
    worker_submit(device->worker, &recovery->start);
}

bool recovery_is_starting(const struct device *device)
{
    return device->recovery->starting;
}

static void on_started(struct task *task)
{
    struct recovery *recovery = container_of(task, struct recovery, start);
    struct device *device = recovery->device;

    recovery_notice_loss(device);
    recovery->starting = false;
    if (device->core->stopping)
        return;
    if (recovery->rc != 0)
        device_set_unavailable(device, recovery->err.text);
    else if (recovery->losses_at_start != device->driver_losses)
        recovery_start(device);
    else if (device_is_available(device))
        log_info("%s works again, with a new driver process", device->name);
    else
        device_set_available(device, &recovery->facts);
    survey_settle(device->core);
}

void recovery_notice_loss(struct device *device)
{
    struct error why;
    uint64_t losses = device->gpu ? driver_losses(device->driver, &why) : 0;

    if (losses == device->driver_losses || device->core->stopping)
        return;
    device->driver_losses = losses;
    log_warning("the driver has failed on %s, and is being started again: %s", device->name, why.text);

    uint64_t bytes = nodes_give_up_lost(device);
    if (bytes > 0)
        log_warning(
            "%s on %s were shared by CUDA IPC handles, and cannot be opened any more; sharing = vmm avoids that",
            size_text(bytes).chars, device->name);
    device_announce(device);
    recovery_start(device);
}

static bool check_process(struct task *task)
{
    driver_check(container_of(task, struct recovery, check)->device->driver);
    return true;
}

static void check(struct recovery *recovery)
{
    recovery->check_again = recovery->checking;
    if (!recovery->checking)
        worker_submit(recovery->device->worker, &recovery->check);
    recovery->checking = true;
}

static void on_checked(struct task *task)
{
    struct recovery *recovery = container_of(task, struct recovery, check);

    recovery->checking = false;
    recovery_notice_loss(recovery->device);
    if (recovery->check_again)
        check(recovery);
}

void recovery_check_all(struct core *core)
{
    for (size_t i = 1; i < core->n_devices; i++)
        check(core->devices[i]->recovery);
}

/* What a loss would make unopenable. */
static uint64_t ipc_bytes_in_use(struct device *device)
{
    uint64_t bytes = 0;

    map_for_each(struct node, node, &device->core->nodes, link)
        if (node->device == device && node->in_driver.id != 0 && !node->absent && node->use != NODE_IDLE)
            bytes += node->size;
    return bytes;
}

static void give_up_if_harmless(struct recovery *recovery, const struct driver_silence *silence)
{
    struct device *device = recovery->device;
    uint64_t at_stake = ipc_bytes_in_use(device);

    if (at_stake == 0) {
        /* An idle node could otherwise be lent in the moment before the loss. */
        nodes_retire_idle(device, UINT64_MAX);
        driver_give_up(device->driver, silence->call);
    } else if (recovery->call_spared != silence->call) {
        recovery->call_spared = silence->call;
        log_error("the driver hangs on %s, but its process is kept while %s are shared by its CUDA IPC handles; "
                  "`kill -KILL %d` gives those up, and starts another",
                  device->name, size_text(at_stake).chars, silence->pid);
    }
}

static void notice_silence(struct device *device)
{
    struct recovery *recovery = device->recovery;
    struct driver_silence silence = driver_silence(device->driver);

    if (silence.call != recovery->call_logged) {
        if (recovery->call_logged != 0)
            log_info("%s no longer waits for that driver call", device->name);
        if (silence.call != 0)
            log_warning("%s has waited %" PRIu64
                        " s for its driver process (pid %d) to %s, and its other work waits too",
                        device->name, silence.seconds, silence.pid, silence.task);
        recovery->call_logged = silence.call;
    }
    if (silence.seconds >= SILENCE_PATIENCE_S)
        give_up_if_harmless(recovery, &silence);
}

void recovery_notice_silences(struct core *core)
{
    for (size_t i = 1; i < core->n_devices; i++)
        notice_silence(core->devices[i]);
}

int recovery_new(struct device *device, struct error *err)
{
    struct recovery *recovery = device->recovery = calloc(1, sizeof(*recovery));

    if (!recovery)
        return error_no_heap(err);
    recovery->device = device;
    recovery->check = (struct task){.step = check_process, .done = on_checked};
    recovery->start = (struct task){.step = start_process, .done = on_started};
    return 0;
}

void recovery_free(struct recovery *recovery)
{
    free(recovery);
}
