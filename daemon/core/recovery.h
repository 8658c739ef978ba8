/*
 * Recovery keeps a driver process running for one GPU. When that is lost, it logs why, gives up the IPC nodes, and
 * starts another; requests wait for that on the worker. If none starts, the GPU is unavailable, and survey.h takes
 * over. A call that hangs is logged, and at length counts as a loss, unless that would cost IPC nodes that are in use.
 */
#pragma once

#include "daemon/core/device.h"

int recovery_new(struct device *device, struct error *err);
void recovery_free(struct recovery *recovery); /* accepts NULL */

/* Starts a process for a GPU that is unavailable, and makes the GPU available if that works. */
void recovery_start(struct device *device);
bool recovery_is_starting(const struct device *device);

/* Call it first in the done() of a task that has used the driver. It may end bundles. Does nothing on the host. */
void recovery_notice_loss(struct device *device);

/* A child of the daemon has ended, and may be a driver process. */
void recovery_check_all(struct core *core);

/* A driver has written to core->silence_fd. */
void recovery_notice_silences(struct core *core);
