// The gradient of the bias: dS, summed over the axes along which the bias is broadcast.
//
// A CTA keeps a tile of that gradient in registers, 16 rows for each warp. Each sample, head and
// block that uses the tile is one term, whose S, dP and dS it recomputes by mma.sync. So nothing as
// large as all the scores is ever stored, and the order of the sum is fixed. A bias with few tiles
// has its terms divided into slices, a CTA for each, which sum_terms.cu adds up.
//
// A bias by distance has one row of tiles, whose terms also lie down their diagonals. In a grid,
// each part of the diagonals has CTAs of its own (core/bias_table.h).
#include "cuda/attention/backward/softmax_backward.cuh"
#include "cuda/attention/backward/tf32_ties.cuh"
#include "cuda/attention/sm80_shape.h"
#include "cuda/lib/sm80_mma.cuh"

constexpr sm80_shape SHAPE = sm80_bias_shape(MATH, HEAD_SIZE);
enum {
    THREADS = 32 * SHAPE.warps,
    TILE_ROWS = SHAPE.tile_rows,
    TILE_KEYS = SHAPE.block_rows,
    SCORES = TILE_KEYS / 2,
};
static_assert(SHAPE.m_tiles == 1 && TILE_ROWS % TILE_KEYS == 0);

struct Shared {
    Row q[TILE_ROWS], grad_out[TILE_ROWS], k[TILE_KEYS], v[TILE_KEYS];
};
static_assert(sizeof(Shared) <= SHAPE.smem_bytes && SHAPE.smem_bytes <= SM80_SMEM_LIMIT);
extern __shared__ __align__(128) char dynamic_smem[];
#define smem (*(Shared *)dynamic_smem)

// The first score of a tile or of a term.
struct ScoreCoord {
    int sample, head, query, key;
    int part;
};

DEVICE void add_term(const backward_params *params, ScoreCoord at, float *sum) {
    const attention_problem *p = &params->problem;
    sequence seq;
    find_sequence(p, is_varlen(p) ? params->scheduler.list->valid : p->samples, at.sample, &seq);
    const range seen = keys_seen_by_any(&seq, at.query, at.query + TILE_ROWS);
    if (at.query >= seq.q_length || is_empty(intersection(seen, {at.key, at.key + TILE_KEYS})))
        return;

    // Keys before those in use are loaded too, but their columns are discarded below.
    const int q_row = seq.q_start + at.query, queries = seq.q_length - at.query;
    const int k_row = seq.k_start + at.key, keys = seen.end - at.key, kv_head = at.head / p->group;
    const auto load = [&](int column) {
        const auto some = [&](auto &to, const view *v, int head, int row, int count, int columns) {
            load_rows<THREADS>(
                to, from_column(rows_at(v, at.sample, head, row, count, columns), column));
        };
        __syncthreads();
        some(smem.q, &p->q, at.head, q_row, queries, p->head_size);
        some(smem.grad_out, &params->grads.out, at.head, q_row, queries, p->v_head_size);
        some(smem.k, &p->k, kv_head, k_row, keys, p->head_size);
        some(smem.v, &p->v, kv_head, k_row, keys, p->v_head_size);
    };
    load(0);
    const int warp_row = threadIdx.x / 32 * WARP_ROWS;
    const RowStats stats = load_row_stats(params, &seq, at.head, at.query + warp_row);
    await_loads();
    round_as_forward<THREADS>(p, smem.q, smem.k);

    float s[1][SCORES], dp[1][SCORES];
    multiply_rows(s, smem.q + warp_row, smem.k);
    multiply_rows(dp, smem.grad_out + warp_row, smem.v);
    if (TAKES_SLICES && is_sliced(p)) {
        load(HEAD_SIZE);
        await_loads();
        add_slice_product(s, smem.q + warp_row, smem.k, p->head_size - HEAD_SIZE);
        add_slice_product(dp, smem.grad_out + warp_row, smem.v, p->v_head_size - HEAD_SIZE);
    }
    const FragmentCoord coord = fragment_coord(p, &seq, at.head, at.query + warp_row, at.key);
    softmax_backward<SCORES, false, SCORE_GRADIENTS, false>(coord, 0, stats, s[0], dp[0], true,
                                                            true, true);
    UNROLL
    for (int i = 0; i < SCORES; i++) {
        const range visible = visible_columns<false>(coord, row_of(i));
        const int query = coord.query + 8 * row_of(i);
        if (query < seq.q_length && column_of(i) >= visible.begin && column_of(i) < visible.end &&
            part_of_pair(query, coord.key + column_of(i), p->bias_grid) == at.part)
            sum[i] += dp[0][i] * p->out_scale;
    }
}

// Along a broadcast axis, each row or column of the tile is one more term of the same element.
// By distance, so is each row.
DEVICE void store_tile(const bias_gradient_params *params, ScoreCoord tile, int slice,
                       const float *sum) {
    const attention_gradients *grads = &params->common.grads;
    const attention_problem *p = &params->common.problem;
    const int rows = p->bias_by_distance ? 1 : grads->bias_rows, columns = params->columns;
    const int row_terms = rows == 1 ? TILE_ROWS : 1;
    const int column_terms = grads->bias_columns == 1 ? TILE_KEYS : 1;
    UNROLL
    for (int i = 0; i < SCORES; i++) {
        const int row = threadIdx.x / 32 * WARP_ROWS + lane_id() / 4 + 8 * row_of(i);
        const int column = lane_id() % 4 * 2 + column_of(i);
        const int query = row_terms > 1 ? 0 : tile.query + row;
        int key = column_terms > 1 ? 0 : tile.key + column;
        if (p->bias_by_distance)
            key = entry_of(key - row + grads->bias_rows - 1, tile.part, p->bias_grid);
        if (query >= rows || (unsigned)key >= columns) continue;
        if (!params->terms) {
            store_float(view_at(&grads->bias, tile.sample, tile.head, query, key),
                        grads->bias.dtype, sum[i]);
            continue;
        }
        const int64_t line = ((int64_t)tile.sample * grads->bias_heads + tile.head) * rows + query;
        const int term = (slice * row_terms + (row & row_terms - 1)) * column_terms +
                         (column & column_terms - 1);
        params->terms[(line * columns + key) * params->element_terms + term] = sum[i];
    }
}

KERNEL(THREADS, HEAD_SIZE == 64 && MATH != MATH_F32 ? 3 : 2)
(const __grid_constant__ bias_gradient_params params) {
    const attention_problem *p = &params.common.problem;
    const attention_gradients *grads = &params.common.grads;
    unsigned id = blockIdx.x;
    ScoreCoord tile;
    tile.part = take_digit(&id, diagonal_parts(p->bias_grid));
    tile.key = params.first_key + take_digit(&id, params.column_tiles) * TILE_KEYS;
    tile.query = take_digit(&id, params.row_tiles) * TILE_ROWS;
    tile.head = take_digit(&id, grads->bias_heads);
    tile.sample = take_digit(&id, grads->bias_samples);
    const int slice = id;

    const int samples = grads->bias_samples == 1 ? p->samples : 1;
    const int heads = grads->bias_heads == 1 ? p->heads : 1;
    const int64_t terms = (int64_t)samples * heads * params.query_blocks * params.key_blocks;
    float sum[SCORES] = {};
    NO_UNROLL
    for (int64_t term = slice; term < terms; term += params.slices) {
        ScoreCoord at = tile;
        uint64_t rest = term;
        at.key += take_digit(&rest, params.key_blocks) * TILE_KEYS;
        at.query += take_digit(&rest, params.query_blocks) * TILE_ROWS;
        if (p->bias_by_distance) at.key += at.query;
        at.head += take_digit(&rest, heads);
        at.sample += rest;
        add_term(&params.common, at, sum);
    }
    store_tile(&params, tile, slice, sum);
}
