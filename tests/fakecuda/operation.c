#include "tests/fakecuda/operation.h"

#include <string.h>

#include "tests/fakecuda/ordered.h"

static struct context *kernel_context; /* of the stand-in that is running */

struct operation *operation_new(const struct operation *model, const void *data)
{
    struct operation *operation = zalloc(sizeof(*operation) + model->data_size);
    memcpy(operation, model, sizeof(*operation));
    operation->next = NULL;
    if (data)
        memcpy(operation->data, data, model->data_size);
    return operation;
}

struct place {
    struct content *content;
    uint64_t offset;
};

/* Cuts *size down to what lies in one mapping. */
static struct place locate(uint64_t address, uint64_t *size)
{
    const struct range *range = ranges_find(&mappings, address);
    *size = smaller(*size, range->base + range->size - address);
    return (struct place){&range->block->content, address - range->base};
}

/* Work on a graph's range may be queued or captured at any time, but can run only during a life. */
static bool is_usable(uint64_t address, uint64_t size, bool write)
{
    if (!range_is_accessible(address, size, write))
        return false;
    const struct range *range = ranges_find(&mappings, address);
    return !range->pool || range->lives > 0;
}

static void transfer(enum operation_kind kind, uint64_t to, uint64_t from, uint64_t size, struct context *context)
{
    bool reads_device = kind == OPERATION_DOWNLOAD || kind == OPERATION_COPY;
    bool writes_device = kind != OPERATION_DOWNLOAD;
    if ((reads_device && !is_usable(from, size, false)) || (writes_device && !is_usable(to, size, true))) {
        context->sticky_error = CUDA_ERROR_ILLEGAL_ADDRESS;
        return;
    }
    if (kind == OPERATION_UPLOAD)
        machine_self()->copied.to_device += size;
    if (kind == OPERATION_DOWNLOAD)
        machine_self()->copied.to_host += size;
    for (uint64_t done = 0, piece; done < size; done += piece) {
        piece = size - done;
        struct place source = reads_device ? locate(from + done, &piece) : (struct place){0};
        struct place target = writes_device ? locate(to + done, &piece) : (struct place){0};
        if (kind == OPERATION_FILL)
            content_fill(target.content, target.offset, (unsigned char)from, piece);
        else if (kind == OPERATION_UPLOAD)
            content_write(target.content, target.offset, as_pointer(from + done), piece);
        else if (kind == OPERATION_DOWNLOAD)
            content_read(source.content, source.offset, as_pointer(to + done), piece);
        else
            content_copy(target.content, target.offset, source.content, source.offset, piece);
    }
}

static const struct range *find_for_kernel(const struct context *context, uint64_t address, uint64_t size, bool write)
{
    const struct range *range = ranges_find(&mappings, address);
    bool fits = range && size <= range->base + range->size - address && (!range->pool || range->lives > 0);
    return fits && range_allows_kernel(range, context, write) ? range : NULL;
}

static void *expose(struct context *context, uint64_t address, uint64_t size, bool write)
{
    const struct range *range = find_for_kernel(context, address, size, write);
    if (range)
        return content_expose(&range->block->content, address - range->base, size);
    if (range_is_pinned(as_pointer(address), size))
        return as_pointer(address);
    context->sticky_error = CUDA_ERROR_ILLEGAL_ADDRESS;
    return NULL;
}

void *fakecuda_kernel_memory(uint64_t address, size_t size, int writable)
{
    if (!kernel_context)
        fatal("only a kernel's stand-in may call fakecuda_kernel_memory");
    return expose(kernel_context, address, size, writable);
}

int fakecuda_kernel_can_reach(uint64_t address, size_t size, int writable)
{
    pthread_mutex_lock(&driver_lock);
    const struct context *context = context_current();
    if (context_check(context) != CUDA_SUCCESS)
        fatal("fakecuda_kernel_can_reach needs a current context that works");
    bool can = find_for_kernel(context, address, size, writable) || range_is_pinned(as_pointer(address), size);
    pthread_mutex_unlock(&driver_lock);
    return can;
}

static void fill_pinned(const struct operation *operation, struct context *context)
{
    if (range_is_pinned(as_pointer(operation->to), operation->size))
        memset(as_pointer(operation->to), (int)operation->value, operation->size);
    else
        context->sticky_error = CUDA_ERROR_ILLEGAL_ADDRESS;
}

static void run_kernel(struct operation *operation, struct context *context)
{
    void *parameters[MAX_KERNEL_PARAMETERS];
    size_t offset = 0;
    for (size_t i = 0; operation->kernel->sizes[i] != 0; i++) {
        parameters[i] = operation->data + offset;
        offset += round_up(operation->kernel->sizes[i], PARAMETER_ALIGNMENT);
    }
    kernel_context = context;
    operation->kernel->stand_in(parameters);
    kernel_context = NULL;
}

static bool compare(unsigned comparison, uint32_t found, uint32_t value)
{
    switch (comparison) {
    case CU_STREAM_WAIT_VALUE_GEQ:
        return found - value <= INT32_MAX;
    case CU_STREAM_WAIT_VALUE_EQ:
        return found == value;
    case CU_STREAM_WAIT_VALUE_AND:
        return (found & value) != 0;
    default:
        return ~(found | value) != 0;
    }
}

static bool run_on_value(const struct operation *operation, struct context *context)
{
    bool write = operation->kind == OPERATION_WRITE_VALUE;
    _Atomic uint32_t *word =
        operation->on_host ? as_pointer(operation->to) : expose(context, operation->to, sizeof(*word), write);
    if (word && write)
        *word = operation->value;
    return !word || write || compare(operation->comparison, *word, operation->value);
}

bool operation_run(struct operation *operation, struct context *context)
{
    if (operation->kind == OPERATION_FREE) {
        ordered_run_free(operation->to);
        return true;
    }
    if (context->sticky_error != CUDA_SUCCESS)
        return true;
    if (operation->kind == OPERATION_WRITE_VALUE || operation->kind == OPERATION_WAIT_VALUE)
        return run_on_value(operation, context);

    if (operation->kind == OPERATION_KERNEL)
        run_kernel(operation, context);
    else if (operation->kind == OPERATION_FILL && operation->on_host)
        fill_pinned(operation, context);
    else if (operation->kind == OPERATION_FILL)
        transfer(OPERATION_FILL, operation->to, operation->value, operation->size, context);
    else if (operation->data_size > 0)
        transfer(OPERATION_UPLOAD, operation->to, (uintptr_t)operation->data, operation->size, context);
    else
        transfer(operation->kind, operation->to, operation->from, operation->size, context);
    return true;
}

static bool overlaps(uint64_t start, uint64_t length, uint64_t base, uint64_t size)
{
    return start != 0 && start < base + size && base < start + length;
}

/* A kernel is taken to touch whatever its parameters point into. */
bool operation_touches(const struct operation *operation, uint64_t base, uint64_t size)
{
    for (size_t at = 0; operation->kind == OPERATION_KERNEL && at < operation->data_size; at += sizeof(uint64_t)) {
        uint64_t word = 0;
        memcpy(&word, operation->data + at, sizeof(word));
        if (overlaps(word, 1, base, size))
            return true;
    }
    return overlaps(operation->to, operation->size, base, size) ||
           overlaps(operation->from, operation->size, base, size);
}
