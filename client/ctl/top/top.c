/* Each snapshot is fetched by a thread, so that keys and resizing work while the daemon is slow, stopped or gone. */
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "client/ctl/commands.h"
#include "client/ctl/output.h"
#include "client/ctl/tenants.h"
#include "client/ctl/top/frame.h"
#include "client/ctl/top/terminal.h"
#include "common/thread.h"
#include "common/units.h"

enum {
    SHORTEST_INTERVAL_MS = 50,
    SLOW_ANSWER_MS = 2000,
    IDLE_REDRAW_MS = 1000,
};

/* The thread's own from its start until it is joined. */
struct fetch {
    struct invocation ctl;
    struct snapshot snapshot;
    struct error err;
    int done; /* an eventfd */
};

struct top {
    struct terminal terminal;
    struct snapshot shown; /* all zero after a failure */
    struct error failure;
    uint64_t interval_ms;
    struct fetch *fetch;
    pthread_t thread;
    bool fetching;
    uint64_t since; /* when that last changed */
};

/* Drawing must never wait for the daemon, so the thread that fetches also looks up the names of those it finds. */
static void learn_names(const struct snapshot *snapshot)
{
    for (size_t i = 0; i < snapshot->clients->n_clients; i++)
        user_text(snapshot->clients->clients[i]->uid);
    for (size_t i = 0; i < snapshot->clients->n_jobs; i++)
        user_text(snapshot->clients->jobs[i]->uid);
    for (size_t i = 0; i < snapshot->clients->n_senders; i++)
        user_text(snapshot->clients->senders[i]->uid);
    for (size_t i = 0; i < snapshot->bundles->count; i++)
        user_text(snapshot->bundles->bundles[i]->owner);
    for (size_t i = 0; i < snapshot->n_channels; i++)
        user_text(snapshot->channels[i].uid);
}

static void *run_fetch(void *arg)
{
    struct fetch *fetch = arg;

    tenants_ask_through(&fetch->ctl);
    if (snapshot_take(&fetch->ctl, true, &fetch->snapshot, &fetch->err) == 0) {
        learn_names(&fetch->snapshot);
    } else {
        gpupool_disconnect(fetch->ctl.pool);
        fetch->ctl.pool = NULL;
    }
    eventfd_write(fetch->done, 1);
    return NULL;
}

static void finish_fetch(struct top *top)
{
    eventfd_t count;

    eventfd_read(top->fetch->done, &count);
    pthread_join(top->thread, NULL);
    snapshot_end(&top->shown);
    top->shown = top->fetch->snapshot;
    top->failure = top->fetch->err;
    top->fetching = false;
    top->since = now_ns();
}

static void draw(const struct top *top, uint64_t waited_ms)
{
    const char *no_colour = getenv("NO_COLOR");
    struct frame_style style = {top->terminal.width, top->terminal.height, !no_colour || !*no_colour};
    char *frame = NULL;
    size_t size;
    FILE *out = must(open_memstream(&frame, &size));

    if (top->fetching && waited_ms >= SLOW_ANSWER_MS)
        fprintf(out, "The daemon has not answered for %s. Press q to quit.\n", age_text(waited_ms).chars);
    if (top->shown.stats) {
        frame_print(out, &top->shown, style);
    } else {
        fputs("Waiting for the daemon. Press q to quit.\n\n", out);
        for (const char *rest = top->failure.text; *rest; rest += strnlen(rest, style.width))
            print_line(out, "%.*s", (int)style.width, rest);
    }
    fclose(out);
    terminal_draw(&top->terminal, must(frame));
    free(frame);
}

static int watch(struct top *top, struct error *err)
{
    for (;;) {
        uint64_t waited_ms = (now_ns() - top->since) / NS_PER_MS;

        if (!top->fetching && waited_ms >= top->interval_ms) {
            int rc = thread_start(&top->thread, "fetch", run_fetch, top->fetch, err);
            if (rc != 0)
                return rc;
            top->fetching = true;
            top->since = now_ns();
        } else {
            draw(top, waited_ms);
        }
        uint64_t timeout = top->fetching ? IDLE_REDRAW_MS : min_u64(top->interval_ms - waited_ms, IDLE_REDRAW_MS);
        enum terminal_event event = terminal_wait(&top->terminal, top->fetch->done, (int)timeout);
        if (event == TERMINAL_QUIT)
            return 0;
        if (event == TERMINAL_WOKEN)
            finish_fetch(top);
    }
}

static int run_live(struct invocation *ctl, struct top *top, struct error *err)
{
    static struct fetch fetch;

    fetch = (struct fetch){.ctl = *ctl, .done = eventfd(0, EFD_CLOEXEC)};
    if (fetch.done < 0)
        return error_errno(err, "cannot make an eventfd");
    learn_names(&top->shown);
    tenants_ask_through(NULL);
    top->fetch = &fetch;
    top->since = now_ns();
    int rc = terminal_open(&top->terminal, err);
    if (rc == 0) {
        rc = watch(top, err);
        terminal_close(&top->terminal);
    }
    /* The session holds nothing, so there is no reason to wait for a daemon that may never answer. */
    if (rc == 0)
        _exit(EXIT_SUCCESS);
    ctl->pool = fetch.ctl.pool;
    close(fetch.done);
    return rc;
}

static int run_top(struct invocation *ctl, struct error *err)
{
    const char *interval = option_value(ctl, "interval"), *term = getenv("TERM");
    struct top top = {0};

    if (parse_time_ms(interval ? interval : "1s", &top.interval_ms, err) != 0)
        return WRONG_USAGE;
    if (top.interval_ms < SHORTEST_INTERVAL_MS)
        return usage_error(err, "the interval must be at least %dms", SHORTEST_INTERVAL_MS);
    int rc = snapshot_take(ctl, true, &top.shown, err);
    if (rc != 0)
        return rc;
    if (option_given(ctl, "once") || !isatty(STDOUT_FILENO) || (term && strcmp(term, "dumb") == 0))
        frame_print(stdout, &top.shown, (struct frame_style){0});
    else
        rc = run_live(ctl, &top, err);
    snapshot_end(&top.shown);
    return rc;
}

const struct command top_command = {
    .name = "top",
    .summary = "watch devices, jobs, clients, bundles and channels",
    .details = "Shows each device's use of its limit, and the jobs, clients, bundles and\n"
               "channels, until q or Ctrl-C. If the daemon goes away, it waits for it. Prints\n"
               "once if standard output is not a terminal.\n",
    .options = {{"interval", "TIME", "between updates; default: 1s"}, {"once", NULL, "print once, as plain text"}},
    .run = run_top,
};
