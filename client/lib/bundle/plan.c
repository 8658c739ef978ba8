#include "client/lib/bundle/plan.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/text.h"

struct file_name {
    char chars[512];
};

/* Leaves errno as it is. */
static struct file_name file_name(const struct extent *extent)
{
    struct file_name name;
    int saved = errno;

    if (extent->file_name)
        text_printable(name.chars, sizeof(name.chars), extent->file_name);
    else
        snprintf(name.chars, sizeof(name.chars), "descriptor %d", extent->fd);
    errno = saved;
    return name;
}

/* The file last examined, since most ranges have the same as the one before. */
struct known_file {
    int fd;
    uint64_t size;
};

static int check_file(const struct extent *extent, struct known_file *known, struct error *err)
{
    struct stat file;

    if (extent->fd < 0 || extent->fd != known->fd) {
        if (fstat(extent->fd, &file) != 0 || !S_ISREG(file.st_mode))
            return error_set(err, GPUPOOL_E_INVALID, "%s is not an open, regular file", file_name(extent).chars);
        *known = (struct known_file){.fd = extent->fd, .size = (uint64_t)file.st_size};
    }
    if (extent->size > excess(known->size, extent->file_offset))
        return error_set(err, GPUPOOL_E_INVALID,
                         "%s has %" PRIu64 " bytes, too few for %" PRIu64 " at offset %" PRIu64 "; is it truncated?",
                         file_name(extent).chars, known->size, extent->size, extent->file_offset);
    return 0;
}

static bool continues(const struct extent *extent, const struct extent *next)
{
    if (extent->to + extent->size != next->to || !extent->memory != !next->memory)
        return false;
    return extent->memory ? extent->memory + extent->size == next->memory
                          : extent->fd == next->fd && extent->file_offset + extent->size == next->file_offset;
}

static int add_fill(struct plan *plan, const gpupool_bundle *bundle, const gpupool_fill *fill, struct known_file *known,
                    struct error *err)
{
    struct extent extent = {.size = fill->size,
                            .memory = fill->memory,
                            .fd = fill->fd,
                            .file_offset = fill->file_offset,
                            .file_name = fill->file_name};

    if (fill->padding != 0 || memcmp(fill->reserved, (gpupool_fill){0}.reserved, sizeof(fill->reserved)) != 0)
        return error_set(err, GPUPOOL_E_INVALID, "the reserved fields of a gpupool_fill are not zero");

    int rc = bundle_handle_range(bundle, fill->block, fill->offset, fill->size, &extent.to, err);
    if (rc != 0 || extent.size == 0)
        return rc;
    if (!extent.memory && (rc = check_file(&extent, known, err)) != 0)
        return rc;
    if (plan->n_extents > 0 && continues(&plan->extents[plan->n_extents - 1], &extent))
        plan->extents[plan->n_extents - 1].size += extent.size;
    else
        plan->extents[plan->n_extents++] = extent;
    plan->size += extent.size;
    plan->has_files |= !extent.memory;
    return 0;
}

int plan_make(struct plan *out, const gpupool_bundle *bundle, const gpupool_fill *fills, size_t n, struct error *err)
{
    struct plan plan = {.extents = reallocarray(NULL, max_u64(n, 1), sizeof(struct extent))};
    struct known_file known = {.fd = -1};
    int rc = plan.extents ? 0 : error_no_heap(err);

    for (size_t i = 0; rc == 0 && i < n; i++)
        rc = add_fill(&plan, bundle, &fills[i], &known, err);
    if (rc != 0) {
        plan_free(&plan);
        return rc;
    }
    plan.rest = (struct batch){.first = plan.extents, .size = plan.size};
    *out = plan;
    return 0;
}

void plan_free(struct plan *plan)
{
    free(plan->extents);
}

struct extent batch_shift(struct batch *batch)
{
    struct extent part = *batch->first;

    part.to += batch->skip;
    part.memory = part.memory ? part.memory + batch->skip : NULL;
    part.file_offset += batch->skip;
    part.size = min_u64(part.size - batch->skip, batch->size);

    batch->size -= part.size;
    batch->skip += part.size;
    if (batch->skip == batch->first->size) {
        batch->first++;
        batch->skip = 0;
    }
    return part;
}

struct batch plan_take(struct plan *plan, uint64_t size)
{
    struct batch taken = {.first = plan->rest.first, .skip = plan->rest.skip, .size = min_u64(size, plan->rest.size)};
    struct batch passed = taken;

    while (passed.size > 0)
        batch_shift(&passed);
    plan->rest = (struct batch){.first = passed.first, .skip = passed.skip, .size = plan->rest.size - taken.size};
    return taken;
}

int extent_read(const struct extent *extent, char *to, struct error *err)
{
    if (extent->memory) {
        memcpy(to, extent->memory, extent->size);
        return 0;
    }
    for (uint64_t done = 0; done < extent->size;) {
        ssize_t n = pread(extent->fd, to + done, extent->size - done, (off_t)(extent->file_offset + done));

        if (n == 0)
            return error_set(err, GPUPOOL_E_INVALID,
                             "%s was cut short, to %" PRIu64 " bytes or fewer, while being read",
                             file_name(extent).chars, extent->file_offset + done);
        if (n < 0 && errno != EINTR)
            return error_errno(err, "cannot read %s", file_name(extent).chars);
        done += n > 0 ? (uint64_t)n : 0;
    }
    return 0;
}
