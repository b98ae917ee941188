#include "attention/reference.h"

#include "core/dropout.h" /* the mask is a definition; dropout.c tests its statistics */
#include "support/scratch.h"

static int integer(array list, int index, int otherwise) {
    return list.data ? (int)*at(&list, index, 0, 0, 0) : otherwise;
}

static interval rows_of_sample(array tokens, array offsets, ak_optional_int limit, int sample) {
    interval rows = {integer(offsets, sample, 0), integer(offsets, sample + 1, tokens.shape[ROWS])};
    if (offsets.data && limit.set && rows.end - rows.begin > limit.value)
        rows.end = rows.begin + (int)limit.value;
    return rows;
}

interval query_rows(const attention_inputs *in, int sample) {
    return rows_of_sample(in->q, in->q_offsets, in->length_limit, sample);
}

interval key_rows(const attention_inputs *in, int sample) {
    return rows_of_sample(in->k, in->k_offsets, in->length_limit, sample);
}

interval keys_in_use(const attention_inputs *in, int sample) {
    const interval rows = key_rows(in, sample);
    return (interval){integer(in->key_begin, sample, 0),
                      integer(in->key_end, sample, rows.end - rows.begin)};
}

int table_entry(const attention_inputs *in, int query, int key) {
    const int width = in->bias_grid_width;
    if (width) {
        const int dy = key / width - query / width, dx = key % width - query % width;
        return (dy + in->q.shape[ROWS] / width - 1) * (2 * width - 1) + dx + width - 1;
    }
    const int both_lengths = in->bias.shape[COLUMNS] + 1;
    const int lq = !in->q_offsets.data  ? in->q.shape[ROWS]
                   : in->k_offsets.data ? both_lengths / 2
                                        : both_lengths - in->k.shape[ROWS];
    return key - query + lq - 1;
}

/* One head of one sample. Its matrices have a column for each key in use. */
typedef struct {
    const attention_inputs *in;
    precision p, of_scores;
    int sample, head, kv_head;
    interval queries, keys; /* rows of q and k */
    int first_key, diagonal;
    array q, k, v;
    array products; /* scaled and capped */
    array weights;  /* before dropout */
    array dropped;  /* after it */
    array out, lse;
    array sink_weights, other_weights; /* of each row's sink, and of the keys to merge with */
} head;

static array of_queries(const head *h, array a) {
    return slice(matrix_of(a, h->sample, h->head), ROWS, h->queries.begin, h->queries.end);
}

static array of_keys(const head *h, array a) {
    return slice(matrix_of(a, h->sample, h->kv_head), ROWS, h->keys.begin, h->keys.end);
}

/* `a` is the bias, or shaped like it. */
static double *of_pair(const head *h, const array *a, int query, int key) {
    return h->in->bias_by_distance ? at(a, h->sample, h->head, 0, table_entry(h->in, query, key))
                                   : at(a, h->sample, h->head, query, key);
}

static void add_to_pairs(const head *h, array sum, array terms) {
    FOR_EACH_CELL(terms, i, j) * of_pair(h, &sum, i, h->first_key + j) += *cell(&terms, i, j);
}

static double of_head(const head *h, array a, double otherwise) {
    return a.data ? *at(&a, h->sample, h->head, 0, 0) : otherwise;
}

static head find_head(const attention_inputs *in, precision p, int sample, int index) {
    const interval rows = key_rows(in, sample), used = keys_in_use(in, sample);
    head h = {.in = in, .p = p, .sample = sample, .head = index, .first_key = used.begin};
    h.of_scores = in->fp32_scores && (p == FP16 || p == BF16) ? FP32 : p;
    h.kv_head = index / (in->q.shape[HEADS] / in->k.shape[HEADS]);
    h.queries = query_rows(in, sample);
    h.keys = (interval){rows.begin + used.begin, rows.begin + used.end};
    h.q = of_queries(&h, in->q);
    h.k = of_keys(&h, in->k);
    h.v = of_keys(&h, in->v);
    const int aligned = in->top_left ? 0 : rows.end - rows.begin - h.q.shape[ROWS];
    h.diagonal = integer(in->diagonal, sample, aligned);
    return h;
}

/* Scores are float32 by contract, so a finite mask of this size swallows the product, and leaves a
 * row that is wholly under it uniform. */
#define SWALLOWING_BIAS 0x1p28

static double with_bias(const head *h, double score, double bias) {
    const bool swallows = h->of_scores == FP64 && fabs(bias) >= SWALLOWING_BIAS;
    return rounded(score + bias, swallows ? FP32 : h->of_scores);
}

static double score(const head *h, int query, int column) {
    const attention_inputs *in = h->in;
    const int key = h->first_key + column;
    const int64_t ahead = (int64_t)key - query - h->diagonal;
    if ((in->causal && ahead > 0) || (in->window_left.set && -ahead > in->window_left.value) ||
        (in->window_right.set && ahead > in->window_right.value) ||
        (in->mask.data && !*at(&in->mask, h->sample, h->head, query, key)))
        return -INFINITY;
    double s = *cell(&h->products, query, column);
    if (in->bias.data) s = with_bias(h, s, *of_pair(h, &in->bias, query, key));
    if (in->alibi_slopes.data)
        s = rounded(s - of_head(h, in->alibi_slopes, 0) * fabs((double)ahead), h->of_scores);
    return s;
}

/* Fills in one row of weights, and its lse. */
static void softmax(const head *h, int query, double other_lse) {
    const int keys = h->k.shape[ROWS];
    const double sink = of_head(h, h->in->sinks, -INFINITY);
    double *row = cell(&h->weights, query, 0), top = fmax(sink, other_lse);
    for (int j = 0; j < keys; j++) {
        row[j] = score(h, query, j);
        if (row[j] > top || isnan(row[j])) top = row[j];
    }
    if (top == -INFINITY) top = 0;
    double sum = exp(sink - top) + exp(other_lse - top);
    for (int j = 0; j < keys; j++) sum += row[j] = row[j] == -INFINITY ? 0 : exp(row[j] - top);
    for (int j = 0; j < keys && sum != 0; j++) row[j] = rounded(row[j] / sum, h->p);
    *cell(&h->lse, query, 0) = rounded(top + log(sum), h->p == FP64 ? FP64 : FP32);
    if (sink != -INFINITY) *cell(&h->sink_weights, query, 0) = exp(sink - top) / sum;
    if (other_lse != -INFINITY) *cell(&h->other_weights, query, 0) = exp(other_lse - top) / sum;
}

static array with_dropout(const head *h, array pairs) {
    const double rate = h->in->dropout;
    if (rate == 0) return pairs;
    const dropout_stream stream =
        dropout_stream_of((int64_t)*h->in->dropout_seed.data, h->sample, h->head);
    const array result = zeros_like(pairs);
    if (rate == 1) return result;
    FOR_EACH_CELL(pairs, i, j) {
        if (dropout_keeps(dropout_stream_at(stream, i, h->first_key + j),
                          (uint32_t)(rate * 0x1p32)))
            *cell(&result, i, j) = *cell(&pairs, i, j) / (1 - rate);
    }
    return result;
}

/* All that multiplies a weight after the softmax. */
static array after_softmax(const head *h, array pairs) {
    const array result = copy_of(with_dropout(h, pairs));
    FOR_EACH_CELL(result, i, j) {
        const bool dropped = h->in->upper_triangle && h->first_key + j < i + h->diagonal;
        *cell(&result, i, j) = dropped ? 0 : *cell(&result, i, j) * h->in->out_scale;
    }
    return result;
}

static void forward(head *h, const attention_results *results) {
    const attention_inputs *in = h->in;
    const array other_out = of_queries(h, in->other_out), other_lse = of_queries(h, in->other_lse);
    h->products = product(h->q, transposed(h->k), h->of_scores);
    FOR_EACH_CELL(h->products, i, j) {
        double *s = cell(&h->products, i, j);
        const precision p = h->of_scores;
        *s = rounded(*s * in->scale, p);
        if (in->softcap)
            *s = rounded(in->softcap * rounded(tanh(rounded(*s / in->softcap, p)), p), p);
    }
    h->weights = zeros_like(h->products);
    h->lse = of_queries(h, results->lse);
    h->sink_weights = zeros_like(h->lse);
    h->other_weights = zeros_like(h->lse);
    for (int i = 0; i < h->q.shape[ROWS]; i++)
        softmax(h, i, other_lse.data ? *cell(&other_lse, i, 0) : -INFINITY);
    h->dropped = after_softmax(h, h->weights);
    h->out = of_queries(h, results->out);
    accumulate(h->out, product(h->dropped, h->v, h->p));
    if (!other_out.data) return;
    FOR_EACH_CELL(h->out, i, c) {
        *cell(&h->out, i, c) += *cell(&h->other_weights, i, 0) * *cell(&other_out, i, c);
    }
}

/* A score's gradient is weight * (grad_weight - delta), with one delta for each row. */
static array deltas(const head *h, array grad_weights) {
    const attention_inputs *in = h->in;
    const array delta = zeros_like(h->lse), grad_out = of_queries(h, in->grad_out);
    const array other_out = of_queries(h, in->other_out);
    const array grad_lse = of_queries(h, in->grad_lse);
    FOR_EACH_CELL(grad_weights, i, j) {
        *cell(&delta, i, 0) += *cell(&h->weights, i, j) * *cell(&grad_weights, i, j);
    }
    if (other_out.data) FOR_EACH_CELL(other_out, i, c) {
            *cell(&delta, i, 0) +=
                *cell(&h->other_weights, i, 0) * *cell(&other_out, i, c) * *cell(&grad_out, i, c);
        }
    if (grad_lse.data) FOR_EACH_CELL(delta, i, c) * cell(&delta, i, c) -= *cell(&grad_lse, i, c);
    return delta;
}

/* Returns the deltas. */
static array backward(const head *h, const attention_results *results) {
    const attention_inputs *in = h->in;
    const array grad_out = of_queries(h, in->grad_out);
    const array grads = after_softmax(h, product(grad_out, transposed(h->v), h->p));
    const array delta = deltas(h, grads);
    FOR_EACH_CELL(grads, i, j) {
        double *grad = cell(&grads, i, j);
        *grad = rounded(*cell(&h->weights, i, j) * (*grad - *cell(&delta, i, 0)), h->p);
    }
    if (in->bias.data) add_to_pairs(h, results->grad_bias, grads);
    if (in->sinks.data) FOR_EACH_CELL(delta, i, c) {
            *at(&results->grad_sinks, 0, h->head, 0, 0) -=
                rounded(*cell(&h->sink_weights, i, 0) * *cell(&delta, i, c), h->p);
        }
    FOR_EACH_CELL(grads, i, j) {
        const double tanh_x = in->softcap ? *cell(&h->products, i, j) / in->softcap : 0;
        *cell(&grads, i, j) =
            rounded(*cell(&grads, i, j) * (1 - tanh_x * tanh_x) * in->scale, h->p);
    }
    accumulate(of_queries(h, results->grad_q), product(grads, h->k, h->p));
    accumulate(of_keys(h, results->grad_k), product(transposed(grads), h->q, h->p));
    accumulate(of_keys(h, results->grad_v), product(transposed(h->dropped), grad_out, h->p));
    return delta;
}

/* ---- The same sums over their terms' squares ---- */

static double square(double x) { return x * x; }

static void forward_terms(const head *h, const attention_results *terms) {
    const array lse = of_queries(h, terms->lse);
    accumulate(of_queries(h, terms->out), product(squared(h->dropped), squared(h->v), FP64));
    accumulate(lse, squared(h->weights));
    accumulate(lse, squared(h->sink_weights));
}

static void backward_terms(const head *h, array delta, const attention_results *terms) {
    const array grad_out = squared(of_queries(h, h->in->grad_out)), dropped = squared(h->dropped);
    const array grads = product(grad_out, transposed(squared(h->v)), FP64);
    delta = squared(delta);
    FOR_EACH_CELL(grad_out, i, c) {
        *cell(&delta, i, 0) += *cell(&grad_out, i, c) * square(*cell(&h->out, i, c));
    }
    FOR_EACH_CELL(grads, i, j) {
        *cell(&grads, i, j) = *cell(&dropped, i, j) * *cell(&grads, i, j) +
                              square(*cell(&h->weights, i, j)) * *cell(&delta, i, 0);
    }
    if (h->in->bias.data) add_to_pairs(h, terms->grad_bias, grads);
    for (int i = 0; i < h->q.shape[ROWS] && h->in->sinks.data; i++)
        *at(&terms->grad_sinks, 0, h->head, 0, 0) +=
            square(*cell(&h->sink_weights, i, 0)) * *cell(&delta, i, 0);
    FOR_EACH_CELL(grads, i, j) * cell(&grads, i, j) *= square(h->in->scale);
    accumulate(of_queries(h, terms->grad_q), product(grads, squared(h->k), FP64));
    accumulate(of_keys(h, terms->grad_k), product(transposed(grads), squared(h->q), FP64));
    accumulate(of_keys(h, terms->grad_v), product(transposed(dropped), grad_out, FP64));
}

static attention_results new_results(const attention_inputs *in) {
    const int *q = in->q.shape;
    attention_results r = {.out = zeros(q[SAMPLES], q[HEADS], q[ROWS], in->v.shape[COLUMNS]),
                           .lse = zeros(q[SAMPLES], q[HEADS], q[ROWS], 1)};
    if (!in->grad_out.data) return r;
    r.grad_q = zeros_like(in->q);
    r.grad_k = zeros_like(in->k);
    r.grad_v = zeros_like(in->v);
    r.grad_bias = zeros_like(in->bias);
    r.grad_sinks = zeros_like(in->sinks);
    return r;
}

attention_results reference_attention(const attention_inputs *in, precision p,
                                      attention_results *terms) {
    const attention_results r = new_results(in);
    fill(r.lse, -INFINITY);
    if (terms) *terms = new_results(in);
    for (int sample = 0; sample < in->samples; sample++)
        for (int index = 0; index < in->q.shape[HEADS]; index++) {
            const size_t mark = scratch_mark();
            head h = find_head(in, p, sample, index);
            forward(&h, &r);
            if (terms) forward_terms(&h, terms);
            if (in->grad_out.data) {
                const array delta = backward(&h, &r);
                if (terms) backward_terms(&h, delta, terms);
            }
            scratch_release(mark);
        }
    const array stored[] = {r.out, r.grad_k, r.grad_v, r.grad_bias, r.grad_sinks};
    for (int i = 0; i < COUNT_OF(stored); i++) round_array(stored[i], p);
    return r;
}
