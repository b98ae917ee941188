/* Every use of a primitive by the sll operators and their gradients, in every kind of batch. */
#include "jagged/fixture.h"
#include "suites.h"
#include "support/fuzz.h"
#include "support/random.h"
#include "support/scratch.h"

/* Stand for each batch's fixed extents. */
enum { D = 1001, T = 1002, W = 1003 };

#define ACROSS .transposed = true
#define SIDES .sides = true

static const jagged_case uses[] = {
    {"rows_dense", PRODUCT, {N, T}, {N, D}, {D, T}},
    {"rows_dense_t", PRODUCT, {N, D}, {N, T}, {D, T, ACROSS}},
    {"rows_shared", PRODUCT, {N, T}, {N, D}, {D, T, .shared = true}},
    {"rows_t_rows", PRODUCT, {D, T}, {N, D, ACROSS}, {N, T}},
    {"rows_rows_t", PRODUCT, {N, M, SIDES}, {N, D}, {M, D, ACROSS}},
    {"rows_rows_t_clipped", PRODUCT, {N, N, SIDES, .clipped = true}, {N, D}, {N, D, ACROSS}},
    {"blocks_rows", PRODUCT, {N, D}, {N, N}, {N, D}},
    {"blocks_t_rows", PRODUCT, {M, D}, {N, M, ACROSS, SIDES}, {N, D}},
    {"blocks_t_blocks_t", PRODUCT, {N, N}, {N, N, ACROSS}, {N, N, ACROSS}},

    {"softmax_down_rows", SOFTMAX, .a = {N, D, ACROSS}},
    {"softmax_along_rows", SOFTMAX, .a = {N, D}},
    {"softmax_down_blocks", SOFTMAX, .a = {N, N, ACROSS}},
    {"softmax_along_blocks", SOFTMAX, .a = {N, M, SIDES}},
    {"softmax_spread", SOFTMAX, .a = {N, T, ACROSS}, .spread = 3000},
    {"softmax_special", SOFTMAX, .a = {N, N}, .special = true},
    {"gradient_down_rows", SOFTMAX, .a = {N, D, ACROSS}, {N, D, ACROSS}},
    {"gradient_down_blocks", SOFTMAX, .a = {N, N, ACROSS}, {N, N, ACROSS}},
    {"gradient_along_blocks", SOFTMAX, .a = {N, N}, {N, N}},

    {"pad", MAP, {W, D}, {N, D}, .fill = -2},
    {"unpad", MAP, {N, D}, {W, D}},
    {"pad_blocks", MAP, {W, W}, {N, N}, .fill = 0.5},
    {"unpad_blocks", MAP, {N, N}, {W, W}},
    {"add", MAP, {N, D}, {N, D}, {W, D}},
    {"add_float32", MAP, {N, D}, {N, D}, {W, D, .dtype = AK_F32}},
    {"multiply_rows", MAP, {N, D}, {N, D}, {W, D}, AK_MULTIPLY, .fill = 3},
    {"add_to_padded", MAP, {W, D}, {N, D}, {2, D}},
    {"multiply", MAP, {N, N}, {N, N}, {W, W, .shared = true}, AK_MULTIPLY},
    {"multiply_bool", MAP, {N, N}, {N, N}, {W, W, ACROSS, .dtype = AK_BOOL}, AK_MULTIPLY},
    {"differences",
     MAP,
     {LESS, LESS},
     {N, W, .repeated = true},
     {N, W, ACROSS, .repeated = true, .skip = 1},
     AK_SUBTRACT},
    {"differences_int64",
     MAP,
     {LESS, LESS, .dtype = AK_I64},
     {N, W, .repeated = true, .dtype = AK_I64},
     {N, W, ACROSS, .repeated = true, .skip = 1, .dtype = AK_I64},
     AK_SUBTRACT},
    {"pad_int32", MAP, {W, 1, .dtype = AK_I32}, {N, 1, .dtype = AK_I32}, .fill = -1},
    {"pad_rows_int32", MAP, {W, D, .dtype = AK_I32}, {N, D, .dtype = AK_I32}, .fill = -1},
    {"add_int64", MAP, {N, D, .dtype = AK_I64}, {N, D, .dtype = AK_I64}, {W, D, .dtype = AK_I64}},
    {"prepend", MAP, {N, D}, {2, D}, {N, D}, AK_PREPEND},
    {"prepend_elements", MAP, {N, 1}, {1, 1}, {N, 1}, AK_PREPEND},
    {"prepend_int64",
     MAP,
     {N, 1, .dtype = AK_I64},
     {1, 1, .dtype = AK_I64},
     {N, 1, .dtype = AK_I64},
     AK_PREPEND},
};

typedef struct {
    const char *name;
    int d, t, w;
    jagged_case c;
    bool not_blocks; /* they would be too large */
} batch;

static const batch batches[] = {
    {"typical", 128, 64, 96, {.samples = 7, .longest = 150}},
    {"odd", 25, 7, 21, {.samples = 40, .longest = 40, .narrow_offsets = true, .spare = 3}},
    {"one_list", 128, 64, 96, {.samples = 7, .longest = 150, .one_list = true}},
    {"odd_one_list", 25, 7, 21, {.samples = 40, .longest = 40, .spare = 3, .one_list = true}},
    {"cut_one_list",
     40,
     72,
     33,
     {.samples = 9, .longest = 70, .max_length = 20, .spare = 700, .one_list = true}},
    {"long_one_list",
     32,
     25,
     64,
     {.samples = 5, .longest = 900, .outlier = 3000, .one_list = true},
     true},
    {"many_one_list", 8, 8, 2, {.samples = 5000, .longest = 3, .outlier = 200, .one_list = true}},
    {"one_column", 1, 1, 9, {.samples = 20, .longest = 20}},
    {"truncated", 40, 72, 33, {.samples = 9, .longest = 70, .max_length = 33, .spare = 300}},
    {"wide", 300, 136, 16, {.samples = 3, .longest = 20, .outlier = 131}},
    {"long_block", 16, 8, 300, {.samples = 4, .longest = 5, .outlier = 530}},
    {"long_rows", 17, 32, 64, {.samples = 5, .longest = 5000, .outlier = 9000}, true},
    {"long_lines", 30000, 1, 2, {.samples = 2, .longest = 1, .outlier = 3}},
    {"many_samples", 2, 3, 2, {.samples = 70000, .longest = 2}},
    {"no_values", 8, 8, 4, {.samples = 3}},
    {"no_samples", 8, 8, 4, {.spare = 2}},
};

static form sized(form f, const batch *b) {
    const int sizes[] = {b->d, b->t, b->w};
    if (f.rows >= D) f.rows = sizes[f.rows - D];
    if (f.columns >= D) f.columns = sizes[f.columns - D];
    return f;
}

static void run_case(const test *t) {
    const jagged_fixture made = new_jagged_fixture(t->data, t->precision);
    FOR_EACH_BACKEND(on) expect_jagged(&made, on);
}

static bool has_blocks(const jagged_case *use) {
    return use->out.columns < 0 || use->a.columns < 0;
}

static const jagged_case *case_of(const jagged_case *use, const batch *b) {
    jagged_case *c = scratch(sizeof *c);
    *c = b->c;
    c->primitive = use->primitive;
    c->out = sized(use->out, b);
    c->a = sized(use->a, b);
    c->b = sized(use->b, b);
    c->map = use->map;
    c->fill = use->fill;
    c->spread = use->spread;
    c->special = use->special;
    return c;
}

static void add_case(const jagged_case *use, const batch *b) {
    if (b->not_blocks && has_blocks(use)) return;
    const jagged_case *c = case_of(use, b);
    const unsigned floats = IN_FP32 | IN_FP16 | IN_BF16 | (c->primitive == PRODUCT ? IN_TF32 : 0);
    const unsigned precisions = c->a.dtype ? IN_FP32 : c->samples > 1000 ? IN_BF16 : floats;
    add_test((test){run_case, c, .precisions = precisions}, "jagged/%s/%s", use->name, b->name);
}

static jagged_fixture draw_fixture(precision p) {
    const jagged_case *use = &ONE_OF(uses);
    batch b = {.c.samples = random_length(0, 100)};
    b.d = random_length(1, 270);
    b.t = random_length(1, 270);
    b.w = random_length(1, 140);
    b.c.longest = random_length(0, (int)((has_blocks(use) ? 400 : 1500) / sqrt(b.c.samples + 1)));
    if (b.c.samples > 1 && one_in(4)) b.c.outlier = random_length(1, 300);
    if (one_in(4)) b.c.max_length = random_length(1, b.c.longest + 1);
    if (one_in(3)) b.c.spare = random_length(1, 70);
    b.c.narrow_offsets = one_in(2);
    b.c.one_list = one_in(2);
    b.c.layout = random_layout();
    return new_jagged_fixture(case_of(use, &b), p == TF32 && use->primitive != PRODUCT ? FP32 : p);
}

static void run_valid(const test *t) {
    const jagged_fixture made = draw_fixture(t->precision);
    FOR_EACH_BACKEND(on) expect_jagged(&made, on);
}

/* Messages name a whole matrix, and then its part. */
#define MATRIX(args, name, of_values, of_offsets)                                                  \
    {#name, &(args).name.values, of_values}, {#name, &(args).name.offsets, of_offsets},            \
        {#name, &(args).name.column_offsets, OFFSETS}, {                                           \
#name, &(args).name.block_offsets, OFFSETS                                                 \
    }
#define INPUT(args, name) MATRIX(args, name, 0, OFFSETS)

static void run_fuzzed(const test *t) {
    const jagged_fixture made = draw_fixture(t->precision);
    FOR_EACH_BACKEND(on) {
        stage s = new_stage(on);
        jagged_call call = stage_jagged(&s, &made);
        const target product[] = {INPUT(call.args.product, a), INPUT(call.args.product, b),
                                  MATRIX(call.args.product, out, WRITTEN, OFFSETS)};
        const target softmax[] = {INPUT(call.args.softmax, x),
                                  TARGET(call.args.softmax, out, WRITTEN | TIED),
                                  TARGET(call.args.softmax, grad_out, TIED)};
        const unsigned of_offsets = made.c->map == AK_PREPEND ? WRITTEN : OFFSETS;
        const target map[] = {INPUT(call.args.map, a), INPUT(call.args.map, b),
                              MATRIX(call.args.map, out, WRITTEN, of_offsets)};
        switch (made.c->primitive) {
        case PRODUCT: fuzz_arguments(&s, call.op, &call.args, product, LENGTH(product)); break;
        case SOFTMAX: fuzz_arguments(&s, call.op, &call.args, softmax, LENGTH(softmax)); break;
        case MAP: fuzz_arguments(&s, call.op, &call.args, map, LENGTH(map)); break;
        }
    }
}

void add_jagged_cases(void) {
    add_random_tests("jagged", run_valid, run_fuzzed, IN_FP32 | IN_TF32 | IN_FP16 | IN_BF16);
    for (const jagged_case *use = uses; use < uses + LENGTH(uses); use++) {
        for (int i = 0; i < LENGTH(batches); i++) add_case(use, &batches[i]);
        for (layout order = PADDED; order < LAYOUTS; order++)
            add_case(use, &(batch){layout_name(order),
                                   40,
                                   16,
                                   24,
                                   {.samples = 4, .longest = 20, .outlier = 37, .layout = order}});
    }
}
