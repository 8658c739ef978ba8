/* How main.c sets up the reporting of one benchmark. */
#pragma once

#include "tests/bench/bench.h"

struct report_settings {
    const char *benchmark;
    struct bench_args args;
    bool json;
};

extern struct report_settings report_settings;
