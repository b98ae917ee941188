// A warp moves tiles of a cache, whose rows may each be anywhere.
#pragma once

#include "cuda/attention/decode/stream_k.cuh"
#include "cuda/lib/sm80_rows.cuh"

enum Side { K, V };

// One side of the cache.
struct Cache {
    const view *v;
    int64_t chunk_stride;
    int columns;
    bool in_chunks;
};

DEVICE Cache cache_of(const decode_params *params, int side) {
    const attention_problem *p = &params->problem.attention;
    if (side == V) return {&p->v, 0, p->v_head_size, !SCORE_MODS || params->v_in_chunks};
    return {&p->k, p->cache.k_chunk_stride, p->head_size, !SCORE_MODS || params->k_in_chunks};
}

DEVICE int64_t chunk_offset(Cache c, unsigned chunk) {
    return c.chunk_stride ? chunk * c.chunk_stride : chunk * VECTOR_BYTES;
}

DEVICE void copy_element(char *to, const char *from, bool exists) {
    if (ELEMENT_BYTES == 4)
        *(uint32_t *)to = exists ? *(const uint32_t *)from : 0;
    else
        *(uint16_t *)to = exists ? *(const uint16_t *)from : 0;
}

DEVICE void commit_tile() { asm volatile("cp.async.commit_group;" ::: "memory"); }

DEVICE void await_older_tile() {
    asm volatile("cp.async.wait_group 1;" ::: "memory");
    __syncwarp();
}

// In a packed K, 128 bytes hold one chunk of eight keys. cp.async is several times slower unless
// they stay together, so each square of 8 keys and 8 chunks arrives transposed. A lane moves chunks
// of its own key.
enum { PACKED_STEP = 32 / TILE_KEYS, LANE_CHUNKS = ROW_VECTORS / PACKED_STEP };

DEVICE bool is_packed_k(Cache c) { return c.in_chunks && c.chunk_stride; }
DEVICE int packed_chunk(int i) { return PACKED_STEP * i + lane_id() / TILE_KEYS; }

DEVICE char *packed_place(Row *tile, int i) {
    const int key = lane_id() % TILE_KEYS, chunk = PACKED_STEP * i;
    return tile[key / 8 * 8 + packed_chunk(0) + chunk % 8] + chunk / 8 * 128 + key % 8 * 16;
}

DEVICE void unpack_tile(Row *tile) {
    enum { FRAGMENT = 8 / PACKED_STEP };
    UNROLL
    for (int first = 0; first < LANE_CHUNKS; first += FRAGMENT) {
        uint4 chunks[FRAGMENT];
        UNROLL
        for (int i = 0; i < FRAGMENT; i++) chunks[i] = *(uint4 *)packed_place(tile, first + i);
        __syncwarp();
        UNROLL
        for (int i = 0; i < FRAGMENT; i++)
            *(uint4 *)row_byte(tile, lane_id() % TILE_KEYS, 16 * packed_chunk(0),
                               16 * PACKED_STEP * (first + i)) = chunks[i];
    }
    __syncwarp();
}

// Lane i has the place of key i. What does not exist becomes 0.
DEVICE void load_tile(Row *to, Cache c, int kv_head, key_place at) {
    const uint64_t own = (uint64_t)view_at(c.v, at.page, kv_head, at.row, 0);
    const auto row_start = [&](int row) { return (const char *)__shfl_sync(ALL_LANES, own, row); };
    const unsigned existing = __ballot_sync(ALL_LANES, at.page >= 0);
    __syncwarp();
    if (is_packed_k(c)) {
        const char *from = (const char *)own + packed_chunk(0) * c.chunk_stride;
        UNROLL
        for (int i = 0; i < LANE_CHUNKS; i++, from += PACKED_STEP * c.chunk_stride)
            cp_async(packed_place(to, i), from,
                     at.page >= 0 && packed_chunk(i) * VECTOR_ELEMENTS < c.columns);
    } else if (c.in_chunks) {
        const int lane = lane_id() % 8;
        UNROLL
        for (int down = 0; down < TILE_KEYS; down += 4) {
            const int row = down + lane_id() / 8;
            const char *from = row_start(row);
            UNROLL
            for (int chunk = 0; chunk < ROW_VECTORS; chunk += 8)
                cp_async(row_byte(to + down / 8 * 8, row % 8, 16 * lane, 16 * chunk),
                         from + VECTOR_BYTES * (chunk + lane),
                         existing >> row & (chunk + lane) * VECTOR_ELEMENTS < c.columns);
        }
    } else {
        NO_UNROLL
        for (int i = 0; i < HEAD_SIZE / 32 * TILE_KEYS; i += 8) {
            const int column = i / TILE_KEYS * 32 + lane_id(), first = i % TILE_KEYS;
            const int64_t offset = column_offset(c.v, c.chunk_stride, column);
            char elements[8][ELEMENT_BYTES] __align__(4);
            UNROLL
            for (int row = 0; row < 8; row++)
                copy_element(elements[row], row_start(first + row) + offset,
                             existing >> (first + row) & column < c.columns);
            UNROLL
            for (int row = 0; row < 8; row++)
                copy_element(row_byte(to + first, row, column * ELEMENT_BYTES, 0), elements[row],
                             true);
        }
    }
    commit_tile();
}

// Copies rows to a tile's row `first` on, as far as they fall within it.
DEVICE void insert_rows(Row *tile, int first, Row *from, range rows) {
    NO_UNROLL
    for (int i = lane_id(); i < rows.end * ROW_VECTORS; i += 32) {
        const int row = (unsigned)i / ROW_VECTORS, byte = (unsigned)i % ROW_VECTORS * 16;
        if (row >= rows.begin && (unsigned)(first + row) < TILE_KEYS)
            *(uint4 *)row_byte(tile, first + row & TILE_KEYS - 1, byte, 0) =
                *(const uint4 *)row_byte(from, row, byte, 0);
    }
    __syncwarp();
}

DEVICE void store_rows(Cache c, char *const *slots, Row *from, int count) {
    const int shift = c.in_chunks ? VECTOR_ELEMENTS : 1;
    NO_UNROLL
    for (unsigned i = lane_id() * shift; i < count * HEAD_SIZE; i += 32 * shift) {
        const int row = i / HEAD_SIZE, column = i % HEAD_SIZE;
        const char *source = row_byte(from, row, column * ELEMENT_BYTES, 0);
        if (column >= c.columns) continue;
        if (c.in_chunks)
            *(uint4 *)(slots[row] + chunk_offset(c, column / VECTOR_ELEMENTS)) =
                *(const uint4 *)source;
        else
            copy_element(slots[row] + column_offset(c.v, c.chunk_stride, column), source, true);
    }
}
