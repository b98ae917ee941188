// What a decode CTA does while it waits for its first keys.
#pragma once

#include "cuda/attention/decode/shared.cuh"
#include "cuda/attention/decode/tokens.cuh"

// ---- Tokens ----

// The CTA's tokens are its queries, then each new key and its value.
struct TokenRow {
    const view *from;
    Query at;
    bool is_query, is_value;
};

DEVICE int token_rows(const Params *params, Work w) { return w.rows + 2 * params->fresh_keys; }

DEVICE TokenRow token_row(const Params *params, Work w, int row) {
    const decode_problem *d = &params->problem;
    const bool is_query = row < w.rows, is_value = !is_query && (row - w.rows) % 2 == V;
    return {is_query   ? &d->attention.q
            : is_value ? &d->new_v
                       : &d->new_k,
            is_query ? query_at(params, w, row) : Query{(row - w.rows) >> 1, w.kv_head}, is_query,
            is_value};
}

struct LoadingToken {
    Token x;
    Turns turns;
};

DEVICE LoadingToken start_token(const Params *params, TokenRow t, const Piece &piece) {
    const attention_problem *p = &params->problem.attention;
    const rotary *r = &params->problem.rotation;
    return {load_token(r, view_at(t.from, piece.sample, t.at.head, t.at.index, 0),
                       t.from->column_stride, t.is_value ? p->v_head_size : p->head_size),
            load_turns(r, piece.sample, piece.at.rotary_start,
                       t.is_query ? token_of_query(r, t.at.index) : t.at.index)};
}

DEVICE void finish_token(const Params *params, TokenRow t, int row, LoadingToken loading) {
    const rotary *r = &params->problem.rotation;
    Row *to = t.is_query ? smem.q : smem.fresh[t.is_value];
    if (!t.is_value) rotate_token(r, loading.turns, &loading.x);
    store_token(r, loading.x, [&](int column) {
        return row_byte(to, t.is_query ? row : t.at.index, column * ELEMENT_BYTES, 0);
    });
}

// ---- Before the kernel before has ended ----
//
// Finding its share takes a CTA longer than a load from DRAM. So it first asks L2 for what it would
// start with if all samples were as long as one. A hint may rest on lengths and pages that are out
// of date, as long as it stays in bounds and does not leave them in L1.

DEVICE void prefetch_line(const char *at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

DEVICE unsigned peek(const char *integer) { return __ldcg((const unsigned *)integer); }

DEVICE void prefetch_row(const view *v, int sample, int head, int row, int columns) {
    prefetch_line(view_at(v, sample, head, row, 0));
    prefetch_line(view_at(v, sample, head, row, columns - 1));
}

DEVICE void prefetch_keys(const Params *params, Work w, int sample, range keys) {
    enum { ROW_LINES = PITCH / 128, LINE_ELEMENTS = 128 / ELEMENT_BYTES };
    const attention_problem *p = &params->problem.attention;
    const key_map *m = &p->cache;
    UNROLL
    for (int first = 0; first < WARPS * TILE_KEYS; first += THREADS / ROW_LINES) {
        const int key = keys.begin + first + threadIdx.x / ROW_LINES,
                  line = threadIdx.x % ROW_LINES;
        if (key >= keys.end) return;
        const int slot = modulo(key, m->ring), entry = quotient(slot, m->page_size);
        const int row = slot - entry * m->page_size.value;
        const unsigned page =
            m->table.data ? peek(m->table.data + sample * m->table.stride + entry * m->entry_stride)
                          : sample;
        if (m->table.data && page >= m->pages) return;
        // A line of a packed K has one chunk of eight keys.
        const int chunk = 8 * line + (m->k_chunk_stride ? key % 8 : 0);
        if (chunk * VECTOR_ELEMENTS < p->head_size)
            prefetch_line(view_at(&p->k, page, w.kv_head, row, 0) +
                          chunk_offset(cache_of(params, K), chunk));
        if (line * LINE_ELEMENTS < p->v_head_size)
            prefetch_line(view_at(&p->v, page, w.kv_head, row, 0) + 128 * line);
    }
}

DEVICE void guess_first_loads(const Params *params, Work w) {
    const decode_problem *d = &params->problem;
    const attention_problem *p = &d->attention;
    const rotary *r = &d->rotation;
    const float along = w.share * params->samples_per_share + 0x1p-14F;
    const int sample = min_int((int)along, p->samples - 1);
    const unsigned given =
        d->lengths.data ? peek(d->lengths.data + sample * d->lengths.stride) : d->length;
    if (threadIdx.x < token_rows(params, w)) {
        const TokenRow t = token_row(params, w, threadIdx.x);
        prefetch_row(t.from, sample, t.at.head, t.at.index,
                     t.is_value ? p->v_head_size : p->head_size);
    }
    const int length = min(given, (unsigned)p->keys.rows), seen = min_i64(length, p->window_left);
    const int skipped =
        (int)((seen + TILE_KEYS / 2) * (along - (int)along)) / TILE_KEYS * TILE_KEYS;
    if (!SCORE_MODS || (params->k_in_chunks && params->v_in_chunks))
        prefetch_keys(params, w, sample, {length - seen + skipped, length});
    if (threadIdx.x >= THREADS - 2 && has(&r->cos) && r->pairs)
        prefetch_row(threadIdx.x % 2 ? &r->sin : &r->cos, sample, 0,
                     table_row(r, min_int(length, r->last_start), 0), r->pairs);
}

// ---- The plan ----

// For one warp, with a lane for each row.
DEVICE void plan_rows(const Params *params, Work w, const Piece &piece) {
    const decode_problem *d = &params->problem;
    const attention_problem *p = &d->attention;
    const Query q = query_at(params, w, lane_id());
    sequence s;
    const fault found = check_step(d, piece.sample, piece.at, &s);
    s.invalid |= !w.valid;
    if (s.invalid) record_fault(&params->faults, w.valid ? found : BAD_HEAD, piece.sample);
    if (lane_id() == 0) smem.plan.seq = s;
    if (lane_id() < WARP_ROWS)
        smem.plan.rows[lane_id()] = {
            keys_seen_by(&s, q.index), view_at(&p->out, piece.sample, q.head, q.index, 0),
            has(&p->lse) ? (float *)view_at(&p->lse, piece.sample, q.head, q.index, 0) : NULL,
            sink_score(p, &s, q.head), !SCORE_MODS || runs_any(d, q.head, 1)};
}

DEVICE int ctas_per_share(const Params *params) {
    return params->kv_heads.value * params->row_tiles.value;
}

DEVICE unsigned row_floats(const Params *params) { return params->row_parts * PART_FLOATS; }

// Where a piece stands among its sample's, and where they meet.
struct Meeting {
    int first_share;
    int piece, pieces;
    int first_part; // in a row of the workspace
    bool counted;   // they are in more than one cluster, and so need a counter
};

// A row has room for two parts for each share, since a share may end one sample and start another.
// A sample's parts lie together, from twice its first share on.
DEVICE Meeting meeting_of(const Params *params, Work w, const Share &share, const Piece &piece) {
    const int first_share = share_with_unit(share.cuts, piece.begin);
    const int pieces = share_with_unit(share.cuts, piece.end - 1) - first_share + 1;
    return {first_share, w.share - first_share, pieces, 2 * first_share,
            modulo(first_share, params->cluster) + pieces > params->cluster.value};
}

// A row has room for the parts of every sample, or of two for each share if that is less: one that
// goes on in later shares, whose CTAs write at any time, and in turns those that end in this one.
DEVICE Meeting fixed_meeting_of(const Params *params, const Share &share, const Piece &piece,
                                FixedSplit split) {
    const unsigned last_begin = piece.begin + (split.pieces - 1) * split.units;
    const int first_share = share_with_unit(share.cuts, piece.begin);
    const bool counted = piece.begin < share.begin || last_begin >= share.end;
    const bool by_sample = params->problem.attention.samples <= 2 * params->shares;
    const int room = by_sample ? piece.sample : 2 * first_share + counted;
    return {first_share, (int)piece.index, (int)split.pieces, room * params->most_pieces, counted};
}

// A CTA announces all its fixed pieces of a sample at once, with the last of them.
DEVICE int count_arrivals(const Share &share, const Piece &piece, FixedSplit split) {
    if (piece.end < share.end && piece.index + 1 < split.pieces) return 0;
    return piece.index + 1 - pieces_before(split, max(share.begin, piece.begin) - piece.begin);
}

// For one warp: where the new keys and the piece's parts go, and what comes next.
DEVICE void plan_ahead(const Params *params, Work w, const Piece &piece, bool first, Piece *next) {
    const Share share = smem.share;
    const bool last = piece.end >= share.end;
    if (lane_id() < params->fresh_keys) {
        const attention_problem *p = &params->problem.attention;
        const key_place at = place_key(&p->cache, piece.sample, piece.at.cached + lane_id());
        smem.plan.slots[K][lane_id()] = view_at(&p->k, at.page, w.kv_head, at.row, 0);
        smem.plan.slots[V][lane_id()] = view_at(&p->v, at.page, w.kv_head, at.row, 0);
    }
    const FixedSplit split = DETERMINISTIC ? split_of(params, piece.at) : FixedSplit{};
    const Meeting m = DETERMINISTIC ? fixed_meeting_of(params, share, piece, split)
                                    : meeting_of(params, w, share, piece);
    const size_t line = (size_t)w.in_share * params->tile_rows;
    const auto counters_of = [&](int index) {
        return params->counters + line * params->shares + index * params->tile_rows;
    };
    // The CTA's own counters serve a sample that starts in this share and ends in a later one.
    const bool needed = m.first_share == w.share && m.counted;
    if (params->counters && lane_id() < w.rows && (first || (last && !needed)))
        set_counter(counters_of(w.share) + lane_id(), !last || needed);
    if (lane_id() != 0) return;
    smem.plan.piece = m.piece;
    smem.plan.pieces = m.pieces;
    smem.plan.parts = params->parts + line * row_floats(params) + m.first_part * PART_FLOATS;
    smem.plan.counters = counters_of(m.first_share);
    if (DETERMINISTIC) {
        smem.plan.arrivals = count_arrivals(share, piece, split);
        find_fixed_piece(params, {piece.end, share.end}, piece.sample, piece.at, piece.begin, next);
        return;
    }
    smem.plan.owner = m.counted ? -1 : modulo(m.first_share, params->cluster);
    if (!last)
        *next = piece_of(params, share, piece.sample + 1,
                         place_step(&params->problem, piece.sample + 1), piece.end);
}
