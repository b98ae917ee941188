#include "binding.h"

#include <omp.h>

#include "cuda/runtime/faults.h"
#include "views.h"

/* ---- Reading arguments. A reader that fails sets an error, unless the call is direct. ---- */

static ak_dtype dtype_of(DLDataType type) {
    switch (type.code) {
    case kDLFloat: return type.bits == 32 ? AK_F32 : type.bits == 16 ? AK_F16 : AK_ABSENT;
    case kDLBfloat: return AK_BF16;
    case kDLBool: return AK_BOOL;
    case kDLFloat8_e4m3fn: return AK_E4M3;
    case kDLInt:
        return type.bits == 32   ? AK_I32
               : type.bits == 64 ? AK_I64
               : type.bits == 8  ? AK_I8
                                 : AK_ABSENT;
    default: return AK_ABSENT;
    }
}

/* `format` takes the field's name and the value's attribute. */
static bool refuse(PyObject *error, const char *format, const char *name, PyObject *value,
                   const char *attribute) {
    PyObject *shown = PyObject_GetAttrString(value, attribute);
    if (shown) PyErr_Format(error, format, name, shown);
    Py_XDECREF(shown);
    return false;
}

static bool check_device(python_call *call, const char *name, PyObject *value, DLDevice device) {
    if (!is_supported(device))
        return refuse(PyExc_NotImplementedError, "%s is on %S, not the CPU or a CUDA device", name,
                      value, "device");
    if (!call->device.device_type) call->device = device;
    if (device.device_type == call->device.device_type &&
        (device.device_type == kDLCPU || device.device_id == call->device.device_id))
        return true;
    return refuse(torch.argument_error, "%s is on %S, but all tensors must be on one device", name,
                  value, "device");
}

static void add_to_signature(python_call *call, uint64_t value) {
    call->signature = (call->signature ^ value) * 0x9e3779b97f4a7c15; /* 2^64 / the golden ratio */
}

static bool read_tensor(python_call *call, const char *name, PyObject *value, ak_tensor *t) {
    if (!PyObject_TypeCheck(value, (PyTypeObject *)torch.tensor))
        return refuse(PyExc_TypeError, "%s is a %S, but must be a tensor", name, value,
                      "__class__");
    DLTensor given;
    if (torch.exchange->dltensor_from_py_object_no_sync(value, &given) != 0) return false;
    if (!check_device(call, name, value, given.device) || (call->direct && !given.data))
        return false;
    t->dtype = dtype_of(given.dtype);
    if (t->dtype == AK_ABSENT)
        return refuse(torch.argument_error,
                      "%s has dtype %S; attnkit takes float32, float16, bfloat16, bool, int32 "
                      "and int64, and for a cache float8_e4m3fn and int8",
                      name, value, "dtype");
    if (given.ndim > AK_MAX_RANK)
        return refuse(torch.argument_error, "%s has too many axes: %S", name, value, "shape");
    t->data = given.data ? (char *)given.data + given.byte_offset : NULL;
    t->rank = given.ndim;
    for (int axis = 0; axis < given.ndim; axis++) {
        t->shape[axis] = given.shape[axis];
        t->strides[axis] = given.strides[axis];
        add_to_signature(call, (uint64_t)given.shape[axis]);
    }
    return true;
}

/* `value` is a tuple (out, lse, out, lse, ...). */
static bool read_partials(python_call *call, const char *name, PyObject *value, ak_partial *parts) {
    const Py_ssize_t count = PyTuple_Size(value) / 2;
    if (PyErr_Occurred()) return false;
    if (count > AK_MAX_PARTS) {
        PyErr_Format(PyExc_NotImplementedError, "there are %zd %s, but the limit is %d", count,
                     name, AK_MAX_PARTS);
        return false;
    }
    call->part_count = (int32_t)count;
    for (Py_ssize_t i = 0; i < count; i++)
        if (!read_tensor(call, name, PyTuple_GetItem(value, 2 * i), &parts[i].out) ||
            !read_tensor(call, name, PyTuple_GetItem(value, 2 * i + 1), &parts[i].lse))
            return false;
    return true;
}

static bool read_field(python_call *call, const field *f, PyObject *value, void *target) {
    add_to_signature(call, (uintptr_t)f);
    switch (f->kind) {
    case TENSOR_FIELD: return read_tensor(call, f->name, value, target);
    case PARTIALS_FIELD: return read_partials(call, f->name, value, *(ak_partial **)target);
    case BOOL_FIELD: {
        const int truth = PyObject_IsTrue(value);
        *(bool *)target = truth > 0;
        return truth >= 0;
    }
    case INT32_FIELD: *(int32_t *)target = (int32_t)PyLong_AsLongLong(value); break;
    case INT64_FIELD: *(int64_t *)target = PyLong_AsLongLong(value); break;
    case FLOAT_FIELD: *(float *)target = (float)PyFloat_AsDouble(value); break;
    case DOUBLE_FIELD: *(double *)target = PyFloat_AsDouble(value); break;
    case OPTIONAL_INT_FIELD:
        *(ak_optional_int *)target = (ak_optional_int)AK_SET(PyLong_AsLongLong(value));
        break;
    case OPTIONAL_FLOAT_FIELD:
        *(ak_optional_float *)target = (ak_optional_float)AK_SET((float)PyFloat_AsDouble(value));
        break;
    }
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
    PyErr_SetString(status == AK_INVALID       ? torch.argument_error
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
    /* The count is per thread, and a clang build has another OpenMP runtime than torch. */
    PyObject *threads = PyObject_CallNoArgs(torch.get_num_threads);
    if (!threads) return false;
    const int count = (int)PyLong_AsLong(threads);
    Py_DECREF(threads);
    if (count != omp_get_max_threads()) omp_set_num_threads(count);
    return true;
}

/* Gives t dense strides, with its axes in the memory order that `strides` have. */
static void order_like(ak_tensor *t, const int64_t *strides) {
    for (int axis = 0; axis < t->rank; axis++) {
        uint64_t stride = 1; /* may wrap: torch refuses such a shape */
        for (int other = 0; other < t->rank; other++)
            if (strides[other] < strides[axis] || (strides[other] == strides[axis] && other > axis))
                stride *= (uint64_t)t->shape[other];
        t->strides[axis] = (int64_t)stride;
    }
}

/* A tensor whose order of axes is unclear is left to the operator. */
bool add_result(python_call *call, ak_tensor *result, const int64_t *strides) {
    static const int64_t row_major[AK_MAX_RANK];
    for (int axis = 0; strides && axis < result->rank; axis++)
        if (strides[axis] <= 0) return false;
    order_like(result, strides ? strides : row_major);
    PyObject *made =
        result->dtype == AK_ABSENT ? Py_NewRef(Py_None) : new_tensor(result, call->device);
    if (!made) return false;
    call->results[call->result_count++] = made;
    return made == Py_None || read_tensor(call, "out", made, result);
}

static void drop_tensors(python_call *call) {
    for (int i = 0; i < MAX_CASTS; i++) Py_XDECREF(call->casts[i]);
    for (int i = 0; i < call->result_count; i++) Py_DECREF(call->results[i]);
}

static void *target_of(void *const structs[STRUCTS], slot to) {
    return (char *)structs[to.holder] + to.field->offset;
}

/* Allocates a direct call's out as the operator would. */
static bool add_out(python_call *call, void *const structs[STRUCTS]) {
    const result_rule *rule = &call->result_rule;
    ak_tensor q = *rule->q;
    if (q.rank < 2 || rule->v->rank < 2) return false;
    for (int i = 0; i < call->views->count; i++)
        if (target_of(structs, call->views->items[i].of) == rule->q &&
            !reorder_as_view(&q, call->views->items[i].view))
            return false;
    ak_tensor *out = rule->out;
    *out = q;
    const int last = q.rank - 1;
    out->shape[last] = rule->v->shape[rule->v->rank - 1];
    const bool like_q =
        rule->keeps_order && out->shape[last] == q.shape[last] && q.strides[last] == 1;
    return add_result(call, out, like_q ? q.strides : NULL);
}

/* If another tensor needs a cast, the library refuses it, and the operator takes over. */
static bool follow_autocast(python_call *call, void *const structs[STRUCTS]) {
    argument_list *list = call->arguments;
    const ak_dtype dtype = autocast_dtype(call->device);
    bool is_on = false; /* as far as is known: tensors that fit spare the question */
    const bool casts = call->autocast != FIRST_MUST_FIT;
    for (int i = 0; i < (casts ? call->autocast : 1) && i < list->count; i++) {
        if (list->slots[i].field->kind != TENSOR_FIELD) break; /* k or v was None */
        ak_tensor *t = target_of(structs, list->slots[i]);
        if (t->dtype == dtype) continue;
        if (!is_on && !is_autocast_on(call->device)) return true;
        is_on = true;
        if (!casts || dtype == AK_ABSENT ||
            !(t->dtype == AK_F32 || t->dtype == AK_F16 || t->dtype == AK_BF16))
            return false;
        list->values[i] = call->casts[i] = cast_to(list->values[i], dtype);
        if (!call->casts[i] || !read_tensor(call, "", call->casts[i], t)) return false;
    }
    return true;
}

static bool prepare_direct(python_call *call, void *const structs[STRUCTS], PyObject *out,
                           int route) {
    const view_list *views = call->views;
    if (out) call->results[call->result_count++] = Py_NewRef(out);
    bool ready = !(route & AUTOCAST && call->autocast) || follow_autocast(call, structs);
    ready = ready && (!call->before_views || call->before_views(call, structs));
    ready = ready && (out || !call->result_rule.out || add_out(call, structs));
    for (int i = 0; ready && i < views->count; i++)
        ready = apply_view(target_of(structs, views->items[i].of), views->items[i].view);
    if (ready && (!call->after_views || call->after_views(call, structs))) return true;
    drop_tensors(call);
    return false;
}

/* Checkpointing, which works by hooks, may take the operator the second time, and expects the same
 * shapes to be saved. The operator would save views. */
static bool can_be_recorded(const python_call *call) {
    const argument_list *list = call->arguments;
    int given = 0;
    for (int i = 0; i < call->recorder.leading; i++) given += call->recorder.inputs[i] != Py_None;
    return !any_is_recorded(list->values + given, list->count - given) &&
           !(call->views->count && has_saving_hooks());
}

/* A list of partials is its call's only argument, and stands for its tensors. */
static int route_of_call(const argument_list *list, int enough) {
    if (list->count != 1 || list->slots[0].field->kind != PARTIALS_FIELD)
        return route_of(list->values, list->count, enough);
    PyObject *tensors[2 * AK_MAX_PARTS], *tuple = list->values[0];
    const Py_ssize_t count = PyTuple_CheckExact(tuple) ? PyTuple_Size(tuple) : 0;
    if (count == 0 || count > COUNT_OF(tensors)) return WATCHED;
    for (Py_ssize_t i = 0; i < count; i++) tensors[i] = PyTuple_GetItem(tuple, i);
    return route_of(tensors, count, enough);
}

bool begin_call(python_call *call, void *forward, void *backward, void *flags) {
    void *const structs[STRUCTS] = {[FORWARD] = forward, [BACKWARD] = backward, [FLAGS] = flags};
    const argument_list *list = call->arguments;
    const int allowed = call->recorder.function ? AUTOCAST | RECORDED : AUTOCAST;
    const int route = call->direct ? route_of_call(list, ~allowed) : 0;
    call->is_recorded = route & RECORDED;
    if (route & ~allowed || (call->is_recorded && !can_be_recorded(call))) return false;
    PyObject *out = NULL;
    for (int i = 0; i < list->count; i++) {
        void *target = target_of(structs, list->slots[i]);
        if (target == call->result_rule.out) out = list->values[i];
        if (read_field(call, list->slots[i].field, list->values[i], target)) continue;
        if (call->direct) PyErr_Clear(); /* the operator may know such a tensor, or else raises */
        return false;
    }
    if (!find_context(call) || (call->direct && !prepare_direct(call, structs, out, route)))
        return false;
    call->thread = PyEval_SaveThread();
    return true;
}

/* ---- The workspace ---- */

/* A call that needs more is too long to notice its planning, and a wrong guess would waste much. */
#define MOST_GUESSED_BYTES (16 << 20)

typedef struct {
    uint64_t signature;
    size_t bytes;
} workspace_note;

static workspace_note *note_for(const python_call *call) {
    enum { BITS = 6 };
    static _Thread_local workspace_note notes[1 << BITS];
    return &notes[call->signature >> (64 - BITS)];
}

size_t last_workspace(const python_call *call) {
    const workspace_note *note = note_for(call);
    return note->signature == call->signature ? note->bytes : 0;
}

static void raise_out_of_memory(void *unused, const char *kind, const char *message) {
    (void)unused, (void)kind;
    PyErr_SetString(torch.out_of_memory, message);
}

/* The allocator hands this memory only to later work on the same stream. */
static void free_workspace(python_call *call) {
    if (call->workspace) call->workspace->deleter(call->workspace);
    call->workspace = NULL;
}

bool add_workspace(python_call *call, size_t bytes) {
    if (bytes == 0) return true;
    int64_t size = (int64_t)bytes;
    DLTensor like = {.device = call->device, .ndim = 1, .dtype = {kDLUInt, 8, 1}, .shape = &size};
    PyEval_RestoreThread(call->thread);
    free_workspace(call);
    const int failed = torch.exchange->managed_tensor_allocator(&like, &call->workspace, NULL,
                                                                raise_out_of_memory);
    call->thread = PyEval_SaveThread();
    *note_for(call) =
        (workspace_note){call->signature, failed || bytes > MOST_GUESSED_BYTES ? 0 : bytes};
    if (failed) return false;
    const DLTensor *memory = &call->workspace->dl_tensor;
    call->context.workspace = (char *)memory->data + memory->byte_offset;
    call->context.workspace_bytes = bytes;
    return true;
}

/* ---- The end of a call ---- */

static PyObject *tuple_of(PyObject *const *values, Py_ssize_t count) {
    PyObject *tuple = PyTuple_New(count);
    for (Py_ssize_t i = 0; tuple && i < count; i++) PyTuple_SetItem(tuple, i, Py_NewRef(values[i]));
    return tuple;
}

static PyObject *pack_results(const python_call *call) {
    if (call->result_count > 1) return tuple_of(call->results, call->result_count);
    return Py_NewRef(call->result_count ? call->results[0] : Py_None);
}

static PyObject *record(const python_call *call) {
    const recorder *r = &call->recorder;
    PyObject *leading[MAX_LEADING] = {0}; /* a NULL ends the arguments */
    for (int i = 0; i < r->leading; i++)
        leading[i] = i < MAX_CASTS && call->casts[i] ? call->casts[i] : r->inputs[i];
    PyObject *results = pack_results(call);
    PyObject *others = results ? tuple_of(r->inputs + r->leading, r->count - r->leading) : NULL;
    PyObject *returned =
        others ? PyObject_CallFunctionObjArgs(r->function, results, others, leading[0], leading[1],
                                              leading[2], leading[3], NULL)
               : NULL;
    Py_XDECREF(results);
    Py_XDECREF(others);
    return returned;
}

PyObject *end_call(python_call *call, ak_status status) {
    PyEval_RestoreThread(call->thread);
    free_workspace(call);
    /* The operator repeats a refused direct call, and raises with the user's own names. */
    const bool left_to_operator = call->direct && status == AK_INVALID;
    PyObject *returned = NULL;
    if (!left_to_operator && !PyErr_Occurred() && succeeded(status) && !raises_earlier_fault(call))
        returned = call->is_recorded ? record(call) : pack_results(call);
    drop_tensors(call);
    return returned;
}
