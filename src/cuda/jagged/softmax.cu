// A softmax along the rows or down the columns of each sample's matrix, or its backward:
//
//     out = exp(x - max x) / sum exp(x - max x)        out = x * (grad - sum x * grad)
//
// In the backward, x is the forward's result. A line is the row or column that sums to 1. A CTA
// loads whole lines into a staging tile. Each line's threads run an online softmax over their
// elements, reduce their statistics, and normalise in place; then the CTA stores the tile. Lines
// too long for one tile are read twice, a tile at a time.
#include "core/score.h"
#include "cuda/jagged/staging_tile.cuh"

enum { GROUP = 8 }; // elements that a thread has in flight

// In the backward, `sum` is that of x * grad.
struct LineStats {
    float max, sum;
};

DEVICE float exp_of(float x) { return ex2(x * LOG2_E); }

DEVICE LineStats combined(LineStats a, LineStats b) {
    const float line_max = fmaxf(a.max, b.max);
    return {line_max, a.sum * exp_of(a.max - line_max) + b.sum * exp_of(b.max - line_max)};
}

// A thread's elements of one line, in the tile of x; grad's is `grad` bytes further.
struct ThreadElements {
    char *first;
    int step, count, grad;
};

// Calls visit(first element, how many of GROUP exist), with a constant count but for the last.
template <typename Visit> DEVICE void for_each_group(ThreadElements elements, Visit visit) {
    NO_UNROLL
    for (; elements.count >= GROUP;
         elements.count -= GROUP, elements.first += GROUP * elements.step)
        visit(elements.first, GROUP);
    if (elements.count > 0) visit(elements.first, elements.count);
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

template <bool BACKWARD> DEVICE void accumulate(LineStats *s, ThreadElements elements) {
    for_each_group(elements, [&](const char *at, int count) {
        float x[GROUP], grad[GROUP], line_max = s->max, sum = 0;
        read_group(x, at, elements.step, count, BACKWARD ? 0 : -INFINITY);
        if (BACKWARD) read_group(grad, at + elements.grad, elements.step, count, 0);
        UNROLL
        for (int i = 0; i < GROUP && !BACKWARD; i++) line_max = fmaxf(line_max, x[i]);
        UNROLL
        for (int i = 0; i < GROUP; i++) sum += BACKWARD ? x[i] * grad[i] : exp_of(x[i] - line_max);
        *s = {line_max, BACKWARD ? s->sum + sum : fmaf(s->sum, exp_of(s->max - line_max), sum)};
    });
}

template <bool BACKWARD> DEVICE void normalize(LineStats s, ThreadElements elements) {
    const float norm = s.sum == 0 ? 0 : 1 / s.sum;
    for_each_group(elements, [&](char *at, int count) {
        float x[GROUP], grad[GROUP];
        read_group(x, at, elements.step, count, 0);
        if (BACKWARD) read_group(grad, at + elements.grad, elements.step, count, 0);
        UNROLL
        for (int i = 0; i < GROUP; i++)
            x[i] = BACKWARD ? x[i] * (grad[i] - s.sum) : exp_of(x[i] - s.max) * norm;
        write_group(at, elements.step, count, x);
    });
}

// Combines the statistics of the threads whose numbers differ only in `thread_mask`.
DEVICE LineStats reduce_line(LineStats s, int thread_mask, LineStats *exchange) {
    UNROLL
    for (int bit = 1; bit < 32; bit *= 2) {
        if (thread_mask & bit)
            s = combined(s, {__shfl_xor_sync(ALL_LANES, s.max, bit),
                             __shfl_xor_sync(ALL_LANES, s.sum, bit)});
    }
    const int warp_mask = thread_mask & -32, step = warp_mask & -warp_mask;
    if (!warp_mask) return s;
    exchange[threadIdx.x] = s;
    __syncthreads();
    exchange += threadIdx.x & ~warp_mask;
    s = exchange[0];
    for (int other = step; other <= warp_mask; other += step) s = combined(s, exchange[other]);
    return s;
}

// A tile has a power of two of lines, and up to `length` elements of each.
struct SoftmaxTiling {
    int lines, length;
};

// As many whole lines as fit. A tile of columns is at least a 32-byte sector wide, even if it then
// cannot hold all their rows.
DEVICE SoftmaxTiling choose_tiling(const sample_matrix *out, bool down, int lines, int bytes) {
    const int length = down ? out->used_rows : out->used_columns;
    const int fewest = down ? 32 / ELEMENT : 1;
    for (int count = min(blockDim.x, 1U << log2_up(lines));; count /= 2) {
        const int across = down ? min(count, lines) : min(length, bytes);
        const int pitch = staging_pitch(across, out->row_stride);
        if ((int64_t)pitch * (down ? length : count) <= bytes) return {count, length};
        if (count <= fewest)
            return {count, down ? bytes / pitch : (bytes - 2 * VECTOR_BYTES) / ELEMENT};
    }
}

template <bool BACKWARD, bool DOWN>
DEVICE void softmax(const jagged_params *params, const WorkItem *item) {
    const sample_matrix *out = &item->m[OPERAND_OUT];
    const int lines = DOWN ? out->used_columns : out->used_rows;
    const int length = DOWN ? out->used_rows : out->used_columns;
    const int exchange_bytes = blockDim.x * sizeof(LineStats);
    const int tile_bytes = (params->smem_bytes - exchange_bytes) / (1 + BACKWARD);
    const SoftmaxTiling tiling = choose_tiling(out, DOWN, lines, tile_bytes - 2 * VECTOR_BYTES);

    // Neighbouring threads take neighbouring elements.
    const int line_bits = __ffs(tiling.lines) - 1, thread_bits = __ffs(blockDim.x) - 1 - line_bits;
    const int line_threads = 1 << thread_bits;
    const int line = DOWN ? threadIdx.x & tiling.lines - 1 : threadIdx.x >> thread_bits;
    const int rank = DOWN ? threadIdx.x >> line_bits : threadIdx.x & line_threads - 1;

    const offset_pair tiles = item_range(item, lines + tiling.lines - 1 >> line_bits);
    const int end = tiles.end << line_bits;
    NO_UNROLL
    for (int first = tiles.begin << line_bits; first < end; first += tiling.lines) {
        const auto tile_at = [&](int role, int start) {
            const sample_matrix *m = &item->m[role];
            return DOWN ? submatrix(m, start, first, tiling.length, tiling.lines)
                        : submatrix(m, first, start, tiling.lines, tiling.length);
        };
        LineStats stats = {LOWEST_MAX, 0};
        NO_UNROLL
        for (int pass = 0; pass < 2; pass++) {
            NO_UNROLL
            for (int start = 0; start < length; start += tiling.length) {
                const sample_matrix tile = tile_at(OPERAND_OUT, start);
                const StagingTile m = staging_tile_for(&tile, scratch() + exchange_bytes);
                if (pass == 0 || tiling.length < length) {
                    __syncthreads();
                    NO_UNROLL
                    for (int i = 0; i <= BACKWARD; i++) {
                        const sample_matrix input = tile_at(OPERAND_A + i, start);
                        load_staging_tile({m.first + i * tile_bytes, m.pitch}, &input,
                                          params->last_vectors[OPERAND_A + i]);
                    }
                    cp_async_wait_all();
                    __syncthreads();
                }
                const int along = DOWN ? m.pitch : ELEMENT, across = DOWN ? ELEMENT : m.pitch;
                const int count =
                    min(tiling.length, length - start) + line_threads - 1 - rank >> thread_bits;
                const ThreadElements elements = {m.first + line * across + rank * along,
                                                 along << thread_bits,
                                                 first + line < lines ? count : 0, tile_bytes};
                if (pass == 0) {
                    accumulate<BACKWARD>(&stats, elements);
                    continue;
                }
                normalize<BACKWARD>(stats, elements);
                __syncthreads();
                store_staging_tile(&tile, m);
            }
            if (pass == 0)
                stats = reduce_line(stats, line_threads - 1 << (DOWN ? line_bits : 0),
                                    (LineStats *)scratch());
        }
    }
}

KERNEL(JAGGED_THREADS, 3)(const __grid_constant__ jagged_params params) {
    if (!begin_work_item<Element>(&params)) return;
    const WorkItem *item = work_item();
    const bool down = params.problem.down_columns;
    if (has(&params.problem.operands[OPERAND_B].values))
        down ? softmax<true, true>(&params, item) : softmax<true, false>(&params, item);
    else
        down ? softmax<false, true>(&params, item) : softmax<false, false>(&params, item);
}
