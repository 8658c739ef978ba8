#include "daemon/service.h"

#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

#include "daemon/config_watch.h"
#include "daemon/core/files.h"
#include "daemon/core/recovery.h"
#include "daemon/log.h"
#include "daemon/passed_fds.h"
#include "daemon/server/server.h"
#include "daemon/socket.h"
#include "daemon/store/connection.h"

struct service {
    const struct config_flags *flags;
    struct config *config;
    struct event_base *loop;
    int signal_fd;
    struct event *signals;
    struct event *watchdog;
    struct config_watch config_watch;
    struct store_connection *store;
    struct listening_socket socket;
    struct server *server;
};

static struct outbox *outbox_of(const struct service *service)
{
    return ledger_outbox(service->server->core->ledger);
}

static void reload(void *arg)
{
    struct service *service = arg;
    struct config *config = NULL;
    struct error err;

    outbox_tell(outbox_of(service), "RELOADING=1\nMONOTONIC_USEC=%" PRIu64, now_ns() / 1000);
    if (config_load(service->flags, &config, &err) != 0 || server_reconfigure(service->server, config, &err) != 0) {
        log_error("the old config stays in force: %s", err.text);
        config_free(config);
    } else {
        if (service->socket.path && strcmp(config->socket, service->socket.path) != 0)
            log_warning("the socket's path changes at the next restart");
        config_free(service->config);
        service->config = config;
        log_info("reloaded the config");
    }
    outbox_tell(outbox_of(service), "READY=1");
}

static void on_signal(evutil_socket_t fd, short what, void *arg)
{
    struct service *service = arg;
    struct signalfd_siginfo info;

    (void)what;
    if (read(fd, &info, sizeof(info)) != sizeof(info))
        return;
    if (info.ssi_signo == SIGHUP)
        reload(service);
    else if (info.ssi_signo == SIGCHLD)
        recovery_check_all(service->server->core);
    else
        event_base_loopbreak(service->loop);
}

/*
 * Blocked before any thread starts, so that they interrupt no call.
 * A handler could also miss one: GCC 12's ThreadSanitizer drops a signal that meets the loop's first wait.
 */
static int watch_signals(struct service *service, struct error *err)
{
    sigset_t handled;

    sigemptyset(&handled);
    sigaddset(&handled, SIGTERM);
    sigaddset(&handled, SIGINT);
    sigaddset(&handled, SIGHUP);
    sigaddset(&handled, SIGCHLD);
    pthread_sigmask(SIG_BLOCK, &handled, NULL);
    service->signal_fd = signalfd(-1, &handled, SFD_CLOEXEC | SFD_NONBLOCK);
    if (service->signal_fd < 0)
        return error_errno(err, "cannot watch for signals");
    service->signals = event_new(service->loop, service->signal_fd, EV_READ | EV_PERSIST, on_signal, service);
    return service->signals ? 0 : error_no_heap(err);
}

static void on_watchdog(evutil_socket_t fd, short what, void *arg)
{
    const struct service *service = arg;

    (void)fd, (void)what;
    if (service->server)
        outbox_ping(outbox_of(service));
}

static void on_libevent_message(int severity, const char *message)
{
    log_line(severity == EVENT_LOG_ERR ? LOG_ERR : LOG_WARNING, "libevent: %s", message);
}

static int start_loop(struct service *service, struct error *err)
{
    uint64_t watchdog_us;

    event_set_log_callback(on_libevent_message);
    service->loop = event_base_new();
    if (!service->loop)
        return error_errno(err, "cannot make the event loop");
    if (sd_watchdog_enabled(0, &watchdog_us) <= 0)
        return 0;

    struct timeval half = {.tv_sec = (time_t)(watchdog_us / 2 / 1000000), .tv_usec = (long)(watchdog_us / 2 % 1000000)};
    service->watchdog = event_new(service->loop, -1, EV_PERSIST, on_watchdog, service);
    return service->watchdog && event_add(service->watchdog, &half) == 0 ? 0 : error_no_heap(err);
}

static int open_socket_and_ledger(struct service *service, struct passed_fds *passed, struct ledger **ledger,
                                  struct error *err)
{
    int rc;

    if (!service->flags->store) {
        rc = passed_fds_receive(passed, err);
        if (rc == 0)
            rc = socket_open(&service->socket, passed, service->config, err);
        return rc != 0 ? rc : ledger_open(passed, ledger, err);
    }
    if (getenv("NOTIFY_SOCKET"))
        return error_set(
            err, GPUPOOL_E_INVALID,
            "--store takes the place of systemd, which would hear nothing; leave it out, or unset NOTIFY_SOCKET");
    rc = store_connection_open(service->flags->store, passed, &service->store, err);
    passed->store = service->store;
    if (rc == 0)
        rc = ledger_open(passed, ledger, err);
    if (rc == 0 && (rc = socket_open_stored(&service->socket, *ledger, service->config, err)) != 0)
        ledger_free(*ledger);
    return rc;
}

static int start_server(struct service *service, struct error *err)
{
    struct passed_fds passed = {0};
    struct ledger *ledger;

    int rc = open_socket_and_ledger(service, &passed, &ledger, err);
    if (rc == 0)
        rc = server_new(service->loop, service->config, ledger, &service->server, err);
    passed_fds_free(&passed, rc == 0 ? outbox_of(service) : NULL);
    /* Only now, as the loop has run while there was no server to act on a signal. */
    if (rc == 0 && event_add(service->signals, NULL) != 0)
        rc = error_no_heap(err);
    return rc != 0 ? rc : server_listen(service->server, service->socket.fd, err);
}

/* Unheard, it would leave systemd waiting for minutes. A daemon that exits is started again at once. */
static int report_ready(const struct service *service, struct error *err)
{
    outbox_tell(outbox_of(service), "READY=1");
    return outbox_flush(outbox_of(service), err);
}

static void announce(const struct service *service)
{
    const struct core *core = service->server->core;
    struct sockaddr_un address = {0};

    log_info("serving host memory, up to %s of %s", size_text(core->devices[0]->limit).chars,
             size_text(core->devices[0]->size).chars);
    if (ledger_capacity(core->ledger) == 0)
        log_info("without systemd's descriptor store or --store, bundles and channels will not survive a restart");
    getsockname(service->socket.fd, (struct sockaddr *)&address, &(socklen_t){sizeof(address) - 1});
    log_info("version " GPUPOOL_VERSION " is ready on %s", address.sun_path);
}

int service_run(const struct config_flags *flags, struct error *err)
{
    struct service service = {.flags = flags, .signal_fd = -1, .socket = {LISTENING_SOCKET_INIT}};

    signal(SIGPIPE, SIG_IGN);
    signal(SIGCHLD, SIG_DFL); /* a parent that ignores it would hide the end of a driver process */
    files_raise_limit();
    config_watch_init(&service.config_watch, flags->file ? flags->file : CONFIG_DEFAULT_FILE);
    int rc = config_load(flags, &service.config, err);
    if (rc == 0)
        rc = start_loop(&service, err);
    if (rc == 0)
        rc = watch_signals(&service, err);
    if (rc == 0)
        rc = start_server(&service, err);
    if (rc == 0 && flags->watch_file)
        rc = config_watch_start(&service.config_watch, service.loop, reload, &service, err);
    if (rc == 0) {
        announce(&service);
        rc = report_ready(&service, err);
    }
    if (rc == 0) {
        if (event_base_dispatch(service.loop) < 0)
            rc = error_errno(err, "the event loop has failed");
        outbox_tell(outbox_of(&service), "STOPPING=1");
    }

    config_watch_stop(&service.config_watch);
    server_free(service.server);
    store_connection_free(service.store);
    socket_close(&service.socket);
    timer_free(service.watchdog);
    if (service.signals)
        event_free(service.signals);
    if (service.signal_fd >= 0)
        close(service.signal_fd);
    if (service.loop)
        event_base_free(service.loop);
    config_free(service.config);
    return rc == GPUPOOL_E_INTERRUPTED ? 0 : rc;
}
