/* The fake's controls, described in fakecuda.h. They do not run cuInit. Call them only if device_is_fake(). */
#ifndef TESTS_SUPPORT_FAKE_H
#define TESTS_SUPPORT_FAKE_H

#include "tests/fakecuda/fakecuda.h"

/* Finds one in the loaded driver, since a test that also runs on a real GPU cannot link to the fake. */
#define FAKE_CONTROL(name) ((__typeof__(&(name)))device_driver_symbol(#name))

void fake_set(enum fakecuda_setting setting, uint64_t value);
void fake_inject(struct fakecuda_fault fault);
uint64_t fake_clear_faults(void);
uint64_t fake_calls(pid_t pid, const char *call);
struct fakecuda_copied fake_bytes_copied(pid_t pid);
uint64_t fake_bytes_in_use(int gpu);
unsigned fake_contexts(int gpu);
void fake_late_fill(void *to, unsigned char value, size_t size);
void fake_land_late_fills(void);

#endif
