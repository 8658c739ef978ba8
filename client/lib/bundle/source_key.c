/* A source key is a 128-bit FNV-1a hash over the sorted hashes of the files. It detects change, not forgery. */
#include <errno.h>
#include <fcntl.h>
#include <fts.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/lib/session/session.h"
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
static int add_file(struct digests *digests, const FTSENT *entry, const char *place, struct error *err)
{
    const struct stat *file = entry->fts_statp;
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

    int fd = open(entry->fts_accpath, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    bool read =
        fd >= 0 && mix_sample(&hash, fd, 0) && mix_sample(&hash, fd, excess((uint64_t)file->st_size, SAMPLE_SIZE));
    int rc = read ? 0 : cannot_read(entry->fts_path, errno, err);
    if (fd >= 0)
        close(fd);
    digests->items[digests->n++] = hash;
    return rc;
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
        return add_file(digests, entry, place + strspn(place, "/"), err);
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

static int add_path(struct digests *digests, const char *path, struct error *err)
{
    if (!path)
        return error_set(err, GPUPOOL_E_INVALID, "gpupool_source_key() was given a NULL path");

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
