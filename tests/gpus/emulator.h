/* How a test mutates what the Blackwell forward asks of its emulator, and learns of a refusal. */
#pragma once

#include <stdint.h>

typedef enum { A_DESCRIPTOR, B_DESCRIPTOR, INSTRUCTION, PRODUCT_WORDS } product_word;
typedef enum { QK, PV, PRODUCTS } product_kind;
typedef enum { FENCE_BEFORE = 1, FENCE_AFTER = 2, WAIT_LD = 4, WAIT_ST = 8 } ordering;

/* The kernel's global variable `emulator_control`. */
typedef struct {
    uint64_t flips[PRODUCTS][PRODUCT_WORDS];
    unsigned skipped;  /* orderings */
    int refusing_line; /* of emulator.cu, or 0 */
} control;

/* The emulator keeps its state in this much more shared memory. */
#define EMULATOR_SMEM_BYTES 4096
