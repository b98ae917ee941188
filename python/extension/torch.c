#include "torch.h"

enum { WATCHERS = 4 };

struct torch_parts torch;

static PyObject *parameter, *is_neg, *is_grad_enabled, *is_autocast_enabled, *forward_ad;
static PyObject *is_deterministic, *graph_task;
static PyObject *watchers[WATCHERS]; /* each returns False or 0 unless a mode or tracer is on */
static PyObject *empty_on_cpu, *empty_on_gpu;
static struct { PyObject *requires_grad, *dtype, *current_level; } names;

static PyObject *import_from(const char *module_name, const char *name) {
    PyObject *module = PyErr_Occurred() ? NULL : PyImport_ImportModule(module_name);
    PyObject *value = module ? PyObject_GetAttrString(module, name) : NULL;
    Py_XDECREF(module);
    return value;
}

bool import_torch(void) {
    names.requires_grad = PyUnicode_InternFromString("requires_grad");
    names.dtype = PyUnicode_InternFromString("dtype");
    names.current_level = PyUnicode_InternFromString("_current_level");
    torch.tensor = import_from("torch", "Tensor");
    torch.get_num_threads = import_from("torch", "get_num_threads");
    torch.out_of_memory = import_from("torch", "OutOfMemoryError");
    parameter = import_from("torch.nn", "Parameter");
    forward_ad = import_from("torch.autograd", "forward_ad");
    is_grad_enabled = import_from("torch", "is_grad_enabled");
    is_autocast_enabled = import_from("torch._C", "_is_any_autocast_enabled");
    is_deterministic = import_from("torch._C", "_get_deterministic_algorithms");
    graph_task = import_from("torch._C", "_current_graph_task_id");
    watchers[0] = import_from("torch._C", "_len_torch_dispatch_stack");
    watchers[1] = import_from("torch._C", "_is_torch_function_mode_enabled");
    watchers[2] = import_from("torch._C", "_are_functorch_transforms_active");
    watchers[3] = import_from("torch._C", "_is_tracing");
    /* Inductor's allocators, which skip the dispatcher and so take half the time of torch.empty. */
    empty_on_cpu = import_from("torch._C._dynamo.guards", "_empty_strided_cpu");
    empty_on_gpu = import_from("torch._C._dynamo.guards", "_empty_strided_cuda");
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

static bool is_plain(PyObject *value, bool grad_enabled) {
    PyObject *type = (PyObject *)Py_TYPE(value);
    if (type != torch.tensor && type != parameter)
        return value == Py_None || PyLong_Check(value) || PyFloat_Check(value);
    if (grad_enabled && !equals(PyObject_GetAttr(value, names.requires_grad), false)) return false;
    return equals(PyObject_CallFunctionObjArgs(is_neg, value, NULL), false);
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

static bool are_unwatched(PyObject *const *values, Py_ssize_t count, bool grad_enabled) {
    for (int i = 0; i < WATCHERS; i++)
        if (!equals(PyObject_CallNoArgs(watchers[i]), 0)) return false;
    for (Py_ssize_t i = 0; i < count; i++)
        if (!is_plain(values[i], grad_enabled)) return false;
    return equals(PyObject_GetAttr(forward_ad, names.current_level), -1);
}

bool are_plain(PyObject *const *values, Py_ssize_t count) {
    return are_unwatched(values, count, false);
}

bool are_direct(PyObject *const *values, Py_ssize_t count) {
    return equals(PyObject_CallNoArgs(is_autocast_enabled), false) &&
           are_unwatched(values, count, !equals(PyObject_CallNoArgs(is_grad_enabled), false));
}

bool wants_determinism(void) { return !equals(PyObject_CallNoArgs(is_deterministic), false); }

bool is_within_backward(void) { return !equals(PyObject_CallNoArgs(graph_task), -1); }

static PyObject *tuple_of(const int64_t *numbers, int count) {
    PyObject *tuple = PyTuple_New(count);
    for (int i = 0; tuple && i < count; i++) {
        PyObject *number = PyLong_FromLongLong(numbers[i]);
        if (!number || PyTuple_SetItem(tuple, i, number) != 0) Py_CLEAR(tuple);
    }
    return tuple;
}

static bool is_current_gpu(int index) {
    static PyObject *current_device; /* which a torch without CUDA lacks */
    if (ak_cuda_device_count() == 1) return true;
    if (!current_device) current_device = import_from("torch._C", "_cuda_getDevice");
    return equals(current_device ? PyObject_CallNoArgs(current_device) : NULL, index);
}

PyObject *new_tensor(const ak_tensor *layout, PyObject *like, DLDevice device) {
    const bool on_cpu = device.device_type == kDLCPU;
    if (!on_cpu && !is_current_gpu(device.device_id)) return NULL;
    PyObject *shape = tuple_of(layout->shape, layout->rank);
    PyObject *strides = shape ? tuple_of(layout->strides, layout->rank) : NULL;
    PyObject *dtype = strides ? PyObject_GetAttr(like, names.dtype) : NULL;
    PyObject *empty = on_cpu ? empty_on_cpu : empty_on_gpu;
    PyObject *made =
        dtype ? PyObject_CallFunctionObjArgs(empty, shape, strides, dtype, NULL) : NULL;
    Py_XDECREF(shape);
    Py_XDECREF(strides);
    Py_XDECREF(dtype);
    return made;
}
