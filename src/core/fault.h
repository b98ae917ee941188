/* Faults: bad values in an integer tensor, such as offsets. In GPU memory, only a kernel can see
 * them. */
#pragma once

typedef enum {
    NO_FAULT,
    BAD_Q_OFFSETS,
    BAD_K_OFFSETS,
    BAD_KEY_RANGE,
    BAD_DIAGONAL,
    BAD_LENGTH,
    BAD_PAGE,
    BAD_SLOT,
    BAD_SCALE,
    BAD_INT8_TOKEN,
    BAD_RING_STEP,
    BAD_ROTARY_POSITION,
    BAD_HEAD,
    BAD_GRID,
    BAD_OFFSETS,
    BAD_BLOCK,
    UNEQUAL_LENGTHS,
    BAD_SUM,
    BAD_MASK,
    BAD_MASK_BLOCK,
    BAD_MASK_CAPACITY,
} fault;

/* The rule that was broken, for a message. */
const char *ak_fault_rule(fault kind);
