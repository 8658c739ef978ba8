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
static struct file_name file_name(const struct span *span)
{
    struct file_name name;
    int saved = errno;

    if (span->file_name)
        text_printable(name.chars, sizeof(name.chars), span->file_name);
    else
        snprintf(name.chars, sizeof(name.chars), "descriptor %d", span->fd);
    errno = saved;
    return name;
}

/* The file last examined, since most ranges have the same as the one before. */
struct known_file {
    int fd;
    uint64_t size;
};

static int check_file(const struct span *span, struct known_file *known, struct error *err)
{
    struct stat file;

    if (span->fd < 0 || span->fd != known->fd) {
        if (fstat(span->fd, &file) != 0 || !S_ISREG(file.st_mode))
            return error_set(err, GPUPOOL_E_INVALID, "%s is not an open, regular file", file_name(span).chars);
        *known = (struct known_file){.fd = span->fd, .size = (uint64_t)file.st_size};
    }
    if (span->size > excess(known->size, span->file_offset))
        return error_set(err, GPUPOOL_E_INVALID,
                         "%s has %" PRIu64 " bytes, too few for %" PRIu64 " at offset %" PRIu64 "; is it truncated?",
                         file_name(span).chars, known->size, span->size, span->file_offset);
    return 0;
}

static bool continues(const struct span *span, const struct span *next)
{
    if (span->to + span->size != next->to || !span->memory != !next->memory)
        return false;
    return span->memory ? span->memory + span->size == next->memory
                        : span->fd == next->fd && span->file_offset + span->size == next->file_offset;
}

static int add_fill(struct plan *plan, const gpupool_bundle *bundle, const gpupool_fill *fill, struct known_file *known,
                    struct error *err)
{
    struct span span = {.size = fill->size,
                        .memory = fill->memory,
                        .fd = fill->fd,
                        .file_offset = fill->file_offset,
                        .file_name = fill->file_name};

    if (fill->padding != 0 || memcmp(fill->reserved, (gpupool_fill){0}.reserved, sizeof(fill->reserved)) != 0)
        return error_set(err, GPUPOOL_E_INVALID, "the reserved fields of a gpupool_fill are not zero");

    int rc = bundle_handle_range(bundle, fill->block, fill->offset, fill->size, &span.to, err);
    if (rc != 0 || span.size == 0)
        return rc;
    if (!span.memory && (rc = check_file(&span, known, err)) != 0)
        return rc;
    if (plan->n_spans > 0 && continues(&plan->spans[plan->n_spans - 1], &span))
        plan->spans[plan->n_spans - 1].size += span.size;
    else
        plan->spans[plan->n_spans++] = span;
    plan->size += span.size;
    plan->has_files |= !span.memory;
    return 0;
}

int plan_make(struct plan *out, const gpupool_bundle *bundle, const gpupool_fill *fills, size_t n, struct error *err)
{
    struct plan plan = {.spans = reallocarray(NULL, max_u64(n, 1), sizeof(struct span))};
    struct known_file known = {.fd = -1};
    int rc = plan.spans ? 0 : error_no_heap(err);

    for (size_t i = 0; rc == 0 && i < n; i++)
        rc = add_fill(&plan, bundle, &fills[i], &known, err);
    if (rc != 0) {
        plan_free(&plan);
        return rc;
    }
    plan.rest = (struct batch){.first = plan.spans, .size = plan.size};
    *out = plan;
    return 0;
}

void plan_free(struct plan *plan)
{
    free(plan->spans);
}

struct span batch_shift(struct batch *batch)
{
    struct span part = *batch->first;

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

int span_read(const struct span *span, char *to, struct error *err)
{
    if (span->memory) {
        memcpy(to, span->memory, span->size);
        return 0;
    }
    for (uint64_t done = 0; done < span->size;) {
        ssize_t n = pread(span->fd, to + done, span->size - done, (off_t)(span->file_offset + done));

        if (n == 0)
            return error_set(err, GPUPOOL_E_INVALID,
                             "%s was cut short, to %" PRIu64 " bytes or fewer, while being read", file_name(span).chars,
                             span->file_offset + done);
        if (n < 0 && errno != EINTR)
            return error_errno(err, "cannot read %s", file_name(span).chars);
        done += n > 0 ? (uint64_t)n : 0;
    }
    return 0;
}
