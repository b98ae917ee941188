// One pass of window attention by mma.sync, for every dtype. variants.cmake defines PASS.
//
// A pass keeps a tile of one side resident in shared memory, and streams past it the blocks of the
// other side that its windows touch. The sides are (Q, dO) and (K, V):
//
//     S = resident[0] streamed[0]^T    P = exp(scale * S - lse)    O or dV  += P streamed[1]
//     dP = resident[1] streamed[1]^T   dS = P * (dP - delta)       dQ or dK += dS streamed[0]
//
// The forward and WINDOW_Q have resident queries, and the other passes resident keys. The forward
// makes P by an online softmax. Each result has one writer, so there are no atomics.
//
// A tile is a patch of 8 x 8 tokens of one head, or 4 x 8 for the widest heads, and each warp has
// two of its rows as an m16 tile. A block is 4 x 8 or 2 x 8 tokens. All warps load by cp.async, one
// block ahead if two stages fit, and meet at a __syncthreads for each block. A warp skips the GEMMs
// of blocks above or below its windows. Warp 0 describes the CTA's tiles, four at a time.
#include "cuda/lib/sm80_mma.cuh"

typedef uint64_t Stride;
#include "cuda/window/scores.cuh"

constexpr sm80_window_shape SHAPE = sm80_window_shape_for(PASS, MATH, HEAD_SIZE);
enum {
    THREADS = 32 * SHAPE.warps,
    RESIDENT_TOKENS = WARP_ROWS * SHAPE.warps,
    BLOCK_TOKENS = SHAPE.block_tokens,
    STAGES = SHAPE.stages,
    SCORES = BLOCK_TOKENS / 2,
    RESIDENT_OPERANDS = window_resident_operands(PASS),
};

struct Shared {
    Row resident[RESIDENT_OPERANDS][RESIDENT_TOKENS];
    Row streamed[STAGES][2][BLOCK_TOKENS];
    query_stats stats[STAGES][BLOCK_TOKENS];
    WindowTile tiles[4];
    TileScheduler scheduler;
};
static_assert(sizeof(Shared) <= SHAPE.smem_bytes && SHAPE.smem_bytes <= SM80_SMEM_LIMIT);
extern __shared__ __align__(128) char dynamic_smem[];
#define smem (*(Shared *)dynamic_smem)

template <int TOKENS> DEVICE void load_patch(Row (&to)[TOKENS], HeadView head, TokenCoord first) {
    for_each_patch_vector<TOKENS, THREADS, ROW_VECTORS>(
        head, first, [&](int token, int vector, char *at, bool exists) {
            cp_async(
                row_byte(to + token, thread_token<THREADS>(), 16 * thread_vector(), 16 * vector),
                at, exists);
        });
}

struct Block {
    Position corner;
    int member; // of the GQA group, if queries are streamed
};

DEVICE Block block_after(const WindowTile &t, Block b) {
    if ((b.corner.x += PATCH_WIDTH) < t.streamed[AXIS_X].end) return b;
    b.corner.x = t.block_origin[AXIS_X];
    if ((b.corner.y += BLOCK_TOKENS / PATCH_WIDTH) < t.streamed[AXIS_Y].end) return b;
    return {{t.block_origin[AXIS_Y], b.corner.x}, b.member + 1};
}

DEVICE void load_block(const window_params *params, const WindowTile &t, int stage, Block b) {
    if (b.member == streamed_heads(params)) return;
    const int head = t.streamed_head + b.member;
    const TokenCoord first = token_coord(t, t.streamed, b.corner, thread_token<THREADS>());
    UNROLL
    for (int i = 0; i < 2; i++)
        load_patch(smem.streamed[stage][i],
                   head_view(operand_of(params, !KEYS_RESIDENT, i), t, head, columns_of(params, i)),
                   first);
    load_stats<BLOCK_TOKENS, THREADS>(smem.stats[stage], stats_of(params, t, head), first);
}

// The epilogue's store, staged in the warp's 16 resident rows.
DEVICE void store_result(const window_params *params, const WindowTile &t, int which,
                         const float *sum, const float *factor, Row *rows, Position m_tile) {
    write_sum<HEAD_SIZE / 2>(sum, factor, rows);
    __syncwarp();
    for_each_patch_vector<WARP_ROWS, 32, ROW_VECTORS>(
        head_view(result_of(params, which), t, t.head, columns_of(params, which)),
        token_coord(t, t.resident, m_tile, thread_token<32>()),
        [&](int token, int vector, char *at, bool exists) {
            const char *from =
                row_byte(rows, thread_token<32>() + token, 16 * thread_vector(), 16 * vector);
            store_streaming_if(exists, at, *(const uint4 *)from);
        });
}

// Sums each row's weights as P V takes them, by an MMA with ones.
DEVICE void sum_rounded_weights(WindowSoftmax *softmax, const float *weights) {
    const uint32_t ones[] = {pack_halves(1, 1), pack_halves(1, 1)};
    uint32_t packed[SCORES / 2];
    float sums[4] = {};
    pack_operand<SCORES>(packed, weights);
    UNROLL
    for (int i = 0; i < SCORES / 8; i++) mma_m16n8k16(sums, packed + 4 * i, ones);
    add_rounded_sums(softmax, sums);
}

DEVICE void compute_tile(const window_params *params, const WindowTile &t, int warp,
                         bool has_row_max) {
    const Position corner = {t.resident[AXIS_Y].begin, t.resident[AXIS_X].begin};
    const Position m_tile = {corner.y + 2 * warp, corner.x};
    const int row = warp * WARP_ROWS;
    Block block = {{t.block_origin[AXIS_Y], t.block_origin[AXIS_X]}, 0};
    UNROLL
    for (int i = 0; i < RESIDENT_OPERANDS; i++)
        load_patch(
            smem.resident[i],
            head_view(operand_of(params, KEYS_RESIDENT, i), t, t.head, columns_of(params, i)),
            token_coord(t, t.resident, corner, thread_token<THREADS>()));
    load_block(params, t, 0, block);

    const MTileStats stats = PASS == WINDOW_Q ? find_stats(params, t, m_tile) : MTileStats{};
    const MaskBounds bounds = mask_bounds(params, t, m_tile, {0, 0});
    float acc_ds[1][HEAD_SIZE / 2] = {}, acc_pv[1][HEAD_SIZE / 2] = {};
    WindowSoftmax softmax;
    // The mainloop.
    NO_UNROLL
    for (int stage = 0; block.member < streamed_heads(params); stage ^= STAGES - 1) {
        await_loads();
        if (STAGES == 2) load_block(params, t, stage ^ 1, block_after(t, block));
        const FragmentMask mask = mask_at(bounds, block.corner.y, block.corner.x);
        if (mask.rows << (32 - SCORES) && m_tile.y < t.resident[AXIS_Y].end) {
            float s[1][SCORES], weights[1][SCORES];
            const auto emit = [&](int i, float2 pair, bool visible) {
                weights[0][i] = visible ? pair.x : 0;
                weights[0][i + 1] = visible ? pair.y : 0;
            };
            multiply_rows<KEYS_RESIDENT>(s, smem.resident[0] + row, smem.streamed[stage][0]);
            if (PASS == WINDOW_FORWARD) {
                online_softmax<SCORES>(params, &softmax, s[0], mask, acc_pv[0], emit);
                if (ROUNDS_WEIGHTS) sum_rounded_weights(&softmax, weights[0]);
            } else {
                if (has_row_max)
                    subtract_row_max<SCORES>(params, t, block.member, m_tile, block.corner, s[0]);
                recompute_weights<SCORES>(params, stats, smem.stats[stage], s[0], mask);
                UNROLL
                for (int i = 0; i < SCORES; i += 2)
                    emit(i, {s[0][i], s[0][i + 1]}, mask.rows >> i & 1);
            }
            if (HAS_PV_GEMM) add_weighted_rows(acc_pv, weights, smem.streamed[stage][1]);
            if (HAS_DS_GEMM) {
                multiply_rows(s, smem.resident[RESIDENT_OPERANDS - 1] + row,
                              smem.streamed[stage][1]);
                differentiate_weights<SCORES>(stats, smem.stats[stage], weights[0], s[0]);
                add_weighted_rows(acc_ds, s, smem.streamed[stage][0]);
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
    if (PASS == WINDOW_FORWARD) finish_softmax(params, t, m_tile, softmax, norm);
    if (HAS_DS_GEMM) store_result(params, t, 0, acc_ds[0], scales, smem.resident[0] + row, m_tile);
    if (HAS_PV_GEMM) store_result(params, t, 1, acc_pv[0], norm, smem.resident[0] + row, m_tile);
}

KERNEL(THREADS, 2)(const __grid_constant__ window_params params) {
    const int warp = uniform(threadIdx.x / 32);
    const bool has_row_max = PASS != WINDOW_FORWARD && has_split_rows(&params.problem.attention);
    fill_padding(&params, warp, SHAPE.warps);
    if (threadIdx.x == 0) smem.scheduler = start_scheduler();
    for (int i = 0;; i = (i + 1) % COUNT_OF(smem.tiles)) {
        __syncthreads();
        if (i == 0) {
            if (warp == 0)
                describe_tiles<1, RESIDENT_TOKENS / PATCH_WIDTH>(&params.problem, &smem.scheduler,
                                                                 smem.tiles);
            __syncthreads();
        }
        if (smem.tiles[i].kind == WindowTile::END) return;
        if (smem.tiles[i].kind == WindowTile::VALID)
            compute_tile(&params, smem.tiles[i], warp, has_row_max);
    }
}
