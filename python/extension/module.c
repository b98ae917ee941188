/* attnkit._C. Each operation is a table of its positional arguments: first what it writes, then
 * those of the torch operator. */
#include "binding.h"

#define OPERATION(name)                                                                            \
    static PyObject *name(PyObject *Py_UNUSED(module), PyObject *const *values, Py_ssize_t count)

#define BEGIN(call, fields)                                                                        \
    begin_call(&(call), (fields), sizeof(fields) / sizeof *(fields), values, count)

/* Measuring plans the whole call, and a small GPU call needs no workspace. So try without first:
 * a refused call has written nothing. */
#define RETURN_WITH_WORKSPACE(call, function, args)                                                \
    ak_status status = function(&(args), &(call).context);                                         \
    if (status == AK_INVALID &&                                                                    \
        function##_workspace(&(args), &(call).context, &(call).context.workspace_bytes) ==         \
            AK_OK &&                                                                               \
        add_workspace(&(call)))                                                                    \
        status = function(&(args), &(call).context);                                               \
    return end_call(&(call), status)

#define ATTENTION_FIELDS(args, top_left, deterministic)                                            \
    FIELD(args, out), FIELD(args, lse), FIELD(args, q), FIELD(args, k), FIELD(args, v),            \
        FIELD(args, bias), FIELD(args, sinks), FIELD(args, alibi_slopes), FIELD(args, mask),       \
        FIELD(args, q_offsets), FIELD(args, k_offsets), FIELD(args, key_begin),                    \
        FIELD(args, key_end), FIELD(args, diagonal), FIELD(args, dropout_seed),                    \
        NAMED_FIELD("top_left", top_left), FIELD(args, causal), FIELD(args, window_left),          \
        FIELD(args, window_right), FIELD(args, scale), FIELD(args, softcap), FIELD(args, dropout), \
        FIELD(args, length_limit), FIELD(args, upper_triangle), FIELD(args, out_scale),            \
        FIELD(args, allow_tf32), NAMED_FIELD("deterministic", deterministic)

OPERATION(attention) {
    python_call call = {0};
    ak_attention_args args = {.size = sizeof args};
    bool top_left = false, for_backward = false;
    const field fields[] = {ATTENTION_FIELDS(args, top_left, for_backward)};
    if (!BEGIN(call, fields)) return NULL;
    args.alignment = top_left ? AK_TOP_LEFT : AK_BOTTOM_RIGHT;
    RETURN_WITH_WORKSPACE(call, ak_attention, args);
}

OPERATION(attention_backward) {
    python_call call = {0};
    ak_attention_args forward = {.size = sizeof forward};
    ak_attention_backward_args args = {.size = sizeof args, .forward = &forward};
    bool top_left = false;
    const field fields[] = {
        FIELD(args, grad_q),     FIELD(args, grad_k),
        FIELD(args, grad_v),     FIELD(args, grad_bias),
        FIELD(args, grad_sinks), FIELD(args, grad_out),
        FIELD(args, grad_lse),   ATTENTION_FIELDS(forward, top_left, args.deterministic)};
    if (!BEGIN(call, fields)) return NULL;
    forward.alignment = top_left ? AK_TOP_LEFT : AK_BOTTOM_RIGHT;
    RETURN_WITH_WORKSPACE(call, ak_attention_backward, args);
}

OPERATION(decode) {
    python_call call = {0};
    ak_decode_args args = {.size = sizeof args};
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
    if (!BEGIN(call, fields)) return NULL;
    RETURN_WITH_WORKSPACE(call, ak_decode, args);
}

OPERATION(merge) {
    python_call call = {0};
    partial_list parts = {0};
    ak_merge_args args = {.size = sizeof args, .parts = parts.items};
    const field fields[] = {FIELD(args, merged.out), FIELD(args, merged.lse),
                            NAMED_FIELD("parts", parts)};
    if (!BEGIN(call, fields)) return NULL;
    args.part_count = parts.count;
    return end_call(&call, ak_merge(&args, &call.context));
}

OPERATION(merge_backward) {
    python_call call = {0};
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

#define WINDOW_FIELDS(args, shift)                                                                 \
    FIELD(args, out), FIELD(args, lse), FIELD(args, q), FIELD(args, k), FIELD(args, v),            \
        FIELD(args, grids), FIELD(args, grid[0]), FIELD(args, grid[1]), FIELD(args, window[0]),    \
        FIELD(args, window[1]), FIELD(args, dilation[0]), FIELD(args, dilation[1]),                \
        NAMED_FIELD("shift", shift), FIELD(args, scale)

OPERATION(window_attention) {
    python_call call = {0};
    ak_window_attention_args args = {.size = sizeof args};
    bool shift = false;
    const field fields[] = {WINDOW_FIELDS(args, shift)};
    if (!BEGIN(call, fields)) return NULL;
    args.border = shift ? AK_SHIFT : AK_CLIP;
    RETURN_WITH_WORKSPACE(call, ak_window_attention, args);
}

OPERATION(window_attention_backward) {
    python_call call = {0};
    ak_window_attention_args forward = {.size = sizeof forward};
    ak_window_attention_backward_args args = {.size = sizeof args, .forward = &forward};
    bool shift = false;
    const field fields[] = {FIELD(args, grad_q),   FIELD(args, grad_k),
                            FIELD(args, grad_v),   FIELD(args, grad_out),
                            FIELD(args, grad_lse), WINDOW_FIELDS(forward, shift)};
    if (!BEGIN(call, fields)) return NULL;
    forward.border = shift ? AK_SHIFT : AK_CLIP;
    RETURN_WITH_WORKSPACE(call, ak_window_attention_backward, args);
}

#define LAYOUT_FIELDS(args, x)                                                                     \
    FIELD(args, x.offsets), FIELD(args, x.column_offsets), FIELD(args, x.block_offsets)

#define JAGGED_FIELDS(args)                                                                        \
    FIELD(args, out.values), FIELD(args, a.values), FIELD(args, b.values), LAYOUT_FIELDS(args, a), \
        LAYOUT_FIELDS(args, b), LAYOUT_FIELDS(args, out)

OPERATION(jagged_product) {
    python_call call = {0};
    ak_jagged_product_args args = {.size = sizeof args};
    const field fields[] = {JAGGED_FIELDS(args), FIELD(args, a.transposed),
                            FIELD(args, b.transposed), FIELD(args, max_length),
                            FIELD(args, allow_tf32)};
    if (!BEGIN(call, fields)) return NULL;
    RETURN_WITH_WORKSPACE(call, ak_jagged_product, args);
}

OPERATION(jagged_softmax) {
    python_call call = {0};
    ak_jagged_softmax_args args = {.size = sizeof args};
    const field fields[] = {FIELD(args, out),          FIELD(args, x.values),
                            FIELD(args, grad_out),     LAYOUT_FIELDS(args, x),
                            FIELD(args, x.transposed), FIELD(args, max_length)};
    if (!BEGIN(call, fields)) return NULL;
    RETURN_WITH_WORKSPACE(call, ak_jagged_softmax, args);
}

OPERATION(jagged_map) {
    python_call call = {0};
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
    python_call call = {0};
    ak_jagged_offsets_args args = {.size = sizeof args};
    const field fields[] = {FIELD(args, offsets), FIELD(args, lengths), FIELD(args, widths)};
    if (!BEGIN(call, fields)) return NULL;
    return end_call(&call, ak_jagged_offsets(&args, &call.context));
}

/* are_plain(arguments: tuple, grad_enabled: bool) */
OPERATION(are_plain) {
    if (count != 2 || !PyTuple_Check(values[0]))
        return PyErr_Format(PyExc_TypeError, "expected a tuple and a bool");
    const Py_ssize_t size = PyTuple_Size(values[0]);
    for (Py_ssize_t i = 0; i < size; i++)
        if (!is_plain(PyTuple_GetItem(values[0], i), values[1] == Py_True))
            return Py_NewRef(Py_False);
    return Py_NewRef(Py_True);
}

static PyObject *last_kernel(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(no_arguments)) {
    return PyUnicode_FromString(ak_last_kernel());
}

#define METHOD(name)                                                                               \
    { #name, (PyCFunction)(void (*)(void))(name), METH_FASTCALL, NULL }

static PyMethodDef methods[] = {
    METHOD(attention),
    METHOD(attention_backward),
    METHOD(decode),
    METHOD(merge),
    METHOD(merge_backward),
    METHOD(window_attention),
    METHOD(window_attention_backward),
    METHOD(jagged_product),
    METHOD(jagged_softmax),
    METHOD(jagged_map),
    METHOD(jagged_offsets),
    METHOD(are_plain),
    {"last_kernel", last_kernel, METH_NOARGS, "The main kernel of this thread's last operation."},
    {NULL, NULL, 0, NULL}};

PyMODINIT_FUNC PyInit__C(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "attnkit._C", .m_size = -1,
                                     .m_methods = methods};
    PyObject *module = import_torch() ? PyModule_Create(&definition) : NULL;
    if (module && (PyModule_AddStringConstant(module, "version", ak_version()) != 0 ||
                   PyModule_AddStringConstant(module, "cuda_version", NVCC_VERSION) != 0))
        Py_CLEAR(module);
    return module;
}
