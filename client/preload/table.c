#include "client/preload/table.h"

#define IS_PER_THREAD_LEGACY false
#define IS_PER_THREAD_PER_THREAD true

#define CUDA_HOOK(symbol, name, since, stream, parameters)                                                             \
    [CALL_##symbol] = {#symbol, (void *)hook_##symbol, false, #name, since, IS_PER_THREAD_##stream},
#define NVML_HOOK(symbol, parameters) [CALL_##symbol] = {#symbol, (void *)hook_##symbol, true},
#define CUDA_CALL(symbol, parameters) [CALL_##symbol] = {#symbol, NULL, false},
#define NVML_CALL(symbol, parameters) [CALL_##symbol] = {#symbol, NULL, true},

const struct call table[CALL_COUNT] = {CUDA_HOOKS(CUDA_HOOK) NVML_HOOKS(NVML_HOOK) CUDA_CALLS(CUDA_CALL)
                                           NVML_CALLS(NVML_CALL)};

/* Sanitizers replace strcmp, and call dlsym before their replacement works. */
static bool same(const char *a, const char *b)
{
    for (; *a == *b; a++, b++)
        if (!*a)
            return true;
    return false;
}

const struct call *table_find_symbol(const char *symbol)
{
    for (const struct call *call = table; call < table + CALL_COUNT; call++)
        if (call->hook && same(call->symbol, symbol))
            return call;
    return NULL;
}

static const struct call *newest_form(const char *name, int version, bool per_thread)
{
    const struct call *newest = NULL;

    for (const struct call *call = table; call < table + CALL_COUNT; call++)
        if (call->name && call->per_thread == per_thread && call->since <= version && same(call->name, name) &&
            (!newest || call->since > newest->since))
            newest = call;
    return newest;
}

const struct call *table_find_name(const char *name, int version, bool per_thread)
{
    const struct call *call = per_thread ? newest_form(name, version, true) : NULL;

    /* A function that takes no stream has one form for both meanings. */
    return call ? call : newest_form(name, version, false);
}
