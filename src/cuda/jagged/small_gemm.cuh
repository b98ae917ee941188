// The small GEMM: one tile of out = a b for one sample, by mma.sync, in a shape that the host has
// fitted to the samples.
//
// A CTA tile is one to four warp tiles of 32 x 32. Where tiles are few or deep, k_warps warps
// divide each one's depth (sliced-K) and add their sums in shared memory. The mainloop has one
// stage: all warps load a K block by cp.async, prefetch the next to the L2, synchronise and
// multiply. The CTAs are small and many, and hide each other's waits.
#pragma once

#include "cuda/jagged/small_gemm_loads.cuh"

enum {
    WARP_TILE_PITCH = WARP_TILE_SIDE * ELEMENT + VECTOR_BYTES,
    WARP_TILE_BYTES = warp_tile_bytes(ELEMENT)
};

// A CTA tile's operands, each from the tile's first element, and its M, N and K.
struct GemmTile {
    Strided out, a, b;
    int rows, columns, depth;
};

struct WarpTile {
    float sums[4][8]; // four 16 x 16 fragments, row by row
};

// Sliced-K: adds the sums of a warp tile's other warps to those of its first.
DEVICE void reduce_k_warps(WarpTile *acc, const small_gemm_tiling *t, int k_warp, int k_warps) {
    const int warp = threadIdx.x / 32, warp_tiles = 1 << t->warp_tile_bits;
    const auto buffer = [](int index) {
        return (float4 *)(scratch() + index * WARP_TILE_BYTES) + lane_id();
    };
    UNROLL
    for (int i = 0; i < 8; i++) {
        const float *x = acc->sums[i / 2] + i % 2 * 4;
        if (k_warp > 0 && k_warp < k_warps)
            buffer(warp - warp_tiles)[32 * i] = {x[0], x[1], x[2], x[3]};
    }
    __syncthreads();
    NO_UNROLL
    for (int other = 0; other < k_warps - 1 && k_warp == 0; other++) {
        UNROLL
        for (int i = 0; i < 8; i++) {
            float *x = acc->sums[i / 2] + i % 2 * 4;
            const float4 y = buffer(warp + other * warp_tiles)[32 * i];
            x[0] += y.x, x[1] += y.y, x[2] += y.z, x[3] += y.w;
        }
    }
    __syncwarp();
}

// The epilogue, staged in the warp's own buffer in shared memory.
DEVICE void store_warp_tile(const WarpTile &acc, const GemmTile &tile, int row, int column) {
    const int lane = lane_id();
    char *buffer = scratch() + threadIdx.x / 32 * WARP_TILE_BYTES;
    UNROLL
    for (int i = 0; i < 32; i += 2) {
        const float *pair = &acc.sums[i / 8][i % 8];
        const int down = i / 16 * 16 + 8 * row_of(i % 8) + lane / 4;
        char *at = buffer + down * WARP_TILE_PITCH +
                   (i / 8 % 2 * 16 + column_of(i % 8) + lane % 4 * 2) * ELEMENT;
        if (ELEMENT == 4)
            *(float2 *)at = {pair[0], pair[1]};
        else
            *(uint32_t *)at = pack_halves(pair[0], pair[1]);
    }
    __syncwarp();
    const int stride = tile.out.stride, rows = tile.rows - row,
              bytes = (tile.columns - column) * ELEMENT;
    char *first = offset_by(offset_by(tile.out.data, row, stride), column, ELEMENT);
    if ((misalignment_of(first) | stride | bytes) % VECTOR_BYTES == 0) {
        enum { LANES = WARP_TILE_SIDE * ELEMENT / VECTOR_BYTES };
        const int down = lane / LANES, across = lane % LANES;
        if (across * VECTOR_BYTES >= bytes) return;
        buffer += down * WARP_TILE_PITCH + across * VECTOR_BYTES,
            first = offset_by(first + across * VECTOR_BYTES, down, stride);
        UNROLL
        for (int i = 0; i < WARP_TILE_SIDE; i += 32 / LANES) {
            const uint4 vector = *(uint4 *)(buffer + i * WARP_TILE_PITCH);
            if (down + i < rows) store_global(offset_by(first, i, stride), vector);
        }
        return;
    }
    buffer += lane * ELEMENT, first += lane * ELEMENT;
    NO_UNROLL
    for (int left = lane * ELEMENT < bytes ? min(rows, WARP_TILE_SIDE) : 0; left > 0; left -= 8) {
        Element elements[8];
        UNROLL
        for (int i = 0; i < 8; i++, buffer += WARP_TILE_PITCH) elements[i] = *(Element *)buffer;
        UNROLL
        for (int i = 0; i < 8; i++)
            if (i < left) store_global(offset_by(first, i, stride), elements[i]);
        first = offset_by(first, 8, stride);
    }
}

struct WarpRole {
    int k_warp;
    int row, column; // of the warp tile
};

DEVICE WarpRole warp_role(const small_gemm_tiling *t) {
    const int warp = threadIdx.x / 32, k_warp = warp >> t->warp_tile_bits;
    const int place = (warp - (k_warp << t->warp_tile_bits)) * WARP_TILE_SIDE;
    return {k_warp, (place >> t->column_bits) * WARP_TILE_SIDE, place & (1 << t->column_bits) - 1};
}

DEVICE bool has_warp_tile(WarpRole role, const GemmTile &tile) {
    return role.row < tile.rows && role.column < tile.columns;
}

// What a thread can work out before it knows its tile.
template <bool A_K_MAJOR, bool B_K_MAJOR> struct ThreadLayout {
    OperandLoader<A_K_MAJOR> a;
    OperandLoader<B_K_MAJOR> b;
    int a_fragment, b_fragment; // the lane's place in its first fragments
};

template <bool A_K_MAJOR, bool B_K_MAJOR>
DEVICE ThreadLayout<A_K_MAJOR, B_K_MAJOR> thread_layout(const small_gemm_tiling *t) {
    const WarpRole role = warp_role(t);
    return {new_loader<A_K_MAJOR>(t->a), new_loader<B_K_MAJOR>(t->b),
            first_fragment<A_K_MAJOR, true>(t->a, role.row),
            first_fragment<B_K_MAJOR, false>(t->b, role.column)};
}

template <bool A_K_MAJOR, bool B_K_MAJOR>
DEVICE void multiply_k_block(WarpTile *acc, const small_gemm_tiling *t,
                             const ThreadLayout<A_K_MAJOR, B_K_MAJOR> &w, int start, int depth) {
    NO_UNROLL
    for (int at = start; at < depth; at += 16 * t->k_warps) {
        Fragment a[2], b[2];
        UNROLL
        for (int i = 0; i < 2; i++) {
            a[i] = read_fragment<A_K_MAJOR, true>(scratch() + w.a_fragment +
                                                      offset_of<A_K_MAJOR>(t->a.pitch, 16 * i, at),
                                                  t->a.pitch);
            b[i] = read_fragment<B_K_MAJOR, false>(scratch() + w.b_fragment +
                                                       offset_of<B_K_MAJOR>(t->b.pitch, 16 * i, at),
                                                   t->b.pitch);
        }
        UNROLL
        for (int i = 0; i < 4; i++) multiply_add(acc->sums[i], a[i / 2], b[i % 2]);
    }
}

template <bool A_K_MAJOR, bool B_K_MAJOR>
DEVICE void multiply_tile(const small_gemm_tiling *t, ThreadLayout<A_K_MAJOR, B_K_MAJOR> w,
                          const GemmTile &tile) {
    start_tile(&w.a, tile.a, tile.rows, tile.depth),
        start_tile(&w.b, tile.b, tile.columns, tile.depth);
    WarpTile acc = {};
    NO_UNROLL
    for (int left = tile.depth; left > 0; left -= t->block_k) {
        const int depth = min(left, t->block_k), next = min(left - depth, depth);
        start_load(w.a, t->a, depth), start_load(w.b, t->b, depth);
        if (next) prefetch(w.a, depth, next), prefetch(w.b, depth, next);
        const WarpRole role = warp_role(t);
        const int start = computed_now(has_warp_tile(role, tile) ? 16 * role.k_warp : depth);
        cp_async_wait_all();
        align_rows(w.a, t->a, depth), align_rows(w.b, t->b, depth);
        __syncthreads();
        multiply_k_block(&acc, t, w, start, depth);
        __syncthreads();
        w.a.global = at_depth(w.a, depth), w.b.global = at_depth(w.b, depth);
    }
    const WarpRole role = warp_role(t);
    if (t->k_warps > 1 && tile.depth > 16)
        reduce_k_warps(&acc, t, role.k_warp, min(t->k_warps, (tile.depth + 15U) / 16));
    if (has_warp_tile(role, tile) && role.k_warp == 0)
        store_warp_tile(acc, tile, role.row, role.column);
}

// The including file defines how a CTA finds its tiles.
template <bool A_K_MAJOR, bool B_K_MAJOR>
DEVICE void multiply_work_item(const jagged_params *params);

KERNEL(JAGGED_THREADS, ELEMENT == 2 ? 3 : 2)(const __grid_constant__ jagged_params params) {
    const bool b_k_major = params.tiling.b.k_major;
    if (params.tiling.a.k_major)
        b_k_major ? multiply_work_item<true, true>(&params)
                  : multiply_work_item<true, false>(&params);
    else
        b_k_major ? multiply_work_item<false, true>(&params)
                  : multiply_work_item<false, false>(&params);
}
