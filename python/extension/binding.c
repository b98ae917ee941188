#include "binding.h"

#include "cuda/runtime/faults.h"

/* ---- Tensors ---- */

static ak_dtype dtype_of(DLDataType type) {
    switch (type.code) {
    case kDLFloat: return type.bits == 32 ? AK_F32 : type.bits == 16 ? AK_F16 : AK_ABSENT;
    case kDLBfloat: return AK_BF16;
    case kDLBool: return AK_BOOL;
    case kDLInt: return type.bits == 32 ? AK_I32 : type.bits == 64 ? AK_I64 : AK_ABSENT;
    default: return AK_ABSENT;
    }
}

/* `format` takes the field's name and the value's attribute. */
static bool refuse(PyObject *error, const char *format, const field *f, PyObject *value,
                   const char *attribute) {
    PyObject *shown = PyObject_GetAttrString(value, attribute);
    if (shown) PyErr_Format(error, format, f->name, shown);
    Py_XDECREF(shown);
    return false;
}

static bool check_device(python_call *call, const field *f, PyObject *value, DLDevice device) {
    if (!is_supported(device))
        return refuse(PyExc_NotImplementedError, "%s is on %S, not the CPU or a CUDA device", f,
                      value, "device");
    if (!call->device.device_type) call->device = device;
    if (device.device_type == call->device.device_type &&
        (device.device_type == kDLCPU || device.device_id == call->device.device_id))
        return true;
    return refuse(PyExc_ValueError, "%s is on %S, but all tensors must be on one device", f, value,
                  "device");
}

bool read_tensor(python_call *call, const field *f, PyObject *value) {
    if (!PyObject_TypeCheck(value, (PyTypeObject *)torch.tensor))
        return refuse(PyExc_TypeError, "%s is a %S, but must be a tensor", f, value, "__class__");
    DLTensor given;
    if (torch.exchange->dltensor_from_py_object_no_sync(value, &given) != 0) return false;
    if (!check_device(call, f, value, given.device) || (call->wanted.out && !given.data))
        return false;
    ak_tensor *t = f->target;
    t->dtype = dtype_of(given.dtype);
    if (t->dtype == AK_ABSENT)
        return refuse(PyExc_ValueError,
                      "%s has dtype %S; attnkit takes float32, float16, bfloat16, bool, int32 "
                      "and int64",
                      f, value, "dtype");
    if (given.ndim > AK_MAX_RANK)
        return refuse(PyExc_ValueError, "%s has too many axes: %S", f, value, "shape");
    t->data = given.data ? (char *)given.data + given.byte_offset : NULL;
    t->rank = given.ndim;
    for (int axis = 0; axis < given.ndim; axis++) {
        t->shape[axis] = given.shape[axis];
        t->strides[axis] = given.strides[axis];
    }
    return true;
}

bool read_partials(python_call *call, const field *f, PyObject *value) {
    partial_list *list = f->target;
    const Py_ssize_t count = PyTuple_Size(value) / 2;
    if (PyErr_Occurred()) return false;
    if (count > AK_MAX_PARTS) {
        PyErr_Format(PyExc_NotImplementedError, "there are %zd %s, but the limit is %d", count,
                     f->name, AK_MAX_PARTS);
        return false;
    }
    list->count = (int32_t)count;
    for (Py_ssize_t i = 0; i < 2 * count; i++) {
        ak_partial *part = &list->items[i / 2];
        const field half = {f->name, i % 2 ? &part->lse : &part->out, read_tensor};
        if (!read_tensor(call, &half, PyTuple_GetItem(value, i))) return false;
    }
    return true;
}

static void swap_with_next(int64_t *x) {
    const int64_t first = x[0];
    x[0] = x[1];
    x[1] = first;
}

void put_heads_last(ak_tensor *q, ak_tensor *k, ak_tensor *v, ak_tensor *out) {
    ak_tensor *const tensors[] = {q, k, v, out};
    for (int i = 0; i < 4; i++) {
        const int axis = tensors[i]->rank - 3;
        if (axis < 0) continue; /* the library refuses it */
        swap_with_next(tensors[i]->shape + axis);
        swap_with_next(tensors[i]->strides + axis);
    }
}

/* ---- Scalars ---- */

bool read_bool(python_call *call, const field *f, PyObject *value) {
    (void)call;
    const int truth = PyObject_IsTrue(value);
    *(bool *)f->target = truth > 0;
    return truth >= 0;
}

bool read_int(python_call *call, const field *f, PyObject *value) {
    (void)call;
    *(int64_t *)f->target = PyLong_AsLongLong(value);
    return !PyErr_Occurred();
}

bool read_float(python_call *call, const field *f, PyObject *value) {
    (void)call;
    *(float *)f->target = (float)PyFloat_AsDouble(value);
    return !PyErr_Occurred();
}

bool read_double(python_call *call, const field *f, PyObject *value) {
    (void)call;
    *(double *)f->target = PyFloat_AsDouble(value);
    return !PyErr_Occurred();
}

bool read_optional_float(python_call *call, const field *f, PyObject *value) {
    (void)call;
    *(ak_optional_float *)f->target = (ak_optional_float)AK_SET((float)PyFloat_AsDouble(value));
    return !PyErr_Occurred();
}

bool read_optional_int(python_call *call, const field *f, PyObject *value) {
    (void)call;
    *(ak_optional_int *)f->target = (ak_optional_int)AK_SET(PyLong_AsLongLong(value));
    return !PyErr_Occurred();
}

/* ---- Faults ---- */

PyObject *fault_error;

static _Thread_local bool thread_is_watched;

static void end_thread(PyObject *Py_UNUSED(capsule)) {
    thread_is_watched = false;
    ak_disown_faults();
}

/* Thread.join returns before the library sees the thread end, but after Python clears its state. */
static bool watch_thread(void) {
    if (thread_is_watched) return true;
    PyObject *state = PyThreadState_GetDict();
    if (!state) return PyErr_NoMemory();
    PyObject *capsule = PyCapsule_New(&thread_is_watched, NULL, end_thread);
    thread_is_watched = capsule && PyDict_SetItemString(state, "attnkit", capsule) == 0;
    Py_XDECREF(capsule);
    return thread_is_watched;
}

/* ---- The call ---- */

static bool succeeded(ak_status status) {
    if (status == AK_OK) return true;
    PyErr_SetString(status == AK_INVALID       ? PyExc_ValueError
                    : status == AK_UNSUPPORTED ? PyExc_NotImplementedError
                                               : PyExc_RuntimeError,
                    ak_last_error());
    return false;
}

/* Autograd's threads serve every user, so no call within a backward raises an earlier fault. */
static bool raises_earlier_fault(const python_call *call) {
    if (!call->earlier_fault || is_within_backward()) return false;
    const ak_status status = ak_collect_fault(&call->context, call->earlier_fault);
    if (status != AK_INVALID) return !succeeded(status);
    PyErr_SetString(fault_error, ak_last_error());
    return true;
}

static bool find_context(python_call *call) {
    if (call->device.device_type == kDLCUDA) {
        call->context.device = AK_CUDA;
        call->context.device_index = call->device.device_id;
        if (torch.exchange->current_work_stream(kDLCUDA, call->device.device_id,
                                                &call->context.stream) != 0)
            return false;
        call->earlier_fault = ak_peek_fault(&call->context); /* before this call can add its own */
        return watch_thread();
    }
    /* OpenMP's thread count is per thread, and torch sets a new thread's when first asked. */
    PyObject *threads = PyObject_CallNoArgs(torch.get_num_threads);
    Py_XDECREF(threads);
    return threads != NULL;
}

/* Dense strides for t's shape, with its axes in the order of these. */
static void order_like(ak_tensor *t, const int64_t *strides) {
    for (int axis = 0; axis < t->rank; axis++) {
        uint64_t stride = 1; /* may wrap: torch refuses such a shape */
        for (int other = 0; other < t->rank; other++)
            if (strides[other] < strides[axis] || (strides[other] == strides[axis] && other > axis))
                stride *= (uint64_t)t->shape[other];
        t->strides[axis] = (int64_t)stride;
    }
}

/* Makes what the operator's own allocation would. It leaves to that a q whose order is unclear. */
static bool add_result(python_call *call, PyObject *q_object) {
    static const int64_t row_major[AK_MAX_RANK];
    const ak_tensor *q = call->wanted.q, *v = call->wanted.v;
    bool clear = q->rank >= 3 && v->rank >= 3;
    for (int axis = 0; axis < q->rank; axis++) clear &= q->strides[axis] > 0;
    if (!clear) return false;
    ak_tensor layout = *q;
    const int last = q->rank - 1;
    layout.shape[last] = v->shape[v->rank - 1];
    const bool like_q =
        call->wanted.keeps_order && layout.shape[last] == q->shape[last] && q->strides[last] == 1;
    order_like(&layout, like_q ? q->strides : row_major);
    call->result = new_tensor(&layout, q_object, call->device);
    if (call->result &&
        read_tensor(call, &(field){"out", call->wanted.out, read_tensor}, call->result))
        return true;
    Py_CLEAR(call->result);
    return false;
}

/* Lays out the arguments, of which the last is a dict of the rest. False if it has an unknown name.
 */
static bool spread_keywords(const field *fields, size_t field_count, PyObject *const *values,
                            size_t positional, PyObject **spread) {
    for (size_t i = 0; i < field_count; i++) spread[i] = i < positional ? values[i] : Py_None;
    PyObject *key, *value;
    for (Py_ssize_t at = 0; PyDict_Next(values[positional], &at, &key, &value);) {
        const char *name = PyUnicode_AsUTF8AndSize(key, NULL);
        size_t i = name ? positional : field_count;
        while (i < field_count && (*fields[i].name != *name || strcmp(fields[i].name, name) != 0))
            i++;
        if (i >= field_count) return false;
        spread[i] = value;
    }
    return true;
}

bool begin_call(python_call *call, const field *fields, size_t field_count, PyObject *const *values,
                Py_ssize_t count) {
    PyObject *spread[MOST_FIELDS];
    if (call->wanted.out) {
        fields += 2, field_count -= 2; /* out and lse */
        if (count > 0 && PyDict_CheckExact(values[count - 1])) {
            if (!spread_keywords(fields, field_count, values, (size_t)count - 1, spread))
                return false;
            values = spread, count = (Py_ssize_t)field_count;
        }
        if (!are_direct(values, count)) return false;
    }
    if ((size_t)count != field_count) {
        PyErr_Format(PyExc_TypeError, "expected %zu arguments, got %zd", field_count, count);
        return false;
    }
    /* Outputs are made like some input, which a message should name. So they are read last. */
    const size_t outputs = call->wanted.out ? 0 : call->outputs;
    for (size_t turn = outputs; turn < outputs + field_count; turn++) {
        const size_t i = turn < field_count ? turn : turn - field_count;
        if (values[i] == Py_None || fields[i].read(call, &fields[i], values[i])) continue;
        if (call->wanted.out)
            PyErr_Clear(); /* the operator may know such a tensor, or else raises */
        return false;
    }
    if (!find_context(call)) return false;
    if (call->wanted.out && !add_result(call, values[0])) return false;
    call->thread = PyEval_SaveThread();
    return true;
}

static void raise_out_of_memory(void *unused, const char *kind, const char *message) {
    (void)unused, (void)kind;
    PyErr_SetString(torch.out_of_memory, message);
}

bool add_workspace(python_call *call) {
    int64_t bytes = (int64_t)call->context.workspace_bytes;
    if (bytes == 0) return true;
    DLTensor like = {.device = call->device, .ndim = 1, .dtype = {kDLUInt, 8, 1}, .shape = &bytes};
    PyEval_RestoreThread(call->thread);
    const int failed = torch.exchange->managed_tensor_allocator(&like, &call->workspace, NULL,
                                                                raise_out_of_memory);
    call->thread = PyEval_SaveThread();
    if (failed) return false;
    const DLTensor *memory = &call->workspace->dl_tensor;
    call->context.workspace = (char *)memory->data + memory->byte_offset;
    return true;
}

PyObject *end_call(python_call *call, ak_status status) {
    PyEval_RestoreThread(call->thread);
    /* The allocator hands this memory only to later work on the same stream. */
    if (call->workspace) call->workspace->deleter(call->workspace);
    /* The operator repeats a refused direct call, and raises with the user's own names. */
    const bool left_to_operator = call->wanted.out && status == AK_INVALID;
    if (!left_to_operator && !PyErr_Occurred() && succeeded(status) && !raises_earlier_fault(call))
        return call->result ? call->result : Py_NewRef(Py_None);
    Py_XDECREF(call->result);
    return NULL;
}
