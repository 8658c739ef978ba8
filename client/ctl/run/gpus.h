/* The GPUs that `run` shows to its program, and reserves memory on. */
#pragma once

#include "client/ctl/run/request.h"
#include "common/text.h"

struct chosen_gpu {
    struct uuid uuid;
    struct text name; /* the daemon's */
    uint64_t size;
    uint64_t reserve; /* in bytes */
};

struct chosen_gpus {
    struct chosen_gpu each[MAX_GPUS];
    size_t count;
};

/* What the driver has said about the program's device 0. */
struct first_gpu {
    struct uuid uuid;
    struct error err; /* its status is 0 if there is such a GPU */
};

/* Asks the driver, if the request depends on it. This forks, so call it while the process has one thread. */
int gpus_find_first(const struct run_request *request, struct first_gpu *out, struct error *err);

/* Finds the request's GPUs among the daemon's. If it names any, this sets CUDA_VISIBLE_DEVICES. */
int gpus_choose(struct invocation *ctl, const struct run_request *request, const struct first_gpu *first,
                struct chosen_gpus *out, struct error *err);
