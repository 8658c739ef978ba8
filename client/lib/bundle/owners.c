#include "client/lib/bundle/owners.h"

#include <stdlib.h>

static struct owner *find(const struct residence *residence, uint64_t owner)
{
    for (size_t i = 0; i < residence->n_owners; i++)
        if (residence->owners[i].id == owner)
            return &residence->owners[i];
    return NULL;
}

bool owner_has_wake(const struct residence *residence, uint64_t owner)
{
    return find(residence, owner) != NULL;
}

/* NULL if the heap is full. The wake then has no owner, which at worst makes a nested one queue for a while. */
static struct owner *enter(struct residence *residence, uint64_t owner)
{
    if (residence->n_owners == residence->owners_capacity) {
        size_t capacity = 2 * residence->owners_capacity + 4;
        struct owner *owners = reallocarray(residence->owners, capacity, sizeof(*owners));

        if (!owners)
            return NULL;
        residence->owners = owners;
        residence->owners_capacity = capacity;
    }
    residence->owners[residence->n_owners] = (struct owner){.id = owner};
    return &residence->owners[residence->n_owners++];
}

void owner_add_wake(struct residence *residence, uint64_t owner)
{
    struct owner *entry = find(residence, owner);

    residence->n_wakes++;
    if (entry || (entry = enter(residence, owner)))
        entry->n_wakes++;
}

void owner_end_wake(struct residence *residence, uint64_t owner)
{
    struct owner *entry = find(residence, owner);
    size_t n_owned = 0;

    residence->n_wakes -= residence->n_wakes > 0;
    if (entry) {
        if (--entry->n_wakes == 0)
            *entry = residence->owners[--residence->n_owners];
        return;
    }
    /*
     * It ends another's wake, and nobody can say whose. A thread that only wakes, and leaves the sleeps to others, must
     * not look nested for good, so the wakes that are left lose their owners.
     */
    for (size_t i = 0; i < residence->n_owners; i++)
        n_owned += residence->owners[i].n_wakes;
    if (n_owned > residence->n_wakes)
        residence->n_owners = 0;
}
