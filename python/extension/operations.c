/* Each function here declares its operation's structs, has begin_call fill them, and calls the
 * library. None lists arguments: the tables of src/api/args.c do. */
#include "operations.h"

#include "views.h"

/* Measuring plans the whole call. So a call first tries the workspace that the last one like it
 * had, which on a GPU is often none: a refused call has written nothing. */
#define RETURN_WITH_WORKSPACE(call, function, args)                                                \
    const ak_context *context = &(call)->context;                                                  \
    size_t bytes = last_workspace(call);                                                           \
    if (!add_workspace(call, bytes)) return end_call(call, AK_OK);                                 \
    ak_status status =                                                                             \
        bytes || context->device != AK_CPU ? function(&(args), context) : AK_INVALID;              \
    if (status != AK_INVALID) return end_call(call, status);                                       \
    status = function##_workspace(&(args), context, &bytes);                                       \
    if (status == AK_OK && add_workspace(call, bytes)) status = function(&(args), context);        \
    return end_call(call, status)

/* ---- Arguments that are no field of a public struct ---- */

typedef struct {
    bool top_left, shift, heads_first, return_lse;
    bool for_bias, for_sinks; /* a direct backward makes these gradients too */
    /* A direct call is left to Python if k has fewer heads, or a head is wider than this. */
    bool ungrouped;
    int64_t widest;
    int64_t flash_devices; /* or if this is set and the call does not suit them: see _sdpa.py */
    ak_optional_int size0, size1, size2; /* of a jagged result */
    ak_tensor workspace;                 /* these two are a Schedule's */
    int64_t schedule_key;                /* an address */
} flag_set;

#define FLAG(name) FIELD_OF(flag_set, name, INPUT)

static const field attention_rows[] = {FLAG(top_left),      FLAG(heads_first), FLAG(return_lse),
                                       FLAG(for_bias),      FLAG(for_sinks),   FLAG(ungrouped),
                                       FLAG(flash_devices), FLAG(widest)};
static const field decode_rows[] = {FLAG(workspace), FLAG(schedule_key)};
static const field window_rows[] = {FLAG(shift), FLAG(heads_first)};
static const field jagged_rows[] = {FLAG(size0), FLAG(size1), FLAG(size2)};
static const field_table attention_flags = {.fields = attention_rows,
                                            .count = COUNT_OF(attention_rows)};
static const field_table decode_flags = {.fields = decode_rows, .count = COUNT_OF(decode_rows)};
static const field_table window_flags = {.fields = window_rows, .count = COUNT_OF(window_rows)};
static const field_table jagged_flags = {.fields = jagged_rows, .count = COUNT_OF(jagged_rows)};

static void swap_with_next(int64_t *x) {
    const int64_t first = x[0];
    x[0] = x[1];
    x[1] = first;
}

/* From (..., H, L, D) to (..., L, H, D). torch would take a microsecond for each such view. */
static void put_heads_last(ak_tensor *q, ak_tensor *k, ak_tensor *v, ak_tensor *out) {
    ak_tensor *const tensors[] = {q, k, v, out};
    for (int i = 0; i < COUNT_OF(tensors); i++) {
        const int axis = tensors[i]->rank - 3;
        if (axis < 0) continue; /* the library refuses it */
        swap_with_next(tensors[i]->shape + axis);
        swap_with_next(tensors[i]->strides + axis);
    }
}

/* ---- Results of direct calls ---- */

static bool add_like(python_call *call, ak_tensor *result, const ak_tensor *like) {
    *result = *like;
    return add_result(call, result, like->strides);
}

static bool suits_flash(const ak_attention_args *args, DLDevice device, int64_t devices) {
    const int bit = device.device_type == kDLCPU ? 0 : device.device_id + 1;
    return bit < 63 && devices >> bit & 1 && args->q.shape[3] == args->v.shape[3] &&
           args->q.strides[3] == 1 && args->k.strides[3] == 1 && args->v.strides[3] == 1;
}

static bool admit_attention(python_call *call, void *const structs[STRUCTS]) {
    ak_attention_args *args = structs[FORWARD];
    const flag_set *flags = structs[FLAGS];
    /* Only SDPA sets these, whose tensors are (B, H, L, D). */
    if (flags->widest && (args->q.shape[3] > flags->widest || args->v.shape[3] > flags->widest))
        return false;
    if (flags->ungrouped && args->q.shape[1] != args->k.shape[1]) return false;
    if (flags->flash_devices && !suits_flash(args, call->device, flags->flash_devices))
        return false;
    return unstack(&args->q, &args->k, &args->v);
}

static bool add_lse(python_call *call, ak_tensor *lse, const ak_tensor *q, const flag_set *flags) {
    if (!flags->return_lse && !call->is_recorded) return true;
    if (q->rank < 3) return false;
    *lse = *q;
    lse->dtype = AK_F32;
    lse->rank--;
    if (!flags->heads_first) swap_with_next(lse->shape + lse->rank - 2);
    return add_result(call, lse, NULL);
}

static bool add_attention_lse(python_call *call, void *const structs[STRUCTS]) {
    ak_attention_args *args = structs[FORWARD];
    return add_lse(call, &args->lse, &args->q, structs[FLAGS]);
}

static bool add_window_lse(python_call *call, void *const structs[STRUCTS]) {
    ak_window_attention_args *args = structs[FORWARD];
    return add_lse(call, &args->lse, &args->q, structs[FLAGS]);
}

static bool add_attention_gradients(python_call *call, void *const structs[STRUCTS]) {
    static const ak_tensor absent;
    ak_attention_args *forward = structs[FORWARD];
    ak_attention_backward_args *grads = structs[BACKWARD];
    const flag_set *flags = structs[FLAGS];
    return add_like(call, &grads->grad_q, &forward->q) &&
           add_like(call, &grads->grad_k, &forward->k) &&
           add_like(call, &grads->grad_v, &forward->v) &&
           add_like(call, &grads->grad_bias, flags->for_bias ? &forward->bias : &absent) &&
           add_like(call, &grads->grad_sinks, flags->for_sinks ? &forward->sinks : &absent) &&
           unstack(&forward->q, &forward->k, &forward->v) &&
           unstack(&grads->grad_q, &grads->grad_k, &grads->grad_v);
}

static bool add_window_gradients(python_call *call, void *const structs[STRUCTS]) {
    const ak_window_attention_args *forward = structs[FORWARD];
    ak_window_attention_backward_args *grads = structs[BACKWARD];
    return add_like(call, &grads->grad_q, &forward->q) &&
           add_like(call, &grads->grad_k, &forward->k) &&
           add_like(call, &grads->grad_v, &forward->v);
}

static bool add_merged(python_call *call, void *const structs[STRUCTS]) {
    ak_merge_args *args = structs[FORWARD];
    return add_like(call, &args->merged.out, &args->parts->out) &&
           add_like(call, &args->merged.lse, &args->parts->lse);
}

/* The result has the dtype of `first`, and with no sizes its shape. */
static bool add_sized(python_call *call, ak_tensor *out, const flag_set *flags,
                      const ak_tensor *first) {
    const ak_optional_int sizes[] = {flags->size0, flags->size1, flags->size2};
    *out = *first;
    if (sizes[0].set) out->rank = 0;
    for (int i = 0; i < COUNT_OF(sizes) && sizes[i].set; i++) {
        if (sizes[i].value < 0) return false;
        out->shape[out->rank++] = sizes[i].value;
    }
    return add_result(call, out, NULL);
}

static bool add_product(python_call *call, void *const structs[STRUCTS]) {
    ak_jagged_product_args *args = structs[FORWARD];
    const flag_set *flags = structs[FLAGS];
    return flags->size0.set && add_sized(call, &args->out.values, flags, &args->a.values);
}

static bool add_softmax(python_call *call, void *const structs[STRUCTS]) {
    ak_jagged_softmax_args *args = structs[FORWARD];
    return add_sized(call, &args->out, &(flag_set){0}, &args->x.values);
}

static bool add_mapped(python_call *call, void *const structs[STRUCTS]) {
    ak_jagged_map_args *args = structs[FORWARD];
    return add_sized(call, &args->out.values, structs[FLAGS], &args->a.values);
}

/* Until its view is taken, `a` has one row for each sample. */
static bool add_prepended(python_call *call, void *const structs[STRUCTS]) {
    ak_jagged_map_args *args = structs[FORWARD];
    args->out = args->b;
    args->out.values.dtype = args->a.values.dtype;
    args->out.values.shape[0] += args->a.values.shape[0];
    return add_result(call, &args->out.values, NULL) && add_result(call, &args->out.offsets, NULL);
}

/* ---- Attention and decode ---- */

static bool begin_attention(python_call *call, ak_attention_args *args,
                            ak_attention_backward_args *grads) {
    flag_set flags = {0};
    const bool always_deterministic = wants_determinism();
    if (!begin_call(call, args, grads, &flags)) return false;
    args->deterministic |= always_deterministic;
    args->alignment = flags.top_left ? AK_TOP_LEFT : AK_BOTTOM_RIGHT;
    if (!flags.heads_first) return true;
    put_heads_last(&args->q, &args->k, &args->v, &args->out);
    if (grads) put_heads_last(&grads->grad_q, &grads->grad_k, &grads->grad_v, &grads->grad_out);
    return true;
}

static PyObject *attention(python_call *call) {
    ak_attention_args args = {.size = sizeof args};
    call->result_rule = (result_rule){&args.out, &args.q, &args.v, .keeps_order = true};
    call->before_views = admit_attention;
    call->after_views = add_attention_lse;
    if (!begin_attention(call, &args, NULL)) return NULL;
    RETURN_WITH_WORKSPACE(call, ak_attention, args);
}

static PyObject *attention_backward(python_call *call) {
    ak_attention_args forward = {.size = sizeof forward};
    ak_attention_backward_args args = {.size = sizeof args, .forward = &forward};
    call->before_views = add_attention_gradients;
    if (!begin_attention(call, &forward, &args)) return NULL;
    RETURN_WITH_WORKSPACE(call, ak_attention_backward, args);
}

static bool begin_decode(python_call *call, ak_decode_args *args, flag_set *flags) {
    call->result_rule = (result_rule){&args->out, &args->q, &args->v_cache, .keeps_order = false};
    const bool always_deterministic = wants_determinism();
    if (!begin_call(call, args, NULL, flags)) return false;
    args->deterministic |= always_deterministic;
    return true;
}

static PyObject *decode(python_call *call) {
    ak_decode_args args = {.size = sizeof args};
    flag_set flags = {0};
    if (!begin_decode(call, &args, &flags)) return NULL;
    if (flags.schedule_key) {
        args.schedule_key = (uint64_t *)flags.schedule_key; /* NOLINT(performance-no-int-to-ptr) */
        call->context.workspace = flags.workspace.data;
        call->context.workspace_bytes = (size_t)flags.workspace.shape[0];
        const ak_status scheduled = ak_decode(&args, &call->context);
        if (scheduled != AK_INVALID) return end_call(call, scheduled);
        /* This layer may need more than the first. */
        args.schedule_key = call->context.workspace = NULL;
        call->context.workspace_bytes = 0;
    }
    RETURN_WITH_WORKSPACE(call, ak_decode, args);
}

static PyObject *decode_workspace(python_call *call) {
    ak_decode_args args = {.size = sizeof args};
    size_t bytes;
    if (!begin_decode(call, &args, NULL)) return NULL;
    call->earlier_fault = 0; /* it is for the call itself to raise */
    PyObject *out = end_call(call, ak_decode_workspace(&args, &call->context, &bytes));
    if (!out) return NULL;
    Py_DECREF(out);
    return PyLong_FromSize_t(bytes);
}

/* ---- Preparing masks ---- */

static PyObject *prepare_mask(python_call *call) {
    ak_prepare_mask_args args = {.size = sizeof args};
    if (!begin_call(call, &args, NULL, NULL)) return NULL;
    return end_call(call, ak_prepare_mask(&args, &call->context));
}

static PyObject *prepare_mask_storage(python_call *call) {
    ak_prepare_mask_args args = {.size = sizeof args};
    int64_t elements;
    if (!begin_call(call, &args, NULL, NULL)) return NULL;
    PyObject *none = end_call(call, ak_prepare_mask_storage(&args, &elements));
    if (!none) return NULL;
    Py_DECREF(none);
    return PyLong_FromLongLong(elements);
}

/* ---- Merging ---- */

static PyObject *merge(python_call *call) {
    ak_partial parts[AK_MAX_PARTS] = {0};
    ak_merge_args args = {.size = sizeof args, .parts = parts};
    call->before_views = add_merged;
    if (!begin_call(call, &args, NULL, NULL)) return NULL;
    args.part_count = call->part_count;
    return end_call(call, ak_merge(&args, &call->context));
}

static PyObject *merge_backward(python_call *call) {
    ak_partial parts[AK_MAX_PARTS] = {0}, grad_parts[AK_MAX_PARTS] = {0};
    ak_merge_args forward = {.size = sizeof forward, .parts = parts};
    ak_merge_backward_args args = {
        .size = sizeof args, .forward = &forward, .grad_parts = grad_parts};
    if (!begin_call(call, &forward, &args, NULL)) return NULL;
    forward.part_count = call->part_count;
    return end_call(call, ak_merge_backward(&args, &call->context));
}

/* ---- Windows ---- */

static bool begin_window(python_call *call, ak_window_attention_args *args,
                         ak_window_attention_backward_args *grads) {
    flag_set flags = {0};
    if (!begin_call(call, args, grads, &flags)) return false;
    args->border = flags.shift ? AK_SHIFT : AK_CLIP;
    if (!flags.heads_first) return true;
    put_heads_last(&args->q, &args->k, &args->v, &args->out);
    if (grads) put_heads_last(&grads->grad_q, &grads->grad_k, &grads->grad_v, &grads->grad_out);
    return true;
}

static PyObject *window_attention(python_call *call) {
    ak_window_attention_args args = {.size = sizeof args};
    call->result_rule = (result_rule){&args.out, &args.q, &args.v, .keeps_order = true};
    call->after_views = add_window_lse;
    if (!begin_window(call, &args, NULL)) return NULL;
    RETURN_WITH_WORKSPACE(call, ak_window_attention, args);
}

static PyObject *window_attention_backward(python_call *call) {
    ak_window_attention_args forward = {.size = sizeof forward};
    ak_window_attention_backward_args args = {.size = sizeof args, .forward = &forward};
    call->before_views = add_window_gradients;
    if (!begin_window(call, &forward, &args)) return NULL;
    RETURN_WITH_WORKSPACE(call, ak_window_attention_backward, args);
}

/* ---- Jagged tensors ---- */

static PyObject *jagged_product(python_call *call) {
    ak_jagged_product_args args = {.size = sizeof args};
    call->before_views = add_product;
    if (!begin_call(call, &args, NULL, &(flag_set){0})) return NULL;
    RETURN_WITH_WORKSPACE(call, ak_jagged_product, args);
}

static PyObject *jagged_softmax(python_call *call) {
    ak_jagged_softmax_args args = {.size = sizeof args};
    call->before_views = add_softmax;
    if (!begin_call(call, &args, NULL, NULL)) return NULL;
    RETURN_WITH_WORKSPACE(call, ak_jagged_softmax, args);
}

static PyObject *jagged_map(python_call *call) {
    ak_jagged_map_args args = {.size = sizeof args};
    call->before_views = add_mapped;
    if (!begin_call(call, &args, NULL, &(flag_set){0})) return NULL;
    return end_call(call, ak_jagged_map(&args, &call->context));
}

static PyObject *jagged_prepend(python_call *call) {
    ak_jagged_map_args args = {.size = sizeof args, .map = AK_PREPEND};
    call->before_views = add_prepended;
    if (!begin_call(call, &args, NULL, NULL)) return NULL;
    return end_call(call, ak_jagged_map(&args, &call->context));
}

static PyObject *jagged_offsets(python_call *call) {
    ak_jagged_offsets_args args = {.size = sizeof args};
    if (!begin_call(call, &args, NULL, NULL)) return NULL;
    return end_call(call, ak_jagged_offsets(&args, &call->context));
}

/* ---- The table ---- */

#define OPERATION(function, ...) .name = #function, .run = (function), .tables = {__VA_ARGS__}
#define DIRECT .has_direct_form = true

static const operation operations[] = {
    {OPERATION(attention, &ak_attention_fields, NULL, &attention_flags), DIRECT, .autocast = 3},
    {OPERATION(attention_backward, &ak_attention_fields, &ak_attention_backward_fields,
               &attention_flags),
     DIRECT},
    {OPERATION(decode, &ak_decode_fields, NULL, &decode_flags), DIRECT, .autocast = FIRST_MUST_FIT},
    {OPERATION(decode_workspace, &ak_decode_fields), DIRECT, .autocast = FIRST_MUST_FIT},
    {OPERATION(prepare_mask, &ak_prepare_mask_fields)},
    {OPERATION(prepare_mask_storage, &ak_prepare_mask_fields)},
    {OPERATION(merge, &ak_merge_fields), DIRECT},
    {OPERATION(merge_backward, &ak_merge_fields, &ak_merge_backward_fields)},
    {OPERATION(window_attention, &ak_window_attention_fields, NULL, &window_flags), DIRECT,
     .autocast = 3},
    {OPERATION(window_attention_backward, &ak_window_attention_fields,
               &ak_window_attention_backward_fields, &window_flags),
     DIRECT},
    {OPERATION(jagged_product, &ak_jagged_product_fields, NULL, &jagged_flags), DIRECT,
     .autocast = 2},
    {OPERATION(jagged_softmax, &ak_jagged_softmax_fields), DIRECT},
    {OPERATION(jagged_map, &ak_jagged_map_fields, NULL, &jagged_flags), DIRECT},
    {OPERATION(jagged_prepend, &ak_jagged_map_fields), DIRECT},
    {OPERATION(jagged_offsets, &ak_jagged_offsets_fields)},
};

const operation *find_operation(const char *name) {
    for (int i = 0; i < COUNT_OF(operations); i++)
        if (strcmp(operations[i].name, name) == 0) return &operations[i];
    PyErr_Format(PyExc_ValueError, "attnkit has no operation %s", name);
    return NULL;
}
