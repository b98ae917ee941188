// A softmax along the rows or down the columns of each sample's matrix, or its backward.
//
// A line is what sums to 1. A CTA takes a tile of whole lines into shared memory, works on it there
// element by element, and stores it. Lines too long for that are read twice, in pieces.
#include "core/score.h"
#include "cuda/jagged/mirror.cuh"

enum { GROUP = 8 }; // elements that a thread has in flight

// In the backward, `sum` is that of x * grad.
struct Sums {
    float base, sum;
};

DEVICE float exp_of(float x) { return ex2(x * LOG2_E); }

DEVICE Sums joined(Sums a, Sums b) {
    const float base = fmaxf(a.base, b.base);
    return {base, a.sum * exp_of(a.base - base) + b.sum * exp_of(b.base - base)};
}

// A thread's elements of one line, in the tile of x; grad's is `grad` bytes further.
struct Part {
    char *first;
    int step, count, grad;
};

// Calls visit(first element, how many of GROUP exist), with a constant count but for the last.
template <typename Visit> DEVICE void for_each_group(Part part, Visit visit) {
    NO_UNROLL
    for (; part.count >= GROUP; part.count -= GROUP, part.first += GROUP * part.step)
        visit(part.first, GROUP);
    if (part.count > 0) visit(part.first, part.count);
}

DEVICE void read_group(float *x, const char *at, int step, int count, float absent) {
    const Element none = element_from(absent);
    UNROLL
    for (int i = 0; i < GROUP; i++)
        x[i] = float_of(i < count ? *(const Element *)(at + i * step) : none);
}

DEVICE void write_group(char *at, int step, int count, const float *x) {
    UNROLL
    for (int i = 0; i < GROUP; i++) {
        if (i < count) *(Element *)(at + i * step) = element_from(x[i]);
    }
}

template <bool BACKWARD> DEVICE void fold(Sums *s, Part part) {
    for_each_group(part, [&](const char *at, int count) {
        float x[GROUP], grad[GROUP], base = s->base, sum = 0;
        read_group(x, at, part.step, count, BACKWARD ? 0 : -INFINITY);
        if (BACKWARD) read_group(grad, at + part.grad, part.step, count, 0);
        UNROLL
        for (int i = 0; i < GROUP && !BACKWARD; i++) base = fmaxf(base, x[i]);
        UNROLL
        for (int i = 0; i < GROUP; i++) sum += BACKWARD ? x[i] * grad[i] : exp_of(x[i] - base);
        *s = {base, BACKWARD ? s->sum + sum : fmaf(s->sum, exp_of(s->base - base), sum)};
    });
}

template <bool BACKWARD> DEVICE void finish(Sums s, Part part) {
    const float norm = s.sum == 0 ? 0 : 1 / s.sum;
    for_each_group(part, [&](char *at, int count) {
        float x[GROUP], grad[GROUP];
        read_group(x, at, part.step, count, 0);
        if (BACKWARD) read_group(grad, at + part.grad, part.step, count, 0);
        UNROLL
        for (int i = 0; i < GROUP; i++)
            x[i] = BACKWARD ? x[i] * (grad[i] - s.sum) : exp_of(x[i] - s.base) * norm;
        write_group(at, part.step, count, x);
    });
}

// Joins the sums of the threads whose numbers differ only in `part_bits`.
DEVICE Sums join_parts(Sums s, int part_bits, Sums *exchange) {
    UNROLL
    for (int bit = 1; bit < 32; bit *= 2) {
        if (part_bits & bit)
            s = joined(s, {__shfl_xor_sync(ALL_LANES, s.base, bit),
                           __shfl_xor_sync(ALL_LANES, s.sum, bit)});
    }
    const int warp_bits = part_bits & -32, step = warp_bits & -warp_bits;
    if (!warp_bits) return s;
    exchange[threadIdx.x] = s;
    __syncthreads();
    exchange += threadIdx.x & ~warp_bits;
    s = exchange[0];
    for (int other = step; other <= warp_bits; other += step) s = joined(s, exchange[other]);
    return s;
}

// A tile has a power of two of lines, and pieces of up to `length` elements of each.
struct Tiling {
    int lines, length;
};

// As many whole lines as fit. Columns come at least a sector wide, even if that means pieces.
DEVICE Tiling choose_tiling(const sample_matrix *out, bool down, int lines, int bytes) {
    const int length = down ? out->used_rows : out->used_columns;
    const int fewest = down ? 32 / ELEMENT : 1;
    for (int count = min(blockDim.x, 1U << log2_up(lines));; count /= 2) {
        const int across = down ? min(count, lines) : min(length, bytes);
        const int pitch = mirror_pitch(across, out->row_stride);
        if ((int64_t)pitch * (down ? length : count) <= bytes) return {count, length};
        if (count <= fewest) return {count, down ? bytes / pitch : (bytes - 2 * GRANULE) / ELEMENT};
    }
}

template <bool BACKWARD, bool DOWN>
DEVICE void softmax(const jagged_params *params, const Piece *own) {
    const sample_matrix *out = &own->m[OPERAND_OUT];
    const int lines = DOWN ? out->used_columns : out->used_rows;
    const int length = DOWN ? out->used_rows : out->used_columns;
    const int exchange_bytes = blockDim.x * sizeof(Sums);
    const int tile_bytes = (params->smem_bytes - exchange_bytes) / (1 + BACKWARD);
    const Tiling tiling = choose_tiling(out, DOWN, lines, tile_bytes - 2 * GRANULE);

    // Neighbouring threads take neighbouring elements.
    const int line_bits = __ffs(tiling.lines) - 1, part_bits = __ffs(blockDim.x) - 1 - line_bits;
    const int parts = 1 << part_bits;
    const int line = DOWN ? threadIdx.x & tiling.lines - 1 : threadIdx.x >> part_bits;
    const int part = DOWN ? threadIdx.x >> line_bits : threadIdx.x & parts - 1;

    const offset_pair tiles = share_of(own, lines + tiling.lines - 1 >> line_bits);
    const int end = tiles.end << line_bits;
    NO_UNROLL
    for (int first = tiles.begin << line_bits; first < end; first += tiling.lines) {
        const auto tile_at = [&](int role, int start) {
            const sample_matrix *m = &own->m[role];
            return DOWN ? part_of(m, start, first, tiling.length, tiling.lines)
                        : part_of(m, first, start, tiling.lines, tiling.length);
        };
        Sums sums = {LOWEST_MAX, 0};
        NO_UNROLL
        for (int pass = 0; pass < 2; pass++) {
            NO_UNROLL
            for (int start = 0; start < length; start += tiling.length) {
                const sample_matrix tile = tile_at(OPERAND_OUT, start);
                const Mirror m = mirror_of(&tile, room() + exchange_bytes);
                if (pass == 0 || tiling.length < length) {
                    __syncthreads();
                    NO_UNROLL
                    for (int i = 0; i <= BACKWARD; i++) {
                        const sample_matrix input = tile_at(OPERAND_A + i, start);
                        load_mirror({m.first + i * tile_bytes, m.pitch}, &input);
                    }
                    asm volatile("cp.async.wait_all;" ::: "memory");
                    __syncthreads();
                }
                const int along = DOWN ? m.pitch : ELEMENT, across = DOWN ? ELEMENT : m.pitch;
                const int count =
                    min(tiling.length, length - start) + parts - 1 - part >> part_bits;
                const Part mine = {m.first + line * across + part * along, along << part_bits,
                                   first + line < lines ? count : 0, tile_bytes};
                if (pass == 0) {
                    fold<BACKWARD>(&sums, mine);
                    continue;
                }
                finish<BACKWARD>(sums, mine);
                __syncthreads();
                store_mirror(&tile, m);
            }
            if (pass == 0)
                sums = join_parts(sums, parts - 1 << (DOWN ? line_bits : 0), (Sums *)room());
        }
    }
}

KERNEL(JAGGED_THREADS, 3)(const __grid_constant__ jagged_params params) {
    if (!find_window<Element>(&params)) return;
    const Piece *own = own_piece();
    const bool down = params.problem.down_columns;
    if (has(&params.problem.operands[OPERAND_B].values))
        down ? softmax<true, true>(&params, own) : softmax<true, false>(&params, own);
    else
        down ? softmax<false, true>(&params, own) : softmax<false, false>(&params, own);
}
