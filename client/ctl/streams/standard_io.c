#include "client/ctl/streams/standard_io.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <unistd.h>

#include "client/ctl/command.h"
#include "client/ctl/streams/signals.h"

#define LARGEST_PIPE MIB /* what Linux allows a user by default */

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

int output_check_reader(struct error *err)
{
    struct pollfd output = {STDOUT_FILENO, 0, 0};

    if (poll(&output, 1, 0) <= 0 || !(output.revents & (POLLERR | POLLHUP)))
        return 0;
    raise(SIGPIPE);
    errno = EPIPE;
    return await_retry(STDOUT_FILENO, err);
}

/* No more than a frame, because frames that wait in a pipe grow old, and are lost if its reader goes. */
void pipe_enlarge(int fd, size_t frame_size)
{
    int present = fcntl(fd, F_GETPIPE_SZ), wanted = (int)min_u64(frame_size, LARGEST_PIPE);

    while (present > 0 && wanted > present && fcntl(fd, F_SETPIPE_SZ, wanted) < 0)
        wanted /= 2;
}
