/* Window attention in graphs, and from run to run. */
#include <omp.h>

#include "suites.h"
#include "support/gpu.h"
#include "window/fixture.h"

/* The cases have the same shapes, and so the same addresses, but other grids. */
static void replay_with_new_grids(const test *t) {
    static const window_case cases[] = {{"", {{10, 20}, {4, 4}}, {5, 5}},
                                        {"", {{3, 3}, {25, 8}}, {5, 5}}};
    const window_fixture fixtures[] = {new_window_fixture(&cases[0], t),
                                       new_window_fixture(&cases[1], t)};
    FOR_EACH_BACKEND(on) {
        void *graph = NULL;
        for (int i = 0; i < LENGTH(fixtures); i++) {
            stage s = new_stage(on);
            ak_window_attention_args args = stage_window(&s, &fixtures[i]);
            stage_send(&s);
            begin_calls(on);
            if (!graph) {
                gpu_begin_graph(s.context.stream);
                EXPECT(ak_window_attention(&args, &s.context) == AK_OK);
                graph = gpu_end_graph(s.context.stream);
            }
            gpu_replay(graph, s.context.stream);
            end_calls(false);
            stage_receive(&s);
            expect_right(&fixtures[i].plain, read_window(&s, &args));
        }
        gpu_free_graph(graph);
    }
}

static void repeat(const test *t) {
    static const window_case c = {"", {{9, 40}, {11, 11}}, {7, 7}, .h = 4, .hk = 2, .d = 32};
    const int usual = omp_get_max_threads();
    const window_fixture made = new_window_fixture(&c, t);
    FOR_EACH_BACKEND(on) {
        const attention_results results = run_window(&made, on);
        const attention_results gradients = run_window_backward(&made, results, on);
        for (int threads = 1; threads <= 5; threads += 2) {
            omp_set_num_threads(threads);
            expect_same_results(run_window(&made, on), results);
            expect_same_results(run_window_backward(&made, results, on), gradients);
        }
    }
    omp_set_num_threads(usual);
}

void add_window_runtime_tests(void) {
    add_test((test){replay_with_new_grids, NULL, ON_GPU, IN_BF16, .alone = true},
             "window/hard17_graph");
    add_test((test){repeat, .precisions = IN_BF16, .alone = true}, "window/hard21_same_bits");
}
