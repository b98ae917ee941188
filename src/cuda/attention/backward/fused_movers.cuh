// The four threads that move the fused backward's data: a loader, two storers of dQ that alternate
// by step, and a finisher.
#pragma once

#include "cuda/attention/backward/fused_shared.cuh"

// Each tile takes two more stages than it has steps.
DEVICE unsigned stage_of(const Tile *t, int step) { return t->steps_before + 2 * t->number + step; }

// ---- Loader. With only 24 registers, it often has to read what it knows from shared memory. ----

// The steps that a tile takes down to, but without, the block of `row`.
DEVICE int steps_above(const Params *params, const Tile *t, int row) {
    return max_int(t->top_row - (row & -BLOCK_ROWS), 0) / BLOCK_ROWS *
           params->common.heads_per_split;
}

DEVICE void describe_tile(const Params *params, const tile *found, const pass_tile *work, Tile *t) {
    const backward_params *common = &params->common;
    const sequence *s = &found->seq;
    t->seq = narrowed(*s, work->own);
    t->sequence_begin = s->keys.begin;
    t->first_head = work->first_head;
    t->top_row = (work->streamed.end - 1) & -BLOCK_ROWS;
    const int steps = t->steps =
        steps_above(params, t, work->streamed.begin) + common->heads_per_split;
    const range earlier = queries_seeing_any(s, 0, work->own.begin);
    t->storing_steps = is_empty(earlier) ? steps : steps_above(params, t, earlier.end - 1);
    const range later = queries_seeing_any(s, work->own.end, s->k_length);
    t->finishing_step = !params->finish   ? steps
                        : is_empty(later) ? 0
                                          : steps_above(params, t, later.begin - BLOCK_ROWS);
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
}

// Tickets go only to running CTAs, and a tile waits only for lower tickets, so none waits forever.
DEVICE void draw_tile(const Params *params, Tile *t) {
    const backward_params *common = &params->common;
    tile *found = &smem.found;
    pass_tile work;
    t->steps = 0;
    do {
        if (!find_tile(&common->problem, &common->scheduler,
                       atomicAdd(&common->scheduler.list->drawn, 1), found))
            return;
        compiler_barrier();
        work = pass_tile_of(common, found, true);
    } while (is_empty(work.own));
    describe_tile(params, found, &work, t);
}

DEVICE void load_keys(const Params *params, const Tile *t, int which, KvTile &to, uint64_t *full) {
    mbarrier_arrive_expect_tx(full, sizeof(KvTile));
    load_matrix(to, &params->maps[which], t->runs[which], 0, full, READ_ONCE);
}

DEVICE row_run member_run(const Params *params, const Tile *t, int which, unsigned step) {
    return heads_on(t->runs[which], &params->views[which], step % params->common.heads_per_split);
}

DEVICE void load_step(const Params *params, const Tile *t, unsigned step) {
    const backward_params *common = &params->common;
    const unsigned member = step % common->heads_per_split, row = step_row(params, t, step);
    const unsigned n = stage_of(t, step), steps = t->steps_before + step;
    Stage *stage = &smem.stage[n % STAGES];
    uint64_t *full = producer_acquire(&smem.stage_pipeline, n);
    smem.stage_steps[n % STAGES].row = row;
    smem.stage_steps[n % STAGES].head = t->first_head + member;
    mbarrier_arrive_expect_tx(full, sizeof(Stage) + sizeof smem.stats[0]);
    const Reuse reuse = (int)step < t->finishing_step ? READ_AGAIN : READ_ONCE;
    load_matrix(stage->q, &params->maps[FUSED_Q], member_run(params, t, FUSED_Q, step), row, full,
                reuse);
    load_matrix(stage->grad_out, &params->maps[FUSED_GRAD_OUT],
                member_run(params, t, FUSED_GRAD_OUT, step), row, full, reuse);
    if (STATS_PIPELINE) producer_acquire(&smem.stats_pipeline, steps);
    const m_tile_stats *stats = t->stats + member * t->head_stats;
    bulk_load(smem.stats[STATS_PIPELINE ? steps % 2 : n % STAGES], stats + row / WARP_ROWS,
              sizeof smem.stats[0], full);
}

DEVICE void load_tile(const Params *params, const Tile *t) {
    producer_acquire(&smem.v_pipeline, t->number);
    load_keys(params, t, FUSED_K, smem.kv[t->number % 2], smem.k_pipeline.full);
    NO_UNROLL
    for (int step = 0; step < t->steps; step++) {
        load_step(params, t, step);
        if (step > 0) continue;
        producer_acquire(&smem.k_pipeline, t->number);
        load_keys(params, t, FUSED_V, smem.kv[~t->number % 2], smem.v_pipeline.full);
    }
}

DEVICE void run_loader(const Params *params) {
    Tile *t = &smem.tiles[0];
    t->number = t->steps_before = 0;
    for (;;) {
        draw_tile(params, t);
        mbarrier_arrive(&smem.tile_pipeline.full[t->number % 2]);
        if (t->number > 0) { // lend two stages to the tile before
            mbarrier_arrive(producer_acquire(&smem.stage_pipeline, stage_of(t, -2)));
            mbarrier_arrive(producer_acquire(&smem.stage_pipeline, stage_of(t, -1)));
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

// ---- The sums of dQ in the workspace ----

DEVICE unsigned step_m_tile(const Params *params, const Tile *t, unsigned step) {
    return t->first_m_tile + step % params->common.heads_per_split * params->sums.head_m_tiles +
           step_row(params, t, step) / WARP_ROWS;
}

DEVICE m_tile_sum *part_sum(const Params *params, unsigned m_tile, int side) {
    return params->sums.m_tiles +
           (part_slab(side) * params->sums.slab_m_tiles + m_tile + part_row(side) / WARP_ROWS);
}

// Strips past the sequence's end belong to the next one.
DEVICE int part_m_tiles(int rows_left, int side) {
    return min_int((rows_left - part_row(side) + WARP_ROWS - 1) >> 4, 4);
}

DEVICE void await_count(const unsigned *count, unsigned least) {
    while (load_acquire(count) < least) {
    }
    fence_proxy_async_global();
}

// ---- Storers ----

// Calls copy(side) as each side's part arrives. A side has one buffer, and its next part is due a
// step later, so everything that a copy needs is worked out before this.
template <typename Copy> DEVICE void drain_parts(unsigned n, Copy copy) {
    UNROLL
    for (int side = 0; side < 2; side++) {
        mbarrier_wait_watched(&smem.dq_pipeline[side].full[n % 2], n / 2 & 1);
        copy(side);
        bulk_commit();
        bulk_wait_read();
        mbarrier_arrive(&smem.dq_pipeline[side].empty[n % 2]);
    }
}

DEVICE void store_finished(const Params *params, const Tile *t, int step, unsigned n) {
    row_run run = member_run(params, t, FUSED_GRAD_Q, step);
    run.row += step_row(params, t, step);
    drain_parts(n, [&](int side) {
        NO_UNROLL
        for (int warp = 0; warp < 4; warp++)
            tma_store(smem.dq[side][warp].finished, &params->maps[FUSED_GRAD_Q], run,
                      part_row(side) + WARP_ROWS * warp, part_slab(side));
    });
}

// Publishing a block is slow, which is why each storer takes only every other step.
DEVICE void store_partial(const Params *params, const Tile *t, int step, unsigned n) {
    const bool first = step < t->storing_steps;
    const unsigned m_tile = step_m_tile(params, t, step);
    const int rows = t->seq.q_length - step_row(params, t, step);
    if (!first) await_count(params->sums.counts + m_tile, 1);
    drain_parts(n, [&](int side) {
        const int bytes = part_m_tiles(rows, side) * (int)sizeof(m_tile_sum);
        if (bytes > 0 && first) bulk_store(part_sum(params, m_tile, side), smem.dq[side], bytes);
        if (bytes > 0 && !first) bulk_add(part_sum(params, m_tile, side), smem.dq[side], bytes);
    });
    if (first || params->finish) {
        bulk_wait_done();
        fence_proxy_async_global();
        increment_release(params->sums.counts + m_tile);
    }
}

// Calls work(tile) for each tile.
template <typename Work> DEVICE void follow_tiles(Work work) {
    for (unsigned tiles = 0;; tiles++) {
        consumer_wait(&smem.tile_pipeline, tiles);
        const Tile *t = &smem.tiles[tiles % 2];
        if (t->steps == 0) return;
        work(t);
        mbarrier_arrive(&smem.tile_pipeline.empty[tiles % 2]);
    }
}

DEVICE void run_storer(const Params *params, int storer) {
    follow_tiles([&](const Tile *t) {
        const unsigned steps = t->steps_before;
        NO_UNROLL
        for (int step = (steps ^ storer) % 2; step < t->steps; step += 2)
            if (step < t->finishing_step)
                store_partial(params, t, step, steps + step);
            else
                store_finished(params, t, step, steps + step);
    });
}

// ---- Finisher: tells the consumers when sums are complete, then stores dV and dK ----

DEVICE void announce_sum(const Params *params, const Tile *t, int step, unsigned n) {
    const int row = step_row(params, t, step);
    const unsigned m_tile = step_m_tile(params, t, step);
    const int first_key = max_int(t->sequence_begin, row + t->seq.band.begin);
    await_count(params->sums.counts + m_tile,
                t->seq.keys.begin / TILE_KEYS - first_key / TILE_KEYS);
    uint64_t *full = producer_acquire(&smem.sum_pipeline, n);
    UNROLL
    for (int side = 0; side < 2; side++) {
        smem.sums[n % 2].m_tiles[side] = part_sum(params, m_tile, side);
        smem.sums[n % 2].count[side] = part_m_tiles(t->seq.q_length - row, side);
    }
    mbarrier_arrive(full);
}

DEVICE void run_finisher(const Params *params) {
    unsigned sums = 0;
    follow_tiles([&](const Tile *t) {
        NO_UNROLL
        for (int step = max_int(t->finishing_step, t->storing_steps); step < t->steps; step++)
            announce_sum(params, t, step, sums++);
        NO_UNROLL
        for (int i = 0; i < 2; i++) {
            const unsigned slot = stage_of(t, t->steps + i) % STAGES;
            mbarrier_wait(&smem.gradient_full[i], t->number & 1);
            UNROLL
            for (int slab = 0; slab < SLABS; slab++)
                tma_store(smem.stage[slot].gradient[slab], &params->maps[FUSED_GRAD_V + i],
                          t->runs[FUSED_GRAD_V + i], 0, slab);
            bulk_commit();
            bulk_wait_read();
            mbarrier_arrive_many(&smem.stage_pipeline.empty[slot], 32 * CONSUMER_WARPS);
        }
    });
}
