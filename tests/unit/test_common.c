/* The hash table, and text on its way to a terminal. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

#include "common/map.h"
#include "common/text.h"

enum {
    ITEMS = 5000
};

struct item {
    struct map_link link;
    bool inside;
};

static void the_map_agrees_with_an_array(void **state)
{
    static struct item items[ITEMS];
    struct map map = {0};
    unsigned seed = 1;
    size_t count = 0;

    (void)state;
    for (int step = 0; step < 100000; step++) {
        uint64_t index = (uint64_t)rand_r(&seed) % ITEMS, key = index << 21; /* like the addresses of nodes */
        struct item *item = &items[index];

        assert_ptr_equal(map_get(&map, key, struct item, link), item->inside ? item : NULL);
        if (item->inside)
            map_remove(&map, &item->link);
        else
            map_insert(&map, &item->link, key);
        item->inside = !item->inside;
        count = item->inside ? count + 1 : count - 1;
        assert_int_equal(map.count, count);
    }
    map_for_each(struct item, item, &map, link) {
        assert_true(item->inside);
        map_remove(&map, &item->link);
        count--;
    }
    assert_int_equal(count, 0);
    map_clear(&map);
}

static void only_text_reaches_a_terminal(void **state)
{
    static const char *const cases[][2] = {
        {"plain \xc3\xa9 \xe6\xa8\xa1 \xf0\x9f\x99\x82", "plain \xc3\xa9 \xe6\xa8\xa1 \xf0\x9f\x99\x82"},
        {"\033[2J\r\n\x7f", "\\x1b[2J\\x0d\\x0a\\x7f"},
        {"\xc2\x9b", "\\xc2\\x9b"},
        {"\xff\xc0\xaf", "\\xff\\xc0\\xaf"},
        {"\xed\xa0\x80", "\\xed\\xa0\\x80"},
        {"\xe0\x9f\xbf\xf0\x8f\xbf\xbf", "\\xe0\\x9f\\xbf\\xf0\\x8f\\xbf\\xbf"},
        {"\xf4\x8f\xbf\xbf\xf4\x90\x80\x80", "\xf4\x8f\xbf\xbf\\xf4\\x90\\x80\\x80"},
        {"cut \xe6\xa8", "cut \\xe6\\xa8"},
    };
    char out[64];

    (void)state;
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
        assert_string_equal(text_printable(out, sizeof(out), cases[i][0]), cases[i][1]);
    assert_string_equal(text_printable(out, 4, "a\xe6\xa8\xa1"), "a");
    assert_true(text_is_utf8(cases[0][0]));
    assert_false(text_is_utf8(cases[4][0]));
}

static void sizes_read_well(void **state)
{
    (void)state;
    assert_string_equal(size_text(512).chars, "512 B");
    assert_string_equal(size_text(2 * MIB).chars, "2 MiB");
    assert_string_equal(size_text(1536 * MIB).chars, "1.50 GiB");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_map_agrees_with_an_array),
        cmocka_unit_test(only_text_reaches_a_terminal),
        cmocka_unit_test(sizes_read_well),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
