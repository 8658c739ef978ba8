#include "client/lib/pool/spin.h"

#include <sched.h>

enum {
    LOOKS = 2000,
    YIELDS = 20,
    NAP_NS = 100000,
};

void spin_wait(struct spin *spin)
{
    for (uint64_t looks = 0; atomic_load_explicit(&spin->held, memory_order_relaxed) || !spin_try(spin); looks++) {
        if (looks >= LOOKS + YIELDS)
            nanosleep(&(struct timespec){.tv_nsec = NAP_NS}, NULL);
        else if (looks >= LOOKS)
            sched_yield();
    }
}
