/* From the description of a decode case to its inputs, its calls and their verdict. The reference
 * rotates in float64, keeps its own copy of the cache, and attends to all tokens at once. */
#pragma once

#include "attention/fixture.h"
#include "decode/storage.h"

typedef enum { FROM_BASE, BY_POSITION, BY_TOKEN } rotary_source;

typedef struct decode_fixture decode_fixture;

typedef struct {
    const char *name;
    int b, h, hk; /* as many as the lengths; 2; h */
    int lq, ln;   /* 1; lq */
    int d, dv;    /* 64; d */
    int steps;    /* calls, each with the next tokens; 1. More need causality, and lq = ln. */

    list lengths; /* or as many random ones as there are samples */
    bool host_length;
    int slots; /* of a sample */
    int page_size;
    bool indexed; /* a page for each sample, in another order */
    bool ring, packed_k;
    list key_begin;
    ak_dtype cache; /* if it is 8-bit */
    scale_kind k_scales, v_scales;

    int rotary; /* R */
    rotary_source source;
    bool interleaved, same_queries;
    list rotary_start;

    bool causal;
    ak_optional_int left, right;
    bool alibi, sinks;
    float softcap;
    list heads;
    bool no_heads, deterministic;

    bool wide;                       /* int64 for integers, and fp32 for tables, slopes and sinks */
    layout layout, cache_layout;     /* of the other tensors; of the caches */
    value_kind values;               /* not with rotation, which would blur them */
    void (*edit)(decode_fixture *t); /* changes the random inputs */
    void (*mutate)(
        decode_fixture *t); /* makes sample 1 faulty, once the others' results are known */
    const char *fault;      /* words of the message */
    unsigned precisions;
} decode_case;

struct decode_fixture {
    decode_case c; /* with its defaults filled in */
    precision precision;
    array q, k, v;      /* of all steps */
    array old_k, old_v; /* each sample's last tokens, from row 0 on */
    array lengths, page_table, key_begin, rotary_start, cos, sin, heads, slopes, sinks;
    array k_cache, v_cache;          /* NaN where unused */
    cache_format k_format, v_format; /* the arrays here hold values from before an 8-bit rounding */
    expectation out, lse, k_after;
    array v_after;
};

typedef struct {
    array out, lse, k_cache, v_cache;
    array k_scales, v_scales; /* if there is one for each slot */
} decode_results;

decode_fixture new_decode_fixture(const decode_case *c, const test *t);

/* `args` holds the tokens of all steps, and the operation makes one call for each. */
typedef struct {
    ak_decode_args args;
    int steps;
    ak_tensor k_rows; /* k_cache with four axes */
} decode_calls;

extern const operation decode_steps;

decode_calls stage_decode(stage *s, const decode_fixture *t);

/* This also checks that nothing else was written. */
decode_results read_decode(stage *s, const decode_fixture *t, const decode_calls *calls);

/* Stage, call and read. The results are absent if the call failed. */
decode_results run_decode(const decode_fixture *t, const backend *on);

void expect_decoded(const decode_fixture *t, decode_results got);
