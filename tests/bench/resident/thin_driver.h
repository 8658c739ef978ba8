#pragma once

#include <stdbool.h>

/* For the calling thread. */
__attribute__((visibility("default"))) void thin_driver_set_idle(bool idle);
