#include "client/preload/pooled_wait.h"

#include <stdlib.h>

#include "client/preload/current_context.h"
#include "client/preload/membership.h"

/* It outlasts cuCtxDisablePeerAccess, which is not said to wait for the work that has been queued. */
struct access {
    struct list link;
    CUcontext owner, peer;
};

static struct {
    pthread_rwlock_t lifetimes; /* see peers_hold(); taken before `lock` */
    pthread_mutex_t lock;       /* for the list */
    struct list accesses;
    atomic_bool has_any;
} peers = {.lifetimes = PTHREAD_RWLOCK_INITIALIZER,
           .lock = PTHREAD_MUTEX_INITIALIZER,
           .accesses = {&peers.accesses, &peers.accesses}};

/* Freeing nothing passes through the same checks. A driver may also object to the argument, and that comes last. */
CUresult check_call(void)
{
    CUresult result = REAL(cuMemFree_v2)(0);

    return result == CUDA_ERROR_INVALID_VALUE ? CUDA_SUCCESS : result;
}

/* ---- Peers ---- */

/* Takes it. */
static void add_access(struct access *fresh)
{
    bool is_known = false;

    pthread_mutex_lock(&peers.lock);
    list_for_each(struct access, access, &peers.accesses, link)
        is_known |= access->owner == fresh->owner && access->peer == fresh->peer;
    if (is_known)
        free(fresh);
    else
        list_append(&peers.accesses, &fresh->link);
    peers.has_any = true;
    pthread_mutex_unlock(&peers.lock);
}

/* Peers can reach a VMM node from the start, and the driver itself gives them access to an IPC node here. */
CUresult hook_cuCtxEnablePeerAccess(CUcontext owner, unsigned flags)
{
    CUcontext peer;

    if (!is_counting() || REAL(cuCtxGetCurrent)(&peer) != CUDA_SUCCESS)
        return REAL(cuCtxEnablePeerAccess)(owner, flags);

    struct access *access = malloc(sizeof(*access));
    CUresult result = access ? REAL(cuCtxEnablePeerAccess)(owner, flags) : CUDA_ERROR_OUT_OF_MEMORY;
    /* The driver may have enabled it by itself, for an IPC handle. */
    if (!access || (result != CUDA_SUCCESS && result != CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED)) {
        free(access);
        return result;
    }
    membership_note_cuda_use();
    *access = (struct access){.owner = owner, .peer = peer};
    add_access(access);
    return result;
}

void peers_hold(bool alone)
{
    (alone ? pthread_rwlock_wrlock : pthread_rwlock_rdlock)(&peers.lifetimes);
}

void peers_release(void)
{
    pthread_rwlock_unlock(&peers.lifetimes);
}

void peers_forget(CUcontext ended)
{
    pthread_mutex_lock(&peers.lock);
    list_for_each_safe(struct access, access, &peers.accesses, link) {
        if (access->owner != ended && access->peer != ended)
            continue;
        list_remove(&access->link);
        free(access);
    }
    pthread_mutex_unlock(&peers.lock);
}

/* In the order of their handles, since the list may change between two steps. NULL gives the first. */
static CUcontext peer_after(CUcontext owner, CUcontext last)
{
    CUcontext next = NULL;

    pthread_mutex_lock(&peers.lock);
    list_for_each(struct access, access, &peers.accesses, link)
        if (access->owner == owner && (uintptr_t)access->peer > (uintptr_t)last &&
            (!next || (uintptr_t)access->peer < (uintptr_t)next))
            next = access->peer;
    pthread_mutex_unlock(&peers.lock);
    return next;
}

/* ---- Waiting ---- */

static bool is_about_capture(CUresult result)
{
    return result >= CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED && result <= CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD;
}

bool peers_wait(CUcontext owner)
{
    bool has_waited = true, pushed;

    for (CUcontext peer = NULL; (peer = peer_after(owner, peer));) {
        if (context_enter(peer, &pushed) != CUDA_SUCCESS)
            continue;
        has_waited &= !is_about_capture(REAL(cuCtxSynchronize)());
        context_leave(pushed);
    }
    return has_waited;
}

CUresult wait_for_users(CUcontext context, bool *has_waited)
{
    bool pushed;

    CUresult result = context_enter(context, &pushed);
    if (result != CUDA_SUCCESS)
        return result;
    result = check_call();
    CUresult waited = result == CUDA_SUCCESS ? REAL(cuCtxSynchronize)() : result;
    context_leave(pushed);

    *has_waited = waited == CUDA_SUCCESS;
    if (*has_waited && peers.has_any) {
        peers_hold(false);
        *has_waited = peers_wait(context);
        peers_release();
    }
    return is_about_capture(waited) ? result : waited;
}
