/* Blocks, tags, metadata and names, and what is refused. */
#include "tests/support/bundles.h"

static gpupool *start(void)
{
    daemon_start(NULL);
    return test_connect(NULL);
}

static gpupool_bundle *commit_and_reopen(gpupool *pool, gpupool_bundle *draft)
{
    assert_ok(gpupool_bundle_commit(draft, NULL));
    gpupool_bundle_close(draft);

    gpupool_bundle *bundle = sample_open(pool, "model");
    assert_ok(gpupool_bundle_remove(pool, "model"));
    return bundle;
}

TEST(blocks_keep_their_type_shape_and_bytes)
{
    static const struct {
        gpupool_block_spec spec;
        size_t size, element_size;
    } cases[] = {
        {{"odd", GPUPOOL_DTYPE_U8, 1, {3}}, 3, 1},
        {{"層.0.weight", GPUPOOL_DTYPE_F32, 2, {5, 7}}, 140, 4},
        {{"empty", GPUPOOL_DTYPE_F64, 3, {UINT64_MAX, 0, UINT64_MAX}}, 0, 8},
        {{"scalar", GPUPOOL_DTYPE_BF16, 0}, 2, 2},
        {{"", GPUPOOL_DTYPE_F8_E4M3, 1, {256}}, 256, 1},
        {{"packed", GPUPOOL_DTYPE_F4, 2, {3, 2}}, 3, 0},
        {{"six\nbits", GPUPOOL_DTYPE_F6_E2M3, 1, {4}}, 3, 0},
        {{"raw", GPUPOOL_DTYPE_RAW, 1, {10}, .element_size = 37}, 370, 37},
        {{"deep", GPUPOOL_DTYPE_C128, 16, {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 2}}, 32, 16},
    };
    gpupool *pool = start();
    gpupool_block_spec specs[ARRAY_SIZE(cases)];
    gpupool_bundle *bundle;
    gpupool_block block;

    for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
        specs[i] = cases[i].spec;
    assert_ok(gpupool_bundle_create(pool, "model", test_device, specs, ARRAY_SIZE(specs), NULL, &bundle));
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
        assert_ok(gpupool_bundle_block(bundle, i, &block));
        assert_false(block.read_only);
        if (block.size == 0)
            continue;
        assert_filled(block.data, 0, block.size);
        device_fill(test_device, block.data, (unsigned char)(i + 1), block.size);
    }

    bundle = commit_and_reopen(pool, bundle);
    assert_int_equal(gpupool_bundle_block_count(bundle), ARRAY_SIZE(cases));
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
        block = block_by_tag(bundle, specs[i].tag);
        assert_string_equal(block.tag, specs[i].tag);
        assert_int_equal(block.index, i);
        assert_int_equal(block.dtype, specs[i].dtype);
        assert_int_equal(block.ndim, specs[i].ndim);
        assert_memory_equal(block.shape, specs[i].shape, sizeof(block.shape));
        assert_int_equal(block.size, cases[i].size);
        assert_int_equal(block.element_size, cases[i].element_size);
        assert_int_equal(block.device, test_device);
        assert_true(block.read_only);
        assert_int_equal((uintptr_t)block.data % 256, 0);
        if (block.size == 0)
            assert_null(block.data);
        else
            assert_filled(block.data, (unsigned char)(i + 1), block.size);
    }
    assert_status(gpupool_bundle_find(bundle, "no\033such", &block), GPUPOOL_E_NOT_FOUND);
    assert_error_mentions("no block 'no\\x1bsuch'");
    assert_status(gpupool_bundle_block(bundle, ARRAY_SIZE(cases), &block), GPUPOOL_E_NOT_FOUND);
}

TEST_ON(ON_HOST, every_type_of_safetensors_has_its_name_and_width)
{
    static const char *const by_bits[][9] = {
        [4] = {"F4"},
        [6] = {"F6_E2M3", "F6_E3M2"},
        [8] = {"BOOL", "U8", "I8", "F8_E5M2", "F8_E4M3", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"},
        [16] = {"I16", "U16", "F16", "BF16"},
        [32] = {"I32", "U32", "F32"},
        [64] = {"C64", "F64", "I64", "U64"},
    };
    gpupool_dtype dtype;

    for (unsigned bits = 0; bits < ARRAY_SIZE(by_bits); bits++) {
        for (const char *const *name = by_bits[bits]; *name; name++) {
            assert_ok(gpupool_dtype_parse(*name, &dtype));
            assert_int_equal(gpupool_dtype_bits(dtype), bits);
            assert_string_equal(gpupool_dtype_name(dtype), *name);
        }
    }
    assert_ok(gpupool_dtype_parse("bf16", &dtype));
    assert_int_equal(dtype, GPUPOOL_DTYPE_BF16);
    assert_status(gpupool_dtype_parse("float", &dtype), GPUPOOL_E_INVALID);
    assert_null(gpupool_dtype_name((gpupool_dtype)1000));
}

TEST(an_alias_shares_its_bytes_and_an_address_finds_its_block)
{
    gpupool *pool = start();
    gpupool_block_spec specs[] = {
        bytes_spec("embedding", 1000),
        bytes_spec("nothing", 0),
        {"head", GPUPOOL_DTYPE_F32, 2, {10, 25}, .alias_of = "embedding"},
        bytes_spec("bias", 10),
        {"again", GPUPOOL_DTYPE_U8, 1, {1000}, .alias_of = "head"},
    };
    gpupool_bundle *bundle;
    gpupool_range range;

    assert_ok(gpupool_bundle_create(pool, "model", test_device, specs, ARRAY_SIZE(specs), NULL, &bundle));
    bundle = commit_and_reopen(pool, bundle);
    char *embedding = block_by_tag(bundle, "embedding").data, *bias = block_by_tag(bundle, "bias").data;
    assert_int_equal(gpupool_bundle_describe(bundle)->size, 1024 + 10);
    assert_ptr_equal(block_by_tag(bundle, "head").data, embedding);
    assert_ptr_equal(block_by_tag(bundle, "again").data, embedding);
    assert_string_equal(block_by_tag(bundle, "again").alias_of, "embedding");
    assert_null(block_by_tag(bundle, "embedding").alias_of);

    assert_ok(gpupool_find(pool, embedding + 999, &range));
    assert_true(range.base == embedding && range.size == 1000 && range.device == test_device);
    assert_ok(gpupool_find(pool, bias, &range));
    assert_true(range.base == bias && range.size == 10);
    assert_status(gpupool_find(pool, embedding + 1000, &range), GPUPOOL_E_NOT_FOUND);
    assert_status(gpupool_free(pool, embedding), GPUPOOL_E_INVALID);
    gpupool_bundle_close(bundle);
    assert_status(gpupool_find(pool, bias, &range), GPUPOOL_E_NOT_FOUND);
}

TEST(a_bundle_without_blocks_carries_metadata)
{
    gpupool *pool = start();
    gpupool_bundle *bundle;
    const char *key, *value;

    assert_ok(gpupool_bundle_create(pool, "model", test_device, NULL, 0, NULL, &bundle));
    assert_ok(gpupool_bundle_set_metadata(bundle, "format", "np"));
    assert_ok(gpupool_bundle_set_metadata(bundle, "", "zwei\nZeilen, ü"));
    assert_ok(gpupool_bundle_set_metadata(bundle, "format", "pt"));
    assert_status(gpupool_bundle_set_metadata(bundle, "format", "\xff"), GPUPOOL_E_INVALID);

    bundle = commit_and_reopen(pool, bundle);
    assert_int_equal(gpupool_bundle_block_count(bundle), 0);
    assert_int_equal(gpupool_bundle_metadata_count(bundle), 2);
    assert_ok(gpupool_bundle_metadata_at(bundle, 0, &key, &value));
    assert_string_equal(key, "format");
    assert_string_equal(value, "pt");
    assert_ok(gpupool_bundle_metadata(bundle, "", &value));
    assert_string_equal(value, "zwei\nZeilen, ü");
    assert_status(gpupool_bundle_metadata(bundle, "other", &value), GPUPOOL_E_NOT_FOUND);
    assert_status(gpupool_bundle_metadata_at(bundle, 2, &key, &value), GPUPOOL_E_NOT_FOUND);
    assert_status(gpupool_bundle_set_metadata(bundle, "late", "x"), GPUPOOL_E_INVALID);
    assert_error_mentions("read-only");
}

TEST_ON(ON_HOST, a_hundred_thousand_blocks_are_each_found)
{
    enum {
        N = 100000
    };
    static char tags[N][16];
    static gpupool_block_spec specs[N];
    static gpupool_fill fills[N];
    static uint32_t values[N];
    gpupool *pool = start();
    gpupool_bundle *bundle;

    for (uint32_t i = 0; i < N; i++) {
        snprintf(tags[i], sizeof(tags[i]), "layer.%u", i);
        specs[i] = (gpupool_block_spec){.tag = tags[i], .dtype = GPUPOOL_DTYPE_U32};
        values[i] = i;
        fills[i] = (gpupool_fill){.block = i, .size = sizeof(values[i]), .memory = &values[i]};
    }
    assert_ok(gpupool_bundle_create(pool, "model", test_device, specs, N, NULL, &bundle));
    assert_ok(gpupool_bundle_fill(bundle, fills, N, NULL));
    bundle = commit_and_reopen(pool, bundle);
    for (uint32_t i = 0; i < N; i++)
        assert_int_equal(*(uint32_t *)block_by_tag(bundle, tags[i]).data, i);
}

TEST_ON(ON_HOST, wrong_specs_name_the_block_and_keep_nothing)
{
    static char long_tag[GPUPOOL_MAX_NAME + 2];
    static const struct {
        gpupool_block_spec spec;
        gpupool_status status;
        const char *mentions;
    } cases[] = {
        {{"first"}, GPUPOOL_E_INVALID, "block 0 has the same tag"},
        {{NULL}, GPUPOOL_E_INVALID, "NULL"},
        {{"\xc3("}, GPUPOOL_E_INVALID, "'\\xc3(': its tag is not UTF-8"},
        {{long_tag}, GPUPOOL_E_LIMIT, "256 bytes"},
        {{"x", (gpupool_dtype)99}, GPUPOOL_E_INVALID, "dtype is 99"},
        {{"x", GPUPOOL_DTYPE_U8, 17}, GPUPOOL_E_LIMIT, "17 dimensions"},
        {{"x", GPUPOOL_DTYPE_F4, 1, {3}}, GPUPOOL_E_INVALID, "whole bytes"},
        {{"x", GPUPOOL_DTYPE_F32, 2, {UINT64_C(1) << 32, UINT64_C(1) << 32}}, GPUPOOL_E_LIMIT, "beyond the limit"},
        {{"x", GPUPOOL_DTYPE_RAW, .element_size = UINT64_C(1) << 61}, GPUPOOL_E_LIMIT, "beyond the limit"},
        {{"x", GPUPOOL_DTYPE_F32, .element_size = 2}, GPUPOOL_E_INVALID, "element_size"},
        {{"x", .alias_of = "x"}, GPUPOOL_E_INVALID, "no earlier block"},
        {{"x", .alias_of = "first"}, GPUPOOL_E_INVALID, "which has 8"},
        {{"x", .reserved = {0, 1}}, GPUPOOL_E_INVALID, "reserved"},
    };
    gpupool *pool = start();
    gpupool_block_spec specs[2] = {bytes_spec("first", 8)};
    gpupool_bundle *bundle = NULL;

    memset(long_tag, 't', GPUPOOL_MAX_NAME + 1);
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
        specs[1] = cases[i].spec;
        assert_status(gpupool_bundle_create(pool, "model", test_device, specs, 2, NULL, &bundle), cases[i].status);
        assert_error_mentions("block 1");
        assert_error_mentions(cases[i].mentions);
    }
    assert_status(gpupool_bundle_create(pool, "model", test_device, specs, GPUPOOL_MAX_BLOCKS + 1, NULL, &bundle),
                  GPUPOOL_E_LIMIT);
    assert_null(bundle);
    assert_int_equal(bundle_listed(pool, NULL).count, 0);

    specs[1] = bytes_spec(long_tag + 1, 1);
    assert_ok(gpupool_bundle_create(pool, "model", test_device, specs, 2, NULL, &bundle));
}

TEST_ON(ON_HOST, wrong_names_and_options_are_refused)
{
    static const char *const names[] = {NULL, "", "a\nb", "\xff", "~model", "~no-such-user-here/model", "~0/"};
    gpupool *pool = start();
    char text[GPUPOOL_MAX_NAME + 2] = {0};
    gpupool_bundle *bundle;

    for (size_t i = 0; i < ARRAY_SIZE(names); i++) {
        assert_status(sample_create(pool, names[i], 1, NULL, &bundle), GPUPOOL_E_INVALID);
        assert_status(gpupool_bundle_open(pool, names[i], NULL, &bundle), GPUPOOL_E_INVALID);
        assert_status(gpupool_bundle_remove(pool, names[i]), GPUPOOL_E_INVALID);
    }
    memset(text, 'n', GPUPOOL_MAX_NAME + 1);
    assert_status(sample_create(pool, text, 1, NULL, &bundle), GPUPOOL_E_LIMIT);
    assert_status(sample_create(pool, "model", 1, BUNDLE_OPTIONS(.source_key = text), &bundle), GPUPOOL_E_LIMIT);
    assert_status(sample_create(pool, "model", 1, BUNDLE_OPTIONS(.flags = 1U << 30), &bundle), GPUPOOL_E_INVALID);
    assert_status(sample_create(pool, "model", 1, BUNDLE_OPTIONS(.mode = 640), &bundle), GPUPOOL_E_INVALID);
    assert_error_mentions("octal");
    assert_status(sample_create(pool, "model", 1, NULL, NULL), GPUPOOL_E_INVALID);
    assert_status(gpupool_bundle_commit(NULL, NULL), GPUPOOL_E_INVALID);
    gpupool_bundle_close(NULL);

    sample_publish(pool, "org/modèle 7b", 1, 1, NULL);
    assert_named_sample(pool, "~/org/modèle 7b", 1);
    bundles_remove_all(pool);
}

TEST(a_bundle_that_does_not_fit_keeps_nothing)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.max_size = "8M"});
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *bundle;

    assert_status(sample_create(pool, "model", 8 * MIB + 1, NULL, &bundle), GPUPOOL_E_NO_MEMORY);
    assert_error_mentions("8 MiB");
    assert_int_equal(bundle_listed(pool, NULL).count, 0);
    assert_int_equal(daemon_stats(daemon, test_device).reserved_bytes, 0);
    assert_ok(sample_create(pool, "model", 8 * MIB, NULL, &bundle));
}

ROLE(catalog_reader)
{
    gpupool *pool = test_connect(NULL);
    gpupool_bundle *bundle;
    char byte;

    assert_ok(gpupool_bundle_open(pool, "model", BUNDLE_OPTIONS(.flags = GPUPOOL_BUNDLE_CATALOG_ONLY), &bundle));
    assert_int_equal(process_mappings(getpid(), "libcuda"), 0);
    assert_status(gpupool_bundle_read(bundle, 0, 0, &byte, 1), GPUPOOL_E_INVALID);
    assert_false(gpupool_bundle_is_current(bundle));
    child_signal(parent);
    child_await(parent);

    gpupool_block block = block_by_tag(bundle, "data");
    assert_true(block.data == NULL && block.size == MIB && block.shape[0] == MIB && block.read_only);
    assert_int_equal(block.device, test_variant == ON_HOST ? GPUPOOL_HOST : GPUPOOL_DEVICE_UNSEEN);
}

TEST(reading_the_catalog_is_no_use_of_the_bundle)
{
    struct daemon *daemon = daemon_start(NULL);
    gpupool *pool = test_connect(NULL);

    sample_publish(pool, "model", MIB, 0x11, NULL);
    WAIT_UNTIL(bundle_listed(pool, "model").last.idle_ms >= 50);
    struct child *reader = child_start("catalog_reader", NULL);
    child_await(reader);
    assert_true(bundle_listed(pool, "model").last.idle_ms >= 50);
    assert_ok(gpupool_bundle_remove(pool, "model"));
    WAIT_UNTIL(daemon_stats(daemon, test_device).reserved_bytes == 0);
    child_signal(reader);
    child_finish(reader);
}
