/* The table that remembers each allocation, against a plain array. */
#include "client/preload/address_table.h"
#include "tests/support/harness.h"

enum {
    N_ADDRESSES = 3000,
    N_OWNERS = 5,
};

static struct allocation expected[N_ADDRESSES];
static char owners[N_OWNERS];

/* Neighbours, as small allocations are, and others that differ only in their high bits. */
static uint64_t address_of(size_t index)
{
    return (UINT64_C(1) << 46) + (index % 2 ? index * 512 : index << 32);
}

static void assert_same(const struct allocation *found, const struct allocation *wanted)
{
    assert_int_equal(found->address, wanted->address);
    if (wanted->address != 0)
        assert_memory_equal(found, wanted, sizeof(*found));
}

static void note_end(const struct allocation *allocation)
{
    assert_same(allocation, &expected[allocation->bytes]);
    expected[allocation->bytes].address = 0;
}

static void take_all(struct address_table *table, const void *owner)
{
    size_t n_left = 0;

    address_table_take_all(table, owner, note_end);
    for (size_t i = 0; i < N_ADDRESSES; i++) {
        assert_false(expected[i].address != 0 && expected[i].owner == owner);
        n_left += expected[i].address != 0;
    }
    assert_int_equal(table->count, n_left);
}

TEST(the_address_table_keeps_what_a_plain_array_does)
{
    unsigned short seed[3] = {1, 2, 3};
    struct address_table table = {0};

    assert_false(address_table_take(&table, address_of(1), &(struct allocation){0}));
    take_all(&table, owners);
    for (unsigned step = 0; step < test_rounds(200000); step++) {
        size_t index = (size_t)nrand48(seed) % min_u64(N_ADDRESSES, step / 20 + 1);
        struct allocation fresh = {address_of(index), &owners[nrand48(seed) % N_OWNERS], index, step % 256};
        struct allocation found = {0};
        long choice = nrand48(seed) % 1000;

        if (choice == 0) {
            take_all(&table, fresh.owner);
            continue;
        }
        found = choice < 600 ? fresh : found;
        bool was_there =
            choice < 600 ? address_table_put(&table, &found) : address_table_take(&table, fresh.address, &found);
        assert_int_equal(was_there, expected[index].address != 0);
        assert_same(&found, &expected[index]);
        expected[index] = choice < 600 ? fresh : (struct allocation){0};
    }
    assert_false(address_table_take(&table, 0, &(struct allocation){0}));
    for (size_t i = 0; i < N_OWNERS; i++)
        take_all(&table, &owners[i]);
    assert_int_equal(table.count, 0);
}
