/* Finds the functions behind the hooks. No driver is ever loaded for this: only the program does that. */
#pragma once

#include "client/preload/table.h"

/* The function in the driver or in NVML, or NULL. It lasts only as long as the program keeps that library loaded. */
void *real_in_driver(const struct call *call);

/* Gives a hook the driver's answer to cuGetProcAddress, unless it finds its function by the exported name. */
void real_offer(const struct call *call, void *function);
