#include "torch.h"

#include "core/portable.h"

struct torch_parts torch;

static PyObject *parameter, *is_neg, *is_grad_enabled, *forward_ad;
static PyObject *is_autocast_enabled, *get_autocast_dtype;
static struct {
    const char *name;
    PyObject *object;
} dtypes[] = {
    [AK_F32] = {.name = "float32"},   [AK_F16] = {.name = "float16"},
    [AK_BF16] = {.name = "bfloat16"}, [AK_BOOL] = {.name = "bool"},
    [AK_I32] = {.name = "int32"},     [AK_I64] = {.name = "int64"},
    [AK_I8] = {.name = "int8"},       [AK_E4M3] = {.name = "float8_e4m3fn"},
};
static struct { PyObject *requires_grad, *current_level, *cpu, *cuda, *bfloat16, *half; } names;

/* Those of _private.py, which may be None. */
static struct {
    PyObject *dispatch_modes, *has_function_mode, *has_transform, *is_tracing, *is_profiling;
    PyObject *has_autocast, *is_deterministic, *graph_task, *saving_hooks;
    PyObject *default_device_mode, *function_modes, *pop_function_mode, *push_function_mode;
    PyObject *empty_on_cpu, *empty_on_gpu, *current_gpu;
} optional;

static PyObject *import_from(const char *module_name, const char *name) {
    PyObject *module = PyErr_Occurred() ? NULL : PyImport_ImportModule(module_name);
    PyObject *value = module ? PyObject_GetAttrString(module, name) : NULL;
    Py_XDECREF(module);
    return value;
}

#define IMPORT_OPTIONAL(name) (optional.name = import_from("attnkit._private", #name))

bool import_torch(void) {
    names.requires_grad = PyUnicode_InternFromString("requires_grad");
    names.current_level = PyUnicode_InternFromString("_current_level");
    names.cpu = PyUnicode_InternFromString("cpu");
    names.cuda = PyUnicode_InternFromString("cuda");
    names.bfloat16 = PyUnicode_InternFromString("bfloat16");
    names.half = PyUnicode_InternFromString("half");
    for (int i = 0; i < COUNT_OF(dtypes); i++)
        if (dtypes[i].name) dtypes[i].object = import_from("torch", dtypes[i].name);
    torch.tensor = import_from("torch", "Tensor");
    torch.get_num_threads = import_from("torch", "get_num_threads");
    torch.out_of_memory = import_from("torch", "OutOfMemoryError");
    torch.argument_error = import_from("attnkit._errors", "ArgumentError");
    parameter = import_from("torch.nn", "Parameter");
    forward_ad = import_from("torch.autograd", "forward_ad");
    is_grad_enabled = import_from("torch", "is_grad_enabled");
    is_autocast_enabled = import_from("torch", "is_autocast_enabled");
    get_autocast_dtype = import_from("torch", "get_autocast_dtype");
    IMPORT_OPTIONAL(dispatch_modes);
    IMPORT_OPTIONAL(has_function_mode);
    IMPORT_OPTIONAL(has_transform);
    IMPORT_OPTIONAL(is_tracing);
    IMPORT_OPTIONAL(is_profiling);
    IMPORT_OPTIONAL(has_autocast);
    IMPORT_OPTIONAL(is_deterministic);
    IMPORT_OPTIONAL(graph_task);
    IMPORT_OPTIONAL(saving_hooks);
    IMPORT_OPTIONAL(default_device_mode);
    IMPORT_OPTIONAL(function_modes);
    IMPORT_OPTIONAL(pop_function_mode);
    IMPORT_OPTIONAL(push_function_mode);
    IMPORT_OPTIONAL(empty_on_cpu);
    IMPORT_OPTIONAL(empty_on_gpu);
    IMPORT_OPTIONAL(current_gpu);
    if (PyErr_Occurred()) return false;
    is_neg = PyObject_GetAttrString(torch.tensor, "is_neg");
    if (!is_neg) return false;
    PyObject *capsule = PyObject_GetAttrString(torch.tensor, "__dlpack_c_exchange_api__");
    if (capsule) torch.exchange = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    Py_XDECREF(capsule);
    if (torch.exchange && torch.exchange->header.version.major == DLPACK_MAJOR_VERSION) return true;
    PyErr_SetString(PyExc_ImportError, "attnkit needs DLPack 1's C exchange API, from torch 2.10");
    return false;
}

/* Takes over `result`, a bool or an int. An error is cleared, and equals nothing. */
static bool equals(PyObject *result, long value) {
    const bool equal = result && (result == Py_False ? 0 : PyLong_AsLong(result)) == value;
    if (!equal) PyErr_Clear();
    Py_XDECREF(result);
    return equal;
}

/* A function that is None returns nothing. */
static bool returns(PyObject *function, long value) {
    return function != Py_None && equals(PyObject_CallNoArgs(function), value);
}

static PyObject *call_with(PyObject *function, PyObject *value) {
    return PyObject_CallFunctionObjArgs(function, value, NULL);
}

/* ---- Who has to see a call ---- */

static int value_route(PyObject *value, bool grad_enabled) {
    PyObject *type = (PyObject *)Py_TYPE(value);
    if (type != torch.tensor && type != parameter)
        return value == Py_None || PyLong_Check(value) || PyFloat_Check(value) ? 0 : WATCHED;
    if (!equals(call_with(is_neg, value), false)) return WATCHED;
    return grad_enabled && !equals(PyObject_GetAttr(value, names.requires_grad), false) ? RECORDED
                                                                                        : 0;
}

/* Meta tensors, lazy zeros and functorch's wrappers have no memory to show. */
bool have_memory(PyObject *const *values, Py_ssize_t count) {
    for (Py_ssize_t i = 0; i < count; i++) {
        DLTensor t;
        if (!PyObject_TypeCheck(values[i], (PyTypeObject *)torch.tensor)) continue;
        const bool shown = torch.exchange->dltensor_from_py_object_no_sync(values[i], &t) == 0;
        if (!shown) PyErr_Clear();
        if (!shown || !t.data || !is_supported(t.device)) return false;
    }
    return true;
}

int route_of(PyObject *const *values, Py_ssize_t count, int enough) {
    /* First, since such a mode would see each look at a tensor. */
    int route = returns(optional.has_function_mode, false) ? 0 : WATCHED;
    const bool grad_enabled = !returns(is_grad_enabled, false);
    for (Py_ssize_t i = 0; i < count && !(route & (WATCHED | enough)); i++)
        route |= value_route(values[i], grad_enabled && !(route & RECORDED));
    if (route & enough) return route;
    if (!returns(optional.dispatch_modes, 0) || !returns(optional.has_transform, false) ||
        !returns(optional.is_tracing, false) ||
        !equals(PyObject_GetAttr(forward_ad, names.current_level), -1))
        route |= WATCHED;
    if (!returns(optional.has_autocast, false)) route |= AUTOCAST;
    if (!returns(optional.is_profiling, false)) route |= PROFILED;
    return route;
}

bool any_is_recorded(PyObject *const *values, Py_ssize_t count) {
    for (Py_ssize_t i = 0; i < count; i++)
        if (value_route(values[i], true)) return true;
    return false;
}

static PyObject *name_of(DLDevice device) {
    return device.device_type == kDLCPU ? names.cpu : names.cuda;
}

bool is_autocast_on(DLDevice device) {
    return !equals(call_with(is_autocast_enabled, name_of(device)), false);
}

ak_dtype autocast_dtype(DLDevice device) {
    PyObject *wanted = call_with(get_autocast_dtype, name_of(device));
    if (!wanted) PyErr_Clear();
    const ak_dtype dtype = wanted == dtypes[AK_BF16].object  ? AK_BF16
                           : wanted == dtypes[AK_F16].object ? AK_F16
                                                             : AK_ABSENT;
    Py_XDECREF(wanted);
    return dtype;
}

PyObject *cast_to(PyObject *tensor, ak_dtype dtype) {
    return PyObject_CallMethodObjArgs(tensor, dtype == AK_BF16 ? names.bfloat16 : names.half, NULL);
}

bool wants_determinism(void) { return !returns(optional.is_deterministic, false); }

bool is_within_backward(void) { return !returns(optional.graph_task, -1); }

bool has_saving_hooks(void) {
    if (optional.saving_hooks == Py_None) return true;
    PyObject *hooks = call_with(optional.saving_hooks, Py_True);
    const bool found = hooks != Py_None;
    if (!hooks) PyErr_Clear();
    Py_XDECREF(hooks);
    return found;
}

/* ---- A default device ---- */

PyObject *suspend_default_device(void) {
    if (returns(optional.has_function_mode, false) || !returns(optional.function_modes, 1) ||
        optional.pop_function_mode == Py_None || optional.push_function_mode == Py_None)
        return NULL;
    PyObject *mode = PyObject_CallNoArgs(optional.pop_function_mode);
    if (!mode) PyErr_Clear();
    if (!mode || (PyObject *)Py_TYPE(mode) == optional.default_device_mode) return mode;
    resume_default_device(mode);
    return NULL;
}

void resume_default_device(PyObject *mode) {
    if (!mode) return;
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *none = call_with(optional.push_function_mode, mode);
    if (!none) PyErr_WriteUnraisable(mode);
    Py_XDECREF(none);
    Py_DECREF(mode);
    PyErr_Restore(type, value, traceback);
}

/* ---- New tensors ---- */

static PyObject *tuple_of(const int64_t *numbers, int count) {
    PyObject *tuple = PyTuple_New(count);
    for (int i = 0; tuple && i < count; i++) {
        PyObject *number = PyLong_FromLongLong(numbers[i]);
        if (!number || PyTuple_SetItem(tuple, i, number) != 0) Py_CLEAR(tuple);
    }
    return tuple;
}

static bool is_current_gpu(int index) {
    return ak_cuda_device_count() == 1 || returns(optional.current_gpu, index);
}

PyObject *new_tensor(const ak_tensor *layout, DLDevice device) {
    const bool on_cpu = device.device_type == kDLCPU;
    PyObject *empty = on_cpu ? optional.empty_on_cpu : optional.empty_on_gpu;
    if (empty == Py_None || (!on_cpu && !is_current_gpu(device.device_id))) return NULL;
    PyObject *shape = tuple_of(layout->shape, layout->rank);
    PyObject *strides = shape ? tuple_of(layout->strides, layout->rank) : NULL;
    PyObject *made = strides ? PyObject_CallFunctionObjArgs(empty, shape, strides,
                                                            dtypes[layout->dtype].object, NULL)
                             : NULL;
    Py_XDECREF(shape);
    Py_XDECREF(strides);
    return made;
}
