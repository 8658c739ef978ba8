/*
 * An account counts what this process has taken from the driver on one GPU. Within its charge that is one atomic
 * operation on the page of proto/account.h. Beyond it, charge.c asks the daemon.
 */
#pragma once

#include "client/preload/hooks.h"
#include "client/preload/membership.h"
#include "proto/account.h"

enum {
    MAX_GPUS = 256
};

struct account {
    struct account_page *page;
    CUdevice device;
    struct uuid uuid;
    uint64_t gpu_size;
    int page_fd;
    uint64_t key;

    pthread_mutex_t lock;    /* for the rest; held across the request that opens it */
    uint64_t id, generation; /* of its hold and that hold's connection; 0 if it has never been open */
    atomic_bool is_unserved; /* the daemon does not know the GPU, so the process keeps to the limit by itself */
};

extern struct account *_Atomic accounts[MAX_GPUS];

/* NULL for a device that the driver does not know, or for lack of heap or descriptors. */
struct account *account_make(CUdevice device);

/* NULL if this process has counted nothing on the device. */
static inline struct account *account_find(CUdevice device)
{
    return (unsigned)device < MAX_GPUS ? accounts[device] : NULL;
}

static inline struct account *account_get(CUdevice device)
{
    struct account *account = account_find(device);

    return account ? account : account_make(device);
}

/* The driver packs small allocations together, and gives whole large pages to the others. */
static inline uint64_t size_in_driver(uint64_t size)
{
    uint64_t unit = size > MIB ? 2 * MIB : 512;

    return (min_u64(size, MAX_COUNT) + unit - 1) & ~(unit - 1);
}

/* Counts the bytes, if the charge covers them. */
static inline bool account_try(struct account *account, uint64_t bytes)
{
    struct account_page *page = account->page;
    uint64_t used = page->used;

    do {
        if (used + bytes > page->allowed)
            return bytes == 0;
    } while (!atomic_compare_exchange_weak(&page->used, &used, used + bytes));
    if (used + bytes <= page->allowed)
        return true;
    page->used -= bytes;
    return bytes == 0;
}

static inline void account_give_back(struct account *account, uint64_t bytes)
{
    account->page->used -= bytes;
}

/* Once the driver has really given what was counted. */
static inline void account_note_peak(struct account *account)
{
    uint64_t used = account->page->used, peak = account->page->peak;

    while (used > peak && !atomic_compare_exchange_weak(&account->page->peak, &peak, used))
        continue;
}

/* For what the driver has taken already. The daemon raises the charge when it next looks. */
static inline void account_force(struct account *account, uint64_t bytes)
{
    account->page->used += bytes;
    account_note_peak(account);
}

/* Opens it, unless it is open on the present connection. *id is its hold's. */
int account_open(struct account *account, gpupool *pool, uint64_t *id, struct error *err);

/* Lets the process use this much in all, unless the daemon has come back meanwhile. */
void account_allow_alone(struct account *account, uint64_t bytes);

/* For the background thread. */
void accounts_reopen(gpupool *pool);
void accounts_note_new_limit(void);

/* The daemon may begin to serve a GPU at any time, and must then learn what is on it. Returns when to call it again. */
uint64_t accounts_poll(gpupool *pool, uint64_t now);
