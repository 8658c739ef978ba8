/*
 * With --pool, cuMemAlloc and cuMemAllocPitch are served from the leases of the job's context. The daemon counts those
 * against the job, so no account does. In either mode, a process can open another's pooled memory by IPC handle.
 *
 *   pooled.c         allocating, and the room in the leases      pooled_table.h   what the program has been given
 *   pooled_free.c    frees, and the end of a CUDA context        pooled_wait.h    the GPU work that a free waits for
 *   pooled_query.c   questions about a pointer                   pooled_ipc.c     IPC handles
 */
#pragma once

#include "client/preload/account.h"

/*
 * An address at which nothing is ever mapped. The driver takes any address in a node for a valid one, and might even
 * unmap the node. So a call that must fail is given this one instead, and then fails in the driver's own way.
 */
#define NOWHERE ((CUdeviceptr)512)

/* Set before the first node is mapped. */
extern atomic_bool pooled_has_begun;

/* The job's context, or NULL if it has mapped nothing for this process. */
static inline gpupool *pooled_context(void)
{
    return atomic_load_explicit(&pooled_has_begun, memory_order_acquire) && is_counting() ? job_context() : NULL;
}

bool pooled_has_slowly(CUdeviceptr address);

/* Whether the address lies in one of the pool's nodes. It need not be that of a live allocation. */
static inline bool pooled_has(CUdeviceptr address)
{
    return atomic_load_explicit(&pooled_has_begun, memory_order_relaxed) && pooled_has_slowly(address);
}

/* ---- Allocating and freeing ---- */

struct rows {
    size_t width, height;
    unsigned element_size;
};

/*
 * The account is that of the current context's GPU, or NULL. False leaves the call to the driver: the arguments are
 * wrong, or the pool cannot serve for another reason than a lack of room.
 */
bool pooled_alloc(struct account *account, CUdeviceptr *out, size_t size, CUresult *result);
bool pooled_alloc_rows(struct account *account, CUdeviceptr *out, size_t *pitch, struct rows rows, CUresult *result);

/* For an address that pooled_has(). */
CUresult pooled_free(CUdeviceptr address);
CUresult pooled_free_async(CUdeviceptr address, CUstream stream);
CUresult pooled_close(CUdeviceptr address);

/* ---- Around a call of the driver's that may end a context ---- */

struct ending {
    CUcontext context; /* NULL if it has nothing of ours */
    bool has_begun;
    gpupool *paused;
    uint64_t last_id; /* a buffer with a later id belongs to a new context, even if that has the same handle */
};

struct ending pooled_before_end(CUcontext context, bool is_primary);
void pooled_after_end(const struct ending *ending, bool has_ended);

/* ---- The room in the leases ---- */

uint64_t pooled_free_bytes(const struct uuid *gpu);

struct allocator;

/*
 * Trims the stream-ordered pools on the account's GPU and hands back its empty leases, and says whether there was any
 * such memory. It may wait for the GPU. `spared` is NULL, or an allocator whose refill sees to its own leases.
 */
bool give_up_spare_memory(struct account *account, const struct allocator *spared);

/* The account's allowed_alone, and the leases that have been given up since the daemon went away. */
uint64_t pooled_allowed_alone(const struct account *account);
void pooled_note_loss(gpupool *pool); /* for the background thread */
