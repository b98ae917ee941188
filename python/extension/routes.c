#include "routes.h"

#include "operations.h"

/* The way from each item of a sequence of arguments to its slots, which may be none or several. */
typedef struct {
    Py_ssize_t length; /* of the sequence */
    int count;
    struct {
        Py_ssize_t position;
        slot to;
    } routes[MAX_VALUES / 2];
} route_list;

/* What a bound function knows. A capsule owns it. */
typedef struct {
    const operation *operation;
    route_list inputs, outputs;
    PyObject *keywords; /* of a direct form with options: a dict from name to field number */
    /* These too are a direct form's. */
    view_list views;
    PyObject *view_texts; /* a tuple that owns those */
    PyObject *recorder;   /* or NULL */
    int leading;          /* as in `recorder` */
} bound_function;

/* An operation's fields are numbered through its tables in order. Past the last, `field` is NULL.
 */
static slot slot_at(const operation *op, size_t number) {
    for (int holder = 0; holder < STRUCTS; holder++) {
        const field_table *table = op->tables[holder];
        if (!table) continue;
        if (number < (size_t)table->count)
            return (slot){.field = &table->fields[number], .holder = holder};
        number -= (size_t)table->count;
    }
    return (slot){0};
}

/* ---- Calling ---- */

static void add_argument(argument_list *list, PyObject *value, slot to) {
    if (value == Py_None) return;
    list->values[list->count] = value;
    list->slots[list->count++] = to;
}

static bool has_length(Py_ssize_t length, Py_ssize_t expected) {
    if (length != expected && !PyErr_Occurred())
        PyErr_Format(PyExc_TypeError, "expected %zd arguments, got %zd", expected, length);
    return length == expected;
}

static bool add_tuple(argument_list *list, PyObject *tuple, const route_list *r) {
    if (!has_length(PyTuple_Size(tuple), r->length)) return false;
    for (int i = 0; i < r->count; i++)
        add_argument(list, PyTuple_GetItem(tuple, r->routes[i].position), r->routes[i].to);
    return true;
}

/* False for an unknown name, which the operator's path then reports. */
static bool add_keywords(argument_list *list, PyObject *options, const bound_function *f) {
    if (!PyDict_CheckExact(options)) return false;
    PyObject *name, *value;
    for (Py_ssize_t at = 0; PyDict_Next(options, &at, &name, &value);) {
        PyObject *number = PyDict_GetItemWithError(f->keywords, name);
        if (!number) return false;
        if (value != Py_None)
            add_argument(list, value, slot_at(f->operation, PyLong_AsSize_t(number)));
    }
    return true;
}

/* function(outputs, inputs). Outputs are made like some input, which a message should name, so they
 * are read last. */
static PyObject *call_bound(PyObject *capsule, PyObject *const *values, Py_ssize_t count) {
    const bound_function *f = PyCapsule_GetPointer(capsule, NULL);
    argument_list list;
    list.count = 0;
    if (!has_length(count, 2) || !add_tuple(&list, values[1], &f->inputs) ||
        !add_tuple(&list, values[0], &f->outputs))
        return NULL;
    return f->operation->run(&(python_call){.arguments = &list});
}

/* function(*inputs), or with keywords function(*inputs, options), returns the results, or None if
 * the call has to go through the operator. Deciding and allocating in Python would take as long as
 * the launch. */
static PyObject *call_direct(PyObject *capsule, PyObject *const *values, Py_ssize_t count) {
    const bound_function *f = PyCapsule_GetPointer(capsule, NULL);
    argument_list list;
    list.count = 0;
    if (!has_length(count, f->inputs.length + (f->keywords != NULL))) return NULL;
    for (int i = 0; i < f->inputs.count; i++)
        add_argument(&list, values[f->inputs.routes[i].position], f->inputs.routes[i].to);
    PyObject *out = NULL, *mode = suspend_default_device();
    if (!f->keywords || add_keywords(&list, values[count - 1], f))
        out =
            f->operation->run(&(python_call){.arguments = &list,
                                             .direct = true,
                                             .autocast = f->operation->autocast,
                                             .views = &f->views,
                                             .recorder = {f->recorder, f->leading, values, count}});
    resume_default_device(mode);
    return out || PyErr_Occurred() ? out : Py_NewRef(Py_None);
}

/* ---- Binding ---- */

static bool refuse_binding(const operation *op, const char *reason) {
    if (!PyErr_Occurred()) PyErr_Format(PyExc_ValueError, "cannot bind %s: %s", op->name, reason);
    return false;
}

static bool read_slot(const operation *op, PyObject *number, slot *to) {
    *to = slot_at(op, PyLong_AsSize_t(number));
    return to->field || refuse_binding(op, "no field has that number");
}

/* `arguments` is a tuple with, for each argument, a tuple of field numbers. */
static bool read_routes(const operation *op, PyObject *arguments, route_list *r) {
    r->length = PyTuple_Size(arguments);
    for (Py_ssize_t position = 0; position < r->length; position++) {
        PyObject *numbers = PyTuple_GetItem(arguments, position);
        for (Py_ssize_t i = 0; i < PyTuple_Size(numbers); i++, r->count++) {
            if (r->count == COUNT_OF(r->routes)) return refuse_binding(op, "too many arguments");
            r->routes[r->count].position = position;
            if (!read_slot(op, PyTuple_GetItem(numbers, i), &r->routes[r->count].to)) return false;
        }
    }
    return !PyErr_Occurred();
}

static bool read_keywords(PyObject *keywords, bound_function *f) {
    const operation *op = f->operation;
    if (!op->has_direct_form) return refuse_binding(op, "it has no direct form");
    if (f->inputs.count + PyDict_Size(keywords) > (Py_ssize_t)MAX_VALUES)
        return refuse_binding(op, "too many arguments");
    PyObject *name, *number;
    slot unused;
    for (Py_ssize_t at = 0; PyDict_Next(keywords, &at, &name, &number);)
        if (!read_slot(op, number, &unused)) return false;
    if (PyDict_Size(keywords) == 0) return true;
    f->keywords = PyDict_Copy(keywords);
    return f->keywords != NULL;
}

/* `views` is a tuple of pairs: a field's number and a string. */
static bool read_views(PyObject *views, bound_function *f) {
    const operation *op = f->operation;
    view_list *list = &f->views;
    for (; list->count < PyTuple_Size(views); list->count++) {
        if (list->count == COUNT_OF(list->items)) return refuse_binding(op, "too many views");
        PyObject *number;
        slot *of = &list->items[list->count].of;
        if (!PyArg_ParseTuple(PyTuple_GetItem(views, list->count), "Os", &number,
                              &list->items[list->count].view) ||
            !read_slot(op, number, of))
            return false;
        if (of->field->kind != TENSOR_FIELD) return refuse_binding(op, "only a tensor has a view");
    }
    f->view_texts = views;
    return !PyErr_Occurred();
}

static bool check_leading(const bound_function *f) {
    return (f->leading >= 0 && f->leading <= MAX_LEADING && f->leading <= f->inputs.length) ||
           refuse_binding(f->operation, "too many inputs may need gradients");
}

static void free_function(PyObject *capsule) {
    bound_function *f = PyCapsule_GetPointer(capsule, NULL);
    Py_XDECREF(f->keywords);
    Py_XDECREF(f->view_texts);
    Py_XDECREF(f->recorder);
    PyMem_Free(f);
}

/* Takes over f's reference to its keywords. */
static PyObject *new_function(PyMethodDef *method, const bound_function *f) {
    bound_function *copy = PyMem_Malloc(sizeof *f);
    PyObject *capsule = copy ? PyCapsule_New(copy, NULL, free_function) : PyErr_NoMemory();
    if (!copy || !capsule) {
        PyMem_Free(copy);
        Py_XDECREF(f->keywords);
        return NULL;
    }
    *copy = *f;
    Py_XINCREF(copy->view_texts);
    Py_XINCREF(copy->recorder);
    PyObject *function = PyCFunction_NewEx(method, capsule, NULL);
    Py_DECREF(capsule);
    return function;
}

PyObject *bind_operation(PyObject *Py_UNUSED(module), PyObject *args) {
    static PyMethodDef method = FAST_METHOD(call_bound);
    const char *name;
    PyObject *outputs, *inputs;
    if (!PyArg_ParseTuple(args, "sOO", &name, &outputs, &inputs)) return NULL;
    bound_function f = {.operation = find_operation(name)};
    const bool read = f.operation && read_routes(f.operation, outputs, &f.outputs) &&
                      read_routes(f.operation, inputs, &f.inputs);
    return read ? new_function(&method, &f) : NULL;
}

PyObject *bind_direct(PyObject *Py_UNUSED(module), PyObject *args) {
    static PyMethodDef method = FAST_METHOD(call_direct);
    const char *name;
    PyObject *inputs, *views, *keywords, *record;
    int leading;
    if (!PyArg_ParseTuple(args, "sOOO!Oi", &name, &inputs, &views, &PyDict_Type, &keywords, &record,
                          &leading))
        return NULL;
    bound_function f = {.operation = find_operation(name),
                        .recorder = record == Py_None ? NULL : record,
                        .leading = leading};
    const bool read = f.operation && read_routes(f.operation, inputs, &f.inputs) &&
                      check_leading(&f) && read_views(views, &f) && read_keywords(keywords, &f);
    return read ? new_function(&method, &f) : NULL;
}

PyObject *list_fields(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *name;
    const operation *op = PyArg_ParseTuple(args, "s", &name) ? find_operation(name) : NULL;
    PyObject *names = op ? PyList_New(0) : NULL;
    for (size_t number = 0; names && slot_at(op, number).field; number++) {
        PyObject *text = PyUnicode_FromString(slot_at(op, number).field->name);
        if (!text || PyList_Append(names, text) != 0) Py_CLEAR(names);
        Py_XDECREF(text);
    }
    return names;
}
