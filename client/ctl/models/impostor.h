/* Recognises what people have on disk when they believe that they have a model's weights. */
#pragma once

#include "common/base.h"
#include "common/error.h"

#define IMPOSTOR_SAMPLE 512 /* so much of a file's start tells what it is */

/* Whether the name is one that pickle checkpoints have. */
bool impostor_has_pickle_name(const char *path);

/* Fails, saying what it is but not where, if the file is a Git LFS pointer, a web page or a pickle checkpoint. */
int impostor_check(const char *path, const void *start, size_t size, struct error *err);
