#include "client/lib/channel/polling.h"

enum {
    SHORTEST_NS = 20000,
    SHORTEST_THAT_PAID_NS = 100000, /* enough to see a peer through one sleep, so that two do not both fall asleep */
    BUSY_GAP_NS = 500000,           /* after a longer wait, the time that waking takes is small beside it */
    FAILURES_FORGIVEN = 4,
    MAX_DOUBLINGS = 8, /* of the number of waits between tries at polling */
};

struct polling polling_new(int spin_us)
{
    if (spin_us == 0)
        return (struct polling){.ns = SHORTEST_NS, .adaptive = true};
    return (struct polling){.ns = spin_us < 0 ? 0 : (uint64_t)spin_us * 1000};
}

void polling_begin(struct polling *polling, uint64_t now)
{
    polling->began = now;
    polling->until = polling->ns > 0 && polling->skips == 0 ? now + polling->ns : 0;
    polling->skips -= polling->skips > 0;
}

void polling_note_poll(struct polling *polling, uint64_t now, bool paid)
{
    uint64_t gap = now - polling->began;

    if (!polling->adaptive)
        return;
    if (paid) {
        polling->failures = 0;
        polling->ns = max_u64(polling->ns - polling->ns / 16, SHORTEST_THAT_PAID_NS);
        if (gap <= BUSY_GAP_NS)
            polling->ns = max_u64(polling->ns, 2 * gap);
        return;
    }
    polling->failures = (unsigned)min_u64(polling->failures + 1, FAILURES_FORGIVEN + MAX_DOUBLINGS);
    if (polling->failures > FAILURES_FORGIVEN)
        polling->skips = 1U << (polling->failures - FAILURES_FORGIVEN);
}

void polling_note_gap(struct polling *polling, uint64_t now)
{
    uint64_t gap = now - polling->began;

    polling->ns = gap <= BUSY_GAP_NS ? max_u64(2 * gap, SHORTEST_NS) : 0;
    if (polling->ns == 0)
        polling->skips = 0;
}
