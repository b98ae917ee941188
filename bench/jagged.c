/* The sll operators that are not attention, by their numbers in docs/jagged.md. A shape is
 * B x longest x 1 x D/T. */
#include "support/scratch.h"
#include "timing.h"

typedef struct {
    ak_jagged_product_args product;
    ak_jagged_softmax_args softmax;
    ak_jagged_map_args map;
} step; /* the one whose size is set */

typedef struct {
    step forward, backward[2];
} jagged_call;

typedef struct {
    const settings *s;
    double rows, blocks, lesser_blocks; /* the sums of n, n^2 and (n - 1)^2 */
    int64_t *sums[3];
} batch;

static batch new_batch(const settings *s) {
    const int32_t *offsets = ragged_offsets(s);
    batch b = {s};
    for (int kind = 0; kind < 3; kind++) {
        int64_t *sums = b.sums[kind] = scratch((s->samples + 1U) * sizeof *sums);
        for (int i = 0; i < s->samples; i++) {
            const int64_t n = offsets[i + 1] - offsets[i] - (kind == 2);
            sums[i + 1] = sums[i] + (kind ? n * n : n);
        }
    }
    b.rows = (double)b.sums[0][s->samples];
    b.blocks = (double)b.sums[1][s->samples];
    b.lesser_blocks = (double)b.sums[2][s->samples];
    return b;
}

/* The bytes that must move. */
static double work(const settings *s) {
    const batch b = new_batch(s);
    const double d = s->head_size, t = s->v_head_size, n = s->queries, samples = s->samples;
    const double bmm = b.rows * (d + t) + samples * d * t, block_bmm = 2 * b.rows * d + b.blocks;
    const double elements[15][2] = {
        [1] = {2 * (b.rows + samples)},
        [2] = {bmm, 2 * bmm},
        [3] = {bmm, 2 * bmm},
        [4] = {b.blocks + samples * n * n, 2 * b.blocks},
        [5] = {block_bmm, 2 * block_bmm},
        [6] = {block_bmm, 2 * block_bmm},
        [7] = {2 * b.rows * d, 3 * b.rows * d},
        [8] = {2 * b.blocks, 3 * b.blocks},
        [9] = {3 * b.rows * d, (b.rows + samples * n) * d},
        [13] = {b.lesser_blocks},
        [14] = {2 * b.blocks, 2 * b.blocks},
    };
    const double *own = elements[s->sll > 0 && s->sll < 15 ? s->sll : 0];
    return element_bytes(dtype_of(s->precision)) *
           ((s->pass != BACKWARD) * own[0] + (s->pass != FORWARD) * own[1]);
}

static ak_tensor new_values(const batch *b, int rank, const int64_t *shape) {
    return randomised(new_tensor(dtype_of(b->s->precision), rank, shape), 0, 1);
}

static ak_tensor new_offsets(const batch *b, int kind) {
    return filled_from(new_tensor(AK_I64, 1, (int64_t[]){b->s->samples + 1}), b->sums[kind]);
}

static ak_jagged new_dense(const batch *b, int rows, int columns) {
    return (ak_jagged){new_values(b, 3, (int64_t[]){b->s->samples, rows, columns})};
}

static ak_jagged new_rows(const batch *b, ak_tensor offsets, int columns) {
    return (ak_jagged){new_values(b, 2, (int64_t[]){(int64_t)b->rows, columns}), offsets};
}

static ak_jagged new_blocks(const batch *b, int kind) {
    return (ak_jagged){new_values(b, 1, &b->sums[kind][b->s->samples]),
                       .block_offsets = new_offsets(b, kind)};
}

static ak_jagged new_like(const batch *b, ak_jagged x) {
    x.values = new_values(b, x.values.rank, x.values.shape);
    return x;
}

static ak_jagged flipped(ak_jagged x) {
    x.transposed = !x.transposed;
    return x;
}

static step product_step(const settings *s, ak_jagged out, ak_jagged x, ak_jagged y) {
    if (out.transposed) return product_step(s, flipped(out), flipped(y), flipped(x));
    const ak_optional_int limit = AK_SET(s->outlier > s->queries ? s->outlier : s->queries);
    return (step){{sizeof(ak_jagged_product_args), out, x, y, limit, s->precision == TF32}};
}

static jagged_call product_call(const batch *b, ak_jagged out, ak_jagged x, ak_jagged y) {
    jagged_call call = {product_step(b->s, out, x, y)};
    if (b->s->pass == FORWARD) return call;
    call.backward[0] = product_step(b->s, new_like(b, x), out, flipped(y));
    call.backward[1] = product_step(b->s, new_like(b, y), flipped(x), out);
    return call;
}

static jagged_call softmax_call(const batch *b, ak_jagged x) {
    const ak_jagged y = new_like(b, x);
    jagged_call call = {{.softmax = {sizeof(ak_jagged_softmax_args), x, y.values}}};
    if (b->s->pass != FORWARD)
        call.backward[0].softmax = (ak_jagged_softmax_args){sizeof(ak_jagged_softmax_args), y,
                                                            new_like(b, x).values, x.values};
    return call;
}

static step map_step(ak_map map, ak_jagged out, ak_jagged x, ak_jagged y) {
    return (step){.map = {sizeof(ak_jagged_map_args), map, out, x, y}};
}

static jagged_call describe(const batch *b) {
    const int d = b->s->head_size, t = b->s->v_head_size, n = b->s->queries;
    const ak_tensor offsets = new_offsets(b, 0);
    const ak_jagged none = {0};
    ak_jagged x, y, z;
    switch (b->s->sll) {
    case 1:
        z = (ak_jagged){new_values(b, 2, (int64_t[]){(int64_t)b->rows + b->s->samples, 1}),
                        new_offsets(b, 0)};
        return (jagged_call){map_step(AK_PREPEND, z, new_dense(b, 1, 1), new_rows(b, offsets, 1))};
    case 2:
        return product_call(b, new_rows(b, offsets, t), new_rows(b, offsets, d),
                            new_dense(b, d, t));
    case 3:
        return product_call(b, new_dense(b, d, t), flipped(new_rows(b, offsets, d)),
                            new_rows(b, offsets, t));
    case 4:
        x = new_blocks(b, 1), z = new_dense(b, n, n);
        return (jagged_call){map_step(AK_ADD, z, x, none), {map_step(AK_ADD, x, z, none)}};
    case 5:
        return product_call(b, new_rows(b, offsets, d), new_blocks(b, 1), new_rows(b, offsets, d));
    case 6:
        return product_call(b, new_blocks(b, 1), new_rows(b, offsets, d),
                            flipped(new_rows(b, offsets, d)));
    case 7: return softmax_call(b, flipped(new_rows(b, offsets, d)));
    case 8: return softmax_call(b, b->s->transpose ? flipped(new_blocks(b, 1)) : new_blocks(b, 1));
    case 9:
        x = new_rows(b, offsets, d), y = new_dense(b, n, d), z = new_like(b, x);
        return (jagged_call){map_step(AK_ADD, z, x, y), {map_step(AK_ADD, y, z, none)}};
    case 13:
        x = new_rows(b, offsets, 1);
        x.values.shape[1] = n, x.values.strides[1] = 0;
        y = flipped(x), y.skip = 1;
        return (jagged_call){map_step(AK_SUBTRACT, new_blocks(b, 2), x, y)};
    case 14:
        x = new_blocks(b, 1), y = (ak_jagged){new_values(b, 2, (int64_t[]){n, n})};
        z = new_like(b, x);
        return (jagged_call){map_step(AK_MULTIPLY, z, x, y), {map_step(AK_MULTIPLY, x, z, y)}};
    default: return (jagged_call){map_step(AK_ADD, none, none, none)}; /* which is refused */
    }
}

static void *prepare(const settings *s) {
    jagged_call *call = scratch(sizeof *call);
    const size_t mark = scratch_mark();
    const batch b = new_batch(s);
    *call = describe(&b);
    scratch_release(mark);
    return call;
}

/* Runs the pass, or with `bytes` raises that to its workspace. */
static ak_status visit(const void *copy, pass one, const ak_context *context, size_t *bytes) {
    const jagged_call *call = copy;
    ak_status status = AK_OK;
    for (int i = 0; i < (one == FORWARD ? 1 : 2) && status == AK_OK; i++) {
        const step *s = one == FORWARD ? &call->forward : &call->backward[i];
        size_t needed = 0;
        if (s->product.size)
            status = bytes ? ak_jagged_product_workspace(&s->product, context, &needed)
                           : ak_jagged_product(&s->product, context);
        if (s->softmax.size)
            status = bytes ? ak_jagged_softmax_workspace(&s->softmax, context, &needed)
                           : ak_jagged_softmax(&s->softmax, context);
        if (s->map.size && !bytes) status = ak_jagged_map(&s->map, context);
        if (bytes && (i == 0 || needed > *bytes)) *bytes = needed;
    }
    return status;
}

static ak_status run(const void *copy, pass one, const ak_context *context) {
    return visit(copy, one, context, NULL);
}

const workload jagged_workload = {"jagged", "B", work, prepare, visit, run};
