/* The controls of the thin driver. Both are for the calling thread. */
#pragma once

#include <stdint.h>

__attribute__((visibility("default"))) void thin_driver_begin_idling(void);
__attribute__((visibility("default"))) uint64_t thin_driver_end_idling(void); /* the calls that it has answered */
