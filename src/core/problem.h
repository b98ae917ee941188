/* An attention call after its checks: all that a back end needs, in a form a kernel can take. */
#pragma once

#include "core/divisor.h"
#include "core/view.h"

/* Wider than any distance between a query and a key. */
#define NO_WINDOW ((int64_t)1 << 40)

/* The queries' or the keys' rows. */
typedef struct {
    integers offsets; /* present if the samples are packed */
    int rows;         /* of each sample, or of all together if packed */
    int limit;        /* a packed sample ends here, whatever its offsets say; at most `rows` */
    int max_length;   /* of a sample: the limit, or less if a mask or bias ends sooner */
} side;

/* Where a cache keeps its keys: see cache.h. If all is 0, key j of sample b is row j of b. */
typedef struct {
    integers table;       /* each sample's first page; optional */
    int64_t entry_stride; /* to the sample's next page */
    divisor page_size;    /* 0 if a sample has one page */
    int pages;
    divisor ring;           /* the slots after which positions wrap, or 0 */
    int64_t k_chunk_stride; /* from 16 bytes of a key to the next 16, or 0 if k's columns say */
} key_map;

typedef struct {
    view q, k, v, out;
    view lse; /* optional in the forward; one column */

    /* A GPU may keep lse as the two lse_terms of score.h, with log_sum in `lse`: for the partials
     * of split-KV, and in a backward. There the flags say whether any row_max is not 0. */
    view row_max;
    uint8_t *row_max_flags;

    int samples, heads, kv_heads;
    int group; /* query heads for each key head */
    int head_size, v_head_size;

    /* Where the sequences are: see sequence.h. */
    side queries, keys;
    integers key_begin, key_end, diagonal;
    bool top_left;
    int64_t window_left, window_right; /* causality is window_right = 0 */
    key_map cache;

    /* How scores become weights: see score.h and dropout.h. */
    view mask, bias;     /* a row for each query and a column for each key of the sample */
    view bias_fragments; /* a copy that a GPU may make: see cuda/attention/tile_bias.h */
    view alibi, sinks;   /* one row and column */
    float scale, softcap;
    const int64_t *dropout_seed; /* NULL without dropout */
    uint32_t drop_below;
    float keep_scale; /* 1 / (1 - dropout), or 0 if all is dropped */
    bool upper_triangle;

    /* Kernels differentiate the output without its scale, and apply these as they store. */
    float out_scale;
    float value_scale;   /* out_scale * keep_scale, for out and grad_v */
    float product_scale; /* out_scale * scale, for grad_q and grad_k */

    bool allow_tf32;
    bool deterministic; /* no choice that changes a sample's bits may depend on its batch */
} attention_problem;

typedef struct {
    view out, lse; /* incoming; lse is optional */
    view q, k, v;
    view bias, sinks; /* optional */

    /* The bias's own shape. An axis of size 1 is summed over. */
    int bias_samples, bias_heads, bias_rows, bias_columns;

    bool deterministic;
} attention_gradients;

INLINE bool has_rare_options(const attention_problem *p) {
    return has(&p->mask) || has(&p->alibi) || p->softcap != 0 || p->upper_triangle;
}

/* False if a weight is just e^(scale * q.k - lse), with the largest product the largest score. The
 * bounds on the scale keep kernels that fold it into the exponent away from 0 * inf. */
INLINE bool has_score_mods(const attention_problem *p) {
    return has_rare_options(p) || has(&p->bias) || p->dropout_seed ||
           !(p->scale > 0x1p-20F && p->scale < 0x1p20F);
}
