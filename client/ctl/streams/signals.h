/*
 * SIGINT, SIGTERM, SIGHUP and SIGPIPE end `send` and `receive` as they end cat, but only once the channel has been
 * told. One that was ignored when the program started stays ignored.
 */
#pragma once

#include "common/error.h"

/* From now on such a signal interrupts the waits of `pool`, and makes every read, write or poll of `fd` fail. */
int signals_catch(gpupool *pool, int fd, struct error *err);

/* GPUPOOL_E_INTERRUPTED, with the name of the signal, once one has come. */
int signals_check(struct error *err);

/* Dies by the signal if one has come. Otherwise later ones end the process at once. */
void signals_release(void);
