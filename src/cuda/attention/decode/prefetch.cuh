// L2 prefetches of a decode CTA's first loads, issued before pdl_wait.
//
// Finding its partition takes a CTA longer than a load from DRAM. So it first guesses where it will
// start, as if all samples had one length. The kernel before may still be writing the lengths and
// the page table. A stale value only spoils the guess, provided that the prefetch stays in bounds
// and the value is not left in L1.
#pragma once

#include "cuda/attention/decode/prologue.cuh"

// The low word of an int32 or int64, read past L1.
DEVICE unsigned peek(const char *integer) { return __ldcg((const unsigned *)integer); }

DEVICE void prefetch_row(const view *v, int sample, int head, int row, int columns) {
    prefetch_to_l2(view_at(v, sample, head, row, 0));
    prefetch_to_l2(view_at(v, sample, head, row, columns - 1));
}

// The first round of `keys`, with a thread for each 128-byte line. The pages are found as in
// place_key, but by peek.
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
        // A line of chunked K has one vector from each of eight keys.
        const int vector = 8 * line + (m->k_chunk_stride ? key % 8 : 0);
        if (vector * VECTOR_ELEMENTS < p->head_size)
            prefetch_to_l2(view_at(&p->k, page, w.kv_head, row, 0) +
                           vector_offset(cache_of(params, K), vector));
        if (line * LINE_ELEMENTS < p->v_head_size)
            prefetch_to_l2(view_at(&p->v, page, w.kv_head, row, 0) + 128 * line);
    }
}

// The tokens, the first keys and values, and RoPE's cos and sin.
DEVICE void prefetch_first_split(const Params *params, Work w) {
    const decode_problem *d = &params->problem;
    const attention_problem *p = &d->attention;
    const rotary *r = &d->rotation;
    const float start = w.partition * params->samples_per_partition + 0x1p-14F; // in samples
    const int sample = min_int((int)start, p->samples - 1);
    const unsigned given =
        d->lengths.data ? peek(d->lengths.data + sample * d->lengths.stride) : d->length;
    if (threadIdx.x < token_rows(params, w)) {
        const TokenRow t = token_row(params, w, threadIdx.x);
        prefetch_row(t.from, sample, t.at.head, t.at.query,
                     t.is_value ? p->v_head_size : p->head_size);
    }
    const int length = min(given, (unsigned)p->keys.rows), seen = min_i64(length, p->window_left);
    const int skipped =
        (int)((seen + TILE_KEYS / 2) * (start - (int)start)) / TILE_KEYS * TILE_KEYS;
    if (!SCORE_MODS || (params->k_in_vectors && params->v_in_vectors))
        prefetch_keys(params, w, sample, {length - seen + skipped, length});
    if (threadIdx.x >= THREADS - 2 && has(&r->cos) && r->pairs)
        prefetch_row(threadIdx.x % 2 ? &r->sin : &r->cos, sample, 0,
                     r->by_token ? 0 : min_int(length, r->last_start), r->pairs);
}
