/* Times each operation on the GPU if there is one, else on the CPU, and checks it against float64.
 * The check is of one head, at the same length and head size. */
#include <stdio.h>
#include <stdlib.h>

#include "attention/fixture.h"
#include "decode/fixture.h"
#include "jagged/fixture.h"
#include "support/accuracy.h"
#include "support/gpu.h"
#include "timing.h"
#include "window/fixture.h"

/* Each is the largest error over the largest value. */
typedef struct {
    double ours, plain;
} errors;

static errors errors_of(array got, array exact, array plain) {
    const double largest = largest_error(zeros_like(exact), exact);
    return (errors){largest_error(got, exact) / largest, largest_error(plain, exact) / largest};
}

static errors worse(errors a, errors b) {
    return (errors){fmax(a.ours, b.ours), fmax(a.plain, b.plain)};
}

static void report(const workload *w, const settings *s, errors e) {
    printf("  ");
    EXPECT(report_time(w, s));
    const int digits = s->precision == FP32 ? 6 : 2;
    printf("   error %.*f%% (plain %.*f%%)\n", digits, 100 * e.ours, digits, 100 * e.plain);
}

static void report_passes(const workload *w, settings s, const fixture *t,
                          attention_results results, attention_results gradients) {
    expect_right(t, results);
    expect_right(t, gradients);
    if (has_failed()) return;
    report(w, &s, errors_of(results.out, t->exact.out, t->plain.out));
    const errors q = errors_of(gradients.grad_q, t->exact.grad_q, t->plain.grad_q);
    const errors k = errors_of(gradients.grad_k, t->exact.grad_k, t->plain.grad_k);
    const errors v = errors_of(gradients.grad_v, t->exact.grad_v, t->plain.grad_v);
    s.pass = BACKWARD;
    report(w, &s, worse(q, worse(k, v)));
}

static settings settings_for(const test *t, const backend *on, int length, int head_size) {
    settings s = default_settings;
    s.device = on->device;
    s.precision = t->precision;
    s.samples = on->device == AK_CUDA ? 16 : 1;
    s.queries = s.keys = length;
    s.heads = s.kv_heads = 8;
    s.head_size = s.v_head_size = head_size;
    return s;
}

static void show_attention(const test *t) {
    static const attention_case one_head = {"", .h = 1, .lq = 2048, .d = 128, .causal = true};
    const fixture made = new_fixture(&one_head, t);
    FOR_EACH_BACKEND(on) {
        settings s = settings_for(t, on, one_head.lq, one_head.d);
        s.causal = true;
        printf("causal attention, %s, B%d N%d H%d D%d\n", precision_name(s.precision), s.samples,
               s.queries, s.heads, s.head_size);
        const attention_results results = run_forward(&made, on);
        report_passes(&attention_workload, s, &made, results, run_backward(&made, results, on));
    }
}

static void show_window(const test *t) {
    static const window_case one_head = {"", {{32, 32}}, {9, 9}, .h = 1, .d = 64};
    const window_fixture made = new_window_fixture(&one_head, t);
    FOR_EACH_BACKEND(on) {
        const settings s = settings_for(t, on, one_head.grids[0].height, one_head.d);
        printf("9x9 window attention, %s, B%d %dx%d H%d D%d\n", precision_name(s.precision),
               s.samples, s.queries, s.keys, s.heads, s.head_size);
        const attention_results results = run_window(&made, on);
        report_passes(&window_workload, s, &made.plain, results,
                      run_window_backward(&made, results, on));
    }
}

static void show_decode(const test *t) {
    static const decode_case one_group = {"",
                                          .h = 4,
                                          .hk = 1,
                                          .d = 128,
                                          .lengths = LIST(4095),
                                          .slots = 4096,
                                          .page_size = 16,
                                          .rotary = 128};
    const decode_fixture made = new_decode_fixture(&one_group, t);
    FOR_EACH_BACKEND(on) {
        const decode_results results = run_decode(&made, on);
        expect_decoded(&made, results);
        if (has_failed()) return;
        settings s = settings_for(t, on, one_group.slots, one_group.d);
        s.queries = 1;
        s.heads = s.kv_heads * one_group.h;
        s.page_size = one_group.page_size;
        printf("paged decode step, %s, B%d L%d H%d/%d D%d\n", precision_name(s.precision),
               s.samples, s.keys, s.heads, s.kv_heads, s.head_size);
        report(&decode_workload, &s, errors_of(results.out, made.out.exact, made.out.plain));
    }
}

static void show_jagged(const test *t) {
    static const jagged_case bmm = {"",        PRODUCT,       {N, 64},       {N, 128},
                                    {128, 64}, .samples = 16, .longest = 256};
    const jagged_fixture made = new_jagged_fixture(&bmm, t->precision);
    FOR_EACH_BACKEND(on) {
        const array out = expect_jagged(&made, on);
        if (has_failed()) return;
        settings s = settings_for(t, on, bmm.longest, bmm.b.rows);
        s.samples = on->device == AK_CUDA ? 1024 : 256;
        s.heads = s.kv_heads = 1;
        s.v_head_size = bmm.b.columns;
        s.ragged = 1;
        s.sll = 2;
        printf("jagged times dense, %s, B%d, lengths to %d, D%d T%d\n", precision_name(s.precision),
               s.samples, s.queries, s.head_size, s.v_head_size);
        report(&jagged_workload, &s, errors_of(out, made.want.exact, made.want.plain));
    }
}

int main(void) {
    const backend best = {"default", ak_cuda_device_count() > 0 && gpu_open() ? AK_CUDA : AK_CPU};
    printf("attnkit %s on %s\n", ak_version(), best.device == AK_CUDA ? gpu_name() : "the CPU");
    puts("An error is the largest difference from float64, over the largest value.\n"
         "Beside it is that of the plain formula, computed in the same dtype.\n");
    bool ok = run_on(&best, (test){show_attention, .name = "attention", .precision = BF16});
    ok &= run_on(&best, (test){show_attention, .name = "attention", .precision = FP32});
    ok &= run_on(&best, (test){show_decode, .name = "decode", .precision = BF16});
    ok &= run_on(&best, (test){show_window, .name = "window", .precision = BF16});
    ok &= run_on(&best, (test){show_jagged, .name = "jagged", .precision = BF16});
    puts(ok ? "\nEvery result is within the bound of docs/numerics.md." : "\nA check failed.");
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
