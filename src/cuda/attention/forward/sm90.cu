// Attention forward for Hopper: warp-specialised and persistent, like FlashAttention-3's, but with
// no row maximum and no rescaling in its mainloop (lib/stale_max.cuh).
//
//     S = Q K^T      P = exp(S - row_max)      O += P V      out = O / sum
//
// Tiling. One CTA runs on each SM, and takes tiles from the tile scheduler. A tile is TILE_ROWS
// queries of one head. It visits the keys that they see in blocks of BLOCK_KEYS, first to last.
// Under a prepared mask it visits only the live cells, as lib/cell_walk.cuh orders them. If its two
// halves share few of those, it goes by halves: a block has one cell for each warpgroup.
//
// Roles. One producer thread loads Q, K and V by TMA, each into its own pipeline (tma.cuh). Two or
// three consumer warpgroups own 64 queries each, and hold S, P and O in registers. Two more warps
// load a cache's K and V, or where TMA cannot, a last warpgroup does (load_pages.cuh).
//
// Who waits for whom. The producer waits for a stage to be empty, and a consumer for it to be full.
// For block j a consumer also waits for its turn in the ping-pong, and then:
//
//     issues S(j) = Q K(j)^T and O += P(j-1) V(j-1), and passes the turn on
//     waits for S(j), frees K(j), and computes the first weights of P(j) under its own P V
//     waits for O, frees V(j-1), and computes the rest under the other warpgroups' products
#include "cuda/attention/forward/sm90.h"

#include "cuda/lib/sm90_mma.cuh"

constexpr sm90_forward_shape SHAPE =
    sm90_forward_shape_for(QK_HEAD_SIZE, V_HEAD_SIZE, SCORE_MODS, PREPARED_MASKS, KEY_LOADS);
constexpr bool Q_IN_REGISTERS = SHAPE.q_stages == 1 && max_int(QK_HEAD_SIZE, V_HEAD_SIZE) <= 128 &&
                                !SCALED_SCORES && KEY_LOADS != WIDENED;
#include "cuda/attention/forward/load_cells.cuh"
#include "cuda/attention/forward/load_pages.cuh"
#include "cuda/attention/forward/stage_bias.cuh"

enum {
    STEPS = QK_HEAD_SIZE / 16,
    HALF_KEYS = BLOCK_KEYS / 32 * 16,
    // The warpgroups share 512 registers for each of their 128 threads.
    PRODUCER_REGISTERS = CONSUMERS == 3 ? 32 : 24,
    GATHER_REGISTERS = KEY_LOADS == WIDENED    ? 56
                       : KEY_LOADS == GATHERED ? 40
                                               : 0,
    CONSUMER_REGISTERS = (512 - PRODUCER_REGISTERS - GATHER_REGISTERS) / CONSUMERS / 8 * 8,
    // Weights per thread computed while P V still reads the old P: as many as spare registers hold.
    EARLY_WEIGHTS = CONSUMERS == 3                                               ? 8
                    : V_HEAD_SIZE == 256 || SCALED_SCORES || KEY_LOADS != BY_TMA ? 16
                                                                                 : 28,
};

struct Consumer {
    float s[BLOCK_KEYS / 2], o[V_HEAD_SIZE / 2];
    uint32_t p[BLOCK_KEYS / 4], q[4 * STEPS];
    float terms[2];      // each row's first_try_term
    float units[2];      // of narrowed queries
    float sum[2];        // of this thread's weights only
    BlockIterator block; // if BACKWARDS, with its keys negated
    Fetched<BLOCK_KEYS / 2> fetched;
    unsigned bias_blocks;               // that the warp has staged
    uint64_t mask_rows[BLOCK_CELLS][2]; // of a block's cells, on their way from memory
    int last_key;                       // the first of the tile's last block
    unsigned tiles, item;               // the pipeline states: items taken of Q, and of K and V
    int warpgroup;
    bool o_started, by_halves;
};

DEVICE const ForwardTile *tile_of(const Consumer *c) { return &smem.tiles[c->tiles % TILE_STAGES]; }

DEVICE FragmentCoord coord_of(const Params *params, const Consumer *c) {
    const ForwardTile *t = tile_of(c);
    return fragment_coord(&params->problem, &t->seq, HeadRows{t->head, t->row},
                          WARP_ROWS * consumer_warp(), BACKWARDS ? -c->block.key : c->block.key);
}

// The first of a block's cells that this warpgroup takes.
template <int KEYS> DEVICE int first_cell(const Consumer *c) {
    return PREPARED_MASKS && KEYS < BLOCK_KEYS && c->by_halves ? c->warpgroup : 0;
}

template <int KEYS> DEVICE void issue_qk(Consumer *c) {
    const auto q = operand<ALONG_COLUMNS>(smem.q[c->tiles % Q_STAGES], 64 * c->warpgroup);
    const auto k =
        operand<ALONG_COLUMNS>(kv_stage(K, c->item % KV_STAGES), CELL * first_cell<KEYS>(c));
    issue_row_products<KEYS, QK_HEAD_SIZE, Q_IN_REGISTERS * STEPS>(c->s, q, k, c->q);
}

template <int KEYS> DEVICE void issue_pv(Consumer *c) {
    consumer_wait(&smem.kv_pipeline[V], c->item - 1);
    wgmma_fence();
    // With four warpgroups, ptxas takes no instruction that has 128 registers.
    constexpr int WIDTH = KEY_LOADS != BY_TMA ? min_int(V_HEAD_SIZE, 128) : V_HEAD_SIZE;
    UNROLL
    for (int column = 0; column < V_HEAD_SIZE; column += WIDTH)
        issue_weighted_rows<KEYS, WIDTH>(
            c->o + column / 2, c->p, kv_stage(V, (c->item - 1) % KV_STAGES) + column / SLAB_COLUMNS,
            c->o_started, CELL * first_cell<KEYS>(c));
    wgmma_commit();
    c->o_started = true;
}

enum Masking { UNMASKED, MAY_MASK };

template <int KEYS> DEVICE const VisitedCell *cells_of(const Consumer *c) {
    return smem.visited[c->item % CELL_STAGES] + first_cell<KEYS>(c);
}

// Starts to load the thread's rows of a prepared mask, which arrive while Q K^T runs.
template <int KEYS> DEVICE void request_mask_rows(const Params *params, Consumer *c) {
    if (!PREPARED_MASKS) return;
    const unsigned row = fresh_thread_id() / 32 * WARP_ROWS + fresh_lane_id() / 4;
    UNROLL
    for (int i = 0; i < KEYS / CELL; i++) {
        const uint32_t cell =
            needs_masking(c->block, KEYS) ? cells_of<KEYS>(c)[i].cells[c->warpgroup] : WHOLE_CELL;
        const uint64_t *upper = pattern_row(&params->problem.prepared, cell, BY_QUERY, row);
        UNROLL
        for (int r = 0; r < 2; r++) c->mask_rows[i][r] = load_early(upper + 8 * r);
    }
}

template <int KEYS> DEVICE void mask_cells(const Params *params, Consumer *c) {
    if (!needs_masking(c->block, KEYS)) return;
    UNROLL
    for (int i = 0; i < KEYS / CELL; i++) {
        const VisitedCell *cell = &cells_of<KEYS>(c)[i];
        const bool by_position = cell->by_position;
        if (!by_position && cell->cells[c->warpgroup] == WHOLE_CELL) continue;
        apply_cell<false>(c->s + CELL / 2 * i, c->mask_rows[i], by_position, [&] {
            FragmentCoord at = coord_of(params, c);
            at.key += cell->key - c->block.key;
            return at;
        });
    }
}

// Starts the loads that the block's scores will need.
template <int KEYS, Masking MASKING> DEVICE void look_ahead(const Params *params, Consumer *c) {
    if (MASKING == MAY_MASK) request_mask_rows<KEYS>(params, c);
    if (SCORE_MODS != ONLY_BIAS) c->fetched = fetch_mod<BLOCK_KEYS / 2>(coord_of(params, c));
}

template <int KEYS> DEVICE void finish_masked_scores(const Params *params, Consumer *c) {
    with_known_options(&params->problem, [&](const attention_problem *p) {
        FragmentCoord at = coord_of(params, c);
        at.p = p;
        const bool at_start = masks_start(c->block), at_end = masks_end(c->block, KEYS);
        finish_scores<KEYS / 2>(at, c->s, BACKWARDS ? at_end : at_start,
                                BACKWARDS ? at_start : at_end, c->fetched);
    });
}

template <int KEYS, Masking MASKING>
DEVICE void finish_biased_scores(const Params *params, Consumer *c) {
    add_staged_bias<KEYS / 2>(params->problem.scale, c->bias_blocks++, c->s);
    if (MASKING == UNMASKED || c->block.key < c->last_key)
        request_bias(params, c->block.key + BLOCK_KEYS);
    if (MASKING == UNMASKED) return;
    if (__builtin_expect(c->fetched.holes, 0))
        apply_padding_mask<KEYS / 2, false>(coord_of(params, c), c->s);
    apply_mask<KEYS / 2>(coord_of(params, c), c->s, masks_start(c->block),
                         masks_end(c->block, KEYS));
}

// Leaves the block's finished scores in s.
template <int KEYS, int PENDING, Masking MASKING = MAY_MASK>
DEVICE void await_scores(const Params *params, Consumer *c) {
    wgmma_wait<PENDING>();
    pin<KEYS / 2>(c->s);
    if (KEY_LOADS == WIDENED) scale_products<KEYS / 2>(params, c->item, c->units, c->s);
    consumer_release(&smem.kv_pipeline[K], c->item);
    if (MASKING == MAY_MASK && (Q_IN_REGISTERS ? PENDING == 0 : c->block.key == c->last_key))
        consumer_release_by_lane(&smem.q_pipeline, c->tiles);
    if (SCORE_MODS == ONLY_BIAS) {
        finish_biased_scores<KEYS, MASKING>(params, c);
    } else if (MASKING == UNMASKED) {
        begin_scores<KEYS / 2>(&params->problem, c->s);
        add_fetched<KEYS / 2, false>(coord_of(params, c), c->fetched, c->s);
    } else if (PREPARED_MASKS) {
        mask_cells<KEYS>(params, c);
    } else {
        finish_masked_scores<KEYS>(params, c);
    }
}

DEVICE void await_pv(Consumer *c) {
    wgmma_wait<0>();
    pin<V_HEAD_SIZE / 2>(c->o);
    consumer_release(&smem.kv_pipeline[V], c->item - 1);
}

template <int KEYS> DEVICE void pack_weights(const Params *params, Consumer *c, float *w) {
    drop_weights<KEYS / 2>(coord_of(params, c), w, c->fetched);
    pack_operand<KEYS / 2>(c->p, w);
}

// In the units of s. The four threads of a row agree on it.
DEVICE float2 &stored_row_max() { return smem.row_max[(threadIdx.x - 128) / ROW_MAX_SHARERS]; }

DEVICE void set_row_max(const Params *params, Consumer *c, const float *row_max) {
    stored_row_max() = {row_max[0], row_max[1]};
    UNROLL
    for (int r = 0; r < 2; r++) c->terms[r] = first_try_term(row_max[r], to_log2(params));
}

template <int KEYS>
DEVICE void update_row_max(const Params *params, Consumer *c, const float *block_sum,
                           float *row_max, float *rescale) {
    row_max[0] = stored_row_max().x, row_max[1] = stored_row_max().y;
    raise_row_max<KEYS>(params, c->s, block_sum, row_max, c->sum, rescale);
    set_row_max(params, c, row_max);
}

DEVICE void rescale_output(Consumer *c, const float *rescale) {
    UNROLL
    for (int i = 0; i < V_HEAD_SIZE / 2; i++) c->o[i] *= rescale[row_of(i)];
}

DEVICE void end_block(Consumer *c) {
    c->item++;
    c->block.key += BLOCK_KEYS;
}

template <int KEYS> DEVICE void first_block(const Params *params, Consumer *c) {
    if (SCORE_MODS == ONLY_BIAS) {
        start_bias(params, tile_of(c), c->block.key);
        c->fetched.holes = uniform(has_holes(coord_of(params, c)));
    }
    consumer_wait(&smem.kv_pipeline[K], c->item);
    look_ahead<KEYS, MAY_MASK>(params, c);
    ping_pong_wait(c->warpgroup);
    issue_qk<KEYS>(c);
    ping_pong_signal<CONSUMERS>(c->warpgroup);
    if (c->tiles > 0) return_out_stages(c->item - 1);
    await_scores<KEYS, 0>(params, c);

    float w[KEYS / 2], row_max[2];
    UNROLL
    for (int r = 0; r < 2; r++) row_max[r] = fmaxf(reduce_row_max<KEYS / 2>(c->s, r), LOWEST_SCORE);
    set_row_max(params, c, row_max);
    redo_weights<KEYS / 2>(params, c->s, row_max, w, c->sum);
    pack_weights<KEYS>(params, c, w);
    pin<KEYS / 4>(c->p);
    c->o_started = false;
    end_block(c);
}

// First to last, ALiBi's scores rise in every block, so a stale maximum would redo them all.
enum Maximum { STALE, RUNNING };

template <int KEYS, Masking MASKING = MAY_MASK, Maximum MAXIMUM = STALE,
          int KEYS_BEFORE = BLOCK_KEYS>
DEVICE void mainloop_block(const Params *params, Consumer *c) {
    consumer_wait(&smem.kv_pipeline[K], c->item);
    look_ahead<KEYS, MASKING>(params, c);
    ping_pong_wait(c->warpgroup);
    issue_qk<KEYS>(c);
    issue_pv<KEYS_BEFORE>(c);
    ping_pong_signal<CONSUMERS>(c->warpgroup);
    await_scores<KEYS, 1, MASKING>(params, c);

    // Packing ahead of the check is quicker, unless a redo would repeat much code.
    constexpr bool PACKS_EARLY = SCORE_MODS != ALL_MODS && SCORE_MODS != ONLY_DROPOUT;
    constexpr int EARLY = min_int(EARLY_WEIGHTS, KEYS / 2);
    const float outgrown[] = {INFINITY, INFINITY};
    float w[KEYS / 2], sum[2], row_max[2], rescale[2] = {};
    if (MAXIMUM == RUNNING) update_row_max<KEYS>(params, c, outgrown, row_max, rescale);
    try_weights<0, EARLY>(params, c->s, c->terms, w, sum);
    // This wait changes no result. ptxas hoists a wgmma wait above any arithmetic in its basic
    // block, undoing the overlap; a branch that depends on the early weights keeps them ahead of
    // it.
    if (__builtin_expect(__any_sync(ALL_LANES, fmaxf(sum[0], sum[1]) > WEIGHT_LIMIT), 0))
        wgmma_wait<0>();
    await_pv(c);
    pin<KEYS / 2>(c->s);
    try_weights<EARLY, KEYS / 2>(params, c->s, c->terms, w, sum);
    if (PACKS_EARLY) pack_weights<KEYS>(params, c, w);
    if (MAXIMUM == RUNNING) {
        rescale_output(c, rescale);
    } else if (needs_redo(sum, c->sum)) {
        update_row_max<KEYS>(params, c, sum, row_max, rescale);
        rescale_output(c, rescale);
        redo_weights<KEYS / 2>(params, c->s, row_max, w, sum);
        if (PACKS_EARLY) pack_weights<KEYS>(params, c, w);
    }
    if (!PACKS_EARLY) pack_weights<KEYS>(params, c, w);
    UNROLL
    for (int r = 0; r < 2; r++) c->sum[r] += sum[r];
    pin<KEYS / 4>(c->p);
    pin<V_HEAD_SIZE / 2>(c->o);
    end_block(c);
}

// Each warp stores its own 16 rows, so warps do not wait for each other.
DEVICE void store_rows(const Params *params, const Consumer *c, const float *norm) {
    enum { WARPS_PER_STAGE = 2 * CONSUMERS };
    const int warp = uniform(consumer_warp()), row = warp % WARPS_PER_STAGE * WARP_ROWS;
    auto *buffer = kv_stage(warp / WARPS_PER_STAGE, c->item % KV_STAGES);
    if (!narrows_queries(params))
        return store_m_tile<V_HEAD_SIZE>(c->o, norm, buffer, row, &params->out, &tile_of(c)->out,
                                         warp * WARP_ROWS);
    UNROLL
    for (int i = 0; i < V_HEAD_SIZE / 16; i++)
        write_bf16_fragment(lane_fragment(buffer, row, i), c->o + 8 * i, norm);
    send_m_tile<V_HEAD_SIZE>(buffer, row, &params->out, &tile_of(c)->out, warp * WARP_ROWS);
}

template <int KEYS> DEVICE void epilogue(const Params *params, Consumer *c) {
    issue_pv<KEYS>(c);
    const float row_max[] = {stored_row_max().x, stored_row_max().y};
    float norm[2] = {};
    attention_problem scaled;
    const auto result_coord = [&] {
        FragmentCoord at = coord_of(params, c);
        if (KEY_LOADS == WIDENED) at.p = &(scaled = with_value_scale(*at.p, at.head));
        return at;
    };
    const bool is_final = uniform(tile_of(c)->split) == UNSPLIT;
    if (is_final) finish_rows(result_coord(), row_max, c->sum, norm);
    await_pv(c);
    consumer_wait(&smem.kv_pipeline[K], c->item);
    consumer_wait(&smem.kv_pipeline[V], c->item);
    if (is_final)
        store_rows(params, c, norm);
    else
        store_partial(result_coord(), &params->partials, tile_of(c)->split, row_max, c->sum, c->o);
    c->item++;
    c->tiles++;
}

DEVICE void consume_by_halves(const Params *params, Consumer *c) {
    first_block<HALF_KEYS>(params, c);
    NO_UNROLL
    while (c->block.key <= c->last_key)
        mainloop_block<HALF_KEYS, MAY_MASK, STALE, HALF_KEYS>(params, c);
    epilogue<HALF_KEYS>(params, c);
}

DEVICE void consume_tile(const Params *params, Consumer *c, int blocks) {
    const ForwardTile *t = tile_of(c);
    const int row = t->row + 64 * c->warpgroup;
    // A walk's blocks count their keys as if its cells lay side by side.
    const MaskedTile *masked = &smem.masked_tiles[c->tiles % TILE_STAGES];
    const CellWalk *walk = &masked->walk;
    c->block =
        uniform(PREPARED_MASKS ? BlockIterator{{CELL * walk->masked, CELL * walk->visited}, 0}
                               : blocks_from(&t->seq, t->first_key, row, 64));
    if (BACKWARDS) c->block = negated(c->block, blocks, BLOCK_KEYS);
    c->last_key = c->block.key + (blocks - 1) * BLOCK_KEYS;
    // This warpgroup may see nothing in the second half of the last block.
    const bool half = !SCALED_SCORES && !BACKWARDS && !(PREPARED_MASKS && BLOCK_CELLS == 1) &&
                      blocks > 1 &&
                      (PREPARED_MASKS ? c->block.unmasked.end
                                      : uniform(keys_seen_by_any(&t->seq, row, row + 64).end)) <=
                          c->last_key + HALF_KEYS;
    const int end = c->last_key + !half;
    if (Q_IN_REGISTERS) {
        UNROLL
        for (int i = 0; i < STEPS; i++)
            ldmatrix_x4(c->q + 4 * i, lane_fragment(smem.q[0], WARP_ROWS * consumer_warp(), i));
    }

    c->units[0] = c->units[1] = 1;
    if (narrows_queries(params)) narrow_queries(smem.q[c->tiles % Q_STAGES], c->units);

    c->by_halves = PREPARED_MASKS && BLOCK_CELLS == 2 && uniform(masked->by_halves);
    if (c->by_halves) return consume_by_halves(params, c);

    first_block<BLOCK_KEYS>(params, c);
    if (SCORE_MODS == ALL_MODS && has_position_term(&params->problem)) {
        NO_UNROLL
        while (c->block.key < end) mainloop_block<BLOCK_KEYS, MAY_MASK, RUNNING>(params, c);
    }
    // Even when skipped, the masking code delays the softmax. So most blocks have a loop
    // without.
    const int last_unmasked = min_int(c->block.unmasked.end, c->last_key) - BLOCK_KEYS;
    const bool has_unmasked = SCORE_MODS == ONLY_BIAS ? !c->fetched.holes : SCORE_MODS != ALL_MODS;
    NO_UNROLL
    while (c->block.key < end) {
        NO_UNROLL
        while (has_unmasked && c->block.key >= c->block.unmasked.begin &&
               c->block.key <= last_unmasked)
            mainloop_block<BLOCK_KEYS, UNMASKED>(params, c);
        if (c->block.key < end) mainloop_block<BLOCK_KEYS>(params, c);
    }
    if (half) {
        mainloop_block<HALF_KEYS>(params, c);
        epilogue<HALF_KEYS>(params, c);
    } else {
        epilogue<BLOCK_KEYS>(params, c);
    }
}

// A warpgroup whose rows are past the last query only passes on its turns and its stages.
DEVICE void sit_out_tile(Consumer *c, int blocks) {
    NO_UNROLL
    for (int j = 0; j < blocks; j++, c->item++) {
        consumer_wait(&smem.kv_pipeline[K], c->item);
        ping_pong_wait(c->warpgroup);
        ping_pong_signal<CONSUMERS>(c->warpgroup);
        if (j == 0 && c->tiles > 0) return_out_stages(c->item - 1);
        if (j == 0) consumer_release_by_lane(&smem.q_pipeline, c->tiles);
        consumer_release(&smem.kv_pipeline[K], c->item);
        consumer_wait(&smem.kv_pipeline[V], c->item);
        __syncwarp();
        consumer_release(&smem.kv_pipeline[V], c->item);
    }
    consumer_wait(&smem.kv_pipeline[K], c->item);
    consumer_wait(&smem.kv_pipeline[V], c->item);
    c->item++;
    c->tiles++;
}

DEVICE void consume(const Params *params, int warpgroup) {
    Consumer state, *c = &state;
    c->tiles = c->item = c->bias_blocks = 0;
    if (SCORE_MODS == ONLY_BIAS) set_up_bias();
    c->warpgroup = warpgroup;
    if (warpgroup == CONSUMERS - 1) ping_pong_signal<CONSUMERS>(warpgroup);
    for (;;) {
        consumer_wait(&smem.q_pipeline, c->tiles);
        const int blocks = uniform(tile_of(c)->blocks);
        if (blocks == 0) break;
        if (uniform(tile_of(c)->row + 64 * warpgroup < tile_of(c)->seq.q_length))
            consume_tile(params, c, blocks);
        else
            sit_out_tile(c, blocks);
    }
    bulk_wait_read();
}

KERNEL(SHAPE.threads, 1)(const __grid_constant__ Params params) {
    set_up(&params);
    __syncthreads();

    const int warpgroup = uniform(threadIdx.x / 128);
    if (warpgroup == 0) {
        setmaxnreg_dec<PRODUCER_REGISTERS>();
        const int warp = uniform(threadIdx.x / 32);
        if (warp == 0) {
            if (elect_one()) produce(&params);
        } else if (PREPARED_MASKS) {
            if (warp >= 2 && elect_one())
                warp == 2 ? load_cells<K>(&params) : load_cells<V>(&params);
        } else if (warp >= 2 && has_boxes(&params) && has_kv_warps(&params.problem)) {
            load_pages(&params, warp - 2);
        }
    } else if (KEY_LOADS != BY_TMA && warpgroup > CONSUMERS) {
        if constexpr (KEY_LOADS != BY_TMA) setmaxnreg_dec<GATHER_REGISTERS>();
        const int warp = uniform(threadIdx.x / 32 % 4);
        gather_pages(&params, warp / 2, warp % 2);
    } else {
        setmaxnreg_inc<CONSUMER_REGISTERS>();
        consume(&params, warpgroup - 1);
    }
}
