// The fused backward's producer warpgroup: a loader, two storers of dQ and a finisher, each one
// thread. See fused.cu.
#pragma once

#include "cuda/attention/backward/fused_shared.cuh"
#include "cuda/ptx/partial_copy.cuh"

// A step's position in streamed_pipeline. After its steps, each tile takes two more stages, through
// which dV and dK leave.
DEVICE unsigned streamed_position(const FusedTile *t, int step) {
    return t->steps_before + 2 * t->number + step;
}

// Under a prepared mask, the steps that need masking. They come first.
DEVICE int masked_steps(const Params *params, const FusedTile *t) {
    return smem.masked.walks[t->number % 2].masked * params->common.heads_per_split;
}

// ---- Loader. It has only 24 registers, so it keeps what it knows in shared memory. ----

// How many steps a tile takes before it reaches the block that holds query `row`.
DEVICE int steps_above(const Params *params, const FusedTile *t, int row) {
    return max_int(t->top_row - (row & -BLOCK_ROWS), 0) / BLOCK_ROWS *
           params->common.heads_per_split;
}

DEVICE void count_steps(const Params *params, const sequence *s, const tile_work *work,
                        FusedTile *t) {
    const backward_params *common = &params->common;
    t->top_row = (work->streamed.end - 1) & -BLOCK_ROWS;
    const int steps = t->steps =
        steps_above(params, t, work->streamed.begin) + common->heads_per_split;
    // Queries that also see earlier or later keys get dQ from other tiles too.
    const range earlier = queries_seeing_any(s, 0, work->resident.begin);
    t->storing_steps = is_empty(earlier) ? steps : steps_above(params, t, earlier.end - 1);
    const range later = queries_seeing_any(s, work->resident.end, s->k_length);
    t->finishing_step = !params->finish   ? steps
                        : is_empty(later) ? 0
                                          : steps_above(params, t, later.begin - BLOCK_ROWS);
}

DEVICE int plane_of_tile(const Params *params, const FusedTile *t) {
    return plane_of(&params->common.problem.prepared, t->seq.sample, t->first_head);
}

// A tile that is all hidden takes one block, at top_row, to write its zeros.
DEVICE void count_live_steps(const Params *params, const tile_work *work, FusedTile *t) {
    CellWalk *walk = &smem.masked.walks[t->number % 2];
    const int key = t->seq.keys.begin;
    start_walk<BLOCK_CELLS>(walk, &params->common.problem.prepared, plane_of_tile(params, t),
                            BY_KEY, key, work->streamed,
                            unmasked_rows<true>(&t->seq, key, key + TILE_KEYS));
    if (walk->visited == 0) walk->masked = 1;
    UNROLL
    for (int i = 0; i < 2; i++)
        smem.masked.top_cells[i] =
            cell_index(params->common.problem.prepared.shape, plane_of_tile(params, t), 0,
                       (unsigned)t->seq.keys.begin / STRIPE * 2 + i);
    t->top_row = work->streamed.begin & -BLOCK_ROWS;
    t->storing_steps = 0;
    t->finishing_step = t->steps = max_int(walk->visited, 1) * params->common.heads_per_split;
}

DEVICE void describe_tile(const Params *params, const tile *found, const tile_work *work,
                          FusedTile *t) {
    const backward_params *common = &params->common;
    const sequence *s = &found->seq;
    t->seq = narrowed(*s, work->resident);
    t->sequence_begin = s->keys.begin;
    t->first_head = work->first_head;
    if (!PREPARED_MASKS) count_steps(params, s, work, t);
    compiler_barrier();
    t->stats = stats_of(common, s, work->first_head);
    t->head_stats = m_tiles_per_head(&common->problem, STATS_PADDING);
    t->first_m_tile = first_m_tile(&common->problem, s, work->first_head, 0);
    NO_UNROLL
    for (int i = 0; i < FUSED_TENSORS; i++) {
        const int head = i < FUSED_K        ? work->first_head
                         : i < FUSED_GRAD_V ? work->kv_head
                                            : found->head;
        t->runs[i] = i < FUSED_K ? query_run(&params->views[i], &t->seq, head, {0, t->seq.q_length})
                                 : key_run(&params->views[i], &t->seq, head, t->seq.keys);
    }
    if (PREPARED_MASKS) count_live_steps(params, work, t);
}

// Describes the next tile that has work, or sets t->steps to 0. Even a CTA's first tile id comes
// from the atomic counter, since a tile must never wait for one that no running CTA holds.
DEVICE void draw_tile(const Params *params, FusedTile *t) {
    const backward_params *common = &params->common;
    tile *found = &smem.found;
    tile_work work;
    t->steps = 0;
    do {
        if (!find_tile(&common->problem, &common->scheduler,
                       atomicAdd(&common->scheduler.list->drawn, 1), found))
            return;
        compiler_barrier();
        work = work_of_tile(common, found, true);
    } while (is_empty(work.resident));
    describe_tile(params, found, &work, t);
}

DEVICE void load_resident(const Params *params, const FusedTile *t, int which, KvTile &to,
                          uint64_t *full) {
    mbarrier_arrive_expect_tx(full, sizeof(KvTile));
    load_matrix(to, &params->maps[which], t->runs[which], 0, full, READ_ONCE);
}

// The rows of Q, dO or dQ for a step's query head.
DEVICE row_run step_run(const Params *params, const FusedTile *t, int which, unsigned step) {
    return heads_on(t->runs[which], &params->views[which], step % params->common.heads_per_split);
}

// Tells the consumers the cells of a step. They are copied asynchronously, since the loader has no
// time to wait for them when most steps need masking.
DEVICE void load_cells(const Params *params, const FusedTile *t, unsigned row, StepCells *step,
                       uint64_t *full) {
    const prepared_mask *m = &params->common.problem.prepared;
    const int top[] = {smem.masked.top_cells[0], smem.masked.top_cells[1]};
    step->by_position =
        is_masked_by_position<BLOCK_CELLS>(&smem.masked.walks[t->number % 2], row / CELL);
    UNROLL
    for (int i = 0; i < 2 * BLOCK_CELLS; i++)
        cp_async_4(&step->cells[i / 2][i % 2],
                   m->cells + (top[i % 2] + cell_index(m->shape, 0, row / CELL + i / 2, 0)));
    cp_async_hold(full);
}

DEVICE void load_step(const Params *params, const FusedTile *t, unsigned step) {
    const backward_params *common = &params->common;
    const unsigned head_in_split = step % common->heads_per_split, row = step_row(params, t, step);
    const unsigned n = streamed_position(t, step), steps = t->steps_before + step;
    Stage *stage = &smem.stages[n % STAGES];
    uint64_t *full = producer_acquire(&smem.streamed_pipeline, n);
    if (PREPARED_MASKS && (int)step < masked_steps(params, t))
        load_cells(params, t, row, &smem.masked.steps[n % STAGES], full);
    smem.stage_steps[n % STAGES].row = row;
    smem.stage_steps[n % STAGES].head = t->first_head + head_in_split;
    mbarrier_arrive_expect_tx(full, sizeof(Stage) + sizeof smem.stats[0]);
    const Reuse reuse = (int)step < t->finishing_step ? READ_AGAIN : READ_ONCE;
    load_matrix(stage->q, &params->maps[FUSED_Q], step_run(params, t, FUSED_Q, step), row, full,
                reuse);
    load_matrix(stage->grad_out, &params->maps[FUSED_GRAD_OUT],
                step_run(params, t, FUSED_GRAD_OUT, step), row, full, reuse);
    if (STATS_PIPELINE) producer_acquire(&smem.stats_pipeline, steps);
    const m_tile_stats *stats = t->stats + head_in_split * t->head_stats;
    bulk_load(smem.stats[STATS_PIPELINE ? steps % 2 : n % STAGES], stats + row / WARP_ROWS,
              sizeof smem.stats[0], full);
}

// K takes the buffer of the previous tile's V, which is free first. V follows the first block, once
// the previous K is free.
DEVICE void load_tile(const Params *params, const FusedTile *t) {
    producer_acquire(&smem.v_pipeline, t->number);
    load_resident(params, t, FUSED_K, smem.kv[t->number % 2], smem.k_pipeline.full);
    NO_UNROLL
    for (int step = 0; step < t->steps; step++) {
        walk_to_step(params, t, step);
        load_step(params, t, step);
        if (step > 0) continue;
        producer_acquire(&smem.k_pipeline, t->number);
        load_resident(params, t, FUSED_V, smem.kv[~t->number % 2], smem.v_pipeline.full);
    }
}

DEVICE void run_loader(const Params *params) {
    FusedTile *t = &smem.tiles[0];
    t->number = t->steps_before = 0;
    for (;;) {
        draw_tile(params, t);
        mbarrier_arrive(&smem.tile_pipeline.full[t->number % 2]);
        if (t->number > 0) { // lend two stages to the tile before, for its dV and dK
            mbarrier_arrive(producer_acquire(&smem.streamed_pipeline, streamed_position(t, -2)));
            mbarrier_arrive(producer_acquire(&smem.streamed_pipeline, streamed_position(t, -1)));
        }
        if (t->steps == 0) return;
        load_tile(params, t);
        const unsigned number = t->number + 1, steps = t->steps_before + t->steps;
        producer_acquire(&smem.tile_pipeline, number);
        t = &smem.tiles[number % 2];
        t->number = number;
        t->steps_before = steps;
    }
}

// ---- Addressing dq_accum ----

DEVICE unsigned step_m_tile(const Params *params, const FusedTile *t, unsigned step) {
    return t->first_m_tile + step % params->common.heads_per_split * params->accum.head_m_tiles +
           step_row(params, t, step) / WARP_ROWS;
}

DEVICE m_tile_accum *dq_half_accum(const Params *params, unsigned m_tile, int warpgroup) {
    return params->accum.m_tiles + (dq_half_slab(warpgroup) * params->accum.slab_m_tiles + m_tile +
                                    dq_half_row(warpgroup) / WARP_ROWS);
}

// How many of a half's four m16 tiles exist. Those past the sequence's end belong to the next one.
DEVICE int dq_half_m_tiles(int rows_left, int warpgroup) {
    return min_int((rows_left - dq_half_row(warpgroup) + WARP_ROWS - 1) >> 4, 4);
}

// Waits until `least` tiles have stored or added their dQ for a block.
DEVICE void await_count(const unsigned *count, unsigned least) {
    while (load_acquire(count) < least) {
    }
    fence_proxy_async_global();
}

// ---- Storers ----

// Calls copy(warpgroup) as each half of the CTA's n-th dQ arrives. A warpgroup has one buffer,
// which it needs again a step later, so callers work out all that they can beforehand.
template <typename Copy> DEVICE void drain_dq(unsigned n, Copy copy) {
    UNROLL
    for (int warpgroup = 0; warpgroup < 2; warpgroup++) {
        mbarrier_wait_watched(&smem.dq_pipeline[warpgroup].full[n % 2], n / 2 & 1);
        copy(warpgroup);
        bulk_commit();
        bulk_wait_read();
        mbarrier_arrive(&smem.dq_pipeline[warpgroup].empty[n % 2]);
    }
}

DEVICE void store_to_grad_q(const Params *params, const FusedTile *t, int step, unsigned n) {
    row_run run = step_run(params, t, FUSED_GRAD_Q, step);
    run.row += step_row(params, t, step);
    drain_dq(n, [&](int warpgroup) {
        NO_UNROLL
        for (int warp = 0; warp < 4; warp++)
            tma_store(smem.dq[warpgroup][warp].finished, &params->maps[FUSED_GRAD_Q], run,
                      dq_half_row(warpgroup) + WARP_ROWS * warp, dq_half_slab(warpgroup));
    });
}

// Under a prepared mask, whether this tile is to store a block's dQ. If not, waits until another
// has. A claim before dQ is at hand could deadlock, since two tiles may visit blocks in different
// orders.
enum { CLAIMED = 2 };
DEVICE bool claim(unsigned *count) {
    if (atomicOr(count, CLAIMED) == 0) return true;
    await_count(count, CLAIMED + 1);
    return false;
}

// Stores or adds a block of dQ to dq_accum. Waiting for the write before counting it is slow, which
// is why each storer takes only every other step.
DEVICE void store_to_accum(const Params *params, const FusedTile *t, int step, unsigned n) {
    bool first = !PREPARED_MASKS && step < t->storing_steps;
    const unsigned m_tile = step_m_tile(params, t, step);
    const int rows = t->seq.q_length - step_row(params, t, step);
    if (!PREPARED_MASKS && !first) await_count(params->accum.counts + m_tile, 1);
    const bool stored = PREPARED_MASKS && load_acquire(params->accum.counts + m_tile) > CLAIMED;
    if (stored) fence_proxy_async_global();
    drain_dq(n, [&](int warpgroup) {
        if (PREPARED_MASKS && !stored && warpgroup == 0)
            first = claim(params->accum.counts + m_tile);
        const int bytes = dq_half_m_tiles(rows, warpgroup) * (int)sizeof(m_tile_accum);
        if (bytes > 0 && first)
            bulk_store(dq_half_accum(params, m_tile, warpgroup), smem.dq[warpgroup], bytes);
        if (bytes > 0 && !first)
            bulk_add(dq_half_accum(params, m_tile, warpgroup), smem.dq[warpgroup], bytes);
    });
    if (first || params->finish) {
        bulk_wait_done();
        fence_proxy_async_global();
        increment_release(params->accum.counts + m_tile);
    }
}

// Calls work(tile) for each tile that the loader describes.
template <typename Work> DEVICE void follow_tiles(Work work) {
    for (unsigned tiles = 0;; tiles++) {
        consumer_wait(&smem.tile_pipeline, tiles);
        const FusedTile *t = &smem.tiles[tiles % 2];
        if (t->steps == 0) return;
        work(t);
        mbarrier_arrive(&smem.tile_pipeline.empty[tiles % 2]);
    }
}

// Under a prepared mask, both storers walk to every step. They then have no register for `storer`,
// which is the parity of their warp.
DEVICE void run_storer(const Params *params, int storer) {
    follow_tiles([&](const FusedTile *t) {
        const unsigned steps = t->steps_before;
        NO_UNROLL
        for (int step = PREPARED_MASKS ? 0 : (steps ^ storer) % 2; step < t->steps;
             step += PREPARED_MASKS ? 1 : 2) {
            walk_to_step(params, t, step);
            if (PREPARED_MASKS && (steps + step ^ fresh_thread_id() / 32) % 2) continue;
            if (PREPARED_MASKS || step < t->finishing_step)
                store_to_accum(params, t, step, steps + step);
            else
                store_to_grad_q(params, t, step, steps + step);
        }
    });
}

// ---- Finisher ----

// Waits until every earlier tile has added to a block, and tells the consumers where its sum is.
DEVICE void announce_accum(const Params *params, const FusedTile *t, int step, unsigned n) {
    const int row = step_row(params, t, step);
    const unsigned m_tile = step_m_tile(params, t, step);
    const int first_key = max_int(t->sequence_begin, row + t->seq.band.begin);
    await_count(params->accum.counts + m_tile,
                t->seq.keys.begin / TILE_KEYS - first_key / TILE_KEYS);
    uint64_t *full = producer_acquire(&smem.accum_pipeline, n);
    UNROLL
    for (int warpgroup = 0; warpgroup < 2; warpgroup++) {
        smem.ready[n % 2].m_tiles[warpgroup] = dq_half_accum(params, m_tile, warpgroup);
        smem.ready[n % 2].count[warpgroup] = dq_half_m_tiles(t->seq.q_length - row, warpgroup);
    }
    mbarrier_arrive(full);
}

DEVICE void run_finisher(const Params *params) {
    unsigned accums = 0;
    follow_tiles([&](const FusedTile *t) {
        NO_UNROLL
        for (int step = max_int(t->finishing_step, t->storing_steps);
             !PREPARED_MASKS && step < t->steps; step++)
            announce_accum(params, t, step, accums++);
        NO_UNROLL
        for (int i = 0; i < 2; i++) { // dV, then dK
            const unsigned stage = streamed_position(t, t->steps + i) % STAGES;
            mbarrier_wait(&smem.gradient_full[i], t->number & 1);
            UNROLL
            for (int slab = 0; slab < SLABS; slab++)
                tma_store(smem.stages[stage].gradient[slab], &params->maps[FUSED_GRAD_V + i],
                          t->runs[FUSED_GRAD_V + i], 0, slab);
            bulk_commit();
            bulk_wait_read();
            mbarrier_arrive_many(&smem.streamed_pipeline.empty[stage], 32 * CONSUMER_WARPS);
        }
    });
}
