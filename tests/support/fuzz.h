/* Makes a valid call wrong, and checks what the library does with it. */
#pragma once

#include "support/stage.h"

enum {
    WRITTEN = 1, /* an output */
    TIED = 2,    /* other arguments say what its shape must be */
    BOUNDED = 4, /* integers, of which none may be beyond AK_MAX_LENGTH either way */
    OFFSETS = 8, /* the same, but just one means that there are no samples, and may be anything */
    OPAQUE = 16  /* a prepared mask's storage, which is trusted beyond its header */
};

typedef struct {
    const char *name;
    ak_tensor *tensor;
    unsigned traits;
} target;

#define TARGET(args, field, traits)                                                                \
    { #field, &(args).field, traits }

/* What the kinds of attention share: a forward's outputs, and what its backward adds. */
#define ATTENTION_OUTPUTS(args) TARGET(args, out, WRITTEN | TIED), TARGET(args, lse, WRITTEN | TIED)
#define ATTENTION_GRADIENTS(args, grads)                                                           \
    TARGET(args, out, TIED), TARGET(args, lse, TIED), TARGET(grads, grad_out, TIED),               \
        TARGET(grads, grad_lse, TIED), TARGET(grads, grad_q, WRITTEN | TIED),                      \
        TARGET(grads, grad_k, WRITTEN | TIED), TARGET(grads, grad_v, WRITTEN | TIED)

/* Mutates a valid, staged call in one way at a time. `args` starts with its size, and the targets
 * are all its tensors. A call that must be wrong is refused. One that may be right writes nothing
 * but its outputs. */
void fuzz_arguments(stage *s, operation op, void *args, const target *targets, int count);
