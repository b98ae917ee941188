/* Makes Python functions that route each of their arguments to fields of an operation. Python
 * matches names to fields once, at import, so that a call compares no strings. _C.pyi has the
 * signatures. */
#pragma once

#include <Python.h>

#define FAST_METHOD(name)                                                                          \
    { #name, (PyCFunction)(void (*)(void))(name), METH_FASTCALL, NULL }

PyObject *list_fields(PyObject *module, PyObject *args);
PyObject *bind_operation(PyObject *module, PyObject *args);
PyObject *bind_direct(PyObject *module, PyObject *args);
