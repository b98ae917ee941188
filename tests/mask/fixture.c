#include "mask/fixture.h"

/* ---- Sources ---- */

const char *form_name(mask_form form) {
    static const char *const names[MASK_FORMS] = {"plain", "pairs", "intervals", "blocks",
                                                  "partial_blocks"};
    return names[form];
}

/* Returns the number of a row's runs of visible keys, and lists them if there is somewhere to. */
static int find_runs(array row, double *begins, double *ends) {
    int runs = 0;
    for (int j = 0; j < row.shape[COLUMNS]; j++) {
        if (!*cell(&row, 0, j)) continue;
        const bool starts = j == 0 || !*cell(&row, 0, j - 1);
        runs += starts;
        if (begins && starts) begins[runs - 1] = j;
        if (ends) ends[runs - 1] = j + 1;
    }
    return runs;
}

static array row_of(array mask, int sample, int head, int row) {
    return slice(matrix_of(mask, sample, head), ROWS, row, row + 1);
}

static void describe_intervals(mask_source *source, array mask) {
    const array rows = slice(mask, COLUMNS, 0, 1);
    int most = 1;
    FOR_EACH(rows, s, h, i, c) most = (int)fmax(most, find_runs(row_of(mask, s, h, i), NULL, NULL));
    source->key_begin = zeros(mask.shape[SAMPLES], mask.shape[HEADS], mask.shape[ROWS], most);
    source->key_end = zeros_like(source->key_begin);
    FOR_EACH(rows, s, h, i, c) {
        find_runs(row_of(mask, s, h, i), at(&source->key_begin, s, h, i, 0),
                  at(&source->key_end, s, h, i, 0));
    }
}

static array block_of(const mask_source *source, array plane, int row, int column) {
    for (int axis = ROWS; axis <= COLUMNS; axis++) {
        const double size = source->block[axis - ROWS],
                     begin = size * (axis == ROWS ? row : column);
        plane = slice(plane, axis, (int)begin, (int)fmin(begin + size, plane.shape[axis]));
    }
    return plane;
}

static void describe_blocks(mask_source *source, array mask, bool has_partial_blocks) {
    const int queries = source->shape[ROWS], keys = source->shape[COLUMNS];
    const array blocks = source->blocks =
        zeros(mask.shape[SAMPLES], mask.shape[HEADS], (int)ceil((double)queries / source->block[0]),
              (int)ceil((double)keys / source->block[1]));
    int partial = 0;
    FOR_EACH(blocks, s, h, row, column) {
        const array pairs = block_of(source, matrix_of(mask, s, h), row, column);
        int seen = 0;
        FOR_EACH_CELL(pairs, i, j) seen += *cell(&pairs, i, j) != 0;
        const bool is_whole = seen == pairs.shape[ROWS] * pairs.shape[COLUMNS];
        *at(&blocks, s, h, row, column) = is_whole ? -1 : seen ? ++partial : 0;
    }
    if (!has_partial_blocks) return;
    const array all = source->partial_blocks =
        zeros(partial, 1, (int)fmin(source->block[0], queries), (int)fmin(source->block[1], keys));
    fill(all, 1); /* what lies past the mask's edges must not count */
    FOR_EACH(blocks, s, h, row, column) {
        const int number = (int)*at(&blocks, s, h, row, column);
        if (number <= 0) continue;
        const array pairs = block_of(source, matrix_of(mask, s, h), row, column);
        FOR_EACH_CELL(pairs, i, j) * at(&all, number - 1, 0, i, j) = *cell(&pairs, i, j);
    }
}

mask_source source_of(array mask, int queries, int keys, mask_form form, const int block[2]) {
    mask_source source = {.shape = {mask.shape[SAMPLES], mask.shape[HEADS], queries, keys}};
    const array all_keys = slice(mask, COLUMNS, 0, keys);
    if (form == FROM_INTERVALS) {
        describe_intervals(&source, all_keys);
    } else if (form == FROM_BLOCKS || form == FROM_PARTIAL_BLOCKS) {
        memcpy(source.block, block, sizeof source.block);
        describe_blocks(&source, slice(all_keys, ROWS, 0, queries), form == FROM_PARTIAL_BLOCKS);
    } else {
        source.mask = mask;
    }
    return source;
}

/* ---- Calls ---- */

static ak_status call_preparation(const void *args, const ak_context *context) {
    return ak_prepare_mask(args, context);
}

const operation mask_preparation = {call_preparation, NULL};

static ak_prepared_mask of_shape(const int shape[AXES]) {
    return (ak_prepared_mask){.shape = {shape[SAMPLES], shape[HEADS], shape[ROWS], shape[COLUMNS]}};
}

ak_prepare_mask_args stage_source(stage *s, const mask_source *source) {
    const ak_dtype integer = source->wide ? AK_I64 : AK_I32;
    const layout order = source->layout;
    ak_prepare_mask_args args = {.size = sizeof args,
                                 .prepared = of_shape(source->shape),
                                 .block_size = {source->block[0], source->block[1]}};
    args.mask = stage_input(s, source->mask, AK_BOOL, "shrc", order);
    args.key_begin = stage_input(s, source->key_begin, integer, "shrc", order);
    args.key_end = stage_input(s, source->key_end, integer, "shrc", order);
    args.blocks = stage_input(s, source->blocks, source->partial_blocks.data ? integer : AK_BOOL,
                              "shrc", order);
    args.partial_blocks = stage_input(s, source->partial_blocks, AK_BOOL, "src", order);
    return args;
}

int storage_elements(const ak_prepare_mask_args *args) {
    int64_t elements = 0;
    if (ak_prepare_mask_storage(args, &elements) != AK_OK) fail("measuring: %s", ak_last_error());
    return (int)elements;
}

ak_tensor stage_storage(stage *s, int elements) {
    enum { SHIFT = 16 / sizeof(int32_t) };
    const array like = slice(zeros(1, 1, 1, 1), COLUMNS, 0, SHIFT + elements);
    ak_tensor storage = stage_output(s, like, AK_I32, "c", DENSE);
    storage.data = (int32_t *)storage.data + SHIFT;
    storage.shape[0] = elements;
    return storage;
}

ak_tensor stage_count(stage *s) { return stage_output(s, zeros(1, 1, 1, 1), AK_I64, "c", DENSE); }

static array run_and_read(stage *s, const ak_prepare_mask_args *args, ak_tensor output) {
    if (!stage_run(s, mask_preparation, args)) return (array){0};
    const array values = stage_read(s, output, "c");
    expect_intact(s);
    return values;
}

ak_optional_int count_partial_cells(stage s, const mask_source *source) {
    ak_prepare_mask_args args = stage_source(&s, source);
    args.partial_cells = stage_count(&s);
    const array count = run_and_read(&s, &args, args.partial_cells);
    return count.data ? (ak_optional_int)AK_SET((int64_t)*count.data) : (ak_optional_int){0};
}

array run_preparation(stage *s, ak_prepare_mask_args args) {
    args.prepared.storage = stage_storage(s, storage_elements(&args));
    return run_and_read(s, &args, args.prepared.storage);
}

array prepare_mask(stage s, const mask_source *source, ak_optional_int capacity) {
    ak_prepare_mask_args args = stage_source(&s, source);
    args.capacity = capacity;
    return run_preparation(&s, args);
}

ak_prepared_mask stage_prepared(stage *s, const int shape[AXES], array storage) {
    ak_prepared_mask prepared = of_shape(shape);
    if (!storage.data) return prepared;
    prepared.storage = stage_storage(s, storage.shape[COLUMNS]);
    stage_write(s, prepared.storage, "c", storage);
    return prepared;
}
