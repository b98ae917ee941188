/* Preparation on its own, from named sources and from random ones. */
#include "mask/reference.h"
#include "suites.h"
#include "support/fuzz.h"
#include "support/random.h"

/* ---- Sources ---- */

static const int odd_blocks[] = {48, 100};

static mask_source draw_structured(const int shape[AXES], mask_structure structure, mask_form form,
                                   const int block[2]) {
    const array mask = zeros(shape[SAMPLES], shape[HEADS], shape[ROWS], shape[COLUMNS]);
    draw_mask(mask, structure, block);
    if (form == FROM_BLOCKS) coarsen_mask(mask, block);
    return source_of(mask, shape[ROWS], shape[COLUMNS], form, block);
}

/* Cut to 32 bits, some of the wide ones would lie among the keys. */
static void draw_bounds(array bounds, int keys, bool wide) {
    static const double far[] = {INT32_MIN,    INT32_MAX,   -1,      AK_MAX_LENGTH,
                                 -0x1p32 + 70, 0x1p32 + 70, -0x1p63, 0x1p63 - 1024};
    FOR_EACH(bounds, s, h, i, n) {
        *at(&bounds, s, h, i, n) =
            one_in(5) ? far[between(0, wide ? 7 : 3)] : between(-70, keys + 70);
    }
}

/* Empty, reversed, overlapping and past the ends. */
static void draw_wild_intervals(mask_source *source, int begins, int ends) {
    const int *shape = source->shape;
    source->key_begin = zeros(shape[SAMPLES], shape[HEADS], shape[ROWS], begins);
    source->key_end = zeros(shape[SAMPLES], shape[HEADS], shape[ROWS], ends);
    draw_bounds(source->key_begin, shape[COLUMNS], source->wide);
    draw_bounds(source->key_end, shape[COLUMNS], source->wide);
}

/* Partial blocks then serve in several places, or in none. */
static void shuffle_blocks(const mask_source *source) {
    FOR_EACH(source->blocks, s, h, i, j) {
        const int partial = source->partial_blocks.shape[SAMPLES];
        *at(&source->blocks, s, h, i, j) = between(-1, one_in(2) ? 0 : partial);
    }
}

/* Either by a size of 1, or by a stride of 0. */
static void broadcast(mask_source *source, int axis, bool by_stride) {
    array *const all[] = {&source->mask, &source->key_begin, &source->key_end, &source->blocks};
    for (int i = 0; i < LENGTH(all); i++) {
        if (!all[i]->shape[axis]) continue;
        all[i]->steps[axis] = 0;
        if (!by_stride) all[i]->shape[axis] = 1;
    }
}

/* ---- Named tests. The data of most is a form. ---- */

static const mask_form forms[] = {FROM_PAIRS, FROM_INTERVALS, FROM_BLOCKS, FROM_PARTIAL_BLOCKS};

static mask_form form_of(const test *t) { return *(const mask_form *)t->data; }

static void expect_on_each_device(const mask_source *source) {
    FOR_EACH_DEVICE(on) expect_source(source, on);
}

static void use_each_structure(const test *t) {
    for (mask_structure structure = SCATTERED; structure < MASK_STRUCTURES; structure++) {
        const mask_source source =
            draw_structured((int[]){1, 2, 270, 320}, structure, form_of(t), (int[]){64, 128});
        expect_on_each_device(&source);
    }
}

static void use_each_layout(const test *t) {
    mask_source source =
        draw_structured((int[]){2, 2, 130, 208}, RANDOM_BLOCKS, form_of(t), odd_blocks);
    for (source.layout = DENSE; source.layout < LAYOUTS; source.layout++) {
        source.wide = !source.wide;
        expect_on_each_device(&source);
    }
}

static void broadcast_each_axis(const test *t) {
    for (int i = 0; i < 2 * AXES; i++) {
        mask_source source =
            draw_structured((int[]){2, 3, 130, 210}, RANDOM_BLOCKS, form_of(t), odd_blocks);
        broadcast(&source, i / 2, i % 2);
        expect_on_each_device(&source);
    }
}

/* The first two have several words in a bitmap. */
static void use_extreme_shapes(const test *t) {
    static const int shapes[][AXES] = {{1, 1, 130, 4200}, {1, 1, 4200, 130}, {30, 11, 3, 70},
                                       {1, 1, 1, 1},      {0, 2, 70, 70},    {2, 0, 70, 70},
                                       {2, 2, 0, 200},    {2, 2, 200, 0},    {0, 0, 0, 0}};
    for (int i = 0; i < LENGTH(shapes); i++) {
        const mask_source source =
            draw_structured(shapes[i], RANDOM_BLOCKS, form_of(t), (int[]){128, 64});
        expect_on_each_device(&source);
    }
}

static void use_extreme_blocks(const test *t) {
    static const int sizes[][2] = {{1, 1},     {1, 64},  {64, 1},
                                   {192, 256}, {500, 7}, {INT32_MAX, INT32_MAX}};
    for (int i = 0; i < LENGTH(sizes); i++) {
        const mask_source source =
            draw_structured((int[]){1, 3, 200, 270}, DOCUMENTS, form_of(t), sizes[i]);
        shuffle_blocks(&source);
        expect_on_each_device(&source);
    }
}

static void use_wild_intervals(const test *t) {
    (void)t;
    static const int counts[][2] = {{0, 0}, {1, 1}, {4, 4}, {1, 3}, {3, 1}, {1, 0}};
    for (int i = 0; i < 2 * LENGTH(counts); i++) {
        mask_source source = {.shape = {1, 2, 70, 200}, .wide = i % 2};
        draw_wild_intervals(&source, counts[i / 2][0], counts[i / 2][1]);
        expect_on_each_device(&source);
    }
}

static void vary_true_bytes(stage *s, ak_tensor dense) {
    if (dense.dtype != AK_BOOL) return;
    char *bytes = s->sent + stage_offset(s, dense.data);
    for (int64_t i = 0; i < dense.shape[0] * dense.strides[0]; i++)
        if (bytes[i]) bytes[i] = (char)(one_in(2) ? 1 << between(0, 7) : between(1, 255));
}

static void use_any_byte_as_true(const test *t) {
    const mask_source source =
        draw_structured((int[]){2, 1, 200, 336}, RANDOM_BLOCKS, form_of(t), (int[]){64, 64});
    FOR_EACH_DEVICE(on) {
        stage s = new_stage(on);
        const ak_prepare_mask_args args = stage_source(&s, &source);
        vary_true_bytes(&s, args.mask);
        vary_true_bytes(&s, args.blocks);
        vary_true_bytes(&s, args.partial_blocks);
        expect_prepared(&source, run_preparation(&s, args));
    }
}

/* ---- Property tests ---- */

static mask_source draw_source(void) {
    const int longest = one_in(8) ? 2500 : 400, tall = one_in(2);
    const int shape[] = {between(!one_in(30), 3), between(1, 3),
                         random_length(!one_in(30), tall ? longest : 200),
                         random_length(!one_in(30), tall ? 200 : longest)};
    int block[2];
    for (int i = 0; i < LENGTH(block); i++) block[i] = random_block_size();
    const mask_form form = ONE_OF(forms);
    mask_source source = draw_structured(shape, random_structure(), form, block);
    source.wide = one_in(2);
    source.layout = random_layout();
    if (form == FROM_INTERVALS && one_in(3)) {
        const int count = between(0, 5);
        draw_wild_intervals(&source, one_in(4) ? 1 : count, count);
    }
    if (one_in(3)) shuffle_blocks(&source);
    for (int axis = SAMPLES; axis < AXES; axis++)
        if (one_in(6)) broadcast(&source, axis, one_in(2));
    return source;
}

static void run_valid(const test *t) {
    (void)t;
    const mask_source source = draw_source();
    expect_on_each_device(&source);
}

static void run_fuzzed(const test *t) {
    (void)t;
    const mask_source source = draw_source();
    const int *shape = source.shape;
    const bool has_cells = shape[SAMPLES] && shape[HEADS] && shape[ROWS] && shape[COLUMNS];
    const bool counts = one_in(4), counted = !counts && one_in(2);
    FOR_EACH_DEVICE(on) {
        const ak_optional_int capacity =
            counted ? count_partial_cells(new_stage(on), &source) : (ak_optional_int){0};
        stage s = new_stage(on);
        ak_prepare_mask_args a = stage_source(&s, &source);
        a.capacity = capacity;
        if (counts)
            a.partial_cells = stage_count(&s);
        else
            a.prepared.storage = stage_storage(&s, storage_elements(&a));
        const target targets[] = {TARGET(a, mask, 0),
                                  TARGET(a, key_begin, 0),
                                  TARGET(a, key_end, 0),
                                  TARGET(a, blocks, has_cells ? BOUNDED : 0),
                                  TARGET(a, partial_blocks, 0),
                                  TARGET(a, prepared.storage, WRITTEN),
                                  TARGET(a, partial_cells, WRITTEN)};
        fuzz_arguments(&s, mask_preparation, &a, targets, LENGTH(targets));
    }
}

void add_mask_cases(void) {
    for (const mask_form *form = forms; form < forms + LENGTH(forms); form++) {
        const char *name = form_name(*form);
        add_test((test){use_each_structure, form, ANYWHERE, IN_FP32}, "mask/structures_%s", name);
        add_test((test){use_each_layout, form, ANYWHERE, IN_FP32}, "mask/layouts_%s", name);
        add_test((test){broadcast_each_axis, form, ANYWHERE, IN_FP32}, "mask/broadcast_%s", name);
        add_test((test){use_extreme_shapes, form, ANYWHERE, IN_FP32}, "mask/shapes_%s", name);
        if (*form != FROM_INTERVALS)
            add_test((test){use_any_byte_as_true, form, ANYWHERE, IN_FP32}, "mask/bytes_%s", name);
        if (*form >= FROM_BLOCKS)
            add_test((test){use_extreme_blocks, form, ANYWHERE, IN_FP32}, "mask/sizes_of_%s", name);
    }
    add_test((test){use_wild_intervals, .precisions = IN_FP32}, "mask/wild_intervals");
    add_random_tests("mask", run_valid, run_fuzzed, IN_FP32);
}
