/* Bad arguments, and grids that do not fit. */
#include "suites.h"
#include "support/accuracy.h"
#include "window/fixture.h"

static const window_case two_grids = {"", {{3, 4, 4, 5}, {2, 9, 2, 10}}, {3, 3}, .d = 8};

static void refuse_bad_arguments(const test *t) {
    const window_fixture made = new_window_fixture(&two_grids, t);
    FOR_EACH_BACKEND(on) {
        stage s = new_stage(on);
        ak_window_attention_args good;
        const ak_window_attention_backward_args good_grads =
            stage_window_backward(&s, &made, made.plain.exact, &good);
#define REFUSE(op, change, status, words)                                                          \
    do {                                                                                           \
        ak_window_attention_args args = good;                                                      \
        ak_window_attention_backward_args grads = good_grads;                                      \
        grads.forward = &args;                                                                     \
        change;                                                                                    \
        expect_refusal(&s, op, (op).run == window_forward.run ? (void *)&args : &grads, status,    \
                       words);                                                                     \
    } while (0)
#define BY_VALUE(height, width)                                                                    \
    (args.grids = (ak_tensor){0}, args.grid[0] = (height), args.grid[1] = (width))
        REFUSE(window_forward, args.size = 8, AK_INVALID, "size is 8");
        REFUSE(window_forward, args.window[1] = 0, AK_INVALID, "window[1] is 0");
        REFUSE(window_forward, args.dilation[0] = -1, AK_INVALID, "dilation[0] is -1");
        REFUSE(window_forward, args.border = (ak_border)2, AK_INVALID, "border is 2");
        REFUSE(window_forward, args.grid[0] = 2, AK_INVALID, "both given");
        REFUSE(window_forward, BY_VALUE(0, 0), AK_INVALID, "grid or grids is required");
        REFUSE(window_forward, BY_VALUE(3, 7), AK_INVALID, "3 x 7, but must fit q's 20 tokens");
        REFUSE(window_forward, BY_VALUE(-4, -5), AK_INVALID, "grid is -4 x -5");
        REFUSE(window_forward, BY_VALUE(1LL << 32, 1LL << 32), AK_INVALID, "must fit");
        REFUSE(window_forward, args.grids.shape[1] = 3, AK_INVALID, "grids has 3 columns");
        REFUSE(window_forward, args.grids.shape[0] = 1, AK_INVALID, "grids has shape (1, 4)");
        REFUSE(window_forward, args.grids.dtype = AK_F32, AK_INVALID, "grids has dtype");
        REFUSE(window_forward, args.k.shape[1] = args.v.shape[1] = 19, AK_INVALID, "k has 19");
        REFUSE(window_forward, args.v.shape[3] = args.out.shape[3] = 257, AK_UNSUPPORTED,
               "and 257, but window attention takes 1 to 256");
        REFUSE(window_forward, args.v.shape[1] = 19, AK_INVALID, "v has shape");
        REFUSE(window_forward, args.k.dtype = AK_BF16, AK_INVALID, "k has dtype");
        REFUSE(window_forward, args.out = args.v, AK_INVALID, "overlaps v");
        REFUSE(window_backward, grads.forward = NULL, AK_INVALID, "forward is NULL");
        REFUSE(window_backward, args.lse = (ak_tensor){0}, AK_INVALID, "needs the forward's lse");
        REFUSE(window_backward, grads.grad_k = (ak_tensor){0}, AK_INVALID, "grad_k is required");
        REFUSE(window_backward, grads.grad_q = args.out, AK_INVALID, "overlaps out");
    }
}

/* The second sample is NaN, and the first as if nothing were wrong. */
static void expect_second_faulty(attention_results got, attention_results sound) {
    const array results[][2] = {{got.out, sound.out},
                                {got.lse, sound.lse},
                                {got.grad_q, sound.grad_q},
                                {got.grad_k, sound.grad_k},
                                {got.grad_v, sound.grad_v}};
    for (int i = 0; i < LENGTH(results); i++) {
        if (!results[i][0].data) continue;
        fill(slice(results[i][1], SAMPLES, 1, 2), NAN);
        expect_same_bits("beside a bad grid", results[i][0], results[i][1]);
    }
}

static void meet_bad_grids(const test *t) {
    static const double bad[][4] = {{3, 7, 2, 2},   {2, 10, 3, 5},   {2, 10, 2, 11},
                                    {2, 10, -1, 5}, {-2, -10, 1, 1}, {65536, 65536, 1, 1}};
    const window_fixture made = new_window_fixture(&two_grids, t);
    FOR_EACH_BACKEND(on) {
        const attention_results results = run_window(&made, on);
        const attention_results gradients = run_window_backward(&made, made.plain.exact, on);
        window_fixture broken = made;
        broken.grids = copy_of(made.grids);
        for (int i = 0; i < 2 * LENGTH(bad); i++) {
            memcpy(at(&broken.grids, 1, 0, 0, 0), bad[i / 2], sizeof *bad);
            stage s = new_stage(on);
            ak_window_attention_args args;
            const ak_window_attention_backward_args grads =
                stage_window_backward(&s, &broken, made.plain.exact, &args);
            const operation op = i % 2 ? window_backward : window_forward;
            const void *call = i % 2 ? (const void *)&grads : &args;
            if (on->device == AK_CPU) {
                expect_refusal(&s, op, call, AK_INVALID, "sample 1 has a grid of");
                continue;
            }
            EXPECT(stage_try(&s, op, call) == AK_INVALID);
            EXPECT(strstr(ak_last_error(), "window") &&
                   strstr(ak_last_error(), "sample 1: a grid"));
            expect_second_faulty(i % 2 ? read_window_backward(&s, &grads) : read_window(&s, &args),
                                 i % 2 ? gradients : results);
        }
    }
}

void add_window_error_tests(void) {
    add_test((test){refuse_bad_arguments, .precisions = IN_FP16}, "window/bad_arguments");
    add_test((test){meet_bad_grids, .precisions = IN_FP32 | IN_BF16}, "window/bad_grids");
}
