/* Fills an argument struct from Python objects, and runs the call as torch expects. */
#pragma once

#include "torch.h"

/* One call from Python. It starts zeroed, but for `outputs` and `wanted`. */
typedef struct {
    size_t outputs; /* how many of the first fields */
    ak_context context;
    DLDevice device; /* of the first input */
    DLManagedTensorVersioned *workspace;
    PyThreadState *thread;
    uint64_t earlier_fault; /* of this thread and stream */

    /* A direct call's first argument is q, and it makes its own out, with v's head size. */
    struct {
        ak_tensor *out;
        const ak_tensor *q, *v;
        bool keeps_order; /* of q's axes in memory */
    } wanted;
    PyObject *result;
} python_call;

#define MOST_FIELDS 32 /* of a direct call */

/* Where one positional argument goes. None leaves it absent. A reader that fails sets an error. */
typedef struct field {
    const char *name;
    void *target;
    bool (*read)(python_call *call, const struct field *f, PyObject *value);
} field;

/* From a tuple (out, lse, out, lse, ...). */
typedef struct {
    int32_t count;
    ak_partial items[AK_MAX_PARTS];
} partial_list;

bool read_tensor(python_call *call, const field *f, PyObject *value);
bool read_partials(python_call *call, const field *f, PyObject *value);
bool read_bool(python_call *call, const field *f, PyObject *value);
bool read_int(python_call *call, const field *f, PyObject *value);
bool read_float(python_call *call, const field *f, PyObject *value);
bool read_double(python_call *call, const field *f, PyObject *value);
bool read_optional_float(python_call *call, const field *f, PyObject *value);
bool read_optional_int(python_call *call, const field *f, PyObject *value);

/* clang-format off */
#define NAMED_FIELD(name, target) {(name), &(target), _Generic((target),                          \
    ak_tensor: read_tensor, partial_list: read_partials, bool: read_bool, float: read_float,      \
    double: read_double, int64_t: read_int,                                                       \
    ak_optional_float: read_optional_float, ak_optional_int: read_optional_int)}
/* clang-format on */
#define FIELD(args, member) NAMED_FIELD(#member, (args).member)

/* attnkit.FaultError */
extern PyObject *fault_error;

/* Reads the arguments, makes any wanted result and releases the GIL. A direct call's last argument
 * may be a dict of the rest. If the call cannot be direct, this fails with no error. */
bool begin_call(python_call *call, const field *fields, size_t field_count, PyObject *const *values,
                Py_ssize_t count);

/* From (..., H, L, D) to (..., L, H, D). torch would take a microsecond for each such view. */
void put_heads_last(ak_tensor *q, ak_tensor *k, ak_tensor *v, ak_tensor *out);

/* Takes the bytes that the context asks for from torch's allocator. False if that fails. */
bool add_workspace(python_call *call);

/* Takes the GIL back, frees the workspace, and returns the result or None. Or it raises: the
 * call's own error, or else an earlier call's fault. A refused direct call fails with no error. */
PyObject *end_call(python_call *call, ak_status status);
