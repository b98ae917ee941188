/* Turns the arguments of a jagged call into a problem. */
#pragma once

#include "api/check.h"
#include "core/jagged.h"

/* What a call has read so far. It starts zeroed, but for the problem's kind. */
typedef struct {
    jagged_problem problem;
    bool knows_samples;
    const char *names[OPERANDS];
    char part_names[OPERANDS][4][24];
    argument tensors[4 * OPERANDS]; /* in the order of reading */
    int count;
} jagged_reader;

ak_status ak_read_jagged(jagged_reader *r, int role, const char *name, const ak_jagged *from,
                         unsigned dtypes);

/* An operand with the shape, dtype and offsets of `like`, which was read as operand a. */
ak_status ak_read_jagged_like(jagged_reader *r, int role, argument a, const ak_jagged *like);

ak_status ak_read_max_length(ak_optional_int option, jagged_problem *p);

/* The values of the offsets, which must be on the CPU. */
ak_status ak_check_samples(const jagged_reader *r);
