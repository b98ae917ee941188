#include "mask/reference.h"

#include "core/mask.h" /* only to find the parts of the storage */
#include "support/scratch.h"

bool is_visible(const mask_source *source, int sample, int head, int query, int key) {
    if (source->mask.data) return *at(&source->mask, sample, head, query, key) != 0;
    if (source->blocks.data) {
        const int *size = source->block;
        const int block = (int)*at(&source->blocks, sample, head, query / size[0], key / size[1]);
        if (block <= 0 || !source->partial_blocks.data) return block != 0;
        return *at(&source->partial_blocks, block - 1, 0, query % size[0], key % size[1]) != 0;
    }
    const int begins = source->key_begin.shape[COLUMNS];
    for (int n = 0; n < (begins == 1 ? source->key_end.shape[COLUMNS] : begins); n++)
        if (*at(&source->key_begin, sample, head, query, n) <= key &&
            key < *at(&source->key_end, sample, head, query, n))
            return true;
    return false;
}

/* Counts a plane's wrong bits, of either axis. */
static long wrong_bits(const prepared_mask *m, int plane, array pairs) {
    long wrong = 0;
    FOR_EACH_CELL(pairs, i, j) {
        const uint64_t visible = *cell(&pairs, i, j) != 0;
        wrong += (cell_bits(m, plane, BY_QUERY, i, j / CELL) >> j % CELL & 1) != visible;
        wrong += (cell_bits(m, plane, BY_KEY, j, i / CELL) >> i % CELL & 1) != visible;
    }
    return wrong;
}

/* Of the rows from `row` and the CELL columns from `column`, as far as they exist. */
static uint32_t kind_of(array pairs, int row, int rows, int column) {
    pairs = slice(pairs, ROWS, row, min_int(row + rows, pairs.shape[ROWS]));
    pairs = slice(pairs, COLUMNS, column, min_int(column + CELL, pairs.shape[COLUMNS]));
    bool any = false, all = true;
    FOR_EACH_CELL(pairs, i, j) {
        any |= *cell(&pairs, i, j) != 0;
        all &= *cell(&pairs, i, j) != 0;
    }
    return !any ? HIDDEN_CELL : all ? WHOLE_CELL : FIRST_PARTIAL_CELL;
}

static int expect_cells(const prepared_mask *m, int plane, array pairs) {
    int partial = 0, wrong = 0;
    for (int i = 0; i < pairs.shape[ROWS]; i += CELL)
        for (int j = 0; j < pairs.shape[COLUMNS]; j += CELL) {
            const uint32_t got = cell_at(m, plane, BY_QUERY, i / CELL, j / CELL);
            const uint32_t kind = kind_of(pairs, i, CELL, j);
            partial += kind == FIRST_PARTIAL_CELL;
            wrong += kind == FIRST_PARTIAL_CELL ? got - kind >= (uint32_t)m->capacity : got != kind;
        }
    if (wrong)
        fail("plane %d has %d wrong cells", plane, wrong);
    else if (wrong_bits(m, plane, pairs))
        fail("plane %d has %ld wrong bits", plane, wrong_bits(m, plane, pairs));
    return partial;
}

/* The rows of `pairs` lie along the axis. */
static bool is_right_stripe(const prepared_mask *m, int plane, int axis, int index, array pairs) {
    const stripe_word *words = words_at(m, plane, axis, index);
    const stripe got = *stripe_at(m, plane, axis, index);
    stripe want = {0};
    for (int i = 0; i < WORD_CELLS * word_count(m->shape, axis); i++) {
        const uint32_t kind = kind_of(pairs, index * STRIPE, STRIPE, i * CELL);
        const stripe_word word = words[i / WORD_CELLS];
        if ((word.live >> i % WORD_CELLS & 1) != (kind != HIDDEN_CELL) ||
            (word.whole >> i % WORD_CELLS & 1) != (kind == WHOLE_CELL))
            return false;
        for (int half = 0; half < 2; half++) {
            const int row = min_int(index * STRIPE + half * CELL, (pairs.shape[ROWS] - 1) & -CELL);
            if ((word.halves[half] >> i % WORD_CELLS & 1) !=
                (kind_of(pairs, row, CELL, i * CELL) != HIDDEN_CELL))
                return false;
        }
        if (kind == HIDDEN_CELL) continue;
        if (!want.live_cells++) want.begin = i;
        want.end = i + 1;
    }
    return got.begin == want.begin && got.end == want.end && got.live_cells == want.live_cells;
}

/* Each stripe is ranked once, and after those with more live cells. */
static bool is_ranked(const stripe *all, int count) {
    bool *listed = scratch(count);
    for (int i = 0; i < count; i++) {
        const int own = all[i].ranked;
        if (own < 0 || own >= count || listed[own]) return false;
        if (i > 0 && all[own].live_cells > all[all[i - 1].ranked].live_cells) return false;
        listed[own] = true;
    }
    return true;
}

static void expect_stripes(const prepared_mask *m, int plane, int axis, array pairs) {
    const int count = stripe_count(m->shape, axis);
    const char *of = axis == BY_QUERY ? "queries" : "keys";
    for (int i = 0; i < count; i++)
        if (!is_right_stripe(m, plane, axis, i, pairs))
            fail("stripe %d of the %s of plane %d is wrong", i, of, plane);
    if (!is_ranked(stripe_at(m, plane, axis, 0), count))
        fail("the stripes of the %s of plane %d are wrongly ranked", of, plane);
}

int expect_prepared(const mask_source *source, array storage) {
    if (!storage.data) return 0;
    const int *shape = source->shape;
    const size_t bytes = sizeof(int32_t) * storage.shape[COLUMNS];
    int32_t *elements = scratch(bytes);
    for (int i = 0; i < storage.shape[COLUMNS]; i++) elements[i] = (int32_t)storage.data[i];
    prepared_mask m = {.shape = {shape[SAMPLES], shape[HEADS], {shape[ROWS], shape[COLUMNS]}}};
    m.capacity = (int)((bytes - ak_lay_out_mask(elements, &m)) / sizeof(cell_pattern));
    EXPECT(is_sound(&m));

    const array pairs = zeros(1, 1, shape[ROWS], shape[COLUMNS]);
    int partial = 0;
    for (int plane = 0; plane < plane_count(m.shape); plane++) {
        FOR_EACH_CELL(pairs, i, j) {
            *cell(&pairs, i, j) =
                is_visible(source, plane / shape[HEADS], plane % shape[HEADS], i, j);
        }
        partial += expect_cells(&m, plane, pairs);
        expect_stripes(&m, plane, BY_QUERY, pairs);
        expect_stripes(&m, plane, BY_KEY, transposed(pairs));
    }
    return partial;
}

void expect_source(const mask_source *source, const backend *on) {
    const ak_optional_int count = count_partial_cells(new_stage(on), source);
    const array snug = prepare_mask(new_stage(on), source, count);
    const array roomy = prepare_mask(new_stage(on), source, (ak_optional_int){0});
    const int partial = expect_prepared(source, snug);
    expect_prepared(source, roomy);
    EXPECT(snug.shape[COLUMNS] <= roomy.shape[COLUMNS]);
    if (source->key_begin.data ? count.value != partial : count.value < partial)
        fail("counted %d partial cells, of %d", (int)count.value, partial);
}
