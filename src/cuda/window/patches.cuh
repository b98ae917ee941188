// How a window pass loads and stores patches of tokens: in 16-byte vectors, with up to 8 threads to
// a token. The including file defines Stride, an integer type that holds every row stride.
#pragma once

#include "cuda/ptx/partial_copy.cuh"
#include "cuda/ptx/scalar.cuh"
#include "cuda/window/tiles.cuh"

struct Position {
    int y, x;
};

constexpr int TOKEN_LANES = min_int(ROW_VECTORS, 8);

// A token's index, and its coordinate within the rectangle of tokens that exist. `down` and `right`
// are the index's steps. One unsigned comparison tests both ends of an axis.
struct TokenCoord {
    unsigned token, y, x;
    unsigned down, right, height, width;
};

DEVICE TokenCoord moved_by(TokenCoord s, int dy, int dx) {
    s.token += dy * s.down + dx * s.right;
    s.y += dy;
    s.x += dx;
    return s;
}

DEVICE bool exists(TokenCoord s) { return (s.y < s.height) & (s.x < s.width); }

// Token number `token` of the patch at `corner`.
DEVICE TokenCoord token_coord(const WindowTile &t, const range *bounds, Position corner,
                              unsigned token) {
    const int y = corner.y + token / PATCH_WIDTH, x = corner.x + token % PATCH_WIDTH;
    const range rows = bounds[AXIS_Y], columns = bounds[AXIS_X];
    TokenCoord s;
    s.token = token_at(&t.on, y, x);
    s.y = y - rows.begin, s.height = rows.end - rows.begin, s.down = t.on.step[AXIS_Y];
    s.x = x - columns.begin, s.width = columns.end - columns.begin, s.right = t.on.step[AXIS_X];
    return s;
}

template <int THREADS> DEVICE unsigned thread_token() {
    return threadIdx.x % THREADS / TOKEN_LANES;
}

DEVICE unsigned thread_vector() { return threadIdx.x % TOKEN_LANES; }

// One head of a tensor, from the thread's first vector on.
struct HeadView {
    char *first;
    Stride stride;
    int columns;
};

DEVICE HeadView head_view(const view *v, const WindowTile &t, int head, int columns) {
    // Unless it is opaque, the compiler adds the tensor's address anew for every vector.
    char *first = opaque_address(view_at(v, t.sample, head, 0, 0) + 16 * thread_vector());
    return {first, (Stride)v->row_stride, columns - (int)thread_vector() * VECTOR_ELEMENTS};
}

// Calls visit(token, vector, global address, whether that exists) for each of the thread's vectors
// of a patch. The token and the vector are constants, which count from thread_token and
// thread_vector.
template <int TOKENS, int THREADS, int VECTORS, typename Visit>
DEVICE void for_each_patch_vector(HeadView head, TokenCoord first, Visit visit) {
    constexpr int AT_ONCE = THREADS / TOKEN_LANES;
    if (AT_ONCE > TOKENS && thread_token<THREADS>() >= TOKENS) return;
    UNROLL
    for (int token = 0; token < TOKENS; token += AT_ONCE) {
        const TokenCoord s = moved_by(first, token / PATCH_WIDTH, token % PATCH_WIDTH);
        char *at = head.first + (uint64_t)s.token * head.stride;
        UNROLL
        for (int vector = 0; vector < VECTORS; vector += TOKEN_LANES)
            visit(token, vector, at + 16 * vector,
                  exists(s) & (vector * VECTOR_ELEMENTS < head.columns));
    }
}

// Starts to load the lse and delta of a block of queries. The threads of a column of tokens take
// one token each.
template <int TOKENS, int THREADS>
DEVICE void load_stats(query_stats *to, const query_stats *of_head, TokenCoord first) {
    constexpr int AT_ONCE = THREADS / TOKEN_LANES;
    static_assert(AT_ONCE % PATCH_WIDTH == 0 && TOKENS <= THREADS);
    const unsigned later = thread_vector() * AT_ONCE, token = thread_token<THREADS>() + later;
    const TokenCoord s = moved_by(first, later / PATCH_WIDTH, 0);
    if (KEYS_RESIDENT && token < TOKENS) cp_async_8(to + token, of_head + s.token, exists(s));
}

DEVICE query_stats *stats_of(const window_params *params, const WindowTile &t, int head) {
    return params->stats + first_stats(&params->problem.attention, t.sample, head);
}

// ---- Padding ----

// Writes the results of the tokens outside each grid, which no tile has. A warp takes a batch of 32
// tokens at a time.
DEVICE void fill_padding(const window_params *params, int warp, int warps) {
    const window_problem *w = &params->problem;
    const attention_problem *p = &w->attention;
    const int tokens = p->queries.rows, batches = ceil_div(tokens, 32);
    if (w->size[AXIS_Y] * w->size[AXIS_X] == tokens) return;
    for (int64_t batch = warp * gridDim.x + blockIdx.x; batch < (int64_t)batches * p->samples;
         batch += warps * gridDim.x) {
        const int sample = batch / batches, first = batch % batches * 32,
                  lane_token = first + lane_id();
        const grid g = find_grid(w, sample);
        const bool lane_is_padding = lane_token < tokens && is_padding(g, lane_token);
        const unsigned padding = __ballot_sync(ALL_LANES, lane_is_padding);
        const unsigned word = g.invalid ? ~0U : 0; // NaN in every dtype
        if (g.invalid && lane_token == 0) record_fault(&params->faults, BAD_GRID, sample);
        NO_UNROLL
        for (int head = 0; padding && head < resident_heads(p); head++) {
            if (PASS == WINDOW_FORWARD && has(&p->lse) && lane_is_padding)
                *(float *)view_at(&p->lse, sample, head, lane_token, 0) =
                    g.invalid ? NAN : -INFINITY;
            UNROLL
            for (int which = !HAS_DS_GEMM; which <= HAS_PV_GEMM; which++) {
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
