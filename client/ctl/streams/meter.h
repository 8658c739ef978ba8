/*
 * The rate of `send` or `receive`, on standard error if that is a terminal. A thread draws it, so that it falls to 0
 * while the command is blocked.
 *
 * Each meter on a terminal has a row of its own below the cursor. The cursor's row is left to other programs of the
 * pipeline, such as FFmpeg, which draw their progress there.
 */
#pragma once

#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>

#include "common/base.h"

struct meter {
    const char *verb, *channel; /* "sent to", and its name */
    bool is_shown, is_live;
    _Atomic uint64_t frames, bytes;
    _Atomic uint64_t started_ns; /* 0 before the first frame */

    pthread_t thread;
    sem_t stop;
};

enum meter_style {
    METER_SILENT,
    METER_LINES, /* notes and the total, but nothing that is redrawn */
    METER_LIVE,
};

/* Does less than `style` asks where the terminal cannot do it. The strings are borrowed. */
void meter_start(struct meter *meter, const char *verb, const char *channel, enum meter_style style);

void meter_count(struct meter *meter, uint64_t frame_size);

/* A line that stays. */
__attribute__((format(printf, 2, 3))) void meter_note(const struct meter *meter, const char *format, ...);

/* Erases it. Accepts a meter that is all zero. */
void meter_stop(struct meter *meter, bool with_total);
