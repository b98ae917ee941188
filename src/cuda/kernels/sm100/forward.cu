// Attention forward for Blackwell. It has not run on that hardware: docs/support.md says what was
// checked instead.
//
// Tiles, rings, the producer and the softmax are the Hopper forward's. A tile has two parts of 128
// queries, whose S and O live in tensor memory. Each part has a warp that issues its products and a
// warpgroup that consumes its scores. For each block of keys:
//
//     issuer      S = Q K^T          arrives on `scored`
//     consumers   P = exp(S - base)  in the place of S; they arrive on `weighed`
//     issuer      O += P V           arrives on `summed`
//
// The parts take turns at the softmax, so that one's products run beside the other's exponentials.
// A consumer warp takes its 32 queries as two strips of 16, in the layout of corner.cuh.
#include "cuda/kernels/sm100/forward.h"

#include "cuda/kernels/sm100/tcgen05.cuh"

constexpr sm90_forward_shape SHAPE = sm100_forward_shape_for(HEAD_SIZE);
constexpr bool Q_IN_REGISTERS = false;
#include "cuda/kernels/sm90/forward_shared.cuh"

enum {
    STRIPS = SM100_PART_ROWS / 4 / WARP_ROWS,
    TMEM_COLUMNS = 512,
    PART_COLUMNS = TMEM_COLUMNS / CONSUMERS,
    O_COLUMN = BLOCK_KEYS, // within a part's columns, which S begins
    ALLOCATING_WARP = 4,
    EXIT_BARRIER = 1 + CONSUMERS, // after those of the turns
    PRODUCER_REGISTERS = 56,
    CONSUMER_REGISTERS = 224,
};

// Each barrier completes one phase for each block.
struct Part {
    uint64_t scored, weighed, summed;
};

struct Handover {
    Part parts[CONSUMERS];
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
    await(&smem.q_ring, tiles);
    return uniform(smem.tiles[tiles % TILE_SLOTS].blocks);
}

// ---- Issuers ----

template <Direction DIRECTION, int ROWS>
DEVICE uint64_t descriptor(Operand<ROWS> matrix, int step) {
    constexpr uint64_t EIGHT_ROWS = 8 * SLAB_ROW_BYTES / 16, VERSION = 1, SWIZZLE_128_BYTES = 2;
    return step_of<DIRECTION>(matrix, step) | EIGHT_ROWS << 32 | VERSION << 46 |
           SWIZZLE_128_BYTES << 61;
}

// For a part's rows of a float32 result, and an A that is read along its columns.
CONSTEXPR uint32_t instruction(int columns, Direction b) {
    const uint32_t f32 = 1, type = MATH == MATH_BF16;
    return f32 << 4 | type << 7 | type << 10 | (b == DOWN_ROWS) << 16 | columns / 8 << 17 |
           SM100_PART_ROWS / 16 << 24;
}

DEVICE void issue_qk(int part, uint32_t s, unsigned tiles, unsigned slot) {
    const auto q = operand<ALONG_COLUMNS>(smem.q[tiles % Q_SLOTS], SM100_PART_ROWS * part);
    const auto k = operand<ALONG_COLUMNS>(smem.kv[K][slot % KV_SLOTS]);
    UNROLL
    for (int i = 0; i < HEAD_SIZE / 16; i++)
        tcgen05_mma(s, descriptor<ALONG_COLUMNS>(q, i), descriptor<ALONG_COLUMNS>(k, i),
                    instruction(BLOCK_KEYS, ALONG_COLUMNS), i > 0);
}

DEVICE void issue_pv(uint32_t p, unsigned slot, bool accumulate) {
    const auto v = operand<DOWN_ROWS>(smem.kv[V][slot % KV_SLOTS]);
    UNROLL
    for (int i = 0; i < BLOCK_KEYS / 16; i++)
        tcgen05_mma(p + O_COLUMN, p + 8 * i, descriptor<DOWN_ROWS>(v, i),
                    instruction(HEAD_SIZE, DOWN_ROWS), i > 0 || accumulate);
}

DEVICE void issue(int part) {
    Part *bars = &handover.parts[part];
    const uint32_t s = handover.tensor_memory + PART_COLUMNS * part;
    for (unsigned tiles = 0, slot = 0, block = 0; const int blocks = await_tile(tiles);
         tiles++, slot++) {
        NO_UNROLL
        for (int j = 0; j < blocks; j++, slot++, block++) {
            await(&smem.kv_ring[K], slot);
            tcgen05_fence_after_sync();
            issue_qk(part, s, tiles, slot);
            tcgen05_commit(&bars->scored);

            await(&smem.kv_ring[V], slot);
            take_over(&bars->weighed, block);
            issue_pv(s, slot, j > 0);
            tcgen05_commit(&bars->summed);
            // The next S overwrites P, and only products with one accumulator are sure to keep
            // order.
            take_over(&bars->summed, block);
        }
    }
}

// ---- Consumers ----

struct Consumer {
    float base[STRIPS][2], sum[STRIPS][2]; // as in the Hopper forward
    const Tile *tile;
    uint32_t s;           // the warp's first lane and its part's first column
    unsigned slot, block; // the position in the rings; the number of blocks done
    int part, row;        // the warp's first row within the tile
};

DEVICE uint32_t strip_address(const Consumer *c, int strip) {
    return c->s + (strip * WARP_ROWS << 16);
}

template <int COLUMNS> DEVICE void load_strip(float *x, uint32_t from) {
    UNROLL
    for (int i = 0; i < COLUMNS; i += 32) tcgen05_ld(x + i / 2, from + i);
    tcgen05_wait_ld();
}

template <int COLUMNS, typename Word> DEVICE void save_strip(uint32_t to, const Word *x) {
    UNROLL
    for (int i = 0; i < COLUMNS; i += 32) tcgen05_st(to + i, x + i / 2);
}

DEVICE Corner corner_of(const Params *params, const Consumer *c, int strip, int key) {
    const Tile *t = c->tile;
    return corner_at(&params->problem, &t->seq, t->head, t->row + c->row + WARP_ROWS * strip, key);
}

// No product is using O, since `scored` also covers the last block's P V.
DEVICE void shrink_output(uint32_t o, const float *shrink) {
    NO_UNROLL
    for (int column = 0; column < HEAD_SIZE; column += 32) {
        float x[16];
        load_strip<32>(x, o + column);
        UNROLL
        for (int i = 0; i < 16; i++) x[i] *= shrink[row_of(i)];
        save_strip<32>(o + column, x);
    }
}

// Turns a strip's S for block j into its P. `clear` are the keys that all the warp's queries see.
DEVICE void weigh_strip(const Params *params, Consumer *c, int strip, int j, range clear) {
    enum { COUNT = BLOCK_KEYS / 2 };
    const uint32_t address = strip_address(c, strip);
    const int key = c->tile->first_key + j * BLOCK_KEYS;
    float s[COUNT], w[COUNT], sum[] = {INFINITY, INFINITY};
    load_strip<BLOCK_KEYS>(s, address);
    finish_scores<COUNT>(corner_of(params, c, strip, key), s, clear.begin > key,
                         key + BLOCK_KEYS > clear.end);

    const float terms[] = {first_try_term(c->base[strip][0], to_log2(params)),
                           first_try_term(c->base[strip][1], to_log2(params))};
    if (j > 0) try_weights<0, COUNT>(params, s, terms, w, sum);
    if (needs_redo(sum, c->sum[strip])) {
        float shrink[2];
        raise_bases<BLOCK_KEYS>(params, s, sum, c->base[strip], c->sum[strip], shrink);
        if (j > 0) shrink_output(address + O_COLUMN, shrink);
        redo_weights<COUNT>(params, s, c->base[strip], w, sum);
    }
    UNROLL
    for (int r = 0; r < 2; r++) c->sum[strip][r] += sum[r];

    uint32_t p[COUNT / 2];
    pack_operand<COUNT>(p, w);
    save_strip<BLOCK_KEYS / 2>(address, p);
}

DEVICE void end_tile(const Params *params, Consumer *c) {
    float norm[STRIPS][2] = {};
    UNROLL
    for (int strip = 0; strip < STRIPS && !is_split_kv(); strip++)
        close_rows(corner_of(params, c, strip, 0), c->base[strip], c->sum[strip], norm[strip]);
    await(&smem.kv_ring[K], c->slot);
    take_over(&handover.parts[c->part].summed, c->block - 1);
    release(&smem.kv_ring[V], c->slot - 1);
    await(&smem.kv_ring[V], c->slot);
    __syncwarp();
    UNROLL
    for (int strip = 0; strip < STRIPS; strip++) {
        const int row = c->row + WARP_ROWS * strip;
        float o[HEAD_SIZE / 2];
        load_strip<HEAD_SIZE>(o, strip_address(c, strip) + O_COLUMN);
        if (is_split_kv())
            store_partial(corner_of(params, c, strip, 0), c->base[strip], c->sum[strip], o);
        else
            store_strip<HEAD_SIZE>(o, norm[strip], smem.kv[c->part][c->slot % KV_SLOTS],
                                   row % SM100_PART_ROWS, &params->out, &c->tile->out, row);
        __syncwarp();
    }
    return_out_slots(c->slot++);
}

DEVICE void consume_tile(const Params *params, Consumer *c, unsigned tiles, int blocks) {
    Part *bars = &handover.parts[c->part];
    c->tile = &smem.tiles[tiles % TILE_SLOTS];
    const int query = c->tile->row + c->row;
    const range clear = keys_seen_by_all(&c->tile->seq, query, query + STRIPS * WARP_ROWS);
    UNROLL
    for (int i = 0; i < 2 * STRIPS; i++) {
        c->base[i / 2][i % 2] = LOWEST_PRODUCT;
        c->sum[i / 2][i % 2] = 0;
    }
    NO_UNROLL
    for (int j = 0; j < blocks; j++, c->slot++, c->block++) {
        take_over(&bars->scored, c->block);
        release(&smem.kv_ring[K], c->slot);
        if (j > 0) release(&smem.kv_ring[V], c->slot - 1);
        if (j == blocks - 1) release_by_lane(&smem.q_ring, tiles);
        __syncwarp();

        wait_turn(c->part);
        UNROLL
        for (int strip = 0; strip < STRIPS; strip++) weigh_strip(params, c, strip, j, clear);
        pass_turn(c->part);
        // This also tells the issuer that the last tile's O has been read.
        tcgen05_wait_st();
        tcgen05_fence_before_sync();
        mbarrier_arrive(&bars->weighed);
    }
    end_tile(params, c);
}

DEVICE void consume(const Params *params, int warp) {
    Consumer c = {.part = warp / 4, .row = STRIPS * WARP_ROWS * warp};
    c.s = handover.tensor_memory + (c.row % SM100_PART_ROWS << 16) + PART_COLUMNS * c.part;
    if (c.part == CONSUMERS - 1) pass_turn(c.part);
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
        for (Part &bars : handover.parts) {
            mbarrier_init(&bars.scored, 1);
            mbarrier_init(&bars.weighed, 128);
            mbarrier_init(&bars.summed, 1);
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
