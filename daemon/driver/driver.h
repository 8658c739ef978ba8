/*
 * The daemon's way to one GPU. The daemon never loads the driver itself: after a sticky error CUDA promises nothing
 * more to that process, a failed cuInit may be remembered, and the GPUs are counted only once. So a child of the
 * daemon, the GPU's *driver process*, makes the calls, and is replaced when it breaks or dies. That is a *loss*.
 *
 * A loss ends the IPC nodes, and whatever was growing or being copied. A finished VMM node is only a descriptor of the
 * daemon's, and stays. No context is ever reset, since that would free IPC nodes under the clients that map them.
 *
 * Unless they say otherwise the calls block, and belong on the device's worker.
 */
#pragma once

#include <sys/types.h>

#include "daemon/driver/message.h"

struct driver;

/* Something in a driver process. All zero is nothing. */
struct driver_object {
    uint64_t id;
    uint64_t losses; /* of its driver when it was made */
};

/* A call that the process has left unanswered for a long time. All zero is none. */
struct driver_silence {
    uint64_t call; /* its number, which is never reused */
    uint64_t seconds;
    pid_t pid;
    const char *task; /* such as "free memory" */
};

/* ---- These do not block. ---- */

/* Starts nothing. Borrows an eventfd, which it writes after every ten seconds of a silence, and at its end. */
int driver_new(const struct uuid *uuid, int silence_fd, struct driver **out, struct error *err);

/* For a stop. No process is started from now on, and in two seconds the calls fail that are still unanswered. */
void driver_cancel(struct driver *driver);

struct driver_silence driver_silence(struct driver *driver);

/* Fails that call, as a loss, if it is still unanswered. */
void driver_give_up(struct driver *driver, uint64_t call);

/* How many there have been. `last` may be NULL, and is set only if there has been one. */
uint64_t driver_losses(struct driver *driver, struct error *last);

/* ---- These do. ---- */

void driver_free(struct driver *driver); /* accepts NULL */

/* Starts a process unless there is one. So does any call that begins something. */
int driver_start(struct driver *driver, struct gpu_facts *out, struct error *err);

/* Counts a loss if the process has died. */
void driver_check(struct driver *driver);

/* Makes and clears one more slice. Done when backing->filled equals the size. After a failure, call driver_destroy().
 */
int driver_grow(struct driver *driver, enum node_kind kind, struct backing *backing, struct driver_object *node,
                struct error *err);
void driver_destroy(struct driver *driver, struct backing *backing, struct driver_object *node);

/* A copy between a GPU node and a host node, which is sealed at the end if it was written. Zero what is not listed. */
struct driver_copy {
    bool to_host;
    enum node_kind kind;
    const struct backing *backing; /* of the GPU node */
    struct driver_object node;     /* likewise */
    int host_fd;
    uint64_t size;
    uint64_t pin_as; /* for a load: if not 0, the host node's id, under which it stays pinned for later loads */

    struct driver_object object;
    int status; /* after the last step */
    struct error err;
};

/* Says whether that was the last step. With `cancelled` it is, and the copy is incomplete. */
bool driver_copy_step(struct driver *driver, struct driver_copy *copy, bool cancelled);

/*
 * Unpins and unmaps one more slice of a host node that no copy is using, and says whether that was the last. It starts
 * no process, and accepts a node that is not pinned: pins also end with a loss, and with driver_rest().
 */
bool driver_unpin_step(struct driver *driver, uint64_t host_node);

int driver_free_memory(struct driver *driver, uint64_t *out, struct error *err);

/* Gives up the pins and the CUDA context. The process must have no object. */
void driver_rest(struct driver *driver);
