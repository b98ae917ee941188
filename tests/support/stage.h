/* The memory of one call. All its tensors lie in one block, and every other byte of that block is
 * poison: NaN in each float type. A stray read then spoils a result, and a stray write is seen.
 *
 * Tensors that are `apart` are copied from there to allocations that end where they do, so that
 * compute-sanitizer sees any access past one. */
#pragma once

#include "support/array.h"
#include "support/runner.h"

typedef enum {
    DENSE,       /* row-major in the order of its axes */
    HEADS_FIRST, /* heads outside rows */
    PADDED,      /* aligned rows with gaps between them */
    TRANSPOSED,  /* the axes in reverse order */
    BACKWARDS,   /* all strides negative but the last */
    MIRRORED,    /* all strides negative */
    SHIFTED,     /* starts 1 to 3 elements past an aligned address */
    ODD_ROWS,    /* an aligned start, but one element between rows */
    STEPPED,     /* every second element */
    LAYOUTS
} layout;

const char *layout_name(layout order);

/* An `ak_` function and its `_workspace` companion, which may be NULL. */
typedef struct {
    ak_status (*run)(const void *args, const ak_context *context);
    ak_status (*measure)(const void *args, const ak_context *context, size_t *bytes);
} operation;

/* Defines `name` as the operation of such a pair of functions. */
#define DEFINE_OPERATION(name, function)                                                           \
    static ak_status call_##name(const void *args, const ak_context *context) {                    \
        return function(args, context);                                                            \
    }                                                                                              \
    static ak_status measure_##name(const void *args, const ak_context *context, size_t *bytes) {  \
        return function##_workspace(args, context, bytes);                                         \
    }                                                                                              \
    const operation name = {call_##name, measure_##name}

/* A thread has one stage at a time. */
typedef struct {
    const backend *on;
    ak_context context;
    char *memory;          /* on the device */
    char *sent, *received; /* its images before and after the call */
    size_t bytes;
    int tensors;
    bool apart;
    bool faulted; /* the last call was launched, and the GPU then found a bad value */
} stage;

stage new_stage(const backend *on);

/* Only in a test that runs alone. It ends the current stage. */
void stage_reset_gpu(void);

/* `axes` names the tensor's axes in order, as letters of "shrc"; a '1' adds an axis of size 1.
 * An absent array gives an absent tensor. An input keeps the array's broadcast axes. */
ak_tensor stage_input(stage *s, array values, ak_dtype dtype, const char *axes, layout order);
ak_tensor stage_output(stage *s, array like, ak_dtype dtype, const char *axes, layout order);
void stage_write(stage *s, ak_tensor t, const char *axes, array values);

/* An output that starts as a number shows whether a NaN was written. */
void stage_clear(stage *s, ak_tensor output);

/* Where a tensor's byte is in the block and its images. */
ptrdiff_t stage_offset(const stage *s, const void *address);

/* Sends the block, calls with a poisoned workspace of the exact size at an odd address, and
 * receives the block. Returns false, having failed the test, unless the call succeeded. */
bool stage_run(stage *s, operation op, const void *args);

/* The same, returning the call's status or else that of ak_check_faults. */
ak_status stage_try(stage *s, operation op, const void *args);

/* The call fails with this status and these words in its message, and writes nothing. */
void expect_refusal(stage *s, operation op, const void *args, ak_status status, const char *words);

/* For a bad value, which the CPU refuses and a GPU reports as a fault. Returns whether there are
 * results to read. */
bool expect_bad_value(stage *s, operation op, const void *args, const char *words);

/* Takes an output from the received block, once. */
array stage_read(stage *s, ak_tensor t, const char *axes);

/* Nothing has changed but the outputs that were read. */
void expect_intact(const stage *s);

/* The steps of stage_try, for tests that make the call themselves. */
void stage_send(const stage *s);
ak_status stage_workspace(stage *s, operation op, const void *args); /* after begin_calls */
void stage_receive(stage *s);
