/*
 * A file that appears whole or not at all. It is written beside its place and renamed; a signal that ends the program
 * removes it. One at a time.
 */
#pragma once

#include <stdio.h>

#include "common/error.h"

/* A file that is being replaced passes on its permissions. A symbolic link is replaced, and its target left alone. */
int atomic_file_begin(const char *path, FILE **out, struct error *err);

/* Both close the stream. */
int atomic_file_commit(FILE *stream, const char *path, struct error *err);
void atomic_file_abandon(FILE *stream);
