#include "client/ctl/streams/meter.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "client/ctl/output.h"
#include "common/thread.h"

#define REDRAW_NS (500 * NS_PER_MS)
#define ERASE_BELOW "\033[J"

enum {
    MAX_ROWS = 8,
    SAMPLES = 4, /* the rate is the mean over this many redraws */
    LINE_SIZE = 1280,
};

struct sample {
    uint64_t ns, frames, bytes;
};

static struct sample sample_now(const struct meter *meter)
{
    return (struct sample){now_ns(), meter->frames, meter->bytes};
}

/* A job in the background must not draw among the lines of the shell, or of an editor. */
static bool may_draw(void)
{
    pid_t foreground = tcgetpgrp(STDERR_FILENO);

    return foreground < 0 || foreground == getpgrp();
}

/* A lock on a byte of the terminal stands for a row, until the process ends. Gives 0 if all are taken. */
static int claim_row(void)
{
    for (int row = 1; row <= MAX_ROWS; row++)
        if (fcntl(STDERR_FILENO, F_SETLK, &(struct flock){.l_type = F_WRLCK, .l_start = row, .l_len = 1}) == 0)
            return row;
    return 0;
}

/* In one write, so that what two meters draw is never mixed. */
__attribute__((format(printf, 1, 2))) static void show(const char *format, ...)
{
    char text[2 * LINE_SIZE];
    va_list args;

    va_start(args, format);
    vsnprintf(text, sizeof(text), format, args);
    va_end(args);
    fputs(text, stderr);
}

static void describe(const struct meter *meter, struct sample from, struct sample to, char line[LINE_SIZE])
{
    double seconds = (double)max_u64(1, excess(to.ns, from.ns)) / NS_PER_S;
    char channel[LINE_SIZE / 2];

    snprintf(line, LINE_SIZE, "%" PRIu64 " frame%s, %.1f frames/s, %s/s %s %s", to.frames, plural(to.frames),
             (double)(to.frames - from.frames) / seconds,
             size_text((uint64_t)((double)(to.bytes - from.bytes) / seconds)).chars, meter->verb,
             text_printable(channel, sizeof(channel), meter->channel));
}

static void draw(int row, char *line)
{
    /* Unlike a newline, each of these keeps the column as it moves down, or scrolls. */
    static const char down[2 * MAX_ROWS + 1] = "\033D\033D\033D\033D\033D\033D\033D\033D";
    struct winsize window = {0};

    ioctl(STDERR_FILENO, TIOCGWINSZ, &window);
    if (window.ws_row && row >= window.ws_row)
        return;
    /* A line that wraps cannot be drawn over. No character takes more columns than it has bytes. */
    size_t length = strnlen(line, window.ws_col ? window.ws_col - 1U : 79);
    while ((line[length] & 0xc0) == 0x80)
        length--;
    show("%.*s\033[%dA\0337\033[%dB\r%.*s\033[K\0338", 2 * row, down, row, row, (int)length, line);
}

static bool await_redraw(struct meter *meter)
{
    struct timespec deadline = timespec_from_ns(now_ns() + REDRAW_NS);

    return sem_clockwait(&meter->stop, CLOCK_MONOTONIC, &deadline) != 0;
}

static void *keep_drawing(void *arg)
{
    struct meter *meter = arg;
    struct sample samples[SAMPLES] = {0};
    char line[LINE_SIZE];
    int row = 0;

    for (unsigned turn = 0; await_redraw(meter); turn++) {
        struct sample *oldest = &samples[turn % SAMPLES], now = sample_now(meter);

        oldest->ns = max_u64(oldest->ns, meter->started_ns);
        describe(meter, *oldest, now, line);
        *oldest = now;
        if (may_draw() && (row || (row = claim_row())))
            draw(row, line);
    }
    return NULL;
}

void meter_start(struct meter *meter, const char *verb, const char *channel, enum meter_style style)
{
    const char *term = getenv("TERM");
    struct error ignored; /* the frames matter more than their rate */

    meter->verb = verb;
    meter->channel = channel;
    meter->is_shown = style != METER_SILENT && isatty(STDERR_FILENO);
    meter->is_live = meter->is_shown && style == METER_LIVE && !(term && strcmp(term, "dumb") == 0) &&
                     sem_init(&meter->stop, 0, 0) == 0 &&
                     thread_start(&meter->thread, "meter", keep_drawing, meter, &ignored) == 0;
}

void meter_count(struct meter *meter, uint64_t frame_size)
{
    if (meter->started_ns == 0)
        meter->started_ns = now_ns();
    meter->frames++;
    meter->bytes += frame_size;
}

/* The other meters draw their rows again soon. */
static const char *eraser(const struct meter *meter)
{
    return meter->is_live && may_draw() ? ERASE_BELOW : "";
}

void meter_note(const struct meter *meter, const char *format, ...)
{
    char raw[LINE_SIZE], line[LINE_SIZE];
    va_list args;

    if (!meter->is_shown)
        return;
    va_start(args, format);
    vsnprintf(raw, sizeof(raw), format, args);
    va_end(args);
    show("%s%s\n", eraser(meter), text_printable(line, sizeof(line), raw));
}

void meter_stop(struct meter *meter, bool with_total)
{
    struct sample now = sample_now(meter);
    char line[LINE_SIZE];

    if (meter->is_live) {
        sem_post(&meter->stop);
        pthread_join(meter->thread, NULL);
        sem_destroy(&meter->stop);
        show("%s", eraser(meter));
    }
    if (with_total && now.frames > 1) {
        /* The clock started when the first frame had passed. */
        describe(meter, (struct sample){meter->started_ns, 1, now.bytes / now.frames}, now, line);
        meter_note(meter, "%s", line);
    } else if (with_total) {
        meter_note(meter, "%" PRIu64 " frame%s %s %s", now.frames, plural(now.frames), meter->verb, meter->channel);
    }
}
