/* Window attention and its gradients against float64. */
#include "core/window.h"
#include "suites.h"
#include "support/scratch.h"
#include "window/trial.h"

#define RADIUS(r) .window = {2 * (r) + 1, 2 * (r) + 1}
#define SHIFT .border = AK_SHIFT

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
/* clang-format on */

/* A NaN reaches the queries that see it, and none of another sample. */
static void spread_nan(const test *t) {
    static const window_case c = {"", {{6, 6}}, RADIUS(1), .b = 2, .h = 1};
    const window_trial made = new_window_trial(&c, t);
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
                       within(watchers_of(rule, length, key), query));
    }
}

static test test_of(window_case c) {
    window_case *kept = scratch(sizeof *kept);
    *kept = c;
    return (test){run_case, kept, .precisions = IN_FP32 | IN_FP16 | IN_BF16};
}

void add_window_cases(void) {
    static const int head_sizes[] = {1, 7, 32, 40, 64, 80, 100, 128, 129, 256};
    for (int i = 0; i < LENGTH(cases); i++) add_test(test_of(cases[i]), "window/%s", cases[i].name);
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
