// One tile of a product, whose shape the host has fitted to the samples. A warp has one patch of
// it. The CTAs are small and many, and hide each other's waits.
#pragma once

#include "cuda/jagged/factor.cuh"

enum { PATCH_PITCH = PATCH_SIDE * ELEMENT + GRANULE, PATCH_BYTES = patch_bytes(ELEMENT) };

// Each operand is given from the tile's first element.
struct Tile {
    Strided out, a, b;
    int rows, columns, depth;
};

struct Patch {
    float sums[4][8]; // its squares, row by row
};

// Adds the sums of the other `splits` into those of the first.
DEVICE void add_splits(Patch *patch, const patch_tiling *t, int split, int splits) {
    const int warp = threadIdx.x / 32, patches = 1 << t->patch_bits;
    const auto buffer = [](int index) {
        return (float4 *)(room() + index * PATCH_BYTES) + lane_id();
    };
    UNROLL
    for (int i = 0; i < 8; i++) {
        const float *x = patch->sums[i / 2] + i % 2 * 4;
        if (split > 0 && split < splits) buffer(warp - patches)[32 * i] = {x[0], x[1], x[2], x[3]};
    }
    __syncthreads();
    NO_UNROLL
    for (int other = 0; other < splits - 1 && split == 0; other++) {
        UNROLL
        for (int i = 0; i < 8; i++) {
            float *x = patch->sums[i / 2] + i % 2 * 4;
            const float4 y = buffer(warp + other * patches)[32 * i];
            x[0] += y.x, x[1] += y.y, x[2] += y.z, x[3] += y.w;
        }
    }
    __syncwarp();
}

// Through the warp's own part of shared memory.
DEVICE void store_patch(const Patch &patch, const Tile &tile, int row, int column) {
    const int lane = lane_id();
    char *buffer = room() + threadIdx.x / 32 * PATCH_BYTES;
    UNROLL
    for (int i = 0; i < 32; i += 2) {
        const float *pair = &patch.sums[i / 8][i % 8];
        const int down = i / 16 * 16 + 8 * row_of(i % 8) + lane / 4;
        char *at = buffer + down * PATCH_PITCH +
                   (i / 8 % 2 * 16 + column_of(i % 8) + lane % 4 * 2) * ELEMENT;
        if (ELEMENT == 4)
            *(float2 *)at = {pair[0], pair[1]};
        else
            *(uint32_t *)at = pack_halves(pair[0], pair[1]);
    }
    __syncwarp();
    const int stride = tile.out.stride, rows = tile.rows - row,
              bytes = (tile.columns - column) * ELEMENT;
    char *first = moved(moved(tile.out.data, row, stride), column, ELEMENT);
    if ((phase_of(first) | stride | bytes) % GRANULE == 0) {
        enum { LANES = PATCH_SIDE * ELEMENT / GRANULE };
        const int down = lane / LANES, across = lane % LANES;
        if (across * GRANULE >= bytes) return;
        buffer += down * PATCH_PITCH + across * GRANULE,
            first = moved(first + across * GRANULE, down, stride);
        UNROLL
        for (int i = 0; i < PATCH_SIDE; i += 32 / LANES) {
            const uint4 granule = *(uint4 *)(buffer + i * PATCH_PITCH);
            if (down + i < rows) store_global(moved(first, i, stride), granule);
        }
        return;
    }
    buffer += lane * ELEMENT, first += lane * ELEMENT;
    NO_UNROLL
    for (int left = lane * ELEMENT < bytes ? min(rows, PATCH_SIDE) : 0; left > 0; left -= 8) {
        Element elements[8];
        UNROLL
        for (int i = 0; i < 8; i++, buffer += PATCH_PITCH) elements[i] = *(Element *)buffer;
        UNROLL
        for (int i = 0; i < 8; i++)
            if (i < left) store_global(moved(first, i, stride), elements[i]);
        first = moved(first, 8, stride);
    }
}

struct Role {
    int split;
    int row, column; // of the warp's patch
};

DEVICE Role own_role(const patch_tiling *t) {
    const int warp = threadIdx.x / 32, split = warp >> t->patch_bits;
    const int place = (warp - (split << t->patch_bits)) * PATCH_SIDE;
    return {split, (place >> t->column_bits) * PATCH_SIDE, place & (1 << t->column_bits) - 1};
}

DEVICE bool has_patch(Role role, const Tile &tile) {
    return role.row < tile.rows && role.column < tile.columns;
}

// What a thread can work out before it knows its tile.
template <bool A_ALONG, bool B_ALONG> struct Worker {
    Loader<A_ALONG> a;
    Loader<B_ALONG> b;
    int a_square, b_square; // the lane's place in its first
};

template <bool A_ALONG, bool B_ALONG>
DEVICE Worker<A_ALONG, B_ALONG> new_worker(const patch_tiling *t) {
    const Role role = own_role(t);
    return {new_loader<A_ALONG>(t->a), new_loader<B_ALONG>(t->b),
            first_square<A_ALONG, true>(t->a, role.row),
            first_square<B_ALONG, false>(t->b, role.column)};
}

template <bool A_ALONG, bool B_ALONG>
DEVICE void multiply_chunk(Patch *patch, const patch_tiling *t, const Worker<A_ALONG, B_ALONG> &w,
                           int start, int depth) {
    NO_UNROLL
    for (int at = start; at < depth; at += 16 * t->splits) {
        Fragment a[2], b[2];
        UNROLL
        for (int i = 0; i < 2; i++) {
            a[i] = read_square<A_ALONG, true>(
                room() + w.a_square + offset_of<A_ALONG>(t->a.pitch, 16 * i, at), t->a.pitch);
            b[i] = read_square<B_ALONG, false>(
                room() + w.b_square + offset_of<B_ALONG>(t->b.pitch, 16 * i, at), t->b.pitch);
        }
        UNROLL
        for (int i = 0; i < 4; i++) multiply_add(patch->sums[i], a[i / 2], b[i % 2]);
    }
}

template <bool A_ALONG, bool B_ALONG>
DEVICE void multiply_tile(const patch_tiling *t, Worker<A_ALONG, B_ALONG> w, const Tile &tile) {
    aim(&w.a, tile.a, tile.rows, tile.depth), aim(&w.b, tile.b, tile.columns, tile.depth);
    Patch patch = {};
    NO_UNROLL
    for (int left = tile.depth; left > 0; left -= t->chunk) {
        const int depth = min(left, t->chunk), next = min(left - depth, depth);
        start_load(w.a, t->a, depth), start_load(w.b, t->b, depth);
        if (next) prefetch(w.a, depth, next), prefetch(w.b, depth, next);
        const Role role = own_role(t);
        const int start = pinned(has_patch(role, tile) ? 16 * role.split : depth);
        asm volatile("cp.async.wait_all;" ::: "memory");
        align_rows(w.a, t->a, depth), align_rows(w.b, t->b, depth);
        __syncthreads();
        multiply_chunk(&patch, t, w, start, depth);
        __syncthreads();
        w.a.global = at_depth(w.a, depth), w.b.global = at_depth(w.b, depth);
    }
    const Role role = own_role(t);
    if (t->splits > 1 && tile.depth > 16)
        add_splits(&patch, t, role.split, min(t->splits, (tile.depth + 15U) / 16));
    if (has_patch(role, tile) && role.split == 0) store_patch(patch, tile, role.row, role.column);
}

// The file that includes this one says how a CTA finds its tiles.
template <bool A_ALONG, bool B_ALONG> DEVICE void multiply_piece(const jagged_params *params);

KERNEL(JAGGED_THREADS, ELEMENT == 2 ? 3 : 2)(const __grid_constant__ jagged_params params) {
    const bool b_along = params.tiling.b.along;
    if (params.tiling.a.along)
        b_along ? multiply_piece<true, true>(&params) : multiply_piece<true, false>(&params);
    else
        b_along ? multiply_piece<false, true>(&params) : multiply_piece<false, false>(&params);
}
