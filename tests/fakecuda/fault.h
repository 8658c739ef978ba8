/* Calls that are made to fail or to take long, by another process or by this one's environment. */
#ifndef FAKECUDA_FAULT_H
#define FAKECUDA_FAULT_H

#include "tests/fakecuda/machine.h"

void fault_init(struct fault *fault, const struct fakecuda_fault *wanted);
/* Counts one call against every fault. Returns the error that it is to fail with, or 0, and adds to its delay. */
int fault_strike(int call, unsigned *delay_ms);

#endif
