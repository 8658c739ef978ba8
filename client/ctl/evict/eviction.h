/* One run of `evict`: what it has chosen, and the pool before and after. */
#pragma once

#include "client/ctl/evict/targets.h"
#include "client/ctl/snapshot.h"

struct eviction {
    enum {
        BY_PID,
        BY_USER,
        BY_JOB
    } way;
    uint64_t id; /* the pid or the uid */
    bool dry_run;
    uint64_t grace_ms;
    struct snapshot before, after;
    const Wire__JobInfo **jobs; /* of `before`: those that end as a whole */
    size_t n_jobs;
    struct targets targets;
};

/* The report, on standard output. */
void eviction_print_json(const struct eviction *eviction);
void eviction_print_lines(const struct eviction *eviction);
