/* The module attnkit._C. _C.pyi describes its functions. */
#include "routes.h"

#include "binding.h"

static PyObject *route(PyObject *Py_UNUSED(module), PyObject *const *values, Py_ssize_t count) {
    const int found = route_of(values, count, 0);
    return PyLong_FromLong(found & WATCHED || have_memory(values, count) ? found : found | WATCHED);
}

static PyObject *is_direct(PyObject *Py_UNUSED(module), PyObject *const *values, Py_ssize_t count) {
    PyObject *mode = suspend_default_device();
    const bool direct =
        !(route_of(values, count, ~AUTOCAST) & ~AUTOCAST) && have_memory(values, count);
    resume_default_device(mode);
    return PyBool_FromLong(direct);
}

static PyObject *call_without_default_device(PyObject *Py_UNUSED(module), PyObject *const *values,
                                             Py_ssize_t count) {
    if (count != 3 || !PyTuple_Check(values[1]) || !PyDict_Check(values[2]))
        return PyErr_Format(PyExc_TypeError, "expected a function, a tuple and a dict");
    PyObject *mode = suspend_default_device();
    PyObject *result = PyObject_Call(values[0], values[1], values[2]);
    resume_default_device(mode);
    return result;
}

static PyObject *last_kernel(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(no_arguments)) {
    return PyUnicode_FromString(ak_last_kernel());
}

static PyObject *check_faults(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(no_arguments)) {
    if (ak_check_faults() == AK_OK) Py_RETURN_NONE;
    PyErr_SetString(fault_error, ak_last_error());
    return NULL;
}

static PyMethodDef methods[] = {
    {"fields", list_fields, METH_VARARGS, NULL},
    {"bind", bind_operation, METH_VARARGS, NULL},
    {"bind_direct", bind_direct, METH_VARARGS, NULL},
    FAST_METHOD(route),
    FAST_METHOD(is_direct),
    FAST_METHOD(call_without_default_device),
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
                   PyModule_AddIntMacro(module, WATCHED) != 0 ||
                   PyModule_AddIntMacro(module, RECORDED) != 0 ||
                   PyModule_AddIntMacro(module, AUTOCAST) != 0 ||
                   PyModule_AddIntMacro(module, PROFILED) != 0 ||
                   PyModule_AddIntMacro(module, AK_MAX_HEAD_SIZE) != 0 ||
                   PyModule_AddStringConstant(module, "version", ak_version()) != 0 ||
                   PyModule_AddStringConstant(module, "cuda_version", NVCC_VERSION) != 0))
        Py_CLEAR(module);
    return module;
}
