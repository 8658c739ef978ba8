#include "client/ctl/streams/standard_io.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "client/ctl/command.h"
#include "client/ctl/streams/signals.h"

#define LARGEST_PIPE MIB /* what Linux allows a user by default */
#define LONGEST_PAUSE_NS (10 * NS_PER_MS)

int input_check(struct error *err)
{
    if (fcntl(STDIN_FILENO, F_GETFD) < 0)
        return error_set(err, GPUPOOL_E_SYSTEM, "standard input is closed");
    if (isatty(STDIN_FILENO))
        return usage_error(err, "standard input is a terminal: pipe the frames in, or redirect them from a file");
    return 0;
}

int output_check(struct error *err)
{
    return fcntl(STDOUT_FILENO, F_GETFD) < 0 ? error_set(err, GPUPOOL_E_SYSTEM, "standard output is closed") : 0;
}

/* After a read or write has failed. Gives 0 when it is worth repeating. */
static int await_retry(int fd, struct error *err)
{
    struct pollfd wanted = {fd, fd == STDIN_FILENO ? POLLIN : POLLOUT, 0};
    bool may_retry = errno == EINTR || (errno == EAGAIN && (poll(&wanted, 1, -1) >= 0 || errno == EINTR));

    int rc = signals_check(err);
    if (rc != 0 || may_retry)
        return rc;
    return error_errno(err, fd == STDIN_FILENO ? "cannot read standard input" : "cannot write to standard output");
}

int input_read(void *to, size_t size, size_t *done, struct error *err)
{
    int rc = 0;

    for (*done = 0; rc == 0 && *done < size;) {
        ssize_t n = read(STDIN_FILENO, (char *)to + *done, size - *done);
        if (n == 0)
            return signals_check(err); /* Ctrl-C has ended the writer too, so this is not the real end */
        if (n > 0)
            *done += (size_t)n;
        else
            rc = await_retry(STDIN_FILENO, err);
    }
    return rc;
}

int output_write(const void *bytes, size_t size, struct error *err)
{
    int rc = 0;

    for (size_t done = 0; rc == 0 && done < size;) {
        ssize_t n = write(STDOUT_FILENO, (const char *)bytes + done, size - done);
        if (n >= 0)
            done += (size_t)n;
        else
            rc = await_retry(STDOUT_FILENO, err);
    }
    return rc;
}

static bool reader_leaves_within(uint64_t ns)
{
    struct pollfd output = {STDOUT_FILENO, 0, 0};
    struct timespec limit = timespec_from_ns(ns);

    return ppoll(&output, 1, &limit, NULL) > 0 && (output.revents & (POLLERR | POLLHUP));
}

static int fail_as_broken_pipe(struct error *err)
{
    raise(SIGPIPE);
    errno = EPIPE;
    return await_retry(STDOUT_FILENO, err);
}

int output_check_reader(struct error *err)
{
    return reader_leaves_within(0) ? fail_as_broken_pipe(err) : 0;
}

bool output_is_pipe(void)
{
    return fcntl(STDOUT_FILENO, F_GETPIPE_SZ) > 0;
}

/* No event says that a pipe is empty, so this looks again after a quarter of the time that it has waited. */
int output_await_reader(struct error *err)
{
    uint64_t start = now_ns();
    bool has_left = false;

    for (int unread; ioctl(STDOUT_FILENO, FIONREAD, &unread) == 0;) {
        if (unread == 0)
            return 0;
        if (has_left)
            return fail_as_broken_pipe(err);
        has_left = reader_leaves_within(min_u64((now_ns() - start) / 4, LONGEST_PAUSE_NS));
    }
    return await_retry(STDOUT_FILENO, err);
}

/* No more than a frame, because frames that wait in a pipe grow old, and are lost if its reader goes. */
void pipe_enlarge(int fd, size_t frame_size)
{
    int present = fcntl(fd, F_GETPIPE_SZ), wanted = (int)min_u64(frame_size, LARGEST_PIPE);

    while (present > 0 && wanted > present && fcntl(fd, F_SETPIPE_SZ, wanted) < 0)
        wanted /= 2;
}
