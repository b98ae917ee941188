/* attnkit: exact attention on CPUs and NVIDIA GPUs.
 *
 * The caller owns every buffer and the stream, and a call can be captured in a CUDA graph. A
 * kernel's first use on a device loads it, which allocates and may wait for the GPU. Later calls do
 * neither. All functions are thread-safe.
 *
 * Shapes use B samples, Lq queries, Lk keys, H query heads, Hk key heads, and head sizes D and Dv.
 */
#ifndef ATTNKIT_H
#define ATTNKIT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define AK_VERSION "0.1.0"
#define AK_API __attribute__((visibility("default")))

#define AK_MAX_RANK 6
#define AK_MAX_HEAD_SIZE 512
#define AK_MAX_WINDOW_HEAD_SIZE 256
#define AK_MAX_LENGTH 1000000000 /* rows of a sample, or of a packed tensor; also B and H */
#define AK_MAX_PARTS 32          /* of one merge */

/* ---- Results ---- */

typedef enum {
    AK_OK,
    AK_INVALID,     /* an argument is wrong; nothing was written */
    AK_UNSUPPORTED, /* the request is valid, but beyond this build, this device or a limit */
    AK_DEVICE_ERROR /* the CUDA driver failed */
} ak_status;

/* Why this thread's last failed call failed. */
AK_API const char *ak_last_error(void);

/* The main kernel of this thread's last operation, such as "sm90_forward_bf16_d128". */
AK_API const char *ak_last_kernel(void);

/* Offsets, lengths and pages that live on a GPU are checked by the kernels, which stay in bounds,
 * give the affected rows NaN, leave their cache alone and make a record. This function clears the
 * records of this thread's calls on every stream, of any graph's replays, and of threads that have
 * ended. It returns AK_INVALID if there was one. It does not wait for the GPU, so synchronise
 * first. */
AK_API ak_status ak_check_faults(void);

/* The version of the loaded library. */
AK_API const char *ak_version(void);

/* 0 without a GPU, without a driver, or in a CPU-only build. */
AK_API int ak_cuda_device_count(void);

/* ---- Tensors ---- */

typedef enum {
    AK_ABSENT,
    AK_F32,
    AK_F16,
    AK_BF16,
    AK_BOOL,
    AK_I32,
    AK_I64,
    /* Only for ak_decode's caches. They count as neither float dtypes nor integers. */
    AK_E4M3, /* OCP's e4m3fn: the largest is 448, there is no infinity, and 0x7f and 0xff are NaN */
    AK_I8
} ak_dtype;

/* A strided view of memory on the call's device; a zeroed one is an absent argument. Strides count
 * elements. An input's may be anything, 0 and negative included. An output must not overlap itself
 * or any other argument. */
typedef struct {
    void *data;
    ak_dtype dtype;
    int32_t rank;
    int64_t shape[AK_MAX_RANK];
    int64_t strides[AK_MAX_RANK];
} ak_tensor;

/* A row-major view. */
AK_API ak_tensor ak_contiguous(void *data, ak_dtype dtype, int32_t rank, const int64_t *shape);

/* Options for which 0 is a value. Give one with `.scale = AK_SET(0.125f)`. */
typedef struct {
    float value;
    bool set;
} ak_optional_float;

typedef struct {
    int64_t value;
    bool set;
} ak_optional_int;

#define AK_SET(value)                                                                              \
    { (value), true }

/* ---- Where a call runs ---- */

typedef enum { AK_CPU, AK_CUDA } ak_device;

typedef struct {
    ak_device device;
    int32_t device_index; /* CUDA ordinal */
    void *stream;         /* a cudaStream_t or CUstream; NULL is the default stream */

    /* Scratch memory on the device, with any alignment and contents. Each operation's `_workspace`
     * function gives the size for the same arguments and, on the CPU, the same thread count. */
    void *workspace;
    size_t workspace_bytes;
} ak_context;

/* ---- Preparing a mask once, for all layers and both passes. Needs no workspace. ---- */

/* A mask in cells of 64 x 64 pairs. Attention skips the hidden cells, and masks only the partial
 * ones, which have both hidden and visible pairs. A cell takes 4 bytes, and a partial one 1 KiB. */
typedef struct {
    /* AK_I32, with one contiguous axis, aligned to 16 bytes. It may be copied, to any device, but
     * its format is private and may change with the release. */
    ak_tensor storage;
    int64_t shape[4]; /* (B or 1, H or 1, Lq, Lk), of at most 2^30 cells */
} ak_prepared_mask;

typedef struct {
    size_t size;               /* sizeof(ak_prepare_mask_args) */
    ak_prepared_mask prepared; /* its storage is the output */

    /* Give one of three sources. Their leading axes broadcast to the shape. */
    ak_tensor mask; /* (B, H, Lq, Lk), AK_BOOL: false hides */

    /* (B, H, Lq, K) integers: query i sees key j if key_begin[i, n] <= j < key_end[i, n] for some
     * n. Intervals may be empty, overlap or pass the ends. */
    ak_tensor key_begin, key_end;

    /* A grid of blocks, each of block_size (queries, keys), that just covers the shape. AK_BOOL, or
     * integers: 0 hides a block, -1 shows it, and n > 0 gives it partial_blocks[n - 1]. */
    ak_tensor blocks; /* (B, H, rows, columns) */
    int64_t block_size[2];
    ak_tensor partial_blocks; /* (N, block_size[0], block_size[1]), cut to Lq and Lk; AK_BOOL */

    /* The partial cells to make room for: by default, as many as such a source can have. A mask
     * that has more is refused. On a GPU that is a fault, and so is each use of it. */
    ak_optional_int capacity;

    /* One AK_I64 element. Given in place of the storage, it receives a capacity that is enough. */
    ak_tensor partial_cells;
} ak_prepare_mask_args;

AK_API ak_status ak_prepare_mask(const ak_prepare_mask_args *args, const ak_context *context);

/* The elements that prepared.storage needs. It reads no tensor's data. */
AK_API ak_status ak_prepare_mask_storage(const ak_prepare_mask_args *args, int64_t *elements);

/* ---- Attention ---- */

/* Which key position query 0 has, for causality, windows and ALiBi. */
typedef enum {
    AK_BOTTOM_RIGHT, /* Lk - Lq, so the last query sits at the last key */
    AK_TOP_LEFT      /* 0 */
} ak_alignment;

/* For query i at key position p, and key j:
 *
 *     s   = softcap(scale * q_i . k_j) + bias_ij - slope * |p - j|,  or -inf if j is hidden
 *     lse = ln(e^sink + sum_j e^s)
 *     out = out_scale * sum_j dropout(e^(s - lse)) * v_j
 *
 * A row with no visible key has out = 0 and, without a sink, lse = -inf.
 * Integer tensors are AK_I32 or AK_I64. Only size, q, k, v and out are required. */
typedef struct {
    size_t size; /* sizeof(ak_attention_args), so that the struct can grow */

    /* All AK_F32, all AK_F16 or all AK_BF16. GQA: query head h reads key head h / (H / Hk). */
    ak_tensor q;   /* (B, Lq, H, D) */
    ak_tensor k;   /* (B, Lk, Hk, D) */
    ak_tensor v;   /* (B, Lk, Hk, Dv) */
    ak_tensor out; /* (B, Lq, H, Dv) */
    ak_tensor lse; /* (B, H, Lq), AK_F32 */

    /* (B + 1) integers that never decrease. Offsets pack their side's samples end to end, as
     * FlashAttention's varlen cu_seqlens do: sample b is rows offsets[b] to offsets[b + 1] - 1, and
     * those tensors lose their B axis. Rows of no sample are never used, and get 0 (lse -inf). */
    ak_tensor q_offsets; /* packs q, out and lse */
    ak_tensor k_offsets; /* packs k and v */

    /* A packed sample ends after this many rows, and the rest of its rows count as rows of no
     * sample. Giving a tight one also helps to pick the quickest kernel. */
    ak_optional_int length_limit;

    /* (B) integers: only keys key_begin[b] <= j < key_end[b] of a sample are used. The others may
     * hold anything. The range moves no key's position. */
    ak_tensor key_begin, key_end;

    ak_alignment alignment;
    ak_tensor diagonal; /* (B) or (1) integers: p = i + diagonal[b], in place of the alignment */

    bool causal;                  /* hides j > p */
    ak_optional_int window_left;  /* hides j < p - window_left */
    ak_optional_int window_right; /* hides j > p + window_right */

    /* These broadcast to (B, H, Lq, Lk). On a packed side they are indexed by position within the
     * sample, and no sample may be longer than their axis unless it is 1. */
    ak_tensor mask; /* AK_BOOL: false hides */
    ak_tensor bias; /* AK_F32 or q's dtype */

    ak_optional_float scale; /* 1 / sqrt(D) by default */
    float softcap;           /* c > 0 turns x into c * tanh(x / c) */
    ak_tensor alibi_slopes;  /* (H) or (B, H), any float dtype */
    ak_tensor sinks;         /* (H), any float dtype */

    /* Dropout's mask is a function of the seed and (b, h, i, j), the same on every device. */
    float dropout;          /* probability, 0 to 1 */
    ak_tensor dropout_seed; /* one AK_I64 element, required if dropout > 0 */

    bool upper_triangle;         /* drops the weights of j < p, which still count in lse */
    ak_optional_float out_scale; /* 1 by default; not 0 */

    bool allow_tf32; /* AK_F32 products on a GPU may keep only 11 significant bits */

    char padding[7]; /* never read; attnkit 0.1's struct ended here */

    /* A sample's bits in out and lse, and in the backward's grad_q, grad_k and grad_v, depend on
     * neither the rest of the batch nor length_limit. They may depend on a dense side's length, and
     * dropout's mask depends on b. */
    bool deterministic;

    /* In place of `mask`, and indexed as that is. Only its B and H broadcast. */
    ak_prepared_mask prepared_mask;

    /* Makes `bias` a table of (B or 1, H or 1, Lq + Lk - 1), whose entry j - i + Lq - 1 is bias_ij.
     * On a packed side, Lq or Lk is what the table leaves room for, and no sample may be longer. If
     * both are packed, they are equal. */
    bool bias_by_distance;

    /* If not 0, distances are in two dimensions. The queries and the keys, neither packed, are
     * grids of Hq and Hk rows of this width W. The table's last axis is then a flattened
     * (Hq + Hk - 1, 2 W - 1), indexed by (y_j - y_i + Hq - 1, x_j - x_i + W - 1). */
    int64_t bias_grid_width;
} ak_attention_args;

AK_API ak_status ak_attention(const ak_attention_args *args, const ak_context *context);
AK_API ak_status ak_attention_workspace(const ak_attention_args *args, const ak_context *context,
                                        size_t *bytes);

/* Each gradient has the shape and dtype of its tensor, and is overwritten. */
typedef struct {
    size_t size; /* sizeof(ak_attention_backward_args) */

    /* The forward call. Its out and lse are required, and are inputs here. They may be merged
     * results over more keys, which gives these keys' share of the gradients. */
    const ak_attention_args *forward;

    ak_tensor grad_out;
    ak_tensor grad_lse; /* optional */

    ak_tensor grad_q, grad_k, grad_v;
    ak_tensor grad_bias;  /* optional; summed over the axes that the bias broadcasts */
    ak_tensor grad_sinks; /* optional */

    /* The same bits on every run, as the CPU and the forward always give. The forward's
     * `deterministic` implies this. */
    bool deterministic;
} ak_attention_backward_args;

AK_API ak_status ak_attention_backward(const ak_attention_backward_args *args,
                                       const ak_context *context);
AK_API ak_status ak_attention_backward_workspace(const ak_attention_backward_args *args,
                                                 const ak_context *context, size_t *bytes);

/* ---- Decoding: rotate q and k, append k and v to a cache, and attend to the cache ---- */

/* A sample has n tokens before the call. New key j takes position n + j, and the queries take the
 * last Lq of all n + Ln positions. Scores and results are those of ak_attention.
 * Only size, q, the caches and out are required. */
typedef struct {
    size_t size; /* sizeof(ak_decode_args) */

    ak_tensor q;   /* (B, Lq, H, D) */
    ak_tensor k;   /* (B, Ln, Hk, D): the new keys, if any */
    ak_tensor v;   /* (B, Ln, Hk, Dv) */
    ak_tensor out; /* (B, Lq, H, Dv) */
    ak_tensor lse; /* (B, H, Lq), AK_F32 */

    /* N pages of P slots. Without a table, sample b has page b. k_cache may also be
     * (N, P, Hk, D / x, x) with x elements in 16 bytes, which describes FasterTransformer's layout.
     * No two new tokens may go to one slot. Both have q's dtype, or with
     * four axes, both are AK_E4M3 or both AK_I8: see k_scale. */
    ak_tensor k_cache;    /* (N, P, Hk, D) */
    ak_tensor v_cache;    /* (N, P, Hk, Dv) */
    ak_tensor page_table; /* (B, M) integers: a sample has L = M * P slots. Or (B), for M = 1. */

    /* Position p is in slot p, and n + Ln must not pass L. On a ring it is in slot p % L, and a
     * query sees at most L keys; the new keys must not replace one that a query sees. */
    bool ring;

    /* n, which the call does not advance. New keys need one of these; otherwise it is L. */
    ak_tensor lengths;      /* (B) or (1) integers */
    ak_optional_int length; /* the same for every sample */
    ak_tensor key_begin;    /* (B) or (1) integers: earlier positions are padding, and unused */

    /* Rotary embedding (RoPE), which needs new keys. Pair i of a token at position t turns by
     * t * rotary_base^(-2i / R), or as tables say. New query j and key j have t = n + j. Pair i is
     * columns i and i + R / 2, or if interleaved 2i and 2i + 1. */
    ak_optional_int rotary_size;   /* R: even, and at most D; tables imply it */
    ak_optional_float rotary_base; /* 10000 by default */
    /* Any float dtype. (T, R / 2) has a row for each t. With three axes they broadcast to
     * (B, max(Lq, Ln), R / 2), and have a row for each j. */
    ak_tensor rotary_cos, rotary_sin;
    ak_tensor rotary_start; /* (B) or (1) integers: t = rotary_start[b] + j */
    bool rotary_interleaved;
    bool rotary_same_queries; /* every query turns as query 0 does */

    bool causal;
    ak_optional_int window_left, window_right;
    ak_optional_float scale;
    float softcap;
    ak_tensor alibi_slopes, sinks;

    /* Any number of integers: only these query heads run, and the others get 0 (lse -inf). A key
     * head that none of them reads is not appended to. */
    ak_tensor heads;

    bool deterministic; /* a sample's bits depend on neither its batch nor the cache's capacity */

    /* AK_F32, and only for 8-bit caches, whose values are stored * scale. AK_I8 needs both; for
     * AK_E4M3 an absent one is 1. Each has one of these shapes:
     *
     *     (), (1) or (Hk)   fixed, for the tensor or for each head; in (0, 2^119]
     *     (N, P, Hk)        for each slot and head. The call writes those of the new tokens: the
     *                       row's largest magnitude / 448 or / 127, or NaN if that is not finite.
     *
     * A new token is rotated, divided by its scale, rounded to nearest even and saturated, and the
     * call attends to it as stored. AK_I8 under a fixed scale refuses one that is not finite. */
    ak_tensor k_scale, v_scale;

    /* A ragged batch, such as a server's step of decodes, drafts and chunks. Offsets pack samples
     * as in ak_attention_args, so that each has its own Lq and Ln. A sample with no rows is
     * padding: its length and pages may be anything. Rotary tables with three axes are
     * (1, rows, R / 2). */
    ak_tensor q_offsets;         /* packs q, out and lse; and k and v, unless k_offsets does */
    ak_tensor k_offsets;         /* only with q_offsets */
    ak_optional_int max_queries; /* no sample has more; a tight one spares launches */

    /* `lengths` holds n + Ln. A sample whose length is 0 is then padding, and appends nothing. */
    bool lengths_include_new;

    /* An integer for each row of k, so (B, Ln) or packed. In place of the table, it sends that
     * token to slot s % P of page s / P, or nowhere if s is negative. Reading follows the table. */
    ak_tensor slots;

    /* For a tree of drafts, an integer for each row of q. If its bit j is 0, the query does not see
     * the key at query j's position. Samples with more queries than it has bits are plain chunks,
     * and theirs are not read. Positions in a tree are not depths, so it excludes windows,
     * attention_chunk, a ring, ALiBi, and all RoPE but tables with three axes. */
    ak_tensor tree_mask;

    int64_t attention_chunk; /* c > 0 hides the keys j with j / c != p / c */

    int32_t free_sms; /* a GPU leaves this many SMs to other streams, where its kernels allow */

    /* Lets a step's layers share one division of its work, which a GPU keeps in the workspace. Give
     * them all the same word of host memory, set to 0 before the first, and a workspace that
     * nothing else writes until the last. The offsets, lengths, page_table, key_begin and
     * rotary_start must keep their values meanwhile. It changes no result. */
    uint64_t *schedule_key;

    /* For latent attention (MLA): (B, Lq, H, Dv), packed as q is. A product is then q . k + qv . v,
     * and the default scale 1 / sqrt(D + Dv). RoPE turns only q and k. In an 8-bit cache each term
     * takes its own cache's scale. Where one row holds the latent and then the rotary columns,
     * v_cache and k_cache are views of those two parts, as qv and q are of the query's. */
    ak_tensor qv;

    /* For top-k sparse attention: (B, Lq, K) integers. A query attends to just
     * the slots that it lists, as often as it lists them. Slot s is row s % P of page s / P, and a
     * negative one is skipped. L is K, so n says how many of each list's first entries count. It
     * excludes page_table, new keys, q_offsets, heads, and all that goes by position: causal,
     * windows, a ring, key_begin, ALiBi, tree_mask and attention_chunk. */
    ak_tensor key_slots;
} ak_decode_args;

AK_API ak_status ak_decode(const ak_decode_args *args, const ak_context *context);
AK_API ak_status ak_decode_workspace(const ak_decode_args *args, const ak_context *context,
                                     size_t *bytes);

/* ---- Merging attention over disjoint sets of keys. Needs no workspace. ---- */

typedef struct {
    ak_tensor out; /* (B, Lq, H, Dv) or packed (Lq, H, Dv), any float dtype */
    ak_tensor lse; /* (B, H, Lq) or packed (H, Lq), AK_F32 */
} ak_partial;

/* lse = ln sum_a e^lse_a and out = sum_a e^(lse_a - lse) * out_a. A row of a part whose lse is
 * infinite is empty, and its out is not used. Give a sink to one part only. */
typedef struct {
    size_t size; /* sizeof(ak_merge_args) */
    const ak_partial *parts;
    int32_t part_count; /* 1 to AK_MAX_PARTS */
    ak_partial merged;  /* its lse is optional */
} ak_merge_args;

AK_API ak_status ak_merge(const ak_merge_args *args, const ak_context *context);

typedef struct {
    size_t size;                  /* sizeof(ak_merge_backward_args) */
    const ak_merge_args *forward; /* only its parts are read */
    ak_partial grad_merged;       /* its lse is optional */
    const ak_partial *grad_parts; /* one output for each part, with that part's dtypes */
} ak_merge_backward_args;

AK_API ak_status ak_merge_backward(const ak_merge_backward_args *args, const ak_context *context);

/* ---- Attention within a window on a grid of tokens ---- */

/* What becomes of a window that would cross the grid's edge. */
typedef enum {
    AK_CLIP, /* it loses the positions outside */
    AK_SHIFT /* it moves inward and keeps its size, if the grid is large enough */
} ak_border;

/* Each sample is a row-major grid of N tokens or fewer. Pairs are (vertical, horizontal). On each
 * axis, the query at u sees the keys at u + dilation * i, for `window` consecutive i from
 * -(window / 2). Tokens outside the grid are padding: they are never used, and get 0 (lse -inf). */
typedef struct {
    size_t size; /* sizeof(ak_window_attention_args) */

    /* As in ak_attention_args, with Lq = Lk = N and head sizes of at most AK_MAX_WINDOW_HEAD_SIZE.
     * The lse is optional. */
    ak_tensor q, k, v, out, lse;

    /* Either one size for all samples, or integers on the device: (B, 2) sizes, or (B, 4) for grids
     * that lie in the top left corner of a padded one, as (padded size, size). */
    int64_t grid[2];
    ak_tensor grids;

    int64_t window[2];   /* 2 * radius + 1, or an even size */
    int64_t dilation[2]; /* 0 means 1 */
    ak_border border;

    ak_optional_float scale; /* 1 / sqrt(D) by default */
} ak_window_attention_args;

AK_API ak_status ak_window_attention(const ak_window_attention_args *args,
                                     const ak_context *context);
AK_API ak_status ak_window_attention_workspace(const ak_window_attention_args *args,
                                               const ak_context *context, size_t *bytes);

/* Gives the same bits on every run. */
typedef struct {
    size_t size;                             /* sizeof(ak_window_attention_backward_args) */
    const ak_window_attention_args *forward; /* its out and lse are required, and are inputs */
    ak_tensor grad_out;
    ak_tensor grad_lse; /* optional */
    ak_tensor grad_q, grad_k, grad_v;
} ak_window_attention_backward_args;

AK_API ak_status ak_window_attention_backward(const ak_window_attention_backward_args *args,
                                              const ak_context *context);
AK_API ak_status ak_window_attention_backward_workspace(
    const ak_window_attention_backward_args *args, const ak_context *context, size_t *bytes);

/* ---- Jagged tensors: a matrix for each sample ---- */

/* Offsets are (B + 1) AK_I32 or AK_I64 values that never decrease. The matrices are:
 *
 *     dense    values (B, R, C); an input may also be one (R, C) for all samples
 *     rows     values (L, C) and offsets: sample b is rows offsets[b] to offsets[b + 1] - 1
 *     blocks   values (S) and block_offsets: a row-major matrix starts at each. It is square,
 *              unless offsets and column_offsets give its height and width.
 *
 * A call's max_length limits every extent that comes from offsets. Only that top-left window of a
 * matrix is read. The rest of an output, and what belongs to no sample, becomes 0. A block whose
 * height and width are given may hold just its window. */
typedef struct {
    ak_tensor values;
    ak_tensor offsets;
    ak_tensor column_offsets; /* of blocks; the same as offsets by default */
    ak_tensor block_offsets;
    int32_t skip;    /* of an input's rows: leaves out this many at the start of each sample */
    bool transposed; /* of an input */
} ak_jagged;

/* out = a b for each sample. Extents that must agree are both fixed or both from offsets. The
 * gradients are products too: grad_a = grad_out b^T and grad_b = a^T grad_out. */
typedef struct {
    size_t size;         /* sizeof(ak_jagged_product_args) */
    ak_jagged out, a, b; /* all AK_F32, all AK_F16 or all AK_BF16 */
    ak_optional_int max_length;
    bool allow_tf32;
} ak_jagged_product_args;

AK_API ak_status ak_jagged_product(const ak_jagged_product_args *args, const ak_context *context);
AK_API ak_status ak_jagged_product_workspace(const ak_jagged_product_args *args,
                                             const ak_context *context, size_t *bytes);

/* Each row of x's matrices sums to 1 in out, or is 0 if it was all -inf. Transpose x to treat the
 * columns so; out is stored as x is either way.
 *
 * With grad_out, this is the backward: x holds the forward's result, and out gets the gradient. */
typedef struct {
    size_t size; /* sizeof(ak_jagged_softmax_args) */
    ak_jagged x;
    ak_tensor out, grad_out; /* with the shape and dtype of x.values */
    ak_optional_int max_length;
} ak_jagged_softmax_args;

AK_API ak_status ak_jagged_softmax(const ak_jagged_softmax_args *args, const ak_context *context);
AK_API ak_status ak_jagged_softmax_workspace(const ak_jagged_softmax_args *args,
                                             const ak_context *context, size_t *bytes);

/* The matrices of a map are aligned at their top-left corners, and may differ in size. */
typedef enum {
    AK_ADD,      /* a + b, or the only one that has the element; without b, this pads or unpads */
    AK_SUBTRACT, /* a - b where both have the element */
    AK_MULTIPLY, /* a * b where both have the element */
    AK_PREPEND   /* the rows of a dense a, then b's; this writes out.offsets too */
} ak_map;

/* Element by element. A stride of 0 broadcasts. Needs no workspace. */
typedef struct {
    size_t size; /* sizeof(ak_jagged_map_args) */
    ak_map map;
    ak_jagged out, a; /* one dtype: a float, AK_I32 or AK_I64 */
    ak_jagged b;      /* that dtype; beside floats, any float or AK_BOOL */
    ak_optional_int max_length;
    double fill; /* for all other elements of out */
} ak_jagged_map_args;

AK_API ak_status ak_jagged_map(const ak_jagged_map_args *args, const ak_context *context);

/* offsets[b] is the sum of lengths[i] * widths[i] over i < b. Needs no workspace. */
typedef struct {
    size_t size;       /* sizeof(ak_jagged_offsets_args) */
    ak_tensor offsets; /* (B + 1) integers */
    ak_tensor lengths; /* (B) integers, 0 to AK_MAX_LENGTH */
    ak_tensor widths;  /* optional, for blocks; likewise */
} ak_jagged_offsets_args;

AK_API ak_status ak_jagged_offsets(const ak_jagged_offsets_args *args, const ak_context *context);

#ifdef __cplusplus
}
#endif

#endif
