/* A jagged call built from a short description, with its results by definition. */
#pragma once

#include "support/accuracy.h"
#include "support/stage.h"

/* Extents that vary by sample: its length, its second length, and its length less one. */
enum { N = -1, M = -2, LESS = -3 };

/* Dense if both extents are fixed, rows if the columns are, and blocks otherwise. */
typedef struct {
    int rows, columns;
    bool transposed;
    bool sides;    /* blocks come with the offsets of their height and width */
    bool clipped;  /* blocks hold only their windows */
    bool shared;   /* one dense matrix for all samples */
    bool repeated; /* the columns have stride 0 */
    int skip;
    ak_dtype dtype; /* if not the test's */
} form;

typedef enum { PRODUCT, SOFTMAX, MAP } primitive;

typedef struct {
    const char *name;
    primitive primitive;
    form out, a, b; /* a softmax has only a; with b it is the backward */
    ak_map map;
    double fill;

    int samples, longest; /* lengths are random, and a quarter are 0 */
    int outlier;          /* the length of sample 1 */
    int max_length;       /* 0 is none */
    int spare;            /* rows or elements before the first sample and after the last */
    bool narrow_offsets;
    bool one_list; /* operands with the same rows have one tensor of offsets, and not a copy each */
    double spread; /* of a's values; 0 is 1 */
    bool special;  /* a has some NaN and -inf */
    layout layout;
} jagged_case;

typedef struct {
    form form;
    array values, offsets, column_offsets, block_offsets;
} operand;

typedef struct {
    const jagged_case *c;
    precision precision;
    operand out, a, b;
    expectation want;
} jagged_fixture;

jagged_fixture new_jagged_fixture(const jagged_case *c, precision p);

typedef struct {
    operation op;
    union {
        ak_jagged_product_args product;
        ak_jagged_softmax_args softmax;
        ak_jagged_map_args map;
    } args;
    ak_jagged out;
} jagged_call;

jagged_call stage_jagged(stage *s, const jagged_fixture *t);
array read_jagged(stage *s, ak_tensor values);

/* Runs the call, and checks all that it wrote. Returns the values of out. */
array expect_jagged(const jagged_fixture *t, const backend *on);
