// How a decode warp moves tiles of K and V from the cache to shared memory, and new rows the other
// way. Each key is located on its own, so pages may have any size. The kernel defines TILE_KEYS
// before it includes this.
#pragma once

#include "cuda/lib/sm80_rows.cuh"

enum Side { K, V };

// K or V of the cache.
struct Cache {
    const view *v;
    int64_t chunk_stride; // between a key's vectors in chunked K, or else 0
    int columns;
    bool in_vectors; // if not, rows move element by element
    int64_t offset;  // of a slice, in its row
};

DEVICE Cache cache_of(const attention_problem *p, int side, bool in_vectors) {
    if (side == V) return {&p->v, 0, p->v_head_size, in_vectors};
    return {&p->k, p->cache.k_chunk_stride, p->head_size, in_vectors};
}

DEVICE int64_t vector_offset(Cache c, unsigned vector) {
    return c.chunk_stride ? vector * c.chunk_stride : vector * VECTOR_BYTES;
}

DEVICE void copy_element(char *to, const char *from, bool exists) {
    if (ELEMENT_BYTES == 4)
        *(uint32_t *)to = exists ? *(const uint32_t *)from : 0;
    else
        *(uint16_t *)to = exists ? *(const uint16_t *)from : 0;
}

// A warp has two groups of copies in flight, a K tile and a V tile. It waits for the older.
DEVICE void await_older_tile() {
    cp_async_wait<1>();
    __syncwarp();
}

// ---- Chunked K ----
//
// In FasterTransformer's layout, 128 bytes hold one vector from each of eight keys. cp.async is
// several times slower unless they stay together, so each block of 8 keys by 8 vectors lands
// transposed, and is put right in shared memory. A lane moves vectors of its own key.

enum { KEY_LANES = 32 / TILE_KEYS, LANE_VECTORS = ROW_VECTORS / KEY_LANES };

DEVICE bool is_chunked_k(Cache c) { return c.in_vectors && c.chunk_stride; }

// Which of its key's vectors a lane's i-th is, and where that lands.
DEVICE int lane_vector(int i) { return KEY_LANES * i + lane_id() / TILE_KEYS; }

DEVICE char *landing_place(Row *tile, int i) {
    const int key = lane_id() % TILE_KEYS, vector = KEY_LANES * i;
    return tile[key / 8 * 8 + lane_vector(0) + vector % 8] + vector / 8 * 128 + key % 8 * 16;
}

DEVICE void transpose_chunked_tile(Row *tile) {
    enum { PER_BLOCK = 8 / KEY_LANES };
    UNROLL
    for (int first = 0; first < LANE_VECTORS; first += PER_BLOCK) {
        uint4 vectors[PER_BLOCK];
        UNROLL
        for (int i = 0; i < PER_BLOCK; i++) vectors[i] = *(uint4 *)landing_place(tile, first + i);
        __syncwarp();
        UNROLL
        for (int i = 0; i < PER_BLOCK; i++)
            *(uint4 *)row_byte(tile, lane_id() % TILE_KEYS, 16 * lane_vector(0),
                               16 * KEY_LANES * (first + i)) = vectors[i];
    }
    __syncwarp();
}

// ---- Tiles and rows ----

// Starts to load a tile, as one group of copies. Lane i has the place of key i. Keys without a
// page, and columns past the head, become 0. A row has VECTORS of them.
template <int VECTORS = ROW_VECTORS>
DEVICE void load_tile(Row *to, Cache c, int kv_head, key_place at) {
    const uint64_t own = (uint64_t)view_at(c.v, at.page, kv_head, at.row, 0) + c.offset;
    const auto row_start = [&](int row) { return (const char *)__shfl_sync(ALL_LANES, own, row); };
    // Codes do without the hint, which costs them more in instructions than it saves.
    constexpr auto copy = VECTORS == ROW_VECTORS ? cp_async_once : cp_async;
    const unsigned existing = __ballot_sync(ALL_LANES, at.page >= 0);
    __syncwarp();
    if (is_chunked_k(c)) {
        const char *from = (const char *)own + lane_vector(0) * c.chunk_stride;
        UNROLL
        for (int i = 0; i < LANE_VECTORS; i++, from += KEY_LANES * c.chunk_stride)
            copy(landing_place(to, i), from,
                 at.page >= 0 && lane_vector(i) * VECTOR_ELEMENTS < c.columns);
    } else if (c.in_vectors) {
        const int lane = lane_id() % 8, row = lane_id() / 8;
        UNROLL
        for (int down = 0; down < TILE_KEYS; down += 4) {
            const char *from = row_start(down + row) + VECTOR_BYTES * lane;
            UNROLL
            for (int vector = 0; vector < VECTORS; vector += 8) {
                const bool in_head = (vector + lane) * VECTOR_ELEMENTS < c.columns;
                // The rows further down differ in their swizzle by a constant.
                copy(row_byte(to + down, row, 16 * lane, 16 * (vector + down % 8)),
                     from + VECTOR_BYTES * vector, (in_head ? existing >> row : 0) & 1U << down);
            }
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
    cp_async_commit();
}

// Copies each of `rows` from `from` to row `first + row` of a tile, if the tile has such a row.
DEVICE void insert_rows(Row *tile, int first, Row *from, range rows) {
    NO_UNROLL
    for (int i = lane_id(); i < rows.end * ROW_VECTORS; i += 32) {
        const int row = (unsigned)i / ROW_VECTORS, byte = (unsigned)i % ROW_VECTORS * 16;
        if (row >= rows.begin && (unsigned)(first + row) < TILE_KEYS)
            *(uint4 *)row_byte(tile, (first + row) & (TILE_KEYS - 1), byte, 0) =
                *(const uint4 *)row_byte(from, row, byte, 0);
    }
    __syncwarp();
}

// Writes `count` new rows to their slots in the cache.
DEVICE void append_rows(Cache c, char *const *slots, Row *from, int count) {
    const int width = c.in_vectors ? VECTOR_ELEMENTS : 1;
    NO_UNROLL
    for (unsigned i = lane_id() * width; i < count * HEAD_SIZE; i += 32 * width) {
        const int row = i / HEAD_SIZE, column = i % HEAD_SIZE;
        const char *source = row_byte(from, row, column * ELEMENT_BYTES, 0);
        if (column >= c.columns) continue;
        if (c.in_vectors)
            *(uint4 *)(slots[row] + vector_offset(c, column / VECTOR_ELEMENTS)) =
                *(const uint4 *)source;
        else
            copy_element(slots[row] + column_offset(c.v, c.chunk_stride, column), source, true);
    }
}
