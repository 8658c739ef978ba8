#include "daemon/core/survey.h"

#include <stdio.h>
#include <stdlib.h>

#include "daemon/core/recovery.h"
#include "daemon/driver/process.h"
#include "daemon/log.h"

/* Less than a client waits for its welcome. After that the host is served, and the GPUs follow when they can. */
#define START_PATIENCE_NS (20 * NS_PER_S)

/* The wait for the next survey is half as long as the trouble has lasted, within these bounds. */
struct pace {
    uint64_t shortest, longest;
};
static const struct pace after_failure = {100 * NS_PER_MS, 10 * NS_PER_S};
/* A GPU that has never been seen may be late at boot, but more likely there is none. */
static const struct pace after_absence = {NS_PER_S, 300 * NS_PER_S};

struct answer {
    int rc;
    struct gpu_list list;
    struct error err;
};

struct survey {
    struct core *core;
    struct worker *worker; /* NULL until the first survey */
    struct event *timer;
    uint64_t trouble_since; /* 0 without any */

    struct task task;
    bool running, wanted_again;
    atomic_bool cancelled;
    struct answer coming; /* the worker's */

    struct answer last;
    bool config_fits; /* the GPUs of the last answer */

    char logged[sizeof(((struct core *)0)->no_gpu_reason)]; /* as it was when last looked at */
};

struct gpu_name {
    char chars[DEVICE_NAME_SIZE];
};

static struct gpu_name name_of(unsigned ordinal)
{
    struct gpu_name name;

    snprintf(name.chars, sizeof(name.chars), "cuda:%u", ordinal);
    return name;
}

static int check_names(const struct gpu_list *list, const struct config *config, struct error *err)
{
    struct config_device devices[GPU_LIST_MAX];
    struct gpu_name names[GPU_LIST_MAX];
    size_t n = 0;

    for (unsigned ordinal = 0; ordinal < list->count; ordinal++) {
        names[ordinal] = name_of(ordinal);
        if (!uuid_is_host(&list->uuids[ordinal]))
            devices[n++] = (struct config_device){.name = names[ordinal].chars, .uuid = list->uuids[ordinal]};
    }
    return n > 0 ? config_check_devices(config, devices, n, err) : 0;
}

static bool is_served(const struct survey *survey, unsigned ordinal)
{
    struct gpu_name name = name_of(ordinal);

    return config_serves(survey->core->config,
                         &(struct config_device){.name = name.chars, .uuid = survey->last.list.uuids[ordinal]});
}

/* Acts on what the last answer says of one GPU. One that works is left working, whatever that is. */
static void place(struct survey *survey, struct device *device)
{
    const struct answer *last = &survey->last;
    unsigned ordinal = 0;

    while (ordinal < last->list.count && !uuid_equal(&last->list.uuids[ordinal], &device->uuid))
        ordinal++;
    bool listed = ordinal < last->list.count;
    if (last->rc == 0)
        device_rename(device, listed ? name_of(ordinal).chars : NULL);
    device->listed = listed;
    device->left_out = device->core->config->no_gpus || (listed && !is_served(survey, ordinal));

    if (device_is_available(device) || recovery_is_starting(device))
        return;
    if (device->left_out)
        device_set_unavailable(device, "the daemon's config leaves it out");
    else if (last->rc != 0)
        device_set_unavailable(device, last->err.text);
    else if (!listed)
        device_set_unavailable(device, "the driver does not list it; check nvidia-smi");
    else
        recovery_start(device);
}

int survey_expect(struct core *core, const struct uuid *uuid, struct device **out, struct error *err)
{
    if (device_find(core, uuid, out, err) == 0)
        return 0;
    int rc = device_new(core, uuid, out, err);
    if (rc == 0)
        place(core->survey, *out);
    return rc;
}

/* A GPU that is missing cannot be told from a mistake in its name, and must not take the other devices down. */
static void warn_of_config(struct survey *survey)
{
    struct error err;
    bool fits = check_names(&survey->last.list, survey->core->config, &err) == 0;

    if (!fits && survey->config_fits)
        log_warning("%s; the daemon goes on, and keeps looking", err.text);
    survey->config_fits = fits;
}

static void apply_answer(struct survey *survey)
{
    struct core *core = survey->core;
    const struct gpu_list *list = &survey->last.list;
    struct device *device;
    struct error err;

    warn_of_config(survey);
    for (size_t i = 1; i < core->n_devices; i++)
        place(survey, core->devices[i]);
    for (unsigned ordinal = 0; ordinal < list->count; ordinal++) {
        if (!uuid_is_host(&list->uuids[ordinal]) && is_served(survey, ordinal) &&
            survey_expect(core, &list->uuids[ordinal], &device, &err) != 0) {
            survey->last.rc = (int)err.status;
            survey->last.err = err;
        }
    }
    survey_settle(core);
}

static void begin(struct survey *survey)
{
    struct core *core = survey->core;
    struct answer *last = &survey->last;

    survey->wanted_again = survey->running;
    if (survey->running)
        return;
    timer_set(survey->timer, NEVER);
    if (core->config->no_gpus) {
        *last = (struct answer){.list.driver = GPU_DRIVER_UNWANTED};
        last->rc = error_set(&last->err, GPUPOOL_E_NO_DEVICE, "the daemon's config turns GPUs off");
    } else if (!survey->worker && worker_new(core->loop, "survey", &survey->worker, &last->err) != 0) {
        *last = (struct answer){.rc = (int)last->err.status, .err = last->err};
    } else {
        survey->running = true;
        worker_submit(survey->worker, &survey->task);
        return;
    }
    apply_answer(survey);
}

static bool ask_driver(struct task *task)
{
    struct survey *survey = container_of(task, struct survey, task);
    struct driver_process process = {0};
    struct driver_reply reply = {0};

    survey->coming.rc = driver_process_start(&process, &(struct driver_request){.verb = DRIVER_LIST}, &reply,
                                             &survey->cancelled, &survey->coming.err);
    survey->coming.list = reply.list;
    driver_process_end(&process);
    return true;
}

static void on_answer(struct task *task)
{
    struct survey *survey = container_of(task, struct survey, task);

    survey->running = false;
    if (survey->core->stopping)
        return;
    survey->last = survey->coming;
    if (survey->wanted_again)
        begin(survey);
    else
        apply_answer(survey);
}

static bool is_busy(const struct survey *survey)
{
    bool busy = survey->running;

    for (size_t i = 1; i < survey->core->n_devices; i++)
        busy |= recovery_is_starting(survey->core->devices[i]);
    return busy;
}

bool survey_is_blind(const struct core *core)
{
    return core->survey->last.rc != 0 && core->survey->last.list.driver != GPU_DRIVER_UNWANTED &&
           core->survey->last.list.driver != GPU_DRIVER_MISSING;
}

static bool has_failed(const struct survey *survey)
{
    const struct answer *last = &survey->last;
    bool failed = last->rc != 0 && last->list.driver == GPU_DRIVER_PRESENT;

    for (unsigned ordinal = 0; ordinal < last->list.count; ordinal++)
        failed |= uuid_is_host(&last->list.uuids[ordinal]);
    for (size_t i = 1; i < survey->core->n_devices; i++) {
        const struct device *device = survey->core->devices[i];
        failed |= !device_is_available(device) && !device->left_out && device_matters(device) &&
                  !recovery_is_starting(device);
    }
    return failed;
}

static void explain_no_gpu(const struct survey *survey)
{
    struct core *core = survey->core;
    const char *reason = "the daemon's config leaves out every GPU that works";

    for (size_t i = core->n_devices - 1; i > 0; i--) {
        if (device_is_available(core->devices[i])) {
            *core->no_gpu_reason = '\0';
            return;
        }
        if (!core->devices[i]->left_out)
            reason = core->devices[i]->unavailable;
    }
    snprintf(core->no_gpu_reason, sizeof(core->no_gpu_reason), "%s",
             survey->last.rc != 0 ? survey->last.err.text : reason);
}

static void log_no_gpu(struct survey *survey)
{
    const char *reason = survey->core->no_gpu_reason;

    if (*reason && strcmp(reason, survey->logged) != 0)
        log_line(LOG_NOTICE, "serving no GPU: %s", reason);
    memcpy(survey->logged, reason, sizeof(survey->logged));
}

void survey_settle(struct core *core)
{
    struct survey *survey = core->survey;
    uint64_t now = now_ns();

    explain_no_gpu(survey);
    if (!is_busy(survey))
        log_no_gpu(survey);
    if (survey->running)
        return;
    bool absent = survey->last.list.driver == GPU_DRIVER_EMPTY || !survey->config_fits;
    const struct pace *pace = has_failed(survey) ? &after_failure : absent ? &after_absence : NULL;
    if (!pace && !is_busy(survey))
        survey->trouble_since = 0;
    else if (pace && survey->trouble_since == 0)
        survey->trouble_since = now;
    timer_set(survey->timer,
              pace ? now + min_u64(max_u64((now - survey->trouble_since) / 2, pace->shortest), pace->longest) : NEVER);
}

static void on_timer(evutil_socket_t fd, short what, void *arg)
{
    (void)fd, (void)what;
    begin(arg);
}

static void on_patience_ended(evutil_socket_t fd, short what, void *arg)
{
    (void)fd, (void)what;
    *(bool *)arg = false;
}

void survey_run(struct core *core)
{
    bool patient = true;
    struct event *patience = evtimer_new(core->loop, on_patience_ended, &patient);

    begin(core->survey);
    if (patience)
        timer_set(patience, now_ns() + START_PATIENCE_NS);
    while (patience && patient && is_busy(core->survey) && event_base_loop(core->loop, EVLOOP_ONCE) == 0)
        continue;
    timer_free(patience);
    explain_no_gpu(core->survey);
    log_no_gpu(core->survey);
}

/* While a GPU may be away, a name that fits none is no sign of a mistake. */
int survey_check_config(const struct core *core, const struct config *config, struct error *err)
{
    const struct survey *survey = core->survey;

    return survey->config_fits && !has_failed(survey) ? check_names(&survey->last.list, config, err) : 0;
}

void survey_repeat(struct core *core)
{
    core->survey->trouble_since = 0;
    core->survey->config_fits = true;
    begin(core->survey);
}

int survey_new(struct core *core, struct error *err)
{
    struct survey *survey = core->survey = calloc(1, sizeof(*survey));

    if (!survey)
        return error_no_heap(err);
    survey->core = core;
    survey->task = (struct task){.step = ask_driver, .done = on_answer};
    survey->config_fits = true;
    survey->last.rc = error_set(&survey->last.err, GPUPOOL_E_NO_DEVICE, "the driver is still starting");
    survey->timer = evtimer_new(core->loop, on_timer, survey);
    return survey->timer ? 0 : error_no_heap(err);
}

void survey_stop(struct survey *survey)
{
    atomic_store(&survey->cancelled, true);
    timer_set(survey->timer, NEVER);
    if (survey->worker)
        worker_drain(survey->worker);
}

void survey_free(struct survey *survey)
{
    if (!survey)
        return;
    worker_free(survey->worker);
    timer_free(survey->timer);
    free(survey);
}
