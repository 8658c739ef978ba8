#include "client/lib/session/session.h"

#include <gpupool/binding.h>
#include <sys/eventfd.h>

static _Thread_local struct {
    unsigned old_interrupts;
    const gpupool *background_of;
} this_thread;

int context_check(const gpupool *pool, struct error *err)
{
    if (!pool)
        return error_set(err, GPUPOOL_E_INVALID, "the context is NULL; make one with gpupool_connect()");
    if (pool->forked)
        return error_set(err, GPUPOOL_E_FORKED,
                         "this context belongs to the parent process; call gpupool_connect() again after a fork");
    waits_begin(pool);
    return 0;
}

int gpupool_is_forked(const gpupool *pool)
{
    return pool && pool->forked;
}

void context_notify(gpupool *pool, gpupool_event event)
{
    event.struct_size = sizeof(event);
    if (pool->options.notify)
        pool->options.notify(&event, pool->options.notify_arg);
}

void session_wake(gpupool *pool)
{
    eventfd_write(pool->wake_fd, 1);
}

void gpupool_interrupt(gpupool *pool)
{
    if (pool)
        pool->interrupts++;
}

void gpupool_cancel_interrupt(gpupool *pool)
{
    if (pool)
        pool->interrupts_reported = pool->interrupts;
}

void waits_begin(const gpupool *pool)
{
    this_thread.old_interrupts = pool->interrupts_reported;
}

void waits_ignore_interrupts(const gpupool *pool)
{
    this_thread.background_of = pool;
}

bool wait_has_interrupt(const gpupool *pool)
{
    return this_thread.background_of == pool ? pool->stopping : pool->interrupts != this_thread.old_interrupts;
}

bool wait_is_interrupted(gpupool *pool, struct error *err)
{
    if (!wait_has_interrupt(pool))
        return false;
    if (this_thread.background_of != pool)
        pool->interrupts_reported = pool->interrupts;
    error_set(err, GPUPOOL_E_INTERRUPTED, "the wait was interrupted");
    return true;
}
