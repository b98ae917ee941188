/* How a kernel tells the host of a bad value: one word of mapped host memory, written whole, so
 * that two faults cannot mix. 0 means none. */
#pragma once

#include "core/fault.h"
#include "core/portable.h"

typedef enum {
    OP_ATTENTION,
    OP_ATTENTION_BACKWARD,
    OP_DECODE,
    OP_JAGGED,
    OP_WINDOW,
    OP_WINDOW_BACKWARD,
    OP_PREPARE_MASK
} operation;

typedef struct {
    volatile uint64_t *word;
    uint32_t origin; /* from fault_origin */
} fault_record;

/* The tag tells apart the callers that have held one word: see cuda/runtime/faults.c. */
INLINE uint32_t fault_origin(uint16_t tag, operation source) {
    return (uint32_t)tag << 16 | (uint32_t)source << 8;
}

INLINE void record_fault(const fault_record *record, fault kind, int sample) {
    *record->word = (uint64_t)sample << 32 | record->origin | kind;
}

INLINE int recorded_sample(uint64_t word) { return (int)(word >> 32); }
INLINE uint16_t recorded_tag(uint64_t word) { return (uint16_t)(word >> 16); }
INLINE operation recorded_operation(uint64_t word) { return (operation)(word >> 8 & 0xff); }
INLINE fault recorded_fault(uint64_t word) { return (fault)(word & 0xff); }
