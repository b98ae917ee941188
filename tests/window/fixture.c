/* The reference is plain attention on each sample's real tokens, under a mask that is built here by
 * walking each window. It shares nothing with core/window.h. */
#include "window/fixture.h"

#include "support/scratch.h"

static int grid_count(const window_case *c) {
    int count = 1;
    while (count < MOST_GRIDS && c->grids[count].height) count++;
    return count;
}

static grid_size grid_of(const window_case *c, int sample) {
    const grid_size g = c->grids[sample % grid_count(c)];
    const int height = size_or(g.height, 0), width = size_or(g.width, 0);
    return (grid_size){height, width, size_or(g.padded_height, height),
                       size_or(g.padded_width, width)};
}

/* Slides the window inward a step at a time, first from the far edge and then from the near. */
static bool sees(const window_case *c, int axis, int length, int query, int key) {
    const int step = (int)fmin(fmax((double)c->dilation[axis], 1), length);
    const int size = (int)fmin((double)c->window[axis], 4 * length);
    int first = query - size / 2 * step;
    while (c->border == AK_SHIFT && first + (size - 1) * step >= length) first -= step;
    while (c->border == AK_SHIFT && first < 0) first += step;
    return (key - first) % step == 0 && key >= first && key < first + size * step;
}

static array mask_of(const window_case *c, grid_size g) {
    const array rows = zeros(1, 1, g.height, g.height), columns = zeros(1, 1, g.width, g.width);
    const array mask = zeros(1, 1, g.height * g.width, g.height * g.width);
    FOR_EACH_CELL(rows, i, j) * cell(&rows, i, j) = sees(c, 0, g.height, i, j);
    FOR_EACH_CELL(columns, i, j) * cell(&columns, i, j) = sees(c, 1, g.width, i, j);
    FOR_EACH_CELL(rows, y, key_y) FOR_EACH_CELL(columns, x, key_x) {
        *cell(&mask, y * g.width + x, key_y * g.width + key_x) =
            *cell(&rows, y, key_y) * *cell(&columns, x, key_x);
    }
    return mask;
}

/* Copies a sample's real tokens to their places in the batch. */
static void scatter(array batch, int sample, grid_size g, array real) {
    if (!real.data || g.width == 0) return;
    FOR_EACH(real, unused, h, i, c) {
        *at(&batch, sample, h, i / g.width * g.padded_width + i % g.width, c) =
            *at(&real, 0, h, i, c);
    }
}

static void scatter_results(const attention_results *batch, int sample, grid_size g,
                            attention_results real) {
    scatter(batch->out, sample, g, real.out);
    scatter(batch->lse, sample, g, real.lse);
    scatter(batch->grad_q, sample, g, real.grad_q);
    scatter(batch->grad_k, sample, g, real.grad_k);
    scatter(batch->grad_v, sample, g, real.grad_v);
}

static array draw(array batch, grid_size g, double deviation) {
    if (!batch.data) return batch;
    return normal(zeros(1, batch.shape[HEADS], g.height * g.width, batch.shape[COLUMNS]),
                  deviation);
}

static void add_sample(const window_fixture *t, int sample) {
    const window_case *c = t->c;
    const attention_inputs *batch = &t->plain.in;
    const precision p = t->plain.precision;
    const grid_size g = grid_of(c, sample);
    const size_t mark = scratch_mark();
    attention_inputs in = {.samples = 1,
                           .mask = mask_of(c, g),
                           .scale = batch->scale,
                           .out_scale = 1,
                           .fp32_scores = c->values != NOISE};
    in.q = draw(batch->q, g, c->spread ? c->spread : 1);
    in.k = draw(batch->k, g, 1);
    in.v = draw(batch->v, g, 1);
    in.grad_out = draw(batch->grad_out, g, 1);
    in.grad_lse = draw(batch->grad_lse, g, 1);
    const double area = fmin((double)c->window[0], g.height) * fmin((double)c->window[1], g.width);
    shape_queries(c->values, in.q, p);
    shape_keys(c->values, in.k, in.v, (int)area, p);
    const array reals[] = {in.q, in.k, in.v, in.grad_out, in.grad_lse};
    const array batches[] = {batch->q, batch->k, batch->v, batch->grad_out, batch->grad_lse};
    for (int i = 0; i < LENGTH(reals); i++) {
        round_array(reals[i], reals[i].data == in.grad_lse.data ? FP32 : p);
        scatter(batches[i], sample, g, reals[i]);
    }
    attention_results terms;
    scatter_results(&t->plain.exact, sample, g, reference_attention(&in, FP64, &terms));
    scatter_results(&t->plain.plain, sample, g, reference_attention(&in, p, NULL));
    scatter_results(&t->plain.terms, sample, g, terms);
    scratch_release(mark);
}

static array filled(array a, double value) {
    fill(a, value);
    return a;
}

static attention_results padding_results(const attention_inputs *in, double lse) {
    const int *q = in->q.shape;
    return (attention_results){zeros(q[SAMPLES], q[HEADS], q[ROWS], in->v.shape[COLUMNS]),
                               filled(zeros(q[SAMPLES], q[HEADS], q[ROWS], 1), lse),
                               zeros_like(in->q), zeros_like(in->k), zeros_like(in->v)};
}

static array list_grids(const window_case *c, int samples) {
    bool padded = false;
    for (int i = 0; i < MOST_GRIDS; i++) padded |= c->grids[i].padded_width != 0;
    if (!padded && grid_count(c) == 1) return (array){0};
    const array grids = zeros(samples, 1, 1, padded ? 4 : 2);
    FOR_EACH(grids, b, h, r, i) {
        const grid_size g = grid_of(c, b);
        *at(&grids, b, 0, 0, i) = (int[]){g.padded_height, g.padded_width, g.height, g.width}[i];
    }
    return grids;
}

window_fixture new_window_fixture(const window_case *c, const test *t) {
    const int b = size_or(c->b, grid_count(c)), h = size_or(c->h, 2), hk = size_or(c->hk, h);
    const int d = size_or(c->d, 64), dv = size_or(c->dv, d);
    int tokens = 0;
    for (int i = 0; i < grid_count(c); i++) {
        const grid_size g = grid_of(c, i);
        tokens = (int)fmax(tokens, g.padded_height * g.padded_width + c->tail);
    }
    window_fixture made = {c, list_grids(c, b), {.precision = t->precision, .values = c->values}};
    attention_inputs *in = &made.plain.in;
    in->scale = c->scale.set ? c->scale.value : 1 / sqrt(d);
    in->q = filled(zeros(b, h, tokens, d), NAN);
    in->k = filled(zeros(b, hk, tokens, d), NAN);
    in->v = filled(zeros(b, hk, tokens, dv), NAN);
    if (!t->forward_only && !c->no_lse) in->grad_out = filled(zeros(b, h, tokens, dv), NAN);
    if (in->grad_out.data && c->grad_lse) in->grad_lse = filled(zeros(b, h, tokens, 1), NAN);
    made.plain.exact = padding_results(in, -INFINITY);
    made.plain.plain = padding_results(in, -INFINITY);
    made.plain.terms = padding_results(in, 0);
    for (int sample = 0; sample < b; sample++) add_sample(&made, sample);
    return made;
}

/* ---- Calls ---- */

DEFINE_OPERATION(window_forward, ak_window_attention);
DEFINE_OPERATION(window_backward, ak_window_attention_backward);

ak_window_attention_args stage_window(stage *s, const window_fixture *t) {
    const window_case *c = t->c;
    const ak_dtype dtype = dtype_of(t->plain.precision);
    ak_window_attention_args args = {.size = sizeof args,
                                     .window = {c->window[0], c->window[1]},
                                     .dilation = {c->dilation[0], c->dilation[1]},
                                     .border = c->border,
                                     .scale = c->scale};
    args.q = stage_input(s, t->plain.in.q, dtype, "srhc", c->layout);
    args.k = stage_input(s, t->plain.in.k, dtype, "srhc", c->layout);
    args.v = stage_input(s, t->plain.in.v, dtype, "srhc", c->layout);
    args.out = stage_output(s, t->plain.exact.out, dtype, "srhc", c->layout);
    if (!c->no_lse) args.lse = stage_output(s, t->plain.exact.lse, AK_F32, "shr", c->layout);
    args.grids = stage_input(s, t->grids, c->wide ? AK_I64 : AK_I32, "sc", c->layout);
    if (t->grids.data) return args;
    args.grid[0] = grid_of(c, 0).height;
    args.grid[1] = grid_of(c, 0).width;
    return args;
}

ak_window_attention_backward_args stage_window_backward(stage *s, const window_fixture *t,
                                                        attention_results saved,
                                                        ak_window_attention_args *forward) {
    const attention_inputs *in = &t->plain.in;
    const ak_dtype dtype = dtype_of(t->plain.precision);
    *forward = stage_window(s, t);
    stage_write(s, forward->out, "srhc", saved.out);
    stage_write(s, forward->lse, "shr", saved.lse);
    ak_window_attention_backward_args args = {sizeof args, forward};
    args.grad_out = stage_input(s, in->grad_out, dtype, "srhc", t->c->layout);
    args.grad_lse = stage_input(s, in->grad_lse, AK_F32, "shr", t->c->layout);
    args.grad_q = stage_output(s, in->q, dtype, "srhc", t->c->layout);
    args.grad_k = stage_output(s, in->k, dtype, "srhc", t->c->layout);
    args.grad_v = stage_output(s, in->v, dtype, "srhc", t->c->layout);
    return args;
}

attention_results read_window(stage *s, const ak_window_attention_args *args) {
    return read_forward(s, &(ak_attention_args){.out = args->out, .lse = args->lse});
}

attention_results read_window_backward(stage *s, const ak_window_attention_backward_args *args) {
    attention_results got = {.grad_q = stage_read(s, args->grad_q, "srhc")};
    got.grad_k = stage_read(s, args->grad_k, "srhc");
    got.grad_v = stage_read(s, args->grad_v, "srhc");
    expect_intact(s);
    return got;
}

attention_results run_window(const window_fixture *t, const backend *on) {
    stage s = new_stage(on);
    const ak_window_attention_args args = stage_window(&s, t);
    return stage_run(&s, window_forward, &args) ? read_window(&s, &args) : (attention_results){0};
}

attention_results run_window_backward(const window_fixture *t, attention_results saved,
                                      const backend *on) {
    if (!saved.out.data || !t->plain.in.grad_out.data) return (attention_results){0};
    stage s = new_stage(on);
    ak_window_attention_args forward;
    const ak_window_attention_backward_args args = stage_window_backward(&s, t, saved, &forward);
    return stage_run(&s, window_backward, &args) ? read_window_backward(&s, &args)
                                                 : (attention_results){0};
}

void expect_window_case(const window_case *c, const test *t) {
    const window_fixture made = new_window_fixture(c, t);
    FOR_EACH_BACKEND(on) {
        const attention_results results = run_window(&made, on);
        expect_right(&made.plain, results);
        expect_right(&made.plain, run_window_backward(&made, results, on));
    }
}
