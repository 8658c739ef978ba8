/*
 * The checks that a container runtime runs on the machine, as `gpupoolctl cdi --hook CHECK`, with the container's state
 * on standard input. They change nothing in the container.
 */
#pragma once

#include "common/error.h"

/* With the tenant's name after it. Before the start: fails if the container was also given another tenant. */
#define HOOK_TENANT "tenant="

/* At the start: warns on the container's standard error if its programs will not load the preloaded library. */
#define HOOK_LIMITED "limited"

int hook_run(const char *check, struct error *err);
