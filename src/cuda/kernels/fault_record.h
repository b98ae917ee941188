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
    OP_WINDOW_BACKWARD
} operation;

typedef struct {
    volatile uint64_t *word;
    operation source;
} fault_record;

INLINE void record_fault(const fault_record *record, fault kind, int sample) {
    *record->word = (uint64_t)sample << 32 | (uint64_t)record->source << 16 | kind;
}

INLINE int recorded_sample(uint64_t word) { return (int)(word >> 32); }
INLINE operation recorded_operation(uint64_t word) { return (operation)(word >> 16 & 0xffff); }
INLINE fault recorded_fault(uint64_t word) { return (fault)(word & 0xffff); }
