// A row's partial result in flash-decoding: from a warp's accumulator, through their sums, to out
// and lse. A warp combines one row.
//
// Partials keep row_max and sum apart, unlike those of core/merge.h, so combining takes no
// logarithm and loses nothing under huge scores.
#pragma once

#include "core/score.h"
#include "cuda/attention/decode/params.h"
#include "cuda/lib/fragment.cuh"
#include "cuda/ptx/global_memory.cuh"

enum { LANE_COLUMNS = HEAD_SIZE / 32, PARTIAL_FLOATS = partial_floats(HEAD_SIZE) };

struct alignas(min_int(16, 4 * LANE_COLUMNS)) Columns {
    float x[LANE_COLUMNS];
};

// A row's online softmax over some of its keys.
struct Partial {
    Columns o; // the lane's columns of the output, not yet divided by `sum`
    float row_max, sum;
};

DEVICE Partial empty_partial() { return {{}, LOWEST_MAX, 0}; }

// One integer reduction: flipping a negative number's other bits orders floats as integers.
DEVICE float warp_max(float x) {
    const auto ordered = [](int bits) { return bits ^ (bits >> 31 & INT32_MAX); };
    return __int_as_float(ordered(__reduce_max_sync(ALL_LANES, ordered(__float_as_int(x)))));
}

// Adds up to BATCH partials to `total`, with all their loads in flight together. `o` points at the
// lane's columns of the first, and `stats` at its row_max and sum. The strides count floats.
template <int BATCH, int O_STRIDE, int STATS_STRIDE>
DEVICE void add_partials(Partial *total, const float *o, const float *stats, int count) {
    const int own = lane_id() % BATCH;
    float2 max_and_sum = {LOWEST_MAX, 0};
    if (own < count) max_and_sum = *(const float2 *)(stats + own * STATS_STRIDE);
    Columns loaded[BATCH] = {};
    UNROLL
    for (int i = 0; i < BATCH; i++)
        if (i < count) loaded[i] = *(const Columns *)(o + i * O_STRIDE);

    const float row_max = fmaxf(total->row_max, warp_max(max_and_sum.x));
    const float rescale = ex2((total->row_max - row_max) * LOG2_E),
                own_weight = ex2((max_and_sum.x - row_max) * LOG2_E);
    float sum = own_weight * max_and_sum.y;
    UNROLL
    for (int step = 1; step < BATCH; step *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, step);
    total->row_max = row_max;
    total->sum = total->sum * rescale + sum;
    UNROLL
    for (int c = 0; c < LANE_COLUMNS; c++) total->o.x[c] *= rescale;
    UNROLL
    for (int i = 0; i < BATCH; i++) {
        const float weight = __shfl_sync(ALL_LANES, own_weight, i);
        UNROLL
        for (int c = 0; c < LANE_COLUMNS; c++) total->o.x[c] += weight * loaded[i].x[c];
    }
}

// ---- In shared memory, for each warp of a CTA ----

// Columns are swizzled, or the rows would share banks.
DEVICE float *swizzled(float (*rows)[HEAD_SIZE], int row, int column) {
    return &rows[row][column ^ row % 4 * 8];
}

// Stores the first `rows` of an m16 tile. `sum` has only the thread's weights. With EVEN_FIRST,
// each fragment of o has its even columns before its odd ones.
template <bool EVEN_FIRST = false, int WARPS>
DEVICE void store_warp_partials(const float *row_max, const float *sum, const float *o, int rows,
                                float (*to)[HEAD_SIZE], float2 (*stats)[WARPS], int warp) {
    const int pair = lane_id() % 4;
    const float sums[] = {reduce_row_sum(sum[0]), reduce_row_sum(sum[1])};
    __syncwarp();
    UNROLL
    for (int r = 0; r < 2; r++) {
        const int row = lane_id() / 4 + 8 * r;
        if (row >= rows) break;
        stats[row][warp] = {row_max[r], sums[r]};
        UNROLL
        for (int first = 0; first < HEAD_SIZE; first += 16) {
            const float *x = o + first / 2 + 2 * r;
            if (EVEN_FIRST) {
                *(float4 *)swizzled(to, row, first + 4 * pair) = {x[0], x[4], x[1], x[5]};
            } else {
                *(float2 *)swizzled(to, row, first + 2 * pair) = {x[0], x[1]};
                *(float2 *)swizzled(to, row, first + 2 * pair + 8) = {x[4], x[5]};
            }
        }
    }
}

// ---- In the workspace ----

// By four neighbouring lanes. The statistics fill a whole sector, or reading them would first fetch
// the rest from DRAM.
DEVICE void store_partial_stats(float *to, float row_max, float sum) {
    ((float2 *)(to + HEAD_SIZE))[lane_id() % 4] = {row_max, sum};
}

DEVICE void store_partial(float *to, const Partial &partial) {
    ((Columns *)to)[lane_id()] = partial.o;
    if (lane_id() < 4) store_partial_stats(to, partial.row_max, partial.sum);
}

DEVICE void add_stored_partials(Partial *total, const float *from, int count) {
    enum { BATCH = min_int(16, 64 / LANE_COLUMNS) };
    NO_UNROLL
    for (; count > 0; count -= BATCH, from += BATCH * PARTIAL_FLOATS)
        add_partials<BATCH, PARTIAL_FLOATS, PARTIAL_FLOATS>(total, from + lane_id() * LANE_COLUMNS,
                                                            from + HEAD_SIZE, count);
}

// ---- The result ----

struct RowResult {
    char *out;
    float *lse; // optional
    float sink;
};

DEVICE RowResult result_of(const attention_problem *p, int sample, int head, int row, float sink) {
    return {view_at(&p->out, sample, head, row, 0),
            has(&p->lse) ? (float *)view_at(&p->lse, sample, head, row, 0) : NULL, sink};
}

// Stores the lse if `stores`, and returns what turns the row's o into its output.
DEVICE float finish_result(const attention_problem *p, RowResult to, float row_max, float sum,
                           bool stores) {
    const row_result result = finish_row(row_max, sum, to.sink);
    if (to.lse && stores) *to.lse = result.lse;
    return result.norm * p->out_scale;
}

// `total` has the columns from `first` on.
DEVICE void store_result(const attention_problem *p, RowResult to, const Partial &total,
                         ak_dtype dtype, int first = 0) {
    const float norm = finish_result(p, to, total.row_max, total.sum, lane_id() == 0);
    const int column = first + lane_id() * LANE_COLUMNS;
    char *out = to.out + column * p->out.column_stride;
    UNROLL
    for (int c = 0; c < LANE_COLUMNS; c++, out += p->out.column_stride) {
        const float x = total.o.x[c] * norm;
        if (dtype == AK_F32)
            store_if<4>(out, bits_of_float(x), column + c < p->v_head_size);
        else
            store_if<2>(out, dtype == AK_F16 ? f16_of_float(x) : bf16_of_float(x),
                        column + c < p->v_head_size);
    }
}
