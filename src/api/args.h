/* Each public argument struct has one table of its fields, in args.c. Reading the struct, the check
 * of optionals, the overlap check and the Python extension's parsing all follow from it.
 *
 * A struct's first member is its size, and it grows at the end. A program may leave anything in its
 * struct's tail padding. So a release's first new field starts at the previous release's sizeof,
 * and the gap before it is never read. */
#pragma once

#include "core/portable.h"
#include "core/status.h"

#define MAX_FIELDS 48 /* of one table */

typedef enum {
    TENSOR_FIELD,
    OPTIONAL_FLOAT_FIELD,
    OPTIONAL_INT_FIELD,
    BOOL_FIELD,
    INT32_FIELD,
    INT64_FIELD,
    FLOAT_FIELD,
    DOUBLE_FIELD,
    PARTIALS_FIELD,
} field_kind;

typedef enum {
    INPUT,
    OUTPUT,
    UPDATED, /* an output of some calls and an input of others, like a KV cache */
} field_role;

typedef struct {
    const char *name; /* as a program writes it, such as "a.offsets" or "window[0]" */
    size_t offset;
    field_kind kind;
    field_role role;
} field;

typedef struct {
    const field *fields;
    int count;
    size_t size, first_size; /* of the struct: today, and in the first release that had it */
} field_table;

/* clang-format off */
#define KIND_OF(value) _Generic((value),                                                           \
    ak_tensor: TENSOR_FIELD,                                                                       \
    ak_optional_float: OPTIONAL_FLOAT_FIELD,                                                       \
    ak_optional_int: OPTIONAL_INT_FIELD,                                                           \
    bool: BOOL_FIELD,                                                                              \
    int32_t: INT32_FIELD,                                                                          \
    uint32_t: INT32_FIELD, /* an enum */                                                           \
    int64_t: INT64_FIELD,                                                                          \
    float: FLOAT_FIELD,                                                                            \
    double: DOUBLE_FIELD,                                                                          \
    const ak_partial *: PARTIALS_FIELD)

#define FIELD_OF(type, member, role)                                                               \
    {#member, offsetof(type, member), KIND_OF(((type *)0)->member), (role)}
/* clang-format on */

extern const field_table ak_attention_fields, ak_attention_backward_fields, ak_decode_fields;
extern const field_table ak_merge_fields, ak_merge_backward_fields;
extern const field_table ak_window_attention_fields, ak_window_attention_backward_fields;
extern const field_table ak_jagged_product_fields, ak_jagged_softmax_fields, ak_jagged_map_fields;
extern const field_table ak_jagged_offsets_fields, ak_prepare_mask_fields;

/* Copies a struct of any release to one of today's size, in which the fields that it lacks are
 * zero. Refuses an optional that has a value but is not set. */
ak_status ak_read_args(const field_table *table, void *to, const void *from);
