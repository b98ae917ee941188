// Attention forward for Hopper, for heads over 256. A tile of 128 queries belongs to a cluster of
// two CTAs, each of which has the registers for one slice of its O (slices.h).
//
// The two divide the scores by keys. Each makes the weights of its own half of a block from
// whole rows of Q and K, and sends them to its *twin* in the other CTA. So only one byte of each
// score leaves an SM, where adding up the slices' products would take four.
//
// Q fills over half of shared memory, so K and V pass through one ring in small pieces. That leaves
// no room for a ping-pong. Instead a consumer does all its other work under its own products:
//
//     issues                                     while it
//     S(j), over the first slice of K(j)         rescales O
//     S(j), over the second                      takes the twin's P(j-1)
//     O += its own P(j-1) V(j-1)                 sends the row maxima of S(j)
//     O += the twin's P(j-1) V(j-1)              takes the twin's maxima, and sends P(j)
//
// A warp sends each message only after it has taken the twin's last, so no inbox needs a release.
#include "cuda/attention/forward/tile.cuh"
#include "cuda/attention/forward/tma_softmax.cuh"
#include "cuda/lib/epilogue.cuh"
#include "cuda/lib/kv_source.cuh"
#include "cuda/lib/pipeline.cuh"
#include "cuda/lib/sm90_mma.cuh"
#include "cuda/lib/sm90_slices.cuh"
#include "cuda/ptx/long_wait.cuh"

constexpr sm90_forward_shape SHAPE = sm90_sliced_forward_shape(HEAD_SIZE);
enum {
    TILE_ROWS = SHAPE.tile_rows,
    OWN_KEYS = SHAPE.block_keys,
    BLOCK_KEYS = 2 * OWN_KEYS,
    SCORES = OWN_KEYS / 2,
    STAGES = SHAPE.kv_stages,
    SLABS = slabs_for(HEAD_SIZE),
    SLICE_STEPS = HEAD_SIZE / 16,
    HELD_STEPS = 4 * slabs_for(OWN_KEYS), // of Q, in registers
    LOADERS = 3,
    CONSUMER_WARPS = 8,
    TILE_STAGES = 4, // so a description outlives its tile without a barrier
};

typedef Matrix<OWN_KEYS, HEAD_SIZE> Piece;

struct Shared {
    // A warp holds its rows of the first slabs in registers, and takes the twin's weights there.
    Matrix<TILE_ROWS, 2 * HEAD_SIZE> q;
    Piece pieces[STAGES];
    float2 row_inboxes[CONSUMER_WARPS][2][WARP_ROWS / 2];
    uint2 tile_ids[2]; // the first CTA draws them for both
    ForwardTile tiles[TILE_STAGES];
    Pipeline<1> tile_pipeline, q_pipeline;
    Pipeline<STAGES> piece_pipeline;
    uint64_t weights_arrived[CONSUMER_WARPS], rows_arrived[CONSUMER_WARPS][2], tile_id_arrived[2];
};
static_assert(sizeof(Shared) <= SHAPE.smem_bytes);
extern __shared__ __align__(1024) char dynamic_smem[];
#define smem (*(Shared *)dynamic_smem)

DEVICE uint32_t at_twin(const void *own) { return mapa(own, blockIdx.z ^ 1); }

// For a whole warp, or a lone thread.
DEVICE void await_message(uint64_t *arrived, bool expects, int bytes, unsigned phase) {
    if (expects) mbarrier_arrive_expect_tx(arrived, bytes);
    mbarrier_wait(arrived, phase % 2);
}

// ---- Producer: a thread for the tiles and Q, and three warps for K and V ----

DEVICE unsigned draw_for_both(const Params *params, unsigned round) {
    const unsigned message = round - 1;
    uint2 *inbox = &smem.tile_ids[message % 2];
    uint64_t *arrived = &smem.tile_id_arrived[message % 2];
    if (blockIdx.z == 1) return await_message(arrived, true, sizeof *inbox, message / 2), inbox->x;
    const unsigned id = next_tile_id(&params->scheduler, round);
    st_async(at_twin(inbox), float_of_bits(id), 0, at_twin(arrived));
    return id;
}

// Column numbers count from the CTA's own slice, but all of Q and K is needed.
DEVICE int from_first_slice(int slab) { return slab - blockIdx.z * SLABS; }

DEVICE void load_queries(const Params *params, row_run q, unsigned tiles) {
    // The tile before holds Q's place until its end, which leaves no time for a miss.
    NO_UNROLL
    for (int slab = 0; slab < SLABS && tiles > 0; slab++) tma_prefetch(&params->q, q, slab);
    uint64_t *full = producer_acquire(&smem.q_pipeline, tiles);
    mbarrier_arrive_expect_tx(full, sizeof smem.q);
    NO_UNROLL
    for (int slab = 0; slab < 2 * SLABS; slab++)
        tma_load(smem.q[slab], &params->q, q, 0, from_first_slice(slab), full, READ_AGAIN);
}

DEVICE void produce(const Params *params) {
    const attention_problem *p = &params->problem;
    unsigned tiles = 0, round = 0, split = blockIdx.y;
    tile found;
    NO_UNROLL
    for (unsigned id = blockIdx.x; find_tile(p, &params->scheduler, id, &found);) {
        const unsigned splits = count_splits(&params->scheduler, &found.seq);
        if (split < splits) {
            ForwardTile *t = &smem.tiles[tiles % TILE_STAGES];
            sequence own = found.seq;
            describe_tile(params, &found, split, true, BLOCK_KEYS, &own, t);
            mbarrier_arrive(&smem.tile_pipeline.full[0]);
            load_queries(params,
                         query_run(&p->q, &own, found.head, tile_rows(&params->scheduler, &found)),
                         tiles);
            mbarrier_wait_asleep(&smem.tile_pipeline.empty[0], tiles++ % 2);
        }
        if ((split += gridDim.y) < splits) continue;
        id = draw_for_both(params, ++round);
        split = blockIdx.y;
    }
    smem.tiles[tiles % TILE_STAGES].blocks = 0;
    mbarrier_arrive(&smem.tile_pipeline.full[0]);
    mbarrier_arrive(producer_acquire(&smem.q_pipeline, tiles));
}

// A piece of a cache is several boxes, none across a page's end, and each has its lane.
DEVICE void load_piece(const Params *params, const ForwardTile *t, bool of_v, int key,
                       int first_slab, unsigned item) {
    const attention_problem *p = &params->problem;
    const int row = params->box_keys * fresh_lane_id(), kv_head = (unsigned)t->head / p->group;
    const KvSource from = of_v ? v_source(p, &t->seq, kv_head) : k_source(p, &t->seq, kv_head);
    const row_run run = is_mapped(&p->cache) ? box_run(from, key + row, params->box_keys)
                                             : key_run(from.tensor, &t->seq, kv_head,
                                                       {key, max_int(t->seq.keys.end, key)});
    uint64_t *full = producer_acquire(&smem.piece_pipeline, item);
    if (elect_one()) mbarrier_arrive_expect_tx(full, sizeof(Piece));
    UNROLL
    for (int slab = 0; slab < SLABS && row < OWN_KEYS; slab++)
        tma_load(smem.pieces[item % STAGES][slab][row], of_v ? &params->v : &params->k, run, 0,
                 first_slab + slab, full, READ_AGAIN);
    __syncwarp();
}

// A lone warp would be too slow, so they take the items in turn. After a tile's pieces, each
// consumer borrows a stage for its output.
DEVICE void load_keys(const Params *params, int loader) {
    // A warp skips items, and can tell a stage's phases apart only since they are freed in order.
    static_assert(LOADERS <= STAGES);
    unsigned item = loader, first = 0; // the warp's next, and the tile's first
    for (unsigned tiles = 0;; tiles++) {
        consumer_wait(&smem.tile_pipeline, tiles);
        const ForwardTile *t = &smem.tiles[tiles % TILE_STAGES];
        const unsigned pieces = 4 * uniform(t->blocks);
        if (pieces == 0) return;
        NO_UNROLL
        for (; item - first < pieces; item += LOADERS) {
            // They go in pairs: K(0), then K(j) and V(j-1) for each j, and then the last V.
            const unsigned n = item - first, pair = n / 2, last = pieces / 2 - 1;
            // The next tile is drawn about two blocks ahead.
            if (n - max_int(pieces - 8, 0) < LOADERS) consumer_release(&smem.tile_pipeline, tiles);
            const bool of_v = pair == last || (pair > 0 && pair % 2 == 0);
            const int block = of_v ? (pair - 1) / 2 : (pair + 1) / 2;
            const int half = of_v ? blockIdx.z ^ n % 2 : blockIdx.z;
            load_piece(params, t, of_v, t->first_key + block * BLOCK_KEYS + half * OWN_KEYS,
                       of_v ? 0 : from_first_slice(n % 2 * SLABS), item);
        }
        first += pieces + 2;
        if ((int)(first - item) <= 0) continue;
        uint64_t *full = producer_acquire(&smem.piece_pipeline, item);
        if (elect_one()) mbarrier_arrive(full);
        item += LOADERS;
    }
}

// ---- Consumers ----

struct Consumer {
    float s[SCORES], o[HEAD_SIZE / 2];
    uint32_t own[SCORES / 2], twins[SCORES / 2], q[4 * HELD_STEPS];
    float row_max[2], rescale[2];
    float sum[2];        // of this thread's weights only
    BlockIterator block; // at the CTA's own keys
    unsigned tiles, item;
    unsigned blocks; // taken from the twin
    int warpgroup;
};

DEVICE int consumer_warp() { return threadIdx.x / 32 - 4; }
DEVICE const ForwardTile *tile_of(const Consumer *c) { return &smem.tiles[c->tiles % TILE_STAGES]; }

DEVICE FragmentCoord coord_of(const Params *params, const Consumer *c) {
    const ForwardTile *t = tile_of(c);
    return fragment_coord(&params->problem, &t->seq, t->head, t->row + WARP_ROWS * consumer_warp(),
                          c->block.key);
}

// A message of rows has a float for each: its maximum in a block, or at a tile's end its sum.
DEVICE void send_rows(unsigned message, float upper, float lower) {
    if (lane_id() % 4 == 0)
        st_async(at_twin(&smem.row_inboxes[consumer_warp()][message % 2][lane_id() / 4]), upper,
                 lower, at_twin(&smem.rows_arrived[consumer_warp()][message % 2]));
}

DEVICE float2 take_rows(unsigned message) {
    await_message(&smem.rows_arrived[consumer_warp()][message % 2], lane_id() == 0,
                  sizeof smem.row_inboxes[0][0], message / 2);
    return smem.row_inboxes[consumer_warp()][message % 2][lane_id() / 4];
}

// For the weights of 16 keys.
DEVICE float4 *weights_inbox(int step) {
    return (float4 *)smem.q[step / 4][WARP_ROWS * consumer_warp()] + step % 4 * 32 + lane_id();
}

DEVICE void send_weights(const Consumer *c) {
    UNROLL
    for (int i = 0; i < SCORES / 8; i++)
        st_async(at_twin(weights_inbox(i)), (const float *)c->own + 4 * i,
                 at_twin(&smem.weights_arrived[consumer_warp()]));
}

DEVICE void take_weights(Consumer *c) {
    await_message(&smem.weights_arrived[consumer_warp()], lane_id() == 0, 32 * sizeof c->twins,
                  c->blocks++);
    UNROLL
    for (int i = 0; i < SCORES / 8; i++) {
        const float4 x = load_shared(weights_inbox(i));
        c->twins[4 * i] = bits_of_float(x.x), c->twins[4 * i + 1] = bits_of_float(x.y);
        c->twins[4 * i + 2] = bits_of_float(x.z), c->twins[4 * i + 3] = bits_of_float(x.w);
    }
    pin<SCORES / 2>(c->twins);
}

DEVICE Piece &next_piece(Consumer *c) {
    consumer_wait(&smem.piece_pipeline, c->item);
    return smem.pieces[c->item++ % STAGES];
}

template <int SLICE> DEVICE void issue_qk(Consumer *c) {
    const auto q = operand<ALONG_COLUMNS>(smem.q, 64 * c->warpgroup);
    const auto k = operand<ALONG_COLUMNS>(next_piece(c));
    if (SLICE == 0) forget<SCORES>(c->s);
    wgmma_fence();
    UNROLL
    for (int i = 0; i < SLICE_STEPS; i++) {
        const int step = SLICE * SLICE_STEPS + i;
        const uint32_t b = step_of<ALONG_COLUMNS>(k, i);
        if (step < HELD_STEPS)
            wgmma<OWN_KEYS, ALONG_COLUMNS>(c->s, c->q + 4 * step, b, step > 0);
        else
            wgmma<OWN_KEYS, ALONG_COLUMNS, ALONG_COLUMNS>(c->s, step_of<ALONG_COLUMNS>(q, step), b,
                                                          1);
    }
    wgmma_commit();
}

DEVICE void issue_pv(Consumer *c, const uint32_t *weights) {
    Piece &v = next_piece(c);
    wgmma_fence();
    issue_weighted_rows<OWN_KEYS, HEAD_SIZE>(c->o, weights, v, true);
    wgmma_commit();
}

// Waits until only the last PENDING products are in flight, and frees the piece before those.
template <int PENDING> DEVICE void await_product(const Consumer *c) {
    wgmma_wait<PENDING>();
    consumer_release(&smem.piece_pipeline, c->item - 1 - PENDING);
}

DEVICE void rescale_output(Consumer *c) {
    pin<HEAD_SIZE / 2>(c->o);
    if (__any_sync(ALL_LANES, c->rescale[0] != 1 || c->rescale[1] != 1)) {
        UNROLL
        for (int i = 0; i < HEAD_SIZE / 2; i++) c->o[i] *= c->rescale[row_of(i)];
    }
    pin<HEAD_SIZE / 2>(c->o);
}

// Every tile has one more message of rows than it has blocks.
DEVICE unsigned rows_message(const Consumer *c) { return c->blocks + c->tiles; }

DEVICE float2 send_row_max(const Params *params, Consumer *c) {
    pin<SCORES>(c->s);
    finish_scores<SCORES>(coord_of(params, c), c->s, c->block);
    const float2 own = {reduce_row_max<SCORES>(c->s, 0), reduce_row_max<SCORES>(c->s, 1)};
    send_rows(rows_message(c), own.x, own.y);
    return own;
}

DEVICE void make_weights(const Params *params, Consumer *c, float2 own_max) {
    const float2 twins = take_rows(rows_message(c));
    UNROLL
    for (int r = 0; r < 2; r++) {
        const float top =
            fmaxf(c->row_max[r], r ? fmaxf(own_max.y, twins.y) : fmaxf(own_max.x, twins.x));
        c->rescale[r] = rescale_factor(c->row_max[r], top, to_log2(params));
        c->row_max[r] = top;
    }
    float w[SCORES], sum[2];
    redo_weights<SCORES>(params, c->s, c->row_max, w, sum);
    UNROLL
    for (int r = 0; r < 2; r++) c->sum[r] = fmaf(c->sum[r], c->rescale[r], sum[r]);
    drop_weights<SCORES>(coord_of(params, c), w);
    pack_operand<SCORES>(c->own, w);
    pin<SCORES / 2>(c->own);
    send_weights(c);
    c->block.key += BLOCK_KEYS;
}

DEVICE void epilogue(const Params *params, Consumer *c, float2 own_sum) {
    const ForwardTile *t = tile_of(c);
    const float2 twins = take_rows(rows_message(c));
    const bool first = lane_id() % 4 == 0; // the threads of a row add up their sums again
    const float sum[] = {first ? own_sum.x + twins.x : 0, first ? own_sum.y + twins.y : 0};
    const bool is_final = uniform(t->split) == UNSPLIT;
    float norm[2] = {};
    if (is_final) finish_rows(coord_of(params, c), c->row_max, sum, norm);
    await_product<1>(c);
    await_product<0>(c);
    pin<HEAD_SIZE / 2>(c->o);
    const int warp = uniform(consumer_warp());
    consumer_wait(&smem.piece_pipeline, c->item);
    consumer_wait(&smem.piece_pipeline, c->item + 1);
    if (is_final)
        store_m_tile<HEAD_SIZE>(c->o, norm, smem.pieces[(c->item + warp / 4) % STAGES],
                                warp % 4 * WARP_ROWS, &params->out, &t->out, warp * WARP_ROWS);
    else
        store_partial(coord_of(params, c), &params->partials, t->split, c->row_max, sum, c->o,
                      slice_column());
    bulk_wait_read();
    __syncwarp();
    UNROLL
    for (int i = 0; i < 2; i++) consumer_release(&smem.piece_pipeline, c->item++);
}

DEVICE void consume_tile(const Params *params, Consumer *c, int blocks) {
    const ForwardTile *t = tile_of(c);
    const int row = WARP_ROWS * consumer_warp();
    c->block = uniform(
        blocks_from(&t->seq, t->first_key + blockIdx.z * OWN_KEYS, t->row + row, WARP_ROWS));
    UNROLL
    for (int i = 0; i < HELD_STEPS; i++) ldmatrix_x4(c->q + 4 * i, lane_fragment(smem.q, row, i));
    UNROLL
    for (int r = 0; r < 2; r++) c->row_max[r] = LOWEST_SCORE, c->sum[r] = 0;
    issue_qk<0>(c);
    issue_qk<1>(c);
    await_product<1>(c);
    await_product<0>(c);
    make_weights(params, c, send_row_max(params, c));
    UNROLL
    for (int i = 0; i < HEAD_SIZE / 2; i++) c->o[i] = 0;
    pin<HEAD_SIZE / 2>(c->o);

    NO_UNROLL
    for (int j = 1; j < blocks; j++) {
        issue_qk<0>(c);
        rescale_output(c);
        issue_qk<1>(c);
        take_weights(c);
        await_product<1>(c);
        issue_pv(c, c->own);
        await_product<1>(c);
        const float2 own_max = send_row_max(params, c);
        issue_pv(c, c->twins);
        await_product<1>(c);
        make_weights(params, c, own_max);
        await_product<0>(c);
    }
    rescale_output(c);
    take_weights(c);
    consumer_release_by_lane(&smem.q_pipeline, c->tiles);
    const float2 own_sum = {reduce_row_sum(c->sum[0]), reduce_row_sum(c->sum[1])};
    send_rows(rows_message(c), own_sum.x, own_sum.y);
    issue_pv(c, c->own);
    issue_pv(c, c->twins);
    epilogue(params, c, own_sum);
}

DEVICE void consume(const Params *params) {
    Consumer state, *c = &state;
    c->item = c->blocks = 0;
    c->warpgroup = uniform(consumer_warp() / 4);
    for (c->tiles = 0;; c->tiles++) {
        consumer_wait(&smem.q_pipeline, c->tiles);
        const int blocks = uniform(tile_of(c)->blocks);
        if (blocks == 0) return;
        consume_tile(params, c, blocks);
    }
}

KERNEL(SHAPE.threads, 1)(const __grid_constant__ Params params) {
    if (threadIdx.x == 0) {
        init_pipeline(&smem.tile_pipeline, 1, LOADERS);
        init_pipeline(&smem.q_pipeline, 1, 32 * CONSUMER_WARPS);
        init_pipeline(&smem.piece_pipeline, 1, CONSUMER_WARPS);
        for (int i = 0; i < 2; i++) mbarrier_init(&smem.tile_id_arrived[i], 1);
        for (int warp = 0; warp < CONSUMER_WARPS; warp++) {
            mbarrier_init(&smem.weights_arrived[warp], 1);
            for (int i = 0; i < 2; i++) mbarrier_init(&smem.rows_arrived[warp][i], 1);
        }
        fence_mbarrier_init();
    }
    sync_slices();
    pdl_launch_and_wait();

    if (uniform(threadIdx.x / 128) == 0) {
        setmaxnreg_dec<24>();
        const int warp = uniform(threadIdx.x / 32);
        if (warp > 0)
            load_keys(&params, warp - 1);
        else if (elect_one())
            produce(&params);
    } else {
        setmaxnreg_inc<240>();
        consume(&params);
    }
}
