#include "api/mask.h"

#include <inttypes.h>
#include <stdio.h>

#include "api/overlap.h"
#include "cpu/cpu.h"
#include "cuda/backend.h"

#define STORAGE_ELEMENT sizeof(int32_t)

/* ---- The mask ---- */

bool ak_is_mask_given(const ak_prepared_mask *given_mask) {
    const int64_t *size = given_mask->shape;
    return given(ARGUMENT(given_mask, storage)) || (size[0] | size[1] | size[2] | size[3]);
}

static ak_status read_shape(const char *name, const int64_t *size, mask_shape *shape) {
    for (int axis = 0; axis < 4; axis++)
        if (size[axis] < 0 || size[axis] > AK_MAX_LENGTH)
            return FAIL(size[axis] < 0 ? AK_INVALID : AK_UNSUPPORTED,
                        "%s.shape[%d] is %" PRId64 ", but must be 0 to %d", name, axis, size[axis],
                        AK_MAX_LENGTH);
    *shape = (mask_shape){(int)size[0], (int)size[1], {(int)size[2], (int)size[3]}};
    if (is_within_limits(*shape)) return AK_OK;
    return FAIL(AK_UNSUPPORTED,
                "%s has shape (%d, %d, %d, %d), but is limited to 2^30 cells of 64 x 64", name,
                shape->samples, shape->heads, shape->length[BY_QUERY], shape->length[BY_KEY]);
}

static int64_t storage_elements(prepared_mask m) {
    return (int64_t)(ak_lay_out_mask(NULL, &m) / STORAGE_ELEMENT);
}

/* Lays out a mask whose shape and capacity are set. */
static ak_status read_storage(const char *name, const ak_tensor *storage, prepared_mask *m) {
    char text[32];
    (void)snprintf(text, sizeof text, "%s.storage", name);
    TRY(ak_check_tensor((argument){text, storage}, DTYPE(AK_I32)));
    if (storage->rank != 1 || storage->strides[0] != 1 ||
        (uintptr_t)storage->data % _Alignof(mask_header))
        return FAIL(AK_INVALID, "%s must have one contiguous axis, and be aligned to 16 bytes",
                    text);
    if (storage->shape[0] < storage_elements(*m))
        return FAIL(AK_INVALID, "%s has %" PRId64 " elements, but the mask needs %" PRId64, text,
                    storage->shape[0], storage_elements(*m));
    ak_lay_out_mask(storage->data, m);
    return AK_OK;
}

ak_status ak_read_prepared_mask(const char *name, const ak_prepared_mask *given_mask,
                                prepared_mask *m) {
    TRY(read_shape(name, given_mask->shape, &m->shape));
    m->capacity = 0;
    TRY(read_storage(name, &given_mask->storage, m));
    const int64_t spare = given_mask->storage.shape[0] - storage_elements(*m);
    m->capacity = (int)min_i64(spare / (sizeof(cell_pattern) / STORAGE_ELEMENT), MAX_MASK_CELLS);
    return AK_OK;
}

/* ---- Its source ---- */

static extents extents_of(mask_shape shape) {
    return (extents){shape.samples, shape.heads, shape.length[BY_QUERY], shape.length[BY_KEY]};
}

static ak_status read_intervals(const ak_prepare_mask_args *args, mask_problem *m) {
    extents begin = extents_of(m->mask.shape), end = begin;
    begin.columns = -1;
    TRY(ak_read_broadcast(ARGUMENT(args, key_begin), INTEGER_DTYPES, "shrc", &begin,
                          &m->key_begin));
    end.columns = begin.columns == 1 ? -1 : begin.columns;
    TRY(ak_read_broadcast(ARGUMENT(args, key_end), INTEGER_DTYPES, "shrc", &end, &m->key_end));
    m->intervals = (int)(begin.columns == 1 ? end.columns : begin.columns);
    return AK_OK;
}

static ak_status read_blocks(const ak_prepare_mask_args *args, mask_problem *m) {
    int64_t counts[2];
    for (int axis = BY_QUERY; axis <= BY_KEY; axis++) {
        const int64_t size = args->block_size[axis];
        if (size < 1 || size > INT32_MAX)
            return FAIL(AK_INVALID, "block_size[%d] is %" PRId64 ", but must be 1 to 2^31 - 1",
                        axis, size);
        m->block_size[axis] = divisor_of((int)size);
        counts[axis] = divide_up(m->mask.shape.length[axis], size);
    }
    extents size = {m->mask.shape.samples, m->mask.shape.heads, counts[BY_QUERY], counts[BY_KEY]};
    const argument partial = ARGUMENT(args, partial_blocks);
    const unsigned dtypes = INTEGER_DTYPES | (given(partial) ? 0 : DTYPE(AK_BOOL));
    TRY(ak_read_broadcast(ARGUMENT(args, blocks), dtypes, "shrc", &size, &m->blocks));
    if (!given(partial)) return AK_OK;
    TRY(ak_read_extents(partial, DTYPE(AK_BOOL), "src", &size));
    m->partial_count = (int)size.samples;
    size.rows = min_i64(args->block_size[BY_QUERY], m->mask.shape.length[BY_QUERY]);
    size.columns = min_i64(args->block_size[BY_KEY], m->mask.shape.length[BY_KEY]);
    return ak_read_view(partial, DTYPE(AK_BOOL), "src", size, &m->partial_blocks);
}

static ak_status read_source(const ak_prepare_mask_args *args, mask_problem *m) {
    const bool pairs = given(ARGUMENT(args, mask));
    const bool intervals = given(ARGUMENT(args, key_begin)) || given(ARGUMENT(args, key_end));
    const bool blocks = given(ARGUMENT(args, blocks)) || given(ARGUMENT(args, partial_blocks)) ||
                        args->block_size[BY_QUERY] || args->block_size[BY_KEY];
    if (pairs + intervals + blocks != 1)
        return FAIL(AK_INVALID, "give exactly one source: mask, key_begin and key_end, or blocks");
    if (!pairs) return intervals ? read_intervals(args, m) : read_blocks(args, m);
    extents size = extents_of(m->mask.shape);
    return ak_read_broadcast(ARGUMENT(args, mask), DTYPE(AK_BOOL), "shrc", &size, &m->pairs);
}

/* All but the outputs. */
static ak_status describe(const ak_prepare_mask_args *given_args, ak_prepare_mask_args *args,
                          mask_problem *m) {
    TRY(ak_read_args(&ak_prepare_mask_fields, args, given_args));
    memset(m, 0, sizeof *m);
    TRY(read_shape("prepared", args->prepared.shape, &m->mask.shape));
    TRY(read_source(args, m));
    if (args->capacity.value < 0)
        return FAIL(AK_INVALID, "capacity is %" PRId64 ", but must not be negative",
                    args->capacity.value);
    m->mask.capacity =
        (int)min_i64(args->capacity.set ? args->capacity.value : INT32_MAX, most_partial_cells(m));
    return AK_OK;
}

static ak_status read_output(const ak_prepare_mask_args *args, mask_problem *m) {
    const argument count = ARGUMENT(args, partial_cells);
    if (!given(count)) {
        TRY(read_storage("prepared", &args->prepared.storage, &m->mask));
        if (!has(&m->pairs) || m->mask.capacity < most_partial_cells(m))
            m->counter = &m->mask.header->partial_cells;
        return AK_OK;
    }
    if (given(ARGUMENT(&args->prepared, storage)) || args->capacity.set)
        return FAIL(AK_INVALID, "a call with partial_cells only counts, and so takes neither "
                                "prepared.storage nor capacity");
    view unused;
    TRY(ak_read_broadcast(count, DTYPE(AK_I64), "s", &(extents){.samples = 1}, &unused));
    m->counter = count.tensor->data;
    m->mask.capacity = 0;
    return AK_OK;
}

ak_status ak_prepare_mask(const ak_prepare_mask_args *given_args, const ak_context *context) {
    ak_prepare_mask_args args;
    mask_problem m;
    TRY(ak_check_context(context));
    TRY(describe(given_args, &args, &m));
    TRY(read_output(&args, &m));
    TRY(ak_check_overlap(&ak_prepare_mask_fields, &args, false));
    return context->device == AK_CPU ? ak_cpu_prepare_mask(&m) : ak_cuda_prepare_mask(&m, context);
}

ak_status ak_prepare_mask_storage(const ak_prepare_mask_args *given_args, int64_t *elements) {
    ak_prepare_mask_args args;
    mask_problem m;
    if (!elements) return FAIL(AK_INVALID, "elements is NULL");
    *elements = 0;
    TRY(describe(given_args, &args, &m));
    *elements = storage_elements(m.mask);
    return AK_OK;
}
