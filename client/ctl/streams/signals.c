#include "client/ctl/streams/signals.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include "client/ctl/run/program.h"
#include "common/base.h"

static const struct {
    int number;
    const char *name;
} ending[] = {{SIGINT, "SIGINT"}, {SIGTERM, "SIGTERM"}, {SIGHUP, "SIGHUP"}, {SIGPIPE, "SIGPIPE"}};

static struct {
    gpupool *pool; /* NULL unless the signals are being caught */
    pthread_t thread;
    int fd, dead_fd;
    struct sigaction before[ARRAY_SIZE(ending)];
} catcher;

static volatile sig_atomic_t caught;

/*
 * A flag alone would be missed by a read or write that is just about to block. Replacing the descriptor closes that
 * gap, and costs the transfers nothing.
 */
static void on_signal(int number)
{
    int saved_errno = errno;

    if (!pthread_equal(pthread_self(), catcher.thread)) {
        pthread_kill(catcher.thread, number); /* this is one of the driver's threads */
    } else if (!caught) {
        caught = number;
        dup2(catcher.dead_fd, catcher.fd);
        gpupool_interrupt(catcher.pool);
    }
    errno = saved_errno;
}

int signals_catch(gpupool *pool, int fd, struct error *err)
{
    struct sigaction action = {.sa_handler = on_signal};

    catcher.dead_fd = open("/", O_PATH | O_CLOEXEC);
    if (catcher.dead_fd < 0)
        return error_errno(err, "cannot prepare for signals");
    catcher.pool = pool;
    catcher.thread = pthread_self();
    catcher.fd = fd;
    sigfillset(&action.sa_mask);
    for (size_t i = 0; i < ARRAY_SIZE(ending); i++)
        if (sigaction(ending[i].number, NULL, &catcher.before[i]) == 0 && catcher.before[i].sa_handler != SIG_IGN)
            sigaction(ending[i].number, &action, NULL);
    return 0;
}

int signals_check(struct error *err)
{
    for (size_t i = 0; caught && i < ARRAY_SIZE(ending); i++)
        if (ending[i].number == caught)
            return error_set(err, GPUPOOL_E_INTERRUPTED, "ended by %s", ending[i].name);
    return 0;
}

void signals_release(void)
{
    if (!catcher.pool)
        return;
    for (size_t i = 0; i < ARRAY_SIZE(ending); i++)
        sigaction(ending[i].number, &catcher.before[i], NULL);
    if (caught)
        die_by_signal(caught);
    close(catcher.dead_fd);
    catcher.pool = NULL;
}
