// A decode step in one launch: rotary embedding, the append, and attention for a few queries.
//
// A CTA has up to 16 rows, which fold the queries and the heads of one key head's group, and a
// share of the keys: see decode/shares.cuh. Its warps take tiles of keys in turn, each through its
// own K and V buffers and without waiting for the others. New keys come from shared memory, so
// nothing waits for the append, which is left to whoever finishes the sample: only then are all its
// pages known to be sound.
//
// A small step is a chain of latencies, in which 300 instructions cost a microsecond. So whatever
// can be is done while the first tiles load, and kept in a Plan. General variants add the
// element-wise loader, subsets of the heads, ALiBi, the bias and the mask. DETERMINISTIC ones
// differ only in where they cut a sample's keys.
#include "cuda/attention/decode/prepare.cuh"
#include "cuda/lib/sm80_mma.cuh"
#include "cuda/lib/softmax.cuh"

enum { EARLY_ROUNDS = 8 };

// ---- The tiles ----

// ALiBi, the bias and the mask, for a row with a head of its own. `s` starts at its first score.
DEVICE void bias_row(const attention_problem *p, Query q, range seen, int key, float *s) {
    const sequence *seq = &smem.plan.seq;
    const float slope = alibi_slope(p, seq, q.head);
    UNROLL
    for (int i = 0; i < SCORES; i++) {
        const int own = key + column_of(i);
        if (row_of(i)) continue;
        const bool visible = own >= seen.begin && own < seen.end;
        s[i] = with_alibi(s[i], slope, (float)((int64_t)q.index + seq->diagonal - own));
        if (has(&p->bias) && visible) s[i] += bias_at(p, seq, q.head, q.index, own);
        if (has(&p->mask) && visible && !mask_keeps(p, seq, q.head, q.index, own)) s[i] = -INFINITY;
    }
}

DEVICE void finish_folded_scores(const Params *params, Work w, int first_key, float *s) {
    const attention_problem *p = &params->problem.attention;
    const int key = first_key + lane_id() % 4 * 2, row = lane_id() / 4;
    const range seen[] = {smem.plan.rows[row].seen, smem.plan.rows[row + 8].seen};
    scale_scores<SCORES>(p, s);
    if (SCORE_MODS && (has(&p->alibi) || has(&p->bias) || has(&p->mask))) {
        UNROLL
        for (int r = 0; r < 2; r++)
            if (8 * r < w.rows)
                bias_row(p, query_at(params, w, row + 8 * r), seen[r], key, s + 2 * r);
    }
    UNROLL
    for (int i = 0; i < SCORES; i++) {
        const range visible = {seen[row_of(i)].begin - key, seen[row_of(i)].end - key};
        if (column_of(i) < visible.begin || column_of(i) >= visible.end) s[i] = -INFINITY;
    }
}

// Columns are swizzled, or the rows would share banks.
DEVICE float *warp_sum(int warp, int row, int column) {
    return &smem.warps[warp].sums[row][column ^ row % 4 * 8];
}

DEVICE void leave_part(Work w, const Softmax *softmax, const float *o) {
    const int warp = warp_id(), pair = lane_id() % 4;
    const float sums[] = {reduce_row_sum(softmax->sum[0]), reduce_row_sum(softmax->sum[1])};
    __syncwarp();
    UNROLL
    for (int r = 0; r < 2; r++) {
        const int row = lane_id() / 4 + 8 * r;
        if (row >= w.rows) break;
        smem.weights[row][warp] = {softmax->row_max[r], sums[r]};
        UNROLL
        for (int step = 0; step < STEPS; step++) {
            const float *x = o + 8 * step + 2 * r;
            *(float2 *)warp_sum(warp, row, 16 * step + 2 * pair) = {x[0], x[1]};
            *(float2 *)warp_sum(warp, row, 16 * step + 2 * pair + 8) = {x[4], x[5]};
        }
    }
}

// Whether the CTA's previous piece was of the same sample, whose tokens it therefore still has.
DEVICE bool continues_sample(const Piece &piece, unsigned turn) {
    return DETERMINISTIC && turn > 0 && piece.index > 0;
}

// Leaves each warp's part in shared memory. Returns whether a page was out of range.
DEVICE bool attend(const Params *params, Work w, unsigned turn) {
    enum { ROUND_KEYS = WARPS * TILE_KEYS };
    const Piece &piece = smem.pieces[turn % 2];
    const int warp = warp_id(), end = w.chosen ? piece.keys.end : 0, sample = piece.sample;
    const int first_fresh = params->fresh_keys ? piece.at.cached : end;
    Row(*tiles)[TILE_KEYS] = smem.warps[warp].tiles;
    bool bad_page = false;
    const auto locate = [&](int first) {
        const int key = first + lane_id() % TILE_KEYS;
        key_place at = {-1, 0};
        if (key < end) at = place_key(&params->problem.attention.cache, sample, key);
        bad_page |= key < end && at.page < 0;
        if (key >= first_fresh || key < piece.at.padding) at.page = -1;
        return at;
    };
    const auto await = [&](int side, int key) {
        await_older_tile();
        if (is_packed_k(cache_of(params, side))) unpack_tile(tiles[side]);
        if (first_fresh - key < TILE_KEYS)
            insert_rows(tiles[side], first_fresh - key, smem.fresh[side],
                        {piece.at.padding - first_fresh, params->fresh_keys});
    };

    int key = piece.keys.begin + warp * TILE_KEYS;
    // The first tokens go ahead of the tiles, or they would queue behind all of them.
    const int tokens = continues_sample(piece, turn) ? 0 : token_rows(params, w);
    const TokenRow first = token_row(params, w, warp);
    LoadingToken loading = {};
    if (warp < tokens) loading = start_token(params, first, piece);
    if (key < end) {
        const key_place at = locate(key);
        load_tile(tiles[K], cache_of(params, K), w.kv_head, at);
        load_tile(tiles[V], cache_of(params, V), w.kv_head, at);
    }
    if (warp == WARPS - 1) plan_rows(params, w, piece);
    if (warp == WARPS - 2) plan_ahead(params, w, piece, turn == 0, &smem.pieces[~turn % 2]);
    if (warp < tokens) finish_token(params, first, warp, loading);
    NO_UNROLL
    for (int row = warp + WARPS; row < tokens; row += WARPS) {
        const TokenRow t = token_row(params, w, row);
        finish_token(params, t, row, start_token(params, t, piece));
    }
    __syncthreads();

    float o[1][HEAD_SIZE / 2] = {}, s[1][SCORES];
    Softmax softmax = {{LOWEST_MAX, LOWEST_MAX}, {0, 0}};
    NO_UNROLL
    for (; key < end; key += ROUND_KEYS) {
        const bool more = key + ROUND_KEYS < end;
        key_place next = {};
        if (more) next = locate(key + ROUND_KEYS);
        await(K, key);
        multiply_rows(s, smem.q, tiles[K]);
        if (more)
            load_tile(tiles[K], cache_of(params, K), w.kv_head, next);
        else
            commit_tile();
        finish_folded_scores(params, w, key, s[0]);
        online_softmax<SCORES>(&softmax, LOG2_E, s[0], o[0]);
        await(V, key);
        add_weighted_rows(o, s, tiles[V]);
        if (more) load_tile(tiles[V], cache_of(params, V), w.kv_head, next);
    }
    leave_part(w, &softmax, o[0]);
    return __syncthreads_or(bad_page);
}

// ---- Results ----

// These two add the CTA's part to those of the sample's other pieces, and return whether it has
// the result. In a cluster that is the first piece, which is the last that its own CTA comes to.
DEVICE bool meet_in_cluster(const Params *params, int row, Part *part, bool *invalid) {
    const int piece = smem.plan.piece, pieces = smem.plan.pieces;
    float *inbox =
        (float *)(dynamic_smem + SHAPE.smem_bytes) + row * params->cluster.value * PART_FLOATS;
    send_part(*part, *invalid, inbox + piece * PART_FLOATS, &smem.delivered[row], smem.plan.owner);
    if (piece > 0) return false;
    await_parts(&smem.delivered[row], pieces);
    *invalid =
        __any_sync(ALL_LANES, lane_id() < pieces && inbox[lane_id() * PART_FLOATS + HEAD_SIZE + 2]);
    *part = {{}, LOWEST_MAX, 0};
    add_parts<MOST_CLUSTER_CTAS, PART_FLOATS, PART_FLOATS>(part, inbox + lane_id() * LANE_COLUMNS,
                                                           inbox + HEAD_SIZE, pieces);
    return true;
}

DEVICE bool meet_in_workspace(const Params *params, int row, Part *part, bool *invalid) {
    enum { BATCH = min_int(16, 64 / LANE_COLUMNS) };
    const Plan *plan = &smem.plan;
    float *parts = plan->parts + row * row_floats(params), *own = parts + plan->piece * PART_FLOATS;
    int left = plan->pieces;
    ((Columns *)own)[lane_id()] = part->sums;
    // A whole sector, or reading it would first fetch the rest from DRAM.
    if (lane_id() < 4) ((float2 *)(own + HEAD_SIZE))[lane_id()] = {part->row_max, part->sum};
    const int arrivals = DETERMINISTIC ? plan->arrivals : 1;
    if (DETERMINISTIC && arrivals == left)
        __syncwarp(); // this warp has written all the parts
    else if (!arrivals || !arrives_last(plan->counters + row, arrivals, left, invalid))
        return false;
    *part = {{}, LOWEST_MAX, 0};
    NO_UNROLL
    for (; left > 0; left -= BATCH, parts += BATCH * PART_FLOATS)
        add_parts<BATCH, PART_FLOATS, PART_FLOATS>(part, parts + lane_id() * LANE_COLUMNS,
                                                   parts + HEAD_SIZE, left);
    return true;
}

DEVICE void store_result(const attention_problem *p, RowPlan row, const Part &part, bool invalid) {
    const bool runs = !SCORE_MODS || row.runs || invalid;
    const row_result result = finish_row(part.row_max, part.sum, invalid ? NAN : row.sink);
    const float norm = result.norm * p->out_scale;
    char *out = row.out + lane_id() * LANE_COLUMNS * p->out.column_stride;
    UNROLL
    for (int c = 0; c < LANE_COLUMNS; c++, out += p->out.column_stride)
        if (lane_id() * LANE_COLUMNS + c < p->v_head_size)
            store_float(out, DTYPE, runs ? part.sums.x[c] * norm : 0);
    if (row.lse && lane_id() == 0) *row.lse = runs ? result.lse : -INFINITY;
}

// A bad page may show up in another piece, so a split sample with pages is appended to by the warp
// that finishes its first row. Otherwise a warp that is more likely idle does it at once.
DEVICE void finish_piece(const Params *params, Work w, bool bad_page) {
    const bool split = smem.plan.pieces > 1, spoilt = bad_page || smem.plan.seq.invalid;
    const bool appends_late = split && params->problem.attention.cache.table.data;
    const int warp = warp_id();
    bool appends = !appends_late && !spoilt && smem.plan.piece == 0 && warp == WARPS - 1;
    NO_UNROLL
    for (int row = warp; row < w.rows; row += WARPS) {
        Part part = {{}, LOWEST_MAX, 0};
        add_parts<WARPS, sizeof smem.warps[0] / sizeof(float), 2>(
            &part, warp_sum(0, row, lane_id() * LANE_COLUMNS), &smem.weights[row][0].x, WARPS);
        bool invalid = spoilt;
        if (split && !(!DETERMINISTIC && smem.plan.owner >= 0
                           ? meet_in_cluster(params, row, &part, &invalid)
                           : meet_in_workspace(params, row, &part, &invalid)))
            continue;
        store_result(&params->problem.attention, smem.plan.rows[row], part, invalid);
        appends |= appends_late && row == 0 && !invalid;
    }
    if (!appends || w.first_row > 0 || !w.chosen) return;
    UNROLL
    for (int side = K; side <= V; side++)
        store_rows(cache_of(params, side), smem.plan.slots[side], smem.fresh[side],
                   params->fresh_keys);
}

// CTAs go by cluster, then row tile, key head, and last the share within the cluster.
DEVICE Work find_work(const Params *params) {
    const int cluster = quotient(blockIdx.x, params->cluster),
              tile = quotient(cluster, params->kv_heads);
    const int outer = quotient(tile, params->row_tiles);
    const int first_row = modulo(tile, params->row_tiles) * WARP_ROWS;
    const int all_rows = params->problem.attention.queries.rows * params->group.value;
    return {.kv_head = modulo(cluster, params->kv_heads),
            .first_row = first_row,
            .rows = min_int(WARP_ROWS, all_rows - first_row),
            .share = outer * params->cluster.value + modulo(blockIdx.x, params->cluster),
            .in_share = cluster - outer * ctas_per_share(params)};
}

KERNEL(THREADS, 2)(const __grid_constant__ Params params) {
    const decode_problem *d = &params.problem;
    const bool clustered = !DETERMINISTIC && params.cluster.value > 1;
    Work w = find_work(&params);
    if (clustered) open_inboxes(smem.delivered);
    guess_first_loads(&params, w);
    if (clustered) await_open_inboxes();
    pdl_wait();
    w.valid = !SCORE_MODS || chosen_are_valid(d);
    w.chosen = !SCORE_MODS || runs_any(d, w.kv_head * params.group.value, params.group.value);
    if (!find_share(&params, w.share, smem.warp_units, &smem.share, &smem.pieces[0])) return;

    bool bad_page = false; // in any of the CTA's pieces of this sample
    for (unsigned turn = 0;; turn++) {
        const Piece &piece = smem.pieces[turn % 2];
        bad_page = attend(&params, w, turn) || (bad_page && continues_sample(piece, turn));
        // A kernel that starts early lands unevenly on the SMs, which only a short step repays.
        if (smem.share.end - smem.share.begin <= EARLY_ROUNDS * WARPS) pdl_launch_dependents();
        if (bad_page && !smem.plan.seq.invalid)
            record_fault(&params.faults, BAD_PAGE, piece.sample);
        const bool last = piece.end >= smem.share.end;
        finish_piece(&params, w, bad_page);
        if (last) break;
        __syncthreads();
    }
}
