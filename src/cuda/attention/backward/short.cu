// The attention backward for short sequences on Hopper, in one main kernel. ../short.h says why
// they have kernels of their own, and softmax_backward.cuh has the maths of P and dS.
//
// A CTA is one warpgroup. Its resident tile is both the i-th 64 keys and the i-th 64 queries of a
// sequence, for one query head. It alone writes their gradients, so it needs no dq_accum and the
// result is deterministic. It has two mainloops, and finds delta itself:
//
//     key steps      stream the blocks of queries, its own last    dV += P^T dO, dK += dS^T Q
//     in between     reuse the dS of that last step                dQ = dS K
//     query steps    stream the other blocks of keys               dQ += dS K
//
// Scores off the diagonal are thus computed twice, and a sequence of one block has none. wgmma
// cannot transpose TF32, so there the resident keys get a query step too.
//
// There is no producer warp and no ping-pong: the other CTAs on the SM hide the waits. In mid-step,
// after a barrier, one lane of each warp starts a TMA load for the next step, which waits for all
// of them on one of two mbarriers.
#include "cuda/attention/backward/bias_sums.cuh"
#include "cuda/attention/backward/short_tile.cuh"
#include "cuda/attention/backward/softmax_backward.cuh"
#include "cuda/attention/backward/tile.cuh"
#include "cuda/lib/vector.cuh"

// ---- A block's statistics. Two threads share each row. ----

DEVICE void load_lse(const Params *params, Worker *w, int row) {
    const int query = row + fresh_thread_id() / 2;
    w->lse = -INFINITY;
    w->grad_lse = 0;
    if (query >= MAP_ROWS - smem.tensors[MAP_Q].run.row) return;
    w->lse = __ldcg((const float *)(smem.lse[0] + query * params->problem.lse.row_stride));
    if (has(&params->grad_lse))
        w->grad_lse = __ldcg((const float *)(smem.lse[1] + query * params->grad_lse.row_stride));
}

// rowsum(dO * O) for row thread / 2.
DEVICE float row_dot(const Worker *w, unsigned thread, Block &grad_out) {
#if MATH != MATH_TF32
    // Taking the diagonal of O dO^T by mma.sync needs a fifth of the instructions.
    const unsigned lane = thread % 32, offset = lane_fragment_offset(lane);
    float upper[4] = {}, lower[4] = {};
    UNROLL
    for (int i = 0; i < HEAD_SIZE / 16; i++) {
        uint32_t a[4], b[4];
        ldmatrix_x4(a, lane_fragment(smem.out, w->warp * WARP_ROWS, i, offset));
        ldmatrix_x4(b, lane_fragment(grad_out, w->warp * WARP_ROWS, i, offset));
        const uint32_t first[] = {b[0], b[2]}, second[] = {b[1], b[3]};
        mma_m16n8k16(upper, a, first);
        mma_m16n8k16(lower, a, second);
    }
    const int odd = lane / 4 % 2, row = lane / 2 % 8, holder = 4 * row + row / 2;
    const float dots[] = {__shfl_sync(ALL_LANES, odd ? upper[1] : upper[0], holder),
                          __shfl_sync(ALL_LANES, odd ? lower[3] : lower[2], holder)};
    return lane < 16 ? dots[0] : dots[1];
#else
    const int row = thread / 2;
    float dots[2] = {};
    UNROLL
    for (int i = 0; i < ROW_HALVES / 16; i++) {
        // Any order of the vectors will do, and this one meets no bank conflict.
        const int vector = 2 * (i % 4) + thread % 2;
        const int byte = (ROW_HALVES == 32 ? vector ^ row % 8 : vector ^ row % 4 * 2) * 16;
        const Vector a = unpack_vector(*(const uint4 *)&smem.out[i / 4][row][byte]);
        const Vector b = unpack_vector(*(const uint4 *)&grad_out[i / 4][row][byte]);
        UNROLL
        for (int j = 0; j < VECTOR_WIDTH; j++) dots[j % 2] = fmaf(a.x[j], b.x[j], dots[j % 2]);
    }
    return dots[0] + dots[1] + __shfl_xor_sync(ALL_LANES, dots[0] + dots[1], 1);
#endif
}

DEVICE void write_stats(const Params *params, const Worker *w, Block &grad_out) {
    const unsigned thread = fresh_thread_id(), row = thread / 2;
    const float dot = row_dot(w, thread, grad_out);
    const float delta = backward_delta(w->lse, (dot - w->grad_lse) * params->inverse_out_scale);
    const float lse = backward_lse(w->lse) * lse_factor(math_dtype(MATH), SCALED_SCORES);
    m_tile_stats *m_tile = &smem.stats[row / WARP_ROWS];
    (thread % 2 ? m_tile->delta : m_tile->lse)[stat_index(row)] = thread % 2 ? delta : lse;
}

// ---- Steps ----

// Where the resident keys or queries end. Results for later rows are dropped, so they need no mask.
template <bool TRANSPOSED> DEVICE int resident_end() {
    return TRANSPOSED ? smem.tile.seq.keys.end : smem.tile.seq.q_length;
}

template <bool TRANSPOSED> DEVICE void find_unmasked_rows(const Worker *w) {
    const int warp_row = smem.tile.row + w->warp * WARP_ROWS;
    smem.unmasked[w->warp] = unmasked_rows<TRANSPOSED>(
        &smem.tile.seq, warp_row, min_int(warp_row + WARP_ROWS, resident_end<TRANSPOSED>()));
}

template <int ROWS>
DEVICE void store_bias_gradient(const Params *params, FragmentCoord at, const float *ds) {
    const view *bias = &params->grad_bias;
    if (!has(bias)) return;
    char *first = view_at(bias, at.seq->sample, at.head, at.query, at.key);
    const int queries = at.seq->q_length - at.query, keys = at.seq->k_length - at.key;
    const auto store_as = [&](ak_dtype dtype) {
        UNROLL
        for (int i = 0; i < ROWS / 2; i++) {
            const int query = query_of<true>(i), key = key_of<true>(i);
            if (query < queries && key < keys)
                store_float(first + query * bias->row_stride + key * bias->column_stride, dtype,
                            ds[i] * at.p->out_scale);
        }
    };
    if (WIDE || bias->dtype == AK_F32)
        store_as(AK_F32);
    else
        store_as(math_dtype(MATH));
}

template <bool TRANSPOSED> DEVICE FragmentCoord coord_of(const Params *params, const Worker *w) {
    const ShortTile *t = &smem.tile;
    const int warp_row = t->row + w->warp * WARP_ROWS;
    return fragment_coord<TRANSPOSED>(&params->problem, &t->seq, t->head,
                                      TRANSPOSED ? w->row : warp_row,
                                      TRANSPOSED ? warp_row : w->row);
}

// Awaits S and dP, and turns them into P and dS.
template <int ROWS, bool TRANSPOSED, typename Stats>
DEVICE void softmax_backward_step(const Params *params, const Worker *w, const Stats &stats,
                                  const Fetched<ROWS / 2> &fetched, float *s, float *dp) {
    const int warp_row = smem.tile.row + w->warp * WARP_ROWS;
    const FragmentCoord at = coord_of<TRANSPOSED>(params, w);
    const range unmasked = smem.unmasked[w->warp];
    const bool mask_start = w->row < unmasked.begin;
    const int rows = resident_end<TRANSPOSED>() - warp_row;
    // dQ sums over all the keys of the last key step, so there the missing ones must be masked.
    const bool padded = TRANSPOSED && !WIDE && w->step == w->key_steps - 1 && rows < WARP_ROWS;
    wgmma_wait<0>();
    pin<ROWS / 2>(s);
    pin<ROWS / 2>(dp);
    if (rows <= 0 && !padded) return;
    if (!SCORE_MODS) keep_triangle<ROWS / 2, TRANSPOSED>(at, dp);
    softmax_backward<ROWS / 2, TRANSPOSED, PRODUCT_GRADIENTS>(
        at, params->scale_log2, stats, s, dp, mask_start, padded || w->row + ROWS > unmasked.end,
        w->split_rows, fetched);
    if (!SCORE_MODS && TRANSPOSED) keep_triangle<ROWS / 2, TRANSPOSED>(at, s);
    if (SCORE_MODS == ALL_MODS && TRANSPOSED) store_bias_gradient<ROWS>(params, at, dp);
    if (TRANSPOSED) add_to_bias_sums<ROWS / 2>(&params->bias_sums, at, dp);
}

template <int ROWS> DEVICE void key_step(const Params *params, Worker *w, float *dk, float *dv) {
    Pair &streamed = smem.stages[w->step & 1];
    const bool last = w->step == w->key_steps - 1;
    float s[ROWS / 2], dp[ROWS / 2];
    const auto fetched = fetch_mod<ROWS / 2, true>(coord_of<true>(params, w));
    issue_scores<ROWS>(s, smem.resident_keys[0], streamed[0]);
    issue_scores<ROWS>(dp, smem.resident_keys[1], streamed[1]);
    __syncthreads(); // the step before has read its statistics
    write_stats(params, w, streamed[1]);
    __syncthreads();
    if (last)
        load_keys(params, w, smem.tile.keys.first_row);
    else
        load_queries(params, w, next_row(smem.tile.queries.rows, w->row));
    __syncwarp();
    softmax_backward_step<ROWS, true>(params, w, &smem.stats[0], fetched, s, dp);
#if MATH == MATH_TF32
    if (!last) load_lse(params, w, next_row(smem.tile.queries.rows, w->row));
    add_weighted_rows<ROWS>(dv, s, streamed[1], true);
    add_weighted_rows<ROWS>(dk, dp, streamed[0], true);
#else
    uint32_t p[ROWS / 4], ds[ROWS / 4];
    pack_operand<ROWS / 2>(p, s);
    pack_operand<ROWS / 2>(ds, dp);
    if (last) {
        const unsigned offset = lane_fragment_offset(fresh_thread_id() % 32);
        UNROLL
        for (int i = 0; i < ROWS / 16; i++)
            stmatrix_x4(lane_fragment(smem.out, w->warp * WARP_ROWS, i, offset), ds + 4 * i);
        fence_proxy_async();
    }
    pin<ROWS / 4>(p);
    pin<ROWS / 4>(ds);
    pin<HEAD_SIZE / 2>(dv);
    pin<HEAD_SIZE / 2>(dk);
    wgmma_fence();
    issue_weighted_rows<ROWS, HEAD_SIZE>(dv, p, streamed[1], true);
    issue_weighted_rows<ROWS, HEAD_SIZE>(dk, ds, streamed[0], true);
    wgmma_commit();
    if (!last) load_lse(params, w, next_row(smem.tile.queries.rows, w->row));
    wgmma_wait<0>();
    pin<HEAD_SIZE / 2>(dv);
    pin<HEAD_SIZE / 2>(dk);
#endif
}

// Starts dQ with the resident keys' term, from the dS^T that the last key step left in smem.out.
// With TF32 it starts at 0.
DEVICE void start_dq(float *dq) {
#if MATH == MATH_TF32
    UNROLL
    for (int i = 0; i < HEAD_SIZE / 2; i++) dq[i] = 0;
    __syncthreads(); // every warp has read Q, whose rows will take dQ
#else
    const auto ds = operand<DOWN_ROWS>(smem.out), k = operand<DOWN_ROWS>(smem.resident_keys[0]);
    __syncthreads();
    forget<HEAD_SIZE / 2>(dq);
    wgmma_fence();
    UNROLL
    for (int i = 0; i < SHORT_ROWS / 16; i++)
        wgmma<HEAD_SIZE, DOWN_ROWS, DOWN_ROWS>(dq, step_of<DOWN_ROWS>(ds, i),
                                               step_of<DOWN_ROWS>(k, i), i > 0);
    wgmma_commit();
    wgmma_wait<0>();
    pin<HEAD_SIZE / 2>(dq);
    __syncthreads(); // K's rows are about to take dK
#endif
}

template <int ROWS>
DEVICE void query_step(const Params *params, const Worker *w, const RowStats &stats, float *dq) {
    Pair &streamed = pair_for_keys(w, w->step);
    float s[ROWS / 2], dp[ROWS / 2];
    const auto fetched = fetch_mod<ROWS / 2>(coord_of<false>(params, w));
    issue_scores<ROWS>(s, resident_queries(w)[0], streamed[0]);
    issue_scores<ROWS>(dp, resident_queries(w)[1], streamed[1]);
    bulk_wait_read(); // dK and dV leave through the next step's buffers
    __syncthreads();
    load_keys(params, w, next_row(smem.tile.keys.rows, w->row));
    __syncwarp();
    softmax_backward_step<ROWS, false>(params, w, stats, fetched, s, dp);
    add_weighted_rows<ROWS>(dq, dp, streamed[0], true);
}

// The epilogue for one gradient. Each warp stores through its own rows of the buffer.
DEVICE void store_gradient(const Params *params, const Worker *w, int map, float *x,
                           Block &buffer) {
    const attention_problem *p = &params->problem;
    const ShortTile *t = &smem.tile;
    const int warp_row = w->warp * WARP_ROWS, row = t->row + warp_row;
    if (uniform(row >= (map == MAP_GRAD_Q ? t->seq.q_length : t->seq.k_length))) return;
    if (map != MAP_GRAD_Q && p->key_end.data) { // a NaN must not reach the keys that are not in use
        const int used = t->seq.keys.end - row - lane_id() / 4;
        UNROLL
        for (int i = 0; i < HEAD_SIZE / 2; i++)
            if (8 * row_of(i) >= used) x[i] = 0;
    }
    const float factor = t->seq.invalid      ? NAN
                         : map == MAP_GRAD_V ? p->value_scale
                                             : p->product_scale;
    const float factors[] = {factor, factor};
    store_rows(x, factors, buffer, warp_row, &params->maps[map], &smem.tensors[map].run, row);
}

KERNEL(128, CTAS_PER_SM)(const __grid_constant__ Params params) {
    Worker state, *w = &state;
    w->warp = uniform(threadIdx.x / 32);
    start_cta(&params, smem.full, MAPS, w->warp);
    tile found;
    if (!find_short_tile<true>(&params, &found)) return;
    start_tile(&params, &found, w->warp);
    __syncthreads();
    const ShortTile *t = &smem.tile;
    w->row = uniform(t->queries.first_row);
    load_lse(&params, w, w->row);
    w->split_rows = has_split_rows(&params.problem);
    prefetch_block_bias(&params.problem, &t->seq, t->head, w->row, t->row);
    blank_bias(&params, &found, t->seq.k_length);
    w->key_steps = uniform(t->queries.steps);
    w->steps = w->key_steps + uniform(t->keys.steps);

    float dk[HEAD_SIZE / 2] = {}, dv[HEAD_SIZE / 2] = {}, dq[HEAD_SIZE / 2];
    find_unmasked_rows<true>(w);
    NO_UNROLL
    for (w->step = 0; w->step < w->key_steps; w->step++) {
        await_step(w);
        at_width(uniform(t->queries.rows.end) - w->row,
                 [&](auto width) { key_step<width.ROWS>(&params, w, dk, dv); });
        w->row = uniform(next_row(t->queries.rows, w->row));
    }
    store_gradient(&params, w, MAP_GRAD_V, dv, smem.resident_keys[1]);
    start_dq(dq);
    store_gradient(&params, w, MAP_GRAD_K, dk, smem.resident_keys[0]);

    if (w->step < w->steps) {
        const RowStats stats = row_stats_of(&smem.stats[w->warp]);
        find_unmasked_rows<false>(w);
        w->row = uniform(t->keys.first_row);
        NO_UNROLL
        for (; w->step < w->steps; w->step++) {
            await_step(w);
            at_width(uniform(t->keys.rows.end) - w->row,
                     [&](auto width) { query_step<width.ROWS>(&params, w, stats, dq); });
            w->row = uniform(next_row(t->keys.rows, w->row));
        }
    }
    store_gradient(&params, w, MAP_GRAD_Q, dq, resident_queries(w)[0]);
    bulk_wait_read();
}
