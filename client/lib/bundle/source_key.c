/*
 * A source key is a 128-bit FNV-1a hash over the sorted hashes of the files. It detects change, not forgery.
 *
 * A path stands for at least the files that `gpupoolctl load` reads when given that path, so that a program finds the
 * bundle that the shell loaded: a folder for the files under it, the index of a sharded model for itself and its
 * shards, and a repository in the Hugging Face cache for its current snapshot.
 */
#include <errno.h>
#include <fcntl.h>
#include <fts.h>
#include <inttypes.h>
#include <limits.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/lib/session/session.h"
#include "common/model_index.h"
#include "common/text.h"

typedef unsigned __int128 digest;

#define FNV_BASIS ((digest)UINT64_C(0x6c62272e07bb0142) << 64 | UINT64_C(0x62b821756295c58d))
#define FNV_PRIME ((digest)1 << 88 | 0x13b)
enum {
    SAMPLE_SIZE = 4096
};

struct digests {
    digest *items;
    size_t n, capacity;
};

static digest mix(digest hash, const void *bytes, size_t size)
{
    for (size_t i = 0; i < size; i++)
        hash = (hash ^ ((const unsigned char *)bytes)[i]) * FNV_PRIME;
    return hash;
}

static digest mix_number(digest hash, uint64_t number)
{
    for (unsigned shift = 0; shift < 64; shift += 8)
        hash = mix(hash, &(unsigned char){(unsigned char)(number >> shift)}, 1);
    return hash;
}

static int cannot_read(const char *path, int cause, struct error *err)
{
    char printable[512];

    text_printable(printable, sizeof(printable), path);
    errno = cause;
    error_format_errno(err, "cannot read %s for a source key", printable);
    if (cause == ENOENT || cause == ENOTDIR)
        return error_with_status(err, GPUPOOL_E_NOT_FOUND);
    return error_with_status(err, cause == EACCES ? GPUPOOL_E_DENIED : err->status);
}

static bool mix_sample(digest *hash, int fd, uint64_t offset)
{
    char sample[SAMPLE_SIZE];
    ssize_t n = pread(fd, sample, sizeof(sample), (off_t)offset);

    if (n > 0)
        *hash = mix(*hash, sample, (size_t)n);
    return n >= 0;
}

/* `place` is its path within the folder given, so that two links which swap their targets count as a change. */
static int add_file(struct digests *digests, const char *path, const struct stat *file, const char *place,
                    struct error *err)
{
    /* Not the device, whose number differs between the containers that share a file. */
    int64_t identity[] = {(int64_t)file->st_ino, file->st_size,        file->st_mtim.tv_sec,
                          file->st_mtim.tv_nsec, file->st_ctim.tv_sec, file->st_ctim.tv_nsec};
    digest hash = mix(FNV_BASIS, place, strlen(place) + 1);

    for (size_t i = 0; i < ARRAY_SIZE(identity); i++)
        hash = mix_number(hash, (uint64_t)identity[i]);
    if (digests->n == digests->capacity) {
        digest *items = reallocarray(digests->items, 2 * digests->n + 16, sizeof(digest));
        if (!items)
            return error_no_heap(err);
        digests->items = items;
        digests->capacity = 2 * digests->n + 16;
    }

    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    bool read =
        fd >= 0 && mix_sample(&hash, fd, 0) && mix_sample(&hash, fd, excess((uint64_t)file->st_size, SAMPLE_SIZE));
    int rc = read ? 0 : cannot_read(path, errno, err);
    if (fd >= 0)
        close(fd);
    digests->items[digests->n++] = hash;
    return rc;
}

/* The four digits after \u. */
static uint32_t read_code_unit(FILE *json)
{
    char digits[5] = "";

    return fread(digits, 1, 4, json) == 4 ? (uint32_t)strtoul(digits, NULL, 16) : 0;
}

/* Decodes what follows a backslash into at most four bytes of UTF-8, and returns their number. */
static size_t read_escape(FILE *json, char *out)
{
    static const char letters[] = "bfnrt", controls[] = "\b\f\n\r\t";
    static const uint32_t lead[] = {0x00, 0xc0, 0xe0, 0xf0};
    int letter = getc_unlocked(json);

    if (letter != 'u') {
        const char *known = strchr(letters, letter);
        *out = (char)(known ? controls[known - letters] : letter);
        return 1;
    }
    uint32_t code = read_code_unit(json);
    if (code >> 10 == 0xd800 >> 10 && getc_unlocked(json) == '\\' && getc_unlocked(json) == 'u')
        code = 0x10000 + ((code & 0x3ff) << 10 | (read_code_unit(json) & 0x3ff)); /* a surrogate pair */
    size_t last = (size_t)(code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    for (size_t i = last; i > 0; i--, code >>= 6)
        out[i] = (char)(0x80 | (code & 0x3f));
    out[0] = (char)(lead[last] | code);
    return last + 1;
}

/* Reads the rest of a string whose opening quote has been read. One that is too long for a path is cut short. */
static void read_string(FILE *json, char out[PATH_MAX + 4])
{
    size_t length = 0;

    for (int next; (next = getc_unlocked(json)) != EOF && next != '"'; length = min_u64(length, PATH_MAX)) {
        if (next == '\\')
            length += read_escape(json, out + length);
        else
            out[length++] = (char)next;
    }
    out[length] = '\0';
}

static int compare_names(const void *a, const void *b)
{
    return strcmp(a, b);
}

/* `seen` is the tree of the names so far. A missing shard is no error: the key changes once it is there. */
static int add_shard(struct digests *digests, const char *index, const char *name, void **seen, struct error *err)
{
    struct stat status;
    char *path;

    if (tfind(name, seen, compare_names))
        return 0;
    char *copy = strdup(name);
    if (!copy || !tsearch(copy, seen, compare_names)) {
        free(copy);
        return error_no_heap(err);
    }
    if (asprintf(&path, "%.*s%s", (int)(basename(index) - index), index, name) < 0)
        return error_no_heap(err);
    int rc = stat(path, &status) == 0 && S_ISREG(status.st_mode) ? add_file(digests, path, &status, "", err) : 0;
    free(path);
    return rc;
}

/*
 * The shards are the values in {"weight_map": {"TENSOR": "SHARD", ...}}. Finding them takes only strings, colons and
 * depth, which spares every program that links the library a JSON parser. Checking the index is left to the loader.
 */
static int add_shards(struct digests *digests, const char *index, struct error *err)
{
    char string[PATH_MAX + 4];
    bool in_map = false, is_value = false;
    void *seen = NULL;
    int depth = 0, rc = 0;

    FILE *json = fopen(index, "re");
    if (!json)
        return cannot_read(index, errno, err);
    for (int next; rc == 0 && (next = getc_unlocked(json)) != EOF;) {
        depth += (next == '{' || next == '[') - (next == '}' || next == ']');
        if (next == ':' || next == ',' || next == '{')
            is_value = next == ':';
        if (next != '"')
            continue;
        read_string(json, string);
        if (depth == 1 && !is_value)
            in_map = strcmp(string, "weight_map") == 0;
        else if (depth == 2 && is_value && in_map)
            rc = add_shard(digests, index, string, &seen, err);
    }
    if (rc == 0 && ferror(json))
        rc = cannot_read(index, errno, err);
    fclose(json);
    tdestroy(seen, free);
    return rc;
}

static int add_root_file(struct digests *digests, const char *path, const struct stat *file, struct error *err)
{
    int rc = add_file(digests, path, file, "", err);

    return rc == 0 && index_has_name(path) && (uint64_t)file->st_size <= MAX_INDEX_SIZE ? add_shards(digests, path, err)
                                                                                        : rc;
}

static int add_entry(struct digests *digests, FTS *walk, FTSENT *entry, size_t root_length, struct error *err)
{
    char printable[512];
    bool root = entry->fts_level == FTS_ROOTLEVEL;
    const char *place = root ? "" : entry->fts_path + root_length;

    if (!root && entry->fts_name[0] == '.') {
        fts_set(walk, entry, FTS_SKIP);
        return 0;
    }
    switch (entry->fts_info) {
    case FTS_F:
        return root ? add_root_file(digests, entry->fts_path, entry->fts_statp, err)
                    : add_file(digests, entry->fts_path, entry->fts_statp, place + strspn(place, "/"), err);
    case FTS_SLNONE:
        return cannot_read(entry->fts_path, ENOENT, err);
    case FTS_DNR:
    case FTS_ERR:
    case FTS_NS:
        return cannot_read(entry->fts_path, entry->fts_errno, err);
    case FTS_DEFAULT:
        return root ? error_set(err, GPUPOOL_E_INVALID, "%s is neither a file nor a folder, so it has no source key",
                                text_printable(printable, sizeof(printable), entry->fts_path))
                    : 0;
    default:
        return 0;
    }
}

/* In the Hugging Face cache, models--OWNER--NAME/refs/main names the current folder of snapshots/. */
static bool find_snapshot(const char *repository, char out[PATH_MAX])
{
    char text[NAME_MAX + 1] = "";
    struct stat status;

    if (snprintf(out, PATH_MAX, "%s/refs/main", repository) >= PATH_MAX)
        return false;
    int fd = open(out, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (fd < 0)
        return false;
    ssize_t size = pread(fd, text, sizeof(text) - 1, 0);
    close(fd);

    const char *revision = text + strspn(text, "\xef\xbb\xbf"); /* a byte order mark */
    int length = (int)strcspn(revision, " \t\r\n/");
    return size > 0 && length > 0 &&
           snprintf(out, PATH_MAX, "%s/snapshots/%.*s", repository, length, revision) < PATH_MAX &&
           stat(out, &status) == 0 && S_ISDIR(status.st_mode);
}

static int add_path(struct digests *digests, const char *path, struct error *err)
{
    char snapshot[PATH_MAX];

    if (!path)
        return error_set(err, GPUPOOL_E_INVALID, "gpupool_source_key() was given a NULL path");
    if (find_snapshot(path, snapshot))
        path = snapshot;

    FTS *walk = fts_open((char *[]){(char *)path, NULL}, FTS_LOGICAL | FTS_NOCHDIR, NULL);
    if (!walk)
        return cannot_read(path, errno, err);

    int rc = 0;
    for (FTSENT *entry; rc == 0 && (entry = fts_read(walk));)
        rc = add_entry(digests, walk, entry, strlen(path), err);
    if (rc == 0 && errno != 0)
        rc = cannot_read(path, errno, err);
    fts_close(walk);
    return rc;
}

static int compare_digests(const void *a, const void *b)
{
    return memcmp(a, b, sizeof(digest));
}

gpupool_status gpupool_source_key(const char *const *paths, size_t n, char out[GPUPOOL_SOURCE_KEY_SIZE])
{
    struct error *err = thread_error();
    struct digests digests = {0};
    int rc = 0;

    if (!paths || n == 0 || !out)
        return error_set(err, GPUPOOL_E_INVALID,
                         "gpupool_source_key() needs at least one path, and a place for the key");
    for (size_t i = 0; rc == 0 && i < n; i++)
        rc = add_path(&digests, paths[i], err);
    if (rc == 0) {
        digest key = FNV_BASIS;

        if (digests.n > 0)
            qsort(digests.items, digests.n, sizeof(digest), compare_digests);
        for (size_t i = 0; i < digests.n; i++)
            if (i == 0 || digests.items[i] != digests.items[i - 1])
                key = mix(key, &digests.items[i], sizeof(digest));
        snprintf(out, GPUPOOL_SOURCE_KEY_SIZE, "%016" PRIx64 "%016" PRIx64, (uint64_t)(key >> 64), (uint64_t)key);
    }
    free(digests.items);
    return rc;
}
