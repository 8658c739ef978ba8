#include "client/ctl/output.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>

#include "common/base.h"

static void require(bool succeeded)
{
    if (!succeeded) {
        fputs("gpupoolctl: out of heap memory\n", stderr);
        exit(EXIT_FAILURE);
    }
}

void *must(void *allocated)
{
    require(allocated != NULL);
    return allocated;
}

static char *printable_copy(const char *text)
{
    size_t size = 4 * strlen(text) + 1;

    return text_printable(must(malloc(size)), size, text);
}

__attribute__((format(printf, 1, 0))) static char *printable_format(const char *format, va_list args)
{
    char *raw;

    require(vasprintf(&raw, format, args) >= 0);
    char *text = printable_copy(raw);
    free(raw);
    return text;
}

void print_line(FILE *out, const char *format, ...)
{
    va_list args;

    va_start(args, format);
    char *text = printable_format(format, args);
    va_end(args);
    fprintf(out, "%s\n", text);
    free(text);
}

struct text age_text(uint64_t ms)
{
    uint64_t seconds = ms / 1000, minutes = seconds / 60, hours = minutes / 60;
    struct text text;

    if (minutes == 0)
        snprintf(text.chars, sizeof(text.chars), "%" PRIu64 "s", seconds);
    else if (hours == 0)
        snprintf(text.chars, sizeof(text.chars), "%" PRIu64 "m%02" PRIu64 "s", minutes, seconds % 60);
    else if (hours < 24)
        snprintf(text.chars, sizeof(text.chars), "%" PRIu64 "h%02" PRIu64 "m", hours, minutes % 60);
    else
        snprintf(text.chars, sizeof(text.chars), "%" PRIu64 "d%02" PRIu64 "h", hours / 24, hours % 24);
    return text;
}

struct text duration_text(uint64_t ns)
{
    struct text text;

    if (ns >= 60 * NS_PER_S)
        return age_text(ns / NS_PER_MS);
    if (ns >= NS_PER_S)
        snprintf(text.chars, sizeof(text.chars), "%.1fs", (double)ns / NS_PER_S);
    else
        snprintf(text.chars, sizeof(text.chars), "%.*fms", ns < 10 * NS_PER_MS, (double)ns / NS_PER_MS);
    return text;
}

struct table table_new(const char *headings)
{
    struct table table = {.cells = must(scols_new_table())};
    char *copy = must(strdup(headings));

    scols_table_enable_noencoding(table.cells, 1);
    for (char *rest = copy, *heading; (heading = strsep(&rest, ","));)
        table_add_column(&table, heading);
    free(copy);
    return table;
}

void table_add_column(struct table *table, const char *heading)
{
    int flags = *heading == '>' ? SCOLS_FL_RIGHT : *heading == '~' ? SCOLS_FL_TRUNC : 0;
    char *name = printable_copy(flags ? heading + 1 : heading);

    must(scols_table_new_column(table->cells, name, 0, flags));
    free(name);
}

void table_cell(struct table *table, const char *format, ...)
{
    va_list args;

    if (table->column == 0)
        table->row = must(scols_table_new_line(table->cells, NULL));
    va_start(args, format);
    require(scols_line_refer_data(table->row, table->column, printable_format(format, args)) == 0);
    va_end(args);
    table->column = (table->column + 1) % scols_table_get_ncols(table->cells);
}

void table_size(struct table *table, uint64_t bytes)
{
    table_cell(table, "%s", size_text(bytes).chars);
}

void table_print(struct table *table, FILE *out, unsigned width)
{
    scols_table_set_stream(table->cells, out);
    scols_table_set_column_separator(table->cells, "  ");
    if (width) {
        scols_table_set_termforce(table->cells, SCOLS_TERMFORCE_ALWAYS);
        scols_table_set_termwidth(table->cells, width);
    }
    scols_print_table(table->cells);
    scols_unref_table(table->cells);
    *table = (struct table){0};
}

json_t *json_text(const char *text)
{
    if (!text)
        return json_null();
    if (text_is_utf8(text))
        return must(json_string(text));

    char *escaped = printable_copy(text);
    json_t *value = must(json_string(escaped));
    free(escaped);
    return value;
}

void json_set(json_t *object, const char *key, json_t *value)
{
    json_t *valid_key = json_text(key);

    require(json_object_set_new(object, json_string_value(valid_key), value) == 0);
    json_decref(valid_key);
}

void json_push(json_t *array, json_t *value)
{
    require(json_array_append_new(array, value) == 0);
}

void json_print(json_t *value)
{
    char *text = must(json_dumps(value, JSON_INDENT(2) | JSON_ENSURE_ASCII));

    puts(text);
    free(text);
    json_decref(value);
}

void json_print_with_array(json_t *object, const char *key, size_t count, json_t *(*item)(void *arg, size_t index),
                           void *arg)
{
    char *text = must(json_dumps(object, JSON_INDENT(2) | JSON_ENSURE_ASCII));

    *strrchr(text, '\n') = '\0'; /* before the closing brace */
    printf("%s,\n  \"%s\": [", text, key);
    free(text);
    json_decref(object);
    for (size_t i = 0; i < count; i++) {
        json_t *value = item(arg, i);
        fputs(i ? ",\n    " : "\n    ", stdout);
        json_dumpf(value, stdout, JSON_ENSURE_ASCII);
        json_decref(value);
    }
    puts("\n  ]\n}");
}

void json_set_text(json_t *object, const char *key, const char *text)
{
    json_set(object, key, json_text(text));
}

void json_set_number(json_t *object, const char *key, uint64_t number)
{
    json_set(object, key, number <= INT64_MAX ? json_integer((json_int_t)number) : json_real((double)number));
}

void json_set_id(json_t *object, const char *key, uint64_t id)
{
    json_set(object, key, json_sprintf("%016" PRIx64, id));
}

json_t *json_set_array(json_t *object, const char *key)
{
    json_t *array = json_array();

    json_set(object, key, array);
    return array;
}
