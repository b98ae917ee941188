// Which tiles a CTA of a window pass does, and how patches of them move. The including file defines
// PASS, and Stride, an integer type that holds every row stride.
#pragma once

#include "cuda/kernels/sm80/rows.cuh"
#include "cuda/kernels/window.h"

constexpr bool OVER_KEYS = keeps_keys(PASS);
constexpr bool MAKES_FIRST = PASS != WINDOW_FORWARD && PASS != WINDOW_V;
constexpr bool MAKES_SECOND = PASS != WINDOW_Q && PASS != WINDOW_K;

// ---- Pairs of tensors, (q, grad_out) and (k, v): the first has D columns, the second Dv ----

DEVICE const view *pair_of(const window_params *params, bool keys, int which) {
    const attention_problem *p = &params->problem.attention;
    return keys ? (which ? &p->v : &p->k) : (which ? &params->grads.out : &p->q);
}

DEVICE const view *result_of(const window_params *params, int which) {
    if (OVER_KEYS) return which ? &params->grads.v : &params->grads.k;
    return which ? &params->problem.attention.out : &params->grads.q;
}

DEVICE int columns_of(const window_params *params, int which) {
    return which ? params->problem.attention.v_head_size : params->problem.attention.head_size;
}

DEVICE int own_heads(const attention_problem *p) { return OVER_KEYS ? p->kv_heads : p->heads; }

// ---- Tiles ----

struct Tile : grid_tile {
    enum : short { REAL, EMPTY, END } kind;
    short across;          // patches side by side; narrow grids have several rows of them instead
    int other_head;        // the first of the streamed side
    range met[GRID_AXES];  // the streamed positions
    int corner[GRID_AXES]; // of the first block
};

DEVICE int other_heads(const window_params *params) {
    return OVER_KEYS ? params->problem.attention.group : 1;
}

// The tiles of all samples form one list, of which a CTA takes every gridDim.x-th. Only the device
// knows the grids, so each CTA counts its way through the samples.
struct Cursor {
    int sample;
    unsigned index; // counted from that sample's first tile
};

DEVICE Cursor first_cursor() { return {0, blockIdx.x}; }

template <int PATCHES, int HEIGHT>
DEVICE grid_tiling patch_tiling(const window_problem *w, grid g) {
    const attention_problem *p = &w->attention;
    // Smaller tiles spread a small call over more CTAs.
    const int64_t tokens = (int64_t)p->samples * own_heads(p) * p->queries.rows;
    const int64_t one_each = (int64_t)gridDim.x * HEIGHT * PATCH_WIDTH;
    const int most = min_int(PATCHES, tokens <= one_each       ? 1
                                      : tokens <= 2 * one_each ? 2
                                                               : PATCHES);
    const unsigned width = parts_of(g.size[AXIS_X], w->rules[AXIS_X].dilation);
    const int across = clamp_int(parts_of(width, PATCH_WIDTH), 1, most);
    const int down = across == 1 ? most : across == 2 ? most / 2 : 1;
    return tiling_of(w, g, own_heads(p), down * HEIGHT, across * PATCH_WIDTH);
}

// Moves each lane's cursor on to the sample that holds its index. They start in the same one.
template <int PATCHES, int HEIGHT> DEVICE bool find_sample(const window_problem *w, Cursor *c) {
    const int samples = w->attention.samples;
    bool found = false;
    for (int first = c->sample; first < samples && !__all_sync(ALL_LANES, found); first += 32) {
        const grid g = find_grid(w, min(first + lane_id(), samples - 1));
        const grid_tiling tiling = patch_tiling<PATCHES, HEIGHT>(w, g);
        const unsigned own_count = tile_count(&tiling);
        for (int lane = 0; lane < min(32, samples - first); lane++) {
            const unsigned count = __shfl_sync(ALL_LANES, own_count, lane);
            found |= c->index < count;
            if (!found) *c = {c->sample + 1, c->index - count};
        }
    }
    return found;
}

// A warp describes the CTA's next COUNT tiles, one in each lane, and moves the cursor past them. A
// tile has PATCHES patches, each HEIGHT rows high.
template <int PATCHES, int HEIGHT, int COUNT, typename Record>
DEVICE void describe_tiles(const window_problem *w, Cursor *next, Record (&tiles)[COUNT]) {
    Cursor c = {next->sample, next->index + lane_id() % COUNT * gridDim.x};
    const bool exists = find_sample<PATCHES, HEIGHT>(w, &c);
    __syncwarp();
    if (lane_id() == COUNT - 1) *next = {c.sample, c.index + gridDim.x};
    if (lane_id() >= COUNT) return;
    Tile *t = &tiles[lane_id()];
    t->kind = Tile::END;
    if (!exists) return;

    const grid g = find_grid(w, t->sample = c.sample);
    const grid_tiling tiling = patch_tiling<PATCHES, HEIGHT>(w, g);
    t->across = tiling.extent[AXIS_X] / PATCH_WIDTH;
    t->kind = find_grid_tile(g, &tiling, c.index, t) ? Tile::REAL : Tile::EMPTY;
    const int group = w->attention.group;
    t->other_head = OVER_KEYS ? t->head * group : divided(t->head, group);
    UNROLL
    for (int axis = 0; axis < GRID_AXES; axis++) {
        t->met[axis] = met_by_any(w->rules[axis], t->on.length[axis], OVER_KEYS, t->own[axis]);
        t->corner[axis] =
            first_block(w->rules[axis], OVER_KEYS, t->own[axis], t->met[axis], PATCH_WIDTH);
    }
}

// ---- Patches. Their tokens move in chunks of 16 bytes, up to 8 threads to a token. ----

struct Position {
    int y, x;
};

constexpr int TOKEN_LANES = min_int(ROW_CHUNKS, 8);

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

DEVICE unsigned thread_chunk() { return threadIdx.x % TOKEN_LANES; }

// One head of a tensor, from the thread's chunk on.
struct Head {
    char *first;
    Stride stride;
    int columns;
};

DEVICE Head head_of(const view *v, const Tile &t, int head, int columns) {
    char *first = view_at(v, t.sample, head, 0, 0) + 16 * thread_chunk();
    asm("" : "+l"(first)); // or the compiler adds the tensor's address anew for every chunk
    return {first, (Stride)v->row_stride, columns - (int)thread_chunk() * CHUNK_ELEMENTS};
}

// Calls visit(token, chunk, global address, whether that exists) for a thread's share of a patch.
// The token and the chunk are constants, which count from thread_token and thread_chunk.
template <int TOKENS, int THREADS, int CHUNKS, typename Visit>
DEVICE void for_each_patch_chunk(Head head, Spot first, Visit visit) {
    constexpr int AT_ONCE = THREADS / TOKEN_LANES;
    if (AT_ONCE > TOKENS && thread_token<THREADS>() >= TOKENS) return;
    UNROLL
    for (int token = 0; token < TOKENS; token += AT_ONCE) {
        const Spot s = moved(first, token / PATCH_WIDTH, token % PATCH_WIDTH);
        char *at = head.first + (uint64_t)s.token * head.stride;
        UNROLL
        for (int chunk = 0; chunk < CHUNKS; chunk += TOKEN_LANES)
            visit(token, chunk, at + 16 * chunk,
                  exists(s) & (chunk * CHUNK_ELEMENTS < head.columns));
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
    const unsigned later = thread_chunk() * AT_ONCE, token = thread_token<THREADS>() + later;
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
        const unsigned word = g.faulty ? ~0U : 0; // NaN in every dtype
        if (g.faulty && own == 0) record_fault(&params->faults, BAD_GRID, sample);
        NO_UNROLL
        for (int head = 0; padding && head < own_heads(p); head++) {
            if (PASS == WINDOW_FORWARD && has(&p->lse) && is_own_padding)
                *(float *)view_at(&p->lse, sample, head, own, 0) = g.faulty ? NAN : -INFINITY;
            UNROLL
            for (int which = !MAKES_FIRST; which <= MAKES_SECOND; which++) {
                char *to = view_at(result_of(params, which), sample, head, first, 0);
                NO_UNROLL
                for (int i = lane_id(); i < 32 * ROW_CHUNKS; i += 32) {
                    const int token = i / ROW_CHUNKS, chunk = i % ROW_CHUNKS;
                    if (padding >> token & 1 && chunk * CHUNK_ELEMENTS < columns_of(params, which))
                        ((uint4 *)(to + token * result_of(params, which)->row_stride))[chunk] = {
                            word, word, word, word};
                }
            }
        }
    }
}
