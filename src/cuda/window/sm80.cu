// One pass of window attention by mma.sync, for every dtype; the including file defines PASS.
//
// A CTA keeps one patch of the pair `own`, and streams the blocks of the other pair that it meets:
//
//     S = own[0] block[0]^T      dP = own[1] block[1]^T
//     dQ or dK += dS block[0]    O or dV += P block[1]
//
// A warp skips the blocks that lie above or below the windows of its two rows.
#include "cuda/lib/sm80_mma.cuh"

typedef uint64_t Stride;
#include "cuda/window/scores.cuh"

constexpr sm80_window_shape SHAPE = sm80_window_shape_for(PASS, MATH, HEAD_SIZE);
enum {
    THREADS = 32 * SHAPE.warps,
    OWN_TOKENS = WARP_ROWS * SHAPE.warps,
    BLOCK_TOKENS = SHAPE.block_tokens,
    STAGES = SHAPE.stages,
    SCORES = BLOCK_TOKENS / 2,
    PRODUCTS = window_products(PASS),
};

struct Shared {
    Row own[PRODUCTS][OWN_TOKENS];
    Row block[STAGES][2][BLOCK_TOKENS];
    query_stats stats[STAGES][BLOCK_TOKENS];
    Tile tiles[4];
    Cursor cursor;
};
static_assert(sizeof(Shared) <= SHAPE.smem_bytes && SHAPE.smem_bytes <= SM80_SMEM_LIMIT);
extern __shared__ __align__(128) char dynamic_smem[];
#define smem (*(Shared *)dynamic_smem)

template <int TOKENS> DEVICE void load_patch(Row (&to)[TOKENS], Head head, Spot first) {
    for_each_patch_vector<TOKENS, THREADS, ROW_VECTORS>(
        head, first, [&](int token, int vector, char *at, bool exists) {
            cp_async(
                row_byte(to + token, thread_token<THREADS>(), 16 * thread_vector(), 16 * vector),
                at, exists);
        });
}

struct Block {
    Position corner;
    int member; // of the streamed heads
};

DEVICE Block block_after(const Tile &t, Block b) {
    if ((b.corner.x += PATCH_WIDTH) < t.met[AXIS_X].end) return b;
    b.corner.x = t.corner[AXIS_X];
    if ((b.corner.y += BLOCK_TOKENS / PATCH_WIDTH) < t.met[AXIS_Y].end) return b;
    return {{t.corner[AXIS_Y], b.corner.x}, b.member + 1};
}

DEVICE void load_block(const window_params *params, const Tile &t, int stage, Block b) {
    if (b.member == other_heads(params)) return;
    const int head = t.other_head + b.member;
    const Spot first = spot_at(t, t.met, b.corner, thread_token<THREADS>());
    UNROLL
    for (int i = 0; i < 2; i++)
        load_patch(smem.block[stage][i],
                   head_of(pair_of(params, !OVER_KEYS, i), t, head, columns_of(params, i)), first);
    load_stats<BLOCK_TOKENS, THREADS>(smem.stats[stage], stats_of(params, t, head), first);
}

// Through the warp's own 16 rows.
DEVICE void store_result(const window_params *params, const Tile &t, int which, const float *sum,
                         const float *factor, Row *rows, Position m_tile) {
    write_sum<HEAD_SIZE / 2>(sum, factor, rows);
    __syncwarp();
    for_each_patch_vector<WARP_ROWS, 32, ROW_VECTORS>(
        head_of(result_of(params, which), t, t.head, columns_of(params, which)),
        spot_at(t, t.own, m_tile, thread_token<32>()),
        [&](int token, int vector, char *at, bool exists) {
            const char *from =
                row_byte(rows, thread_token<32>() + token, 16 * thread_vector(), 16 * vector);
            store_if(exists, at, *(const uint4 *)from);
        });
}

DEVICE void sum_rounded_weights(Softmax *softmax, const float *weights) {
    const uint32_t ones[] = {pack_halves(1, 1), pack_halves(1, 1)};
    uint32_t packed[SCORES / 2];
    float sums[4] = {};
    pack_operand<SCORES>(packed, weights);
    UNROLL
    for (int i = 0; i < SCORES / 8; i++) mma_m16n8k16(sums, packed + 4 * i, ones);
    add_rounded_sums(softmax, sums);
}

DEVICE void do_tile(const window_params *params, const Tile &t, int warp, bool split) {
    const Position corner = {t.own[AXIS_Y].begin, t.own[AXIS_X].begin};
    const Position m_tile = {corner.y + 2 * warp, corner.x};
    const int own = warp * WARP_ROWS;
    Block block = {{t.corner[AXIS_Y], t.corner[AXIS_X]}, 0};
    UNROLL
    for (int i = 0; i < PRODUCTS; i++)
        load_patch(smem.own[i],
                   head_of(pair_of(params, OVER_KEYS, i), t, t.head, columns_of(params, i)),
                   spot_at(t, t.own, corner, thread_token<THREADS>()));
    load_block(params, t, 0, block);

    const MTileStats stats = PASS == WINDOW_Q ? find_stats(params, t, m_tile) : MTileStats{};
    const Reach reach = reach_at(params, t, m_tile, {0, 0});
    float first[1][HEAD_SIZE / 2] = {}, second[1][HEAD_SIZE / 2] = {};
    Softmax softmax;
    NO_UNROLL
    for (int stage = 0; block.member < other_heads(params); stage ^= STAGES - 1) {
        await_loads();
        if (STAGES == 2) load_block(params, t, stage ^ 1, block_after(t, block));
        const Visible visible = visible_at(reach, block.corner.y, block.corner.x);
        if (visible.rows << (32 - SCORES) && m_tile.y < t.own[AXIS_Y].end) {
            float s[1][SCORES], weights[1][SCORES];
            const auto keep = [&](int i, float2 pair, bool counts) {
                weights[0][i] = counts ? pair.x : 0;
                weights[0][i + 1] = counts ? pair.y : 0;
            };
            multiply_rows<OVER_KEYS>(s, smem.own[0] + own, smem.block[stage][0]);
            if (PASS == WINDOW_FORWARD) {
                online_softmax<SCORES>(params, &softmax, s[0], visible, second[0], keep);
                if (ROUNDS_WEIGHTS) sum_rounded_weights(&softmax, weights[0]);
            } else {
                if (split)
                    subtract_row_max<SCORES>(params, t, block.member, m_tile, block.corner, s[0]);
                recompute_weights<SCORES>(params, stats, smem.stats[stage], s[0], visible);
                UNROLL
                for (int i = 0; i < SCORES; i += 2)
                    keep(i, {s[0][i], s[0][i + 1]}, visible.rows >> i & 1);
            }
            if (MAKES_SECOND) add_weighted_rows(second, weights, smem.block[stage][1]);
            if (MAKES_FIRST) {
                multiply_rows(s, smem.own[PRODUCTS - 1] + own, smem.block[stage][1]);
                differentiate_weights<SCORES>(stats, smem.stats[stage], weights[0], s[0]);
                add_weighted_rows(first, s, smem.block[stage][0]);
            }
        }
        block = block_after(t, block);
        if (STAGES == 1) {
            __syncthreads();
            load_block(params, t, 0, block);
        }
    }

    const float scale = params->problem.attention.scale, scales[] = {scale, scale};
    float norm[] = {1, 1};
    if (PASS == WINDOW_FORWARD) close_m_tile(params, t, m_tile, softmax, norm);
    if (MAKES_FIRST) store_result(params, t, 0, first[0], scales, smem.own[0] + own, m_tile);
    if (MAKES_SECOND) store_result(params, t, 1, second[0], norm, smem.own[0] + own, m_tile);
}

KERNEL(THREADS, 2)(const __grid_constant__ window_params params) {
    const int warp = uniform(threadIdx.x / 32);
    const bool split = PASS != WINDOW_FORWARD && has_split_rows(&params.problem.attention);
    fill_padding(&params, warp, SHAPE.warps);
    if (threadIdx.x == 0) smem.cursor = first_cursor();
    for (int i = 0;; i = (i + 1) % COUNT_OF(smem.tiles)) {
        __syncthreads();
        if (i == 0) {
            if (warp == 0)
                describe_tiles<1, OWN_TOKENS / PATCH_WIDTH>(&params.problem, &smem.cursor,
                                                            smem.tiles);
            __syncthreads();
        }
        if (smem.tiles[i].kind == Tile::END) return;
        if (smem.tiles[i].kind == Tile::REAL) do_tile(&params, smem.tiles[i], warp, split);
    }
}
