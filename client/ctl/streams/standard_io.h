/* Standard input and output, unbuffered. They may be non-blocking, and a signal (see signals.h) ends every wait. */
#pragma once

#include "common/base.h"
#include "common/error.h"

/* Call these before connecting, since the socket would take the number of a closed descriptor. */
int input_check(struct error *err);
int output_check(struct error *err);

/* *done is less than `size` only at the end of the input. */
int input_read(void *to, size_t size, size_t *done, struct error *err);

int output_write(const void *bytes, size_t size, struct error *err);

/* If the reader has gone, does what a write would: raises SIGPIPE, and fails. */
int output_check_reader(struct error *err);

bool output_is_pipe(void);

/* For a pipe: waits until all in it has been read. Fails as above if the reader goes first. */
int output_await_reader(struct error *err);

/* If fd is a pipe, makes room in it for a frame, as far as the system allows. */
void pipe_enlarge(int fd, size_t frame_size);
