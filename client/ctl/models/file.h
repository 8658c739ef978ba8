/* The files that a model is read from. Every message from here starts with the path. */
#pragma once

#include <sys/stat.h>

#include "common/base.h"
#include "common/error.h"

/* Opens a regular file for reading. Never blocks on a pipe. */
int file_open(const char *path, int *fd, struct stat *status, struct error *err);

/* Reads exactly the first `size` bytes. */
int file_read_start(int fd, const char *path, void *to, size_t size, struct error *err);

/* Whether two files have the same `size` bytes at these offsets. */
int file_compare(const char *a, uint64_t a_offset, const char *b, uint64_t b_offset, uint64_t size, bool *equal,
                 struct error *err);

/* Reads a text file whole, without its byte order mark. The caller frees *out. */
int file_read_text(const char *path, char **out, size_t *size, struct error *err);

/* Fails unless fd is still the file that `before` describes, with the same contents. */
int file_check_unchanged(int fd, const char *path, const struct stat *before, struct error *err);

/* Puts the path before the message, and returns its status. */
int file_blame(const char *path, struct error *err);

/* "folder/name", which the caller frees; NULL if the heap is full. */
char *path_join(const char *folder, const char *name);

/* Whether the folder has an entry of this name. A link to nothing counts, so that opening it says what is wrong. */
bool path_has_entry(const char *folder, const char *name);

/* Whether a path that should be relative to a folder is absolute, or has a "..". */
bool path_leaves_folder(const char *path);

/* Ignores letter case. */
bool name_ends_with(const char *name, const char *suffix);
