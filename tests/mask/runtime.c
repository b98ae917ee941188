/* Prepared masks among devices and graphs, and at a length that no dense mask could have. */
#include "attention/fixture.h"
#include "mask/reference.h"
#include "suites.h"
#include "support/gpu.h"

/* ---- Devices ---- */

static void attend_by_copy(fixture t, const backend *from, const backend *to) {
    const mask_source source = mask_source_of(&t);
    t.storage = prepare_mask(new_stage(from), &source, (ak_optional_int){0});
    const attention_results saved = run_forward(&t, to);
    expect_right(&t, saved);
    expect_right(&t, run_backward(&t, saved, to));
}

static void copy_between_devices(const test *t) {
    static const backend cpu = {"portable", AK_CPU, true};
    static const attention_case c = {"", .lq = 270, .lk = 400,
                                     MASK("hrc", RANDOM_BLOCKS, FROM_PAIRS)};
    const fixture made = new_fixture(&c, t);
    FOR_EACH_BACKEND(on) {
        attend_by_copy(made, &cpu, on);
        attend_by_copy(made, on, &cpu);
    }
}

/* ---- Graphs ---- */

typedef struct {
    stage s;
    ak_prepare_mask_args preparation;
    ak_attention_args attention;
} both_calls;

static both_calls stage_both(const fixture *t, const backend *on) {
    attention_case unprepared = *t->c;
    unprepared.form = PLAIN_MASK;
    fixture unmasked = *t;
    unmasked.c = &unprepared;
    unmasked.in.mask = (array){0};

    const mask_source source = mask_source_of(t);
    both_calls calls = {new_stage(on)};
    calls.preparation = stage_source(&calls.s, &source);
    calls.preparation.prepared.storage =
        stage_storage(&calls.s, storage_elements(&calls.preparation));
    calls.attention = stage_forward(&calls.s, &unmasked);
    calls.attention.prepared_mask = calls.preparation.prepared;
    return calls;
}

static void *capture_both(both_calls *calls) {
    const ak_context *context = &calls->s.context;
    begin_calls(calls->s.on);
    stage_workspace(&calls->s, attention_forward, &calls->attention);
    gpu_begin_graph(context->stream);
    if (ak_prepare_mask(&calls->preparation, context) != AK_OK ||
        ak_attention(&calls->attention, context) != AK_OK)
        fail("during capture: %s", ak_last_error());
    void *graph = gpu_end_graph(context->stream);
    end_calls(false);
    return graph;
}

/* The two fixtures have the same shapes, and so the same addresses, but other values. */
static void replay_with_new_source(const test *t) {
    const fixture fixtures[] = {new_fixture(t->data, t), new_fixture(t->data, t)};
    FOR_EACH_BACKEND(on) {
        both_calls captured = stage_both(&fixtures[0], on);
        void *graph = capture_both(&captured);
        for (int replay = 0; replay < 3; replay++) {
            const fixture *now = &fixtures[replay % 2];
            const mask_source source = mask_source_of(now);
            both_calls calls = stage_both(now, on);
            calls.s.context = captured.s.context;
            stage_send(&calls.s);
            begin_calls(on);
            gpu_replay(graph, calls.s.context.stream);
            EXPECT(ak_check_faults() == AK_OK);
            end_calls(false);
            stage_receive(&calls.s);
            expect_prepared(&source, stage_read(&calls.s, calls.preparation.prepared.storage, "c"));
            expect_right(now, read_forward(&calls.s, &calls.attention));
        }
        gpu_free_graph(graph);
    }
}

/* ---- A long sequence ---- */

enum { TOKENS = 131072, BLOCK = 128, SPOTS = 8, SPOT_STEP = (TOKENS - 1) / (SPOTS - 1) };

/* Each query sees a narrow band, which ends where its block does. */
static mask_source draw_band(mask_form form) {
    mask_source source = {.shape = {1, 1, TOKENS, TOKENS}};
    if (form == FROM_BLOCKS) {
        source.block[0] = source.block[1] = BLOCK;
        source.blocks = zeros(1, 1, TOKENS / BLOCK, TOKENS / BLOCK);
        FOR_EACH_CELL(source.blocks, i, j) * cell(&source.blocks, i, j) = i == j;
        return source;
    }
    source.key_begin = zeros(1, 1, TOKENS, 1);
    source.key_end = zeros_like(source.key_begin);
    for (int i = 0; i < TOKENS; i++) {
        source.key_begin.data[i] = i - 40;
        source.key_end.data[i] = i - i % BLOCK + BLOCK;
    }
    return source;
}

/* The rows that are checked, from the first to nearly the last. */
static array spots_of(array a) {
    a.shape[ROWS] = a.data ? SPOTS : 0;
    a.steps[ROWS] *= SPOT_STEP;
    return a;
}

/* Only the spots keep an output gradient, so those of the keys are this problem's too. */
static fixture keep_spots(const fixture *all, const mask_source *source) {
    fixture t = *all;
    t.in.q = spots_of(t.in.q);
    t.in.grad_out = copy_of(spots_of(t.in.grad_out));
    fill(all->in.grad_out, 0);
    accumulate(spots_of(all->in.grad_out), t.in.grad_out);
    t.in.mask = zeros(1, 1, SPOTS, TOKENS);
    FOR_EACH_CELL(t.in.mask, i, j) * cell(&t.in.mask, i, j) =
        is_visible(source, 0, 0, i * SPOT_STEP, j);
    t.exact = reference_attention(&t.in, FP64, &t.terms);
    t.plain = reference_attention(&t.in, t.precision, NULL);
    return t;
}

static void attend_at_length(const test *t) {
    static const attention_case c = {"", .h = 1, .lq = TOKENS, .d = 8};
    const mask_source source = draw_band(*(const mask_form *)t->data);
    const fixture all = draw_fixture(&c, t), spots = keep_spots(&all, &source);
    const ak_optional_int capacity = AK_SET(2 * TOKENS / 64); /* two in each row of cells */
    FOR_EACH_DEVICE(on) {
        const array storage = prepare_mask(new_stage(on), &source, capacity);
        EXPECT(storage.shape[COLUMNS] * sizeof(int32_t) < 24 << 20); /* a dense mask has 16 GiB */

        stage s = new_stage(on);
        ak_attention_args args = stage_forward(&s, &all);
        args.prepared_mask = stage_prepared(&s, source.shape, storage);
        if (!stage_run(&s, attention_forward, &args)) continue;
        const attention_results saved = read_forward(&s, &args);
        expect_right(&spots, (attention_results){spots_of(saved.out), spots_of(saved.lse)});
        if (!all.in.grad_out.data) continue;

        s = new_stage(on);
        const ak_attention_backward_args grads = stage_backward(&s, &all, saved, &args);
        args.prepared_mask = stage_prepared(&s, source.shape, storage);
        if (!stage_run(&s, attention_backward, &grads)) continue;
        attention_results got = read_backward(&s, &grads);
        got.grad_q = spots_of(got.grad_q);
        expect_right(&spots, got);
    }
}

void add_mask_runtime_tests(void) {
    static const mask_form compact[] = {FROM_INTERVALS, FROM_BLOCKS};
    static const attention_case replays[] = {
        {"pairs", .lq = 270, MASK("hrc", RANDOM_BLOCKS, FROM_PAIRS)},
        {"intervals", .lq = 270, MASK("hrc", DOCUMENTS, FROM_INTERVALS), .causal = true},
    };
    for (int i = 0; i < LENGTH(compact); i++)
        add_test((test){attend_at_length, &compact[i], ANYWHERE, IN_BF16}, "mask/131072_tokens_%s",
                 form_name(compact[i]));
    for (int i = 0; i < LENGTH(replays); i++)
        add_test((test){replay_with_new_source, &replays[i], ON_GPU, IN_BF16, .alone = true},
                 "mask/graph_%s", replays[i].name);
    add_test((test){copy_between_devices, NULL, ON_GPU, IN_BF16}, "mask/copied_between_devices");
}
