/* What the extension asks of torch, which it reaches only through Python objects. */
#pragma once

#include <Python.h>
#include <dlpack/dlpack.h>

#include "attnkit.h"

/* Kept for the life of the process, as torch itself is. */
extern struct torch_parts {
    const DLPackExchangeAPI *exchange;
    PyObject *tensor, *get_num_threads, *out_of_memory;
} torch;

bool import_torch(void);

static inline bool is_supported(DLDevice device) {
    return device.device_type == kDLCPU || device.device_type == kDLCUDA;
}

/* Whether the values are scalars or plain tensors (no subclass, no lazy negation), and no mode,
 * transform or tracer is watching. */
bool are_plain(PyObject *const *values, Py_ssize_t count);

/* Whether the values are plain, and neither autograd nor autocast needs to see the call. */
bool are_direct(PyObject *const *values, Py_ssize_t count);

/* Whether C can reach every tensor's memory. are_plain and are_direct do not ask, since a direct
 * call finds out as it reads its tensors. */
bool have_memory(PyObject *const *values, Py_ssize_t count);

/* torch.are_deterministic_algorithms_enabled() */
bool wants_determinism(void);

/* Whether autograd's engine is running this thread. */
bool is_within_backward(void);

/* A tensor with the shape and strides of `layout` and the dtype of `like`. NULL, with no error,
 * if the device is not the current one. */
PyObject *new_tensor(const ak_tensor *layout, PyObject *like, DLDevice device);
