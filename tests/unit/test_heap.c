/* The heap never touches its memory, so these spans are only numbers. */
#include "client/lib/heap/bins.h"
#include "client/lib/heap/heap.h"
#include "tests/support/harness.h"

#define BASE (UINT64_C(1) << 40)

static const uint64_t span_sizes[] = {2 * MIB, 2 * MIB, 2 * MIB, 4 * MIB, 34 * MIB, 64 * MIB, 200 * MIB};

enum {
    SPANS = ARRAY_SIZE(span_sizes),
    MAX_LIVE = 300,
};

struct taken {
    uint64_t address, size;
    size_t span;
    enum range_state state;
};

/* Two heaps that pass spans between them, and beside them a plain list of what they should hold. */
struct model {
    struct heap heaps[2];
    struct span spans[SPANS];
    size_t heap_of[SPANS];
    struct taken live[MAX_LIVE];
    size_t n_live;
    unsigned short seed[3];
};

static uint64_t pick(struct model *model, uint64_t bound)
{
    return (uint64_t)nrand48(model->seed) % bound;
}

/* The spans adjoin, which must not make their gaps merge. */
static struct model *model_new(unsigned short seed)
{
    struct model *model = aligned_alloc(_Alignof(struct model), sizeof(*model));
    uint64_t base = BASE;

    MUST(model);
    *model = (struct model){.seed[1] = seed};
    heap_init(&model->heaps[0]);
    heap_init(&model->heaps[1]);
    for (size_t i = 0; i < SPANS; base += span_sizes[i++]) {
        assert_true(span_init(&model->spans[i], base, span_sizes[i]));
        heap_add(&model->heaps[0], &model->spans[i]);
    }
    return model;
}

static struct heap *heap_of(struct model *model, size_t span)
{
    return &model->heaps[model->heap_of[span]];
}

static void model_free(struct model *model)
{
    for (size_t i = 0; i < SPANS; i++) {
        heap_remove(heap_of(model, i), &model->spans[i]);
        span_deinit(&model->spans[i]);
    }
    free(model);
}

static const char *check_heap(struct model *model, size_t heap)
{
    struct span *spans[SPANS];
    size_t count = 0;

    for (size_t i = 0; i < SPANS; i++)
        if (model->heap_of[i] == heap)
            spans[count++] = &model->spans[i];
    return heap_check(&model->heaps[heap], spans, count);
}

static void check(struct model *model)
{
    for (size_t heap = 0; heap < ARRAY_SIZE(model->heaps); heap++) {
        const char *broken = check_heap(model, heap);

        if (broken)
            fail_msg("the heap breaks: %s", broken);
    }
}

static size_t span_at(const struct model *model, uint64_t address)
{
    size_t i = 0;

    while (address - model->spans[i].base >= model->spans[i].size)
        assert_true(++i < SPANS);
    return i;
}

static uint64_t carve(struct heap *heap, uint64_t size, bool by_search)
{
    struct span *span = by_search ? heap_search(heap, &(struct heap_search){.size = size, .looks = SIZE_MAX}) : NULL;
    uint64_t address = span ? heap_alloc_in(heap, span, size, 0) : by_search ? 0 : heap_alloc(heap, size, 0);

    assert_true(address || !span);
    return address;
}

static void take(struct model *model)
{
    uint64_t size = 1 + pick(model, UINT64_C(64) << pick(model, 20));
    size_t heap = pick(model, 2);
    uint64_t address = model->n_live < MAX_LIVE ? carve(&model->heaps[heap], size, pick(model, 4) == 0) : 0;

    if (!address)
        return;
    size_t span = span_at(model, address);
    assert_int_equal(address % HEAP_ALIGNMENT, 0);
    assert_int_equal(span_at(model, address + size - 1), span);
    assert_int_equal(model->heap_of[span], heap);
    assert_false(span_is_closed(&model->spans[span]));
    assert_true(span_sizes[span] <= (heap_rounded(size) < MIB ? 2 * MIB : 32 * heap_rounded(size)));
    for (const struct taken *other = model->live; other < model->live + model->n_live; other++)
        assert_true(address + size <= other->address || other->address + other->size <= address);
    model->live[model->n_live++] = (struct taken){address, size, span};
}

static struct range find(struct model *model, const struct taken *taken)
{
    struct range range;

    assert_true(span_find(&model->spans[taken->span], taken->address + pick(model, taken->size), &range));
    assert_int_equal(range.address, taken->address);
    assert_int_equal(range.size, taken->size);
    assert_int_equal(range.state, taken->state);
    return range;
}

static void give_back(struct model *model, size_t index)
{
    struct taken taken = model->live[index];
    struct span *span = &model->spans[taken.span];
    struct heap *heap = heap_of(model, taken.span);
    struct range range = find(model, &taken);

    assert_false(taken.size > 1 && heap_free_plain(heap, span, taken.address + 1 + pick(model, taken.size - 1), 0));
    assert_int_equal(heap_free_plain(heap, span, taken.address, 0), taken.state == RANGE_PLAIN);
    if (taken.state != RANGE_PLAIN)
        heap_free(heap, &range);
    assert_false(span_find(span, taken.address, &range));
    assert_false(heap_free_plain(heap, span, taken.address, 0));
    model->live[index] = model->live[--model->n_live];
}

static void step(struct model *model)
{
    uint64_t what = pick(model, 100);
    size_t span = pick(model, SPANS);

    if (what < 50 || model->n_live == 0) {
        take(model);
    } else if (what < 90) {
        give_back(model, pick(model, model->n_live));
    } else if (what < 97) {
        struct taken *taken = &model->live[pick(model, model->n_live)];
        struct range range = find(model, taken);

        taken->state = (enum range_state)pick(model, RANGE_PENDING + 1);
        range_set_state(&range, taken->state);
    } else {
        heap_remove(heap_of(model, span), &model->spans[span]);
        model->heap_of[span] ^= 1;
        span_keep_for(&model->spans[span], max_u64(model->spans[span].smallest, span_sizes[span] >> pick(model, 6)));
        heap_add(heap_of(model, span), &model->spans[span]);
    }
    check(model);
}

static void give_all_back(struct model *model)
{
    while (model->n_live > 0) {
        give_back(model, pick(model, model->n_live));
        check(model);
    }
}

TEST(random_steps_keep_every_invariant_and_all_room_comes_back)
{
    for (unsigned short seed = 0; seed < 6; seed++) {
        struct model *model = model_new(seed);

        for (int i = 0; i < 3000; i++)
            step(model);
        give_all_back(model);
        /* The largest first, so that each size has only its own span to go to. */
        for (size_t i = SPANS; i-- > 0;)
            assert_true(carve(heap_of(model, i), span_sizes[i], true));
        for (size_t i = 0; i < SPANS; i++)
            assert_int_equal(model->spans[i].taken_bytes, span_sizes[i]);
        model_free(model);
    }
}

TEST(a_closed_span_is_carved_no_more_and_its_ranges_can_be_freed)
{
    struct model *model = model_new(7);
    size_t n_freed_when_closed = 0;

    for (size_t span = 0; span < SPANS; span++) {
        for (int i = 0; i < 400; i++)
            step(model);
        n_freed_when_closed += model->spans[span].taken_bytes > 0;
        heap_close(heap_of(model, span), &model->spans[span]);
    }
    assert_true(n_freed_when_closed > 0);
    give_all_back(model);
    assert_int_equal(carve(&model->heaps[0], 1, true) | carve(&model->heaps[1], MIB, false), 0);
    model_free(model);
}

TEST(a_range_lies_in_no_span_of_more_than_32_times_its_size)
{
    struct heap *heap = aligned_alloc(_Alignof(struct heap), sizeof(*heap));
    struct span span;

    MUST(heap && span_init(&span, BASE, 64 * MIB));
    heap_init(heap);
    heap_add(heap, &span);
    for (int by_search = false; by_search <= true; by_search++) {
        assert_int_equal(carve(heap, 256, by_search), 0);
        assert_int_equal(carve(heap, 2 * MIB - 256, by_search), 0);
        assert_int_not_equal(carve(heap, 2 * MIB, by_search), 0);
    }
    span_deinit(&span);
    free(heap);
}

TEST(every_size_has_a_bin_that_is_a_32nd_of_its_power_of_two_wide)
{
    unsigned bin = FIRST_BIN;

    for (uint64_t power = HEAP_SLOT_LIMIT; power <= HEAP_MAX_SIZE; power *= 2) {
        for (uint64_t size = power; size < 2 * power; size += power / 32, bin++) {
            assert_int_equal(bin_of(size), bin);
            assert_int_equal(bin_of(size + power / 32 - 1), bin);
        }
    }
    assert_true(bin < END_OF_BINS);
}

TEST(the_best_fit_is_taken)
{
    struct model *model = model_new(0);
    struct heap *heap = &model->heaps[0];

    assert_int_equal(span_at(model, heap_alloc(heap, 33 * MIB, 0)), 4);
    assert_int_equal(span_at(model, heap_alloc(heap, 3 * MIB, 0)), 3);
    assert_int_equal(span_at(model, heap_alloc(heap, MIB, 0)), 3);
    assert_int_equal(span_at(model, heap_alloc(heap, 65 * MIB, 0)), 6);
    model_free(model);
}

TEST(a_span_that_is_kept_for_a_size_takes_a_larger_one_only_if_no_other_can)
{
    struct model *model = model_new(0);
    struct heap *heap = &model->heaps[0];

    heap_remove(heap, &model->spans[4]);
    span_keep_for(&model->spans[4], 5 * MIB);
    heap_add(heap, &model->spans[4]);
    assert_int_equal(span_at(model, heap_alloc(heap, 5 * MIB, 0)), 4);
    assert_int_equal(span_at(model, carve(heap, 28 * MIB, true)), 5);
    assert_int_equal(span_at(model, heap_alloc(heap, 36 * MIB, 0)), 5);
    assert_int_equal(span_at(model, heap_alloc(heap, 200 * MIB, 0)), 6);
    assert_int_equal(heap_alloc(heap, 28 * MIB, 0), 0);
    assert_int_equal(span_at(model, carve(heap, 28 * MIB, true)), 4);
    check(model);
    model_free(model);
}

TEST(a_range_with_an_older_stamp_is_left_to_the_caller)
{
    const uint64_t sizes[] = {100, MIB};
    struct model *model = model_new(0);
    struct range range;

    for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
        uint64_t address = heap_alloc(&model->heaps[0], sizes[i], 5);
        struct span *span = &model->spans[span_at(model, address)];

        assert_true(span_find(span, address, &range));
        assert_int_equal(range.stamp, 5);
        assert_false(heap_free_plain(&model->heaps[0], span, address, 6));
        assert_true(heap_free_plain(&model->heaps[0], span, address, 5));
    }
    model_free(model);
}

TEST(the_check_sees_damage)
{
    struct model *model = model_new(0);
    struct range range;

    uint64_t address = heap_alloc(&model->heaps[0], 20 * KIB, 0);
    assert_true(span_find(&model->spans[span_at(model, address)], address, &range));
    assert_null(check_heap(model, 0));
    range.block->size += HEAP_ALIGNMENT;
    assert_non_null(check_heap(model, 0));
    range.block->size -= HEAP_ALIGNMENT;
    model->heaps[0].bins_in_use[range.block->bin / 64] = 0;
    assert_non_null(check_heap(model, 0));
    model_free(model);
}
