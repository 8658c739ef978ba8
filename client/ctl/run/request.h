/* What the command line of `run` asks for. */
#pragma once

#include "client/ctl/command.h"

enum {
    MAX_GPUS = 16
};

struct run_request {
    char **argv; /* the program's */
    const char *label;
    char command[PROTOCOL_MAX_TEXT + 1];
    struct job_setting job;
    struct size_spec reserve; /* on each GPU; its value is 0 for none */
    int64_t reserve_wait_ms;  /* -1 for good */
    struct device_spec devices[MAX_GPUS];
    size_t n_devices;
};

/* Needs no daemon. It also gives the job its id, and its place in line. */
int run_request_read(const struct invocation *ctl, struct run_request *out, struct error *err);
