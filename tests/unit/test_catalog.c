/* A catalog's stored format, which outlives releases, and what a reader makes of a damaged one. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cmocka.h>

#include "client/lib/bundle/catalog.h"
#include "proto/bundle_limits.h"

enum {
    NODE_SIZE = 1024
};
static char node[NODE_SIZE];

/* Format 1, as the first release wrote it. Never record it again: a bundle outlasts an upgrade of the library. */
static const unsigned char recorded[] = {
    0x67, 0x63, 0x61, 0x74, 0x01, 0x00, 0x00, 0x00, 0x06, 0x01, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0xaa, 0x7c, 0xf4,
    0x8e, 0x7e, 0x55, 0x00, 0x00, 0x03, 0x00, 0x00, 0x00, 0x08, 0x00, 0x00, 0x00, 0x7b, 0x00, 0x00, 0x00, 0x00, 0x00,
    0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x07, 0x00, 0x00, 0x00, 0x28, 0x00, 0x00, 0x00, 0x30, 0x00, 0x00, 0x00, 0x34,
    0x00, 0x00, 0x00, 0x20, 0x00, 0x00, 0x00, 0x76, 0x00, 0x00, 0x00, 0x55, 0x00, 0x00, 0x00, 0x20, 0x00, 0x00, 0x00,
    0x03, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x01, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00,
    0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x02, 0x00, 0x00, 0x00, 0x77, 0x65, 0x69, 0x67, 0x68, 0x74,
    0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x02, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0xff, 0xff,
    0xff, 0xff, 0x0b, 0x00, 0x02, 0x00, 0x05, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x07, 0x00, 0x00, 0x00, 0x00,
    0x00, 0x00, 0x00, 0x00, 0x72, 0x61, 0x77, 0x00, 0x00, 0x01, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x03, 0x00, 0x00,
    0x00, 0x00, 0x00, 0x00, 0x00, 0xff, 0xff, 0xff, 0xff, 0x00, 0x00, 0x01, 0x00, 0x02, 0x00, 0x00, 0x00, 0x00, 0x00,
    0x00, 0x00, 0x00, 0x00, 0x02, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x01, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00,
    0x00, 0x00, 0x00, 0x00, 0x02, 0x00, 0x01, 0x00, 0x46, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x74, 0x69,
    0x65, 0x64, 0x00, 0x00, 0xab, 0x4e, 0xf4, 0x8e, 0x7e, 0x55, 0x00, 0x00, 0x01, 0x00, 0x00, 0x00, 0x08, 0x00, 0x00,
    0x00, 0x0a, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x03, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x02, 0x00,
    0x00, 0x00, 0x01, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00,
    0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x70, 0x74, 0x00, 0x66,
    0x6f, 0x72, 0x6d, 0x61, 0x74, 0x00, 0x00, 0x00,
};

static int map_bytes(struct catalog *out, const void *bytes, size_t size, int seals, struct error *err)
{
    int fd = memfd_create("catalog", MFD_CLOEXEC | MFD_ALLOW_SEALING);

    assert_int_equal(write(fd, bytes, size), size);
    assert_int_equal(fcntl(fd, F_ADD_SEALS, seals), 0);
    int rc = catalog_map(out, fd, NODE_SIZE, err);
    close(fd);
    return rc;
}

static gpupool_block find(const struct catalog *catalog, const char *tag)
{
    uint32_t index = dictionary_find(&catalog->blocks, tag);
    gpupool_block block;
    struct error err;

    assert_int_not_equal(index, NO_ENTRY);
    assert_int_equal(catalog_block(catalog, index, node, &block, &err), 0);
    return block;
}

static void a_catalog_of_the_first_release_is_read(void **state)
{
    struct catalog catalog;
    struct error err;
    const char *key, *value;

    (void)state;
    assert_int_equal(map_bytes(&catalog, recorded, sizeof(recorded), CATALOG_SEALS, &err), 0);
    gpupool_block weight = find(&catalog, "weight"), raw = find(&catalog, "raw"), tied = find(&catalog, "tied");
    assert_true(weight.data == node && weight.size == 70 && weight.dtype == GPUPOOL_DTYPE_BF16);
    assert_true(weight.ndim == 2 && weight.shape[0] == 5 && weight.shape[1] == 7);
    assert_true(raw.data == node + 256 && raw.size == 6 && raw.element_size == 3);
    assert_true(tied.data == node && tied.size == 70);
    assert_string_equal(tied.alias_of, "weight");
    assert_int_equal(dictionary_find(&catalog.metadata, "format"), 0);
    assert_int_equal(catalog_metadata(&catalog, 0, &key, &value, &err), 0);
    assert_string_equal(value, "pt");
    catalog_free(&catalog);
}

static void a_short_unsealed_or_newer_catalog_is_refused(void **state)
{
    unsigned char newer[sizeof(recorded)];
    struct catalog catalog;
    struct error err;

    (void)state;
    for (size_t size = 0; size < sizeof(recorded); size++)
        assert_int_equal(map_bytes(&catalog, recorded, size, CATALOG_SEALS, &err), GPUPOOL_E_PROTOCOL);
    assert_int_equal(map_bytes(&catalog, recorded, sizeof(recorded), F_SEAL_WRITE, &err), GPUPOOL_E_PROTOCOL);
    memcpy(newer, recorded, sizeof(newer));
    newer[4] = 2;
    assert_int_equal(map_bytes(&catalog, newer, sizeof(newer), CATALOG_SEALS, &err), GPUPOOL_E_PROTOCOL);
    assert_non_null(strstr(err.text, "upgrade"));
}

static void assert_within(const struct catalog *catalog, const char *text)
{
    const char *start = catalog->mapped;

    assert_true(text >= start && text + strlen(text) < start + catalog->mapped_size);
}

static void check_all_that_it_gives(const struct catalog *catalog)
{
    uint32_t found = dictionary_find(&catalog->blocks, "tied");
    const char *key, *value;
    gpupool_block block;
    struct error err;

    assert_true(found == NO_ENTRY || found < catalog->blocks.header.count);
    for (uint32_t i = 0; i < catalog->blocks.header.count; i++) {
        if (catalog_block(catalog, i, node, &block, &err) != 0)
            continue;
        assert_within(catalog, block.tag);
        assert_true(block.size <= NODE_SIZE && block.ndim <= GPUPOOL_MAX_DIMS);
        assert_true(block.size == 0 || (uintptr_t)block.data - (uintptr_t)node <= NODE_SIZE - block.size);
    }
    for (uint32_t i = 0; i < catalog->metadata.header.count; i++) {
        if (catalog_metadata(catalog, i, &key, &value, &err) != 0)
            continue;
        assert_within(catalog, key);
        assert_within(catalog, value);
    }
}

static void no_flipped_bit_leads_outside_the_catalog_or_the_node(void **state)
{
    (void)state;
    for (size_t bit = 0; bit < 8 * sizeof(recorded); bit++) {
        unsigned char damaged[sizeof(recorded)];
        struct catalog catalog;
        struct error err;

        memcpy(damaged, recorded, sizeof(damaged));
        damaged[bit / 8] ^= 1U << bit % 8;
        if (map_bytes(&catalog, damaged, sizeof(damaged), CATALOG_SEALS, &err) != 0)
            continue;
        check_all_that_it_gives(&catalog);
        catalog_free(&catalog);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_catalog_of_the_first_release_is_read),
        cmocka_unit_test(a_short_unsealed_or_newer_catalog_is_refused),
        cmocka_unit_test(no_flipped_bit_leads_outside_the_catalog_or_the_node),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
