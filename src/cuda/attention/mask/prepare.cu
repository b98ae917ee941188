// Builds a prepared mask by the rules of core/prepare_mask.h. The build defines STEP.
//
//     reset    zeroes the counter of partial cells, if there is one
//     cells    a warp reads a cell's source, and stores its pattern if it is partial
//     words    a warp makes one word of a stripe's bitmaps
//     order    a CTA sorts the stripes of one plane and axis; the first also seals the header
#include "cuda/attention/mask/prepare.h"

#include "cuda/ptx/common.cuh"

DEVICE unsigned long long *counter_of(const mask_problem *m) {
    return (unsigned long long *)m->counter;
}

// Whether the cell is all within a bool tensor, as rows of aligned vectors.
DEVICE bool has_vectors(const mask_problem *m, cell_place cell) {
    const view *pairs = &m->pairs;
    const uintptr_t first = (uintptr_t)view_at(pairs, cell.sample, cell.head, cell.query, cell.key);
    return pairs->column_stride == 1 && (first | pairs->row_stride) % sizeof(uint4) == 0 &&
           cell_extent(m->mask.shape, cell, BY_QUERY) + cell_extent(m->mask.shape, cell, BY_KEY) ==
               2 * CELL;
}

// A bool tensor is the one large source, so there neighbouring lanes read neighbouring bytes.
DEVICE void read_rows(const mask_problem *m, cell_place cell, uint64_t *rows, bool *bad_block) {
    const cell_place own = {cell.sample, cell.head, cell.query + lane_id() / 4,
                            cell.key + lane_id() % 4 * 16};
    uint16_t *quarters = (uint16_t *)rows + lane_id();
    if (has_vectors(m, cell)) {
        ulonglong2 bools[8];
        UNROLL
        for (int i = 0; i < 8; i++)
            bools[i] = __ldcg((const ulonglong2 *)view_at(&m->pairs, own.sample, own.head,
                                                          own.query + 8 * i, own.key));
        UNROLL
        for (int i = 0; i < 8; i++) quarters[32 * i] = pack_sixteen_bools(bools[i].x, bools[i].y);
    } else if (has(&m->pairs)) {
        NO_UNROLL
        for (int i = 0; i < 8; i++)
            quarters[32 * i] =
                source_bits(m, {own.sample, own.head, own.query + 8 * i, own.key}, 16, bad_block);
    } else {
        NO_UNROLL
        for (int row = lane_id(); row < CELL; row += 32)
            rows[row] = source_bits(m, {cell.sample, cell.head, cell.query + row, cell.key}, CELL,
                                    bad_block);
    }
}

// For a whole warp.
DEVICE uint32_t read_cell(const mask_params *params, unsigned index) {
    __shared__ uint64_t warp_rows[MASK_THREADS / 32][CELL];
    uint64_t *rows = warp_rows[threadIdx.x / 32];
    const mask_problem *m = &params->problem;
    const cell_place at = place_of_cell(m->mask.shape, index);
    bool bad_block = false, seen = false, hidden = false;
    __syncwarp();
    read_rows(m, at, rows, &bad_block);
    __syncwarp();
    if (bad_block) {
        atomicOr(counter_of(m), SPOILT_MASK);
        record_fault(&params->faults, BAD_MASK_BLOCK, at.sample);
    }
    for (int row = lane_id(); row < CELL; row += 32) {
        seen |= rows[row] != 0;
        hidden |= rows[row] != whole_row(m->mask.shape, at, row);
    }
    if (!__any_sync(ALL_LANES, seen)) return HIDDEN_CELL;
    if (!__any_sync(ALL_LANES, hidden)) return WHOLE_CELL;

    unsigned number = own_number(m, at, index);
    if (m->counter) number = uniform(lane_id() == 0 ? atomicAdd(counter_of(m), 1) : 0);
    NO_UNROLL
    for (int row = lane_id(); row < CELL && writes_pattern(m, at, number); row += 32)
        store_pattern_row(&m->mask.patterns[FIRST_PARTIAL_CELL + number], rows, row);
    return FIRST_PARTIAL_CELL + number;
}

DEVICE void find_cells(const mask_params *params) {
    const mask_problem *m = &params->problem;
    const unsigned first =
        (blockIdx.x * (MASK_THREADS / 32) + threadIdx.x / 32) * cells_per_warp(m);
    const unsigned own = first + lane_id();
    const bool exists = lane_id() < cells_per_warp(m) && own < all_cells(m->mask.shape);
    uint32_t cell = exists ? cell_at_a_glance(m, place_of_cell(m->mask.shape, own)) : HIDDEN_CELL;
    for (unsigned unknown = __ballot_sync(ALL_LANES, cell == FIRST_PARTIAL_CELL); unknown;
         unknown &= unknown - 1) {
        const uint32_t found = read_cell(params, first + lowest_bit(unknown));
        if (lane_id() == lowest_bit(unknown)) cell = found;
    }
    if (exists && m->mask.header) m->mask.cells[own] = cell;
}

DEVICE void summarise_word(const prepared_mask *m, int axis) {
    const unsigned own = blockIdx.x * (MASK_THREADS / 32) + threadIdx.x / 32;
    if (own >= all_words(m->shape, axis)) return;
    unsigned rest = own;
    const int word = take_digit(&rest, word_count(m->shape, axis));
    const int index = take_digit(&rest, stripe_count(m->shape, axis));
    const stripe_word bits = summarise_cell(m, rest, axis, index, WORD_CELLS * word + lane_id());
    const auto gather = [](uint32_t bit) { return __ballot_sync(ALL_LANES, bit); };
    const stripe_word all = {
        gather(bits.live), gather(bits.whole), {gather(bits.halves[0]), gather(bits.halves[1])}};
    if (lane_id() == 0) m->words[axis][own] = all;
}

DEVICE void seal(const mask_params *params) {
    const mask_problem *m = &params->problem;
    if (threadIdx.x < CELL) store_constant_row(&m->mask, threadIdx.x);
    if (threadIdx.x > 0) return;
    store_header(m);
    if (!m->counter || *m->counter <= m->mask.capacity || *m->counter & SPOILT_MASK) return;
    *m->counter = SPOILT_MASK; // the storage may be large enough to pass for sound
    record_fault(&params->faults, BAD_MASK_CAPACITY, 0);
}

DEVICE void order_stripes(const prepared_mask *m) {
    const int plane = blockIdx.x / 2, axis = blockIdx.x % 2;
    const int stripes = plane < plane_count(m->shape) ? stripe_count(m->shape, axis) : 0;
    for (int i = threadIdx.x; i < stripes; i += MASK_THREADS) measure_stripe(m, plane, axis, i);
    __syncthreads();
    for (int i = threadIdx.x; i < stripes; i += MASK_THREADS) rank_stripe(m, plane, axis, i);
}

KERNEL(MASK_THREADS, STEP == CELLS_STEP ? 4 : 1)(const __grid_constant__ mask_params params) {
    pdl_launch_and_wait();
    if (STEP == RESET_STEP) *params.problem.counter = 0;
    if (STEP == CELLS_STEP) find_cells(&params);
    if (STEP == WORDS_STEP) summarise_word(&params.problem.mask, BY_QUERY);
    if (STEP == WORDS_STEP) summarise_word(&params.problem.mask, BY_KEY);
    if (STEP == ORDER_STEP) order_stripes(&params.problem.mask);
    if (STEP == ORDER_STEP && blockIdx.x == 0) seal(&params);
}
