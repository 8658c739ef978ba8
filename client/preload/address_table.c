#include "client/preload/address_table.h"

#include <sys/mman.h>

enum {
    FIRST_BITS = 8
};

static size_t capacity_of(const struct address_table *table)
{
    return table->places ? (size_t)1 << table->bits : 0;
}

/* Addresses differ in their middle bits. Multiplying by 2^64 over the golden ratio spreads those to the top. */
static size_t home_of(const struct address_table *table, uint64_t address)
{
    return (address * UINT64_C(0x9e3779b97f4a7c15)) >> (64 - table->bits);
}

/* The place that has the address, or else the free one where it belongs. */
static size_t place_of(const struct address_table *table, uint64_t address)
{
    size_t mask = capacity_of(table) - 1, place = home_of(table, address);

    while (table->places[place].address != 0 && table->places[place].address != address)
        place = (place + 1) & mask;
    return place;
}

__attribute__((noinline)) static bool grow(struct address_table *table)
{
    struct address_table old = {.bits = table->bits, .places = table->places};
    unsigned bits = old.places ? old.bits + 1 : FIRST_BITS;
    size_t size = sizeof(struct allocation) << bits;
    struct allocation *places = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    if (places == MAP_FAILED)
        return false;
    /* In small pages, a large table would cost a miss in the TLB at every call. */
    madvise(places, size, MADV_HUGEPAGE);
    table->bits = bits;
    table->places = places;
    for (size_t i = 0; i < capacity_of(&old); i++)
        if (old.places[i].address != 0)
            places[place_of(table, old.places[i].address)] = old.places[i];
    if (old.places)
        munmap(old.places, sizeof(struct allocation) << old.bits);
    return true;
}

bool address_table_put(struct address_table *table, struct allocation *allocation)
{
    spin_lock(&table->lock);
    if (2 * table->count < capacity_of(table) || grow(table)) {
        struct allocation *place = &table->places[place_of(table, allocation->address)], earlier = *place;

        *place = *allocation;
        *allocation = earlier;
        table->count += earlier.address == 0;
    }
    spin_unlock(&table->lock);
    return allocation->address != 0;
}

/* Moves later entries back into the gap, as far as their homes allow, so that no search ends too early. */
static void vacate(struct address_table *table, size_t gap)
{
    size_t mask = capacity_of(table) - 1;

    for (size_t next = (gap + 1) & mask; table->places[next].address != 0; next = (next + 1) & mask) {
        if (((next - home_of(table, table->places[next].address)) & mask) >= ((next - gap) & mask)) {
            table->places[gap] = table->places[next];
            gap = next;
        }
    }
    table->places[gap].address = 0;
    table->count--;
}

bool address_table_take(struct address_table *table, uint64_t address, struct allocation *out)
{
    spin_lock(&table->lock);
    size_t place = table->count > 0 ? place_of(table, address) : 0;
    bool found = table->count > 0 && table->places[place].address != 0;
    if (found) {
        *out = table->places[place];
        vacate(table, place);
    }
    spin_unlock(&table->lock);
    return found;
}

void address_table_take_all(struct address_table *table, const void *owner,
                            void (*end)(const struct allocation *allocation))
{
    spin_lock(&table->lock);
    for (size_t i = 0; i < capacity_of(table); i++) {
        while (table->places[i].address != 0 && table->places[i].owner == owner) {
            end(&table->places[i]);
            vacate(table, i);
        }
    }
    spin_unlock(&table->lock);
}
