/* A private gpupoold, for tests and benchmarks alike. Nothing here needs cmocka or the client library. */
#pragma once

#include "common/list.h"
#include "proto/protocol.h"
#include "tests/support/manager.h"

/* Zero, or NULL for the whole struct, means the default. The strings must last as long as the daemon. */
struct daemon_options {
    const char *max_size;
    const char *idle_timeout;
    const char *sharing; /* default: the kind in $GPUPOOL_TEST_DEVICE, if it is one; "" passes no flag */
    const char *config;  /* the text of its config file */
    const char *store;   /* the socket of a store program, which the test runs */
    bool watch_config;
    bool managed;        /* under the stand-in for systemd, so that it can be restarted without loss */
    int store_capacity;  /* if managed; default 1024; -1 for no store */
    bool private_socket; /* leave the socket's mode as the daemon set it, rather than opening it to all users */
    struct process_options process; /* at most four variables */
};

struct daemon {
    pid_t pid; /* 0 while it is down */
    struct path socket, config, log;
    struct manager *manager;       /* NULL unless managed */
    struct daemon_options options; /* may be changed before the next daemon_launch() */
    unsigned files_at_rest, earlier_runs;
    struct list link;
};

/* Returns once it answers. Sets $GPUPOOL_SOCKET, so that contexts and children find it. */
struct daemon *daemon_start(const struct daemon_options *options);

/*
 * Fails unless every session, byte and descriptor has come back and the daemon then exits with 0 on SIGTERM; frees it.
 * So remove your bundles first. A daemon that is down is only freed.
 */
void daemon_finish(struct daemon *daemon);
void daemons_finish(void); /* all that are left */

void daemon_kill(struct daemon *daemon);      /* SIGKILL, and waits for its end */
void daemon_terminate(struct daemon *daemon); /* SIGTERM, and fails unless it exits with 0 */
void daemon_launch(struct daemon *daemon);    /* starts it again, and returns once it answers */
void daemon_spawn(struct daemon *daemon);     /* the same without waiting, for a start that should fail */
int daemon_wait(struct daemon *daemon);       /* its exit status, when it ends by itself */

void daemon_restart(struct daemon *daemon, int signal);        /* SIGKILL or SIGTERM, then daemon_launch() */
void daemon_reload(struct daemon *daemon, const char *config); /* rewrites the file and sends SIGHUP; does not wait */
unsigned daemon_logged(const struct daemon *daemon, const char *part); /* how often, over all its runs */

/* Each of the rest is a short session of the caller's user. `device` is -1 for the host, or N for its "cuda:N". */

struct device_stats {
    uint64_t limit, reserved_bytes, peak_reserved_bytes, leased_bytes, idle_bytes, idle_nodes, nodes;
    uint64_t driver_allocations, driver_frees, bundle_bytes, channel_bytes, freeing_bytes, refusals, waiting;
    uint64_t driver_restarts, switches, evictions, wakes, waiting_wakes, host_copy_bytes;
    bool has_context, unavailable;
};

struct client_stats {
    uint64_t session;
    uid_t uid;
    pid_t pid;
    char label[PROTOCOL_MAX_TEXT + 1];
    Wire__Client__State state;
    bool silent;
    uint64_t bytes, leased_bytes, deferred_bytes; /* over all devices */
    unsigned kinds;                               /* a bit for each Wire__Kind that it holds */
};

struct device_stats daemon_stats(const struct daemon *daemon, int device);
struct device_stats daemon_unavailable(const struct daemon *daemon); /* the first such GPU; all zero if there is none */
size_t daemon_clients(const struct daemon *daemon, struct client_stats *out, size_t capacity); /* how many there are */
struct client_stats daemon_client(const struct daemon *daemon, pid_t pid); /* all zero if it has no session */
void daemon_release(const struct daemon *daemon);                          /* as `gpupoolctl release` */
