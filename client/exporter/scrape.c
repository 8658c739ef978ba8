#include "client/exporter/scrape.h"

#include <errno.h>
#include <event2/buffer.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base.h"

enum {
    MAX_WAITING = 256
};

struct scraper {
    char program[PATH_MAX + sizeof("gpupoolctl")];
    const char *socket;
    struct timeval timeout;

    pid_t child; /* 0 between runs */
    struct event *readable, *deadline;
    struct evbuffer *output;
    struct evhttp_request *waiting[MAX_WAITING];
    unsigned n_waiting;
};

/* A daemon that is down is a figure like any other, so that it can be told from an exporter that is down. */
static void answer_all(struct scraper *scraper, bool is_up)
{
    if (!is_up)
        evbuffer_drain(scraper->output, SIZE_MAX);
    evbuffer_add_printf(scraper->output,
                        "# HELP gpupool_up 1 if the daemon answered, and 0 if not.\n"
                        "# TYPE gpupool_up gauge\ngpupool_up %d\n",
                        is_up);
    const unsigned char *text = evbuffer_pullup(scraper->output, -1);

    for (unsigned i = 0; i < scraper->n_waiting; i++) {
        struct evhttp_request *request = scraper->waiting[i];

        if (!text ||
            evhttp_add_header(evhttp_request_get_output_headers(request), "Content-Type",
                              "text/plain; version=0.0.4; charset=utf-8") != 0 ||
            evbuffer_add(evhttp_request_get_output_buffer(request), text, evbuffer_get_length(scraper->output)) != 0)
            evhttp_send_error(request, HTTP_INTERNAL, NULL);
        else
            evhttp_send_reply(request, HTTP_OK, "OK", NULL);
    }
    scraper->n_waiting = 0;
    evbuffer_drain(scraper->output, SIZE_MAX);
}

static void end_run(struct scraper *scraper, bool output_is_whole)
{
    int status = -1;

    if (!output_is_whole)
        kill(scraper->child, SIGKILL);
    waitpid(scraper->child, &status, 0);
    scraper->child = 0;
    event_del(scraper->deadline);
    event_del(scraper->readable);
    close(event_get_fd(scraper->readable));
    answer_all(scraper, output_is_whole && status == 0);
}

static void on_readable(evutil_socket_t fd, short what, void *arg)
{
    struct scraper *scraper = arg;
    int size = evbuffer_read(scraper->output, fd, -1);

    (void)what;
    if (size <= 0)
        end_run(scraper, size == 0);
}

static void on_deadline(evutil_socket_t fd, short what, void *arg)
{
    (void)fd, (void)what;
    fputs("gpupool-exporter: the daemon has not answered in time\n", stderr);
    end_run(arg, false);
}

/* Gives 0 or an errno. The child's own errors go to our standard error. */
static int start_run(struct scraper *scraper)
{
    const char *argv[] = {"gpupoolctl",    "stats", "--prometheus", scraper->socket ? "--socket" : NULL,
                          scraper->socket, NULL};
    posix_spawn_file_actions_t actions;
    int ends[2];

    if (pipe2(ends, O_CLOEXEC) < 0)
        return errno;
    posix_spawn_file_actions_init(&actions);
    int error = posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    if (error == 0)
        error = posix_spawn(&scraper->child, scraper->program, &actions, NULL, (char *const *)argv, environ);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    if (error) {
        scraper->child = 0;
        close(ends[0]);
        return error;
    }
    event_assign(scraper->readable, event_get_base(scraper->deadline), ends[0], EV_READ | EV_PERSIST, on_readable,
                 scraper);
    if (event_add(scraper->readable, NULL) < 0 || event_add(scraper->deadline, &scraper->timeout) < 0)
        event_active(scraper->deadline, EV_TIMEOUT, 0);
    return 0;
}

void scraper_on_request(struct evhttp_request *request, void *arg)
{
    struct scraper *scraper = arg;
    int error = scraper->child ? 0 : start_run(scraper);

    if (error)
        fprintf(stderr, "gpupool-exporter: cannot run gpupoolctl: %s\n", strerror(error));
    if (error || scraper->n_waiting == MAX_WAITING)
        evhttp_send_error(request, HTTP_SERVUNAVAIL, NULL);
    else
        scraper->waiting[scraper->n_waiting++] = request;
}

static int find_program(struct scraper *scraper, struct error *err)
{
    if (!realpath("/proc/self/exe", scraper->program))
        return error_errno(err, "cannot find this program's own folder");
    memcpy(strrchr(scraper->program, '/') + 1, "gpupoolctl", sizeof("gpupoolctl"));
    return access(scraper->program, X_OK) < 0 ? error_errno(err, "cannot run %s", scraper->program) : 0;
}

int scraper_new(struct event_base *loop, const char *socket, uint64_t timeout_ms, struct scraper **out,
                struct error *err)
{
    struct scraper *scraper = malloc(sizeof(*scraper));

    if (!scraper)
        return error_no_heap(err);
    *scraper = (struct scraper){
        .socket = socket,
        .timeout = {.tv_sec = (time_t)(timeout_ms / 1000), .tv_usec = (long)(timeout_ms % 1000 * 1000)},
        .readable = evtimer_new(loop, on_readable, scraper),
        .deadline = evtimer_new(loop, on_deadline, scraper),
        .output = evbuffer_new(),
    };
    int rc =
        scraper->readable && scraper->deadline && scraper->output ? find_program(scraper, err) : error_no_heap(err);
    if (rc != 0) {
        scraper_free(scraper);
        return rc;
    }
    *out = scraper;
    return 0;
}

void scraper_free(struct scraper *scraper)
{
    if (!scraper)
        return;
    if (scraper->child)
        end_run(scraper, false);
    if (scraper->readable)
        event_free(scraper->readable);
    if (scraper->deadline)
        event_free(scraper->deadline);
    if (scraper->output)
        evbuffer_free(scraper->output);
    free(scraper);
}
