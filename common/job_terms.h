/* What every session of a job knows of it. See JobTerms in proto/job.proto. */
#pragma once

#include "common/units.h"

struct job_terms {
    uint64_t id; /* 0 outside a job */
    struct size_spec max_size;
    uint32_t revision;
    uint64_t started_ns;
    bool is_runner;
};
