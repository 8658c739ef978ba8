/* A command describes its arguments and options. main.c parses them, prints the help and reports the error. */
#pragma once

#include "client/lib/session/rpc.h"

enum {
    MAX_OPTIONS = 13,
    WRONG_USAGE = -1, /* besides the statuses: exit with 2 and point at --help */
    EXIT_OWN_FAILURE = 125,
};

struct command_option {
    const char *name;  /* without the dashes */
    const char *value; /* what to call it in the help; NULL if it takes none */
    const char *help;
};

#define OPTION_JSON                                                                                                    \
    {                                                                                                                  \
        "json", NULL, "print JSON"                                                                                     \
    }

struct invocation {
    const struct command *command;
    const char *socket; /* never NULL */
    char **args;
    int n_args;
    const char *values[MAX_OPTIONS]; /* ask option_value() */
    gpupool *pool;                   /* after ctl_connect(); main() disconnects */
    int exit_status;                 /* if a command sets it, it replaces the usual one */
};

struct command {
    const char *name;
    const char *arguments; /* "NAME [TAG]", or NULL */
    int min_args, max_args;
    bool runs_program;   /* as with env, the options end at the first argument, and every failure is EXIT_OWN_FAILURE */
    const char *summary; /* for the list of commands */
    const char *details; /* lines of at most 80 columns, each ending in a newline; or NULL */
    struct command_option options[MAX_OPTIONS];
    int (*run)(struct invocation *ctl, struct error *err); /* 0, a gpupool_status or WRONG_USAGE */
};

#define usage_error(err, ...) (error_format(err, __VA_ARGS__), WRONG_USAGE)

/* NULL if the option was not given; "" for a given one that takes no value. */
const char *option_value(const struct invocation *ctl, const char *name);

static inline bool option_given(const struct invocation *ctl, const char *name)
{
    return option_value(ctl, name) != NULL;
}

/* An unset shell variable must not pass for a choice. */
int refuse_empty_values(const struct invocation *ctl, struct error *err);

/* Leaves *out as it is if the option was not given. */
int option_count(const struct invocation *ctl, const char *name, uint64_t max, uint64_t *out, struct error *err);

int parse_mode(const char *typed, uint32_t *out, struct error *err);

/* For a command that is about to write raw bytes to standard output. */
int refuse_terminal_output(struct error *err);

/* Passes on the status of a public call, with gpupool_last_error() as its sentence. */
static inline int library_result(gpupool_status status, struct error *err)
{
    return status == GPUPOOL_OK ? 0 : error_set(err, status, "%s", gpupool_last_error());
}

/* Sets ctl->pool, unless it is set. Check the usage first, so that a mistake is named also without a daemon. */
int ctl_connect(struct invocation *ctl, struct error *err);

/* These connect if need be. Read call->reply->stats or ->clients, then call_end(). */
int ctl_fetch_stats(struct invocation *ctl, struct call *call, struct error *err);
int ctl_fetch_clients(struct invocation *ctl, struct call *call, struct error *err);

/* The one device of the daemon's that fits. The result borrows from `stats`. */
int ctl_find_device(const Wire__Stats *stats, const struct device_spec *spec, const Wire__Device **out,
                    struct error *err);

/* Finds a device as typed (host, cuda:N, N or a UUID) among the daemon's, which numbers the GPUs. Connects. */
int ctl_device_uuid(struct invocation *ctl, const char *typed, struct uuid *out, struct error *err);

/* The same as a `device` argument for the library: this process's ordinal, or GPUPOOL_HOST. */
int ctl_device_ordinal(struct invocation *ctl, const char *typed, int *out, struct error *err);
