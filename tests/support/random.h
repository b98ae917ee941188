/* Property tests. An operation draws a problem, and then either checks its results or has its
 * arguments spoilt. The test's name holds the seed of all that it draws. */
#pragma once

#include "support/stage.h"

/* Adds NAME/random_N and NAME/together_N, which run `valid`, and NAME/spoilt_N. */
void add_random_tests(const char *name, void (*valid)(const test *), void (*spoilt)(const test *),
                      unsigned precisions);

bool one_in(int cases);
int between(int low, int high); /* both included */
#define ONE_OF(list) ((list)[between(0, LENGTH(list) - 1)])

/* Half are next to a multiple of 16, where tiles end; among the rest, each octave is as likely. */
int random_length(int low, int high);

int random_head_size(void);
layout random_layout(void);
ak_optional_int random_window(int length);
ak_optional_float random_scale(void);

enum {
    WRITTEN = 1, /* an output */
    TIED = 2,    /* other arguments say what its shape must be */
    BOUNDED = 4, /* integers, of which none may be beyond AK_MAX_LENGTH either way */
    OFFSETS = 8  /* the same, but just one means that there are no samples, and may be anything */
};

typedef struct {
    const char *name;
    ak_tensor *tensor;
    unsigned traits;
} target;

#define TARGET(args, field, traits)                                                                \
    { #field, &(args).field, traits }

/* Spoils a valid, staged call in one way at a time. `args` starts with its size, and the targets
 * are all its tensors. A call that must be wrong is refused. One that may be right writes nothing
 * but its outputs. */
void spoil_arguments(stage *s, operation op, void *args, const target *targets, int count);
