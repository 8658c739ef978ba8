/* gpupool-exporter's command line and its HTTP server. */
#include <event2/listener.h>
#include <getopt.h>
#include <netdb.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/exporter/scrape.h"
#include "common/base.h"
#include "common/text.h"
#include "common/units.h"

enum {
    EXIT_USAGE = 2,
    IDLE_TIMEOUT_S = 30, /* for a scraper that neither sends nor reads */
    MAX_HEADERS_SIZE = 16384,
};

static const char usage[] =
    "Usage: gpupool-exporter --listen ADDRESS:PORT [OPTION]...\n"
    "Serves the metrics of gpupoold to Prometheus, over HTTP at /metrics. Stays in the foreground.\n"
    "\n"
    "  --listen ADDRESS:PORT  such as 127.0.0.1:9835, or [::1]:9835\n"
    "  --socket PATH          default: as for gpupoolctl\n"
    "  --timeout TIME         report the daemon as down after this long; default: 5s\n"
    "  --help, --version\n"
    "\n"
    "See gpupool-exporter(8).\n";

struct settings {
    struct sockaddr_storage address;
    int address_size; /* 0 until it is given */
    const char *socket;
    uint64_t timeout_ms;
};

/* Port 0 takes any free one, which libevent's own parser would refuse. */
static int parse_address(const char *typed, struct settings *settings, struct error *err)
{
    const struct addrinfo hints = {.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
    const char *colon = strrchr(typed, ':');
    int brackets = colon && typed[0] == '[' && colon[-1] == ']';
    struct addrinfo *found;
    char host[NI_MAXHOST];
    uint64_t port;

    snprintf(host, sizeof(host), "%.*s", colon ? (int)(colon - typed) - 2 * brackets : 0, typed + brackets);
    if (!colon || parse_count(colon + 1, UINT16_MAX, &port, err) != 0 ||
        getaddrinfo(host, colon + 1, &hints, &found) != 0)
        return error_set(err, GPUPOOL_E_INVALID, "\"%s\" is not an IP address and a port, such as 127.0.0.1:9835",
                         typed);
    memcpy(&settings->address, found->ai_addr, found->ai_addrlen);
    settings->address_size = (int)found->ai_addrlen;
    freeaddrinfo(found);
    return 0;
}

static void on_signal(evutil_socket_t number, short what, void *loop)
{
    (void)number, (void)what;
    event_base_loopbreak(loop);
}

static void on_health(struct evhttp_request *request, void *arg)
{
    (void)arg;
    evhttp_send_reply(request, HTTP_OK, "OK", NULL);
}

static void on_rested(evutil_socket_t fd, short what, void *listener)
{
    (void)fd, (void)what;
    evconnlistener_enable(listener);
}

/* At the open-file limit the socket stays readable, so without a rest the loop would spin. */
static void on_accept_failure(struct evconnlistener *listener, void *arg)
{
    (void)arg;
    if (event_base_once(evconnlistener_get_base(listener), -1, EV_TIMEOUT, on_rested, listener,
                        &(struct timeval){.tv_usec = 100000}) == 0)
        evconnlistener_disable(listener);
}

static int listen_on(struct event_base *loop, struct evhttp *http, struct settings *settings, struct error *err)
{
    struct sockaddr *address = (struct sockaddr *)&settings->address;
    socklen_t size = (socklen_t)settings->address_size;
    char port[NI_MAXSERV] = "";
    struct evconnlistener *listener =
        evconnlistener_new_bind(loop, NULL, NULL, LEV_OPT_REUSEABLE | LEV_OPT_CLOSE_ON_EXEC | LEV_OPT_CLOSE_ON_FREE, -1,
                                address, settings->address_size);

    if (!listener)
        return error_errno(err, "cannot listen at that address");
    if (!evhttp_bind_listener(http, listener)) {
        evconnlistener_free(listener);
        return error_no_heap(err);
    }
    evconnlistener_set_error_cb(listener, on_accept_failure);
    getsockname(evconnlistener_get_fd(listener), address, &size);
    getnameinfo(address, size, NULL, 0, port, sizeof(port), NI_NUMERICSERV);
    fprintf(stderr, "gpupool-exporter: ready on port %s\n", port);
    return 0;
}

static int serve(struct event_base *loop, struct settings *settings, struct error *err)
{
    struct event *signals[] = {evsignal_new(loop, SIGTERM, on_signal, loop),
                               evsignal_new(loop, SIGINT, on_signal, loop)};
    struct evhttp *http = evhttp_new(loop);
    struct scraper *scraper = NULL;

    int rc = scraper_new(loop, settings->socket, settings->timeout_ms, &scraper, err);
    for (size_t i = 0; rc == 0 && i < ARRAY_SIZE(signals); i++)
        if (!signals[i] || event_add(signals[i], NULL) < 0)
            rc = error_no_heap(err);
    if (rc == 0 && (!http || evhttp_set_cb(http, "/metrics", scraper_on_request, scraper) != 0 ||
                    evhttp_set_cb(http, "/healthz", on_health, NULL) != 0))
        rc = error_no_heap(err);
    if (rc == 0) {
        evhttp_set_allowed_methods(http, EVHTTP_REQ_GET);
        evhttp_set_timeout(http, IDLE_TIMEOUT_S);
        evhttp_set_max_headers_size(http, MAX_HEADERS_SIZE);
        evhttp_set_max_body_size(http, 0);
        rc = listen_on(loop, http, settings, err);
    }
    if (rc == 0 && event_base_dispatch(loop) < 0)
        rc = error_errno(err, "the event loop has failed");

    scraper_free(scraper);
    if (http)
        evhttp_free(http);
    for (size_t i = 0; i < ARRAY_SIZE(signals); i++)
        if (signals[i])
            event_free(signals[i]);
    return rc;
}

/* `text` is NULL if getopt has said it. */
static int fail(int status, const char *text)
{
    char printable[2 * sizeof(struct error)];

    if (text)
        fprintf(stderr, "gpupool-exporter: %s\n", text_printable(printable, sizeof(printable), text));
    if (status == EXIT_USAGE)
        fputs("Try 'gpupool-exporter --help'.\n", stderr);
    return status;
}

int main(int argc, char **argv)
{
    static const struct option options[] = {
        {"listen", required_argument, NULL, 'l'},  {"socket", required_argument, NULL, 's'},
        {"timeout", required_argument, NULL, 't'}, {"help", no_argument, NULL, 'h'},
        {"version", no_argument, NULL, 'v'},       {0},
    };
    struct settings settings = {.timeout_ms = 5000};
    struct error err;

    for (int option; (option = getopt_long(argc, argv, "h", options, NULL)) != -1;) {
        switch (option) {
        case 'l':
            if (parse_address(optarg, &settings, &err) != 0)
                return fail(EXIT_USAGE, err.text);
            break;
        case 's':
            if (!*(settings.socket = optarg))
                return fail(EXIT_USAGE, "--socket needs a path");
            break;
        case 't':
            if (parse_time_ms(optarg, &settings.timeout_ms, &err) != 0)
                return fail(EXIT_USAGE, err.text);
            if (settings.timeout_ms == 0 || settings.timeout_ms >= IDLE_TIMEOUT_S * UINT64_C(1000))
                return fail(EXIT_USAGE, "--timeout has to be above 0 and below 30s");
            break;
        case 'h':
            fputs(usage, stdout);
            return EXIT_SUCCESS;
        case 'v':
            puts("gpupool-exporter " GPUPOOL_VERSION);
            return EXIT_SUCCESS;
        default:
            return fail(EXIT_USAGE, NULL);
        }
    }
    if (optind < argc || settings.address_size == 0)
        return fail(EXIT_USAGE, "give --listen ADDRESS:PORT, and only options");

    signal(SIGPIPE, SIG_IGN);
    signal(SIGCHLD, SIG_DFL); /* a parent that ignores it would hide gpupoolctl's exit status */
    struct event_base *loop = event_base_new();
    if (!loop)
        return fail(EXIT_FAILURE, "cannot make the event loop");
    int rc = serve(loop, &settings, &err);
    event_base_free(loop);
    return rc == 0 ? EXIT_SUCCESS : fail(EXIT_FAILURE, err.text);
}
