/* Builds a prepared mask by the rules of core/prepare_mask.h. */
#include <inttypes.h>

#include "core/sequence.h"
#include "cpu/cpu.h"
#include "cpu/lib/threads.h"

/* A cell takes about as long as this many multiply-adds. */
#define CELL_WORK 1e4

/* For each of the first intervals, the keys that any and that all of a row of cells' queries have
 * in it. The last entry stands for the remaining intervals too. Most cells are then known at a
 * glance. */
#define HULLS 4
typedef struct {
    range any[HULLS], all[HULLS];
} hulls;

static hulls find_hulls(const mask_problem *m, cell_place at) {
    const int keys = m->mask.shape.length[BY_KEY];
    hulls h;
    for (int i = 0; i < HULLS; i++) {
        h.any[i] = (range){keys, 0};
        h.all[i] = (range){0, i < m->intervals ? keys : 0};
    }
    for (int row = 0; row < cell_extent(m->mask.shape, at, BY_QUERY); row++) {
        for (int n = 0; n < m->intervals; n++) {
            const int i = min_int(n, HULLS - 1);
            const range own = {
                clamp_int(view_integer(&m->key_begin, at, at.query + row, n), 0, keys),
                clamp_int(view_integer(&m->key_end, at, at.query + row, n), 0, keys)};
            h.all[i] = intersection(h.all[i], own);
            if (is_empty(own)) continue;
            h.any[i] = (range){min_int(h.any[i].begin, own.begin), max_int(h.any[i].end, own.end)};
        }
    }
    return h;
}

static uint32_t cell_by_hulls(const mask_problem *m, const hulls *h, cell_place at) {
    const range keys = {at.key, at.key + cell_extent(m->mask.shape, at, BY_KEY)};
    uint32_t cell = HIDDEN_CELL;
    for (int i = 0; i < HULLS; i++) {
        if (h->all[i].begin <= keys.begin && keys.end <= h->all[i].end) return WHOLE_CELL;
        if (!is_empty(intersection(h->any[i], keys))) cell = FIRST_PARTIAL_CELL;
    }
    return cell;
}

/* Reads a cell, and with a mask to write to, stores its pattern. */
static uint32_t find_cell(const mask_problem *m, const hulls *h, unsigned index) {
    const cell_place at = place_of_cell(m->mask.shape, index);
    const uint32_t glance = has(&m->key_end) ? cell_by_hulls(m, h, at) : cell_at_a_glance(m, at);
    if (glance != FIRST_PARTIAL_CELL) return glance;

    uint64_t rows[CELL], seen = 0, hidden = 0;
    bool bad_block = false;
    cell_place row = at;
    for (int i = 0; i < CELL; i++, row.query++) {
        rows[i] = source_bits(m, row, CELL, &bad_block);
        seen |= rows[i];
        hidden |= rows[i] ^ whole_row(m->mask.shape, at, i);
    }
    if (bad_block) __atomic_fetch_or(m->counter, SPOILT_MASK, __ATOMIC_RELAXED);
    if (!seen || !hidden) return seen ? WHOLE_CELL : HIDDEN_CELL;

    const uint64_t number =
        m->counter ? __atomic_fetch_add(m->counter, 1, __ATOMIC_RELAXED) : own_number(m, at, index);
    for (int i = 0; i < CELL && writes_pattern(m, at, number); i++)
        store_pattern_row(&m->mask.patterns[FIRST_PARTIAL_CELL + number], rows, i);
    return (uint32_t)(FIRST_PARTIAL_CELL + number);
}

/* A task is a row of cells. */
static void cells_task(const void *job, int64_t task, arena scratch) {
    (void)scratch;
    const mask_problem *m = job;
    const int columns = cell_count(m->mask.shape, BY_KEY);
    if (columns == 0) return;
    const hulls h = find_hulls(m, place_of_cell(m->mask.shape, (unsigned)(task * columns)));
    for (int64_t index = task * columns; index < (task + 1) * columns; index++) {
        const uint32_t cell = find_cell(m, &h, (unsigned)index);
        if (m->mask.header) m->mask.cells[index] = cell;
    }
}

static void summarise_stripe(const prepared_mask *m, int plane, int axis, int index) {
    stripe_word *words = words_at(m, plane, axis, index);
    memset(words, 0, sizeof *words * word_count(m->shape, axis));
    for (int cell = 0; cell < cell_count(m->shape, !axis); cell++) {
        const stripe_word bits = summarise_cell(m, plane, axis, index, cell);
        stripe_word *word = &words[cell / WORD_CELLS];
        word->live |= bits.live << cell % WORD_CELLS;
        word->whole |= bits.whole << cell % WORD_CELLS;
        for (int i = 0; i < 2; i++) word->halves[i] |= bits.halves[i] << cell % WORD_CELLS;
    }
}

/* A task is one axis of a plane. */
static void stripes_task(const void *job, int64_t task, arena scratch) {
    (void)scratch;
    const prepared_mask *m = job;
    const int plane = (int)(task / 2), axis = (int)(task % 2);
    const int stripes = stripe_count(m->shape, axis);
    for (int i = 0; i < stripes; i++) summarise_stripe(m, plane, axis, i);
    for (int i = 0; i < stripes; i++) measure_stripe(m, plane, axis, i);
    for (int i = 0; i < stripes; i++) rank_stripe(m, plane, axis, i);
}

static void run_tasks(task_function *run, const void *job, int64_t tasks, mask_shape shape) {
    ak_run_tasks(&(team){.threads = ak_thread_count()}, run, job, tasks,
                 CELL_WORK * all_cells(shape));
}

static void find_cells(const mask_problem *m) {
    const mask_shape shape = m->mask.shape;
    if (m->counter) *m->counter = 0;
    run_tasks(cells_task, m, (int64_t)plane_count(shape) * cell_count(shape, BY_QUERY), shape);
}

static ak_status count_partial_cells(mask_problem m, uint64_t *count) {
    m.mask = (prepared_mask){.shape = m.mask.shape};
    m.counter = count;
    find_cells(&m);
    return *count & SPOILT_MASK ? FAIL(AK_INVALID, "%s", ak_fault_rule(BAD_MASK_BLOCK)) : AK_OK;
}

ak_status ak_cpu_prepare_mask(const mask_problem *m) {
    ak_set_kernel("cpu_prepare_mask");
    /* A refused call must have written nothing, so a source that may not fit is read twice. */
    const bool may_fail =
        m->mask.capacity < most_partial_cells(m) || (has(&m->blocks) && m->blocks.dtype != AK_BOOL);
    uint64_t count = 0;
    if (may_fail) TRY(count_partial_cells(*m, &count));
    if (!m->mask.header) {
        *m->counter = count;
        return AK_OK;
    }
    if (count > (uint64_t)m->mask.capacity)
        return FAIL(AK_INVALID, "capacity is %d, but the mask has %" PRIu64 " partial cells",
                    m->mask.capacity, count);
    find_cells(m);
    run_tasks(stripes_task, &m->mask, 2L * plane_count(m->mask.shape), m->mask.shape);
    for (int row = 0; row < CELL; row++) store_constant_row(&m->mask, row);
    store_header(m);
    return AK_OK;
}
