/* A record's text, scalars and none, each as one line. */
#pragma once

#include <gpupool/record.h>
#include <stdbool.h>

#include "common/error.h"

/*
 * The caller frees *line, which ends in a newline and may have NULs in it. A newline in text becomes \x0a, and for a
 * terminal so does every other character that is not printable.
 */
int value_line(const gpupool_field *field, bool for_terminal, char **line, size_t *size, struct error *err);
