// How a window pass moves patches of tokens: in chunks of 16 bytes, up to 8 threads to a token. The
// including file defines Stride, an integer type that holds every row stride.
#pragma once

#include "cuda/window/tiles.cuh"

struct Position {
    int y, x;
};

constexpr int TOKEN_LANES = min_int(ROW_VECTORS, 8);

// A token of a lattice, and where it is within the rectangle of tokens that exist.
struct Spot {
    unsigned token, y, x;
    unsigned down, right, height, width;
};

DEVICE Spot moved(Spot s, int dy, int dx) {
    s.token += dy * s.down + dx * s.right;
    s.y += dy;
    s.x += dx;
    return s;
}

DEVICE bool exists(Spot s) { return (s.y < s.height) & (s.x < s.width); }

// Token number `token` of the patch at `corner`.
DEVICE Spot spot_at(const Tile &t, const range *bounds, Position corner, unsigned token) {
    const int y = corner.y + token / PATCH_WIDTH, x = corner.x + token % PATCH_WIDTH;
    const range rows = bounds[AXIS_Y], columns = bounds[AXIS_X];
    Spot s;
    s.token = token_at(&t.on, y, x);
    s.y = y - rows.begin, s.height = rows.end - rows.begin, s.down = t.on.step[AXIS_Y];
    s.x = x - columns.begin, s.width = columns.end - columns.begin, s.right = t.on.step[AXIS_X];
    return s;
}

template <int THREADS> DEVICE unsigned thread_token() {
    return threadIdx.x % THREADS / TOKEN_LANES;
}

DEVICE unsigned thread_vector() { return threadIdx.x % TOKEN_LANES; }

// One head of a tensor, from the thread's chunk on.
struct Head {
    char *first;
    Stride stride;
    int columns;
};

DEVICE Head head_of(const view *v, const Tile &t, int head, int columns) {
    char *first = view_at(v, t.sample, head, 0, 0) + 16 * thread_vector();
    asm("" : "+l"(first)); // or the compiler adds the tensor's address anew for every chunk
    return {first, (Stride)v->row_stride, columns - (int)thread_vector() * VECTOR_ELEMENTS};
}

// Calls visit(token, chunk, global address, whether that exists) for a thread's share of a patch.
// The token and the chunk are constants, which count from thread_token and thread_vector.
template <int TOKENS, int THREADS, int VECTORS, typename Visit>
DEVICE void for_each_patch_vector(Head head, Spot first, Visit visit) {
    constexpr int AT_ONCE = THREADS / TOKEN_LANES;
    if (AT_ONCE > TOKENS && thread_token<THREADS>() >= TOKENS) return;
    UNROLL
    for (int token = 0; token < TOKENS; token += AT_ONCE) {
        const Spot s = moved(first, token / PATCH_WIDTH, token % PATCH_WIDTH);
        char *at = head.first + (uint64_t)s.token * head.stride;
        UNROLL
        for (int vector = 0; vector < VECTORS; vector += TOKEN_LANES)
            visit(token, vector, at + 16 * vector,
                  exists(s) & (vector * VECTOR_ELEMENTS < head.columns));
    }
}

// Results are not read again soon, so they should not push keys out of the L2.
DEVICE void store_if(bool condition, char *to, uint4 x) {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.cs.v4.b32 [%0], {%1, %2, %3, %4};}" ::
            "l"(to),
        "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w), "r"((int)condition)
        : "memory");
}

// Starts to load a block's statistics. The threads that share a column of tokens take one each.
template <int TOKENS, int THREADS>
DEVICE void load_stats(query_stats *to, const query_stats *of_head, Spot first) {
    constexpr int AT_ONCE = THREADS / TOKEN_LANES;
    static_assert(AT_ONCE % PATCH_WIDTH == 0 && TOKENS <= THREADS);
    const unsigned later = thread_vector() * AT_ONCE, token = thread_token<THREADS>() + later;
    const Spot s = moved(first, later / PATCH_WIDTH, 0);
    if (OVER_KEYS && token < TOKENS)
        asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(smem_address(to + token)),
                     "l"(of_head + s.token), "r"(exists(s) ? 8 : 0)
                     : "memory");
}

DEVICE query_stats *stats_of(const window_params *params, const Tile &t, int head) {
    return params->stats + first_stats(&params->problem.attention, t.sample, head);
}

// ---- Padding ----

// Writes the results of the tokens that no tile has. A warp looks at 32 tokens at a time.
DEVICE void fill_padding(const window_params *params, int warp, int warps) {
    const window_problem *w = &params->problem;
    const attention_problem *p = &w->attention;
    const int tokens = p->queries.rows, runs = parts_of(tokens, 32);
    if (w->size[AXIS_Y] * w->size[AXIS_X] == tokens) return;
    for (int64_t run = warp * gridDim.x + blockIdx.x; run < (int64_t)runs * p->samples;
         run += warps * gridDim.x) {
        const int sample = run / runs, first = run % runs * 32, own = first + lane_id();
        const grid g = find_grid(w, sample);
        const bool is_own_padding = own < tokens && is_padding(g, own);
        const unsigned padding = __ballot_sync(ALL_LANES, is_own_padding);
        const unsigned word = g.invalid ? ~0U : 0; // NaN in every dtype
        if (g.invalid && own == 0) record_fault(&params->faults, BAD_GRID, sample);
        NO_UNROLL
        for (int head = 0; padding && head < own_heads(p); head++) {
            if (PASS == WINDOW_FORWARD && has(&p->lse) && is_own_padding)
                *(float *)view_at(&p->lse, sample, head, own, 0) = g.invalid ? NAN : -INFINITY;
            UNROLL
            for (int which = !MAKES_FIRST; which <= MAKES_SECOND; which++) {
                char *to = view_at(result_of(params, which), sample, head, first, 0);
                NO_UNROLL
                for (int i = lane_id(); i < 32 * ROW_VECTORS; i += 32) {
                    const int token = i / ROW_VECTORS, vector = i % ROW_VECTORS;
                    if (padding >> token & 1 &&
                        vector * VECTOR_ELEMENTS < columns_of(params, which))
                        ((uint4 *)(to + token * result_of(params, which)->row_stride))[vector] = {
                            word, word, word, word};
                }
            }
        }
    }
}
