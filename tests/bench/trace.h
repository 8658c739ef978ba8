/*
 * A trace is a program's allocations and frees. In a file, a line is `a ID BYTES` or `f ID`; ids count up from 1.
 * Whatever the file leaves live is freed at the trace's end, so that it can be played again.
 */
#pragma once

#include "common/base.h"

struct trace_step {
    size_t allocation; /* its index */
    bool is_free;
};

struct trace {
    struct trace_step *steps;
    size_t n_steps;
    uint64_t *sizes; /* by allocation */
    size_t n_allocations;
    uint64_t peak_live;
};

/* Fails the benchmark, naming the line, if the file is no trace. */
struct trace trace_read(const char *path);

/* A small one, shaped like the training of a model, and always the same. */
struct trace trace_generate(void);

void trace_free(struct trace *trace);

/* Fails the benchmark if one pass was given a misaligned address, or two live allocations that overlap. */
void trace_check(const struct trace *trace, void *const *addresses);
