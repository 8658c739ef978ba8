/* The syntax of the config file: [sections], key = value lines and comments. What they mean is the visitor's business.
 */
#pragma once

#include <stdio.h>

#include "common/error.h"

/* Strings come without surrounding spaces or quotes. A callback that fails ends the reading. */
struct config_visitor {
    int (*section)(void *arg, unsigned line, char *heading, struct error *err);
    int (*key)(void *arg, unsigned line, const char *key, char *value, struct error *err);
    void *arg;
};

/* Every failure, the visitor's too, begins with "path:line: ". */
int config_read(FILE *file, const char *path, const struct config_visitor *visitor, struct error *err);

/* Puts "place:line: " before the sentence, or "place: " if line is 0, and makes it printable. */
void config_blame(struct error *err, const char *place, unsigned line);
