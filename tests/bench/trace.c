#include "tests/bench/trace.h"

#include <errno.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/units.h"
#include "tests/bench/workload.h"

#define BYTE_ORDER_MARK "\xef\xbb\xbf"
#define SPACES " \t\r\n"
#define MAX_SIZE (UINT64_C(1) << 40)

enum {
    ALIGNMENT = 256,
    LAYERS = 24,
    TRAINING_STEPS = 3,
};

struct builder {
    struct trace trace;
    bool *is_live;
    uint64_t live;
};

/* Makes room for one more element, doubling whenever the count is a power of two. */
static void *extend(void *array, size_t count, size_t element)
{
    if (count & (count - 1))
        return array;
    array = reallocarray(array, max_u64(2 * count, 1), element);
    MUST(array);
    return array;
}

static void add_step(struct builder *builder, size_t allocation, bool is_free)
{
    struct trace *trace = &builder->trace;

    trace->steps = extend(trace->steps, trace->n_steps, sizeof(*trace->steps));
    trace->steps[trace->n_steps++] = (struct trace_step){allocation, is_free};
    builder->is_live[allocation] = !is_free;
    builder->live = is_free ? builder->live - trace->sizes[allocation] : builder->live + trace->sizes[allocation];
    trace->peak_live = max_u64(trace->peak_live, builder->live);
}

static size_t add_allocation(struct builder *builder, uint64_t size)
{
    struct trace *trace = &builder->trace;
    size_t allocation = trace->n_allocations++;

    trace->sizes = extend(trace->sizes, allocation, sizeof(*trace->sizes));
    builder->is_live = extend(builder->is_live, allocation, sizeof(*builder->is_live));
    trace->sizes[allocation] = size;
    add_step(builder, allocation, false);
    return allocation;
}

static struct trace finish(struct builder *builder)
{
    for (size_t i = 0; i < builder->trace.n_allocations; i++)
        if (builder->is_live[i])
            add_step(builder, i, true);
    free(builder->is_live);
    return builder->trace;
}

/* Returns what is wrong with the line, or NULL. */
static const char *add_line(struct builder *builder, char *line)
{
    const char *words[4];
    uint64_t id = 0, size = 0;
    struct error ignored;

    for (size_t i = 0; i < ARRAY_SIZE(words); i++)
        words[i] = strtok_r(i == 0 ? line : NULL, SPACES, &line);
    if (!words[0])
        return NULL;
    bool is_free = strcasecmp(words[0], "f") == 0 && !words[2];
    bool is_allocation = strcasecmp(words[0], "a") == 0 && words[2] && !words[3] &&
                         parse_count(words[2], MAX_SIZE, &size, &ignored) == 0;
    if (!(is_free || is_allocation) || !words[1] || parse_count(words[1], SIZE_MAX, &id, &ignored) != 0)
        return "expected `a ID BYTES`, with at most 1 TiB, or `f ID`";
    if (is_allocation && id != builder->trace.n_allocations + 1)
        return "ids must count up from 1";
    if (is_free && (id - 1 >= builder->trace.n_allocations || !builder->is_live[id - 1]))
        return "that id is not live";

    if (is_free)
        add_step(builder, id - 1, true);
    else
        add_allocation(builder, size);
    return NULL;
}

struct trace trace_read(const char *path)
{
    struct builder builder = {0};
    FILE *file = fopen(path, "re");
    char *line = NULL;
    size_t capacity = 0;

    for (size_t number = 1; file && getline(&line, &capacity, file) >= 0; number++) {
        size_t mark = strlen(BYTE_ORDER_MARK);
        const char *mistake = add_line(&builder, strncmp(line, BYTE_ORDER_MARK, mark) == 0 ? line + mark : line);

        if (mistake)
            bench_fail("%s:%zu: %s", path, number, mistake);
    }
    if (!file || ferror(file))
        bench_fail("%s: %s", path, strerror(errno));
    if (builder.trace.peak_live == 0)
        bench_fail("%s allocates nothing", path);
    free(line);
    fclose(file);
    return finish(&builder);
}

struct trace trace_generate(void)
{
    struct builder builder = {0};
    size_t activation_sizes[LAYERS], activations[LAYERS];
    uint64_t seed = 1;

    for (size_t layer = 0; layer < LAYERS; layer++) {
        add_allocation(&builder, random_size(&seed, 64 * KIB, 8 * MIB));
        activation_sizes[layer] = random_size(&seed, 256 * KIB, 8 * MIB);
    }
    for (size_t step = 0; step < TRAINING_STEPS; step++) {
        for (size_t layer = 0; layer < LAYERS; layer++) {
            size_t scratch = add_allocation(&builder, random_size(&seed, 4, 4 * MIB));

            activations[layer] = add_allocation(&builder, activation_sizes[layer]);
            add_step(&builder, scratch, true);
        }
        for (size_t layer = LAYERS; layer-- > 0;) {
            size_t gradient = add_allocation(&builder, activation_sizes[layer]);

            add_step(&builder, activations[layer], true);
            add_step(&builder, gradient, true);
        }
    }
    return finish(&builder);
}

void trace_free(struct trace *trace)
{
    free(trace->steps);
    free(trace->sizes);
}

struct extent {
    uintptr_t start, end;
};

/* Extents that overlap are equal. */
static int compare_extents(const void *left, const void *right)
{
    const struct extent *a = left, *b = right;

    return a->end <= b->start ? -1 : b->end <= a->start;
}

void trace_check(const struct trace *trace, void *const *addresses)
{
    struct extent *extents = calloc(trace->n_allocations, sizeof(*extents));
    void *live = NULL;

    MUST(extents);
    for (const struct trace_step *step = trace->steps; step < trace->steps + trace->n_steps; step++) {
        struct extent *extent = &extents[step->allocation];
        uintptr_t start = (uintptr_t)addresses[step->allocation];

        *extent = (struct extent){start, start + trace->sizes[step->allocation]};
        if (extent->end == start)
            continue;
        if (step->is_free) {
            tdelete(extent, &live, compare_extents);
            continue;
        }
        struct extent **found = tsearch(extent, &live, compare_extents);
        MUST(found);
        if (start == 0 || start % ALIGNMENT != 0)
            bench_fail("allocation %zu is at %p", step->allocation + 1, addresses[step->allocation]);
        if (*found != extent)
            bench_fail("allocation %zu overlaps allocation %td", step->allocation + 1, *found - extents + 1);
    }
    free(extents);
}
