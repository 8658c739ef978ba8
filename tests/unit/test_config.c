/* The config file and the values in it, as people save and type them. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include <cmocka.h>

#include "common/units.h"
#include "daemon/config/config.h"
#include "tests/support/check.h"

static const struct config_device host = {"host", {{0}}, 64 * GIB};
static const struct config_device gpus[] = {{"cuda:0", {{0x89, 0x32, 0xf9, 0x37, 1}}, 80 * GIB},
                                            {"cuda:1", {{0xab, 0xcd, 0xef, 0x01, 2}}, 40 * GIB}};

static struct error err;

static struct config *load_with(const char *text, struct config_flags flags)
{
    struct path path = scratch_path("gpupool.conf");
    struct config *config = NULL;

    file_write(path.chars, text);
    flags.file = path.chars;
    if (config_load(&flags, &config, &err) == 0 && config_check_devices(config, gpus, ARRAY_SIZE(gpus), &err) == 0)
        return config;
    config_free(config);
    return NULL;
}

static struct config *load(const char *text)
{
    struct config *config = load_with(text, (struct config_flags){0});

    if (!config)
        fail_msg("%s", err.text);
    return config;
}

static void sizes_are_read_as_typed(void **state)
{
    static const struct {
        const char *text;
        uint64_t bytes;
    } good[] = {{"4096", 4096},      {"512M", 512 * MIB},    {"1.5GiB", 1536 * MIB},
                {" 2 gb ", 2 * GIB}, {".5k", 512},           {"1TB", 1024 * GIB},
                {"80%", 8 * GIB},    {"12.5 %", 1280 * MIB}, {"0", 0}};
    static const char *const bad[] = {"",      "G",    "-1",   "1,5G",  "1e9",
                                      "1 G B", "101%", "0x10", "9000P", "99999999999999999999999999999999999999999G"};
    struct size_spec size;

    (void)state;
    for (size_t i = 0; i < ARRAY_SIZE(good); i++) {
        assert_int_equal(parse_size(good[i].text, &size, &err), 0);
        assert_int_equal(size_spec_bytes(size, 10 * GIB), good[i].bytes);
    }
    for (size_t i = 0; i < ARRAY_SIZE(bad); i++) {
        assert_int_equal(parse_size(bad[i], &size, &err), GPUPOOL_E_INVALID);
        assert_non_null(strstr(err.text, bad[i]));
    }
}

static void times_are_read_as_typed(void **state)
{
    static const struct {
        const char *text;
        uint64_t ms;
    } good[] = {{"500ms", 500}, {"30s", 30000}, {"30", 30000}, {"5 MIN", 300000}, {"1.5h", 5400000}, {"0", 0}};
    static const char *const bad[] = {"", "soon", "-1s", "1m30s", "366d", "0.5ms", "0.0001"};
    uint64_t ms;

    (void)state;
    for (size_t i = 0; i < ARRAY_SIZE(good); i++) {
        assert_int_equal(parse_time_ms(good[i].text, &ms, &err), 0);
        assert_int_equal(ms, good[i].ms);
    }
    for (size_t i = 0; i < ARRAY_SIZE(bad); i++)
        assert_int_equal(parse_time_ms(bad[i], &ms, &err), GPUPOOL_E_INVALID);
}

static void an_empty_file_gives_the_defaults(void **state)
{
    struct config *config = load("");

    (void)state;
    assert_string_equal(config->socket, GPUPOOL_DEFAULT_SOCKET);
    assert_int_equal(config->idle_timeout_ms, 30000);
    assert_int_equal(config->sharing, GPUPOOL_SHARING_AUTO);
    assert_int_equal(config_max_size(config, &host), 32 * GIB);
    assert_int_equal(config_max_size(config, &gpus[0]), 80 * GIB);
    assert_int_equal(config_user_bytes(config, 1000, &host), UNLIMITED);
    assert_true(config_serves(config, &gpus[1]));
    config_free(config);
}

static void however_it_is_saved_a_file_means_the_same(void **state)
{
    static const char *const forms[] = {
        "[daemon]\nidle_timeout = 5min\nsharing = vmm\n[device cuda:1]\nmax_size = 2G\n",
        "[daemon]\nidle_timeout = 5min\nsharing = vmm\n[device cuda:1]\nmax_size = 2G",
        "\xef\xbb\xbf[daemon]\r\nidle_timeout = 5min\r\nsharing = vmm\r\n\r\n[device cuda:1]\r\nmax_size = 2G\r\n",
        "[DAEMON]\nIdle_Timeout = 5MIN\nSHARING = VMM\n[Device CUDA:1]\nMAX_SIZE = 2g\n",
        "  [ daemon ] \n\tidle_timeout=5 min \n    sharing\t=\tvmm\n [device  1]\n  max_size  =  2 GiB\t\n",
        "# why\n[daemon] ; why\nidle_timeout = 5min # why\n;\nsharing = vmm ; why\n[device 1]\nmax_size = 2G\n",
        "[daemon]\nidle_timeout = \"5min\"\nsharing: 'vmm'\n[device \"GPU-ABCDEF01\"]\nmax_size = 5%\n",
    };

    (void)state;
    for (size_t i = 0; i < ARRAY_SIZE(forms); i++) {
        struct config *config = load(forms[i]);
        assert_int_equal(config->idle_timeout_ms, 300000);
        assert_int_equal(config->sharing, GPUPOOL_SHARING_VMM);
        assert_int_equal(config_max_size(config, &gpus[1]), 2 * GIB);
        assert_int_equal(config_max_size(config, &gpus[0]), 80 * GIB);
        config_free(config);
    }
}

static void a_mistake_is_named_with_its_line(void **state)
{
    static const struct {
        const char *text, *place, *cause;
    } mistakes[] = {
        {"[daemon]\nmax_sise = 1G\n", ":2:", "max_size"},
        {"[deamon]\n", ":1:", "unknown section"},
        {"[tenant]\n", ":1:", "unknown section"},
        {"[tenant Vision]\n", ":1:", "cannot be a tenant's name"},
        {"[tenant ../etc]\n", ":1:", "cannot be a tenant's name"},
        {"[tenant vision-]\n", ":1:", "a letter or digit last"},
        {"[tenant 1000]\n", ":1:", "cannot be a tenant's name"},
        {"[tenant abcdefghijklmnopqrstuvwxyz0123456]\n", ":1:", "up to 32"},
        {"[tenant vision]\n[tenant visoin on gpus]\nmax_size = 1G\n", ":2:", "no section [tenant visoin]"},
        {"[tenant a]\nsocket = a.sock\n", ":2:", "absolute"},
        {"[tenant a]\nsocket = /run/a/\n", ":2:", "is a folder"},
        {"[tenant a]\nsocket = /run/a\n[tenant b]\nsocket = /run/a\n", ":4:", "tenant a has this socket"},
        {"[tenant a]\nsocket = /run/a\n[tenant a]\nsocket = /run/b\n", ":4:", "already set"},
        {"[tenant a]\n[tenant a on host]\nsocket = /run/a\n", ":3:", "[tenant NAME]"},
        {"[tenant zdvfgud]\n[tenant rtyfsbt]\n", ":2:", "the same id"},
        {"[daemon\n", ":1:", "brackets"},
        {"max_size = 1G\n", ":1:", "[daemon]"},
        {"[daemon]\n\nmax_size\n", ":3:", "KEY = VALUE"},
        {"[daemon]\nmax_size =\n", ":2:", "no value"},
        {"[daemon]\nmax_size = 1G\n[daemon]\nmax_size = 2G\n", ":4:", "line 2"},
        {"[daemon]\nkeep_free = 1G\n", ":2:", "[device"},
        {"[daemon]\nsocket = run/x\n", ":2:", "absolute"},
        {"[daemon]\nsocket_mode = 999\n", ":2:", "octal"},
        {"[daemon]\ngpus = 0, 7\n", ":2:", "cuda:7"},
        {"[device cuda:2]\n", ":1:", "no GPU cuda:2"},
        {"[device 0]\nmax_size = 1G\n[device GPU-8932f937]\nmax_size = 2G\n", ":4:", "same GPU"},
        {"[user no-such-user]\n", ":1:", "no-such-user"},
        {"[users]\nmax_sessions = 1.5\n", ":2:", "whole number"},
        {"[daemon]\rsharing = vmm\r", ":1:", "lone CR"},
        {"[daemon]\nsharing = \033[2J\n", ":2:", "\\x1b"},
    };

    (void)state;
    for (size_t i = 0; i < ARRAY_SIZE(mistakes); i++) {
        assert_null(load_with(mistakes[i].text, (struct config_flags){0}));
        assert_int_equal(err.status, GPUPOOL_E_INVALID);
        if (!strstr(err.text, mistakes[i].place) || !strstr(err.text, mistakes[i].cause))
            fail_msg("mistake %zu gave: %s", i, err.text);
    }
}

static void a_size_that_cannot_be_meant_is_refused_with_the_likely_spelling(void **state)
{
    static const char *const keys[] = {"[daemon]\nmax_size", "[device gpus]\nmax_size", "[device host]\nkeep_free",
                                       "[users]\nmax_size", "[user 7 on 0]\nmax_size"};
    static const struct {
        const char *text, *advice;
    } slips[] = {{"0.9", "mean 90%"},    {".125", "mean 12.5%"},     {"1.0", "mean 100%"}, {"24", "mean 24GiB"},
                 {"1.5", "mean 1.5GiB"}, {"24 B", "mean 24GiB"},     {"0.5B", "0.5GiB"},   {"512", "mean 512MiB"},
                 {"2k", "mean 2GiB"},    {"81920", "mean 81920MiB"}, {"1M", "1GiB"},       {"0.00001%", "write 0"}};
    char text[128];

    (void)state;
    for (size_t i = 0; i < ARRAY_SIZE(slips); i++) {
        for (size_t k = 0; k < ARRAY_SIZE(keys); k++) {
            (void)snprintf(text, sizeof(text), "%s = %s\n", keys[k], slips[i].text);
            assert_null(load_with(text, (struct config_flags){0}));
            if (!strstr(err.text, ":2:") || !strstr(err.text, slips[i].advice))
                fail_msg("%s gave: %s", text, err.text);
        }
        assert_int_equal(config_check_flags(&(struct config_flags){.max_size = slips[i].text}, &err),
                         GPUPOOL_E_INVALID);
        assert_non_null(strstr(err.text, slips[i].advice));
    }
}

static void zero_and_byte_counts_stand(void **state)
{
    static const struct {
        const char *text;
        uint64_t bytes;
    } sizes[] = {{"0", 0},
                 {"0.0%", 0},
                 {"2M", 2 * MIB},
                 {"8589934592", 8 * GIB},
                 {"7730941132.8", 7730941132},
                 {"0.5%", 64 * GIB / 200}};
    char text[128];

    (void)state;
    for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
        (void)snprintf(text, sizeof(text), "[daemon]\nmax_size = %s\n", sizes[i].text);
        struct config *config = load(text);
        assert_int_equal(config_max_size(config, &host), sizes[i].bytes);
        config_free(config);
    }
}

static void the_most_specific_quota_counts(void **state)
{
    struct config *config = load("[user 7 on cuda:1]\nmax_size = 5G\n[user 7]\nmax_size = 4G\nmax_sessions = 9\n"
                                 "[users on cuda:0]\nmax_size = 3G\n[users on gpus]\nmax_size = 2G\n"
                                 "[users]\nmax_size = 1G\nmax_sessions = 8\n[user root]\nmax_size = unlimited\n");

    (void)state;
    assert_int_equal(config_user_bytes(config, 6, &host), GIB);
    assert_int_equal(config_user_bytes(config, 6, &gpus[1]), 2 * GIB);
    assert_int_equal(config_user_bytes(config, 6, &gpus[0]), 3 * GIB);
    assert_int_equal(config_user_bytes(config, 7, &gpus[0]), 4 * GIB);
    assert_int_equal(config_user_bytes(config, 7, &gpus[1]), 5 * GIB);
    assert_int_equal(config_user_bytes(config, 0, &gpus[1]), UNLIMITED);
    assert_int_equal(config_user_quota(config, 6).sessions, 8);
    assert_int_equal(config_user_quota(config, 7).sessions, 9);
    config_free(config);
}

static void a_tenant_has_a_socket_and_quotas_of_its_own(void **state)
{
    struct config *config = load("[tenant vision on cuda:1]\nmax_size = 5G\n[users]\nmax_size = 1G\nmax_sessions = 8\n"
                                 "[Tenant \"vision\"]\nsocket = /run/v.sock\nsocket_mode = 660\nmax_size = 4G\n"
                                 "[tenant speech]\n[daemon]\nsocket_mode = 666\n");
    /* Restart records hold this id, so it must never change. */
    const struct config_tenant *vision = config_find_tenant(config, 2418431620U);
    const struct config_tenant *speech = config_find_tenant(config, tenant_id_of_name("speech"));

    (void)state;
    assert_int_equal(config->n_tenants, 2);
    assert_string_equal(vision->name, "vision");
    assert_string_equal(vision->socket, "/run/v.sock");
    assert_int_equal(vision->socket_mode, 0660);
    assert_string_equal(speech->socket, "");
    assert_int_equal(speech->socket_mode, 0600);
    assert_int_equal(config_user_bytes(config, vision->id, &gpus[0]), 4 * GIB);
    assert_int_equal(config_user_bytes(config, vision->id, &gpus[1]), 5 * GIB);
    assert_int_equal(config_user_quota(config, vision->id).sessions, 8);
    assert_int_equal(config_user_bytes(config, speech->id, &gpus[1]), GIB);
    config_free(config);
}

static void a_flag_overrides_the_file_but_raises_no_devices_own_cap(void **state)
{
    struct config *config =
        load_with("[daemon]\nmax_size = 1G\nidle_timeout = 1s\n[device 0]\nmax_size = 2G\n[device 1]\nmax_size = 8G\n",
                  (struct config_flags){.max_size = "4G", .idle_timeout = "2s"});

    (void)state;
    assert_int_equal(config->idle_timeout_ms, 2000);
    assert_int_equal(config_max_size(config, &host), 4 * GIB);
    assert_int_equal(config_max_size(config, &gpus[0]), 2 * GIB);
    assert_int_equal(config_max_size(config, &gpus[1]), 4 * GIB);
    config_free(config);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sizes_are_read_as_typed),
        cmocka_unit_test(times_are_read_as_typed),
        cmocka_unit_test(an_empty_file_gives_the_defaults),
        cmocka_unit_test(however_it_is_saved_a_file_means_the_same),
        cmocka_unit_test(a_mistake_is_named_with_its_line),
        cmocka_unit_test(a_size_that_cannot_be_meant_is_refused_with_the_likely_spelling),
        cmocka_unit_test(zero_and_byte_counts_stand),
        cmocka_unit_test(the_most_specific_quota_counts),
        cmocka_unit_test(a_tenant_has_a_socket_and_quotas_of_its_own),
        cmocka_unit_test(a_flag_overrides_the_file_but_raises_no_devices_own_cap),
    };

    unsetenv("GPUPOOL_SOCKET");
    return cmocka_run_group_tests(tests, NULL, NULL);
}
