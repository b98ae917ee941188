// What a warp of a window pass does between its GEMMs: masks, online softmax, and its backward.
//
// The warp's m16 tile is two rows of 8 resident tokens. A thread has the token at lane / 4 in both,
// and holds its scores with two neighbouring tokens in each row of the streamed block.
#pragma once

#include "cuda/attention/backward/split_lse.h"
#include "cuda/lib/stale_max.cuh"
#include "cuda/lib/vector.cuh"
#include "cuda/window/patches.cuh"

// ---- Masking: a window is an interval on each axis, so rows and columns are tested apart ----

DEVICE range streamed_on(const window_params *params, const WindowTile &t, int axis, int position) {
    return streamed_range(params->problem.rules[axis], t.on.length[axis], KEYS_RESIDENT, position);
}

// A block's place relative to the windows, and their size. x is the column of the thread's first
// score. y is the row of the score that has the lane's number, so that one ballot tests all rows.
struct MaskBounds {
    unsigned y, height, x, width;
};

DEVICE MaskBounds mask_bounds(const window_params *params, const WindowTile &t, Position m_tile,
                              Position corner) {
    const range rows = streamed_on(params, t, AXIS_Y, m_tile.y + row_of(lane_id()));
    const range columns = streamed_on(params, t, AXIS_X, m_tile.x + lane_id() / 4);
    MaskBounds r;
    r.y = corner.y + lane_id() / 4 - rows.begin, r.height = rows.end - rows.begin;
    r.x = corner.x + lane_id() % 4 * 2 - columns.begin, r.width = columns.end - columns.begin;
    return r;
}

// Score i is visible if bit i of `rows` is set, and so is columns[i % 2].
struct FragmentMask {
    unsigned rows;
    bool columns[2];
};

DEVICE FragmentMask mask_at(MaskBounds r, int dy, int dx) {
    return {__ballot_sync(ALL_LANES, r.y + dy < r.height),
            {r.x + dx < r.width, r.x + dx + 1 < r.width}};
}

// The token of the thread's row r, or -1 if that lies outside the tile.
DEVICE int resident_token(const WindowTile &t, Position m_tile, int r) {
    const int y = m_tile.y + r, x = m_tile.x + lane_id() / 4;
    return y < t.resident[AXIS_Y].end && x < t.resident[AXIS_X].end ? token_at(&t.on, y, x) : -1;
}

// ---- The forward's online softmax, against a stale maximum: see lib/stale_max.cuh ----
//
// A window's first block holds few of a row's keys, so raising row_max for every key that might
// dominate would redo most blocks. Instead the output is divided by the sum of the weights as P V
// takes them, which cancels their rounding. So row_max rises only when a thread's weights for a
// block sum to more than MAX_BLOCK_SUM: what fp16 holds, or what costs float32 no accuracy.
constexpr float MAX_BLOCK_SUM = MATH == MATH_BF16 ? 0x1p40F : 0x1p15F;
constexpr bool ROUNDS_WEIGHTS = MATH != MATH_F32;

struct WindowSoftmax {
    float row_max[2] = {LOWEST_MAX, LOWEST_MAX}; // of Q K^T, times the scale's sign
    float terms[2] = {};                         // each row's first_try_term
    float sum[2] = {};                           // of this thread's weights only
    float rounded_sum[2] = {};                   // of the whole row, as P V takes the weights
    bool started = false;
};

// Raises row_max in the rows whose `block_sum` is too large, rescales their sums and O, and leaves
// s and `terms` ready for the redo.
template <int COUNT>
DEVICE void raise_row_max(float scale_log2, WindowSoftmax *row, const float *block_sum,
                          FragmentMask mask, float *s, float *terms, float *o) {
    // The largest score comes from the smallest product if the scale is negative.
    const float sign = copysignf(1, scale_log2), to_log2 = fabsf(scale_log2);
    const float none = sign * -INFINITY;
    float top[] = {none, none, none, none}, rescale[2] = {};
    bool shifts = false;
    const auto search = [&](float (*extreme)(float, float)) {
        UNROLL
        for (int i = 0; i < COUNT; i++)
            if (mask.rows >> i / 2 * 2 & 1) top[i % 4] = extreme(top[i % 4], s[i]);
    };
    if (sign < 0)
        search(fminf);
    else
        search(fmaxf);
    UNROLL
    for (int i = 0; i < 4; i++)
        top[i] = fmaxf(row->row_max[row_of(i)], mask.columns[i % 2] ? top[i] * sign : -INFINITY);
    UNROLL
    for (int r = 0; r < 2; r++) {
        const float highest = reduce_row_max<4>(top, r);
        float row_max = highest;
        if (row->started) {
            if (!any_in_row(block_sum[r] > MAX_BLOCK_SUM)) row_max = row->row_max[r];
            rescale[r] = rescale_factor(row->row_max[r], row_max, to_log2);
        }
        row->row_max[r] = row_max;
        terms[r] = row->terms[r] = first_try_term(row_max, to_log2);
        shifts |= is_huge(row_max, to_log2) && row_max != LOWEST_MAX;
    }
    if (__builtin_expect(__any_sync(ALL_LANES, shifts), 0)) {
        const Exponent rows[] = {exponent_for(row->row_max[0], to_log2),
                                 exponent_for(row->row_max[1], to_log2)};
        terms[0] = -rows[0].offset, terms[1] = -rows[1].offset;
        UNROLL
        for (int i = 0; i < COUNT; i++) s[i] -= sign * rows[row_of(i)].shift;
    }
    if (!row->started) return;
    UNROLL
    for (int r = 0; r < 2; r++) row->sum[r] *= rescale[r], row->rounded_sum[r] *= rescale[r];
    UNROLL
    for (int i = 0; i < HEAD_SIZE / 2; i++) o[i] *= rescale[row_of(i)];
}

// Calls emit(i, weights, whether they are visible) for the pair of weights from each even score i,
// and again after a redo. A column's mask is a term of the exponent, and so costs nothing for each
// score.
template <int COUNT, typename Emit>
DEVICE void online_softmax(const window_params *params, WindowSoftmax *row, float *s,
                           FragmentMask mask, float *o, Emit emit) {
    float sum[2] = {}, terms[] = {row->terms[0], row->terms[1]};
    const auto weight = [&](int i) {
        const float term = mask.columns[i % 2] ? terms[row_of(i)] : -INFINITY;
        return ex2(fmaf(s[i], params->scale_log2, term));
    };
    const auto exponentiate_rows = [&](unsigned rows) {
        sum[0] = sum[1] = -0.0F;
        UNROLL
        for (int i = 0; i < COUNT; i += 2) {
            const float2 pair = {weight(i), weight(i + 1)};
            if (rows >> i & 1) sum[row_of(i)] += pair.x + pair.y;
            emit(i, pair, rows >> i & 1);
        }
    };
    NO_UNROLL
    for (bool redo = !row->started;; redo = true) {
        if (redo) raise_row_max<COUNT>(params->scale_log2, row, sum, mask, s, terms, o);
        if (COUNT == 32 && mask.rows == ~0U)
            exponentiate_rows(~0U);
        else
            exponentiate_rows(mask.rows);
        if (redo || !__any_sync(ALL_LANES, fmaxf(sum[0], sum[1]) > MAX_BLOCK_SUM)) break;
    }
    UNROLL
    for (int r = 0; r < 2; r++) row->sum[r] += sum[r];
    row->started = true;
}

// `sums` is the product of a block's rounded weights with 8 columns of ones.
DEVICE void add_rounded_sums(WindowSoftmax *row, const float *sums) {
    UNROLL
    for (int r = 0; r < 2; r++) row->rounded_sum[r] += sums[2 * r];
}

// The forward's epilogue: stores the lse, and gives the factors that turn P V into the output.
DEVICE void finish_softmax(const window_params *params, const WindowTile &t, Position m_tile,
                           const WindowSoftmax &row, float *norm) {
    const float sum[] = {reduce_row_sum(row.sum[0]), reduce_row_sum(row.sum[1])};
    UNROLL
    for (int r = 0; r < 2; r++)
        norm[r] = sum[r] == 0 ? 0 : __fdividef(1, ROUNDS_WEIGHTS ? row.rounded_sum[r] : sum[r]);
    const attention_problem *p = &params->problem.attention;
    if (!has(&p->lse)) return;
    const int r = lane_id() % 2, token = resident_token(t, m_tile, r);
    const Exponent row_max =
        exponent_for(r ? row.row_max[1] : row.row_max[0], fabsf(params->scale_log2));
    if (token >= 0 && lane_id() % 4 < 2)
        *(float *)view_at(&p->lse, t.sample, t.head, token, 0) =
            fmaf(row_max.shift, fabsf(p->scale),
                 fmaf(row_max.offset, LN_2, __logf(r ? sum[1] : sum[0])));
}

// ---- The backward ----

struct MTileStats {
    query_stats row[2];
};

// Loads the lse of an m16 tile of queries and computes delta = rowsum(dO * O). Also stores both for
// the passes with resident keys.
DEVICE MTileStats find_stats(const window_params *params, const WindowTile &t, Position m_tile) {
    const attention_problem *p = &params->problem.attention;
    const attention_gradients *grads = &params->grads;
    constexpr int AT_ONCE = min_int(ROW_VECTORS / 4, 4);
    // So that all loads go out together, a row outside the tile repeats the tile's first.
    const int tokens[] = {resident_token(t, m_tile, 0), resident_token(t, m_tile, 1)};
    const auto row = [&](const view *v, int r) {
        const int first = token_at(&t.on, t.resident[AXIS_Y].begin, t.resident[AXIS_X].begin);
        return view_at(v, t.sample, t.head, tokens[r] < 0 ? first : tokens[r], 0);
    };
    const int vectors = p->v_head_size / VECTOR_ELEMENTS;
    float lse[2], grad_lse[2] = {}, dots[2] = {};
    UNROLL
    for (int r = 0; r < 2; r++) {
        lse[r] = __ldg((float *)row(&p->lse, r));
        if (has(&grads->lse)) grad_lse[r] = __ldg((float *)row(&grads->lse, r));
    }
    NO_UNROLL
    for (int done = 0; done < ROW_VECTORS; done += 4 * AT_ONCE) {
        const int first = done + lane_id() % 4;
        uint4 bits[2 * AT_ONCE][2];
        UNROLL
        for (int i = 0; i < 2 * AT_ONCE; i++) {
            const int vector = min(first + i / 2 * 4, vectors - 1);
            bits[i][0] = __ldg((uint4 *)row(&p->out, i % 2) + vector);
            bits[i][1] = __ldg((uint4 *)row(&grads->out, i % 2) + vector);
        }
        UNROLL
        for (int i = 0; i < 2 * AT_ONCE; i++) {
            const Vector out = unpack_vector(bits[i][0]), grad = unpack_vector(bits[i][1]);
            float dot = 0;
            UNROLL
            for (int j = 0; j < VECTOR_WIDTH; j++) dot = fmaf(out.x[j], grad.x[j], dot);
            dots[i % 2] += first + i / 2 * 4 < vectors ? dot : 0;
        }
    }
    MTileStats stats;
    UNROLL
    for (int r = 0; r < 2; r++) {
        stats.row[r] = {backward_lse(lse[r]) * LOG2_E, reduce_row_sum(dots[r]) - grad_lse[r]};
        if (tokens[r] >= 0 && lane_id() % 4 == 0)
            stats_of(params, t, t.head)[tokens[r]] = stats.row[r];
    }
    return stats;
}

// The statistics of score i's query, which is in the streamed block if keys are resident.
DEVICE query_stats stats_for(const MTileStats &resident, const query_stats *streamed, int i) {
    if (!KEYS_RESIDENT) return resident.row[row_of(i)];
    const float4 two = ((const float4 *)streamed)[i / 4 * 4 + lane_id() % 4];
    return i % 2 ? query_stats{two.z, two.w} : query_stats{two.x, two.y};
}

// For the rare call with huge scores (has_split_rows), whose lse was split into a row maximum and a
// log-sum. The other rows have a maximum of 0.
template <int COUNT>
DEVICE void subtract_row_max(const window_params *params, const WindowTile &t, int member,
                             Position m_tile, Position block, float *s) {
    const float *row_max =
        (const float *)view_at(&params->problem.attention.row_max, t.sample,
                               KEYS_RESIDENT ? t.streamed_head + member : t.head, 0, 0);
    const unsigned lane = fresh_lane_id();
    const TokenCoord first = KEYS_RESIDENT ? token_coord(t, t.streamed, block, lane % 4 * 2)
                                           : token_coord(t, t.resident, m_tile, lane / 4);
    UNROLL
    for (int i = 0; i < COUNT; i++) {
        const TokenCoord query =
            KEYS_RESIDENT ? moved_by(first, i / 4, i % 2) : moved_by(first, row_of(i), 0);
        s[i] -= exists(query) ? row_max[query.token] : 0;
    }
}

// P = exp(S - lse). Masked rows are left to the caller, and may hold anything.
template <int COUNT>
DEVICE void recompute_weights(const window_params *params, const MTileStats &resident,
                              const query_stats *streamed, float *s, FragmentMask mask) {
    UNROLL
    for (int i = 0; i < COUNT; i++) {
        const float shift = mask.columns[i % 2] ? -stats_for(resident, streamed, i).lse : -INFINITY;
        s[i] = ex2(fmaf(s[i], params->scale_log2, shift));
    }
}

// dS = P * (dP - delta), in place of dP.
template <int COUNT>
DEVICE void differentiate_weights(const MTileStats &resident, const query_stats *streamed,
                                  const float *weights, float *grads) {
    UNROLL
    for (int i = 0; i < COUNT; i++)
        grads[i] = weights[i] * (grads[i] - stats_for(resident, streamed, i).delta);
}
