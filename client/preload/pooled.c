#include "client/preload/pooled.h"

#include "client/lib/find.h"
#include "client/lib/memory.h"
#include "client/lib/pool/reclaim.h"
#include "client/lib/upkeep.h"
#include "client/preload/cache.h"
#include "client/preload/capture_mode.h"
#include "client/preload/pooled_table.h"
#include "client/preload/pooled_wait.h"

/* Every size in the job's context is a multiple of it, and so every address. */
enum {
    DRIVER_ALIGNMENT = 512
};

/* Leases beyond this part of the job's limit are fitted, as allocator.h says. */
#define FITTED_DIVISOR 32
#define SMALLEST_FITTED (8 * MIB)

/* After a failure the driver serves for this long, so that an inner loop does not ask the daemon in every round. */
#define REST_NS NS_PER_S

atomic_bool pooled_has_begun;

static struct {
    _Atomic uint64_t rests_until; /* or 0 */
    atomic_bool serves_only_primary;
    _Atomic uint64_t leased_at_loss;
} gpus[MAX_GPUS];

static atomic_bool has_green_contexts;

bool pooled_has_slowly(CUdeviceptr address)
{
    gpupool *pool = pooled_context();

    return pool && is_in_node(pool, address);
}

/* ---- The room in the leases ---- */

static bool is_on(const struct allocator *allocator, const struct uuid *gpu)
{
    return uuid_equal(&allocator->device->uuid, gpu);
}

uint64_t pooled_free_bytes(const struct uuid *gpu)
{
    gpupool *pool = pooled_context();
    uint64_t bytes = 0;

    if (pool)
        for_each_allocator(allocator, pool)
            bytes += is_on(allocator, gpu) ? allocator_free_bytes(allocator) : 0;
    return bytes;
}

static bool trim_all_but(const struct account *account, const struct allocator *spared)
{
    gpupool *pool = pooled_context();
    struct error ignored;
    bool any = false;

    if (!pool || !job_uses_pool || gpu_process_is_exiting())
        return false;
    for_each_allocator(allocator, pool) {
        uint64_t before = allocator->n_handed_back;

        if (allocator == spared || !is_on(allocator, &account->uuid))
            continue;
        upkeep_trim(allocator, &ignored);
        any |= allocator->n_handed_back != before;
    }
    return any;
}

bool give_up_spare_memory(struct account *account, const struct allocator *spared)
{
    bool had_caches = caches_trim(account);

    return trim_all_but(account, spared) || had_caches;
}

static uint64_t leased_bytes(gpupool *pool, const struct account *account)
{
    uint64_t bytes = 0;

    for_each_allocator(allocator, pool)
        bytes += is_on(allocator, &account->uuid) ? allocator_measure(allocator).leased_bytes : 0;
    return bytes;
}

void pooled_note_loss(gpupool *pool)
{
    for (CUdevice device = 0; device < MAX_GPUS; device++)
        if (accounts[device])
            gpus[device].leased_at_loss = leased_bytes(pool, accounts[device]);
}

uint64_t pooled_allowed_alone(const struct account *account)
{
    gpupool *pool = pooled_context();

    return account->page->allowed_alone +
           (pool ? excess(gpus[account->device].leased_at_loss, leased_bytes(pool, account)) : 0);
}

/* ---- Allocating ---- */

static bool is_refusal(int rc)
{
    return rc == GPUPOOL_E_NO_MEMORY || rc == GPUPOOL_E_QUOTA || rc == GPUPOOL_E_TIMEOUT;
}

/* Relaxed mode is how a program, such as PyTorch, allocates while it captures a graph. */
static bool may_be_capturing(void)
{
    CUstreamCaptureMode mode = capture_mode_relax();

    capture_mode_restore(mode);
    return mode == CU_STREAM_CAPTURE_MODE_RELAXED;
}

/* Closing an IPC mapping spoils a capture, so it is left for when the allocation would fail without it. */
static bool allow_closing(struct refill *request)
{
    if (request->barrier != BARRIER_NEVER || allocator_measure(request->allocator).deferred_bytes == 0)
        return false;
    request->barrier = BARRIER_LAST_RESORT;
    return true;
}

static int find_room(struct account *account, struct refill *request, struct error *err)
{
    const struct account_page *page = account->page;
    uint64_t ignored;

    /* Only an open account learns how much it may take from the driver, should the daemon go away. */
    int rc = account_open(account, request->allocator->pool, &ignored, err);
    if (rc != 0)
        return rc;
    request->allocator->fitted_above =
        round_up(max_u64(page->limit / FITTED_DIVISOR, SMALLEST_FITTED), HEAP_SMALL_SPAN);
    request->barrier = may_be_capturing() ? BARRIER_NEVER : BARRIER_WHEN_DUE;
    caches_refresh();
    /* With --wait the refill would stand in line for memory that this process has to spare. */
    if (page->used + round_up(request->size, HEAP_SMALL_SPAN) > page->allowed_alone)
        give_up_spare_memory(account, request->allocator);
    do
        rc = refill(request, err);
    while (is_refusal(rc) && (give_up_spare_memory(account, request->allocator) || allow_closing(request)));
    return rc;
}

static int find_context(const struct account *account, gpupool **pool, struct gpu_context *out, struct error *err)
{
    struct gpu *gpu;

    int rc = job_connect(pool, err);
    if (rc == 0)
        rc = gpu_by_ordinal(account->device, &gpu, err);
    return rc != 0 ? rc : gpu->ops->current_context(out, err);
}

static int carve(struct account *account, gpupool *pool, const struct gpu_context *context, struct buffer *buffer,
                 struct error *err)
{
    struct refill request = {.order = ORDER_NONE, .size = round_up(buffer->size, DRIVER_ALIGNMENT)};

    int rc = allocator_get(pool, context->gpu->ordinal, !context->primary, &request.allocator, err);
    if (rc != 0)
        return rc;
    if (!pooled_has_begun)
        pooled_has_begun = true;
    allocator_notice_reset(request.allocator, &(struct order){.n_streams = 1, .streams = {{.context = *context}}});
    request.address = allocator_carve(request.allocator, request.order, request.size);
    if (!request.address && (rc = find_room(account, &request, err)) != 0)
        return rc;

    buffer->address = request.address;
    buffer->allocator = request.allocator;
    buffer->context = context->handle;
    buffer->mapped_in = request.allocator->primary_id != 0 ? context->handle : NULL;
    if (buffer_enter(buffer))
        return 0;
    memory_free_unordered(pool, pointer_to(buffer->address), ORDER_NONE, err);
    return error_no_heap(err);
}

static bool is_resting(CUdevice device)
{
    uint64_t until = gpus[device].rests_until;

    if (until != 0 && now_ns() >= until)
        gpus[device].rests_until = until = 0;
    return until != 0;
}

bool pooled_alloc(struct account *account, CUdeviceptr *out, size_t size, CUresult *result)
{
    struct buffer buffer = {.size = size};
    struct gpu_context context = {0};
    struct error err;
    gpupool *pool;

    if (!account || !out || size == 0 || size > HEAP_MAX_SIZE || account->is_unserved || is_resting(account->device))
        return false;
    if ((*result = check_call()) != CUDA_SUCCESS)
        return true;

    int rc = find_context(account, &pool, &context, &err);
    if (rc == 0 &&
        (context.id == 0 || (!context.primary && (has_green_contexts || gpus[account->device].serves_only_primary))))
        return false;
    if (rc == 0)
        rc = carve(account, pool, &context, &buffer, &err);

    if (rc == 0)
        *out = buffer.address;
    else if (is_refusal(rc))
        *result = CUDA_ERROR_OUT_OF_MEMORY;
    else if (rc == GPUPOOL_E_INVALID && !context.primary) /* nodes travel as IPC handles here */
        gpus[account->device].serves_only_primary = true;
    else
        gpus[account->device].rests_until = now_ns() + REST_NS;
    return rc == 0 || is_refusal(rc);
}

bool pooled_alloc_rows(struct account *account, CUdeviceptr *out, size_t *pitch, struct rows rows, CUresult *result)
{
    uint64_t row = round_up(min_u64(rows.width, MAX_COUNT), DRIVER_ALIGNMENT), size;

    if (!pitch || (rows.element_size != 4 && rows.element_size != 8 && rows.element_size != 16) ||
        __builtin_mul_overflow(row, rows.height, &size) || !pooled_alloc(account, out, size, result))
        return false;
    if (*result == CUDA_SUCCESS)
        *pitch = row;
    return true;
}

/*
 * A green context looks like one from cuCtxCreate, but its memory belongs to the primary context and outlives it. They
 * cannot be told apart later, so from now on the driver serves both.
 */
CUresult hook_cuCtxFromGreenCtx(CUcontext *out, struct CUgreenCtx_st *green)
{
    has_green_contexts = true;
    return REAL(cuCtxFromGreenCtx)(out, green);
}
