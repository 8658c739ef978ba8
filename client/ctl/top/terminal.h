/* The terminal while `top` has it: its alternate screen, keys without Enter, and signals that leave it usable. */
#pragma once

#include <signal.h>
#include <termios.h>

#include "common/error.h"

struct terminal {
    unsigned width, height;
    int keys;    /* standard input, or -1 if that is no terminal */
    int signals; /* a signalfd */
    struct termios saved;
};

enum terminal_event {
    TERMINAL_WOKEN, /* `wake` is readable */
    TERMINAL_REDRAW,
    TERMINAL_QUIT,
};

/* Blocks the signals that it handles, so call it before starting threads. */
int terminal_open(struct terminal *terminal, struct error *err);
void terminal_close(struct terminal *terminal);

/* Shows as much of `frame` as fits. It holds printable text, newlines and colours. */
void terminal_draw(const struct terminal *terminal, const char *frame);

/* Asks for a redraw after timeout_ms at the latest. */
enum terminal_event terminal_wait(struct terminal *terminal, int wake, int timeout_ms);
