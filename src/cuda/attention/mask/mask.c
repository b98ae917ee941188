#include "cuda/attention/mask/mask.h"

#include "cuda/attention/mask/prepare.h"
#include "cuda/backend.h"
#include "cuda/runtime/faults.h"

/* ---- The launches ---- */

static ak_status launch_step(const ak_context *context, mask_step step, int64_t ctas, int threads,
                             const mask_params *params) {
    const launch l = {.kernel = only_kernel(JOB_PREPARE_MASK_RESET + step),
                      .ctas = ctas,
                      .threads = threads,
                      .pdl = true};
    return ak_launch(context, &l, params);
}

ak_status ak_launch_prepare_mask(const ak_context *context, const mask_problem *m) {
    const mask_shape shape = m->mask.shape;
    mask_params params = {.problem = *m};
    if (m->counter) {
        TRY(ak_open_fault_record(context, OP_PREPARE_MASK, &params.faults));
        TRY(launch_step(context, RESET_STEP, 1, 1, &params));
    }
    const int cta_cells = MASK_THREADS / 32 * cells_per_warp(m);
    TRY(launch_step(context, CELLS_STEP, divide_up(all_cells(shape), cta_cells), MASK_THREADS,
                    &params));
    if (!m->mask.header) return AK_OK;
    const int words = max_int(all_words(shape, BY_QUERY), all_words(shape, BY_KEY));
    TRY(launch_step(context, WORDS_STEP, divide_up(words, MASK_THREADS / 32), MASK_THREADS,
                    &params));
    return launch_step(context, ORDER_STEP, max_i64(2L * plane_count(shape), 1), MASK_THREADS,
                       &params);
}

static ak_status run(const ak_context *context, void *data) {
    return ak_launch_prepare_mask(context, data);
}

ak_status ak_cuda_prepare_mask(const mask_problem *m, const ak_context *context) {
    const gpu *device;
    mask_problem own = *m;
    TRY(ak_find_gpu(context, &device));
    ak_set_kernel(only_kernel(JOB_PREPARE_MASK_CELLS)->name);
    return ak_on_gpu(context, run, &own);
}

/* ---- Within a call ---- */

/* Whether the cells would outgrow neither the tensor nor, under a padding mask, the scores. */
static bool may_prepare(const attention_problem *p) {
    if (p->mask.row_stride == 0) return p->mask.column_stride && !is_varlen(p);
    if (p->deterministic && is_varlen(p)) return false; /* the lengths are the whole batch's */
    return has_distinct_elements(&p->mask, p->queries.max_length, p->keys.max_length);
}

/* Preparing takes three launches, which a call repays the sooner, the slower its other kernel. */
static bool is_large(const attention_request *r, const attention_kernel *other) {
    const attention_problem *p = r->problem;
    const double queries = p->queries.offsets.data ? p->queries.rows
                           : p->deterministic      ? p->queries.rows
                                                   : (double)p->queries.rows * p->samples;
    const double least = other->family == SM80 || r->families.forced ? 0x1p22 : 0x1p24;
    return p->queries.max_length >= STRIPE && p->keys.max_length >= 2 * STRIPE &&
           queries * p->heads * p->keys.max_length >= least;
}

void ak_plan_mask(attention_request *r, attention_problem *p, kernel_chooser *choose,
                  kernel_choice *choice, ak_call *call, mask_problem *planned) {
    mask_problem m = {.mask.shape = {p->mask.sample_stride ? p->samples : 1,
                                     p->mask.head_stride ? p->heads : 1,
                                     {p->queries.max_length, p->keys.max_length}},
                      .pairs = p->mask};
    if (!may_prepare(p) || !is_large(r, choice->row) || !is_within_limits(m.mask.shape)) return;

    m.mask.capacity = most_partial_cells(&m);
    const size_t bytes = ak_lay_out_mask(NULL, &m.mask);
    attention_problem prepared = *p;
    prepared.mask = (view){0};
    prepared.prepared = m.mask;
    attention_request request = *r;
    request.problem = &prepared;
    request.features = (r->features & ~FEATURE_MASK) | FEATURE_PREPARED_MASK;
    kernel_choice other;
    if (choose(&request, &other) != AK_OK) return;
    /* sm80 takes any prepared mask, but gains only by what it no longer reads. */
    const bool gains = other.row->family == SM80
                           ? choice->row->family == SM80 && has_mask_rows(p)
                           : !r->families.forced || other.row->family == r->families.forced;
    if (!gains) return;

    ak_lay_out_mask(ak_reserve(call, bytes), &m.mask);
    prepared.prepared = m.mask;
    *p = prepared;
    *planned = m;
    *choice = other;
    r->problem = p;
    r->features = request.features;
}
