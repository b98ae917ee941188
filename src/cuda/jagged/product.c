/* Chooses a product's kernel and tile. Lengths live on the device, so it goes by their mean. */
#include "cuda/jagged/plan.h"

enum { KB = 1024, MOST_WARPS = JAGGED_THREADS / 32 };

typedef struct {
    double mean;
    int usual; /* which all but a few samples are within */
    int most;
} extent;

typedef struct {
    extent rows, columns, depth;
} product_size;

static extent extent_of(const jagged_problem *p, int role, bool across) {
    const jagged *t = &p->operands[role];
    const bool stored_across = across != t->transposed;
    if (is_dense(t) || (stored_across && !t->blocks)) {
        const int fixed = stored_across ? t->columns : t->rows;
        return (extent){fixed, fixed, fixed};
    }
    const double size = (double)t->limit / max_int(p->samples, 1);
    const int most = (int)min_i64(t->limit, p->max_length);
    const double mean = fmin(t->blocks ? sqrt(size) : size, most);
    return (extent){mean, (int)fmin(3 * mean, most), most};
}

/* Gives a work item about one tile. Rows past max_length are rare and only filled, so if one
 * tile reaches that, long spans save most of the slots that would search in vain. */
static work_partition divide_tiles(const jagged_problem *p, int row_bits, int column_bits) {
    const jagged *out = &p->operands[OPERAND_OUT];
    const int64_t down = is_dense(out) ? divide_up(out->rows, 1 << row_bits) : 1;
    const int64_t items_per_span = down * divide_up(out->columns, 1 << column_bits);
    const int longer = p->max_length <= 1 << row_bits ? 4 : 0;
    return (work_partition){.span_bits = row_bits + (out->blocks ? column_bits : 0) + longer,
                            .items_per_span =
                                divisor_of(clamp_int(items_per_span, 1, AK_MAX_LENGTH))};
}

/* ---- The small GEMM ---- */

static bool suits_small_gemm(const jagged_problem *p) {
    const int bytes = out_bytes(p);
    bool suits = p->operands[OPERAND_OUT].values.column_stride == bytes;
    for (int role = 0; role < OPERANDS; role++) {
        const view *v = &p->operands[role].values;
        suits &= (v->column_stride == bytes || v->row_stride == bytes) && has_short_strides(v);
    }
    return suits;
}

static double count_tiles(const jagged_problem *p, const product_size *size,
                          const small_gemm_tiling *t) {
    return max_int(p->samples, 1) * fmax(size->rows.mean / (1 << t->row_bits), 1) *
           fmax(size->columns.mean / (1 << t->column_bits), 1);
}

/* With few tiles to an SM, the longest sample sets the time. A tile that sums over its rows is then
 * worth halving, if that loads little twice or the sums are long. */
static bool is_too_large(const jagged_problem *p, const product_size *size, int sms,
                         const small_gemm_tiling *t) {
    const int warp_tile_bits = t->row_bits + t->column_bits - 2 * WARP_TILE_BITS;
    const bool gains = is_dense(&p->operands[OPERAND_OUT]) && warp_tile_bits == 2 &&
                       (t->column_bits == WARP_TILE_BITS || size->depth.usual > 256);
    return warp_tile_bits > 0 && count_tiles(p, size, t) < (gains ? 4 : 1) * sms;
}

/* Up to four warp tiles. Blocks are costly to load, so their tiles are wide. */
static void choose_tile(const jagged_problem *p, const product_size *size, int sms,
                        small_gemm_tiling *t) {
    t->column_bits =
        bits_for(size->columns.usual, WARP_TILE_BITS, p->operands[OPERAND_A].blocks ? 7 : 6);
    t->row_bits = bits_for(size->rows.usual, WARP_TILE_BITS, 12 - t->column_bits);
    while (is_too_large(p, size, sms, t))
        --*(t->row_bits > t->column_bits ? &t->row_bits : &t->column_bits);
    t->warp_tile_bits = t->row_bits + t->column_bits - 2 * WARP_TILE_BITS;
    t->panels = divisor_of((int)divide_up(p->operands[OPERAND_OUT].columns, 1 << t->column_bits));
}

/* Deep K blocks shorten the longest sample, and shallow ones let more CTAs share an SM. A deep
 * one needs more warps than there are warp tiles. */
static void choose_block_k(const jagged_problem *p, const product_size *size, int sms,
                           small_gemm_tiling *t) {
    const double tiles_per_sm = count_tiles(p, size, t) / sms;
    const int warp_tiles = 1 << t->warp_tile_bits;
    const int depth_bytes = ((1 << t->row_bits) + (1 << t->column_bits) + 16) * out_bytes(p);
    const double budget = fmin(fmax(10 * warp_tiles, 600 / tiles_per_sm), 96) * KB;
    const int wanted = max_int(size->depth.usual, min_int(size->depth.most, LONG_ROWS) / 32);
    t->block_k = min_int(1 << bits_for(wanted, 4, 8), 512 / out_bytes(p));
    while (t->block_k > 32 && t->block_k * depth_bytes > budget) t->block_k /= 2;
    t->k_warps = 1;
    for (int warps = warp_tiles; warps < MOST_WARPS && t->block_k >= 32 * t->k_warps; warps *= 2) {
        if (tiles_per_sm * warps >= 2 && t->block_k * depth_bytes <= 16 * KB * warps) break;
        t->k_warps *= 2;
    }
}

/* Returns the input's bytes of shared memory. A warp may read past the last line. */
static int lay_out_operand(operand_layout *f, int lines, int most_lines, int block_k, int bytes,
                           int threads) {
    const int width = f->k_major ? block_k : min_int(1 << bits_for(most_lines, 4, 8), lines);
    f->lane_bits = bits_for(width * bytes / 16, 0, 5);
    f->step = threads >> f->lane_bits;
    f->pitch = width * bytes + 16;
    return f->pitch * (f->k_major ? lines : block_k) + 16 * bytes;
}

static kernel_job plan_small_gemm(jagged_plan *plan, const product_size *size, int sms) {
    jagged_params *params = &plan->params;
    const jagged_problem *p = &params->problem;
    const jagged *a = &p->operands[OPERAND_A], *b = &p->operands[OPERAND_B];
    const int bytes = out_bytes(p);
    small_gemm_tiling *t = &params->tiling;
    choose_tile(p, size, sms, t);
    choose_block_k(p, size, sms, t);
    const int threads = plan->main.threads = 32 * t->k_warps << t->warp_tile_bits;
    t->a.k_major = (a->values.column_stride == bytes) != a->transposed;
    t->b.k_major = (b->values.column_stride == bytes) == b->transposed;
    t->a.last_vector = params->last_vectors[OPERAND_A];
    t->b.last_vector = params->last_vectors[OPERAND_B];
    t->b.offset =
        lay_out_operand(&t->a, 1 << t->row_bits, size->rows.most, t->block_k, bytes, threads);
    const int b_bytes =
        lay_out_operand(&t->b, 1 << t->column_bits, size->columns.most, t->block_k, bytes, threads);
    const int buffers = max_int(t->k_warps - 1, 1) << t->warp_tile_bits;
    params->smem_bytes = max_int(t->b.offset + b_bytes, buffers * warp_tile_bytes(bytes));
    params->partition = divide_tiles(p, t->row_bits, t->column_bits);
    const bool shifts = (a->values.row_stride | b->values.row_stride) % 16 && !a->blocks;
    plan->delays_pdl = shifts && count_tiles(p, size, t) * threads >= 128 * sms;
    return ak_find_simple_problem(p, &params->simple) ? JOB_JAGGED_PRODUCT_SMALL_SIMPLE
                                                      : JOB_JAGGED_PRODUCT_SMALL;
}

/* ---- The large GEMM ---- */

/* The large GEMM loads less, but starts slowly. */
static bool suits_large_gemm(const jagged_problem *p, const product_size *size) {
    const int least_depth = p->operands[OPERAND_OUT].blocks ? 160 : 80;
    return fmin(size->rows.mean, size->columns.mean) >= 80 && size->depth.mean >= least_depth;
}

static work_partition divide_large_tiles(const jagged_problem *p, int columns) {
    return divide_tiles(p, bits_for(LARGE_GEMM_ROWS, 0, 8), bits_for(columns, 0, 8));
}

static kernel_job plan_large_gemm(jagged_plan *plan, int math) {
    plan->main.threads = JAGGED_THREADS;
    plan->params.smem_bytes = large_gemm_smem_bytes(large_gemm_columns(math));
    plan->params.partition = divide_large_tiles(&plan->params.problem, large_gemm_columns(math));
    return JOB_JAGGED_PRODUCT_LARGE;
}

/* Split-K launches that redo the long samples of a dense output, if it can have any and has too
 * few tiles to fill the device. The main launch then stops at LONG_ROWS. */
static void plan_split_k(jagged_plan *plan, ak_call *call) {
    jagged_problem *p = &plan->params.problem;
    const jagged *out = &p->operands[OPERAND_OUT], *b = &p->operands[OPERAND_B];
    const int tiles = divide_large_tiles(p, 64).items_per_span.value;
    if (!is_dense(out) || min_i64(b->limit, p->max_length) <= LONG_ROWS || tiles > 32) return;
    const int64_t segments = divide_up(b->limit, SEGMENT_ROWS),
                  size = (int64_t)out->rows * out->columns;
    const int combine_ctas = (int)divide_up(size, COMBINE_ELEMENTS);
    float *partials = ak_reserve(call, size_product(2 * segments, size * sizeof *partials));
    plan->split_params = (split_k_params){.problem = *p, partials, tiles};
    memcpy(plan->split_params.last_vectors, plan->params.last_vectors,
           sizeof plan->params.last_vectors);
    plan->combine_params = (split_k_params){.problem = *p, partials, combine_ctas};
    plan->split =
        (launch){.kernel = kernel_for_dtype(JOB_JAGGED_SPLIT_K_PRODUCT, out->values.dtype),
                 .ctas = size ? 2 * segments * tiles : 0,
                 .threads = JAGGED_THREADS,
                 .smem_bytes = WORK_ITEM_BYTES + large_gemm_smem_bytes(64),
                 .pdl = true};
    plan->combine = (launch){.kernel = only_kernel(JOB_JAGGED_SPLIT_K_COMBINE),
                             .ctas = segments * combine_ctas,
                             .threads = JAGGED_THREADS,
                             .pdl = true};
    p->max_length = LONG_ROWS;
}

void ak_plan_jagged_product(jagged_plan *plan, const gpu *device, ak_call *call) {
    const jagged_problem *p = &plan->params.problem;
    const int math = math_for(p->operands[OPERAND_OUT].values.dtype, p->allow_tf32);
    const product_size size = {extent_of(p, OPERAND_OUT, false), extent_of(p, OPERAND_OUT, true),
                               extent_of(p, OPERAND_A, true)};
    const bool large = !suits_small_gemm(p) || suits_large_gemm(p, &size);
    const kernel_job job =
        large ? plan_large_gemm(plan, math) : plan_small_gemm(plan, &size, device->sms);
    plan->main.kernel = ak_find_kernel(job, math, 0, 0, false);
    plan_split_k(plan, call);
}
