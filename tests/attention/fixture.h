/* From the description of a case to its inputs, its calls and their verdict. */
#pragma once

#include "attention/reference.h"
#include "attention/values.h"
#include "mask/fixture.h"
#include "support/accuracy.h"
#include "support/case.h"
#include "support/stage.h"

#define PACKED(...) .q_offsets = LIST(__VA_ARGS__), .k_offsets = LIST(__VA_ARGS__)
#define SELF(...) .q_offsets = LIST(__VA_ARGS__), .self = true
#define RAGGED(queries, keys)                                                                      \
    .q_offsets = RANDOM_LENGTHS(queries), .k_offsets = RANDOM_LENGTHS(keys)
#define WINDOW(before, after) .left = AK_SET(before), .right = AK_SET(after)
#define FEW_KEYS(all) .b = 8, .key_end = LIST(all, 1, 0, 17, 5, 33, 2, 9)
#define TABLE(axes) .bias = (axes), .by_distance = true
#define MASK(axes, kind, given_as) .mask = (axes), .structure = (kind), .form = (given_as)

typedef struct {
    const char *name;
    int b, h, hk; /* 1 or as the offsets say; 2; h */
    int lq, lk;   /* rows; the last offset if packed, and lk is lq by default */
    int d, dv;    /* 64; d */

    list q_offsets, k_offsets, key_begin, key_end, diagonal;
    bool self; /* keys have the very same offsets as queries */
    bool causal, top_left;
    ak_optional_int left, right, limit;

    /* Axes, as in support/stage.h. */
    const char *mask, *bias, *alibi;
    bool sinks;
    ak_optional_float scale, out_scale;
    float softcap, dropout;
    bool upper_triangle;
    bool by_distance; /* the bias is a table, with axes from "shc" */
    int grid_width;   /* of its tokens, if they are not in a line */

    /* Of the mask. The reference reads it densely, whatever its form. */
    mask_structure structure;
    mask_form form;
    int block[2];    /* 128 by 128 */
    bool counted;    /* its capacity comes from a counting call */
    int mask_margin; /* by how much it, or a table, is longer than a packed side's longest sample */

    bool wide;          /* int64 for integers, and fp32 for the bias, slopes and sinks */
    layout layout;      /* of every tensor */
    bool mixed_layouts; /* or of the first, with the next layout for each next one */
    bool fused;         /* q, k and v are slices of one projection, and so are their gradients */

    value_kind values;
    double
        finite_mask; /* the bias of the first keys and of some whole rows, or its dtype's least */
    void (*edit)(attention_inputs *in); /* changes the random inputs */

    bool no_lse, forward_only, grad_lse, deterministic;
    bool deterministic_forward; /* the forward struct's flag; the one above is the backward's */
    bool merged;                /* only a backward, whose out and lse include other keys */
    unsigned precisions;
} attention_case;

typedef struct {
    const attention_case *c;
    precision precision;
    attention_inputs in; /* NaN wherever it must not be read */
    attention_results exact, plain, terms;
    value_kind values;
    array storage; /* of a mask that the test has prepared; otherwise, staging prepares one */
} fixture;

#define EXPECTATION(t, name) ((expectation){(t).exact.name, (t).plain.name, (t).terms.name})

/* The first has no reference, so it serves only for calls. */
fixture draw_fixture(const attention_case *c, const test *t);
fixture new_fixture(const attention_case *c, const test *t);

/* A copy with other queries, keys and values, except in the rows that `kept` and `kept_keys` mark.
 * Each intruder would upset any row that it could reach. */
enum { INTRUDERS = 3 };
attention_inputs with_intruders(attention_inputs in, int intruder, array kept, array kept_keys,
                                precision p);

/* The mask, in the case's form. */
mask_source mask_source_of(const fixture *t);

extern const operation attention_forward, attention_backward;

/* The backward takes its out and lse from `saved`. To prepare a mask, they need a new stage. */
ak_attention_args stage_forward(stage *s, const fixture *t);
ak_attention_backward_args stage_backward(stage *s, const fixture *t, attention_results saved,
                                          ak_attention_args *forward);

/* These also check that nothing else was written. */
attention_results read_forward(stage *s, const ak_attention_args *args);
attention_results read_backward(stage *s, const ak_attention_backward_args *args);

/* Stage, call and read. The results are absent if the call failed. */
attention_results run_forward(const fixture *t, const backend *on);
attention_results run_backward(const fixture *t, attention_results saved, const backend *on);

/* Of the results that are present. */
void expect_right(const fixture *t, attention_results got);
void expect_same_results(attention_results got, attention_results want);
void expect_same_rows(attention_results got, attention_results want, array rows); /* forward */

/* In 16 bits, a row that gives one key all its weight has that key's value, bit for bit.
 * `weight_squares` is the sum of the squares of each row's weights. */
void expect_one_hot_exact(array out, array exact, array weight_squares, precision p);

/* Forward and backward, on each back end. */
void expect_case(const attention_case *c, const test *t);
test test_of_case(attention_case c);
