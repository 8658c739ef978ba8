/*
 * The memory that `run --reserve` waits for before its program starts. The daemon keeps a reservation for as long as
 * the job lives, and the runner tells it to each restarted daemon. A process has one.
 */
#pragma once

#include "client/ctl/run/gpus.h"
#include "client/lib/session/background.h"

/* For the runner's context. It says why the job has to wait, and renews the reservation after a restart. */
extern const struct listener reservation_listener;

/* Waits until every GPU's part is granted. */
int reservation_take(gpupool *pool, const struct chosen_gpus *gpus, int64_t wait_ms, struct error *err);
