#include "tests/support/fake.h"

#include "tests/support/device.h"

void fake_set(enum fakecuda_setting setting, uint64_t value)
{
    FAKE_CONTROL(fakecuda_set)(setting, value);
}

void fake_inject(struct fakecuda_fault fault)
{
    FAKE_CONTROL(fakecuda_inject)(&fault);
}

uint64_t fake_clear_faults(void)
{
    return FAKE_CONTROL(fakecuda_clear_faults)();
}

uint64_t fake_calls(pid_t pid, const char *call)
{
    return FAKE_CONTROL(fakecuda_calls)(pid, call);
}

struct fakecuda_copied fake_bytes_copied(pid_t pid)
{
    return FAKE_CONTROL(fakecuda_bytes_copied)(pid);
}

uint64_t fake_bytes_in_use(int gpu)
{
    return FAKE_CONTROL(fakecuda_bytes_in_use)(gpu);
}

unsigned fake_contexts(int gpu)
{
    return FAKE_CONTROL(fakecuda_contexts)(gpu);
}

void fake_late_fill(void *to, unsigned char value, size_t size)
{
    FAKE_CONTROL(fakecuda_late_fill)((uintptr_t)to, value, size);
}

void fake_land_late_fills(void)
{
    FAKE_CONTROL(fakecuda_land_late_fills)();
}
