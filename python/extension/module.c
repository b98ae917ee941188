/* attnkit._C. Each operation is a table of its positional arguments: first what it writes, then
 * those of the torch operator. */
#include "binding.h"

#define OPERATION(name)                                                                            \
    static PyObject *name(PyObject *Py_UNUSED(module), PyObject *const *values, Py_ssize_t count)

#define BEGIN(call, fields)                                                                        \
    begin_call(&(call), (fields), sizeof(fields) / sizeof *(fields), values, count)

/* NAME_direct has no arguments for out and lse. It returns a new out, or None if the call has to go
 * through the operator. Deciding and allocating in Python would take as long as the launch. */
#define WITH_DIRECT_FORM(name)                                                                     \
    OPERATION(name) { return run_##name(values, count, false); }                                   \
    OPERATION(name##_direct) {                                                                     \
        PyObject *out = run_##name(values, count, true);                                           \
        return out || PyErr_Occurred() ? out : Py_NewRef(Py_None);                                 \
    }

/* Measuring plans the whole call, and a small GPU call needs no workspace. So a GPU tries without
 * first: a refused call has written nothing. */
#define RETURN_WITH_WORKSPACE(call, function, args)                                                \
    ak_context *context = &(call).context;                                                         \
    ak_status status = context->device == AK_CPU ? AK_INVALID : function(&(args), context);        \
    if (status != AK_INVALID) return end_call(&(call), status);                                    \
    status = function##_workspace(&(args), context, &context->workspace_bytes);                    \
    if (status == AK_OK && add_workspace(&(call))) status = function(&(args), context);            \
    return end_call(&(call), status)

/* Arguments that are no field of the struct. */
typedef struct {
    bool top_left, shift, heads_first;
} flags;

#define ATTENTION_FIELDS(args, extras)                                                             \
    FIELD(args, out), FIELD(args, lse), FIELD(args, q), FIELD(args, k), FIELD(args, v),            \
        FIELD(args, bias), FIELD(args, sinks), FIELD(args, alibi_slopes), FIELD(args, mask),       \
        FIELD(args, q_offsets), FIELD(args, k_offsets), FIELD(args, key_begin),                    \
        FIELD(args, key_end), FIELD(args, diagonal), FIELD(args, dropout_seed),                    \
        FIELD(extras, top_left), FIELD(args, causal), FIELD(args, window_left),                    \
        FIELD(args, window_right), FIELD(args, scale), FIELD(args, softcap), FIELD(args, dropout), \
        FIELD(args, length_limit), FIELD(args, upper_triangle), FIELD(args, out_scale),            \
        FIELD(args, allow_tf32), FIELD(args, deterministic), FIELD(extras, heads_first)

static PyObject *run_attention(PyObject *const *values, Py_ssize_t count, bool direct) {
    ak_attention_args args = {.size = sizeof args};
    python_call call = {.outputs = 2,
                        .wanted = {direct ? &args.out : NULL, &args.q, &args.v, true}};
    flags extras = {0};
    const field fields[] = {ATTENTION_FIELDS(args, extras)};
    const bool always_deterministic = wants_determinism();
    if (!BEGIN(call, fields)) return NULL;
    args.deterministic |= always_deterministic;
    args.alignment = extras.top_left ? AK_TOP_LEFT : AK_BOTTOM_RIGHT;
    if (extras.heads_first) put_heads_last(&args.q, &args.k, &args.v, &args.out);
    RETURN_WITH_WORKSPACE(call, ak_attention, args);
}

WITH_DIRECT_FORM(attention)

OPERATION(attention_backward) {
    python_call call = {.outputs = 5};
    ak_attention_args forward = {.size = sizeof forward};
    ak_attention_backward_args args = {.size = sizeof args, .forward = &forward};
    flags extras = {0};
    const field fields[] = {FIELD(args, grad_q),     FIELD(args, grad_k),
                            FIELD(args, grad_v),     FIELD(args, grad_bias),
                            FIELD(args, grad_sinks), FIELD(args, grad_out),
                            FIELD(args, grad_lse),   ATTENTION_FIELDS(forward, extras)};
    const bool always_deterministic = wants_determinism();
    if (!BEGIN(call, fields)) return NULL;
    forward.alignment = extras.top_left ? AK_TOP_LEFT : AK_BOTTOM_RIGHT;
    forward.deterministic |= always_deterministic;
    if (extras.heads_first) {
        put_heads_last(&forward.q, &forward.k, &forward.v, &forward.out);
        put_heads_last(&args.grad_q, &args.grad_k, &args.grad_v, &args.grad_out);
    }
    RETURN_WITH_WORKSPACE(call, ak_attention_backward, args);
}

static PyObject *run_decode(PyObject *const *values, Py_ssize_t count, bool direct) {
    ak_decode_args args = {.size = sizeof args};
    python_call call = {.outputs = 2,
                        .wanted = {direct ? &args.out : NULL, &args.q, &args.v_cache, false}};
    const field fields[] = {FIELD(args, out),
                            FIELD(args, lse),
                            FIELD(args, q),
                            FIELD(args, k_cache),
                            FIELD(args, v_cache),
                            FIELD(args, k),
                            FIELD(args, v),
                            FIELD(args, lengths),
                            FIELD(args, page_table),
                            FIELD(args, key_begin),
                            FIELD(args, rotary_cos),
                            FIELD(args, rotary_sin),
                            FIELD(args, rotary_start),
                            FIELD(args, alibi_slopes),
                            FIELD(args, sinks),
                            FIELD(args, heads),
                            FIELD(args, length),
                            FIELD(args, ring),
                            FIELD(args, rotary_size),
                            FIELD(args, rotary_base),
                            FIELD(args, rotary_interleaved),
                            FIELD(args, rotary_same_queries),
                            FIELD(args, causal),
                            FIELD(args, window_left),
                            FIELD(args, window_right),
                            FIELD(args, scale),
                            FIELD(args, softcap),
                            FIELD(args, deterministic)};
    const bool always_deterministic = wants_determinism();
    if (!BEGIN(call, fields)) return NULL;
    args.deterministic |= always_deterministic;
    RETURN_WITH_WORKSPACE(call, ak_decode, args);
}

WITH_DIRECT_FORM(decode)

OPERATION(merge) {
    python_call call = {.outputs = 2};
    partial_list parts = {0};
    ak_merge_args args = {.size = sizeof args, .parts = parts.items};
    const field fields[] = {FIELD(args, merged.out), FIELD(args, merged.lse),
                            NAMED_FIELD("parts", parts)};
    if (!BEGIN(call, fields)) return NULL;
    args.part_count = parts.count;
    return end_call(&call, ak_merge(&args, &call.context));
}

OPERATION(merge_backward) {
    python_call call = {.outputs = 1};
    partial_list parts = {0}, grad_parts = {0};
    ak_merge_args forward = {.size = sizeof forward, .parts = parts.items};
    ak_merge_backward_args args = {
        .size = sizeof args, .forward = &forward, .grad_parts = grad_parts.items};
    const field fields[] = {NAMED_FIELD("grad_parts", grad_parts), FIELD(args, grad_merged.out),
                            FIELD(args, grad_merged.lse), NAMED_FIELD("parts", parts)};
    if (!BEGIN(call, fields)) return NULL;
    forward.part_count = parts.count;
    return end_call(&call, ak_merge_backward(&args, &call.context));
}

#define WINDOW_FIELDS(args, extras)                                                                \
    FIELD(args, out), FIELD(args, lse), FIELD(args, q), FIELD(args, k), FIELD(args, v),            \
        FIELD(args, grids), FIELD(args, grid[0]), FIELD(args, grid[1]), FIELD(args, window[0]),    \
        FIELD(args, window[1]), FIELD(args, dilation[0]), FIELD(args, dilation[1]),                \
        FIELD(extras, shift), FIELD(args, scale), FIELD(extras, heads_first)

OPERATION(window_attention) {
    python_call call = {.outputs = 2};
    ak_window_attention_args args = {.size = sizeof args};
    flags extras = {0};
    const field fields[] = {WINDOW_FIELDS(args, extras)};
    if (!BEGIN(call, fields)) return NULL;
    args.border = extras.shift ? AK_SHIFT : AK_CLIP;
    if (extras.heads_first) put_heads_last(&args.q, &args.k, &args.v, &args.out);
    RETURN_WITH_WORKSPACE(call, ak_window_attention, args);
}

OPERATION(window_attention_backward) {
    python_call call = {.outputs = 3};
    ak_window_attention_args forward = {.size = sizeof forward};
    ak_window_attention_backward_args args = {.size = sizeof args, .forward = &forward};
    flags extras = {0};
    const field fields[] = {FIELD(args, grad_q),   FIELD(args, grad_k),
                            FIELD(args, grad_v),   FIELD(args, grad_out),
                            FIELD(args, grad_lse), WINDOW_FIELDS(forward, extras)};
    if (!BEGIN(call, fields)) return NULL;
    forward.border = extras.shift ? AK_SHIFT : AK_CLIP;
    if (extras.heads_first) {
        put_heads_last(&forward.q, &forward.k, &forward.v, &forward.out);
        put_heads_last(&args.grad_q, &args.grad_k, &args.grad_v, &args.grad_out);
    }
    RETURN_WITH_WORKSPACE(call, ak_window_attention_backward, args);
}

#define LAYOUT_FIELDS(args, x)                                                                     \
    FIELD(args, x.offsets), FIELD(args, x.column_offsets), FIELD(args, x.block_offsets)

#define JAGGED_FIELDS(args)                                                                        \
    FIELD(args, out.values), FIELD(args, a.values), FIELD(args, b.values), LAYOUT_FIELDS(args, a), \
        LAYOUT_FIELDS(args, b), LAYOUT_FIELDS(args, out)

OPERATION(jagged_product) {
    python_call call = {.outputs = 1};
    ak_jagged_product_args args = {.size = sizeof args};
    const field fields[] = {JAGGED_FIELDS(args), FIELD(args, a.transposed),
                            FIELD(args, b.transposed), FIELD(args, max_length),
                            FIELD(args, allow_tf32)};
    if (!BEGIN(call, fields)) return NULL;
    RETURN_WITH_WORKSPACE(call, ak_jagged_product, args);
}

OPERATION(jagged_softmax) {
    python_call call = {.outputs = 1};
    ak_jagged_softmax_args args = {.size = sizeof args};
    const field fields[] = {FIELD(args, out),          FIELD(args, x.values),
                            FIELD(args, grad_out),     LAYOUT_FIELDS(args, x),
                            FIELD(args, x.transposed), FIELD(args, max_length)};
    if (!BEGIN(call, fields)) return NULL;
    RETURN_WITH_WORKSPACE(call, ak_jagged_softmax, args);
}

OPERATION(jagged_map) {
    python_call call = {.outputs = 1};
    ak_jagged_map_args args = {.size = sizeof args};
    ak_optional_int map = {0}, skip = {0};
    const field fields[] = {JAGGED_FIELDS(args),       NAMED_FIELD("map", map),
                            FIELD(args, b.transposed), NAMED_FIELD("b.skip", skip),
                            FIELD(args, max_length),   FIELD(args, fill)};
    if (!BEGIN(call, fields)) return NULL;
    args.map = (ak_map)map.value;
    args.b.skip = (int32_t)skip.value;
    return end_call(&call, ak_jagged_map(&args, &call.context));
}

OPERATION(jagged_offsets) {
    python_call call = {.outputs = 1};
    ak_jagged_offsets_args args = {.size = sizeof args};
    const field fields[] = {FIELD(args, offsets), FIELD(args, lengths), FIELD(args, widths)};
    if (!BEGIN(call, fields)) return NULL;
    return end_call(&call, ak_jagged_offsets(&args, &call.context));
}

OPERATION(is_plain) {
    return PyBool_FromLong(are_plain(values, count) && have_memory(values, count));
}
OPERATION(is_direct) {
    return PyBool_FromLong(are_direct(values, count) && have_memory(values, count));
}

static PyObject *last_kernel(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(no_arguments)) {
    return PyUnicode_FromString(ak_last_kernel());
}

static PyObject *check_faults(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(no_arguments)) {
    if (ak_check_faults() == AK_OK) Py_RETURN_NONE;
    PyErr_SetString(fault_error, ak_last_error());
    return NULL;
}

#define METHOD(name)                                                                               \
    { #name, (PyCFunction)(void (*)(void))(name), METH_FASTCALL, NULL }

static PyMethodDef methods[] = {
    METHOD(attention),
    METHOD(attention_direct),
    METHOD(attention_backward),
    METHOD(decode),
    METHOD(decode_direct),
    METHOD(merge),
    METHOD(merge_backward),
    METHOD(window_attention),
    METHOD(window_attention_backward),
    METHOD(jagged_product),
    METHOD(jagged_softmax),
    METHOD(jagged_map),
    METHOD(jagged_offsets),
    METHOD(is_plain),
    METHOD(is_direct),
    {"check_faults", check_faults, METH_NOARGS, NULL},
    {"last_kernel", last_kernel, METH_NOARGS, "The main kernel of this thread's last operation."},
    {NULL, NULL, 0, NULL}};

PyMODINIT_FUNC PyInit__C(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "attnkit._C", .m_size = -1,
                                     .m_methods = methods};
    fault_error = PyErr_NewExceptionWithDoc(
        "attnkit.FaultError", "A kernel of an earlier call found a bad value in GPU memory.",
        PyExc_ValueError, NULL);
    PyObject *module = fault_error && import_torch() ? PyModule_Create(&definition) : NULL;
    if (module && (PyModule_AddObjectRef(module, "FaultError", fault_error) != 0 ||
                   PyModule_AddStringConstant(module, "version", ak_version()) != 0 ||
                   PyModule_AddStringConstant(module, "cuda_version", NVCC_VERSION) != 0))
        Py_CLEAR(module);
    return module;
}
