/* From the description of a decode case to its inputs, its calls and their verdict. */
#pragma once

#include "attention/fixture.h"
#include "decode/storage.h"

typedef enum { FROM_BASE, BY_POSITION, BY_TOKEN } rotary_source;

/* Where new tokens go. Of STRAY_SLOTS, half name a spare page or none; a ring cannot have them. */
typedef enum { BY_TABLE, TABLE_SLOTS, STRAY_SLOTS } write_kind;

typedef enum { NO_TREE, DRAFT_TREE, RANDOM_BITS } tree_kind;

enum { PADDING = -99 }; /* under include_new, the length of a sample that is passed as 0 */

/* A call before the case's own, with the same schedule_key. Its results are wrong for the case. */
typedef enum { NO_LAYER, OTHER_SCALE, OTHER_WINDOW } earlier_layer;

/* DeepSeek's: one key head, with 512 latent columns and then 64 rotary ones. */
#define LATENT_ROWS .hk = 1, .d = 64, .dv = 512, .latent = true, .joined = true

typedef struct decode_fixture decode_fixture;

typedef struct {
    const char *name;
    int b, h, hk; /* as many as the lengths; 2; h */
    int lq, ln;   /* 1; lq */
    int d, dv;    /* 64; d */
    int steps;    /* calls, each with the next tokens; 1. More need causality, and lq = ln. */

    /* A ragged batch has one step, and its lq and ln become the numbers of packed rows. */
    list queries, new_keys; /* of each sample; the latter only for k_offsets */
    int rows_before, rows_after, max_queries;

    list lengths; /* before the call; or as many random ones as there are samples */
    bool host_length, include_new;
    int slots; /* of a sample */
    int page_size;
    int pages;                /* of the cache; just enough */
    list shared, shared_with; /* a sample's first keys are in the pages of an earlier sample; 0 */
    int common; /* or all begin with this many of sample 0's keys, which `lengths` leaves out */
    write_kind writes;
    bool indexed; /* a page for each sample, in another order */
    bool ring, packed_k;
    list key_begin;
    ak_dtype cache; /* if it is 8-bit */
    scale_kind k_scales, v_scales;

    bool latent; /* gives qv */
    bool joined; /* each of k, q and k_cache is in one row with v, qv or v_cache, and behind it */

    /* With key_slots, each query lists this many of its sample's keys, and no table is passed. */
    int top_k;
    list counted; /* the entries that count, which are passed as the lengths; all */

    int rotary; /* R */
    rotary_source source;
    bool interleaved, same_queries;
    list rotary_start;

    bool causal;
    ak_optional_int left, right;
    bool alibi, sinks;
    tree_kind tree;
    int64_t chunk;
    ak_optional_float scale;
    float softcap;
    list heads;
    bool no_heads, deterministic;
    int free_sms;
    earlier_layer earlier;

    bool wide;                       /* int64 for integers, and fp32 for tables, slopes and sinks */
    layout layout, cache_layout;     /* of the other tensors; of the caches */
    value_kind values;               /* not with rotation, which would blur them */
    void (*edit)(decode_fixture *t); /* changes the random inputs */

    const char *fault;                 /* if sample 1 is faulty: words of the message */
    void (*mutate)(decode_fixture *t); /* makes it so, once the others' results are known */
    bool bad_offsets;                  /* which spoil all later rows too */

    unsigned precisions;
} decode_case;

struct decode_fixture {
    decode_case c; /* with its defaults filled in */
    precision precision;
    array q, k, v, qv;  /* of all steps */
    array old_k, old_v; /* each sample's last tokens, from row 0 on */
    array lengths, page_table, key_begin, rotary_start, cos, sin, heads, slopes, sinks;
    array q_offsets, k_offsets, token_slots, key_slots;
    array tree;                      /* each query's low and high 32 bits */
    array k_cache, v_cache;          /* NaN where unused */
    cache_format k_format, v_format; /* the arrays here hold values from before an 8-bit rounding */
    expectation out, lse, k_after;
    array v_after, written; /* the latter marks the slots of new tokens */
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
    earlier_layer earlier;
    ak_tensor k_rows; /* k_cache with four axes */
} decode_calls;

extern const operation decode_steps;

decode_calls stage_decode(stage *s, const decode_fixture *t);

/* This also checks that nothing else was written. */
decode_results read_decode(stage *s, const decode_fixture *t, const decode_calls *calls);

/* Whether this is a call that the back end does not support. If so, it must refuse it. */
bool is_refused(stage *s, const decode_calls *calls);

/* Stage, call and read. The results are absent if the call failed or was refused. */
decode_results run_decode(const decode_fixture *t, const backend *on);

/* The first checks only out and lse. */
void expect_attended(const decode_fixture *t, decode_results got);
void expect_decoded(const decode_fixture *t, decode_results got);

/* A GPU captures the first fixture's call in a graph, and replays it twice for each fixture, with
 * the workspace as the last replay left it. So they may differ only in what their tensors hold. */
typedef void decode_verdict(const decode_fixture *t, decode_results got);
void replay_decode(const decode_fixture *fixtures, int count, const backend *on, bool green,
                   decode_verdict *check);

/* A test whose data is a copy of the case. It runs in `precisions`, unless the case has its own. */
test decode_test(void (*run)(const test *), decode_case c, unsigned precisions);

/* Checks such a test's case against the reference. */
void run_decode_case(const test *t);
