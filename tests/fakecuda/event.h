/* Events, of one process and between processes. */
#ifndef FAKECUDA_EVENT_H
#define FAKECUDA_EVENT_H

#include "tests/fakecuda/context.h"

void event_free_all_of(const struct context *context);

#endif
