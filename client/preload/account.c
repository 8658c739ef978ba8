#include "client/preload/account.h"

#include <stdlib.h>
#include <sys/random.h>

#include "client/lib/session/background.h"
#include "client/lib/session/page.h"

#define REOPEN_INTERVAL_NS NS_PER_S

struct account *_Atomic accounts[MAX_GPUS];

static void account_free(struct account *account)
{
    page_free(account->page, sizeof(*account->page), account->page_fd);
    free(account);
}

/* Threads that race both make one, and one of them gives way. */
struct account *account_make(CUdevice device)
{
    struct account *account, *earlier = NULL;
    size_t size;
    CUuuid uuid;
    struct error ignored;

    if ((unsigned)device >= MAX_GPUS || REAL(cuDeviceGetUuid_v2)(&uuid, device) != CUDA_SUCCESS ||
        REAL(cuDeviceTotalMem_v2)(&size, device) != CUDA_SUCCESS || !(account = malloc(sizeof(*account))))
        return NULL;
    membership_note_cuda_use();
    *account = (struct account){.device = device, .gpu_size = size, .lock = PTHREAD_MUTEX_INITIALIZER};
    memcpy(account->uuid.bytes, uuid.bytes, sizeof(uuid.bytes));
    account->page = page_new("gpupool-account", sizeof(*account->page), &account->page_fd, &ignored);
    if (account->page && getrandom(&account->key, sizeof(account->key), 0) > 0) {
        account->page->limit = job_limit(size);
        if (atomic_compare_exchange_strong(&accounts[device], &earlier, account))
            return account;
    }
    account_free(account);
    return earlier;
}

static int open_locked(struct account *account, gpupool *pool, struct error *err)
{
    struct call call = {CALL_INIT, .fds = {account->page_fd}, .n_fds = 1, .resumable = true};
    Wire__JobRequest request = WIRE__JOB_REQUEST__INIT;
    Wire__OpenAccount message = WIRE__OPEN_ACCOUNT__INIT;

    message.device = uuid_to_wire(&account->uuid);
    message.key = account->key;
    request.body_case = WIRE__JOB_REQUEST__BODY_OPEN;
    request.open = &message;
    int rc = job_call(pool, &call, &request, err);
    if (rc == GPUPOOL_E_NO_DEVICE && !atomic_exchange(&account->is_unserved, true))
        session_wake(pool);
    if (rc != 0)
        return rc;
    account->is_unserved = false;
    /* The daemon has ended the earlier hold itself. */
    rpc_forget(pool, account->id);
    account->id = call.request.id;
    account->generation = call.generation;
    call_end(&call);
    return 0;
}

static bool is_open(const struct account *account, gpupool *pool)
{
    return account->id != 0 && account->generation == rpc_session(pool).generation;
}

int account_open(struct account *account, gpupool *pool, uint64_t *id, struct error *err)
{
    pthread_mutex_lock(&account->lock);
    int rc = is_open(account, pool) ? 0 : open_locked(account, pool, err);
    *id = account->id;
    pthread_mutex_unlock(&account->lock);
    return rc;
}

void account_allow_alone(struct account *account, uint64_t bytes)
{
    pthread_mutex_lock(&account->lock);
    if (!is_open(account, job_context()))
        account->page->allowed = bytes;
    pthread_mutex_unlock(&account->lock);
}

void accounts_reopen(gpupool *pool)
{
    struct error ignored;
    uint64_t id;

    for (CUdevice device = 0; device < MAX_GPUS; device++)
        if (accounts[device])
            account_open(accounts[device], pool, &id, &ignored);
}

uint64_t accounts_poll(gpupool *pool, uint64_t now)
{
    static uint64_t reopen_at;
    bool any_unserved = false;

    for (CUdevice device = 0; device < MAX_GPUS; device++)
        any_unserved |= accounts[device] && accounts[device]->is_unserved;
    if (any_unserved && now >= reopen_at) {
        accounts_reopen(pool);
        reopen_at = now + REOPEN_INTERVAL_NS;
    }
    return any_unserved ? reopen_at : NEVER;
}

void accounts_note_new_limit(void)
{
    for (CUdevice device = 0; device < MAX_GPUS; device++)
        if (accounts[device] && accounts[device]->is_unserved)
            account_allow_alone(accounts[device], 0);
}
