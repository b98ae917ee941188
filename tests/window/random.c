/* Random grids and windows. */
#include "support/random.h"
#include "suites.h"
#include "support/fuzz.h"
#include "window/fixture.h"

static grid_size draw_grid(int tokens, bool padded) {
    const int first = random_length(1, tokens), second = between(1, tokens / first);
    const int side = (int)sqrt(tokens);
    grid_size g = one_in(2)   ? (grid_size){between(1, side), side}
                  : one_in(2) ? (grid_size){first, second}
                              : (grid_size){second, first};
    if (padded) {
        g.padded_height = g.height + between(0, 2);
        g.padded_width = g.width + between(0, 2);
    }
    if (one_in(20)) g.height = NONE;
    return g;
}

static window_case draw_case(void) {
    window_case c = {.border = one_in(2) ? AK_CLIP : AK_SHIFT};
    const int grids = one_in(2) ? 1 : between(2, MOST_GRIDS);
    const bool padded = one_in(4);
    c.b = grids + between(0, 1);
    c.hk = between(1, 2);
    c.h = c.hk * (one_in(3) ? between(2, 3) : 1);
    for (int i = 0; i < grids; i++) c.grids[i] = draw_grid((int)(600 / sqrt(c.b * c.h)), padded);
    if (grids == 1 && c.grids->height == NONE) c.grids->height = 1;
    for (int axis = 0; axis < 2; axis++) {
        c.window[axis] = one_in(30) ? INT64_MAX : between(1, one_in(2) ? 9 : 35);
        c.dilation[axis] = one_in(30) ? INT64_MAX : one_in(5) ? between(1, 5) : 0;
    }
    c.d = random_head_size(AK_MAX_WINDOW_HEAD_SIZE);
    c.dv = one_in(5) ? random_head_size(AK_MAX_WINDOW_HEAD_SIZE) : c.d;
    c.tail = one_in(4) ? random_length(1, 70) : 0;
    c.scale = random_scale();
    c.layout = random_layout();
    c.wide = one_in(2);
    c.no_lse = one_in(10);
    c.grad_lse = one_in(4);
    if (!c.scale.set) c.values = random_value_kind(c.d);
    return c;
}

static void run_valid(const test *t) {
    const window_case c = draw_case();
    expect_window_case(&c, t);
}

#define INPUTS(a)                                                                                  \
    TARGET(a, q, TIED), TARGET(a, k, TIED), TARGET(a, v, TIED), TARGET(a, grids, BOUNDED)

static void run_fuzzed(const test *t) {
    const window_case c = draw_case();
    const window_fixture made = new_window_fixture(&c, t);
    FOR_EACH_BACKEND(on) {
        stage s = new_stage(on);
        ak_window_attention_args a = stage_window(&s, &made);
        const target forward[] = {INPUTS(a), ATTENTION_OUTPUTS(a)};
        fuzz_arguments(&s, window_forward, &a, forward, LENGTH(forward));
        if (!made.plain.in.grad_out.data) continue;

        s = new_stage(on);
        ak_window_attention_backward_args g =
            stage_window_backward(&s, &made, made.plain.exact, &a);
        const target backward[] = {INPUTS(a), ATTENTION_GRADIENTS(a, g)};
        fuzz_arguments(&s, window_backward, &g, backward, LENGTH(backward));
    }
}

void add_window_random_tests(void) {
    add_random_tests("window", run_valid, run_fuzzed, IN_FP32 | IN_FP16 | IN_BF16);
}
