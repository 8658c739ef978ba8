/* What dlsym answers for a name that has a hook. */
#pragma once

#include "client/preload/table.h"

/*
 * False if the look-up is to run as it would without this library. Otherwise *answer is set, and dlerror() has a
 * message exactly if that is NULL.
 */
bool substitute(const struct call *call, void *handle, const void *caller, void **answer);
