/* From the description of a window case to its inputs, its calls and their verdict. */
#pragma once

#include "attention/fixture.h"

#define MOST_GRIDS 6

/* A size of 0 means the default, as in attention_case. */
typedef struct {
    int height, width, padded_height, padded_width;
} grid_size;

typedef struct {
    const char *name;
    grid_size grids[MOST_GRIDS]; /* just one is given by value, unless it is padded */
    int64_t window[2], dilation[2];
    ak_border border;
    int b;         /* as many as the grids, which repeat */
    int h, hk;     /* 2; h */
    int d, dv;     /* 64; d */
    int tail;      /* tokens after the largest grid */
    double spread; /* of the scores; 1 */
    value_kind values;
    ak_optional_float scale;
    layout layout;
    bool wide, no_lse, grad_lse;
} window_case;

typedef struct {
    const window_case *c;
    array grids;   /* (B, 1, 1, 2 or 4), or absent */
    fixture plain; /* the inputs, with NaN in the padding, and what they should give */
} window_fixture;

window_fixture new_window_fixture(const window_case *c, const test *t);

extern const operation window_forward, window_backward;

ak_window_attention_args stage_window(stage *s, const window_fixture *t);
ak_window_attention_backward_args stage_window_backward(stage *s, const window_fixture *t,
                                                        attention_results saved,
                                                        ak_window_attention_args *forward);

/* These also check that nothing else was written. */
attention_results read_window(stage *s, const ak_window_attention_args *args);
attention_results read_window_backward(stage *s, const ak_window_attention_backward_args *args);

/* Stage, call and read. The results are absent if the call failed. */
attention_results run_window(const window_fixture *t, const backend *on);
attention_results run_window_backward(const window_fixture *t, attention_results saved,
                                      const backend *on);

/* Forward and backward, on each back end. */
void expect_window_case(const window_case *c, const test *t);
