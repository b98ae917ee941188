/* An attention call after its checks: all that a back end needs, in a form a kernel can take. */
#pragma once

#include "core/bias_table.h"
#include "core/cache_scales.h"
#include "core/mask.h"
#include "core/view.h"

/* Wider than any distance between a query and a key. */
#define NO_WINDOW ((int64_t)1 << 40)

/* The queries' or the keys' rows. */
typedef struct {
    integers offsets; /* present if varlen: the samples lie end to end */
    int rows;         /* of each sample, or of all together if varlen */
    int limit;        /* a varlen sample ends here, whatever its offsets say; at most `rows` */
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
    cache_scales scales;    /* of an 8-bit cache */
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
    view bias_fragments; /* a copy that a GPU may make: see cuda/lib/bias_fragment.h */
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
    bool tf32_ties_to_even; /* in a backward: its forward rounded so, and not away from zero */
    bool deterministic;     /* no choice that changes a sample's bits may depend on its batch */

    prepared_mask prepared; /* in place of `mask` */

    bool bias_by_distance; /* see bias_table.h */
    divisor bias_grid;     /* its width, or zeroed */

    integers mask_holes; /* optional: 0 if a padding mask hides none of a sample's keys in use */
} attention_problem;

INLINE bool has_prepared_mask(const attention_problem *p) {
    return PREPARED_MASKS && p->prepared.cells;
}

typedef struct {
    view out, lse; /* incoming; lse is optional */
    view q, k, v;
    view bias, sinks; /* optional */

    /* The bias's own shape. An axis of size 1 is summed over. By distance, `bias` is the table as
     * one row, and these are the rows and columns that it stands for. */
    int bias_samples, bias_heads, bias_rows, bias_columns;

    bool deterministic;
} attention_gradients;

/* ---- Features ----
 *
 * A feature is anything beyond plain attention that a kernel must know about to give the right
 * result. Kernels list those that they take, so a new one is refused until some kernel lists it.
 * Each line has the constant, its name in a message, and whether problem `p` has it. */

/* Score mods that kernels test for with one branch. A new score option goes here. */
#define RARE_OPTION_LIST(X)                                                                        \
    X(FEATURE_MASK, "a mask", has(&p->mask))                                                       \
    X(FEATURE_ALIBI, "ALiBi", has(&p->alibi))                                                      \
    X(FEATURE_SOFTCAP, "a softcap", p->softcap != 0)                                               \
    X(FEATURE_UPPER_TRIANGLE, "upper_triangle", p->upper_triangle)

/* The bounds on the scale keep kernels that fold it into the exponent away from 0 * inf. */
#define OTHER_SCORE_MOD_LIST(X)                                                                    \
    X(FEATURE_BIAS, "a bias", has(&p->bias))                                                       \
    X(FEATURE_BIAS_GRID, "bias_grid_width", p->bias_grid.value)                                    \
    X(FEATURE_DROPOUT, "dropout", p->dropout_seed)                                                 \
    X(FEATURE_UNUSUAL_SCALE, "a scale outside 2^-20 to 2^20",                                      \
      !(p->scale > 0x1p-20F && p->scale < 0x1p20F))

#define FEATURE_LIST(X)                                                                            \
    RARE_OPTION_LIST(X)                                                                            \
    OTHER_SCORE_MOD_LIST(X)                                                                        \
    X(FEATURE_PREPARED_MASK, "a prepared mask", has_prepared_mask(p))                              \
    X(FEATURE_SINKS, "sinks", has(&p->sinks))                                                      \
    X(FEATURE_OUT_SCALE, "out_scale", p->out_scale != 1)                                           \
    X(FEATURE_VARLEN_Q, "q_offsets", p->queries.offsets.data)                                      \
    X(FEATURE_VARLEN_K, "k_offsets", p->keys.offsets.data)                                         \
    X(FEATURE_WINDOW, "causality or a window",                                                     \
      p->window_left < NO_WINDOW || p->window_right < NO_WINDOW)                                   \
    X(FEATURE_DIAGONAL, "a diagonal or top-left alignment", p->diagonal.data || p->top_left)       \
    X(FEATURE_KEY_BEGIN, "key_begin", p->key_begin.data)                                           \
    X(FEATURE_KEY_END, "key_end", p->key_end.data)                                                 \
    X(FEATURE_PAGED, "a page table", p->cache.table.data)                                          \
    X(FEATURE_RING, "a ring cache", p->cache.ring.value)                                           \
    X(FEATURE_CHUNKED_K, "a cache of chunked keys", p->cache.k_chunk_stride)                       \
    X(FEATURE_DETERMINISTIC, "deterministic", p->deterministic)                                    \
    X(FEATURE_8_BIT, "an 8-bit cache", is_8_bit(p->k.dtype))                                       \
    /* Only a decode step knows of these, and adds them. */                                        \
    X(FEATURE_HEAD_SUBSET, "a subset of the heads", false)                                         \
    X(FEATURE_RAGGED_STEP, "q_offsets", false)                                                     \
    X(FEATURE_SLOTS, "slots or lengths_include_new", false)                                        \
    X(FEATURE_QV, "qv", false)                                                                     \
    X(FEATURE_KEY_SLOTS, "key_slots", false)                                                       \
    X(FEATURE_TREE, "tree_mask", false)                                                            \
    X(FEATURE_ATTENTION_CHUNK, "attention_chunk", false)                                           \
    X(FEATURE_UNALIGNED_CACHE, "a cache in a layout that needs repacking", false)                  \
    X(FEATURE_ANY_CAPACITY, "results that do not depend on the cache's capacity", false)

#define FEATURE_INDEX(constant, name, test) constant##_INDEX,
#define FEATURE_BIT(constant, name, test) constant = 1 << constant##_INDEX,
#define ADD_FEATURE(constant, name, test) | ((test) ? constant : 0)
#define OR_FEATURE(constant, name, test) || (test)

enum { FEATURE_LIST(FEATURE_INDEX) };
enum { FEATURE_LIST(FEATURE_BIT) };
/* An enum has room for 31 bits, and every kernel takes both of these or neither. */
enum { FEATURE_NEW_IN_LENGTHS = FEATURE_SLOTS };
typedef unsigned feature_set;

INLINE feature_set features_of(const attention_problem *p) { return 0 FEATURE_LIST(ADD_FEATURE); }

INLINE bool has_rare_options(const attention_problem *p) {
    return false RARE_OPTION_LIST(OR_FEATURE);
}

/* False if a weight is just e^(scale * q.k - lse), with the largest product the largest score. */
INLINE bool has_score_mods(const attention_problem *p) {
    return has_rare_options(p) OTHER_SCORE_MOD_LIST(OR_FEATURE);
}

/* The name of the first feature of a set that is not empty. */
static inline const char *feature_name(feature_set features) {
#define FEATURE_NAME(constant, name, test) name,
    static const char *const names[] = {FEATURE_LIST(FEATURE_NAME)};
    return names[__builtin_ctz(features)];
}
