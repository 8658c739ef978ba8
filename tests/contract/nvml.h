/* NVML's calls, in a program that also starts where there is none: NVML(nvmlInit_v2)(). */
#pragma once

#include <dlfcn.h>

#include "tests/fakecuda/nvml/nvml.h"
#include "tests/support/check.h"
#include "tests/support/device.h"

#define NVML(function) ((__typeof__(&function))nvml_symbol(#function))

static inline void *nvml_symbol(const char *name)
{
    void *library = dlopen("libnvidia-ml.so.1", RTLD_NOW);

    if (!library && !device_is_fake())
        skip_because("the machine has no NVML");
    MUST(library && dlsym(library, name));
    return dlsym(library, name);
}
