// The four threads that move the fused backward's data: a loader, two storers of dQ that alternate
// by step, and a finisher. `tiles` and `steps` count what the CTA has begun before.
#pragma once

#include "cuda/kernels/sm90/fused_shared.cuh"

// ---- Loader ----

// The steps that a tile takes down to, but without, the block of `row`.
DEVICE int steps_above(const Params *params, const Tile *t, int row) {
    return max_int(t->top_row - (row & -BLOCK_ROWS), 0) / BLOCK_ROWS * params->common.members;
}

DEVICE void describe_tile(const Params *params, const tile *found, const pass_tile *work, Tile *t) {
    const backward_params *common = &params->common;
    const sequence *s = &found->seq;
    t->seq = narrowed(*s, work->own);
    t->sequence_begin = s->keys.begin;
    t->first_head = work->first_head;
    t->top_row = (work->streamed.end - 1) & -BLOCK_ROWS;
    const int steps = t->steps = steps_above(params, t, work->streamed.begin) + common->members;
    const range earlier = queries_seeing_any(s, 0, work->own.begin);
    t->storing_steps = is_empty(earlier) ? steps : steps_above(params, t, earlier.end - 1);
    const range later = queries_seeing_any(s, work->own.end, s->k_length);
    t->finishing_step = !params->finish   ? steps
                        : is_empty(later) ? 0
                                          : steps_above(params, t, later.begin - BLOCK_ROWS);
    t->q = query_run(&common->problem.q, s, work->first_head, {0, s->q_length});
    t->grad_out = query_run(&common->grads.out, s, work->first_head, {0, s->q_length});
    t->grad_q = query_run(&common->grads.q, s, work->first_head, {0, s->q_length});
    t->stats = stats_of(common, s, work->first_head);
    t->head_stats = strips_per_head(&common->problem, STATS_PADDING);
    t->first_strip = first_strip(&common->problem, s, work->first_head, 0);
    t->grad[0] = key_run(&common->grads.v, &t->seq, found->head, work->own);
    t->grad[1] = key_run(&common->grads.k, &t->seq, found->head, work->own);
}

// Tickets go only to running CTAs, and a tile waits only for lower tickets, so none waits forever.
DEVICE bool draw_tile(const Params *params, Tile *t) {
    const backward_params *common = &params->common;
    tile found;
    while (find_tile(&common->problem, &common->order, atomicAdd(&common->order.list->drawn, 1),
                     &found)) {
        const pass_tile work = pass_tile_of(common, &found, true);
        if (is_empty(work.own)) continue;
        describe_tile(params, &found, &work, t);
        return true;
    }
    t->steps = 0;
    return false;
}

DEVICE void load_keys(const Params *params, const Tile *t, const CUtensorMap *map, const view *v,
                      KvTile &to, uint64_t *full) {
    const int head = (unsigned)t->first_head / params->common.problem.group;
    mbarrier_arrive_expect_tx(full, sizeof(KvTile));
    load_matrix(to, map, key_run(v, &t->seq, head, t->seq.keys), 0, full, READ_ONCE);
}

DEVICE void load_step(const Params *params, const Tile *t, unsigned step, unsigned tiles,
                      unsigned steps) {
    const backward_params *common = &params->common;
    const unsigned member = step % common->members, row = step_row(params, t, step);
    const unsigned n = steps + 2 * tiles;
    Stage *stage = &smem.stage[n % STAGES];
    uint64_t *full = claim(&smem.stage_ring, n);
    smem.stage_rows[n % STAGES] = row;
    mbarrier_arrive_expect_tx(full, sizeof(Stage) + sizeof smem.stats[0]);
    const Reuse reuse = (int)step < t->finishing_step ? READ_AGAIN : READ_ONCE;
    load_matrix(stage->q, &params->q, heads_on(t->q, &common->problem.q, member), row, full, reuse);
    load_matrix(stage->grad_out, &params->grad_out,
                heads_on(t->grad_out, &common->grads.out, member), row, full, reuse);
    if (STATS_RING) claim(&smem.stats_ring, steps);
    const strip_stats *stats = t->stats + member * t->head_stats;
    bulk_load(smem.stats[STATS_RING ? steps % 2 : n % STAGES], stats + row / WARP_ROWS,
              sizeof smem.stats[0], full);
}

DEVICE void run_loader(const Params *params) {
    const attention_problem *p = &params->common.problem;
    for (unsigned tiles = 0, steps = 0;; tiles++) {
        Tile *t = &smem.tiles[tiles % 2];
        uint64_t *described = claim(&smem.tile_ring, tiles);
        const bool found = draw_tile(params, t);
        mbarrier_arrive(described);
        if (tiles > 0) { // lend two stages to the tile before
            mbarrier_arrive(claim(&smem.stage_ring, steps + 2 * tiles - 2));
            mbarrier_arrive(claim(&smem.stage_ring, steps + 2 * tiles - 1));
        }
        if (!found) return;
        claim(&smem.v_ring, tiles);
        load_keys(params, t, &params->k, &p->k, smem.kv[tiles % 2], smem.k_ring.full);
        NO_UNROLL for (int step = 0; step < t->steps; step++) {
            load_step(params, t, step, tiles, steps++);
            if (step > 0) continue;
            claim(&smem.k_ring, tiles);
            load_keys(params, t, &params->v, &p->v, smem.kv[~tiles % 2], smem.v_ring.full);
        }
    }
}

// ---- The sums of dQ in the workspace ----

DEVICE unsigned step_strip(const Params *params, const Tile *t, unsigned step) {
    return t->first_strip + step % params->common.members * params->sums.head_strips +
           step_row(params, t, step) / WARP_ROWS;
}

DEVICE strip_sum *part_sum(const Params *params, unsigned strip, int side) {
    return params->sums.strips +
           (part_slab(side) * params->sums.slab_strips + strip + part_row(side) / WARP_ROWS);
}

// Strips past the sequence's end belong to the next one.
DEVICE int part_strips(int rows_left, int side) {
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
    UNROLL for (int side = 0; side < 2; side++) {
        mbarrier_wait_watched(&smem.dq_ring[side].full[n % 2], n / 2 & 1);
        copy(side);
        bulk_commit();
        bulk_wait_read();
        mbarrier_arrive(&smem.dq_ring[side].empty[n % 2]);
    }
}

DEVICE void store_finished(const Params *params, const Tile *t, int step, unsigned n) {
    row_run run =
        heads_on(t->grad_q, &params->common.grads.q, (unsigned)step % params->common.members);
    run.row += step_row(params, t, step);
    drain_parts(n, [&](int side) {
        NO_UNROLL for (int warp = 0; warp < 4; warp++)
            tma_store(smem.dq[side][warp].finished, &params->grad_q, run,
                      part_row(side) + WARP_ROWS * warp, part_slab(side));
    });
}

// Publishing a block is slow, which is why each storer takes only every other step.
DEVICE void store_partial(const Params *params, const Tile *t, int step, unsigned n) {
    const bool first = step < t->storing_steps;
    const unsigned strip = step_strip(params, t, step);
    const int rows = t->seq.q_length - step_row(params, t, step);
    if (!first) await_count(params->sums.counts + strip, 1);
    drain_parts(n, [&](int side) {
        const int bytes = part_strips(rows, side) * (int)sizeof(strip_sum);
        if (bytes > 0 && first) bulk_store(part_sum(params, strip, side), smem.dq[side], bytes);
        if (bytes > 0 && !first) bulk_add(part_sum(params, strip, side), smem.dq[side], bytes);
    });
    if (first || params->finish) {
        bulk_wait_done();
        fence_proxy_async_global();
        increment_release(params->sums.counts + strip);
    }
}

// Calls work(tile, tiles, steps) for each tile.
template <typename Work> DEVICE void follow_tiles(Work work) {
    for (unsigned tiles = 0, steps = 0;; tiles++) {
        await(&smem.tile_ring, tiles);
        const Tile *t = &smem.tiles[tiles % 2];
        if (t->steps == 0) return;
        work(t, tiles, steps);
        steps += t->steps;
        mbarrier_arrive(&smem.tile_ring.empty[tiles % 2]);
    }
}

DEVICE void run_storer(const Params *params, int storer) {
    follow_tiles([&](const Tile *t, unsigned, unsigned steps) {
        NO_UNROLL for (int step = (steps ^ storer) % 2; step < t->steps;
                       step += 2) if (step < t->finishing_step)
            store_partial(params, t, step, steps + step);
        else store_finished(params, t, step, steps + step);
    });
}

// ---- Finisher: tells the consumers when sums are complete, then stores dV and dK ----

DEVICE void announce_sum(const Params *params, const Tile *t, int step, unsigned n) {
    const int row = step_row(params, t, step);
    const unsigned strip = step_strip(params, t, step);
    const int first_key = max_int(t->sequence_begin, row + t->seq.band.begin);
    await_count(params->sums.counts + strip, t->seq.keys.begin / TILE_KEYS - first_key / TILE_KEYS);
    uint64_t *full = claim(&smem.sum_ring, n);
    UNROLL for (int side = 0; side < 2; side++) {
        smem.sums[n % 2].strips[side] = part_sum(params, strip, side);
        smem.sums[n % 2].count[side] = part_strips(t->seq.q_length - row, side);
    }
    mbarrier_arrive(full);
}

DEVICE void run_finisher(const Params *params) {
    unsigned sums = 0;
    follow_tiles([&](const Tile *t, unsigned tiles, unsigned steps) {
        NO_UNROLL for (int step = max_int(t->finishing_step, t->storing_steps); step < t->steps;
                       step++) announce_sum(params, t, step, sums++);
        NO_UNROLL for (int i = 0; i < 2; i++) {
            const unsigned slot = (steps + t->steps + 2 * tiles + i) % STAGES;
            mbarrier_wait(&smem.gradient_full[i], tiles & 1);
            UNROLL for (int slab = 0; slab < SLABS; slab++)
                tma_store(smem.stage[slot].gradient[slab], i ? &params->grad_k : &params->grad_v,
                          t->grad[i], 0, slab);
            bulk_commit();
            bulk_wait_read();
            mbarrier_arrive_many(&smem.stage_ring.empty[slot], CONSUMER_WARPS);
        }
    });
}
