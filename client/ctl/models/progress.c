#include "client/ctl/models/progress.h"

#include <stdio.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "common/text.h"

#define REDRAW_NS (50 * NS_PER_MS)
#define ERASE_TO_END "\033[K"

struct progress progress_begin(uint64_t total_bytes)
{
    return (struct progress){.total = total_bytes, .started_ns = now_ns(), .on_terminal = isatty(STDERR_FILENO)};
}

void progress_show(struct progress *progress, uint64_t done_bytes)
{
    static const char filled[] = "########################";
    const int length = sizeof(filled) - 1;
    struct winsize window = {0};
    uint64_t now = now_ns();
    char line[256];

    if (!progress->on_terminal || progress->total == 0 || now - progress->drawn_ns < REDRAW_NS)
        return;
    progress->drawn_ns = now;

    double fraction = (double)done_bytes / (double)progress->total;
    double rate = (double)done_bytes * NS_PER_S / (double)max_u64(1, now - progress->started_ns);
    snprintf(line, sizeof(line), "%3d%% [%-*.*s] %s of %s, %s/s", (int)(100 * fraction), length,
             (int)(length * fraction), filled, size_text(done_bytes).chars, size_text(progress->total).chars,
             size_text((uint64_t)rate).chars);

    /* A line that wraps cannot be drawn over. */
    ioctl(STDERR_FILENO, TIOCGWINSZ, &window);
    fprintf(stderr, "\r%.*s" ERASE_TO_END, window.ws_col ? window.ws_col - 1 : (int)sizeof(line), line);
}

void progress_end(struct progress *progress)
{
    if (progress->drawn_ns != 0)
        fputs("\r" ERASE_TO_END, stderr);
    progress->drawn_ns = 0;
}
