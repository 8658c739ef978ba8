#include "daemon/core/core.h"

#include <assert.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/random.h>
#include <unistd.h>

#include "daemon/core/recovery.h"
#include "daemon/core/session.h"
#include "daemon/core/stay.h"
#include "daemon/core/survey.h"
#include "daemon/log.h"

static void on_silence(evutil_socket_t fd, short what, void *core)
{
    (void)what;
    eventfd_read(fd, &(eventfd_t){0});
    recovery_notice_silences(core);
}

static int watch_silences(struct core *core, struct error *err)
{
    core->silence_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (core->silence_fd < 0)
        return error_errno(err, "cannot make an eventfd");
    core->silence = event_new(core->loop, core->silence_fd, EV_READ | EV_PERSIST, on_silence, core);
    return core->silence && event_add(core->silence, NULL) == 0 ? 0 : error_no_heap(err);
}

int core_new(struct event_base *loop, const struct config *config, struct ledger *ledger, struct core_hooks hooks,
             struct core **out, struct error *err)
{
    struct core *core = calloc(1, sizeof(*core));
    struct device *host;

    if (!core) {
        ledger_free(ledger);
        return error_no_heap(err);
    }
    *core = (struct core){.loop = loop, .config = config, .hooks = hooks, .ledger = ledger, .silence_fd = -1};
    core->serving_since = NEVER;
    list_init(&core->recalls);
    list_init(&core->offers);

    int rc = getrandom(&core->last_id, sizeof(core->last_id), 0) < 0 ? error_errno(err, "cannot get random bytes") : 0;
    core->last_id >>= 1;
    if (rc == 0)
        rc = marks_open(core, err);
    if (rc == 0)
        rc = watch_silences(core, err);
    if (rc == 0)
        rc = device_new(core, &(struct uuid){0}, &host, err);
    if (rc == 0)
        rc = survey_new(core, err);
    if (rc != 0) {
        core_free(core);
        return rc;
    }
    *out = core;
    return 0;
}

void core_stop(struct core *core)
{
    core->stopping = true;
    ledger_freeze(core->ledger);
    for (size_t i = 1; i < core->n_devices; i++)
        driver_cancel(core->devices[i]->driver);
    survey_stop(core->survey);
    map_for_each(struct session, session, &core->sessions, link)
        session_free(session);
    stays_drop(core, NULL, NULL);
}

void core_drain(struct core *core)
{
    for (bool busy = true; busy;) {
        busy = false;
        for (size_t i = 0; i < core->n_devices; i++) {
            busy |= worker_drain(core->devices[i]->worker);
            busy |= worker_drain(core->devices[i]->reaper);
        }
    }
}

void core_free(struct core *core)
{
    for (size_t i = 0; i < core->n_devices; i++)
        device_free(core->devices[i]);
    assert(core->nodes.count == 0 && core->sessions.count == 0 && core->shares.count == 0);
    map_for_each(struct tenant, tenant, &core->tenants, link) {
        map_clear(&tenant->jobs);
        free(tenant);
    }
    map_clear(&core->tenants);
    map_clear(&core->nodes);
    map_clear(&core->sessions);
    map_clear(&core->shares);
    map_clear(&core->stays);
    map_clear(&core->senders);
    map_clear(&core->watches);
    marks_close(core);
    ledger_free(core->ledger);
    survey_free(core->survey);
    if (core->silence)
        event_free(core->silence);
    if (core->silence_fd >= 0)
        close(core->silence_fd);
    free(core);
}

int core_reconfigure(struct core *core, const struct config *config, struct error *err)
{
    int rc = survey_check_config(core, config, err);

    if (rc != 0)
        return rc;
    core->config = config;
    for (size_t i = 0; i < core->n_devices; i++) {
        struct device *device = core->devices[i];
        struct config_device name = device_config_name(device);

        if (device->gpu && device_is_available(device) && (config->no_gpus || !config_serves(config, &name)))
            log_warning("%s is served until the next restart", device->name);
        device_configure(device);
    }
    survey_repeat(core);
    return 0;
}
