/*
 * Tables, JSON and names. Any string may come from another user, so each passes through here before it is shown.
 * None of these fails: without heap memory the program says so and exits.
 */
#pragma once

#include <jansson.h>
#include <libsmartcols.h>
#include <stdio.h>
#include <sys/types.h>

#include "common/text.h"

/* Returns its argument, unless that is NULL. */
__attribute__((returns_nonnull)) void *must(void *allocated);

/* printf, with everything but the newline that it adds made printable. */
__attribute__((format(printf, 2, 3))) void print_line(FILE *out, const char *format, ...);

static inline const char *plural(uint64_t count)
{
    return count == 1 ? "" : "s";
}

/* "45s", "12m05s", "3h20m", "4d07h". */
struct text age_text(uint64_t ms);

/* "0.4ms", "340ms", "2.5s", and from a minute on as age_text(). */
struct text duration_text(uint64_t ns);

/* Cells are added from left to right, row after row. */
struct table {
    struct libscols_table *cells;
    struct libscols_line *row;
    size_t column; /* of the next cell */
};

/* `headings` are separated by commas. ">" before one aligns it right; "~" lets a narrow terminal cut it short. */
struct table table_new(const char *headings);
void table_add_column(struct table *table, const char *heading);
__attribute__((format(printf, 2, 3))) void table_cell(struct table *table, const char *format, ...);
void table_size(struct table *table, uint64_t bytes);

/* Prints and frees. It fits the terminal if `out` is one, or `width` columns unless that is 0. */
void table_print(struct table *table, FILE *out, unsigned width);

/* A JSON string. If the text is not UTF-8, it is given as text_printable() makes it. NULL gives null. */
json_t *json_text(const char *text);

/* These take over the value. */
void json_set(json_t *object, const char *key, json_t *value);
void json_push(json_t *array, json_t *value);
void json_print(json_t *value); /* to standard output, in ASCII */

/* The same for an object with members, and then one more: an array so long that it is made as it is printed. */
void json_print_with_array(json_t *object, const char *key, size_t count, json_t *(*item)(void *arg, size_t index),
                           void *arg);

void json_set_text(json_t *object, const char *key, const char *text);
void json_set_number(json_t *object, const char *key, uint64_t number);

/* In hexadecimal, since many JSON readers keep only 53 bits of a number. */
void json_set_id(json_t *object, const char *key, uint64_t id);

/* Makes an empty array under the key, and returns it for json_push(). */
json_t *json_set_array(json_t *object, const char *key);
