/* Times an operation through the C interface.
 *
 * On a GPU, a graph of at least 1 ms rotates through more copies of the tensors than the L2 cache
 * holds. On either device the result is the median of seven runs. */
#pragma once

#include "support/number.h"

typedef enum { FORWARD, BACKWARD, BOTH } pass;

typedef struct {
    ak_device device;
    precision precision;
    pass pass;
    int samples, queries, keys, heads, kv_heads, head_size, v_head_size;

    bool causal, limit, triangle, heads_first, mask, bias, alibi, sinks, deterministic;
    int left, right; /* negative is unbounded */
    int ragged;      /* packs lengths of 1 + floor(queries * u^ragged), for uniform u */
    int outlier;     /* the length of one packed sample */
    int sll;         /* which jagged operator */
    bool transpose;  /* of its softmax */
    int parts;       /* of a merge */
    float spread;    /* the scores' standard deviation */
    float softcap, dropout;

    int page_size, capacity; /* of a cache; 0 for no pages, and for no more slots than keys */
    bool packed_k;
    ak_dtype cache;    /* if it is 8-bit */
    bool token_scales; /* in place of one scale for each cache */

    int radius, dilation; /* of a 2D window */
    bool shift;
} settings;

extern const settings default_settings;

typedef struct {
    const char *name;
    const char *unit; /* of useful work: "FLOP" or "B" */
    double (*work)(const settings *s);
    void *(*prepare)(const settings *s); /* one copy of the arguments, with its own tensors */
    ak_status (*measure)(const void *copy, pass one, const ak_context *context, size_t *bytes);
    ak_status (*run)(const void *copy, pass one, const ak_context *context);
} workload;

extern const workload attention_workload, decode_workload, jagged_workload, merge_workload,
    window_workload;

/* For `prepare`. Random tensors repeat a block of normal values, one block for each `stream`. */
ak_tensor new_tensor(ak_dtype dtype, int rank, const int64_t *shape);
ak_tensor randomised(ak_tensor t, int stream, double deviation);
ak_tensor filled_from(ak_tensor t, const void *values);

/* For operations with q, k and v. A pair is a query and a key that it sees, in all heads. */
ak_tensor new_tokens(const settings *s, int64_t rows, int64_t heads, int64_t columns);
double flops_per_pair(const settings *s);

/* In scratch memory, and the same at every call. */
int32_t *ragged_offsets(const settings *s);

/* Prints the kernel, the time and the rate, with no newline, or else the library's error. */
bool report_time(const workload *w, const settings *s);
