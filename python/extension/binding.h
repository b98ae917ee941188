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

/* The views that a direct call takes of its arguments and results, as in views.h. */
typedef struct {
    int count;
    struct {
        slot of;
        const char *view;
    } items[12];
} view_list;

/* A direct call skips torch's dispatcher, and unless it is given one, makes its own `out`: with q's
 * dtype and axes, in the order of q's view, but v's head size. */
typedef struct {
    ak_tensor *out;
    const ak_tensor *q, *v;
    bool keeps_order; /* of q's axes in memory */
} result_rule;

#define MAX_RESULTS 5
#define MAX_CASTS 3
#define MAX_LEADING 4
#define FIRST_MUST_FIT (-1) /* or else the operator casts */

/* Lets a direct call run though its leading inputs need gradients. It then also makes lse, and
 * returns function((out, lse), the other inputs as a tuple, *the leading inputs or their casts). */
typedef struct {
    PyObject *function;
    int leading;
    PyObject *const *inputs;
    Py_ssize_t count;
} recorder;

/* It starts zeroed, except for its first five fields. */
typedef struct python_call {
    argument_list *arguments;
    bool direct;
    int autocast; /* a direct call's leading arguments that autocast casts, or FIRST_MUST_FIT */
    const view_list *views;
    recorder recorder;

    bool is_recorded;
    PyObject *casts[MAX_CASTS];
    /* A direct call's steps, in order. Each is optional. A function may look at the arguments and
     * add results, and is false if the call cannot be direct. */
    bool (*before_views)(struct python_call *call, void *const structs[STRUCTS]);
    result_rule result_rule;
    bool (*after_views)(struct python_call *call, void *const structs[STRUCTS]);
    PyObject *results[MAX_RESULTS];
    int result_count;
    int32_t part_count; /* of the list of partials that was read last */

    ak_context context;
    DLDevice device;    /* of the first input */
    uint64_t signature; /* a hash of which arguments it has, and of their shapes */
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

/* Allocates a direct call's next result, densely and with the dtype and shape that `result` holds.
 * Its axes lie in the order of `strides`, or row-major if that is NULL. An absent one is None. */
bool add_result(python_call *call, ak_tensor *result, const int64_t *strides);

/* Gives the context a workspace from torch's allocator, in place of any other. False if that fails.
 */
bool add_workspace(python_call *call, size_t bytes);

/* What this thread last added for a call of the same signature, or 0. It is only a guess. */
size_t last_workspace(const python_call *call);

/* Takes the GIL back, frees the workspace, and returns the results or None. Or it raises: the
 * call's own error, or else an earlier call's fault. A refused direct call fails with no error. */
PyObject *end_call(python_call *call, ak_status status);
