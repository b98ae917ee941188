/* Window attention and its gradients against float64. */
#include "core/window.h"
#include "suites.h"
#include "support/scratch.h"
#include "window/fixture.h"

#define RADIUS(r) .window = {2 * (r) + 1, 2 * (r) + 1}
#define SHIFT .border = AK_SHIFT
#define WINDOW_PRECISIONS (IN_FP32 | IN_FP16 | IN_BF16)

static void run_case(const test *t) { expect_window_case(t->data, t); }

/* clang-format off */
static const window_case cases[] = {
    {"hard16_clip", {{2, 2}, {1, 5}, {4, 4}}, RADIUS(1)},
    {"hard16_shift", {{2, 2}, {1, 5}, {4, 4}}, RADIUS(1), SHIFT},
    {"hard6_many_samples", {{1, 2}, {2, 1}, {1, 1}}, RADIUS(1), .b = 70000, .h = 1, .d = 8},
    {"hard10_int64", {{9, 5, 10, 8}, {3, 20, 3, 20}}, RADIUS(2), .wide = true},
    {"radius_0", {{11, 13}}, RADIUS(0)},
    {"radius_1", {{18, 19}}, RADIUS(1), .h = 1},
    {"radius_3_shift", {{14, 14}}, RADIUS(3), SHIFT, .d = 32},
    {"radius_4", {{16, 40}}, RADIUS(4), .h = 1},
    {"radius_5_shift", {{13, 37}}, RADIUS(5), SHIFT, .h = 1, .d = 32},
    {"radius_12", {{27, 29}}, RADIUS(12), .h = 1, .d = 32},
    {"radius_12_d128", {{10, 43}}, RADIUS(12), .h = 1, .d = 128},
    {"radius_past_the_grid", {{10, 19}}, RADIUS(30)},
    {"largest_window", {{9, 11}}, {INT64_MAX, INT64_MAX - 1}, SHIFT},
    {"even_clip", {{12, 17}}, {4, 6}},
    {"even_shift", {{12, 17}}, {2, 8}, SHIFT},
    {"oblong", {{20, 18}}, {15, 1}, SHIFT, .h = 1},
    {"one_row", {{1, 300}}, {3, 181}, .h = 1},
    {"one_column", {{300, 1}}, RADIUS(9), SHIFT, .h = 1},
    {"two_bands", {{150, 4}, {133, 3}}, RADIUS(2), .h = 1, .d = 16},
    {"dilated", {{21, 23}}, RADIUS(2), {2, 3}, .h = 1},
    {"dilated_shift", {{17, 35}}, {3, 6}, {4, 2}, SHIFT, .h = 1, .d = 32},
    {"dilated_padded", {{17, 9, 18, 11}, {5, 33, 5, 35}}, RADIUS(1), {2, 4}, SHIFT},
    {"dilation_past_the_grid", {{5, 9}}, RADIUS(2), {INT64_MAX, 7}},
    {"mixed", {{16, 16}, {3, 50}, {1, 1}, {23, 7}, {NONE, 4}, {9, 17}}, RADIUS(3), .h = 1},
    {"mixed_shift", {{12, 20}, {5, 5}, {30, 6}}, RADIUS(4), SHIFT, .h = 1},
    {"padded", {{10, 13, 16, 16}, {8, 3, 8, 24}, {2, 2, 3, 3}}, RADIUS(4), .tail = 5},
    {"all_padding", {{NONE, NONE, 4, 4}}, RADIUS(1)},
    {"tail", {{7, 9}}, RADIUS(2), .tail = 70},
    {"many_tiles", {{9, 10}, {2, 34}, {4, 4}}, RADIUS(2), .b = 75, .h = 4, .d = 8},
    {"no_samples", {{4, 4}}, RADIUS(1), .b = NONE},
    {"no_heads", {{4, 4}, {2, 2}}, RADIUS(1), .h = NONE},
    {"no_tokens", {{NONE, NONE}}, RADIUS(1)},
    {"gqa", {{10, 18}, {6, 6}}, RADIUS(2), .h = 6, .hk = 2, .d = 32},
    {"mqa_shift", {{9, 12}}, RADIUS(3), SHIFT, .h = 4, .hk = 1, .d = 128},
    {"no_lse", {{9, 12}, {4, 4}}, RADIUS(3), .no_lse = true},
    {"grad_lse", {{9, 12}, {4, 4}}, RADIUS(3), .grad_lse = true},
    {"wide_scores", {{17, 17}}, RADIUS(6), .h = 1, .spread = 30},
    {"zero_scale", {{9, 12}}, RADIUS(2), .scale = AK_SET(0)},
    {"negative_scale", {{9, 12}}, RADIUS(2), .scale = AK_SET(-0.3F)},
    {"narrow_values", {{9, 12}}, RADIUS(2), .d = 128, .dv = 24},
    {"wide_values", {{9, 12}}, RADIUS(2), .d = 16, .dv = 200},
};

/* These run with each kind of values. */
static const window_case value_cases[] = {
    {"radius_3", {{14, 18}}, RADIUS(3), SHIFT, .h = 1, .d = 32},
    {"radius_8", {{18, 27}}, RADIUS(8), .h = 1},
    {"mixed", {{9, 17, 10, 18}, {3, 5, 3, 5}}, RADIUS(4), {1, 2}, .hk = 1, .d = 128, .grad_lse = true},
    {"whole_grid", {{7, 10}}, RADIUS(9), .h = 1, .d = 256},
};

static const window_case independent_cases[] = {
    {"radius_2", {{20, 21}}, RADIUS(2), .h = 1, .d = 32},
    {"radius_7", {{26, 27}}, RADIUS(7), .h = 1, .values = DOMINANT_KEYS},
    {"radius_5", {{19, 22}}, RADIUS(5), .h = 1, .d = 128},
};
/* clang-format on */

/* The grid's last rows and columns change, and every third query. */
static void keep_distant_rows(const test *t) {
    enum { BORDER = 5 };
    const window_case *c = t->data;
    const window_fixture made = new_window_fixture(c, t);
    const int height = c->grids->height, width = c->grids->width, radius = (int)c->window[0] / 2;
    const array kept = zeros(1, 1, height * width, 1), kept_keys = zeros_like(kept);
    FOR_EACH_CELL(kept, i, unused) {
        const double to_edge = fmin(height - floor((double)i / width), width - i % width);
        *cell(&kept_keys, i, 0) = to_edge > BORDER;
        *cell(&kept, i, 0) = to_edge > BORDER + radius && i % 3;
    }
    window_fixture changed[INTRUDERS];
    for (int i = 0; i < INTRUDERS; i++) {
        changed[i] = made;
        changed[i].plain.in = with_intruders(made.plain.in, i, kept, kept_keys, t->precision);
    }
    FOR_EACH_BACKEND(on) {
        const attention_results before = run_window(&made, on);
        for (int i = 0; i < INTRUDERS; i++)
            expect_same_rows(run_window(&changed[i], on), before, kept);
    }
}

/* A NaN reaches the queries that see it, and none of another sample. */
static void spread_nan(const test *t) {
    static const window_case c = {"", {{6, 6}}, RADIUS(1), .b = 2, .h = 1};
    const window_fixture made = new_window_fixture(&c, t);
    *at(&made.plain.in.k, 0, 0, 6 + 1, 3) = NAN;
    FOR_EACH_BACKEND(on) {
        const array out = run_window(&made, on).out;
        FOR_EACH(out, b, h, i, column) {
            const bool sees = b == 0 && i / 6 <= 2 && i % 6 <= 2;
            if (sees || b == 1) EXPECT(sees == (bool)isnan(*at(&out, b, h, i, column)));
        }
    }
}

static bool within(range r, int i) { return r.begin <= i && i < r.end; }

static void invert_rule(const test *t) {
    (void)t;
    for (int i = 0; i < 2 * 12 * 12; i++) {
        const int size = 1 + i % 12, length = 1 + i / 12 % 12;
        const axis_rule rule = {size / 2, (size - 1) / 2, i < 12 * 12 ? 0 : size, 1};
        for (int query = 0; query < length; query++)
            for (int key = 0; key < length; key++)
                EXPECT(within(window_of(rule, length, query), key) ==
                       within(inverse_window_of(rule, length, key), query));
    }
}

static test test_of(window_case c) {
    window_case *kept = scratch(sizeof *kept);
    *kept = c;
    return (test){run_case, kept, .precisions = WINDOW_PRECISIONS};
}

void add_window_cases(void) {
    static const int head_sizes[] = {1, 7, 32, 40, 64, 80, 100, 128, 129, 256};
    for (int i = 0; i < LENGTH(cases); i++) add_test(test_of(cases[i]), "window/%s", cases[i].name);
    for (int i = 0; i < LENGTH(value_cases); i++)
        for (window_case c = value_cases[i]; ++c.values < VALUE_KINDS;)
            add_test(test_of(c), "window/%s_%s", value_kind_name(c.values), c.name);
    for (int i = 0; i < LENGTH(independent_cases); i++)
        add_test((test){keep_distant_rows, &independent_cases[i], .precisions = WINDOW_PRECISIONS},
                 "window/independent_%s", independent_cases[i].name);
    window_case c = {"", {{9, 11}, {2, 26}}, RADIUS(3)};
    for (int i = 0; i < LENGTH(head_sizes); i++) {
        c.d = head_sizes[i];
        add_test(test_of(c), "window/hard9_d%d", c.d);
    }
    c = (window_case){
        "", {{9, 7, 9, 8}, {3, 10, 4, 10}}, {5, 3}, {1, 2}, .d = 24, .grad_lse = true};
    for (c.layout = DENSE; c.layout < LAYOUTS; c.layout++)
        add_test(test_of(c), "window/layout_%s", layout_name(c.layout));
    add_test((test){spread_nan, .precisions = IN_FP32 | IN_BF16}, "window/nan");
    add_test((test){invert_rule, .devices = ON_CPU, .precisions = IN_FP32}, "window/inverse_rule");
}
