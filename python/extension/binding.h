/* One call from Python: fills argument structs from Python objects, and runs as torch expects. */
#pragma once

#include "torch.h" /* first, since Python.h must precede the standard headers */

#include "api/args.h"

/* The structs that a call fills. FLAGS holds the arguments that are no field of a public struct. A
 * name that two structs have means the first one's field. */
enum { FORWARD, BACKWARD, FLAGS, STRUCTS };

#define MAX_VALUES (STRUCTS * MAX_FIELDS)

/* Where an argument goes. */
typedef struct {
    const field *field;
    int holder; /* FORWARD, BACKWARD or FLAGS */
} slot;

/* A call's arguments in the order of reading, without those that are None and so stay zero. */
typedef struct {
    int count;
    PyObject *values[MAX_VALUES];
    slot slots[MAX_VALUES];
} argument_list;

/* A direct call skips torch's dispatcher, and unless it is given one, makes its own `out`: with q's
 * dtype and shape, but v's head size. q is its first argument. */
typedef struct {
    ak_tensor *out;
    const ak_tensor *q, *v;
    bool keeps_order; /* of q's axes in memory */
} result_rule;

/* It starts zeroed, except for its arguments and `direct`. */
typedef struct {
    const argument_list *arguments;
    bool direct;
    result_rule result_rule;
    PyObject *result;
    int32_t part_count; /* of the list of partials that was read last */

    ak_context context;
    DLDevice device; /* of the first input */
    DLManagedTensorVersioned *workspace;
    PyThreadState *thread;
    uint64_t earlier_fault; /* of this thread and stream */
} python_call;

/* attnkit.FaultError */
extern PyObject *fault_error;

/* Reads the arguments into the structs, makes a direct call's result and releases the GIL. A field
 * that points to partials must have room for AK_MAX_PARTS. A call that cannot be direct after all
 * fails with no Python error. */
bool begin_call(python_call *call, void *forward, void *backward, void *flags);

/* Takes the bytes that the context asks for from torch's allocator. False if that fails. */
bool add_workspace(python_call *call);

/* Takes the GIL back, frees the workspace, and returns the result or None. Or it raises: the
 * call's own error, or else an earlier call's fault. A refused direct call fails with no error. */
PyObject *end_call(python_call *call, ak_status status);
