#include "daemon/driver/driver.h"

#include <errno.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "daemon/driver/process.h"
#include "daemon/log.h"

#define STOP_PATIENCE_NS (2 * NS_PER_S)
enum {
    SILENCE_STEP_MS = 10000 /* making a context, the slowest call on a healthy GPU, takes a few seconds */
};

struct driver {
    struct uuid uuid;
    atomic_bool cancelled;
    uint64_t stop_deadline; /* constant once `cancelled` is set */
    _Atomic uint64_t call_given_up;
    int silence_fd;

    pthread_mutex_t lock; /* of the next three, which the event loop reads */
    uint64_t losses;
    struct error last_loss;
    struct driver_silence silence;

    /* These are the worker's. */
    struct driver_process process;
    bool working; /* there is a process, and it has not been lost */
    struct gpu_facts facts;
    uint64_t last_call;
};

int driver_new(const struct uuid *uuid, int silence_fd, struct driver **out, struct error *err)
{
    struct driver *driver = calloc(1, sizeof(*driver));

    if (!driver)
        return error_no_heap(err);
    driver->uuid = *uuid;
    driver->silence_fd = silence_fd;
    pthread_mutex_init(&driver->lock, NULL);
    *out = driver;
    return 0;
}

void driver_free(struct driver *driver)
{
    if (!driver)
        return;
    driver_process_end(&driver->process);
    pthread_mutex_destroy(&driver->lock);
    free(driver);
}

void driver_cancel(struct driver *driver)
{
    if (atomic_load(&driver->cancelled))
        return;
    driver->stop_deadline = now_ns() + STOP_PATIENCE_NS;
    atomic_store(&driver->cancelled, true);
}

struct driver_silence driver_silence(struct driver *driver)
{
    pthread_mutex_lock(&driver->lock);
    struct driver_silence silence = driver->silence;
    pthread_mutex_unlock(&driver->lock);
    return silence;
}

void driver_give_up(struct driver *driver, uint64_t call)
{
    atomic_store(&driver->call_given_up, call);
}

uint64_t driver_losses(struct driver *driver, struct error *last)
{
    pthread_mutex_lock(&driver->lock);
    uint64_t losses = driver->losses;
    if (last && losses > 0)
        *last = driver->last_loss;
    pthread_mutex_unlock(&driver->lock);
    return losses;
}

static void lose(struct driver *driver, const struct error *why)
{
    driver->working = false;
    pthread_mutex_lock(&driver->lock);
    driver->losses++;
    driver->last_loss = *why;
    pthread_mutex_unlock(&driver->lock);
}

void driver_check(struct driver *driver)
{
    struct error why;

    if (driver->working && driver_process_check(&driver->process, &why) != 0)
        lose(driver, &why);
}

/*
 * Alone, the GPU starts faster and does not depend on the health of the others. But the driver knows a MIG instance by
 * another name, so the second try leaves them all visible.
 */
static int open_gpu(struct driver *driver, struct driver_process *out, struct error *err)
{
    struct driver_request request = {.verb = DRIVER_OPEN, .uuid = driver->uuid, .alone = true};
    struct driver_reply reply;

    int rc = driver_process_start(out, &request, &reply, &driver->cancelled, err);
    request.alone = false;
    if (rc == GPUPOOL_E_NO_DEVICE)
        rc = driver_process_start(out, &request, &reply, &driver->cancelled, err);
    if (rc == 0)
        driver->facts = reply.facts;
    return rc;
}

/* A broken process goes last: without persistence mode, VMM memory lasts only while some process has the GPU open. */
static int ensure_process(struct driver *driver, struct error *err)
{
    struct driver_process fresh = {0};

    if (driver->working)
        return 0;
    if (atomic_load(&driver->cancelled))
        return error_set(err, GPUPOOL_E_INTERRUPTED, "the daemon is stopping");
    int rc = open_gpu(driver, &fresh, err);
    driver_process_end(&driver->process);
    driver->process = fresh;
    driver->working = rc == 0;
    return rc;
}

int driver_start(struct driver *driver, struct gpu_facts *out, struct error *err)
{
    int rc = ensure_process(driver, err);
    if (rc == 0)
        *out = driver->facts;
    return rc;
}

struct call {
    struct driver_request request;
    int fds[DRIVER_MAX_FDS];
    struct driver_object needs; /* the call fails if this has been lost */
    struct driver_reply reply;
    int reply_fd;
};

#define CALL_INIT .fds = {-1, -1}, .reply_fd = -1

static const char *task_of(enum driver_verb verb)
{
    switch (verb) {
    case DRIVER_GROW:
        return "allocate memory";
    case DRIVER_DESTROY:
        return "free memory";
    case DRIVER_UNPIN:
        return "unpin host memory";
    case DRIVER_MEASURE:
        return "measure the free memory";
    case DRIVER_REST:
        return "release its context";
    default:
        return "copy a bundle";
    }
}

static void report_silence(struct driver *driver, struct driver_silence silence)
{
    pthread_mutex_lock(&driver->lock);
    driver->silence = silence;
    pthread_mutex_unlock(&driver->lock);
    eventfd_write(driver->silence_fd, 1);
}

/* This counts polls instead of reading the clock, so that a machine or a cgroup that was frozen is not taken for hung.
 */
static int await_reply(struct driver *driver, enum driver_verb verb, struct error *err)
{
    struct driver_silence silence = {.call = ++driver->last_call, .pid = driver->process.pid, .task = task_of(verb)};
    uint64_t waited_ms = 0;
    int rc = 0;

    while (rc == 0 && !driver_process_poll(&driver->process)) {
        waited_ms += DRIVER_POLL_MS;
        silence.seconds = waited_ms / 1000;
        if (waited_ms % SILENCE_STEP_MS == 0)
            report_silence(driver, silence);
        if (atomic_load(&driver->cancelled) && now_ns() > driver->stop_deadline) {
            log_warning("the stop waits no longer for a driver process (pid %d) to %s", silence.pid, silence.task);
            rc = error_set(err, GPUPOOL_E_INTERRUPTED, "the daemon is stopping");
        } else if (atomic_load(&driver->call_given_up) == silence.call) {
            rc = error_set(err, GPUPOOL_E_DRIVER,
                           "the daemon's driver process (pid %d) did not %s within %" PRIu64 " s; check nvidia-smi",
                           silence.pid, silence.task, silence.seconds);
        }
    }
    if (waited_ms >= SILENCE_STEP_MS)
        report_silence(driver, (struct driver_silence){0});
    return rc;
}

static int exchange(struct driver *driver, struct call *call, struct error *err)
{
    if (call->needs.id != 0 && call->needs.losses != driver_losses(driver, err))
        return error_with_status(err, GPUPOOL_E_DRIVER);
    int rc = ensure_process(driver, err);
    if (rc != 0)
        return rc;
    rc = driver_process_send(&driver->process, &call->request, call->fds, err);
    if (rc == 0)
        rc = await_reply(driver, call->request.verb, err);
    if (rc == 0)
        rc = driver_process_receive(&driver->process, &call->reply, &call->reply_fd, err);
    if (rc == 0)
        *err = call->reply.err;
    if (rc != 0 || call->reply.broken)
        lose(driver, err);
    return (int)err->status;
}

/* The request is about *object, which is updated. */
static int make_call(struct driver *driver, struct call *call, struct driver_object *object, struct error *err)
{
    call->request.object = object->id;
    if (object->id != 0)
        call->needs = *object;
    int rc = exchange(driver, call, err);
    *object = (struct driver_object){.id = rc == 0 ? call->reply.object : 0, .losses = driver_losses(driver, NULL)};
    return rc;
}

int driver_grow(struct driver *driver, enum node_kind kind, struct backing *backing, struct driver_object *node,
                struct error *err)
{
    struct call call = {CALL_INIT, .request = {.verb = DRIVER_GROW, .kind = kind, .node_size = backing->view.size}};

    int rc = make_call(driver, &call, node, err);
    if (rc != 0 || !call.reply.finished)
        return rc;
    if (kind == NODE_VMM && call.reply_fd < 0) {
        errno = EMFILE;
        return error_errno(err, "the daemon cannot receive a node's descriptor from the driver");
    }
    backing->handle.fd = call.reply_fd;
    memcpy(backing->handle.ipc, call.reply.ipc, sizeof(backing->handle.ipc));
    backing->filled = backing->view.size;
    return 0;
}

void driver_destroy(struct driver *driver, struct backing *backing, struct driver_object *node)
{
    struct error ignored;

    if (node->id != 0)
        make_call(driver, &(struct call){CALL_INIT, .request.verb = DRIVER_DESTROY}, node, &ignored);
    if (backing->handle.fd >= 0)
        close(backing->handle.fd);
}

bool driver_copy_step(struct driver *driver, struct driver_copy *copy, bool cancelled)
{
    struct call call = {
        CALL_INIT,
        .request = {.verb = cancelled ? DRIVER_CANCEL_COPY : DRIVER_COPY,
                    .kind = copy->kind,
                    .node_size = copy->backing->view.size,
                    .ipc_node = copy->node.id,
                    .copy_size = copy->size,
                    .pin = copy->to_host ? 0 : copy->pin_as,
                    .to_host = copy->to_host},
        .needs = copy->node,
    };

    if (copy->object.id == 0 && cancelled)
        return true;
    if (copy->object.id == 0) {
        call.fds[0] = copy->host_fd;
        call.fds[1] = copy->backing->handle.fd;
    }
    copy->status = make_call(driver, &call, &copy->object, &copy->err);
    return copy->status != 0 || call.reply.finished;
}

bool driver_unpin_step(struct driver *driver, uint64_t host_node)
{
    struct call call = {CALL_INIT, .request = {.verb = DRIVER_UNPIN, .pin = host_node}};
    struct error ignored;

    return !driver->working || exchange(driver, &call, &ignored) != 0 || call.reply.finished;
}

int driver_free_memory(struct driver *driver, uint64_t *out, struct error *err)
{
    struct call call = {CALL_INIT, .request.verb = DRIVER_MEASURE};

    int rc = make_call(driver, &call, &(struct driver_object){0}, err);
    if (rc == 0)
        *out = call.reply.bytes;
    return rc;
}

void driver_rest(struct driver *driver)
{
    struct error ignored;

    if (driver->working)
        exchange(driver, &(struct call){CALL_INIT, .request.verb = DRIVER_REST}, &ignored);
}
