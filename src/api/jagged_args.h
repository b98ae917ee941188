/* Turns the arguments of a jagged call into a problem. */
#pragma once

#include "api/check.h"
#include "core/jagged.h"

/* What a call has read so far. It starts zeroed, except for the problem's kind. */
typedef struct {
    jagged_problem problem;
    bool knows_samples;
    const char *names[OPERANDS];
} jagged_reader;

/* An ak_jagged, with the names of its tensors for messages. */
typedef struct {
    const char *name;
    const ak_jagged *from;
    argument values, offsets, column_offsets, block_offsets;
} jagged_argument;

/* NOLINTBEGIN(bugprone-macro-parentheses): x is a member's name */
#define JAGGED_ARGUMENT(args, x)                                                                   \
    (&(jagged_argument){#x, &(args)->x, ARGUMENT(args, x.values), ARGUMENT(args, x.offsets),       \
                        ARGUMENT(args, x.column_offsets), ARGUMENT(args, x.block_offsets)})
/* NOLINTEND(bugprone-macro-parentheses) */

ak_status ak_read_jagged(jagged_reader *r, int role, const jagged_argument *a, unsigned dtypes);

/* Reads an operand with the shape, dtype and offsets of `like`, which was read as operand a. */
ak_status ak_read_jagged_like(jagged_reader *r, int role, argument a, const ak_jagged *like);

ak_status ak_read_max_length(ak_optional_int option, jagged_problem *p);

/* Checks the values of the offsets, which must be on the CPU. */
ak_status ak_check_samples(const jagged_reader *r);
