/* What the extension asks of torch, which it reaches only through Python objects. */
#pragma once

#include <Python.h>
#include <dlpack/dlpack.h>

#include "attnkit.h"

/* Kept for the life of the process, as torch itself is. */
extern struct torch_parts {
    const DLPackExchangeAPI *exchange;
    PyObject *tensor, *get_num_threads, *out_of_memory, *argument_error;
} torch;

bool import_torch(void);

static inline bool is_supported(DLDevice device) {
    return device.device_type == kDLCPU || device.device_type == kDLCUDA;
}

/* What keeps a call from going straight to the library. */
enum {
    WATCHED = 1,  /* a mode, transform or tracer; a value that is no scalar or plain tensor */
    RECORDED = 2, /* by autograd; may be missed in a call that is watched */
    AUTOCAST = 4, /* may be on for some device */
    PROFILED = 8,
};

/* It stops looking once it has found one of the bits of `enough`. */
int route_of(PyObject *const *values, Py_ssize_t count, int enough);

/* Of values that are not watched, while gradients are enabled. */
bool any_is_recorded(PyObject *const *values, Py_ssize_t count);

/* Whether C can reach every tensor's memory. route_of does not ask, since a direct call finds out
 * as it reads its tensors. */
bool have_memory(PyObject *const *values, Py_ssize_t count);

bool is_autocast_on(DLDevice device);

/* Whether or not autocast is on. AK_ABSENT if the dtype is not of 16 bits. */
ak_dtype autocast_dtype(DLDevice device);

/* `dtype` has 16 bits. */
PyObject *cast_to(PyObject *tensor, ak_dtype dtype);

/* A default device is a mode that runs Python at each look at a tensor, and attnkit always names
 * its devices. The first function takes that mode off, if it is the only one, or returns NULL. The
 * second takes its result. */
PyObject *suspend_default_device(void);
void resume_default_device(PyObject *mode);

/* torch.are_deterministic_algorithms_enabled() */
bool wants_determinism(void);

/* Whether autograd's engine is running this thread. */
bool is_within_backward(void);

/* Whether autograd may be passing the tensors that it saves through hooks. */
bool has_saving_hooks(void);

/* A tensor with the dtype, shape and strides of `layout`. NULL, with no error, if the device is not
 * the current one. */
PyObject *new_tensor(const ak_tensor *layout, DLDevice device);
