/* The operations that Python can call. */
#pragma once

#include "binding.h"

typedef struct {
    const char *name;
    PyObject *(*run)(python_call *call);
    const field_table *tables[STRUCTS]; /* NULL for a struct that the operation lacks */
    bool has_direct_form;
    int autocast; /* as in python_call */
} operation;

/* NULL, with a Python error, for an unknown name. */
const operation *find_operation(const char *name);
