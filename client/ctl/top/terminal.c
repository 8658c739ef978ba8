#include "client/ctl/top/terminal.h"

#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/signalfd.h>
#include <unistd.h>
#include <wchar.h>

#include "common/base.h"

static void measure(struct terminal *terminal)
{
    struct winsize size = {0};

    ioctl(STDOUT_FILENO, TIOCGWINSZ, &size);
    terminal->width = size.ws_col ? size.ws_col : 80;
    terminal->height = size.ws_row ? size.ws_row : 24;
}

static void enter(struct terminal *terminal)
{
    terminal->keys = tcgetattr(STDIN_FILENO, &terminal->saved) == 0 ? STDIN_FILENO : -1;
    if (terminal->keys >= 0) {
        struct termios raw = terminal->saved;
        raw.c_lflag &= ~(tcflag_t)(ICANON | ECHO);
        raw.c_cc[VMIN] = 1;
        raw.c_cc[VTIME] = 0;
        tcsetattr(terminal->keys, TCSANOW, &raw);
    }
    fputs("\033[?1049h\033[?25l", stdout); /* the alternate screen, and no cursor */
    measure(terminal);
}

static void leave(const struct terminal *terminal)
{
    if (terminal->keys >= 0)
        tcsetattr(terminal->keys, TCSANOW, &terminal->saved);
    fputs("\033[?25h\033[?1049l", stdout);
    fflush(stdout);
}

int terminal_open(struct terminal *terminal, struct error *err)
{
    static const int handled[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGTSTP, SIGWINCH};
    sigset_t set;

    sigemptyset(&set);
    for (size_t i = 0; i < ARRAY_SIZE(handled); i++)
        sigaddset(&set, handled[i]);
    terminal->signals = signalfd(-1, &set, SFD_CLOEXEC);
    if (terminal->signals < 0)
        return error_errno(err, "cannot watch for signals");
    pthread_sigmask(SIG_BLOCK, &set, NULL);
    setvbuf(stdout, NULL, _IOFBF, 0); /* a frame in one write does not flicker */
    enter(terminal);
    return 0;
}

void terminal_close(struct terminal *terminal)
{
    leave(terminal);
    close(terminal->signals);
}

/* Colours take no room, and are sent also beyond the edge so that each one ends. */
static void draw_line(const char *text, const char *end, unsigned width)
{
    unsigned column = 0;

    for (size_t length; text < end; text += length) {
        wchar_t character = L'?';
        if (*text == '\033') {
            length = strcspn(text, "m") + 1;
            fwrite(text, 1, length, stdout);
            continue;
        }
        length = mbrtowc(&character, text, (size_t)(end - text), &(mbstate_t){0});
        if (length > (size_t)(end - text))
            length = 1;
        column += wcwidth(character) < 0 ? 1 : (unsigned)wcwidth(character);
        if (column <= width)
            fwrite(text, 1, length, stdout);
    }
    if (column < width)
        fputs("\033[K", stdout);
    else if (column > width && width > 0)
        printf("\033[%uG>", width);
}

void terminal_draw(const struct terminal *terminal, const char *frame)
{
    for (unsigned row = 1; row <= terminal->height; row++) {
        const char *end = strchrnul(frame, '\n');
        printf("\033[%u;1H", row);
        draw_line(frame, end, terminal->width);
        frame = *end ? end + 1 : end;
    }
    fflush(stdout);
}

static enum terminal_event take_signal(struct terminal *terminal)
{
    struct signalfd_siginfo info;

    if (read(terminal->signals, &info, sizeof(info)) != sizeof(info))
        return TERMINAL_QUIT;
    if (info.ssi_signo == SIGTSTP) {
        leave(terminal);
        raise(SIGSTOP);
        enter(terminal);
    }
    measure(terminal);
    return info.ssi_signo == SIGTSTP || info.ssi_signo == SIGWINCH ? TERMINAL_REDRAW : TERMINAL_QUIT;
}

enum terminal_event terminal_wait(struct terminal *terminal, int wake, int timeout_ms)
{
    struct pollfd fds[] = {{terminal->signals, POLLIN, 0}, {terminal->keys, POLLIN, 0}, {wake, POLLIN, 0}};
    char keys[64];

    poll(fds, ARRAY_SIZE(fds), timeout_ms);
    if (fds[0].revents)
        return take_signal(terminal);
    if (fds[1].revents) {
        ssize_t n = read(terminal->keys, keys, sizeof(keys));
        if (n <= 0 || memchr(keys, 'q', (size_t)n))
            return TERMINAL_QUIT;
    }
    return fds[2].revents ? TERMINAL_WOKEN : TERMINAL_REDRAW;
}
