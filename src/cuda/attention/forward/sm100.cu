// Attention forward for Blackwell. It has not run on that hardware: docs/support.md says what was
// checked instead.
//
// The maths, the tiles, the producer and the softmax are the Hopper forward's (sm90.cu). A tile has
// two subtiles of 128 queries, whose S and O live in tensor memory. Each subtile has a warp that
// issues its products and a warpgroup that consumes its scores. For each block of keys, each of
// these steps waits for the one before:
//
//     issuer      S = Q K^T             arrives on `s_ready`
//     consumers   P = exp(S - row_max)  in the place of S; they arrive on `p_ready`
//     issuer      O += P V              arrives on `o_ready`
//
// The subtiles ping-pong at the softmax, so that one's products run beside the other's
// exponentials. A consumer warp takes its 32 queries as two m16 tiles, in the layout of
// lib/fragment.cuh.
#include "cuda/attention/forward/sm100.h"

#include "cuda/ptx/tcgen05.cuh"

constexpr sm90_forward_shape SHAPE = sm100_forward_shape_for(HEAD_SIZE);
constexpr bool Q_IN_REGISTERS = false;
#include "cuda/attention/forward/tma.cuh"

enum {
    M_TILES = SM100_PART_ROWS / 4 / WARP_ROWS,
    TMEM_COLUMNS = 512,
    SUBTILE_COLUMNS = TMEM_COLUMNS / CONSUMERS,
    O_COLUMN = BLOCK_KEYS, // within a subtile's columns, which S begins
    ALLOCATING_WARP = 4,
    EXIT_BARRIER = 1 + CONSUMERS, // after the ping-pong's
    PRODUCER_REGISTERS = 56,
    CONSUMER_REGISTERS = 224,
};

// Each barrier completes one phase for each block.
struct SubtileBarriers {
    uint64_t s_ready, p_ready, o_ready;
};

struct Handover {
    SubtileBarriers subtiles[CONSUMERS];
    uint32_t tensor_memory;
};
static_assert(sizeof(Shared) + sizeof(Handover) <= SHAPE.smem_bytes);
#define handover (*(Handover *)(dynamic_smem + sizeof(Shared)))

DEVICE void take_over(uint64_t *bar, unsigned block) {
    mbarrier_wait(bar, block & 1);
    __syncwarp();
    tcgen05_fence_after_sync();
}

// Returns the tile's number of blocks.
DEVICE int await_tile(unsigned tiles) {
    consumer_wait(&smem.q_pipeline, tiles);
    return uniform(smem.tiles[tiles % TILE_STAGES].blocks);
}

// ---- Issuers ----

template <Direction DIRECTION, int ROWS>
DEVICE uint64_t descriptor(Operand<ROWS> matrix, int step) {
    constexpr uint64_t EIGHT_ROWS = 8 * SLAB_ROW_BYTES / 16, VERSION = 1, SWIZZLE_128_BYTES = 2;
    return step_of<DIRECTION>(matrix, step) | EIGHT_ROWS << 32 | VERSION << 46 |
           SWIZZLE_128_BYTES << 61;
}

// For a subtile's rows of a float32 result, and an A that is read along its columns.
CONSTEXPR uint32_t instruction(int columns, Direction b) {
    const uint32_t f32 = 1, type = MATH == MATH_BF16;
    return f32 << 4 | type << 7 | type << 10 | (b == DOWN_ROWS) << 16 | columns / 8 << 17 |
           SM100_PART_ROWS / 16 << 24;
}

DEVICE void issue_qk(int subtile, uint32_t s, unsigned tiles, unsigned item) {
    const auto q = operand<ALONG_COLUMNS>(smem.q[tiles % Q_STAGES], SM100_PART_ROWS * subtile);
    const auto k = operand<ALONG_COLUMNS>(kv_stage(K, item % KV_STAGES));
    UNROLL
    for (int i = 0; i < HEAD_SIZE / 16; i++)
        tcgen05_mma(s, descriptor<ALONG_COLUMNS>(q, i), descriptor<ALONG_COLUMNS>(k, i),
                    instruction(BLOCK_KEYS, ALONG_COLUMNS), i > 0);
}

DEVICE void issue_pv(uint32_t p, unsigned item, bool accumulate) {
    const auto v = operand<DOWN_ROWS>(kv_stage(V, item % KV_STAGES));
    UNROLL
    for (int i = 0; i < BLOCK_KEYS / 16; i++)
        tcgen05_mma(p + O_COLUMN, p + 8 * i, descriptor<DOWN_ROWS>(v, i),
                    instruction(HEAD_SIZE, DOWN_ROWS), i > 0 || accumulate);
}

DEVICE void issue(int subtile) {
    SubtileBarriers *bars = &handover.subtiles[subtile];
    const uint32_t s = handover.tensor_memory + SUBTILE_COLUMNS * subtile;
    for (unsigned tiles = 0, item = 0, block = 0; const int blocks = await_tile(tiles);
         tiles++, item++) {
        NO_UNROLL
        for (int j = 0; j < blocks; j++, item++, block++) {
            consumer_wait(&smem.kv_pipeline[K], item);
            tcgen05_fence_after_sync();
            issue_qk(subtile, s, tiles, item);
            tcgen05_commit(&bars->s_ready);

            consumer_wait(&smem.kv_pipeline[V], item);
            take_over(&bars->p_ready, block);
            issue_pv(s, item, j > 0);
            tcgen05_commit(&bars->o_ready);
            // The next S overwrites P, and only products with one accumulator are sure to keep
            // order.
            take_over(&bars->o_ready, block);
        }
    }
}

// ---- Consumers ----

struct Consumer {
    float row_max[M_TILES][2], sum[M_TILES][2]; // as in the Hopper forward
    const ForwardTile *tile;
    uint32_t s;           // the warp's first lane and its subtile's first column
    unsigned item, block; // the K and V pipelines' state; the number of blocks done
    int subtile, row;     // the warp's first row within the tile
};

DEVICE uint32_t m_tile_address(const Consumer *c, int m_tile) {
    return c->s + (m_tile * WARP_ROWS << 16);
}

template <int COLUMNS> DEVICE void load_m_tile(float *x, uint32_t from) {
    UNROLL
    for (int i = 0; i < COLUMNS; i += 32) tcgen05_ld(x + i / 2, from + i);
    tcgen05_wait_ld();
}

template <int COLUMNS, typename Word> DEVICE void save_m_tile(uint32_t to, const Word *x) {
    UNROLL
    for (int i = 0; i < COLUMNS; i += 32) tcgen05_st(to + i, x + i / 2);
}

DEVICE FragmentCoord coord_of(const Params *params, const Consumer *c, int m_tile, int key) {
    const ForwardTile *t = c->tile;
    return fragment_coord(&params->problem, &t->seq, t->head, t->row + c->row + WARP_ROWS * m_tile,
                          key);
}

// No product is using O, since `s_ready` also covers the last block's P V.
DEVICE void rescale_output(uint32_t o, const float *rescale) {
    NO_UNROLL
    for (int column = 0; column < HEAD_SIZE; column += 32) {
        float x[16];
        load_m_tile<32>(x, o + column);
        UNROLL
        for (int i = 0; i < 16; i++) x[i] *= rescale[row_of(i)];
        save_m_tile<32>(o + column, x);
    }
}

// Turns an m16 tile's S for block j into its P. `unmasked` are the keys that all the warp's queries
// see.
DEVICE void softmax_m_tile(const Params *params, Consumer *c, int m_tile, int j, range unmasked) {
    enum { COUNT = BLOCK_KEYS / 2 };
    const uint32_t address = m_tile_address(c, m_tile);
    const int key = c->tile->first_key + j * BLOCK_KEYS;
    float s[COUNT], w[COUNT], sum[] = {INFINITY, INFINITY};
    load_m_tile<BLOCK_KEYS>(s, address);
    finish_scores<COUNT>(coord_of(params, c, m_tile, key), s, BlockIterator{unmasked, key});

    const float terms[] = {first_try_term(c->row_max[m_tile][0], to_log2(params)),
                           first_try_term(c->row_max[m_tile][1], to_log2(params))};
    if (j > 0) try_weights<0, COUNT>(params, s, terms, w, sum);
    if (needs_redo(sum, c->sum[m_tile])) {
        float rescale[2];
        raise_row_max<BLOCK_KEYS>(params, s, sum, c->row_max[m_tile], c->sum[m_tile], rescale);
        if (j > 0) rescale_output(address + O_COLUMN, rescale);
        redo_weights<COUNT>(params, s, c->row_max[m_tile], w, sum);
    }
    UNROLL
    for (int r = 0; r < 2; r++) c->sum[m_tile][r] += sum[r];

    uint32_t p[COUNT / 2];
    pack_operand<COUNT>(p, w);
    save_m_tile<BLOCK_KEYS / 2>(address, p);
}

DEVICE void epilogue(const Params *params, Consumer *c) {
    float norm[M_TILES][2] = {};
    UNROLL
    for (int m_tile = 0; m_tile < M_TILES && c->tile->split == UNSPLIT; m_tile++)
        finish_rows(coord_of(params, c, m_tile, 0), c->row_max[m_tile], c->sum[m_tile],
                    norm[m_tile]);
    consumer_wait(&smem.kv_pipeline[K], c->item);
    take_over(&handover.subtiles[c->subtile].o_ready, c->block - 1);
    consumer_release(&smem.kv_pipeline[V], c->item - 1);
    consumer_wait(&smem.kv_pipeline[V], c->item);
    __syncwarp();
    UNROLL
    for (int m_tile = 0; m_tile < M_TILES; m_tile++) {
        const int row = c->row + WARP_ROWS * m_tile;
        float o[HEAD_SIZE / 2];
        load_m_tile<HEAD_SIZE>(o, m_tile_address(c, m_tile) + O_COLUMN);
        if (c->tile->split != UNSPLIT)
            store_partial(coord_of(params, c, m_tile, 0), &params->partials, c->tile->split,
                          c->row_max[m_tile], c->sum[m_tile], o);
        else
            store_m_tile<HEAD_SIZE>(o, norm[m_tile], kv_stage(c->subtile, c->item % KV_STAGES),
                                    row % SM100_PART_ROWS, &params->out, &c->tile->out, row);
        __syncwarp();
    }
    return_out_stages(c->item++);
}

DEVICE void consume_tile(const Params *params, Consumer *c, unsigned tiles, int blocks) {
    SubtileBarriers *bars = &handover.subtiles[c->subtile];
    c->tile = &smem.tiles[tiles % TILE_STAGES];
    const int query = c->tile->row + c->row;
    const range unmasked = keys_seen_by_all(&c->tile->seq, query, query + M_TILES * WARP_ROWS);
    UNROLL
    for (int i = 0; i < 2 * M_TILES; i++) {
        c->row_max[i / 2][i % 2] = LOWEST_SCORE;
        c->sum[i / 2][i % 2] = 0;
    }
    NO_UNROLL
    for (int j = 0; j < blocks; j++, c->item++, c->block++) {
        take_over(&bars->s_ready, c->block);
        consumer_release(&smem.kv_pipeline[K], c->item);
        if (j > 0) consumer_release(&smem.kv_pipeline[V], c->item - 1);
        if (j == blocks - 1) consumer_release_by_lane(&smem.q_pipeline, tiles);
        __syncwarp();

        ping_pong_wait(c->subtile);
        UNROLL
        for (int m_tile = 0; m_tile < M_TILES; m_tile++)
            softmax_m_tile(params, c, m_tile, j, unmasked);
        ping_pong_signal<CONSUMERS>(c->subtile);
        // This also tells the issuer that the last tile's O has been read.
        tcgen05_wait_st();
        tcgen05_fence_before_sync();
        mbarrier_arrive(&bars->p_ready);
    }
    epilogue(params, c);
}

DEVICE void consume(const Params *params, int warp) {
    Consumer c = {.subtile = warp / 4, .row = M_TILES * WARP_ROWS * warp};
    c.s = handover.tensor_memory + (c.row % SM100_PART_ROWS << 16) + SUBTILE_COLUMNS * c.subtile;
    if (c.subtile == CONSUMERS - 1) ping_pong_signal<CONSUMERS>(c.subtile);
    for (unsigned tiles = 0; const int blocks = await_tile(tiles); tiles++)
        consume_tile(params, &c, tiles, blocks);

    // The consumers have awaited every product.
    tcgen05_fence_before_sync();
    bar_sync(EXIT_BARRIER, 128 * CONSUMERS);
    tcgen05_fence_after_sync();
}

KERNEL(SHAPE.threads, 1)(const __grid_constant__ Params params) {
    const int warp = uniform(threadIdx.x / 32);
    if (threadIdx.x == 0) {
        for (SubtileBarriers &bars : handover.subtiles) {
            mbarrier_init(&bars.s_ready, 1);
            mbarrier_init(&bars.p_ready, 128);
            mbarrier_init(&bars.o_ready, 1);
        }
    }
    set_up(&params);
    if (warp == ALLOCATING_WARP) tcgen05_alloc(&handover.tensor_memory, TMEM_COLUMNS);
    __syncwarp();
    tcgen05_fence_before_sync();
    __syncthreads();
    tcgen05_fence_after_sync();

    if (warp < 4) {
        setmaxnreg_dec<PRODUCER_REGISTERS>();
        if (warp < CONSUMERS) issue(warp);
        if (warp == CONSUMERS && elect_one()) produce(&params);
    } else {
        setmaxnreg_inc<CONSUMER_REGISTERS>();
        consume(&params, uniform(consumer_warp()));
        if (warp == ALLOCATING_WARP) tcgen05_dealloc(handover.tensor_memory, TMEM_COLUMNS);
    }
}
