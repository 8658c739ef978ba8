/*
 * Requests to the daemon. Any number of threads may call at once. Whoever waits for a reply reads the socket itself, so
 * a round trip involves no other thread. A lost connection is made again, and the request sent again, unless `once`.
 */
#pragma once

#include "client/lib/session/connection.h"

struct call {
    Wire__Request request;     /* the caller fills in the body; rpc_call() sets the id, which also names the hold */
    int fds[PROTOCOL_MAX_FDS]; /* to send; borrowed */
    unsigned n_fds;
    bool resumable;               /* success makes a hold that is declared to a restarted daemon, until rpc_release() */
    bool slow;                    /* the daemon may wait for memory, a driver or another client before it answers */
    bool once;                    /* it means nothing to a restarted daemon, or must not happen twice */
    bool now_or_never;            /* it fails rather than wait for a connection */
    uint64_t deadline;            /* for the reply, after which the status is GPUPOOL_E_TIMEOUT; 0 for none */
    Wire__Reply__BodyCase expect; /* any other body is a protocol error */
    bool (*should_cancel)(void *arg); /* may cancel a wait; asked at least once a slice, with the connection locked */
    void *arg;

    Wire__Reply *reply;              /* on success, until call_end() */
    int reply_fds[PROTOCOL_MAX_FDS]; /* closed by call_end(); to keep one, set its slot to -1 and see fork.h */
    unsigned n_reply_fds;
    uint64_t generation; /* of the connection that answered */
};

#define CALL_INIT .request = WIRE__REQUEST__INIT

/* Makes the context's first connection. */
int rpc_connect(gpupool *pool, struct error *err);

/* Returns the daemon's status and sentence. After a failure there is no hold, and call_end() is not needed. */
int rpc_call(gpupool *pool, struct call *call, struct error *err);
void call_end(struct call *call);

/* rpc_call(), with this as the request's body. */
int rpc_call_job(gpupool *pool, struct call *call, Wire__JobRequest *request, struct error *err);

/*
 * Sends a request that has no reply, setting its id. Never blocks, and never reconnects. Says whether the daemon of
 * that generation can read it now; if not, it was dropped, or may be held up, and goes before any later call.
 */
bool rpc_post(gpupool *pool, Wire__Request *request, uint64_t generation);

/* Ends a hold. Never blocks, and cannot fail: a daemon that misses it learns at the next hello, or at our exit. */
void rpc_release(gpupool *pool, uint64_t id, unsigned flags);

/* Stops declaring a resumable hold that some other request is about to end. */
void rpc_forget(gpupool *pool, uint64_t id);

/* Returns once the daemon has handled everything sent so far. */
int rpc_ping(gpupool *pool, struct error *err);

/* The same, as the last request of a context, and only until the deadline. */
void rpc_goodbye(gpupool *pool, uint64_t deadline);

/* For the background thread. Left unread, the reply to a call that was given up would pin memory through its
 * descriptors. */
void rpc_discard_late_replies(gpupool *pool);

struct session_info {
    uint64_t generation; /* counts this context's connections, from 1; 0 while there is none */
    uint64_t id;         /* the daemon's name for the session */
    uint32_t uid;        /* ours, as the daemon sees it */
    bool admin;
};

/* Makes no system call. */
struct session_info rpc_session(gpupool *pool);
