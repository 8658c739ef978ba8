/* The heap never touches its memory, so these spans are only numbers. */
#include "client/lib/pool/heap.h"
#include "tests/support/harness.h"

#define BASE (UINT64_C(1) << 40)

enum {
    SPANS = 4,
    MAX_LIVE = 300,
};

struct taken {
    uint64_t address, size;
    struct span *span;
    enum range_state state;
};

/* The heap, and beside it a plain list of what it should hold. */
struct model {
    struct heap heap;
    struct span spans[SPANS];
    struct taken live[MAX_LIVE];
    size_t n_live;
    unsigned short seed[3];
};

static uint64_t pick(struct model *model, uint64_t bound)
{
    return (uint64_t)nrand48(model->seed) % bound;
}

static void add_span(struct heap *heap, struct span *span)
{
    assert_true(heap_reserve(heap));
    heap_add(heap, span);
}

/* The spans adjoin, which must not make their blocks merge. */
static struct model *model_new(unsigned short seed)
{
    struct model *model = aligned_alloc(_Alignof(struct model), sizeof(*model));
    uint64_t base = BASE;

    MUST(model);
    *model = (struct model){.seed[1] = seed};
    heap_init(&model->heap);
    for (size_t i = 0; i < SPANS; i++) {
        assert_true(span_init(&model->spans[i], base, 2 * MIB << i));
        add_span(&model->heap, &model->spans[i]);
        base += model->spans[i].size;
    }
    return model;
}

static void model_free(struct model *model)
{
    for (size_t i = 0; i < SPANS; i++) {
        heap_remove(&model->heap, &model->spans[i]);
        span_deinit(&model->spans[i]);
    }
    heap_deinit(&model->heap);
    free(model);
}

/* Returns how many blocks are free. */
static size_t check_tiling(const struct heap *heap, const struct span *span)
{
    const struct block *below = &heap->edge;
    uint64_t address = span->base, taken = 0;
    size_t n_free = 0;

    for (const struct block *block = span->first; block != &heap->edge; below = block, block = block->above) {
        assert_true(block->address == address && block->size > 0 && block->size % HEAP_ALIGNMENT == 0);
        assert_true(block->below == below && block->span == span);
        assert_false(block->kind == BLOCK_FREE && (below->kind == BLOCK_FREE || span->closed));
        address += block->size;
        n_free += block->kind == BLOCK_FREE;
        if (block->kind == BLOCK_WHOLE)
            taken += block->size;
        if (block->kind == BLOCK_CUT)
            taken +=
                block->size - block->size / block->next->slots * (unsigned)__builtin_popcountll(block->next->vacant);
    }
    assert_int_equal(address, span->base + span->size);
    assert_int_equal(taken, span->taken_bytes);
    return n_free;
}

/* Returns the size of the largest free block. */
static uint64_t check_invariants(const struct heap *heap, const struct span *spans)
{
    uint64_t largest = 0;
    size_t n_free = 0;

    for (size_t i = 0; i < SPANS; i++)
        n_free += check_tiling(heap, &spans[i]);
    for (size_t word = 0; word < HEAP_BIN_WORDS; word++) {
        assert_int_equal(heap->words_in_use >> word & 1, heap->bins_in_use[word] != 0);
        for (uint64_t bits = heap->bins_in_use[word]; bits; bits &= bits - 1) {
            struct block *const *link = &heap->bins[word * 64 + (size_t)__builtin_ctzll(bits)];
            uint64_t largest_of_earlier_bins = largest;

            assert_ptr_not_equal(*link, &heap->edge);
            for (; *link != &heap->edge; link = &(*link)->next, n_free--) {
                assert_true((*link)->kind == BLOCK_FREE && (*link)->previous == link);
                assert_true((*link)->size > largest_of_earlier_bins);
                largest = max_u64(largest, (*link)->size);
            }
        }
    }
    assert_int_equal(n_free, 0);
    return largest;
}

static void check_found(const struct taken *taken, uint64_t offset)
{
    struct range range;

    assert_true(span_find(taken->span, taken->address + offset, &range));
    assert_true(range.address == taken->address && range.size == taken->size && range.state == taken->state);
}

static void take(struct model *model)
{
    bool repeats = model->n_live > 0 && pick(model, 2);
    uint64_t size = repeats ? model->live[model->n_live - 1].size : 1 + pick(model, UINT64_C(64) << pick(model, 17));
    struct carving carving = heap_alloc(&model->heap, size);

    if (!carving.address)
        carving = heap_alloc_thoroughly(&model->heap, size);
    if (!carving.address) {
        uint64_t needed = size < HEAP_PAGE ? round_up(HEAP_PAGE, heap_rounded(size)) : size;

        assert_true(check_invariants(&model->heap, model->spans) < needed);
        return;
    }
    assert_true(carving.address % HEAP_ALIGNMENT == 0 && !carving.span->closed);
    assert_in_range(carving.address, carving.span->base, carving.span->base + carving.span->size - size);
    for (const struct taken *other = model->live; other < model->live + model->n_live; other++)
        if (carving.address < other->address + other->size && other->address < carving.address + size)
            die("%#jx overlaps %#jx", (uintmax_t)carving.address, (uintmax_t)other->address);
    model->live[model->n_live++] = (struct taken){carving.address, size, carving.span, RANGE_PLAIN};
}

static void give_back(struct model *model, struct taken *taken)
{
    struct range range;

    check_found(taken, pick(model, taken->size));
    if (taken->size > 1)
        assert_false(heap_free_plain(&model->heap, taken->span, taken->address + 1 + pick(model, taken->size - 1)));
    assert_int_equal(heap_free_plain(&model->heap, taken->span, taken->address), taken->state == RANGE_PLAIN);
    if (taken->state != RANGE_PLAIN) {
        assert_true(span_find(taken->span, taken->address, &range));
        heap_free(&model->heap, &range);
    }
    assert_false(span_find(taken->span, taken->address, &range));
    assert_false(heap_free_plain(&model->heap, taken->span, taken->address));
    *taken = model->live[--model->n_live];
}

static void change(struct model *model, struct taken *taken)
{
    struct range range;

    check_found(taken, taken->size - 1);
    if (span_find(taken->span, taken->address + taken->size, &range))
        assert_int_equal(range.address, taken->address + taken->size);
    assert_true(span_find(taken->span, taken->address, &range));
    taken->state = (enum range_state)pick(model, 3);
    taken->size = heap_rounded(taken->size) - pick(model, HEAP_ALIGNMENT);
    range_set_state(&range, taken->state);
    range_resize(&range, taken->size);
}

static void renew_span(struct model *model, struct span *span)
{
    heap_remove(&model->heap, span);
    for (size_t i = model->n_live; i-- > 0;)
        if (model->live[i].span == span)
            model->live[i] = model->live[--model->n_live];
    add_span(&model->heap, span);
}

static void take_a_step(struct model *model, bool filling)
{
    struct taken *some = model->n_live > 0 ? &model->live[pick(model, model->n_live)] : NULL;
    uint64_t choice = pick(model, 1000);

    if (choice == 0)
        heap_close(&model->heap, &model->spans[pick(model, SPANS)]);
    else if (choice < 3)
        renew_span(model, &model->spans[pick(model, SPANS)]);
    else if (some && choice < 150)
        change(model, some);
    else if (some && (model->n_live == MAX_LIVE || choice < (filling ? 400 : 750)))
        give_back(model, some);
    else
        take(model);
}

/* Once all is freed, each open span must be in one piece again. */
static void check_all_merges(struct model *model)
{
    while (model->n_live > 0)
        give_back(model, &model->live[0]);
    for (size_t i = SPANS; i-- > 0;) {
        assert_int_equal(model->spans[i].taken_bytes, 0);
        if (!model->spans[i].closed)
            assert_int_equal(heap_alloc_thoroughly(&model->heap, model->spans[i].size).address, model->spans[i].base);
    }
    assert_int_equal(heap_alloc_thoroughly(&model->heap, 1).address, 0);
}

TEST(random_use_keeps_every_invariant)
{
    for (unsigned seed = 1; seed <= test_rounds(8); seed++) {
        struct model *model = model_new((unsigned short)seed);

        for (unsigned step = 0; step < 4000; step++) {
            take_a_step(model, step / 1000 % 2 == 0);
            check_invariants(&model->heap, model->spans);
        }
        check_all_merges(model);
        model_free(model);
    }
}

TEST(the_closest_fit_is_taken)
{
    struct model *model = model_new(0);

    assert_ptr_equal(heap_alloc(&model->heap, 3 * MIB).span, &model->spans[1]);
    assert_ptr_equal(heap_alloc(&model->heap, MIB).span, &model->spans[1]);
    assert_ptr_equal(heap_alloc(&model->heap, 8 * MIB).span, &model->spans[2]);
    assert_int_equal(heap_alloc_thoroughly(&model->heap, 16 * MIB + 1).address, 0);
    assert_int_equal(heap_alloc_thoroughly(&model->heap, HEAP_MAX_SIZE).address, 0);
    model_free(model);
}

TEST(an_address_4_gib_above_a_slot_is_not_that_slot)
{
    struct heap heap;
    struct span span;
    struct range range;

    heap_init(&heap);
    assert_true(span_init(&span, BASE, 16 * GIB));
    add_span(&heap, &span);
    uint64_t small = heap_alloc(&heap, 1).address;
    assert_false(heap_free_plain(&heap, &span, small + 4 * GIB));

    uint64_t large = heap_alloc(&heap, 9 * GIB).address;
    assert_true(span_find(&span, large + 9 * GIB - 1, &range) && range.address == large && range.size == 9 * GIB);
    assert_true(heap_free_plain(&heap, &span, small));
    heap_remove(&heap, &span);
    span_deinit(&span);
    heap_deinit(&heap);
}

TEST(a_large_block_goes_to_the_best_fit_and_not_where_its_size_was_last)
{
    struct model *model = model_new(0);
    struct heap *heap = &model->heap;
    struct carving fitting = heap_alloc(heap, 8 * MIB), loose = heap_alloc(heap, 8 * MIB);

    assert_true(fitting.span->size == 8 * MIB && loose.span->size == 16 * MIB);
    assert_true(heap_free_plain(heap, fitting.span, fitting.address));
    assert_true(heap_free_plain(heap, loose.span, loose.address));
    assert_int_equal(heap_alloc(heap, 8 * MIB).address, fitting.address);
    assert_int_not_equal(heap_alloc(heap, 16 * MIB).address, 0);
    model_free(model);
}
