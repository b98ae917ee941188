#include "mask/structures.h"

#include "support/random.h"
#include "support/scratch.h"

enum { STRIPE_ROWS = 128 };

const char *structure_name(mask_structure structure) {
    static const char *const names[MASK_STRUCTURES] = {
        "scattered",     "documents",     "prefix",       "sinks_and_window",
        "shared_prompt", "random_blocks", "sparse_cells", "key_holes",
        "empty_stripes", "all_hidden",    "all_visible"};
    return names[structure];
}

mask_structure random_structure(void) {
    return one_in(3) ? RANDOM_BLOCKS : (mask_structure)between(0, MASK_STRUCTURES - 1);
}

int random_block_size(void) { return one_in(3) ? random_length(1, 300) : 64 * between(1, 2); }

static void scatter(array a) {
    FOR_EACH(a, s, h, i, j) * at(&a, s, h, i, j) = random_uniform() < 0.7;
}

/* Numbers the runs into which it cuts the keys. */
static const int *draw_runs(int keys, int longest) {
    int *runs = scratch(sizeof(int) * keys);
    for (int key = 0, run = 0; key < keys; run++)
        for (int left = between(1, longest + 1); left > 0 && key < keys; left--) runs[key++] = run;
    return runs;
}

/* The queries are spread evenly among the keys, so that any shape has the whole structure. */
static void draw_by_position(array plane, mask_structure structure) {
    const int keys = plane.shape[COLUMNS], first = between(keys / 8, keys / 2);
    const int sinks = between(1, 9), window = between(keys / 6, keys / 2);
    const int *run = draw_runs(keys, structure == DOCUMENTS ? 2 * keys / 3 : keys / 3);
    const int shown = between(0, 1);
    FOR_EACH_CELL(plane, i, j) {
        const int own = (int)(((i + 1L) * keys - 1) / plane.shape[ROWS]);
        double *pair = cell(&plane, i, j);
        switch (structure) {
        case DOCUMENTS: *pair = run[j] == run[own]; break;
        case PREFIX: *pair = j <= own || j < first; break;
        case SINKS_AND_WINDOW: *pair = j <= own && (j < sinks || own - j <= window); break;
        case SHARED_PROMPT: *pair = j <= own && (j < first || run[j] == run[own]); break;
        default: *pair = run[j] % 2 == shown;
        }
    }
}

static array run_of(array a, int axis, int begin, int length) {
    return slice(a, axis, begin, (int)fmin((double)begin + length, a.shape[axis]));
}

/* A block is scattered, whole or hidden by its lot, of which there are `lots`. */
static void draw_blocks(array plane, const int block[2], int lots) {
    for (int i = 0; i < plane.shape[ROWS]; i += block[0])
        for (int j = 0; j < plane.shape[COLUMNS]; j += block[1]) {
            const array pairs = run_of(run_of(plane, ROWS, i, block[0]), COLUMNS, j, block[1]);
            const int lot = between(0, lots - 1);
            if (lot == 0)
                scatter(pairs);
            else
                fill(pairs, lot == 1 || lot == 3);
        }
}

/* Every third one, so that the first, the last and those between all get their turn. */
static void empty_stripes(array plane) {
    fill(plane, 1);
    for (int axis = ROWS; axis <= COLUMNS; axis++) {
        const int stripes = (plane.shape[axis] + STRIPE_ROWS - 1) / STRIPE_ROWS;
        for (int i = between(0, stripes > 2 ? 2 : 1); i < stripes && stripes > 1; i += 3)
            fill(run_of(plane, axis, i * STRIPE_ROWS, STRIPE_ROWS), 0);
    }
    for (int i = between(1, 60); i < plane.shape[ROWS]; i += 201)
        fill(run_of(plane, ROWS, i, 1), 0);
}

static void draw_plane(array plane, mask_structure structure, const int block[2]) {
    switch (structure) {
    case SCATTERED: scatter(plane); break;
    case RANDOM_BLOCKS: draw_blocks(plane, block, 5); break;
    case SPARSE_CELLS: draw_blocks(plane, (int[]){64, 64}, 12); break;
    case EMPTY_STRIPES: empty_stripes(plane); break;
    case ALL_HIDDEN:
    case ALL_VISIBLE: fill(plane, structure == ALL_VISIBLE); break;
    default: draw_by_position(plane, structure);
    }
}

void draw_mask(array mask, mask_structure structure, const int block[2]) {
    for (int s = 0; s < mask.shape[SAMPLES]; s++)
        for (int h = 0; h < mask.shape[HEADS]; h++)
            draw_plane(matrix_of(mask, s, h), structure, block);
}

void coarsen_mask(array mask, const int block[2]) {
    FOR_EACH(mask, s, h, i, j) {
        *at(&mask, s, h, i, j) = *at(&mask, s, h, i - i % block[0], j - j % block[1]);
    }
}
