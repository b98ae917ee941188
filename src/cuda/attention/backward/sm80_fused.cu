// The attention backward by mma.sync in five products, for 16-bit heads. pass.cuh has the maths.
//
// A CTA keeps a tile of keys, with K in shared memory and V in registers, and streams blocks of
// queries. dS passes through shared memory to dQ, which is summed by atomic additions in any order.
//
// ldmatrix keeps up with the tensor cores only if each fragment serves two m16 tiles. With a NARROW
// head, a warp has the registers for the dK and dV of two, and multiplies its own P and dS. With a
// wider one P is stored too, and the warps divide each kind of product in another way:
//
//     S and dP, transposed      by keys and queries
//     dV += P dO, dK += dS Q    four warps for each, by keys and columns
//     dQ += dS K                by queries and columns
#include "cuda/attention/backward/sm80_fused.h"

#include "cuda/attention/backward/sm80_steps.cuh"

constexpr sm80_fused_shape SHAPE = sm80_fused_shape_for(HEAD_SIZE);
constexpr bool NARROW = SHAPE.warps == 4, HOLDS_K = NARROW && !SCORE_MODS;
enum {
    WARPS = SHAPE.warps,
    THREADS = 32 * WARPS,
    TILE_KEYS = SHAPE.tile_keys,
    BLOCK_ROWS = SHAPE.block_rows,
    STAGES = SHAPE.stages,
    // A warp's part of the scores, of which it makes RUN queries at a time.
    M_TILES = NARROW ? 2 : 1,
    KEY_WARPS = TILE_KEYS / (M_TILES * WARP_ROWS),
    WARP_QUERIES = BLOCK_ROWS * KEY_WARPS / WARPS,
    RUN = min_int(WARP_QUERIES, SCORE_MODS ? 16 : 32 / M_TILES),
    // Its parts of the gradients have two m16 tiles, and this many steps of columns.
    KV_PARTS = NARROW ? 2 : 1,
    KV_STEPS = STEPS * TILE_KEYS / 32 / 4,
    Q_STEPS = STEPS * BLOCK_ROWS / 32 / WARPS,
};

// 16 keys by 16 queries, as four 8 x 8 matrices: a register of each lane in each.
typedef uint32_t StoredFragment[4][32];
typedef StoredFragment StoredScores[TILE_KEYS / 16][BLOCK_ROWS / 16];

enum { OF_K, OF_V }; // a gradient; also its factors, dS and Q or else P and dO

struct Shared {
    Row k[TILE_KEYS];
    Row streamed[STAGES][2][BLOCK_ROWS];
    StoredScores scores[2]; // dS and P, or if NARROW two stages of dS
    m_tile_stats stats[STAGES][BLOCK_ROWS / WARP_ROWS];
    TileState tile;
};
static_assert(sizeof(Shared) <= SHAPE.smem_bytes);
static_assert(SHAPE.ctas_per_sm * (SHAPE.smem_bytes + 1024) <= SM80_SMEM_LIMIT + 1024);
extern __shared__ __align__(128) char dynamic_smem[];
#define smem (*(Shared *)dynamic_smem)

// V comes in, and dV leaves, through the streamed rows.
static_assert(STAGES * 2 * BLOCK_ROWS == TILE_KEYS);
DEVICE auto &resident_rows(int which) { return which ? *(Row(*)[TILE_KEYS])smem.streamed : smem.k; }

struct Warp {
    Fragment held[2][M_TILES][STEPS];      // of K and V
    float sums[KV_PARTS][2][8 * KV_STEPS]; // of dK and dV
    range unmasked;                        // queries
    int index;
    bool split_rows;
};

DEVICE int first_key(const Warp *w) { return w->index % KEY_WARPS * M_TILES * WARP_ROWS; }

// Which gradient one of a warp's sums is of, and where in that it starts.
struct Part {
    int which, m_tile, step;
};

DEVICE Part kv_part(const Warp *w, int part) {
    enum { ROW_WARPS = TILE_KEYS / 32 };
    return {NARROW ? part : w->index / 4, w->index % ROW_WARPS * 2,
            w->index % 4 / ROW_WARPS * KV_STEPS};
}

// ---- Products ----

template <bool TRANSPOSED> DEVICE Fragment load_fragment(const StoredFragment &from) {
    Fragment a;
    const int matrix = TRANSPOSED ? lane_id() / 16 + lane_id() / 8 % 2 * 2 : lane_id() / 8;
    (TRANSPOSED ? ldmatrix_x4_trans : ldmatrix_x4)(a.r, from[matrix] + lane_id() % 8 * 4);
    return a;
}

// The warp's scores of the block's queries from `first` on.
DEVICE void store_scores(const Warp *w, StoredScores &to, int first,
                         const float (&x)[M_TILES][RUN / 2]) {
    UNROLL
    for (int i = 0; i < M_TILES * RUN / 16; i++) {
        const int m = i % M_TILES, n = i / M_TILES;
        const Fragment a = left_from_scores(x[m] + 8 * n);
        UNROLL
        for (int j = 0; j < 4; j++)
            to[first_key(w) / 16 + m][first / 16 + n][j][lane_id()] = a.r[j];
    }
}

// Makes P and dS for RUN of the block's queries, from `first` on.
DEVICE void make_scores(const backward_params *params, const Warp *w, Step step, int stage,
                        int first, float (&s)[M_TILES][RUN / 2], float (&dp)[M_TILES][RUN / 2]) {
    const TileState *t = &smem.tile;
    const int key = first_key(w), query = step.row + first;
    if (HOLDS_K)
        multiply_held_rows(s, w->held[OF_K], smem.streamed[stage][OF_K] + first);
    else
        multiply_rows(s, smem.k + key, smem.streamed[stage][OF_K] + first);
    multiply_held_rows(dp, w->held[OF_V], smem.streamed[stage][OF_V] + first);
    const auto softmax = [&](bool mask_start, bool mask_end, bool split_rows) {
        UNROLL
        for (int m = 0; m < M_TILES; m++)
            softmax_backward<RUN / 2, true, PRODUCT_GRADIENTS>(
                fragment_coord<true>(&params->problem, &t->seq, step.head, query,
                                     t->work.resident.begin + key + WARP_ROWS * m),
                params->scale_log2, &smem.stats[stage][first / WARP_ROWS], s[m], dp[m], mask_start,
                mask_end, split_rows);
    };
    const bool mask_start = query < w->unmasked.begin, mask_end = w->unmasked.end < query + RUN;
    if (SCORE_MODS || __builtin_expect(mask_start | mask_end | w->split_rows, 0))
        softmax(mask_start, mask_end, w->split_rows);
    else
        softmax(false, false, false);
}

// sum += left(m, n) (rows 16 n on), over DEPTH fragments and the columns from `first_step` on.
template <int DEPTH, int SIZE, typename Left>
DEVICE void add_products(float (&sum)[2][SIZE], Left left, Row *rows, int first_step) {
    UNROLL
    for (int n = 0; n < DEPTH; n++) {
        const Fragment a[] = {left(0, n), left(1, n)};
        UNROLL
        for (int i = 0; i < SIZE / 8; i++) {
            const Fragment b = right_down_rows(rows + 16 * n, first_step | i);
            UNROLL
            for (int m = 0; m < 2; m++) multiply_add(sum[m] + 8 * i, a[m], b);
        }
    }
}

DEVICE void add_to_grad_q(const sm80_fused_params *params, const Warp *w, Step step,
                          const StoredScores &ds) {
    enum { ROW_WARPS = BLOCK_ROWS / 32, M_TILE_FLOATS = WARP_ROWS * HEAD_SIZE };
    const sequence *seq = &smem.tile.seq;
    const int m_tile = w->index % ROW_WARPS * 2, first_step = w->index / ROW_WARPS * Q_STEPS;
    float sum[2][8 * Q_STEPS] = {};
    add_products<TILE_KEYS / 16>(
        sum, [&](int m, int n) { return load_fragment<true>(ds[n][m_tile + m]); }, smem.k,
        first_step);
    const int64_t first = first_m_tile(&params->common.problem, seq, step.head, 0) +
                          (unsigned)step.row / WARP_ROWS + m_tile;
    float *to = params->grad_q_sums + first * M_TILE_FLOATS + first_step * 8 * 32 + lane_id();
    UNROLL
    for (int m = 0; m < 2; m++) {
        if (step.row + WARP_ROWS * (m_tile + m) >= seq->q_length) break;
        UNROLL
        for (int i = 0; i < 8 * Q_STEPS; i++) atomicAdd(to + m * M_TILE_FLOATS + 32 * i, sum[m][i]);
    }
}

// ---- Mainloops ----

DEVICE Step uniform(Step step) { return {uniform(step.row), uniform(step.head)}; }

DEVICE void load_step(const backward_params *params, int stage, Step at) {
    load_block<THREADS>(params, &smem.tile, at, smem.streamed[stage], smem.stats[stage]);
}

// dQ runs a step late, so that one barrier serves both the loads and dS.
DEVICE void run_narrow(const sm80_fused_params *all, Warp *w, Step step, int end) {
    const backward_params *params = &all->common;
    Step before = {end};
    NO_UNROLL
    for (int stage = 0; step.row < end || before.row < end; stage ^= 1) {
        const Step next = uniform(next_step<BLOCK_ROWS>(params, &smem.tile, step));
        await_loads();
        load_step(params, stage ^ 1, next);
        if (before.row < end) add_to_grad_q(all, w, before, smem.scores[stage ^ 1]);
        NO_UNROLL
        for (int first = 0; first < BLOCK_ROWS && step.row < end; first += RUN) {
            float x[2][M_TILES][RUN / 2];
            make_scores(params, w, step, stage, first, x[OF_V], x[OF_K]);
            store_scores(w, smem.scores[stage], first, x[OF_K]);
            UNROLL
            for (int which = KV_PARTS - 1; which >= 0; which--)
                add_products<RUN / 16>(
                    w->sums[which],
                    [&](int m, int n) { return left_from_scores(x[which][m % M_TILES] + 8 * n); },
                    smem.streamed[stage][which] + first, 0);
        }
        before = step;
        step = next;
    }
}

// There is no room for a second stage, so the next block loads under dQ.
DEVICE void run_wide(const sm80_fused_params *all, Warp *w, Step step, int end) {
    const backward_params *params = &all->common;
    NO_UNROLL
    while (step.row < end) {
        const Step next = uniform(next_step<BLOCK_ROWS>(params, &smem.tile, step));
        await_loads();
        NO_UNROLL
        for (int run = 0; run < WARP_QUERIES; run += RUN) {
            const int first = w->index / KEY_WARPS * WARP_QUERIES + run;
            float p[M_TILES][RUN / 2], ds[M_TILES][RUN / 2];
            make_scores(params, w, step, 0, first, p, ds);
            store_scores(w, smem.scores[OF_V], first, p);
            store_scores(w, smem.scores[OF_K], first, ds);
        }
        __syncthreads();
        const Part part = kv_part(w, 0);
        add_products<BLOCK_ROWS / 16>(
            w->sums[0],
            [&](int m, int n) {
                return load_fragment<false>(smem.scores[part.which][part.m_tile + m][n]);
            },
            smem.streamed[0][part.which], part.step);
        __syncthreads();
        load_step(params, 0, next);
        add_to_grad_q(all, w, step, smem.scores[OF_K]);
        step = next;
    }
}

// ---- A tile's start and end ----

DEVICE void start_warp(const backward_params *params, Warp *w) {
    const TileState *t = &smem.tile;
    UNROLL
    for (int which = 0; which < 2; which++)
        load_resident<THREADS>(params, t, which, resident_rows(which));
    *w = {.index = uniform(threadIdx.x / 32), .split_rows = uniform(t->split_rows) != 0};
    const int key = t->work.resident.begin + first_key(w);
    const range unmasked = unmasked_rows<true>(&t->seq, key, key + M_TILES * WARP_ROWS);
    w->unmasked = {uniform(unmasked.begin), uniform(unmasked.end)};
    await_loads();
    UNROLL
    for (int which = HOLDS_K ? OF_K : OF_V; which < 2; which++) {
        UNROLL
        for (int i = 0; i < M_TILES * STEPS; i++)
            w->held[which][i / STEPS][i % STEPS] = left_from_rows(
                resident_rows(which) + first_key(w) + i / STEPS * WARP_ROWS, i % STEPS);
    }
    __syncthreads();
}

DEVICE void store_gradients(const backward_params *params, const Warp *w) {
    const attention_problem *p = &params->problem;
    const TileState *t = &smem.tile;
    __syncthreads();
    UNROLL
    for (int i = 0; i < KV_PARTS * 2 * KV_STEPS; i++) {
        const int step = i % KV_STEPS, m = i / KV_STEPS % 2, own = i / KV_STEPS / 2;
        const Part part = kv_part(w, own);
        const float factor = part.which == OF_K ? p->product_scale : p->value_scale;
        float x[8];
        UNROLL
        for (int j = 0; j < 8; j++) x[j] = w->sums[own][m][8 * step + j] * factor;
        write_fragment(resident_rows(part.which) + WARP_ROWS * (part.m_tile + m), part.step | step,
                       x);
    }
    __syncthreads();
    const int warp = fresh_thread_id() / 32, which = warp % 2;
    UNROLL
    for (int i = 0; i < 2 * TILE_KEYS / WARP_ROWS; i += WARPS) {
        const int row = (i + warp) / 2 * WARP_ROWS;
        store_m_tile(resident_rows(which) + row,
                     rows_of(t, which == OF_K ? &params->grads.k : &params->grads.v, true, t->head,
                             {t->work.resident.begin + row, t->work.resident.end},
                             columns_of(params, which)));
    }
}

KERNEL(THREADS, SHAPE.ctas_per_sm)(const __grid_constant__ sm80_fused_params all) {
    const backward_params *params = &all.common;
    if (!start_tile(params, &smem.tile)) return;
    Warp w;
    start_warp(params, &w);
    const Step first = uniform(first_step<BLOCK_ROWS>(params, &smem.tile));
    const int end = uniform(smem.tile.work.streamed.end);
    load_step(params, 0, first);
    if (NARROW)
        run_narrow(&all, &w, first, end);
    else
        run_wide(&all, &w, first, end);
    store_gradients(params, &w);
}
