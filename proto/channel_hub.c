#include "proto/channel_hub.h"

#include <limits.h>
#include <linux/futex.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

_Static_assert(sizeof(struct hub) == 9600, "the hub's layout is shared with other releases");

/* FNV-1a by words. It tells a stray write from a roster, and is no defence against a peer that means harm. */
static uint64_t checksum(const uint64_t words[ROSTER_WORDS], uint64_t version)
{
    uint64_t sum = UINT64_C(0xcbf29ce484222325) ^ version;

    for (size_t i = 0; i < ROSTER_WORDS; i++)
        sum = (sum ^ words[i]) * UINT64_C(0x100000001b3);
    return sum;
}

void hub_write_roster(struct hub *hub, const struct roster *roster)
{
    uint64_t version = atomic_load(&hub->version) + 1;
    uint64_t words[ROSTER_WORDS + 1];

    memcpy(words, roster, sizeof(*roster));
    words[ROSTER_WORDS] = checksum(words, version);
    for (size_t i = 0; i < ARRAY_SIZE(words); i++)
        atomic_store_explicit(&hub->rosters[version % 2][i], words[i], memory_order_release);
    atomic_store(&hub->version, version);
}

bool hub_try_roster(const struct hub *hub, uint64_t version, struct roster *out)
{
    uint64_t words[ROSTER_WORDS + 1];

    for (size_t i = 0; i < ARRAY_SIZE(words); i++)
        words[i] = atomic_load_explicit(&hub->rosters[version % 2][i], memory_order_acquire);
    memcpy(out, words, sizeof(*out));
    return words[ROSTER_WORDS] == checksum(words, version);
}

bool hub_read_roster(const struct hub *hub, struct roster *out, uint64_t *version)
{
    bool whole;

    do {
        *version = atomic_load(&hub->version);
        whole = hub_try_roster(hub, *version, out);
    } while (*version != atomic_load(&hub->version));
    return whole;
}

void hub_wake_all(struct hub *hub, int bell)
{
    atomic_store(&hub->sleepers, 0);
    bell_ring(bell);
    futex_wake(&hub->sleepers);
}

/* Adding 0 is an edge like any other, and cannot block whatever a peer has done to the counter or the flags. */
void bell_ring(int bell)
{
    eventfd_write(bell, 0);
}

void futex_wake(_Atomic uint32_t *word)
{
    syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

void futex_sleep(_Atomic uint32_t *word, uint32_t value, uint64_t timeout_ns)
{
    struct timespec timeout = timespec_from_ns(timeout_ns);

    syscall(SYS_futex, word, FUTEX_WAIT, value, &timeout, NULL, 0);
}
