/* Attention and its gradients, straight from the definition in attnkit.h. */
#pragma once

#include "support/array.h"

/* ak_attention_args and its gradients, as arrays. A packed side has one sample. Lists of integers
 * lie along SAMPLES. */
typedef struct {
    int samples;
    array q, k, v;
    array q_offsets, k_offsets, key_begin, key_end, diagonal;
    bool causal, top_left;
    ak_optional_int window_left, window_right, length_limit;
    array mask, bias, alibi_slopes, sinks;
    double scale, softcap, dropout, out_scale;
    bool upper_triangle;
    bool bias_by_distance; /* the bias is then one row */
    int bias_grid_width;
    array dropout_seed;
    bool fp32_scores; /* even in plain attention, whose errors would otherwise hide any other */

    array other_out, other_lse; /* attention over other keys, to be merged with */
    array grad_out, grad_lse;   /* without grad_out, there is no backward */
} attention_inputs;

typedef struct {
    array out, lse, grad_q, grad_k, grad_v, grad_bias, grad_sinks;
} attention_results;

typedef struct {
    int begin, end;
} interval;

/* A sample's rows of q, its rows of k, and which of those keys are in use, counting from 0. */
interval query_rows(const attention_inputs *in, int sample);
interval key_rows(const attention_inputs *in, int sample);
interval keys_in_use(const attention_inputs *in, int sample);

/* The entry of a table by distance that a pair uses. */
int table_entry(const attention_inputs *in, int query, int key);

/* Each step is rounded to the precision, so any but FP64 gives "plain attention". `terms`, if not
 * NULL, receives what support/accuracy.h needs. */
attention_results reference_attention(const attention_inputs *in, precision p,
                                      attention_results *terms);
