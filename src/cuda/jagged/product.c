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

/* Gives a piece about one tile. Rows past a limit are rare and only filled, so if one tile reaches
 * the limit, long runs save most of the slots that would search in vain. */
static division divide_tiles(const jagged_problem *p, int row_bits, int column_bits) {
    const jagged *out = &p->operands[OPERAND_OUT];
    const int64_t down = is_dense(out) ? divide_up(out->rows, 1 << row_bits) : 1;
    const int64_t each = down * divide_up(out->columns, 1 << column_bits);
    const int longer = p->max_length <= 1 << row_bits ? 4 : 0;
    return (division){.run_bits = row_bits + (out->blocks ? column_bits : 0) + longer,
                      .each = divisor_of(clamp_int(each, 1, AK_MAX_LENGTH))};
}

/* ---- Patches ---- */

static bool suits_patches(const jagged_problem *p) {
    const int bytes = out_bytes(p);
    bool suits = p->operands[OPERAND_OUT].values.column_stride == bytes;
    for (int role = 0; role < OPERANDS; role++) {
        const view *v = &p->operands[role].values;
        suits &= (v->column_stride == bytes || v->row_stride == bytes) && has_short_strides(v);
    }
    return suits;
}

static double count_tiles(const jagged_problem *p, const product_size *size,
                          const patch_tiling *t) {
    return max_int(p->samples, 1) * fmax(size->rows.mean / (1 << t->row_bits), 1) *
           fmax(size->columns.mean / (1 << t->column_bits), 1);
}

/* With few tiles to an SM, the longest sample sets the time. A tile that sums over its rows is then
 * worth halving, if that loads little twice or the sums are long. */
static bool is_too_large(const jagged_problem *p, const product_size *size, int sms,
                         const patch_tiling *t) {
    const int patch_bits = t->row_bits + t->column_bits - 2 * PATCH_BITS;
    const bool gains = is_dense(&p->operands[OPERAND_OUT]) && patch_bits == 2 &&
                       (t->column_bits == PATCH_BITS || size->depth.usual > 256);
    return patch_bits > 0 && count_tiles(p, size, t) < (gains ? 4 : 1) * sms;
}

/* Up to four patches. Blocks are costly to load, so their tiles are wide. */
static void choose_tile(const jagged_problem *p, const product_size *size, int sms,
                        patch_tiling *t) {
    t->column_bits =
        bits_for(size->columns.usual, PATCH_BITS, p->operands[OPERAND_A].blocks ? 7 : 6);
    t->row_bits = bits_for(size->rows.usual, PATCH_BITS, 12 - t->column_bits);
    while (is_too_large(p, size, sms, t))
        --*(t->row_bits > t->column_bits ? &t->row_bits : &t->column_bits);
    t->patch_bits = t->row_bits + t->column_bits - 2 * PATCH_BITS;
    t->panels = divisor_of((int)divide_up(p->operands[OPERAND_OUT].columns, 1 << t->column_bits));
}

/* Deep chunks shorten the longest sample, and shallow ones let more CTAs share an SM. A deep chunk
 * needs more warps than the tile has patches. */
static void choose_chunk(const jagged_problem *p, const product_size *size, int sms,
                         patch_tiling *t) {
    const double tiles_per_sm = count_tiles(p, size, t) / sms;
    const int patches = 1 << t->patch_bits;
    const int depth_bytes = ((1 << t->row_bits) + (1 << t->column_bits) + 16) * out_bytes(p);
    const double room = fmin(fmax(10 * patches, 600 / tiles_per_sm), 96) * KB;
    const int wanted = max_int(size->depth.usual, min_int(size->depth.most, LONG_ROWS) / 32);
    t->chunk = min_int(1 << bits_for(wanted, 4, 8), 512 / out_bytes(p));
    while (t->chunk > 32 && t->chunk * depth_bytes > room) t->chunk /= 2;
    t->splits = 1;
    for (int warps = patches; warps < MOST_WARPS && t->chunk >= 32 * t->splits; warps *= 2) {
        if (tiles_per_sm * warps >= 2 && t->chunk * depth_bytes <= 16 * KB * warps) break;
        t->splits *= 2;
    }
}

/* Returns the bytes. A patch may read past the last line. */
static int lay_out_factor(factor_layout *f, int lines, int most_lines, int chunk, int bytes,
                          int threads) {
    const int width = f->along ? chunk : min_int(1 << bits_for(most_lines, 4, 8), lines);
    f->lane_bits = bits_for(width * bytes / 16, 0, 5);
    f->step = threads >> f->lane_bits;
    f->pitch = width * bytes + 16;
    return f->pitch * (f->along ? lines : chunk) + 16 * bytes;
}

static kernel_job plan_patches(jagged_plan *plan, const product_size *size, int sms) {
    jagged_params *params = &plan->params;
    const jagged_problem *p = &params->problem;
    const jagged *a = &p->operands[OPERAND_A], *b = &p->operands[OPERAND_B];
    const int bytes = out_bytes(p);
    patch_tiling *t = &params->tiling;
    choose_tile(p, size, sms, t);
    choose_chunk(p, size, sms, t);
    const int threads = plan->main.threads = 32 * t->splits << t->patch_bits;
    t->a.along = (a->values.column_stride == bytes) != a->transposed;
    t->b.along = (b->values.column_stride == bytes) == b->transposed;
    t->b.offset =
        lay_out_factor(&t->a, 1 << t->row_bits, size->rows.most, t->chunk, bytes, threads);
    const int b_bytes =
        lay_out_factor(&t->b, 1 << t->column_bits, size->columns.most, t->chunk, bytes, threads);
    const int buffers = max_int(t->splits - 1, 1) << t->patch_bits;
    params->smem_bytes = max_int(t->b.offset + b_bytes, buffers * patch_bytes(bytes));
    params->division = divide_tiles(p, t->row_bits, t->column_bits);
    const bool shifts = (a->values.row_stride | b->values.row_stride) % 16 && !a->blocks;
    plan->holds_next = shifts && count_tiles(p, size, t) * threads >= 128 * sms;
    return ak_find_plain_problem(p, &params->plain) ? JOB_JAGGED_PRODUCT_PLAIN
                                                    : JOB_JAGGED_PRODUCT_PATCHES;
}

/* ---- Large tiles ---- */

/* They load less, but start slowly. */
static bool suits_tiles(const jagged_problem *p, const product_size *size) {
    const int least_depth = p->operands[OPERAND_OUT].blocks ? 160 : 80;
    return fmin(size->rows.mean, size->columns.mean) >= 80 && size->depth.mean >= least_depth;
}

static division divide_large_tiles(const jagged_problem *p, int columns) {
    return divide_tiles(p, bits_for(PRODUCT_TILE_ROWS, 0, 8), bits_for(columns, 0, 8));
}

static kernel_job plan_tiles(jagged_plan *plan, int math) {
    plan->main.threads = JAGGED_THREADS;
    plan->params.smem_bytes = product_smem_bytes(product_tile_columns(math));
    plan->params.division = divide_large_tiles(&plan->params.problem, product_tile_columns(math));
    return JOB_JAGGED_PRODUCT_TILES;
}

/* The launches that redo the long samples of a dense product, if it can have any and has too few
 * tiles to fill the device. The first launch then stops at LONG_ROWS. */
static void plan_parts(jagged_plan *plan, ak_call *call) {
    jagged_problem *p = &plan->params.problem;
    const jagged *out = &p->operands[OPERAND_OUT], *b = &p->operands[OPERAND_B];
    const int tiles = divide_large_tiles(p, 64).each.value;
    if (!is_dense(out) || min_i64(b->limit, p->max_length) <= LONG_ROWS || tiles > 32) return;
    const int64_t segments = divide_up(b->limit, SEGMENT_ROWS),
                  size = (int64_t)out->rows * out->columns;
    const int sums = (int)divide_up(size, SUM_ELEMENTS);
    float *parts = ak_reserve(call, size_product(2 * segments, size * sizeof *parts));
    plan->multiplied = (parts_params){*p, parts, tiles};
    plan->summed = (parts_params){*p, parts, sums};
    plan->multiply =
        (launch){.kernel = kernel_for_dtype(JOB_JAGGED_PRODUCT_PARTS, out->values.dtype),
                 .ctas = size ? 2 * segments * tiles : 0,
                 .threads = JAGGED_THREADS,
                 .smem_bytes = PIECE_BYTES + product_smem_bytes(64),
                 .pdl = true};
    plan->sum = (launch){.kernel = only_kernel(JOB_JAGGED_SUM_PARTS),
                         .ctas = segments * sums,
                         .threads = JAGGED_THREADS,
                         .pdl = true};
    p->max_length = LONG_ROWS;
}

void ak_plan_jagged_product(jagged_plan *plan, const gpu *device, ak_call *call) {
    const jagged_problem *p = &plan->params.problem;
    const int math = math_for(p->operands[OPERAND_OUT].values.dtype, p->allow_tf32);
    const product_size size = {extent_of(p, OPERAND_OUT, false), extent_of(p, OPERAND_OUT, true),
                               extent_of(p, OPERAND_A, true)};
    const bool by_tiles = !suits_patches(p) || suits_tiles(p, &size);
    const kernel_job job =
        by_tiles ? plan_tiles(plan, math) : plan_patches(plan, &size, device->sms);
    plan->main.kernel = ak_find_kernel(job, math, 0, 0, false);
    plan_parts(plan, call);
}
